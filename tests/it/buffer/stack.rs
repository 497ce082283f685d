//! All that lies between a [`MemoryLog`], a store and a reader, and the host's work on it.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use segue::format::{Batch, EpochHistory, Uuid};
use segue::log::{LogSource, RemoteLog, Retention, TieredLog};
use segue::prefetch::PrefetchOptions;
use segue::replication::ReadBuffer;
use segue::storage::{Bucket, IndexType, LogSegmentData};
use segue::{RemoteStorageManager, Result, Segue};
use tempfile::NamedTempFile;
use tokio::time::sleep;

use crate::support::formats::{tested_header, tested_name, tested_stack};
use crate::support::memory_log::{MemoryLog, Moment};
use crate::support::ms;
use crate::support::segments::Segment;

/// A broker deletes segments some time after it has moved its start past them.
const DELETE_DELAY_MS: u64 = 10;

pub struct Stack {
    pub broker: Arc<MemoryLog>,
    pub segue: Segue,
    /// The host's own handle on the cold tier. The buffer's has the same catalog.
    pub remote: RemoteLog,
    pub buffer: ReadBuffer,
    pub capacity: Cell<u64>,
}

impl Stack {
    /// `hot` stands before `broker`. The catalog is not loaded, and the buffer is off.
    pub fn new(
        broker: Arc<MemoryLog>,
        hot: Arc<dyn LogSource>,
        bucket: Bucket,
        options: &PrefetchOptions,
    ) -> Self {
        let segue = tested_stack(Segue::new(bucket, options).unwrap());
        let open = || segue.log_through(Arc::new(segue.clone()), broker.partition().clone());
        let remote = open();
        let tiered = TieredLog::new(hot, open()).unwrap();
        remote.set_history(broker.now().history.clone());
        Self {
            broker,
            segue,
            remote,
            buffer: ReadBuffer::new(Arc::new(tiered)),
            capacity: Cell::new(0),
        }
    }

    pub fn resize(&self, capacity: u64) {
        self.capacity.set(capacity);
        self.buffer.set_capacity(capacity);
    }

    /// Forks the log, and does not tell the buffer.
    pub fn fork(&self, offset: i64) {
        self.broker.fork(offset);
        self.remote.set_history(self.broker.now().history.clone());
    }

    /// Uploads what is not tiered below `end`, as one segment. After an election in the meantime, it
    /// does not count as tiered, so the next segment overlaps it.
    pub async fn tier(&self, end: i64) -> Result<()> {
        let log = self.broker.now();
        let offsets = log.tiered..end;
        let batches = log.between(offsets.clone());
        let pieces: Vec<&[u8]> = batches.iter().map(|batch| &batch.bytes()[..]).collect();
        let file = NamedTempFile::new().unwrap();
        let bytes = [tested_header(), &pieces.concat()].concat();
        std::fs::write(file.path(), &bytes).unwrap();
        let data = LogSegmentData::new(file.path())
            .with_index(IndexType::Offset, offset_index(offsets.start, batches));

        // As in Kafka, each attempt has an id of its own.
        self.broker.change(|_| {});
        let id = Uuid::from_name(&self.broker.clock().to_be_bytes());
        let partition = self.broker.partition().clone();
        let epochs = epochs_of(&log, &offsets);
        let segment = Segment::builder(
            partition,
            id,
            offsets.start..=end - 1,
            bytes.len() as u64,
            epochs,
        );
        self.segue
            .copy_log_segment_data(&segment.format(tested_name()).build()?, &data)
            .await?;
        self.remote.refresh().await?;
        if self.broker.now().epoch() == log.epoch() {
            self.broker.change(|log| log.tiered = end);
        }
        Ok(())
    }

    /// Moves the log start, and returns how many segments that deleted.
    pub async fn retain_from(&self, start: i64) -> Result<usize> {
        self.broker.change(|log| log.start = start);
        sleep(ms(DELETE_DELAY_MS)).await;
        Ok(self
            .remote
            .apply_retention(Retention::BelowOffset(start))
            .await?
            .len())
    }
}

fn epochs_of(log: &Moment, offsets: &Range<i64>) -> EpochHistory {
    let first = (log.history.epoch_at(offsets.start).unwrap(), offsets.start);
    let later = log.history.entries().iter().copied();
    let later = later.filter(|entry| offsets.start < entry.1 && entry.1 < offsets.end);
    EpochHistory::new([first].into_iter().chain(later)).unwrap()
}

/// An entry for every other batch.
fn offset_index(base: i64, batches: &[Batch]) -> Vec<u8> {
    let mut index = Vec::new();
    let mut position = tested_header().len();
    for (number, batch) in batches.iter().enumerate() {
        if number % 2 == 1 {
            index.extend(((batch.last_offset() - base) as i32).to_be_bytes());
            index.extend((position as i32).to_be_bytes());
        }
        position += batch.size();
    }
    index
}
