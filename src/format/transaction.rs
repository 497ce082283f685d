//! How transactions end: the markers in the log, and the index of those that abort.

use std::ops::{Range, RangeInclusive};

use bytes::{Buf, BufMut, Bytes};

use super::Batch;
use crate::{Error, Result};

/// A version (`i16`) and the four fields of an [`AbortedTransaction`].
const ENTRY_BYTES: usize = 34;

/// The only version of an index entry.
const ENTRY_VERSION: i16 = 0;

/// A marker's key: a version (`i16`) and a control type (`i16`). Later versions may add to it.
const KEY_BYTES: usize = 4;

/// A marker's value: a version (`i16`) and a coordinator epoch (`i32`). Later versions may add to
/// it.
const VALUE_BYTES: usize = 6;

/// How a transaction ended. The discriminants are Kafka's control types.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Marker {
    Abort = 0,
    Commit = 1,
}

impl Marker {
    /// The key and value of its record, in version 0 and from coordinator epoch 0.
    pub(super) fn encode(self) -> ([u8; KEY_BYTES], [u8; VALUE_BYTES]) {
        ([0, 0, 0, self as u8], [0; VALUE_BYTES])
    }
}

/// All that a marker's record says.
pub(super) struct MarkerRecord {
    pub marker: Marker,
    pub coordinator_epoch: i32,
    pub timestamp: i64,
}

impl MarkerRecord {
    /// How `batch` ends a transaction. Data, other control batches, and markers that compaction has emptied end none.
    pub(super) fn of(batch: &Batch) -> Result<Option<Self>> {
        if !batch.is_control() {
            return Ok(None);
        }
        let Some(record) = batch.records()?.into_iter().next() else {
            return Ok(None);
        };
        let malformed = || batch.corrupt("its control record is too short");
        let key = record.key.filter(|key| key.len() >= KEY_BYTES);
        let marker = match after_version(key.ok_or_else(malformed)?).get_i16() {
            kind if kind == Marker::Abort as i16 => Marker::Abort,
            kind if kind == Marker::Commit as i16 => Marker::Commit,
            _ => return Ok(None),
        };
        let value = record.value.filter(|value| value.len() >= VALUE_BYTES);
        Ok(Some(Self {
            marker,
            coordinator_epoch: after_version(value.ok_or_else(malformed)?).get_i32(),
            timestamp: record.timestamp,
        }))
    }
}

fn after_version(mut field: Bytes) -> Bytes {
    field.advance(size_of::<i16>());
    field
}

/// A transaction whose records a committed read must leave out.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct AbortedTransaction {
    /// The producer whose transactional batches in this range are aborted.
    pub producer_id: i64,
    /// The offset of the transaction's first record.
    pub first_offset: i64,
    /// The offset of its abort marker.
    pub last_offset: i64,
    /// Every transaction that starts below this offset had ended once the marker was written. A
    /// Kafka follower that was catching up can have put it too high.
    pub last_stable_offset: i64,
}

impl AbortedTransaction {
    /// An abort that a host knows of from its hot log. `offsets` end at the marker.
    pub fn new(producer_id: i64, offsets: RangeInclusive<i64>, last_stable_offset: i64) -> Self {
        Self {
            producer_id,
            first_offset: *offsets.start(),
            last_offset: *offsets.end(),
            last_stable_offset,
        }
    }

    /// Whether a committed read of `offsets` must know of it.
    pub(crate) fn overlaps(&self, offsets: &Range<i64>) -> bool {
        self.last_offset >= offsets.start && self.first_offset < offsets.end
    }
}

/// Reads a `.txnindex`. Unlike the other indexes it decides results, so any flaw is an error.
pub(crate) fn parse_transaction_index(bytes: &[u8]) -> Result<Vec<AbortedTransaction>> {
    let (entries, tail) = bytes.as_chunks::<ENTRY_BYTES>();
    if !tail.is_empty() {
        return Err(Error::corrupt(format!(
            "the transaction index has {} bytes, which is not whole entries of {ENTRY_BYTES}",
            bytes.len()
        )));
    }
    let mut aborted = Vec::with_capacity(entries.len());
    let mut previous_marker = -1;
    for entry in entries {
        let mut fields = entry.as_slice();
        let version = fields.get_i16();
        let entry = AbortedTransaction {
            producer_id: fields.get_i64(),
            first_offset: fields.get_i64(),
            last_offset: fields.get_i64(),
            last_stable_offset: fields.get_i64(),
        };
        let possible = version == ENTRY_VERSION
            && entry.producer_id >= 0
            && entry.last_offset > previous_marker
            && (0..=entry.last_offset).contains(&entry.first_offset)
            && entry.last_offset < i64::MAX
            && entry.last_stable_offset >= 0;
        if !possible {
            return Err(Error::corrupt(format!(
                "the transaction index has an impossible entry at position {}",
                aborted.len() * ENTRY_BYTES
            )));
        }
        previous_marker = entry.last_offset;
        aborted.push(entry);
    }
    Ok(aborted)
}

/// Writes a `.txnindex` of transactions in the order of their markers.
pub(crate) fn encode_transaction_index(aborted: &[AbortedTransaction]) -> Bytes {
    let mut bytes: Vec<u8> = Vec::with_capacity(aborted.len() * ENTRY_BYTES);
    for entry in aborted {
        bytes.put_i16(ENTRY_VERSION);
        bytes.put_i64(entry.producer_id);
        bytes.put_i64(entry.first_offset);
        bytes.put_i64(entry.last_offset);
        bytes.put_i64(entry.last_stable_offset);
    }
    bytes.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;
    use crate::format::BatchBuilder;
    use crate::format::layout::{at, attribute};
    use crate::format::testing::{aborted, patched, sample};

    fn control(builder: BatchBuilder) -> Batch {
        let attributes = attribute::CONTROL.to_be_bytes();
        patched(&builder.build().unwrap(), at::ATTRIBUTES, &attributes)
    }

    fn control_record(key: &[u8], value: &[u8]) -> Batch {
        control(BatchBuilder::new(0, 0).record(0, Some(key), Some(value)))
    }

    #[test]
    fn markers_read_back_as_written() {
        let commit = BatchBuilder::commit(5, 0, 7, 1000).unwrap();
        let abort = BatchBuilder::abort(5, 0, 7, 1000).unwrap();
        assert!(commit.is_control() && commit.is_transactional());
        assert_eq!(commit.marker().unwrap(), Some(Marker::Commit));
        assert_eq!(abort.marker().unwrap(), Some(Marker::Abort));
    }

    #[test]
    fn a_later_marker_version_is_read_as_far_as_it_is_known() {
        let batch = control_record(&[0, 1, 0, 1, 9], &[0, 1, 0, 0, 0, 42, 9]);
        let record = MarkerRecord::of(&batch).unwrap().unwrap();
        assert_eq!(record.marker, Marker::Commit);
        assert_eq!(record.coordinator_epoch, 42);
    }

    #[test]
    fn data_and_other_or_emptied_control_batches_end_nothing() {
        let leader_change = control_record(&[0, 0, 0, 2], &[]);
        let emptied = control(BatchBuilder::new(0, 0).skip(1));
        for batch in [sample(), leader_change, emptied] {
            assert_eq!(batch.marker().unwrap(), None);
        }
    }

    #[test]
    fn a_short_marker_is_corrupt() {
        for (key, value) in [(3, 6), (4, 5)] {
            let batch = control_record(&vec![0; key], &vec![0; value]);
            assert_eq!(batch.marker().unwrap_err().kind(), ErrorKind::Corrupt);
        }
    }

    #[test]
    fn the_index_round_trips() {
        let entries = [aborted(7, 10, 20, 15), aborted(8, 15, 30, 31)];
        let bytes = encode_transaction_index(&entries);
        assert_eq!(bytes.len(), 68);
        assert_eq!(parse_transaction_index(&bytes).unwrap(), entries);
        assert!(parse_transaction_index(&[]).unwrap().is_empty());
    }

    #[test]
    fn a_cut_padded_or_impossible_index_is_corrupt() {
        let good = encode_transaction_index(&[aborted(7, 10, 20, 21)]);
        for bytes in [
            good.slice(..33),
            Bytes::from([&good[..], &[0; ENTRY_BYTES]].concat()),
            encode_transaction_index(&[aborted(7, 21, 20, 21)]),
            encode_transaction_index(&[aborted(7, 10, 20, -1)]),
        ] {
            let error = parse_transaction_index(&bytes).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Corrupt);
        }
    }
}
