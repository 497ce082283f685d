//! The tiered part of a partition, read by offset and time.

mod audit;
mod producers;
mod time;
mod timeline;
mod transactions;
mod walk;

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio_util::sync::DropGuard;

pub(crate) use self::audit::{begin_audit, confirm_aborts};
pub(crate) use self::producers::{stored_producers, transactions_at, transactions_before};
pub(super) use self::time::first_at;
pub(super) use self::timeline::{Timeline, wanted_bytes};
pub use self::transactions::Aborted;
use self::transactions::{Committed, StableCache};
use self::walk::{Step, Walk, is_gone, lost};
use super::bookmarks::Bookmarks;
use super::catalog::{Catalog, Depth, HostCatalog, StoredCatalog};
use super::snapshot::{Part, Snapshot};
use super::{Cursors, LogSource, LogView, Page, SegmentCatalog};
use crate::format::{Batch, EpochHistory, Format, Position, RecordFormat};
use crate::storage::{
    Bucket, IndexType, RemoteLogSegmentMetadata, RemoteStorageManager, SegmentKey, SegmentStream,
    Successor, Successors, TopicIdPartition,
};
use crate::{Error, ErrorKind, Result};

/// The tiered part of one partition. It is cheap to clone.
///
/// It looks segments up, checks every batch's CRC, offsets and epoch, and tells its storage which
/// segments follow, so that a [`Prefetcher`](crate::prefetch::Prefetcher) reads across borders.
///
/// The live branch is the one that the host [names](Self::set_history). With only a bucket, it is
/// that of the segment or the partition record with the highest epoch and end offset.
///
/// Before it reports that an offset is below the start, beyond the end or in a hole, it refreshes
/// its catalog.
#[derive(Clone)]
pub struct RemoteLog {
    pub(super) timeline: Arc<Timeline>,
    pub(super) guards: Guards,
    pub(super) format: Format,
    bookmarks: Arc<Bookmarks<SegmentKey>>,
    stable: StableCache,
    /// A history that this clone always uses, whatever is set later.
    pinned: Option<EpochHistory>,
    _open: Arc<DropGuard>,
}

/// What a writer must respect, beside the fence.
#[derive(Debug, Clone, Default)]
pub(crate) struct Guards {
    /// The cursors that are kept in the log's own store.
    pub(crate) cursors: Option<Cursors>,
    /// Whether a partition that a broker tiered may be changed.
    pub(crate) overrides_broker: bool,
}

/// The bytes of a segment, from [`RemoteLog::fetch`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Fetched {
    /// From the offset asked for to where the log leaves its segment. Any later records in it are on a
    /// dead branch. Fetch next at its end.
    pub offsets: Range<i64>,
    /// From the position that was chosen to the segment's end.
    pub bytes: SegmentStream,
}

impl RemoteLog {
    /// The log of `partition`, whose segments `catalog` lists and `storage` has.
    pub fn new(
        storage: Arc<dyn RemoteStorageManager>,
        catalog: Arc<dyn SegmentCatalog>,
        partition: TopicIdPartition,
    ) -> Self {
        let catalog = Catalog::Host(HostCatalog::new(catalog, partition.clone()));
        Self::on(storage, catalog, partition, Guards::default())
    }

    pub(crate) fn in_bucket(
        storage: Arc<dyn RemoteStorageManager>,
        catalog: Arc<StoredCatalog>,
        partition: TopicIdPartition,
        guards: Guards,
    ) -> Self {
        Self::on(storage, Catalog::Stored(catalog), partition, guards)
    }

    /// The log that `snapshot` shows, whatever becomes of the bucket.
    pub(crate) fn of_snapshot(storage: Arc<dyn RemoteStorageManager>, snapshot: &Snapshot) -> Self {
        let catalog = Catalog::Fixed(snapshot.contents.clone());
        let partition = snapshot.partition();
        let log = Self::on(storage, catalog, partition.clone(), Guards::default());
        log.set_history(snapshot.history().clone());
        log
    }

    fn on(
        storage: Arc<dyn RemoteStorageManager>,
        catalog: Catalog,
        partition: TopicIdPartition,
        guards: Guards,
    ) -> Self {
        let timeline = Arc::new(Timeline::new(storage, catalog, partition));
        Self {
            _open: Arc::new(timeline.closed.clone().drop_guard()),
            timeline,
            guards,
            format: Format::default(),
            bookmarks: Arc::default(),
            stable: StableCache::default(),
            pinned: None,
        }
    }

    /// As [`Segue::format`](crate::Segue::format), for this log alone.
    #[must_use]
    pub fn format(self, format: &'static dyn RecordFormat) -> Self {
        self.in_format(Format::of_host(format))
    }

    pub(crate) fn in_format(self, format: Format) -> Self {
        Self { format, ..self }
    }

    /// The partition that this is the log of.
    pub fn partition(&self) -> &TopicIdPartition {
        &self.timeline.partition
    }

    /// Sets the host's epoch history, for this log and its clones. From then on the bucket's is
    /// ignored. Offsets below its start are not served.
    pub fn set_history(&self, history: EpochHistory) {
        self.timeline.set_history(history);
    }

    /// Refreshes the catalog with what others have tiered and deleted. On a bucket that is one
    /// listing of the newest keys, unless those show a change elsewhere.
    pub async fn refresh(&self) -> Result<()> {
        self.timeline.catalog.refresh(Depth::NEWEST).await?;
        if self.host_history().is_none() {
            self.timeline.stored(-1).await?;
        }
        Ok(())
    }

    /// The offsets that are tiered. Its high watermark is the offset after the last of them.
    pub async fn view(&self) -> Result<LogView> {
        self.view_at(i64::MAX).await
    }

    /// The partition's segments by start offset, those of dead branches too. It leaves out those whose
    /// manifests cannot be read, which a [`Snapshot`] names.
    pub async fn segments(&self) -> Result<Vec<RemoteLogSegmentMetadata>> {
        let contents = self.timeline.catalog.contents(i64::MAX).await?;
        Ok(contents.starting(0..i64::MAX).cloned().collect())
    }

    /// Reads whole batches, from the one that holds `offset` or else the first after it, as a
    /// broker's fetch handler does. Reads that follow one another are recognised and prefetched.
    ///
    /// The page has at least one batch, even one over `max_bytes`, unless the log has no more. It
    /// may stop short of `max_bytes` at the end of a segment, or before a batch that is damaged. In an
    /// [accepted](Self::accept_hole) hole, it has an abort marker for each transaction that was open there.
    ///
    /// # Errors
    ///
    /// [`BelowStart`](crate::ErrorKind::BelowStart) and [`BeyondEnd`](crate::ErrorKind::BeyondEnd)
    /// outside the log; [`Missing`](crate::ErrorKind::Missing) at a hole or a lost object;
    /// [`Corrupt`](crate::ErrorKind::Corrupt) at a damaged batch;
    /// [`NotReady`](crate::ErrorKind::NotReady) while the catalog loads; and those of the store.
    #[tracing::instrument(level = "debug", skip(self), fields(partition = %self.partition()))]
    pub async fn read(&self, offset: i64, max_bytes: usize) -> Result<Page> {
        let mut walk = Walk::new(self.clone(), offset).await?;
        walk.ends_transactions = true;
        let mut batches: Vec<Batch> = Vec::new();
        let mut bytes = 0;
        while batches.is_empty() || bytes < max_bytes {
            let room = batches.first().map_or(usize::MAX, |_| max_bytes - bytes);
            match walk.step(room as u64).await {
                Ok(Step::Batch(batch)) => {
                    bytes += batch.size();
                    batches.push(batch);
                }
                Ok(Step::Border) if batches.is_empty() => {}
                // If there are batches to return, the next read reports the error, unless it was
                // transient.
                Err(error) if batches.is_empty() || error.kind() == ErrorKind::Diverged => {
                    return Err(error);
                }
                _ => break,
            }
        }
        walk.leave_bookmark();
        Ok(Page::new(batches, walk.offset()))
    }

    /// Streams the batches from the one that holds `from` to the end of the log, or to an error.
    pub fn batches(&self, from: i64) -> BoxStream<'static, Result<Batch>> {
        self.batches_within(from..i64::MAX)
    }

    /// The batches that have any of `offsets`.
    pub(crate) fn batches_within(&self, offsets: Range<i64>) -> BoxStream<'static, Result<Batch>> {
        let end = offsets.end;
        let batches = move |mut walk: Walk| {
            walk.ends_transactions = end == i64::MAX;
            stream::try_unfold(Box::new(walk), move |mut walk: Box<Walk>| async move {
                Ok(walk
                    .next_batch_before(end)
                    .await?
                    .map(|batch| (batch, walk)))
            })
        };
        let walk = stream::once(Walk::new(self.clone(), offsets.start));
        walk.map_ok(batches).try_flatten().fuse().boxed()
    }

    /// As [`batches`](Self::batches), without the data of aborted transactions, and only up to the
    /// [last stable offset](Self::last_stable_offset). Control batches are included.
    ///
    /// A transaction whose marker may be in a hole is an error. Once the hole is accepted, it is left out.
    pub fn committed_batches(&self, from: i64) -> BoxStream<'static, Result<Batch>> {
        let batches = |committed| {
            stream::try_unfold(Box::new(committed), |mut committed: Box<Committed>| async {
                Ok(committed.next().await?.map(|batch| (batch, committed)))
            })
        };
        stream::once(Committed::new(self.clone(), from))
            .map_ok(batches)
            .try_flatten()
            .boxed()
    }

    /// The aborted transactions that a committed read of `offsets` must know of, as far as their
    /// markers are tiered. For a range beyond the tiered log that is none, and not complete.
    pub async fn aborted_transactions(&self, offsets: Range<i64>) -> Result<Aborted> {
        transactions::aborted(self, offsets).await
    }

    /// Where a committed read of the tiered log must stop: at the oldest transaction that is still
    /// open at its end, or else at that end.
    pub async fn last_stable_offset(&self) -> Result<i64> {
        let mut snapshot = self.snapshot(i64::MAX).await?;
        Ok(transactions::stable(self, &mut snapshot).await?.offset)
    }

    /// The first offset whose record has `timestamp` or a later one, in milliseconds since the Unix
    /// epoch; `None` if the tiered log has no such record.
    ///
    /// A hole before it is an error until it is accepted, since the record may have been in it. In a host's format,
    /// the answer is the first offset of the entry that has the record.
    pub async fn offset_for_timestamp(&self, timestamp: i64) -> Result<Option<i64>> {
        time::offset_for_timestamp(self, timestamp).await
    }

    /// Streams the segment that has `offset`, and prefetches on into those that follow. It is `None` at
    /// the end of the log.
    ///
    /// `locate` is given the segment's offset index, as it was stored, and answers with the position at
    /// which to start.
    ///
    /// # Errors
    ///
    /// Those of [`read`](Self::read), except that the bytes are not divided into batches.
    pub async fn fetch(
        &self,
        offset: i64,
        locate: impl Fn(&[u8]) -> u64 + Send + Sync,
    ) -> Result<Option<Fetched>> {
        match self.try_fetch(offset, &locate).await {
            // The segment may have been replaced, or taken by retention.
            Err(error) if is_gone(&error) => self.timeline.catalog.refresh(Depth::WHOLE).await?,
            outcome => return outcome,
        }
        self.try_fetch(offset, &locate).await
    }

    async fn try_fetch(
        &self,
        offset: i64,
        locate: &(impl Fn(&[u8]) -> u64 + Sync),
    ) -> Result<Option<Fetched>> {
        let snapshot = self.checked(Position::at(offset)).await?;
        if offset == snapshot.offsets().end {
            return Ok(None);
        }
        if let Some(end) = snapshot.skip_accepted(offset) {
            return Ok(Some(Fetched {
                offsets: offset..end,
                bytes: SegmentStream::new(stream::empty()),
            }));
        }
        let span = snapshot.require(offset)?;
        let timeline = &self.timeline;
        let storage = &timeline.storage;
        let segment = &span.segment;
        let fetch = async {
            let position = locate(&storage.fetch_index(segment, IndexType::Offset).await?);
            storage
                .fetch_with_successors(segment, None, timeline.clone(), position, None)
                .await
        };
        let bytes = fetch.await.map_err(|error: Error| match error.kind() {
            ErrorKind::NotFound => lost(&span, offset, error),
            _ => error,
        })?;
        Ok(Some(Fetched {
            offsets: span.offsets,
            bytes,
        }))
    }

    /// The log under the history in force. It waits only for the part of the catalog that reads at
    /// `through` and below depend on.
    pub(crate) async fn snapshot(&self, through: i64) -> Result<Snapshot> {
        let snapshot = match self.host_history() {
            Some(history) => self.timeline.under(history, through).await?,
            None => self.timeline.stored(through).await?,
        };
        snapshot.view()?;
        Ok(snapshot)
    }

    /// The log as a reader of the bucket alone sees it, after a refresh. Its history may be in doubt.
    pub(crate) async fn fresh_snapshot(&self, depth: Depth) -> Result<Snapshot> {
        self.timeline.catalog.refresh(depth).await?;
        self.known_snapshot().await
    }

    /// The same, with no refresh.
    pub(crate) async fn known_snapshot(&self) -> Result<Snapshot> {
        self.timeline.stored(i64::MAX).await
    }

    /// Loads the catalog as far as reads at either end need it.
    pub(crate) async fn load(&self) -> Result<()> {
        self.timeline.catalog.refresh(Depth::ENDS).await?;
        self.timeline.stored(-1).await.map(drop)
    }

    /// Its bucket, and the log there from before its topic had an id.
    pub(super) fn with_derived_id(&self) -> Option<(Bucket, Self)> {
        let bucket = self.timeline.catalog.stored()?.bucket().clone();
        let storage = self.timeline.storage.clone();
        let derived = self.partition().with_derived_id();
        let catalog = StoredCatalog::new(&bucket, &derived);
        Some((
            bucket,
            Self::in_bucket(storage, catalog, derived, self.guards.clone()).in_format(self.format),
        ))
    }

    /// The offset below which the hot log that it was joined to says that records were deleted on request.
    pub(crate) async fn deleted_below(&self) -> Result<i64> {
        let Some(hot) = self.timeline.hot.lock().as_ref().and_then(Weak::upgrade) else {
            return Ok(0);
        };
        Ok(hot.view().await?.deleted_below)
    }

    pub(crate) fn storage(&self) -> &dyn RemoteStorageManager {
        &*self.timeline.storage
    }

    pub(super) fn host_history(&self) -> Option<EpochHistory> {
        self.pinned.clone().or_else(|| self.timeline.host_history())
    }

    /// This log as it is under `history`, so that one read sees one branch.
    pub(crate) fn under(&self, history: &EpochHistory) -> Self {
        Self {
            pinned: Some(history.clone()),
            ..self.clone()
        }
    }

    /// Whether a read that began under `history` can continue without a new view.
    fn still_uses(&self, history: &EpochHistory) -> bool {
        self.pinned.is_some() || self.timeline.is_current(history)
    }

    /// A snapshot in which `position` is valid. The catalog is refreshed before the position is
    /// rejected, if that could change the result.
    async fn checked(&self, position: Position) -> Result<Snapshot> {
        let offset = position.offset;
        let mut snapshot = self.snapshot(offset).await?;
        let checked = snapshot.view()?.check(position);
        let depth = match checked.map_err(|error| error.kind()) {
            Ok(()) => return Ok(snapshot),
            Err(ErrorKind::BeyondEnd) => Some(Depth::NEWEST),
            Err(ErrorKind::BelowStart) => Some(Depth::ENDS),
            Err(_) => None,
        };
        if let Some(depth) = depth {
            Box::pin(self.timeline.catalog.refresh(depth)).await?;
            snapshot = self.snapshot(offset).await?;
        }
        let Err(error) = snapshot.view()?.check(position) else {
            return Ok(snapshot);
        };
        // Where a last segment with an unreadable manifest ends is not known.
        let is_last = |start: i64| start + 1 == snapshot.offsets().end && offset > start;
        Err(match snapshot.contents.damage().last_key_value() {
            Some((key, damage)) if damage.part == Part::Manifest && is_last(key.start) => {
                snapshot.absence(offset)
            }
            _ => error.context(self.partition()),
        })
    }
}

#[async_trait]
impl LogSource for RemoteLog {
    fn partition(&self) -> &TopicIdPartition {
        self.partition()
    }

    async fn view(&self) -> Result<LogView> {
        self.view().await
    }

    async fn read(&self, offset: i64, max_bytes: usize) -> Result<Page> {
        self.read(offset, max_bytes).await
    }

    async fn view_at(&self, offset: i64) -> Result<LogView> {
        Ok(self.snapshot(offset).await?.layout.view.clone())
    }

    /// Waits for the catalog to change. While anyone waits, it is refreshed every two seconds.
    async fn changed(&self, seen: &LogView) -> Result<()> {
        let change = self.timeline.catalog.changed();
        if self.view().await? == *seen {
            change.await?;
        }
        Ok(())
    }
}

/// The order of the live segments, for a caller that fetches their bytes itself.
#[async_trait]
impl Successors for RemoteLog {
    async fn after(&self, segment: &RemoteLogSegmentMetadata) -> Result<Option<Successor>> {
        self.timeline.after(segment).await
    }
}

impl fmt::Debug for RemoteLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteLog({})", self.partition())
    }
}
