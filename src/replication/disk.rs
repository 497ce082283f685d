//! Durable writes for the folder sink and the folder state store. All of this blocks.

use std::fs::File;
use std::io;
use std::path::Path;

use crate::{Error, Result};

/// Makes a folder's entries durable. Only Unix can open one to do so.
pub(super) fn sync_dir(dir: &Path) -> Result<()> {
    if !cfg!(unix) {
        return Ok(());
    }
    let synced = File::open(dir).and_then(|dir| dir.sync_all());
    synced.map_err(|error| write_error(dir, error))
}

/// A failure to write, which says so if the disk is full.
pub(super) fn write_error(path: &Path, error: io::Error) -> Error {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    let full = matches!(error.kind(), StorageFull | QuotaExceeded);
    let error = Error::io("write", path, error);
    if full {
        return error.context("the disk is full (nothing is lost: free some space and run again)");
    }
    error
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
