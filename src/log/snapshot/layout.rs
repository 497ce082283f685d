//! Where a log starts and ends, given a partition's contents and the history that is live.
//!
//! What a record or a mark says holds only as far as its writer's branch is the live one. So a deposed
//! leader's late write cannot hide, or give up, the records that a later leader has at its offsets.

use rangemap::RangeSet;

use super::{Contents, PartitionRecord, live_end, offset_set};
use crate::Error;
use crate::format::EpochHistory;
use crate::log::LogView;
use crate::storage::Mark;

#[derive(Debug)]
pub(crate) struct Layout {
    pub(crate) view: LogView,
    /// The offsets that a segment serves. Some may lie below the start.
    pub(crate) live: RangeSet<i64>,
    /// The offsets whose loss was accepted. A reader skips those that it cannot read.
    pub(crate) accepted: RangeSet<i64>,
    /// The lowest offset that is known to have been tiered.
    pub(crate) first: Option<i64>,
    /// The start that no writer may lower. Without one, older segments can still be added.
    pub(crate) fixed_start: Option<i64>,
    /// If it is a [slice](super::Snapshot::slice): its end, whatever the segments reach.
    pub(crate) fixed_end: Option<i64>,
    /// Nothing below this belongs in the bucket.
    pub(crate) floor: i64,
    /// The offset after the last that is known to have been tiered on this branch.
    pub(crate) reach: i64,
    /// Whether the history is a segment's, and neither recorded nor the host's.
    pub(crate) is_inferred: bool,
    /// Why the history is only a guess.
    pub(crate) doubt: Option<Error>,
}

impl Layout {
    /// A log with no segment and no record ends where it did: at `ended`.
    pub(crate) fn new(contents: &Contents, history: EpochHistory, ended: i64) -> Self {
        let live = offset_set(contents.stretches().flat_map(|(epoch, stretch)| {
            let runs = history
                .runs(stretch)
                .filter(move |(owner, _)| *owner == epoch);
            runs.map(|(_, run)| run)
        }));
        // A damaged segment is part of the log, so a reader gets its error and not an early end.
        let damaged = contents.damage().keys().map(|key| {
            let end = contents.get(*key).map(|s| live_end(s, &history, key.start));
            key.start..end.unwrap_or(key.start.saturating_add(1))
        });
        let held = offset_set(live.iter().cloned().chain(damaged));

        let mut fixed_start = None;
        let mut deleted_below = 0;
        let mut reach = held.last().map_or(0, |last| last.end);
        for record in contents.records() {
            let bounds = record.bounds;
            let end = end_of_branch(record, &history);
            fixed_start = fixed_start.max(Some(bounds.start.min(end)).filter(|start| *start >= 0));
            deleted_below = deleted_below.max(bounds.deleted_below.min(end));
            if bounds.epoch <= history.latest_epoch().unwrap_or(-1) {
                reach = reach.max(bounds.next_offset.min(end));
            }
        }
        let mut first = held.first().map(|first| first.start);
        let mut accepted = Vec::new();
        for mark in &contents.marks {
            match *mark {
                Mark::First(offset) => first = Some(first.map_or(offset, |at| at.min(offset))),
                Mark::Accepted { epoch, start, end } => {
                    let (known, until) = history.end_of_epoch(epoch, end).unwrap_or((epoch, end));
                    accepted.extend((known == epoch).then_some(start..end.min(until)));
                }
                Mark::Break(_) | Mark::Derived => {}
            }
        }
        // With no record, retention has left no trace, so it may have taken what lies below.
        let has_record = !contents.records().is_empty();
        if !has_record && !contents.marks.iter().any(|m| matches!(m, Mark::First(_))) {
            fixed_start = first;
        }
        let start = match fixed_start {
            Some(start) => start.max(history.start().unwrap_or(0)),
            None => first.unwrap_or(if has_record { reach } else { ended }),
        };
        let start = start.max(deleted_below);
        let end = reach.max(start);
        let view = LogView::new(start..end, history).with_local_start(end);
        Self {
            view: view.with_deleted_below(deleted_below),
            live,
            accepted: offset_set(accepted),
            first,
            fixed_start,
            fixed_end: None,
            floor: fixed_start.unwrap_or(0).max(deleted_below),
            reach,
            is_inferred: false,
            doubt: None,
        }
    }

    pub(super) fn ending_at(mut self, end: Option<i64>) -> Self {
        self.fixed_end = end;
        self.view.high_watermark = end.unwrap_or(self.view.high_watermark);
        self
    }
}

/// Where the branch that `record` was written on leaves `live`.
fn end_of_branch(record: &PartitionRecord, live: &EpochHistory) -> i64 {
    let end = match &record.history {
        Ok(own) => own.leaves(live),
        Err(_) => live.end_of_epoch(record.bounds.epoch, i64::MAX).unzip().1,
    };
    end.unwrap_or(i64::MAX)
}
