//! A log in memory that a test appends to, forks, compacts, trims and breaks.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use segue::format::{Batch, BatchBuilder, EpochHistory, Position, Uuid};
use segue::log::{LogSource, LogView, Page};
use segue::storage::TopicIdPartition;
use segue::{Error, ErrorKind, Result, async_trait};
use tokio::sync::Notify;

use crate::support::formats::tested;

/// A batch whose records say which epoch and offset they are, so that a misplaced one shows.
pub fn batch(offsets: Range<i64>, epoch: i32) -> Batch {
    let builder = BatchBuilder::new(offsets.start, epoch);
    let builder = offsets.fold(builder, |builder, offset| {
        let value = format!("epoch {epoch}, offset {offset}");
        builder.record(1000 + offset, None, Some(value.as_bytes()))
    });
    tested(builder.build().unwrap())
}

pub struct MemoryLog {
    partition: TopicIdPartition,
    contents: Mutex<Contents>,
    changed: Notify,
}

#[derive(Default)]
struct Contents {
    batches: Vec<Batch>,
    epochs: Vec<(i32, i64)>,
    start: i64,
    local_start: i64,
    end: i64,
    failures: Vec<ErrorKind>,
}

impl Contents {
    fn view(&self) -> LogView {
        let history = EpochHistory::new(self.epochs.iter().copied()).unwrap();
        LogView::new(self.start..self.end, history).with_local_start(self.local_start)
    }
}

impl MemoryLog {
    /// An empty `orders-0` whose leader has epoch 1.
    pub fn new() -> Arc<Self> {
        Self::with_topic_id(Uuid::from_u128(1))
    }

    pub fn with_topic_id(topic_id: Uuid) -> Arc<Self> {
        Arc::new(Self {
            partition: TopicIdPartition::new(topic_id, "orders", 0).unwrap(),
            contents: Mutex::new(Contents {
                epochs: vec![(1, 0)],
                ..Contents::default()
            }),
            changed: Notify::new(),
        })
    }

    /// Appends batches of `records` records in the current epoch, until the log ends at `end`.
    pub fn append_to(&self, end: i64, records: i64) {
        self.change(|log| {
            let (epoch, _) = *log.epochs.last().unwrap();
            while log.end < end {
                let next = end.min(log.end + records);
                log.batches.push(batch(log.end..next, epoch));
                log.end = next;
            }
        });
    }

    /// Appends a batch of the current epoch, at the log's end or after a gap.
    pub fn push(&self, batch: Batch) {
        self.change(|log| {
            assert!(batch.base_offset() >= log.end);
            log.end = batch.next_offset();
            log.batches.push(batch);
        });
    }

    /// A leader of `epoch` takes over at the log's end.
    pub fn elect(&self, epoch: i32) {
        self.change(|log| log.epochs.push((epoch, log.end)));
    }

    /// A leader of `epoch` takes over that has only the offsets below `at`.
    pub fn fork(&self, at: i64, epoch: i32) {
        self.change(|log| {
            log.batches.retain(|batch| batch.next_offset() <= at);
            log.epochs.retain(|&(_, start)| start < at);
            log.epochs.push((epoch, at));
            log.end = at;
            log.local_start = log.local_start.min(at);
        });
    }

    /// Compaction removes the batches that lie wholly in `offsets`.
    pub fn compact(&self, offsets: Range<i64>) {
        self.change(|log| {
            log.batches
                .retain(|b| b.base_offset() < offsets.start || b.next_offset() > offsets.end);
        });
    }

    /// Retention deletes what is below `start`, and its epochs with it.
    pub fn retain_from(&self, start: i64) {
        self.change(|log| {
            log.batches.retain(|batch| batch.next_offset() > start);
            let owner = log.epochs.partition_point(|&(_, first)| first <= start) - 1;
            log.epochs.drain(..owner);
            log.epochs[0].1 = start;
            log.start = start;
            log.local_start = log.local_start.max(start);
        });
    }

    /// What is below `local_start` is now only in the cold tier.
    pub fn set_local_start(&self, local_start: i64) {
        self.change(|log| log.local_start = local_start);
    }

    /// The next `count` reads fail.
    pub fn fail_reads(&self, count: usize, kind: ErrorKind) {
        self.contents.lock().failures = vec![kind; count];
    }

    pub fn batches(&self) -> Vec<Batch> {
        self.contents.lock().batches.clone()
    }

    fn change(&self, change: impl FnOnce(&mut Contents)) {
        change(&mut self.contents.lock());
        self.changed.notify_waiters();
    }
}

#[async_trait]
impl LogSource for MemoryLog {
    fn partition(&self) -> &TopicIdPartition {
        &self.partition
    }

    async fn view(&self) -> Result<LogView> {
        Ok(self.contents.lock().view())
    }

    async fn read(&self, offset: i64, max_bytes: usize) -> Result<Page> {
        let mut log = self.contents.lock();
        if let Some(kind) = log.failures.pop() {
            return Err(Error::new(kind, "the log was told to fail"));
        }
        log.view().check(Position::at(offset))?;
        let first = log.batches.partition_point(|b| b.next_offset() <= offset);
        let (mut batches, mut bytes) = (Vec::<Batch>::new(), 0);
        for batch in &log.batches[first..] {
            bytes += batch.size();
            if bytes > max_bytes && !batches.is_empty() {
                return Ok(Page::new(batches, batch.base_offset()));
            }
            batches.push(batch.clone());
        }
        Ok(Page::new(batches, log.end))
    }

    async fn changed(&self, seen: &LogView) -> Result<()> {
        let changed = self.changed.notified();
        let same = self.contents.lock().view() == *seen;
        if same {
            changed.await;
        }
        Ok(())
    }
}
