//! Which segment serves each offset of each epoch.
//!
//! Where segments overlap, the one with the highest [`rank`] does. Every process computes the same
//! rank, so a segment that serves nothing can be deleted without two writers deleting each other's.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::{RangeMap, RangeSet};

use super::Key;
use crate::storage::{RemoteLogSegmentMetadata as Segment, SegmentState};

/// A compacted copy beats all earlier ones, which may hold records whose tombstones are gone.
/// Otherwise the copy that reaches furthest wins, and of two with the same content the later attempt.
fn rank(segment: &Segment) -> impl Ord {
    let compacted_at = segment.is_compacted().then(|| segment.event_timestamp());
    let start = Reverse(segment.start_offset());
    (compacted_at, segment.end_offset(), start, segment.id())
}

#[derive(Debug, Clone, Default)]
pub(super) struct Index {
    epochs: BTreeMap<i32, Epoch>,
    /// The segments that another has outranked somewhere. They step in if that one is removed.
    outranked: BTreeMap<Key, Segment>,
}

#[derive(Debug, Clone, Default)]
struct Epoch {
    served_by: RangeMap<i64, Segment>,
    stored: RangeSet<i64>,
    /// The offsets whose segments are known to index no abort.
    without_aborts: RangeSet<i64>,
}

impl Index {
    pub(super) fn insert(&mut self, segment: &Segment) {
        for (number, run) in runs(segment) {
            let epoch = self.epochs.entry(number).or_default();
            let mut won = RangeSet::from([run.clone()]);
            for (offsets, other) in epoch.served_by.overlapping(&run) {
                let mut loser = other;
                if rank(other) >= rank(segment) {
                    won.remove(offsets.clone());
                    loser = segment;
                }
                self.outranked.insert(Key::of(loser), loser.clone());
            }
            epoch.stored.insert(run);
            for offsets in won {
                epoch.served_by.insert(offsets.clone(), segment.clone());
                if segment.is_transaction_index_empty() {
                    epoch.without_aborts.insert(offsets);
                } else {
                    epoch.without_aborts.remove(offsets);
                }
            }
        }
    }

    pub(super) fn remove(&mut self, segment: &Segment) {
        self.outranked.remove(&Key::of(segment));
        let served = Vec::from_iter(self.served(segment));
        if served.is_empty() {
            return;
        }
        for (number, offsets) in served {
            let epoch = self.epochs.entry(number).or_default();
            epoch.served_by.remove(offsets.clone());
            epoch.stored.remove(offsets.clone());
            epoch.without_aborts.remove(offsets);
            if epoch.stored.is_empty() {
                self.epochs.remove(&number);
            }
        }
        let earlier = self.outranked.range(Key::within(0..segment.offsets().end));
        let heirs = earlier.filter(|(_, other)| other.end_offset() >= segment.start_offset());
        for heir in Vec::from_iter(heirs.map(|(_, heir)| heir.clone())) {
            self.insert(&heir);
        }
    }

    fn served(&self, segment: &Segment) -> impl Iterator<Item = (i32, Range<i64>)> {
        runs(segment).flat_map(move |(epoch, run)| {
            let own = self
                .serving(epoch, run)
                .filter(|(_, s)| s.id() == segment.id());
            own.map(move |(offsets, _)| (epoch, offsets.clone()))
        })
    }

    /// The segments that serve any of `offsets`, in order, each with all that it serves there.
    pub(super) fn serving(
        &self,
        epoch: i32,
        offsets: Range<i64>,
    ) -> impl Iterator<Item = (&Range<i64>, &Segment)> {
        let epoch = self.epochs.get(&epoch).into_iter();
        epoch.flat_map(move |epoch| epoch.served_by.overlapping(offsets.clone()))
    }

    /// The segments that start in `starts` and serve no offset of any branch.
    pub(super) fn redundant(&self, starts: Range<i64>) -> impl Iterator<Item = &Segment> {
        let outranked = self.outranked.range(Key::within(starts));
        outranked
            .map(|(_, s)| s)
            .filter(|s| self.served(s).next().is_none())
    }

    /// Where the offsets from `offset` on stop being known to have no aborts.
    pub(super) fn skip_without_aborts(&self, epoch: i32, offset: i64) -> i64 {
        let known = self.epochs.get(&epoch);
        let stretch = known.and_then(|epoch| epoch.without_aborts.get(&offset));
        stretch.map_or(offset, |stretch| stretch.end)
    }

    /// The segment that serves the last offset of the highest epoch.
    pub(super) fn head(&self) -> Option<&Segment> {
        let (_, epoch) = self.epochs.last_key_value()?;
        Some(epoch.served_by.last_range_value()?.1)
    }

    /// Contiguous ranges, by epoch and then offset.
    pub(super) fn stretches(&self) -> impl Iterator<Item = (i32, Range<i64>)> {
        let epochs = self.epochs.iter();
        epochs.flat_map(|(number, epoch)| epoch.stored.iter().map(|s| (*number, s.clone())))
    }
}

/// The offsets of each epoch in a segment that can be read.
fn runs(segment: &Segment) -> impl Iterator<Item = (i32, Range<i64>)> {
    let runs = segment.leader_epochs().runs(segment.offsets());
    runs.filter(|_| segment.state() == SegmentState::CopyFinished)
}
