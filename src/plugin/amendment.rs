//! How a segment that a restore adopted is served differently from how it is stored.

use bytes::{Buf, Bytes};

use crate::format::wire::{parse_tagged, put_tagged};
use crate::format::{AbortedTransaction, encode_transaction_index};
use crate::storage::RemoteLogSegmentMetadata;
use crate::{ErrorKind, Result};

// Among Kafka's tagged fields, far above the tags of Aiven's plugin.
const LIVE_TAG: u64 = 100;
const ABORTS_TAG: u64 = 101;

/// What a restore noted in a segment's custom metadata, for the plugin to apply when Kafka reads it.
///
/// Kafka reads a remote segment to the end of its bytes, whatever its end offset says, and takes every transaction
/// that no index names for committed. So a dead tail is cut off, and transactions whose markers are lost are added.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Amendment {
    /// The bytes of its data and of its transaction index that are live, if not all are.
    pub(crate) live: Option<[u64; 2]>,
    /// Entries for its transaction index.
    pub(crate) aborts: Bytes,
}

impl Amendment {
    /// What was noted for `segment`, which is nothing unless it was restored.
    pub(crate) fn of(segment: &RemoteLogSegmentMetadata) -> Self {
        let mut found = Self::default();
        let fields = segment
            .custom_metadata()
            .and_then(|custom| parse_tagged(custom));
        for (tag, mut value) in fields.unwrap_or_default() {
            match tag {
                LIVE_TAG if value.len() == 16 => {
                    found.live = Some([value.get_u64(), value.get_u64()])
                }
                ABORTS_TAG => found.aborts = Bytes::copy_from_slice(value),
                _ => {}
            }
        }
        found
    }

    /// How many bytes of the data to serve. `None` means all.
    pub(crate) fn data_bytes(&self) -> Option<u64> {
        self.live.map(|[data, _]| data)
    }

    /// The transaction index to serve, given the outcome of fetching the stored one.
    pub(crate) fn transaction_index(&self, stored: Result<Bytes>) -> Result<Bytes> {
        let mut stored = match stored {
            Err(error) if error.kind() == ErrorKind::NotFound && !self.aborts.is_empty() => {
                Bytes::new()
            }
            stored => stored?,
        };
        if let Some([_, live]) = self.live {
            stored.truncate(live as usize);
        }
        // Kafka stops at the first entry that says nothing older is open, so these go first.
        Ok([&self.aborts[..], &stored].concat().into())
    }

    pub(crate) fn set_aborts<'a>(&mut self, aborts: impl Iterator<Item = &'a AbortedTransaction>) {
        let unsettled = |aborted: &AbortedTransaction| AbortedTransaction {
            last_stable_offset: aborted.first_offset,
            ..*aborted
        };
        self.aborts = encode_transaction_index(&Vec::from_iter(aborts.map(unsettled)));
    }

    pub(crate) fn encode(&self) -> Option<Bytes> {
        let live = self
            .live
            .map(|live| (LIVE_TAG, live.map(u64::to_be_bytes).concat()));
        let aborts = (!self.aborts.is_empty()).then(|| (ABORTS_TAG, self.aborts.to_vec()));
        let fields = Vec::from_iter(live.into_iter().chain(aborts));
        let mut bytes = Vec::new();
        put_tagged(&mut bytes, &fields);
        (!fields.is_empty()).then(|| bytes.into())
    }
}
