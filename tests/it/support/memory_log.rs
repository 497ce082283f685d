//! A plain log in memory that remembers every state it has been in. It is both the hot log and the
//! truth that reads are checked against.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use segue::format::{Batch, BatchBuilder, EpochHistory, Position, Uuid};
use segue::log::{LogSource, LogView, Page};
use segue::storage::TopicIdPartition;
use segue::{Error, ErrorKind, Result};
use tokio::sync::Notify;

use crate::support::formats::tested;

pub const WRONG: &str = "WRONG BYTES were delivered";
pub const SKIPPED: &str = "AN OFFSET WAS PASSED that was not acknowledged, absent or reported lost";

/// A batch whose values name its epoch and their offsets. Its size depends on `records` alone.
pub fn batch(offsets: Range<i64>, epoch: i32) -> Batch {
    let mut builder = BatchBuilder::new(offsets.start, epoch);
    for offset in offsets {
        let value = format!("{epoch:8} {offset:23}");
        builder = builder.record(1000 + offset, None, Some(value.as_bytes()));
    }
    tested(builder.build().unwrap())
}

/// The live branch between two changes.
///
/// `start <= local_start <= tiered <= end`, and none of them is inside a batch.
#[derive(Debug, Clone)]
pub struct Moment {
    /// From offset 0, whatever retention has taken.
    batches: Arc<Vec<Batch>>,
    pub history: EpochHistory,
    pub start: i64,
    pub deleted_below: i64,
    pub local_start: i64,
    pub tiered: i64,
    pub end: i64,
}

impl Moment {
    /// The batches that have any of `offsets`.
    pub fn between(&self, offsets: Range<i64>) -> &[Batch] {
        if offsets.is_empty() {
            return &[];
        }
        let first = self
            .batches
            .partition_point(|batch| batch.next_offset() <= offsets.start);
        let after = self
            .batches
            .partition_point(|batch| batch.base_offset() < offsets.end);
        &self.batches[first..after]
    }

    /// `offset`, or the base of the batch that it is inside.
    pub fn border(&self, offset: i64) -> i64 {
        self.between(offset..offset + 1)
            .first()
            .map_or(offset, Batch::base_offset)
    }

    pub fn has(&self, batch: &Batch) -> bool {
        self.between(batch.base_offset()..batch.next_offset()) == std::slice::from_ref(batch)
    }

    /// Whether a reader at `position` has read this branch.
    pub fn leads_to(&self, position: Position) -> bool {
        position.offset <= self.end && self.history.position_at(position.offset) == position
    }

    pub fn epoch(&self) -> i32 {
        self.history.latest_epoch().unwrap()
    }

    fn push(&mut self, batch: Batch) {
        assert!(batch.base_offset() >= self.end);
        self.end = batch.next_offset();
        Arc::make_mut(&mut self.batches).push(batch);
    }

    fn view(&self) -> LogView {
        LogView::new(self.start..self.end, self.history.clone())
            .with_local_start(self.local_start)
            .with_deleted_below(self.deleted_below)
    }
}

pub struct MemoryLog {
    partition: TopicIdPartition,
    moments: Mutex<Vec<Arc<Moment>>>,
    changes: Notify,
    /// Whether it stands for both tiers, and so reads below its local start.
    is_whole: bool,
    /// What its next reads fail with.
    failures: Mutex<Vec<ErrorKind>>,
}

impl MemoryLog {
    /// An empty hot log in epoch 0.
    pub fn empty() -> Arc<Self> {
        Self::of(
            TopicIdPartition::new(Uuid::from_name(b"events"), "events", 0).unwrap(),
            0,
            false,
        )
    }

    /// Both tiers of an empty `orders-0`, whose leader has epoch 1.
    pub fn new() -> Arc<Self> {
        Self::with_topic_id(Uuid::from_u128(1))
    }

    pub fn with_topic_id(id: Uuid) -> Arc<Self> {
        Self::of(TopicIdPartition::new(id, "orders", 0).unwrap(), 1, true)
    }

    fn of(partition: TopicIdPartition, epoch: i32, is_whole: bool) -> Arc<Self> {
        let first = Moment {
            batches: Arc::default(),
            history: EpochHistory::new([(epoch, 0)]).unwrap(),
            start: 0,
            deleted_below: 0,
            local_start: 0,
            tiered: 0,
            end: 0,
        };
        Arc::new(Self {
            partition,
            is_whole,
            failures: Mutex::default(),
            moments: Mutex::new(vec![Arc::new(first)]),
            changes: Notify::new(),
        })
    }

    pub fn now(&self) -> Arc<Moment> {
        self.moments.lock().last().unwrap().clone()
    }

    /// The number of the present moment. The first is 0.
    pub fn clock(&self) -> usize {
        self.moments.lock().len() - 1
    }

    /// The latest moment that passes `test`, of those from the one numbered `since` on.
    pub fn find(&self, since: usize, test: impl Fn(&Moment) -> bool) -> Option<Arc<Moment>> {
        let moments = self.moments.lock();
        moments[since..]
            .iter()
            .rev()
            .find(|moment| test(moment))
            .cloned()
    }

    pub fn change(&self, change: impl FnOnce(&mut Moment)) {
        let mut moment = Moment::clone(&self.now());
        change(&mut moment);
        self.moments.lock().push(Arc::new(moment));
        self.changes.notify_waiters();
    }

    /// Appends `count` batches of `records` each.
    pub fn append(&self, count: usize, records: i64) {
        self.append_to(self.now().end + count as i64 * records, records);
    }

    /// Appends batches of `records` each, until the log ends at `end`.
    pub fn append_to(&self, end: i64, records: i64) {
        self.change(|log| {
            while log.end < end {
                log.push(batch(log.end..end.min(log.end + records), log.epoch()));
            }
        });
    }

    /// Appends a batch of the current epoch, at the log's end or after a gap.
    pub fn push(&self, batch: Batch) {
        self.change(|log| log.push(batch));
    }

    /// Appends offsets that have no batch, as compaction leaves them.
    pub fn skip(&self, offsets: i64) {
        self.change(|log| log.end += offsets);
    }

    /// Elects a leader whose log ends at `offset`, or at the start if that has passed it.
    pub fn fork(&self, offset: i64) {
        self.fork_as(offset, self.now().epoch() + 1);
    }

    /// A leader of `epoch` takes over at the log's end.
    pub fn elect(&self, epoch: i32) {
        self.fork_as(self.now().end, epoch);
    }

    pub fn fork_as(&self, offset: i64, epoch: i32) {
        self.change(|log| {
            let end = offset.max(log.start);
            let kept = log
                .history
                .entries()
                .iter()
                .copied()
                .filter(|entry| entry.1 < end);
            log.history = EpochHistory::new(kept.chain([(epoch, end)])).unwrap();
            Arc::make_mut(&mut log.batches).retain(|batch| batch.next_offset() <= end);
            log.local_start = log.local_start.min(end);
            log.tiered = log.tiered.min(end);
            log.end = end;
        });
    }

    /// Compaction removes the batches that lie wholly in `offsets`.
    pub fn compact(&self, offsets: Range<i64>) {
        let stays = |b: &Batch| b.base_offset() < offsets.start || b.next_offset() > offsets.end;
        self.change(|log| Arc::make_mut(&mut log.batches).retain(stays));
    }

    /// Retention deletes what is below `start`, and its epochs with it.
    pub fn retain_from(&self, start: i64) {
        self.change(|log| {
            let first = (log.history.epoch_at(start).unwrap(), start);
            let later = log
                .history
                .entries()
                .iter()
                .copied()
                .filter(|entry| entry.1 > start);
            log.history = EpochHistory::new([first].into_iter().chain(later)).unwrap();
            (log.start, log.local_start) = (start, log.local_start.max(start));
        });
    }

    /// The next `count` reads fail.
    pub fn fail_reads(&self, count: usize, kind: ErrorKind) {
        *self.failures.lock() = vec![kind; count];
    }

    pub fn batches(&self) -> Vec<Batch> {
        let log = self.now();
        log.between(log.start..log.end).to_vec()
    }

    pub fn delete_locally(&self, below: i64) {
        self.change(|log| log.local_start = below);
    }

    /// Asserts that `batches` are all that the log had in `offsets`, at some moment from `since` on.
    #[track_caller]
    pub fn check_page(&self, since: usize, offsets: Range<i64>, batches: &[Batch]) {
        let equal =
            |log: &Moment| offsets.end <= log.end && log.between(offsets.clone()) == batches;
        if self.find(since, equal).is_some() {
            return;
        }
        let in_order = batches.is_sorted_by(|a, b| a.next_offset() <= b.base_offset());
        let among = |log: &Moment| {
            let all = log.between(offsets.clone());
            in_order && batches.iter().all(|batch| all.contains(batch))
        };
        let broken = if self.find(since, among).is_some() {
            SKIPPED
        } else {
            WRONG
        };
        let now = self.now();
        panic!(
            "{broken}: offsets {offsets:?} gave {batches:?}, but the log, which ends at {}, has {:?}",
            now.end,
            now.between(offsets.clone())
        );
    }
}

#[async_trait]
impl LogSource for MemoryLog {
    fn partition(&self) -> &TopicIdPartition {
        &self.partition
    }

    async fn view(&self) -> Result<LogView> {
        Ok(self.now().view())
    }

    async fn read(&self, offset: i64, max_bytes: usize) -> Result<Page> {
        let log = self.now();
        if let Some(kind) = self.failures.lock().pop() {
            return Err(Error::new(kind, "the log was told to fail"));
        }
        if offset < log.local_start && !self.is_whole {
            return Err(not_local(offset));
        }
        log.view().check(Position::at(offset))?;
        let mut page = Page::new(Vec::new(), log.end);
        let mut bytes = 0;
        for batch in log.between(offset..log.end) {
            bytes += batch.size();
            if let Some(last) = page.batches.last().filter(|_| bytes > max_bytes) {
                page.next_offset = last.next_offset();
                break;
            }
            page.batches.push(batch.clone());
        }
        Ok(page)
    }

    async fn changed(&self, seen: &LogView) -> Result<()> {
        let change = self.changes.notified();
        if self.now().view() == *seen {
            change.await;
        }
        Ok(())
    }
}

pub fn not_local(offset: i64) -> Error {
    Error::new(
        ErrorKind::BelowStart,
        format!("offset {offset} has left the hot log"),
    )
}
