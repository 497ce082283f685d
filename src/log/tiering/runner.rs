//! Makes every change that a plan calls for, other than the uploads themselves, and is the one fence.
//!
//! A writer whose history is older than the bucket's records nothing and deletes nothing. One that is deposed
//! after it has listed the bucket cannot be stopped, but what it records counts only for its own branch, and
//! what it deletes was decided before any later leader's objects existed: no segment's key is written twice.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};

use super::Inventory;
use super::branch::Branch;
use crate::log::snapshot::{Contents, Key, PartitionRecord};
use crate::log::verify::damaged_bookkeeping;
use crate::log::{Depth, RemoteLog, StoredCatalog};
use crate::storage::{
    Bounds, Bucket, LEASE, Mark, Name, Orphan, Owner, RemoteLogSegmentMetadata as Segment,
    SegmentState, TopicIdPartition, TopicKey,
};
use crate::{Error, ErrorKind, Result};

/// Segments that are deleted at once. S3 allows a prefix 3,500 deletes a second, and this makes 1,500.
const DELETES_AT_ONCE: usize = 16;

/// Records that a newer one covers are deleted this many at a time. The newest of them always stays, because
/// a listing is not a snapshot, and can miss both a key that is added and one that is deleted.
const OBSOLETE_RECORDS: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Garbage {
    pub(super) segments: Vec<Segment>,
    /// Segments whose manifests cannot be read.
    pub(super) unreadable: Vec<Key>,
    pub(super) orphans: Vec<Orphan>,
    pub(super) marks: Vec<Mark>,
    /// What must remain of those marks.
    pub(super) new_marks: Vec<Mark>,
}

impl Garbage {
    /// Marks alone are not worth a request.
    pub(super) fn is_empty(&self) -> bool {
        self.segments.is_empty() && self.unreadable.is_empty() && self.orphans.is_empty()
    }
}

pub(super) struct Runner<'a> {
    pub(super) log: &'a RemoteLog,
    pub(super) branch: &'a Branch,
    /// `None` if the catalog is the host's, which has only segments.
    stored: Option<&'a StoredCatalog>,
}

impl<'a> Runner<'a> {
    pub(super) fn new(log: &'a RemoteLog, branch: &'a Branch) -> Self {
        Self {
            log,
            branch,
            stored: log.timeline.catalog.stored(),
        }
    }

    /// Refuses a partition that a broker tiered, unless that is the writer itself: `own_id`. The broker lists
    /// its segments in its own metadata, so it would miss added ones and fail on deleted ones.
    pub(super) fn check_broker(&self, own_id: Option<i32>) -> Result<()> {
        let is_guarded = self.stored.is_some() && !self.log.guards.overrides_broker;
        let is_own = |s: &Segment| !s.is_from_broker() || (own_id.is_some() && s.id().is_digest());
        let mut segments = self.branch.snapshot.segments().take_while(|_| is_guarded);
        let Some(broker) = segments.find(|s| !is_own(s)).map(Segment::broker_id) else {
            return Ok(());
        };
        let message = format!(
            "{} was tiered by broker {broker}, which would not learn of the change; use --force \
             only if no broker uses these segments any more",
            self.log.partition()
        );
        Err(Error::new(ErrorKind::Conflict, message))
    }

    /// Fails if the writer is of a Kafka `cluster`, and another owns the topic. A writer that knows of none must leave a
    /// restored topic alone, since its brokers serve segments that none of them tiered.
    pub(super) fn check_owner(
        &self,
        cluster: Option<String>,
    ) -> impl Future<Output = Result<()>> + use<> {
        let is_guarded = cluster.is_some() || !self.log.guards.overrides_broker;
        let bucket = self
            .stored
            .filter(|_| is_guarded)
            .map(|s| s.bucket().clone());
        let topic = TopicKey::of(self.branch.snapshot.partition());
        let check = move |owner: &mut Owner| match &cluster {
            None if owner.restored_epochs.is_empty() => Ok(()),
            None => {
                let message = "a restored cluster serves it, which would not learn of the change; use --force only \
                               if no broker uses these segments any more";
                Err(Error::new(ErrorKind::Conflict, message))
            }
            Some(cluster) => owner.clone().claim(Some(cluster)),
        };
        async move {
            if let Some(bucket) = bucket {
                bucket.owners().update(&topic, LEASE, check).await?;
            }
            Ok(())
        }
    }

    /// The same, and a topic that has no owner goes to the writer's cluster. With `adds`, the topic must also take
    /// its segments: none in clear text if it has encrypted ones.
    pub(super) async fn claim(&self, local: &Inventory, adds: bool) -> Result<()> {
        let Some(bucket) = self.stored.map(StoredCatalog::bucket) else {
            return Ok(());
        };
        let topic = TopicKey::of(self.branch.snapshot.partition());
        if let Some(cluster) = local.cluster_id.as_deref() {
            let claim = |owner: &mut Owner| owner.claim(Some(cluster));
            bucket.owners().update(&topic, LEASE, claim).await?;
        }
        if adds {
            note_encryption(bucket, &self.branch.snapshot.contents).await?;
            bucket.admit(&topic, LEASE).await?;
        }
        Ok(())
    }

    pub(super) async fn mark(&self, mark: Mark) -> Result<()> {
        let snapshot = &self.branch.snapshot;
        if let Some(stored) = self
            .stored
            .filter(|_| !snapshot.contents.marks.contains(&mark))
        {
            mark.put(stored.bucket(), snapshot.partition()).await?;
            stored.edit(move |contents| _ = contents.marks.insert(mark));
        }
        Ok(())
    }

    /// Stores a partition record, unless it would say nothing new.
    pub(super) async fn record(&self, bounds: Bounds) -> Result<()> {
        let snapshot = &self.branch.snapshot;
        let is_deposed = self.branch.dead_from.is_some();
        let is_blank = bounds.epoch <= 0 && bounds.next_offset == 0 && bounds.deleted_below == 0;
        let Some(stored) = self.stored.filter(|_| !is_blank && !is_deposed) else {
            return Ok(());
        };
        // The segments that fill a hole can tell of epochs that the record lacks.
        let contents = stored.contents(i64::MAX).await?;
        let recorded = contents
            .newest_record()
            .and_then(|r| r.history.as_ref().ok());
        let is_known = [recorded, Some(&self.branch.stored)].contains(&Some(snapshot.history()));
        if contents.covers(bounds) && is_known {
            return Ok(());
        }
        drop(contents);
        let bucket = stored.bucket();
        let partition = snapshot.partition();
        let history = snapshot.history().clone();
        bounds.put(bucket, partition, &history).await?;
        // All that the snapshot's records say of this branch is in the new one.
        let mut obsolete = snapshot.contents.record_keys.clone();
        obsolete.retain(|old| *old != bounds);
        obsolete.sort_unstable_by_key(|old| (old.start, old.head()));
        obsolete.pop();
        if obsolete.len() < OBSOLETE_RECORDS {
            obsolete.clear();
        }
        let keys = Vec::from_iter(obsolete.iter().map(|old| old.key(partition)));
        stored.edit(move |contents| {
            let history = Ok(history.clone());
            contents.add_record(PartitionRecord { bounds, history });
            let keys = &mut contents.record_keys;
            keys.retain(|old| *old != bounds && !obsolete.contains(old));
            keys.push(bounds);
        });
        // A writer may have no right to delete, and they do no harm.
        if let Err(error) = bucket.delete_keys(keys).await {
            tracing::warn!(%partition, %error, "obsolete partition records were not deleted");
        }
        Ok(())
    }

    /// Deletes what the log no longer needs.
    pub(super) async fn clean_up(&self, garbage: &Garbage) -> Result<()> {
        self.delete_all(garbage, false, |_, _| {}).await
    }

    /// Deletes the damaged records that are covered, and writes the damaged parts of the summary again.
    pub(super) async fn repair_bookkeeping(&self) -> Result<()> {
        let Some(stored) = self.stored else {
            return Ok(());
        };
        let damaged =
            damaged_bookkeeping(stored.bucket(), &*stored.contents(i64::MAX).await?).await?;
        if !damaged.is_empty() {
            stored
                .bucket()
                .delete_keys(damaged.into_iter().map(|(key, _)| key).collect::<Vec<_>>())
                .await?;
            self.log.timeline.catalog.refresh(Depth::WHOLE).await?;
            stored.summarise().await;
        }
        Ok(())
    }

    /// Raises the log start to that of `bounds`, and then deletes what lies below it.
    pub(super) async fn expire(
        &self,
        bounds: Bounds,
        garbage: &Garbage,
        progress: impl FnMut(u64, u64) + Send,
    ) -> Result<()> {
        self.branch.require_current()?;
        let mut expired = garbage.segments.iter();
        while let Err(error) = self.record(bounds).await {
            // A full store has no room for the record until something has gone. Until then, a reader there
            // is told of missing data, and the manifest makes the next run expire it again.
            let oldest = expired.next().filter(|_| error.is_out_of_space());
            let oldest = oldest.ok_or(error)?;
            self.delete_content(oldest).await?;
        }
        self.delete_all(garbage, true, progress).await
    }

    async fn delete_all(
        &self,
        garbage: &Garbage,
        is_expired: bool,
        mut progress: impl FnMut(u64, u64) + Send,
    ) -> Result<()> {
        self.branch.require_current()?;
        let at_once = self.stored.map_or(1, |_| DELETES_AT_ONCE);
        let delete = |segment: Segment| async move {
            // Nobody reads below the start, and a manifest that is left shows what there is to finish.
            if is_expired {
                self.delete_content(&segment).await?;
            }
            remove(self.log, &segment).await
        };
        let deletes = stream::iter(garbage.segments.clone()).map(delete);
        let mut deletes = deletes.buffer_unordered(at_once);
        let mut done = 0;
        let total = garbage.segments.len() as u64;
        progress(done, total);
        while deletes.try_next().await?.is_some() {
            done += 1;
            progress(done, total);
        }
        let Some(stored) = self.stored else {
            return Ok(());
        };
        for mark in &garbage.new_marks {
            self.mark(*mark).await?;
        }
        let partition = self.branch.snapshot.partition();
        let names = || garbage.unreadable.iter().map(|key| key.name(partition));
        let mut keys = Vec::from_iter(names().flat_map(|name| name.content_keys()));
        keys.extend(garbage.orphans.iter().map(|o| o.object.key.clone()));
        keys.extend(garbage.marks.iter().map(|mark| mark.key(partition)));
        keys.extend(names().map(|name| name.manifest_key()));
        if !keys.is_empty() {
            stored.bucket().delete_keys(keys.clone()).await?;
            let unreadable = garbage.unreadable.clone();
            let marks = garbage.marks.clone();
            keys.sort_unstable();
            stored.edit(move |contents| {
                unreadable.iter().for_each(|key| contents.remove(*key));
                let is_left = |orphan: &Orphan| keys.binary_search(&orphan.object.key).is_err();
                contents.orphans.retain(is_left);
                contents.marks.retain(|mark| !marks.contains(mark));
            });
        }
        stored.summarise().await;
        Ok(())
    }

    async fn delete_content(&self, segment: &Segment) -> Result<()> {
        let keys = Name::of(segment).content_keys();
        match self.stored {
            Some(stored) => stored.bucket().delete_keys(keys).await,
            None => Ok(()),
        }
    }
}

/// Whether the last segment of a partition is encrypted.
pub(crate) async fn is_encrypted(bucket: &Bucket, contents: &Contents) -> Result<bool> {
    let Some((_, last)) = contents.head() else {
        return Ok(false);
    };
    if last.stored_form().has_checksums {
        return Ok(last.is_encrypted());
    }
    // An earlier release's summary does not say.
    match bucket.described(last).await {
        Err(error) if error.is_damage() => Ok(false),
        described => Ok(described?.is_encrypted()),
    }
}

/// Whether another partition of the topic shows that it is encrypted.
async fn has_encrypted_sibling(bucket: &Bucket, partition: &TopicIdPartition) -> Result<bool> {
    /// Bounds the requests for a topic of many partitions.
    const TRIED: usize = 16;
    let siblings = bucket.partitions_of(&TopicKey::of(partition)).await?;
    for sibling in siblings
        .iter()
        .filter(|other| *other != partition)
        .take(TRIED)
    {
        let contents = StoredCatalog::new(bucket, sibling).contents(-1).await?;
        if is_encrypted(bucket, &contents).await? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Records that a topic is encrypted if a partition shows that, since its last writer may have kept no such record.
pub(super) async fn note_encryption(bucket: &Bucket, contents: &Contents) -> Result<()> {
    let topic = TopicKey::of(&contents.partition);
    let mut found = is_encrypted(bucket, contents).await?;
    // Whoever wrote checksums has been here before.
    let is_first = contents
        .head()
        .is_none_or(|(_, last)| !last.stored_form().has_checksums);
    if !found && is_first && bucket.encryption().is_none() {
        let survey = Box::pin(has_encrypted_sibling(bucket, &contents.partition));
        found = bucket.owners().surveyed(&topic, survey).await?;
    }
    if found {
        let encrypt = |owner: &mut Owner| {
            owner.encrypted = true;
            Ok(())
        };
        bucket
            .owners()
            .update(&topic, Duration::MAX, encrypt)
            .await?;
    }
    Ok(())
}

/// Deletes a segment from the store, and takes it through the catalog's states.
pub(super) async fn remove(log: &RemoteLog, segment: &Segment) -> Result<()> {
    let catalog = &log.timeline.catalog;
    catalog.enter(segment, SegmentState::DeleteStarted).await?;
    log.storage().delete_log_segment_data(segment).await?;
    catalog.enter(segment, SegmentState::DeleteFinished).await
}
