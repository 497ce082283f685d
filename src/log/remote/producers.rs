//! Which transactions are open at an offset: a segment's snapshot, and the batches after it.
//!
//! Snapshots and indexes know nothing from before a *break*: a hole, or a segment whose writer could not
//! see what preceded it. So each transaction that was open at a break is followed to its marker in the
//! batches themselves. If that is lost, the transaction never counts as committed.

use std::future::ready;

use futures::{StreamExt, TryStreamExt};

use super::RemoteLog;
use super::timeline::hints;
use super::walk::Walk;
use crate::format::{AbortedTransaction, ProducerState};
use crate::log::catalog::Depth;
use crate::log::snapshot::Snapshot;
use crate::storage::IndexType;
use crate::{ErrorKind, Result};

/// How many segments back to look for a usable snapshot before scanning the whole log.
const SNAPSHOTS_TRIED: usize = 4;

#[derive(Debug, Default)]
pub(crate) struct Transactions {
    pub(crate) producers: ProducerState,
    /// Those that were open at a break and did not commit. No index can be relied on to have them.
    pub(crate) aborted: Vec<AbortedTransaction>,
}

/// The state at `offset`. Nothing is open after a hole, or it would hold back committed reads for good.
pub(crate) async fn transactions_before(log: &RemoteLog, offset: i64) -> Result<Transactions> {
    let mut snapshot = log.snapshot(i64::MAX).await?;
    if offset > snapshot.offsets().start && snapshot.find(offset - 1).is_none() {
        // A partition record can be listed before the segments that it counts.
        log.timeline.catalog.refresh(Depth::WHOLE).await?;
        snapshot = log.snapshot(i64::MAX).await?;
    }
    transactions_at(log, &snapshot, offset).await
}

pub(crate) async fn transactions_at(
    log: &RemoteLog,
    snapshot: &Snapshot,
    offset: i64,
) -> Result<Transactions> {
    let log = &log.under(snapshot.history());
    let mut found = Transactions {
        producers: replay(log, snapshot, offset).await?,
        aborted: Vec::new(),
    };
    for at in snapshot.breaks().into_iter().take_while(|at| *at < offset) {
        let mut open = replay(log, snapshot, at).await?.only_open();
        let stretch = snapshot.layout.live.get(&(at - 1));
        let end = stretch.map_or(at, |stretch| stretch.end.min(offset));
        let mut walk = None;
        while at < end && open.first_open_offset().is_some() {
            let walk = match &mut walk {
                Some(walk) => walk,
                none => none.insert(Walk::new(log.clone(), at).await?),
            };
            let Some(batch) = walk.next_batch_before(end).await? else {
                break;
            };
            if batch.is_control() {
                found.aborted.extend(open.apply(&batch)?);
            }
        }
        if end == offset {
            found.producers.add_open(&open);
        } else if snapshot.skip_accepted(end).is_some() {
            let lost = |(first, producer)| AbortedTransaction::new(producer, first..=end, first);
            found.aborted.extend(open.open_transactions().map(lost));
        } else if at < end && open.first_open_offset().is_some() {
            return Err(snapshot.absence(end));
        }
    }
    Ok(found)
}

/// The state at `offset`, as far as the unbroken run of segments before it tells.
async fn replay(log: &RemoteLog, snapshot: &Snapshot, offset: i64) -> Result<ProducerState> {
    let run = snapshot.layout.live.get(&(offset - 1));
    let mut start = run
        .map_or(offset, |run| run.start)
        .max(snapshot.offsets().start);
    let (mut from, mut producers) = (offset, None);
    for _ in 0..SNAPSHOTS_TRIED {
        let Some(span) = snapshot.find(from - 1).filter(|_| from > start) else {
            break;
        };
        producers = stored_producers(log, snapshot, from).await?;
        if producers.is_some() {
            start = from;
            break;
        }
        from = span.segment.start_offset();
    }
    loop {
        let mut state = producers.take().unwrap_or_default();
        let batches =
            log.batches_within(start..offset)
                .take(if start < offset { usize::MAX } else { 0 });
        let scanned = batches
            .try_for_each(|batch| ready(state.apply(&batch).map(drop)))
            .await;
        match scanned {
            // Retention has overtaken the scan.
            Err(error)
                if error.kind() == ErrorKind::BelowStart
                    && let Some(gone) = error.offsets().filter(|gone| gone.end > start) =>
            {
                start = gone.end;
            }
            scanned => return scanned.map(|()| state),
        }
    }
}

/// The producer snapshot of the segment that ends at `offset`, if there is one and it is good.
pub(super) async fn stored_producers(
    log: &RemoteLog,
    snapshot: &Snapshot,
    offset: i64,
) -> Result<Option<ProducerState>> {
    let last = snapshot.find(offset - 1).map(|span| span.segment);
    let Some(segment) = last.filter(|segment| segment.offsets().end == offset) else {
        return Ok(None);
    };
    let stored = hints(log.storage(), &segment, IndexType::ProducerSnapshot).await?;
    Ok(ProducerState::parse(&stored).ok())
}
