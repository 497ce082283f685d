//! What a broker must know of the bucket before it leads a partition, or deletes a local segment.

use std::ops::Range;

use super::Tiering;
use super::branch::{Recording, conflict};
use super::plan::{contains, incomplete};
use crate::format::EpochHistory;
use crate::log::catalog::Depth;
use crate::log::remote::timeline::live_stretches;
use crate::storage::Bounds;
use crate::{Error, ErrorKind, Result};

impl Tiering {
    /// Records that the latest epoch of `history` leads, so that readers know of any fork and an earlier
    /// leader knows that it is deposed.
    pub(crate) async fn claim(&self, history: &EpochHistory) -> Result<()> {
        let catalog = &self.log.timeline.catalog;
        catalog.refresh(Depth::Newest).await?;
        self.log.check_leader(history).await?;
        let (bucket, whole) = (
            self.bucket_view().await?,
            self.whole_history(history).await?,
        );
        let Some(epoch) = whole
            .latest_epoch()
            .filter(|e| *e > bucket.history.latest_epoch().unwrap_or(0))
        else {
            return Ok(());
        };
        let recording = Recording {
            bucket: &bucket,
            history: &whole,
        };
        let (tiered, dead) = (bucket.start..bucket.high_watermark, recording.dead());
        let is_shared =
            |entry: &(i32, i64)| bucket.history.entries().iter().any(|e| e.0 == entry.0);
        if !dead.is_empty() && dead == tiered && !whole.entries().iter().any(is_shared) {
            let difference =
                format!("the new leader shares no epoch with offsets {tiered:?} in the bucket");
            return Err(conflict(difference));
        }
        let (bounds, _) = recording.record(Bounds::default());
        catalog.record(Bounds { epoch, ..bounds }, &whole).await
    }

    pub(crate) async fn refresh_whole(&self) -> Result<()> {
        self.log.timeline.catalog.refresh(Depth::Whole).await
    }

    /// `history`, preceded by what the bucket knows of earlier offsets.
    pub(crate) async fn whole_history(&self, history: &EpochHistory) -> Result<EpochHistory> {
        Ok(self.bucket_view().await?.history.extended(history))
    }

    /// Whether, as far as the catalog knows, all of `offsets` are tiered under `history` or were
    /// expired by retention.
    pub(crate) async fn has(&self, offsets: Range<i64>, history: &EpochHistory) -> Result<bool> {
        let catalog = &self.log.timeline.catalog;
        let shape = catalog.shape(i64::MAX).await?;
        let start = shape.bounds.start;
        if offsets.start < start && history.epoch_at(start - 1) > Some(shape.start_epoch) {
            let message = format!(
                "the leader of epoch {} moved the log start to {start}, past the offset where this log \
                 forked from its own, so offsets {offsets:?} cannot be tiered; keep them locally, or \
                 tier the partition under another topic id",
                shape.start_epoch
            );
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        let wanted = offsets.start.max(start)..offsets.end;
        if !wanted.is_empty() && !contains(&live_stretches(&shape.extent, history), &wanted) {
            return Ok(false);
        }
        let mut offset = wanted.start;
        while offset < wanted.end {
            match self.log.timeline.find(history, offset).await? {
                Some(span) if catalog.is_incomplete(&span.segment) => {
                    return Err(incomplete(&span.segment).with_offsets(span.offsets));
                }
                Some(span) => offset = span.offsets.end,
                None => return Ok(false),
            }
        }
        Ok(true)
    }
}
