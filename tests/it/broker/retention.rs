//! A leader's retention: by size, by age, behind cursors, and never by one that is deposed.

use segue::broker::RetentionPolicy;
use segue::format::Position;
use segue::replication::State;
use tokio::time::sleep;

use super::*;
use crate::log::fixtures::ONE_EPOCH;
use crate::log::harness::{FORKED, extent, open, streamed};
use crate::support::segments::keys;
use crate::support::store::{Fault, Operation};

async fn tiered(store: &TestStore) -> (Tiers, TieredPartition) {
    let (tiers, orders) = broker(store, true, ONE_EPOCH);
    close(&orders, &[0, 100, 200, 300], ONE_EPOCH);
    until_deletable(&orders, 300).await;
    (tiers, orders)
}

#[tokio::test(start_paused = true)]
async fn a_leader_keeps_what_its_policy_says_and_then_rests() {
    let all = RetentionPolicy::default();
    let last = joined(&batches(200..300, ONE_EPOCH)).len() as u64;
    let century = secs(100 * 365 * 24 * 3600);
    for (policy, start) in [
        (all.clone().max_bytes(last), 200),
        (all.clone().max_bytes(last + 1), 100),
        (all.clone().max_age(secs(60)), 300),
        (all.clone().max_age(century), 0),
    ] {
        let store = TestStore::default();
        let (_tiers, orders) = tiered(&store).await;
        orders.set_retention(policy);
        sleep(secs(10)).await;
        let requests = store.requests().len();
        sleep(secs(3600)).await;
        assert_eq!(store.requests().len(), requests);
        assert_eq!(extent(&open(&store).await).await, start..300);
    }
}

#[tokio::test(start_paused = true)]
async fn retention_waits_for_the_slowest_cursor() {
    let store = TestStore::default();
    let state = State::in_memory();
    let epochs = history(ONE_EPOCH);
    let cursor = state
        .create_cursor(&partition(), "slow", Position::at(150), &epochs)
        .await;
    let (_tiers, orders) = tiered(&store).await;
    orders.set_retention(
        RetentionPolicy::default()
            .max_bytes(0)
            .wait_for_cursors(state),
    );
    sleep(secs(10)).await;
    assert_eq!(extent(&open(&store).await).await, 100..300);

    cursor
        .unwrap()
        .save(Position::at(300), &epochs)
        .await
        .unwrap();
    sleep(secs(60)).await;
    assert_eq!(extent(&open(&store).await).await, 300..300);
}

#[tokio::test(start_paused = true)]
async fn neither_a_follower_nor_a_deposed_leader_deletes_anything() {
    let store = TestStore::default();
    let (_a, old) = tiered(&store).await;
    let (_b, _new) = broker(&store, true, FORKED);
    let (_c, follower) = broker(&store, false, FORKED);
    sleep(secs(1)).await;
    let deletes = store.count(Operation::Delete);

    for stale in [&old, &follower] {
        stale.set_retention(RetentionPolicy::default().max_bytes(0));
    }

    until_error(&old, ErrorKind::Diverged).await;
    sleep(secs(600)).await;
    assert_eq!(store.count(Operation::Delete), deletes);
    assert_eq!(extent(&open(&store).await).await, 0..150);
}

#[tokio::test(start_paused = true)]
async fn a_start_that_passed_the_fork_does_not_hide_the_new_branch() {
    let store = TestStore::default();
    let (_a, old) = tiered(&store).await;
    old.set_retention(RetentionPolicy::default().max_bytes(0));
    sleep(secs(10)).await;

    let (_b, new) = broker(&store, true, FORKED);
    let mut epochs = history(FORKED);
    for epoch in 2..12 {
        sleep(secs(1)).await;
        epochs = epochs.with_epoch(epoch, 180 + i64::from(epoch)).unwrap();
        new.lead(epochs.clone());
    }
    close(&new, &[100, 180], FORKED);

    until_deletable(&new, 180).await;
    let log = open(&store).await;
    assert_eq!(extent(&log).await, 150..180);
    assert_eq!(streamed(&log, 150).await, batches(150..180, FORKED));
}

#[tokio::test(start_paused = true)]
async fn retention_waits_at_the_fork_for_a_dead_cursor_in_any_namespace() {
    let store = TestStore::default();
    let state = State::in_memory();
    let tenant = state.with_namespace("tenant").unwrap();
    let at = Position::at(300);
    let dead = history(ONE_EPOCH);
    drop(
        tenant
            .create_cursor(&partition(), "dead", at, &dead)
            .await
            .unwrap(),
    );
    let (_tiers, orders) = broker(&store, true, FORKED);
    close(&orders, &[0, 100, 200, 300], FORKED);
    until_deletable(&orders, 300).await;

    let policy = RetentionPolicy::default().max_bytes(0);
    orders.set_retention(policy.wait_for_cursors(state));

    sleep(secs(60)).await;
    assert_eq!(extent(&open(&store).await).await, 100..300);
}

#[tokio::test(start_paused = true)]
async fn retention_that_fails_is_reported_until_it_is_finished() {
    let store = TestStore::default();
    let (_tiers, orders) = tiered(&store).await;
    store.inject(Fault::Denied, usize::MAX, |r| {
        r.operation == Operation::Delete
    });
    orders.set_retention(RetentionPolicy::default().max_bytes(0));
    until_error(&orders, ErrorKind::PermissionDenied).await;
    sleep(secs(100)).await;
    assert!(orders.status().borrow().error.is_some());

    store.heal();

    sleep(secs(100)).await;
    assert!(orders.status().borrow().error.is_none());
    let left = keys(&store.objects()).await;
    assert!(left.iter().all(|key| !key.ends_with(".log")), "{left:?}");
}
