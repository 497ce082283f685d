//! A segment's custom metadata, as Aiven's plugin writes it: Kafka's tagged fields.

use std::collections::BTreeSet;

use crate::format::wire::{parse_tagged, put_compact, put_tagged, put_varint, take_compact};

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

/// A field's tag is its place in [`CustomField`].
pub(super) fn custom_metadata(
    fields: &BTreeSet<CustomField>,
    size: u64,
    prefix: &str,
    stem: &str,
) -> Vec<u8> {
    let tagged = |field: &CustomField| {
        let mut value = Vec::new();
        match field {
            CustomField::RemoteSize => put_varint(&mut value, size.cast_signed()),
            CustomField::ObjectPrefix => put_compact(&mut value, prefix),
            CustomField::ObjectKey => put_compact(&mut value, stem),
        }
        (*field as u64, value)
    };
    let mut bytes = Vec::new();
    put_tagged(&mut bytes, &Vec::from_iter(fields.iter().map(tagged)));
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

    fn try_parse(bytes: &'a [u8]) -> Option<Self> {
        let mut found = Self::default();
        for (tag, mut field) in parse_tagged(bytes)? {
            let slot = match tag {
                1 => &mut found.prefix,
                2 => &mut found.stem,
                _ => continue,
            };
            let text = take_compact(&mut field).filter(|_| field.is_empty())?;
            *slot = Some(str::from_utf8(text).ok()?);
        }
        Some(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn custom_metadata_can_name_another_prefix_and_key() {
        let custom = b"\x03\x00\x01\x07\x01\x05\x05old/\x02\x04\x04t/s";
        let prefix = Some("old/");
        let stem = Some("t/s");
        assert_eq!(Relocation::parse(custom), Relocation { prefix, stem });
        let fields = [CustomField::RemoteSize, CustomField::ObjectKey].into();
        let long = "t".repeat(300);
        assert_eq!(
            Relocation::parse(&custom_metadata(&fields, 1 << 30, "", &long)).stem,
            Some(&*long)
        );
        assert_eq!(Relocation::parse(b"anything else"), Relocation::default());
    }
}
