//! Where each chunk of a segment is stored: a manifest's `chunkIndex`.

use std::ops::Range;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Buf, BufMut};
use serde::{Deserialize, Serialize};

use super::SEAL_BYTES;
use super::compress::{compress, decompress};
use crate::{Error, ErrorKind, Result, limits};

/// For a segment that is not transformed. Aiven's plugin fetches in chunks of this size.
const PLAIN_CHUNK: u64 = 4 << 20;

const FIXED: &str = "fixed";
const VARIABLE: &str = "variable";

/// The chunk index in its manifest form.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::storage) struct ChunkIndex {
    #[serde(rename = "type")]
    kind: String,
    original_chunk_size: u64,
    pub(in crate::storage) original_file_size: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    transformed_chunk_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    final_transformed_chunk_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    transformed_chunks: Option<String>,
}

impl ChunkIndex {
    pub(in crate::storage) fn plain(size: u64) -> Self {
        Self::fixed(size, PLAIN_CHUNK, 0)
    }

    /// Each chunk is stored with `overhead` more bytes.
    pub(super) fn fixed(size: u64, chunk: u64, overhead: u64) -> Self {
        Self {
            kind: FIXED.to_owned(),
            original_chunk_size: chunk,
            original_file_size: size,
            transformed_chunk_size: Some(chunk + overhead),
            final_transformed_chunk_size: Some(
                size - size.saturating_sub(1) / chunk * chunk + overhead,
            ),
            transformed_chunks: None,
        }
    }

    pub(super) fn variable(size: u64, chunk: u64, stored: &[u32]) -> Result<Self> {
        Ok(Self {
            kind: VARIABLE.to_owned(),
            original_chunk_size: chunk,
            original_file_size: size,
            transformed_chunk_size: None,
            final_transformed_chunk_size: None,
            transformed_chunks: Some(BASE64_STANDARD.encode(compress(&pack(stored), false)?)),
        })
    }

    pub(in crate::storage) fn is_fixed(&self) -> bool {
        self.kind == FIXED
    }

    fn stored_sizes(&self, count: u64) -> Result<Vec<u32>> {
        let sizes = match self.kind.as_str() {
            FIXED => (1..=count)
                .map(|number| {
                    if number == count {
                        self.final_transformed_chunk_size?.try_into().ok()
                    } else {
                        self.transformed_chunk_size?.try_into().ok()
                    }
                })
                .collect(),
            VARIABLE => {
                let frame =
                    BASE64_STANDARD.decode(self.transformed_chunks.as_deref().unwrap_or_default());
                let frame = frame.unwrap_or_default();
                let mut packed = Vec::new();
                decompress(&frame, 4..=9 + 4 * count, &mut packed)?;
                unpack(&packed, count)
            }
            other => {
                let message = format!("it is of the type {other:?}, which segue does not know");
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        };
        sizes.ok_or_else(|| Error::corrupt(format!("it does not give the sizes of {count} chunks")))
    }
}

/// A chunk index that has been checked.
#[derive(Debug)]
pub(in crate::storage) struct Table {
    size: u64,
    pub(in crate::storage) chunk: u64,
    /// Where each chunk's stored bytes end.
    ends: Box<[u32]>,
}

impl Table {
    pub(in crate::storage) fn new(
        index: &ChunkIndex,
        compressed: bool,
        encrypted: bool,
    ) -> Result<Self> {
        Self::check(index, compressed, encrypted).map_err(|error| error.context("its chunk index"))
    }

    fn check(index: &ChunkIndex, compressed: bool, encrypted: bool) -> Result<Self> {
        let size = index.original_file_size;
        let chunk = index.original_chunk_size.min(size).max(1);
        limits::check("a chunk", chunk, limits::CHUNK_BYTES)?;
        let count = size.div_ceil(chunk);
        if count > limits::CHUNKS {
            let message = format!(
                "it has {count} chunks, over the limit of {}",
                limits::CHUNKS
            );
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let mut ends = index.stored_sizes(count)?;
        let mut end = 0_u32;
        let seal = if encrypted { SEAL_BYTES } else { 0 };
        for (number, entry) in (0..).zip(&mut ends) {
            let stored = u64::from(*entry);
            let original = chunk.min(size - number * chunk);
            let fits = if compressed {
                // Zstandard adds less than this to bytes that do not compress.
                (seal + 1..=seal + original + original / 128 + 128).contains(&stored)
            } else {
                stored == seal + original
            };
            end = end.checked_add(*entry).filter(|_| fits).ok_or_else(|| {
                Error::corrupt(format!(
                    "chunk {number} of {original} bytes cannot be stored in {stored}"
                ))
            })?;
            *entry = end;
        }
        Ok(Self {
            size,
            chunk,
            ends: ends.into(),
        })
    }

    pub(in crate::storage) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(in crate::storage) fn stored_size(&self) -> u64 {
        self.stored_start(self.ends.len() as u64)
    }

    /// The numbers of the chunks that have any of `range`.
    pub(super) fn chunks(&self, range: &Range<u64>) -> Range<u64> {
        range.start / self.chunk..range.end.div_ceil(self.chunk)
    }

    pub(super) fn original(&self, number: u64) -> Range<u64> {
        number * self.chunk..self.size.min((number + 1) * self.chunk)
    }

    pub(super) fn stored(&self, chunks: Range<u64>) -> Range<u64> {
        self.stored_start(chunks.start)..self.stored_start(chunks.end)
    }

    fn stored_start(&self, number: u64) -> u64 {
        let before = number
            .checked_sub(1)
            .and_then(|last| self.ends.get(last as usize));
        before.map_or(0, |end| u64::from(*end))
    }
}

/// Encodes the count, then all sizes but the last as differences from their minimum in the fewest
/// bytes that fit, then the last size.
pub(super) fn pack(sizes: &[u32]) -> Vec<u8> {
    let mut packed = Vec::new();
    packed.put_u32(sizes.len() as u32);
    let Some((last, others)) = sizes.split_last() else {
        return packed;
    };
    if let Some((base, most)) = others.iter().min().zip(others.iter().max()) {
        let width = (most - base).max(1).ilog2() as usize / 8 + 1;
        packed.put_u32(*base);
        packed.put_u8(width as u8);
        others
            .iter()
            .for_each(|size| packed.put_uint(u64::from(size - base), width));
    }
    packed.put_u32(*last);
    packed
}

/// `None` unless `packed` has exactly `count` sizes.
pub(super) fn unpack(mut packed: &[u8], count: u64) -> Option<Vec<u32>> {
    packed
        .try_get_u32()
        .ok()
        .filter(|stated| u64::from(*stated) == count)?;
    let mut sizes = Vec::new();
    if count > 1 {
        let base = packed.try_get_u32().ok()?;
        let width = packed
            .try_get_u8()
            .ok()
            .filter(|width| (1..=4).contains(width))?;
        for _ in 1..count {
            sizes.push(base.checked_add(packed.try_get_uint(width.into()).ok()? as u32)?);
        }
    }
    if count > 0 {
        sizes.push(packed.try_get_u32().ok()?);
    }
    packed.is_empty().then_some(sizes)
}
