//! What a store holds of a partition, on every branch.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeBounds};

use super::index::Index;
use crate::format::{EpochHistory, Uuid};
use crate::storage::{
    Bounds, Mark, Name, Orphan, RemoteLogSegmentMetadata as Segment, SegmentState, SummaryPart,
    TopicIdPartition,
};
use crate::{Error, Result};

/// A segment's start offset and id. The id is in bytes, whose alignment saves a quarter of the key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Key {
    pub(crate) start: i64,
    id: [u8; 16],
}

impl Key {
    pub(crate) fn new(start: i64, id: Uuid) -> Self {
        let id = id.as_u128().to_be_bytes();
        Self { start, id }
    }

    pub(crate) fn of(segment: &Segment) -> Self {
        Self::new(segment.start_offset(), segment.id())
    }

    pub(crate) fn id(self) -> Uuid {
        Uuid::from_u128(u128::from_be_bytes(self.id))
    }

    pub(crate) fn name(self, partition: &TopicIdPartition) -> Name {
        Name {
            partition: partition.clone(),
            start_offset: self.start,
            id: self.id(),
        }
    }

    pub(crate) fn within(starts: Range<i64>) -> impl RangeBounds<Self> + use<> {
        let first = |start| Self::new(start, Uuid::default());
        first(starts.start)..first(starts.end.max(starts.start))
    }
}

/// Which of a segment's objects is lost or bad, and how.
#[derive(Debug, Clone)]
pub(crate) struct Damage {
    pub(crate) part: Part,
    pub(crate) error: Error,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Part {
    /// Only the segment's key is known.
    Manifest,
    /// The segment serves nothing.
    Data,
    /// Its records can still be read.
    Indexes,
}

impl Part {
    pub(crate) fn damaged(self, error: Error) -> Damage {
        Damage { part: self, error }
    }
}

/// A partition record. Its history is an error if its body is damaged.
#[derive(Debug, Clone)]
pub(crate) struct PartitionRecord {
    pub(crate) bounds: Bounds,
    pub(crate) history: Result<EpochHistory>,
}

#[derive(Debug, Clone)]
pub(crate) struct Contents {
    /// The partition in the segments' keys.
    pub(crate) partition: TopicIdPartition,
    /// Tells it from every earlier state of its catalog.
    pub(crate) version: u64,
    segments: BTreeMap<Key, Segment>,
    pub(super) index: Index,
    damage: BTreeMap<Key, Damage>,
    /// The records that no other covers. They stay even if a listing misses them.
    pub(super) records: Vec<PartitionRecord>,
    /// The keys of all records, covered or not.
    pub(crate) record_keys: Vec<Bounds>,
    pub(crate) marks: BTreeSet<Mark>,
    /// The parts of the summary, each with how many segments of its range it is known to lack.
    pub(crate) summaries: BTreeMap<SummaryPart, usize>,
    pub(crate) orphans: Vec<Orphan>,
    /// The key and size of each object of another program's.
    pub(crate) foreign: BTreeMap<String, u64>,
}

impl Contents {
    pub(crate) fn new(partition: TopicIdPartition) -> Self {
        Self {
            partition,
            version: 0,
            segments: BTreeMap::new(),
            index: Index::default(),
            damage: BTreeMap::new(),
            records: Vec::new(),
            record_keys: Vec::new(),
            marks: BTreeSet::new(),
            summaries: BTreeMap::new(),
            orphans: Vec::new(),
            foreign: BTreeMap::new(),
        }
    }

    pub(crate) fn get(&self, key: Key) -> Option<&Segment> {
        self.segments.get(&key)
    }

    pub(crate) fn len(&self) -> usize {
        self.segments.len()
    }

    /// The segments that start in `starts`, by start offset.
    pub(crate) fn starting(
        &self,
        starts: Range<i64>,
    ) -> impl DoubleEndedIterator<Item = &Segment> + use<'_> {
        self.segments.range(Key::within(starts)).map(|(_, s)| s)
    }

    pub(crate) fn find(&self, epoch: i32, offset: i64) -> Option<&Segment> {
        let mut serving = self.index.serving(epoch, offset..offset.saturating_add(1));
        Some(serving.next()?.1)
    }

    /// The offsets that can be read, by epoch and then offset.
    pub(crate) fn stretches(&self) -> impl Iterator<Item = (i32, Range<i64>)> {
        self.index.stretches()
    }

    pub(crate) fn damage(&self) -> &BTreeMap<Key, Damage> {
        &self.damage
    }

    /// The damaged segments whose manifests can be read.
    pub(crate) fn damaged(&self) -> impl Iterator<Item = &Segment> {
        self.damage.keys().filter_map(|key| self.get(*key))
    }

    /// Whether a sound copy of the same content outranks an attempt, even one that is still running. What that has
    /// stored may then be deleted at any time.
    pub(crate) fn has_better_twin(&self, attempt: Key) -> bool {
        let id = attempt.id();
        let is_sound = |s: &Segment| !s.is_compacted() && !self.damage.contains_key(&Key::of(s));
        let mut twins = self.starting(attempt.start..attempt.start.saturating_add(1));
        twins.any(|twin| is_sound(twin) && id.is_copy_of(twin.id()) && id < twin.id())
    }

    pub(crate) fn records(&self) -> &[PartitionRecord] {
        &self.records
    }

    /// The record with the highest epoch and end.
    pub(crate) fn newest_record(&self) -> Option<&PartitionRecord> {
        self.records
            .iter()
            .max_by_key(|record| record.bounds.head())
    }

    /// The segment with the highest epoch and end, and those two.
    pub(crate) fn head(&self) -> Option<((i32, i64), &Segment)> {
        let segments = self.index.head().into_iter().chain(self.damaged());
        let heads = segments.filter_map(|segment| {
            let epoch = segment.leader_epochs().epoch_at(segment.end_offset())?;
            Some(((epoch, segment.offsets().end), segment))
        });
        heads.max_by_key(|(head, _)| *head)
    }

    /// The highest epoch of any segment or record.
    pub(crate) fn epoch(&self) -> Option<i32> {
        let recorded = self.newest_record().map(|record| record.bounds.epoch);
        let stored = self.head().map(|((epoch, _), _)| epoch);
        stored.max(recorded.filter(|epoch| *epoch >= 0))
    }

    /// A history from the segments alone: each epoch starts at its first offset in any of them. It is
    /// certain unless two epochs claim one offset.
    pub(crate) fn guess_history(&self) -> (EpochHistory, bool) {
        let damaged = self
            .damaged()
            .flat_map(|s| s.leader_epochs().runs(s.offsets()));
        let mut stretches = Vec::from_iter(self.stretches().chain(damaged));
        stretches.sort_unstable_by_key(|(epoch, offsets)| (*epoch, offsets.start));
        let mut history = EpochHistory::default();
        let mut is_certain = true;
        let mut end = 0;
        for (epoch, offsets) in stretches {
            is_certain &= history.latest_epoch() == Some(epoch) || offsets.start >= end;
            history = history.with_epoch(epoch, offsets.start).unwrap_or(history);
            end = end.max(offsets.end);
        }
        (history, is_certain)
    }

    /// Adds a segment, in place of all that was known under its key.
    pub(crate) fn insert(&mut self, segment: Segment) {
        let key = Key::of(&segment);
        self.remove(key);
        if segment.state() == SegmentState::DeleteFinished {
            return;
        }
        let parts = self.summaries.iter_mut();
        for (_, lacking) in parts.filter(|(part, _)| (part.first..=part.last).contains(&key.start))
        {
            *lacking += 1;
        }
        self.index.insert(&segment);
        self.segments.insert(key, segment);
    }

    pub(crate) fn remove(&mut self, key: Key) {
        if let Some(old) = self.segments.remove(&key) {
            self.index.remove(&old);
        }
        self.damage.remove(&key);
    }

    /// Says what is wrong with a segment, or that nothing is any more.
    pub(crate) fn set_damage(&mut self, key: Key, damage: Option<Damage>) {
        let part = damage.as_ref().map(|damage| damage.part);
        match (part, self.segments.get(&key)) {
            (Some(Part::Manifest), _) => self.remove(key),
            (_, None) => return,
            (Some(Part::Data), Some(segment)) => self.index.remove(segment),
            (_, Some(segment)) if self.damage.contains_key(&key) => self.index.insert(segment),
            _ => {}
        }
        match damage {
            Some(damage) => self.damage.insert(key, damage),
            None => self.damage.remove(&key),
        };
    }

    /// Whether a record with a sound history makes one with `bounds` needless.
    pub(crate) fn covers(&self, bounds: Bounds) -> bool {
        let mut records = self.records.iter();
        records.any(|record| record.bounds.covers(bounds) && record.history.is_ok())
    }

    pub(crate) fn add_record(&mut self, new: PartitionRecord) {
        let is_later =
            |old: &PartitionRecord| old.bounds.covers(new.bounds) && old.bounds != new.bounds;
        if !self.records.iter().any(is_later) {
            self.records.retain(|old| !new.bounds.covers(old.bounds));
            self.records.push(new);
        }
    }
}
