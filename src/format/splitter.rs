//! Cuts a segment's bytes into batches, and checks their order. It does no I/O.
//!
//! A batch's check may not cover its base offset, as Kafka's CRC does not. If damage lowers that, the batch overlaps the one
//! before it. If damage raises it, the batch looks like one after a compacted gap; so after a gap a
//! batch is held back until the next header shows that the two do not overlap.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::ops::Range;

use bytes::{Buf, Bytes};

use super::batch::cut_short;
use super::{Batch, Entry, Format};
use crate::{Error, Result, limits};

/// The fewest bytes that are joined for a format to look at. Most formats' headers are smaller.
const LEAST_JOINED: u64 = 256;

pub(crate) enum Split {
    Batch(Batch),
    /// Push more bytes and ask again.
    NeedsMore,
    /// The next batch is larger than the room given.
    TooLarge,
    End,
}

pub(crate) struct Splitter {
    format: Format,
    pieces: VecDeque<Bytes>,
    buffered: u64,
    /// From the next batch to the end of the segment.
    bytes: Range<u64>,
    /// The offsets that the remaining batches must lie within.
    offsets: Range<i64>,
    /// The next batch, while its bytes arrive.
    described: Option<Entry>,
    /// The format is not asked again until there are this many bytes to show it. It doubles, so that an entry whose
    /// end must be searched for takes linear time.
    wanted: u64,
}

impl Splitter {
    /// `bytes` begin with a batch, or at 0.
    pub(crate) fn new(format: Format, bytes: Range<u64>, offsets: Range<i64>) -> Self {
        Self {
            format,
            described: None,
            wanted: 1,
            pieces: VecDeque::new(),
            buffered: 0,
            bytes,
            offsets,
        }
    }

    /// Where the next batch starts.
    pub(crate) fn position(&self) -> u64 {
        self.bytes.start
    }

    /// The offset after the last batch.
    pub(crate) fn next_offset(&self) -> i64 {
        self.offsets.start
    }

    /// Bytes of the segment that have not been pushed yet.
    pub(crate) fn unread(&self) -> u64 {
        self.left().saturating_sub(self.buffered)
    }

    pub(crate) fn push(&mut self, piece: Bytes) {
        self.buffered += piece.len() as u64;
        self.pieces.push_back(piece);
    }

    /// The next batch, if it has at most `room` bytes. An error names its position and offset.
    pub(crate) fn next(&mut self, room: u64) -> Result<Split> {
        self.try_next(room).map_err(|error| {
            let position = self.position();
            let offset = self.next_offset();
            error.context(format_args!("position {position}, offset {offset}"))
        })
    }

    /// Takes what precedes the segment's first batch, if that is still to come. `None` if it needs more.
    pub(crate) fn header(&mut self) -> Result<Option<Bytes>> {
        let format = self.format;
        let left = self.left();
        if self.bytes.start > 0 || left == 0 {
            return Ok(Some(Bytes::new()));
        }
        let size = self.show(0, |bytes| format.header_size(bytes, left))?;
        Ok(size
            .filter(|size| *size <= self.buffered)
            .map(|size| self.take(size)))
    }

    fn left(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    fn try_next(&mut self, room: u64) -> Result<Split> {
        if self.described.is_none() {
            if self.header()?.is_none() {
                return Ok(Split::NeedsMore);
            }
            if self.left() == 0 {
                return Ok(Split::End);
            }
            self.described = self.entry_at(0)?;
        }
        let Some(entry) = self.described else {
            return Ok(Split::NeedsMore);
        };
        let first = entry.base_offset;
        let last = entry.last_offset;
        let size = entry.size as u64;
        let misplaced = |problem: &str| {
            let message = format!("the batch has offsets {first} to {last}, which {problem}");
            Err(Error::corrupt(message))
        };
        if first < self.offsets.start || last >= self.offsets.end {
            return misplaced("do not belong here");
        }
        if size > room {
            return Ok(Split::TooLarge);
        }
        if size > self.buffered {
            return Ok(Split::NeedsMore);
        }
        if first > self.offsets.start && size < self.left() {
            match self.entry_at(size) {
                Ok(None) => return Ok(Split::NeedsMore),
                Ok(Some(next)) if next.base_offset <= last => return misplaced("overlap the next"),
                // A damaged header is reported when that batch is read.
                _ => {}
            }
        }
        let position = self.bytes.start;
        let bytes = self.take(size);
        self.described = None;
        let checked = self.format.check(&bytes);
        checked.inspect_err(|_| self.bytes.start = position)?;
        self.offsets.start = last + 1;
        Ok(Split::Batch(Batch::of(entry, bytes)))
    }

    fn entry_at(&mut self, skip: u64) -> Result<Option<Entry>> {
        let format = self.format;
        let left = self.left() - skip;
        self.show(skip, |bytes| format.entry(bytes, left))
    }

    /// Shows the format ever more of the bytes from `skip` on, until it answers. `None` if it needs more than are here.
    fn show<T>(
        &mut self,
        skip: u64,
        ask: impl Fn(&[u8]) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let left = self.left() - skip;
        let here = (self.buffered - skip).min(left);
        let mut length = self.wanted.min(left);
        while length <= here {
            let window = self.window(skip as usize, length as usize, here as usize);
            let shown = window.len() as u64;
            if let Some(answer) = ask(&window).transpose() {
                self.wanted = 1;
                return answer.map(Some);
            }
            if shown == left {
                self.wanted = 1;
                return Err(cut_short(left));
            }
            limits::check("the batch", shown, limits::BATCH_BYTES)?;
            self.wanted = 2 * shown;
            length = self.wanted.max(LEAST_JOINED.min(here)).min(left);
        }
        Ok(None)
    }

    /// From `least` to `most` of the buffered bytes from `skip` on. They are copied only if they span pieces.
    fn window(&self, mut skip: usize, least: usize, most: usize) -> Cow<'_, [u8]> {
        let mut joined = Vec::new();
        for piece in &self.pieces {
            let part = piece.get(skip..).unwrap_or_default();
            if joined.is_empty() && part.len() >= least {
                return Cow::Borrowed(&part[..part.len().min(most)]);
            }
            joined.extend_from_slice(&part[..part.len().min(least - joined.len())]);
            skip = skip.saturating_sub(piece.len());
            if joined.len() == least {
                break;
            }
        }
        Cow::Owned(joined)
    }

    /// Removes `size` buffered bytes. They are copied only if they span pieces.
    fn take(&mut self, size: u64) -> Bytes {
        self.buffered -= size;
        self.bytes.start += size;
        let size = size as usize;
        while self.pieces.pop_front_if(|piece| piece.is_empty()).is_some() {}
        if let Some(piece) = self.pieces.front_mut().filter(|piece| piece.len() >= size) {
            return piece.split_to(size);
        }
        let mut joined = Vec::with_capacity(size);
        while let Some(mut piece) = self.pieces.pop_front() {
            let length = piece.len().min(size - joined.len());
            joined.extend_from_slice(&piece[..length]);
            if joined.len() == size {
                piece.advance(length);
                self.pieces.push_front(piece);
                break;
            }
        }
        joined.into()
    }
}
