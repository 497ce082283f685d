//! Which Kafka cluster may write each topic in a bucket.
//!
//! A topic goes to the first cluster that writes it, and a [restore](crate::restore) takes it over. Any other
//! cluster can then neither add nor delete, and goes on reading.

mod transfer;

use std::collections::BTreeSet;

use futures::{StreamExt, TryStreamExt, stream};

pub use self::transfer::{Transfer, set_owner};
use crate::backup::REMOTE_LOG_METADATA;
use crate::format::Uuid;
use crate::log::StoredCatalog;
use crate::storage::{Bucket, Heartbeats, Owner, TopicKey};
use crate::{Error, Result, time};

/// Topics that are surveyed at once, and partitions of each.
const AT_ONCE: usize = 8;

/// What a bucket says of a topic. Times are in milliseconds since the Unix epoch.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TopicStatus {
    /// Its name.
    pub topic: String,
    /// Its id.
    pub topic_id: Uuid,
    /// The id of the cluster that owns it.
    pub owner: Option<String>,
    /// When a broker of that cluster was last running with this bucket. It is up to 30 s behind.
    pub owner_seen: Option<i64>,
    /// Whether it has been encrypted, so that it refuses clear text.
    pub encrypted: bool,
    /// When it was deleted. Its objects are then being removed.
    pub deleted: Option<i64>,
    /// When its newest segment was tiered.
    pub newest_write: Option<i64>,
    /// Why its owner record or its newest segments cannot be read, if they cannot.
    pub problem: Option<Error>,
}

/// The topics that have an owner or any objects, in order. Deleted ones are left out once nothing is left of them.
pub async fn status(bucket: &Bucket) -> Result<Vec<TopicStatus>> {
    let mut owners = bucket
        .owners()
        .all(|topic| *topic.name != *REMOTE_LOG_METADATA)
        .await?;
    let stored = BTreeSet::from_iter(bucket.topics(None).await?);
    for topic in &stored {
        owners.entry(topic.clone()).or_insert(Ok(Owner::default()));
    }
    let heartbeats = &Heartbeats::list(bucket).await?;
    let survey = |(topic, owner): (TopicKey, Result<Owner>)| async move {
        let newest = newest_segments(bucket, &topic).await;
        let problem = owner.clone().err().or(newest.clone().err());
        let owner = owner.unwrap_or_default();
        let (newest_write, is_encrypted) = newest.unwrap_or_default();
        let seen = heartbeats.last(owner.cluster_id.as_deref());
        TopicStatus {
            topic: topic.name.to_string(),
            topic_id: topic.id,
            owner_seen: owner.cluster_id.as_ref().and(seen).map(time::millis),
            owner: owner.cluster_id,
            encrypted: owner.encrypted || is_encrypted,
            deleted: owner.deleted_at,
            newest_write,
            problem,
        }
    };
    let surveys = stream::iter(owners).map(survey).buffered(AT_ONCE);
    let mut all: Vec<_> = surveys.collect().await;
    all.retain(|topic| {
        topic.deleted.is_none() || topic.newest_write.is_some() || topic.problem.is_some()
    });
    Ok(all)
}

/// Of the last segment of each partition: when the newest was tiered, and whether any is encrypted.
async fn newest_segments(bucket: &Bucket, topic: &TopicKey) -> Result<(Option<i64>, bool)> {
    let last = |partition| async move {
        let contents = StoredCatalog::new(bucket, &partition).contents(-1).await?;
        let tiered = contents.head().map(|(_, last)| last.event_timestamp());
        Ok((tiered, crate::log::is_encrypted(bucket, &contents).await?))
    };
    let partitions = stream::iter(bucket.partitions_of(topic).await?);
    let join = |all: (Option<i64>, bool), one: (Option<i64>, bool)| async move {
        Ok((all.0.max(one.0), all.1 || one.1))
    };
    let lasts = partitions.map(last).buffer_unordered(AT_ONCE);
    lasts.try_fold((None, false), join).await
}
