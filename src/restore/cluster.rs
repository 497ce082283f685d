//! Lays the partitions out on the brokers, and makes the new cluster's first metadata.
//!
//! Kafka deletes the remote segments that are older than a leader's first epoch, so a leader with an empty
//! folder would delete all. Two things keep that from happening:
//!
//! - A partition's leader also leads the partition of `__remote_log_metadata` that lists its segments, and
//!   has both in one directory. A broker that lacks the one then knows of no segments.
//! - The cluster id is derived from all that any node is given. Kafka then refuses a node or a directory
//!   that was left out, or restored from another state of the bucket.

use super::bootstrap::{Added, KAFKA_4_3};
use super::directory::Directory;
use super::folder::RestoredFolder;
use super::origin::Origin;
use super::partition::Adopted;
use super::topics::{MIN_IN_SYNC, Topic, USUAL_REPLICAS};
use super::{records, settings};
use crate::Result;
use crate::backup::REMOTE_LOG_METADATA;
use crate::backup::metadata::{Metadata, TOPIC_RESOURCE, kind};
use crate::format::Uuid;
use crate::storage::{READ_ONLY, TopicIdPartition};

/// Producers that never reached a snapshot in the bucket may still be running. New ids are well above theirs.
const PRODUCER_MARGIN: i64 = 1 << 32;

/// Those of `__remote_log_metadata`, whose records are needed for as long as their segments are.
const METADATA_SETTINGS: [(&str, &str); 4] = [
    ("cleanup.policy", "delete"),
    ("remote.storage.enable", "false"),
    ("retention.bytes", "-1"),
    ("retention.ms", "-1"),
];

/// Its `min.insync.replicas`, from Kafka 4.3 on.
const METADATA_IN_SYNC: usize = 2;

#[derive(Debug)]
struct Placed {
    folder: RestoredFolder,
    replicas: Vec<i32>,
    /// Decides its brokers and their directories. If it is tiered, this is its partition of `__remote_log_metadata`.
    slot: usize,
}

/// All that the nodes are given.
#[derive(Debug)]
pub(super) struct Cluster {
    brokers: Vec<i32>,
    pub(super) metadata: Added,
    partitions: Vec<Placed>,
    /// That of its `__remote_log_metadata`, and so of its own backup.
    pub(super) backup_id: Uuid,
    /// What could not be taken from the old cluster's metadata.
    pub(super) warnings: Vec<String>,
}

impl Cluster {
    /// `brokers` is not empty.
    pub(super) fn new(
        formatted_id: &str,
        brokers: Vec<i32>,
        metadata_partitions: usize,
        topics: Vec<(&Topic, Vec<Adopted>)>,
        origin: Option<&Origin>,
    ) -> Result<Self> {
        let mut cluster = Self {
            brokers,
            metadata: Added::default(),
            partitions: Vec::new(),
            backup_id: Uuid::default(),
            warnings: Vec::new(),
        };
        let mut events = vec![Vec::new(); metadata_partitions];
        let mut untiered = 0..;
        let mut highest_producer = origin.map(|origin| origin.metadata.next_producer_id);
        for (topic, partitions) in topics {
            let settings = topic
                .settings
                .iter()
                .map(|(name, value)| (&**name, &**value));
            cluster.add_topic(&topic.name, topic.id, settings);
            for adopted in partitions {
                let listed_in =
                    records::metadata_partition(&adopted.folder.partition, metadata_partitions);
                events[listed_in].extend(adopted.events);
                highest_producer = highest_producer.max(adopted.highest_producer);
                let slot = if topic.is_tiered {
                    listed_in
                } else {
                    untiered.next().unwrap_or(0)
                };
                cluster.place(adopted.folder, slot, topic.replicas, adopted.epoch + 1);
            }
        }

        let id = cluster.digest(formatted_id.as_bytes());
        cluster.backup_id = id;
        cluster.add_topic(REMOTE_LOG_METADATA, id, METADATA_SETTINGS);
        let in_sync = cluster.brokers.len().min(METADATA_IN_SYNC).to_string();
        let in_sync = records::setting(TOPIC_RESOURCE, REMOTE_LOG_METADATA, MIN_IN_SYNC, &in_sync);
        cluster.metadata.since.push((KAFKA_4_3, in_sync));
        for (slot, events) in events.iter().enumerate() {
            let partition = TopicIdPartition::new(id, REMOTE_LOG_METADATA, slot as i32)?;
            let folder = RestoredFolder::made_up(partition, 0, 0, records::batches(0, events)?)?;
            cluster.place(folder, slot, USUAL_REPLICAS, 1);
        }
        let next = highest_producer
            .unwrap_or(0)
            .saturating_add(PRODUCER_MARGIN);
        let taken = cluster
            .brokers
            .first()
            .map(|broker| records::producer_ids(*broker, next));
        cluster.metadata.always.extend(taken);
        origin
            .iter()
            .for_each(|origin| cluster.add_others(&origin.metadata));
        Ok(cluster)
    }

    fn add_topic<'a>(
        &mut self,
        name: &str,
        id: Uuid,
        settings: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) {
        self.metadata.always.push(records::topic(name, id));
        for (key, value) in settings {
            let record = records::setting(TOPIC_RESOURCE, name, key, value);
            match settings::known_since(key) {
                Some(level) => self.metadata.since.push((level, record)),
                None => self.metadata.always.push(record),
            }
        }
    }

    /// Adds all of the old cluster's metadata that is not a topic's.
    fn add_others(&mut self, old: &Metadata) {
        for (resource, owners) in old
            .settings
            .iter()
            .filter(|(resource, _)| **resource != TOPIC_RESOURCE)
        {
            for (owner, settings) in owners {
                let records = settings
                    .iter()
                    .map(|(name, value)| records::setting(*resource, owner, name, value));
                self.metadata.always.extend(records);
            }
        }
        for (kind, what) in [
            (kind::ACL, "ACLs"),
            (kind::QUOTA, "quotas"),
            (kind::USER, "users"),
        ] {
            let (known, newer): (Vec<_>, Vec<_>) = old
                .records(kind)
                .partition(|record| records::is_portable(record));
            self.metadata.always.extend(known);
            if !newer.is_empty() {
                self.warnings.push(format!(
                    "{} {what} are not restored: a later Kafka wrote them",
                    newer.len()
                ));
            }
        }
    }

    fn place(&mut self, folder: RestoredFolder, slot: usize, replicas: usize, epoch: i32) {
        let ring = self.brokers.iter().copied().cycle();
        let count = self.brokers.len();
        let replicas = Vec::from_iter(ring.skip(slot % count).take(replicas.min(count)));
        self.metadata
            .always
            .push(records::partition(&folder.partition, &replicas, epoch));
        self.metadata
            .with_elr
            .push(records::last_known_leader(&folder.partition, &replicas));
        self.partitions.push(Placed {
            folder,
            replicas,
            slot,
        });
    }

    /// An id that changes with `name`, and with anything that any node is given so far. Kafka's tools do not take it for an
    /// option.
    fn digest(&self, name: &[u8]) -> Uuid {
        let folders = self
            .partitions
            .iter()
            .map(|placed| Uuid::from_name(&placed.folder.fingerprint()));
        let records = self
            .metadata
            .always
            .iter()
            .map(|record| Uuid::from_name(record));
        let mut bytes = Vec::from_iter(
            folders
                .chain(records)
                .flat_map(|id| id.as_u128().to_be_bytes()),
        );
        bytes.extend(
            self.brokers
                .iter()
                .flat_map(|broker| broker.to_be_bytes())
                .chain(name.iter().copied()),
        );
        Uuid::from_u128(Uuid::from_name(&bytes).as_u128() & u128::MAX >> 1)
    }

    pub(super) fn derived_id(&self, is_read_only: bool) -> Result<Uuid> {
        let mut id = self.digest(&[]).to_string();
        if is_read_only {
            id.replace_range(..READ_ONLY.len(), READ_ONLY);
        }
        id.parse()
    }

    /// The folders that belong in any of `directories`, each with the places of those.
    pub(super) fn held_by(&self, directories: &[Directory]) -> Vec<(&RestoredFolder, Vec<usize>)> {
        let place_on = |node: &i32, placed: &Placed| {
            let own = (0..directories.len())
                .filter(|at| directories[*at].node == *node && directories[*at].holds_logs);
            let nth = (placed.slot / self.brokers.len()).checked_rem(own.clone().count())?;
            own.clone().nth(nth)
        };
        let places = |placed: &Placed| {
            Vec::from_iter(
                placed
                    .replicas
                    .iter()
                    .filter_map(|node| place_on(node, placed)),
            )
        };
        let all = self
            .partitions
            .iter()
            .map(|placed| (&placed.folder, places(placed)));
        all.filter(|(_, places)| !places.is_empty()).collect()
    }
}
