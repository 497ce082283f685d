//! The keys of the default layout, which is that of Aiven's Kafka plugin:
//! `<topic>-<topic id>/<partition>/<start offset>-<segment id>.<suffix>`.

use object_store::path::Path;

use crate::Result;
use crate::format::Uuid;
use crate::storage::client::{Client, exact_path};
use crate::storage::custom::Relocation;
use crate::storage::{RemoteLogSegmentMetadata, TopicIdPartition, TopicKey};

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

    /// The keys of its data and its indexes.
    pub(crate) fn content_keys(&self) -> [String; 2] {
        [LOG, INDEXES].map(|suffix| self.stem() + suffix)
    }

    pub(crate) fn manifest_key(&self) -> String {
        self.stem() + MANIFEST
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

/// Where an object of `segment` is: under its plain key, where its custom metadata says, or in the layout.
pub(super) fn path_of(
    client: &Client,
    segment: &RemoteLogSegmentMetadata,
    suffix: &str,
) -> Result<Path> {
    if let Some(key) = segment.plain_key() {
        return client.path(key);
    }
    let moved = Relocation::parse(segment.custom_metadata().map_or(&[], |bytes| bytes));
    let prefix = moved.prefix.unwrap_or(client.prefix());
    let stem = moved.stem.map(str::to_owned);
    let stem = stem.unwrap_or_else(|| Name::of(segment).stem());
    exact_path(&format!("{prefix}{stem}{suffix}"))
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
    format!(
        "{}/{}",
        topic_folder(&TopicKey::of(partition)),
        partition.partition()
    )
}

pub(super) fn topic_folder(topic: &TopicKey) -> String {
    format!("{}-{}", topic.name, topic.id)
}

/// The key prefix of the segments that start at `offset`.
pub(super) fn offset_key(partition: &TopicIdPartition, offset: i64) -> String {
    format!("{}/{offset:020}-", folder(partition))
}

/// Reads `<topic>-<topic id>`.
pub(super) fn parse_topic(folder: &str) -> Option<TopicKey> {
    let (name, id) = folder.split_at_checked(folder.len().checked_sub(ID_LENGTH)?)?;
    Some(TopicKey {
        name: name.strip_suffix('-')?.into(),
        id: id.parse().ok()?,
    })
}

/// Reads `<topic>-<topic id>/<partition>`.
pub(super) fn parse_folder(folder: &str) -> Option<TopicIdPartition> {
    let (topic, number) = folder.split_once('/')?;
    let partition = parse_topic(topic)?.partition(number.parse().ok()?).ok()?;
    (self::folder(&partition) == folder).then_some(partition)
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
}
