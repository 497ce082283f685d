//! Which Kafka cluster may write a topic, and whether the topic is encrypted or deleted.
//!
//! Each change is a new object, `owners/<topic>-<topic id>/<generation>`, that is created only if it is absent.
//! The highest generation holds. None is ever deleted, or a stalled writer could create it again.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use ::metrics::counter;
use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::{BULK_READS, layout, sealed};
use crate::format::Uuid;
use crate::storage::TopicKey;
use crate::storage::client::Client;
use crate::{Error, ErrorKind, Result, limits, metrics, time};

const FOLDER: &str = "owners";

/// A writer may act on an answer for this long after it asked. So a new owner waits longer than this before it
/// looks at the topic.
pub(crate) const LEASE: Duration = Duration::from_secs(1);

/// How the id of a cluster from a read-only restore begins. Its brokers need no setting to know that they are one.
pub(crate) const READ_ONLY: &str = "readonly";

/// Each lost race is another writer's success, and a topic's record changes only a few times in its life.
const RACES: usize = 8;

/// The default is that of a topic with no record.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Owner {
    pub(crate) generation: u64,
    pub(crate) cluster_id: Option<String>,
    /// Whether it has ever had an encrypted segment.
    pub(crate) encrypted: bool,
    /// In milliseconds since the Unix epoch.
    pub(crate) deleted_at: Option<i64>,
    /// A backup's window may keep a deleted topic's objects until this time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) kept_until: Option<i64>,
    /// In the record of a backup that a restore has taken over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) heir: Option<Heir>,
    /// When the cluster took it from another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) taken_at: Option<i64>,
    /// If the cluster was restored: the first leader epoch that is its own, by partition.
    pub(crate) restored_epochs: BTreeMap<i32, i32>,
    /// If it was restored: whether all of the topic went to its brokers' disks, so that Kafka knows none of the segments.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) downloaded: bool,
    /// Whether the objects of the owners before it are still being set aside.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) pending: bool,
}

/// The backup of a restored cluster, which goes on from that of the lost one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Heir {
    pub(crate) backup: Uuid,
    /// The lost cluster's last cut that counts. It may have written more before it learned of the restore.
    pub(crate) last_cut: i64,
}

impl Owner {
    /// Whether it is deleted, and its objects may go.
    pub(crate) fn is_gone(&self, now: i64) -> bool {
        self.deleted_at.is_some() && self.kept_until <= Some(now)
    }

    /// Whether a restore gave it to its cluster.
    pub(crate) fn is_restored(&self) -> bool {
        !self.restored_epochs.is_empty() || self.heir.is_some()
    }

    /// Whether a restore told Kafka of the partition's segments. They then expire with Kafka's log, whoever uploaded them.
    pub(crate) fn has_adopted(&self, partition: i32) -> bool {
        self.restored_epochs.contains_key(&partition) && !self.downloaded
    }

    pub(crate) fn give_to(&mut self, cluster: &str) {
        if self.cluster_id.replace(cluster.to_owned()).as_deref() != Some(cluster) {
            self.taken_at = Some(time::now());
        }
    }

    /// Fails unless `cluster` may change the topic. One with no owner goes to it.
    pub(crate) fn claim(&mut self, cluster: Option<&str>) -> Result<()> {
        refuse_read_only(cluster)?;
        match (&self.cluster_id, cluster) {
            (None, _) => self.cluster_id = cluster.map(str::to_owned),
            (Some(owner), _) if self.pending => {
                return Err(refusal(format!(
                    "it is being given to the cluster {owner}; if `segue owner` was interrupted, run it again"
                )));
            }
            (Some(owner), Some(cluster)) if owner == cluster => {}
            (Some(owner), Some(cluster)) => {
                return Err(refusal(format!(
                    "it belongs to the cluster {owner}, and this is {cluster}; nothing was changed; \
                     if this cluster should own it, run `segue owner STORE --set {cluster}`"
                )));
            }
            (Some(owner), None) => {
                return Err(refusal(format!(
                    "it belongs to the cluster {owner}, and this writer does not know its own"
                )));
            }
        }
        Ok(())
    }

    /// Fails unless the topic takes a new segment. `encrypts` is `None` if the writer has no setting for that.
    pub(super) fn admit(&mut self, encrypts: Option<bool>) -> Result<()> {
        if self.deleted_at.is_some() {
            return Err(refusal("it was deleted".to_owned()));
        }
        if self.encrypted && encrypts.is_none() {
            return Err(refusal(
                "it is encrypted, and this writer would add clear text; give it the key to encrypt \
                 with, or turn encryption off explicitly (rsm.config.encryption.enabled=false, or \
                 --clear-text)"
                    .to_owned(),
            ));
        }
        self.encrypted |= encrypts == Some(true);
        Ok(())
    }
}

pub(crate) fn refuse_read_only(cluster: Option<&str>) -> Result<()> {
    match cluster.filter(|id| id.starts_with(READ_ONLY)) {
        Some(id) => Err(refusal(format!(
            "the cluster {id} comes from a read-only restore, and never changes a bucket"
        ))),
        None => Ok(()),
    }
}

fn refusal(message: String) -> Error {
    Error::new(ErrorKind::Conflict, message)
}

/// The owner records of a bucket.
pub(crate) struct Owners {
    client: Client,
    /// Each with when it was asked for.
    known: Mutex<HashMap<TopicKey, (Instant, Owner)>>,
    /// For topics that this process has looked into: whether their segments were encrypted.
    surveyed: Mutex<HashMap<TopicKey, Arc<OnceCell<bool>>>>,
}

impl Owners {
    pub(super) fn new(client: Client) -> Self {
        Self {
            client,
            known: Mutex::default(),
            surveyed: Mutex::default(),
        }
    }

    /// What `survey` finds of a topic's encryption. It runs once, since any writer from 0.3 on tells the owner record.
    pub(crate) async fn surveyed(
        &self,
        topic: &TopicKey,
        survey: BoxFuture<'_, Result<bool>>,
    ) -> Result<bool> {
        let once = self
            .surveyed
            .lock()
            .entry(topic.clone())
            .or_default()
            .clone();
        once.get_or_try_init(|| survey).await.copied()
    }

    /// The record in force. It takes one listing, and a read only if it has changed.
    pub(crate) async fn get(&self, topic: &TopicKey) -> Result<Owner> {
        let asked = Instant::now();
        let newest = self.generations(topic).await?.into_iter().max();
        self.load(topic, newest.unwrap_or(0), asked).await
    }

    /// Stores what `change` makes of the record in force, unless that is the same. An answer that is younger than
    /// `max_age` is enough to tell that it is.
    pub(crate) async fn update(
        &self,
        topic: &TopicKey,
        max_age: Duration,
        change: impl Fn(&mut Owner) -> Result<()>,
    ) -> Result<Owner> {
        let changed = |mut owner: Owner| change(&mut owner).map(|()| owner);
        let known = self.known.lock().get(topic).cloned();
        if let Some((_, owner)) = known.filter(|(asked, _)| asked.elapsed() < max_age)
            && changed(owner.clone()).is_ok_and(|new| new == owner)
        {
            return Ok(owner);
        }
        for _ in 0..RACES {
            let old = self.get(topic).await?;
            let new = changed(old.clone()).map_err(|error| {
                counter!(metrics::REFUSED_WRITES).increment(1);
                error.context(format_args!("the topic {}", topic.name))
            })?;
            if new == old {
                return Ok(new);
            }
            self.supersede(topic, new).await?;
        }
        let message = format!("the owner record of {} keeps changing", topic.name);
        Err(Error::new(ErrorKind::NotReady, message))
    }

    /// Creates the generation after that of `owner`, unless another writer has.
    pub(crate) async fn supersede(&self, topic: &TopicKey, mut owner: Owner) -> Result<()> {
        owner.generation += 1;
        let path = self.client.path(&key(topic, owner.generation))?;
        self.client.create(&path, sealed::seal(&owner)?).await
    }

    /// Every generation that the topic has had, oldest first, with an error for each that cannot be read.
    pub(crate) async fn history(&self, topic: &TopicKey) -> Result<Vec<(u64, Result<Owner>)>> {
        let mut history = Vec::new();
        for generation in self.generations(topic).await? {
            match self.read(topic, generation).await {
                Err(error) if !error.is_undecodable() => return Err(error),
                read => history.push((generation, read)),
            }
        }
        Ok(history)
    }

    /// The record in force of each topic that has one and is `wanted`, or why that cannot be read.
    pub(crate) async fn all(
        &self,
        wanted: impl Fn(&TopicKey) -> bool,
    ) -> Result<BTreeMap<TopicKey, Result<Owner>>> {
        let asked = Instant::now();
        let listed = self.client.list(FOLDER, None).collect().await?;
        let keys = listed.iter().filter_map(|object| parse(&object.key));
        let newest = BTreeMap::from_iter(keys.filter(|(topic, _)| wanted(topic)));
        let load = |(topic, generation)| async move {
            match self.load(&topic, generation, asked).await {
                Err(error) if !error.is_undecodable() => Err(error),
                owner => Ok((topic, owner)),
            }
        };
        let loads = stream::iter(newest).map(load).buffered(BULK_READS);
        loads.try_collect().await
    }

    async fn generations(&self, topic: &TopicKey) -> Result<Vec<u64>> {
        let folder = format!("{FOLDER}/{}", layout::topic_folder(topic));
        let listed = self.client.list(&folder, None).collect().await?;
        let keys = listed.iter().filter_map(|object| parse(&object.key));
        Ok(keys.map(|(_, generation)| generation).collect())
    }

    async fn load(&self, topic: &TopicKey, generation: u64, asked: Instant) -> Result<Owner> {
        let known = self.known.lock().get(topic).cloned();
        let owner = match known {
            Some((_, owner)) if owner.generation == generation => owner,
            _ if generation == 0 => Owner::default(),
            _ => self.read(topic, generation).await?,
        };
        let entry = (asked, owner.clone());
        self.known.lock().insert(topic.clone(), entry);
        Ok(owner)
    }

    fn read<'a>(&'a self, topic: &'a TopicKey, generation: u64) -> BoxFuture<'a, Result<Owner>> {
        Box::pin(async move {
            let path = self.client.path(&key(topic, generation))?;
            let read = sealed::read(&self.client, &path, limits::STATE_RECORD_BYTES).await;
            let owner = read.and_then(|owner: Owner| {
                let misplaced = || Error::corrupt("it contradicts its key");
                (owner.generation == generation)
                    .then_some(owner)
                    .ok_or_else(misplaced)
            });
            owner.map_err(|error| error.context(format_args!("the owner record {path}")))
        })
    }
}

/// Keys sort by generation.
fn key(topic: &TopicKey, generation: u64) -> String {
    format!("{FOLDER}/{}/{generation:010}", layout::topic_folder(topic))
}

fn parse(key: &str) -> Option<(TopicKey, u64)> {
    let (folder, generation) = key.strip_prefix(FOLDER)?.get(1..)?.split_once('/')?;
    let found = (layout::parse_topic(folder)?, generation.parse().ok()?);
    (self::key(&found.0, found.1) == key).then_some(found)
}
