//! A Kafka cluster's continuous backup: what it holds, which times it can be [restored](crate::restore) to, and whether
//! it is sound. The brokers' [plugin](crate::plugin) writes it.
//!
//! A partition's records are in its segments, whether Kafka tiered them or the backup did, and the newest are in *packs*.
//! About once a second each broker stores one pack, with the new batches of all the partitions that it leads, and a *cut*:
//! where each of those logs starts and ends, and under which epochs. A cut names only bytes that are stored.
//!
//! ```text
//! backup/<id>/<node>_<time>/     a journal: what one run of a broker has stored
//!     <time>_<base>.pack         a cut, and the batches that it adds
//!     <time>_<base>.cuts         the cuts of about a minute, moved out of their packs
//!     <time>_<number>.merged     what is still needed of several packs
//!     <time>_0.metadata          the cluster's topics, settings, ACLs, quotas and users
//! ```
//!
//! The cluster at a time is the last cut of each journal by then. Where two name one partition, the later leader's holds.
//! Records are found by offset and epoch, so it does not matter which broker stored them.

pub(crate) mod cut;
pub(crate) mod journal;
pub(crate) mod metadata;
pub(crate) mod pack;
pub(crate) mod point;
pub(crate) mod source;
pub(crate) mod spool;
mod verify;
pub(crate) mod window;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use futures::future::try_join_all;

use self::journal::Journal;
use self::point::Point;
pub use self::verify::BackupCheck;
use crate::format::Uuid;
use crate::storage::{Bucket, Owner, TopicIdPartition, TopicKey};
use crate::{Error, ErrorKind, Result};

/// Kafka's topic for the metadata of tiered segments. A backup has its id, which a cluster that is formatted again does
/// not keep, as it may its cluster id. The topic's owner record is the backup's.
pub(crate) const REMOTE_LOG_METADATA: &str = "__remote_log_metadata";

/// Kafka's topic for the progress of share groups, which is not backed up.
pub(crate) const SHARE_GROUP_STATE: &str = "__share_group_state";

/// Their records are not backed up. A restore makes the first afresh, and has no share groups.
pub(crate) const LEFT_OUT: [&str; 2] = [REMOTE_LOG_METADATA, SHARE_GROUP_STATE];

/// The backup of one cluster, with those of the clusters that it was restored from.
#[derive(Debug, Clone)]
pub struct Backup {
    bucket: Bucket,
    id: Uuid,
    /// Its own, and those of its ancestors.
    owners: BTreeMap<Uuid, Owner>,
}

/// What can be restored from a backup. Times are in milliseconds since the Unix epoch.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct BackupStatus {
    /// From the oldest time that can be restored to the newest.
    pub window: RangeInclusive<i64>,
    /// Each broker that has written, by node id.
    pub brokers: Vec<BrokerStatus>,
    /// The latest offsets that a broker deleted before they were backed up.
    pub missed: Vec<(TopicIdPartition, Range<i64>)>,
    /// An error for each object that cannot be read.
    pub problems: Vec<Error>,
}

/// How far one broker has come.
#[derive(Debug, Clone, serde::Serialize)]
#[non_exhaustive]
pub struct BrokerStatus {
    /// Its id.
    pub node_id: i32,
    /// When it last wrote. An idle broker does so every 30 s.
    pub last_cut: i64,
    /// All that its partitions had by this time is backed up.
    pub complete_to: i64,
}

pub(crate) fn owner_key(id: Uuid) -> TopicKey {
    let name = REMOTE_LOG_METADATA.into();
    TopicKey { name, id }
}

impl Backup {
    /// The backups in a bucket. There are several only if clusters share its prefix.
    pub async fn all(bucket: &Bucket) -> Result<Vec<Self>> {
        let is_backups = |topic: &TopicKey| *topic.name == *REMOTE_LOG_METADATA;
        let mut owners = BTreeMap::new();
        for (topic, owner) in bucket.owners().all(is_backups).await? {
            owners.insert(topic.id, owner?);
        }
        let mut all = BTreeMap::<Uuid, BTreeMap<Uuid, Owner>>::new();
        for (&id, owner) in &owners {
            let heirs = std::iter::successors(Some(id), |id| Some(owners.get(id)?.heir?.backup));
            let last = heirs.take(owners.len() + 1).last().unwrap_or(id);
            all.entry(last).or_default().insert(id, owner.clone());
        }
        let backup = |(id, owners)| Self {
            bucket: bucket.clone(),
            id,
            owners,
        };
        Ok(all.into_iter().map(backup).collect())
    }

    /// Tells it from the other backups in its bucket.
    pub fn id(&self) -> Uuid {
        self.id
    }

    /// The cluster that writes it.
    pub fn cluster_id(&self) -> Option<&str> {
        self.owners.get(&self.id)?.cluster_id.as_deref()
    }

    /// `None` if no broker has written a cut yet.
    pub async fn status(&self) -> Result<Option<BackupStatus>> {
        let Some(point) = self.newest().await? else {
            return Ok(None);
        };
        let mut brokers = BTreeMap::new();
        let mut missed = Vec::new();
        for (node_id, cut) in &point.cuts {
            let broker = BrokerStatus {
                node_id: *node_id,
                last_cut: cut.time,
                complete_to: cut.complete_to,
            };
            brokers.insert(*node_id, broker);
            missed.extend(
                cut.missed
                    .iter()
                    .map(|m| (m.partition.clone(), m.offsets.clone())),
            );
        }
        Ok(Some(BackupStatus {
            window: point.window(),
            brokers: brokers.into_values().collect(),
            missed,
            problems: point.problems,
        }))
    }

    pub(crate) fn owners(&self) -> &BTreeMap<Uuid, Owner> {
        &self.owners
    }

    /// Its own and its ancestors'.
    pub(crate) async fn journals(&self) -> Result<Vec<Journal>> {
        let lists = self.owners.keys().map(|id| Journal::all(&self.bucket, *id));
        Ok(try_join_all(lists).await?.concat())
    }

    /// The cluster at its last cut.
    pub(crate) async fn newest(&self) -> Result<Option<Point>> {
        self.point(i64::MAX).await
    }

    /// The cluster at the last cut by `until`. It is an ancestor, if that was the one running then.
    pub(crate) async fn point(&self, until: i64) -> Result<Option<Point>> {
        relisting(|| async {
            let journals = self.journals().await?;
            let mut points = Vec::new();
            for (id, owner) in &self.owners {
                let own = Vec::from_iter(journals.iter().filter(|j| j.backup == *id).cloned());
                let until = owner.heir.map_or(until, |heir| heir.last_cut.min(until));
                points.extend(Point::load(own, until).await?);
            }
            let first = points.iter().map(|point| point.first).min().unwrap_or(0);
            // A cluster deletes nothing, of its ancestors either, until it has run for a whole window.
            let moved = points.iter().filter(|point| point.earliest > point.first);
            let earliest = moved.fold(first, |at, point| at.max(point.earliest));
            let newest = points.into_iter().max_by_key(|point| point.time);
            Ok(newest.map(|mut point| {
                point.earliest = earliest;
                point
            }))
        })
        .await
    }
}

/// Runs `read`, which begins with a listing, again if a broker has deleted an object of that. It gives up on one that is
/// listed twice and absent twice.
pub(crate) async fn relisting<T, F>(read: impl Fn() -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let mut absent = BTreeSet::new();
    loop {
        match read().await {
            Err(error)
                if error.kind() == ErrorKind::NotFound && absent.insert(error.to_string()) => {}
            outcome => return outcome,
        }
    }
}

/// Feeds `data` to the parsers of a backup.
#[cfg(fuzzing)]
pub(crate) fn fuzz(data: &[u8]) {
    let _ = metadata::Metadata::default().apply(data, 0, true);
    let _ = serde_json::from_slice::<pack::Head>(data);
}
