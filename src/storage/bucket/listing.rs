//! Finds out what a bucket holds.

use futures::{StreamExt, TryStreamExt, stream};

use super::layout::{self, Name};
use super::{Bucket, KeyListing};
use crate::storage::{RemoteLogSegmentMetadata, TopicIdPartition, TopicKey, TopicPartition};
use crate::{Error, ErrorKind, Result};

/// Topics whose partitions are listed at once.
const TOPICS_AT_ONCE: usize = 32;

/// The result of reading a listed manifest.
#[derive(Debug)]
pub(crate) enum Described {
    Segment(RemoteLogSegmentMetadata),
    /// It is damaged, or of an unknown version.
    Unreadable(Error),
    /// It was deleted since the listing.
    Gone,
}

impl Bucket {
    /// The partitions in the bucket, or those of one topic name, in order.
    pub async fn partitions(&self, topic: Option<&str>) -> Result<Vec<TopicIdPartition>> {
        let topics = stream::iter(self.topics(topic).await?);
        let lists = topics.map(|topic| async move { self.partitions_of(&topic).await });
        let mut found = lists.buffer_unordered(TOPICS_AT_ONCE).try_concat().await?;
        found.sort_unstable();
        // Beside another id of its name, a folder with no log is only what was left of one.
        let mut partitions = Vec::new();
        for namesakes in found.chunk_by(|a, b| a.name() == b.name()) {
            for partition in namesakes {
                if namesakes.len() == 1 || self.has_log(partition).await? {
                    partitions.push(partition.clone());
                }
            }
        }
        Ok(partitions)
    }

    /// The topics that have a folder, or those of one name.
    pub(crate) async fn topics(&self, name: Option<&str>) -> Result<Vec<TopicKey>> {
        let start = name.map(|name| format!("{name}-")).unwrap_or_default();
        let folders = self.client().list_folders(&start).await?;
        let mut topics = Vec::from_iter(folders.iter().filter_map(|f| layout::parse_topic(f)));
        topics.retain(|topic| name.is_none_or(|name| *name == *topic.name));
        Ok(topics)
    }

    pub(crate) async fn partitions_of(&self, topic: &TopicKey) -> Result<Vec<TopicIdPartition>> {
        let start = layout::topic_folder(topic) + "/";
        let folders = self.client().list_folders(&start).await?;
        Ok(folders
            .iter()
            .filter_map(|f| layout::parse_folder(f))
            .collect())
    }

    /// Infers the partition's id if its topic has just one, without checking that it exists. That
    /// saves [`find_partition`](Self::find_partition)'s second request.
    pub(crate) async fn guess_partition(
        &self,
        name: &TopicPartition,
    ) -> Result<Option<TopicIdPartition>> {
        Ok(match &self.topics(Some(name.topic())).await?[..] {
            [only] => Some(name.clone().with_id(only.id)),
            _ => None,
        })
    }

    /// The one partition with this name. If its topic was deleted and made again, the bucket can
    /// have two; that is an [`InvalidInput`](ErrorKind::InvalidInput) that lists their ids.
    pub async fn find_partition(&self, name: &TopicPartition) -> Result<TopicIdPartition> {
        let mut found = self.partitions(Some(name.topic())).await?;
        found.retain(|partition| partition.name() == name);
        match found.as_slice() {
            [only] => Ok(only.clone()),
            [] => {
                let message = format!("{self} has no partition {name}");
                Err(Error::new(ErrorKind::NotFound, message))
            }
            _ => {
                let ids: Vec<_> = found.iter().map(|p| p.topic_id().to_string()).collect();
                let topic = name.topic();
                let ids = ids.join(", ");
                Err(Error::invalid(format!(
                    "the topic {topic} has several ids in {self}; choose one of {ids}"
                )))
            }
        }
    }

    /// Whether the partition has a segment or a partition record.
    pub(crate) async fn has_log(&self, partition: &TopicIdPartition) -> Result<bool> {
        let first = KeyListing::new(self, partition, 0..i64::MAX).next().await?;
        Ok(!(first.segments.is_empty() && first.records.is_empty()))
    }

    /// The segments that start at `offset` or later, by their keys alone: all, or one page of them.
    pub(crate) async fn names_from(
        &self,
        partition: &TopicIdPartition,
        offset: i64,
    ) -> Result<Vec<Name>> {
        let page = KeyListing::new(self, partition, offset..i64::MAX)
            .next()
            .await?;
        let name = |segment: &super::ListedSegment| Name {
            partition: partition.clone(),
            start_offset: segment.start_offset,
            id: segment.id,
        };
        Ok(page.segments.iter().map(name).collect())
    }

    /// Reads a manifest as part of a bulk load, which does not delay readers. Only a store failure
    /// is an error.
    pub(crate) async fn describe_in_bulk(&self, name: &Name, cache: bool) -> Result<Described> {
        let path = self.client().path(&name.manifest_key())?;
        match self
            .0
            .reader
            .manifests
            .get_in_bulk(&path, name, cache)
            .await
        {
            Ok(manifest) => Ok(Described::Segment(manifest.segment.clone())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Described::Gone),
            Err(error) if error.is_undecodable() => Ok(Described::Unreadable(error)),
            Err(error) => Err(error),
        }
    }

    /// A segment's metadata, from its manifest.
    pub(crate) async fn describe(&self, name: &Name) -> Result<RemoteLogSegmentMetadata> {
        let path = self.client().path(&name.manifest_key())?;
        Ok(self
            .0
            .reader
            .manifests
            .get(&path, name)
            .await?
            .segment
            .clone())
    }
}
