//! Which partition a folder holds, and under which epochs.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::directory::{
    CLEANED, CLUSTER_METADATA, CheckpointRow, HIGH_WATERMARKS, LOG_STARTS, LogDirectory,
};
use super::files::{
    EPOCH_CHECKPOINT, FileListing, PARTITION_METADATA, read_optional, segment_file,
};
use crate::format::{
    EpochHistory, ProducerState, Uuid, offset_index_floor, parse_partition_metadata,
};
use crate::log::SegmentFile;
use crate::log::bookmarks::Bookmark;
use crate::storage::{TopicIdPartition, TopicPartition};
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

/// Kafka gives these endings to folders that are being deleted or moved, or that are strays.
const NOT_LIVE: [&str; 3] = ["-delete", "-future", "-stray"];

/// A file of this size is sooner scanned than its index is read, which Kafka pads to 10 MiB while it is active.
const SCANNED: u64 = 1 << 20;

/// A Kafka partition folder, `<topic>-<partition>`. segue never writes to it.
#[derive(Debug, Clone)]
pub struct PartitionFolder {
    path: PathBuf,
    partition: TopicIdPartition,
    directory: Arc<LogDirectory>,
}

impl PartitionFolder {
    /// Reads the folder's name and its `partition.metadata`. Where there is none, the topic id is
    /// derived from the topic's name.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref().to_owned();
        blocking(move || Self::read(&path, None)).await
    }

    /// The partition at `path` or, if that is a broker's log directory, the live partitions in it.
    /// It fails if any of them cannot be read.
    pub async fn discover(path: impl AsRef<Path>) -> Result<Vec<Self>> {
        Self::discover_each(path).await?.into_iter().collect()
    }

    /// As [`discover`](Self::discover), with an error in place of each partition that cannot be read,
    /// or that the broker's checkpoint lists and is not there.
    pub async fn discover_each(path: impl AsRef<Path>) -> Result<Vec<Result<Self>>> {
        let path = path.as_ref().to_owned();
        blocking(move || {
            if has_segments(&path)? {
                return Ok(vec![Ok(Self::read(&path, None)?)]);
            }
            Self::read_all(&path)
        })
        .await
    }

    fn read_all(path: &Path) -> Result<Vec<Result<Self>>> {
        let directory = Arc::new(LogDirectory::new(path));
        // A damaged checkpoint fails each partition that needs it.
        let mut expected = BTreeSet::from_iter(directory.partitions().unwrap_or_default());
        let failed = |error| Error::io("list", path, error);
        let mut found = Vec::new();
        for entry in std::fs::read_dir(path).map_err(failed)? {
            let child = entry.map_err(failed)?.path();
            let name = match name_of(&child) {
                Ok(name) if name.topic() != CLUSTER_METADATA && child.is_dir() => name,
                _ => {
                    retired(&child).map(|name| expected.remove(&name));
                    continue;
                }
            };
            let read = |any: bool| any.then(|| Self::read(&child, Some(&directory)));
            match has_segments(&child).map_or_else(|error| Some(Err(error)), read) {
                None => continue,
                // The broker has just deleted it.
                Some(Err(_)) if !child.exists() => {}
                Some(folder) => found.push(folder),
            }
            expected.remove(&name);
        }
        let path = path.display();
        found.extend(expected.iter().map(|name| {
            let message =
                format!("{path}: {HIGH_WATERMARKS} lists {name}, but it has no segments there");
            Err(Error::new(ErrorKind::NotFound, message))
        }));
        if found.is_empty() && !directory.is_broker_log_dir() {
            return Err(Error::invalid(format!(
                "{path} has no segments and no live partitions: give a partition's folder, such as \
                 orders-0, or a broker's log directory"
            )));
        }
        found.sort_by_cached_key(|found| found.as_ref().ok().map(|f| f.partition.clone()));
        Ok(found)
    }

    pub(super) fn read(path: &Path, directory: Option<&Arc<LogDirectory>>) -> Result<Self> {
        let failed = |error| Error::io("open", path, error);
        let real = path.canonicalize().map_err(failed)?;
        // The folder may be a link to another disk. Its name and its checkpoints are then the link's.
        let given = std::path::absolute(path).map_err(failed)?;
        let given = given.file_name().map_or(&real, |_| &given);
        let beside = |path: &Path| Arc::new(LogDirectory::new(path.parent().unwrap_or(path)));
        let mut directory = directory.cloned().unwrap_or_else(|| beside(given));
        if given.is_symlink() && !directory.has_checkpoints() {
            directory = beside(&real);
        }
        let name = name_of(given)?;
        let id = read_topic_id(&real)?;
        let partition = match id {
            Some(id) => name.with_id(id),
            None => name.with_id(Uuid::default()).with_derived_id(),
        };
        Ok(Self {
            path: real,
            partition,
            directory,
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

    /// The file of the segment at `base`.
    pub(super) fn log(&self, base: i64) -> PathBuf {
        segment_file(&self.path, base, "log")
    }

    /// Opens the segment that has `offsets`, after some batch that ends below `offset` or else at its start. The `bookmark`
    /// is at such a batch, unless the file has been replaced.
    pub(super) fn seek(
        &self,
        offsets: Range<i64>,
        offset: i64,
        bookmark: Option<Bookmark>,
    ) -> Result<SegmentFile> {
        let base = offsets.start;
        let path = self.log(offsets.start);
        let anchored = |position: u64| {
            let mut file = SegmentFile::open_at(&path, position, offsets.clone()).ok()?;
            (file.next_batch().ok()??.last_offset() < offset).then_some(file)
        };
        let exact = bookmark.filter(|mark| mark.offset == offset);
        if let Some(file) = exact.and_then(|mark| anchored(mark.position)) {
            return Ok(file);
        }
        let file = SegmentFile::open_at(&path, 0, offsets.clone())?;
        let needs_index = offset > base && file.size() > SCANNED;
        let index = needs_index.then(|| read_optional(&segment_file(&self.path, base, "index")));
        let hints = index.and_then(|index| index.ok().flatten());
        let indexed = offset_index_floor(&hints.unwrap_or_default(), base, offset);
        let nearest = indexed.max(bookmark.map(|mark| mark.position));
        Ok(nearest.and_then(anchored).unwrap_or(file))
    }

    fn row(&self, checkpoint: &'static str) -> Result<CheckpointRow> {
        self.directory.row(checkpoint, self.partition.name())
    }

    /// Fails if the topic was deleted and made again, which leaves a new log under the same path.
    pub(super) fn check_same_topic(&self) -> Result<()> {
        let path = self.path.display();
        let opened = self.partition.topic_id();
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
    pub(super) fn high_watermark(&self) -> Result<CheckpointRow> {
        self.row(HIGH_WATERMARKS)
    }

    /// The broker's log start if that is above its first file's base, or else 0.
    pub(super) fn checkpointed_start(&self) -> Result<i64> {
        Ok(self.row(LOG_STARTS)?.offset().unwrap_or(0))
    }

    /// The offset below which the broker says that its cleaner has been. A damaged file says nothing.
    pub(super) fn cleaned_below(&self) -> Option<i64> {
        self.row(CLEANED).ok()?.offset()
    }

    /// A closed file that ends at a `gap` before the next was compacted, or a file between them is missing. It is a
    /// loss unless the broker's own files show that the cleaner has been there. `has_gaps` says whether the file with
    /// some offsets lacks a record before its last.
    pub(super) fn check_cleaned(
        &self,
        listing: &FileListing,
        gap: Range<i64>,
        has_gaps: impl Fn(Range<i64>) -> bool,
    ) -> Result<()> {
        if gap.is_empty() {
            return Ok(());
        }
        let own = listing.index_of(gap.start);
        let cleaned_below = self.cleaned_below();
        // The cleaner goes from the oldest file on, so gaps within one show it for all before.
        let mut witnesses = own + usize::from(cleaned_below.is_some())..listing.bases.len();
        let was_cleaned =
            cleaned_below >= Some(gap.end) || witnesses.any(|at| has_gaps(listing.offsets(at)));
        // Kafka deletes a segment's indexes with it, and the cleaner does too.
        let has_index =
            listing.bases[own] < gap.start && segment_file(&self.path, gap.start, "index").exists();
        if was_cleaned && !has_index {
            return Ok(());
        }
        let message = format!(
            "{} is missing, and with it offsets {} to {}; restore it or, if compaction removed those records, keep \
             the folder beside its broker's {CLEANED}, or upload it with --compacted",
            self.log(gap.start).display(),
            gap.start,
            gap.end - 1
        );
        Err(Error::new(ErrorKind::Missing, message).with_offsets(gap))
    }

    pub(super) fn cluster_id(&self) -> Result<Option<String>> {
        self.directory.cluster_id()
    }

    /// The broker's producer snapshot for `offset`, if it has a good one.
    pub(crate) fn producers_at(&self, offset: i64) -> Result<Option<ProducerState>> {
        let bytes = read_optional(&segment_file(&self.path, offset, "snapshot"))?;
        Ok(bytes.and_then(|bytes| ProducerState::parse(&bytes).ok()))
    }

    /// Whether `DeleteRecords` is known to be what moved the log start to `start`. The retention of a tiered topic moves it
    /// too, and on a follower so does the leader's, but only to where one of the leader's segments begins.
    pub(super) fn was_deleted_on_request(&self, listing: &FileListing, start: i64) -> Result<bool> {
        let Some(base) = listing
            .bases
            .iter()
            .rfind(|base| **base <= start)
            .filter(|base| **base < start)
        else {
            return Ok(start == 0);
        };
        if !self.directory.may_have_followed() {
            return Ok(true);
        }
        let mut file = SegmentFile::open(&self.log(*base), *base)?;
        while let Some(batch) = file.next_active_batch()? {
            if batch.next_offset() > start {
                return Ok(batch.base_offset() < start);
            }
        }
        Ok(false)
    }

    /// `checkpoint`, preceded by the epochs of the batches below its start. It begins later than the
    /// log after a recovery, an upgrade or a `DeleteRecords`.
    pub(super) fn extend_history(
        &self,
        listing: &FileListing,
        checkpoint: &EpochHistory,
    ) -> Result<EpochHistory> {
        let first = listing.bases.first().copied();
        let start = checkpoint.start();
        let (Some(first), Some(start)) = (first, start.filter(|_| first < start)) else {
            return Ok(checkpoint.clone());
        };
        let below = self.scan_history(listing, start)?;
        let oldest = checkpoint.entries().first().map(|entry| (entry.0, first));
        Ok(EpochHistory::new(oldest)?.extended(&below.extended(checkpoint)))
    }

    /// Reads the batches below `limit` for their epochs. Each epoch is taken to start where the
    /// batches before it end, since compaction may have removed its real start.
    pub(super) fn scan_history(&self, listing: &FileListing, limit: i64) -> Result<EpochHistory> {
        let mut entries: Vec<(i32, i64)> = Vec::new();
        let mut end = listing.bases.first().copied().unwrap_or(0);
        for index in 0..listing.bases.partition_point(|base| *base < limit) {
            let offsets = listing.offsets(index);
            let active = index + 1 == listing.bases.len();
            let path = self.log(offsets.start);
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
                let epoch = batch.epoch().max(0);
                let last = entries.last().map(|entry| entry.0);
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
    Ok(!FileListing::read(dir)?.bases.is_empty())
}

fn read_topic_id(dir: &Path) -> Result<Option<Uuid>> {
    let file = dir.join(PARTITION_METADATA);
    let bytes = read_optional(&file)?.filter(|bytes| !bytes.is_empty());
    let id = bytes.as_deref().map(parse_partition_metadata).transpose();
    id.map_err(|error| error.context(file.display()))
}

/// The partition that a folder had before the broker renamed it, as to `orders-0.<id>-delete`.
fn retired(path: &Path) -> Option<TopicPartition> {
    let name = path.file_name()?.to_str()?;
    let name = NOT_LIVE.iter().find_map(|end| name.strip_suffix(end))?;
    name.rsplit_once('.')?.0.parse().ok()
}

fn name_of(path: &Path) -> Result<TopicPartition> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = match NOT_LIVE.iter().find(|end| name.ends_with(*end)) {
        Some(end) => Err(Error::invalid(format!("a {end} folder is not live"))),
        None => name.parse(),
    };
    name.map_err(|error| error.context(path.display()))
}
