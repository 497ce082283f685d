//! Which transactions are open at an offset: a segment's snapshot, and the batches after it.
//!
//! Snapshots and indexes know nothing from before a *break*: a hole, or a segment whose writer could not
//! see what preceded it. So each transaction that was open at a break is followed to its marker in the
//! batches themselves. If that is lost, the transaction never counts as committed.

use std::future::ready;
use std::ops::Range;

use futures::TryStreamExt;
use futures::future::BoxFuture;

use super::RemoteLog;
use super::timeline::hints;
use super::walk::Walk;
use crate::format::{AbortedTransaction, ProducerState};
use crate::log::catalog::Depth;
use crate::log::snapshot::Snapshot;
use crate::storage::{IndexType, RemoteStorageManager};
use crate::{ErrorKind, Result};

/// How many segments back to look for a usable snapshot before scanning the whole log.
const SNAPSHOTS_TRIED: usize = 4;

#[derive(Debug, Default)]
pub(crate) struct Transactions {
    pub(crate) producers: ProducerState,
    /// Those that were open at a break and did not commit. No index can be relied on to have them.
    pub(crate) aborted: Vec<AbortedTransaction>,
    /// False if a transaction that began in or before a hole may be open too.
    pub(crate) is_complete: bool,
}

/// The state at `offset`. Nothing is open after a hole, or it would hold back committed reads for good.
pub(crate) fn transactions_before(
    log: &RemoteLog,
    offset: i64,
) -> BoxFuture<'_, Result<Transactions>> {
    Box::pin(async move {
        let mut snapshot = log.snapshot(i64::MAX).await?;
        if offset > snapshot.offsets().start && snapshot.find(offset - 1).is_none() {
            // A partition record can be listed before the segments that it counts.
            log.timeline.catalog.refresh(Depth::WHOLE).await?;
            snapshot = log.snapshot(i64::MAX).await?;
        }
        transactions_at(log, &snapshot, offset).await
    })
}

pub(crate) async fn transactions_at(
    log: &RemoteLog,
    snapshot: &Snapshot,
    offset: i64,
) -> Result<Transactions> {
    let log = &log.under(snapshot.history());
    let mut found = replay(log, snapshot, offset).await?;
    for at in snapshot.breaks().into_iter().take_while(|at| *at < offset) {
        match follow(log, snapshot, at..offset, &mut found).await {
            // Retention has taken the break meanwhile.
            Err(error) if error.kind() == ErrorKind::BelowStart => {}
            followed => followed?,
        }
    }
    Ok(found)
}

/// Adds to `found` what became, within `offsets`, of the transactions that were open at their start.
async fn follow(
    log: &RemoteLog,
    snapshot: &Snapshot,
    offsets: Range<i64>,
    found: &mut Transactions,
) -> Result<()> {
    let at = offsets.start;
    let mut open = replay(log, snapshot, at).await?.producers.only_open();
    let stretch = snapshot.layout.live.get(&(at - 1));
    let end = stretch.map_or(at, |stretch| stretch.end.min(offsets.end));
    let is_pending = |open: &ProducerState| at < end && open.first_open_offset().is_some();
    let mut skipped_from = None;
    if is_pending(&open) {
        let mut walk = Walk::new(log.clone(), at).await?;
        while is_pending(&open)
            && let Some(batch) = walk.next_batch_before(end).await?
            && walk.skipped_from.is_none()
        {
            if batch.is_control() {
                found.aborted.extend(open.apply(&batch)?);
            }
        }
        skipped_from = walk.skipped_from;
    }
    let is_cut_short = end < offsets.end && snapshot.skip_accepted(end).is_some();
    if let Some(hole) = skipped_from.or(is_cut_short.then_some(end)) {
        let lost = |(first, producer)| AbortedTransaction::new(producer, first..=hole, first);
        found.aborted.extend(open.open_transactions().map(lost));
    } else if end == offsets.end {
        found.producers.add_open(&open);
    } else if is_pending(&open) {
        return Err(snapshot.absence(end));
    }
    Ok(())
}

/// The state at `offset`, as far as the unbroken run of segments before it tells.
async fn replay(log: &RemoteLog, snapshot: &Snapshot, offset: i64) -> Result<Transactions> {
    let run = snapshot.layout.live.get(&(offset - 1));
    let first = snapshot.offsets().start;
    let mut start = run.map_or(offset, |run| run.start).max(first);
    let mut from = offset;
    let mut found = Transactions {
        is_complete: start == first,
        ..Transactions::default()
    };
    for _ in 0..SNAPSHOTS_TRIED {
        let Some(span) = snapshot.find(from - 1).filter(|_| from > start) else {
            break;
        };
        if let Some(producers) = stored_producers(log.storage(), snapshot, from).await? {
            (start, found.producers, found.is_complete) = (from, producers, true);
            break;
        }
        from = span.segment.start_offset();
    }
    while start < offset {
        let apply = |batch| ready(found.producers.apply(&batch).map(drop));
        let Err(error) = log.batches_within(start..offset).try_for_each(apply).await else {
            break;
        };
        // Retention may have overtaken the scan.
        let is_below = error.kind() == ErrorKind::BelowStart;
        let gone = error.offsets().filter(|gone| is_below && gone.end > start);
        (start, found.producers) = (gone.ok_or(error)?.end, ProducerState::default());
    }
    Ok(found)
}

/// The producer snapshot of the segment that ends at `offset`, if there is one and it is good.
pub(crate) async fn stored_producers(
    storage: &dyn RemoteStorageManager,
    snapshot: &Snapshot,
    offset: i64,
) -> Result<Option<ProducerState>> {
    let last = snapshot.find(offset - 1).map(|span| span.segment);
    let Some(segment) = last.filter(|segment| segment.offsets().end == offset) else {
        return Ok(None);
    };
    if !segment.is_kafka() {
        return Ok(Some(ProducerState::default()));
    }
    let stored = hints(storage, &segment, IndexType::ProducerSnapshot).await?;
    Ok(ProducerState::parse(&stored).ok())
}
