//! A log's interface to its catalog, whether that is segue's own or the host's.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::mirror::Checked;
use super::state::{Key, Shape, Unreadable};
use super::{Depth, PartitionCatalog, SegmentCatalog};
use crate::format::EpochHistory;
use crate::storage::{Bounds, RemoteLogSegmentMetadata, SegmentState, TopicIdPartition};
use crate::{Error, ErrorKind, Result};

/// How often the bucket is listed while a reader follows the log. Segments are tiered minutes apart.
const POLL: Duration = Duration::from_secs(2);

pub(crate) enum Catalog {
    Own(Arc<PartitionCatalog>),
    Host(HostCatalog),
}

pub(crate) struct HostCatalog {
    catalog: Arc<dyn SegmentCatalog>,
    partition: TopicIdPartition,
    polled: Mutex<Instant>,
}

impl Catalog {
    pub(in crate::log) fn new(
        catalog: Arc<dyn SegmentCatalog>,
        partition: &TopicIdPartition,
    ) -> Self {
        match catalog.partition_catalog(partition) {
            Some(own) => Self::Own(own),
            None => Self::Host(HostCatalog {
                catalog,
                partition: partition.clone(),
                polled: Mutex::new(Instant::now()),
            }),
        }
    }

    /// segue's own catalog, if this is that and it follows a bucket.
    fn of_bucket(&self) -> Option<&PartitionCatalog> {
        match self {
            Self::Own(own) if own.mirror.bucket.is_some() => Some(own),
            _ => None,
        }
    }

    /// Whether the log's bounds can be [recorded](Self::record). Otherwise they are the host's.
    pub(in crate::log) fn keeps_records(&self) -> bool {
        self.of_bucket().is_some()
    }

    /// Whether a lookup would have to load it first.
    pub(in crate::log) fn is_unloaded(&self) -> bool {
        self.of_bucket()
            .is_some_and(|own| own.mirror.checked() == Checked::Nothing)
    }

    /// A shape that is valid for reads at `through` and below.
    pub(in crate::log) async fn shape(&self, through: i64) -> Result<Arc<Shape>> {
        match self {
            Self::Own(own) => own.checked_through(through).await.map(|()| own.shape()),
            Self::Host(host) => Ok(Arc::new(Shape {
                extent: host.catalog.extent(&host.partition).await?,
                ..Shape::default()
            })),
        }
    }

    /// A finished segment that has `offset` under `epoch`, as far as is known.
    pub(in crate::log) async fn find(
        &self,
        epoch: i32,
        offset: i64,
    ) -> Result<Option<RemoteLogSegmentMetadata>> {
        match self {
            Self::Own(own) => Ok(own.read(|state| state.index().find(epoch, offset).cloned())),
            Self::Host(host) => host.catalog.find(&host.partition, epoch, offset).await,
        }
    }

    /// The segments in every state that start in `starts`, by start offset.
    pub(in crate::log) async fn list(
        &self,
        starts: Range<i64>,
    ) -> Result<Vec<RemoteLogSegmentMetadata>> {
        match self {
            Self::Own(own) => own.list(starts).await,
            Self::Host(host) => {
                let mut all = host.catalog.list(&host.partition).await?;
                all.retain(|segment| starts.contains(&segment.start_offset()));
                Ok(all)
            }
        }
    }

    /// Skips the leading `offsets` whose segments are known to index no abort.
    pub(in crate::log) fn skip_settled(&self, history: &EpochHistory, offsets: Range<i64>) -> i64 {
        let Self::Own(own) = self else {
            return offsets.start;
        };
        let end = offsets.end;
        let found = own.read(|state| {
            let mut runs = history.runs(offsets);
            runs.find_map(|(epoch, run)| state.index().first_unsettled(epoch, run))
        });
        found.unwrap_or(end)
    }

    /// Whether the last listing showed `segment` without its data or its indexes.
    pub(in crate::log) fn is_incomplete(&self, segment: &RemoteLogSegmentMetadata) -> bool {
        let own = self.of_bucket();
        own.is_some_and(|own| own.read(|state| state.incomplete.contains(&Key::of(segment))))
    }

    /// Records a state change of a copy or a delete. Another writer may be making the same changes,
    /// so it is not an error if the catalog is already past this state.
    pub(in crate::log) async fn enter(
        &self,
        segment: &RemoteLogSegmentMetadata,
        state: SegmentState,
    ) -> Result<()> {
        use SegmentState::{CopyFinished, CopyStarted, DeleteStarted};
        let segment = segment.to_builder().state(state).build()?;
        let host = match self {
            Self::Host(host) => &host.catalog,
            Self::Own(own) => {
                own.mirror.change(|known| {
                    let old = known.get(Key::of(&segment)).map(|old| old.state());
                    if (old, state) != (Some(CopyFinished), CopyStarted) {
                        known.put(segment);
                    }
                });
                return Ok(());
            }
        };
        let (outcome, harmless) = match state {
            CopyStarted => (host.add(segment).await, Some(ErrorKind::InvalidInput)),
            DeleteStarted => (host.update(segment).await, Some(ErrorKind::NotFound)),
            _ => (host.update(segment).await, None),
        };
        match outcome {
            Err(error) if Some(error.kind()) == harmless => Ok(()),
            outcome => outcome,
        }
    }

    pub(in crate::log) async fn refresh(&self, depth: Depth) -> Result<()> {
        match self {
            Self::Own(own) => own.refresh(depth).await,
            Self::Host(host) => host.catalog.refresh(&host.partition).await,
        }
    }

    /// Returns at the first change after this call, or once a refresh that was due has been made.
    /// All waiters share one timer, so neither their number nor their time-outs affect it.
    pub(in crate::log) fn changed(&self) -> impl Future<Output = Result<()>> {
        let change = match self {
            Self::Own(own) => Some(own.mirror.changes.notified()),
            Self::Host(_) => None,
        };
        async move {
            let due = self.with_poll_time(|polled| *polled + POLL);
            tokio::select! {
                biased;
                Some(()) = OptionFuture::from(change) => return Ok(()),
                () = sleep_until(due) => {}
            }
            let claim =
                |polled: &mut Instant| (*polled + POLL <= due).then(|| *polled = Instant::now());
            match self.with_poll_time(claim) {
                Some(()) => self.refresh(Depth::Newest).await,
                None => Ok(()),
            }
        }
    }

    fn with_poll_time<T>(&self, work: impl FnOnce(&mut Instant) -> T) -> T {
        match self {
            Self::Own(own) => work(&mut own.mirror.progress.lock().polled),
            Self::Host(host) => work(&mut host.polled.lock()),
        }
    }

    /// Stores the log's bounds under `history`, whose latest epoch is theirs.
    pub(in crate::log) async fn record(
        &self,
        bounds: Bounds,
        history: &EpochHistory,
    ) -> Result<()> {
        match self {
            Self::Own(own) => own.record(bounds, history).await,
            Self::Host(_) => Ok(()),
        }
    }

    /// Returns an error for each damaged record that `history` cannot repair.
    pub(in crate::log) async fn repair_records(
        &self,
        history: &EpochHistory,
    ) -> Result<Vec<Error>> {
        match self {
            Self::Own(own) => own.repair_records(history).await,
            Self::Host(_) => Ok(Vec::new()),
        }
    }

    pub(in crate::log) async fn recorded_history(&self, bounds: Bounds) -> Result<EpochHistory> {
        match self {
            Self::Own(own) => own.recorded_history(bounds.head()).await,
            Self::Host(_) => Ok(EpochHistory::default()),
        }
    }

    pub(in crate::log) async fn summarise(&self) {
        OptionFuture::from(self.of_bucket().map(PartitionCatalog::summarise)).await;
    }

    pub(in crate::log) async fn delete_unreadable(&self, segment: &Unreadable) -> Result<()> {
        match self {
            Self::Own(own) => own.delete_unreadable(segment).await,
            Self::Host(_) => Ok(()),
        }
    }
}
