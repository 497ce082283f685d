//! Segments whose every byte is a function of the segment and its position, so that a byte from
//! anywhere else shows.

use std::ops::Range;
use std::sync::LazyLock;

use bytes::Bytes;
use futures::TryStreamExt;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use segue::format::{EpochHistory, Uuid};
use segue::prefetch::PrefetchOptions;
use segue::storage::{
    Bucket, IndexType, LogSegmentData, RemoteLogSegmentMetadata, RemoteStorageManager,
    StoreOptions, TopicIdPartition,
};
use segue::{Result, Segue};
use tempfile::NamedTempFile;

use super::MIB;
use super::store::TestStore;

pub type Segment = RemoteLogSegmentMetadata;

pub const LOG: &str = ".log";
pub const INDEXES: &str = ".indexes";
pub const MANIFEST: &str = ".rsm-manifest";
pub const RECORD: &str = ".record";
pub const MARK: &str = ".mark";

/// In the key of each part of a summary.
pub const SUMMARY: &str = "/0-summary";

/// A size that is uploaded as one whole part and one short one.
pub const TWO_PARTS: u64 = 8 * MIB + 4321;

/// Each block of a segment is copied from its own place in [`NOISE`], which is fast even in a debug
/// build.
const BLOCK: u64 = 4096;
const PLACES: u64 = 1 << 16;

static NOISE: LazyLock<Vec<u8>> =
    LazyLock::new(|| (0..PLACES + BLOCK).map(|n| mix(n) as u8).collect());

fn mix(n: u64) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let n = n.wrapping_add(1).wrapping_mul(ODD);
    (n ^ (n >> 29)).wrapping_mul(ODD) >> 32
}

/// What `segment` has at these positions.
pub fn content(segment: &Segment, mut range: Range<u64>) -> Bytes {
    let seed = segment.id().as_u128() as u64;
    let mut bytes = Vec::with_capacity((range.end - range.start) as usize);
    while !range.is_empty() {
        let block = range.start / BLOCK;
        let within = range.start % BLOCK;
        let length = (BLOCK - within).min(range.end - range.start);
        let from = mix(seed.wrapping_add(block)) % PLACES + within;
        bytes.extend_from_slice(&NOISE[from as usize..][..length as usize]);
        range.start += length;
    }
    bytes.into()
}

/// Asserts that `bytes` are what `segment` has from `start` on.
#[track_caller]
pub fn assert_content(segment: &Segment, start: u64, bytes: &[u8]) {
    let expected = content(segment, start..start + bytes.len() as u64);
    if expected[..] != *bytes {
        let right = expected.iter().zip(bytes).take_while(|(a, b)| a == b);
        panic!(
            "{segment} is wrong at byte {}",
            start + right.count() as u64
        );
    }
}

/// An index that no other segment and no other type has.
pub fn index_content(segment: &Segment, index: IndexType) -> Bytes {
    format!("the {index} of {segment}").into()
}

/// `orders-0`, the partition of [`Layout::Kafka`]'s segments.
pub fn partition() -> TopicIdPartition {
    TopicIdPartition::new(Uuid::from_name(b"orders"), "orders", 0).unwrap()
}

/// The segment of `partition` that has the hundred offsets from `100 * number` on.
pub fn segment_of(partition: &TopicIdPartition, number: u32, size: u64) -> Segment {
    let id = Uuid::from_name(format!("{partition:?} {number}").as_bytes());
    let start = i64::from(number) * 100;
    let epochs = EpochHistory::new([(0, start)]).unwrap();
    let builder = Segment::builder(partition.clone(), id, start..=start + 99, size, epochs);
    builder.build().unwrap()
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    Kafka,
    Plain,
}

impl Layout {
    pub const BOTH: [Self; 2] = [Self::Kafka, Self::Plain];

    /// Describes a segment. Its key depends on `number` alone.
    pub fn segment(self, number: u32, size: u64) -> Segment {
        match self {
            Self::Kafka => segment_of(&partition(), number, size),
            Self::Plain => Segment::plain(&format!("plain/{number:06}{LOG}"), size),
        }
    }
}

/// The key of one of a segment's objects. A plain segment has only one.
pub fn key(segment: &Segment, suffix: &str) -> String {
    if let Some(key) = segment.plain_key() {
        return key.to_owned();
    }
    let partition = segment.partition();
    let start = segment.start_offset();
    let id = segment.id();
    let topic = partition.topic();
    let topic_id = partition.topic_id();
    let number = partition.partition();
    format!("{topic}-{topic_id}/{number}/{start:020}-{id}{suffix}")
}

/// A temporary file with a segment's bytes.
pub fn log_file(segment: &Segment) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(file.path(), content(segment, 0..segment.size())).unwrap();
    file
}

/// Uploads a segment, with all five indexes unless it is a plain object.
pub async fn copy(storage: &dyn RemoteStorageManager, segment: &Segment) -> Result<()> {
    let file = log_file(segment);
    let mut data = LogSegmentData::new(file.path());
    for index in IndexType::ALL
        .iter()
        .filter(|_| segment.plain_key().is_none())
    {
        data = data.with_index(*index, index_content(segment, *index));
    }
    storage
        .copy_log_segment_data(segment, &data)
        .await
        .map(drop)
}

/// Reads a range to its end, checks each byte, and returns how many there were.
pub async fn read(
    storage: &dyn RemoteStorageManager,
    segment: &Segment,
    next: Option<&Segment>,
    start: u64,
    end: Option<u64>,
) -> Result<u64> {
    let mut stream = storage.fetch_log_segment(segment, next, start, end).await?;
    let mut position = start;
    while let Some(piece) = stream.try_next().await? {
        assert_content(segment, position, &piece);
        position += piece.len() as u64;
    }
    Ok(position - start)
}

/// Reads a whole segment, and checks each byte and their number.
pub async fn read_all(storage: &dyn RemoteStorageManager, segment: &Segment) -> Result<()> {
    let length = read(storage, segment, None, 0, None).await?;
    assert_eq!(length, segment.size(), "the length of {segment}");
    Ok(())
}

/// Reads an index that [`copy`] stored, and checks it.
pub async fn read_index(
    storage: &dyn RemoteStorageManager,
    segment: &Segment,
    index: IndexType,
) -> Result<()> {
    let bytes = storage.fetch_index(segment, index).await?;
    assert_eq!(bytes, index_content(segment, index));
    Ok(())
}

/// Writes an object under exactly this key, as another program would.
pub async fn put_object(store: &impl ObjectStore, key: &str, bytes: impl Into<Bytes>) {
    let (path, bytes): (_, Bytes) = (Path::parse(key).unwrap(), bytes.into());
    store.put(&path, bytes.into()).await.unwrap();
}

pub async fn get_object(store: &impl ObjectStore, key: &str) -> Bytes {
    let answer = store.get(&Path::parse(key).unwrap()).await.unwrap();
    answer.bytes().await.unwrap()
}

pub async fn delete_object(store: &impl ObjectStore, key: &str) {
    store.delete(&Path::parse(key).unwrap()).await.unwrap();
}

/// Every key of a store, in order.
pub async fn keys(store: &impl ObjectStore) -> Vec<String> {
    let keys = store
        .list(None)
        .map_ok(|object| object.location.to_string());
    let mut keys: Vec<_> = keys.try_collect().await.unwrap();
    keys.sort_unstable();
    keys
}

/// The keys of its segments' objects, without summaries and partition records.
pub async fn segment_keys(store: &impl ObjectStore) -> Vec<String> {
    let mut keys = keys(store).await;
    keys.retain(|key| !key.ends_with(RECORD) && !key.ends_with(MARK) && !key.contains(SUMMARY));
    keys.retain(|key| !key.starts_with("owners/") && !key.starts_with("brokers/"));
    keys
}

/// A manifest as Aiven's plugin and the releases before 0.3 write it.
pub fn without_checksums(manifest: &[u8]) -> String {
    let text = str::from_utf8(manifest).unwrap();
    let cut = text.split_once(r#","checksums":"#);
    cut.map_or(text.to_owned(), |(before, _)| format!("{before}}}}}"))
}

/// Makes every manifest of a store such a one.
pub async fn strip_checksums(store: &impl ObjectStore) {
    for key in keys(store).await {
        if key.ends_with(MANIFEST) {
            put_object(
                store,
                &key,
                without_checksums(&get_object(store, &key).await),
            )
            .await;
        }
    }
}

impl TestStore {
    /// Stores a segment, with no delay, fault or record.
    pub async fn add(&self, layout: Layout, number: u32, size: u64) -> Segment {
        let segment = layout.segment(number, size);
        match segment.plain_key() {
            Some(key) => put_object(&self.objects(), key, content(&segment, 0..size)).await,
            None => {
                let bucket = Bucket::from_store(self.objects(), &StoreOptions::default()).unwrap();
                copy(&bucket, &segment).await.unwrap();
            }
        }
        segment
    }

    /// Stores the segments numbered from 0 to below `count` in that way.
    pub async fn add_log(&self, layout: Layout, count: u32, size: u64) -> Vec<Segment> {
        let mut log = Vec::new();
        for number in 0..count {
            log.push(self.add(layout, number, size).await);
        }
        log
    }
}

/// What a snapshot has of a partition.
#[derive(Debug)]
pub struct Listed {
    pub segments: Vec<Segment>,
    pub orphans: Vec<(String, u64)>,
    pub unreadable: Vec<segue::Error>,
}

pub async fn listed(bucket: &Bucket, partition: &TopicIdPartition) -> Result<Listed> {
    let snapshot = Segue::new(bucket.clone(), &PrefetchOptions::default())?
        .snapshot(partition)
        .await?;
    Ok(Listed {
        segments: snapshot.segments().cloned().collect(),
        orphans: snapshot.orphans(),
        unreadable: snapshot.unreadable().cloned().collect(),
    })
}
