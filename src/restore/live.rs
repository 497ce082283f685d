//! The part of an adopted segment that Kafka may read.

use bytes::{Buf, Bytes};

use crate::format::wire::{parse_tagged, put_tagged};
use crate::storage::RemoteLogSegmentMetadata;

/// Among Kafka's tagged fields, far above the tags of Aiven's plugin.
const TAG: u64 = 100;

/// How much of a segment is live, if its tail is a dead branch that an unclean election left.
///
/// Kafka reads a remote segment to the end of its bytes, whatever its end offset says. So a restore notes
/// this in the segment's custom metadata, and the plugin serves no more.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct LiveBytes {
    /// Bytes of the segment's data.
    pub data: u64,
    /// Bytes of its transaction index.
    pub transaction_index: u64,
}

impl LiveBytes {
    /// What a restore noted for `segment`. `None` means all of it.
    pub fn of(segment: &RemoteLogSegmentMetadata) -> Option<Self> {
        let fields = parse_tagged(segment.custom_metadata()?)?;
        let (_, mut value) = fields.into_iter().find(|(tag, _)| *tag == TAG)?;
        Some(Self {
            data: value.try_get_u64().ok()?,
            transaction_index: value.try_get_u64().ok()?,
        })
    }

    pub(super) fn encode(self) -> Bytes {
        let value = [self.data, self.transaction_index].map(u64::to_be_bytes);
        let mut bytes = Vec::new();
        put_tagged(&mut bytes, &[(TAG, value.concat())]);
        bytes.into()
    }
}
