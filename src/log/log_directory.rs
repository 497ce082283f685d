//! What a broker keeps beside its partition folders. All of this blocks.

use std::collections::{HashMap, HashSet};
use std::panic::RefUnwindSafe;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::folder::{SegmentFile, read_optional};
use crate::Result;
use crate::format::{Offsets, parse_offsets};
use crate::storage::TopicPartition;

/// Each partition's high watermark, a few seconds old.
pub(crate) const HIGH_WATERMARKS: &str = "replication-offset-checkpoint";

/// The log start of each partition whose start is above its first file's base.
pub(crate) const LOG_STARTS: &str = "log-start-offset-checkpoint";

/// KRaft's own log, which is no topic.
pub(crate) const CLUSTER_METADATA: &str = "__cluster_metadata";

/// Every log directory that a broker has used has it.
pub(crate) const META_PROPERTIES: &str = "meta.properties";

/// How the record that registers a broker begins: its frame version and its type. Its own version and the
/// broker's id follow.
const REGISTER_BROKER: [u8; 2] = [1, 0];

/// What a checkpoint says of a partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Row {
    NoFile,
    Absent,
    /// Absent from a broker's own checkpoint, which adds a new partition within seconds.
    Pending,
    Offset(i64),
}

impl Row {
    pub(super) fn offset(self) -> Option<i64> {
        match self {
            Self::Offset(offset) => Some(offset),
            _ => None,
        }
    }
}

/// Each file as it was last parsed, so that a broker's thousands of partitions do not each parse the
/// rows of all.
#[derive(Debug, Default)]
pub(super) struct Checkpoints(Mutex<HashMap<PathBuf, Arc<Parsed>>>);

// An entry is inserted whole, so a panic leaves none half-made.
impl RefUnwindSafe for Checkpoints {}

#[derive(Debug)]
struct Parsed {
    bytes: Vec<u8>,
    rows: Offsets,
}

impl Checkpoints {
    pub(super) fn row(&self, file: &Path, name: &TopicPartition) -> Result<Row> {
        let is_due =
            || name.topic() != CLUSTER_METADATA && file.with_file_name(META_PROPERTIES).exists();
        let missing = |elsewhere| match is_due() {
            true => Row::Pending,
            false => elsewhere,
        };
        let bytes = match read_optional(file)? {
            None => return Ok(Row::NoFile),
            // A broker creates the file empty when it first starts.
            Some(bytes) if bytes.is_empty() => return Ok(missing(Row::NoFile)),
            Some(bytes) => bytes,
        };
        let known = self.0.lock().get(file).cloned();
        let parsed = match known.filter(|known| known.bytes == bytes) {
            Some(known) => known,
            None => {
                let rows = parse_offsets(&bytes).map_err(|error| error.context(file.display()))?;
                let parsed = Arc::new(Parsed { bytes, rows });
                self.0.lock().insert(file.to_owned(), parsed.clone());
                parsed
            }
        };
        let found = parsed
            .rows
            .get(&(name.topic().to_owned(), name.partition()));
        Ok(found.map_or_else(|| missing(Row::Absent), |offset| Row::Offset(*offset)))
    }
}

/// Whether the broker that owns `dir` may have been a follower. It has not if its copy of the
/// cluster metadata has only ever registered one broker, or if `dir` is not a broker's log
/// directory.
pub(super) fn may_have_followed(dir: &Path) -> bool {
    let brokers = || -> Result<HashSet<Vec<u8>>> {
        let mut ids = HashSet::new();
        for entry in std::fs::read_dir(dir.join(format!("{CLUSTER_METADATA}-0")))? {
            let path = entry?.path();
            if path
                .extension()
                .is_none_or(|suffix| suffix != "log" && suffix != "checkpoint")
            {
                continue;
            }
            let mut file = SegmentFile::open(&path, 0)?;
            while ids.len() < 2
                && let Some(batch) = file.next_active_batch()?
            {
                let records = if batch.is_control() {
                    Vec::new()
                } else {
                    batch.records()?
                };
                let values = records.iter().filter_map(|record| record.value.as_deref());
                let id =
                    |value: &[u8]| Some(value.strip_prefix(&REGISTER_BROKER)?.get(1..5)?.to_vec());
                ids.extend(values.filter_map(id));
            }
        }
        Ok(ids)
    };
    dir.join(META_PROPERTIES).exists() && !brokers().is_ok_and(|ids| ids.len() == 1)
}
