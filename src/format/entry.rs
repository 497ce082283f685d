//! What segue needs to know of a record format. Kafka's is [one implementation](super::kafka).

use std::fmt;
use std::ops::RangeInclusive;

use super::kafka::Kafka;
use crate::{Error, ErrorKind, Result, limits};

/// How a segment's bytes divide into entries. Implement it for a log that is not in Kafka's format, and give it to
/// [`Segue::format`](crate::Segue::format).
///
/// A segment is an optional header, and then entries up to its last byte. An entry has one or more consecutive
/// offsets, and becomes one [`Batch`](super::Batch). Answers that cannot be true, and your own errors, are reported as
/// [`Corrupt`](ErrorKind::Corrupt). An entry over [`BATCH_BYTES`](limits::BATCH_BYTES) is refused as too large.
///
/// ```
/// use segue::format::{Batch, Entry, RecordFormat};
///
/// /// An offset of 8 bytes, a length of 1, and then that many bytes.
/// struct Tiny;
///
/// impl RecordFormat for Tiny {
///     fn name(&self) -> &str {
///         "tiny"
///     }
///
///     fn entry(&self, bytes: &[u8]) -> segue::Result<Option<Entry>> {
///         let Some(&[offset @ .., length]) = bytes.first_chunk::<9>() else {
///             return Ok(None);
///         };
///         let offset = i64::from_be_bytes(offset);
///         Ok(Some(Entry::new(9 + usize::from(length), offset..=offset)))
///     }
/// }
///
/// let batches = Batch::split(&Tiny, b"\0\0\0\0\0\0\0\x07\x02hi"[..].into())?;
/// assert_eq!((batches[0].base_offset(), batches[0].size()), (7, 11));
/// # Ok::<(), segue::Error>(())
/// ```
pub trait RecordFormat: Send + Sync {
    /// It is stored with each segment, and a reader whose format has another name is refused. Never change it.
    fn name(&self) -> &str;

    /// Where the first entry begins in the segment that starts with `bytes`, or `None` if that takes more of them.
    /// The default is 0.
    fn first_entry(&self, bytes: &[u8]) -> Result<Option<usize>> {
        let _ = bytes;
        Ok(Some(0))
    }

    /// Describes the entry at the start of `bytes`, or returns `None` if that takes more of them. They may end before
    /// the entry does, or go on past it.
    fn entry(&self, bytes: &[u8]) -> Result<Option<Entry>>;

    /// Checks one whole entry, as by a CRC of its own. The default accepts all.
    ///
    /// segue's checksums cover a segment from its upload on. This finds what was damaged on disk before that.
    fn check(&self, entry: &[u8]) -> Result<()> {
        let _ = entry;
        Ok(())
    }
}

/// What a [`RecordFormat`] says of one entry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use]
pub struct Entry {
    pub(super) size: usize,
    pub(super) base_offset: i64,
    pub(super) last_offset: i64,
    pub(super) max_timestamp: i64,
    pub(super) epoch: i32,
    /// How many records it has, if it is Kafka's.
    pub(super) kafka_records: Option<u32>,
}

impl Entry {
    /// An entry of `size` bytes in all, which has `offsets`.
    pub fn new(size: usize, offsets: RangeInclusive<i64>) -> Self {
        Self {
            size,
            base_offset: *offsets.start(),
            last_offset: *offsets.end(),
            max_timestamp: -1,
            epoch: -1,
            kafka_records: None,
        }
    }

    /// The time of its newest record, in milliseconds since the Unix epoch. With none, no search by time finds it,
    /// and retention by age goes by the time of upload.
    pub fn max_timestamp(mut self, timestamp: i64) -> Self {
        self.max_timestamp = timestamp;
        self
    }

    /// The epoch of the leader that appended it, which is then checked against the log's history. With none, it is
    /// taken from there.
    pub fn epoch(mut self, epoch: i32) -> Self {
        self.epoch = epoch;
        self
    }
}

/// A log's format, whose answers are checked. The default is Kafka's.
#[derive(Clone, Copy, Default)]
pub(crate) struct Format(Option<&'static dyn RecordFormat>);

impl Format {
    pub(crate) fn of_host(format: &'static dyn RecordFormat) -> Self {
        Self(Some(format))
    }

    pub(crate) fn is_kafka(self) -> bool {
        self.0.is_none()
    }

    /// What a manifest calls it. Kafka's goes without saying.
    pub(crate) fn stored_name(self) -> Option<&'static str> {
        self.0.map(RecordFormat::name)
    }

    /// The size of the header that `bytes` begin with, in a segment of `left` bytes.
    pub(super) fn header_size(self, bytes: &[u8], left: u64) -> Result<Option<u64>> {
        let size = self.ask(|format| format.first_entry(bytes))?;
        size.map(|size| fitting("header", size, left)).transpose()
    }

    /// The entry that `bytes` begin with, `left` bytes before the end.
    pub(super) fn entry(self, bytes: &[u8], left: u64) -> Result<Option<Entry>> {
        let Some(entry) = self.ask(|format| format.entry(bytes))? else {
            return Ok(None);
        };
        let first = entry.base_offset;
        let last = entry.last_offset;
        if fitting("batch", entry.size, left)? == 0 {
            return Err(Error::corrupt("the batch has the impossible length 0"));
        }
        let is_span = (0..=last).contains(&first) && last - first <= i64::from(i32::MAX);
        if !is_span || last == i64::MAX {
            let message = format!("the batch has the impossible offsets {first} to {last}");
            return Err(Error::corrupt(message));
        }
        Ok(Some(entry))
    }

    pub(super) fn check(self, entry: &[u8]) -> Result<()> {
        self.ask(|format| format.check(entry))
    }

    /// A host's error of another kind would be retried, or taken for a missing segment.
    fn ask<T>(self, question: impl Fn(&dyn RecordFormat) -> Result<T>) -> Result<T> {
        let Some(host) = self.0 else {
            return question(&Kafka);
        };
        question(host).map_err(|error| Error::new(ErrorKind::Corrupt, error.to_string()))
    }
}

fn fitting(what: &str, size: usize, left: u64) -> Result<u64> {
    let size = size as u64;
    if size > left {
        let message = format!("the {what} is cut short at {left} of {size} bytes");
        return Err(Error::corrupt(message));
    }
    limits::check(what, size, limits::BATCH_BYTES).map(|()| size)
}

impl fmt::Debug for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.unwrap_or(&Kafka).name())
    }
}
