//! A summary of a segment file: enough to plan with, and to identify its content. All of this
//! blocks.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use parking_lot::Mutex;

use crate::format::{Batch, EpochHistory, Format, Uuid};
use crate::log::SegmentFile;
use crate::{Error, Result};

/// Bytes between the positions that an outline remembers, and of an opaque file that are read at a time.
const STRIDE: u64 = 1 << 20;

/// A file's time is coarser than the clock, so two writes this close together can have the same.
const TICK: Duration = Duration::from_millis(50);

/// Changes whenever a file is written or replaced.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileVersion(u64, Option<SystemTime>, Option<SystemTime>);

impl FileVersion {
    pub(crate) fn of(path: &Path) -> Result<Self> {
        let stamp =
            |found: Metadata| Self(found.len(), found.modified().ok(), found.created().ok());
        std::fs::metadata(path)
            .map(stamp)
            .map_err(|error| Error::io("read", path, error))
    }

    pub(crate) fn size(self) -> u64 {
        self.0
    }

    /// Whether any later write is sure to change it.
    pub(crate) fn is_settled(self) -> bool {
        self.1
            .is_some_and(|at| !at.elapsed().is_ok_and(|age| age < TICK))
    }
}

/// The outlines of closed files, so that each is read once.
#[derive(Clone, Default)]
pub(crate) struct Outlines(Arc<Mutex<HashMap<PathBuf, (FileVersion, Outline)>>>);

impl Outlines {
    pub(crate) fn of(&self, path: &Path, offsets: Range<i64>) -> Result<Outline> {
        let mut known = self.0.lock();
        let stamp = FileVersion::of(path)?;
        if let Some((seen, outline)) = known.get(path)
            && (*seen, &outline.offsets) == (stamp, &offsets)
        {
            return Ok(outline.clone());
        }
        let outline = Outline::of_whole(Format::default(), path, None, offsets)?;
        known.insert(path.to_owned(), (stamp, outline.clone()));
        Ok(outline)
    }

    pub(crate) fn forget_below(&self, offset: i64) {
        let mut known = self.0.lock();
        known.retain(|_, (_, outline)| outline.offsets.start >= offset);
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Outline {
    pub(crate) path: PathBuf,
    /// The segment itself, if it is in no file. The path is then only a name.
    pub(crate) memory: Option<Bytes>,
    /// The offsets that it covers.
    pub(crate) offsets: Range<i64>,
    pub(super) format: Format,
    /// The bytes of its header, and of its batches in those offsets.
    pub(crate) size: u64,
    /// Those of the header, in which replicas may differ.
    header: u64,
    /// A digest of every batch's fingerprint.
    digest: u64,
    /// The offset after the last batch.
    pub(crate) end: i64,
    last_position: u64,
    /// Some batches' base offsets and positions, in order.
    seeks: Vec<(i64, u64)>,
    /// The broker's own index, if it is in a format that segue was not given.
    pub(super) opaque_index: Option<Bytes>,
    pub(crate) max_timestamp: i64,
    /// Each epoch of its batches, from the first of them to the end of the last. -1 is for none.
    pub(crate) runs: Vec<(i32, Range<i64>)>,
    /// Whether a record is missing before the end of the last batch.
    pub(crate) has_gaps: bool,
    /// Bytes after the last batch that do not form a whole batch.
    pub(crate) torn: u64,
}

/// Makes an [`Outline`] from a file's batches.
pub(crate) struct Outliner(Outline, Digest);

impl Outliner {
    pub(crate) fn new(path: &Path, offsets: Range<i64>) -> Self {
        let outline = Outline {
            path: path.to_owned(),
            end: offsets.start,
            offsets,
            ..Outline::default()
        };
        Self(outline, Digest::new(CrcAlgorithm::Crc64Nvme))
    }

    /// For the batches of `format` that follow a header of `bytes`.
    pub(super) fn after_header(mut self, format: Format, bytes: u64) -> Self {
        (self.0.format, self.0.header, self.0.size) = (format, bytes, bytes);
        self
    }

    pub(crate) fn append(&mut self, batch: &Batch) {
        let outline = &mut self.0;
        let end = batch.next_offset();
        self.1.update(batch.fingerprint());
        outline.has_gaps |= i64::from(batch.record_count()) < end - outline.end;
        match outline.runs.last_mut() {
            Some((epoch, run)) if *epoch == batch.epoch() => run.end = end,
            _ => outline.runs.push((batch.epoch(), batch.base_offset()..end)),
        }
        outline.max_timestamp = outline.max_timestamp.max(batch.max_timestamp());
        if outline.size >= outline.seeks.last().map_or(0, |seek| seek.1) + STRIDE {
            outline.seeks.push((batch.base_offset(), outline.size));
        }
        (outline.last_position, outline.end) = (outline.size, end);
        outline.size += batch.size() as u64;
    }

    pub(crate) fn append_opaque(&mut self, piece: &[u8]) {
        self.1.update(piece);
        self.0.size += piece.len() as u64;
        self.0.end = self.0.offsets.end;
        self.0.opaque_index = Some(Bytes::new());
    }

    pub(crate) fn finish(mut self) -> Outline {
        self.0.digest = self.1.finalize();
        self.0
    }
}

impl Outline {
    /// Reads and validates a whole closed segment.
    pub(crate) fn of_whole(
        format: Format,
        path: &Path,
        memory: Option<Bytes>,
        offsets: Range<i64>,
    ) -> Result<Self> {
        let mut outliner = Outliner::new(path, offsets.clone());
        (outliner.0.format, outliner.0.memory) = (format, memory);
        let mut file = outliner.0.open(0, offsets)?;
        let mut outliner = outliner.after_header(format, file.header()?.len() as u64);
        while let Some(batch) = file.next_batch()? {
            outliner.append(&batch);
        }
        Ok(outliner.finish())
    }

    /// Reads an opaque segment, of which only the bytes can be digested. `each` is
    /// given them too. Returns the file that they came from, if any.
    pub(super) fn of_opaque(
        path: &Path,
        memory: Option<Bytes>,
        offsets: Range<i64>,
        mut each: impl FnMut(&[u8]),
    ) -> Result<(Self, Option<File>)> {
        let mut outliner = Outliner::new(path, offsets.clone());
        let mut take = |piece: &[u8]| {
            outliner.append_opaque(piece);
            each(piece);
            piece.len()
        };
        let mut read = || -> std::io::Result<Option<File>> {
            if let Some(bytes) = &memory {
                take(bytes);
                return Ok(None);
            }
            let mut file = BufReader::with_capacity(STRIDE as usize, File::open(path)?);
            while let length @ 1.. = take(file.fill_buf()?) {
                file.consume(length);
            }
            Ok(Some(file.into_inner()))
        };
        let file = read().map_err(|error| Error::io("read", path, error))?;
        outliner.0.memory = memory;
        Ok((outliner.finish(), file))
    }

    /// Reads a file that may still grow or be cut, as far as it has whole batches below `limit`.
    pub(crate) fn of_open(path: &Path, base: i64, limit: i64) -> Result<Self> {
        let mut file = SegmentFile::open(path, base)?;
        let mut outliner = Outliner::new(path, base..base);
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
    pub(crate) fn open(&self, position: u64, offsets: Range<i64>) -> Result<SegmentFile> {
        match &self.memory {
            Some(bytes) => Ok(SegmentFile::in_memory(
                self.format,
                &self.path,
                bytes,
                position,
                offsets,
            )),
            None => SegmentFile::open_as(self.format, &self.path, position, offsets),
        }
    }

    /// Its batches that have any of `offsets`.
    pub(super) fn batches(
        &self,
        offsets: Range<i64>,
    ) -> impl Iterator<Item = Result<Batch>> + use<> {
        let seek = self.seeks.iter().rfind(|seek| seek.0 <= offsets.start);
        let mut file = Some(self.open(seek.map_or(0, |seek| seek.1), self.offsets.start..i64::MAX));
        let size = self.size;
        let next = move || {
            let mut open = match file.take()? {
                Ok(open) => Some(open).filter(|open| open.position() < size)?,
                Err(error) => return Some(Err(error)),
            };
            let batch = open.next_batch().transpose()?;
            file = batch.is_ok().then_some(Ok(open));
            Some(batch)
        };
        let Range { start, end } = offsets;
        std::iter::from_fn(next)
            .skip_while(move |batch| batch.as_ref().is_ok_and(|b| b.next_offset() <= start))
            .take_while(move |batch| !batch.as_ref().is_ok_and(|b| b.base_offset() >= end))
    }

    pub(crate) fn name(&self) -> std::path::Display<'_> {
        self.path.display()
    }

    pub(super) fn is_kafka(&self) -> bool {
        self.format.is_kafka() && self.opaque_index.is_none()
    }

    /// Identifies its content.
    pub(crate) fn content(&self) -> (u64, u64) {
        (self.size, self.digest)
    }

    /// The digest that the ids of its copies are made from, so that a listing shows that it is tiered.
    pub(crate) fn id(&self, history: &EpochHistory) -> Uuid {
        let format = if self.is_kafka() { "" } else { "opaque " };
        let name = format!("{format}{} {:016x}", self.describe(history), self.digest);
        Uuid::from_name(name.as_bytes())
    }

    /// The id that version 0.1 gave the segment: a digest of its last batch.
    pub(crate) fn id_by_last_batch(&self, history: &EpochHistory) -> Result<Uuid> {
        let mut file = self.open(self.last_position, self.offsets.clone())?;
        let last = file.next_batch()?.filter(|_| self.size > 0);
        let last = last.as_ref().map_or(&[][..], |batch| batch.bytes());
        let name = [self.describe(history).as_bytes(), last].concat();
        Ok(Uuid::from_name(&name))
    }

    fn describe(&self, history: &EpochHistory) -> String {
        let epochs = history.slice(self.offsets.clone());
        format!(
            "{:?} {} {:?}",
            self.offsets,
            self.size - self.header,
            epochs.entries()
        )
    }

    /// Whether `history` gives each of its batches the epoch that it has.
    pub(crate) fn agrees_with(&self, history: &EpochHistory) -> bool {
        let owns = |epoch, offset| epoch == -1 || history.epoch_at(offset) == Some(epoch);
        let mut runs = self.runs.iter();
        history.epoch_at(self.offsets.start).is_some()
            && runs.all(|(epoch, run)| owns(*epoch, run.start) && owns(*epoch, run.end - 1))
    }

    /// Whether some offset that it covers has no record.
    pub(crate) fn is_sparse(&self) -> bool {
        self.has_gaps || self.end < self.offsets.end
    }
}
