//! The partition record and the summary that the plugin keeps.

use segue::ErrorKind::Missing;
use segue::plugin::Deletion;

use super::{Broker, plan, settle, verify};
use crate::log::fixtures::{Folder, ONE_EPOCH, batches};
use crate::log::harness::{FORKED, extent, open, put_all, remove, stack, streamed, upload};
use crate::support::segments::{MANIFEST, delete_object, key, keys, partition, strip_checksums};
use crate::support::store::{Fault, Operation, TestStore};
use crate::support::{assert_fails, secs};

#[tokio::test(start_paused = true)]
async fn verify_and_restore_name_the_offsets_of_a_lost_first_or_last_segment_or_of_all() {
    for (lost, words) in [(0..1, "0 to 9"), (2..3, "20 to 29"), (0..3, "0 to 29")] {
        let store = TestStore::default();
        for segment in &Broker::start(&store, "a").await.fill(3).await[lost] {
            remove(&store, segment).await;
        }
        assert_fails(
            Err::<(), _>(verify(&store).await.problems.remove(0)),
            Missing,
            words,
        );
        assert_fails(plan(&store).await.unwrap().check(), Missing, words);
    }
}

#[tokio::test(start_paused = true)]
async fn data_before_the_first_manifest_of_a_log_with_no_record_is_a_problem_and_is_kept() {
    let store = TestStore::default();
    let segments = put_all(&store, &[0, 10, 20], ONE_EPOCH).await;
    strip_checksums(&store.objects()).await;
    delete_object(&store.objects(), &key(&segments[0], MANIFEST)).await;
    store.age_objects();
    let found = verify(&store).await;
    assert_fails(Err::<(), _>(found.problems[0].clone()), Missing, "0 to 9");
    assert_fails(plan(&store).await.unwrap().check(), Missing, "0 to 9");
    let sweep = async || {
        stack(&store)
            .delete_orphans(&partition(), secs(1))
            .await
            .unwrap()
            .len()
    };
    assert_eq!(sweep().await, 0);

    open(&store)
        .await
        .accept_hole(found.holes[0].clone())
        .await
        .unwrap();
    assert!(verify(&store).await.problems.is_empty());
    assert_eq!(sweep().await, 2);
}

#[tokio::test(start_paused = true)]
async fn retention_and_a_fork_leave_a_whole_log() {
    let store = TestStore::default();
    let mut first = Broker::start(&store, "a").await;
    let segments = first.fill(20).await;
    first.expire(&segments[0]).await.unwrap();
    // The new leader has not heard of that start.
    let second = Broker::start(&store, "a").await;
    second.copy_on(140..160, FORKED).await.unwrap();
    let found = verify(&store).await;
    assert_eq!((found.offsets, found.problems.len()), (Some(10..160), 0));
    assert_eq!(
        streamed(&open(&store).await, 10).await,
        batches(10..160, FORKED)
    );
}

#[tokio::test(start_paused = true)]
async fn records_that_are_deleted_inside_a_segment_of_an_idle_partition_stay_deleted() {
    for has_restarted in [false, true] {
        let store = TestStore::default();
        let mut broker = Broker::start(&store, "a").await;
        broker.fill(2).await;
        if has_restarted {
            broker.restart(&store).await;
        }
        store.inject(Fault::Denied, 1, |put| put.key.ends_with(".record"));
        broker.set_start(5);
        settle().await;
        let view = open(&store).await.view().await.unwrap();
        assert_eq!((view.start, view.deleted_below), (5, 5));
        assert_eq!(plan(&store).await.unwrap().partitions[0].offsets, 5..20);
    }
}

#[tokio::test(start_paused = true)]
async fn the_start_of_a_log_that_was_only_uploaded_does_not_follow_the_brokers() {
    let store = TestStore::default();
    upload(&store, &Folder::orders(&[0, 10, 20, 20], ONE_EPOCH))
        .await
        .unwrap();
    let mut broker = Broker::start(&store, "a").await;
    broker.set_start(10);
    settle().await;
    assert_eq!(extent(&open(&store).await).await, 0..20);
}

#[tokio::test(start_paused = true)]
async fn turning_tiering_off_leaves_no_record_of_a_log() {
    let store = TestStore::default();
    let broker = Broker::start(&store, "a").await;
    for segment in broker.fill(3).await.iter().rev() {
        broker
            .plugin
            .delete(segment, Deletion::Tiering, Some(0))
            .await
            .unwrap();
    }
    assert!(
        !keys(&store.objects())
            .await
            .iter()
            .any(|key| key.starts_with("orders-"))
    );
    broker.copy(0..10).await.unwrap();
    assert_eq!(verify(&store).await.holes, []);
}

#[tokio::test(start_paused = true)]
async fn a_copy_and_a_delete_each_take_at_most_three_more_requests_and_opening_takes_few() {
    const SEGMENTS: usize = 64;
    let store = TestStore::default().with_pages(1000);
    let mut broker = Broker::start(&store, "a").await;
    // The store counts a request for each key of a bulk delete.
    let extra = || {
        let mut requests = store.requests();
        requests.dedup_by(|a, b| {
            (a.operation, a.at) == (Operation::Delete, b.at) && b.operation == a.operation
        });
        let own = [".log", ".indexes", MANIFEST];
        let is_plain = |operation, key: &str| {
            operation != Operation::Get && own.iter().any(|o| key.ends_with(o))
        };
        requests.retain(|r| !is_plain(r.operation, &r.key) && !r.key.starts_with("brokers/"));
        requests.len()
    };
    let mut segments = Vec::new();
    for start in (0..).step_by(10).take(SEGMENTS) {
        segments.push(broker.copy(start..start + 10).await.unwrap());
        settle().await;
    }
    let copying = extra();
    let manifests = store.gets(MANIFEST).len();
    let _log = open(&store).await;
    assert_eq!(store.gets(MANIFEST).len(), manifests);
    let before = extra();
    for segment in &segments {
        broker.expire(segment).await.unwrap();
        settle().await;
    }
    let deleting = extra() - before;
    println!("{copying} and {deleting} more requests for {SEGMENTS} segments");
    assert!(
        copying.max(deleting) <= 3 * SEGMENTS,
        "{copying} {deleting}"
    );
}
