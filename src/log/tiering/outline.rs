//! A summary of a segment file: enough to plan with, and to identify its content. All of this
//! blocks.

use std::fs::Metadata;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};

use crate::format::{Batch, EpochHistory, Uuid};
use crate::log::folder::SegmentFile;
use crate::{Error, Result};

/// Changes whenever a file is written or replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Stamp(u64, Option<SystemTime>, Option<SystemTime>);

impl Stamp {
    pub(super) fn of(path: &Path) -> Result<Self> {
        let stamp =
            |found: Metadata| Self(found.len(), found.modified().ok(), found.created().ok());
        std::fs::metadata(path)
            .map(stamp)
            .map_err(|error| Error::io("read", path, error))
    }
}

#[derive(Debug, Clone)]
pub(super) struct Outline {
    pub(super) path: PathBuf,
    /// The segment itself, if it is in no file. The path is then only a name.
    pub(super) memory: Option<Bytes>,
    /// The offsets that it covers.
    pub(super) offsets: Range<i64>,
    /// The bytes of its batches in those offsets.
    pub(super) size: u64,
    /// A digest of every batch's offset, epoch and CRC.
    digest: u64,
    /// The offset after the last batch.
    pub(super) end: i64,
    last_position: u64,
    pub(super) max_timestamp: i64,
    /// Each epoch of its batches, from the first of them to the end of the last. -1 is for none.
    pub(super) runs: Vec<(i32, Range<i64>)>,
    /// Whether a record is missing before the end of the last batch.
    pub(super) has_gaps: bool,
    /// Bytes after the last batch that do not form a whole batch.
    pub(super) torn: u64,
}

/// Makes an [`Outline`] from a file's batches.
pub(super) struct Outliner(Outline, Digest);

impl Outliner {
    pub(super) fn new(path: &Path, offsets: Range<i64>) -> Self {
        let outline = Outline {
            path: path.to_owned(),
            memory: None,
            end: offsets.start,
            offsets,
            size: 0,
            digest: 0,
            last_position: 0,
            max_timestamp: -1,
            runs: Vec::new(),
            has_gaps: false,
            torn: 0,
        };
        Self(outline, Digest::new(CrcAlgorithm::Crc64Nvme))
    }

    pub(super) fn append(&mut self, batch: &Batch) {
        let (outline, end) = (&mut self.0, batch.next_offset());
        self.1.update(batch.fingerprint());
        outline.has_gaps |= i64::from(batch.record_count()) < end - outline.end;
        match outline.runs.last_mut() {
            Some((epoch, run)) if *epoch == batch.epoch() => run.end = end,
            _ => outline.runs.push((batch.epoch(), batch.base_offset()..end)),
        }
        outline.max_timestamp = outline.max_timestamp.max(batch.max_timestamp());
        (outline.last_position, outline.end) = (outline.size, end);
        outline.size += batch.size() as u64;
    }

    pub(super) fn finish(self) -> Outline {
        Outline {
            digest: self.1.finalize(),
            ..self.0
        }
    }
}

impl Outline {
    /// Reads and validates a whole closed file.
    pub(super) fn of_closed(path: &Path, offsets: Range<i64>) -> Result<Self> {
        Self::of_whole(path, None, offsets)
    }

    /// As [`of_closed`](Self::of_closed), for a segment that may be in memory.
    pub(super) fn of_whole(
        path: &Path,
        memory: Option<Bytes>,
        offsets: Range<i64>,
    ) -> Result<Self> {
        let mut outliner = Outliner::new(path, offsets.clone());
        outliner.0.memory = memory;
        let mut file = outliner.0.open(0, offsets)?;
        while let Some(batch) = file.next_batch()? {
            outliner.append(&batch);
        }
        Ok(outliner.finish())
    }

    /// Reads a file that may still grow or be cut, as far as it has whole batches below `limit`.
    pub(super) fn of_open(path: &Path, base: i64, limit: i64) -> Result<Self> {
        let (mut file, mut outliner) = (
            SegmentFile::open(path, base)?,
            Outliner::new(path, base..base),
        );
        let torn = loop {
            match file.next_active_batch()? {
                Some(batch) if batch.next_offset() <= limit => outliner.append(&batch),
                Some(_) => break 0,
                None => break file.size() - file.position(),
            }
        };
        let mut outline = outliner.finish();
        (outline.offsets.end, outline.torn) = (outline.end, torn);
        Ok(outline)
    }

    /// Reads it from `position`, where its batches must lie within `offsets`.
    pub(super) fn open(&self, position: u64, offsets: Range<i64>) -> Result<SegmentFile> {
        match &self.memory {
            Some(bytes) => Ok(SegmentFile::in_memory(&self.path, bytes, position, offsets)),
            None => SegmentFile::open_at(&self.path, position, offsets),
        }
    }

    pub(super) fn name(&self) -> String {
        format!("{:020}.log", self.offsets.start)
    }

    /// Identifies its content.
    pub(super) fn content(&self) -> (u64, u64) {
        (self.size, self.digest)
    }

    /// The segment's id, which is a digest of it. So a listing shows that a file is tiered, and a
    /// retry overwrites what a failed attempt left.
    pub(super) fn id(&self, history: &EpochHistory) -> Uuid {
        let name = format!("{} {:016x}", self.describe(history), self.digest);
        Uuid::from_name(name.as_bytes())
    }

    /// The id that version 0.1 gave the segment: a digest of its last batch.
    pub(super) fn id_by_last_batch(&self, history: &EpochHistory) -> Result<Uuid> {
        let mut file = self.open(self.last_position, self.offsets.clone())?;
        let last = file.next_batch()?.filter(|_| self.size > 0);
        let last = last.as_ref().map_or(&[][..], |batch| batch.bytes());
        Ok(Uuid::from_name(
            &[self.describe(history).as_bytes(), last].concat(),
        ))
    }

    fn describe(&self, history: &EpochHistory) -> String {
        let epochs = history.slice(self.offsets.clone());
        format!("{:?} {} {:?}", self.offsets, self.size, epochs.entries())
    }

    /// Whether `history` gives each of its batches the epoch that it has.
    pub(super) fn agrees_with(&self, history: &EpochHistory) -> bool {
        let owns = |epoch, offset| epoch == -1 || history.epoch_at(offset) == Some(epoch);
        let mut runs = self.runs.iter();
        history.epoch_at(self.offsets.start).is_some()
            && runs.all(|(epoch, run)| owns(*epoch, run.start) && owns(*epoch, run.end - 1))
    }

    /// Whether some offset that it covers has no record.
    pub(super) fn is_sparse(&self) -> bool {
        self.has_gaps || self.end < self.offsets.end
    }
}
