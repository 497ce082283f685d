//! The cache and the budget: what is shared, what is kept and what is let go.

use std::sync::Arc;

use futures::future::{join_all, try_join_all};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use segue::ErrorKind::{InvalidInput, NotFound};
use segue::metrics::{HELD_BYTES, WASTED_BYTES};
use segue::prefetch::{PrefetchOptions, Prefetcher};
use segue::storage::{IndexType, RemoteStorageManager};
use tokio::time::{sleep, timeout};

use super::{expire_readers, prefetcher, prefetcher_with, s3_like, settle, take};
use crate::support::metrics::Metrics;
use crate::support::segments::{
    INDEXES, LOG, Layout, MANIFEST, delete_object, key, put_object, read, read_all, read_index,
};
use crate::support::store::Fault;
use crate::support::{KIB, MIB, alive_tasks, assert_fails, ms, secs};

/// Runs `work`, and checks every millisecond that no more than `budget` is held. Returns the most.
async fn within_budget(storage: &Prefetcher, budget: u64, work: impl Future) -> u64 {
    let mut work = std::pin::pin!(work);
    let mut most = 0;
    for _ in 0..60_000 {
        most = most.max(storage.stats().bytes_held);
        assert!(most <= budget, "{:?}", storage.stats());
        if timeout(ms(1), &mut work).await.is_ok() {
            return most;
        }
    }
    panic!("the readers are stuck: {:?}", storage.stats());
}

#[tokio::test(start_paused = true)]
async fn readers_of_one_segment_share_its_downloads() {
    let store = s3_like();
    let segment = &store.add(Layout::Kafka, 0, 3 * MIB).await;
    let storage = &prefetcher(&store);
    let readers = (0..6).map(|number| async move {
        sleep(ms(20 * number)).await;
        read_index(storage, segment, IndexType::Offset).await?;
        read_all(storage, segment).await
    });
    try_join_all(readers).await.unwrap();
    assert_eq!(store.pulled(LOG), 3 * MIB);
    assert_eq!(
        (store.gets(MANIFEST).len(), store.gets(INDEXES).len()),
        (1, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn the_budget_holds_while_readers_replay_a_larger_log() {
    const BUDGET: u64 = 2 * MIB;
    let store = s3_like();
    let log = &store.add_log(Layout::Kafka, 8, MIB).await;
    let options = PrefetchOptions::default()
        .memory(BUDGET)
        .successors(Arc::new(log.clone()));
    let storage = &prefetcher_with(&store, &options);
    let readers = [0, 3, 6].map(|first| async move {
        for segment in &log[first..] {
            read_index(storage, segment, IndexType::Offset)
                .await
                .unwrap();
            read_all(storage, segment).await.unwrap();
        }
    });
    let most = within_budget(storage, BUDGET, join_all(readers)).await;
    assert!(most > BUDGET / 2, "only {most} bytes were ever used");
}

#[tokio::test(start_paused = true)]
async fn ten_readers_that_cancel_at_random_all_finish_on_a_budget_for_two_requests() {
    const BUDGET: u64 = 128 * KIB;
    const SIZE: u64 = 512 * KIB;
    let store = s3_like();
    let log = &store.add_log(Layout::Plain, 4, SIZE).await;
    for seed in 0..4 {
        println!("seed {seed}");
        let storage = &prefetcher_with(&store, &PrefetchOptions::default().memory(BUDGET));
        let readers = (0..10).map(|reader| async move {
            let mut rng = SmallRng::seed_from_u64(seed * 10 + reader);
            for _ in 0..4 {
                let number = rng.random_range(0..log.len());
                let start = rng.random_range(0..SIZE);
                let wait = ms(rng.random_range(0..400));
                let fetch = read(storage, &log[number], log.get(number + 1), start, None);
                if let Ok(length) = timeout(wait, fetch).await {
                    assert_eq!(length.unwrap(), SIZE - start);
                }
            }
            read_all(storage, &log[reader as usize % log.len()])
                .await
                .unwrap();
        });
        within_budget(storage, BUDGET, join_all(readers)).await;
        expire_readers().await;
        assert_eq!((storage.stats().bytes_pinned, store.in_flight()), (0, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_new_readers_prefetch_survives_a_cache_full_of_popular_data() {
    let store = s3_like();
    let popular = store.add_log(Layout::Plain, 32, 256 * KIB).await;
    let fresh = store.add(Layout::Plain, 99, 4 * MIB).await;
    let storage = prefetcher_with(&store, &PrefetchOptions::default().memory(8 * MIB));
    for _ in 0..3 {
        for segment in &popular {
            read_all(&storage, segment).await.unwrap();
        }
        expire_readers().await;
    }
    assert!(storage.stats().bytes_held > 7 * MIB);

    let mut stream = storage.fetch_range(&fresh, 0, None).await.unwrap();
    let mut position = 0;
    for segment in &popular {
        position += take(&mut stream, &fresh, position, 128 * KIB).await;
        read_all(&storage, segment).await.unwrap();
        sleep(ms(500)).await;
    }
    assert_eq!(
        (position, store.pulled(&key(&fresh, LOG))),
        (4 * MIB, 4 * MIB)
    );
    let stats = storage.stats();
    assert!(
        stats.bytes_used >= 2 * MIB && stats.bytes_wasted == 0,
        "{stats:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_nobody_polls_gives_its_memory_to_others_and_can_go_on() {
    let store = s3_like();
    let log = store.add_log(Layout::Plain, 5, 512 * KIB).await;
    let storage = prefetcher_with(&store, &PrefetchOptions::default().memory(128 * KIB));
    let mut streams = Vec::new();
    for segment in &log {
        let opened = timeout(secs(10), storage.fetch_range(segment, 0, None)).await;
        streams.push(opened.expect("it is starved").unwrap());
    }
    for (stream, segment) in streams.iter_mut().zip(&log) {
        assert_eq!(take(stream, segment, 0, u64::MAX).await, segment.size());
    }
}

#[tokio::test(start_paused = true)]
async fn a_segment_deleted_during_or_after_its_prefetch_is_not_served() {
    for layout in Layout::BOTH {
        for download_takes in [ms(0), ms(1500)] {
            let store = s3_like();
            let log = store.add_log(layout, 2, 256 * KIB).await;
            let next = key(&log[1], LOG);
            store.inject(Fault::Delay(download_takes), 1, move |request| {
                request.key == next
            });
            let storage = prefetcher(&store);
            let mut stream = storage
                .fetch_log_segment(&log[0], Some(&log[1]), 0, None)
                .await
                .unwrap();
            settle().await;
            assert_eq!(store.gets(&key(&log[1], LOG)).len(), 1);

            storage.delete_log_segment_data(&log[1]).await.unwrap();
            assert_eq!(take(&mut stream, &log[0], 0, u64::MAX).await, 256 * KIB);
            settle().await;
            assert_fails(
                read_all(&storage, &log[1]).await,
                NotFound,
                "no such object",
            );
            assert_fails(
                read_index(&storage, &log[1], IndexType::Offset).await,
                NotFound,
                "",
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn forget_drops_all_that_is_cached_of_a_segment() {
    let store = s3_like();
    let storage = prefetcher(&store);
    let objects = store.objects();
    let segment = store.add(Layout::Kafka, 0, 4).await;
    read_all(&storage, &segment).await.unwrap();
    read_index(&storage, &segment, IndexType::Offset)
        .await
        .unwrap();

    put_object(&objects, &key(&segment, LOG), "anew").await;
    read_all(&storage, &segment).await.unwrap();
    storage.forget(&segment);
    assert_eq!(storage.stats().bytes_held, 0);
    assert_fails(
        read_all(&storage, &segment).await,
        segue::ErrorKind::Corrupt,
        "checksum",
    );

    delete_object(&objects, &key(&segment, MANIFEST)).await;
    storage.forget(&segment);
    assert_fails(read_all(&storage, &segment).await, NotFound, MANIFEST);
    assert_fails(
        read_index(&storage, &segment, IndexType::Offset).await,
        NotFound,
        MANIFEST,
    );
}

#[tokio::test(start_paused = true)]
async fn held_and_wasted_bytes_show_in_the_metrics() {
    const SIZE: u64 = 256 * KIB;
    let mut metrics = Metrics::capture();
    let store = s3_like();
    let log = store.add_log(Layout::Plain, 2, SIZE).await;
    let storage = prefetcher(&store);
    read(&storage, &log[0], Some(&log[1]), 0, None)
        .await
        .unwrap();
    settle().await;
    assert_eq!(storage.stats().bytes_held, 2 * SIZE);
    assert_eq!(metrics.gauge(HELD_BYTES), (2 * SIZE) as f64);

    storage.forget(&log[1]);
    assert_eq!(metrics.counter(WASTED_BYTES, &[]), SIZE);
    assert_eq!(metrics.gauge(HELD_BYTES), SIZE as f64);
    drop(storage);
    assert_eq!(metrics.gauge(HELD_BYTES), 0.0);
}

#[tokio::test(start_paused = true)]
async fn dropping_the_last_handle_and_stream_leaves_no_task() {
    let store = s3_like();
    let log = store.add_log(Layout::Kafka, 2, 256 * KIB).await;
    let next = key(&log[1], "");
    store.inject(Fault::NeverAnswer, usize::MAX, move |request| {
        request.key.starts_with(&next)
    });
    let storage = prefetcher(&store);
    let mut stream = storage
        .fetch_log_segment(&log[0], Some(&log[1]), 0, None)
        .await
        .unwrap();
    drop(storage);
    take(&mut stream, &log[0], 0, 128 * KIB).await;
    assert_eq!(store.in_flight(), 3, "the next manifest, indexes and data");

    drop(stream);
    sleep(ms(1)).await;
    assert_eq!((alive_tasks(), store.in_flight()), (0, 0));
}

#[test]
fn a_budget_too_small_for_any_request_is_refused() {
    let options = PrefetchOptions::default().memory(128 * KIB - 1);
    let outcome = Prefetcher::new(Arc::new(s3_like().bucket()), &options);
    assert_fails(outcome, InvalidInput, "128 KiB");
}
