//! Handles that have not heard of what others did, and followers that wait to.

use std::sync::Arc;

use futures::TryStreamExt;
use futures::future::join_all;
use segue::ErrorKind;
use segue::format::Position;
use segue::log::{LocalLog, LogSource, RemoteLog, Retention, TieredLog, Tiering};
use segue::replication::ReadBuffer;
use segue::storage::StoreOptions;
use tokio::time::{sleep, timeout};

use super::fixtures::Entry::{Abort, Commit, Data, Plain};
use super::fixtures::{Folder, ONE_EPOCH, batches, offsets, timestamp, written};
use super::harness::{
    FORKED, LATENCY, committed, extent, history, open, paged, put, put_all, remove, spans, stack,
    streamed, unloaded, until_error, upload,
};
use crate::support::segments::{
    MANIFEST, delete_object, get_object, key, listed, partition, put_object, segment_of,
};
use crate::support::store::{Fault, Operation, TestStore};
use crate::support::{assert_fails, ms, secs, timed};

/// A log of `count` segments of five offsets, on a store whose pages have the keys of four.
async fn long_log(count: i64) -> TestStore {
    let store = TestStore::default().with_pages(12);
    put_all(
        &store,
        &Vec::from_iter((0..=count).map(|n| 5 * n)),
        ONE_EPOCH,
    )
    .await;
    store
}

#[tokio::test(start_paused = true)]
async fn a_committed_read_gives_what_ended_before_a_hole_and_fails_at_what_did_not() {
    let store = TestStore::default();
    let segments: [&[_]; 4] = [&[Data(1), Commit(1)], &[Data(2)], &[Commit(2)], &[Plain]];
    let report = upload(&store, &written(&segments, ONE_EPOCH))
        .await
        .unwrap();
    remove(&store, &report.uploaded[2]).await;

    let mut read = open(&store).await.committed_batches(0);
    for offset in [0, 1] {
        assert_eq!(
            read.try_next().await.unwrap().unwrap().base_offset(),
            offset
        );
    }
    let error = assert_fails(read.try_next().await, ErrorKind::Missing, "3 to 3");
    assert_eq!(error.offsets(), Some(2..4));
}

#[tokio::test(start_paused = true)]
async fn a_transaction_that_ended_in_a_hole_does_not_hold_back_what_follows() {
    let folder = written(&[&[Plain, Data(1)], &[Commit(1)], &[Plain]], ONE_EPOCH);
    let store = TestStore::default();
    let upload = async |span: std::ops::RangeInclusive<i64>| {
        let file = folder.file(*span.start(), "log");
        let log = open(&store).await;
        Tiering::new(&log)
            .upload_segment(file, span, &history(ONE_EPOCH))
            .await
    };
    upload(0..=1).await.unwrap();
    assert_fails(upload(3..=3).await, ErrorKind::Missing, "offsets 2 to 2");

    let log = open(&store).await;
    assert_eq!(offsets(&committed(&log, 3).await), [3]);
    let undecided = log.committed_batches(1).try_next().await;
    assert_fails(undecided, ErrorKind::Missing, "open at offset 1");
}

#[tokio::test(start_paused = true)]
async fn a_record_that_is_listed_before_its_segment_ends_no_committed_read_early() {
    let segments: [&[_]; 2] = [&[Plain, Data(1)], &[Commit(1), Plain]];
    let store = TestStore::default();
    let report = upload(&store, &written(&segments, ONE_EPOCH)).await;
    let manifest = key(&report.unwrap().uploaded[1], MANIFEST);
    let objects = store.objects();
    let bytes = get_object(&objects, &manifest).await;
    delete_object(&objects, &manifest).await;
    let log = open(&store).await;
    put_object(&objects, &manifest, bytes).await;

    assert_eq!(offsets(&committed(&log, 0).await), [0, 1, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn an_abort_is_indexed_though_another_handle_tiered_its_data() {
    let folder = written(&[&[Plain, Data(1)], &[Abort(1), Plain]], ONE_EPOCH);
    let store = TestStore::default();
    let handles = [open(&store).await, open(&store).await];
    for (log, span) in handles.iter().zip([0..=1, 2..=3]) {
        let file = folder.file(*span.start(), "log");
        let epochs = history(ONE_EPOCH);
        Tiering::new(log)
            .upload_segment(file, span, &epochs)
            .await
            .unwrap();
    }
    assert_eq!(offsets(&committed(&open(&store).await, 0).await), [0, 2, 3]);
}

#[tokio::test(start_paused = true)]
async fn what_another_handle_tiered_is_read_once_the_broker_has_deleted_it() {
    let store = TestStore::default();
    let folder = Folder::orders(&[100, 200, 250], ONE_EPOCH);
    put(&store, 0..100, ONE_EPOCH).await;
    let cold = open(&store).await;
    cold.apply_retention(Retention::BelowOffset(100))
        .await
        .unwrap();
    let hot = Arc::new(LocalLog::open(folder.path()).await.unwrap());
    let log = TieredLog::new(hot, cold).unwrap();
    assert_eq!(extent(&log).await, 100..250);

    upload(&store, &folder).await.unwrap();
    folder.remove_segment(100);
    sleep(secs(1)).await;

    assert_eq!(paged(&log, 100, 500).await, batches(100..250, ONE_EPOCH));
}

#[tokio::test(start_paused = true)]
async fn the_end_the_start_and_a_time_are_judged_from_a_fresh_view() {
    let store = TestStore::default();
    put(&store, 100..200, ONE_EPOCH).await;
    let logs = [open(&store).await, open(&store).await, open(&store).await];
    put(&store, 0..100, ONE_EPOCH).await;
    put(&store, 200..300, ONE_EPOCH).await;

    assert_eq!(logs[0].read(250, 1).await.unwrap().next_offset, 255);
    assert_eq!(logs[1].read(50, 1).await.unwrap().next_offset, 55);
    assert_eq!(
        logs[2].offset_for_timestamp(timestamp(250)).await.unwrap(),
        Some(250)
    );
}

#[tokio::test(start_paused = true)]
async fn retention_on_a_stale_handle_cuts_no_hole() {
    let store = TestStore::default();
    put_all(&store, &[0, 100, 200], ONE_EPOCH).await;
    let stale = open(&store).await;
    put(&store, 0..150, &[(0, 0), (1, 120)]).await;
    put(&store, 150..300, &[(0, 0), (1, 120)]).await;

    let deleted = stale
        .apply_retention(Retention::BelowOffset(200))
        .await
        .unwrap();

    assert_eq!(spans(&deleted), [(0, 100), (100, 200), (0, 150)]);
    assert_eq!(extent(&open(&store).await).await, 150..300);
}

#[tokio::test(start_paused = true)]
async fn the_hot_log_is_read_while_the_bucket_does_not_answer() {
    let store = TestStore::default();
    let folder = Folder::orders(&[200, 250], ONE_EPOCH);
    put(&store, 0..100, ONE_EPOCH).await;
    let colds = [open(&store).await, unloaded(&store, &partition())];
    store.set_rule(|_| Fault::NeverAnswer);
    let before = store.requests().len();

    for cold in colds {
        let hot = Arc::new(LocalLog::open(folder.path()).await.unwrap());
        let log = Arc::new(TieredLog::new(hot, cold).unwrap());
        assert_eq!(paged(&*log, 200, 500).await, batches(200..250, ONE_EPOCH));
        let delivery = ReadBuffer::new(log).read(Position::at(200), 1 << 20).await;
        assert_eq!(delivery.unwrap().batches, batches(200..250, ONE_EPOCH));
    }
    assert_eq!(store.requests().len(), before);
}

/// Waits as a broker's long poll does, giving up and asking again.
async fn follow(log: &RemoteLog, end: i64) {
    loop {
        let view = log.view().await.unwrap();
        if view.high_watermark == end {
            return;
        }
        if let Ok(changed) = timeout(ms(500), log.changed(&view)).await {
            changed.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn any_number_of_idle_followers_make_one_request_a_refresh_and_wake_within_three_seconds() {
    let store = long_log(50).await.with_first_byte(LATENCY);
    let segue = stack(&store);
    let logs = join_all((0..100).map(|_| segue.log_by_id(partition()))).await;
    let logs = Vec::from_iter(logs.into_iter().map(Result::unwrap));
    let mut followers = Box::pin(join_all(logs.iter().map(|log| follow(log, 255))));
    assert!(timeout(secs(3), &mut followers).await.is_err());

    let before = store.requests().len();
    assert!(timeout(secs(20), &mut followers).await.is_err());
    assert_eq!(store.requests().len() - before, 10);

    put(&store, 250..255, ONE_EPOCH).await;
    timeout(secs(3), followers).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_new_leaders_overlapping_segment_is_seen_by_its_record_or_else_by_the_slow_timer() {
    for (recorded, within) in [(true, secs(3)), (false, secs(200))] {
        let store = long_log(50).await;
        let log = open(&store).await;
        if recorded {
            drop(
                upload(&store, &Folder::orders(&[145, 160, 160], FORKED))
                    .await
                    .unwrap(),
            )
        } else {
            drop(put(&store, 145..160, FORKED).await)
        }
        timeout(within, follow(&log, 160)).await.unwrap();
        assert_eq!(streamed(&log, 0).await, batches(0..160, FORKED));
    }
}

#[tokio::test(start_paused = true)]
async fn callers_that_refresh_together_share_one_listing() {
    let store = long_log(50).await;
    let log = open(&store).await;
    let before = store.requests().len();
    for outcome in join_all((0..100).map(|_| log.refresh())).await {
        outcome.unwrap();
    }
    assert_eq!(store.requests().len() - before, 1);
}

#[tokio::test(start_paused = true)]
async fn a_listing_that_is_moving_outlasts_the_deadline() {
    let stores = [
        TestStore::default().with_pages(3).with_first_byte(ms(200)),
        TestStore::default().with_listing_pace(3, ms(200)),
    ];
    for store in stores {
        for number in 0..200 {
            let segment = segment_of(&partition(), number, 1);
            crate::support::segments::copy(&store.bucket(), &segment)
                .await
                .unwrap();
        }
        let bucket = store.bucket_with(&StoreOptions::default().deadline(secs(5)));
        let (inventory, took) = timed(listed(&bucket, &partition())).await;
        assert_eq!(inventory.unwrap().segments.len(), 200);
        assert!(took >= secs(40), "{took:?}");
        assert_eq!(bucket.partitions(None).await.unwrap(), [partition()]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_readers_requests_do_not_queue_behind_a_catalog_that_loads() {
    let store = TestStore::default();
    let segments = put_all(&store, &Vec::from_iter(0..=1000), ONE_EPOCH).await;
    let store = store.with_first_byte(LATENCY);
    let segue = stack(&store);
    let read = async {
        sleep(2 * LATENCY).await;
        timed(segue::RemoteStorageManager::prepare(&segue, &segments[999]))
            .await
            .1
    };
    let (log, waited) = tokio::join!(segue.log_by_id(partition()), read);
    assert_eq!(extent(&log.unwrap()).await, 0..1000);
    assert_eq!(waited, LATENCY);
}

#[tokio::test(start_paused = true)]
async fn one_partition_is_found_among_many_topics_in_a_few_listings() {
    let store = long_log(1).await;
    for topic in 0..1000 {
        let key = format!("topic{topic}-{}/0/object", partition().topic_id());
        put_object(&store.objects(), &key, "").await;
    }
    let before = store.count(Operation::List);
    assert_eq!(
        store.bucket().partitions(Some("orders")).await.unwrap(),
        [partition()]
    );
    stack(&store).log("orders-0").await.unwrap();
    assert_eq!(store.count(Operation::List) - before, 4);
}

#[tokio::test(start_paused = true)]
async fn an_unreadable_manifest_within_another_segment_may_be_a_new_leaders() {
    let store = TestStore::default();
    put_all(&store, &[0, 100, 200, 300], ONE_EPOCH).await;
    let manifest = key(&put(&store, 150..180, FORKED).await, MANIFEST);
    put_object(&store.objects(), &manifest, "").await;
    let log = open(&store).await;

    let (read, error) = until_error(&log, 0).await;
    assert_eq!(read, batches(0..150, ONE_EPOCH));
    assert_fails::<()>(Err(error), ErrorKind::Corrupt, &manifest);
    assert_fails(log.read(250, 1).await, ErrorKind::Corrupt, &manifest);
}

#[tokio::test(start_paused = true)]
async fn verify_tells_retention_that_runs_meanwhile_from_damage() {
    for delay in 0..8 {
        let store = long_log(30).await.with_first_byte(LATENCY);
        let segue = stack(&store);
        let log = open(&store).await;
        let retention = async {
            sleep(5 * delay * LATENCY).await;
            log.apply_retention(Retention::BelowOffset(100))
                .await
                .unwrap();
        };
        let verify = async {
            sleep(10 * LATENCY).await;
            segue.verify(&partition(), |_, _| {}).await.unwrap()
        };
        let (found, ()) = tokio::join!(verify, retention);
        assert!(found.problems.is_empty(), "after {delay}: {found:?}");
    }
}
