//! What is refused, and that the refusal comes early and says why.

use segue::ErrorKind::{InvalidInput, Io, LimitExceeded, StoreNotFound};
use segue::format::{EpochHistory, Uuid};
use segue::limits::{CUSTOM_METADATA_BYTES, INDEX_BYTES, MANIFEST_BYTES, SEGMENT_BYTES};
use segue::storage::{Bucket, IndexType, LogSegmentData, RemoteStorageManager, StoreOptions};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use crate::support::segments::{
    Layout, MANIFEST, Segment, copy, get_object, key, log_file, partition, put_object, read_all,
};
use crate::support::store::TestStore;
use crate::support::{assert_fails, secs};

#[test]
fn a_segment_and_its_custom_metadata_may_reach_their_limits_but_not_pass_them() {
    let sized = |size| {
        let epochs = EpochHistory::new([(0, 0)]).unwrap();
        Segment::builder(partition(), Uuid::from_u128(1), 0..=9, size, epochs)
    };
    sized(SEGMENT_BYTES).build().unwrap();
    assert_fails(
        sized(SEGMENT_BYTES + 1).build(),
        LimitExceeded,
        "limit of 2147483647",
    );

    let with_custom =
        |bytes: u64| sized(1).custom_metadata(Some(vec![0_u8; bytes as usize].into()));
    with_custom(CUSTOM_METADATA_BYTES).build().unwrap();
    assert_fails(
        with_custom(CUSTOM_METADATA_BYTES + 1).build(),
        LimitExceeded,
        "custom metadata has 4097 bytes",
    );
}

#[tokio::test]
async fn a_bad_file_is_refused_before_any_write() {
    let store = TestStore::default();
    let segment = Layout::Kafka.segment(0, 100);
    let log = log_file(&segment);
    let short = log_file(&Layout::Kafka.segment(0, 99));
    let huge = NamedTempFile::new().unwrap();
    huge.as_file().set_len(INDEX_BYTES + 1).unwrap();
    let missing = log.path().with_extension("missing");
    let sound = || LogSegmentData::new(log.path());
    for (data, kind, words) in [
        (
            LogSegmentData::new(short.path()),
            InvalidInput,
            "has 99 bytes",
        ),
        (LogSegmentData::new(&missing), Io, ".missing"),
        (
            sound().with_index_file(IndexType::Offset, &missing),
            Io,
            ".missing",
        ),
        (
            sound().with_index_file(IndexType::Offset, huge.path()),
            LimitExceeded,
            "over the limit",
        ),
    ] {
        let outcome = store.bucket().copy_log_segment_data(&segment, &data).await;
        assert_fails(outcome, kind, words);
    }
    assert!(
        store
            .requests()
            .iter()
            .all(|r| r.key.starts_with("owners/"))
    );
}

#[tokio::test]
async fn an_oversized_manifest_is_refused_without_being_downloaded() {
    let store = TestStore::default();
    let segment = Layout::Kafka.segment(0, 100);
    let oversized = vec![0_u8; MANIFEST_BYTES as usize + 1];
    put_object(&store.objects(), &key(&segment, MANIFEST), oversized).await;
    assert_fails(
        store.bucket().prepare(&segment).await,
        LimitExceeded,
        MANIFEST,
    );
    assert_eq!(store.pulled(MANIFEST), 0);
}

#[tokio::test]
async fn sizes_that_a_manifest_claims_are_held_to_the_limits() {
    for pointer in [
        "/chunkIndex/originalFileSize",
        "/segmentIndexes/offset/size",
        "/segmentIndexes/timestamp/position",
    ] {
        let store = TestStore::default();
        let objects = store.objects();
        let segment = store.add(Layout::Kafka, 0, 100).await;
        let stored = get_object(&objects, &key(&segment, MANIFEST)).await;
        let mut manifest: Value =
            serde_json::from_str(&crate::support::segments::without_checksums(&stored)).unwrap();
        *manifest.pointer_mut(pointer).unwrap() = u64::MAX.into();
        put_object(&objects, &key(&segment, MANIFEST), manifest.to_string()).await;
        let outcome = store
            .bucket()
            .fetch_index(&segment, IndexType::Offset)
            .await;
        assert_fails(outcome, LimitExceeded, "over the limit");
    }
}

#[tokio::test]
async fn a_plain_key_cannot_reach_outside_its_prefix() {
    let store = TestStore::default();
    let bucket = store.bucket_with(&StoreOptions::default().key_prefix("tier/"));
    for name in [
        "../other",
        "a/../../other",
        "/other",
        "a//b",
        "a/",
        "",
        "a\nb",
    ] {
        let segment = Segment::plain(name, 10);
        assert_fails(read_all(&bucket, &segment).await, InvalidInput, "key");
        assert_fails(copy(&bucket, &segment).await, InvalidInput, "key");
        assert_fails(
            bucket.delete_log_segment_data(&segment).await,
            InvalidInput,
            "key",
        );
    }
    assert_eq!(store.requests().len(), 0);
}

#[test]
fn options_that_cannot_work_are_refused() {
    let open = |options: StoreOptions| Bucket::from_store(TestStore::default().objects(), &options);
    assert_fails(
        open(StoreOptions::default().deadline(secs(0))),
        InvalidInput,
        "deadline",
    );
    assert_fails(
        open(StoreOptions::default().key_prefix("../")),
        InvalidInput,
        "key prefix",
    );
}

#[tokio::test]
async fn a_missing_folder_is_an_error_unless_it_is_to_be_created() {
    let parent = TempDir::new().unwrap();
    let folder = parent.path().join("cold/tier");
    let name = folder.to_str().unwrap();
    let options = StoreOptions::default();
    assert_fails(Bucket::open(name, &options).await, StoreNotFound, name);
    assert!(!folder.exists());

    let created = Bucket::open(name, &options.clone().create(true))
        .await
        .unwrap();
    let segment = Layout::Kafka.segment(0, 100);
    copy(&created, &segment).await.unwrap();
    let by_url = Bucket::open(&format!("file://{name}"), &options)
        .await
        .unwrap();
    read_all(&by_url, &segment).await.unwrap();
}
