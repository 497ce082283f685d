//! What is written comes back, and a read downloads the chunks that it needs, once.

use std::sync::Arc;

use futures::TryStreamExt;
use segue::prefetch::{PrefetchOptions, Prefetcher};
use segue::storage::{Bucket, IndexType, LogSegmentData, RemoteStorageManager};
use tokio::time::sleep;

use super::*;
use crate::support::segments::{
    LOG, Layout, TWO_PARTS, assert_content, copy, get_object, index_content, key, read, read_all,
};
use crate::support::store::{Fault, Operation, TestStore};
use crate::support::{MIB, assert_fails, ms, secs, timed};

const STORED_CHUNK: u64 = CHUNK + 28;

fn prefetcher(store: &TestStore, memory: u64) -> Prefetcher {
    Prefetcher::new(
        Arc::new(store.bucket_with(&reader())),
        &PrefetchOptions::default().memory(memory),
    )
    .unwrap()
}

#[tokio::test]
async fn every_size_and_range_comes_back_in_every_form() {
    for options in [compressed(), encrypted(), both()] {
        let store = TestStore::default();
        let writer = store.bucket_with(&options);
        let bucket = store.bucket_with(&reader());
        for (number, size) in (0..).zip([0, 1, CHUNK, CHUNK + 1, 5 * CHUNK - 1]) {
            let segment = Layout::Kafka.segment(number, size);
            copy(&writer, &segment).await.unwrap();
            for storage in [
                &bucket as &dyn RemoteStorageManager,
                &prefetcher(&store, MIB),
            ] {
                read_all(storage, &segment).await.unwrap();
                for start in [0, CHUNK - 1, CHUNK, 3 * CHUNK + 7]
                    .into_iter()
                    .filter(|start| *start < size)
                {
                    let length = read(storage, &segment, None, start, Some(start + CHUNK))
                        .await
                        .unwrap();
                    assert_eq!(length, (size - start).min(CHUNK + 1));
                }
                let index = storage
                    .fetch_index(&segment, IndexType::Transaction)
                    .await
                    .unwrap();
                assert_eq!(index, index_content(&segment, IndexType::Transaction));
            }
        }
    }
}

#[tokio::test]
async fn an_upload_in_parts_comes_back_from_each_kind_of_store() {
    let store = TestStore::default();
    let folder = tempfile::tempdir().unwrap();
    let options = encrypted().chunk_size(700_001);
    let segment = Layout::Kafka.segment(0, TWO_PARTS);
    store.inject(Fault::Error, 1, |r| {
        matches!(r.operation, Operation::Part(_))
    });
    let in_folder = Bucket::open(folder.path().to_str().unwrap(), &options)
        .await
        .unwrap();
    let mut buckets = vec![store.bucket_with(&options), in_folder];
    #[cfg(feature = "s3")]
    let server = crate::support::servers::ModelS3::start();
    #[cfg(feature = "s3")]
    buckets.push(crate::support::servers::open_bucket(&server.endpoint(), options).await);
    for bucket in buckets.drain(..) {
        copy(&bucket, &segment).await.unwrap();
        read_all(&bucket, &segment).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_random_read_downloads_only_its_chunks() {
    let store = TestStore::default();
    let segment = Layout::Kafka.segment(0, 64 * CHUNK);
    copy(&store.bucket_with(&encrypted()), &segment)
        .await
        .unwrap();
    let prefetcher = prefetcher(&store, 8 * MIB);
    prefetcher.prepare(&segment).await.unwrap();

    read(
        &prefetcher,
        &segment,
        None,
        10 * CHUNK - 5,
        Some(10 * CHUNK + 5),
    )
    .await
    .unwrap();
    read(&prefetcher, &segment, None, 9 * CHUNK, Some(9 * CHUNK + 5))
        .await
        .unwrap();

    sleep(secs(1)).await;
    assert_eq!(store.pulled(LOG), 2 * STORED_CHUNK);
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_of_a_mixed_log_never_waits_and_no_chunk_comes_twice() {
    let store = TestStore::default().with_first_byte(ms(30));
    let large = both().chunk_size(MIB);
    let forms =
        [encrypted(), reader(), large.clone(), compressed(), large].map(|o| o.clear_text(true));
    let log = Vec::from_iter((0..5).map(|number| Layout::Kafka.segment(number, 3 * MIB)));
    let mut stored = 0;
    for (options, segment) in forms.iter().zip(&log) {
        copy(&store.bucket_with(options), segment).await.unwrap();
        stored += get_object(&store.objects(), &key(segment, LOG)).await.len() as u64;
    }
    let prefetcher = prefetcher(&store, 16 * MIB);
    prefetcher.prepare(&log[0]).await.unwrap();

    for (number, segment) in log.iter().enumerate() {
        let opened = prefetcher.fetch_log_segment(segment, log.get(number + 1), 0, None);
        let (stream, mut waited) = timed(opened).await;
        let mut stream = stream.unwrap();
        let mut position = 0;
        while let (Ok(Some(piece)), wait) = timed(stream.try_next()).await {
            assert_content(segment, position, &piece);
            (position, waited) = (position + piece.len() as u64, waited + wait);
            assert!(prefetcher.stats().bytes_held <= 16 * MIB);
            sleep(ms(piece.len() as u64 / KIB)).await;
        }
        assert_eq!(position, segment.size());
        assert!(
            number == 0 || waited.is_zero(),
            "segment {number}: {waited:?}"
        );
    }
    // Only a guess at the form of a segment whose manifest has not come can be wasted.
    assert!(
        store.pulled(LOG) <= stored + 2 * MIB,
        "{} of {stored}",
        store.pulled(LOG)
    );
}

#[tokio::test(start_paused = true)]
async fn a_cut_body_is_resumed_and_a_tiny_budget_is_enough() {
    let store = TestStore::default();
    let segment = Layout::Kafka.segment(0, 40 * CHUNK);
    copy(
        &store.bucket_with(&encrypted().chunk_size(16 * CHUNK)),
        &segment,
    )
    .await
    .unwrap();
    store.inject(Fault::CutBody(CHUNK / 2), 3, |r| r.key.ends_with(LOG));
    for memory in [128 * KIB, 64 * CHUNK, 100 * CHUNK] {
        let prefetcher = prefetcher(&store, memory);
        read(&prefetcher, &segment, None, 15 * CHUNK, Some(33 * CHUNK))
            .await
            .unwrap();
        read_all(&prefetcher, &segment).await.unwrap();
    }
}

#[tokio::test]
async fn a_second_copy_never_puts_new_data_under_the_old_manifest() {
    let store = TestStore::default();
    let segment = Layout::Kafka.segment(0, 3 * CHUNK);
    copy(&store.bucket_with(&both()), &segment).await.unwrap();
    store.inject(Fault::Denied, usize::MAX, |r| {
        r.operation == Operation::Put && !r.key.ends_with(LOG)
    });

    copy(&store.bucket_with(&both()), &segment).await.unwrap();

    read_all(&store.bucket_with(&reader()), &segment)
        .await
        .unwrap();
}

#[tokio::test]
async fn what_cannot_be_encrypted_is_not_stored_in_clear_text() {
    let store = TestStore::default();
    let segment = Layout::Plain.segment(0, 4);
    let bucket = store.bucket_with(&encrypted());
    let data = LogSegmentData::from_bytes("text");
    assert_fails(
        bucket.copy_log_segment_data(&segment, &data).await,
        segue::ErrorKind::InvalidInput,
        "cannot be encrypted",
    );
    assert_eq!(store.count(Operation::Put), 0);
}
