//! Callers that give up, and a store that is late, failing or throttling.

use std::sync::Arc;

use futures::future::join_all;
use segue::ErrorKind::{Internal, PermissionDenied, Unavailable};
use segue::metrics::{HEDGES, REQUEST_FAILURES};
use segue::prefetch::{PrefetchOptions, Prefetcher};
use segue::storage::{IndexType, RemoteStorageManager, StoreOptions};
use tokio::time::{sleep, timeout};

use super::{expire_readers, prefetcher, s3_like, settle, take};
use crate::support::metrics::{Logs, Metrics};
use crate::support::segments::{INDEXES, LOG, Layout, MANIFEST, key, read, read_all, read_index};
use crate::support::store::{Fault, INJECTED, TestStore};
use crate::support::{KIB, MIB, alive_tasks, assert_fails, ms, secs, timed};

#[tokio::test(start_paused = true)]
async fn a_caller_that_gives_up_and_asks_again_joins_the_first_get() {
    for end in [None, Some(999)] {
        let store = TestStore::default().with_first_byte(ms(800));
        let segment = store.add(Layout::Kafka, 0, 64 * KIB).await;
        let storage = prefetcher(&store);
        let data = || timeout(ms(500), read(&storage, &segment, None, 0, end));
        assert!(data().await.is_err());
        data().await.unwrap().unwrap();
        let index = || timeout(ms(500), read_index(&storage, &segment, IndexType::Offset));
        assert!(index().await.is_err());
        index().await.unwrap().unwrap();
        assert_eq!(
            [LOG, INDEXES, MANIFEST].map(|suffix| store.gets(suffix).len()),
            [1; 3]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_hundred_dropped_reads_raise_no_error_and_leak_nothing() {
    let mut metrics = Metrics::capture();
    let logs = Logs::capture();
    let store = s3_like().with_pace(16 * KIB, ms(3));
    let log = store.add_log(Layout::Kafka, 2, 256 * KIB).await;
    let storage = prefetcher(&store);
    // The index takes 30 ms, the first byte 30 more, and the body 45.
    for wait in 0..100 {
        log.iter().for_each(|segment| storage.forget(segment));
        let fetch = async {
            read_index(&storage, &log[0], IndexType::Offset).await?;
            read(&storage, &log[0], Some(&log[1]), 0, None).await
        };
        if let Ok(outcome) = timeout(ms(wait), fetch).await {
            outcome.unwrap();
        }
    }
    expire_readers().await;
    let stats = storage.stats();
    assert_eq!((stats.readers, stats.bytes_pinned), (0, 0));
    assert_eq!((alive_tasks(), store.in_flight()), (0, 0));
    assert_eq!(metrics.counter(REQUEST_FAILURES, &[]), 0);
    assert_eq!(logs.complaints(), [""; 0]);
    read_all(&storage, &log[0]).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_failed_prefetch_is_not_shown_and_is_fetched_again_on_demand() {
    for fault in [Fault::Denied, Fault::NotFound, Fault::Panic] {
        // The reader arrives after the failure, or while the prefetch is still in flight.
        for pause in [secs(1), ms(0)] {
            let store = s3_like();
            let log = store.add_log(Layout::Plain, 2, 256 * KIB).await;
            let storage = prefetcher(&store);
            read_all(&storage, &log[0]).await.unwrap();
            store.inject(fault, 1, |_| true);
            read(&storage, &log[0], Some(&log[1]), 0, None)
                .await
                .unwrap();
            sleep(pause).await;
            read_all(&storage, &log[1]).await.unwrap();
            assert_eq!(
                store.gets(&key(&log[1], LOG)).len(),
                2,
                "{fault:?} after {pause:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_warming_of_indexes_is_not_shown_to_a_reader_that_joined_it() {
    let store = s3_like();
    let log = store.add_log(Layout::Kafka, 2, KIB).await;
    let storage = prefetcher(&store);
    read_all(&storage, &log[0]).await.unwrap();
    store.inject(Fault::Denied, 1, |request| request.key.ends_with(INDEXES));
    read(&storage, &log[0], Some(&log[1]), 0, None)
        .await
        .unwrap();
    sleep(ms(10)).await;
    read_index(&storage, &log[1], IndexType::Offset)
        .await
        .unwrap();
    assert_eq!(store.gets(INDEXES).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_failure_in_the_middle_of_a_stream_is_an_error_and_not_an_end() {
    let store = s3_like();
    let segment = store.add(Layout::Plain, 0, 3 * MIB).await;
    store.inject(Fault::Denied, usize::MAX, |request| {
        request.range.as_ref().is_some_and(|range| range.start > 0)
    });
    let storage = prefetcher(&store);
    let stream = storage.fetch_range(&segment, 0, None).await.unwrap();
    assert_fails(stream.into_bytes().await, PermissionDenied, INJECTED);
    store.heal();
    read_all(&storage, &segment).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_waited_out_a_prefetch_does_not_wait_out_a_second_deadline() {
    let store = s3_like();
    let log = store.add_log(Layout::Plain, 2, KIB).await;
    let next = key(&log[1], LOG);
    store.inject(Fault::Error, usize::MAX, move |request| request.key == next);
    let storage = prefetcher(&store);
    read(&storage, &log[0], Some(&log[1]), 0, None)
        .await
        .unwrap();
    let (outcome, took) = timed(read_all(&storage, &log[1])).await;
    assert_fails(outcome, Unavailable, INJECTED);
    assert!(took < secs(31), "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn in_an_outage_readers_in_line_for_a_connection_do_not_each_wait_out_a_deadline() {
    let deadline = secs(5);
    for layout in Layout::BOTH {
        for fault in [Fault::Error, Fault::NeverAnswer] {
            let store = s3_like();
            let bucket = store.bucket_with(&StoreOptions::default().deadline(deadline));
            let storage = Prefetcher::new(Arc::new(bucket), &PrefetchOptions::default()).unwrap();
            read_all(&storage, &store.add(layout, 0, KIB).await)
                .await
                .unwrap();
            store.set_rule(move |_| fault);

            let log: Vec<_> = (1..=500)
                .map(|number| layout.segment(number, KIB))
                .collect();
            let reads = log.iter().map(|segment| read_all(&storage, segment));
            let (outcomes, took) = timed(join_all(reads)).await;

            assert!(
                took <= 2 * deadline + secs(1),
                "{layout:?}, {fault:?}: {took:?}"
            );
            for outcome in outcomes {
                assert_fails(outcome, Unavailable, "gave up");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_panic_in_a_download_reaches_every_waiter_as_an_error() {
    for suffix in [LOG, INDEXES, MANIFEST] {
        let store = s3_like();
        let segment = store.add(Layout::Kafka, 0, KIB).await;
        store.inject(Fault::Panic, usize::MAX, move |request| {
            request.key.ends_with(suffix)
        });
        let storage = prefetcher(&store);
        let fetch = || async {
            read_index(&storage, &segment, IndexType::Offset).await?;
            read_all(&storage, &segment).await
        };
        for outcome in join_all([fetch(), fetch(), fetch()]).await {
            assert_fails(outcome, Internal, &format!("panicked: {INJECTED}"));
        }
        store.heal();
        fetch().await.unwrap();
    }
}

/// A prefetcher that has seen enough requests to know a late one, and has saved up for a hedge.
async fn experienced(store: &TestStore) -> Prefetcher {
    let storage = prefetcher(store);
    for segment in store.add_log(Layout::Plain, 40, KIB).await {
        read_all(&storage, &segment).await.unwrap();
    }
    assert_eq!(storage.stats().hedges, 0);
    storage
}

#[tokio::test(start_paused = true)]
async fn a_late_request_is_hedged_for_what_it_still_lacks_and_the_loser_is_cancelled() {
    for (fault, arrived) in [
        (Fault::Delay(ms(1500)), 0),
        (Fault::SilentBody(256 * KIB), 256 * KIB),
    ] {
        let mut metrics = Metrics::capture();
        let store = s3_like();
        let storage = experienced(&store).await;
        let segment = store.add(Layout::Plain, 99, MIB).await;
        store.inject(fault, 1, |_| true);
        let (outcome, took) = timed(read_all(&storage, &segment)).await;
        outcome.unwrap();
        assert!(took < ms(200), "{fault:?}: {took:?}");
        assert_eq!(
            store.ranges(&key(&segment, LOG)),
            [(0, MIB), (arrived, MIB)]
        );
        sleep(ms(1)).await;
        assert_eq!((storage.stats().hedges, store.in_flight()), (1, 0));
        assert_eq!(metrics.counter(HEDGES, &[("what", "data")]), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn bytes_that_wait_for_a_late_manifest_are_not_hedged_and_do_not_delay_later_hedges() {
    let store = s3_like();
    let storage = experienced(&store).await;
    let log = store.add_log(Layout::Kafka, 340, KIB).await.split_off(40);
    let first = log.iter().step_by(2);
    for segment in first.clone() {
        storage.prepare(segment).await.unwrap();
    }
    store.inject(Fault::Delay(ms(500)), usize::MAX, |request| {
        request.key.ends_with(MANIFEST)
    });
    for (segment, next) in first.zip(log.iter().skip(1).step_by(2)) {
        let stream = storage.fetch_log_segment(segment, Some(next), 0, None);
        stream.await.unwrap().into_bytes().await.unwrap();
        read_all(&storage, next).await.unwrap();
    }
    assert_eq!(storage.stats().hedges, 0);

    let segment = store.add(Layout::Plain, 999, KIB).await;
    store.inject(Fault::Delay(ms(1500)), 1, |_| true);
    let (outcome, took) = timed(read_all(&storage, &segment)).await;
    outcome.unwrap();
    assert!(took < ms(200), "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_hedged_while_the_store_throttles() {
    let store = s3_like();
    let storage = experienced(&store).await;
    let segment = store.add(Layout::Plain, 99, KIB).await;
    store.inject(Fault::Throttle, 4, |_| true);
    read_all(&storage, &segment).await.unwrap();
    assert_eq!(storage.stats().hedges, 0);
}

#[tokio::test(start_paused = true)]
async fn under_throttling_prefetch_backs_off_and_demand_goes_on() {
    let store = s3_like();
    let log = store.add_log(Layout::Plain, 3, 2 * MIB).await;
    let busy = store.add(Layout::Plain, 99, KIB).await;
    let busy_key = key(&busy, LOG);
    store.inject(Fault::Throttle, usize::MAX, move |request| {
        request.key == busy_key
    });
    let bucket = store.bucket();
    let storage = Prefetcher::new(Arc::new(bucket.clone()), &PrefetchOptions::default()).unwrap();

    let others = join_all((0..64).map(|_| read_all(&bucket, &busy)));
    assert!(timeout(ms(500), others).await.is_err());
    assert!(storage.throttling() > 0.5);
    let mut stream = storage
        .fetch_log_segment(&log[0], Some(&log[1]), 0, None)
        .await
        .unwrap();
    assert_eq!(take(&mut stream, &log[0], 0, u64::MAX).await, 2 * MIB);
    assert_eq!(
        (
            storage.stats().bytes_prefetched,
            store.gets(&key(&log[1], LOG)).len()
        ),
        (0, 0)
    );

    sleep(secs(15)).await;
    read(&storage, &log[1], Some(&log[2]), 0, None)
        .await
        .unwrap();
    settle().await;
    assert!(
        store.pulled(&key(&log[2], LOG)) > 0,
        "prefetch has not come back"
    );
}

#[tokio::test(start_paused = true)]
async fn bodies_that_take_turns_on_a_full_link_are_not_taken_for_stalled() {
    // Each is silent for longer than a lone body may be, while the others move.
    let store = TestStore::default().with_pace(256 << 10, ms(900));
    let bucket = store.bucket();
    let segment = store.add(Layout::Plain, 0, MIB).await;
    let bucket = &bucket;
    let segment = &segment;
    let read = |number: u64| async move {
        sleep(ms(45 * number)).await;
        bucket
            .fetch_range(segment, 0, None)
            .await
            .unwrap()
            .into_bytes()
            .await
            .unwrap();
    };

    join_all((0..40).map(read)).await;

    // The first few begin before anything has moved.
    assert!(bucket.stats().failed_requests < 12, "{:?}", bucket.stats());
}
