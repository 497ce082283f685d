//! Read-ahead that runs on across segment borders.
//!
//! A [`Prefetcher`] wraps any [`RemoteStorageManager`]. It recognises readers by position, whether
//! they read one long stream or many short ones, and downloads ahead of each by when it will
//! want the bytes. That runs over the log and not the
//! segment: on into `next_meta`, and further where [`Successors`] knows more. Readers stream from
//! downloads in flight, one download serves all who want it, and one byte budget covers it all.

mod cache;
mod download;
mod driver;
mod indexes;
mod options;
mod planner;
mod pool;
#[cfg(test)]
mod simulation;
mod stream;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use self::driver::Driver;
pub use self::options::{PrefetchMode, PrefetchOptions};
use self::planner::Fetch;
use self::stream::ReaderStream;
use crate::Result;
use crate::storage::{
    IndexType, LogSegmentData, RemoteLogSegmentMetadata, RemoteStorageManager, SegmentStream,
    Successors,
};

/// A [`RemoteStorageManager`] that reads ahead in another. It is cheap to clone.
///
/// Its downloads are tokio tasks. They stop when the last clone and the last stream are dropped.
#[derive(Clone)]
pub struct Prefetcher {
    driver: Arc<Driver>,
    mode: PrefetchMode,
    successors: Option<Arc<dyn Successors>>,
}

/// What a [`Prefetcher`] holds now, and has done so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PrefetchStats {
    /// Bytes held against the budget: downloads in flight, unread and cached data, and indexes.
    pub bytes_held: u64,
    /// The part of those that readers hold.
    pub bytes_pinned: u64,
    /// Readers that are tracked, with or without an open stream.
    pub readers: usize,
    /// Requests for data, hedges included.
    pub requests: u64,
    /// Second requests that were raced against slow ones.
    pub hedges: u64,
    /// Bytes downloaded by requests that began before a reader asked for them.
    pub bytes_prefetched: u64,
    /// Prefetched bytes that a reader took.
    pub bytes_used: u64,
    /// Prefetched bytes that were dropped unread.
    pub bytes_wasted: u64,
}

impl Prefetcher {
    /// Wraps `storage`.
    pub fn new(storage: Arc<dyn RemoteStorageManager>, options: &PrefetchOptions) -> Result<Self> {
        let across = options.mode == PrefetchMode::Across;
        Ok(Self {
            driver: Driver::new(storage, options.budget()?, across),
            mode: options.mode,
            successors: options.successors.clone(),
        })
    }

    /// Its memory, readers and requests.
    pub fn stats(&self) -> PrefetchStats {
        self.driver.stats()
    }

    /// Whether what one call has downloaded serves the next.
    pub(crate) fn keeps_bytes(&self) -> bool {
        self.mode != PrefetchMode::Off
    }

    #[tracing::instrument(level = "debug", skip_all, fields(segment = %segment, start = start, end = end))]
    async fn fetch(
        &self,
        segment: &RemoteLogSegmentMetadata,
        hint: Option<&RemoteLogSegmentMetadata>,
        successors: Option<Arc<dyn Successors>>,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentStream> {
        let range = segment.byte_range(start, end)?;
        if self.mode == PrefetchMode::Off || range.is_empty() {
            return self.driver.storage.fetch_range(segment, start, end).await;
        }
        let fetch = Fetch {
            segment,
            hint,
            successors: successors.as_ref().map(Arc::downgrade),
            range,
            bounded: end.is_some(),
        };
        SegmentStream::new(ReaderStream::open(&self.driver, &fetch, successors)?)
            .begun()
            .await
    }
}

#[async_trait]
impl RemoteStorageManager for Prefetcher {
    async fn copy_log_segment_data(
        &self,
        meta: &RemoteLogSegmentMetadata,
        data: &LogSegmentData,
    ) -> Result<Option<Bytes>> {
        let copied = self.driver.storage.copy_log_segment_data(meta, data).await;
        self.forget(meta);
        copied
    }

    async fn fetch_range(
        &self,
        meta: &RemoteLogSegmentMetadata,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentStream> {
        self.fetch_log_segment(meta, None, start, end).await
    }

    async fn fetch_index(
        &self,
        meta: &RemoteLogSegmentMetadata,
        index: IndexType,
    ) -> Result<Bytes> {
        match self.mode {
            PrefetchMode::Off => self.driver.storage.fetch_index(meta, index).await,
            _ => self.driver.fetch_index(meta, index).await,
        }
    }

    async fn delete_log_segment_data(&self, meta: &RemoteLogSegmentMetadata) -> Result<()> {
        // Before, in case the caller stops waiting; and after, for what was read meanwhile.
        self.forget(meta);
        let deleted = self.driver.storage.delete_log_segment_data(meta).await;
        self.forget(meta);
        deleted
    }

    async fn fetch_log_segment(
        &self,
        meta: &RemoteLogSegmentMetadata,
        next_meta: Option<&RemoteLogSegmentMetadata>,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentStream> {
        self.fetch(meta, next_meta, self.successors.clone(), start, end)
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
        self.fetch(meta, next_meta, Some(successors), start, end)
            .await
    }

    async fn prepare(&self, meta: &RemoteLogSegmentMetadata) -> Result<()> {
        self.driver.storage.prepare(meta).await
    }

    fn forget(&self, meta: &RemoteLogSegmentMetadata) {
        self.driver.storage.forget(meta);
        self.driver
            .update_planner(|planner| planner.forget(meta.key()));
        self.driver.forget_indexes(meta.key());
    }

    fn chunk_size(&self, meta: &RemoteLogSegmentMetadata) -> Option<u64> {
        self.driver.storage.chunk_size(meta)
    }

    fn copies_are_identical(&self) -> bool {
        self.driver.storage.copies_are_identical()
    }

    fn throttling(&self) -> f64 {
        self.driver.storage.throttling()
    }
}

impl fmt::Debug for Prefetcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Prefetcher");
        fields.field("mode", &self.mode).finish_non_exhaustive()
    }
}
