//! Segments in a broker's own format, and uploads from memory.

use segue::log::LogSource;
use segue::storage::{IndexType, LogSegmentData};
use segue::{RemoteLogSegmentMetadata, RemoteStorageManager};

use super::*;
use crate::log::fixtures::ONE_EPOCH;
use crate::log::harness::{FORKED, open};
use crate::support::assert_fails;
use crate::support::segments::{LOG, key, keys, put_object};

/// A byte for each offset. Its index is its base offset.
fn letters(offsets: Range<i64>, letter: u8) -> ClosedSegment {
    let bytes = vec![letter; offsets.clone().count()];
    let segment = ClosedSegment::bytes(bytes, offsets.start..=offsets.end - 1);
    segment.opaque(-1, offsets.start.to_be_bytes().to_vec())
}

#[tokio::test(start_paused = true)]
async fn an_opaque_log_is_read_by_offset_along_the_live_branch() {
    let store = TestStore::default();
    let (_tiers, orders) = broker(&store, true, ONE_EPOCH);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, [b'a'; 200]).unwrap();
    let first = ClosedSegment::file(file.path(), 0..=199).opaque(-1, 0_i64.to_be_bytes().to_vec());
    orders.segment_closed(first).unwrap();
    until_deletable(&orders, 200).await;
    orders.lead(history(FORKED));
    orders.segment_closed(letters(150..170, b'b')).unwrap();
    until_deletable(&orders, 170).await;

    let log = open(&store).await;
    let mut offset = 140;
    let mut read = Vec::<u8>::new();
    let base = |index: &[u8]| i64::from_be_bytes(index.try_into().unwrap());
    while let Some(fetched) = log
        .fetch(offset, |index| (offset - base(index)) as u64)
        .await
        .unwrap()
    {
        offset = fetched.offsets.end;
        read.extend(&fetched.bytes.into_bytes().await.unwrap()[..fetched.offsets.count()]);
    }

    assert_eq!(read, [&[b'a'; 10][..], &[b'b'; 20]].concat());
    assert_fails(
        LogSource::read(&log, 0, 100).await,
        ErrorKind::Unsupported,
        "own format",
    );
}

#[tokio::test(start_paused = true)]
async fn other_bytes_are_a_conflict_and_damage_is_found() {
    let store = TestStore::default();
    let (_a, orders) = broker(&store, true, ONE_EPOCH);
    orders.segment_closed(letters(0..10, b'a')).unwrap();
    until_deletable(&orders, 10).await;
    let (_b, again) = broker(&store, true, ONE_EPOCH);
    again.segment_closed(letters(0..10, b'b')).unwrap();
    until_error(&again, ErrorKind::Conflict).await;
    let (_c, restored) = broker(&store, true, ONE_EPOCH);
    restored.segment_closed(letters(4..8, b'c')).unwrap();
    until_error(&restored, ErrorKind::Conflict).await;

    let problems = async || {
        stack(&store)
            .verify(&partition(), |_, _| {})
            .await
            .unwrap()
            .problems
    };
    assert!(problems().await.is_empty());
    let tiered = orders.log().segments().await.unwrap();
    put_object(
        &store.objects(),
        &key(&tiered[0], LOG),
        b"aaaaaaaaab".to_vec(),
    )
    .await;
    assert_eq!(problems().await[0].kind(), ErrorKind::Corrupt);
}

#[tokio::test(start_paused = true)]
async fn a_plain_object_is_stored_from_memory_and_its_indexes_are_refused() {
    let store = TestStore::default();
    let bytes = Vec::from_iter((0..9 << 20).map(|n| (n % 251) as u8));
    let bucket = store.bucket();
    let meta = RemoteLogSegmentMetadata::plain("a", bytes.len() as u64);
    let data = LogSegmentData::from_bytes(bytes.clone());
    for (bad, words) in [
        (
            data.clone().with_index(IndexType::Offset, "index"),
            "no place for indexes",
        ),
        (LogSegmentData::from_bytes("short"), "has 5 bytes"),
    ] {
        assert_fails(
            bucket.copy_log_segment_data(&meta, &bad).await,
            ErrorKind::InvalidInput,
            words,
        );
    }
    assert!(keys(&store.objects()).await.is_empty());

    bucket.copy_log_segment_data(&meta, &data).await.unwrap();

    let stored = bucket.fetch_range(&meta, 0, None).await.unwrap();
    assert!(stored.into_bytes().await.unwrap() == bytes);
}
