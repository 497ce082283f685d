//! Gives topics back to a cluster that a restore took them from by mistake.
//!
//! What the restored cluster has tiered has higher epochs, so it would stay the live branch. Its manifests and
//! records are therefore *set aside*: renamed, so that they count for nothing. So are the copies that its cleaner made
//! of older segments. Giving the topic to the restored cluster again puts them back. Nothing is deleted.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use crate::format::{EpochHistory, Uuid};
use crate::log::{BrokerLog, Guards, RemoteLog, StoredCatalog};
use crate::storage::{
    Bucket, LEASE, Name, Owner, RemoteLogSegmentMetadata as Segment, TopicKey, refuse_read_only,
};
use crate::{Error, ErrorKind, Result, limits, time};

/// Between a key and the digest of the id of the cluster that wrote the object.
const SET_ASIDE: &str = ".set-aside-";

/// A topic whose owner was set.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Transfer {
    /// Its name.
    pub topic: String,
    /// Its id.
    pub topic_id: Uuid,
    /// The cluster that had it.
    pub from: Option<String>,
    /// The segments of later clusters that are no longer served.
    pub set_aside: usize,
}

/// Makes `cluster_id` the owner of the topics with these names. With no names, it gets those that it has had, or that a
/// restore of it took before it had written them.
/// If this is interrupted, nobody can write to them until it is called again.
///
/// # Errors
///
/// [`NotFound`](ErrorKind::NotFound) if there is no such topic.
pub async fn set_owner(
    bucket: &Bucket,
    cluster_id: &str,
    names: &[String],
) -> Result<Vec<Transfer>> {
    refuse_read_only(Some(cluster_id))?;
    let mut topics = Vec::from_iter(bucket.owners().all(|_| true).await?.into_keys());
    topics.extend(bucket.topics(None).await?);
    topics.retain(|topic| names.is_empty() || names.iter().any(|name| **name == *topic.name));
    topics.sort_unstable();
    topics.dedup();
    let absent = |what: String| Err(Error::new(ErrorKind::NotFound, what).context(bucket));
    if let Some(name) = names
        .iter()
        .find(|n| topics.iter().all(|t| *t.name != ***n))
    {
        return absent(format!("it has no topic {name}"));
    }

    let mut records = Vec::new();
    for topic in topics {
        let history = bucket.owners().history(&topic).await?;
        let generation = history.last().map_or(0, |(generation, _)| *generation);
        let owners = Vec::from_iter(history.into_iter().filter_map(|(_, read)| read.ok()));
        records.push((topic, generation, owners));
    }
    let changes = records.iter().flat_map(|(.., owners)| owners.windows(2));
    let heirs = changes.filter(|pair| is(&pair[0], cluster_id) && pair[1].is_restored());
    let heirs = Vec::from_iter(heirs.map(|pair| pair[1].cluster_id.clone()));

    let mut claimed = Vec::new();
    for (topic, generation, owners) in records {
        let current = owners.last().cloned().unwrap_or_default();
        let own = owners.iter().rfind(|owner| is(owner, cluster_id));
        let first = owners.iter().find(|owner| owner.cluster_id.is_some());
        let was_taken = first.is_some_and(|o| o.is_restored() && heirs.contains(&o.cluster_id));
        let has_had = own.is_some() || was_taken;
        // Another cluster's deletion is undone, if its backup has kept the objects.
        let is_deleted =
            current.is_gone(time::now()) || own.map_or(!was_taken, |own| own.deleted_at.is_some());
        if (current.deleted_at.is_some() && is_deleted) || (names.is_empty() && !has_had) {
            continue;
        }
        let mut new = Owner {
            generation,
            restored_epochs: own
                .map(|own| own.restored_epochs.clone())
                .unwrap_or_default(),
            heir: own.and_then(|own| own.heir),
            downloaded: own.is_some_and(|own| own.downloaded),
            deleted_at: None,
            kept_until: None,
            ..current.clone()
        };
        new.give_to(cluster_id);
        if new != current {
            let pending = Owner {
                pending: true,
                ..new
            };
            bucket.owners().supersede(&topic, pending).await?;
        }
        claimed.push((topic, current.cluster_id, owners));
    }
    if claimed.is_empty() {
        return absent(format!(
            "no topic was ever that of the cluster {cluster_id}; check the id, or name the topics"
        ));
    }
    tokio::time::sleep(2 * LEASE).await;
    let mut transfers = Vec::new();
    for (topic, from, owners) in claimed {
        let settle = |owner: &mut Owner| {
            owner.pending = false;
            owner.claim(Some(cluster_id))
        };
        // Another may have been made the owner meanwhile.
        settle(&mut bucket.owners().get(&topic).await?)?;
        let set_aside = rearrange(bucket, &topic, cluster_id, &owners).await?;
        bucket
            .owners()
            .update(&topic, Duration::ZERO, settle)
            .await?;
        transfers.push(Transfer {
            set_aside,
            topic: topic.name.to_string(),
            topic_id: topic.id,
            from,
        });
    }
    Ok(transfers)
}

fn is(owner: &Owner, cluster: &str) -> bool {
    owner.cluster_id.as_deref() == Some(cluster)
}

/// `cluster`, and the restored clusters whose segments of `partition` it was restored from.
fn lineage<'a>(history: &'a [Owner], cluster: &'a str, partition: i32) -> Vec<&'a str> {
    let base = |owner: &Owner| owner.restored_epochs.get(&partition).copied();
    let first = |cluster: &str| history.iter().position(|owner| is(owner, cluster));
    let mut all = vec![cluster];
    let mut place = first(cluster);
    // One with the same first epoch was only another attempt at the same restore.
    while let Some(own) = place
        && let Some(parent) = history[..own]
            .iter()
            .rfind(|o| base(o) < base(&history[own]))
        && let Some(id) = parent.cluster_id.as_deref()
    {
        all.push(id);
        place = first(id);
    }
    all
}

/// Sets aside what others have written since `cluster` last had the topic, and puts back what it and its lineage did.
/// Returns the segments that were set aside.
async fn rearrange(
    bucket: &Bucket,
    topic: &TopicKey,
    cluster: &str,
    history: &[Owner],
) -> Result<usize> {
    let last = history
        .iter()
        .rposition(|owner| is(owner, cluster) && !owner.pending);
    let since = &history[last.map_or(0, |last| last + 1)..];
    let suffix = |cluster: &str| format!("{SET_ASIDE}{}", Uuid::from_name(cluster.as_bytes()));
    let mut segments = 0;
    for partition in bucket.partitions_of(topic).await? {
        let open = || {
            let catalog = StoredCatalog::new(bucket, &partition);
            RemoteLog::in_bucket(
                Arc::new(bucket.clone()),
                catalog,
                partition.clone(),
                Guards::default(),
            )
        };
        let before = open().known_snapshot().await?;
        let number = partition.partition();
        let contents = &before.contents;
        let lineage = lineage(history, cluster, number);
        let begins = |owner: &'_ Owner| {
            let other = owner
                .cluster_id
                .as_deref()
                .filter(|id| !lineage.contains(id))?;
            Some((*owner.restored_epochs.get(&number)?, suffix(other)))
        };
        let writers = BTreeMap::from_iter(since.iter().filter_map(begins));
        let writer_of = |epoch: i32| Some(writers.range(..=epoch).next_back()?.1.clone());
        let cleaner_of = |copy: &Segment| {
            let stored = copy.is_compacted().then(|| copy.event_timestamp());
            let then = history
                .iter()
                .rfind(|o| o.taken_at.is_some() && o.taken_at <= stored)?;
            Some(begins(then)?.1).filter(|own| writers.values().any(|other| other == own))
        };
        let set_aside = |key: String, suffix: Option<String>| Some((key.clone(), key + &suffix?));
        // Records go first and come back last, so that none counts a segment that is not there.
        let records = contents.record_keys.iter();
        let mut moves = Vec::from_iter(
            records.filter_map(|r| set_aside(r.key(&partition), writer_of(r.epoch))),
        );
        let records = moves.len();
        // Newest first, so that no record is uncovered before its tombstone.
        moves.extend(before.segments().rev().filter_map(|segment| {
            let writer = writer_of(segment.leader_epochs().latest_epoch()?);
            set_aside(
                Name::of(segment).manifest_key(),
                writer.or_else(|| cleaner_of(segment)),
            )
        }));
        segments += moves.len() - records;
        let put_back = |key: &String| {
            let own = lineage
                .iter()
                .find_map(|id| key.strip_suffix(&suffix(id)))?;
            Some((key.clone(), own.to_owned()))
        };
        moves.extend(contents.foreign.keys().filter_map(put_back));
        for (from, to) in moves {
            let client = bucket.client();
            let object = client
                .get(&client.path(&from)?, limits::MANIFEST_BYTES)
                .await?;
            client.put(&client.path(&to)?, object.bytes).await?;
            bucket.delete_keys([from]).await?;
        }
        // The records that were set aside may have been the only ones to say where the log starts.
        let log = BrokerLog(open());
        let offsets = log.0.known_snapshot().await?.offsets();
        let start = before.offsets().start.min(offsets.end);
        if records > 0 && start > offsets.start {
            log.record(start, &EpochHistory::default()).await?;
        }
    }
    Ok(segments)
}
