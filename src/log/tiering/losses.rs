//! What is done about the findings of a verification: accepting a hole, and deleting orphans.

use std::future::ready;
use std::ops::Range;
use std::time::Duration;

use futures::TryStreamExt;
use rangemap::RangeSet;

use super::runner::{Garbage, Runner};
use crate::log::catalog::Depth;
use crate::log::snapshot::{overlap, without};
use crate::log::{RemoteLog, Snapshot};
use crate::storage::Mark;
use crate::{Error, ErrorKind, Result};

impl RemoteLog {
    /// Records that the loss of `offsets` is accepted, and deletes nothing. Readers then skip whatever they
    /// cannot read there, and uploads no longer fail for it. A writer that has those records still puts
    /// them back.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for offsets outside the log, and
    /// [`Unsupported`](ErrorKind::Unsupported) with a catalog of the host's, which has no place for it.
    pub async fn accept_hole(&self, offsets: Range<i64>) -> Result<()> {
        let branch = self.branch(self.fresh_snapshot(Depth::NEWEST).await?)?;
        let Range { start, end } = offsets;
        let mut log = branch.snapshot.offsets();
        let lost_start = branch.snapshot.lost_start();
        log.start = lost_start.map_or(log.start, |hole| hole.offsets.start);
        if start >= end || start < log.start || end > log.end {
            let message =
                format!("cannot accept the loss of offsets {start}..{end}: the log has {log:?}");
            return Err(Error::invalid(message).context(self.partition()));
        }
        if self.timeline.catalog.stored().is_none() {
            let message = "a catalog of the host's cannot record that a hole is accepted";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        for Range { start, end } in unreadable(self, &branch.snapshot, start..end).await? {
            let epoch = branch.snapshot.history().epoch_at(end - 1).unwrap_or(0);
            let mark = Mark::Accepted { epoch, start, end };
            Runner::new(self, &branch).mark(mark).await?;
        }
        Ok(())
    }
}

/// The parts of `offsets` that cannot be read. A hole must begin where readers fail, since the transactions that are open
/// there are aborted. If all can be read, it is the indexes that are lost, and all is returned.
async fn unreadable(
    log: &RemoteLog,
    snapshot: &Snapshot,
    offsets: Range<i64>,
) -> Result<RangeSet<i64>> {
    let all = RangeSet::from([offsets.clone()]);
    let log = log.under(snapshot.history());
    let mut lost = all.clone();
    for span in snapshot.spans(offsets.clone()) {
        let own = overlap(&span.offsets, &offsets);
        let mut reached = own.start;
        let read = log.batches_within(own.clone()).try_for_each(|batch| {
            reached = batch.next_offset();
            ready(Ok(()))
        });
        match read.await {
            Ok(()) if snapshot.has(own.clone()) => lost.remove(own),
            Err(error) if error.is_loss() => lost.remove(own.start..reached),
            Err(error) if !error.is_damage() && !error.is_missing_key() => return Err(error),
            _ => {}
        }
    }
    if lost.is_empty() && !snapshot.layout.accepted.overlaps(&offsets) {
        return Ok(all);
    }
    Ok(without(&lost, &snapshot.layout.accepted))
}

/// Deletes the objects with no manifest that are older than `age`, except in a hole.
pub(crate) async fn delete_orphans(log: &RemoteLog, age: Duration) -> Result<Vec<(String, u64)>> {
    let branch = log.branch(log.fresh_snapshot(Depth::WHOLE).await?)?;
    let runner = Runner::new(log, &branch);
    let contents = &branch.snapshot.contents;
    runner.check_broker(None)?;
    runner.check_owner(None).await?;
    let mut gaps = branch.snapshot.gaps();
    let mut garbage = Garbage::default();
    gaps.extend(branch.snapshot.lost_start().map(|hole| hole.offsets));
    for orphan in &contents.orphans {
        // It may reach as far as the next segment.
        let start = orphan.start_offset;
        let next = contents.starting(start.saturating_add(1)..i64::MAX).next();
        let reach = start..next.map_or(i64::MAX, |next| next.start_offset());
        let is_old = orphan.object.modified.elapsed().unwrap_or_default() >= age;
        garbage
            .orphans
            .extend((is_old && !gaps.overlaps(&reach)).then(|| orphan.clone()));
    }
    runner.clean_up(&garbage).await?;
    let objects = garbage.orphans.into_iter().map(|orphan| orphan.object);
    Ok(objects.map(|object| (object.key, object.size)).collect())
}
