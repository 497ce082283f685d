//! A catalog that the host keeps, in place of the bucket's listing.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::ErrorKind::{InvalidInput, NotFound, Unsupported};
use crate::log::snapshot::{Contents, Key};
use crate::storage::SegmentState::{CopyFinished, CopyStarted, DeleteFinished, DeleteStarted};
use crate::storage::{Mark, RemoteLogSegmentMetadata, TopicIdPartition};
use crate::{Error, Result};

/// The remote segments of each partition: Kafka's `RemoteLogMetadataManager`.
///
/// A catalog that has not loaded a partition yet must answer
/// [`NotReady`](crate::ErrorKind::NotReady), and never as if it were empty. One that stores segments
/// field by field must keep their [format](RemoteLogSegmentMetadata::format) and [notes](RemoteLogSegmentMetadata::notes).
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

    /// The offsets that the finished segments have. Every read asks for it, and lists the segments again
    /// if it has changed. The default goes through [`list`](Self::list), so cache it.
    async fn extent(&self, partition: &TopicIdPartition) -> Result<Extent> {
        Ok(Extent::of(&self.list(partition).await?))
    }

    /// Catches up with changes that others made. It is called before anything is concluded from the
    /// absence of a segment, and by readers that follow the log. The default does nothing.
    async fn refresh(&self, partition: &TopicIdPartition) -> Result<()> {
        let _ = partition;
        Ok(())
    }
}

/// The offsets that a set of segments has under each epoch. It is cheap to clone.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Extent(Arc<[(i32, Range<i64>)]>);

impl Extent {
    /// The extent of the segments whose copy has finished.
    pub fn of<'a>(segments: impl IntoIterator<Item = &'a RemoteLogSegmentMetadata>) -> Self {
        let mut contents = Contents::new(TopicIdPartition::none());
        segments
            .into_iter()
            .for_each(|s| contents.insert(s.clone()));
        Self(contents.stretches().collect())
    }
}

/// One partition of a [`SegmentCatalog`], as [`Contents`].
pub(crate) struct HostCatalog {
    catalog: Arc<dyn SegmentCatalog>,
    partition: TopicIdPartition,
    pub(super) polled: Mutex<Instant>,
    cache: Mutex<CachedContents>,
}

#[derive(Default)]
struct CachedContents {
    /// Rises when the contents are replaced or dropped, so that a slow `list` does not undo that.
    version: u64,
    contents: Option<(Extent, Arc<Contents>)>,
}

impl HostCatalog {
    pub(crate) fn new(catalog: Arc<dyn SegmentCatalog>, partition: TopicIdPartition) -> Self {
        Self {
            catalog,
            partition,
            polled: Mutex::new(Instant::now()),
            cache: Mutex::default(),
        }
    }

    pub(super) async fn contents(&self) -> Result<Arc<Contents>> {
        let extent = self.catalog.extent(&self.partition).await?;
        if let Some((_, known)) = self.cache.lock().contents.clone().filter(|c| c.0 == extent) {
            return Ok(known);
        }
        let mut contents = Contents::new(self.partition.clone());
        contents.version = self.forget();
        for segment in self.catalog.list(&self.partition).await? {
            contents.insert(segment);
        }
        contents.marks.extend(breaks(&contents));
        let contents = Arc::new(contents);
        let mut cache = self.cache.lock();
        if cache.version == contents.version {
            cache.contents = Some((Extent(contents.stretches().collect()), contents.clone()));
        }
        Ok(contents)
    }

    fn forget(&self) -> u64 {
        let mut cache = self.cache.lock();
        cache.contents = None;
        cache.version += 1;
        cache.version
    }

    pub(super) async fn refresh(&self) -> Result<()> {
        self.catalog.refresh(&self.partition).await?;
        self.forget();
        Ok(())
    }

    /// If the catalog forgot that a copy is compacted, an older one could be served in its place, with deleted records.
    async fn add(&self, segment: RemoteLogSegmentMetadata) -> Result<()> {
        self.catalog.add(segment.clone()).await?;
        if segment.is_compacted() {
            let listed = self.catalog.list(&self.partition).await?;
            if listed
                .iter()
                .any(|kept| kept.id() == segment.id() && !kept.is_compacted())
            {
                for state in [DeleteStarted, DeleteFinished] {
                    self.catalog
                        .update(segment.to_builder().state(state).build()?)
                        .await?;
                }
                let message = "it is compacted, and the catalog does not keep a segment's notes";
                return Err(Error::new(Unsupported, message).context(segment));
            }
        }
        Ok(())
    }

    pub(super) async fn enter(&self, segment: RemoteLogSegmentMetadata) -> Result<()> {
        let state = segment.state();
        let outcome = match state {
            CopyStarted => self.add(segment).await,
            _ => self.catalog.update(segment).await,
        };
        self.forget();
        match outcome {
            // Another writer has deleted it already.
            Err(error) if state == DeleteStarted && error.kind() == NotFound => Ok(()),
            outcome => outcome,
        }
    }
}

/// A host's catalog has no place for marks. But a segment that was uploaded before the one below it was indexed with no
/// knowledge of the transactions that were open there.
fn breaks(contents: &Contents) -> Vec<Mark> {
    let mut marks = Vec::new();
    for below in contents.starting(0..i64::MAX) {
        let above =
            contents.starting(below.start_offset() + 1..below.offsets().end.saturating_add(1));
        let earlier =
            above.filter(|s| s.id().is_digest() && s.event_timestamp() <= below.event_timestamp());
        marks.extend(earlier.map(|segment| Mark::Break(segment.start_offset())));
    }
    marks
}

/// A [`SegmentCatalog`] in memory, for the host to fill.
#[derive(Debug, Default)]
pub struct MemoryCatalog(Mutex<HashMap<TopicIdPartition, Contents>>);

impl MemoryCatalog {
    /// An empty catalog.
    pub fn new() -> Self {
        Self::default()
    }

    fn with<T>(&self, partition: &TopicIdPartition, work: impl FnOnce(&mut Contents) -> T) -> T {
        let mut partitions = self.0.lock();
        let entry = partitions.entry(partition.clone());
        work(entry.or_insert_with(|| Contents::new(partition.clone())))
    }

    /// Applies a change of state, if Kafka allows it.
    fn transition(&self, segment: RemoteLogSegmentMetadata, adding: bool) -> Result<()> {
        self.with(&segment.partition().clone(), |contents| {
            let to = segment.state();
            let refuse = |kind, problem| Err(Error::new(kind, format!("{segment} {problem}")));
            match contents.get(Key::of(&segment)).map(|old| old.state()) {
                Some(from) if !from.can_become(to) => {
                    refuse(InvalidInput, format!("cannot go from {from:?} to {to:?}"))
                }
                None if adding && !matches!(to, CopyStarted | CopyFinished) => {
                    refuse(InvalidInput, format!("cannot be added as {to:?}"))
                }
                None if !adding && to != DeleteFinished => {
                    refuse(NotFound, "is not in the catalog".to_owned())
                }
                _ => {
                    contents.insert(segment);
                    Ok(())
                }
            }
        })
    }
}

#[async_trait]
impl SegmentCatalog for MemoryCatalog {
    async fn add(&self, segment: RemoteLogSegmentMetadata) -> Result<()> {
        self.transition(segment, true)
    }

    async fn update(&self, segment: RemoteLogSegmentMetadata) -> Result<()> {
        self.transition(segment, false)
    }

    async fn find(
        &self,
        partition: &TopicIdPartition,
        epoch: i32,
        offset: i64,
    ) -> Result<Option<RemoteLogSegmentMetadata>> {
        Ok(self.with(partition, |contents| contents.find(epoch, offset).cloned()))
    }

    async fn list(&self, partition: &TopicIdPartition) -> Result<Vec<RemoteLogSegmentMetadata>> {
        Ok(self.with(partition, |all| {
            all.starting(0..i64::MAX).cloned().collect()
        }))
    }

    async fn extent(&self, partition: &TopicIdPartition) -> Result<Extent> {
        Ok(self.with(partition, |contents| Extent(contents.stretches().collect())))
    }
}
