//! A folder's row in the `log-start-offset-checkpoint` beside it, which is the only way to tell a broker
//! of a log start inside a segment. All of this blocks.

use std::fs::File;
use std::path::Path;

use crate::disk::{self, Locked, write_error};
use crate::format::{Offsets, encode_offsets, parse_offsets};
use crate::log::kafka::LOG_STARTS;
use crate::log::kafka::read_optional;
use crate::storage::TopicPartition;
use crate::{Error, Result};

/// The sinks of all partitions in a log directory share the checkpoint. A broker ignores both files.
const LOCK: &str = "segue-log-start.lock";
const TEMP_FILE: &str = "segue-log-start.draft";

/// Gives the folder `dir` this row, or none.
pub(super) fn set(dir: &Path, name: &TopicPartition, start: Option<i64>) -> Result<()> {
    update(dir, name, |_| start)
}

/// Lowers its row to `start`, if it has a higher one.
pub(super) fn lower(dir: &Path, name: &TopicPartition, start: i64) -> Result<()> {
    update(dir, name, |row| Some(row?.min(start)))
}

fn update(
    dir: &Path,
    name: &TopicPartition,
    change: impl Fn(Option<i64>) -> Option<i64>,
) -> Result<()> {
    let dir = std::path::absolute(dir).map_err(|error| Error::io("open", dir, error))?;
    let named = dir
        .file_name()
        .is_some_and(|own| own == name.to_string().as_str());
    let Some(parent) = dir.parent().filter(|_| named) else {
        if let Some(start) = change(None) {
            let dir = dir.display();
            tracing::warn!(
                "{dir} is not named {name}, so it is in no log directory, and nothing there says that \
                 the records below offset {start} are deleted"
            );
        }
        return Ok(());
    };
    let path = parent.join(LOG_STARTS);
    let key = (name.topic().to_owned(), name.partition());
    let read = || -> Result<Offsets> {
        let rows = parse_offsets(&read_optional(&path)?.unwrap_or_default());
        rows.map_err(|error| error.context(path.display()))
    };
    let row = read()?.get(&key).copied();
    let start = change(row);
    if row == start {
        return Ok(());
    }

    let lock = File::create(parent.join(LOCK)).and_then(|lock| lock.lock().map(|()| lock));
    let _held = Locked(lock.map_err(|error| write_error(&parent.join(LOCK), error))?);
    let mut rows = read()?;
    rows.remove(&key);
    rows.extend(start.map(|start| (key, start)));
    disk::replace(&path, &parent.join(TEMP_FILE), &encode_offsets(&rows))
}
