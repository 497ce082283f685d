//! A catalog in memory, filled by its host or from a bucket's manifests.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::{Depth, Extent, PartitionCatalog, SegmentCatalog};
use crate::Result;
use crate::storage::{Bucket, RemoteLogSegmentMetadata, TopicIdPartition};

/// A [`SegmentCatalog`] in memory. Look-ups and changes are logarithmic.
#[derive(Default)]
pub struct MemoryCatalog {
    bucket: Option<Bucket>,
    partitions: Mutex<HashMap<TopicIdPartition, Arc<PartitionCatalog>>>,
}

impl MemoryCatalog {
    /// An empty catalog, for the host to fill.
    pub fn new() -> Self {
        Self::default()
    }

    /// A catalog of the manifests in `bucket`. A partition is
    /// [`NotReady`](crate::ErrorKind::NotReady) until its first [`refresh`](SegmentCatalog::refresh).
    pub fn from_bucket(bucket: Bucket) -> Self {
        Self {
            bucket: Some(bucket),
            ..Self::default()
        }
    }

    fn of(&self, partition: &TopicIdPartition) -> Arc<PartitionCatalog> {
        let new = || PartitionCatalog::new(partition.clone(), self.bucket.clone());
        let mut partitions = self.partitions.lock();
        partitions
            .entry(partition.clone())
            .or_insert_with(new)
            .clone()
    }

    /// The partition's catalog, if it has every segment. `SegmentCatalog` cannot report an
    /// unreadable segment, so the log would seem to end or begin there.
    async fn whole(&self, partition: &TopicIdPartition) -> Result<Arc<PartitionCatalog>> {
        let catalog = self.of(partition);
        catalog.checked_through(i64::MAX).await?;
        let unreadable = catalog.read(|state| state.unreadable().values().next().cloned());
        unreadable.map_or(Ok(catalog), Err)
    }
}

#[async_trait]
impl SegmentCatalog for MemoryCatalog {
    async fn add(&self, segment: RemoteLogSegmentMetadata) -> Result<()> {
        self.of(segment.partition()).transition(segment, true)
    }

    async fn update(&self, segment: RemoteLogSegmentMetadata) -> Result<()> {
        self.of(segment.partition()).transition(segment, false)
    }

    async fn find(
        &self,
        partition: &TopicIdPartition,
        epoch: i32,
        offset: i64,
    ) -> Result<Option<RemoteLogSegmentMetadata>> {
        let catalog = self.of(partition);
        let find = || catalog.read(|state| state.index().find(epoch, offset).cloned());
        catalog.checked_through(offset).await?;
        match find() {
            Some(found) => Ok(Some(found)),
            None => self.whole(partition).await.map(|_| find()),
        }
    }

    async fn list(&self, partition: &TopicIdPartition) -> Result<Vec<RemoteLogSegmentMetadata>> {
        self.whole(partition).await?.list(0..i64::MAX).await
    }

    async fn extent(&self, partition: &TopicIdPartition) -> Result<Extent> {
        Ok(self.whole(partition).await?.shape().extent.clone())
    }

    /// Lists the whole partition in the bucket, and reads the manifests that are new. A
    /// [`RemoteLog`](crate::log::RemoteLog) on this catalog lists less where that will do.
    async fn refresh(&self, partition: &TopicIdPartition) -> Result<()> {
        self.of(partition).refresh(Depth::Whole).await
    }

    fn partition_catalog(&self, partition: &TopicIdPartition) -> Option<Arc<PartitionCatalog>> {
        Some(self.of(partition))
    }
}

impl fmt::Debug for MemoryCatalog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("MemoryCatalog");
        fields.field("bucket", &self.bucket).finish_non_exhaustive()
    }
}
