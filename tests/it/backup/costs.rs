//! What a backup costs in requests and in storage.

use futures::TryStreamExt;
use object_store::ObjectStore;
use segue::storage::StoreOptions;

use super::cluster::{COMPACTED, Cluster, PLAIN, TIERED};
use crate::support::secs;
use crate::support::store::{Operation, TestStore};

const DAY: std::time::Duration = secs(86_400);

impl Cluster {
    /// The objects in the bucket, and their bytes.
    pub(super) async fn stored(&self) -> (usize, u64) {
        let all: Vec<_> = self.store.objects().list(None).try_collect().await.unwrap();
        (all.len(), all.iter().map(|object| object.size).sum())
    }

    fn counts(&self) -> [usize; 3] {
        [Operation::Put, Operation::List, Operation::Get]
            .map(|operation| self.store.count(operation))
    }
}

#[tokio::test(start_paused = true)]
async fn requests_follow_the_broker_and_not_its_partitions() {
    let mut cluster = Cluster::start(TestStore::default(), StoreOptions::default(), 1, DAY).await;
    cluster.create("events", 1000, PLAIN);
    let mut counts = Vec::new();
    for second in 0..=390 {
        if second < 260 {
            cluster
                .partitions
                .iter_mut()
                .skip(second % 10)
                .step_by(10)
                .for_each(|partition| partition.write(1));
        }
        cluster.tick().await;
        counts.push(cluster.counts());
    }
    let rates = |from: usize| {
        [0, 1, 2].map(|kind| (counts[from + 120][kind] - counts[from][kind]) as f64 / 120.0)
    };
    let [puts, lists, gets] = rates(140);
    let idle = rates(270);
    println!("a second: {puts:.2} PUTs, {lists:.2} LISTs and {gets:.2} GETs; when idle {idle:.2?}");
    assert!(puts <= 1.2 && lists < 0.1 && idle[0] < 0.15 && idle[1] < 0.1);
    cluster.assert_whole(&cluster.restore(|restore| restore).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn only_the_leader_uploads() {
    let mut cluster = Cluster::start(TestStore::default(), StoreOptions::default(), 3, DAY).await;
    cluster.create("events", 1, PLAIN);
    for second in 0..40 {
        let partition = &mut cluster.partitions[0];
        partition.write(2000);
        (0..3).for_each(|node| partition.replicate(node, || false));
        if second == 20 {
            partition.elect(0);
        }
        cluster.tick().await;
    }
    let log: usize = cluster.partitions[0].log().segments[&0]
        .iter()
        .map(|batch| batch.size())
        .sum();
    let (_, bytes) = cluster.stored().await;
    assert!(
        (log..log + log / 20).contains(&(bytes as usize)),
        "{bytes} for {log}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_steady_compacted_topic_levels_off() {
    let mut cluster =
        Cluster::start(TestStore::default(), StoreOptions::default(), 2, secs(40)).await;
    cluster.create("users", 2, COMPACTED);
    let mut sizes = Vec::new();
    for second in 0..800 {
        for partition in &mut cluster.partitions {
            partition.write(10);
            if second % 7 == 0 {
                partition.log().roll();
                partition.log().clean(i64::MAX);
            }
        }
        if second % 150 == 149 {
            cluster.restart(0).await;
        }
        cluster.tick().await;
        sizes.push(cluster.stored().await);
    }
    // Each visit of the cleaner makes a peak, whose height is a matter of chance.
    let mean = |from: usize| {
        let (objects, bytes): (Vec<_>, Vec<_>) = sizes[from..from + 200].iter().copied().unzip();
        (
            objects.iter().sum::<usize>() / 200,
            bytes.iter().sum::<u64>() / 200,
        )
    };
    let early = mean(200);
    let late = mean(600);
    println!("objects and bytes: {early:?} in windows 6 to 10, {late:?} in windows 16 to 20");
    assert!(late.0 <= early.0 * 11 / 10 && late.1 <= early.1 * 11 / 10);
    cluster.assert_whole(&cluster.restore(|restore| restore).await.unwrap());
}

#[tokio::test(start_paused = true)]
async fn packs_go_once_kafka_has_tiered_their_records_and_a_restore_reads_neither() {
    let mut cluster =
        Cluster::start(TestStore::default(), StoreOptions::default(), 1, secs(240)).await;
    cluster.create("orders", 1, TIERED);
    for second in 0..60 {
        cluster.partitions[0].write(2000);
        cluster.tick().await;
        if second % 10 == 9 {
            cluster.partitions[0].log().roll();
            cluster.tier(0).await;
        }
    }
    cluster.partitions[0].write(1);
    cluster.idle(200).await;
    assert!(
        cluster
            .backup()
            .await
            .verify(&cluster.segue())
            .await
            .unwrap()
            .bytes
            < 1000
    );
    let before = cluster.store.pulled(".log");
    let restored = cluster.restore(|restore| restore).await.unwrap();
    assert_eq!(
        (
            restored.partitions[0].offsets.clone(),
            restored.partitions[0].segments
        ),
        (0..120_001, 6)
    );
    assert_eq!(cluster.store.pulled(".log"), before);
}
