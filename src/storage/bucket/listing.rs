//! Finds out what a bucket holds.

use futures::{StreamExt, TryStreamExt, stream};

use super::Bucket;
use super::layout::{self, Name};
use crate::storage::{RemoteLogSegmentMetadata, TopicIdPartition, TopicPartition};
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
        let (client, topics) = (&self.0.client, self.topic_folders(topic).await?);
        let folders = stream::iter(topics)
            .map(|topic| async move { client.list_folders(&format!("{topic}/")).await });
        let folders = folders
            .buffer_unordered(TOPICS_AT_ONCE)
            .try_concat()
            .await?;
        let mut found: Vec<_> = folders
            .iter()
            .filter_map(|f| layout::parse_folder(f))
            .collect();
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

    async fn topic_folders(&self, topic: Option<&str>) -> Result<Vec<String>> {
        let start = topic.map(|topic| format!("{topic}-")).unwrap_or_default();
        let mut folders = self.0.client.list_folders(&start).await?;
        folders.retain(|folder| {
            layout::parse_topic(folder).is_some_and(|(name, _)| topic.is_none_or(|t| t == name))
        });
        Ok(folders)
    }

    /// Infers the partition's id if its topic has just one, without checking that it exists. That
    /// saves [`find_partition`](Self::find_partition)'s second request.
    pub(crate) async fn guess_partition(
        &self,
        name: &TopicPartition,
    ) -> Result<Option<TopicIdPartition>> {
        Ok(match &self.topic_folders(Some(name.topic())).await?[..] {
            [only] => layout::parse_topic(only).map(|(_, id)| name.clone().with_id(id)),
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
                let (topic, ids) = (name.topic(), ids.join(", "));
                Err(Error::invalid(format!(
                    "the topic {topic} has several ids in {self}; choose one of {ids}"
                )))
            }
        }
    }

    /// Whether the partition has a segment or a partition record.
    pub(crate) async fn has_log(&self, partition: &TopicIdPartition) -> Result<bool> {
        let first = self.keys(partition, 0..i64::MAX).next().await?;
        Ok(!(first.segments.is_empty() && first.records.is_empty()))
    }

    /// The segments that start at `offset` or later, by their keys alone: all, or one page of them.
    pub(crate) async fn names_from(
        &self,
        partition: &TopicIdPartition,
        offset: i64,
    ) -> Result<Vec<Name>> {
        let page = self.keys(partition, offset..i64::MAX).next().await?;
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
        let path = self.0.client.path(&name.manifest_key())?;
        match self.0.manifests.get_in_bulk(&path, name, cache).await {
            Ok(manifest) => Ok(Described::Segment(manifest.segment.clone())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Described::Gone),
            Err(error) if error.is_bad_data() => Ok(Described::Unreadable(error)),
            Err(error) => Err(error),
        }
    }

    /// A segment's metadata, from its manifest.
    pub(crate) async fn describe(&self, name: &Name) -> Result<RemoteLogSegmentMetadata> {
        let path = self.0.client.path(&name.manifest_key())?;
        Ok(self.0.manifests.get(&path, name).await?.segment.clone())
    }
}
