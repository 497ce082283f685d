//! The log that an upload reads, from a file or from memory.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use crate::storage::{CheckedFile, LogSegmentData};
use crate::{Error, ErrorKind, Result};

#[derive(Clone)]
enum LogBytes {
    File(Arc<Mutex<File>>),
    Memory(Bytes),
}

/// A log. A file is opened once, so that a rename or a delete cannot change it midway.
#[derive(Clone)]
pub(super) struct Log {
    origin: LogBytes,
    path: PathBuf,
    checked: Option<CheckedFile>,
}

impl Log {
    /// It must have at least `size` bytes.
    pub(super) async fn open(data: &LogSegmentData, size: u64) -> Result<Self> {
        let origin = match (data.log_bytes(), &data.file) {
            (Some(bytes), _) if (bytes.len() as u64) < size => {
                let message = format!(
                    "the log has {} bytes, but its metadata says {size}",
                    bytes.len()
                );
                return Err(Error::invalid(message));
            }
            (Some(bytes), _) => LogBytes::Memory(bytes.clone()),
            (None, Some(checked)) => LogBytes::File(checked.file()),
            (None, None) => {
                LogBytes::File(Arc::new(Mutex::new(open_at_least(data.log(), size).await?)))
            }
        };
        Ok(Self {
            origin,
            path: data.log().to_owned(),
            checked: data.file.clone(),
        })
    }

    /// Its bytes, if it is in memory.
    pub(super) fn memory(&self) -> Option<&Bytes> {
        match &self.origin {
            LogBytes::Memory(bytes) => Some(bytes),
            LogBytes::File(_) => None,
        }
    }

    /// Fills `bytes` from `position`. It blocks.
    pub(super) fn read_unchecked(&self, position: u64, bytes: &mut [u8]) -> Result<()> {
        match &self.origin {
            LogBytes::Memory(all) => {
                bytes.copy_from_slice(&all[position as usize..][..bytes.len()])
            }
            LogBytes::File(file) => {
                let mut file = file.lock();
                let read = file
                    .seek(SeekFrom::Start(position))
                    .and_then(|_| file.read_exact(bytes));
                read.map_err(|error| Error::io("read", &self.path, error))?;
            }
        }
        Ok(())
    }

    /// As `read_unchecked`, for whole blocks. It fails if they have changed since the file was
    /// checked.
    pub(super) fn read(&self, position: u64, bytes: &mut [u8]) -> Result<()> {
        self.read_unchecked(position, bytes)?;
        if self
            .checked
            .as_ref()
            .is_some_and(|checked| !checked.has(position, bytes))
        {
            let message = format!("{} was rewritten during its upload", self.path.display());
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok(())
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
