//! Lays the partitions out on the brokers, and writes the new cluster's directories.
//!
//! Kafka deletes the remote segments that are older than a leader's first epoch, so a leader with an empty
//! folder would delete all. Two things keep that from happening:
//!
//! - A partition's leader also leads the partition of `__remote_log_metadata` that lists its segments, and
//!   has both in one directory. A broker that lacks the one then knows of no segments.
//! - The cluster id is derived from all that any node is given. Kafka then refuses a node or a directory
//!   that was left out, or restored from another state of the bucket.

use std::fs;
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::bootstrap::Added;
use super::directory::Directory;
use super::folder::{Folder, Segment};
use super::partition::Adopted;
use super::records;
use super::topics::{REMOTE_LOG_METADATA, Topic, USUAL_REPLICAS};
use crate::format::{EpochHistory, Uuid};
use crate::storage::{READ_ONLY, TopicIdPartition};
use crate::task::blocking;
use crate::{Result, disk};

/// Folders that are written at once. Each waits for several syncs.
const WRITES_AT_ONCE: usize = 32;

/// Producers that never reached a snapshot in the bucket may still be running. New ids are well above theirs.
const PRODUCER_MARGIN: i64 = 1 << 32;

/// Those of `__remote_log_metadata`, whose records are needed for as long as their segments are.
const METADATA_SETTINGS: [(&str, &str); 4] = [
    ("cleanup.policy", "delete"),
    ("remote.storage.enable", "false"),
    ("retention.bytes", "-1"),
    ("retention.ms", "-1"),
];

#[derive(Debug)]
struct Placed {
    folder: Folder,
    replicas: Vec<i32>,
    /// Its partition of `__remote_log_metadata`, or its own number if it is one.
    group: usize,
}

/// All that the nodes are given.
#[derive(Debug)]
pub(super) struct Cluster {
    brokers: Vec<i32>,
    metadata: Added,
    partitions: Vec<Placed>,
}

impl Cluster {
    /// `brokers` is not empty. `groups` is the number of partitions of `__remote_log_metadata`.
    pub(super) fn new(
        formatted_id: &str,
        brokers: Vec<i32>,
        groups: usize,
        topics: Vec<(&Topic, Vec<Adopted>)>,
    ) -> Result<Self> {
        let mut cluster = Self {
            brokers,
            metadata: Added::default(),
            partitions: Vec::new(),
        };
        let (mut events, mut highest_producer) = (vec![Vec::new(); groups], None);
        for (topic, partitions) in topics {
            let settings = topic
                .settings
                .iter()
                .map(|(name, value)| (&**name, &**value));
            cluster.add_topic(&topic.name, topic.id, settings);
            for adopted in partitions {
                let group = records::metadata_partition(&adopted.folder.partition, groups);
                events[group].extend(adopted.events);
                highest_producer = highest_producer.max(adopted.highest_producer);
                cluster.place(adopted.folder, group, topic.replicas, adopted.leader_epoch);
            }
        }

        let id = usable_id(format!("{REMOTE_LOG_METADATA} of {formatted_id}").as_bytes());
        cluster.add_topic(REMOTE_LOG_METADATA, id, METADATA_SETTINGS);
        for (group, events) in events.iter().enumerate() {
            let partition = TopicIdPartition::new(id, REMOTE_LOG_METADATA, group as i32)?;
            let segment = Segment {
                batches: records::batches(0, events)?,
                ..Segment::default()
            };
            let (folder, _) = Folder::new(partition, &EpochHistory::new([(0, 0)])?, segment)?;
            cluster.place(folder, group, USUAL_REPLICAS, 1);
        }
        let next = highest_producer
            .unwrap_or(0)
            .saturating_add(PRODUCER_MARGIN);
        let taken = cluster
            .brokers
            .first()
            .map(|broker| records::producer_ids(*broker, next));
        cluster.metadata.always.extend(taken);
        Ok(cluster)
    }

    fn add_topic<'a>(
        &mut self,
        name: &str,
        id: Uuid,
        settings: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) {
        self.metadata.always.push(records::topic(name, id));
        let settings = settings
            .into_iter()
            .map(|(key, value)| records::setting(name, key, value));
        self.metadata.always.extend(settings);
    }

    fn place(&mut self, folder: Folder, group: usize, replicas: usize, epoch: i32) {
        let (ring, count) = (self.brokers.iter().copied().cycle(), self.brokers.len());
        let replicas = Vec::from_iter(ring.skip(group % count).take(replicas.min(count)));
        self.metadata
            .always
            .push(records::partition(&folder.partition, &replicas, epoch));
        self.metadata
            .with_elr
            .push(records::last_known_leader(&folder.partition, &replicas));
        self.partitions.push(Placed {
            folder,
            replicas,
            group,
        });
    }

    /// An id that changes with any byte that any node is given.
    pub(super) fn derived_id(&self, is_read_only: bool) -> Result<Uuid> {
        let files = self
            .partitions
            .iter()
            .flat_map(|placed| &placed.folder.files);
        let parts = files
            .map(|(_, bytes)| &bytes[..])
            .chain(self.metadata.always.iter().map(Vec::as_slice));
        let digests = parts.flat_map(|part| Uuid::from_name(part).as_u128().to_be_bytes());
        let brokers = self.brokers.iter().flat_map(|broker| broker.to_be_bytes());
        let mut id = usable_id(&Vec::from_iter(digests.chain(brokers))).to_string();
        if is_read_only {
            id.replace_range(..READ_ONLY.len(), READ_ONLY);
        }
        id.parse()
    }

    /// Writes `directories`. None can be started until all are written.
    pub(super) async fn write(self, directories: Vec<Directory>, cluster_id: Uuid) -> Result<()> {
        let (cluster, directories) = (Arc::new(self), Arc::new(directories));
        let all = directories.clone();
        blocking(move || {
            // Again, since a node may have been started while the bucket was read.
            let earlier = all.iter().map(Directory::restored_partitions);
            let earlier = earlier.collect::<Result<Vec<_>>>()?;
            all.iter().try_for_each(Directory::begin)?;
            earlier.iter().flatten().try_for_each(|folder| {
                fs::remove_dir_all(folder).map_err(|error| disk::write_error(folder, error))
            })
        })
        .await?;

        let mut writes = Vec::new();
        for directory in directories.iter() {
            for index in cluster.held_by(directory, &directories) {
                let (cluster, path) = (cluster.clone(), directory.path.clone());
                writes.push(blocking(move || {
                    cluster.partitions[index].folder.write(&path)
                }));
            }
        }
        let writes = stream::iter(writes).buffer_unordered(WRITES_AT_ONCE);
        writes.try_collect::<()>().await?;

        blocking(move || {
            for directory in directories.iter() {
                let held = cluster.held_by(directory, &directories).into_iter();
                let folders = Vec::from_iter(held.map(|index| &cluster.partitions[index].folder));
                directory.write(&cluster.metadata, &folders)?;
            }
            directories
                .iter()
                .try_for_each(|directory| directory.finish(&cluster_id.to_string()))
        })
        .await
    }

    /// The indexes of the partitions that belong in `directory`, which is one of `all`.
    fn held_by(&self, directory: &Directory, all: &[Directory]) -> Vec<usize> {
        let own = Vec::from_iter(
            all.iter()
                .filter(|d| d.node == directory.node && d.holds_logs),
        );
        let Some(slot) = own.iter().position(|d| d.path == directory.path) else {
            return Vec::new();
        };
        let belongs = |placed: &Placed| {
            placed.replicas.contains(&directory.node)
                && placed.group / self.brokers.len() % own.len() == slot
        };
        (0..self.partitions.len())
            .filter(|index| belongs(&self.partitions[*index]))
            .collect()
    }
}

/// An id that depends on `name` alone, and that Kafka's tools do not take for an option.
fn usable_id(name: &[u8]) -> Uuid {
    Uuid::from_u128(Uuid::from_name(name).as_u128() & u128::MAX >> 1)
}
