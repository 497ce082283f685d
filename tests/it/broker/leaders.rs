//! Leaders upload, followers watch, and nothing is deletable before it is tiered.

use segue::format::{BatchBuilder, Uuid};
use segue::storage::TopicIdPartition;
use tokio::time::sleep;

use super::*;
use crate::log::fixtures::ONE_EPOCH;
use crate::log::harness::{FORKED, LATENCY, extent, open, put, streamed};
use crate::support::segments::{LOG, delete_object, key, keys, put_object};
use crate::support::store::{Fault, Operation};
use crate::support::{alive_tasks, assert_fails, timed};

#[tokio::test(start_paused = true)]
async fn a_follower_may_delete_what_the_leader_has_tiered_whatever_their_borders() {
    let store = TestStore::default();
    let (_a, leader) = broker(&store, true, ONE_EPOCH);
    let (_b, follower) = broker(&store, false, ONE_EPOCH);
    close(&follower, &[0, 15, 45], ONE_EPOCH);
    sleep(secs(10)).await;
    assert_eq!((deletable(&follower), store.count(Operation::Put)), (0, 0));

    close(&leader, &[0, 20, 40], ONE_EPOCH);
    until_deletable(&follower, 15).await;
    let status = follower.status().borrow().clone();
    assert_eq!((status.deletable_below, status.lag_segments,), (15, 1));

    const NEXT: Epochs<'static> = &[(0, 0), (1, 45)];
    leader.follow(history(NEXT));
    follower.lead(history(NEXT));
    close(&follower, &[45, 60], NEXT);
    until_deletable(&follower, 60).await;
    assert_eq!(streamed(&open(&store).await, 0).await, batches(0..60, NEXT));
}

#[tokio::test(start_paused = true)]
async fn partitions_with_nothing_to_do_come_to_rest() {
    let store = TestStore::default();
    let (tiers, leader) = broker(&store, true, ONE_EPOCH);
    let (_b, follower) = broker(&store, false, ONE_EPOCH);
    let _untouched = tiers.partition(&TopicIdPartition::new(Uuid::random(), "idle", 0).unwrap());
    close(&leader, &[0, 20], ONE_EPOCH);
    close(&follower, &[0, 20, 30], ONE_EPOCH);
    sleep(secs(5000)).await;
    let requests = store.requests();

    sleep(secs(3000)).await;

    assert_eq!(store.requests().len(), requests.len());
    assert!(requests.len() < 30 && requests.iter().all(|r| !r.key.contains("idle")));
}

#[tokio::test(start_paused = true)]
async fn a_failing_upload_is_reported_and_tried_again() {
    let store = TestStore::default();
    store.inject(Fault::Denied, usize::MAX, |r| r.operation == Operation::Put);
    let (_tiers, orders) = broker(&store, true, ONE_EPOCH);
    close(&orders, &[0, 20], ONE_EPOCH);
    until_error(&orders, ErrorKind::PermissionDenied).await;
    assert_eq!(deletable(&orders), 0);

    store.heal();

    until_deletable(&orders, 20).await;
    orders
        .status()
        .wait_for(|status| status.error.is_none())
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn work_stops_at_once_when_leadership_goes_or_the_broker_does() {
    for stops in [true, false] {
        let store = TestStore::default().with_first_byte(LATENCY);
        let (tiers, orders) = broker(&store, true, ONE_EPOCH);
        close(&orders, &Vec::from_iter((0..=200).step_by(10)), ONE_EPOCH);
        until_deletable(&orders, 30).await;
        let puts = store.count(Operation::Put);

        if stops {
            assert!(timed(tiers.stop()).await.1 < LATENCY)
        } else {
            orders.follow(history(ONE_EPOCH))
        }

        sleep(secs(60)).await;
        assert_eq!(store.count(Operation::Put), puts);
        drop((tiers, orders));
        sleep(secs(60)).await;
        assert_eq!(alive_tasks(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fork_is_recorded_at_once_and_the_old_leader_steps_down() {
    let store = TestStore::default();
    let (_a, old) = broker(&store, true, ONE_EPOCH);
    close(&old, &[0, 100, 200], ONE_EPOCH);
    until_deletable(&old, 200).await;

    let (_b, _new) = broker(&store, true, FORKED);
    sleep(secs(1)).await;
    assert_eq!(extent(&open(&store).await).await, 0..150);

    close(&old, &[200, 210, 220], ONE_EPOCH);
    until_error(&old, ErrorKind::Diverged).await;
    assert_eq!(extent(&open(&store).await).await, 0..150);
    old.follow(history(FORKED));
    let status = old.status().borrow().clone();
    assert_eq!((status.deletable_below, status.lag_segments), (150, 0));
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_lost_its_disk_forks_the_log_and_deletes_nothing() {
    let store = TestStore::default();
    let (_a, old) = broker(&store, true, ONE_EPOCH);
    close(&old, &[0, 100], ONE_EPOCH);
    until_deletable(&old, 100).await;

    let (_b, new) = broker(&store, true, &[(7, 0)]);

    close(&new, &[0, 10], &[(7, 0)]);
    until_deletable(&new, 10).await;
    let log = open(&store).await;
    assert_eq!(extent(&log).await, 0..10);
    assert_eq!(log.segments().await.unwrap().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_segment_whose_tiered_copy_is_lost_is_not_deletable() {
    let store = TestStore::default();
    let (_a, leader) = broker(&store, true, ONE_EPOCH);
    close(&leader, &[0, 20], ONE_EPOCH);
    until_deletable(&leader, 20).await;
    let lost = key(&leader.log().segments().await.unwrap()[0], LOG);
    delete_object(&store.objects(), &lost).await;

    let (_b, follower) = broker(&store, false, ONE_EPOCH);
    close(&follower, &[0, 20], ONE_EPOCH);

    until_error(&follower, ErrorKind::Missing).await;
    assert_eq!(deletable(&follower), 0);

    let bytes = joined(&batches(0..20, ONE_EPOCH));
    put_object(&store.objects(), &lost, bytes.to_vec()).await;
    until_deletable(&follower, 20).await;
}

#[tokio::test(start_paused = true)]
async fn a_segment_that_was_skipped_or_has_no_epoch_is_refused() {
    let (tiers, orders) = broker(&TestStore::default(), false, &[(0, 10)]);
    let closed = |offsets| orders.segment_closed(segment(offsets, ONE_EPOCH));
    assert_fails(closed(0..10), ErrorKind::InvalidInput, "no epoch");
    closed(10..20).unwrap();
    assert_fails(closed(30..40), ErrorKind::InvalidInput, "ended at 20");
    tiers.remove(&partition()).await;
    assert_fails(closed(20..30), ErrorKind::InvalidInput, "stopped");
}

#[tokio::test(start_paused = true)]
async fn deleting_a_partition_leaves_only_what_is_not_segues() {
    let store = TestStore::default();
    let (tiers, orders) = broker(&store, true, FORKED);
    close(&orders, &Vec::from_iter((0..=400).step_by(10)), FORKED);
    until_deletable(&orders, 400).await;
    let foreign = format!("orders-{}/0/notes.txt", partition().topic_id());
    put_object(&store.objects(), &foreign, b"theirs".to_vec()).await;

    tiers.delete(&partition()).await.unwrap();

    assert_eq!(keys(&store.objects()).await, [foreign]);
    let again = tiers.partition(&partition());
    again.lead(history(ONE_EPOCH));
    close(&again, &[0, 10], ONE_EPOCH);
    until_deletable(&again, 10).await;
    assert_eq!(
        streamed(&open(&store).await, 0).await,
        batches(0..10, ONE_EPOCH)
    );
}

#[tokio::test(start_paused = true)]
async fn a_thousand_partitions_that_close_a_segment_at_once_take_turns() {
    let store = TestStore::default().with_first_byte(LATENCY);
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, joined(&batches(0..10, ONE_EPOCH))).unwrap();
    let tiers = Tiers::new(&stack(&store), &TiersOptions::default().uploads(4)).unwrap();
    let id = |number| TopicIdPartition::new(Uuid::from_u128(1), "many", number).unwrap();
    let all = Vec::from_iter((0..1000).map(|number| tiers.partition(&id(number))));
    for partition in &all {
        partition.lead(history(ONE_EPOCH));
        partition
            .segment_closed(ClosedSegment::file(file.path(), 0..=9))
            .unwrap();
    }
    for partition in &all {
        until_deletable(partition, 10).await;
    }
    // Each upload has its file open from before its first request to after its last.
    let puts = Vec::from_iter(
        store
            .requests()
            .into_iter()
            .filter(|r| r.operation == Operation::Put),
    );
    assert!(
        puts.windows(5)
            .all(|puts| puts[0].at + LATENCY <= puts[4].at)
    );
    assert!(store.most_in_flight() <= 64 + 4);
}

#[test]
fn a_leader_gives_a_batch_its_place_and_grows_and_cuts_its_history() {
    let sent = BatchBuilder::new(0, 0)
        .record(1, None, None)
        .record(2, None, None);
    let placed = sent.build().unwrap().assigned(40, 3).unwrap();
    let parsed = segue::format::Batch::parse(placed.bytes().clone()).unwrap();
    assert_eq!(
        (parsed.base_offset(), parsed.next_offset(), parsed.epoch()),
        (40, 42, 3)
    );
    assert_fails(
        placed.assigned(i64::MAX, 0),
        ErrorKind::InvalidInput,
        "offset",
    );

    let grown = history(FORKED).with_epoch(4, 200).unwrap();
    assert_eq!(grown.entries(), [(0, 0), (1, 150), (4, 200)]);
    assert_eq!(
        grown.with_epoch(5, 100).unwrap().entries(),
        [(0, 0), (5, 100)]
    );
    assert_eq!(
        (grown.with_epoch(4, 300).unwrap(), grown.truncated(200)),
        (grown.clone(), history(FORKED))
    );
    assert_fails(
        grown.with_epoch(3, 100),
        ErrorKind::InvalidInput,
        "after epoch 4",
    );
}

#[test]
fn a_stack_outlives_the_runtime_that_first_used_it() {
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
    };
    let store = TestStore::default().with_first_byte(LATENCY / 10);
    let segue = stack(&store);
    let log = runtime().block_on(async {
        crate::log::harness::put_all(&store, &[0, 50, 100, 150], ONE_EPOCH).await;
        let log = segue.log_by_id(partition()).await.unwrap();
        // Prefetches and a refresh are still under way as the runtime ends.
        log.read(0, 1).await.unwrap();
        assert!(futures::FutureExt::now_or_never(log.refresh()).is_none());
        log
    });
    runtime().block_on(async {
        log.refresh().await.unwrap();
        assert_eq!(streamed(&log, 0).await, batches(0..150, ONE_EPOCH));
        assert_eq!(extent(&segue.log("orders-0").await.unwrap()).await, 0..150);
    });
}

#[tokio::test(start_paused = true)]
async fn offsets_that_are_skipped_between_terms_must_be_in_the_bucket() {
    let store = TestStore::default();
    let (_a, orders) = broker(&store, false, ONE_EPOCH);
    close(&orders, &[100, 200], ONE_EPOCH);
    orders.lead(history(FORKED));
    close(&orders, &[150, 170], FORKED);

    let error = until_error(&orders, ErrorKind::Missing).await;
    assert_eq!((error.offsets(), deletable(&orders)), (Some(100..150), 0));

    close(&orders, &[100, 150, 170], FORKED);
    until_deletable(&orders, 170).await;
    let (_b, behind) = broker(&store, false, FORKED);
    close(&behind, &[100, 110], FORKED);
    behind.follow(history(FORKED));
    close(&behind, &[160, 170], FORKED);
    until_deletable(&behind, 170).await;
}

#[tokio::test(start_paused = true)]
async fn a_new_leader_tiers_older_segments_than_the_first_one_had() {
    const NEXT: Epochs<'static> = &[(0, 0), (1, 100)];
    let store = TestStore::default();
    let (_a, first) = broker(&store, true, ONE_EPOCH);
    close(&first, &[50, 100], ONE_EPOCH);
    until_deletable(&first, 100).await;

    let (_b, second) = broker(&store, true, NEXT);
    close(&second, &[0, 50, 100, 120], NEXT);

    until_deletable(&second, 120).await;
    assert_eq!(
        streamed(&open(&store).await, 0).await,
        batches(0..120, NEXT)
    );
}

#[tokio::test(start_paused = true)]
async fn a_segment_that_ends_early_is_tiered_only_if_it_is_said_to_be_compacted() {
    let short = || ClosedSegment::bytes(joined(&batches(0..10, ONE_EPOCH)), 0..=19);
    let (_tiers, plain) = broker(&TestStore::default(), true, ONE_EPOCH);
    plain.segment_closed(short()).unwrap();
    until_error(&plain, ErrorKind::InvalidInput).await;

    let (_tiers, compacted) = broker(&TestStore::default(), true, ONE_EPOCH);
    compacted.segment_closed(short().compacted()).unwrap();
    until_deletable(&compacted, 20).await;
}

#[tokio::test(start_paused = true)]
async fn throttled_partitions_do_not_hold_up_a_healthy_one() {
    let store = TestStore::default().with_first_byte(LATENCY);
    store.set_rule(|request| match request.operation {
        Operation::Put if request.key.starts_with("busy") => Fault::Throttle,
        _ => Fault::None,
    });
    let tiers = Tiers::new(&stack(&store), &TiersOptions::default()).unwrap();
    let begin = |topic, number| {
        let partition =
            tiers.partition(&TopicIdPartition::new(Uuid::from_u128(1), topic, number).unwrap());
        partition.lead(history(ONE_EPOCH));
        close(&partition, &[0, 10], ONE_EPOCH);
        partition
    };
    let _busy = Vec::from_iter((0..16).map(|number| begin("busy", number)));
    tokio::time::sleep(secs(1)).await;

    let ((), took) = crate::support::timed(until_deletable(&begin("orders", 0), 10)).await;

    assert!(took < secs(1), "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_segment_holds_nothing_back_once_it_is_tiered_or_given_up() {
    let folder = tempfile::tempdir().unwrap();
    let damaged = || ClosedSegment::bytes(vec![7; 100], 20..=39);
    // Reading a folder fails as a bad sector does.
    let failing = ClosedSegment::file(folder.path(), 20..=39);
    for (unreadable, is_given_up) in [(damaged(), false), (damaged(), true), (failing, true)] {
        let store = TestStore::default();
        let (_tiers, leader) = broker(&store, true, ONE_EPOCH);
        close(&leader, &[0, 20], ONE_EPOCH);
        leader.segment_closed(unreadable).unwrap();
        close(&leader, &[40, 60], ONE_EPOCH);
        sleep(secs(60)).await;
        assert_eq!(deletable(&leader), 20);

        if is_given_up {
            open(&store).await.accept_hole(20..40).await.unwrap();
        } else {
            put(&store, 20..40, ONE_EPOCH).await;
        }

        until_deletable(&leader, 60).await;
        let (_other, follower) = broker(&store, false, ONE_EPOCH);
        close(&follower, &[0, 20, 40, 60], ONE_EPOCH);
        until_deletable(&follower, 60).await;
    }
}
