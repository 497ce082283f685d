//! Deletes the oldest segments.
//!
//! The order makes every moment in between a valid log. Dead branches go first and the head last,
//! because the head's history is what keeps them dead; and live segments go by their ends, so that
//! the start only ever rises and no hole opens.

use super::RemoteLog;
use super::timeline::live_end;
use crate::storage::{RemoteLogSegmentMetadata, SegmentState};
use crate::{ErrorKind, Result};

/// Which part of a log to give up. Only whole segments are deleted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Retention {
    /// The offsets below this one.
    BelowOffset(i64),
    /// The segments from the log start up to the first that has a record at or after this time, in
    /// milliseconds since the Unix epoch. A segment with no timestamps counts from when it was
    /// tiered.
    OlderThan(i64),
}

impl RemoteLog {
    /// The segments that `retention` gives up, in the order in which to
    /// [`delete`](Self::delete_segment) them. Nothing is changed.
    pub async fn expired_segments(
        &self,
        retention: Retention,
    ) -> Result<Vec<RemoteLogSegmentMetadata>> {
        let view = self.view().await?;
        let mut segments = self.segments().await?;
        // One in a newer epoch than the history's is not dead: the history is out of date.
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
                let young = |s: &&RemoteLogSegmentMetadata| match s.max_timestamp() {
                    ..0 => s.event_timestamp() >= time,
                    newest => newest >= time,
                };
                let kept = segments
                    .iter()
                    .filter(young)
                    .filter(|s| end_of(s).is_some());
                kept.map(RemoteLogSegmentMetadata::start_offset)
                    .min()
                    .unwrap_or(i64::MAX)
            }
        };
        let everything = cut >= view.high_watermark;
        segments.retain(|segment| match end_of(segment) {
            Some(end) => end <= cut,
            None => {
                everything
                    || segment.start_offset() < cut
                    || segment.state() == SegmentState::DeleteStarted
            }
        });
        segments.sort_by_cached_key(|segment| {
            let last_epoch = segment.leader_epochs().epoch_at(segment.end_offset());
            let has_dead_tail = end_of(segment) != Some(segment.offsets().end);
            (end_of(segment), !has_dead_tail, last_epoch)
        });
        Ok(segments)
    }

    /// Deletes a segment from the store, and takes it through the catalog's states.
    pub async fn delete_segment(&self, segment: &RemoteLogSegmentMetadata) -> Result<()> {
        let (catalog, storage) = (&self.timeline.catalog, &self.timeline.storage);
        let started = segment
            .to_builder()
            .state(SegmentState::DeleteStarted)
            .build()?;
        match catalog.update(started).await {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => storage.delete_log_segment_data(segment).await?,
        }
        catalog
            .update(
                segment
                    .to_builder()
                    .state(SegmentState::DeleteFinished)
                    .build()?,
            )
            .await
    }

    /// Deletes the [expired segments](Self::expired_segments), and returns them. If it is
    /// interrupted, the log is whole from some later start, and a second call finishes the job.
    pub async fn apply_retention(
        &self,
        retention: Retention,
    ) -> Result<Vec<RemoteLogSegmentMetadata>> {
        let expired = self.expired_segments(retention).await?;
        for segment in &expired {
            self.delete_segment(segment).await?;
        }
        Ok(expired)
    }
}
