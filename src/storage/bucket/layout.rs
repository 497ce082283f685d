//! The keys of the default layout, which is that of Aiven's Kafka plugin:
//! `<topic>-<topic id>/<partition>/<start offset>-<segment id>.<suffix>`.

use std::collections::BTreeSet;

use crate::format::Uuid;
use crate::storage::{RemoteLogSegmentMetadata, TopicIdPartition};

pub(super) const LOG: &str = ".log";
pub(super) const INDEXES: &str = ".indexes";
pub(super) const MANIFEST: &str = ".rsm-manifest";

/// An id may hold `-`, so names are split by length.
const ID_LENGTH: usize = 22;
const OFFSET_LENGTH: usize = 20;

/// A segment's identity, as encoded in its keys.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Name {
    pub(crate) partition: TopicIdPartition,
    pub(crate) start_offset: i64,
    pub(crate) id: Uuid,
}

impl Name {
    pub(crate) fn of(meta: &RemoteLogSegmentMetadata) -> Self {
        Self {
            partition: meta.partition().clone(),
            start_offset: meta.start_offset(),
            id: meta.id(),
        }
    }

    /// The key without its suffix.
    pub(super) fn stem(&self) -> String {
        format!(
            "{}{}",
            offset_key(&self.partition, self.start_offset),
            self.id
        )
    }
}

/// Reads the name of a segment's object within its partition: the start offset, the id and the suffix.
pub(super) fn parse_file(file: &str) -> Option<(i64, Uuid, &'static str)> {
    let (offset, rest) = file.split_at_checked(OFFSET_LENGTH)?;
    let (id, suffix) = rest.strip_prefix('-')?.split_at_checked(ID_LENGTH)?;
    let suffix = [LOG, INDEXES, MANIFEST]
        .into_iter()
        .find(|known| *known == suffix)?;
    let offset = Some(offset).filter(|digits| digits.bytes().all(|b| b.is_ascii_digit()));
    Some((offset?.parse().ok()?, id.parse().ok()?, suffix))
}

pub(super) fn folder(partition: &TopicIdPartition) -> String {
    let (topic, id) = (partition.topic(), partition.topic_id());
    format!("{topic}-{id}/{}", partition.partition())
}

/// The key prefix of the segments that start at `offset`.
pub(super) fn offset_key(partition: &TopicIdPartition, offset: i64) -> String {
    format!("{}/{offset:020}-", folder(partition))
}

/// Reads `<topic>-<topic id>`.
pub(super) fn parse_topic(folder: &str) -> Option<(&str, Uuid)> {
    let (topic, id) = folder.split_at_checked(folder.len().checked_sub(ID_LENGTH)?)?;
    Some((topic.strip_suffix('-')?, id.parse().ok()?))
}

/// Reads `<topic>-<topic id>/<partition>`.
pub(super) fn parse_folder(folder: &str) -> Option<TopicIdPartition> {
    let (topic, number) = folder.split_once('/')?;
    let (topic, id) = parse_topic(topic)?;
    let partition = TopicIdPartition::new(id, topic, number.parse().ok()?).ok()?;
    (self::folder(&partition) == folder).then_some(partition)
}

/// A field that a copy can record in its custom metadata, as Aiven's plugin does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum CustomField {
    /// The total size of the segment's objects.
    RemoteSize,
    /// The prefix of its keys, so that it is still found once that setting has changed.
    ObjectPrefix,
    /// Its key, without the prefix and the suffix.
    ObjectKey,
}

/// Kafka's tagged fields. A field's tag is its place in [`CustomField`].
pub(super) fn custom_metadata(
    fields: &BTreeSet<CustomField>,
    size: u64,
    prefix: &str,
    stem: &str,
) -> Vec<u8> {
    let text = |text: &str| [varint(text.len() as u64 + 1), text.into()].concat();
    let tagged = fields.iter().map(|field| {
        let value = match field {
            // Signed numbers are in zigzag form.
            CustomField::RemoteSize => varint(size << 1),
            CustomField::ObjectPrefix => text(prefix),
            CustomField::ObjectKey => text(stem),
        };
        [varint(*field as u64), varint(value.len() as u64), value].concat()
    });
    varint(fields.len() as u64)
        .into_iter()
        .chain(tagged.flatten())
        .collect()
}

fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

/// The location that Aiven's plugin recorded for a segment. It overrides the current settings.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Relocation<'a> {
    pub(super) prefix: Option<&'a str>,
    pub(super) stem: Option<&'a str>,
}

impl<'a> Relocation<'a> {
    /// Reads custom metadata as Kafka's tagged fields. Anything else is from another writer, and is
    /// ignored.
    pub(super) fn parse(custom: &'a [u8]) -> Self {
        Self::try_parse(custom).unwrap_or_default()
    }

    fn try_parse(mut bytes: &'a [u8]) -> Option<Self> {
        let mut found = Self::default();
        for _ in 0..take_varint(&mut bytes)? {
            let (tag, length) = (take_varint(&mut bytes)?, take_varint(&mut bytes)?);
            let mut field = bytes.split_off(..length)?;
            let slot = match tag {
                1 => &mut found.prefix,
                2 => &mut found.stem,
                _ => continue,
            };
            if take_varint(&mut field)? != field.len() + 1 {
                return None;
            }
            *slot = Some(str::from_utf8(field).ok()?);
        }
        bytes.is_empty().then_some(found)
    }
}

fn take_varint(bytes: &mut &[u8]) -> Option<usize> {
    let last = bytes.iter().take(4).position(|byte| *byte < 0x80)?;
    let groups = bytes.split_off(..=last)?.iter().rev();
    Some(groups.fold(0, |number, byte| number << 7 | usize::from(byte & 0x7f)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_with_hyphens_are_read_by_length() {
        let key = "a-b--QyJ_ZYaSA6dEv8UbXmz-A/3/00000000000000005000--8lnE2ctSjaaaSwE1CVE-g.log";
        let (folder, file) = key.rsplit_once('/').unwrap();
        let (start_offset, id, suffix) = parse_file(file).unwrap();
        let partition = parse_folder(folder).unwrap();
        let name = Name {
            partition,
            start_offset,
            id,
        };
        assert_eq!(
            (name.partition.to_string(), name.start_offset),
            ("a-b-3".into(), 5000)
        );
        assert_eq!(name.stem() + suffix, key);
    }

    #[test]
    fn custom_metadata_can_name_another_prefix_and_key() {
        let custom = b"\x03\x00\x01\x07\x01\x05\x05old/\x02\x04\x04t/s";
        let (prefix, stem) = (Some("old/"), Some("t/s"));
        assert_eq!(Relocation::parse(custom), Relocation { prefix, stem });
        let (fields, long) = (
            [CustomField::RemoteSize, CustomField::ObjectKey].into(),
            "t".repeat(300),
        );
        assert_eq!(
            Relocation::parse(&custom_metadata(&fields, 1 << 30, "", &long)).stem,
            Some(&*long)
        );
        assert_eq!(Relocation::parse(b"anything else"), Relocation::default());
    }
}
