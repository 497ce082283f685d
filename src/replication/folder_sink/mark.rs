//! The *mark*: a marker file that names the folder's cursor, and records what the folder must hold.
//!
//! It is written before any data, so a folder with data and no mark is someone else's. Offsets
//! alone cannot tell lost data from data that compaction removed, so it also notes the size of the
//! closed segments, and any stretch after the last batch that is known to be empty. And
//! it bounds what the sink has written, so that a [takeover](super::takeover) shows.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::files;
use crate::format::Uuid;
use crate::log::kafka::{read_optional, segment_file};
use crate::replication::SavedCursor;
use crate::{Error, ErrorKind, Result};

/// Kafka's log loader looks only at the suffixes that it knows.
const FILE: &str = "segue.replica";

const VERSION: u32 = 1;

/// Kafka's number for no epoch, which is below every real one.
const NO_EPOCH: i32 = -1;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ReplicaMark {
    version: u32,
    partition: String,
    topic_id: Uuid,
    cursor: String,
    cursor_id: Uuid,
    pub closed: Closed,
    pub gap: Gap,
    /// Where the batches ended when a run did, unless the sink has appended since.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ended: Option<i64>,
    /// The highest epoch that the sink has written. A mark without one sets no bound.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub epoch: Option<i32>,
    /// The sink has written no index for a segment whose base is this or higher.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unindexed_from: Option<i64>,
}

/// The segments whose base is below `below` have `bytes` in all.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Closed {
    pub below: i64,
    pub bytes: u64,
}

impl Closed {
    /// What the folder has now, of the segments at `bases`.
    pub(super) fn measure(dir: &Path, bases: &[i64], below: i64) -> Result<Self> {
        let sizes = bases.iter().take_while(|&&base| base < below).map(|&base| {
            let path = segment_file(dir, base, "log");
            let found =
                std::fs::metadata(&path).map_err(|error| Error::io("read", &path, error))?;
            Ok(found.len())
        });
        let bytes = sizes.sum::<Result<u64>>()?;
        Ok(Self { below, bytes })
    }
}

/// A folder whose last batch ends at `from` (or that has none) is complete up to `to`.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Gap {
    pub from: Option<i64>,
    pub to: i64,
}

impl ReplicaMark {
    /// The folder's mark, or `None` if it is empty and may be marked. Any other folder is refused.
    pub(super) fn find(dir: &Path, cursor: Option<&SavedCursor>) -> Result<Option<Self>> {
        let names = files::list(dir)?;
        let shown = dir.display();
        let Some(bytes) = read_optional(&dir.join(FILE))? else {
            if let Some(name) = names.first() {
                let message = format!(
                    "{shown} is not empty (it has {name}) and is not a replica; choose an empty \
                     folder"
                );
                return Err(Error::new(ErrorKind::Conflict, message));
            }
            return match cursor {
                Some(cursor) if cursor.position.offset != cursor.origin => {
                    Err(behind(dir, cursor, None))
                }
                _ => Ok(None),
            };
        };

        let mark = Self::parse(&bytes).map_err(|error| error.context(dir.join(FILE).display()))?;
        if cursor.is_some_and(|cursor| cursor.id == mark.cursor_id) {
            return Ok(Some(mark));
        }
        let message = format!(
            "{shown} belongs to another cursor: {} (id {}) of {} (topic id {}); use that cursor \
             and its state or, if it was reset or removed, an empty folder",
            mark.cursor, mark.cursor_id, mark.partition, mark.topic_id
        );
        Err(Error::new(ErrorKind::Conflict, message))
    }

    /// The mark of an empty folder.
    pub(super) fn new(cursor: &SavedCursor) -> Self {
        Self {
            version: VERSION,
            partition: cursor.partition.to_string(),
            topic_id: cursor.partition.topic_id(),
            cursor: cursor.name.clone(),
            cursor_id: cursor.id,
            closed: Closed::default(),
            gap: Gap {
                from: None,
                to: cursor.position.offset,
            },
            ended: None,
            epoch: Some(NO_EPOCH),
            unindexed_from: Some(0),
        }
    }

    /// Durably widens the bounds to include batches of `epoch`, which must not be written before
    /// this returns.
    pub(super) fn allow(&mut self, dir: &Path, epoch: Option<i32>) -> Result<()> {
        let epoch = self.epoch.max(epoch);
        if self.ended.is_none() && self.epoch == epoch {
            return Ok(());
        }
        (self.ended, self.epoch) = (None, epoch);
        self.write(dir)
    }

    pub(super) fn write(&self, dir: &Path) -> Result<()> {
        let mut json = serde_json::to_vec_pretty(self).map_err(|error| {
            Error::new(ErrorKind::Internal, "cannot encode a folder's mark").with_source(error)
        })?;
        json.push(b'\n');
        files::replace(dir, FILE, &json)
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let damaged = |error: serde_json::Error| {
            Error::corrupt("the mark is damaged; rebuild the folder with a new cursor")
                .with_source(error)
        };
        let Versioned { version } = serde_json::from_slice(bytes).map_err(damaged)?;
        if version != VERSION {
            let message = format!("the mark has version {version}; upgrade segue to use it");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        serde_json::from_slice(bytes).map_err(damaged)
    }
}

/// The error for a folder that is missing batches below its cursor: from `end` on, if that is
/// known.
pub(super) fn behind(dir: &Path, cursor: &SavedCursor, end: Option<i64>) -> Error {
    let offset = cursor.position.offset;
    let lost = end.unwrap_or(cursor.origin).min(offset)..offset;
    let message = format!(
        "{} is behind the cursor {}: batches of {} in offsets {lost:?} are gone from it; restore \
         the folder, or remove both it and the cursor to start again",
        dir.display(),
        cursor.name,
        cursor.partition
    );
    Error::new(ErrorKind::Missing, message).with_offsets(lost)
}
