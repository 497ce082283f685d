//! Cuts a segment's bytes into batches, and checks their order. It does no I/O.
//!
//! A batch's CRC does not cover its base offset. If damage lowers that, the batch overlaps the one
//! before it. If damage raises it, the batch looks like one after a compacted gap; so after a gap a
//! batch is held back until the next header shows that the two do not overlap.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::{Buf, Bytes};

use super::{Batch, BatchHeader};
use crate::{Error, Result};

const HEADER: u64 = BatchHeader::SIZE as u64;

pub(crate) enum Split {
    Batch(Batch),
    /// Push more bytes and ask again.
    NeedsMore,
    /// The next batch is larger than the room given.
    TooLarge,
    End,
}

pub(crate) struct Splitter {
    pieces: VecDeque<Bytes>,
    buffered: u64,
    /// From the next batch to the end of the segment.
    bytes: Range<u64>,
    /// The offsets that the remaining batches must lie within.
    offsets: Range<i64>,
}

impl Splitter {
    pub(crate) fn new(bytes: Range<u64>, offsets: Range<i64>) -> Self {
        Self {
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
        (self.bytes.end - self.bytes.start).saturating_sub(self.buffered)
    }

    pub(crate) fn push(&mut self, piece: Bytes) {
        self.buffered += piece.len() as u64;
        self.pieces.push_back(piece);
    }

    /// The next batch, if it has at most `room` bytes. An error names its position and offset.
    pub(crate) fn next(&mut self, room: u64) -> Result<Split> {
        self.try_next(room).map_err(|error| {
            let (position, offset) = (self.position(), self.next_offset());
            error.context(format_args!("position {position}, offset {offset}"))
        })
    }

    fn try_next(&mut self, room: u64) -> Result<Split> {
        let left = self.bytes.end - self.bytes.start;
        if left == 0 {
            return Ok(Split::End);
        }
        let Some(header) = self.header_at(0).transpose()? else {
            return Ok(Split::NeedsMore);
        };
        let (base_offset, last_offset, size) =
            (header.base_offset, header.last_offset, header.size);
        if size > left {
            return Err(Error::corrupt(format!(
                "the batch is cut short at {left} of {size} bytes"
            )));
        }
        let misplaced = |first: i64, problem: &str| {
            let message =
                format!("the batch has offsets {first} to {last_offset}, which {problem}");
            Err(Error::corrupt(message))
        };
        if base_offset < self.offsets.start || last_offset >= self.offsets.end {
            return misplaced(base_offset, "do not belong here");
        }
        if size > room {
            return Ok(Split::TooLarge);
        }
        if size > self.buffered {
            return Ok(Split::NeedsMore);
        }
        if base_offset > self.offsets.start && size < left {
            match self.header_at(size) {
                None => return Ok(Split::NeedsMore),
                Some(Ok(next)) if next.base_offset <= last_offset => {
                    return misplaced(base_offset, "overlap the next");
                }
                // A damaged header is reported when that batch is read.
                Some(_) => {}
            }
        }
        let batch = Batch::parse(self.take(size as usize))?;
        // Only now is it known where an old, compressed message begins.
        if batch.base_offset() < self.offsets.start {
            return misplaced(batch.base_offset(), "do not belong here");
        }
        self.bytes.start += size;
        self.offsets.start = batch.next_offset();
        Ok(Split::Batch(batch))
    }

    /// The header `skip` bytes on, once enough bytes are here to judge it.
    fn header_at(&self, skip: u64) -> Option<Result<BatchHeader>> {
        let length = HEADER.min(self.bytes.end - self.bytes.start - skip);
        if self.buffered < skip + length {
            return None;
        }
        let (mut header, mut filled, mut skip) = ([0; BatchHeader::SIZE], 0, skip as usize);
        let header = &mut header[..length as usize];
        for piece in &self.pieces {
            let part = piece.get(skip..).unwrap_or_default();
            let part = &part[..part.len().min(header.len() - filled)];
            header[filled..][..part.len()].copy_from_slice(part);
            (filled, skip) = (filled + part.len(), skip.saturating_sub(piece.len()));
            if filled == header.len() {
                break;
            }
        }
        Some(BatchHeader::parse(header))
    }

    /// Removes `size` buffered bytes. They are copied only if they span pieces.
    fn take(&mut self, size: usize) -> Bytes {
        self.buffered -= size as u64;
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
