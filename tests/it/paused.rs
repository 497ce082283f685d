//! A caller that stops polling holds up no other, and one that drops its future stops the work.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;

use futures::FutureExt;
use futures::future::{join_all, try_join_all};
use segue::log::{LocalLog, LogSource, Retention, TieredLog, Tiering};
use segue::storage::{Bucket, IndexType};
use tokio::time::{sleep, timeout};

use crate::log::fixtures::Entry::{Abort, Data, Plain};
use crate::log::fixtures::{Folder, ONE_EPOCH, written};
use crate::log::harness::{committed, open, open_uncached, upload};
use crate::support::segments::{Layout, Segment, copy, listed, partition, read_all, read_index};
use crate::support::store::{Fault, TestStore};
use crate::support::{KIB, ms, secs};

/// More than a bucket reads at once.
const MANY: u32 = 200;

/// For each place where `first` waits: pauses it there, runs `second` to its end, and resumes it.
async fn assert_no_pause_holds_up<T>(
    set_up: impl AsyncFn() -> T,
    first: impl AsyncFn(&T),
    second: impl AsyncFn(&T),
) {
    for waits in 0.. {
        let shared = set_up().await;
        let mut paused = first(&shared).boxed_local();
        let mut left = waits;
        let ended = poll_fn(|context| match paused.poll_unpin(context) {
            Poll::Pending if left > 0 => {
                left -= 1;
                Poll::Pending
            }
            polled => Poll::Ready(polled.is_ready()),
        });
        if ended.await {
            return;
        }
        let other = timeout(secs(3600), second(&shared)).await;
        assert!(other.is_ok(), "held up by a pause after {waits} waits");
        paused.await;
    }
}

fn slow_store() -> TestStore {
    TestStore::default().with_first_byte(ms(30))
}

/// A bucket that has the manifest of the first segment cached.
async fn stored(store: &TestStore) -> (Bucket, Vec<Segment>) {
    let bucket = store.bucket();
    let log = store.add_log(Layout::Kafka, MANY, KIB).await;
    read_all(&bucket, &log[0]).await.unwrap();
    (bucket, log)
}

/// Offsets 0 to 3, of which 0 is aborted by the marker at 2.
async fn with_an_abort() -> (TestStore, Folder) {
    let store = slow_store();
    let folder = written(&[&[Data(7), Plain], &[Abort(7), Plain]], ONE_EPOCH);
    upload(&store, &folder).await.unwrap();
    (store, folder)
}

#[tokio::test(start_paused = true)]
async fn reads_of_an_index_hold_up_no_reader() {
    assert_no_pause_holds_up(
        async || stored(&slow_store()).await,
        async |(bucket, log)| {
            let reads = (0..MANY).map(|_| read_index(bucket, &log[0], IndexType::Offset));
            try_join_all(reads).await.unwrap();
        },
        async |(bucket, log)| read_all(bucket, &log[1]).await.unwrap(),
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn inventories_hold_up_no_other() {
    let count = async |(bucket, log): &(Bucket, Vec<Segment>)| {
        let inventory = listed(bucket, &partition()).await.unwrap();
        assert_eq!(inventory.segments.len(), log.len());
    };
    let twice = async |stored: &_| drop(join_all([count(stored), count(stored)]).await);
    assert_no_pause_holds_up(async || stored(&slow_store()).await, twice, count).await;
}

#[tokio::test(start_paused = true)]
async fn uploads_hold_up_no_other() {
    let put = async |bucket: &Bucket, number| {
        let segment = Layout::Plain.segment(number, KIB);
        copy(bucket, &segment).await.unwrap();
    };
    assert_no_pause_holds_up(
        async || slow_store().bucket(),
        async |bucket| drop(join_all((1..=8).map(|number| put(bucket, number))).await),
        async |bucket| put(bucket, 0).await,
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_view_of_a_folder_holds_up_no_other() {
    let folder = Folder::orders(&[0, 5, 10], ONE_EPOCH);
    let view = async |log: &LocalLog| assert_eq!(log.view().await.unwrap().high_watermark, 10);
    let set_up = async || LocalLog::open(folder.path()).await.unwrap();
    assert_no_pause_holds_up(set_up, view, view).await;
}

#[tokio::test(start_paused = true)]
async fn a_committed_stream_holds_up_no_other() {
    let (store, _folder) = with_an_abort().await;
    assert_no_pause_holds_up(
        async || open_uncached(&store, &partition()).await,
        async |log| assert_eq!(committed(log, 0).await[0].base_offset(), 1),
        async |log| assert_eq!(log.last_stable_offset().await.unwrap(), 4),
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_committed_read_of_both_tiers_holds_up_no_other() {
    let (store, folder) = with_an_abort().await;
    let set_up = async || {
        let hot = Arc::new(LocalLog::open(folder.path()).await.unwrap());
        TieredLog::new(hot, open(&store).await).unwrap()
    };
    let read = async |log: &TieredLog| {
        let page = log.read_committed(0, 1 << 20).await.unwrap();
        assert_eq!(page.batches[0].base_offset(), 1);
    };
    assert_no_pause_holds_up(set_up, read, read).await;
}

#[tokio::test(start_paused = true)]
async fn tiering_holds_up_no_retention_while_it_writes_the_summary() {
    let folder = Folder::orders(&Vec::from_iter((0..=16).chain([16])), ONE_EPOCH);
    let source = folder.open().await;
    assert_no_pause_holds_up(
        async || open(&slow_store()).await,
        async |log| drop(Tiering::new(log).upload(&source).await.unwrap()),
        async |log| {
            drop(
                log.apply_retention(Retention::BelowOffset(0))
                    .await
                    .unwrap(),
            )
        },
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_dropped_read_of_an_index_ends_its_request() {
    let store = slow_store();
    let (bucket, log) = stored(&store).await;
    store.set_rule(|_| Fault::NeverAnswer);
    let mut read = read_index(&bucket, &log[0], IndexType::Offset).boxed();
    assert!(timeout(ms(10), &mut read).await.is_err());
    assert_eq!(store.in_flight(), 1);

    drop(read);
    sleep(ms(1)).await;

    assert_eq!(store.in_flight(), 0);
}
