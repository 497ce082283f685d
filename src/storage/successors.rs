//! What follows a segment.

use std::ops::Range;

use async_trait::async_trait;

use super::RemoteLogSegmentMetadata;
use crate::Result;

/// Tells a prefetcher what follows a segment, so that it can look further ahead than `next_meta`.
///
/// It is called in the background, not on the read path. A wrong answer or an error wastes bytes
/// and changes no read. A call in flight keeps it alive. A `Vec` of segments in reading order
/// implements it.
#[async_trait]
pub trait Successors: Send + Sync {
    /// What a reader will want once it has read `segment`, or `None` at the end of the log.
    async fn after(&self, segment: &RemoteLogSegmentMetadata) -> Result<Option<Successor>>;
}

/// The next segment of a read, and which of its bytes are wanted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Successor {
    segment: RemoteLogSegmentMetadata,
    bytes: Range<u64>,
}

impl Successor {
    /// All of `segment`.
    pub fn new(segment: RemoteLogSegmentMetadata) -> Self {
        let bytes = 0..segment.size();
        Self { segment, bytes }
    }

    /// Only these bytes, as when a new leader's segment overlaps the one before it. They are cut to
    /// the segment's size.
    #[must_use]
    pub fn with_bytes(mut self, bytes: Range<u64>) -> Self {
        let end = bytes.end.min(self.segment.size());
        self.bytes = bytes.start.min(end)..end;
        self
    }

    /// The segment.
    pub fn segment(&self) -> &RemoteLogSegmentMetadata {
        &self.segment
    }

    /// The positions that are wanted.
    pub fn bytes(&self) -> Range<u64> {
        self.bytes.clone()
    }
}

#[async_trait]
impl Successors for Vec<RemoteLogSegmentMetadata> {
    async fn after(&self, segment: &RemoteLogSegmentMetadata) -> Result<Option<Successor>> {
        let mut rest = self.iter().skip_while(|other| other.key() != segment.key());
        Ok(rest.nth(1).cloned().map(Successor::new))
    }
}
