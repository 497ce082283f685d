//! Gives topics back to a cluster that a restore took them from by mistake.
//!
//! What the restored cluster has tiered has higher epochs, so it would stay the live branch. Its manifests and
//! records are therefore *set aside*: renamed, so that they count for nothing. Giving the topic to that cluster
//! again puts them back. Nothing is deleted.

use std::collections::BTreeMap;

use crate::format::Uuid;
use crate::log::StoredCatalog;
use crate::storage::{Bucket, LEASE, Name, Owner, TopicKey, refuse_read_only};
use crate::{Error, ErrorKind, Result, limits};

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

/// Makes `cluster_id` the owner of the topics with these names. With no names, it gets those that a restore has
/// taken from it, or from a cluster that left no record. If this is interrupted, call it again.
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

    let mut claimed = Vec::new();
    for topic in topics {
        let history = bucket.owners().history(&topic).await?;
        let owners = Vec::from_iter(history.iter().filter_map(|(_, read)| read.clone().ok()));
        let current = owners.last().cloned().unwrap_or_default();
        let successors = successors(&owners, cluster_id);
        if current.deleted_at.is_some() || (names.is_empty() && successors.is_none()) {
            continue;
        }
        let own = owners
            .iter()
            .rfind(|o| o.cluster_id.as_deref() == Some(cluster_id));
        let new = Owner {
            generation: history.last().map_or(0, |(generation, _)| *generation),
            cluster_id: Some(cluster_id.to_owned()),
            restored_epochs: own
                .map(|own| own.restored_epochs.clone())
                .unwrap_or_default(),
            ..current.clone()
        };
        if new != current {
            bucket.owners().supersede(&topic, new).await?;
        }
        let check = |owner: &mut Owner| owner.claim(Some(cluster_id));
        bucket
            .owners()
            .update(&topic, Default::default(), check)
            .await?;
        claimed.push((topic, current.cluster_id, successors.unwrap_or_default()));
    }
    if claimed.is_empty() {
        return absent(format!(
            "no topic was ever that of the cluster {cluster_id}; check the id, or name the topics"
        ));
    }
    tokio::time::sleep(2 * LEASE).await;
    let mut transfers = Vec::new();
    for (topic, from, successors) in claimed {
        transfers.push(Transfer {
            set_aside: rearrange(bucket, &topic, cluster_id, &successors).await?,
            topic: topic.name.to_string(),
            topic_id: topic.id,
            from,
        });
    }
    Ok(transfers)
}

/// The restored clusters that first had the topic after `cluster` did, oldest first. `None` if it never had it.
fn successors(history: &[Owner], cluster: &str) -> Option<Vec<Owner>> {
    let mut owners = Vec::<Owner>::new();
    for owner in history.iter().filter(|owner| owner.cluster_id.is_some()) {
        if owners
            .iter()
            .all(|seen| seen.cluster_id != owner.cluster_id)
        {
            owners.push(owner.clone());
        }
    }
    let is_restored = |owner: &Owner| !owner.restored_epochs.is_empty();
    match owners
        .iter()
        .position(|o| o.cluster_id.as_deref() == Some(cluster))
    {
        // One that has no restored epochs is the original, even if it got its first record late.
        Some(place) if is_restored(&owners[place]) => drop(owners.drain(..=place)),
        Some(_) => {}
        None if owners.first().is_some_and(is_restored) => {}
        None => return None,
    }
    owners.retain(is_restored);
    Some(owners)
}

/// Sets aside what `successors` wrote, and puts back what `cluster` did. Returns the segments that were set aside.
async fn rearrange(
    bucket: &Bucket,
    topic: &TopicKey,
    cluster: &str,
    successors: &[Owner],
) -> Result<usize> {
    let suffix = |cluster: &str| format!("{SET_ASIDE}{}", Uuid::from_name(cluster.as_bytes()));
    let mut segments = 0;
    for partition in bucket.partitions_of(topic).await? {
        let contents = StoredCatalog::new(bucket, &partition)
            .contents(i64::MAX)
            .await?;
        let begins = |owner: &'_ Owner| {
            let epoch = owner.restored_epochs.get(&partition.partition())?;
            Some((*epoch, suffix(owner.cluster_id.as_deref()?)))
        };
        let writers = BTreeMap::from_iter(successors.iter().filter_map(begins));
        let set_aside = |epoch: i32, key: String| {
            let (_, suffix) = writers.range(..=epoch).next_back()?;
            Some((key.clone(), key + suffix))
        };
        // Records go first and come back last, so that none counts a segment that is not there.
        let records = contents.record_keys.iter();
        let mut moves =
            Vec::from_iter(records.filter_map(|r| set_aside(r.epoch, r.key(&partition))));
        let before = moves.len();
        moves.extend(contents.starting(0..i64::MAX).filter_map(|segment| {
            set_aside(
                segment.leader_epochs().latest_epoch()?,
                Name::of(segment).manifest_key(),
            )
        }));
        segments += moves.len() - before;
        let put_back =
            |key: &String| Some((key.clone(), key.strip_suffix(&suffix(cluster))?.to_owned()));
        moves.extend(contents.foreign.keys().filter_map(put_back));
        for (from, to) in moves {
            let client = bucket.client();
            let object = client
                .get(&client.path(&from)?, limits::MANIFEST_BYTES)
                .await?;
            client.put(&client.path(&to)?, object.bytes).await?;
            bucket.delete_keys([from]).await?;
        }
    }
    Ok(segments)
}
