//! Chooses the topics to restore, and the id, partitions and settings of each.

use std::collections::{BTreeMap, BTreeSet};

use super::described::{Described, MOST_PARTITIONS};
use super::settings::{self, Needs, Settings};
use crate::format::Uuid;
use crate::storage::{Bucket, TopicIdPartition};
use crate::{Error, ErrorKind, Result};

pub(super) const REMOTE_LOG_METADATA: &str = "__remote_log_metadata";

/// Kafka makes these itself, and never reads them from a bucket.
const INTERNAL: [&str; 5] = [
    REMOTE_LOG_METADATA,
    "__cluster_metadata",
    "__consumer_offsets",
    "__share_group_state",
    "__transaction_state",
];

/// For a topic that is not described.
pub(super) const USUAL_REPLICAS: usize = 3;

/// What the operator says of the topics.
#[derive(Debug, Clone, Default)]
pub(super) struct Wanted {
    pub(super) described: BTreeMap<String, Described>,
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
    pub(super) was_compacted: bool,
    pub(super) settings: Settings,
    /// What was assumed or changed.
    pub(super) warnings: Vec<String>,
}

impl Wanted {
    /// The topics in order, for a cluster of so many brokers. Deleted ones are left out.
    pub(super) async fn choose(&self, bucket: &Bucket, brokers: usize) -> Result<Vec<Topic>> {
        let mut deleted = BTreeSet::new();
        for (topic, owner) in bucket.owners().all(|t| self.includes(&t.name)).await? {
            deleted.extend(owner?.deleted_at.map(|_| topic.id));
        }
        let mut stored = bucket.partitions(None).await?;
        stored.retain(|partition| !deleted.contains(&partition.topic_id()));
        let mut wanted = self.clone();
        let is_deleted = |topic: &Described| topic.id.is_some_and(|id| deleted.contains(&id));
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
        match self
            .ids
            .iter()
            .find(|id| topics.iter().all(|t| t.id != **id))
        {
            Some(id) => Err(Error::invalid(format!(
                "no topic that is restored has the id {id}"
            ))),
            None => Ok(topics),
        }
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
        let needs = Needs {
            in_bucket: !stored.is_empty(),
            read_only: self.read_only,
            replicas: described
                .map_or(USUAL_REPLICAS, |t| t.replicas)
                .min(brokers),
        };
        let (replicas, none) = (needs.replicas, Settings::new());
        let (settings, mut warnings) =
            settings::restored(described.map_or(&none, |t| &t.settings), &needs)?;
        match described {
            None => warnings.push(format!(
                "it is not described, so it gets partitions 0 to {}, a replication factor of {replicas} and \
                 the brokers' default settings. If it had later partitions that never tiered a segment, \
                 keys now go to other partitions",
                seen - 1
            )),
            Some(old) => {
                if seen > old.partitions {
                    let old = old.partitions;
                    warnings.push(format!("it gets the bucket's {seen} partitions in place of the {old} described"));
                }
                if replicas < old.replicas {
                    let old = old.replicas;
                    warnings.push(format!("its replication factor is {replicas} in place of {old}, since there are no more brokers"));
                }
                if stored.is_empty() {
                    warnings.push("nothing of it is in the bucket, so it comes back empty".to_owned());
                }
            }
        }
        Ok(Topic {
            name: name.to_owned(),
            id,
            partitions: described.map_or(0, |t| t.partitions).max(seen),
            stored,
            replicas,
            was_compacted: described
                .and_then(|t| t.settings.get("cleanup.policy"))
                .is_some_and(|policy| policy.to_ascii_lowercase().contains("compact")),
            settings,
            warnings,
        })
    }
}
