//! Which partition a folder holds, and under which epochs.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::folder::{
    EPOCH_CHECKPOINT, Listing, PARTITION_METADATA, SegmentFile, read_optional, segment_file,
};
use super::log_directory::{
    CLUSTER_METADATA, Checkpoints, HIGH_WATERMARKS, LOG_STARTS, Row, may_have_followed,
};
use crate::format::{EpochHistory, Uuid, parse_partition_metadata};
use crate::storage::{TopicIdPartition, TopicPartition};
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

/// Kafka gives these endings to folders that are being deleted or moved, or that are strays.
const NOT_LIVE: [&str; 3] = ["-delete", "-future", "-stray"];

/// A Kafka partition folder, `<topic>-<partition>`. segue never writes to it.
#[derive(Debug, Clone)]
pub struct PartitionFolder {
    path: PathBuf,
    partition: TopicIdPartition,
    checkpoints: Arc<Checkpoints>,
}

impl PartitionFolder {
    /// Reads the folder's name and its `partition.metadata`. Where there is none, the topic id is
    /// derived from the topic's name.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        blocking(move || Self::read(&path, Arc::default())).await
    }

    /// The partition at `path` or, if that is a broker's log directory, the live partitions in it.
    /// It fails if any of them cannot be read.
    pub async fn discover(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        Self::discover_each(path).await?.into_iter().collect()
    }

    /// As [`discover`](Self::discover), with an error in place of each partition that cannot be read.
    pub async fn discover_each(path: impl AsRef<Path>) -> Result<Vec<Result<Self>>> {
        let path = path.as_ref().to_owned();
        blocking(move || {
            let checkpoints = Arc::<Checkpoints>::default();
            if has_segments(&path)? {
                return Ok(vec![Ok(Self::read(&path, checkpoints)?)]);
            }
            let failed = |error| Error::io("list", &path, error);
            let mut found = Vec::new();
            for entry in std::fs::read_dir(&path).map_err(failed)? {
                let child = entry.map_err(failed)?.path();
                let live = name_of(&child).is_ok_and(|name| name.topic() != CLUSTER_METADATA);
                let read = |any: bool| any.then(|| Self::read(&child, checkpoints.clone()));
                match (live && child.is_dir()).then(|| has_segments(&child).map(read)) {
                    Some(Ok(Some(Ok(folder)))) => found.push(Ok(folder)),
                    // The broker may have just deleted it.
                    Some(Err(error) | Ok(Some(Err(error)))) if child.exists() => {
                        found.push(Err(error))
                    }
                    _ => {}
                }
            }
            if found.is_empty() {
                let path = path.display();
                return Err(Error::invalid(format!(
                    "{path} has no segments and no live partitions: give a partition's folder, \
                     such as orders-0, or a broker's log directory"
                )));
            }
            found.sort_by_cached_key(|found| found.as_ref().ok().map(|f| f.partition.clone()));
            Ok(found)
        })
        .await
    }

    fn read(path: &Path, checkpoints: Arc<Checkpoints>) -> Result<Self> {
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
            checkpoints,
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

    /// The partition's entry in the broker's high watermark checkpoint.
    pub(super) fn high_watermark(&self) -> Result<Row> {
        self.row(HIGH_WATERMARKS)
    }

    /// The broker's log start if that is above its first file's base, or else 0.
    pub(super) fn checkpointed_start(&self) -> Result<i64> {
        Ok(self.row(LOG_STARTS)?.offset().unwrap_or(0))
    }

    /// Whether `DeleteRecords` is known to be what moved the log start to `start`. On a follower, the
    /// leader's retention moves it too, but only to where one of the leader's segments begins.
    pub(super) fn was_deleted_on_request(&self, listing: &Listing, start: i64) -> Result<bool> {
        if start == 0 || !self.path.parent().is_some_and(may_have_followed) {
            return Ok(true);
        }
        let Some(base) = listing.bases.iter().rfind(|base| **base < start) else {
            return Ok(false);
        };
        let mut file = SegmentFile::open(&segment_file(&self.path, *base, "log"), *base)?;
        while let Some(batch) = file.next_active_batch()? {
            if batch.next_offset() > start {
                return Ok(batch.base_offset() < start);
            }
        }
        Ok(false)
    }

    fn row(&self, checkpoint: &str) -> Result<Row> {
        let file = self.path.with_file_name(checkpoint);
        self.checkpoints.row(&file, self.partition.name())
    }

    /// `checkpoint`, preceded by the epochs of the batches below its start. It begins later than the
    /// log after a recovery, an upgrade or a `DeleteRecords`.
    pub(super) fn extend_history(
        &self,
        listing: &Listing,
        checkpoint: &EpochHistory,
    ) -> Result<EpochHistory> {
        let (first, start) = (listing.bases.first().copied(), checkpoint.start());
        let (Some(first), Some(start)) = (first, start.filter(|_| first < start)) else {
            return Ok(checkpoint.clone());
        };
        let below = self.scan_history(listing, start)?;
        let oldest = checkpoint
            .entries()
            .iter()
            .take(1)
            .map(|(epoch, _)| (*epoch, first));
        Ok(EpochHistory::new(oldest)?.extended(&below.extended(checkpoint)))
    }

    /// Reads the batches below `limit` for their epochs. Each epoch is taken to start where the
    /// batches before it end, since compaction may have removed its real start.
    pub(super) fn scan_history(&self, listing: &Listing, limit: i64) -> Result<EpochHistory> {
        let mut entries: Vec<(i32, i64)> = Vec::new();
        let mut end = listing.bases.first().copied().unwrap_or(0);
        for index in 0..listing.bases.partition_point(|base| *base < limit) {
            let (offsets, active) = (listing.offsets(index), index + 1 == listing.bases.len());
            let path = segment_file(&self.path, offsets.start, "log");
            let mut file = SegmentFile::open_at(&path, 0, offsets.clone())?;
            loop {
                let position = file.position();
                let batch = if active {
                    file.next_active_batch()?
                } else {
                    file.next_batch()?
                };
                let Some(batch) = batch.filter(|batch| batch.base_offset() < limit) else {
                    break;
                };
                let (epoch, last) = (batch.epoch().max(0), entries.last().map(|entry| entry.0));
                if batch.epoch() != -1 && Some(epoch) < last {
                    let message = format!("position {position}: the epoch falls to {epoch}");
                    return Err(Error::corrupt(message).context(path.display()));
                }
                if Some(epoch) > last {
                    entries.push((epoch, end));
                }
                end = batch.next_offset();
            }
            listing.check_gap(&self.path, file.next_offset()..offsets.end.min(limit))?;
        }
        EpochHistory::new(entries)
    }
}

fn has_segments(dir: &Path) -> Result<bool> {
    Ok(!Listing::read(dir)?.bases.is_empty())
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
