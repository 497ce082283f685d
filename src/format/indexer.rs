//! Builds a segment's indexes from its batches, with the entries that Kafka would choose.

use bytes::Bytes;

use super::index::{put_offset_entry, put_time_entry};
use super::{AbortedTransaction, Batch, ProducerState};
use crate::{Error, ErrorKind, Result, limits};

/// Bytes of log between index entries: Kafka's default `index.interval.bytes`.
const INTERVAL_BYTES: u64 = 4096;

/// Kafka's "no timestamp", which is never indexed.
const NO_TIMESTAMP: i64 = -1;

/// The offset, time and transaction indexes of the batches appended so far.
#[derive(Debug, Clone)]
pub(crate) struct SegmentIndexer {
    base_offset: i64,
    next_offset: i64,
    /// At most [`limits::SEGMENT_BYTES`], so every position fits an `i32`.
    size: u64,
    /// The position in the last offset entry, or 0.
    indexed_position: u64,
    max_timestamp: i64,
    /// The relative last offset of the first batch with `max_timestamp`, until it has an entry.
    unindexed_max: Option<i32>,
    offset_index: Vec<u8>,
    time_index: Vec<u8>,
    aborted: Vec<AbortedTransaction>,
}

impl SegmentIndexer {
    pub(crate) fn new(base_offset: i64) -> Self {
        Self {
            base_offset,
            next_offset: base_offset,
            size: 0,
            indexed_position: 0,
            max_timestamp: NO_TIMESTAMP,
            unindexed_max: None,
            offset_index: Vec::new(),
            time_index: Vec::new(),
            aborted: Vec::new(),
        }
    }

    /// For a segment whose first batch follows a header of `bytes`.
    pub(crate) fn after_header(mut self, bytes: u64) -> Self {
        self.size = bytes;
        self
    }

    /// Indexes the segment's next batch and applies it to `producers`. An error changes neither.
    pub(crate) fn append(&mut self, batch: &Batch, producers: &mut ProducerState) -> Result<()> {
        if batch.base_offset() < self.next_offset {
            let next = self.next_offset;
            return Err(batch.corrupt(format_args!("the segment is already at offset {next}")));
        }
        let relative_offset = batch.last_offset().saturating_sub(self.base_offset);
        let relative_offset = i32::try_from(relative_offset).map_err(|_| {
            let message = format!(
                "{} ends over the limit of {} offsets after its segment's base, {}",
                batch.name(),
                i32::MAX,
                self.base_offset
            );
            Error::new(ErrorKind::LimitExceeded, message)
        })?;
        let size = self.size + batch.size() as u64;
        limits::check("segment", size, limits::SEGMENT_BYTES)?;
        self.aborted.extend(producers.apply(batch)?);

        let newest = batch.newest_timestamp();
        if newest > self.max_timestamp {
            self.max_timestamp = newest;
            self.unindexed_max = Some(relative_offset);
        }
        if self.size - self.indexed_position > INTERVAL_BYTES {
            put_offset_entry(&mut self.offset_index, relative_offset, self.size as i32);
            if let Some(offset) = self.unindexed_max.take() {
                put_time_entry(&mut self.time_index, self.max_timestamp, offset);
            }
            self.indexed_position = self.size;
        }
        self.size = size;
        self.next_offset = batch.next_offset();
        Ok(())
    }

    /// Bytes in the segment.
    pub(crate) fn size(&self) -> u64 {
        self.size
    }

    /// The greatest timestamp in the segment, or -1.
    pub(crate) fn max_timestamp(&self) -> i64 {
        self.max_timestamp
    }

    /// The `.index`.
    pub(crate) fn offset_index(&self) -> Bytes {
        Bytes::copy_from_slice(&self.offset_index)
    }

    /// The `.timeindex` of a closed segment, from whose last entry a broker takes the greatest
    /// timestamp.
    pub(crate) fn time_index(&self) -> Bytes {
        let mut index = self.time_index.clone();
        if let Some(offset) = self.unindexed_max {
            put_time_entry(&mut index, self.max_timestamp, offset);
        }
        index.into()
    }

    /// The transactions whose abort markers are in the segment.
    pub(crate) fn aborted(&self) -> &[AbortedTransaction] {
        &self.aborted
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::BatchBuilder;
    use crate::format::testing::{aborted, sample};

    /// Indexes a segment at offset 100, of 2 KiB batches that span two offsets each.
    fn index(timestamps: &[i64]) -> SegmentIndexer {
        let mut indexer = SegmentIndexer::new(100);
        let mut producers = ProducerState::default();
        for (offset, &timestamp) in (100..).step_by(2).zip(timestamps) {
            let builder = BatchBuilder::new(offset, 0).record(timestamp, None, Some(&[0; 1978]));
            let batch = builder.skip(1).build().unwrap();
            assert_eq!(batch.size(), 2048);
            indexer.append(&batch, &mut producers).unwrap();
        }
        indexer
    }

    #[test]
    fn an_entry_follows_each_stretch_of_over_4096_bytes() {
        let indexer = index(&[10, 30, 20, 20, 30, 20, 20, 40]);
        let mut offsets = Vec::new();
        let mut times = Vec::new();
        put_offset_entry(&mut offsets, 7, 3 * 2048);
        put_offset_entry(&mut offsets, 13, 6 * 2048);
        put_time_entry(&mut times, 30, 3);
        put_time_entry(&mut times, 40, 15);
        assert_eq!(indexer.offset_index(), offsets);
        assert_eq!(indexer.time_index(), times);
        assert_eq!((indexer.size(), indexer.max_timestamp()), (8 * 2048, 40));
    }

    #[test]
    fn the_closing_entry_is_added_only_for_a_new_greatest_timestamp() {
        assert_eq!(index(&[10]).time_index().len(), 12);
        assert_eq!(index(&[10, 20, 30, 40, 40]).time_index().len(), 12);
        assert!(index(&[-1, -1, -1, -1]).time_index().is_empty());
    }

    #[test]
    fn an_abort_is_indexed_in_the_segment_of_its_marker() {
        let mut producers = ProducerState::default();
        let mut first = SegmentIndexer::new(0);
        let mut second = SegmentIndexer::new(5);
        let data = BatchBuilder::new(0, 0).transactional(7).skip(5).build();
        let marker = BatchBuilder::abort(5, 0, 7, 0);
        first.append(&data.unwrap(), &mut producers).unwrap();
        second.append(&marker.unwrap(), &mut producers).unwrap();
        assert!(first.aborted().is_empty());
        assert_eq!(second.aborted(), [aborted(7, 0, 5, 6)]);
    }

    #[test]
    fn a_batch_that_does_not_fit_the_segment_is_refused() {
        let refusal = |mut indexer: SegmentIndexer, batch: Batch| {
            let result = indexer.append(&batch, &mut ProducerState::default());
            result.unwrap_err().kind()
        };
        let far = BatchBuilder::new(1 << 31, 0).skip(1).build().unwrap();
        let full = SegmentIndexer {
            size: limits::SEGMENT_BYTES - 1,
            ..SegmentIndexer::new(0)
        };
        let too_large = ErrorKind::LimitExceeded;
        assert_eq!(refusal(SegmentIndexer::new(0), far), too_large);
        assert_eq!(refusal(full, sample()), too_large);
        assert_eq!(
            refusal(SegmentIndexer::new(101), sample()),
            ErrorKind::Corrupt
        );
        assert_eq!(refusal(index(&[10]), sample()), ErrorKind::Corrupt);
    }
}
