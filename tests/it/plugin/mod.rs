//! The library's half of the Kafka plugin, under a stand-in for the broker. The Java tests have a real one.

mod deletions;
mod owners;
mod reads;
mod records;
mod unchecked;

use std::ops::Range;

use segue::Result;
use segue::format::Uuid;
use segue::log::Verification;
use segue::plugin::{BrokerState, Deletion, Plugin};
use segue::prefetch::PrefetchOptions;
use segue::restore::{Plan, Restore};
use segue::storage::{IndexType, LogSegmentData, StoreOptions};
use tempfile::TempDir;

use crate::log::fixtures::{Epochs, Folder, ONE_EPOCH, batches, checkpoint, joined};
use crate::log::harness::{describe, stack};
use crate::support::secs;
use crate::support::segments::{Segment, partition};
use crate::support::store::TestStore;

/// A broker that leads `orders-0`.
struct Broker {
    plugin: Plugin,
    disk: Folder,
    state: BrokerState,
}

impl Broker {
    async fn start(store: &TestStore, cluster: &str) -> Self {
        Self::start_with(store, cluster, &StoreOptions::default()).await
    }

    async fn start_with(store: &TestStore, cluster: &str, options: &StoreOptions) -> Self {
        let disk = Folder::new("orders-0");
        let mut state = BrokerState::default();
        disk.set_topic_id(partition().topic_id());
        state.cluster_id = Some(cluster.to_owned());
        state.log_dirs = vec![disk.path().parent().unwrap().to_owned()];
        state.led = vec![(partition().name().clone(), 0..0)];
        let segue = segue::Segue::new(store.bucket_with(options), &PrefetchOptions::default());
        let plugin = Plugin::start(segue.unwrap()).await;
        plugin.observe(&state);
        Self {
            plugin,
            disk,
            state,
        }
    }

    async fn restart(&mut self, store: &TestStore) {
        self.plugin = Plugin::start(stack(store)).await;
        self.plugin.observe(&self.state);
    }

    fn set_start(&mut self, start: i64) {
        self.state.led[0].1.start = start;
        self.plugin.observe(&self.state);
    }

    async fn copy_on(&self, offsets: Range<i64>, epochs: Epochs<'_>) -> Result<Segment> {
        let bytes = joined(&batches(offsets.clone(), epochs));
        let segment = describe(offsets, epochs, bytes.len() as u64).to_builder();
        let segment = segment.broker_id(1).event_timestamp(1).build()?;
        let data = LogSegmentData::from_bytes(bytes)
            .with_index(IndexType::Offset, vec![0; 8])
            .with_index(IndexType::Timestamp, vec![0; 12])
            .with_index(IndexType::LeaderEpoch, checkpoint(epochs));
        let start = Some(self.state.led[0].1.start);
        self.plugin
            .copy(&segment, &data, start)
            .await
            .map(|_| segment)
    }

    async fn copy(&self, offsets: Range<i64>) -> Result<Segment> {
        self.copy_on(offsets, ONE_EPOCH).await
    }

    /// Segments of ten offsets, from 0.
    async fn fill(&self, count: i64) -> Vec<Segment> {
        let mut segments = Vec::new();
        for number in 0..count {
            segments.push(self.copy(number * 10..number * 10 + 10).await.unwrap());
        }
        segments
    }

    async fn expire(&mut self, segment: &Segment) -> Result<()> {
        let start = segment.end_offset() + 1;
        self.set_start(start);
        self.plugin
            .delete(segment, Deletion::Segment, Some(start))
            .await
    }
}

/// Long enough for all background work that is due.
async fn settle() {
    tokio::time::sleep(secs(15)).await;
}

async fn verify(store: &TestStore) -> Verification {
    stack(store).verify(&partition(), |_, _| {}).await.unwrap()
}

/// A restore into a new node, whose folder lasts as long as the first value.
fn restoring(store: &TestStore) -> (TempDir, Restore) {
    let node = TempDir::new().unwrap();
    crate::cli::restore::format_dir(node.path(), 1, Some(("bootstrap.checkpoint", 29)));
    let restore = Restore::new(&stack(store)).log_dir(node.path());
    (node, restore.metadata_partitions(1))
}

async fn plan(store: &TestStore) -> Result<Plan> {
    restoring(store).1.plan().await
}

/// Returns the new cluster's id.
async fn restore(store: &TestStore, with: impl Fn(Restore) -> Restore) -> Result<Uuid> {
    let (_node, restore) = restoring(store);
    let plan = with(restore).plan().await?;
    let id = plan.cluster_id;
    plan.apply().await.map(|()| id)
}
