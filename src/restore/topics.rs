//! Chooses the topics to restore, and the id, partitions and settings of each.

use std::collections::{BTreeMap, BTreeSet};

use super::described::{DescribedTopic, MOST_PARTITIONS};
use super::origin::Origin;
use super::settings::{self, HeldConfigs, Needs};
use crate::backup::metadata::{BROKER_RESOURCE, Configs, TOPIC_RESOURCE, is_compacted, is_on};
use crate::backup::{REMOTE_LOG_METADATA, SHARE_GROUP_STATE};
use crate::format::Uuid;
use crate::storage::{Bucket, TopicIdPartition, TopicKey};
use crate::{Error, ErrorKind, Result, time};

pub(super) const CONSUMER_OFFSETS: &str = "__consumer_offsets";
pub(super) const TRANSACTION_STATE: &str = "__transaction_state";
pub(super) const MIN_IN_SYNC: &str = "min.insync.replicas";

/// Kafka makes these itself, and never reads them from a bucket.
pub(super) const INTERNAL: [&str; 5] = [
    REMOTE_LOG_METADATA,
    "__cluster_metadata",
    CONSUMER_OFFSETS,
    SHARE_GROUP_STATE,
    TRANSACTION_STATE,
];

/// For a topic that is not described.
pub(super) const USUAL_REPLICAS: usize = 3;

/// What the operator says of the topics.
#[derive(Debug, Clone, Default)]
pub(super) struct Wanted {
    pub(super) described: BTreeMap<String, DescribedTopic>,
    /// Empty for all.
    pub(super) names: BTreeSet<String>,
    pub(super) ids: BTreeSet<Uuid>,
    pub(super) read_only: bool,
}

#[derive(Debug)]
pub(super) struct Topic {
    pub(super) name: String,
    pub(super) id: Uuid,
    pub(super) partitions: i32,
    /// The partitions that are in the bucket.
    pub(super) stored: BTreeSet<i32>,
    pub(super) replicas: usize,
    /// Whether Kafka reads its segments from the bucket.
    pub(super) is_tiered: bool,
    pub(super) is_read_only: bool,
    pub(super) settings: Configs,
    pub(super) held: HeldConfigs,
    /// What was assumed or changed.
    pub(super) warnings: Vec<String>,
}

impl Topic {
    fn new(
        name: &str,
        id: Uuid,
        old: &DescribedTopic,
        stored: BTreeSet<i32>,
        needs: &Needs,
    ) -> Result<Self> {
        let (settings, held, mut warnings) = settings::restored(&old.settings, needs)?;
        if needs.replicas < old.replicas {
            let new = needs.replicas;
            let old = old.replicas;
            warnings.push(format!(
                "its replication factor is {new} in place of {old}, since there are no more brokers"
            ));
        }
        Ok(Self {
            name: name.to_owned(),
            id,
            partitions: old.partitions,
            stored,
            replicas: needs.replicas,
            is_tiered: needs.is_tiered,
            is_read_only: needs.read_only,
            settings,
            held,
            warnings,
        })
    }

    pub(super) fn segment_bytes(&self) -> Option<u64> {
        let mut names = ["internal.segment.bytes", "segment.bytes"].into_iter();
        names.find_map(|name| self.settings.get(name)?.parse().ok())
    }
}

impl Wanted {
    /// The topics that the cluster had, in order, and a line for each that does not come back as it was.
    pub(super) async fn of_backup(
        &self,
        bucket: &Bucket,
        origin: &Origin,
        brokers: usize,
    ) -> Result<(Vec<Topic>, Vec<String>)> {
        let metadata = &origin.metadata;
        let now = time::now();
        if let Some(name) = self
            .names
            .iter()
            .find(|name| metadata.topics.values().all(|t| t.name != **name))
        {
            let message = format!(
                "the cluster had no topic {name} at {}",
                time::show(origin.point.time)
            );
            return Err(Error::new(ErrorKind::NotFound, message));
        }
        if !self.names.is_empty() && !self.read_only {
            return Err(Error::invalid(
                "the new cluster would take the whole backup over, and delete the other topics; restore all, or add --read-only",
            ));
        }
        self.check_ids(metadata.topics.keys())?;
        let is_ours = |topic: &TopicKey| metadata.topics.contains_key(&topic.id);
        let (stored, owners) =
            futures::try_join!(bucket.partitions(None), bucket.owners().all(is_ours))?;
        let gone = owners
            .iter()
            .filter(|(_, owner)| owner.as_ref().is_ok_and(|owner| owner.is_gone(now)));
        let mut gone = BTreeSet::from_iter(gone.map(|(topic, _)| topic.id));
        // A cluster that is lost clears nothing away.
        gone.retain(|id| stored.iter().all(|partition| partition.topic_id() != *id));
        // With eligible leader replicas, a new controller overwrites the cluster's own.
        let in_sync = metadata
            .settings_of(BROKER_RESOURCE, "")
            .and_then(|all| all.get(MIN_IN_SYNC));
        let mut topics = Vec::new();
        let mut left_out = Vec::new();
        if !self.described.is_empty() {
            left_out.push(
                "the description of the topics is not used, since the backup has them".to_owned(),
            );
        }
        for (&id, old) in &metadata.topics {
            let name = old.name.as_str();
            let is_internal = INTERNAL.contains(&old.name.as_str());
            let is_coordinators = [CONSUMER_OFFSETS, TRANSACTION_STATE].contains(&name);
            if !is_coordinators && (is_internal || !self.includes(name)) {
                continue;
            }
            if gone.contains(&id) {
                left_out.push(format!(
                    "{name} is not restored: it was deleted, and its objects have been given up"
                ));
                continue;
            }
            let mut own = metadata
                .settings_of(TOPIC_RESOURCE, name)
                .cloned()
                .unwrap_or_default();
            if let Some(count) = in_sync.filter(|count| *count != "1") {
                own.entry(MIN_IN_SYNC.to_owned()).or_insert(count.clone());
            }
            // Kafka would begin later partitions again at offset 0 and epoch 0, where the bucket has other records.
            let all = stored.iter().chain(origin.newest.logs.keys());
            let later = all.filter(|p| p.topic_id() == id && !self.read_only);
            let partitions = later.fold(old.partitions, |count, p| {
                count.max(p.partition().saturating_add(1))
            });
            if partitions > old.partitions {
                let then = old.partitions;
                left_out.push(format!("{name}: it gets {partitions} partitions in place of {then}, since it has had as many"));
            }
            let described = DescribedTopic {
                id: Some(id),
                partitions,
                replicas: old.replication_factor(),
                settings: own,
            };
            let is_tiered = is_on(&described.settings, "remote.storage.enable");
            let needs = Needs {
                is_tiered,
                was_tiered: is_tiered,
                // Retention would at once delete much of what may be the only copy.
                holds_retention: !is_internal
                    && (self.read_only || now - origin.point.time > time::DAY),
                read_only: self.read_only,
                replicas: described.replicas.min(brokers),
            };
            let numbers = stored
                .iter()
                .filter(|p| p.topic_id() == id)
                .map(|p| p.partition());
            topics.push(
                Topic::new(name, id, &described, numbers.collect(), &needs)
                    .map_err(|e| e.context(name))?,
            );
        }
        topics.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok((topics, left_out))
    }

    fn check_ids<'a>(&self, ids: impl Iterator<Item = &'a Uuid>) -> Result<()> {
        let ids = BTreeSet::from_iter(ids.copied());
        let unknown = |id| {
            Err(Error::invalid(format!(
                "no topic that is restored has the id {id}"
            )))
        };
        self.ids.difference(&ids).next().map_or(Ok(()), unknown)
    }

    /// The topics of a bucket with no backup, in order, for a cluster of so many brokers. Deleted ones are left out.
    pub(super) async fn choose(&self, bucket: &Bucket, brokers: usize) -> Result<Vec<Topic>> {
        let mut deleted = BTreeSet::new();
        for (topic, owner) in bucket.owners().all(|t| self.includes(&t.name)).await? {
            deleted.extend(owner?.deleted_at.map(|_| topic.id));
        }
        let mut stored = bucket.partitions(None).await?;
        stored.retain(|partition| !deleted.contains(&partition.topic_id()));
        let mut wanted = self.clone();
        let is_deleted = |topic: &DescribedTopic| topic.id.is_some_and(|id| deleted.contains(&id));
        wanted.described.retain(|_, topic| !is_deleted(topic));
        wanted.choose_among(stored, bucket, brokers).await
    }

    fn includes(&self, name: &str) -> bool {
        self.names.is_empty() || self.names.contains(name)
    }

    async fn choose_among(
        &self,
        stored: Vec<TopicIdPartition>,
        bucket: &Bucket,
        brokers: usize,
    ) -> Result<Vec<Topic>> {
        let absent = |what| {
            let message = format!("{bucket} has {what}; check its name and its key prefix");
            Err(Error::new(ErrorKind::NotFound, message))
        };
        let mut by_name: BTreeMap<&str, Vec<&TopicIdPartition>> = BTreeMap::new();
        by_name.extend(
            self.described
                .keys()
                .map(|name| (name.as_str(), Vec::new())),
        );
        for partition in &stored {
            by_name
                .entry(partition.topic())
                .or_default()
                .push(partition);
        }
        by_name.retain(|name, _| !INTERNAL.contains(name));
        if by_name.values().all(Vec::is_empty) {
            return absent("no topics".to_owned());
        }
        if let Some(name) = self
            .names
            .iter()
            .find(|name| !by_name.contains_key(name.as_str()))
        {
            return absent(format!("no topic {name} that can be restored"));
        }
        by_name.retain(|name, _| self.includes(name));

        let mut topics: BTreeMap<Uuid, Topic> = BTreeMap::new();
        for (name, stored) in by_name {
            let mut ids = BTreeSet::new();
            for partition in &stored {
                if !ids.contains(&partition.topic_id()) && bucket.has_log(partition).await? {
                    ids.insert(partition.topic_id());
                }
            }
            let Some(id) = self.choose_id(name, ids.clone())? else {
                continue;
            };
            let numbers = stored.iter().filter(|p| p.topic_id() == id);
            let topic = self.topic(name, id, numbers.map(|p| p.partition()).collect(), brokers);
            let mut topic = topic.map_err(|error| error.context(name))?;
            topic
                .warnings
                .extend(ids.iter().filter(|other| **other != id).map(|other| {
                format!(
                    "it is restored with the id {id}; the records under the id {other} are left out"
                )
            }));
            if let Some(twin) = topics.insert(id, topic) {
                let message = format!(
                    "{} and {name} both have the id {id}; restore only one",
                    twin.name
                );
                return Err(Error::invalid(message));
            }
        }
        let mut topics = Vec::from_iter(topics.into_values());
        topics.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        self.check_ids(topics.iter().map(|topic| &topic.id))
            .map(|()| topics)
    }

    /// `ids` are those that have a log in the bucket. `None` if nothing is known of the topic.
    fn choose_id(&self, name: &str, mut ids: BTreeSet<Uuid>) -> Result<Option<Uuid>> {
        let described = self.described.get(name);
        let described_id = described.and_then(|topic| topic.id);
        let confirmed = described_id.filter(|id| ids.contains(id));
        ids.extend(described_id);
        let chosen = BTreeSet::from_iter(ids.intersection(&self.ids).copied());
        let ids = match confirmed {
            _ if !chosen.is_empty() => chosen,
            Some(id) => [id].into(),
            None => ids,
        };
        if ids.len() < 2 {
            let derived = described.map(|_| Uuid::from_name(name.as_bytes()));
            return Ok(ids.first().copied().or(derived));
        }
        let note = |id: &Uuid| match described_id
            .filter(|described| described == id && confirmed.is_none())
        {
            Some(_) => format!("{id} (described, with nothing in the bucket)"),
            None => id.to_string(),
        };
        Err(Error::invalid(format!(
            "the topic {name} was deleted and made again, so choose one topic id: {}",
            Vec::from_iter(ids.iter().map(note)).join(", ")
        )))
    }

    fn topic(&self, name: &str, id: Uuid, stored: BTreeSet<i32>, brokers: usize) -> Result<Topic> {
        let described = self.described.get(name);
        let seen = stored.last().map_or(0, |last| last.saturating_add(1));
        if seen > MOST_PARTITIONS {
            let message = format!("it has more than {MOST_PARTITIONS} partitions");
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let assumed = DescribedTopic {
            id: None,
            partitions: seen,
            replicas: USUAL_REPLICAS.min(brokers),
            settings: Configs::new(),
        };
        let mut old = described.unwrap_or(&assumed).clone();
        let was_tiered = is_on(&old.settings, "remote.storage.enable");
        let needs = Needs {
            // Kafka reads no compacted topic from a bucket.
            is_tiered: (was_tiered || !stored.is_empty()) && !is_compacted(&old.settings),
            was_tiered,
            holds_retention: true,
            read_only: self.read_only,
            replicas: old.replicas.min(brokers),
        };
        let warning = match described {
            None => Some(format!(
                "it is not described, so it gets partitions 0 to {}, a replication factor of {} and \
                 the brokers' default settings. If it had later partitions that never tiered a segment, \
                 keys now go to other partitions",
                seen - 1,
                needs.replicas
            )),
            Some(_) if stored.is_empty() => {
                Some("nothing of it is in the bucket, so it comes back empty".to_owned())
            }
            Some(old) => (seen > old.partitions).then(|| {
                format!(
                    "it gets the bucket's {seen} partitions in place of the {} described",
                    old.partitions
                )
            }),
        };
        old.partitions = old.partitions.max(seen);
        if !needs.is_tiered {
            old.settings.retain(|name, _| !name.starts_with("remote."));
        }
        let mut topic = Topic::new(name, id, &old, stored, &needs)?;
        topic.warnings.extend(warning);
        Ok(topic)
    }
}
