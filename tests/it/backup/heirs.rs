//! Restored clusters that take the bucket over, are lost in their turn, or give it back.

use segue::ErrorKind::Missing;
use segue::owners::set_owner;
use segue::storage::StoreOptions;
use tokio::time::sleep;

use super::cases::with_events;
use super::cluster::{COMPACTED, Cluster};
use crate::support::store::TestStore;
use crate::support::{assert_fails, secs};

#[tokio::test(start_paused = true)]
async fn one_that_is_lost_before_it_has_backed_up_is_refused_and_its_ancestor_is_offered() {
    let mut old = with_events(StoreOptions::default()).await;
    old.kill(0);
    let lost_at = *old.status().await.window.end();
    let mut heir = old.heir().await;
    // The partition gets no leader.
    heir.partitions.clear();
    heir.idle(3).await;

    let refused = heir.restore(|restore| restore).await.map(drop);
    assert_fails(
        refused,
        Missing,
        "has not backed events-0 up; restore with --until",
    );

    let restored = heir
        .restore(|restore| restore.until(lost_at))
        .await
        .unwrap();
    assert_eq!(restored.partitions[0].offsets, 0..50);
    old.assert_whole(&restored);
}

#[tokio::test(start_paused = true)]
async fn a_time_between_two_clusters_gives_the_first_as_it_was_lost() {
    let mut old = with_events(StoreOptions::default()).await;
    old.kill(0);
    let lost_at = *old.status().await.window.end();
    sleep(secs(20)).await;
    let mut heir = old.heir().await;
    heir.write(5).await;

    let between = heir.restore(|restore| restore.until(lost_at + 10_000));
    let between = between.await.unwrap();
    assert_eq!(
        (between.time, between.partitions[0].offsets.clone()),
        (lost_at, 0..50)
    );
    old.assert_whole(&between);

    let newest = heir.restore(|restore| restore).await.unwrap();
    assert_eq!(newest.partitions[0].offsets, 0..75);
    heir.assert_whole(&newest);
}

#[tokio::test(start_paused = true)]
async fn a_cluster_that_gets_its_topics_back_has_the_keys_that_its_heir_cleaned_away() {
    for has_segments in [true, false] {
        give_back(has_segments).await;
    }
}

async fn give_back(has_segments: bool) {
    let mut old = Cluster::start(TestStore::default(), StoreOptions::default(), 1, secs(60)).await;
    old.create("users", 1, COMPACTED);
    old.write(10).await;
    if has_segments {
        old.partitions[0].log().roll();
    }
    old.write(10).await;
    old.kill(0);
    let backup = old.backup().await.id();
    let mut heir = old.heir().await;
    heir.write(30).await;
    heir.partitions[0].log().roll();
    heir.partitions[0].log().clean(i64::MAX);
    heir.idle(20).await;
    heir.kill(0);

    let given = set_owner(old.segue().bucket(), "east", &[]).await.unwrap();
    assert!(given.iter().any(|transfer| transfer.topic == "users"));
    old.restart(0).await;

    for seconds in [0, 3, 30] {
        old.write(seconds).await;
        old.assert_whole(&old.restore(|restore| restore.backup(backup)).await.unwrap());
    }
}
