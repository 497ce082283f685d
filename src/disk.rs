//! Durable writes to local files. All of this blocks.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::Path;

use crate::{Error, Result};

pub(crate) const FULL: &str = "the disk is full (nothing is lost: free some space and run again)";

/// Writes and syncs a file. A crash can tear it.
pub(crate) fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    write_synced(path, bytes).map_err(|error| write_error(path, error))
}

fn write_synced(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(bytes)?;
    file.sync_all()
}

/// Atomically and durably gives `path` this content, by way of the file `temp`.
pub(crate) fn replace(path: &Path, temp: &Path, bytes: &[u8]) -> Result<()> {
    let replaced = write_synced(temp, bytes).and_then(|()| fs::rename(temp, path));
    replaced.map_err(|error| write_error(path, error))?;
    sync_dir(path.parent().unwrap_or(path))
}

/// Releases a file's lock when it is dropped. Closing the file is not enough while a child that
/// another thread is spawning shares it.
#[derive(Debug)]
pub(crate) struct Locked(pub(crate) File);

impl Locked {
    /// Locks `file`, which stands for `dir`. `None` if another holds the lock.
    pub(crate) fn try_new(file: File, dir: &Path) -> Result<Option<Self>> {
        match file.try_lock() {
            Ok(()) => Ok(Some(Self(file))),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(Error::io("lock", dir, error)),
        }
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// Makes a folder's entries durable.
pub(crate) fn sync_dir(dir: &Path) -> Result<()> {
    sync_entries(dir).map_err(|error| write_error(dir, error))
}

/// As [`sync_dir`], with the system's own error. Only Unix can open a folder to sync it.
pub(crate) fn sync_entries(dir: &Path) -> io::Result<()> {
    if cfg!(unix) {
        File::open(dir)?.sync_all()
    } else {
        Ok(())
    }
}

/// A failure to write, which says so if the disk is full.
pub(crate) fn write_error(path: &Path, error: io::Error) -> Error {
    if is_full(&error) {
        return Error::io("write", path, error).context(FULL);
    }
    Error::io("write", path, error)
}

pub(crate) fn is_full(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_says_what_to_do() {
        let error = write_error(Path::new("orders-0"), io::ErrorKind::StorageFull.into());
        let message = error.to_string();
        assert!(message.contains("free some space") && message.contains("orders-0"));
        assert!(!error.is_retryable());
    }
}
