//! Where the records of one partition are, at a cut: in segments, in packs, or nowhere.

use std::ops::Range;

use rangemap::RangeSet;

use super::cut::LogState;
use super::spool::{PackedRange, Packs};
use crate::Error;
use crate::log::snapshot::{Snapshot, covers, offset_set, without};
use crate::storage::RemoteLogSegmentMetadata as Segment;

#[derive(Debug, Clone)]
pub(crate) struct RecordSources {
    /// The segments, as the log that the cut names.
    pub(crate) snapshot: Snapshot,
    /// The offsets that packs have.
    pub(crate) packed: RangeSet<i64>,
}

impl RecordSources {
    /// A compacted log is taken as it was at `cleaned_by`, since the cleaner may have removed a record for the sake of one
    /// that is not restored. If the backup had not yet got all of it then, it is taken from as soon after as it had.
    pub(crate) fn new(stored: &Snapshot, log: &LogState, packs: &Packs, cleaned_by: i64) -> Self {
        let at = |time| stored.as_of(time).slice(log.offsets.clone(), &log.history);
        let packed = packs.offsets(stored.partition(), &log.history);
        let lost = |snapshot: &Snapshot| without(&snapshot.gaps(), &packed);
        let whole_from = |from: i64| {
            let snapshot = at(from);
            if lost(&snapshot).is_empty() {
                return snapshot;
            }
            let mut times =
                Vec::from_iter(stored.segments().map(|s| s.event_timestamp().max(from)));
            times.sort_unstable();
            let least = lost(&at(i64::MAX));
            let first = times.partition_point(|time| lost(&at(*time)) != least);
            at(times.get(first).copied().unwrap_or(i64::MAX))
        };
        let mut snapshot = whole_from(cleaned_by);
        // After an unclean election, the new leader may not yet have put back what the old one's cleaner removed.
        if snapshot.distrust_compacted_before().is_some() {
            snapshot = std::cmp::max_by_key(whole_from(0), snapshot, bytes_kept);
        }
        Self { snapshot, packed }
    }

    /// A log that has only segments.
    pub(crate) fn of_segments(stored: &Snapshot) -> Self {
        Self {
            snapshot: stored.clone(),
            packed: RangeSet::new(),
        }
    }

    /// With the segments that have been stored since.
    pub(crate) fn with_segments_of(self, stored: &Snapshot) -> Self {
        let old = &self.snapshot;
        let cleaned = self.snapshot.segments().map(|s| s.event_timestamp()).max();
        let snapshot = stored
            .as_of(cleaned.unwrap_or(0))
            .slice(old.offsets(), old.history());
        Self { snapshot, ..self }
    }

    /// What must come from packs, of `offsets`.
    pub(crate) fn wanted(&self, offsets: Range<i64>) -> PackedRange {
        PackedRange {
            partition: self.snapshot.partition().clone(),
            history: self.snapshot.history().clone(),
            offsets: &(&self.snapshot.gaps() & &self.packed) & &offset_set([offsets]),
        }
    }

    /// An error, with its offsets, for each stretch from `from` on that is nowhere, unless its loss was accepted.
    pub(crate) fn holes(&self, from: i64) -> Vec<Error> {
        let mut holes = Vec::new();
        for hole in self.snapshot.holes() {
            let rest = hole.offsets.start.max(from)..hole.offsets.end;
            if rest == hole.offsets && !self.packed.overlaps(&rest) {
                holes.push(hole.error);
            } else if !covers(&self.packed, &rest) {
                holes.extend(self.packed.gaps(&rest).map(crate::log::source::hole));
            }
        }
        holes
    }
}

/// The less a log is compacted, the more this is. A copy that was compacted together with a dead tail counts for nothing.
fn bytes_kept(log: &Snapshot) -> u64 {
    let is_whole = |s: &Segment| !s.is_compacted() || log.live(s).end == s.offsets().end;
    let segments = log.spans(log.offsets()).map(|span| span.segment);
    segments.filter(is_whole).map(|s| s.size()).sum()
}
