//! Finds out what a bucket holds.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, stream};

use super::Bucket;
use super::layout::{self, INDEXES, LOG, MANIFEST, Name};
use super::manifests::CONCURRENT;
use crate::storage::{RemoteLogSegmentMetadata, TopicIdPartition, TopicPartition};
use crate::{Error, ErrorKind, Result};

/// S3 lists this many keys for one request.
const PAGE: usize = 1000;

/// All that a bucket holds of a partition.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Inventory {
    /// The segments, by start offset.
    pub segments: Vec<RemoteLogSegmentMetadata>,
    /// An error for each manifest that is damaged or of an unknown version.
    pub unreadable: Vec<Error>,
    /// The key and size of each object that belongs to no manifest: what an upload or a delete in
    /// progress has, or an interrupted one left.
    pub orphans: Vec<(String, u64)>,
}

impl Bucket {
    /// The partitions in the bucket, or those of one topic name, in order.
    pub async fn partitions(&self, topic: Option<&str>) -> Result<Vec<TopicIdPartition>> {
        let client = &self.0.client;
        let mut topics = client.list_folders("").await?;
        topics.retain(|folder| {
            layout::parse_topic(folder).is_some_and(|(name, _)| topic.is_none_or(|t| t == name))
        });
        let folders = stream::iter(topics)
            .map(|topic| async move { client.list_folders(&format!("{topic}/")).await });
        let folders = folders.buffer_unordered(CONCURRENT).try_concat().await?;
        let mut found: Vec<_> = folders
            .iter()
            .filter_map(|f| layout::parse_folder(f))
            .collect();
        found.sort_unstable();
        Ok(found)
    }

    /// The one partition with this name. If its topic was deleted and made again, the bucket can
    /// have two; that is an [`InvalidInput`](ErrorKind::InvalidInput) that lists their ids.
    pub async fn find_partition(&self, name: &TopicPartition) -> Result<TopicIdPartition> {
        let mut found = self.partitions(Some(name.topic())).await?;
        found.retain(|partition| partition.name() == name);
        if found.len() > 1 {
            // A folder outlives its last file, and is then no rival.
            let mut with_segments = Vec::new();
            for partition in found {
                if !self.names_from(&partition, 0).await?.is_empty() {
                    with_segments.push(partition);
                }
            }
            found = with_segments;
        }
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

    /// Lists a partition and reads the manifests that are not cached yet, many at a time.
    pub async fn inventory(&self, partition: &TopicIdPartition) -> Result<Inventory> {
        let objects = self
            .0
            .client
            .list(&layout::folder(partition), None, None)
            .await?;
        let names = objects
            .iter()
            .filter_map(|object| manifest_name(&object.key));
        let names: Vec<_> = names.collect();
        let mut inventory = Inventory::default();

        let owners: HashSet<_> = names.iter().collect();
        let owned = |key: &str| {
            Name::parse(key).is_some_and(|(name, suffix)| {
                [LOG, INDEXES, MANIFEST].contains(&suffix) && owners.contains(&name)
            })
        };
        let orphans = objects.into_iter().filter(|object| !owned(&object.key));
        inventory.orphans = orphans.map(|object| (object.key, object.size)).collect();

        let loads = stream::iter(names).map(|name| async move { self.describe(&name).await });
        let mut loads = loads.buffer_unordered(CONCURRENT);
        while let Some(outcome) = loads.next().await {
            use ErrorKind::{Corrupt, LimitExceeded, NotFound, Unsupported};
            match outcome {
                Ok(segment) => inventory.segments.push(segment),
                Err(error) => match error.kind() {
                    // Deleted since the listing.
                    NotFound => {}
                    Corrupt | Unsupported | LimitExceeded => inventory.unreadable.push(error),
                    _ => return Err(error),
                },
            }
        }
        let order = |s: &RemoteLogSegmentMetadata| (s.start_offset(), s.end_offset(), s.id());
        inventory.segments.sort_unstable_by_key(order);
        Ok(inventory)
    }

    /// The segments that start at `offset` or later, by their keys alone: all, or one page of them.
    pub(crate) async fn names_from(
        &self,
        partition: &TopicIdPartition,
        offset: i64,
    ) -> Result<Vec<Name>> {
        let (folder, after) = (
            layout::folder(partition),
            layout::offset_key(partition, offset),
        );
        let objects = self
            .0
            .client
            .list(&folder, Some(&after), Some(PAGE))
            .await?;
        Ok(objects
            .iter()
            .filter_map(|object| manifest_name(&object.key))
            .collect())
    }

    /// A segment's metadata, from its manifest.
    pub(crate) async fn describe(&self, name: &Name) -> Result<RemoteLogSegmentMetadata> {
        let path = self.0.client.path(&(name.stem() + MANIFEST))?;
        Ok(self.0.manifests.get(&path, name).await?.segment.clone())
    }
}

fn manifest_name(key: &str) -> Option<Name> {
    Name::parse(key).and_then(|(name, suffix)| (suffix == MANIFEST).then_some(name))
}
