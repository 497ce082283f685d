//! The bucket's layout, which Aiven's Kafka plugin must be able to read and to write.

use std::sync::Arc;

use bytes::Bytes;
use segue::ErrorKind::{Corrupt, NotFound, Unsupported};
use segue::format::EpochHistory;
use segue::prefetch::{PrefetchOptions, Prefetcher};
use segue::storage::{IndexType, LogSegmentData, RemoteStorageManager, TopicIdPartition};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::support::segments::{
    INDEXES, LOG, Layout, MANIFEST, Segment, content, delete_object, get_object, key, keys, listed,
    put_object, read_all, read_index,
};
use crate::support::store::TestStore;
use crate::support::{MIB, assert_fails};

const STEM: &str = "orders-bQyJ_ZYaSA6dEv8UbXmzWA/3/00000000000000005000-68lnE2ctSjaaaSwE1CVEAg";

fn segment(size: u64, epochs: &[(i32, i64)]) -> Segment {
    let partition = TopicIdPartition::new("bQyJ_ZYaSA6dEv8UbXmzWA".parse().unwrap(), "orders", 3);
    let id = "68lnE2ctSjaaaSwE1CVEAg".parse().unwrap();
    let epochs = EpochHistory::new(epochs.iter().copied()).unwrap();
    Segment::builder(partition.unwrap(), id, 5000..=8999, size, epochs)
        .max_timestamp(1_700_000_000_000)
        .broker_id(1)
        .event_timestamp(1_700_000_060_000)
        .build()
        .unwrap()
}

/// Uploads `size` zeros with these indexes, and returns the manifest.
async fn upload(store: &TestStore, size: u64, indexes: &[(IndexType, Vec<u8>)]) -> Value {
    let file = NamedTempFile::new().unwrap();
    file.as_file().set_len(size).unwrap();
    let mut data = LogSegmentData::new(file.path());
    for (index, bytes) in indexes {
        data = data.with_index(*index, bytes.clone());
    }
    let bucket = store.bucket();
    let segment = segment(size, &[(0, 5000)]);
    assert_eq!(
        bucket.copy_log_segment_data(&segment, &data).await.unwrap(),
        None
    );
    let manifest = get_object(&store.objects(), &format!("{STEM}{MANIFEST}")).await;
    serde_json::from_slice(&manifest).unwrap()
}

#[tokio::test]
async fn the_manifest_has_exactly_the_fields_of_aivens_plugin() {
    let store = TestStore::default();
    let indexes = [
        (IndexType::Offset, vec![1; 800]),
        (IndexType::Timestamp, vec![2; 1212]),
        (IndexType::ProducerSnapshot, vec![3; 10]),
        (IndexType::LeaderEpoch, vec![4; 8]),
    ];
    let expected = r#"{"version":"1",
        "chunkIndex":{"type":"fixed","originalChunkSize":4194304,"originalFileSize":10000000,
                      "transformedChunkSize":4194304,"finalTransformedChunkSize":1611392},
        "segmentIndexes":{"offset":{"position":0,"size":800},
                          "timestamp":{"position":800,"size":1212},
                          "producerSnapshot":{"position":2012,"size":10},
                          "leaderEpoch":{"position":2022,"size":8},
                          "transaction":null},
        "compression":false,
        "remoteLogSegmentMetadata":{
          "remoteLogSegmentId":{
            "topicIdPartition":{"topicId":"bQyJ_ZYaSA6dEv8UbXmzWA",
                                "topicPartition":{"topic":"orders","partition":3}},
            "id":"68lnE2ctSjaaaSwE1CVEAg"},
          "startOffset":5000,"endOffset":8999,"maxTimestampMs":1700000000000,"brokerId":1,
          "eventTimestampMs":1700000060000,"segmentLeaderEpochs":{"0":5000}}}"#;
    let expected: Value = serde_json::from_str(expected).unwrap();
    let mut stored = upload(&store, 10_000_000, &indexes).await;
    // Its reader skips this object.
    let own = stored["remoteLogSegmentMetadata"].as_object_mut().unwrap();
    assert_eq!(own.remove("checksums").unwrap()["blockSize"], 65_536);
    own.remove("crc32c").unwrap();
    assert_eq!(stored, expected);

    let objects = store.objects();
    assert_eq!(
        keys(&objects).await,
        [INDEXES, LOG, MANIFEST].map(|suffix| format!("{STEM}{suffix}"))
    );
    let joined = indexes.map(|(_, bytes)| bytes).concat();
    assert_eq!(
        get_object(&objects, &format!("{STEM}{INDEXES}")).await,
        joined
    );
}

#[tokio::test]
async fn the_final_chunk_of_an_exact_multiple_is_a_full_one() {
    for (size, last) in [
        (1, 1),
        (4 * MIB, 4 * MIB),
        (4 * MIB + 1, 1),
        (8 * MIB, 4 * MIB),
    ] {
        let manifest = upload(&TestStore::default(), size, &[]).await;
        assert_eq!(
            manifest["chunkIndex"]["finalTransformedChunkSize"], last,
            "{size} bytes"
        );
    }
}

/// A segment as Aiven's plugin stores it, with settings that segue never uses, after `edit`.
async fn foreign(edit: impl FnOnce(&mut Value)) -> (TestStore, Segment) {
    let manifest = r#"{"version":"1",
        "chunkIndex":{"type":"fixed","originalChunkSize":1024,"originalFileSize":2500,
                      "transformedChunkSize":1024,"finalTransformedChunkSize":452},
        "segmentIndexes":{"offset":{"position":0,"size":1},"timestamp":{"position":1,"size":2},
                          "producerSnapshot":{"position":3,"size":3},
                          "leaderEpoch":{"position":6,"size":4},
                          "transaction":{"position":10,"size":5}},
        "compression":false,
        "remoteLogSegmentMetadata":{
          "remoteLogSegmentId":{
            "topicIdPartition":{"topicId":"bQyJ_ZYaSA6dEv8UbXmzWA",
                                "topicPartition":{"topic":"orders","partition":3}},
            "id":"68lnE2ctSjaaaSwE1CVEAg"},
          "startOffset":5000,"endOffset":8999,"maxTimestampMs":1700000000000,"brokerId":1,
          "eventTimestampMs":1700000060000,"segmentLeaderEpochs":{"10":7000,"9":5000}}}"#;
    let mut manifest: Value = serde_json::from_str(manifest).unwrap();
    edit(&mut manifest);
    let store = TestStore::default();
    let segment = segment(2500, &[(9, 5000), (10, 7000)]);
    let objects = store.objects();
    put_object(
        &objects,
        &format!("{STEM}{LOG}"),
        content(&segment, 0..2500),
    )
    .await;
    put_object(&objects, &format!("{STEM}{INDEXES}"), "ottpppeeeexxxxx").await;
    put_object(&objects, &format!("{STEM}{MANIFEST}"), manifest.to_string()).await;
    (store, segment)
}

#[tokio::test]
async fn a_segment_in_the_form_that_aivens_plugin_writes_is_listed_and_read() {
    let (store, segment) = foreign(|_| {}).await;
    let bucket = store.bucket();
    read_all(&bucket, &segment).await.unwrap();
    for (index, expected) in IndexType::ALL
        .iter()
        .zip(["o", "tt", "ppp", "eeee", "xxxxx"])
    {
        assert_eq!(
            bucket.fetch_index(&segment, *index).await.unwrap(),
            expected
        );
    }
    let inventory = listed(&bucket, segment.partition()).await.unwrap();
    assert_eq!(inventory.segments, [segment]);
}

#[tokio::test]
async fn a_segment_whose_chunks_cannot_be_found_is_listed_but_never_served() {
    let variable = json!({
        "type": "variable",
        "originalChunkSize": 1024,
        "originalFileSize": 2500,
        "transformedChunks": "AAAA",
    });
    let mut unknown = variable.clone();
    unknown["type"] = json!("tree");
    for (field, value, kind, words) in [
        (
            "chunkIndex",
            variable,
            Corrupt,
            "its chunk index: it is no zstd frame",
        ),
        ("chunkIndex", unknown, Unsupported, "type \"tree\""),
        (
            "encryption",
            json!({"dataKey": "key:AAAA", "aad": "AAAA"}),
            Corrupt,
            "cannot be stored in",
        ),
    ] {
        let (store, segment) = foreign(|manifest| manifest[field] = value).await;
        let prefetcher = Prefetcher::new(Arc::new(store.bucket()), &PrefetchOptions::default());
        let bucket = store.bucket();
        let prefetcher = prefetcher.unwrap();
        for storage in [&bucket as &dyn RemoteStorageManager, &prefetcher] {
            assert_fails(
                storage.fetch_index(&segment, IndexType::Offset).await,
                kind,
                words,
            );
            assert_fails(storage.fetch_range(&segment, 0, None).await, kind, words);
        }
        let inventory = listed(&bucket, segment.partition()).await.unwrap();
        assert_eq!(inventory.segments, [segment]);
    }
}

#[tokio::test]
async fn a_manifest_that_cannot_be_trusted_says_why() {
    for (pointer, value, kind, words) in [
        ("/version", json!("2"), Unsupported, "version \"2\""),
        ("/segmentIndexes", json!(null), Corrupt, "damaged"),
        (
            "/remoteLogSegmentMetadata/endOffset",
            json!(4),
            Corrupt,
            "damaged",
        ),
        (
            "/remoteLogSegmentMetadata/startOffset",
            json!(4),
            Corrupt,
            "is that of",
        ),
        (
            "/segmentIndexes/transaction/size",
            json!(6),
            Corrupt,
            "says 16",
        ),
    ] {
        let (store, segment) =
            foreign(|manifest| *manifest.pointer_mut(pointer).unwrap() = value).await;
        let bucket = store.bucket();
        for _ in ["cold", "warm"] {
            assert_fails(
                bucket.fetch_index(&segment, IndexType::Offset).await,
                kind,
                words,
            );
        }
    }
}

#[tokio::test]
async fn custom_metadata_finds_a_segment_under_another_prefix_or_key() {
    let usual = key(&Layout::Kafka.segment(0, 100), "");
    // Kafka's tagged fields: a count, then for each its tag, its size and a compact string.
    for (custom, stem) in [
        (&b"\x01\x01\x05\x05old/"[..], format!("old/{usual}")),
        (&b"\x01\x02\x04\x04t/s"[..], "t/s".to_owned()),
        (
            &b"\x03\x00\x01\x07\x01\x05\x05old/\x02\x04\x04t/s"[..],
            "old/t/s".to_owned(),
        ),
        (&b"another plugin's notes"[..], usual.clone()),
    ] {
        let store = TestStore::default();
        let objects = store.objects();
        let bucket = store.bucket();
        let segment = store.add(Layout::Kafka, 0, 100).await;
        for suffix in [LOG, INDEXES, MANIFEST] {
            let bytes = get_object(&objects, &key(&segment, suffix)).await;
            delete_object(&objects, &key(&segment, suffix)).await;
            put_object(&objects, &format!("{stem}{suffix}"), bytes).await;
        }
        let custom = Some(Bytes::from_static(custom));
        let moved = segment
            .to_builder()
            .custom_metadata(custom)
            .build()
            .unwrap();

        read_all(&bucket, &moved).await.unwrap();
        read_index(&bucket, &moved, IndexType::LeaderEpoch)
            .await
            .unwrap();
        bucket.delete_log_segment_data(&moved).await.unwrap();
        assert_eq!(keys(&objects).await, [""; 0]);
        assert_fails(read_all(&bucket, &moved).await, NotFound, &stem);
    }
}

#[tokio::test]
async fn custom_metadata_that_names_another_segment_neither_reads_nor_deletes_it() {
    let store = TestStore::default();
    let objects = store.objects();
    let bucket = store.bucket();
    let other = store.add(Layout::Kafka, 1, 100).await;
    let stem = key(&other, "");
    let length = stem.len() as u8 + 1;
    let custom = Bytes::from([&[1, 2, length, length], stem.as_bytes()].concat());
    let stray = Layout::Kafka.segment(0, 100).to_builder();
    let stray = stray.custom_metadata(Some(custom)).build().unwrap();

    read_all(&bucket, &other).await.unwrap();
    assert_fails(read_all(&bucket, &stray).await, Corrupt, &stem);
    let deleted = bucket.delete_log_segment_data(&stray).await;
    assert_fails(deleted, Corrupt, "is not deleted");
    read_all(&store.bucket(), &other).await.unwrap();

    // The other may be half uploaded.
    delete_object(&objects, &key(&other, MANIFEST)).await;
    bucket.delete_log_segment_data(&stray).await.unwrap();
    assert_eq!(keys(&objects).await, [INDEXES, LOG].map(|s| key(&other, s)));
}
