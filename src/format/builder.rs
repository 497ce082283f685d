//! Writes uncompressed batches.

use bytes::BufMut;

use super::layout::{MAGIC, at, attribute};
use super::wire::{crc32c, put_field, put_varint};
use super::{Batch, BatchHeader, Marker};
use crate::{Error, Result, limits};

/// Builds one uncompressed [`Batch`], a record at a time.
///
/// ```
/// use segue::format::BatchBuilder;
///
/// let batch = BatchBuilder::new(10, 0)
///     .record(1000, Some(b"a"), Some(b"first"))
///     .skip(2)
///     .record(1001, Some(b"b"), None)
///     .build()?;
/// assert_eq!((batch.record_count(), batch.last_offset()), (2, 13));
/// # Ok::<(), segue::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use]
pub struct BatchBuilder {
    base_offset: i64,
    epoch: i32,
    attributes: u16,
    producer_id: Option<i64>,
    producer_epoch: i16,
    /// The first record's timestamp and the greatest.
    timestamps: Option<(i64, i64)>,
    /// Offsets taken so far, by records and by skips.
    span: i64,
    count: u32,
    records: Vec<u8>,
}

impl BatchBuilder {
    /// Starts a batch at `base_offset`, appended by the leader of `epoch`.
    pub fn new(base_offset: i64, epoch: i32) -> Self {
        Self {
            base_offset,
            epoch,
            attributes: 0,
            producer_id: None,
            producer_epoch: 0,
            timestamps: None,
            span: 0,
            count: 0,
            records: Vec::new(),
        }
    }

    /// Adds a record at the next offset. Its timestamp is in milliseconds since 1970.
    pub fn record(mut self, timestamp: i64, key: Option<&[u8]>, value: Option<&[u8]>) -> Self {
        let (base, max) = self.timestamps.unwrap_or((timestamp, timestamp));
        self.timestamps = Some((base, max.max(timestamp)));

        let attributes = 0;
        let header_count = 0;
        let mut record = vec![attributes];
        put_varint(&mut record, timestamp.wrapping_sub(base));
        put_varint(&mut record, self.span);
        put_field(&mut record, key);
        put_field(&mut record, value);
        put_varint(&mut record, header_count);
        put_field(&mut self.records, Some(&record));

        self.count = self.count.saturating_add(1);
        self.skip(1)
    }

    /// Leaves `n` offsets without a record, as compaction does. They count in the batch's span.
    pub fn skip(mut self, n: u32) -> Self {
        self.span = self.span.saturating_add(i64::from(n));
        self
    }

    /// Makes the batch part of a transaction of this producer.
    pub fn transactional(mut self, producer_id: i64) -> Self {
        self.attributes |= attribute::TRANSACTIONAL;
        self.producer_id = Some(producer_id);
        self
    }

    /// Writes the batch.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it spans no offset or impossible ones,
    /// or its producer id is negative; [`LimitExceeded`](crate::ErrorKind::LimitExceeded) above
    /// [`limits::BATCH_BYTES`].
    pub fn build(self) -> Result<Batch> {
        let base_offset = self.base_offset;
        let span = self.span;
        let fits = base_offset >= 0 && span > 0 && base_offset.checked_add(span).is_some();
        let last_offset_delta = i32::try_from(span - 1).ok().filter(|_| fits);
        let last_offset_delta = last_offset_delta.ok_or_else(|| {
            Error::invalid(format!(
                "a batch cannot span {span} offsets from {base_offset}"
            ))
        })?;
        let (producer_id, producer_epoch, base_sequence) = match self.producer_id {
            None => (-1, -1, -1),
            Some(id @ ..0) => return Err(Error::invalid(format!("producer id {id} is negative"))),
            Some(id) if self.attributes & attribute::CONTROL != 0 => (id, self.producer_epoch, -1),
            Some(id) => (id, self.producer_epoch, 0),
        };
        let (base_timestamp, max_timestamp) = self.timestamps.unwrap_or((-1, -1));
        let size = BatchHeader::SIZE + self.records.len();
        limits::check("batch", size as u64, limits::BATCH_BYTES)?;

        let mut bytes: Vec<u8> = Vec::with_capacity(size);
        bytes.put_i64(base_offset);
        bytes.resize(at::EPOCH, 0);
        bytes.put_i32(self.epoch);
        bytes.resize(at::ATTRIBUTES, 0);
        bytes.put_u16(self.attributes);
        bytes.put_i32(last_offset_delta);
        bytes.put_i64(base_timestamp);
        bytes.put_i64(max_timestamp);
        bytes.put_i64(producer_id);
        bytes.put_i16(producer_epoch);
        bytes.put_i32(base_sequence);
        bytes.put_u32(self.count);
        bytes.put_slice(&self.records);
        seal(&mut bytes);
        Batch::parse(bytes.into())
    }

    /// The marker that commits a producer's open transaction.
    ///
    /// # Errors
    ///
    /// As [`BatchBuilder::build`].
    pub fn commit(offset: i64, epoch: i32, producer_id: i64, timestamp: i64) -> Result<Batch> {
        Self::new(offset, epoch).marker(Marker::Commit, producer_id, timestamp)
    }

    /// The marker that aborts a producer's open transaction.
    ///
    /// # Errors
    ///
    /// As [`BatchBuilder::build`].
    pub fn abort(offset: i64, epoch: i32, producer_id: i64, timestamp: i64) -> Result<Batch> {
        Self::new(offset, epoch).marker(Marker::Abort, producer_id, timestamp)
    }

    pub(crate) fn producer_epoch(mut self, epoch: i16) -> Self {
        self.producer_epoch = epoch;
        self
    }

    pub(crate) fn marker(
        mut self,
        marker: Marker,
        producer_id: i64,
        timestamp: i64,
    ) -> Result<Batch> {
        self.attributes |= attribute::CONTROL;
        let (key, value) = marker.encode();
        self.transactional(producer_id)
            .record(timestamp, Some(&key), Some(&value))
            .build()
    }
}

/// Fills in the length, magic and CRC of a batch that has at least its header.
pub(super) fn seal(batch: &mut [u8]) {
    let length = (batch.len() - at::EPOCH) as u32;
    let crc = crc32c(&batch[at::ATTRIBUTES..]);
    batch[at::LENGTH..at::EPOCH].copy_from_slice(&length.to_be_bytes());
    batch[at::MAGIC] = MAGIC;
    batch[at::CRC..at::ATTRIBUTES].copy_from_slice(&crc.to_be_bytes());
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::option;
    use proptest::prelude::*;

    use super::*;
    use crate::ErrorKind;
    use crate::format::testing::seeded;

    #[test]
    fn a_batch_that_compaction_emptied_keeps_its_span() {
        let batch = BatchBuilder::new(10, 0).skip(5).build().unwrap();
        assert_eq!((batch.next_offset(), batch.max_timestamp()), (15, -1));
        assert!(batch.records().unwrap().is_empty());
    }

    #[test]
    fn impossible_batches_are_invalid_input() {
        for builder in [
            BatchBuilder::new(0, 0),
            BatchBuilder::new(-1, 0).skip(1),
            BatchBuilder::new(i64::MAX, 0).skip(1),
            BatchBuilder::new(0, 0).skip(u32::MAX),
            BatchBuilder::new(0, 0).skip(1).transactional(-1),
        ] {
            assert_eq!(builder.build().unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    }

    fn field() -> impl Strategy<Value = Option<Vec<u8>>> {
        option::of(vec(any::<u8>(), 0..80))
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn records_read_back_as_written(
            written in vec((0..100_u32, any::<i64>(), field(), field()), 1..6),
        ) {
            let mut builder = BatchBuilder::new(500, 1);
            for (gap, timestamp, key, value) in &written {
                builder = builder.skip(*gap).record(*timestamp, key.as_deref(), value.as_deref());
            }
            let mut next = 500;
            let mut read = Vec::new();
            for record in builder.build().unwrap().records().unwrap() {
                let gap = u32::try_from(record.offset - next).unwrap();
                next = record.offset + 1;
                let (key, value) = (record.key.map(Vec::from), record.value.map(Vec::from));
                read.push((gap, record.timestamp, key, value));
            }
            prop_assert_eq!(read, written);
        }
    }
}
