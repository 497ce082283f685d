//! Keeps the partition record and the summary for a Kafka broker, which copies and deletes segments by itself.

use super::Inventory;
use super::branch::Branch;
use super::expiry::leftovers;
use super::runner::{Runner, note_encryption};
use crate::format::EpochHistory;
use crate::log::snapshot::{Snapshot, Span};
use crate::log::{Depth, RemoteLog};
use crate::storage::{Bounds, Bucket, RemoteLogSegmentMetadata as Segment, SegmentState};
use crate::{Result, time};

/// A partition that this broker leads. Its catalog is listed only when it proves to be behind.
#[derive(Debug, Clone)]
pub(crate) struct BrokerLog(pub(crate) RemoteLog);

/// A backup's segments name their broker too, but have ids that come from their content.
fn is_kafkas(segment: &Segment) -> bool {
    segment.is_from_broker() && !segment.id().is_digest()
}

impl BrokerLog {
    /// Whether Kafka has tiered any of it.
    pub(crate) async fn was_tiered_by_kafka(&self) -> Result<bool> {
        Ok(self.0.segments().await?.iter().any(is_kafkas))
    }

    /// Whether `segue upload` has saved the log, and Kafka has not. It may then be meant to outlive Kafka's.
    pub(crate) fn is_archive(stored: &Snapshot) -> bool {
        stored.segments().any(|s| !s.is_from_broker()) && !stored.segments().any(is_kafkas)
    }

    pub(crate) async fn before_copy(&self, bucket: &Bucket, segment: &Segment) -> Result<()> {
        let catalog = &self.0.timeline.catalog;
        let end = catalog
            .contents(i64::MAX)
            .await?
            .head()
            .map(|((_, end), _)| end);
        if end.is_some_and(|end| end != segment.start_offset()) {
            catalog.refresh(Depth::NEWEST).await?;
        }
        note_encryption(bucket, &*catalog.contents(i64::MAX).await?).await
    }

    pub(crate) async fn enter(&self, segment: &Segment, state: SegmentState) -> Result<()> {
        self.0.timeline.catalog.enter(segment, state).await
    }

    /// Deletes `segments` of `stored`, and what killed uploads have left below `start`. `history` is the leader's.
    pub(crate) async fn delete(
        &self,
        stored: &Snapshot,
        history: &EpochHistory,
        segments: Vec<Segment>,
        start: i64,
    ) -> Result<()> {
        let branch = Branch::of(&Inventory::of_history(history), stored)?;
        let mut garbage = leftovers(&branch.snapshot, start, time::now());
        garbage.segments = segments;
        if garbage.is_empty() {
            return Ok(());
        }
        Runner::new(&self.0, &branch).clean_up(&garbage).await
    }

    /// Takes the log back to a restored cluster's `history`, and that one's start. Nothing else lowers a start, so every other record
    /// is deleted. An archive keeps what it has below that start.
    pub(crate) async fn rewind(
        bucket: &Bucket,
        stored: &Snapshot,
        history: &EpochHistory,
    ) -> Result<()> {
        let deleted_below = stored
            .bounds()
            .deleted_below
            .min(history.start().unwrap_or(0));
        let mut history = history.clone();
        if Self::is_archive(stored) && Some(stored.offsets().start) < history.start() {
            history = stored
                .history()
                .continued_by(&history)
                .slice(stored.offsets().start..i64::MAX);
        }
        let history = &history;
        let start = history.start().unwrap_or(0);
        let partition = stored.partition();
        let old = &stored.contents.record_keys;
        let live = stored.under(history).layout.live.last().cloned();
        let bounds = Bounds {
            start,
            deleted_below,
            epoch: history.latest_epoch().unwrap_or(-1),
            next_offset: live.map_or(0, |live| live.end),
        };
        if (&old[..], stored.history()) != (&[bounds], history) {
            bounds.put(bucket, partition, history).await?;
        }
        let others = old.iter().filter(|old| **old != bounds);
        bucket
            .delete_keys(Vec::from_iter(others.map(|old| old.key(partition))))
            .await
    }

    /// Whether a listing shows no segment.
    pub(crate) async fn is_empty(&self) -> Result<bool> {
        let catalog = &self.0.timeline.catalog;
        if catalog.contents(i64::MAX).await?.len() == 0 {
            catalog.refresh(Depth::WHOLE).await?;
        }
        Ok(catalog.contents(i64::MAX).await?.len() == 0)
    }

    /// Whether [`record`](Self::record) would have nothing to add.
    pub(crate) async fn is_recorded(&self, start: i64, history: &EpochHistory) -> Result<bool> {
        let stored = self.0.known_snapshot().await?;
        Ok(history.is_empty() && (start <= stored.offsets().start || stored.offsets().end == 0))
    }

    /// Records that the log starts at `start`, and reaches as far as its segments do under `history`. An empty
    /// history stands for the bucket's.
    pub(crate) async fn record(&self, start: i64, history: &EpochHistory) -> Result<()> {
        self.record_as(start, history, false).await
    }

    /// The same, where `is_base` says that one of the broker's files begins at `start`, so that retention may have left it there.
    pub(crate) async fn record_as(
        &self,
        start: i64,
        history: &EpochHistory,
        is_base: bool,
    ) -> Result<()> {
        let stored = self.0.known_snapshot().await?;
        let branch = Branch::of(&Inventory::of_history(history), &stored)?;
        let snapshot = &branch.snapshot;
        let mut bounds = branch.snapshot.bounds();
        // A new leader may not have heard of the last start. With no record, the first segment is only a guess.
        let is_guess = snapshot.contents.records().is_empty();
        bounds.start = if is_guess {
            start
        } else {
            start.max(bounds.start)
        };
        // Retention takes whole segments, so only `DeleteRecords` leaves a start inside one. But before the first record, it may
        // have taken another leader's that ended there.
        let goes_on = |span: Span| span.segment.end_offset() >= start;
        let is_border = || snapshot.segments().any(|s| s.offsets().end == start);
        if !is_base
            && !is_guess
            && start > snapshot.offsets().start
            && snapshot.find(start - 1).is_some_and(goes_on)
            && !is_border()
        {
            bounds.deleted_below = start;
        }
        Runner::new(&self.0, &branch).record(bounds).await?;
        drop((branch, stored));
        if let Some(catalog) = self.0.timeline.catalog.stored() {
            catalog.summarise().await;
        }
        Ok(())
    }
}
