//! Which partition a folder holds, and under which epochs.

use std::path::{Path, PathBuf};

use super::folder::{
    EPOCH_CHECKPOINT, Listing, PARTITION_METADATA, SegmentFile, read_optional, segment_file,
};
use crate::format::{Batch, EpochHistory, Uuid, parse_partition_metadata};
use crate::storage::{TopicIdPartition, TopicPartition};
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

/// Kafka gives these endings to folders that are being deleted or moved, or that it disowns.
const NOT_LIVE: [&str; 3] = ["-delete", "-future", "-stray"];

/// KRaft's own log, which is no topic.
const CLUSTER_METADATA: &str = "__cluster_metadata";

/// A Kafka partition folder, `<topic>-<partition>`. segue never writes to it.
#[derive(Debug, Clone)]
pub struct PartitionFolder {
    path: PathBuf,
    partition: TopicIdPartition,
}

impl PartitionFolder {
    /// Reads the folder's name and its `partition.metadata`. Where there is none, the topic id is
    /// derived from the topic's name.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        blocking(move || Self::read(&path)).await
    }

    /// The partition at `path` or, if that is a broker's log directory, the live partitions in it.
    pub async fn discover(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        let path = path.as_ref().to_owned();
        blocking(move || {
            if !Listing::read(&path)?.bases.is_empty() {
                return Ok(vec![Self::read(&path)?]);
            }
            let failed = |error| Error::io("list", &path, error);
            let mut found = Vec::new();
            for entry in std::fs::read_dir(&path).map_err(failed)? {
                let child = entry.map_err(failed)?.path();
                let live = name_of(&child).is_ok_and(|name| name.topic() != CLUSTER_METADATA);
                if live && child.is_dir() && !Listing::read(&child)?.bases.is_empty() {
                    found.push(Self::read(&child)?);
                }
            }
            if found.is_empty() {
                let path = path.display();
                return Err(Error::invalid(format!(
                    "{path} has no segments and no live partitions: give a partition's folder, \
                     such as orders-0, or a broker's log directory"
                )));
            }
            found.sort_unstable_by(|a, b| a.partition.cmp(&b.partition));
            Ok(found)
        })
        .await
    }

    fn read(path: &Path) -> Result<Self> {
        let real = path
            .canonicalize()
            .map_err(|error| Error::io("open", path, error))?;
        // The name as given counts if there is one, since the folder may be behind a link.
        let name = name_of(if path.file_name().is_some() {
            path
        } else {
            &real
        })?;
        let id = read_topic_id(&real)?.unwrap_or_else(|| Uuid::from_name(name.topic().as_bytes()));
        Ok(Self {
            path: real,
            partition: name.with_id(id),
        })
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What it holds.
    pub fn partition(&self) -> &TopicIdPartition {
        &self.partition
    }

    /// Fails if the topic was deleted and made again, which leaves a new log under the same path.
    pub(super) fn check_same_topic(&self) -> Result<()> {
        let (path, opened) = (self.path.display(), self.partition.topic_id());
        match read_topic_id(&self.path)? {
            Some(id) if id != opened => {
                let message = format!(
                    "{path} now holds another topic of that name: its id is {id}, and was {opened}"
                );
                Err(Error::new(ErrorKind::Conflict, message))
            }
            _ => Ok(()),
        }
    }

    /// The checkpoint's history, unless that is missing, empty or damaged.
    pub(super) fn checkpoint(&self) -> Result<Option<EpochHistory>> {
        let bytes = read_optional(&self.path.join(EPOCH_CHECKPOINT))?;
        let history = bytes.and_then(|bytes| EpochHistory::parse(&bytes).ok());
        Ok(history.filter(|history| !history.is_empty()))
    }

    /// Reads all segments for their epochs. Each epoch is taken to start where the
    /// batches before it end, since that is all that compaction leaves known.
    pub(super) fn scan_history(&self, listing: &Listing) -> Result<EpochHistory> {
        let mut entries: Vec<(i32, i64)> = Vec::new();
        let mut end = listing.bases.first().copied().unwrap_or(0);
        for index in 0..listing.bases.len() {
            self.scan(listing, index, |batch, position| {
                let (epoch, last) = (batch.epoch().max(0), entries.last().map(|entry| entry.0));
                if batch.epoch() != -1 && Some(epoch) < last {
                    let message = format!("position {position}: the epoch falls to {epoch}");
                    return Err(Error::corrupt(message));
                }
                if Some(epoch) > last {
                    entries.push((epoch, end));
                }
                end = batch.next_offset();
                Ok(())
            })?;
        }
        EpochHistory::new(entries)
    }

    /// Shows `visit` each batch of a segment with its position, and returns the file, read through.
    pub(super) fn scan(
        &self,
        listing: &Listing,
        index: usize,
        mut visit: impl FnMut(&Batch, u64) -> Result<()>,
    ) -> Result<SegmentFile> {
        let offsets = listing.offsets(index);
        let active = index + 1 == listing.bases.len();
        let path = segment_file(&self.path, offsets.start, "log");
        let mut file = SegmentFile::open_at(&path, 0, offsets.clone())?;
        loop {
            let position = file.position();
            let batch = if active {
                file.next_active_batch()?
            } else {
                file.next_batch()?
            };
            match batch {
                Some(batch) => visit(&batch, position).map_err(|e| e.context(path.display()))?,
                None if active => return Ok(file),
                None => {
                    listing.check_gap(&self.path, file.next_offset()..offsets.end)?;
                    return Ok(file);
                }
            }
        }
    }
}

fn read_topic_id(dir: &Path) -> Result<Option<Uuid>> {
    let file = dir.join(PARTITION_METADATA);
    let bytes = read_optional(&file)?.filter(|bytes| !bytes.is_empty());
    let id = bytes
        .map(|bytes| parse_partition_metadata(&bytes))
        .transpose();
    id.map_err(|error| error.context(file.display()))
}

fn name_of(path: &Path) -> Result<TopicPartition> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = match NOT_LIVE.iter().find(|ending| name.ends_with(*ending)) {
        Some(ending) => Err(Error::invalid(format!(
            "a folder ending in {ending} is not live"
        ))),
        None => name.parse(),
    };
    name.map_err(|error| error.context(path.display()))
}
