//! Prefetch across borders for a host that gives no hint.

use std::sync::Arc;
use std::time::Duration;

use segue::Segue;
use segue::format::{EpochHistory, Uuid};
use segue::log::ListedSuccessors;
use segue::prefetch::PrefetchOptions;
use segue::storage::{IndexType, Successors};
use tokio::time::sleep;

use super::fixtures::{ONE_EPOCH, batches, joined};
use super::harness::{FORKED, LATENCY, put};
use crate::support::segments::{
    LOG, Layout, Segment, copy, key, partition, read, read_all, read_index,
};
use crate::support::store::{Fault, Operation, TestStore};
use crate::support::{KIB, ms, secs, timed};

fn guessing(store: &TestStore) -> Segue {
    let bucket = store.bucket();
    let successors = Arc::new(ListedSuccessors::new(bucket.clone()));
    Segue::new(bucket, &PrefetchOptions::default().successors(successors)).unwrap()
}

fn listings(store: &TestStore) -> usize {
    store
        .requests()
        .iter()
        .filter(|request| request.operation == Operation::List)
        .count()
}

async fn id_after(successors: &ListedSuccessors, segment: &Segment) -> Option<Uuid> {
    successors
        .after(segment)
        .await
        .unwrap()
        .map(|next| next.segment().id())
}

#[tokio::test(start_paused = true)]
async fn one_listing_serves_many_segments() {
    let store = TestStore::default();
    let log = store.add_log(Layout::Kafka, 100, 100).await;
    let successors = ListedSuccessors::new(store.bucket());

    for pair in log.windows(2) {
        assert_eq!(id_after(&successors, &pair[0]).await, Some(pair[1].id()));
    }
    assert_eq!(listings(&store), 1);
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_gives_no_hint_does_not_wait_at_borders() {
    let store = TestStore::default().with_first_byte(LATENCY);
    let log = store.add_log(Layout::Kafka, 12, 64 * KIB).await;
    let segue = guessing(&store);

    let mut waits = Vec::new();
    for segment in &log {
        // As Kafka does it: the indexes in turn, and then the data.
        let enter = async {
            for index in [
                IndexType::Offset,
                IndexType::Timestamp,
                IndexType::Transaction,
            ] {
                read_index(&segue, segment, index).await.unwrap();
            }
            read_all(&segue, segment).await.unwrap();
        };
        waits.push(timed(enter).await.1);
        sleep(ms(200)).await;
    }
    assert!(waits[0] >= LATENCY);
    assert_eq!(waits[2..], [Duration::ZERO; 10]);
    assert!(listings(&store) <= 2);
}

#[tokio::test(start_paused = true)]
async fn a_hint_wins_over_the_listing() {
    let store = TestStore::default();
    let log = store.add_log(Layout::Kafka, 4, 16 * KIB).await;
    let segue = guessing(&store);

    read(&segue, &log[0], Some(&log[3]), 0, None).await.unwrap();
    sleep(secs(1)).await;

    let fetched: Vec<_> = log
        .iter()
        .map(|s| !store.gets(&key(s, LOG)).is_empty())
        .collect();
    assert_eq!(fetched, [true, false, false, true]);
}

#[tokio::test(start_paused = true)]
async fn an_overlapping_successor_is_entered_near_the_first_offset_that_is_new() {
    let store = TestStore::default();
    let current = put(&store, 0..150, ONE_EPOCH).await;
    put(&store, 50..100, ONE_EPOCH).await;
    let next = put(&store, 100..200, FORKED).await;

    let found = ListedSuccessors::new(store.bucket())
        .after(&current)
        .await
        .unwrap()
        .unwrap();

    assert_eq!(found.segment().id(), next.id());
    assert_eq!(
        found.bytes(),
        joined(&batches(100..145, FORKED)).len() as u64..next.size()
    );
}

#[tokio::test(start_paused = true)]
async fn a_wrong_guess_changes_no_read() {
    let store = TestStore::default();
    let log = store.add_log(Layout::Kafka, 3, 16 * KIB).await;
    let epochs = EpochHistory::new([(7, 100)]).unwrap();
    let rival = Segment::builder(partition(), Uuid::random(), 100..=199, 16 * KIB, epochs);
    let rival = rival.build().unwrap();
    copy(&store.bucket(), &rival).await.unwrap();
    let segue = guessing(&store);

    for segment in &log {
        read_all(&segue, segment).await.unwrap();
        sleep(secs(1)).await;
    }
    assert_eq!(store.gets(&key(&rival, LOG)).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_listing_that_fails_or_hangs_neither_fails_nor_delays_a_read() {
    for fault in [Fault::Denied, Fault::NeverAnswer] {
        let store = TestStore::default();
        let log = store.add_log(Layout::Kafka, 3, 16 * KIB).await;
        store.inject(fault, usize::MAX, |request| {
            request.operation == Operation::List
        });
        let segue = guessing(&store);

        for segment in &log {
            let (outcome, wait) = timed(read_all(&segue, segment)).await;
            outcome.unwrap();
            assert_eq!(wait, Duration::ZERO, "{fault:?}");
            sleep(ms(10)).await;
        }
        assert!(listings(&store) > 0);
    }
}

#[tokio::test(start_paused = true)]
async fn the_end_of_the_log_is_believed_for_a_while() {
    let store = TestStore::default();
    let last = store.add(Layout::Kafka, 0, 100).await;
    let successors = ListedSuccessors::new(store.bucket());
    for _ in 0..5 {
        assert_eq!(id_after(&successors, &last).await, None);
        sleep(secs(1)).await;
    }
    assert_eq!(listings(&store), 1);

    let next = store.add(Layout::Kafka, 1, 100).await;
    sleep(secs(10)).await;
    assert_eq!(id_after(&successors, &last).await, Some(next.id()));
}

#[tokio::test(start_paused = true)]
async fn a_plain_segment_has_no_successor_and_costs_no_request() {
    let store = TestStore::default();
    let log = store.add_log(Layout::Plain, 2, 100).await;
    assert_eq!(
        id_after(&ListedSuccessors::new(store.bucket()), &log[0]).await,
        None
    );
    assert!(store.requests().is_empty());
}
