//! The summary saves requests, and changes no answer.

use futures::TryStreamExt;
use segue::log::{Retention, Tiering};

use super::fixtures::{Folder, ONE_EPOCH, batch, batches};
use super::harness::{FORKED, extent, history, open, put, remove, spans, streamed, upload};
use crate::support::segments::{MANIFEST, SUMMARY, delete_object, get_object, keys, put_object};
use crate::support::store::{Fault, Operation, TestStore};
use crate::support::{secs, timed};

const END: i64 = 1000;

/// 200 segments that segue tiered, in 20 pages.
async fn tiered() -> TestStore {
    let store = TestStore::default().with_pages(30);
    let borders = Vec::from_iter((0..=END).step_by(5).chain([END]));
    upload(&store, &Folder::orders(&borders, ONE_EPOCH))
        .await
        .unwrap();
    store
}

async fn parts(store: &TestStore) -> Vec<String> {
    let keys = keys(&store.objects()).await.into_iter();
    keys.filter(|key| key.contains(SUMMARY)).collect()
}

#[tokio::test(start_paused = true)]
async fn the_first_record_waits_for_two_pages_and_the_end_for_all() {
    let store = tiered().await;
    let lists = store.count(Operation::List);
    let manifests = store.gets(MANIFEST).len();

    let log = open(&store).await;
    assert_eq!(store.count(Operation::List) - lists, 2);
    assert!(store.gets(MANIFEST).len() - manifests < 10);
    store.inject(Fault::Delay(secs(1)), usize::MAX, |r| {
        r.operation == Operation::List
    });
    let (page, took) = timed(log.read(0, 1)).await;
    assert_eq!(
        (page.unwrap().batches, took),
        (vec![batch(0..5, 0)], secs(0))
    );

    assert_eq!(extent(&log).await, 0..END);
    assert!(store.count(Operation::List) - lists > 20);
}

#[tokio::test(start_paused = true)]
async fn a_summary_that_is_gone_or_damaged_changes_nothing_and_is_written_again() {
    for damaged in [false, true] {
        let store = tiered().await;
        let segments = open(&store).await.segments().await.unwrap();
        for part in parts(&store).await {
            let mut bytes = get_object(&store.objects(), &part).await.to_vec();
            bytes[100] ^= 1;
            if damaged {
                put_object(&store.objects(), &part, bytes).await
            } else {
                delete_object(&store.objects(), &part).await
            }
        }
        assert_eq!(open(&store).await.segments().await.unwrap(), segments);

        upload(&store, &Folder::orders(&[END, END + 5, END + 5], ONE_EPOCH))
            .await
            .unwrap();
        let before = store.gets(MANIFEST).len();
        assert_eq!(extent(&open(&store).await).await, 0..END + 5);
        assert!(
            store.gets(MANIFEST).len() - before <= 1,
            "damaged: {damaged}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_stale_summary_hides_neither_a_fork_nor_a_hole() {
    let store = tiered().await;
    put(&store, 150..180, FORKED).await;
    assert_eq!(
        streamed(&open(&store).await, 0).await,
        batches(0..180, FORKED)
    );
    assert_eq!(extent(&open(&store).await).await, 0..180);

    let store = tiered().await;
    remove(&store, &open(&store).await.segments().await.unwrap()[100]).await;
    assert!(!spans(&open(&store).await.segments().await.unwrap()).contains(&(500, 505)));
    let error = open(&store)
        .await
        .batches(0)
        .try_collect::<Vec<_>>()
        .await
        .unwrap_err();
    assert_eq!(error.offsets(), Some(500..505));
}

#[tokio::test(start_paused = true)]
async fn keeping_it_current_costs_a_few_rows_a_segment_and_retention_takes_its_parts() {
    const SEGMENTS: usize = 500;
    let store = TestStore::default().with_pages(1000);
    let folder = Folder::orders(&Vec::from_iter(0..=SEGMENTS as i64), ONE_EPOCH);
    let log = open(&store).await;
    let epochs = history(ONE_EPOCH);
    let tiering = Tiering::new(&log);
    for offset in 0..SEGMENTS as i64 {
        tiering
            .upload_segment(folder.file(offset, "log"), offset..=offset, &epochs)
            .await
            .unwrap();
    }

    let puts = store
        .requests()
        .into_iter()
        .filter(|r| r.operation == Operation::Put);
    let rows = |key: &str| key.rsplit('_').next().unwrap().parse::<usize>().unwrap();
    let written: usize = puts
        .filter(|put| put.key.contains(SUMMARY))
        .map(|put| rows(&put.key))
        .sum();
    assert!((SEGMENTS..4 * SEGMENTS).contains(&written), "{written}");
    assert!(parts(&store).await.len() <= 5);
    assert!(keys(&store.objects()).await.len() < 3 * SEGMENTS + 12);

    log.apply_retention(Retention::BelowOffset(i64::MAX))
        .await
        .unwrap();
    assert_eq!(parts(&store).await, [""; 0]);
}
