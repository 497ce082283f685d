//! A catalog in memory, filled by its host or from a bucket's manifests.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::index::Index;
use super::{Extent, SegmentCatalog};
use crate::format::Uuid;
use crate::storage::{Bucket, RemoteLogSegmentMetadata, SegmentState, TopicIdPartition};
use crate::{Error, ErrorKind, Result};

/// A [`SegmentCatalog`] in memory. Look-ups are logarithmic.
#[derive(Default)]
pub struct MemoryCatalog {
    bucket: Option<Bucket>,
    partitions: Mutex<HashMap<TopicIdPartition, Segments>>,
}

#[derive(Default)]
struct Segments {
    by_id: BTreeMap<Uuid, RemoteLogSegmentMetadata>,
    /// `None` after a change that it could not follow, until the next look-up.
    index: Option<Index>,
    /// While a refresh is listing the bucket: the segments that the host has changed since it
    /// began, of which the listing may be out of date.
    changed: Option<HashSet<Uuid>>,
    /// Refreshes take turns, so that an older listing never replaces a newer one.
    refreshing: Arc<tokio::sync::Mutex<()>>,
    loaded: bool,
}

impl Segments {
    fn index(&mut self) -> &mut Index {
        self.index
            .get_or_insert_with(|| Index::of(self.by_id.values()))
    }

    fn put(&mut self, segment: RemoteLogSegmentMetadata) {
        let old = match segment.state() {
            SegmentState::DeleteFinished => self.by_id.remove(&segment.id()),
            _ => self.by_id.insert(segment.id(), segment.clone()),
        };
        let was_readable = old.is_some_and(|old| old.state() == SegmentState::CopyFinished);
        self.index
            .take_if(|index| was_readable || !index.append(&segment));
    }

    fn put_for_host(&mut self, segment: RemoteLogSegmentMetadata) {
        self.changed
            .iter_mut()
            .for_each(|changed| changed.extend([segment.id()]));
        self.put(segment);
    }

    /// Makes the finished segments those that are `listed`.
    fn replace(&mut self, listed: Vec<RemoteLogSegmentMetadata>) {
        let changed = self.changed.take().unwrap_or_default();
        let ids: HashSet<_> = listed.iter().map(RemoteLogSegmentMetadata::id).collect();
        let before = self.by_id.len();
        self.by_id.retain(|id, segment| {
            ids.contains(id)
                || changed.contains(id)
                || segment.state() != SegmentState::CopyFinished
        });
        self.index.take_if(|_| self.by_id.len() != before);
        for segment in listed {
            // A manifest proves that a copy has finished, whatever became of the one who began it.
            let known = self
                .by_id
                .get(&segment.id())
                .map(RemoteLogSegmentMetadata::state);
            if known.is_none_or(|state| state == SegmentState::CopyStarted)
                && !changed.contains(&segment.id())
            {
                self.put(segment);
            }
        }
        self.loaded = true;
    }
}

impl MemoryCatalog {
    /// An empty catalog, for the host to fill.
    pub fn new() -> Self {
        Self::default()
    }

    /// A catalog of the manifests in `bucket`. A partition is [`NotReady`](ErrorKind::NotReady)
    /// until its first [`refresh`](SegmentCatalog::refresh).
    pub fn from_bucket(bucket: Bucket) -> Self {
        Self {
            bucket: Some(bucket),
            ..Self::default()
        }
    }

    fn with<T>(&self, partition: &TopicIdPartition, work: impl FnOnce(&mut Segments) -> T) -> T {
        work(self.partitions.lock().entry(partition.clone()).or_default())
    }

    fn with_loaded<T>(
        &self,
        partition: &TopicIdPartition,
        work: impl FnOnce(&mut Segments) -> T,
    ) -> Result<T> {
        self.with(partition, |segments| {
            if self.bucket.is_some() && !segments.loaded {
                let message = format!("{partition}: the catalog has not loaded its segments yet");
                return Err(Error::new(ErrorKind::NotReady, message));
            }
            Ok(work(segments))
        })
    }

    fn change(&self, segment: RemoteLogSegmentMetadata, adding: bool) -> Result<()> {
        use SegmentState::{CopyFinished, CopyStarted, DeleteFinished};
        self.with(&segment.partition().clone(), |segments| {
            let (from, to) = (
                segments.by_id.get(&segment.id()).map(|s| s.state()),
                segment.state(),
            );
            let refuse =
                |kind, problem: &str| Err(Error::new(kind, format!("{segment} {problem}")));
            match from {
                Some(from) if !from.can_become(to) => {
                    return refuse(
                        ErrorKind::InvalidInput,
                        &format!("cannot go from {from:?} to {to:?}"),
                    );
                }
                None if adding && !matches!(to, CopyStarted | CopyFinished) => {
                    return refuse(
                        ErrorKind::InvalidInput,
                        &format!("cannot be added as {to:?}"),
                    );
                }
                None if !adding && to != DeleteFinished => {
                    return refuse(ErrorKind::NotFound, "is not in the catalog");
                }
                _ => segments.put_for_host(segment),
            }
            Ok(())
        })
    }
}

#[async_trait]
impl SegmentCatalog for MemoryCatalog {
    async fn add(&self, segment: RemoteLogSegmentMetadata) -> Result<()> {
        self.change(segment, true)
    }

    async fn update(&self, segment: RemoteLogSegmentMetadata) -> Result<()> {
        self.change(segment, false)
    }

    async fn find(
        &self,
        partition: &TopicIdPartition,
        epoch: i32,
        offset: i64,
    ) -> Result<Option<RemoteLogSegmentMetadata>> {
        self.with_loaded(partition, |segments| {
            segments.index().find(epoch, offset).cloned()
        })
    }

    async fn list(&self, partition: &TopicIdPartition) -> Result<Vec<RemoteLogSegmentMetadata>> {
        let mut all: Vec<_> =
            self.with_loaded(partition, |s| s.by_id.values().cloned().collect())?;
        all.sort_by_key(|segment| (segment.start_offset(), segment.end_offset()));
        Ok(all)
    }

    async fn extent(&self, partition: &TopicIdPartition) -> Result<Extent> {
        self.with_loaded(partition, |segments| segments.index().extent())
    }

    /// Lists the partition in the bucket, and reads the manifests that are new. A damaged manifest
    /// is an error, since the log would otherwise seem to end or begin at it.
    async fn refresh(&self, partition: &TopicIdPartition) -> Result<()> {
        let Some(bucket) = &self.bucket else {
            return Ok(());
        };
        let turn = self.with(partition, |segments| segments.refreshing.clone());
        let _turn = turn.lock().await;
        self.with(partition, |segments| {
            segments.changed = Some(HashSet::new())
        });
        let inventory = bucket.inventory(partition).await?;
        if let Some(error) = inventory.unreadable.into_iter().next() {
            return Err(error);
        }
        self.with(partition, |segments| segments.replace(inventory.segments));
        Ok(())
    }
}

impl fmt::Debug for MemoryCatalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("MemoryCatalog");
        fields.field("bucket", &self.bucket).finish_non_exhaustive()
    }
}
