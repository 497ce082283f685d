//! Deletes the oldest segments.
//!
//! On a bucket the new log start is recorded first. Everything below it is then unreachable, and
//! can be deleted in any order.
//!
//! A host's catalog has no partition record, so there the order of deletes must keep the log valid
//! at every step. Dead branches are deleted first and the head last, because the head's history is
//! what marks them dead. Live segments are deleted by end offset, so that the start only rises and
//! no hole opens.

use std::ops::Range;

use futures::{StreamExt, TryStreamExt, stream};

use super::RemoteLog;
use super::timeline::live_end;
use crate::format::EpochHistory;
use crate::log::LogView;
use crate::log::catalog::Depth;
use crate::storage::{Bounds, RemoteLogSegmentMetadata, SegmentState};
use crate::{Error, ErrorKind, Result};

/// Segments that are deleted at once. S3 allows a prefix 3,500 deletes a second, and this makes 1,500.
const DELETES_AT_ONCE: usize = 16;

/// Which part of a log to delete. Only whole segments are deleted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Retention {
    /// The offsets below this one.
    BelowOffset(i64),
    /// The segments from the log start up to the first that has a record at or after this time, in
    /// milliseconds since the Unix epoch. A segment with no timestamps, or with one that lay in the
    /// future, counts from when it was tiered.
    OlderThan(i64),
}

/// What retention will delete.
struct Expiry {
    view: LogView,
    segments: Vec<RemoteLogSegmentMetadata>,
    /// Where the log starts without them.
    start: i64,
}

impl RemoteLog {
    /// The segments that `retention` expires, in the order in which to
    /// [`delete`](Self::delete_segment) them. Nothing is changed.
    pub async fn expired_segments(
        &self,
        retention: Retention,
    ) -> Result<Vec<RemoteLogSegmentMetadata>> {
        Ok(self.fresh_expiry(retention).await?.segments)
    }

    /// Computes the expiry. If anything has expired, it is computed again from a full listing.
    async fn fresh_expiry(&self, retention: Retention) -> Result<Expiry> {
        self.timeline.catalog.refresh(Depth::Newest).await?;
        let expiry = self.expiry(retention).await?;
        if expiry.segments.is_empty() && expiry.start == expiry.view.start {
            return Ok(expiry);
        }
        self.timeline.catalog.refresh(Depth::Whole).await?;
        self.expiry(retention).await
    }

    async fn expiry(&self, retention: Retention) -> Result<Expiry> {
        let view = self.view().await?;
        let shape = self.timeline.catalog.shape(i64::MAX).await?;
        let unreadable = shape.unreadable.iter().map(|segment| segment.start_offset);
        let mut segments = self.segments().await?;
        // A segment in a newer epoch than the history's is not dead: the history is out of date.
        segments.retain(|segment| {
            segment.state() != SegmentState::CopyStarted
                && segment.leader_epochs().epoch_at(segment.end_offset())
                    <= view.history.latest_epoch()
        });
        let end_of = |segment: &RemoteLogSegmentMetadata| {
            let start = segment.start_offset().max(view.start);
            let live = segment.state() == SegmentState::CopyFinished;
            Some(live_end(segment, &view.history, start)).filter(|end| live && *end > start)
        };
        let cut = match retention {
            Retention::BelowOffset(offset) => offset,
            Retention::OlderThan(time) => {
                let young = segments.iter().filter(|s| age_counts_from(s) >= time);
                let kept = young.filter(|s| end_of(s).is_some());
                // The age of an unreadable segment is not known.
                let kept = kept.map(RemoteLogSegmentMetadata::start_offset);
                kept.chain(unreadable.clone()).min().unwrap_or(i64::MAX)
            }
        };
        let has_live = segments.iter().any(|segment| end_of(segment).is_some());
        let everything = has_live && cut >= view.high_watermark;
        // With no live segment to say where the cut is, a dead one expires by its own age.
        let is_old = |segment: &RemoteLogSegmentMetadata| match retention {
            Retention::OlderThan(time) if !has_live => age_counts_from(segment) < time,
            _ => true,
        };
        let kept = segments
            .iter()
            .filter(|s| end_of(s).is_some_and(|end| end > cut));
        let kept = kept.map(RemoteLogSegmentMetadata::start_offset).min();
        let start = kept.unwrap_or(view.high_watermark).min(cut).max(view.start);
        segments.retain(|segment| match end_of(segment) {
            Some(end) => end <= cut,
            None => {
                everything
                    || segment.start_offset() < shape.bounds.start
                    || (segment.start_offset() < cut && is_old(segment))
                    || segment.state() == SegmentState::DeleteStarted
            }
        });
        segments.sort_by_cached_key(|segment| {
            let last_epoch = segment.leader_epochs().epoch_at(segment.end_offset());
            let has_dead_tail = end_of(segment) != Some(segment.offsets().end);
            (end_of(segment), !has_dead_tail, last_epoch)
        });
        Ok(Expiry {
            view,
            segments,
            start,
        })
    }

    /// Deletes a segment from the store, and takes it through the catalog's states. If the log starts
    /// with it, the start is raised first.
    pub async fn delete_segment(&self, segment: &RemoteLogSegmentMetadata) -> Result<()> {
        let catalog = &self.timeline.catalog;
        if catalog.keeps_records() && segment.state() == SegmentState::CopyFinished {
            let view = self.view().await?;
            let end_of = |segment: &RemoteLogSegmentMetadata| {
                live_end(
                    segment,
                    &view.history,
                    segment.start_offset().max(view.start),
                )
            };
            let end = end_of(segment);
            if segment.start_offset() <= view.start && end > view.start {
                let others = catalog.list(0..end).await?;
                let others = others.iter().filter(|other| {
                    other.id() != segment.id()
                        && other.state() == SegmentState::CopyFinished
                        && end_of(other) > other.start_offset().max(view.start)
                });
                let start = others.map(RemoteLogSegmentMetadata::start_offset).min();
                self.raise_start(&view, start.unwrap_or(end)).await?;
            }
        }
        self.remove(segment).await
    }

    /// Deletes a segment that the log does not need.
    pub(in crate::log) async fn remove(&self, segment: &RemoteLogSegmentMetadata) -> Result<()> {
        let (catalog, storage) = (&self.timeline.catalog, &self.timeline.storage);
        catalog.enter(segment, SegmentState::DeleteStarted).await?;
        storage.delete_log_segment_data(segment).await?;
        catalog.enter(segment, SegmentState::DeleteFinished).await
    }

    async fn raise_start(&self, view: &LogView, start: i64) -> Result<()> {
        let (catalog, next_offset) = (&self.timeline.catalog, view.high_watermark);
        // A host's history may be a deposed leader's, so it is recorded only as far as it is tiered.
        let history = match self.pinned.is_some() || self.timeline.has_host() {
            true => view.history.through(next_offset, -1),
            false => view.history.clone(),
        };
        let bounds = Bounds {
            start: start.max(view.start),
            deleted_below: view.deleted_below,
            epoch: history.latest_epoch().unwrap_or(-1),
            next_offset,
        };
        catalog.record(bounds, &history).await
    }

    /// Deletes the [expired segments](Self::expired_segments), and returns them. If it is
    /// interrupted, the log is whole from some later start, and a second call finishes the job.
    pub async fn apply_retention(
        &self,
        retention: Retention,
    ) -> Result<Vec<RemoteLogSegmentMetadata>> {
        self.apply_retention_with(retention, |_, _| {}).await
    }

    /// As [`apply_retention`](Self::apply_retention). `progress` is given the segments that have been
    /// deleted and the segments in all.
    pub async fn apply_retention_with(
        &self,
        retention: Retention,
        progress: impl FnMut(u64, u64) + Send,
    ) -> Result<Vec<RemoteLogSegmentMetadata>> {
        self.expire(self.fresh_expiry(retention).await?, progress)
            .await
    }

    /// Expires the offsets below `cut`, unless the catalog has a later epoch than `history`.
    pub(crate) async fn retain_as_leader(&self, history: &EpochHistory, cut: i64) -> Result<()> {
        self.timeline.catalog.refresh(Depth::Whole).await?;
        let log = self.under(history);
        let expiry = log.expiry(Retention::BelowOffset(cut)).await?;
        self.check_leader(history).await?;
        log.expire(expiry, |_, _| {}).await.map(drop)
    }

    /// The log start, if segments that retention expired are still in the store.
    pub(crate) async fn unfinished_retention(&self) -> Result<Option<i64>> {
        let catalog = &self.timeline.catalog;
        let start = catalog.shape(i64::MAX).await?.bounds.start;
        let is_left = |segment: &RemoteLogSegmentMetadata| {
            segment.state() != SegmentState::CopyStarted && segment.end_offset() < start
        };
        let below = catalog.list(0..start.max(0)).await?;
        Ok(below.iter().any(is_left).then_some(start))
    }

    /// Fails as [`Diverged`](ErrorKind::Diverged) if the catalog knows a later epoch than `history`.
    pub(crate) async fn check_leader(&self, history: &EpochHistory) -> Result<()> {
        let shape = self.timeline.catalog.shape(i64::MAX).await?;
        let stored = shape
            .extent
            .stretches()
            .last()
            .map_or(-1, |(epoch, _)| *epoch);
        let (ours, theirs) = (
            history.latest_epoch().unwrap_or(-1),
            stored.max(shape.bounds.epoch),
        );
        if ours >= theirs {
            return Ok(());
        }
        let message =
            format!("the leader of epoch {ours} is deposed: the bucket has epoch {theirs}");
        Err(Error::new(ErrorKind::Diverged, message))
    }

    /// The live segments under `history`, oldest first: where each begins and ends in the log, the bytes
    /// that it adds, and the time that its age counts from. They stop at one whose manifest cannot be read.
    pub(crate) async fn ages(&self, history: &EpochHistory) -> Result<Vec<(Range<i64>, u64, i64)>> {
        let (view, shape) = (
            self.under(history).view().await?,
            self.timeline.catalog.shape(i64::MAX).await?,
        );
        let unreadable = shape.unreadable.iter().map(|segment| segment.start_offset);
        let limit = unreadable
            .filter(|start| *start >= view.start)
            .min()
            .unwrap_or(i64::MAX);
        let mut reached = view.start;
        let age = |segment: RemoteLogSegmentMetadata| {
            let start = segment.start_offset().max(view.start);
            let live = start..live_end(&segment, history, start);
            let counts =
                segment.state() == SegmentState::CopyFinished && start < limit && !live.is_empty();
            let live = Some(live).filter(|_| counts)?;
            // Offsets that are dead, or also in an earlier segment, do not count towards the log's
            // size.
            let own = (live.end - live.start.max(reached)).max(0);
            reached = reached.max(live.end);
            let share = own as f64 / (segment.offsets().end - segment.start_offset()) as f64;
            Some((
                live,
                (segment.size() as f64 * share) as u64,
                age_counts_from(&segment),
            ))
        };
        Ok(self.segments().await?.into_iter().filter_map(age).collect())
    }

    async fn expire(
        &self,
        expiry: Expiry,
        mut progress: impl FnMut(u64, u64) + Send,
    ) -> Result<Vec<RemoteLogSegmentMetadata>> {
        let catalog = &self.timeline.catalog;
        let (expired, start) = (expiry.segments, expiry.start);
        if !expired.is_empty() || start > expiry.view.start {
            self.raise_start(&expiry.view, start).await?;
        }
        let at_once = if catalog.keeps_records() {
            DELETES_AT_ONCE
        } else {
            1
        };
        let remove = |segment| async move { self.remove(&segment).await };
        let mut deletes = stream::iter(expired.clone())
            .map(remove)
            .buffer_unordered(at_once);
        let (mut done, total) = (0, expired.len() as u64);
        progress(done, total);
        while deletes.try_next().await?.is_some() {
            done += 1;
            progress(done, total);
        }

        // An unreadable segment is known to lie below the start only if a readable one begins there.
        let shape = catalog.shape(i64::MAX).await?;
        let first = catalog.list(start..start.saturating_add(1)).await?;
        let mut below = shape.unreadable.clone();
        below.retain(|segment| segment.start_offset < start && !first.is_empty());
        for segment in below {
            catalog.delete_unreadable(&segment).await?;
        }
        catalog.summarise().await;
        Ok(expired)
    }
}

/// The time that a segment's age counts from. No record is newer than the upload, whatever its
/// timestamp.
fn age_counts_from(segment: &RemoteLogSegmentMetadata) -> i64 {
    match (segment.max_timestamp(), segment.event_timestamp()) {
        (..0, tiered) => tiered,
        (newest, ..=0) => newest,
        (newest, tiered) => newest.min(tiered),
    }
}
