//! An open partition folder. All of this blocks.
//!
//! A roll syncs the old segment, notes it in the mark, writes its indexes, and then creates the new
//! one. So a segment that has a successor is whole, its successor's snapshot exists, and the mark
//! announces every index.

use std::path::PathBuf;

use super::files::{self, Lock};
use super::mark::{Closed, Gap, ReplicaMark};
use super::segment::ReplicaSegment;
use super::truncate::{FolderContents, truncate};
use super::{log_start, takeover};
use crate::disk::{self, sync_dir};
use crate::format::{Batch, EpochHistory, SegmentIndexer, encode_partition_metadata};
use crate::log::kafka::{EPOCH_CHECKPOINT, PARTITION_METADATA, segment_file};
use crate::replication::{SavedCursor, Shipment};
use crate::storage::TopicPartition;
use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct ReplicaFolder {
    dir: PathBuf,
    name: TopicPartition,
    segment_bytes: u64,
    /// While there is no batch: an empty segment that tells a broker the next offset.
    placeholder: Option<PathBuf>,
    mark: ReplicaMark,
    contents: FolderContents,
    /// What the epoch checkpoint says, once it is known.
    epochs: Option<EpochHistory>,
    /// Every batch below this offset is on disk.
    durable: i64,
    /// Whether the last segment's indexes are written, which another batch would make wrong.
    finished: bool,
    /// After a failed write or sync the state on disk is unknown, until the folder is opened again.
    failure: Option<Error>,
    /// Last, so that it outlives the open segment.
    lock: Lock,
}

impl ReplicaFolder {
    /// Locks and marks the folder, or refuses it untouched, and truncates it to `cursor`.
    pub(super) fn open(
        dir: PathBuf,
        lock: Option<Lock>,
        cursor: &SavedCursor,
        segment_bytes: u64,
    ) -> Result<Self> {
        // Check before locking, to leave no lock file in someone else's folder, and again under the
        // lock, to rule out a race.
        ReplicaMark::find(&dir, Some(cursor))?;
        let lock = lock.map_or_else(|| Lock::take(&dir), Ok)?;
        let mark = ReplicaMark::find(&dir, Some(cursor))?;
        let name = cursor.partition.name().clone();
        if mark.is_none() {
            // A row that an earlier folder of this name left would hide this one's records.
            log_start::set(&dir, &name, None)?;
        }
        let mut mark = mark.unwrap_or_else(|| ReplicaMark::new(cursor));
        takeover::check(&dir, &mark, Some(cursor))?;

        let contents = truncate(&dir, cursor, &mut mark)?;
        // A dead branch's deletion would hide the live one's records.
        log_start::lower(&dir, &name, cursor.position.offset)?;
        let metadata = encode_partition_metadata(cursor.partition.topic_id());
        files::replace(&dir, PARTITION_METADATA, &metadata)?;
        let next =
            Some(cursor.position.offset).filter(|next| *next > 0 && contents.active.is_none());
        let placeholder = next.map(|next| segment_file(&dir, next, "log"));
        placeholder
            .iter()
            .try_for_each(|path| disk::write(path, &[]))?;
        let mut folder = Self {
            dir,
            name,
            placeholder,
            segment_bytes,
            mark,
            contents,
            epochs: None,
            durable: cursor.position.offset,
            finished: false,
            failure: None,
            lock,
        };
        folder.write_epochs(&cursor.history)?;
        Ok(folder)
    }

    pub(super) fn into_lock(self) -> Lock {
        self.lock
    }

    pub(super) fn durable(&self) -> i64 {
        self.durable
    }

    /// Does `work` unless earlier work failed, in which case it fails likewise.
    pub(super) fn unless_failed<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let outcome = work(self);
        self.failure = outcome.as_ref().err().cloned();
        outcome
    }

    /// Writes and syncs those of `group` that come next, and returns the durable offset. The others
    /// are already here, or follow one that is not.
    pub(super) fn append(&mut self, group: &[Shipment]) -> Result<i64> {
        let mut end = self.durable;
        let mut history = None;
        let mut batches = Vec::new();
        for shipment in group {
            if shipment.from <= end && end < shipment.batch.next_offset() {
                batches.push(&shipment.batch);
                (end, history) = (shipment.batch.next_offset(), Some(&shipment.history));
            }
        }
        let epoch = batches.iter().map(|batch| batch.epoch()).max();
        batches
            .into_iter()
            .try_for_each(|batch| self.write(batch, epoch))?;
        if let (Some(history), Some(active)) = (history, &mut self.contents.active) {
            active.sync()?;
            self.write_epochs(history)?;
            self.durable = end;
        }
        Ok(self.durable)
    }

    /// Records that no batch lies between the last one and `offset`.
    pub(super) fn record_gap(&mut self, offset: i64) -> Result<()> {
        // Never less than before: the cursor is still saved at the earlier offset.
        let from = self.end();
        if self.mark.gap.from == from && self.mark.gap.to >= offset {
            return Ok(());
        }
        self.mark.gap = Gap { from, to: offset };
        self.mark.write(&self.dir)
    }

    /// Makes `offset` the log start, if that is inside the folder's segments.
    pub(super) fn delete_records(&mut self, offset: i64) -> Result<()> {
        match self.contents.start {
            Some(start) if start >= offset => Ok(()),
            _ => log_start::set(&self.dir, &self.name, Some(offset)),
        }
    }

    /// Notes the end in the mark, and then writes the last segment's indexes and a snapshot at that
    /// end, as a broker does when it stops.
    pub(super) fn finish(&mut self) -> Result<()> {
        self.finished = true;
        // Not the durable offset: a broker appends after the last batch, whatever gap follows it.
        self.mark.ended = Some(self.end().unwrap_or(0));
        self.mark.unindexed_from = None;
        self.mark.write(&self.dir)?;
        let FolderContents {
            active, producers, ..
        } = &mut self.contents;
        match active {
            Some(active) => active.close(&self.dir, active.end(), producers),
            None => Ok(()),
        }
    }

    /// `epoch` is the highest of its group, so that the mark is written once per group.
    fn write(&mut self, batch: &Batch, epoch: Option<i32>) -> Result<()> {
        let dir = &self.dir;
        let base = batch.base_offset();
        let FolderContents {
            start,
            active,
            producers,
        } = &mut self.contents;
        if self.finished || active.as_ref().is_some_and(|active| base < active.end()) {
            return Err(Error::invalid(format!(
                "{} cannot take the batch at offset {base}: it overlaps the last one, or the sink \
                 was flushed and not started again",
                dir.display()
            )));
        }
        if let Some(path) = self.placeholder.take() {
            std::fs::remove_file(&path).map_err(|error| Error::io("delete", &path, error))?;
            sync_dir(dir)?;
        }
        self.mark.allow(dir, epoch)?;
        if let Some(active) = active.as_mut() {
            if active.has_room_for(batch, self.segment_bytes) {
                return active.append(batch, producers);
            }
            active.sync()?;
            self.mark.closed = Closed {
                below: base,
                bytes: self.mark.closed.bytes + active.size(),
            };
            self.mark.unindexed_from = Some(base);
            self.mark.write(dir)?;
            producers.expire(active.max_timestamp());
            active.close(dir, base, producers)?;
        }
        start.get_or_insert(base);
        let segment = ReplicaSegment::open(dir, base, base, SegmentIndexer::new(base))?;
        active.insert(segment).append(batch, producers)
    }

    /// Brings the epoch checkpoint up to date: the part of `history` that the segments hold.
    fn write_epochs(&mut self, history: &EpochHistory) -> Result<()> {
        let held = self.contents.start.zip(self.end());
        let epochs = held.map_or_else(EpochHistory::default, |(start, end)| {
            history.slice(start..end)
        });
        if self.epochs.as_ref() != Some(&epochs) {
            files::replace(&self.dir, EPOCH_CHECKPOINT, &epochs.encode())?;
            self.epochs = Some(epochs);
        }
        Ok(())
    }

    fn end(&self) -> Option<i64> {
        self.contents.active.as_ref().map(ReplicaSegment::end)
    }
}
