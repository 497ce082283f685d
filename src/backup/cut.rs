//! Cuts: where a broker's logs start and end at a moment.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::format::EpochHistory;
use crate::storage::TopicIdPartition;

/// A partition, as far as it is backed up.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct LogState {
    pub(crate) offsets: Range<i64>,
    /// Its latest epoch is that of the leader who says so.
    pub(crate) history: EpochHistory,
    /// When the leader last had no more than this. `None` until this cluster's backup of it has first caught up.
    pub(crate) as_of: Option<i64>,
    /// Whether that is the time of the cut.
    pub(crate) is_current: bool,
}

pub(crate) type LogStates = BTreeMap<TopicIdPartition, LogState>;

impl LogState {
    /// Of two states of a partition, the greater holds. A deposed leader can write for a while.
    pub(crate) fn rank(&self) -> impl Ord + use<> {
        (self.history.latest_epoch(), self.offsets.end, self.as_of)
    }

    /// Goes on in a leader's log, which has `history` and starts at `start`. What that does not share is a dead branch.
    pub(crate) fn follow(&mut self, history: &EpochHistory, start: i64) {
        let fork = self.history.leaves(history).unwrap_or(i64::MAX);
        let end = self.offsets.end.min(fork);
        // A new leader may not have heard of the last start.
        self.offsets = start.max(self.offsets.start.min(end))..end;
        let whole = self.history.continued_by(history);
        let first = whole.latest_start().unwrap_or(0).min(self.offsets.start);
        self.history = whole.slice(first..i64::MAX);
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Cut {
    /// By the broker's clock. It rises with each cut of a journal.
    pub(crate) time: i64,
    /// The time of the cut whose rows still hold, where this has none. A *base* cut follows none.
    pub(crate) follows: Option<i64>,
    /// All that the broker's partitions had by this time is stored.
    pub(crate) complete_to: i64,
    /// How far the broker had read the cluster's metadata log.
    pub(crate) metadata_offset: i64,
    /// The time of the journal's metadata object that has what it had read.
    pub(crate) metadata_time: Option<i64>,
    /// The broker's window, in milliseconds.
    pub(crate) window: i64,
    pub(crate) missed: Vec<Missed>,
    pub(crate) rows: Vec<CutRow>,
}

/// Offsets that a broker deleted before they were backed up.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Missed {
    #[serde(with = "named")]
    pub(crate) partition: TopicIdPartition,
    pub(crate) offsets: Range<i64>,
    pub(crate) time: i64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CutRow {
    #[serde(with = "named")]
    partition: TopicIdPartition,
    offsets: Range<i64>,
    /// `None` if they have not changed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    epochs: Option<EpochHistory>,
    /// `None` if the log is current, and 0 if it never was.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    as_of: Option<i64>,
}

/// The rows that turn `old` into `new`.
pub(crate) fn rows(old: &LogStates, new: &LogStates) -> Vec<CutRow> {
    let row = |(partition, new): (&TopicIdPartition, &LogState)| {
        let behind = |log: &LogState| (!log.is_current).then_some(log.as_of.unwrap_or(0));
        let old = old.get(partition).filter(|old| old.history == new.history);
        let is_same =
            old.is_some_and(|old| old.offsets == new.offsets && behind(old) == behind(new));
        (!is_same).then(|| CutRow {
            partition: partition.clone(),
            offsets: new.offsets.clone(),
            epochs: old.is_none().then(|| new.history.clone()),
            as_of: behind(new),
        })
    };
    new.iter().filter_map(row).collect()
}

/// The logs after `cuts`, which begin with a base cut.
pub(crate) fn replay(cuts: &[Cut]) -> LogStates {
    let mut logs = LogStates::new();
    let now = cuts.last().map(|cut| cut.time);
    for row in cuts.iter().flat_map(|cut| &cut.rows) {
        let log = logs.entry(row.partition.clone()).or_default();
        log.offsets = row.offsets.clone();
        log.history = row.epochs.as_ref().unwrap_or(&log.history).clone();
        log.is_current = row.as_of.is_none();
        log.as_of = row.as_of.or(now).filter(|time| *time > 0);
    }
    logs
}

/// A partition as `[topic, topic id, number]`.
pub(super) mod named {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

    use crate::storage::TopicIdPartition;

    pub(crate) fn serialize<S: Serializer>(
        p: &TopicIdPartition,
        out: S,
    ) -> Result<S::Ok, S::Error> {
        (p.topic(), p.topic_id(), p.partition()).serialize(out)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        input: D,
    ) -> Result<TopicIdPartition, D::Error> {
        let (topic, id, number) = <(String, _, _)>::deserialize(input)?;
        TopicIdPartition::new(id, &topic, number).map_err(de::Error::custom)
    }
}
