//! Reads a file in parts, within the memory that a store's uploads share.

use std::ops::Range;
use std::sync::{Arc, Weak};

use bytes::{Bytes, BytesMut};
use futures::future::{BoxFuture, ready};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::encoded::{Encoded, Pass};
use super::log::Log;
use crate::Result;
use crate::storage::LogSegmentData;
use crate::storage::checked::BLOCK;
use crate::task::{blocking, stopped};

/// S3's limit. Only plain objects can be large enough to need larger parts.
const MAX_PARTS: u64 = 10_000;

/// Parts in memory at once, for all uploads to a store together.
pub(super) const PARTS_IN_FLIGHT: usize = 8;

/// Buffers for reuse. New ones would come from the allocator's per-thread arenas, which retain
/// freed memory, and so double the memory used.
type Spares = Mutex<Vec<BytesMut>>;

#[derive(Debug)]
pub(super) struct PartMemory {
    permits: Arc<Semaphore>,
    /// For logs that are being encoded in parts. Each holds up to two chunks between its parts.
    pub(super) passes: Semaphore,
    /// They are kept only while some upload runs.
    spares: Mutex<Weak<Spares>>,
}

impl Default for PartMemory {
    fn default() -> Self {
        Self {
            permits: Arc::new(Semaphore::new(PARTS_IN_FLIGHT)),
            passes: Semaphore::new(PARTS_IN_FLIGHT),
            spares: Mutex::default(),
        }
    }
}

impl PartMemory {
    #[cfg(all(test, feature = "_cloud"))]
    pub(super) fn all_in_use() -> Self {
        let memory = Self::default();
        memory.permits.forget_permits(PARTS_IN_FLIGHT);
        memory
    }

    pub(super) fn parts_in_use(&self) -> usize {
        PARTS_IN_FLIGHT - self.permits.available_permits()
    }

    fn spares(&self) -> Arc<Spares> {
        let mut shared = self.spares.lock();
        let spares = shared.upgrade().unwrap_or_default();
        *shared = Arc::downgrade(&spares);
        spares
    }
}

/// The first `size` bytes of a log, as the parts of an object.
pub(super) struct PartSource {
    log: Log,
    pub(super) size: u64,
    part: u64,
    pub(super) encoded: Option<Encoded>,
    pub(super) checksums: Option<Arc<BlockChecksums>>,
    permits: Arc<Semaphore>,
    spares: Arc<Spares>,
}

/// The CRC-32C of each block of a log, as its part was last read. Parts are whole blocks.
pub(super) struct BlockChecksums {
    block: usize,
    pub(super) all: Mutex<Vec<u32>>,
}

impl BlockChecksums {
    pub(super) fn new(size: u64, block: u64) -> Self {
        Self {
            block: block as usize,
            all: Mutex::new(vec![0; size.div_ceil(block) as usize]),
        }
    }

    fn note(&self, position: u64, part: &[u8]) {
        let new = Vec::from_iter(part.chunks(self.block).map(crc_fast::crc32_iscsi));
        let first = position as usize / self.block;
        self.all.lock()[first..][..new.len()].copy_from_slice(&new);
    }
}

pub(super) struct UploadPart {
    pub(super) bytes: Bytes,
    /// The bytes of the log that it was made from, if it can be made again.
    range: Option<Range<u64>>,
    spares: Arc<Spares>,
    _permit: OwnedSemaphorePermit,
}

impl Drop for UploadPart {
    fn drop(&mut self) {
        // This fails if the store has kept the bytes.
        self.spares
            .lock()
            .extend(std::mem::take(&mut self.bytes).try_into_mut());
    }
}

impl PartSource {
    pub(super) async fn open(
        data: &LogSegmentData,
        size: u64,
        part: u64,
        memory: &PartMemory,
    ) -> Result<Self> {
        Ok(Self {
            log: Log::open(data, size).await?,
            size,
            part: part.max(size.div_ceil(MAX_PARTS)).next_multiple_of(BLOCK),
            encoded: None,
            checksums: None,
            permits: memory.permits.clone(),
            spares: memory.spares(),
        })
    }

    /// The size of the object, once all its parts have been read.
    pub(super) fn stored_size(&self) -> u64 {
        self.encoded.as_ref().map_or(self.size, |encoded| {
            encoded.chunks().iter().map(|c| u64::from(c.size)).sum()
        })
    }

    /// All of it as one part.
    pub(super) async fn whole(&self) -> Result<UploadPart> {
        let Some(encoded) = &self.encoded else {
            return self.read(0..self.size).await;
        };
        let mut pass = Some(encoded.begin(&self.log, self.size));
        let mut part = self.encode(&mut pass, u64::MAX).await?;
        part.range = Some(0..self.size);
        Ok(part)
    }

    /// Lets other uploads have the memory of `part` during `pause`, if it can be made again afterwards.
    pub(super) async fn lend(
        &self,
        part: UploadPart,
        pause: impl Future<Output = Result<()>>,
    ) -> Result<UploadPart> {
        let Some(range) = part.range.clone() else {
            return pause.await.map(|()| part);
        };
        drop(part);
        pause.await?;
        match self.encoded {
            Some(_) => self.whole().await,
            None => self.read(range).await,
        }
    }

    /// Its parts in order, from the first. Those that need no encoding can be read concurrently.
    pub(super) fn parts(&self) -> BoxStream<'_, BoxFuture<'_, Result<UploadPart>>> {
        let size = self.size;
        let part = self.part;
        let Some(encoded) = &self.encoded else {
            let read = move |n| self.read(n * part..size.min((n + 1) * part)).boxed();
            return stream::iter(0..size.div_ceil(part)).map(read).boxed();
        };
        let next = move |mut pass: Option<Pass>| async move {
            pass.as_ref().filter(|pass| !pass.is_done())?;
            Some((ready(self.encode(&mut pass, part).await).boxed(), pass))
        };
        stream::unfold(Some(encoded.begin(&self.log, size)), next).boxed()
    }

    /// The next `most` bytes of `pass`, which is left `None` after a failure.
    async fn encode(&self, pass: &mut Option<Pass>, most: u64) -> Result<UploadPart> {
        let mut part = self.admit().await?;
        let mut own = pass.take().ok_or_else(stopped)?;
        let room = self.part.min(self.size) as usize;
        let spare = self
            .spares
            .lock()
            .pop()
            .filter(|spare| spare.capacity() >= room);
        let mut bytes = spare.unwrap_or_else(|| BytesMut::with_capacity(room));
        bytes.clear();
        let (part, own) = blocking(move || {
            own.fill(&mut bytes, most)?;
            part.bytes = bytes.freeze();
            Ok((part, own))
        })
        .await?;
        *pass = Some(own);
        Ok(part)
    }

    async fn read(&self, range: Range<u64>) -> Result<UploadPart> {
        let mut part = self.admit().await?;
        part.range = Some(range.clone());
        let checksums = self.checksums.clone();
        let note = move |bytes: &[u8]| checksums.iter().for_each(|c| c.note(range.start, bytes));
        if let Some(bytes) = self.log.memory() {
            part.bytes = bytes.slice(range.start as usize..range.end as usize);
            note(&part.bytes);
            return Ok(part);
        }
        let log = self.log.clone();
        let length = (range.end - range.start) as usize;
        let spare = self
            .spares
            .lock()
            .pop()
            .filter(|spare| spare.len() == length);
        let mut bytes = spare.unwrap_or_else(|| BytesMut::zeroed(length));
        blocking(move || {
            log.read(range.start, &mut bytes)?;
            note(&bytes);
            part.bytes = bytes.freeze();
            Ok(part)
        })
        .await
    }

    /// An empty part, once there is memory for it.
    async fn admit(&self) -> Result<UploadPart> {
        let permit = self
            .permits
            .clone()
            .acquire_owned()
            .await
            .map_err(|_| stopped())?;
        Ok(UploadPart {
            bytes: Bytes::new(),
            range: None,
            spares: self.spares.clone(),
            _permit: permit,
        })
    }
}
