//! Uploads and deletes, on paused time: their order, their bounds and what a failure leaves behind.

use std::collections::HashMap;

use futures::future::{join_all, try_join_all};
use parking_lot::Mutex;
use segue::ErrorKind::{NotFound, PermissionDenied, Unavailable};
use segue::storage::{Bucket, IndexType, LogSegmentData, RemoteStorageManager, StoreOptions};
use tempfile::{NamedTempFile, TempDir};
use tokio::time::{sleep, timeout};

use crate::support::segments::{
    INDEXES, LOG, Layout, MANIFEST, TWO_PARTS, content, copy, key, keys, listed, log_file,
    partition, read_all,
};
use crate::support::store::{Fault, INJECTED, Operation, TestStore};
use crate::support::{KIB, MIB, assert_fails, ms, secs, timed};

#[tokio::test(start_paused = true)]
async fn the_manifest_is_written_last_and_deleted_first() {
    let store = TestStore::default();
    let segment = Layout::Kafka.segment(0, KIB);
    let bucket = store.bucket();
    copy(&bucket, &segment).await.unwrap();
    bucket.delete_log_segment_data(&segment).await.unwrap();
    let order: Vec<_> = store.requests().into_iter().map(|r| r.key).collect();
    let expected = [LOG, INDEXES, MANIFEST, MANIFEST, LOG, INDEXES];
    assert!(order[0].starts_with("owners/"));
    assert_eq!(order[1..], expected.map(|suffix| key(&segment, suffix)));
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_fails_at_any_object_is_invisible_and_can_be_repeated() {
    for suffix in [LOG, INDEXES, MANIFEST] {
        let store = TestStore::default();
        let segment = Layout::Kafka.segment(0, KIB);
        let bucket = store.bucket();
        store.inject(Fault::Denied, 1, move |request| {
            request.key.ends_with(suffix)
        });
        assert_fails(copy(&bucket, &segment).await, PermissionDenied, suffix);
        assert_fails(read_all(&bucket, &segment).await, NotFound, MANIFEST);
        assert!(
            listed(&bucket, &partition())
                .await
                .unwrap()
                .segments
                .is_empty()
        );
        copy(&bucket, &segment).await.unwrap();
        read_all(&bucket, &segment).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_delete_that_fails_midway_has_hidden_the_segment_and_can_be_repeated() {
    let store = TestStore::default();
    let bucket = store.bucket();
    let segment = store.add(Layout::Kafka, 0, KIB).await;
    read_all(&bucket, &segment).await.unwrap();
    store.inject(Fault::Denied, 1, |request| request.key.ends_with(LOG));
    assert_fails(
        bucket.delete_log_segment_data(&segment).await,
        PermissionDenied,
        LOG,
    );
    assert_fails(read_all(&bucket, &segment).await, NotFound, MANIFEST);
    bucket.delete_log_segment_data(&segment).await.unwrap();
    assert_eq!(keys(&store.objects()).await, [""; 0]);
}

#[tokio::test]
async fn what_killed_uploads_staged_in_a_folder_is_removed_by_a_repeat_and_by_a_delete() {
    for size in [KIB, TWO_PARTS] {
        let folder = TempDir::new().unwrap();
        let segment = Layout::Kafka.segment(0, size);
        let options = StoreOptions::default();
        let open = async || {
            Bucket::open(folder.path().to_str().unwrap(), &options)
                .await
                .unwrap()
        };
        let bucket = open().await;
        let staged = [(LOG, 1), (LOG, 2), (INDEXES, 1), (MANIFEST, 1)].map(|(suffix, number)| {
            folder
                .path()
                .join(format!("{}#{number}", key(&segment, suffix)))
        });
        let stage = || {
            for file in &staged {
                std::fs::create_dir_all(file.parent().unwrap()).unwrap();
                std::fs::write(file, "half written").unwrap();
            }
        };

        stage();
        copy(&bucket, &segment).await.unwrap();
        assert_eq!(staged.iter().find(|file| file.exists()), None);
        read_all(&bucket, &segment).await.unwrap();

        stage();
        open()
            .await
            .delete_log_segment_data(&segment)
            .await
            .unwrap();
        assert_eq!(staged.iter().find(|file| file.exists()), None);
    }
}

#[tokio::test(start_paused = true)]
async fn parts_that_finish_out_of_order_are_joined_in_order() {
    let store = TestStore::default();
    let segment = Layout::Kafka.segment(0, TWO_PARTS);
    let bucket = store.bucket();
    store.inject(Fault::Delay(secs(1)), 1, |request| {
        request.operation == Operation::Part(0)
    });
    copy(&bucket, &segment).await.unwrap();
    assert_eq!((store.most_in_flight(), store.open_uploads()), (2, 0));
    read_all(&bucket, &segment).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_upload_with_a_failed_part_is_aborted_and_invisible() {
    let store = TestStore::default();
    let segment = Layout::Kafka.segment(0, TWO_PARTS);
    let bucket = store.bucket();
    store.inject(Fault::Denied, 1, |request| {
        request.operation == Operation::Part(1)
    });
    assert_fails(copy(&bucket, &segment).await, PermissionDenied, INJECTED);
    bucket.wait_for_aborts().await;
    assert_eq!(store.open_uploads(), 0);
    assert_eq!(keys(&store.objects()).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_upload_is_aborted_even_if_the_first_abort_fails() {
    let store = TestStore::default();
    let segment = Layout::Kafka.segment(0, TWO_PARTS);
    let bucket = store.bucket();
    store.inject(Fault::NeverAnswer, 1, |request| {
        request.operation == Operation::Part(1)
    });
    assert!(timeout(secs(1), copy(&bucket, &segment)).await.is_err());
    assert_eq!(store.open_uploads(), 1);
    store.inject(Fault::Error, 1, |request| {
        request.operation == Operation::AbortUpload
    });
    bucket.wait_for_aborts().await;
    assert_eq!((store.open_uploads(), store.in_flight()), (0, 0));
    assert_eq!(keys(&store.objects()).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_multipart_upload_outlasts_a_passing_fault_at_any_step() {
    for (operation, fault) in [
        (Operation::BeginUpload, Fault::Throttle),
        (Operation::Part(1), Fault::Error),
        (Operation::CompleteUpload, Fault::LostReply),
    ] {
        let store = TestStore::default();
        let segment = Layout::Plain.segment(0, TWO_PARTS);
        let bucket = store.bucket();
        store.inject(fault, 1, move |request| request.operation == operation);
        copy(&bucket, &segment).await.unwrap();
        bucket.wait_for_aborts().await;
        assert_eq!(
            (bucket.stats().failed_requests, store.open_uploads()),
            (1, 0),
            "{operation:?}"
        );
        read_all(&bucket, &segment).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_uplink_that_shows_no_progress_fails_no_request() {
    for size in [MIB, 12 * MIB] {
        let bucket = TestStore::default().with_uplink(200 * KIB).bucket();
        copy(&bucket, &Layout::Plain.segment(0, size))
            .await
            .unwrap();
        assert_eq!(bucket.stats().failed_requests, 0, "{size}");
    }
}

#[tokio::test(start_paused = true)]
async fn uploads_that_join_a_slow_uplink_fail_no_request_of_an_earlier_one() {
    let bucket = &TestStore::default().with_uplink(300 * KIB).bucket();
    let uploads = (0..8).map(|number| async move {
        sleep(ms(100) * number).await;
        copy(bucket, &Layout::Plain.segment(number, 2 * MIB)).await
    });
    try_join_all(uploads).await.unwrap();
    assert_eq!(bucket.stats().failed_requests, 0);
}

#[tokio::test(start_paused = true)]
async fn a_retry_on_a_shared_slow_uplink_may_itself_be_retried() {
    let store = TestStore::default().with_uplink(200 * KIB);
    let attempts = Mutex::new(HashMap::<_, u32>::new());
    store.set_rule(move |request| {
        let mut attempts = attempts.lock();
        let attempt = attempts.entry(request.key.clone()).or_default();
        *attempt += 1;
        match attempt {
            1 => Fault::Throttle,
            2 => Fault::LostReply,
            _ => Fault::None,
        }
    });
    let bucket = store.bucket();
    let log = 0..8;
    let log = Vec::from_iter(log.map(|number| Layout::Plain.segment(number, 2 * MIB)));
    let uploads = log.iter().map(|segment| copy(&bucket, segment));
    try_join_all(uploads).await.unwrap();
    assert_eq!(bucket.stats().failed_requests, 16);
}

#[tokio::test(start_paused = true)]
async fn a_store_that_takes_writes_and_never_answers_fails_them_after_two_attempts() {
    let store = TestStore::default();
    store.set_rule(|_| Fault::NeverAnswer);
    let bucket = store.bucket();
    let log = 0..8;
    let log = Vec::from_iter(log.map(|number| Layout::Plain.segment(number, MIB)));
    for outcome in join_all(log.iter().map(|segment| copy(&bucket, segment))).await {
        assert_fails(outcome, Unavailable, "did not answer");
    }
    assert_eq!(store.count(Operation::Put), 16);
}

#[tokio::test(start_paused = true)]
async fn a_lost_write_gets_no_time_for_uploads_that_have_left_the_link() {
    let wait_beside = |others: u32| async move {
        let store = TestStore::default().with_first_byte(ms(30));
        let bucket = store.bucket();
        let log = Vec::from_iter((0..=others).map(|number| Layout::Plain.segment(number, MIB)));
        let lost = key(&log[others as usize], LOG);
        store.inject(Fault::NeverAnswer, 1, move |request| request.key == lost);
        let uploads = try_join_all(log.iter().map(|segment| copy(&bucket, segment)));
        let (outcome, took) = timed(uploads).await;
        outcome.unwrap();
        took
    };
    let alone = wait_beside(0).await;
    let beside = wait_beside(7).await;
    assert!(beside <= alone + secs(1), "{beside:?} against {alone:?}");
}

#[tokio::test(start_paused = true)]
async fn concurrent_uploads_share_one_rate() {
    let store = TestStore::default();
    let bucket = store.bucket_with(&StoreOptions::default().upload_rate(100 * KIB));
    let log = [0, 1, 2, 3, 4].map(|number| Layout::Plain.segment(number, 100 * KIB));
    let uploads = try_join_all(log.iter().map(|segment| copy(&bucket, segment)));
    let (outcome, took) = timed(uploads).await;
    outcome.unwrap();
    assert!((secs(4)..=secs(5)).contains(&took), "{took:?}");
    for pair in store.requests().windows(2) {
        assert!(pair[1].at - pair[0].at >= ms(999), "{pair:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn all_uploads_together_have_at_most_eight_parts_in_memory() {
    let store = TestStore::default().with_first_byte(ms(30));
    let bucket = store.bucket();
    let log: Vec<_> = (0..20)
        .map(|number| Layout::Plain.segment(number, KIB))
        .collect();
    try_join_all(log.iter().map(|segment| copy(&bucket, segment)))
        .await
        .unwrap();
    assert_eq!(store.most_in_flight(), 8);
}

#[tokio::test(start_paused = true)]
async fn a_growing_file_is_uploaded_up_to_its_stated_size_with_indexes_from_files() {
    let store = TestStore::default();
    let segment = Layout::Kafka.segment(0, 1000);
    let log = log_file(&Layout::Kafka.segment(0, 1500));
    let index = NamedTempFile::new().unwrap();
    std::fs::write(index.path(), content(&segment, 0..16)).unwrap();
    let data = LogSegmentData::new(log.path()).with_index_file(IndexType::Offset, index.path());
    let bucket = store.bucket();
    bucket.copy_log_segment_data(&segment, &data).await.unwrap();
    read_all(&bucket, &segment).await.unwrap();
    let stored = bucket.fetch_index(&segment, IndexType::Offset).await;
    assert_eq!(stored.unwrap(), content(&segment, 0..16));
}

#[tokio::test(start_paused = true)]
async fn a_read_only_store_reads_and_sends_no_write_or_delete() {
    let store = TestStore::default();
    let stored = store.add(Layout::Kafka, 0, KIB).await;
    let bucket = store.bucket_with(&StoreOptions::default().read_only(true));
    let before = store.requests().len();

    for size in [KIB, TWO_PARTS] {
        let copied = copy(&bucket, &Layout::Kafka.segment(1, size)).await;
        assert_fails(copied, PermissionDenied, "read-only");
    }
    let deleted = bucket.delete_log_segment_data(&stored).await;
    assert_fails(deleted, PermissionDenied, "read-only");

    assert_eq!(store.requests().len(), before);
    read_all(&bucket, &stored).await.unwrap();
}

#[tokio::test]
async fn a_read_only_folder_is_neither_created_nor_written() {
    let folder = TempDir::new().unwrap();
    let options = StoreOptions::default().create(true).read_only(true);
    let absent = folder.path().join("absent");
    Bucket::open(absent.to_str().unwrap(), &options)
        .await
        .unwrap_err();
    let bucket = Bucket::open(folder.path().to_str().unwrap(), &options).await;
    let copied = copy(&bucket.unwrap(), &Layout::Kafka.segment(0, KIB)).await;
    assert_fails(copied, PermissionDenied, "read-only");
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}
