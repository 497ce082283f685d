//! Which branch of the catalog is the log, and which segment serves an offset of it.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::format::{EpochHistory, offset_index_ceiling, offset_index_floor};
use crate::log::source::hole;
use crate::log::{Extent, LogView, SegmentCatalog};
use crate::storage::{
    IndexType, RemoteLogSegmentMetadata, RemoteStorageManager, Successor, Successors,
    TopicIdPartition,
};
use crate::{Error, ErrorKind, Result};

/// Offsets of the log, and the segment that has them.
#[derive(Debug, Clone)]
pub(in crate::log) struct Span {
    pub(in crate::log) segment: RemoteLogSegmentMetadata,
    pub(in crate::log) offsets: Range<i64>,
}

pub(in crate::log) struct Timeline {
    pub(in crate::log) storage: Arc<dyn RemoteStorageManager>,
    pub(in crate::log) catalog: Arc<dyn SegmentCatalog>,
    pub(in crate::log) partition: TopicIdPartition,
    known: Mutex<Known>,
    /// Cancelled when the last handle on the log is dropped. A prefetcher that is asking for a
    /// successor would otherwise keep itself alive through `storage`.
    pub(super) closed: CancellationToken,
}

#[derive(Default)]
struct Known {
    host: Option<EpochHistory>,
    /// The history of the head: the segment with the highest epoch and end offset yet seen.
    bucket: EpochHistory,
    head: Option<(i32, i64)>,
    /// The last view, and the extent that it was made from.
    view: Option<(Extent, LogView)>,
}

impl Timeline {
    pub(super) fn new(
        storage: Arc<dyn RemoteStorageManager>,
        catalog: Arc<dyn SegmentCatalog>,
        partition: TopicIdPartition,
    ) -> Self {
        Self {
            storage,
            catalog,
            partition,
            known: Mutex::default(),
            closed: CancellationToken::new(),
        }
    }

    pub(super) fn set_history(&self, history: EpochHistory) {
        self.known.lock().host = Some(history);
    }

    /// Whether `history` is still the one in force, as far as is known without I/O.
    pub(super) fn is_current(&self, history: &EpochHistory) -> bool {
        let known = self.known.lock();
        known.host.as_ref().unwrap_or(&known.bucket) == history
    }

    /// The view under `pinned`, or else under the history in force.
    pub(super) async fn view(&self, pinned: Option<&EpochHistory>) -> Result<LogView> {
        let host = pinned.cloned().or_else(|| self.known.lock().host.clone());
        let history = match host {
            Some(history) => history,
            None => self.bucket_history().await?,
        };
        let extent = self.catalog.extent(&self.partition).await?;
        let mut known = self.known.lock();
        if let Some((seen, view)) = &known.view
            && *seen == extent
            && view.history == history
        {
            return Ok(view.clone());
        }
        let live = live_stretches(&extent, &history);
        // A log that retention has emptied still ends where it did.
        let emptied = known
            .view
            .as_ref()
            .map_or(0, |(_, view)| view.high_watermark);
        let start = live.first().map_or(emptied, |stretch| stretch.start);
        let end = live.last().map_or(emptied, |stretch| stretch.end);
        let view = LogView::new(start..end, history).with_local_start(end);
        known.view = Some((extent, view.clone()));
        Ok(view)
    }

    /// The history that the bucket alone gives. It never moves back.
    pub(in crate::log) async fn bucket_history(&self) -> Result<EpochHistory> {
        match self.learn_history().await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.catalog.refresh(&self.partition).await?;
                self.learn_history().await
            }
            learned => learned,
        }
    }

    async fn learn_history(&self) -> Result<EpochHistory> {
        let extent = self.catalog.extent(&self.partition).await?;
        let head = extent
            .stretches()
            .last()
            .map(|(epoch, offsets)| (*epoch, offsets.end));
        let Some((epoch, end)) = head.filter(|_| head > self.known.lock().head) else {
            return Ok(self.known.lock().bucket.clone());
        };
        let segment = self
            .catalog
            .find(&self.partition, epoch, end - 1)
            .await?
            .ok_or_else(|| {
                let message = format!("{}: the catalog is changing", self.partition);
                Error::new(ErrorKind::NotReady, message)
            })?;
        let stored = match self
            .storage
            .fetch_index(&segment, IndexType::LeaderEpoch)
            .await
        {
            Err(error) if error.kind() == ErrorKind::Corrupt => None,
            index => EpochHistory::parse(&index?).ok(),
        };
        let stored = stored.filter(|history| {
            history.epoch_at(end - 1) == Some(epoch)
                && history
                    .first_difference(segment.leader_epochs(), segment.offsets())
                    .is_none()
        });
        let history = stored.or_else(|| only_history(&extent)).ok_or_else(|| {
            Error::corrupt(format!(
                "{segment}: its leader epoch index is damaged, and the log has forked, so there is \
                 no telling which branch is live"
            ))
        })?;
        let mut known = self.known.lock();
        if head > known.head {
            (known.head, known.bucket) = (head, history);
        }
        Ok(known.bucket.clone())
    }

    /// The segment that has `offset` under `history`, and how far it agrees with that history.
    pub(in crate::log) async fn find(
        &self,
        history: &EpochHistory,
        offset: i64,
    ) -> Result<Option<Span>> {
        let Some(epoch) = history.epoch_at(offset) else {
            return Ok(None);
        };
        let Some(segment) = self.catalog.find(&self.partition, epoch, offset).await? else {
            return Ok(None);
        };
        let offsets = offset..live_end(&segment, history, offset);
        if offsets.is_empty() || offset < segment.start_offset() {
            let message =
                format!("the catalog gave {segment} for offset {offset} of epoch {epoch}");
            return Err(Error::corrupt(message));
        }
        Ok(Some(Span { segment, offsets }))
    }

    async fn successor(&self, segment: &RemoteLogSegmentMetadata) -> Result<Option<Successor>> {
        let history = self.view(None).await?.history;
        let exit = live_end(segment, &history, segment.start_offset());
        match self.find(&history, exit).await? {
            Some(span) => wanted_bytes(&*self.storage, span).await.map(Some),
            None => Ok(None),
        }
    }

    /// As [`find`](Self::find), for an offset that the log should have.
    pub(super) async fn require(&self, view: &LogView, offset: i64) -> Result<Span> {
        if let Some(span) = self.find(&view.history, offset).await? {
            return Ok(span);
        }
        let live = live_stretches(&self.catalog.extent(&self.partition).await?, &view.history);
        let resumes = live
            .iter()
            .map(|stretch| stretch.start)
            .find(|start| *start > offset);
        Err(hole(offset..resumes.unwrap_or(view.high_watermark)).context(&self.partition))
    }
}

/// A segment's offset or time index. These are only hints, so one that is damaged or gone is empty.
pub(super) async fn hints(
    storage: &dyn RemoteStorageManager,
    segment: &RemoteLogSegmentMetadata,
    index: IndexType,
) -> Result<Bytes> {
    match storage.fetch_index(segment, index).await {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Corrupt) => {
            Ok(Bytes::new())
        }
        fetched => fetched,
    }
}

/// The bytes that a reader of `span` will want, by the segment's index if it does not want them all.
pub(in crate::log) async fn wanted_bytes(
    storage: &dyn RemoteStorageManager,
    span: Span,
) -> Result<Successor> {
    let Span { segment, offsets } = span;
    if offsets == segment.offsets() {
        return Ok(Successor::new(segment));
    }
    let (index, base) = (
        hints(storage, &segment, IndexType::Offset).await?,
        segment.start_offset(),
    );
    let start = offset_index_floor(&index, base, offsets.start).unwrap_or(0);
    let end = offset_index_ceiling(&index, base, offsets.end).unwrap_or(u64::MAX);
    Ok(Successor::new(segment).with_bytes(start..end))
}

#[async_trait]
impl Successors for Timeline {
    async fn after(&self, segment: &RemoteLogSegmentMetadata) -> Result<Option<Successor>> {
        self.closed
            .run_until_cancelled(self.successor(segment))
            .await
            .unwrap_or(Ok(None))
    }
}

/// The first offset at or after `from` that `segment` does not have under `history`.
pub(super) fn live_end(
    segment: &RemoteLogSegmentMetadata,
    history: &EpochHistory,
    from: i64,
) -> i64 {
    let end = segment.offsets().end;
    history
        .first_difference(segment.leader_epochs(), from..end)
        .unwrap_or(end)
}

/// The offsets that are both in the catalog and on `history`, in order and joined where they meet.
pub(in crate::log) fn live_stretches(extent: &Extent, history: &EpochHistory) -> Vec<Range<i64>> {
    let mut live: Vec<Range<i64>> = Vec::new();
    for (epoch, stretch) in extent.stretches() {
        for (_, run) in history
            .runs(stretch.clone())
            .filter(|(owner, _)| owner == epoch)
        {
            match live.last_mut() {
                Some(last) if last.end == run.start => last.end = run.end,
                _ => live.push(run),
            }
        }
    }
    live
}

/// The history that the segments themselves give, if no two epochs claim one offset.
fn only_history(extent: &Extent) -> Option<EpochHistory> {
    let stretches = extent.stretches();
    if stretches
        .windows(2)
        .any(|pair| pair[0].1.end > pair[1].1.start)
    {
        return None;
    }
    let mut starts: Vec<_> = stretches
        .iter()
        .map(|(epoch, offsets)| (*epoch, offsets.start))
        .collect();
    starts.dedup_by_key(|(epoch, _)| *epoch);
    EpochHistory::new(starts).ok()
}
