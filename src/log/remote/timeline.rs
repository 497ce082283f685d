//! Which branch of the catalog is the log, and which segment serves an offset of it.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::format::{EpochHistory, offset_index_ceiling, offset_index_floor};
use crate::log::catalog::{Catalog, Depth, Shape, Unreadable};
use crate::log::source::hole;
use crate::log::{Extent, LogView};
use crate::storage::{
    IndexType, RemoteLogSegmentMetadata, RemoteStorageManager, Successor, Successors,
    TopicIdPartition,
};
use crate::{Error, ErrorKind, Result};

/// Retention or a replacement can delete the newest segment while its history is read, but rarely
/// this many times in a row.
const HEADS_TRIED: usize = 3;

/// Offsets of the log, and the segment that has them.
#[derive(Debug, Clone)]
pub(in crate::log) struct Span {
    pub(in crate::log) segment: RemoteLogSegmentMetadata,
    pub(in crate::log) offsets: Range<i64>,
}

pub(in crate::log) struct Timeline {
    pub(in crate::log) storage: Arc<dyn RemoteStorageManager>,
    pub(in crate::log) catalog: Catalog,
    pub(in crate::log) partition: TopicIdPartition,
    known: Mutex<Known>,
    /// Cancelled when the last handle on the log is dropped. A prefetcher that is asking for a
    /// successor would otherwise keep itself alive through `storage`.
    pub(super) closed: CancellationToken,
}

#[derive(Default)]
struct Known {
    host: Option<EpochHistory>,
    /// The history of the head: the segment or record with the highest epoch and end yet seen.
    bucket: EpochHistory,
    head: Option<(i32, i64)>,
    /// The last view, and the shape that it was made from.
    view: Option<(Arc<Shape>, LogView)>,
}

impl Timeline {
    pub(super) fn new(
        storage: Arc<dyn RemoteStorageManager>,
        catalog: Catalog,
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

    /// Whether the host has named the live branch.
    pub(in crate::log) fn has_host(&self) -> bool {
        self.known.lock().host.is_some()
    }

    /// The view under `pinned`, or else under the history in force. It is valid for reads at
    /// `through` and below.
    pub(super) async fn view(
        &self,
        pinned: Option<&EpochHistory>,
        through: i64,
    ) -> Result<LogView> {
        let host = pinned.cloned().or_else(|| self.known.lock().host.clone());
        let (shape, history) = match host {
            Some(history) => (self.catalog.shape(through).await?, history),
            None => self.shape_and_history(through).await?,
        };
        let mut known = self.known.lock();
        if let Some((seen, view)) = &known.view
            && Arc::ptr_eq(seen, &shape)
            && view.history == history
        {
            return Ok(view.clone());
        }
        let ended = known.view.as_ref().map(|(_, view)| view.high_watermark);
        let view = view_of(&shape, history, ended.unwrap_or(0));
        known.view = Some((shape, view.clone()));
        Ok(view)
    }

    /// The history that the bucket alone gives. It never moves back.
    pub(in crate::log) async fn bucket_history(&self) -> Result<EpochHistory> {
        Ok(self.shape_and_history(i64::MAX).await?.1)
    }

    /// A guess at the history, for when the one that is stored is damaged: each epoch is taken to
    /// start at its first offset in any segment.
    pub(in crate::log) async fn latest_claims(&self) -> Result<EpochHistory> {
        let shape = self.catalog.shape(i64::MAX).await?;
        let mut entries: Vec<(i32, i64)> = Vec::new();
        for (epoch, offsets) in shape.extent.stretches() {
            if entries.last().is_none_or(|last| last.0 < *epoch) {
                entries.retain(|earlier| earlier.1 <= offsets.start);
                entries.push((*epoch, offsets.start));
            }
        }
        EpochHistory::new(entries)
    }

    async fn shape_and_history(&self, through: i64) -> Result<(Arc<Shape>, EpochHistory)> {
        let mut attempts = 0;
        loop {
            let shape = self.catalog.shape(through).await?;
            attempts += 1;
            match self.learn_history(&shape).await {
                Ok(history) => return Ok((shape, history)),
                Err(error) if error.kind() == ErrorKind::NotFound && attempts < HEADS_TRIED => {
                    self.catalog.refresh(Depth::Whole).await?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn learn_history(&self, shape: &Shape) -> Result<EpochHistory> {
        let (bounds, last) = (shape.bounds, shape.extent.stretches().last());
        let stored = last.map(|(epoch, offsets)| (*epoch, offsets.end));
        // A record is ahead of the segments if the log is empty, or has forked since the last of them.
        let recorded = bounds.epoch > stored.map_or(-1, |(epoch, _)| epoch);
        let head = if recorded {
            Some(bounds.head())
        } else {
            stored
        };
        let Some((epoch, end)) = head.filter(|_| head > self.known.lock().head) else {
            return Ok(self.known.lock().bucket.clone());
        };
        let history = match recorded {
            true => self.catalog.recorded_history(bounds).await?,
            false => self.history_of_head(shape, epoch, end).await?,
        };
        let mut known = self.known.lock();
        if head > known.head {
            (known.head, known.bucket) = (head, history);
        }
        Ok(known.bucket.clone())
    }

    async fn history_of_head(&self, shape: &Shape, epoch: i32, end: i64) -> Result<EpochHistory> {
        let extent = &shape.extent;
        let segment = self.catalog.find(epoch, end - 1).await?.ok_or_else(|| {
            let message = format!("{}: the catalog is changing", self.partition);
            Error::new(ErrorKind::NotReady, message)
        })?;
        let stored = match self
            .storage
            .fetch_index(&segment, IndexType::LeaderEpoch)
            .await
        {
            Err(error) if error.kind() == ErrorKind::Corrupt => None,
            // Records and manifests are in clear text, and suffice for every operation that needs
            // no key.
            Err(error) if error.is_missing_key() => {
                return match shape.bounds.epoch == epoch {
                    true => self.catalog.recorded_history(shape.bounds).await,
                    false => only_history(extent).ok_or(error),
                };
            }
            index => EpochHistory::parse(&index?).ok(),
        };
        let stored = stored.filter(|history| {
            history.epoch_at(end - 1) == Some(epoch)
                && history
                    .first_difference(segment.leader_epochs(), segment.offsets())
                    .is_none()
        });
        stored.or_else(|| only_history(extent)).ok_or_else(|| {
            Error::corrupt(format!(
                "{segment}: its leader epoch index is damaged, and the log has forked, so there is \
                 no telling which branch is live"
            ))
        })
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
        let Some(segment) = self.catalog.find(epoch, offset).await? else {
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
        let history = self.view(None, segment.start_offset()).await?.history;
        let exit = live_end(segment, &history, segment.start_offset());
        match self.find(&history, exit).await? {
            Some(span) => wanted_bytes(&*self.storage, span).await.map(Some),
            None => Ok(None),
        }
    }

    /// An error for each stretch of `view` that cannot be read.
    pub(in crate::log) async fn holes(&self, view: &LogView) -> Result<Vec<Error>> {
        let shape = self.catalog.shape(i64::MAX).await?;
        let (mut holes, mut offset) = (Vec::new(), view.start);
        let end = view.high_watermark..view.high_watermark;
        for stretch in live_stretches(&shape.extent, &view.history)
            .into_iter()
            .chain([end])
        {
            while offset < stretch.start {
                let error = self.absence(&shape, view, offset);
                offset = error.offsets().map_or(stretch.start, |offsets| offsets.end);
                holes.push(error);
            }
            offset = offset.max(stretch.end);
        }
        Ok(holes)
    }

    /// The error for an `offset` of `view` that no segment has.
    pub(in crate::log) fn absence(&self, shape: &Shape, view: &LogView, offset: i64) -> Error {
        let live = live_stretches(&shape.extent, &view.history);
        let (before, after) = live.split_at(live.partition_point(|s| s.start <= offset));
        let began = before.last().map_or(0, |stretch| stretch.end);
        let resumes = after.first().map_or(view.high_watermark, |s| s.start);
        let unreadable = &shape.unreadable;
        let (earlier, later) =
            unreadable.split_at(unreadable.partition_point(|u| u.start_offset <= offset));
        let end = later
            .first()
            .map_or(resumes, |u| u.start_offset.min(resumes));
        let offsets = offset..end.max(offset + 1);
        match earlier.last().filter(|u| u.start_offset >= began) {
            Some(segment) => self.unreadable_error(segment, offsets),
            None => hole(offsets).context(&self.partition),
        }
    }

    /// The error for `offsets` that cannot be read without the manifest of `segment`.
    pub(super) fn unreadable_error(&self, segment: &Unreadable, offsets: Range<i64>) -> Error {
        let (partition, from) = (&self.partition, offsets.start);
        let error = segment.error.clone().with_offsets(offsets);
        error.context(format_args!("{partition}: offset {from} cannot be read"))
    }
}

/// The log that `shape` has under `history`. If it is empty and has no record, it ends where it did:
/// at `ended`.
fn view_of(shape: &Shape, history: EpochHistory, ended: i64) -> LogView {
    let (bounds, live) = (shape.bounds, live_stretches(&shape.extent, &history));
    let floor = bounds.start.max(bounds.deleted_below);
    let unreadable = shape.unreadable.iter().map(|segment| segment.start_offset);
    let recorded = Some(bounds.next_offset)
        .filter(|_| bounds.next_offset > 0 && history.latest_epoch().unwrap_or(-1) == bounds.epoch);
    let first = live.first().map(|stretch| stretch.start);
    let first = first.into_iter().chain(unreadable.clone()).min();
    let start = match bounds.start {
        ..0 => first.or(recorded).unwrap_or(ended).max(floor),
        _ => floor.max(history.start().unwrap_or(0)),
    };
    // An unreadable segment has at least its first offset, so a reader gets its error instead of
    // the end of the log.
    let ends = live.last().map(|stretch| stretch.end).into_iter();
    let ends = ends
        .chain(recorded)
        .chain(unreadable.max().map(|start| start + 1));
    let end = ends.fold(start, i64::max);
    LogView::new(start..end, history)
        .with_local_start(end)
        .with_deleted_below(bounds.deleted_below)
}

/// A segment's offset or time index. These are only hints, so one that is damaged or missing is
/// returned as empty.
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
    if offsets == segment.offsets() || segment.is_opaque() {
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
pub(in crate::log) fn live_end(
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
