//! A partition in the bucket at one moment, under one epoch history. It has no I/O.
//!
//! Reads, listings, verification, a restore and both plans all work from this value, so they agree on
//! where the log starts and ends, which segment serves an offset, and what is a hole.

mod contents;
mod index;
mod layout;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;

pub(crate) use self::contents::{Contents, Damage, Key, Part, PartitionRecord};
pub(crate) use self::layout::Layout;
use super::LogView;
use super::source::hole;
use crate::format::EpochHistory;
use crate::storage::{
    Bounds, Mark, RemoteLogSegmentMetadata as Segment, SegmentState, TopicIdPartition,
};
use crate::{Error, ErrorKind, Result};

/// Offsets of the log, and the segment that serves them.
#[derive(Debug, Clone)]
pub(crate) struct Span {
    pub(crate) segment: Segment,
    pub(crate) offsets: Range<i64>,
}

/// Offsets of the log that no segment serves, for one reason.
#[derive(Debug, Clone)]
pub(crate) struct Hole {
    pub(crate) offsets: Range<i64>,
    pub(crate) error: Error,
    /// Whether a damaged segment is known to have had them.
    pub(crate) is_damage: bool,
}

/// All that a bucket held of a partition at one moment. It is cheap to clone.
#[derive(Clone)]
pub struct Snapshot {
    pub(crate) contents: Arc<Contents>,
    pub(crate) layout: Arc<Layout>,
}

impl Snapshot {
    /// The partition that it is of.
    pub fn partition(&self) -> &TopicIdPartition {
        &self.contents.partition
    }

    /// The offsets that are tiered, and their epochs.
    ///
    /// # Errors
    ///
    /// If the stored history cannot be read, so that there is no telling which branch is live.
    pub fn view(&self) -> Result<&LogView> {
        self.layout.doubt.clone().map_or(Ok(&self.layout.view), Err)
    }

    /// The segments by start offset, those of dead branches too.
    pub fn segments(&self) -> impl DoubleEndedIterator<Item = &Segment> {
        self.contents.starting(0..i64::MAX)
    }

    /// An error for each manifest that is damaged or of an unknown version.
    pub fn unreadable(&self) -> impl Iterator<Item = &Error> {
        let damage = self.contents.damage().values();
        damage.filter_map(|d| (d.part == Part::Manifest).then_some(&d.error))
    }

    /// The key and size of each object that belongs to no manifest: part of an upload or a delete that
    /// is running or was interrupted, or another program's object.
    pub fn orphans(&self) -> Vec<(String, u64)> {
        let own = self.contents.orphans.iter();
        let own = own.map(|orphan| (orphan.object.key.clone(), orphan.object.size));
        own.chain(self.contents.foreign.clone()).collect()
    }

    pub(crate) fn history(&self) -> &EpochHistory {
        &self.layout.view.history
    }

    /// From the log's start to its end.
    pub(crate) fn offsets(&self) -> Range<i64> {
        self.layout.view.start..self.layout.view.high_watermark
    }

    /// The same contents as a log with `history`.
    pub(crate) fn under(&self, history: &EpochHistory) -> Self {
        Self::new(self.contents.clone(), history)
    }

    /// What a partition record would say of it.
    pub(crate) fn bounds(&self) -> Bounds {
        Bounds {
            start: self.layout.fixed_start.unwrap_or(-1),
            deleted_below: self.layout.view.deleted_below,
            epoch: self.history().latest_epoch().unwrap_or(-1),
            next_offset: self.layout.reach,
        }
    }

    /// What it would be with a record of `bounds`.
    pub(crate) fn recorded(&self, bounds: Bounds) -> Self {
        let history = Ok(self.history().clone());
        self.changed(|contents| contents.add_record(PartitionRecord { bounds, history }))
    }

    /// The same segments as a log of `offsets` under `history`, whatever has been recorded.
    pub(crate) fn slice(&self, offsets: Range<i64>, history: &EpochHistory) -> Self {
        let mut contents = Contents::clone(&self.contents);
        let bounds = Bounds {
            start: offsets.start,
            deleted_below: 0,
            epoch: history.latest_epoch().unwrap_or(-1),
            next_offset: offsets.end,
        };
        let history = history.clone();
        contents.records = vec![PartitionRecord {
            bounds,
            history: Ok(history.clone()),
        }];
        let layout = Layout::new(&contents, history, 0).ending_at(Some(offsets.end));
        Self {
            contents: Arc::new(contents),
            layout: Arc::new(layout),
        }
    }

    /// As if no loss had been accepted, so that a reader fails at each.
    pub(crate) fn without_accepted(&self) -> Self {
        self.changed(|contents| {
            contents
                .marks
                .retain(|mark| !matches!(mark, Mark::Accepted { .. }))
        })
    }

    /// Without the compacted copies that were stored after `time`.
    pub(crate) fn as_of(&self, time: i64) -> Self {
        let later = self
            .segments()
            .filter(|s| s.is_compacted() && s.event_timestamp() > time);
        let later = Vec::from_iter(later.map(Key::of));
        if later.is_empty() {
            return self.clone();
        }
        self.changed(|contents| later.into_iter().for_each(|key| contents.remove(key)))
    }

    /// A deposed leader's cleaner may have removed records because of newer ones that this log never had. Returns the time
    /// before which compacted copies may be affected: that of the first segment after the dead branch, or `i64::MAX` until
    /// there is one.
    pub(crate) fn distrust_compacted_before(&self) -> Option<i64> {
        self.segments().find(|s| s.is_compacted())?;
        let history = self.history();
        let epoch = |s: &Segment| s.leader_epochs().latest_epoch();
        let is_dead = |s: &&Segment| live_end(s, history, self.live(s).start) < s.offsets().end;
        let dead = self.segments().filter(is_dead).map(epoch);
        let dead = dead.filter(|dead| *dead < history.latest_epoch()).max()?;
        let later = self.segments().filter(|s| epoch(s) > dead);
        Some(later.map(Segment::event_timestamp).fold(i64::MAX, i64::min))
    }

    /// What it would be after `change`.
    pub(crate) fn changed(&self, change: impl FnOnce(&mut Contents)) -> Self {
        let mut contents = Contents::clone(&self.contents);
        change(&mut contents);
        let layout = Layout::new(&contents, self.history().clone(), 0);
        Self {
            contents: Arc::new(contents),
            layout: Arc::new(layout.ending_at(self.layout.fixed_end)),
        }
    }

    /// The same, where a segment with any damage serves nothing. `found` is damage that no listing shows.
    pub(crate) fn without_damaged(&self, found: &[(Key, Error)]) -> Self {
        let listed = self.contents.damage().iter();
        let listed = listed.filter(|(_, damage)| damage.part == Part::Indexes);
        let mut all = found.to_vec();
        all.extend(listed.map(|(key, damage)| (*key, damage.error.clone())));
        if all.is_empty() {
            return self.clone();
        }
        self.changed(|contents| {
            for (key, error) in all {
                contents.set_damage(key, Some(Part::Data.damaged(error)));
            }
        })
    }

    /// That of a partition of which nothing is stored.
    pub(crate) fn empty(partition: TopicIdPartition) -> Self {
        Self::new(Arc::new(Contents::new(partition)), &EpochHistory::default())
    }

    fn new(contents: Arc<Contents>, history: &EpochHistory) -> Self {
        let layout = Arc::new(Layout::new(&contents, history.clone(), 0));
        Self { contents, layout }
    }

    /// The offsets that `segment` has of the log. If there are none, it is dead or expired.
    pub(crate) fn live(&self, segment: &Segment) -> Range<i64> {
        let start = segment.start_offset().max(self.layout.view.start);
        match segment.state() {
            SegmentState::CopyFinished => start..live_end(segment, self.history(), start),
            _ => start..start,
        }
    }

    /// Whether all of `offsets` are in sound segments, or below a start that was recorded.
    pub(crate) fn has(&self, offsets: Range<i64>) -> bool {
        let offsets = offsets.start.max(self.layout.floor)..offsets.end;
        let is_damaged = |span: Span| self.contents.damage().contains_key(&Key::of(&span.segment));
        covers(&self.layout.live, &offsets) && !self.spans(offsets).any(is_damaged)
    }

    /// Whether it [has](Self::has) all of `offsets` whose loss was not accepted.
    pub(crate) fn is_settled(&self, offsets: &Range<i64>) -> bool {
        offsets.is_empty()
            || self
                .layout
                .accepted
                .gaps(offsets)
                .all(|rest| self.has(rest))
    }

    /// The segment that serves `offset`, and how far a reader can stay in it.
    pub(crate) fn find(&self, offset: i64) -> Option<Span> {
        let history = self.history();
        let segment = self.contents.find(history.epoch_at(offset)?, offset)?;
        let mut end = live_end(segment, history, offset);
        for (epoch, run) in history.runs(offset..end).rev() {
            let mut others = self.contents.index.serving(epoch, run);
            let cleaner =
                others.find(|(_, other)| other.is_compacted() && other.id() != segment.id());
            end = cleaner.map_or(end, |(offsets, _)| offsets.start);
        }
        Some(Span {
            segment: segment.clone(),
            offsets: offset..end,
        })
    }

    /// As [`find`](Self::find), with an error that names the hole.
    pub(crate) fn require(&self, offset: i64) -> Result<Span> {
        let mut span = self.find(offset).ok_or_else(|| self.absence(offset))?;
        // Where only segments say which branch is live, an unreadable one that starts within another may
        // be a new leader's.
        let damage = self.contents.damage().iter();
        for (key, damage) in damage.filter(|_| self.layout.is_inferred) {
            if damage.part == Part::Manifest && self.layout.live.contains(&key.start) {
                if key.start <= offset {
                    return Err(self.explain(damage, offset..self.offsets().end));
                }
                span.offsets.end = span.offsets.end.min(key.start);
            }
        }
        Ok(span)
    }

    /// The spans that a reader of `offsets` passes, without the holes.
    pub(crate) fn spans(&self, mut rest: Range<i64>) -> impl Iterator<Item = Span> {
        std::iter::from_fn(move || {
            let stretch = overlap(self.layout.live.overlapping(&rest).next()?, &rest);
            let mut span = self.find(stretch.start).filter(|_| !rest.is_empty())?;
            span.offsets.end = span.offsets.end.min(rest.end);
            rest.start = span.offsets.end;
            Some(span)
        })
    }

    /// The first of `offsets` that is in a hole, or in a segment that may index an abort.
    pub(crate) fn skip_without_aborts(&self, offsets: Range<i64>) -> i64 {
        let skip = |(epoch, run): (i32, Range<i64>)| {
            let reached = self.contents.index.skip_without_aborts(epoch, run.start);
            (reached < run.end).then_some(reached)
        };
        let stop = self.history().runs(offsets.clone()).find_map(skip);
        stop.unwrap_or(offsets.end)
    }

    /// If no segment serves `offset` and its loss was accepted: where to go on.
    pub(crate) fn skip_accepted(&self, offset: i64) -> Option<i64> {
        let accepted = self.layout.accepted.get(&offset)?;
        let rest = offset..accepted.end.min(self.offsets().end);
        let gap = self.layout.live.gaps(&rest).next()?;
        (gap.start == offset).then_some(gap.end)
    }

    /// The offsets of the log that no segment serves.
    pub(crate) fn gaps(&self) -> RangeSet<i64> {
        self.layout.live.gaps(&self.offsets()).collect()
    }

    /// The gaps whose loss has not been accepted.
    pub(crate) fn holes(&self) -> Vec<Hole> {
        let mut holes = Vec::new();
        for gap in self.gaps() {
            for mut rest in self.layout.accepted.gaps(&gap) {
                while !rest.is_empty() {
                    let hole = self.hole_at(rest.start);
                    rest.start = hole.offsets.end;
                    holes.push(hole);
                }
            }
        }
        holes
    }

    /// The offsets before the log whose data has no manifest, if nothing says that retention took them: only a
    /// partition record could. It may also be what an interrupted delete has left.
    pub(crate) fn lost_start(&self) -> Option<Hole> {
        let contents = &self.contents;
        let start = self.offsets().start;
        let data = contents.orphans.iter().filter(|orphan| orphan.is_data());
        let first = data.min_by_key(|orphan| orphan.start_offset)?;
        let offsets = first.start_offset..start;
        if !contents.records().is_empty() || covers(&self.layout.accepted, &offsets) {
            return None;
        }
        let message = format!("{} has no manifest", first.object.key);
        let error = Error::new(ErrorKind::Missing, message);
        Some(Hole {
            error: self.explain(&Part::Manifest.damaged(error), offsets.clone()),
            is_damage: true,
            offsets,
        })
    }

    /// The error for an `offset` of the log that no segment serves.
    pub(crate) fn absence(&self, offset: i64) -> Error {
        self.hole_at(offset).error
    }

    fn hole_at(&self, offset: i64) -> Hole {
        let layout = &self.layout;
        let damage = self.contents.damage();
        let all = 0..self.offsets().end.max(offset + 1);
        let gap = layout.live.gaps(&all).find(|gap| gap.contains(&offset));
        let gap = gap.unwrap_or(offset..offset + 1);
        let accepted = layout.accepted.iter().flat_map(|a| [a.start, a.end]);
        let borders = accepted.chain(damage.keys().map(|key| key.start));
        let end = borders.filter(|at| *at > offset).fold(gap.end, i64::min);
        let mut earlier = damage.range(Key::within(0..offset + 1)).rev();
        let cause = earlier.find_map(|(key, damage)| {
            let end = match self.contents.get(*key) {
                Some(segment) => self.live(segment).end.min(end),
                None => Some(end).filter(|_| key.start >= gap.start)?,
            };
            (offset < end).then(|| self.explain(damage, offset..end))
        });
        let is_damage = cause.is_some();
        let error = cause.unwrap_or_else(|| hole(offset..end).context(self.partition()));
        Hole {
            offsets: error.offsets().unwrap_or(offset..end),
            error,
            is_damage,
        }
    }

    fn explain(&self, damage: &Damage, offsets: Range<i64>) -> Error {
        let first = offsets.start;
        let last = offsets.end - 1;
        let error = damage.error.clone().with_offsets(offsets);
        let error = error.context(format_args!("offsets {first} to {last} cannot be read"));
        error.context(self.partition())
    }

    /// The offsets, in order, across which the indexes may have lost track of an open transaction.
    pub(crate) fn breaks(&self) -> Vec<i64> {
        let marked = self.contents.marks.iter().filter_map(|mark| match mark {
            Mark::First(offset) | Mark::Break(offset) => Some(*offset),
            _ => None,
        });
        let mut breaks = Vec::from_iter(marked);
        // Damage inside a segment leaves no gap.
        for lost in [&self.gaps(), &self.layout.accepted] {
            breaks.extend(lost.iter().map(|offsets| offsets.start));
        }
        breaks.retain(|at| *at > self.offsets().start && self.layout.live.contains(&(at - 1)));
        breaks.sort_unstable();
        breaks.dedup();
        breaks
    }

    /// Whether `segment` outranks all others at any of `offsets`.
    pub(crate) fn serves(&self, segment: &Segment, offsets: Range<i64>) -> bool {
        let runs = self.history().runs(offsets);
        let mut all = runs.flat_map(|(epoch, run)| self.contents.index.serving(epoch, run));
        all.any(|(_, other)| other.id() == segment.id())
    }

    /// The segments that start in `starts`, and whose every offset another serves.
    pub(crate) fn redundant(&self, starts: Range<i64>) -> impl Iterator<Item = &Segment> {
        self.contents.index.redundant(starts)
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Snapshot({}, {:?})", self.partition(), self.offsets())
    }
}

/// The first offset at or after `from` that `segment` does not have under `history`.
pub(crate) fn live_end(segment: &Segment, history: &EpochHistory, from: i64) -> i64 {
    let end = segment.offsets().end;
    let fork = history.first_difference(segment.leader_epochs(), from..end);
    fork.unwrap_or(end)
}

/// Whether `set` has all of `offsets`.
pub(crate) fn covers(set: &RangeSet<i64>, offsets: &Range<i64>) -> bool {
    offsets.is_empty() || set.gaps(offsets).next().is_none()
}

/// The offsets that are in both.
pub(crate) fn overlap(one: &Range<i64>, other: &Range<i64>) -> Range<i64> {
    one.start.max(other.start)..one.end.min(other.end)
}

pub(crate) fn overlaps(one: &Range<i64>, other: &Range<i64>) -> bool {
    !overlap(one, other).is_empty()
}

/// The set of all offsets in `ranges`, of which some may be empty.
pub(crate) fn offset_set(ranges: impl IntoIterator<Item = Range<i64>>) -> RangeSet<i64> {
    ranges.into_iter().filter(|r| !r.is_empty()).collect()
}

/// The offsets of `set` that `other` lacks.
pub(crate) fn without(set: &RangeSet<i64>, other: &RangeSet<i64>) -> RangeSet<i64> {
    set.iter().flat_map(|offsets| other.gaps(offsets)).collect()
}
