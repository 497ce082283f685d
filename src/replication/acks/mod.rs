//! Which delivered batches are acknowledged, and so how far a cursor may be saved.
//!
//! The lock covers a hash look-up and a few words. Whatever grows with a batch happens outside it:
//! decoding one that compaction has thinned, and freeing what it took to track its records.
//! [`ledger`] keeps the batches and [`records`] the records of one.

mod acknowledger;
mod ledger;
mod records;
#[cfg(test)]
mod tests;

use parking_lot::Mutex;
use tokio::sync::Notify;

pub use self::acknowledger::Acknowledger;

use self::ledger::{Ledger, Settled};
use self::records::AckedRecords;
use crate::Result;
use crate::format::{Batch, Position};
use crate::storage::TopicIdPartition;

/// Names a batch in an acknowledgement.
///
/// After a fork another batch can have the same base offset, but never the same epoch too. A late
/// acknowledgement from the dead branch therefore names nothing.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct BatchKey {
    /// The batch's partition.
    pub partition: TopicIdPartition,
    /// The batch's own [epoch](Batch::epoch), not the current leader's.
    pub epoch: i32,
    /// The batch's [base offset](Batch::base_offset).
    pub base_offset: i64,
}

impl BatchKey {
    /// Names a batch by its parts, as when an acknowledgement comes back over a network.
    pub fn new(partition: TopicIdPartition, epoch: i32, base_offset: i64) -> Self {
        Self {
            partition,
            epoch,
            base_offset,
        }
    }
}

/// How much an [`AckTracker`] holds, from the oldest unacknowledged batch to the newest.
///
/// Acknowledged batches between the two count, since the cursor cannot pass them yet. One batch is
/// admitted whatever the limits are.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AckLimits {
    batches: usize,
    bytes: u64,
}

impl AckLimits {
    /// At most `batches` batches, of `bytes` bytes in all.
    pub const fn new(batches: usize, bytes: u64) -> Self {
        Self { batches, bytes }
    }
}

impl Default for AckLimits {
    /// 8,192 batches and 32 MiB: enough for one `fsync` or round trip to cover thousands of small
    /// batches, or to keep a gigabit link with a round trip of 250 ms full.
    fn default() -> Self {
        Self::new(8192, 32 << 20)
    }
}

/// What [`AckTracker::track`] did with a batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub enum Admission {
    /// It is tracked for the first time.
    New,
    /// It was tracked before. If it was incomplete it keeps its progress, and otherwise it starts
    /// afresh.
    Redelivered,
    /// It is new and over the [limits](AckLimits), so it is not tracked and must be held back.
    Full,
}

/// Tracks the acknowledgements of one partition's batches, from any number of threads.
///
/// They can come in any form and order, and be repeated: each delivery of a batch is reported
/// complete by exactly one call. One that names another partition, a dead epoch or a record that
/// does not exist is ignored. The cost of one does not depend on how many batches are outstanding
/// or how large they are, except that a cumulative one pays once for each batch that it passes.
///
/// ```
/// use segue::format::{BatchBuilder, Position, Uuid};
/// use segue::replication::{AckLimits, AckTracker, Admission};
/// use segue::storage::TopicIdPartition;
///
/// let orders = TopicIdPartition::new(Uuid::random(), "orders", 0)?;
/// let acks = AckTracker::new(orders, Position::at(10), AckLimits::default());
/// let batch = BatchBuilder::new(10, 3).record(0, None, None).record(0, None, None).build()?;
/// assert_eq!(acks.track(&batch)?, Admission::New);
///
/// let key = acks.key(&batch);
/// assert!(!acks.ack_record(&key, 11));
/// assert_eq!(acks.position(), Position::at(10));
/// assert!(acks.ack_record(&key, 10));
/// assert_eq!(acks.position(), Position::new(12, 3));
/// # Ok::<(), segue::Error>(())
/// ```
#[derive(Debug)]
pub struct AckTracker {
    partition: TopicIdPartition,
    limits: AckLimits,
    ledger: Mutex<Ledger>,
    changed: Notify,
}

impl AckTracker {
    /// A tracker for a reader of `partition` that has acknowledged everything below `start`.
    pub fn new(partition: TopicIdPartition, start: Position, limits: AckLimits) -> Self {
        Self {
            partition,
            limits,
            ledger: Mutex::new(Ledger::new(start)),
            changed: Notify::new(),
        }
    }

    /// The name of one of this partition's batches.
    pub fn key(&self, batch: &Batch) -> BatchKey {
        BatchKey::new(self.partition.clone(), batch.epoch(), batch.base_offset())
    }

    /// Notes that `batch` is about to be delivered. New batches must come in log order.
    ///
    /// Offsets between batches, records that compaction removed and those below the start need no
    /// acknowledgement, so a batch with no others is complete at once. The limits never hold back
    /// a redelivery, and one that the position has passed does not move it back.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it overlaps a different batch.
    pub fn track(&self, batch: &Batch) -> Result<Admission> {
        let admission = self.hold(batch)?;
        if admission != Admission::Full {
            self.settle(|ledger| ledger.release_if_empty(batch.epoch(), batch.base_offset()));
        }
        Ok(admission)
    }

    /// As [`track`](Self::track), but a batch with no records stays outstanding too.
    pub(crate) fn hold(&self, batch: &Batch) -> Result<Admission> {
        // Check first, so that a batch that is held back is not decoded on every attempt.
        if self.ledger.lock().is_full_for(batch, self.limits) {
            return Ok(Admission::Full);
        }
        let mut records = AckedRecords::if_compacted(batch);
        let admission = self.ledger.lock().admit(batch, &mut records, self.limits);
        admission.map_err(|error| error.context(&self.partition))
    }

    /// Completes a [held](Self::hold) batch if it has no record to wait for.
    pub(crate) fn release_if_empty(&self, key: &BatchKey) {
        self.apply(key, Ledger::release_if_empty);
    }

    /// Notes that there is nothing to acknowledge from the last batch tracked up to `to`.
    ///
    /// That is so after compaction. A reader that does not acknowledge calls only this, and then
    /// nothing is tracked.
    pub fn advance(&self, to: Position) {
        self.settle(|ledger| ledger.advance(to));
    }

    /// Forgets every batch, and starts again at `to`.
    pub fn seek(&self, to: Position) {
        let forgotten = std::mem::replace(&mut *self.ledger.lock(), Ledger::new(to));
        drop(forgotten);
        self.changed.notify_waiters();
    }

    /// Acknowledges a whole batch, and says whether this completed it.
    pub fn ack_batch(&self, key: &BatchKey) -> bool {
        self.apply(key, Ledger::ack_batch) > 0
    }

    /// Acknowledges the record at `offset`, and says whether this completed its batch.
    pub fn ack_record(&self, key: &BatchKey, offset: i64) -> bool {
        self.apply(key, |ledger, epoch, base| {
            ledger.ack_record(epoch, base, offset)
        }) > 0
    }

    /// Acknowledges records of any batches as if one by one, and counts the batches completed.
    pub fn ack_records<'a>(&self, records: impl IntoIterator<Item = (&'a BatchKey, i64)>) -> usize {
        let completed = records.into_iter();
        completed
            .filter(|&(key, offset)| self.ack_record(key, offset))
            .count()
    }

    /// Acknowledges `offset`, which is in the batch `key`, and everything before it. Counts the
    /// batches completed.
    pub fn ack_through(&self, key: &BatchKey, offset: i64) -> usize {
        self.apply(key, |ledger, epoch, base| {
            ledger.ack_through(epoch, base, offset)
        })
    }

    /// The position that may be saved: everything below it is acknowledged.
    ///
    /// It is inside a batch only if it started there, or after a cumulative acknowledgement.
    pub fn position(&self) -> Position {
        self.ledger.lock().position()
    }

    /// How many batches are tracked and incomplete.
    pub fn outstanding(&self) -> usize {
        self.ledger.lock().outstanding()
    }

    /// Whether this batch is tracked and incomplete.
    pub fn is_outstanding(&self, key: &BatchKey) -> bool {
        key.partition == self.partition && self.ledger.lock().is_open(key.epoch, key.base_offset)
    }

    /// Completes once the position has moved or room may have been made, counting from this call
    /// and not from the first poll. So call it before checking the tracker, and await it after.
    pub fn changed(&self) -> impl Future<Output = ()> + Send + '_ {
        self.changed.notified()
    }

    fn apply(&self, key: &BatchKey, ack: impl FnOnce(&mut Ledger, i32, i64) -> Settled) -> usize {
        if key.partition != self.partition {
            return 0;
        }
        self.settle(|ledger| ack(ledger, key.epoch, key.base_offset))
    }

    fn settle(&self, change: impl FnOnce(&mut Ledger) -> Settled) -> usize {
        let mut ledger = self.ledger.lock();
        let before = (ledger.position(), ledger.held());
        let settled = change(&mut ledger);
        let moved = before != (ledger.position(), ledger.held());
        drop(ledger);
        if moved {
            self.changed.notify_waiters();
        }
        settled.completed
    }
}
