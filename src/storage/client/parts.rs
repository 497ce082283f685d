//! Reads a file in parts, within the memory that a store's uploads share.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Weak};

use bytes::{Bytes, BytesMut};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::storage::checked::BLOCK;
use crate::storage::{CheckedFile, LogSegmentData};
use crate::task::{blocking, stopped};
use crate::{Error, ErrorKind, Result};

/// S3's limit. Only plain objects can be large enough to need larger parts.
const MAX_PARTS: u64 = 10_000;

/// Parts in memory at once, for all uploads to a store together.
pub(super) const PARTS_IN_FLIGHT: usize = 8;

/// Buffers to use again. New ones would come from each thread's own arena of the allocator, which
/// keeps what it frees, and so take twice the memory.
type Spares = Mutex<Vec<BytesMut>>;

#[derive(Debug)]
pub(super) struct PartMemory {
    permits: Arc<Semaphore>,
    /// They are kept only while some upload runs.
    spares: Mutex<Weak<Spares>>,
}

impl Default for PartMemory {
    fn default() -> Self {
        Self {
            permits: Arc::new(Semaphore::new(PARTS_IN_FLIGHT)),
            spares: Mutex::default(),
        }
    }
}

impl PartMemory {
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

enum Origin {
    File(Arc<Mutex<File>>),
    Memory(Bytes),
}

/// The start of a log. A file is opened once, so that a rename or a delete cannot change it midway.
pub(super) struct Source {
    origin: Origin,
    path: PathBuf,
    checked: Option<CheckedFile>,
    pub(super) size: u64,
    part: u64,
    permits: Arc<Semaphore>,
    spares: Arc<Spares>,
}

pub(super) struct Part {
    pub(super) bytes: Bytes,
    spares: Arc<Spares>,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Part {
    fn drop(&mut self) {
        // This fails if the store has kept the bytes.
        self.spares
            .lock()
            .extend(std::mem::take(&mut self.bytes).try_into_mut());
    }
}

impl Source {
    pub(super) async fn open(
        data: &LogSegmentData,
        size: u64,
        part: u64,
        memory: &PartMemory,
    ) -> Result<Self> {
        let origin = match (data.log_bytes(), &data.file) {
            (Some(bytes), _) if (bytes.len() as u64) < size => {
                let message = format!(
                    "the log has {} bytes, but its metadata says {size}",
                    bytes.len()
                );
                return Err(Error::invalid(message));
            }
            (Some(bytes), _) => Origin::Memory(bytes.clone()),
            (None, Some(checked)) => Origin::File(checked.file()),
            (None, None) => {
                Origin::File(Arc::new(Mutex::new(open_at_least(data.log(), size).await?)))
            }
        };
        Ok(Self {
            origin,
            path: data.log().to_owned(),
            checked: data.file.clone(),
            size,
            part: part.max(size.div_ceil(MAX_PARTS)).next_multiple_of(BLOCK),
            permits: memory.permits.clone(),
            spares: memory.spares(),
        })
    }

    pub(super) fn ranges(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let (size, part) = (self.size, self.part);
        (0..size.div_ceil(part)).map(move |n| n * part..size.min((n + 1) * part))
    }

    pub(super) async fn read(&self, range: Range<u64>) -> Result<Part> {
        let permit = self.permits.clone().acquire_owned().await;
        let permit = permit.map_err(|_| stopped())?;
        let (path, spares) = (self.path.clone(), self.spares.clone());
        let file = match &self.origin {
            Origin::File(file) => file.clone(),
            Origin::Memory(bytes) => {
                return Ok(Part {
                    bytes: bytes.slice(range.start as usize..range.end as usize),
                    spares,
                    _permit: permit,
                });
            }
        };
        let length = (range.end - range.start) as usize;
        let spare = spares.lock().pop().filter(|spare| spare.len() == length);
        let mut bytes = spare.unwrap_or_else(|| BytesMut::zeroed(length));
        let checked = self.checked.clone();
        blocking(move || {
            let mut file = file.lock();
            let read = file.seek(SeekFrom::Start(range.start));
            let read = read.and_then(|_| file.read_exact(&mut bytes));
            read.map_err(|error| Error::io("read", &path, error))?;
            if checked.is_some_and(|checked| !checked.has(range.start, &bytes)) {
                let message = format!("{} was rewritten during its upload", path.display());
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            Ok(Part {
                bytes: bytes.freeze(),
                spares,
                _permit: permit,
            })
        })
        .await
    }
}

async fn open_at_least(path: &std::path::Path, size: u64) -> Result<File> {
    let failed = |error| Error::io("read", path, error);
    let file = tokio::fs::File::open(path).await.map_err(failed)?;
    let length = file.metadata().await.map_err(failed)?.len();
    if length < size {
        let path = path.display();
        let message = format!("{path} has {length} bytes, but its metadata says {size}");
        return Err(Error::invalid(message));
    }
    Ok(file.into_std().await)
}
