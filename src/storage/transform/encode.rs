//! Puts one segment's chunks and indexes in their stored form.

use bytes::Bytes;

use super::cipher::Cipher;
use super::compress::compress;
use super::{ChunkIndex, SEAL_BYTES, Wrapped};
use crate::Result;

pub(in crate::storage) struct Encoder {
    pub(in crate::storage) chunk_size: u64,
    pub(in crate::storage) compresses: bool,
    sealing: Option<(Cipher, Wrapped)>,
}

impl Encoder {
    pub(super) fn new(
        chunk_size: u64,
        compresses: bool,
        sealing: Option<(Cipher, Wrapped)>,
    ) -> Self {
        Self {
            chunk_size,
            compresses,
            sealing,
        }
    }

    /// Appends a chunk to `out`, and returns how many bytes that added. It blocks.
    pub(in crate::storage) fn chunk(&self, chunk: &[u8], out: &mut Vec<u8>) -> Result<u32> {
        // A tag checks the bytes better than a checksum does.
        let compressed = self
            .compresses
            .then(|| compress(chunk, self.sealing.is_none()))
            .transpose()?;
        let bytes = compressed.as_deref().unwrap_or(chunk);
        let before = out.len();
        match &self.sealing {
            Some((cipher, _)) => cipher.seal(bytes, out)?,
            None => out.extend_from_slice(bytes),
        }
        Ok((out.len() - before) as u32)
    }

    /// An index is never compressed, and an empty one stays empty.
    pub(in crate::storage) fn index(&self, index: Bytes) -> Result<Bytes> {
        let Some((cipher, _)) = self.sealing.as_ref().filter(|_| !index.is_empty()) else {
            return Ok(index);
        };
        let mut sealed = Vec::with_capacity(index.len() + SEAL_BYTES as usize);
        cipher.seal(&index, &mut sealed)?;
        Ok(sealed.into())
    }

    /// For a log of `size` bytes whose chunks were stored with these sizes.
    pub(in crate::storage) fn chunk_index(&self, size: u64, stored: &[u32]) -> Result<ChunkIndex> {
        if self.compresses {
            return ChunkIndex::variable(size, self.chunk_size, stored);
        }
        let overhead = self.sealing.as_ref().map_or(0, |_| SEAL_BYTES);
        Ok(ChunkIndex::fixed(size, self.chunk_size, overhead))
    }

    pub(in crate::storage) fn wrapped_key(&self) -> Option<Wrapped> {
        self.sealing.as_ref().map(|(_, wrapped)| wrapped.clone())
    }
}
