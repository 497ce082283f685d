//! A caller that stops polling its read holds up no other, and one that drops it stops it.

use futures::FutureExt;
use futures::future::join_all;
use segue::storage::{Bucket, IndexType};
use tokio::time::{sleep, timeout};

use crate::support::segments::{Layout, Segment, partition, read_all, read_index};
use crate::support::store::{Fault, TestStore};
use crate::support::{KIB, ms, secs};

/// More than a bucket reads at once.
const MANY: u32 = 200;

async fn stored() -> (TestStore, Bucket, Vec<Segment>) {
    let store = TestStore::default().with_first_byte(ms(30));
    let log = store.add_log(Layout::Kafka, MANY, KIB).await;
    (store.clone(), store.bucket(), log)
}

#[tokio::test(start_paused = true)]
async fn paused_reads_of_an_index_hold_up_no_reader() {
    let (_, bucket, log) = stored().await;
    read_all(&bucket, &log[0]).await.unwrap();
    let reads = (0..MANY).map(|_| read_index(&bucket, &log[0], IndexType::Offset));
    let mut paused = join_all(reads).boxed();
    assert!(timeout(ms(10), &mut paused).await.is_err());

    let read = timeout(secs(3600), read_all(&bucket, &log[1])).await;

    read.expect("the read is stuck").unwrap();
    paused.await.into_iter().for_each(Result::unwrap);
}

#[tokio::test(start_paused = true)]
async fn paused_inventories_hold_up_no_other() {
    let ((store, bucket, log), partition) = (stored().await, partition());
    let mut paused = join_all([bucket.inventory(&partition), bucket.inventory(&partition)]);
    assert!(timeout(ms(40), &mut paused).await.is_err());
    assert!(store.in_flight() > 2);

    let inventory = timeout(secs(3600), bucket.inventory(&partition)).await;

    let inventory = inventory.expect("the inventory is stuck").unwrap();
    assert_eq!(inventory.segments.len(), log.len());
    for inventory in paused.await {
        assert_eq!(inventory.unwrap().segments.len(), log.len());
    }
}

#[tokio::test(start_paused = true)]
async fn a_dropped_read_of_an_index_ends_its_request() {
    let (store, bucket, log) = stored().await;
    read_all(&bucket, &log[0]).await.unwrap();
    store.set_rule(|_| Fault::NeverAnswer);
    let mut read = read_index(&bucket, &log[0], IndexType::Offset).boxed();
    assert!(timeout(ms(10), &mut read).await.is_err());
    assert_eq!(store.in_flight(), 1);

    drop(read);
    sleep(ms(1)).await;

    assert_eq!(store.in_flight(), 0);
}
