//! A restore either brings everything back or says what it cannot, and gives up nothing that the bucket has.

use segue::ErrorKind::Missing;
use segue::format::Batch;
use segue::log::Tiering;
use segue::owners::set_owner;
use segue::plugin::Deletion;
use segue::restore::Restore;
use segue::storage::StoreOptions;

use super::cases::with_events;
use super::cluster::{Cluster, PLAIN, TIERED, text};
use super::places;
use crate::log::fixtures::stored_batches;
use crate::log::harness::streamed;
use crate::support::segments::{INDEXES, MANIFEST, delete_object};
use crate::support::store::{Fault, Operation, TestStore};
use crate::support::{assert_fails, secs};

fn in_its_place(restore: Restore) -> Restore {
    restore.read_only(false).take_over(true)
}

/// A lost cluster whose `events` has three segments of 50 records, which no pack has any more.
async fn lost_with_segments() -> Cluster {
    let mut cluster = with_events(StoreOptions::default()).await;
    for _ in 0..2 {
        cluster.partitions[0].log().roll();
        cluster.write(10).await;
    }
    cluster.partitions[0].log().roll();
    cluster.idle(120).await;
    cluster.kill(0);
    cluster
}

/// A running cluster whose `orders` has a tiered segment of 50 records, and 25 more.
async fn with_orders() -> Cluster {
    let options = StoreOptions::default();
    let mut cluster = Cluster::start(TestStore::default(), options, 1, secs(60)).await;
    cluster.create("orders", 1, TIERED);
    cluster.write(10).await;
    cluster.partitions[0].log().roll();
    cluster.tier(0).await;
    cluster.write(5).await;
    cluster
}

async fn delete_orders(cluster: &mut Cluster) {
    let log = cluster.segue().log("orders-0").await.unwrap();
    let segment = log.segments().await.unwrap().remove(0);
    cluster.delete("orders");
    let deleted = cluster.plugin(0).delete(&segment, Deletion::Topic, None);
    deleted.await.unwrap();
    cluster.idle(20).await;
    cluster.kill(0);
}

#[tokio::test(start_paused = true)]
async fn a_lost_segment_of_a_topic_that_is_not_tiered_is_a_hole() {
    let cluster = lost_with_segments().await;
    delete_object(
        &cluster.store.objects(),
        cluster.keys(MANIFEST).await[1].as_ref(),
    )
    .await;

    let refused = cluster.restore(|restore| restore).await.map(drop);

    assert_fails(refused, Missing, "offsets 50 to 99");
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_is_not_tiered_needs_no_indexes() {
    let cluster = lost_with_segments().await;
    delete_object(
        &cluster.store.objects(),
        cluster.keys(INDEXES).await[1].as_ref(),
    )
    .await;

    let restored = cluster.restore(|restore| restore).await.unwrap();

    let batches = stored_batches(&restored.node.path().join("events-0"));
    assert_eq!(places(&batches).len(), 150);
}

#[tokio::test(start_paused = true)]
async fn a_partition_whose_first_backup_has_not_caught_up_is_refused() {
    let options = StoreOptions::default();
    let mut cluster = Cluster::start(TestStore::default(), options, 1, secs(60)).await;
    cluster.kill(0);
    cluster.create("events", 1, PLAIN);
    cluster.write(20).await;
    cluster.partitions[0].log().roll();
    cluster.store.set_rule(|request| match request.operation {
        Operation::Put if request.key.starts_with("events-") => Fault::NeverAnswer,
        _ => Fault::None,
    });
    cluster.restart(0).await;
    cluster.write(5).await;

    let refused = cluster.restore(|restore| restore).await.map(drop);

    assert_fails(refused, Missing, "events-0");
}

#[tokio::test(start_paused = true)]
async fn partitions_that_were_added_after_the_chosen_time_come_back_empty() {
    let mut cluster = with_events(StoreOptions::default()).await;
    let before = cluster.now() - 1;
    cluster.add_partitions(cluster.partitions[0].id.topic_id(), "events", 1..2, PLAIN);
    cluster.write(10).await;
    cluster.kill(0);

    let restored = cluster.restore(|restore| in_its_place(restore).until(before));
    let restored = restored.await.unwrap();

    let offsets = restored.partitions.iter().map(|p| p.offsets.clone());
    assert_eq!(Vec::from_iter(offsets), [0..50, 0..0]);
    assert!(
        restored
            .warnings
            .concat()
            .contains("2 partitions in place of 1")
    );
}

#[tokio::test(start_paused = true)]
async fn an_archive_that_is_older_than_kafkas_log_outlives_a_restore() {
    let options = StoreOptions::default();
    let mut old = Cluster::start(TestStore::default(), options, 1, secs(60)).await;
    old.kill(0);
    old.create("events", 1, PLAIN);
    old.write(10).await;
    old.partitions[0].log().roll();
    let id = old.partitions[0].id.clone();
    let tiering = Tiering::new(&old.segue().log_by_id(id.clone()).await.unwrap());
    let file = old.partitions[0].log().file(0);
    let history = crate::log::harness::history(&[(0, 0)]);
    tiering
        .upload_segment(file, 0..=49, &history)
        .await
        .unwrap();
    old.partitions[0].log().raise_start(50);
    old.restart(0).await;
    old.write(10).await;
    old.kill(0);

    let mut heir = old.heir().await;
    heir.partitions[0].log().raise_start(50);
    heir.write(5).await;
    heir.partitions[0].log().roll();
    heir.write(200).await;

    let verified = heir.segue().verify(&id, |_, _| {}).await.unwrap();
    assert_eq!(verified.offsets.unwrap().start, 0);
    assert!(verified.problems.is_empty(), "{:?}", verified.problems);
    heir.assert_whole(&heir.restore(|restore| restore).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn a_deleted_topic_is_verified_while_it_can_be_restored_and_once_it_has_been() {
    let mut cluster = with_orders().await;
    let partition = cluster.partitions[0].id.clone();
    let before = cluster.now() - 1;
    delete_orders(&mut cluster).await;
    let verified = async || {
        let found = cluster.segue().verify(&partition, |_, _| {}).await;
        found.unwrap().records
    };
    assert_eq!(verified().await, 50);

    let restore = cluster.restore(|restore| in_its_place(restore).until(before));
    restore.await.unwrap();

    assert_eq!(verified().await, 50);
}

#[tokio::test(start_paused = true)]
async fn a_deleted_topic_comes_back_however_long_ago_its_cluster_was_lost() {
    let options = StoreOptions::default();
    let mut cluster = Cluster::start(TestStore::default(), options, 1, secs(60)).await;
    cluster.set_clock_back(secs(3600));
    cluster.create("orders", 1, TIERED);
    cluster.write(10).await;
    cluster.partitions[0].log().roll();
    cluster.tier(0).await;
    cluster.write(5).await;
    let before = cluster.now() - 1;
    delete_orders(&mut cluster).await;

    let restored = cluster.restore(|restore| in_its_place(restore).until(before));

    assert_eq!(restored.await.unwrap().partitions[0].offsets, 0..75);
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_a_mistaken_heir_has_deleted_is_given_back() {
    let mut old = with_orders().await;
    old.kill(0);
    let mut heir = old.heir().await;
    heir.idle(3).await;
    delete_orders(&mut heir).await;

    set_owner(old.segue().bucket(), "east", &[]).await.unwrap();

    let status = segue::owners::status(old.segue().bucket()).await.unwrap();
    let orders = status
        .iter()
        .find(|status| status.topic == "orders")
        .unwrap();
    assert_eq!(
        (orders.owner.as_deref(), orders.deleted),
        (Some("east"), None)
    );
}

#[tokio::test(start_paused = true)]
async fn a_broker_that_was_cut_off_for_longer_than_the_window_stores_the_metadata_again() {
    let options = StoreOptions::default();
    let mut cluster = Cluster::start(TestStore::default(), options, 2, secs(60)).await;
    cluster.create("events", 1, PLAIN);
    cluster.write(5).await;
    cluster.store.set_rule(|request| match request.operation {
        Operation::Put if request.key.contains("/1_") => Fault::Error,
        _ => Fault::None,
    });
    cluster.write(300).await;
    cluster.store.heal();
    cluster.write(20).await;
    cluster.kill(0);
    cluster.idle(20).await;

    cluster.assert_whole(&cluster.restore(|restore| restore).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn records_that_were_restored_from_before_a_mistaken_compaction_are_backed_up_again() {
    let mut old = with_events(StoreOptions::default()).await;
    old.partitions[0].log().roll();
    old.write(10).await;
    old.partitions[0].log().roll();
    old.idle(20).await;
    let before = old.now() - 1;
    old.record(
        4,
        &[
            &[2],
            &text("events"),
            &text("cleanup.policy"),
            &text("compact"),
        ],
    );
    old.idle(5).await;
    old.partitions[0].log().clean(i64::MAX);
    old.write(1).await;
    old.partitions[0].log().roll();
    old.idle(30).await;
    old.kill(0);
    let cleaned = old.segue().log("events-0").await.unwrap();
    assert!(
        streamed(&cleaned, 0)
            .await
            .iter()
            .map(Batch::record_count)
            .sum::<u32>()
            < 100
    );

    let mut heir = old.heir_with(|restore| restore.until(before)).await;
    heir.idle(200).await;

    let restored = heir.restore(|restore| restore).await.unwrap();
    let batches = stored_batches(&restored.node.path().join("events-0"));
    assert_eq!(places(&batches).len(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_tiered_topic_is_given_no_cleanup_policy_that_it_did_not_have() {
    let restored = with_orders()
        .await
        .restore(|restore| restore)
        .await
        .unwrap();
    let metadata = std::fs::read(restored.node.path().join("bootstrap.checkpoint")).unwrap();
    assert!(!String::from_utf8_lossy(&metadata).contains("orders\x0fcleanup.policy"));
}

#[tokio::test(start_paused = true)]
async fn another_brokers_metadata_stands_in_for_one_that_is_lost_if_the_loss_is_accepted() {
    let options = StoreOptions::default();
    let mut cluster = Cluster::start(TestStore::default(), options, 2, secs(60)).await;
    cluster.create("events", 1, PLAIN);
    cluster.write(5).await;
    cluster.kill(0);
    cluster.idle(20).await;
    for key in cluster.keys(".metadata").await {
        if key.as_ref().contains("/1_") {
            delete_object(&cluster.store.objects(), key.as_ref()).await;
        }
    }

    assert_fails(
        cluster.restore(|restore| restore).await.map(drop),
        Missing,
        "metadata",
    );
    let restored = cluster.restore(|restore| restore.accept_holes(true)).await;
    assert_eq!(restored.unwrap().partitions[0].offsets, 0..25);
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_cannot_be_read_does_not_hide_the_status_of_the_others() {
    let cluster = lost_with_segments().await;
    cluster.store.set_rule(|request| match request.operation {
        Operation::Get if request.key.starts_with("events-") => Fault::Denied,
        _ => Fault::None,
    });
    let status = segue::owners::status(cluster.segue().bucket())
        .await
        .unwrap();
    assert!(status[0].problem.is_some());
}

#[tokio::test(start_paused = true)]
async fn older_metadata_does_not_pass_for_the_newest() {
    let mut cluster = with_events(StoreOptions::default()).await;
    cluster.create("later", 1, PLAIN);
    cluster.write(5).await;
    cluster.kill(0);
    let newest = cluster.keys(".metadata").await.pop().unwrap();
    delete_object(&cluster.store.objects(), newest.as_ref()).await;

    let checked = cluster.backup().await.verify(&cluster.segue()).await;
    assert_eq!(checked.unwrap().problems.len(), 1);
    assert_fails(
        cluster.restore(|restore| restore).await.map(drop),
        Missing,
        "metadata",
    );
    let restored = cluster
        .restore(|restore| restore.accept_holes(true))
        .await
        .unwrap();
    assert_eq!(restored.partitions.len(), 1);
    assert!(restored.warnings.concat().contains("later is not restored"));
}
