//! A segment that a broker has finished writing, as the [`Inventory`] of an upload.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::path::PathBuf;

use bytes::Bytes;
use rangemap::RangeSet;

use super::{Inventory, Outline, Outlines};
use crate::format::{EpochHistory, Format};
use crate::log::snapshot::overlaps;
use crate::log::source::check_epoch;
use crate::{Error, Result};

/// A segment that is no longer appended to, and whose records are all committed.
///
/// It holds batches in [its log's format](crate::Segue::format), which are checked, and from which its indexes are built.
#[derive(Debug, Clone)]
#[must_use]
pub struct ClosedSegment {
    path: PathBuf,
    memory: Option<Bytes>,
    offsets: Range<i64>,
    compacted: bool,
    /// Its greatest timestamp and its index, if it is opaque.
    opaque: Option<(i64, Bytes)>,
}

impl ClosedSegment {
    /// The file at `path`, which covers `offsets`.
    pub fn file(path: impl Into<PathBuf>, offsets: RangeInclusive<i64>) -> Self {
        Self {
            path: path.into(),
            memory: None,
            offsets: *offsets.start()..offsets.end().saturating_add(1),
            compacted: false,
            opaque: None,
        }
    }

    /// A segment in memory, which covers `offsets`. It is held until it is tiered.
    pub fn bytes(bytes: impl Into<Bytes>, offsets: RangeInclusive<i64>) -> Self {
        Self {
            memory: Some(bytes.into()),
            ..Self::file(
                format!("the segment at offset {}", offsets.start()),
                offsets,
            )
        }
    }

    /// Says that it is compacted, so that its batches may end before its offsets do.
    ///
    /// A compacted segment is tiered together with the compacted form of all before it. Files are read again for
    /// that. Give a file again if the cleaner has merged others into it, and a segment in memory whenever the cleaner
    /// has been over it.
    ///
    /// In a format of your own, it only says that some offsets have no entry. Such a segment is never replaced.
    pub fn compacted(mut self) -> Self {
        self.compacted = true;
        self
    }

    /// Tiers it as plain bytes, to be read with [`RemoteLog::fetch`](crate::log::RemoteLog::fetch). It is for a format
    /// that no [`RecordFormat`](crate::format::RecordFormat) can describe.
    ///
    /// `max_timestamp` is that of its newest record, in milliseconds since the Unix epoch, or -1. `index`
    /// is whatever you need to find an offset in it. Replicas that close a segment at the same offsets
    /// must have the same bytes.
    pub fn opaque(mut self, max_timestamp: i64, index: impl Into<Bytes>) -> Self {
        self.opaque = Some((max_timestamp, index.into()));
        self
    }

    pub(crate) fn offsets(&self) -> Range<i64> {
        self.offsets.clone()
    }

    /// Reads and validates all of it. It blocks.
    pub(super) fn outline(
        &self,
        format: Format,
        history: &EpochHistory,
        compacted: bool,
    ) -> Result<Outline> {
        let path = &self.path;
        let offsets = self.offsets();
        let first = offsets.start;
        let last = offsets.end - 1;
        let refuse = |message: String| Err(Error::invalid(message).context(path.display()));
        if offsets.is_empty() || history.epoch_at(first).is_none() {
            return refuse(format!(
                "the history has no epoch for offsets {first} to {last}"
            ));
        }
        if let Some((max_timestamp, index)) = self.opaque.clone() {
            let (mut outline, _) = Outline::of_opaque(path, self.memory.clone(), offsets, |_| {})?;
            (outline.max_timestamp, outline.opaque_index) = (max_timestamp, Some(index));
            return Ok(outline);
        }
        let mut outline = Outline::of_whole(format, path, self.memory.clone(), offsets.clone())?;
        let compacted = compacted || self.compacted;
        if outline.end <= last && !compacted {
            return refuse(format!(
                "its batches end before offset {}, and it is said to reach {last}; if compaction \
                 removed the rest, say that it is compacted",
                outline.end
            ));
        }
        // The rules for compaction are those of Kafka's cleaner.
        if !format.is_kafka() {
            if outline.has_gaps && !compacted {
                let problem = "have no entry; if that is as it should be, say that it is compacted";
                return refuse(format!("some of the offsets {first} to {last} {problem}"));
            }
            (outline.has_gaps, outline.end) = (false, offsets.end);
        }
        if !outline.agrees_with(history) {
            let mut batches = outline.batches(offsets);
            batches
                .try_for_each(|batch| check_epoch(&batch?, history))
                .map_err(|e| e.context(path.display()))?;
        }
        Ok(outline)
    }
}

/// The segments in Kafka's format that a host has given before. A compacted segment is safe to tier only beside them.
#[derive(Debug, Clone, Default)]
pub(super) struct KnownSegments {
    /// By first offset: every file, and compacted bytes that differ from the tiered copy.
    segments: BTreeMap<i64, ClosedSegment>,
    /// Where compacted bytes were given that are what the bucket has.
    vouched: RangeSet<i64>,
    history: EpochHistory,
}

impl KnownSegments {
    /// It takes the place of those that it overlaps.
    pub(super) fn add(&mut self, segment: &ClosedSegment, is_tiered_as_it_is: bool) {
        let offsets = segment.offsets();
        let earlier = self.segments.range(..offsets.end).rev();
        let stale = earlier.take_while(|(_, old)| overlaps(&old.offsets, &offsets));
        for start in Vec::from_iter(stale.map(|(start, _)| *start)) {
            self.segments.remove(&start);
        }
        self.vouched.remove(offsets.clone());
        if segment.memory.is_some() && segment.compacted && is_tiered_as_it_is {
            self.vouched.insert(offsets);
        } else if segment.opaque.is_none() && (segment.memory.is_none() || segment.compacted) {
            self.segments.insert(offsets.start, segment.clone());
        }
    }

    /// Forgets those that have expired, or that `history` puts on a dead branch: their files may be in use again.
    pub(super) fn prune(&mut self, history: &EpochHistory, log_start: i64) {
        let fork = self.history.first_difference(history, 0..i64::MAX);
        let fork = fork.unwrap_or(i64::MAX);
        let all = &mut self.segments;
        while all
            .first_key_value()
            .is_some_and(|(_, first)| first.offsets.end <= log_start)
        {
            all.pop_first();
        }
        while all
            .last_key_value()
            .is_some_and(|(_, last)| last.offsets.end > fork)
        {
            all.pop_last();
        }
        self.vouched.remove(fork.min(i64::MAX - 1)..i64::MAX);
        self.history = history.clone();
    }

    /// Adds those that are still there to an inventory of one file. It blocks.
    pub(super) fn complete(self, mut local: Inventory, known: &Outlines) -> Inventory {
        let is_cleaned = local.files.iter().any(Outline::is_sparse);
        let others = self.segments.into_values();
        for segment in others.filter(|s| !overlaps(&s.offsets, &local.offsets)) {
            let outline = match segment.memory {
                Some(_) => Outline::of_whole(
                    Format::default(),
                    &segment.path,
                    segment.memory,
                    segment.offsets,
                ),
                None => known.of(&segment.path, segment.offsets),
            };
            local.files.extend(outline.ok().filter(|outline| {
                let is_whole =
                    is_cleaned || segment.compacted || outline.end == outline.offsets.end;
                is_whole && outline.agrees_with(&local.history)
            }));
        }
        local.files.sort_unstable_by_key(|file| file.offsets.start);
        (local.offsets.start, local.vouched) = (local.files[0].offsets.start, self.vouched);
        local
    }
}
