//! Finds out what a bucket holds.

use futures::{StreamExt, TryStreamExt, stream};

use super::keys::Orphan;
use super::layout::{self, MANIFEST, Name};
use super::manifests::BULK_READS;
use super::{Bounds, Bucket};
use crate::format::EpochHistory;
use crate::storage::{RemoteLogSegmentMetadata, TopicIdPartition, TopicPartition};
use crate::{Error, ErrorKind, Result};

/// Topics whose partitions are listed at once.
const TOPICS_AT_ONCE: usize = 32;

/// A partition that keeps changing while it is read is listed this many times at most.
const LISTINGS: usize = 4;

/// The result of reading a listed manifest.
#[derive(Debug)]
pub(crate) enum Described {
    Segment(RemoteLogSegmentMetadata),
    /// It is damaged, or of an unknown version.
    Unreadable(Error),
    /// It was deleted since the listing.
    Gone,
}

/// Everything that a bucket holds for a partition.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Inventory {
    /// The segments, by start offset.
    pub segments: Vec<RemoteLogSegmentMetadata>,
    /// An error for each manifest that is damaged or of an unknown version.
    pub unreadable: Vec<Error>,
    /// The key and size of each object that belongs to no manifest: part of an upload or a delete
    /// that is running or was interrupted, or another program's object.
    pub orphans: Vec<(String, u64)>,
    /// The segment of each of `unreadable`.
    pub(crate) unreadable_names: Vec<Name>,
    /// The `orphans` whose keys follow the layout.
    pub(crate) own_orphans: Vec<Orphan>,
    pub(crate) bounds: Bounds,
    /// The history in the newest partition record, unless that is damaged.
    pub(crate) recorded_history: Option<EpochHistory>,
    /// Why that record could not be read.
    pub(crate) record_problem: Option<Error>,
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
        Ok(found)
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
        if found.len() > 1 {
            // A folder remains after its last file is deleted, so empty ones are ignored.
            let mut with_segments = Vec::new();
            for partition in found {
                if self.has_log(&partition).await? {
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

    /// Whether the partition has a segment or a partition record.
    pub(crate) async fn has_log(&self, partition: &TopicIdPartition) -> Result<bool> {
        let first = self.keys(partition, 0..i64::MAX).next().await?;
        Ok(!(first.segments.is_empty() && first.records.is_empty()))
    }

    /// Lists a partition and reads the manifests that are not cached yet, many at a time. If another
    /// writer deletes one meanwhile, it lists again.
    pub async fn inventory(&self, partition: &TopicIdPartition) -> Result<Inventory> {
        for _ in 1..LISTINGS {
            if let (inventory, false) = self.take_inventory(partition).await? {
                return Ok(inventory);
            }
        }
        Ok(self.take_inventory(partition).await?.0)
    }

    /// Also returns whether a listed object was deleted before it could be read.
    async fn take_inventory(&self, partition: &TopicIdPartition) -> Result<(Inventory, bool)> {
        let (mut inventory, mut names, mut records) =
            (Inventory::default(), Vec::new(), Vec::new());
        let mut listing = self.keys(partition, 0..i64::MAX);
        while !listing.is_done() {
            let page = listing.next().await?;
            names.extend(page.names(partition));
            records.extend(page.records);
            let unowned = page
                .orphans
                .iter()
                .map(|object| (object.key.clone(), object.size));
            let foreign = page
                .foreign
                .into_iter()
                .map(|object| (object.key, object.size));
            inventory.orphans.extend(unowned.chain(foreign));
            inventory.own_orphans.extend(page.orphans);
        }

        let describe =
            |name| async { Ok::<_, Error>((self.describe_in_bulk(&name, true).await?, name)) };
        let mut described = stream::iter(names)
            .map(describe)
            .buffer_unordered(BULK_READS);
        let (mut unreadable, mut changed) = (Vec::new(), false);
        while let Some((outcome, name)) = described.try_next().await? {
            match outcome {
                Described::Segment(segment) => inventory.segments.push(segment),
                Described::Unreadable(error) => unreadable.push((name, error)),
                Described::Gone => changed = true,
            }
        }
        unreadable.sort_unstable_by_key(|(name, _)| (name.start_offset, name.id));
        (inventory.unreadable_names, inventory.unreadable) = unreadable.into_iter().unzip();
        let order = |s: &RemoteLogSegmentMetadata| (s.start_offset(), s.end_offset(), s.id());
        inventory.segments.sort_unstable_by_key(order);

        inventory.bounds = records
            .iter()
            .copied()
            .fold(Bounds::default(), Bounds::merge);
        if let Some(newest) = records.into_iter().max_by_key(|record| record.head()) {
            match self.recorded_history(partition, newest).await {
                Ok(history) => inventory.recorded_history = Some(history),
                Err(error) if error.kind() == ErrorKind::NotFound => changed = true,
                Err(error) if error.is_bad_data() => inventory.record_problem = Some(error),
                Err(error) => return Err(error),
            }
        }
        Ok((inventory, changed))
    }

    /// The segments that start at `offset` or later, by their keys alone: all, or one page of them.
    pub(crate) async fn names_from(
        &self,
        partition: &TopicIdPartition,
        offset: i64,
    ) -> Result<Vec<Name>> {
        let page = self.keys(partition, offset..i64::MAX).next().await?;
        Ok(page.names(partition).collect())
    }

    /// Reads a manifest as part of a bulk load, which does not delay readers. Only a store failure
    /// is an error.
    pub(crate) async fn describe_in_bulk(&self, name: &Name, cache: bool) -> Result<Described> {
        let path = self.0.client.path(&(name.stem() + MANIFEST))?;
        match self.0.manifests.get_in_bulk(&path, name, cache).await {
            Ok(manifest) => Ok(Described::Segment(manifest.segment.clone())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Described::Gone),
            Err(error) if error.is_bad_data() => Ok(Described::Unreadable(error)),
            Err(error) => Err(error),
        }
    }

    /// A segment's metadata, from its manifest.
    pub(crate) async fn describe(&self, name: &Name) -> Result<RemoteLogSegmentMetadata> {
        let path = self.0.client.path(&(name.stem() + MANIFEST))?;
        Ok(self.0.manifests.get(&path, name).await?.segment.clone())
    }
}
