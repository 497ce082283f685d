//! The tiered part of a partition, read by offset and time.

mod retention;
mod time;
pub(super) mod timeline;
mod transactions;
mod walk;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use tokio_util::sync::DropGuard;

pub use self::retention::Retention;
use self::timeline::Timeline;
pub use self::transactions::Aborted;
use self::transactions::StableOffset;
use self::walk::{Step, Walk};
use super::bookmarks::Bookmarks;
use super::{LogSource, LogView, Page, SegmentCatalog};
use crate::Result;
use crate::format::{Batch, EpochHistory, Position};
use crate::storage::{
    RemoteLogSegmentMetadata, RemoteStorageManager, SegmentKey, Successor, Successors,
    TopicIdPartition,
};

/// How often a reader that follows the log lists the bucket. Segments are tiered minutes apart.
const FOLLOW_INTERVAL: Duration = Duration::from_secs(2);

/// The tiered part of one partition. It is cheap to clone.
///
/// It looks segments up, checks every batch's CRC, offsets and epoch, and tells its storage which
/// segments follow, so that a [`Prefetcher`](crate::prefetch::Prefetcher) reads across borders.
///
/// The live branch is the one that the host [names](Self::set_history). With only a bucket, it is
/// that of the segment with the highest epoch and end offset; a bucket cannot know of a fork or a
/// `DeleteRecords` after which nothing was tiered.
#[derive(Clone)]
pub struct RemoteLog {
    pub(super) timeline: Arc<Timeline>,
    bookmarks: Arc<Bookmarks<SegmentKey>>,
    stable: Arc<StableOffset>,
    /// A history that this clone keeps to, whatever is set later.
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
        let timeline = Arc::new(Timeline::new(storage, catalog, partition));
        Self {
            _open: Arc::new(timeline.closed.clone().drop_guard()),
            timeline,
            bookmarks: Arc::default(),
            stable: Arc::default(),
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

    /// Has the catalog catch up with what others have tiered and deleted.
    pub async fn refresh(&self) -> Result<()> {
        self.timeline.catalog.refresh(self.partition()).await?;
        self.view().await.map(drop)
    }

    /// The offsets that are tiered. Its high watermark is the offset after the last of them.
    pub async fn view(&self) -> Result<LogView> {
        self.timeline.view(self.pinned.as_ref()).await
    }

    /// The partition's segments by start offset, those of dead branches too.
    pub async fn segments(&self) -> Result<Vec<RemoteLogSegmentMetadata>> {
        self.timeline.catalog.list(self.partition()).await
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
                // The next read meets the same error, unless it has passed by then.
                Err(error) if batches.is_empty() || error.kind() == crate::ErrorKind::Diverged => {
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

    /// Whether a read that began under `history` can go on without another look.
    fn keeps_to(&self, history: &EpochHistory) -> bool {
        self.pinned.is_some() || self.timeline.is_current(history)
    }

    async fn checked_view(&self, position: Position) -> Result<LogView> {
        let view = self.view().await?;
        view.check(position)
            .map_err(|error| error.context(self.partition()))?;
        Ok(view)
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

    /// Waits two seconds and refreshes the catalog, unless the view differs already.
    async fn changed(&self, seen: &LogView) -> Result<()> {
        if self.view().await? == *seen {
            tokio::time::sleep(FOLLOW_INTERVAL).await;
            self.refresh().await?;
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
