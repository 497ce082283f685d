//! The tiered part of a partition, read by offset and time.

mod chain;
mod fetch;
mod producers;
mod retention;
mod time;
pub(super) mod timeline;
mod transactions;
mod walk;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio_util::sync::DropGuard;

pub(crate) use self::chain::{Chain, Link};
pub use self::fetch::Fetched;
pub use self::retention::Retention;
pub(super) use self::time::first_at;
use self::timeline::{Span, Timeline};
pub use self::transactions::Aborted;
use self::transactions::StableOffset;
use self::walk::{Step, Walk};
use super::bookmarks::Bookmarks;
use super::catalog::{Catalog, Depth, PartitionCatalog};
use super::{LogSource, LogView, Page, SegmentCatalog};
use crate::format::{Batch, EpochHistory, Position};
use crate::storage::{
    Inventory, RemoteLogSegmentMetadata, RemoteStorageManager, SegmentKey, Successor, Successors,
    TopicIdPartition,
};
use crate::{ErrorKind, Result};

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
    bookmarks: Arc<Bookmarks<SegmentKey>>,
    stable: StableOffset,
    /// A history that this clone always uses, whatever is set later.
    pinned: Option<EpochHistory>,
    _open: Arc<DropGuard>,
}

impl RemoteLog {
    /// The log of `partition`, whose segments `catalog` lists and `storage` has.
    pub fn new(
        storage: Arc<dyn RemoteStorageManager>,
        catalog: Arc<dyn SegmentCatalog>,
        partition: TopicIdPartition,
    ) -> Self {
        Self::on(storage, Catalog::new(catalog, &partition), partition)
    }

    pub(crate) fn on_own(
        storage: Arc<dyn RemoteStorageManager>,
        catalog: Arc<PartitionCatalog>,
        partition: TopicIdPartition,
    ) -> Self {
        Self::on(storage, Catalog::Own(catalog), partition)
    }

    pub(crate) fn of_inventory(
        storage: Arc<dyn RemoteStorageManager>,
        partition: &TopicIdPartition,
        inventory: &Inventory,
    ) -> Self {
        let catalog = PartitionCatalog::of_inventory(partition.clone(), inventory);
        Self::on_own(storage, catalog, partition.clone())
    }

    fn on(
        storage: Arc<dyn RemoteStorageManager>,
        catalog: Catalog,
        partition: TopicIdPartition,
    ) -> Self {
        let timeline = Arc::new(Timeline::new(storage, catalog, partition));
        Self {
            _open: Arc::new(timeline.closed.clone().drop_guard()),
            timeline,
            bookmarks: Arc::default(),
            stable: StableOffset::default(),
            pinned: None,
        }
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
        self.timeline.catalog.refresh(Depth::Newest).await?;
        self.view_through(-1).await.map(drop)
    }

    /// Loads the catalog or, if another handle has, checks both its ends.
    pub(crate) async fn open(self) -> Result<Self> {
        self.timeline.catalog.refresh(Depth::Ends).await?;
        match self.view_through(-1).await {
            // A damaged history fails the reads that need it. A host or a repair brings its own.
            Err(error) if error.kind() != ErrorKind::Corrupt => Err(error),
            _ => Ok(self),
        }
    }

    /// The offsets that are tiered. Its high watermark is the offset after the last of them.
    pub async fn view(&self) -> Result<LogView> {
        self.view_through(i64::MAX).await
    }

    /// A view that waits only for the part of the catalog that reads at `offset` and below depend
    /// on.
    pub(super) async fn view_through(&self, offset: i64) -> Result<LogView> {
        self.timeline.view(self.pinned.as_ref(), offset).await
    }

    /// The partition's segments by start offset, those of dead branches too. It leaves out those whose
    /// manifests cannot be read, which [`Bucket::inventory`](crate::storage::Bucket::inventory) names.
    pub async fn segments(&self) -> Result<Vec<RemoteLogSegmentMetadata>> {
        self.timeline.catalog.list(0..i64::MAX).await
    }

    /// Reads whole batches, from the one that holds `offset` or else the first after it, as a
    /// broker's fetch handler does. Reads that follow one another are recognised and prefetched.
    ///
    /// The page has at least one batch, even one over `max_bytes`, unless the log has no more. It
    /// may stop short of `max_bytes` at the end of a segment, or before a batch that is damaged.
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
        let mut batches: Vec<Batch> = Vec::new();
        let mut bytes = 0;
        while batches.is_empty() || bytes < max_bytes {
            let room = if batches.is_empty() {
                u64::MAX
            } else {
                (max_bytes - bytes) as u64
            };
            match walk.step(room).await {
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
        let batches = |walk| {
            stream::try_unfold(Box::new(walk), |mut walk: Box<Walk>| async {
                Ok(walk.next_batch().await?.map(|batch| (batch, walk)))
            })
        };
        stream::once(Walk::new(self.clone(), from))
            .map_ok(batches)
            .try_flatten()
            .boxed()
    }

    /// This log as it is under `history`, so that one read sees one branch.
    pub(super) fn under(&self, history: &EpochHistory) -> Self {
        Self {
            pinned: Some(history.clone()),
            ..self.clone()
        }
    }

    /// Whether a read that began under `history` can continue without a new view.
    fn still_uses(&self, history: &EpochHistory) -> bool {
        self.pinned.is_some() || self.timeline.is_current(history)
    }

    /// A view in which `position` is valid. The catalog is refreshed before the position is
    /// rejected, if that could change the result.
    async fn checked_view(&self, position: Position) -> Result<LogView> {
        let (catalog, offset) = (&self.timeline.catalog, position.offset);
        let view = self.view_through(offset).await?;
        let depth = match view.check(position).map_err(|error| error.kind()) {
            Ok(()) => return Ok(view),
            Err(ErrorKind::BeyondEnd) => Some(Depth::Newest),
            // A recorded start never falls.
            Err(ErrorKind::BelowStart) if catalog.shape(-1).await?.bounds.start <= offset => {
                Some(Depth::Ends)
            }
            Err(_) => None,
        };
        if let Some(depth) = depth {
            Box::pin(catalog.refresh(depth)).await?;
        }
        let view = self.view_through(offset).await?;
        let Err(error) = view.check(position) else {
            return Ok(view);
        };
        let shape = catalog.shape(offset).await?;
        let last = shape.unreadable.last();
        Err(
            match last.filter(|last| last.start_offset + 1 == view.high_watermark) {
                // Where that segment ends is not known.
                Some(last) if offset > last.start_offset => {
                    self.timeline.unreadable_error(last, offset..offset + 1)
                }
                _ => error.context(self.partition()),
            },
        )
    }

    /// The segment that has an offset of `view`.
    async fn require(&self, view: &LogView, offset: i64) -> Result<Span> {
        let timeline = &self.timeline;
        let found = timeline.find(&view.history, offset).await?;
        let shape = timeline.catalog.shape(offset).await?;
        let mut span = found.ok_or_else(|| timeline.absence(&shape, view, offset))?;
        if self.pinned.is_some() || timeline.has_host() || shape.bounds.epoch >= 0 {
            return Ok(span);
        }
        // Only the segments say which branch is live, and an unreadable one that starts within
        // another may be a new leader's.
        for segment in &shape.unreadable {
            let start = segment.start_offset;
            if start < span.offsets.end && timeline.find(&view.history, start).await?.is_some() {
                if start <= offset {
                    return Err(timeline.unreadable_error(segment, offset..view.high_watermark));
                }
                span.offsets.end = start;
            }
        }
        Ok(span)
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
        self.view_through(offset).await
    }

    /// Waits for the catalog to change. While anyone waits, it is refreshed every two seconds.
    async fn changed(&self, seen: &LogView) -> Result<()> {
        let change = self.timeline.catalog.changed();
        match self.view().await? == *seen {
            true => change.await,
            false => Ok(()),
        }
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
