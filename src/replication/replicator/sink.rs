//! The contract between a replicator and its destination.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;

use crate::Result;
use crate::format::{Batch, EpochHistory, Position};
use crate::replication::{AckTracker, Acknowledger, BatchKey, SavedCursor};

/// Where a [`Replicator`](super::Replicator) delivers batches, at least once each.
///
/// # Order
///
/// - [`start`](Self::start) comes first. It, [`rewind`](Self::rewind),
///   [`continue_past`](Self::continue_past) and [`flush`](Self::flush) are called only while no
///   other call is in flight.
/// - Many [`send`](Self::send) calls can be in flight. They begin in log order, each running as far
///   as its first wait before the next begins, and may return in any order.
/// - After a [retryable](crate::Error::is_retryable) failure of `send`, none begins until all have
///   returned and a back-off has passed. Then every unacknowledged batch is sent again, in log
///   order and before any new one, for as long as it takes. The same follows an
///   [overdue](super::ReplicatorBuilder::ack_timeout) acknowledgement, without the back-off.
/// - So a batch can arrive although the one before it failed. A sink that can only append compares
///   [`Shipment::from`] with its own end, and refuses such a batch with a retryable error.
///
/// Any other failure ends the run, once what was acknowledged is saved. The replicator puts no time
/// limit on a call, and drops one only if the run itself is dropped, or a stop
/// [times out](super::ReplicatorBuilder::stop_timeout).
#[async_trait]
pub trait Sink: Send + Sync {
    /// Delivery starts, or starts again, at the cursor's position.
    ///
    /// Whatever the sink holds from there on was never saved, and may be from a branch that has
    /// died since. A sink that mirrors the log must discard it.
    async fn start(&self, cursor: &SavedCursor) -> Result<()>;

    /// Takes one batch.
    async fn send(&self, shipment: Shipment) -> Result<Receipt>;

    /// The offsets in `discard` are on a dead branch. Delivery goes on at the cursor's position.
    ///
    /// That is below `discard` if earlier batches were still unacknowledged. The cursor is already
    /// saved, so after a crash the sink gets [`start`](Self::start) instead.
    async fn rewind(&self, cursor: &SavedCursor, discard: Range<i64>) -> Result<()>;

    /// The offsets in `dead` are on a dead branch, and [`OnFork::Continue`](super::OnFork::Continue)
    /// is about to leave them in the sink and go on with the new one.
    ///
    /// A sink that cannot hold both refuses here. Nothing of the new branch has been saved yet, so
    /// a later run can still rewind. Otherwise [`start`](Self::start) follows.
    async fn continue_past(&self, dead: Range<i64>) -> Result<()> {
        let _ = dead;
        Ok(())
    }

    /// The cursor is about to be saved at `position`, and will not be if this fails.
    ///
    /// Every record below it is acknowledged. It lies past the last batch if compaction removed
    /// what followed, which a sink that checks its own end against the cursor has to remember.
    async fn checkpoint(&self, position: Position) -> Result<()> {
        let _ = position;
        Ok(())
    }

    /// The source's records below `offset` were deleted on request, as by Kafka's `DeleteRecords`, so a
    /// sink that mirrors the log should stop serving them. The cursor is not below it. Retention is not
    /// reported, and the same offset may be reported again.
    async fn delete_records(&self, offset: i64) -> Result<()> {
        let _ = offset;
        Ok(())
    }

    /// The run is ending, with or without an error. What is acknowledged by the time this returns
    /// is saved.
    async fn flush(&self) -> Result<()> {
        Ok(())
    }
}

/// One batch on its way to a [`Sink`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Shipment {
    /// The batch, exactly as the source stores it.
    pub batch: Batch,
    /// The offset after the previous batch or, for the first, that at which delivery started.
    ///
    /// If the batch begins above it, compaction removed the offsets between. If the batch begins
    /// below it, the records below it are not wanted.
    pub from: i64,
    /// The source's epochs, at least as far as this batch. Those that retention has taken from the
    /// source while the cursor read it are still here.
    pub history: EpochHistory,
    /// What to name in a [deferred](Receipt::Deferred) acknowledgement.
    pub key: BatchKey,
    /// Where to send that acknowledgement.
    pub acks: Acknowledger,
}

impl Shipment {
    /// Makes a shipment, to test a [`Sink`] without a replicator.
    ///
    /// Its deferred acknowledgements go to `tracker`, and count if that has
    /// [tracked](AckTracker::track) the batch. The cursor to start the sink with comes from
    /// [`State::in_memory`](crate::replication::State::in_memory).
    ///
    /// ```
    /// use std::sync::Arc;
    ///
    /// use segue::format::{BatchBuilder, EpochHistory, Position, Uuid};
    /// use segue::replication::{AckLimits, AckTracker, Receipt, Shipment, Sink, State};
    /// use segue::storage::TopicIdPartition;
    ///
    /// async fn takes_a_batch(sink: &dyn Sink) -> segue::Result<()> {
    ///     let orders = TopicIdPartition::new(Uuid::random(), "orders", 0)?;
    ///     let (start, history) = (Position::at(0), EpochHistory::new([(1, 0)])?);
    ///     let state = State::in_memory();
    ///     let cursor = state.create_cursor(&orders, "test", start, &history).await?;
    ///     sink.start(cursor.saved()).await?;
    ///
    ///     let tracker = Arc::new(AckTracker::new(orders, start, AckLimits::default()));
    ///     let batch = BatchBuilder::new(0, 1).record(0, None, None).build()?;
    ///     let _ = tracker.track(&batch)?;
    ///     let receipt = sink.send(Shipment::new(batch, 0, history, tracker.clone())).await?;
    ///     assert!(receipt == Receipt::Durable || tracker.outstanding() == 0);
    ///     Ok(())
    /// }
    /// ```
    pub fn new(batch: Batch, from: i64, history: EpochHistory, tracker: Arc<AckTracker>) -> Self {
        Self {
            key: tracker.key(&batch),
            acks: Acknowledger::new(tracker),
            batch,
            from,
            history,
        }
    }
}

/// What a [`Sink`] has done with a batch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Receipt {
    /// The batch is durable, and this acknowledges it.
    Durable,
    /// The sink will acknowledge it through [`Shipment::acks`], without waiting for more batches,
    /// or be sent it again after the [time-out](super::ReplicatorBuilder::ack_timeout). A batch in
    /// which compaction left no wanted record needs no acknowledgement.
    Deferred,
}
