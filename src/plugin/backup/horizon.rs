//! The one rule for what no time within the window needs. It has no I/O.
//!
//! It compares the cluster as it was just before the window with the cluster now, and in doubt keeps the data.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use crate::backup::cut::LogStates;
use crate::backup::metadata::Metadata;
use crate::format::{EpochHistory, Uuid};
use crate::storage::TopicIdPartition;

#[derive(Debug)]
pub(super) struct Horizon {
    /// Just before the window.
    pub(super) time: i64,
    logs: HashMap<TopicIdPartition, Kept>,
    /// Those that the cluster had then, or has now.
    topics: HashSet<Uuid>,
}

#[derive(Debug)]
struct Kept {
    start: i64,
    history: EpochHistory,
    /// Whether it has had one leader throughout. An unclean election can bring a dead branch back to life.
    is_settled: bool,
}

impl Horizon {
    pub(super) fn new(
        time: i64,
        then: (&LogStates, &Metadata),
        now: (&LogStates, &Metadata),
    ) -> Self {
        let logs = then.0.iter().filter_map(|(partition, then)| {
            let now = now.0.get(partition)?;
            let kept = Kept {
                start: then.offsets.start.min(now.offsets.start),
                is_settled: then.history.latest_epoch() == now.history.latest_epoch(),
                history: now.history.clone(),
            };
            Some((partition.clone(), kept))
        });
        Self {
            time,
            logs: logs.collect(),
            topics: then
                .1
                .topics
                .keys()
                .chain(now.1.topics.keys())
                .copied()
                .collect(),
        }
    }

    /// Whether a topic that existed before the window was deleted before it too.
    pub(super) fn has_passed(&self, topic: Uuid) -> bool {
        !self.topics.contains(&topic)
    }

    /// The lowest start that a log has had within the window, unless its leader has changed since that was worked out.
    pub(super) fn start(
        &self,
        partition: &TopicIdPartition,
        history: &EpochHistory,
    ) -> Option<i64> {
        let kept = self.logs.get(partition)?;
        (kept.history.latest_epoch() == history.latest_epoch()).then_some(kept.start)
    }

    /// Those of `offsets` that may be needed. They are of `epoch`, and were stored at `time`.
    pub(super) fn needed(
        &self,
        partition: &TopicIdPartition,
        epoch: i32,
        offsets: Range<i64>,
        time: i64,
    ) -> Range<i64> {
        let is_old = time <= self.time;
        let none = offsets.end..offsets.end;
        if is_old && self.has_passed(partition.topic_id()) {
            return none;
        }
        let kept = self.logs.get(partition);
        let Some(kept) = kept.filter(|kept| Some(epoch) <= kept.history.latest_epoch()) else {
            return offsets;
        };
        let rest = offsets.start.max(kept.start).min(offsets.end)..offsets.end;
        let is_known = kept
            .history
            .start()
            .is_some_and(|start| start <= rest.start);
        let is_dead = is_known
            && kept
                .history
                .runs(rest.clone())
                .all(|(live, _)| live != epoch);
        if is_old && kept.is_settled && is_dead {
            none
        } else {
            rest
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backup::cut::LogState;

    #[test]
    fn offsets_that_are_older_than_the_history_are_not_taken_for_a_dead_branch() {
        let partition = TopicIdPartition::new(Uuid::from_u128(1), "orders", 0).unwrap();
        let state = |start, epochs: &[(i32, i64)]| {
            let log = LogState {
                offsets: start..200,
                history: EpochHistory::new(epochs.iter().copied()).unwrap(),
                ..LogState::default()
            };
            LogStates::from([(partition.clone(), log)])
        };
        let metadata = Metadata::default();
        let then = state(0, &[(0, 0), (1, 100)]);
        let mut horizon = Horizon::new(
            10,
            (&then, &metadata),
            (&state(100, &[(1, 100)]), &metadata),
        );
        horizon.topics.insert(partition.topic_id());
        assert_eq!(horizon.needed(&partition, 0, 0..100, 5), 0..100);
    }
}
