//! Brokers as far as their plugin can tell: folders, a metadata log, and a report each second.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::time::Duration;

use segue::format::{Batch, BatchBuilder, Uuid};
use segue::plugin::{BrokerState, Plugin};
use segue::prefetch::PrefetchOptions;
use segue::restore::Restore;
use segue::storage::{IndexType, LogSegmentData, StoreOptions, TopicIdPartition};
use segue::{RemoteLogSegmentMetadata, Segue};
use tempfile::TempDir;
use tokio::time::{Instant, sleep, timeout};

use super::replica::{Lineage, Replica, batch};
use crate::log::fixtures::{Folder, ONE_EPOCH, checkpoint, joined};
use crate::log::harness::describe;
use crate::support::secs;
use crate::support::store::TestStore;

pub const PLAIN: &[(&str, &str)] = &[];
pub const COMPACTED: &[(&str, &str)] = &[("cleanup.policy", "compact")];
pub const TIERED: &[(&str, &str)] = &[("remote.storage.enable", "true")];

/// A producer snapshot: its version, its checksum and no entries.
const NO_PRODUCERS: [u8; 10] = [0, 1, 0x48, 0x67, 0x4b, 0xc7, 0, 0, 0, 0];

pub struct Partition {
    pub id: TopicIdPartition,
    pub settings: &'static [(&'static str, &'static str)],
    pub leader: usize,
    pub epoch: i32,
    /// One on each broker.
    pub replicas: Vec<Replica>,
    /// Kafka has tiered the leader's log up to here.
    tiered: i64,
}

impl Partition {
    pub fn log(&mut self) -> &mut Replica {
        &mut self.replicas[self.leader]
    }

    pub fn write(&mut self, records: i64) {
        let end = self.log().log.offsets.end;
        let epoch = self.epoch;
        self.log()
            .append(batch(end..end + records, epoch, |_| true));
    }

    pub fn replicate(&mut self, follower: usize, rolls: impl FnMut() -> bool) {
        if let Ok([follower, leader]) = self.replicas.get_disjoint_mut([follower, self.leader]) {
            follower.follow(leader, rolls);
        }
    }

    /// Every replica has the leader's log up to here.
    pub fn replicated(&self) -> i64 {
        let leader = &self.replicas[self.leader].log;
        self.replicas
            .iter()
            .map(|replica| replica.log.fork(leader))
            .min()
            .unwrap()
    }

    pub fn elect(&mut self, leader: usize) {
        let before = self.log().log.clone();
        let epoch = self.epoch + 1;
        (self.leader, self.epoch) = (leader, epoch);
        self.tiered = self.tiered.min(self.log().log.fork(&before));
        self.log().begin_epoch(epoch);
    }
}

struct Broker {
    /// Its copy of the metadata log, in its log directory.
    metadata: Folder,
    plugin: Option<Plugin>,
}

pub struct Cluster {
    pub store: TestStore,
    pub options: StoreOptions,
    pub partitions: Vec<Partition>,
    /// By time, the log that each partition's leader had when it reported.
    pub reports: BTreeMap<TopicIdPartition, BTreeMap<i64, Lineage>>,
    id: String,
    brokers: Vec<Broker>,
    window: Duration,
    metadata_end: i64,
    began: (Instant, i64),
}

/// A string in Kafka's flexible encoding.
pub fn text(text: &str) -> Vec<u8> {
    [&[text.len() as u8 + 1], text.as_bytes()].concat()
}

impl Cluster {
    pub async fn start(
        store: TestStore,
        options: StoreOptions,
        brokers: usize,
        window: Duration,
    ) -> Self {
        let mut cluster = Self::formatted(store, options, brokers, window);
        cluster.create("__remote_log_metadata", 1, PLAIN);
        cluster.partitions.clear();
        for node in 0..brokers {
            cluster.restart(node).await;
        }
        cluster
    }

    /// Restores it onto one broker, which takes the bucket over. Each of its topics must have one partition.
    pub async fn heir(&self) -> Self {
        self.heir_with(|restore| restore).await
    }

    pub async fn heir_with(&self, with: impl Fn(Restore) -> Restore) -> Self {
        let restored = self.restore(|restore| with(restore).read_only(false).take_over(true));
        let restored = restored.await.unwrap();
        let backup = self.backup().await;
        let mut heir = Self::formatted(self.store.clone(), self.options.clone(), 1, self.window);
        (heir.id, heir.began) = (backup.cluster_id().unwrap().to_owned(), self.began);
        heir.create_as(backup.id(), "__remote_log_metadata", 1, PLAIN);
        heir.partitions.clear();
        for Partition { id, settings, .. } in &self.partitions {
            heir.create_as(id.topic_id(), id.topic(), 1, settings);
            let partition = heir.partitions.last_mut().unwrap();
            partition.epoch = partition
                .log()
                .load(&restored.node.path().join(id.to_string()));
            partition.elect(0);
        }
        heir.restart(0).await;
        heir
    }

    fn formatted(
        store: TestStore,
        options: StoreOptions,
        brokers: usize,
        window: Duration,
    ) -> Self {
        let broker = |_| {
            let metadata = Folder::new("__cluster_metadata-0");
            metadata.set_epochs(ONE_EPOCH);
            Broker {
                metadata,
                plugin: None,
            }
        };
        Self {
            id: "east".to_owned(),
            store,
            options,
            partitions: Vec::new(),
            reports: BTreeMap::new(),
            brokers: (0..brokers).map(broker).collect(),
            window,
            metadata_end: 0,
            began: (Instant::now(), BrokerState::default().time),
        }
    }

    pub fn now(&self) -> i64 {
        self.began.1 + self.began.0.elapsed().as_millis() as i64
    }

    /// With nothing cached.
    pub fn segue(&self) -> Segue {
        Segue::new(
            self.store.bucket_with(&self.options),
            &PrefetchOptions::default(),
        )
        .unwrap()
    }

    /// Before it has done anything.
    pub fn set_clock_back(&mut self, by: Duration) {
        self.began.1 -= by.as_millis() as i64;
    }

    pub fn plugin(&self, node: usize) -> &Plugin {
        self.brokers[node].plugin.as_ref().unwrap()
    }

    pub fn kill(&mut self, node: usize) {
        self.brokers[node].plugin = None;
    }

    pub async fn restart(&mut self, node: usize) {
        self.brokers[node].plugin = Some(
            Plugin::start_with_backup(self.segue(), self.window)
                .await
                .unwrap(),
        );
    }

    pub fn running(&self) -> Vec<usize> {
        (0..self.brokers.len())
            .filter(|node| self.brokers[*node].plugin.is_some())
            .collect()
    }

    fn dir(&self, node: usize) -> &Path {
        self.brokers[node].metadata.path().parent().unwrap()
    }

    /// Adds a record of this type to the metadata log.
    pub fn record(&mut self, kind: u8, fields: &[&[u8]]) {
        let record = [&[1, kind, 0], &fields.concat()[..], &[0]].concat();
        let batch = BatchBuilder::new(self.metadata_end, 0).record(self.now(), None, Some(&record));
        let batch: [Batch; 1] = [batch.build().unwrap()];
        self.brokers
            .iter()
            .for_each(|broker| broker.metadata.append(0, &batch));
        self.metadata_end += 1;
    }

    pub fn create(&mut self, name: &str, partitions: i32, settings: &'static [(&str, &str)]) {
        let id = Uuid::from_name(format!("{name} {}", self.metadata_end).as_bytes());
        self.create_as(id, name, partitions, settings);
    }

    fn create_as(
        &mut self,
        id: Uuid,
        name: &str,
        partitions: i32,
        settings: &'static [(&str, &str)],
    ) {
        let bytes = id.as_u128().to_be_bytes();
        self.record(2, &[&text(name), &bytes]);
        for (setting, value) in settings {
            self.record(4, &[&[2], &text(name), &text(setting), &text(value)]);
        }
        self.add_partitions(id, name, 0..partitions, settings);
    }

    pub fn add_partitions(
        &mut self,
        id: Uuid,
        name: &str,
        numbers: std::ops::Range<i32>,
        settings: &'static [(&str, &str)],
    ) {
        let bytes = id.as_u128().to_be_bytes();
        let nodes = self.brokers.len();
        for number in numbers {
            // One replica, and none in sync, being removed or being added.
            self.record(
                3,
                &[
                    &number.to_be_bytes(),
                    &bytes,
                    &[2, 0, 0, 0, 0, 1, 1, 1],
                    &[0; 12],
                ],
            );
            let id = TopicIdPartition::new(id, name, number).unwrap();
            self.partitions.push(Partition {
                replicas: (0..nodes)
                    .map(|node| Replica::create(self.dir(node), &id))
                    .collect(),
                leader: self.partitions.len() % nodes,
                epoch: 0,
                tiered: 0,
                id,
                settings,
            });
        }
    }

    pub fn delete(&mut self, name: &str) {
        let gone = Vec::from_iter(self.partitions.extract_if(.., |p| p.id.topic() == name));
        self.record(9, &[&gone[0].id.topic_id().as_u128().to_be_bytes()]);
        gone.into_iter()
            .flat_map(|p| p.replicas)
            .for_each(Replica::remove);
    }

    /// Has Kafka copy the next closed segment of a tiered partition, and delete its files.
    pub async fn tier(&mut self, place: usize) {
        let now = self.now();
        let partition = &mut self.partitions[place];
        let leader = &partition.replicas[partition.leader];
        let node = partition.leader;
        let next = leader
            .closed()
            .into_iter()
            .find(|own| own.end > partition.tiered);
        let Some((own, plugin)) = next.zip(self.brokers[node].plugin.as_ref()) else {
            return;
        };
        let bytes = joined(&leader.segments[&own.start]);
        let all = &leader.log.epochs;
        let epochs = describe(own.clone(), all, 1).leader_epochs().clone();
        let id = Uuid::from_name(format!("{} {now}", partition.id).as_bytes());
        let segment = RemoteLogSegmentMetadata::builder(
            partition.id.clone(),
            id,
            own.start..=own.end - 1,
            bytes.len() as u64,
            epochs,
        );
        let segment = segment
            .broker_id(node as i32)
            .event_timestamp(now)
            .build()
            .unwrap();
        let data = LogSegmentData::from_bytes(bytes)
            .with_index(IndexType::Offset, Vec::new())
            .with_index(IndexType::Timestamp, Vec::new())
            .with_index(IndexType::ProducerSnapshot, NO_PRODUCERS.to_vec())
            .with_index(IndexType::LeaderEpoch, checkpoint(all));
        let copy = plugin.copy(&segment, &data, Some(leader.log.offsets.start));
        if matches!(timeout(secs(1), Box::pin(copy)).await, Ok(Ok(_))) {
            partition.tiered = own.end;
            let below = own.end.min(partition.replicated());
            partition
                .replicas
                .iter_mut()
                .for_each(|replica| replica.trim(below));
        }
    }

    /// Every running broker reports, and a second passes.
    pub async fn tick(&mut self) {
        self.report();
        sleep(secs(1)).await;
    }

    pub fn report(&mut self) {
        for node in self.running() {
            let mut state = BrokerState::default();
            (state.time, state.node_id) = (self.now(), node as i32);
            (state.cluster_id, state.log_dirs) =
                (Some(self.id.clone()), vec![self.dir(node).to_owned()]);
            self.write_checkpoint(node, "replication-offset", |replica| {
                replica.log.offsets.end
            });
            self.write_checkpoint(node, "log-start-offset", |replica| {
                replica.log.offsets.start
            });
            self.write_checkpoint(node, "cleaner-offset", |replica| replica.cleaned_below);
            for partition in self
                .partitions
                .iter()
                .filter(|partition| partition.leader == node)
            {
                let log = &partition.replicas[node].log;
                state
                    .led
                    .push((partition.id.name().clone(), log.offsets.clone()));
                self.reports
                    .entry(partition.id.clone())
                    .or_default()
                    .insert(state.time, log.clone());
            }
            self.brokers[node].plugin.as_ref().unwrap().observe(&state);
        }
    }

    pub async fn idle(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.tick().await;
        }
    }

    fn write_checkpoint(&self, node: usize, name: &str, offset: fn(&Replica) -> i64) {
        let rows = self
            .partitions
            .iter()
            .map(|p| (&p.id, offset(&p.replicas[node])));
        let rows = rows.filter(|(_, offset)| *offset > 0);
        let rows = Vec::from_iter(
            rows.map(|(id, offset)| format!("{} {} {offset}\n", id.topic(), id.partition())),
        );
        let file = self.dir(node).join(format!("{name}-checkpoint"));
        let text = format!("0\n{}\n{}", rows.len(), rows.concat());
        if fs::read_to_string(&file).ok().as_ref() != Some(&text) {
            fs::write(file, text).unwrap();
        }
    }
}

/// A formatted node, to restore into.
pub fn new_node() -> TempDir {
    let node = TempDir::new().unwrap();
    crate::cli::restore::format_dir(node.path(), 1, Some(("bootstrap.checkpoint", 29)));
    node
}
