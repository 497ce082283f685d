//! Lets an upload verify that it sends exactly the bytes that its caller checked.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crc_fast::{CrcAlgorithm, Digest};
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;

use crate::Result;

/// Bytes under one checksum. A part of an upload is a whole number of these.
pub(super) const BLOCK: u64 = 1 << 20;

/// A future that must complete before the manifest is written. If it fails, so does the upload.
pub(crate) type Gate = Shared<BoxFuture<'static, Result<()>>>;

/// The CRC of each block of a file, from its bytes in order.
#[derive(Debug, Default)]
pub(crate) struct PartChecksums {
    parts: Vec<u64>,
    /// The digest and length of the last, partial block.
    last: Option<(Digest, usize)>,
}

impl PartChecksums {
    pub(crate) fn update(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (digest, length) = self.last.get_or_insert((Digest::new(ALGORITHM), 0));
            let piece;
            (piece, bytes) = bytes.split_at(bytes.len().min(BLOCK as usize - *length));
            digest.update(piece);
            *length += piece.len();
            let full = self.last.take_if(|(_, length)| *length == BLOCK as usize);
            self.parts.extend(full.map(|(digest, _)| digest.finalize()));
        }
    }
}

/// Not a batch's own CRC-32C: bytes that end in their own CRC all have the same one.
const ALGORITHM: CrcAlgorithm = CrcAlgorithm::Crc64Nvme;

/// An open file with checksums of its content. A rename or a delete does not affect it, and a write
/// is detected.
#[derive(Debug, Clone)]
pub(crate) struct CheckedFile {
    file: Arc<Mutex<File>>,
    parts: Arc<[u64]>,
    read: Arc<AtomicBool>,
}

impl CheckedFile {
    pub(crate) fn new(file: File, checksums: PartChecksums) -> Self {
        let last = checksums.last.map(|(digest, _)| digest.finalize());
        Self {
            file: Arc::new(Mutex::new(file)),
            parts: checksums.parts.into_iter().chain(last).collect(),
            read: Arc::default(),
        }
    }

    /// Whether an upload has read from it, and not from its path.
    pub(crate) fn was_read(&self) -> bool {
        self.read.load(Ordering::Relaxed)
    }

    pub(super) fn file(&self) -> Arc<Mutex<File>> {
        self.read.store(true, Ordering::Relaxed);
        self.file.clone()
    }

    /// Whether `bytes` match the checksums of the part that begins at `position`.
    pub(super) fn has(&self, position: u64, bytes: &[u8]) -> bool {
        let mut expected = self.parts.iter().skip((position / BLOCK) as usize);
        let mut blocks = bytes.chunks(BLOCK as usize);
        blocks.all(|block| expected.next() == Some(&crc_fast::checksum(ALGORITHM, block)))
    }
}
