//! Which segments a partition has.

mod handle;
mod index;
mod memory;
mod mirror;
mod partition;
mod state;
mod summary;

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;

pub(crate) use self::handle::Catalog;
use self::index::Index;
pub use self::memory::MemoryCatalog;
pub(super) use self::mirror::Depth;
pub(crate) use self::partition::{OpenCatalogs, PartitionCatalog};
pub(super) use self::state::{Shape, Unreadable};
use crate::Result;
use crate::storage::{RemoteLogSegmentMetadata, TopicIdPartition};

/// The remote segments of each partition: Kafka's `RemoteLogMetadataManager`.
///
/// A catalog that has not loaded a partition yet must answer
/// [`NotReady`](crate::ErrorKind::NotReady), and never as if it were empty.
#[async_trait]
pub trait SegmentCatalog: Send + Sync {
    /// Adds a segment whose copy has started or finished.
    async fn add(&self, segment: RemoteLogSegmentMetadata) -> Result<()>;

    /// Replaces the segment that has this one's id. The change of state must be
    /// [legal](crate::storage::SegmentState::can_become).
    async fn update(&self, segment: RemoteLogSegmentMetadata) -> Result<()>;

    /// A segment whose copy has finished, and which has `offset` under `epoch`.
    async fn find(
        &self,
        partition: &TopicIdPartition,
        epoch: i32,
        offset: i64,
    ) -> Result<Option<RemoteLogSegmentMetadata>>;

    /// The partition's segments in every state but deleted, by start offset.
    async fn list(&self, partition: &TopicIdPartition) -> Result<Vec<RemoteLogSegmentMetadata>>;

    /// The offsets that the finished segments have. Every read asks for it, and the default goes
    /// through [`list`](Self::list): cache it, and rebuild it only after a change.
    async fn extent(&self, partition: &TopicIdPartition) -> Result<Extent> {
        Ok(Extent::of(&self.list(partition).await?))
    }

    /// Catches up with changes that others made. It is called before anything is concluded from the
    /// absence of a segment, and by readers that follow the log. The default does nothing.
    async fn refresh(&self, partition: &TopicIdPartition) -> Result<()> {
        let _ = partition;
        Ok(())
    }

    /// segue's own catalog of the partition, if this is a [`MemoryCatalog`]. Its type cannot be named
    /// outside the crate, so no other catalog can have one.
    #[doc(hidden)]
    fn partition_catalog(&self, partition: &TopicIdPartition) -> Option<Arc<PartitionCatalog>> {
        let _ = partition;
        None
    }
}

/// The offsets that a set of segments has under each epoch. It is cheap to clone.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Extent(Arc<[(i32, Range<i64>)]>);

impl Extent {
    /// The extent of the segments whose copy has finished.
    pub fn of<'a>(segments: impl IntoIterator<Item = &'a RemoteLogSegmentMetadata>) -> Self {
        let (mut index, mut segments): (_, Vec<_>) =
            (Index::default(), segments.into_iter().collect());
        segments.sort_by_key(|segment| segment.start_offset());
        segments
            .into_iter()
            .for_each(|segment| index.insert(segment));
        index.extent()
    }

    /// Contiguous ranges, by epoch and then offset.
    pub(super) fn stretches(&self) -> &[(i32, Range<i64>)] {
        &self.0
    }
}
