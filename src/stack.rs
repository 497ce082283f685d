//! A bucket, a prefetcher and the partitions' catalogs in one value.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use object_store::ObjectStore;

use crate::Result;
use crate::format::{Format, RecordFormat};
use crate::log::{
    Cursors, Guards, LogSource, OpenCatalogs, RemoteLog, Retention, RetentionPolicy, Snapshot,
    StoredCatalog, Verification, delete_orphans, read_snapshot, verify,
};
use crate::prefetch::{PrefetchOptions, Prefetcher};
use crate::storage::{
    Bucket, IndexType, LogSegmentData, RemoteLogSegmentMetadata, RemoteStorageManager,
    SegmentStream, StoreOptions, Successors, TopicIdPartition,
};

/// A [`Bucket`] behind a [`Prefetcher`]. It is cheap to clone.
///
/// It is a [`RemoteStorageManager`], for reading by byte; and it opens [logs](Self::log), for
/// reading by offset. All of them share one memory budget, and the logs of one partition share its
/// catalog.
#[derive(Debug, Clone)]
pub struct Segue {
    bucket: Bucket,
    prefetcher: Prefetcher,
    catalogs: Arc<OpenCatalogs>,
    guards: Guards,
    format: Format,
}

impl Segue {
    /// Opens an `s3://`, `gs://`, `az://` or `file://` URL or a folder, with the default settings.
    pub async fn open(store: &str) -> Result<Self> {
        let bucket = Bucket::open(store, &StoreOptions::default()).await?;
        Self::new(bucket, &PrefetchOptions::default())
    }

    /// Uses a store that you set up, with the default settings. See [`Bucket::from_store`].
    pub fn from_store(store: Arc<dyn ObjectStore>) -> Result<Self> {
        let bucket = Bucket::from_store(store, &StoreOptions::default())?;
        Self::new(bucket, &PrefetchOptions::default())
    }

    /// Puts a prefetcher with these settings before `bucket`.
    pub fn new(bucket: Bucket, options: &PrefetchOptions) -> Result<Self> {
        let prefetcher = Prefetcher::new(Arc::new(bucket.clone()), options)?;
        Ok(Self {
            guards: Guards {
                cursors: Some(Cursors::beside(&bucket)),
                overrides_broker: false,
            },
            bucket,
            prefetcher,
            catalogs: Arc::default(),
            format: Format::default(),
        })
    }

    /// Whether its logs may be changed even if a broker tiered them. That broker never learns of such changes, so
    /// the default is to refuse them as a [`Conflict`](crate::ErrorKind::Conflict).
    #[must_use]
    pub fn force(mut self, force: bool) -> Self {
        self.guards.overrides_broker = force;
        self
    }

    /// The record format of the logs that it opens, tiers and verifies. The default is Kafka's. A clone can have
    /// another, and still shares the memory budget.
    ///
    /// A segment that was tiered in another format is [`Unsupported`](crate::ErrorKind::Unsupported) to read, and a
    /// [`Conflict`](crate::ErrorKind::Conflict) to add to.
    #[must_use]
    pub fn format(mut self, format: &'static dyn RecordFormat) -> Self {
        self.format = Format::of_host(format);
        self
    }

    /// The store, without prefetch.
    pub fn bucket(&self) -> &Bucket {
        &self.bucket
    }

    /// The prefetcher.
    pub fn prefetcher(&self) -> &Prefetcher {
        &self.prefetcher
    }

    /// Opens the partition named `topic-partition`, and brings its catalog up to date.
    pub async fn log(&self, name: &str) -> Result<RemoteLog> {
        let name = name.parse()?;
        if let Some(partition) = self.bucket.guess_partition(&name).await? {
            let log = self.log_by_id(partition).await?;
            if log.view_at(-1).await?.high_watermark > 0 {
                return Ok(log);
            }
        }
        self.log_by_id(self.bucket.find_partition(&name).await?)
            .await
    }

    /// As [`log`](Self::log), for a known topic id. A partition with no segments is an empty log.
    pub async fn log_by_id(&self, partition: TopicIdPartition) -> Result<RemoteLog> {
        let log = self.unloaded_log(partition);
        // A damaged history fails the reads that need it. A host or a writer brings its own.
        log.load().await?;
        Ok(log)
    }

    /// As [`log_by_id`](Self::log_by_id), with the segments read and written through `storage`, such as a wrapper of
    /// your own around this. Its catalog is loaded when it is first needed.
    pub fn log_through(
        &self,
        storage: Arc<dyn RemoteStorageManager>,
        partition: TopicIdPartition,
    ) -> RemoteLog {
        RemoteLog::in_bucket(
            storage,
            self.catalogs.get(&self.bucket, &partition),
            partition,
            self.guards.clone(),
        )
        .in_format(self.format)
    }

    pub(crate) fn storage(&self) -> Arc<dyn RemoteStorageManager> {
        Arc::new(self.prefetcher.clone())
    }

    pub(crate) fn unloaded_log(&self, partition: TopicIdPartition) -> RemoteLog {
        self.log_through(self.storage(), partition)
    }

    /// A log whose catalog has read every manifest, and so knows of any that is damaged.
    pub(crate) async fn checked_log(&self, partition: &TopicIdPartition) -> Result<RemoteLog> {
        let catalog = StoredCatalog::read_all(&self.bucket, partition).await?;
        let storage = self.storage();
        Ok(
            RemoteLog::in_bucket(storage, catalog, partition.clone(), self.guards.clone())
                .in_format(self.format),
        )
    }

    /// Deletes all that segue has stored of a partition.
    pub(crate) async fn delete_partition(&self, partition: &TopicIdPartition) -> Result<()> {
        // Advance the log start first, so that active readers see that and not a hole.
        let all = RetentionPolicy::from(Retention::BelowOffset(i64::MAX)).ignore_cursors(true);
        match self
            .unloaded_log(partition.clone())
            .apply_retention(all)
            .await
        {
            Err(error) if !error.is_undecodable() => return Err(error),
            _ => self.bucket.delete_partition(partition).await?,
        }
        self.forget_partition(partition);
        Ok(())
    }

    /// Makes the logs that are opened from now on list the partition afresh.
    pub(crate) fn forget_partition(&self, partition: &TopicIdPartition) {
        self.catalogs.forget(partition);
    }

    /// Lists a partition and reads every manifest.
    pub async fn snapshot(&self, partition: &TopicIdPartition) -> Result<Snapshot> {
        read_snapshot(&self.bucket, partition).await
    }

    /// Reads and decodes every segment of a partition, and reports what is damaged, missing or left
    /// over. `progress` is given the bytes checked and the total. Objects that others delete or
    /// replace meanwhile are not reported. Of a segment in a format that it was not given, it checks the bytes alone.
    ///
    /// It reads through the prefetcher's caches, so use a new `Segue` to check the store itself.
    pub async fn verify(
        &self,
        partition: &TopicIdPartition,
        progress: impl FnMut(u64, u64) + Send,
    ) -> Result<Verification> {
        verify(
            &self.bucket,
            &self.prefetcher,
            self.format,
            partition,
            progress,
        )
        .await
    }

    /// Deletes the data and indexes that have no manifest and are older than `age`, which must be longer
    /// than an upload takes. Returns their keys and sizes.
    ///
    /// It never deletes another program's objects, nor those in a hole of the log, which may be all that
    /// is left of it. It refuses a partition that a broker tiered, unless it is [forced](Self::force).
    pub async fn delete_orphans(
        &self,
        partition: &TopicIdPartition,
        age: Duration,
    ) -> Result<Vec<(String, u64)>> {
        delete_orphans(&self.checked_log(partition).await?, age).await
    }
}

#[async_trait]
impl RemoteStorageManager for Segue {
    async fn copy_log_segment_data(
        &self,
        meta: &RemoteLogSegmentMetadata,
        data: &LogSegmentData,
    ) -> Result<Option<Bytes>> {
        self.prefetcher.copy_log_segment_data(meta, data).await
    }

    async fn fetch_range(
        &self,
        meta: &RemoteLogSegmentMetadata,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentStream> {
        self.prefetcher.fetch_range(meta, start, end).await
    }

    async fn fetch_index(
        &self,
        meta: &RemoteLogSegmentMetadata,
        index: IndexType,
    ) -> Result<Bytes> {
        self.prefetcher.fetch_index(meta, index).await
    }

    async fn delete_log_segment_data(&self, meta: &RemoteLogSegmentMetadata) -> Result<()> {
        self.prefetcher.delete_log_segment_data(meta).await
    }

    async fn fetch_log_segment(
        &self,
        meta: &RemoteLogSegmentMetadata,
        next_meta: Option<&RemoteLogSegmentMetadata>,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentStream> {
        self.prefetcher
            .fetch_log_segment(meta, next_meta, start, end)
            .await
    }

    async fn fetch_with_successors(
        &self,
        meta: &RemoteLogSegmentMetadata,
        next_meta: Option<&RemoteLogSegmentMetadata>,
        successors: Arc<dyn Successors>,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentStream> {
        self.prefetcher
            .fetch_with_successors(meta, next_meta, successors, start, end)
            .await
    }

    async fn prepare(&self, meta: &RemoteLogSegmentMetadata) -> Result<()> {
        self.prefetcher.prepare(meta).await
    }

    fn forget(&self, meta: &RemoteLogSegmentMetadata) {
        self.prefetcher.forget(meta);
    }

    fn chunk_size(&self, meta: &RemoteLogSegmentMetadata) -> Option<u64> {
        self.prefetcher.chunk_size(meta)
    }

    fn copies_are_identical(&self) -> bool {
        self.prefetcher.copies_are_identical()
    }

    fn throttling(&self) -> f64 {
        self.prefetcher.throttling()
    }
}
