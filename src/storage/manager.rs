//! Kafka's storage interface.

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use super::{IndexType, LogSegmentData, RemoteLogSegmentMetadata, SegmentStream, Successors};
use crate::Result;

/// Copies, fetches and deletes segments: Kafka's interface of the same name (KIP-405), with the
/// next segment as a hint (KIP-1003).
///
/// Four methods are required. The others are hints whose defaults do nothing more; a wrapper should
/// pass them on. An implementation does its own retries, and may be given a segment as bytes with no file.
///
/// Positions are in bytes, and `end` is inclusive as in Kafka. An `end` of `None` or past the
/// segment reads to its last byte. A `start` past the last byte or past `end` is an
/// [`InvalidRange`](crate::ErrorKind::InvalidRange), except that an empty segment can be read
/// from 0.
#[async_trait]
pub trait RemoteStorageManager: Send + Sync {
    /// Stores a segment and its indexes. It becomes visible whole or not at all, and the call may
    /// be repeated.
    ///
    /// Returns custom metadata for the caller to keep with the segment, if the store has any.
    async fn copy_log_segment_data(
        &self,
        meta: &RemoteLogSegmentMetadata,
        data: &LogSegmentData,
    ) -> Result<Option<Bytes>>;

    /// Streams a range of a segment.
    async fn fetch_range(
        &self,
        meta: &RemoteLogSegmentMetadata,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentStream>;

    /// Reads an index, which may be empty. One that the segment lacks is
    /// [`NotFound`](crate::ErrorKind::NotFound).
    async fn fetch_index(&self, meta: &RemoteLogSegmentMetadata, index: IndexType)
    -> Result<Bytes>;

    /// Deletes a segment. It is no error if some or all of it is already gone.
    async fn delete_log_segment_data(&self, meta: &RemoteLogSegmentMetadata) -> Result<()>;

    /// Streams a range of a segment, and says which segment the reader will want next.
    ///
    /// A wrong or missing `next_meta` never fails or changes the read. The default ignores it.
    async fn fetch_log_segment(
        &self,
        meta: &RemoteLogSegmentMetadata,
        next_meta: Option<&RemoteLogSegmentMetadata>,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentStream> {
        let _ = next_meta;
        self.fetch_range(meta, start, end).await
    }

    /// As [`fetch_log_segment`](Self::fetch_log_segment), for a caller that knows more than one
    /// segment ahead. The default ignores `successors`.
    async fn fetch_with_successors(
        &self,
        meta: &RemoteLogSegmentMetadata,
        next_meta: Option<&RemoteLogSegmentMetadata>,
        successors: Arc<dyn Successors>,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentStream> {
        let _ = successors;
        self.fetch_log_segment(meta, next_meta, start, end).await
    }

    /// Gets ready for a segment that will be read soon, as by loading its manifest.
    async fn prepare(&self, meta: &RemoteLogSegmentMetadata) -> Result<()> {
        let _ = meta;
        Ok(())
    }

    /// Drops all that is cached of a segment. Call it after deleting or replacing its objects by
    /// other means.
    fn forget(&self, meta: &RemoteLogSegmentMetadata) {
        let _ = meta;
    }

    /// If the segment can only be read in whole chunks, as when it is compressed or has checksums, their size. A
    /// prefetcher aligns its requests to them. It may be a guess; it is called often and must not
    /// block.
    fn chunk_size(&self, meta: &RemoteLogSegmentMetadata) -> Option<u64> {
        let _ = meta;
        None
    }

    /// Whether two copies of one segment store the same bytes, which encrypted ones do not. If not, two
    /// writers must not copy under one segment id at once.
    fn copies_are_identical(&self) -> bool {
        true
    }

    /// The share of recent requests, from 0 to 1, that the store throttled. A prefetcher backs off
    /// as it rises. It is called often and must not block.
    fn throttling(&self) -> f64 {
        0.0
    }
}
