//! Finds a segment by epoch and offset, and inserts or removes one, in logarithmic time.
//!
//! For each epoch, segments that lie within another are set aside. What remains is a staircase, in
//! which starts and ends both rise, so the last step that starts at or below an offset reaches
//! furthest.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::Extent;
use crate::format::Uuid;
use crate::storage::{RemoteLogSegmentMetadata, SegmentState};

#[derive(Default)]
pub(super) struct Index {
    epochs: BTreeMap<i32, Staircase>,
}

struct Step {
    end: i64,
    segment: RemoteLogSegmentMetadata,
}

impl Step {
    /// Of two steps with the same end, the one whose segment continues into a later epoch wins,
    /// which saves a segment switch.
    fn reach(&self) -> (i64, i64) {
        (self.end, self.segment.end_offset())
    }
}

/// All keys are start offsets.
#[derive(Default)]
struct Staircase {
    steps: BTreeMap<i64, Step>,
    /// Each lies within a step, and is restored if that step is removed.
    covered: BTreeMap<(i64, Uuid), Step>,
    /// The steps whose segments may index an abort.
    with_aborts: BTreeSet<i64>,
    /// The end of each contiguous range.
    stretches: BTreeMap<i64, i64>,
}

impl Staircase {
    fn floor(&self, offset: i64) -> Option<(&i64, &Step)> {
        self.steps.range(..=offset).next_back()
    }

    fn insert(&mut self, start: i64, step: Step) {
        if self
            .floor(start)
            .is_some_and(|(_, s)| s.reach() >= step.reach())
        {
            self.covered.insert((start, step.segment.id()), step);
            return;
        }
        while let Some((&next, within)) = self.steps.range(start..).next()
            && within.reach() <= step.reach()
            && let Some(within) = self.steps.remove(&next)
        {
            self.with_aborts.remove(&next);
            self.covered.insert((next, within.segment.id()), within);
        }
        if !step.segment.is_transaction_index_empty() {
            self.with_aborts.insert(start);
        }
        let mut joined = start..step.end;
        while let Some((&from, &to)) = self.stretches.range(..=joined.end).next_back()
            && to >= joined.start
        {
            self.stretches.remove(&from);
            joined = joined.start.min(from)..joined.end.max(to);
        }
        self.stretches.insert(joined.start, joined.end);
        self.steps.insert(start, step);
    }

    fn remove(&mut self, offsets: Range<i64>, id: Uuid) {
        let Range { start, end } = offsets;
        if self.covered.remove(&(start, id)).is_some() {
            return;
        }
        self.steps.remove(&start);
        self.with_aborts.remove(&start);
        let before = self.floor(start).map_or(start, |(_, step)| step.end);
        let after = self.steps.range(start..).next().map_or(end, |(at, _)| *at);
        let bare = start.max(before)..end.min(after);
        if let Some((&from, &to)) = self.stretches.range(..=bare.start).next_back()
            && !bare.is_empty()
        {
            self.stretches.remove(&from);
            let left = [(from, bare.start), (bare.end, to)].into_iter();
            self.stretches.extend(left.filter(|(from, to)| from < to));
        }
        let within = (start, Uuid::default())..(end, Uuid::default());
        let within: Vec<_> = self.covered.extract_if(within, |_, _| true).collect();
        for ((start, _), step) in within {
            self.insert(start, step);
        }
    }
}

impl Index {
    pub(super) fn insert(&mut self, segment: &RemoteLogSegmentMetadata) {
        for (epoch, run) in runs(segment) {
            let step = Step {
                end: run.end,
                segment: segment.clone(),
            };
            self.epochs
                .entry(epoch)
                .or_default()
                .insert(run.start, step);
        }
    }

    /// `segment` must be as it was inserted.
    pub(super) fn remove(&mut self, segment: &RemoteLogSegmentMetadata) {
        for (epoch, run) in runs(segment) {
            if let Some(staircase) = self.epochs.get_mut(&epoch) {
                staircase.remove(run, segment.id());
                if staircase.steps.is_empty() {
                    self.epochs.remove(&epoch);
                }
            }
        }
    }

    pub(super) fn find(&self, epoch: i32, offset: i64) -> Option<&RemoteLogSegmentMetadata> {
        let (_, step) = self.epochs.get(&epoch)?.floor(offset)?;
        (offset < step.end).then_some(&step.segment)
    }

    /// The first of `offsets` at which [`find`](Self::find) gives nothing, or a segment that may index
    /// an abort.
    pub(super) fn first_unsettled(&self, epoch: i32, offsets: Range<i64>) -> Option<i64> {
        let Range { start, end } = offsets;
        let found = self.find(epoch, start);
        let staircase = self.epochs.get(&epoch);
        let Some(staircase) =
            staircase.filter(|_| found.is_some_and(|s| s.is_transaction_index_empty()))
        else {
            return Some(start);
        };
        let hole = staircase.stretches.range(..=start).next_back();
        let aborts = staircase.with_aborts.range(start..).next();
        let stops = hole.map(|(_, to)| to).into_iter().chain(aborts);
        stops.min().copied().filter(|offset| *offset < end)
    }

    /// The highest epoch, and where it ends.
    pub(super) fn head(&self) -> Option<(i32, i64)> {
        let (epoch, staircase) = self.epochs.last_key_value()?;
        Some((*epoch, *staircase.stretches.last_key_value()?.1))
    }

    pub(super) fn extent(&self) -> Extent {
        let stretches = self.epochs.iter().flat_map(|(epoch, staircase)| {
            let stretches = staircase.stretches.iter();
            stretches.map(|(from, to)| (*epoch, *from..*to))
        });
        Extent(stretches.collect())
    }
}

/// The offsets of each epoch in a segment that can be read.
fn runs(segment: &RemoteLogSegmentMetadata) -> impl Iterator<Item = (i32, Range<i64>)> {
    let runs = segment.leader_epochs().runs(segment.offsets());
    runs.filter(|_| segment.state() == SegmentState::CopyFinished)
}
