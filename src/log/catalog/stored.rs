//! The one catalog of a partition in a bucket, which all its handles share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::futures::Notified;
use tokio::time::Instant;

use super::mirror::{Checked, Depth, Mirror};
use super::summary;
use crate::Result;
use crate::flight::{Flight, Flights};
use crate::log::snapshot::Contents;
use crate::storage::{Bucket, TopicIdPartition};
use crate::task::TaskLock;

pub(crate) struct StoredCatalog {
    mirror: Arc<Mirror>,
    /// By how many had begun before. A caller joins a refresh only if that has not begun, since it must
    /// be as fresh as the call. `None` is the first whole listing, whenever it began.
    refreshes: Flights<Option<u64>, ()>,
    queue: Arc<RefreshQueue>,
    summarising: TaskLock<()>,
}

#[derive(Default)]
struct RefreshQueue {
    running: tokio::sync::Mutex<()>,
    /// How many refreshes have begun, and what the next must list.
    next: Mutex<(u64, Option<Depth>)>,
}

impl StoredCatalog {
    pub(crate) fn new(bucket: &Bucket, partition: &TopicIdPartition) -> Arc<Self> {
        Arc::new(Self {
            mirror: Arc::new(Mirror::new(bucket.clone(), partition.clone())),
            refreshes: Flights::default(),
            queue: Arc::default(),
            summarising: TaskLock::default(),
        })
    }

    /// A catalog that has read every manifest, and so knows of any that is damaged.
    pub(crate) async fn read_all(bucket: &Bucket, id: &TopicIdPartition) -> Result<Arc<Self>> {
        let catalog = Self::new(bucket, id);
        catalog.mirror.read_all().await.map(|()| catalog.clone())
    }

    pub(crate) fn bucket(&self) -> &Bucket {
        &self.mirror.bucket
    }

    pub(crate) fn is_loaded(&self) -> bool {
        self.mirror.checked() != Checked::Nothing
    }

    /// Applies what this process has done in the bucket. It must be harmless to apply twice.
    pub(crate) fn edit(&self, edit: impl Fn(&mut Contents) + Send + 'static) {
        self.mirror.edit(edit);
    }

    pub(super) fn changed(&self) -> Notified<'_> {
        self.mirror.changes.notified()
    }

    pub(super) fn polled(&self) -> &Mutex<Instant> {
        &self.mirror.polled
    }

    /// The work goes on if the caller is dropped.
    pub(super) fn refresh(&self, depth: Depth) -> Flight<()> {
        let mirror = self.mirror.clone();
        let queue = self.queue.clone();
        let run = async move {
            let _running = queue.running.lock().await;
            let depth = {
                let (begun, wanted) = &mut *queue.next.lock();
                *begun += 1;
                wanted.take()
            };
            mirror.refresh(depth.unwrap_or(Depth::NEWEST)).await
        };
        let (begun, wanted) = &mut *self.queue.next.lock();
        *wanted = Some(wanted.map_or(depth, |wanted| wanted.and(depth)));
        self.refreshes
            .start_or_join(Some(*begun), run, |()| {})
            .flight()
    }

    fn check_rest(&self) -> Flight<()> {
        let mirror = self.mirror.clone();
        let queue = self.queue.clone();
        let run = async move {
            let _running = queue.running.lock().await;
            match mirror.checked() {
                Checked::All => Ok(()),
                _ => mirror.refresh(Depth::WHOLE).await,
            }
        };
        self.refreshes.start_or_join(None, run, |()| {}).flight()
    }

    /// Waits until everything that a read at `offset` depends on has been compared with a listing.
    pub(crate) async fn contents(&self, offset: i64) -> Result<Arc<Contents>> {
        if !self.is_loaded() {
            self.refresh(Depth::ENDS).await?;
        }
        match self.mirror.checked() {
            Checked::All => {}
            Checked::Below(end) if offset < end => {
                // A reader that is past halfway will want the rest, and should not wait for it then.
                let contents = self.mirror.contents();
                let first = contents.starting(0..end).next();
                if offset > first.map_or(0, |s| s.start_offset()).midpoint(end) {
                    drop(self.check_rest());
                }
            }
            _ => self.check_rest().await?,
        }
        Ok(self.mirror.contents())
    }

    /// Brings the summary up to date. It is a cache, so a failure is only logged.
    pub(crate) async fn summarise(&self) {
        let mirror = self.mirror.clone();
        let written = self.summarising.with(|summarising| async move {
            let _summarising = summarising;
            let partition = mirror.contents().partition.clone();
            let bucket = &mirror.bucket;
            let summary::SummaryPlan { write, delete } = summary::plan(&mirror.contents());
            for (part, segments) in write {
                part.put(bucket, &partition, &segments).await?;
                mirror.edit(move |contents| _ = contents.summaries.insert(part, 0));
            }
            let keys = Vec::from_iter(delete.iter().map(|part| part.key(&partition)));
            if !keys.is_empty() {
                mirror.edit(move |contents| contents.summaries.retain(|p, _| !delete.contains(p)));
            }
            bucket.delete_keys(keys).await
        });
        if let Err(error) = written.await {
            let partition = self.mirror.contents().partition.clone();
            tracing::warn!(%partition, %error, "the summary was not updated, so opening is slower");
        }
    }
}

/// The catalogs of one bucket's partitions that have a handle.
#[derive(Debug, Default)]
pub(crate) struct OpenCatalogs(Mutex<HashMap<TopicIdPartition, Weak<StoredCatalog>>>);

impl OpenCatalogs {
    /// Makes later handles start with a new catalog. A catalog never forgets a record, even of a
    /// deleted log.
    pub(crate) fn forget(&self, partition: &TopicIdPartition) {
        self.0.lock().remove(partition);
    }

    pub(crate) fn get(&self, bucket: &Bucket, partition: &TopicIdPartition) -> Arc<StoredCatalog> {
        let mut open = self.0.lock();
        if let Some(catalog) = open.get(partition).and_then(Weak::upgrade) {
            return catalog;
        }
        if open.len() == open.capacity() {
            open.retain(|_, catalog| catalog.strong_count() > 0);
        }
        let catalog = StoredCatalog::new(bucket, partition);
        open.insert(partition.clone(), Arc::downgrade(&catalog));
        catalog
    }
}
