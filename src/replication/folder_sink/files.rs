//! A sink folder's lock, and the files that it guards. All of this blocks.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use crate::disk::{self, Locked, sync_dir, write_error};
use crate::log::kafka::read_optional;
use crate::replication::state;
use crate::{Error, ErrorKind, Result};

/// Never deleted: two sinks could otherwise lock two files of one name.
const LOCK: &str = "segue.lock";

/// Only the lock's holder writes it, so one name is enough, and crashes cannot pile up temporary
/// files.
const TEMP_FILE: &str = "segue.draft";

/// The exclusive right to write a folder. It ends with its process at the latest.
#[derive(Debug)]
pub(super) struct Lock {
    _held: Locked,
}

impl Lock {
    /// Creates the folder if need be, and locks it.
    pub(super) fn take(dir: &Path) -> Result<Self> {
        let failed = |error| write_error(dir, error);
        let absolute = std::path::absolute(dir).map_err(failed)?;
        let missing = absolute.ancestors().take_while(|dir| !dir.exists()).count();
        fs::create_dir_all(dir).map_err(failed)?;
        let parents = absolute.ancestors().skip(1);
        parents.take(missing).try_for_each(sync_dir)?;

        let mut options = File::options();
        options.write(true).create(true).truncate(false);
        Self::hold(dir, options.open(dir.join(LOCK)).map_err(failed)?)
    }

    /// Fails if someone holds the lock. It creates nothing.
    pub(super) fn probe(dir: &Path) -> Result<()> {
        match File::options().write(true).open(dir.join(LOCK)) {
            Ok(file) => Self::hold(dir, file).map(drop),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Err(error) => Err(Error::io("lock", dir, error)),
        }
    }

    fn hold(dir: &Path, file: File) -> Result<Self> {
        match Locked::try_new(file, dir)? {
            Some(held) => Ok(Self { _held: held }),
            None => {
                let dir = dir.display();
                let message = format!("{dir} is in use by another replicator; stop that one first");
                Err(Error::new(ErrorKind::Conflict, message))
            }
        }
    }
}

/// The names in a folder, except the lock, the temporary file and a cursor that is kept there. One
/// that does not exist has none.
pub(super) fn list(dir: &Path) -> Result<Vec<String>> {
    let failed = |error| Error::io("list", dir, error);
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(failed)?,
    };
    let mut names = Vec::new();
    for entry in entries {
        let name = entry.map_err(failed)?.file_name();
        if name != LOCK && name != TEMP_FILE && name != state::ROOT {
            names.push(name.to_string_lossy().into_owned());
        }
    }
    Ok(names)
}

/// Atomically and durably gives a file this content. If it has it already nothing is written, so
/// that recovery on a full disk needs no space.
pub(super) fn replace(dir: &Path, name: &str, bytes: &[u8]) -> Result<()> {
    let temp = dir.join(TEMP_FILE);
    let path = dir.join(name);
    if read_optional(&path)?.as_deref() == Some(bytes) {
        sync_dir(dir)
    } else {
        disk::replace(&path, &temp, bytes)
    }
}
