//! Keeps the number of a backup's objects small, and deletes the cuts and metadata that the window has passed.
//!
//! Each broker tidies its own journal. The running broker with the lowest id also tidies the journals that have ended. All
//! is decided from listings, so it does not matter who did what before.

use std::sync::Arc;

use tokio::time::sleep;

use super::horizon::Horizon;
use super::merge::Merger;
use super::{BrokerBackup, duration};
use crate::Result;
use crate::backup::cut::LogState;
use crate::backup::journal::{Journal, JournalObject, Kind};
use crate::backup::metadata::Metadata;
use crate::backup::point::Point;
use crate::backup::{Backup, owner_key};
use crate::log::{BrokerLog, Depth};
use crate::storage::{LEASE, Owner, TopicKey};

pub(super) async fn run(shared: Arc<BrokerBackup>) -> Result<()> {
    let mut tidy = Tidy {
        merger: Merger::new(shared.clone()),
        surveyed: 0,
        shared,
    };
    loop {
        sleep(duration(tidy.shared.window.merge_interval())).await;
        let written = tidy.shared.progress.lock().journal.clone();
        if let Some((own, now)) = written
            && let Err(error) = tidy.round(own, now).await
        {
            tracing::warn!(%error, "the backup was not tidied");
        }
    }
}

struct Tidy {
    shared: Arc<BrokerBackup>,
    merger: Merger,
    /// When the horizon was last worked out.
    surveyed: i64,
}

/// A journal that no broker writes any more.
struct Ended {
    journal: Journal,
    /// Whether no time within the window has any of its cuts.
    is_passed: bool,
}

impl Tidy {
    /// `now` is the time of the last cut, so the window stands still while the backup does.
    async fn round(&mut self, own: Journal, now: i64) -> Result<()> {
        let mut ended = Vec::new();
        if now - self.surveyed >= self.shared.window.expiry_interval() {
            ended = self.survey(&own, now).await?;
            self.merger.forget();
            self.surveyed = now;
        }
        let own = own.listed().await?;
        let horizon = self.shared.horizon.lock().clone();
        let time = horizon.as_ref().map_or(0, |horizon| horizon.time);
        let packs = move_cuts(&own, false, time).await?;
        let mut adopted = Vec::new();
        for Ended { journal, is_passed } in &ended {
            adopted
                .extend(move_cuts(journal, true, if *is_passed { i64::MAX } else { time }).await?);
        }
        self.merger.merge(&own, packs, adopted, now).await?;
        if let Some(horizon) = horizon {
            self.expire(&own, &own, false, &horizon).await?;
            for Ended { journal, is_passed } in &ended {
                self.expire(&own, journal, *is_passed, &horizon).await?;
            }
        }
        Ok(())
    }

    /// Works out the horizon. Returns the other journals that are this broker's to tidy.
    async fn survey(&self, own: &Journal, now: i64) -> Result<Vec<Ended>> {
        let window = self.shared.window;
        let bucket = &own.bucket;
        let time = now - window.retention();
        let journals = Journal::all(bucket, own.backup).await?;
        let is_running = |journal: &Journal| journal.ended() > now - 2 * window.merge_interval();
        let mut horizon = None;
        let mut deciding = Vec::new();
        // Unreadable cuts are safe to ignore only if every log has a recent state from another cut.
        let is_whole = |point: &Point| {
            let is_recent =
                |log: &LogState| log.as_of >= Some(point.time - window.merge_interval());
            point
                .problems
                .iter()
                .for_each(|error| tracing::warn!(%error, "cuts of the backup cannot be read"));
            point.problems.is_empty() || point.logs.values().all(is_recent)
        };
        if let Some(then) = Point::load(journals.clone(), time).await?.filter(is_whole)
            && let Some(latest) = Point::load(journals.clone(), i64::MAX)
                .await?
                .filter(is_whole)
        {
            let before = then.metadata().await?;
            let after = latest.metadata().await?;
            let sources = then
                .sources
                .iter()
                .filter(|(p, _)| before.topics.contains_key(&p.topic_id()));
            deciding.extend(
                sources
                    .map(|(_, place)| *place)
                    .chain([then.metadata_source()]),
            );
            horizon = Some(Arc::new(Horizon::new(
                time,
                (&then.logs, &before),
                (&latest.logs, &after),
            )));
        }
        self.shared.horizon.lock().clone_from(&horizon);
        if journals
            .iter()
            .any(|journal| is_running(journal) && (0..own.node).contains(&journal.node))
        {
            return Ok(Vec::new());
        }
        let mut ended = Vec::new();
        for (place, journal) in journals.iter().enumerate() {
            let is_passed =
                horizon.is_some() && journal.ended() <= time && !deciding.contains(&place);
            if !is_running(journal) && journal.folder() != own.folder() {
                ended.push(Ended {
                    journal: journal.clone(),
                    is_passed,
                });
            }
        }
        // Until the window has passed them, the clusters that this one was restored from may be given their topics back.
        if horizon.is_some() {
            for backup in Backup::all(bucket)
                .await?
                .iter()
                .filter(|b| b.id() == own.backup)
            {
                for ancestor in backup.owners().keys().filter(|id| **id != own.backup) {
                    let journals = Journal::all(bucket, *ancestor).await?.into_iter();
                    ended.extend(journals.map(|journal| Ended {
                        journal,
                        is_passed: true,
                    }));
                }
            }
        }
        Ok(ended)
    }

    /// Deletes the cuts and the metadata of `journal` that later ones had replaced before the window.
    async fn expire(
        &self,
        own: &Journal,
        journal: &Journal,
        is_passed: bool,
        horizon: &Horizon,
    ) -> Result<()> {
        // Without its last cuts, those that are still in its packs would count.
        let is_empty = is_passed && !journal.objects.iter().any(JournalObject::has_batches);
        let base = journal
            .bases()
            .into_iter()
            .rfind(|base| is_passed || *base <= horizon.time);
        let is_replaced = |cuts: &&JournalObject| {
            is_empty
                || Some(cuts.base) < base
                || journal
                    .moved(cuts.base)
                    .is_some_and(|last| last.time > cuts.time)
        };
        let mut keys = Vec::from_iter(journal.of(Kind::Cuts).filter(is_replaced));
        let in_force = journal
            .of(Kind::Metadata)
            .rfind(|metadata| Some(metadata.time) <= base);
        for metadata in journal.of(Kind::Metadata) {
            if is_empty || in_force.is_some_and(|newer| newer.time > metadata.time) {
                match Metadata::read(&own.bucket, metadata).await {
                    Err(error) if error.is_undecodable() || error.is_missing_key() => {
                        tracing::warn!(%error, "deleted topics that only this names stay in the bucket");
                    }
                    old => self.note_deleted_topics(journal, &old?, horizon).await?,
                }
                keys.push(metadata);
            }
        }
        if !keys.is_empty() {
            self.shared
                .context
                .claim(&owner_key(own.backup), LEASE)
                .await?;
        }
        let keys = Vec::from_iter(keys.into_iter().map(|object| object.listed.key.clone()));
        own.bucket.delete_keys(keys).await
    }

    /// Kafka tells its plugin nothing of a deleted topic that it did not tier. That the cluster once had it, and has it no
    /// more, is proof enough. Marked as deleted, it is cleared like any other.
    async fn note_deleted_topics(
        &self,
        journal: &Journal,
        old: &Metadata,
        horizon: &Horizon,
    ) -> Result<()> {
        let context = &self.shared.context;
        let bucket = &journal.bucket;
        // A topic that a restore left behind still belongs to the lost cluster.
        let owners = bucket.owners().history(&owner_key(journal.backup)).await?;
        let clusters = Vec::from_iter(
            owners
                .into_iter()
                .filter_map(|(_, owner)| Some(owner.ok()?.cluster_id)),
        );
        for (&id, topic) in old.topics.iter().filter(|(id, _)| horizon.has_passed(**id)) {
            let topic = TopicKey {
                name: topic.name.as_str().into(),
                id,
            };
            let partitions = bucket.partitions_of(&topic).await?;
            let mut is_archive = false;
            for partition in &partitions {
                let stored = context
                    .segue
                    .unloaded_log(partition.clone())
                    .fresh_snapshot(Depth::WHOLE)
                    .await?;
                is_archive |= BrokerLog::is_archive(&stored);
            }
            let mark = |owner: &mut Owner| {
                if clusters.contains(&owner.cluster_id) && !is_archive {
                    owner.deleted_at.get_or_insert(horizon.time);
                }
                Ok(())
            };
            if !partitions.is_empty() {
                bucket.owners().update(&topic, LEASE, mark).await?;
            }
        }
        Ok(())
    }
}

/// Moves the cuts out of the packs of each base that has ended, unless they had been replaced by `passed`. Returns the
/// packs that then have no cut of their own to keep.
async fn move_cuts(journal: &Journal, has_ended: bool, passed: i64) -> Result<Vec<JournalObject>> {
    let bases = journal.bases();
    let mut free = Vec::from_iter(journal.of(Kind::Merged).cloned());
    for (place, &base) in bases.iter().enumerate() {
        let next = bases
            .get(place + 1)
            .copied()
            .or(has_ended.then_some(i64::MAX));
        let packs = Vec::from_iter(
            journal
                .of(Kind::Pack)
                .filter(|pack| pack.base == base)
                .cloned(),
        );
        let Some((next, last)) = next.zip(packs.last()) else {
            continue;
        };
        if next > passed
            && journal
                .moved(base)
                .is_none_or(|moved| moved.time < last.time)
        {
            let chain = journal.chain(base, i64::MAX).await?;
            if let Some(error) = &chain.problem {
                tracing::warn!(%error, "the times after that cannot be restored, up to the next base cut");
            }
            // One that a silent broker is still sending may join up with those that follow it.
            let moved = chain
                .cuts
                .last()
                .map(|cut| cut.time)
                .filter(|_| next == i64::MAX);
            if journal
                .moved(base)
                .is_none_or(|moved| chain.cuts.last().is_some_and(|cut| cut.time > moved.time))
            {
                journal.put_cuts(chain.cuts).await?;
            }
            free.extend(
                packs
                    .into_iter()
                    .filter(|pack| next < i64::MAX || Some(pack.time) <= moved),
            );
        } else {
            free.extend(packs);
        }
    }
    Ok(free)
}
