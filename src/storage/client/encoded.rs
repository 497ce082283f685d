//! Compresses and encrypts a log while it is split into parts. Nothing is written to a local disk.

use std::sync::Arc;

use bytes::BytesMut;
use parking_lot::Mutex;

use super::log::Log;
use crate::Result;
use crate::storage::checked::BLOCK;
use crate::storage::transform::Encoder;

/// A chunk as it is stored.
#[derive(Debug, Clone, Copy)]
pub(in crate::storage) struct StoredChunk {
    pub(in crate::storage) size: u32,
    pub(in crate::storage) checksum: u32,
}

/// How an upload is encoded, and the chunks of its latest pass.
pub(super) struct Encoded {
    encoder: Arc<Encoder>,
    chunks: Mutex<Arc<Mutex<Vec<StoredChunk>>>>,
}

impl Encoded {
    pub(super) fn new(encoder: Arc<Encoder>) -> Self {
        Self {
            encoder,
            chunks: Mutex::default(),
        }
    }

    pub(super) fn chunks(&self) -> Vec<StoredChunk> {
        self.chunks.lock().lock().clone()
    }

    /// Starts over. An abandoned pass may still be running, so each has its own list.
    pub(super) fn begin(&self, log: &Log, size: u64) -> Pass {
        let chunks = Arc::<Mutex<Vec<StoredChunk>>>::default();
        *self.chunks.lock() = chunks.clone();
        Pass {
            encoder: self.encoder.clone(),
            log: log.clone(),
            unread: 0..size,
            raw: Vec::new(),
            out: Vec::new(),
            chunks,
        }
    }
}

/// One pass over a log.
pub(super) struct Pass {
    encoder: Arc<Encoder>,
    log: Log,
    unread: std::ops::Range<u64>,
    /// Read and not yet encoded.
    raw: Vec<u8>,
    /// Encoded and not yet in a part.
    out: Vec<u8>,
    chunks: Arc<Mutex<Vec<StoredChunk>>>,
}

impl Pass {
    pub(super) fn is_done(&self) -> bool {
        self.unread.is_empty() && self.out.is_empty()
    }

    /// Fills `part` up to `most` bytes, or with all that are left: some stores want parts of one size. It blocks.
    pub(super) fn fill(&mut self, part: &mut BytesMut, most: u64) -> Result<()> {
        let chunk = self.encoder.chunk_size as usize;
        while (part.len() as u64) < most && !self.is_done() {
            if self.out.is_empty() {
                while self.raw.len() < chunk && !self.unread.is_empty() {
                    let held = self.raw.len();
                    let length = BLOCK.min(self.unread.end - self.unread.start);
                    self.raw.resize(held + length as usize, 0);
                    self.log.read(self.unread.start, &mut self.raw[held..])?;
                    self.unread.start += length;
                }
                let whole = if self.unread.is_empty() {
                    self.raw.len()
                } else {
                    self.raw.len() / chunk * chunk
                };
                for chunk in self.raw[..whole].chunks(chunk) {
                    let start = self.out.len();
                    let size = self.encoder.chunk(chunk, &mut self.out)?;
                    let checksum = crc_fast::crc32_iscsi(&self.out[start..]);
                    self.chunks.lock().push(StoredChunk { size, checksum });
                }
                self.raw.drain(..whole);
            }
            let taken = (self.out.len() as u64).min(most - part.len() as u64) as usize;
            part.extend_from_slice(&self.out[..taken]);
            self.out.drain(..taken);
        }
        Ok(())
    }
}
