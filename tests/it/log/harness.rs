//! Puts segments in a store as a broker would, opens logs on it, and reads them to their end.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::TryStreamExt;
use parking_lot::Mutex;
use segue::format::{Batch, EpochHistory, Uuid};
use segue::log::{LogSource, LogView, RemoteLog, Tiering, UploadReport};
use segue::prefetch::PrefetchOptions;
use segue::storage::{IndexType, LogSegmentData, TopicIdPartition};
use segue::{Error, RemoteStorageManager, Result, SegmentStream, Segue};
use tempfile::NamedTempFile;

use super::fixtures::{Epochs, Folder, batches, checkpoint, joined};
use crate::support::formats::{tested, tested_header, tested_name, tested_stack};
use crate::support::segments::{Segment, partition};
use crate::support::store::TestStore;

/// The first-byte time of a store in the tests of waits.
pub const LATENCY: Duration = Duration::from_millis(50);

/// Epoch 1 took over at 150. Whatever epoch 0 has from there on is dead.
pub const FORKED: Epochs<'static> = &[(0, 0), (1, 150)];

pub fn history(epochs: Epochs<'_>) -> EpochHistory {
    EpochHistory::new(epochs.iter().copied()).unwrap()
}

/// Describes a new copy of a segment of `orders-0`.
pub fn describe(offsets: Range<i64>, epochs: Epochs<'_>, size: u64) -> Segment {
    let first = (
        history(epochs).epoch_at(offsets.start).unwrap(),
        offsets.start,
    );
    let later = epochs
        .iter()
        .copied()
        .filter(|e| offsets.start < e.1 && e.1 < offsets.end);
    let own = EpochHistory::new([first].into_iter().chain(later)).unwrap();
    let span = offsets.start..=offsets.end - 1;
    Segment::builder(partition(), Uuid::random(), span, size, own)
        .format(tested_name())
        .build()
        .unwrap()
}

/// An offset index with an entry for every batch but the first.
pub fn offset_index(base: i64, batches: &[Batch]) -> Vec<u8> {
    let mut index = Vec::new();
    let mut position = tested_header().len();
    for batch in batches {
        if position > tested_header().len() {
            index.extend(((batch.last_offset() - base) as i32).to_be_bytes());
            index.extend((position as i32).to_be_bytes());
        }
        position += batch.size();
    }
    index
}

/// Stores a segment of [`batches`], with an offset index and its epoch history.
pub async fn put(store: &TestStore, offsets: Range<i64>, epochs: Epochs<'_>) -> Segment {
    let batches = Vec::from_iter(batches(offsets.clone(), epochs).into_iter().map(tested));
    let index = offset_index(offsets.start, &batches);
    put_batches(store, offsets, epochs, &batches, index).await
}

/// Stores a segment between each two of `borders`.
pub async fn put_all(store: &TestStore, borders: &[i64], epochs: Epochs<'_>) -> Vec<Segment> {
    let mut segments = Vec::new();
    for pair in borders.windows(2) {
        segments.push(put(store, pair[0]..pair[1], epochs).await);
    }
    segments
}

pub async fn put_batches(
    store: &TestStore,
    offsets: Range<i64>,
    epochs: Epochs<'_>,
    batches: &[Batch],
    offset_index: Vec<u8>,
) -> Segment {
    let bytes = [tested_header(), &joined(batches)].concat();
    let file = NamedTempFile::new().unwrap();
    std::fs::write(file.path(), &bytes).unwrap();
    let known = &epochs[..epochs.partition_point(|entry| entry.1 < offsets.end)];
    let data = LogSegmentData::new(file.path())
        .with_index(IndexType::Offset, offset_index)
        .with_index(IndexType::LeaderEpoch, checkpoint(known));
    let newest = batches.iter().map(Batch::max_timestamp).max().unwrap_or(-1);
    let segment = describe(offsets, epochs, bytes.len() as u64);
    let segment = segment.to_builder().max_timestamp(newest).build().unwrap();
    store
        .bucket()
        .copy_log_segment_data(&segment, &data)
        .await
        .unwrap();
    segment
}

/// Deletes a segment as another process would: no open log hears of it.
pub async fn remove(store: &TestStore, segment: &Segment) {
    store
        .bucket()
        .delete_log_segment_data(segment)
        .await
        .unwrap();
}

/// The usual stack, with nothing cached.
pub fn stack(store: &TestStore) -> Segue {
    tested_stack(Segue::new(store.bucket(), &PrefetchOptions::default()).unwrap())
}

/// `orders-0` on the usual stack.
pub async fn open(store: &TestStore) -> RemoteLog {
    stack(store).log_by_id(partition()).await.unwrap()
}

/// As [`open_uncached`], before any request.
pub fn unloaded(store: &TestStore, partition: &TopicIdPartition) -> RemoteLog {
    let segue = stack(store);
    segue.log_through(Arc::new(segue.bucket().clone()), partition.clone())
}

/// A log with no prefetcher, so that every read meets the store as it is then.
pub async fn open_uncached(store: &TestStore, partition: &TopicIdPartition) -> RemoteLog {
    let log = unloaded(store, partition);
    log.refresh().await.unwrap();
    log
}

/// Tiers the closed segments of a folder, as a new process would.
pub async fn upload(store: &TestStore, folder: &Folder) -> Result<UploadReport> {
    let folder = folder.open().await;
    let log = open_uncached(store, folder.partition()).await;
    Tiering::new(&log).upload(&folder).await
}

/// As [`upload`], with the active segment.
pub async fn upload_all(store: &TestStore, folder: &Folder) -> Result<UploadReport> {
    let folder = folder.open().await;
    let log = open_uncached(store, folder.partition()).await;
    Tiering::new(&log)
        .include_active(true)
        .upload(&folder)
        .await
}

/// The offsets of each segment.
pub fn spans(segments: &[Segment]) -> Vec<(i64, i64)> {
    segments
        .iter()
        .map(|s| (s.start_offset(), s.end_offset() + 1))
        .collect()
}

/// The start and the high watermark.
pub async fn extent(log: &dyn LogSource) -> Range<i64> {
    let view = log.view().await.unwrap();
    view.start..view.high_watermark
}

/// The batches that a read from `offset` should give.
pub fn from_offset(batches: &[Batch], offset: i64) -> &[Batch] {
    &batches[batches.partition_point(|batch| batch.last_offset() < offset)..]
}

pub async fn streamed(log: &RemoteLog, from: i64) -> Vec<Batch> {
    log.batches(from).try_collect().await.unwrap()
}

pub async fn committed(log: &RemoteLog, from: i64) -> Vec<Batch> {
    log.committed_batches(from).try_collect().await.unwrap()
}

/// The batches of a stream that must end in an error, and that error.
pub async fn until_error(log: &RemoteLog, from: i64) -> (Vec<Batch>, Error) {
    let mut stream = log.batches(from);
    let mut read = Vec::new();
    loop {
        match stream.try_next().await {
            Ok(Some(batch)) => read.push(batch),
            Ok(None) => panic!("the stream ended with no error after {:?}", read.last()),
            Err(error) => return (read, error),
        }
    }
}

/// Reads page by page until one covers nothing, and checks the size of each.
pub async fn paged(log: &dyn LogSource, mut offset: i64, max_bytes: usize) -> Vec<Batch> {
    let mut read = Vec::new();
    loop {
        let page = log.read(offset, max_bytes).await.unwrap();
        if page.next_offset == offset {
            assert!(page.batches.is_empty(), "{page:?}");
            return read;
        }
        let size: usize = page.batches.iter().map(Batch::size).sum();
        assert!(size <= max_bytes || page.batches.len() == 1, "{page:?}");
        assert!(page.next_offset > offset, "{page:?} at {offset}");
        offset = page.next_offset;
        read.extend(page.batches);
    }
}

/// Waits for a view that is `wanted`.
pub async fn view_when(log: &dyn LogSource, wanted: impl Fn(&LogView) -> bool) -> LogView {
    let mut view = log.view().await.unwrap();
    for _ in 0..10 {
        if wanted(&view) {
            return view;
        }
        log.changed(&view).await.unwrap();
        view = log.view().await.unwrap();
    }
    panic!("the view stays at {view:?}");
}

#[derive(Debug, Clone)]
pub struct Fetch {
    pub segment: Uuid,
    pub next: Option<Uuid>,
    pub start: u64,
}

/// A host's own storage, which knows of `next_meta` and nothing newer. It records its fetches.
pub struct Spy {
    inner: Arc<dyn RemoteStorageManager>,
    fetches: Mutex<Vec<Fetch>>,
}

impl Spy {
    pub fn on(inner: impl RemoteStorageManager + 'static) -> Arc<Self> {
        Arc::new(Self {
            inner: Arc::new(inner),
            fetches: Mutex::default(),
        })
    }

    /// `orders-0` of `store`, read through this.
    pub async fn log(self: &Arc<Self>, store: &TestStore) -> RemoteLog {
        let log = stack(store).log_through(self.clone(), partition());
        log.refresh().await.unwrap();
        log
    }

    pub fn fetches(&self) -> Vec<Fetch> {
        self.fetches.lock().clone()
    }
}

#[async_trait]
impl RemoteStorageManager for Spy {
    async fn copy_log_segment_data(
        &self,
        meta: &Segment,
        data: &LogSegmentData,
    ) -> Result<Option<Bytes>> {
        self.inner.copy_log_segment_data(meta, data).await
    }

    async fn fetch_range(
        &self,
        meta: &Segment,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentStream> {
        self.fetch_log_segment(meta, None, start, end).await
    }

    async fn fetch_index(&self, meta: &Segment, index: IndexType) -> Result<Bytes> {
        self.inner.fetch_index(meta, index).await
    }

    async fn delete_log_segment_data(&self, meta: &Segment) -> Result<()> {
        self.inner.delete_log_segment_data(meta).await
    }

    async fn fetch_log_segment(
        &self,
        meta: &Segment,
        next_meta: Option<&Segment>,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentStream> {
        let segment = meta.id();
        let next = next_meta.map(Segment::id);
        self.fetches.lock().push(Fetch {
            segment,
            next,
            start,
        });
        self.inner
            .fetch_log_segment(meta, next_meta, start, end)
            .await
    }
}
