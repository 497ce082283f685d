//! Who may write a topic.

use segue::ErrorKind::{Conflict, NotFound, NotReady};
use segue::log::Retention;
use segue::metrics::REFUSED_WRITES;
use segue::owners::{set_owner, status};
use segue::plugin::Deletion;

use super::{Broker, restore, restoring, settle, verify};
use crate::log::fixtures::{Epochs, Folder, ONE_EPOCH, batches};
use crate::log::harness::{open, streamed, upload};
use crate::support::metrics::Metrics;
use crate::support::segments::{INDEXES, MANIFEST, get_object, keys, put_object, segment_keys};
use crate::support::store::{Fault, Operation, TestStore};
use crate::support::{assert_fails, secs, timed};

/// The history of a cluster that was restored at offset 20.
const RESTORED: Epochs<'static> = &[(0, 0), (1001, 20)];

async fn owner(store: &TestStore) -> Option<String> {
    status(&store.bucket()).await.unwrap().remove(0).owner
}

#[tokio::test(start_paused = true)]
async fn an_old_cluster_neither_adds_nor_deletes_after_a_restore_and_says_why() {
    let store = TestStore::default();
    let mut metrics = Metrics::capture();
    let mut old = Broker::start(&store, "old").await;
    let segments = old.fill(2).await;
    let new = restore(&store, |r| r.take_over(true))
        .await
        .unwrap()
        .to_string();
    let before = segment_keys(&store.objects()).await;
    for _ in 0..2 {
        assert_fails(
            old.copy(20..30).await,
            Conflict,
            &format!("belongs to the cluster {new}"),
        );
        assert_fails(
            old.expire(&segments[0]).await,
            Conflict,
            "segue owner STORE --set old",
        );
        old.plugin
            .delete(&segments[1], Deletion::Topic, None)
            .await
            .unwrap();
        settle().await;
        old.restart(&store).await;
    }
    assert_eq!(segment_keys(&store.objects()).await, before);
    assert_eq!(verify(&store).await.offsets, Some(0..20));
    assert!(metrics.counter(REFUSED_WRITES, &[]) >= 6);
    let served = old.plugin.fetch(&segments[0], 0, None).await.unwrap();
    assert_eq!(
        served.into_bytes().await.unwrap().len() as u64,
        segments[0].size()
    );
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_a_restore_overtakes_fails_so_that_kafka_keeps_its_file() {
    for (held_up, segments) in [(INDEXES, 1), (MANIFEST, 2)] {
        let store = TestStore::default();
        let old = Broker::start(&store, "old").await;
        old.fill(1).await;
        store.set_rule(move |put| match put.operation {
            Operation::Put if put.key.ends_with(held_up) => Fault::Delay(secs(3) / 2),
            _ => Fault::None,
        });
        let (copied, _) = tokio::join!(old.copy(10..20), restore(&store, |r| r.take_over(true)));
        assert_fails(copied, Conflict, "belongs to");
        assert_eq!(verify(&store).await.segments, segments);
    }
}

#[tokio::test(start_paused = true)]
async fn a_restore_refuses_a_cluster_that_is_running_though_idle_and_waits_for_one_that_has_stopped()
 {
    let store = TestStore::default();
    let live = Broker::start(&store, "live").await;
    live.fill(2).await;
    settle().await;
    assert_fails(restore(&store, |r| r).await, Conflict, "--take-over");
    assert_eq!(owner(&store).await.unwrap(), "live");
    drop(live);
    let (new, waited) = timed(restore(&store, |r| r)).await;
    assert!((secs(60)..secs(80)).contains(&waited), "{waited:?}");
    assert_eq!(owner(&store).await, Some(new.clone().unwrap().to_string()));
    // The next node has nothing to wait for.
    let (again, waited) = timed(restore(&store, |r| r)).await;
    assert_eq!((again.unwrap(), waited), (new.unwrap(), secs(0)));
}

#[tokio::test(start_paused = true)]
async fn a_plan_does_not_stand_if_the_bucket_changed_before_the_claim() {
    let store = TestStore::default();
    let old = Broker::start(&store, "old").await;
    old.fill(2).await;
    let (node, restore) = restoring(&store);
    let restore = restore.take_over(true);
    let plan = restore.plan().await.unwrap();
    old.copy(20..30).await.unwrap();
    assert_fails(plan.apply().await, NotReady, "plan the restore again");
    assert!(!node.path().join("orders-0").exists());
    let plan = restore.plan().await.unwrap();
    assert_eq!(plan.partitions[0].offsets, 0..30);
    plan.apply().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_cluster_from_a_read_only_restore_writes_nothing_even_where_there_is_no_owner() {
    let store = TestStore::default();
    let segments = crate::log::harness::put_all(&store, &[0, 10, 20], ONE_EPOCH).await;
    let before = keys(&store.objects()).await;
    let id = restore(&store, |r| r.read_only(true))
        .await
        .unwrap()
        .to_string();
    let mut drill = Broker::start(&store, &id).await;
    assert_fails(drill.copy(20..30).await, Conflict, "read-only restore");
    assert_fails(
        drill.expire(&segments[0]).await,
        Conflict,
        "read-only restore",
    );
    let deleted = drill
        .plugin
        .delete(&segments[1], Deletion::Topic, None)
        .await;
    assert_fails(deleted, Conflict, "read-only restore");
    assert_fails(
        set_owner(&store.bucket(), &id, &["orders".into()]).await,
        Conflict,
        "read-only",
    );
    settle().await;
    assert_eq!(keys(&store.objects()).await, before);
}

#[tokio::test(start_paused = true)]
async fn a_mistaken_restore_is_undone_and_so_is_undoing_it() {
    let store = TestStore::default();
    let bucket = store.bucket();
    let live = Broker::start(&store, "live").await;
    live.fill(2).await;
    let id = restore(&store, |r| r.take_over(true))
        .await
        .unwrap()
        .to_string();
    let mistake = Broker::start(&store, &id).await;
    mistake.copy_on(20..40, RESTORED).await.unwrap();
    assert_fails(live.copy(20..30).await, Conflict, &id);
    assert_fails(
        set_owner(&bucket, "mistyped", &[]).await,
        NotFound,
        "check the id",
    );

    let transfers = set_owner(&bucket, "live", &[]).await.unwrap();
    assert_eq!(
        (transfers[0].from.as_ref(), transfers[0].set_aside),
        (Some(&id), 1)
    );
    assert_fails(mistake.copy_on(40..50, RESTORED).await, Conflict, "live");
    live.copy(20..30).await.unwrap();
    assert_eq!(
        streamed(&open(&store).await, 0).await,
        batches(0..30, ONE_EPOCH)
    );
    assert!(verify(&store).await.problems.is_empty());

    set_owner(&bucket, &id, &[]).await.unwrap();
    mistake.copy_on(40..50, RESTORED).await.unwrap();
    assert_eq!(
        streamed(&open(&store).await, 0).await,
        batches(0..50, RESTORED)
    );
}

#[tokio::test(start_paused = true)]
async fn a_damaged_owner_record_stops_writes_until_the_owner_is_set() {
    let store = TestStore::default();
    let mut broker = Broker::start(&store, "a").await;
    let objects = store.objects();
    broker.fill(1).await;
    let key = keys(&objects)
        .await
        .into_iter()
        .find(|key| key.starts_with("owners/"));
    let key = key.unwrap();
    put_object(&objects, &key, get_object(&objects, &key).await.slice(1..)).await;
    broker.restart(&store).await;
    assert_fails(
        broker.copy(10..20).await,
        segue::ErrorKind::Corrupt,
        "the owner record",
    );
    assert!(status(&store.bucket()).await.unwrap()[0].problem.is_some());
    set_owner(&store.bucket(), "a", &["orders".into()])
        .await
        .unwrap();
    broker.copy(10..20).await.unwrap();
}

#[cfg(all(feature = "zstd", feature = "encryption"))]
#[tokio::test(start_paused = true)]
async fn an_encrypted_topic_takes_clear_text_only_if_that_is_asked_for() {
    use segue::storage::StoreOptions;

    use crate::support::segments::{delete_object, strip_checksums};
    use crate::transforms::{encrypted, reader};

    for is_from_0_2 in [false, true] {
        let store = TestStore::default();
        Broker::start_with(&store, "a", &encrypted())
            .await
            .fill(1)
            .await;
        if is_from_0_2 {
            strip_checksums(&store.objects()).await;
            for key in keys(&store.objects())
                .await
                .iter()
                .filter(|k| k.starts_with("owners/"))
            {
                delete_object(&store.objects(), key).await;
            }
        }
        assert!(status(&store.bucket()).await.unwrap()[0].encrypted);
        let before = segment_keys(&store.objects()).await;
        for options in [reader(), StoreOptions::default()] {
            let broker = Broker::start_with(&store, "a", &options).await;
            assert_fails(broker.copy(10..20).await, Conflict, "clear text");
        }
        let raw = crate::support::segments::Layout::Kafka.segment(1, 9);
        let copied = crate::support::segments::copy(&store.bucket(), &raw).await;
        assert_fails(copied, Conflict, "clear text");
        assert_eq!(segment_keys(&store.objects()).await, before);
        let broker = Broker::start_with(&store, "a", &reader().clear_text(true)).await;
        broker.copy(10..20).await.unwrap();
    }
}

async fn take_over(store: &TestStore, groups: i32) -> String {
    let id = restore(store, |r| r.take_over(true).metadata_partitions(groups));
    id.await.unwrap().to_string()
}

#[tokio::test(start_paused = true)]
async fn a_cluster_never_loses_its_own_segments_to_an_earlier_attempt_at_its_restore() {
    const TWICE: Epochs<'static> = &[(0, 0), (1001, 20), (2002, 40)];
    let (store, log) = (TestStore::default(), async |store| {
        streamed(&open(store).await, 0).await
    });
    Broker::start(&store, "old").await.fill(2).await;
    let ids = [
        take_over(&store, 1).await,
        take_over(&store, 2).await,
        take_over(&store, 1).await,
    ];
    let bucket = store.bucket();
    let id = &ids[0];
    assert!(ids[1] != *id && ids[2] == *id);
    Broker::start(&store, id)
        .await
        .copy_on(20..40, RESTORED)
        .await
        .unwrap();
    let later = take_over(&store, 1).await;
    Broker::start(&store, &later)
        .await
        .copy_on(40..50, TWICE)
        .await
        .unwrap();

    for (cluster, set_aside, expected) in [
        (&**id, 1, batches(0..40, RESTORED)),
        (id, 0, batches(0..40, RESTORED)),
        ("old", 1, batches(0..20, ONE_EPOCH)),
        (&later, 0, batches(0..50, TWICE)),
    ] {
        let transfers = set_owner(&bucket, cluster, &[]).await.unwrap();
        assert_eq!(
            (transfers[0].set_aside, log(&store).await),
            (set_aside, expected)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_interrupted_change_of_owner_stops_writes_until_it_is_finished() {
    let store = TestStore::default();
    let bucket = store.bucket();
    let live = Broker::start(&store, "live").await;
    live.fill(2).await;
    let mistake = Broker::start(&store, &take_over(&store, 1).await).await;
    mistake.copy_on(20..40, RESTORED).await.unwrap();

    assert!(
        tokio::time::timeout(secs(1), set_owner(&bucket, "live", &[]))
            .await
            .is_err()
    );
    assert_fails(live.copy(20..30).await, Conflict, "run it again");
    assert_eq!(
        set_owner(&bucket, "live", &[]).await.unwrap()[0].set_aside,
        1
    );
    live.copy(20..30).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_restored_topic_is_left_alone_by_whoever_is_not_known_to_have_had_it() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 10, 20, 20], ONE_EPOCH);
    upload(&store, &folder).await.unwrap();
    let id = take_over(&store, 1).await;
    let before = keys(&store.objects()).await;

    assert_fails(
        set_owner(&store.bucket(), "mistyped", &[]).await,
        NotFound,
        "name the topics",
    );
    let expired = open(&store)
        .await
        .apply_retention(Retention::BelowOffset(10))
        .await;
    assert_fails(expired, Conflict, "a restored cluster serves it");
    let longer = Folder::orders(&[0, 10, 20, 30, 30], ONE_EPOCH);
    assert_fails(
        upload(&store, &longer).await,
        Conflict,
        "a restored cluster serves it",
    );
    assert_eq!(
        (keys(&store.objects()).await, owner(&store).await),
        (before, Some(id))
    );
}

#[tokio::test(start_paused = true)]
async fn deleted_records_stay_deleted_when_a_topic_is_given_back() {
    for (before, meanwhile) in [(3, 3), (0, 7)] {
        let store = TestStore::default();
        let mut live = Broker::start(&store, "live").await;
        live.fill(2).await;
        live.set_start(before);
        settle().await;
        let mut mistake = Broker::start(&store, &take_over(&store, 1).await).await;
        mistake.set_start(before);
        for start in (20..140).step_by(10) {
            mistake.copy_on(start..start + 10, RESTORED).await.unwrap();
        }
        live.set_start(meanwhile);
        settle().await;

        set_owner(&store.bucket(), "live", &[]).await.unwrap();
        settle().await;
        assert_eq!(verify(&store).await.offsets, Some(meanwhile..20));
    }
}
