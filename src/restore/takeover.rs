//! Takes a restore's topics over, so that the old cluster can neither add to them nor delete from them.
//!
//! The new cluster's id depends on what the bucket holds, so the bucket is read before the claim. It is listed
//! again afterwards, and the plan stands only if nothing has changed.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, SystemTime};

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use super::READS_AT_ONCE;
use super::partition::Adopted;
use crate::log::snapshot::{Key, Snapshot};
use crate::log::{Depth, RemoteLog};
use crate::storage::{Bucket, Heartbeats, LEASE, Owner, TopicKey};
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
        let (mut digest, contents) = (DefaultHasher::new(), &snapshot.contents);
        snapshot
            .segments()
            .for_each(|s| Key::of(s).hash(&mut digest));
        snapshot.offsets().hash(&mut digest);
        let last = contents.head().map(|(_, last)| last);
        let last = last.filter(|last| last.broker_id() != -1 && !last.packing().is_checked);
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
    /// Each with its partitions, and the first leader epoch of the new cluster's in each.
    topics: BTreeMap<TopicKey, Vec<(Seen, i32)>>,
}

impl Takeover {
    pub(super) fn new(bucket: &Bucket, adopted: &[Adopted], is_forced: bool) -> Self {
        let mut topics = BTreeMap::<_, Vec<_>>::new();
        for adopted in adopted {
            let partitions = topics.entry(TopicKey::of(&adopted.report.partition));
            let partition = (adopted.seen.clone(), adopted.leader_epoch - 1);
            partitions.or_default().push(partition);
        }
        Self {
            bucket: bucket.clone(),
            is_forced,
            topics,
        }
    }

    pub(super) async fn run(&self, cluster_id: &str) -> Result<()> {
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
        if !others.is_empty() && !self.is_forced {
            self.await_silence(&others).await?;
        }
        let claim = |(topic, partitions): (_, &Vec<(Seen, i32)>)| {
            let epochs = partitions
                .iter()
                .map(|(s, epoch)| (s.log.partition().partition(), *epoch));
            let epochs = BTreeMap::from_iter(epochs);
            owners.update(topic, LEASE, move |owner: &mut Owner| {
                if owner.deleted_at.is_some() {
                    return Err(changed());
                }
                owner.cluster_id = Some(cluster_id.to_owned());
                (owner.restored_epochs, owner.pending) = (epochs.clone(), false);
                Ok(())
            })
        };
        let claims = stream::iter(Vec::from_iter(self.topics.iter().map(claim)));
        let claims = claims.buffer_unordered(READS_AT_ONCE);
        claims.map_ok(drop).try_collect::<()>().await?;
        // A cluster that has left no record has never asked who the owner is.
        if others.iter().any(Option::is_some) {
            sleep(2 * LEASE).await;
        }
        if self.has_changed().await? {
            return Err(changed());
        }
        Ok(())
    }

    /// Fails as soon as one of `clusters` shows that it is running.
    async fn await_silence(&self, clusters: &[Option<String>]) -> Result<()> {
        let last_beat = || async {
            let heartbeats = Heartbeats::list(&self.bucket).await?;
            let beats = clusters.iter().map(|id| heartbeats.last(id.as_deref()));
            Ok::<_, Error>(beats.max().flatten())
        };
        let (beat, mut wait) = (last_beat().await?, Duration::ZERO);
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
