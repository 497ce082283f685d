//! Retention leaves a whole log after every single delete.

use futures::TryStreamExt;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use segue::ErrorKind;
use segue::log::Retention::{self, BelowOffset, OlderThan};
use segue::log::RetentionPolicy;
use tokio::time::timeout;

use super::fixtures::{Epochs, ONE_EPOCH, batches, timestamp};
use super::harness::{FORKED, extent, open, open_uncached, put, put_all, spans, streamed};
use crate::support::segments::{MANIFEST, partition, segment_keys};
use crate::support::store::{Fault, Operation, TestStore};
use crate::support::{assert_fails, ms};

/// Interrupts retention after each segment, and returns the offsets of those that expire. Each time, the log that
/// did it and a new reader of the bucket must both see the `live` branch, whole, from a start that has not fallen.
async fn expire(
    store: &TestStore,
    retention: Retention,
    live: Epochs<'_>,
    what: &str,
) -> Vec<(i64, i64)> {
    let log = open_uncached(store, &partition()).await;
    let mut before = extent(&log).await;
    let expired = log.expired_segments(retention).await.unwrap();
    for (index, segment) in expired.iter().enumerate() {
        let later = Vec::from_iter(
            expired[index + 1..]
                .iter()
                .map(|later| later.id().to_string()),
        );
        store.set_rule(move |request| {
            if request.operation == Operation::Delete
                && later.iter().any(|id| request.key.contains(id))
            {
                Fault::NeverAnswer
            } else {
                Fault::None
            }
        });
        let outcome = timeout(ms(100), log.apply_retention(retention)).await;
        assert_eq!(
            outcome.is_ok(),
            index + 1 == expired.len(),
            "{what}: {outcome:?}"
        );
        store.heal();
        let now = extent(&log).await;
        let what = format!("{what}, {retention:?}, after {segment}");
        assert!(!log.segments().await.unwrap().contains(segment), "{what}");
        assert!(
            now.start >= before.start && now.end == before.end,
            "{what}: {before:?} became {now:?}"
        );
        if let BelowOffset(offset) = retention {
            assert!(now.start <= offset.max(before.start), "{what}: {now:?}");
        }
        let fresh = open_uncached(store, &partition()).await;
        let read = streamed(&fresh, extent(&fresh).await.start).await;
        assert_eq!(read, batches(now.clone(), live), "{what}");
        before = now;
    }
    spans(&expired)
}

#[tokio::test(start_paused = true)]
async fn the_start_never_falls_among_overlapping_segments() {
    for (offset, deleted) in [(90, 0), (95, 1), (150, 2), (201, 3)] {
        let store = TestStore::default();
        for offsets in [0..101, 0..201, 50..91] {
            put(&store, offsets, ONE_EPOCH).await;
        }
        let expired = expire(&store, BelowOffset(offset), ONE_EPOCH, "overlaps").await;
        assert_eq!(expired, [(50, 91), (0, 101), (0, 201)][..deleted]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_branch_never_comes_alive() {
    for (retention, deleted) in [
        (BelowOffset(181), 3),
        (OlderThan(timestamp(201)), 3),
        (OlderThan(timestamp(190)), 0),
    ] {
        let store = TestStore::default();
        put_all(&store, &[0, 201, 300], ONE_EPOCH).await;
        put(&store, 150..181, FORKED).await;
        let expired = expire(&store, retention, FORKED, "a fork").await;
        assert_eq!(expired, [(201, 300), (0, 201), (150, 181)][..deleted]);
    }
}

#[tokio::test(start_paused = true)]
async fn retention_by_time_stops_at_the_first_segment_with_a_young_record() {
    for (offset, deleted) in [(0, 0), (99, 0), (100, 1), (250, 2), (300, 3)] {
        let store = TestStore::default();
        let segments = put_all(&store, &[0, 100, 200, 300], ONE_EPOCH).await;
        let expired = expire(&store, OlderThan(timestamp(offset)), ONE_EPOCH, "by time").await;
        assert_eq!(
            expired,
            spans(&segments[..deleted]),
            "before offset {offset}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn any_log_of_three_leaders_stays_whole() {
    for seed in 0..12 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let store = TestStore::default();
        let mut steps = |most: i64| 5 * rng.random_range::<i64, _>(1..=most);
        let first_fork = steps(6);
        let live = [(0, 0), (1, first_fork), (2, first_fork + steps(6))];
        for leader in 0..live.len() {
            // Each starts at or before its epoch, and tiers past where the next one takes over.
            let takeover = live.get(leader + 1).unwrap_or(&live[leader]).1;
            let mut base = (live[leader].1 + 5 - steps(3)).max(0);
            let end = takeover + steps(4);
            while base < end {
                let next = base + steps(4);
                put(&store, base..next, &live[..=leader]).await;
                base = next;
            }
        }
        let what = format!("seed {seed}");
        for retention in [
            BelowOffset(steps(8)),
            OlderThan(timestamp(steps(14))),
            BelowOffset(i64::MAX),
        ] {
            expire(&store, retention, &live, &what).await;
        }
        assert!(segment_keys(&store.objects()).await.is_empty(), "{what}");
    }
}

#[tokio::test(start_paused = true)]
async fn listing_the_expired_segments_deletes_nothing() {
    let store = TestStore::default();
    put_all(&store, &[0, 100, 200], ONE_EPOCH).await;
    let expired = open(&store)
        .await
        .expired_segments(BelowOffset(200))
        .await
        .unwrap();
    assert_eq!(
        (expired.len(), segment_keys(&store.objects()).await.len()),
        (2, 6)
    );
}

#[tokio::test(start_paused = true)]
async fn interrupted_retention_is_finished_by_a_second_call() {
    let store = TestStore::default();
    let segments = put_all(&store, &[0, 100, 200, 300], ONE_EPOCH).await;
    let log = open(&store).await;
    let id = segments[1].id().to_string();
    store.inject(Fault::Denied, usize::MAX, move |request| {
        request.key.contains(&id) && !request.key.ends_with(MANIFEST)
    });
    assert_fails(
        log.apply_retention(BelowOffset(200)).await,
        ErrorKind::PermissionDenied,
        "",
    );

    store.heal();
    assert_eq!(
        spans(&log.apply_retention(BelowOffset(200)).await.unwrap()),
        [(100, 200)]
    );
    assert_eq!(segment_keys(&store.objects()).await.len(), 3);
    assert_eq!(streamed(&log, 200).await, batches(200..300, ONE_EPOCH));
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_retention_passes_fails_with_the_range_that_it_lost() {
    let store = TestStore::default();
    put_all(&store, &[0, 5, 100, 200], ONE_EPOCH).await;
    let mut stream = open_uncached(&store, &partition()).await.batches(0);
    assert!(stream.try_next().await.unwrap().is_some());

    open(&store)
        .await
        .apply_retention(BelowOffset(100))
        .await
        .unwrap();

    let error = assert_fails(stream.try_next().await, ErrorKind::BelowStart, "orders-0");
    assert_eq!(error.offsets(), Some(5..100));
}

#[tokio::test(start_paused = true)]
async fn an_offset_and_another_limit_each_delete_what_they_allow() {
    let store = TestStore::default();
    let size = put_all(&store, &[0, 10, 20, 30, 40], ONE_EPOCH).await[3].size();
    let log = open(&store).await;
    for (offset, bytes, deleted) in [(10, size, 3), (20, 3 * size, 2)] {
        let policy = RetentionPolicy::from(BelowOffset(offset)).max_bytes(bytes);
        assert_eq!(log.expired_segments(policy).await.unwrap().len(), deleted);
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_full_store_has_data_deleted_before_the_start_is_raised() {
    let store = TestStore::default();
    put_all(&store, &[0, 10, 20, 30], ONE_EPOCH).await;
    store.set_rule(|request| match request.operation {
        Operation::Put => Fault::DiskError,
        _ => Fault::None,
    });

    let outcome = open(&store).await.apply_retention(BelowOffset(20)).await;

    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Io);
    let log = open_uncached(&store, &partition()).await;
    assert_eq!(streamed(&log, 0).await, batches(0..30, ONE_EPOCH));
}
