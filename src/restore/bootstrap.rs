//! The records that a new controller puts first in the cluster's metadata log.
//!
//! `kafka-storage.sh format` writes them as a snapshot: control batches, batches of records, and a footer.

use bytes::Bytes;

use super::records::{self, NewRecord};
use crate::format::Batch;
use crate::{Error, ErrorKind, Result};

/// Where Kafka 4.0 to 4.2 keep them, on every node.
pub(super) const CHECKPOINT: &str = "bootstrap.checkpoint";

/// Where Kafka 4.4 does, on controllers. An earlier version has only a dynamic quorum's voters there.
pub(super) const SNAPSHOT: &str = "__cluster_metadata-0/00000000000000000000-0000000000.checkpoint";

/// Each version that has served a restore in the tests, with its file and its `metadata.version`.
const TESTED: [(&str, &str, i16); 5] = [
    ("4.0", CHECKPOINT, 25),
    ("4.1", CHECKPOINT, KAFKA_4_1),
    ("4.2", CHECKPOINT, 29),
    ("4.3", CHECKPOINT, KAFKA_4_3),
    ("4.4", SNAPSHOT, KAFKA_4_4),
];

pub(super) const KAFKA_4_1: i16 = 27;
pub(super) const KAFKA_4_3: i16 = 30;
pub(super) const KAFKA_4_4: i16 = 33;

#[derive(Debug)]
pub(super) struct Bootstrap {
    /// [`CHECKPOINT`] or [`SNAPSHOT`].
    pub(super) file: &'static str,
    /// What Kafka wrote before the footer.
    formatted: Vec<Batch>,
    footer: Batch,
    level: i16,
    has_elr: bool,
}

/// The records that a restore adds.
#[derive(Debug, Default)]
pub(super) struct Added {
    /// The first is a topic.
    pub(super) always: Vec<NewRecord>,
    /// Those for a cluster with eligible leader replicas.
    pub(super) with_elr: Vec<NewRecord>,
    /// Each with the first `metadata.version` whose Kafka knows it.
    pub(super) since: Vec<(i16, NewRecord)>,
}

impl Bootstrap {
    /// Leaves out what an earlier restore added. `None` if the file sets no metadata version.
    pub(super) fn parse(file: &'static str, bytes: Bytes) -> Result<Option<Self>> {
        let mut batches = Batch::parse_all(bytes)?;
        let footer = batches.pop().filter(Batch::is_control);
        let footer = footer.ok_or_else(|| Error::corrupt("it has no footer"))?;
        let mut formatted = Vec::new();
        let mut features = Vec::new();
        for batch in batches {
            if !batch.is_control() {
                let values = Vec::from_iter(batch.records()?.into_iter().filter_map(|r| r.value));
                if values.first().is_some_and(|first| records::is_topic(first)) {
                    break;
                }
                features.extend(values);
            }
            formatted.push(batch);
        }
        let level_of = |name| {
            features
                .iter()
                .find_map(|f| records::feature_level(f, name))
        };
        let Some(level) = level_of("metadata.version") else {
            return Ok(None);
        };
        if !TESTED
            .iter()
            .any(|tested| (tested.1, tested.2) == (file, level))
        {
            let versions = TESTED.map(|tested| tested.0).join(", ");
            let message = format!(
                "a restore was not tested with this Kafka and metadata.version level {level}; format \
                 the folders with one of Kafka {versions}, without --release-version, and upgrade later"
            );
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        Ok(Some(Self {
            file,
            formatted,
            footer,
            level,
            has_elr: level_of("eligible.leader.replicas.version") > Some(0),
        }))
    }

    /// The file with `added` before its footer.
    pub(super) fn with(&self, added: &Added) -> Result<Vec<u8>> {
        let next = self.formatted.last().map_or(0, Batch::next_offset);
        let with_elr = added.with_elr.iter().filter(|_| self.has_elr);
        let known = added.since.iter().filter(|(level, _)| *level <= self.level);
        let all = added
            .always
            .iter()
            .chain(with_elr)
            .chain(known.map(|(_, record)| record));
        let added = records::batches(next, all)?;
        let next = added.last().map_or(next, Batch::next_offset);
        let footer = self.footer.assigned(next, self.footer.epoch())?;
        let batches = self.formatted.iter().chain(&added).chain([&footer]);
        Ok(batches.flat_map(Batch::bytes).copied().collect())
    }
}
