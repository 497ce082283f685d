//! Finds a segment by epoch and offset in logarithmic time.
//!
//! For each epoch, segments that lie within another are left out. What remains is a staircase, in
//! which starts and ends both rise, so the last step that starts at or below an offset reaches
//! furthest.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Extent;
use crate::storage::{RemoteLogSegmentMetadata, SegmentState};

#[derive(Default)]
pub(super) struct Index {
    epochs: BTreeMap<i32, Staircase>,
    extent: Option<Extent>,
}

#[derive(Default)]
struct Staircase {
    steps: Vec<(Range<i64>, RemoteLogSegmentMetadata)>,
    stretches: Vec<Range<i64>>,
}

impl Staircase {
    /// `offsets` must not start below the last step.
    fn push(&mut self, offsets: Range<i64>, segment: &RemoteLogSegmentMetadata) {
        // Of two that end together, one may go on into a later epoch, and so save a border.
        let reach = |(offsets, segment): (&Range<i64>, &RemoteLogSegmentMetadata)| {
            (offsets.end, segment.end_offset())
        };
        if self
            .steps
            .last()
            .is_some_and(|(o, s)| reach((o, s)) >= reach((&offsets, segment)))
        {
            return;
        }
        match self.stretches.last_mut() {
            Some(stretch) if stretch.end >= offsets.start => stretch.end = offsets.end,
            _ => self.stretches.push(offsets.clone()),
        }
        self.steps.push((offsets, segment.clone()));
    }
}

impl Index {
    pub(super) fn of<'a>(segments: impl IntoIterator<Item = &'a RemoteLogSegmentMetadata>) -> Self {
        let with_segment = |segment| runs(segment).map(move |(epoch, run)| (epoch, run, segment));
        let mut all: Vec<_> = segments.into_iter().flat_map(with_segment).collect();
        all.sort_by_key(|(_, run, _)| run.start);
        let mut index = Self::default();
        for (epoch, run, segment) in all {
            index.epochs.entry(epoch).or_default().push(run, segment);
        }
        index
    }

    /// Adds a segment if it goes at the end, as a newly tiered one does. Otherwise returns false.
    pub(super) fn append(&mut self, segment: &RemoteLogSegmentMetadata) -> bool {
        let last_start = |epoch| Some(self.epochs.get(&epoch)?.steps.last()?.0.start);
        if runs(segment).any(|(epoch, run)| Some(run.start) < last_start(epoch)) {
            return false;
        }
        runs(segment)
            .for_each(|(epoch, run)| self.epochs.entry(epoch).or_default().push(run, segment));
        self.extent = None;
        true
    }

    pub(super) fn find(&self, epoch: i32, offset: i64) -> Option<&RemoteLogSegmentMetadata> {
        let steps = &self.epochs.get(&epoch)?.steps;
        let (offsets, segment) = steps[..steps.partition_point(|s| s.0.start <= offset)].last()?;
        offsets.contains(&offset).then_some(segment)
    }

    pub(super) fn extent(&mut self) -> Extent {
        let stretches = self.epochs.iter().flat_map(|(epoch, staircase)| {
            staircase
                .stretches
                .iter()
                .map(|stretch| (*epoch, stretch.clone()))
        });
        self.extent
            .get_or_insert_with(|| Extent(stretches.collect()))
            .clone()
    }
}

/// The offsets of each epoch in a segment that can be read.
fn runs(segment: &RemoteLogSegmentMetadata) -> impl Iterator<Item = (i32, Range<i64>)> {
    let runs = segment.leader_epochs().runs(segment.offsets());
    runs.filter(|_| segment.state() == SegmentState::CopyFinished)
}
