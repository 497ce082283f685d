//! What a broker keeps beside its partition folders. All of this blocks.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::files::read_optional;
use crate::Result;
use crate::format::{Offsets, parse_offsets};
use crate::log::SegmentFile;
use crate::log::tiering::FileVersion;
use crate::storage::TopicPartition;

/// Each partition's high watermark, a few seconds old.
pub(crate) const HIGH_WATERMARKS: &str = "replication-offset-checkpoint";

/// The log start of each partition whose start is above its first file's base.
pub(crate) const LOG_STARTS: &str = "log-start-offset-checkpoint";

/// Where the cleaner will go on in each partition. It has been over all below that.
pub(super) const CLEANED: &str = "cleaner-offset-checkpoint";

/// Unlike the high watermarks, it loses a partition's row as soon as that is deleted or moved.
pub(crate) const RECOVERY_POINTS: &str = "recovery-point-offset-checkpoint";

/// KRaft's own log, which is no topic.
pub(crate) const CLUSTER_METADATA: &str = "__cluster_metadata";

/// Every log directory that a broker has used has it.
pub(crate) const META_PROPERTIES: &str = "meta.properties";

/// How the record that registers a broker begins: its frame version and its type. Its own version and the
/// broker's id follow.
const REGISTER_BROKER: [u8; 2] = [1, 0];

/// What a checkpoint says of a partition.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum CheckpointRow {
    NoFile,
    Absent,
    /// Absent from a broker's own checkpoint, which adds a new partition within seconds.
    Pending,
    Offset(i64),
}

impl CheckpointRow {
    pub(super) fn offset(self) -> Option<i64> {
        match self {
            Self::Offset(offset) => Some(offset),
            _ => None,
        }
    }
}

/// The folder that holds partition folders. It keeps each checkpoint as it was last parsed, so that a
/// broker's thousands of partitions do not each read the rows of all.
#[derive(Debug)]
pub(super) struct LogDirectory {
    path: PathBuf,
    checkpoints: Mutex<HashMap<&'static str, (FileVersion, Arc<Offsets>)>>,
}

impl LogDirectory {
    pub(super) fn new(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            checkpoints: Mutex::default(),
        }
    }

    pub(super) fn is_broker_log_dir(&self) -> bool {
        self.path.join(META_PROPERTIES).exists()
    }

    pub(super) fn has_checkpoints(&self) -> bool {
        self.is_broker_log_dir()
            || [HIGH_WATERMARKS, LOG_STARTS]
                .iter()
                .any(|f| self.path.join(f).exists())
    }

    pub(super) fn cluster_id(&self) -> Result<Option<String>> {
        let bytes = read_optional(&self.path.join(META_PROPERTIES))?;
        Ok(parse_properties(&bytes.unwrap_or_default()).remove("cluster.id"))
    }

    /// `None` if there is no such file.
    fn rows(&self, checkpoint: &'static str) -> Result<Option<Arc<Offsets>>> {
        let file = self.path.join(checkpoint);
        let stamp = match FileVersion::of(&file) {
            Err(error) if error.is_missing_file() => return Ok(None),
            stamp => stamp?,
        };
        let mut known = self.checkpoints.lock();
        if let Some((_, rows)) = known.get(checkpoint).filter(|(seen, _)| *seen == stamp) {
            return Ok(Some(rows.clone()));
        }
        // A broker creates the file empty when it first starts.
        if stamp.size() == 0 && !self.is_broker_log_dir() {
            return Ok(None);
        }
        let is_settled = stamp.is_settled();
        let bytes = read_optional(&file)?.unwrap_or_default();
        let rows = Arc::new(parse_offsets(&bytes).map_err(|error| error.context(file.display()))?);
        if is_settled {
            known.insert(checkpoint, (stamp, rows.clone()));
        }
        Ok(Some(rows))
    }

    pub(super) fn row(
        &self,
        checkpoint: &'static str,
        name: &TopicPartition,
    ) -> Result<CheckpointRow> {
        let Some(rows) = self.rows(checkpoint)? else {
            return Ok(CheckpointRow::NoFile);
        };
        Ok(
            match rows.get(&(name.topic().to_owned(), name.partition())) {
                Some(offset) => CheckpointRow::Offset(*offset),
                None if name.topic() != CLUSTER_METADATA && self.is_broker_log_dir() => {
                    CheckpointRow::Pending
                }
                None => CheckpointRow::Absent,
            },
        )
    }

    /// The partitions that a broker says it has here.
    pub(super) fn partitions(&self) -> Result<Vec<TopicPartition>> {
        let Some(rows) = self
            .rows(HIGH_WATERMARKS)?
            .filter(|_| self.is_broker_log_dir())
        else {
            return Ok(Vec::new());
        };
        let current = self.rows(RECOVERY_POINTS)?;
        let names = rows
            .keys()
            .filter(|name| current.as_ref().is_none_or(|c| c.contains_key(name)));
        names
            .map(|(topic, number)| TopicPartition::new(topic, *number))
            .collect()
    }

    /// Whether its broker may have been a follower. It has not if its copy of the cluster metadata has only
    /// ever registered one broker.
    pub(super) fn may_have_followed(&self) -> bool {
        self.is_broker_log_dir() && !self.registered_brokers().is_ok_and(|ids| ids.len() == 1)
    }

    /// It stops at the second.
    fn registered_brokers(&self) -> Result<HashSet<Vec<u8>>> {
        let mut ids = HashSet::new();
        let id = |value: &[u8]| Some(value.strip_prefix(&REGISTER_BROKER)?.get(1..5)?.to_vec());
        for entry in std::fs::read_dir(self.path.join(format!("{CLUSTER_METADATA}-0")))? {
            let path = entry?.path();
            let suffix = path.extension().unwrap_or_default();
            if suffix != "log" && suffix != "checkpoint" {
                continue;
            }
            let mut file = SegmentFile::open(&path, 0)?;
            while ids.len() < 2
                && let Some(batch) = file.next_active_batch()?
            {
                let records = batch.records()?.into_iter().filter(|_| !batch.is_control());
                ids.extend(records.filter_map(|record| id(&record.value?)));
            }
        }
        Ok(ids)
    }
}

/// Reads a `meta.properties`.
pub(crate) fn parse_properties(bytes: &[u8]) -> BTreeMap<String, String> {
    let text = String::from_utf8_lossy(bytes);
    let lines = text.lines().filter(|line| !line.contains('#'));
    let pairs = lines.filter_map(|line| line.split_once('='));
    pairs
        .map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned()))
        .collect()
}
