//! The retry policy, on paused time.

use futures::TryStreamExt;
use futures::future::join_all;
use segue::ErrorKind::{NotFound, PermissionDenied, Throttled, Unavailable};
use segue::metrics::{HEDGES, REQUEST_FAILURES, REQUESTS, STORE_BYTES};
use segue::storage::{IndexType, RemoteStorageManager, StoreOptions};
use tokio::runtime::Builder;
use tokio::time::{sleep, timeout};

use crate::support::metrics::{Logs, Metrics};
use crate::support::segments::{
    INDEXES, LOG, Layout, MANIFEST, assert_content, copy, keys, listed, partition, read_all,
    read_index,
};
use crate::support::store::{Fault, INJECTED, Operation, TestStore};
use crate::support::{KIB, assert_fails, ms, secs, timed};

#[tokio::test(start_paused = true)]
async fn a_passing_fault_in_any_object_is_not_seen() {
    for fault in [
        Fault::Error,
        Fault::Throttle,
        Fault::NeverAnswer,
        Fault::SilentBody(5),
        Fault::CutBody(5),
        Fault::ShortBody(5),
        Fault::ShortBody(0),
        Fault::LongBody,
    ] {
        for suffix in [LOG, INDEXES, MANIFEST] {
            let store = TestStore::default().with_first_byte(ms(10));
            let segment = store.add(Layout::Kafka, 0, 10 * KIB).await;
            let bucket = store.bucket();
            // The first index comes with all the others, and the second by its range.
            for index in [IndexType::Offset, IndexType::Timestamp] {
                store.inject(fault, 2, move |request| request.key.ends_with(suffix));
                read_index(&bucket, &segment, index).await.unwrap();
                read_all(&bucket, &segment).await.unwrap();
            }
            assert!(bucket.stats().failed_requests >= 2, "{fault:?} in {suffix}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_lasting_fault_is_a_retryable_error_after_thirty_seconds() {
    for (fault, kind, words) in [
        (Fault::Error, Unavailable, INJECTED),
        (Fault::Throttle, Throttled, INJECTED),
        (Fault::NeverAnswer, Unavailable, "did not answer"),
        (Fault::SilentBody(0), Unavailable, "stalled"),
        (Fault::ShortBody(0), Unavailable, "too short"),
        (Fault::LongBody, Unavailable, "too long"),
    ] {
        let store = TestStore::default();
        let segment = store.add(Layout::Plain, 0, KIB).await;
        store.set_rule(move |_| fault);
        let (outcome, took) = timed(read_all(&store.bucket(), &segment)).await;
        assert!(assert_fails(outcome, kind, words).is_retryable());
        assert!(
            (secs(29)..ms(30_010)).contains(&took),
            "{fault:?}: {took:?}"
        );
        assert!(
            store.requests().len() < 70,
            "{fault:?} is retried too eagerly"
        );
        assert_eq!(store.in_flight(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn the_deadline_can_be_set_and_a_long_run_of_failures_warns_once() {
    let logs = Logs::capture();
    let store = TestStore::default();
    let segment = store.add(Layout::Plain, 0, KIB).await;
    store.set_rule(|_| Fault::Error);
    let bucket = store.bucket_with(&StoreOptions::default().deadline(secs(5)));
    let (outcome, took) = timed(read_all(&bucket, &segment)).await;
    assert_fails(outcome, Unavailable, "without progress");
    assert!((secs(4)..ms(5010)).contains(&took), "{took:?}");
    assert_eq!(logs.complaints().len(), 1, "{}", logs.text());
}

#[tokio::test(start_paused = true)]
async fn progress_restarts_the_deadline() {
    let store = TestStore::default().with_first_byte(ms(200));
    let segment = store.add(Layout::Plain, 0, 256 * KIB).await;
    store.set_rule(|_| Fault::CutBody(8 * KIB));
    let bucket = store.bucket_with(&StoreOptions::default().deadline(secs(1)));
    read_all(&bucket, &segment).await.unwrap();
    assert_eq!((store.gets(LOG).len(), store.pulled(LOG)), (32, 256 * KIB));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_or_an_absence_is_not_retried() {
    for (fault, kind) in [
        (Fault::Denied, PermissionDenied),
        (Fault::NotFound, NotFound),
    ] {
        let store = TestStore::default();
        let segment = store.add(Layout::Plain, 0, KIB).await;
        store.set_rule(move |_| fault);
        let error = assert_fails(
            read_all(&store.bucket(), &segment).await,
            kind,
            "plain/000000.log",
        );
        assert!(!error.is_retryable());
        assert_eq!(store.requests().len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_never_reads_as_no_data() {
    let store = TestStore::default();
    let segment = store.add(Layout::Kafka, 0, KIB).await;
    for suffix in [INDEXES, MANIFEST] {
        store.inject(Fault::Denied, usize::MAX, move |request| {
            request.key.ends_with(suffix)
        });
        let aborts = store
            .bucket()
            .fetch_index(&segment, IndexType::Transaction)
            .await;
        assert_fails(aborts, PermissionDenied, suffix);
    }
    assert_fails(
        listed(&store.bucket(), &partition()).await,
        PermissionDenied,
        MANIFEST,
    );
    store.set_rule(|_| Fault::Denied);
    assert_fails(
        store.bucket().partitions(None).await,
        PermissionDenied,
        INJECTED,
    );
}

#[tokio::test(start_paused = true)]
async fn a_silent_body_is_resumed_from_where_it_stopped_in_under_a_second() {
    const SIZE: u64 = 256 * KIB;
    let store = TestStore::default().with_first_byte(ms(30));
    let segment = store.add(Layout::Plain, 0, SIZE).await;
    store.inject(Fault::SilentBody(100_000), 1, |_| true);
    let (outcome, took) = timed(read_all(&store.bucket(), &segment)).await;
    outcome.unwrap();
    assert!(took < secs(1), "{took:?}");
    assert_eq!(store.ranges(LOG), [(0, SIZE), (100_000, SIZE)]);
    assert_eq!(store.in_flight(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_is_not_taken_for_a_silent_store() {
    let store = TestStore::default().with_pace(16 * KIB, ms(1));
    let segment = store.add(Layout::Plain, 0, 64 * KIB).await;
    let bucket = store.bucket();
    let mut stream = bucket.fetch_range(&segment, 0, None).await.unwrap();
    let mut position = 0;
    while let Some(piece) = stream.try_next().await.unwrap() {
        assert_content(&segment, position, &piece);
        position += piece.len() as u64;
        sleep(secs(300)).await;
    }
    assert_eq!((position, store.gets(LOG).len()), (64 * KIB, 1));
}

#[tokio::test(start_paused = true)]
async fn on_a_cold_manifest_the_data_is_requested_beside_it_and_held_back() {
    let store = TestStore::default().with_first_byte(ms(30));
    let segment = store.add(Layout::Kafka, 0, KIB).await;
    store.inject(Fault::Delay(ms(70)), 1, |request| {
        request.key.ends_with(MANIFEST)
    });
    let bucket = store.bucket();
    let (stream, took) = timed(bucket.fetch_range(&segment, 0, None)).await;
    assert_content(&segment, 0, &stream.unwrap().into_bytes().await.unwrap());
    assert_eq!(took, ms(100));
    assert_eq!(store.gets(LOG)[0].at, store.gets(MANIFEST)[0].at);

    read_all(&bucket, &segment).await.unwrap();
    assert_eq!(store.gets(MANIFEST).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_late_manifest_is_hedged() {
    let mut metrics = Metrics::capture();
    let store = TestStore::default().with_first_byte(ms(30));
    let segment = store.add(Layout::Kafka, 0, KIB).await;
    let bucket = store.bucket();
    for _ in 0..40 {
        bucket.prepare(&segment).await.unwrap();
        bucket.forget(&segment);
    }
    store.inject(Fault::Delay(ms(1500)), 1, |_| true);
    let (outcome, took) = timed(bucket.prepare(&segment)).await;
    outcome.unwrap();
    assert!(took < ms(150), "{took:?}");
    assert_eq!(metrics.counter(HEDGES, &[("what", "metadata")]), 1);
}

#[tokio::test(start_paused = true)]
async fn writes_and_deletes_outlast_passing_faults() {
    for fault in [
        Fault::Error,
        Fault::Throttle,
        Fault::NeverAnswer,
        Fault::LostReply,
    ] {
        for suffix in [LOG, INDEXES, MANIFEST] {
            let store = TestStore::default();
            let segment = Layout::Kafka.segment(0, KIB);
            let bucket = store.bucket();
            store.inject(fault, 2, move |request| request.key.ends_with(suffix));
            copy(&bucket, &segment).await.unwrap();
            read_all(&bucket, &segment).await.unwrap();
            store.inject(fault, 2, move |request| request.key.ends_with(suffix));
            bucket.delete_log_segment_data(&segment).await.unwrap();
            assert_eq!(
                keys(&store.objects()).await,
                [""; 0],
                "{fault:?} in {suffix}"
            );
            assert_eq!(bucket.stats().failed_requests, 4, "{fault:?} in {suffix}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_listing_that_breaks_gives_each_segment_once() {
    let store = TestStore::default();
    let log = store.add_log(Layout::Kafka, 4, KIB).await;
    for fault in [Fault::Error, Fault::NeverAnswer, Fault::CutBody(7)] {
        store.inject(fault, 2, |request| request.operation == Operation::List);
        let inventory = listed(&store.bucket(), &partition()).await.unwrap();
        assert_eq!(inventory.segments, log, "{fault:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn throttling_shows_at_once_and_then_fades() {
    let store = TestStore::default();
    let segment = store.add(Layout::Plain, 0, KIB).await;
    let bucket = store.bucket();
    store.inject(Fault::Error, 3, |_| true);
    read_all(&bucket, &segment).await.unwrap();
    assert_eq!(bucket.throttling(), 0.0);
    store.inject(Fault::Throttle, 3, |_| true);
    read_all(&bucket, &segment).await.unwrap();
    assert!(bucket.throttling() > 0.05);
    sleep(secs(10)).await;
    assert!(bucket.throttling() < 0.001);
}

#[tokio::test(start_paused = true)]
async fn requests_failures_and_bytes_are_counted() {
    let mut metrics = Metrics::capture();
    let store = TestStore::default();
    let segment = Layout::Plain.segment(0, 1000);
    let bucket = store.bucket();
    store.inject(Fault::Throttle, 2, |_| true);
    copy(&bucket, &segment).await.unwrap();
    store.inject(Fault::CutBody(400), 1, |_| true);
    read_all(&bucket, &segment).await.unwrap();
    bucket.partitions(None).await.unwrap();
    bucket.delete_log_segment_data(&segment).await.unwrap();

    for (name, label, expected) in [
        (REQUESTS, ("operation", "put"), 3),
        (REQUESTS, ("operation", "get"), 2),
        (REQUESTS, ("operation", "list"), 1),
        (REQUESTS, ("operation", "delete"), 1),
        (REQUEST_FAILURES, ("cause", "throttled"), 2),
        (REQUEST_FAILURES, ("cause", "failed"), 1),
        (STORE_BYTES, ("direction", "up"), 1000),
        (STORE_BYTES, ("direction", "down"), 1000),
    ] {
        assert_eq!(
            metrics.counter(name, &[label]),
            expected,
            "{name} {label:?}"
        );
    }
    let stats = bucket.stats();
    assert_eq!((stats.requests, stats.failed_requests), (7, 3));
    assert_eq!((stats.bytes_uploaded, stats.bytes_downloaded), (1000, 1000));
}

#[tokio::test(start_paused = true)]
async fn in_an_outage_the_line_for_cold_manifests_does_not_multiply_the_deadline() {
    let store = TestStore::default();
    let deadline = secs(5);
    let bucket = store.bucket_with(&StoreOptions::default().deadline(deadline));
    store.set_rule(|_| Fault::NeverAnswer);

    let log: Vec<_> = (0..500)
        .map(|number| Layout::Kafka.segment(number, KIB))
        .collect();
    let reads = log.iter().map(|segment| read_all(&bucket, segment));
    let (outcomes, took) = timed(join_all(reads)).await;

    assert!(took <= 2 * deadline, "{took:?}");
    for outcome in outcomes {
        assert_fails(outcome, Unavailable, MANIFEST);
    }
}

#[test]
fn a_load_that_died_with_its_runtime_is_begun_again_on_the_next() {
    let runtime = || {
        Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap()
    };
    let store = TestStore::default();
    let bucket = store.bucket();
    let first = runtime();
    let segment = first.block_on(store.add(Layout::Kafka, 0, KIB));
    let index = || read_index(&bucket, &segment, IndexType::Offset);

    store.set_rule(|_| Fault::NeverAnswer);
    assert!(
        first
            .block_on(async { timeout(secs(1), index()).await })
            .is_err()
    );
    // The loads of the manifest and of the indexes have outlived their caller.
    assert_eq!(store.in_flight(), 2);
    drop(first);

    store.heal();
    runtime().block_on(index()).unwrap();
}
