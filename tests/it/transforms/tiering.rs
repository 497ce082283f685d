//! `Tiering` and `Tiers` on a bucket that transforms.

use segue::Segue;
use segue::broker::{Tiers, TiersOptions};
use segue::log::{ClosedSegment, Tiering, UploadReport};
use segue::prefetch::PrefetchOptions;

use super::*;
use crate::log::fixtures::{Folder, ONE_EPOCH, batches, joined};
use crate::log::harness::{history, streamed};
use crate::support::segments::{
    LOG, Layout, MANIFEST, copy, delete_object, get_object, key, keys, partition, put_object,
};
use crate::support::store::{Fault, TestStore};
use crate::support::{ms, secs};

fn stack(store: &TestStore, options: &StoreOptions) -> Segue {
    Segue::new(store.bucket_with(options), &PrefetchOptions::default()).unwrap()
}

async fn upload(
    store: &TestStore,
    options: &StoreOptions,
    folder: &Folder,
    repair: bool,
) -> UploadReport {
    let folder = folder.open().await;
    let log = stack(store, options)
        .log_by_id(folder.partition().clone())
        .await
        .unwrap();
    Tiering::new(&log)
        .include_active(true)
        .repair(repair)
        .upload(&folder)
        .await
        .unwrap()
}

async fn assert_whole(store: &TestStore, end: i64) {
    let segue = stack(store, &reader());
    let log = segue.log("orders-0").await.unwrap();
    assert_eq!(streamed(&log, 0).await, batches(0..end, ONE_EPOCH));
    let problems = segue
        .verify(log.partition(), |_, _| {})
        .await
        .unwrap()
        .problems;
    assert!(problems.is_empty(), "{problems:?}");
}

#[tokio::test]
async fn a_second_upload_needs_no_key_and_reads_no_data_or_manifest() {
    let store = TestStore::default();
    let folder = Folder::orders(&Vec::from_iter((0..=640).step_by(10)), ONE_EPOCH);
    upload(&store, &both(), &folder, false).await;
    let manifests = store.gets(MANIFEST).len();

    let report = upload(&store, &StoreOptions::default(), &folder, false).await;

    assert_eq!(
        (
            report.already_tiered,
            report.damaged.len(),
            store.gets(LOG).len()
        ),
        (64, 0, 0)
    );
    assert!(store.gets(MANIFEST).len() - manifests < 32);
    assert_whole(&store, 640).await;
}

#[tokio::test(start_paused = true)]
async fn two_writers_at_once_leave_only_segments_that_can_be_read() {
    for other in [both(), reader().clear_text(true)] {
        let store = TestStore::default();
        let folder = Folder::orders(&[0, 20], ONE_EPOCH);
        // Whoever stores its data first stores its manifest last.
        store.inject(Fault::Delay(ms(500)), 1, |r| r.key.ends_with(".indexes"));
        let first = both();
        tokio::join!(
            upload(&store, &first, &folder, false),
            upload(&store, &other, &folder, false)
        );
        assert_whole(&store, 20).await;
    }
}

#[tokio::test]
async fn a_repair_replaces_a_damaged_segment() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 20, 40], ONE_EPOCH);
    let damaged = key(
        &upload(&store, &both(), &folder, false).await.uploaded[0],
        LOG,
    );
    let mut bytes = get_object(&store.objects(), &damaged).await.to_vec();
    bytes[20] ^= 1;
    put_object(&store.objects(), &damaged, bytes).await;

    assert_eq!(
        upload(&store, &both(), &folder, true).await.uploaded.len(),
        1
    );

    assert!(!keys(&store.objects()).await.contains(&damaged));
    assert_whole(&store, 40).await;
}

#[tokio::test(start_paused = true)]
async fn a_brokers_segments_become_deletable_on_the_leader_and_on_a_follower_with_no_key() {
    let store = TestStore::default();
    for (options, leads) in [
        (both(), true),
        (StoreOptions::default(), false),
        (both(), true),
    ] {
        let tiers = Tiers::new(&stack(&store, &options), &TiersOptions::default()).unwrap();
        let orders = tiers.partition(&partition());
        if leads {
            orders.lead(history(ONE_EPOCH))
        } else {
            orders.follow(history(ONE_EPOCH))
        }
        for start in [0, 20, 40] {
            let bytes = joined(&batches(start..start + 20, ONE_EPOCH));
            orders
                .segment_closed(ClosedSegment::bytes(bytes, start..=start + 19))
                .unwrap();
        }
        tokio::time::sleep(secs(60)).await;
        let status = orders.status().borrow().clone();
        assert!(
            status.deletable_below == 60 && status.error.is_none(),
            "{status:?}"
        );
    }
    assert_eq!(
        keys(&store.objects())
            .await
            .iter()
            .filter(|key| key.ends_with(LOG))
            .count(),
        3
    );
    assert_whole(&store, 60).await;
}

#[tokio::test]
async fn a_writer_with_no_private_key_puts_a_lost_object_back() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 20, 40], ONE_EPOCH);
    let public = EncryptionKey::from_pem("a", &PAIRS[0].1).unwrap();
    let writer = StoreOptions::default().key(public).encrypt_with("a");
    let lost = key(
        &upload(&store, &writer, &folder, false).await.uploaded[0],
        LOG,
    );
    delete_object(&store.objects(), &lost).await;
    folder.append(40, &batches(40..60, ONE_EPOCH));

    let report = upload(&store, &writer, &folder, false).await;

    assert_eq!((report.uploaded.len(), report.replaced.len()), (2, 1));
}

#[tokio::test]
async fn a_copy_that_fails_leaves_nothing_behind() {
    let store = TestStore::default();
    let segment = Layout::Kafka.segment(0, KIB);
    store.inject(Fault::Denied, 1, |r| r.key.ends_with(".indexes"));
    copy(&store.bucket_with(&both()), &segment)
        .await
        .unwrap_err();
    assert_eq!(
        crate::support::segments::segment_keys(&store.objects()).await,
        [""; 0]
    );
}

#[tokio::test(start_paused = true)]
async fn no_partition_takes_clear_text_if_an_earlier_release_encrypted_another() {
    let store = TestStore::default();
    let tier = async |name: &str, end: i64, options: StoreOptions| {
        let folder = Folder::new(name);
        folder.set_epochs(ONE_EPOCH);
        folder.append(end - 20, &batches(end - 20..end, ONE_EPOCH));
        folder.append(end, &[]);
        let opened = folder.open().await;
        let segue = stack(&store, &options);
        let log = segue.log_by_id(opened.partition().clone()).await;
        Tiering::new(&log.unwrap()).upload(&opened).await
    };
    tier("orders-0", 20, StoreOptions::default()).await.unwrap();
    tier("orders-1", 20, encrypted()).await.unwrap();
    crate::support::segments::strip_checksums(&store.objects()).await;

    for (name, end) in [("orders-0", 40), ("orders-2", 20)] {
        for key in keys(&store.objects()).await {
            if key.starts_with("owners/") {
                delete_object(&store.objects(), &key).await;
            }
        }
        let refused = tier(name, end, StoreOptions::default()).await;
        crate::support::assert_fails(refused, segue::ErrorKind::Conflict, "clear text");
    }
}

#[tokio::test(start_paused = true)]
async fn a_writer_that_is_running_learns_that_its_topic_has_been_encrypted() {
    let store = TestStore::default();
    let bucket = store.bucket();
    copy(&bucket, &Layout::Kafka.segment(0, 9)).await.unwrap();
    copy(
        &store.bucket_with(&encrypted()),
        &Layout::Kafka.segment(1, 9),
    )
    .await
    .unwrap();
    tokio::time::sleep(secs(60)).await;

    let refused = copy(&bucket, &Layout::Kafka.segment(2, 9)).await;

    crate::support::assert_fails(refused, segue::ErrorKind::Conflict, "clear text");
}
