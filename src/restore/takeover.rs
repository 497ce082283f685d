//! Takes a restore's topics over, so that the old cluster can neither add to them nor delete from them.
//!
//! The new cluster's id depends on what the bucket holds, so the bucket is read before the claim. It is listed
//! again afterwards, and the plan stands only if nothing has changed.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use super::READS_AT_ONCE;
use super::chain::is_tiered_without_record;
use super::origin::Origin;
use super::partition::Adopted;
use crate::backup::cut::{self, Cut, LogState, LogStates};
use crate::backup::journal::{Journal, RESTORE};
use crate::backup::{Backup, owner_key};
use crate::format::{EpochHistory, Uuid};
use crate::log::snapshot::{Key, Snapshot};
use crate::log::{BrokerLog, Depth, RemoteLog};
use crate::storage::{Bucket, Heartbeats, Heir, LEASE, Owner, TopicKey};
use crate::{Error, ErrorKind, Result, time};

/// A cluster has stopped once it has missed two heartbeats, and half of the time to a third has passed.
const SILENCE: Duration = Duration::from_secs(Heartbeats::INTERVAL.as_secs() * 5 / 2);

const POLL: Duration = Duration::from_secs(2);

/// A partition as the plan saw it.
#[derive(Debug, Clone)]
pub(super) struct Seen {
    log: RemoteLog,
    digest: u64,
    /// When a plugin that has no heartbeat last tiered a segment.
    tiered: Option<i64>,
    is_stored: bool,
}

impl Seen {
    pub(super) fn of(log: &RemoteLog, snapshot: &Snapshot) -> Self {
        let mut digest = DefaultHasher::new();
        let contents = &snapshot.contents;
        snapshot
            .segments()
            .for_each(|s| Key::of(s).hash(&mut digest));
        snapshot.offsets().hash(&mut digest);
        let last = contents.head().map(|(_, last)| last);
        let last = last.filter(|last| is_tiered_without_record(last));
        Self {
            log: log.clone(),
            digest: digest.finish(),
            tiered: last.map(|last| last.event_timestamp()),
            is_stored: contents.len() > 0,
        }
    }
}

#[derive(Debug)]
pub(super) struct Takeover {
    bucket: Bucket,
    /// Whether to go ahead even if the old cluster is running.
    is_forced: bool,
    /// Each with its partitions, and the history of each. Its latest epoch is the new cluster's first.
    topics: BTreeMap<TopicKey, Vec<(Seen, EpochHistory)>>,
    /// Those of which Kafka is to serve any segment.
    served: BTreeSet<TopicKey>,
}

impl Takeover {
    pub(super) fn new(bucket: &Bucket, adopted: &[Adopted], is_forced: bool) -> Self {
        let mut topics = BTreeMap::<_, Vec<_>>::new();
        for adopted in adopted {
            let partitions = topics.entry(TopicKey::of(&adopted.report.partition));
            let partition = (adopted.seen.clone(), adopted.folder.history.clone());
            partitions.or_default().push(partition);
        }
        let served = adopted.iter().filter(|adopted| adopted.report.segments > 0);
        Self {
            served: served
                .map(|adopted| TopicKey::of(&adopted.report.partition))
                .collect(),
            bucket: bucket.clone(),
            is_forced,
            topics,
        }
    }

    /// Fails if another cluster is still writing the topics. Returns whether any of those has an owner record.
    pub(super) async fn await_stop(
        &self,
        cluster_id: &str,
        origin: Option<&Origin>,
    ) -> Result<bool> {
        let owners = self.bucket.owners();
        let known = owners.all(|topic| self.topics.contains_key(topic)).await?;
        // `None` is a cluster that has left no record.
        let mut others = Vec::new();
        for (topic, partitions) in &self.topics {
            let owner = known.get(topic).cloned().transpose()?;
            match owner.and_then(|owner| owner.cluster_id) {
                Some(id) if id == cluster_id => {}
                None if partitions.iter().all(|(seen, _)| !seen.is_stored) => {}
                other => others.extend((!others.contains(&other)).then_some(other)),
            }
        }
        let lost = origin
            .and_then(|origin| origin.backup.cluster_id())
            .filter(|id| *id != cluster_id);
        others.extend(lost.map(|id| Some(id.to_owned())));
        if !others.is_empty() && !self.is_forced {
            self.await_silence(&others).await?;
        }
        Ok(others.iter().any(Option::is_some))
    }

    /// Makes the new cluster the owner. If the topics `had_owner`, it waits until that one has noticed.
    pub(super) async fn claim(
        &self,
        cluster_id: &str,
        origin: Option<&Origin>,
        backup_id: Uuid,
        had_owner: bool,
    ) -> Result<()> {
        let owners = self.bucket.owners();
        if let Some(origin) = origin {
            self.inherit(cluster_id, origin, backup_id).await?;
        }
        let claim = |(topic, partitions): (_, &Vec<(Seen, EpochHistory)>)| {
            let epochs = partitions.iter().filter_map(|(s, history)| {
                Some((s.log.partition().partition(), history.latest_epoch()?))
            });
            let epochs = BTreeMap::from_iter(epochs);
            let downloaded = !self.served.contains(topic);
            owners.update(topic, LEASE, move |owner: &mut Owner| {
                if owner.deleted_at.is_some() && origin.is_none() {
                    return Err(changed());
                }
                (owner.deleted_at, owner.kept_until) = (None, None);
                owner.give_to(cluster_id);
                owner.downloaded = downloaded;
                (owner.restored_epochs, owner.pending) = (epochs.clone(), false);
                Ok(())
            })
        };
        let claims = stream::iter(Vec::from_iter(self.topics.iter().map(claim)));
        let claims = claims.buffer_unordered(READS_AT_ONCE);
        claims.map_ok(drop).try_collect::<()>().await?;
        // A cluster that has left no record has never asked who the owner is.
        if had_owner {
            sleep(2 * LEASE).await;
        }
        if self.has_changed().await? {
            return Err(changed());
        }
        match origin {
            Some(origin) => self.branch_off(origin, backup_id).await,
            None => Ok(()),
        }
    }

    /// Makes the new cluster's backup the heir of the old one's.
    async fn inherit(&self, cluster_id: &str, origin: &Origin, backup: Uuid) -> Result<()> {
        let owners = self.bucket.owners();
        let old = origin.backup.id();
        let was_encrypted = origin.backup.owners().values().any(|owner| owner.encrypted);
        let last_cut = origin.newest.time;
        for (id, heir) in [(backup, None), (old, Some(Heir { backup, last_cut }))] {
            let claim = |owner: &mut Owner| {
                owner.give_to(cluster_id);
                owner.encrypted |= was_encrypted;
                (owner.heir, owner.pending) = (heir.filter(|_| id != backup), false);
                Ok(())
            };
            owners.update(&owner_key(id), LEASE, claim).await?;
        }
        Ok(())
    }

    /// Records where the new cluster's logs leave the old ones: in its backup, for its brokers to go on from, and for readers of
    /// the segments.
    async fn branch_off(&self, origin: &Origin, backup: Uuid) -> Result<()> {
        let all = Backup::all(&self.bucket).await?;
        let own = all
            .iter()
            .find(|own| own.id() == backup)
            .ok_or_else(changed)?;
        // A cut that was under way may have landed since.
        let point = own.point(origin.until.unwrap_or(i64::MAX)).await?;
        if point.is_none_or(|point| {
            (point.time, point.logs) != (origin.point.time, origin.point.logs.clone())
        }) {
            return Err(changed());
        }
        let time = origin.point.time;
        let mut logs = LogStates::new();
        for (seen, history) in self.topics.values().flatten() {
            let log = LogState {
                offsets: history.start().unwrap_or(0)..history.latest_start().unwrap_or(0),
                history: history.clone(),
                ..LogState::default()
            };
            logs.insert(seen.log.partition().clone(), log);
        }
        let rows = cut::rows(&LogStates::new(), &logs);
        let first = Cut {
            time,
            rows,
            ..Cut::default()
        };
        Journal::new(&self.bucket, backup, RESTORE, time)
            .put_cuts(vec![first])
            .await?;

        let stored = self
            .topics
            .values()
            .flatten()
            .filter(|(seen, _)| seen.is_stored);
        let rewind = |(seen, history): (Seen, EpochHistory)| async move {
            BrokerLog::rewind(&self.bucket, &seen.log.known_snapshot().await?, &history).await
        };
        let rewinds = stream::iter(Vec::from_iter(stored.cloned())).map(rewind);
        rewinds.buffer_unordered(READS_AT_ONCE).try_collect().await
    }

    /// Fails as soon as one of `clusters` shows that it is running.
    async fn await_silence(&self, clusters: &[Option<String>]) -> Result<()> {
        let last_beat = || async {
            let heartbeats = Heartbeats::list(&self.bucket).await?;
            let beats = clusters.iter().map(|id| heartbeats.last(id.as_deref()));
            Ok::<_, Error>(beats.max().flatten())
        };
        let beat = last_beat().await?;
        let mut wait = Duration::ZERO;
        let left = |then: SystemTime, now: SystemTime| {
            SILENCE.saturating_sub(now.duration_since(then).unwrap_or_default())
        };
        if let Some(beat) = beat {
            wait = left(beat, Heartbeats::now(&self.bucket).await?);
        }
        if let Some(tiered) = self.seen().filter_map(|seen| seen.tiered).max() {
            let age = time::now().saturating_sub(tiered).max(0).unsigned_abs();
            wait = wait.max(SILENCE.saturating_sub(Duration::from_millis(age)));
        }
        if wait.is_zero() {
            return Ok(());
        }
        tracing::warn!(
            "the bucket was written a moment ago; waiting {} s to be sure that the old cluster has stopped",
            wait.as_secs()
        );
        let until = Instant::now() + wait;
        let mut is_running = false;
        while !is_running && Instant::now() < until {
            sleep(POLL).await;
            is_running = last_beat().await? != beat;
        }
        if !is_running && !self.has_changed().await? {
            return Ok(());
        }
        let message = "a cluster is still writing these topics, and a restore would stop its tiering; \
                       restore with --read-only for a drill, or with --take-over to replace it";
        Err(Error::new(ErrorKind::Conflict, message).context(&self.bucket))
    }

    fn seen(&self) -> impl Iterator<Item = &Seen> {
        self.topics.values().flatten().map(|(seen, _)| seen)
    }

    async fn has_changed(&self) -> Result<bool> {
        let check = |seen: Seen| async move {
            let now = seen.log.fresh_snapshot(Depth::WHOLE).await?;
            Ok(Seen::of(&seen.log, &now).digest != seen.digest)
        };
        let checks = stream::iter(Vec::from_iter(self.seen().cloned())).map(check);
        checks
            .buffer_unordered(READS_AT_ONCE)
            .try_any(std::future::ready)
            .await
    }
}

fn changed() -> Error {
    let message = "the bucket changed while it was read; plan the restore again";
    Error::new(ErrorKind::NotReady, message)
}
