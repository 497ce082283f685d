//! The producers' state at an offset: a segment's snapshot, and the batches after it.

use super::RemoteLog;
use super::timeline::{Span, live_stretches};
use super::walk::Walk;
use crate::format::ProducerState;
use crate::log::LogView;
use crate::log::catalog::Depth;
use crate::storage::IndexType;
use crate::{ErrorKind, Result};

/// How many segments back to look for a usable snapshot before scanning the whole log.
const SNAPSHOTS_TRIED: usize = 4;

impl RemoteLog {
    /// The producers' state at `offset`. It is empty after a hole: a transaction that was open before the
    /// hole may have ended in it, and would otherwise hold back committed reads for good.
    pub(crate) async fn producers_before(&self, offset: i64) -> Result<ProducerState> {
        let mut view = self.view().await?;
        if offset <= view.start {
            return Ok(ProducerState::default());
        }
        let mut from = self.unbroken_from(&view, offset).await?;
        if from.is_none() {
            // A partition record can be listed before the segments that it counts.
            Box::pin(self.timeline.catalog.refresh(Depth::Whole)).await?;
            from = self.unbroken_from(&view, offset).await?;
        }
        (view.start, view.high_watermark) = (from.unwrap_or(offset).max(view.start), offset);
        self.producers_at_end(&view).await
    }

    /// Where the unbroken run of segments that reaches `end` begins.
    async fn unbroken_from(&self, view: &LogView, end: i64) -> Result<Option<i64>> {
        let shape = self.timeline.catalog.shape(i64::MAX).await?;
        let live = live_stretches(&shape.extent, &view.history);
        let reaching = live.iter().find(|run| run.contains(&(end - 1)));
        Ok(reaching.map(|run| run.start))
    }

    pub(super) async fn producers_at_end(&self, view: &LogView) -> Result<ProducerState> {
        let mut view = view.clone();
        loop {
            match self.replay_producers(&view).await {
                // Retention has overtaken the scan.
                Err(error)
                    if error.kind() == ErrorKind::BelowStart
                        && let Some(gone) =
                            error.offsets().filter(|gone| gone.end > view.start) =>
                {
                    view.start = gone.end;
                }
                outcome => return outcome,
            }
        }
    }

    async fn replay_producers(&self, view: &LogView) -> Result<ProducerState> {
        let (from, mut producers) = self
            .latest_snapshot(view)
            .await?
            .unwrap_or((view.start, ProducerState::default()));
        if from >= view.high_watermark {
            return Ok(producers);
        }
        let mut walk = Walk::new(self.clone(), from).await?;
        while walk.offset() < view.high_watermark
            && let Some(batch) = walk
                .next_batch()
                .await?
                .filter(|b| b.base_offset() < view.high_watermark)
        {
            producers.apply(&batch)?;
        }
        Ok(producers)
    }

    /// A snapshot near the end of the log, and the offset that it holds for.
    async fn latest_snapshot(&self, view: &LogView) -> Result<Option<(i64, ProducerState)>> {
        let mut end = view.high_watermark;
        for _ in 0..SNAPSHOTS_TRIED {
            let span = self.timeline.find(&view.history, end - 1).await?;
            let Some(span) = span.filter(|_| end > view.start) else {
                break;
            };
            if let Some(producers) = self.snapshot_at(&span, end).await? {
                return Ok(Some((end, producers)));
            }
            end = span.segment.start_offset();
        }
        Ok(None)
    }

    /// The snapshot of `span`'s segment, if it has a good one and ends at `end`.
    pub(in crate::log) async fn snapshot_at(
        &self,
        span: &Span,
        end: i64,
    ) -> Result<Option<ProducerState>> {
        if span.segment.offsets().end != end {
            return Ok(None);
        }
        let snapshot = super::timeline::hints(
            &*self.timeline.storage,
            &span.segment,
            IndexType::ProducerSnapshot,
        );
        Ok(ProducerState::parse(&snapshot.await?).ok())
    }
}
