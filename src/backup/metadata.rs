//! What a restore needs of the cluster's metadata log: topics, settings, ACLs, quotas and users.
//!
//! A record of that log is a frame version, a type and a version, and then a message in Kafka's flexible encoding. Later
//! versions add fields at the end, so only the first are read.

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Buf;
use serde::{Deserialize, Serialize};

use super::journal::JournalObject;
use crate::format::Uuid;
use crate::format::wire::{take_count, take_tagged, take_text, take_unsigned};
use crate::storage::{Bucket, Bundle};
use crate::{Error, Result};

/// The types of record.
pub(crate) mod kind {
    pub(crate) const TOPIC: u8 = 2;
    pub(crate) const PARTITION: u8 = 3;
    pub(crate) const CONFIG: u8 = 4;
    pub(crate) const PARTITION_CHANGE: u8 = 5;
    pub(crate) const REMOVE_TOPIC: u8 = 9;
    pub(crate) const DELEGATION_TOKEN: u8 = 10;
    pub(crate) const USER: u8 = 11;
    pub(crate) const FEATURE_LEVEL: u8 = 12;
    pub(crate) const QUOTA: u8 = 14;
    pub(crate) const PRODUCER_IDS: u8 = 15;
    pub(crate) const ACL: u8 = 18;
    pub(crate) const REMOVE_ACL: u8 = 19;
    pub(crate) const NO_OP: u8 = 20;
    pub(crate) const REMOVE_USER: u8 = 22;
    pub(crate) const BEGIN_TRANSACTION: u8 = 23;
    pub(crate) const END_TRANSACTION: u8 = 24;
    pub(crate) const ABORT_TRANSACTION: u8 = 25;
}

/// What a setting belongs to. A broker with no name stands for all.
pub(crate) const TOPIC_RESOURCE: u8 = 2;
pub(crate) const BROKER_RESOURCE: u8 = 4;

/// How the names of Kafka's own cluster-wide settings begin, none of which is a secret. Any other may be a plugin's password.
const NOT_SECRET: [&str; 15] = [
    "background.threads",
    "compression.",
    "follower.fetch.",
    "group.",
    "log.",
    "max.connection",
    "message.max.bytes",
    "metric.reporters",
    "min.insync.replicas",
    "num.",
    "producer.id.",
    "remote.",
    "share.",
    "transaction.",
    "unclean.leader.election.enable",
];

/// Producer ids are saved in steps of this many, so that a new block of them seldom changes the metadata.
const PRODUCER_STEP: i64 = 1 << 24;

pub(crate) type Configs = BTreeMap<String, String>;

pub(crate) fn is_on(settings: &Configs, name: &str) -> bool {
    settings
        .get(name)
        .is_some_and(|value| value.trim().eq_ignore_ascii_case("true"))
}

pub(crate) fn is_compacted(settings: &Configs) -> bool {
    settings
        .get("cleanup.policy")
        .is_some_and(|policy| policy.to_ascii_lowercase().contains("compact"))
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Metadata {
    pub(crate) topics: BTreeMap<Uuid, SavedTopic>,
    /// By the type and the name of what they belong to.
    pub(crate) settings: BTreeMap<u8, BTreeMap<String, Configs>>,
    /// ACLs, quotas and users as Kafka wrote them, by their type and identity. Both are in base64.
    records: BTreeMap<u8, BTreeMap<String, String>>,
    /// The secrets that were not saved, in words.
    pub(crate) withheld: BTreeSet<String>,
    /// No producer has this id or a higher one.
    pub(crate) next_producer_id: i64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SavedTopic {
    pub(crate) name: String,
    pub(crate) partitions: i32,
    /// When it was made, or 0 if that was before the snapshot that the broker read.
    pub(crate) created: i64,
    /// Those of partition 0, and how many of them a reassignment is adding.
    replicas: u64,
    adding_replicas: u64,
}

impl SavedTopic {
    pub(crate) fn replication_factor(&self) -> usize {
        self.replicas.saturating_sub(self.adding_replicas).max(1) as usize
    }
}

impl Metadata {
    pub(crate) async fn read(bucket: &Bucket, object: &JournalObject) -> Result<Self> {
        let ((), bundle) = Bundle::open(bucket, &object.listed).await?;
        let parsed = serde_json::from_slice(&bundle.read(0..bundle.size).await?);
        parsed.map_err(|e| {
            Error::corrupt("it is no metadata")
                .with_source(e)
                .context(bundle.key())
        })
    }

    pub(crate) async fn put(&self, bucket: &Bucket, key: &str) -> Result<()> {
        let json = serde_json::to_vec(self).map_err(std::io::Error::from)?;
        Bundle::put(bucket, key, (), json).await
    }

    pub(crate) fn settings_of(&self, resource: u8, name: &str) -> Option<&Configs> {
        self.settings.get(&resource)?.get(name)
    }

    /// The records of one type.
    pub(crate) fn records(&self, kind: u8) -> impl Iterator<Item = Vec<u8>> {
        let all = self
            .records
            .get(&kind)
            .into_iter()
            .flat_map(BTreeMap::values);
        all.filter_map(|record| BASE64_STANDARD.decode(record).ok())
    }

    /// Applies the log's next record, which is of `time`. `None` if it is malformed.
    pub(crate) fn apply(&mut self, record: &[u8], time: i64, keeps_secrets: bool) -> Option<()> {
        let (kind, message) = split(record)?;
        let fields = &mut &*message;
        match kind {
            kind::TOPIC => {
                let name = take_text(fields, true)??.to_owned();
                self.topics.insert(
                    take_id(fields)?,
                    SavedTopic {
                        name,
                        created: time,
                        ..SavedTopic::default()
                    },
                );
            }
            kind::REMOVE_TOPIC => {
                let topic = self.topics.remove(&take_id(fields)?).unwrap_or_default();
                self.settings
                    .entry(TOPIC_RESOURCE)
                    .or_default()
                    .remove(&topic.name);
            }
            kind::PARTITION | kind::PARTITION_CHANGE => self.apply_partition(kind, fields)?,
            kind::CONFIG => self.apply_setting(fields, keeps_secrets)?,
            kind::PRODUCER_IDS => {
                // After the broker's id and its epoch.
                let next = fields.get(12..)?.try_get_i64().ok()?;
                self.next_producer_id = (next | (PRODUCER_STEP - 1)).saturating_add(1);
            }
            kind::ACL | kind::REMOVE_ACL => {
                self.keep(
                    kind::ACL,
                    message.get(..16)?,
                    (kind == kind::ACL).then_some(record),
                );
            }
            kind::QUOTA => {
                let identity = take_quota_identity(fields)?;
                // After the value.
                let is_removed = *fields.get(8)? != 0;
                self.keep(kind, identity.as_bytes(), (!is_removed).then_some(record));
            }
            kind::USER | kind::REMOVE_USER => {
                let name = take_text(fields, true)??;
                let mechanism = fields.first()?;
                let identity = format!("the user {name} (SCRAM mechanism {mechanism})");
                if keeps_secrets {
                    self.keep(
                        kind::USER,
                        identity.as_bytes(),
                        (kind == kind::USER).then_some(record),
                    );
                } else {
                    self.withhold(identity, kind == kind::USER);
                }
            }
            kind::DELEGATION_TOKEN => self.withhold("delegation tokens".to_owned(), true),
            _ => {}
        }
        Some(())
    }

    fn apply_partition(&mut self, kind: u8, fields: &mut &[u8]) -> Option<()> {
        const REPLICAS_TAG: u64 = 2;
        const ADDING_TAG: u64 = 4;
        let number = fields.try_get_i32().ok()?;
        let topic = self.topics.get_mut(&take_id(fields)?)?;
        topic.partitions = topic.partitions.max(number.checked_add(1)?);
        let brokers = |fields: &mut &[u8]| {
            let count = take_count(fields, true)?;
            fields
                .split_off(..usize::try_from(count).ok()?.checked_mul(4)?)
                .map(|_| count)
        };
        if number == 0 && kind == kind::PARTITION {
            // The replicas, those in sync, those being removed and those being added.
            topic.replicas = brokers(fields)?;
            topic.adding_replicas = (0..3).try_fold(0, |_, _| brokers(fields))?;
        } else if number == 0 {
            for (tag, mut value) in take_tagged(fields)? {
                match tag {
                    REPLICAS_TAG => topic.replicas = brokers(&mut value)?,
                    ADDING_TAG => topic.adding_replicas = brokers(&mut value)?,
                    _ => {}
                }
            }
        }
        Some(())
    }

    fn apply_setting(&mut self, fields: &mut &[u8], keeps_secrets: bool) -> Option<()> {
        let resource = fields.try_get_u8().ok()?;
        let owner = take_text(fields, true)??;
        let name = take_text(fields, true)??;
        let value = take_text(fields, true)?;
        let is_known = || NOT_SECRET.iter().any(|start| name.starts_with(start));
        // One broker's settings and a reassignment's throttles mean nothing to other brokers.
        if (resource == BROKER_RESOURCE && !owner.is_empty()) || name.contains(".throttled.") {
            return Some(());
        }
        if resource == BROKER_RESOURCE && !keeps_secrets && !is_known() {
            self.withhold(format!("the brokers' setting {name}"), value.is_some());
            return Some(());
        }
        let settings = self
            .settings
            .entry(resource)
            .or_default()
            .entry(owner.to_owned());
        match value {
            Some(value) => settings
                .or_default()
                .insert(name.to_owned(), value.to_owned()),
            None => settings.or_default().remove(name),
        };
        Some(())
    }

    fn keep(&mut self, kind: u8, identity: &[u8], record: Option<&[u8]>) {
        let all = self.records.entry(kind).or_default();
        let identity = BASE64_STANDARD.encode(identity);
        match record {
            Some(record) => all.insert(identity, BASE64_STANDARD.encode(record)),
            None => all.remove(&identity),
        };
    }

    fn withhold(&mut self, what: String, exists: bool) {
        if exists {
            self.withheld.insert(what);
        } else {
            self.withheld.remove(&what);
        }
    }
}

/// A record's type and its message.
pub(crate) fn split(mut record: &[u8]) -> Option<(u8, &[u8])> {
    let _frame = take_unsigned(&mut record)?;
    let kind = take_unsigned(&mut record)?;
    take_unsigned(&mut record)?;
    Some((u8::try_from(kind).unwrap_or(u8::MAX), record))
}

fn take_id(fields: &mut &[u8]) -> Option<Uuid> {
    fields.try_get_u128().ok().map(Uuid::from_u128)
}

/// Whose quota it is, and of what. Kafka writes an entity's parts in no fixed order.
fn take_quota_identity(fields: &mut &[u8]) -> Option<String> {
    let mut entity = BTreeMap::new();
    for _ in 0..take_count(fields, true)? {
        entity.insert(take_text(fields, true)??, take_text(fields, true)?);
        take_tagged(fields)?;
    }
    serde_json::to_string(&(entity, take_text(fields, true)??)).ok()
}
