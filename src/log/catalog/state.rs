//! The catalog's state for one partition. It has no I/O, and changes by insertion and removal.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::{Range, RangeBounds};
use std::sync::Arc;

use super::Extent;
use super::index::Index;
use crate::Error;
use crate::format::Uuid;
use crate::storage::{Bounds, RemoteLogSegmentMetadata, SegmentState, SummaryPart};

/// A segment's start offset and id. The id is in bytes, whose alignment saves a quarter of the key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Key(pub(super) i64, [u8; 16]);

impl Key {
    pub(super) fn new(start_offset: i64, id: Uuid) -> Self {
        Self(start_offset, id.as_u128().to_be_bytes())
    }

    pub(super) fn of(segment: &RemoteLogSegmentMetadata) -> Self {
        Self::new(segment.start_offset(), segment.id())
    }

    pub(super) fn id(self) -> Uuid {
        Uuid::from_u128(u128::from_be_bytes(self.1))
    }

    pub(super) fn within(starts: &Range<i64>) -> impl RangeBounds<Self> + use<> {
        Self(starts.start, [0; 16])..Self(starts.end.max(starts.start), [0; 16])
    }
}

/// A segment whose manifest is listed and cannot be read. Only its key is known.
#[derive(Debug, Clone)]
pub(in crate::log) struct Unreadable {
    pub(in crate::log) start_offset: i64,
    pub(in crate::log) id: Uuid,
    pub(in crate::log) error: Error,
}

/// The inputs from which a view of the log is built.
#[derive(Debug, Default)]
pub(in crate::log) struct Shape {
    pub(in crate::log) extent: Extent,
    pub(in crate::log) bounds: Bounds,
    /// The oldest epoch under which the start is recorded.
    pub(in crate::log) start_epoch: i32,
    /// By start offset.
    pub(in crate::log) unreadable: Vec<Unreadable>,
}

#[derive(Default)]
pub(super) struct State {
    segments: BTreeMap<Key, RemoteLogSegmentMetadata>,
    index: Index,
    unreadable: BTreeMap<Key, Error>,
    /// Segments that were listed without their data or indexes, or with data of another size.
    pub(super) incomplete: BTreeSet<Key>,
    /// The records in the store.
    records: Vec<Bounds>,
    /// The records' merged bounds. The start stays even if a listing misses its record.
    bounds: Bounds,
    /// The parts of the summary, each with how many segments of its range it is known to lack.
    pub(super) summaries: BTreeMap<SummaryPart, usize>,
    /// `None` after a change, until it is asked for.
    shape: Option<Arc<Shape>>,
    /// Counts changes.
    version: u64,
    /// Listings under way.
    listings: usize,
    /// While there are any: the version at which each segment last changed. A listing that began
    /// before that is out of date about it.
    changed: HashMap<Key, u64>,
    /// Likewise, for the records.
    records_changed: u64,
}

impl State {
    pub(super) fn version(&self) -> u64 {
        self.version
    }

    pub(super) fn index(&self) -> &Index {
        &self.index
    }

    pub(super) fn bounds(&self) -> Bounds {
        self.bounds
    }

    pub(super) fn records(&self) -> &[Bounds] {
        &self.records
    }

    pub(super) fn get(&self, key: Key) -> Option<&RemoteLogSegmentMetadata> {
        self.segments.get(&key)
    }

    pub(super) fn len(&self) -> usize {
        self.segments.len()
    }

    /// The segments in every state that start in `starts`, by start offset.
    pub(super) fn starting(
        &self,
        starts: &Range<i64>,
    ) -> impl DoubleEndedIterator<Item = &RemoteLogSegmentMetadata> + use<'_> {
        self.segments.range(Key::within(starts)).map(|(_, s)| s)
    }

    /// Those of them whose copy has finished.
    pub(super) fn finished(
        &self,
        starts: &Range<i64>,
    ) -> impl DoubleEndedIterator<Item = &RemoteLogSegmentMetadata> + use<'_> {
        let segments = self.starting(starts);
        segments.filter(|segment| segment.state() == SegmentState::CopyFinished)
    }

    pub(super) fn unreadable(&self) -> &BTreeMap<Key, Error> {
        &self.unreadable
    }

    pub(super) fn shape(&mut self) -> Arc<Shape> {
        let unreadable = |(key, error): (&Key, &Error)| Unreadable {
            start_offset: key.0,
            id: key.id(),
            error: error.clone(),
        };
        let shape = self.shape.get_or_insert_with(|| {
            let starting = self.records.iter().filter(|r| r.start == self.bounds.start);
            Arc::new(Shape {
                start_epoch: starting.map(|r| r.epoch).min().unwrap_or(i32::MAX),
                extent: self.index.extent(),
                bounds: self.bounds,
                unreadable: self.unreadable.iter().map(unreadable).collect(),
            })
        });
        shape.clone()
    }

    /// Inserts a segment, replacing any earlier entry for it.
    pub(super) fn put(&mut self, segment: RemoteLogSegmentMetadata) {
        let key = Key::of(&segment);
        // A copy that has only begun has not replaced a manifest yet.
        let unreadable = self.unreadable.get(&key).cloned();
        self.remove(key);
        match segment.state() {
            SegmentState::DeleteFinished => return,
            SegmentState::CopyStarted => self.unreadable.extend(unreadable.map(|e| (key, e))),
            _ => {}
        }
        self.index.insert(&segment);
        if segment.state() == SegmentState::CopyFinished {
            let parts = self.summaries.iter_mut();
            let parts = parts.filter(|(part, _)| (part.first..=part.last).contains(&key.0));
            parts.for_each(|(_, lacking)| *lacking += 1);
        }
        self.segments.insert(key, segment);
    }

    /// Inserts a segment from a summary, unless it is already known or has just changed. A listing
    /// can override it.
    pub(super) fn seed(&mut self, segment: RemoteLogSegmentMetadata) {
        let key = Key::of(&segment);
        if !self.segments.contains_key(&key) && !self.changed.contains_key(&key) {
            self.index.insert(&segment);
            self.segments.insert(key, segment);
            self.touch();
        }
    }

    pub(super) fn put_unreadable(&mut self, key: Key, error: Error) {
        self.remove(key);
        self.unreadable.insert(key, error);
    }

    pub(super) fn remove(&mut self, key: Key) {
        if let Some(old) = self.segments.remove(&key) {
            self.index.remove(&old);
        }
        self.unreadable.remove(&key);
        self.incomplete.remove(&key);
        self.touch();
        if self.listings > 0 {
            self.changed.insert(key, self.version);
        }
    }

    /// Sets the records to those found by a listing that began at `version`.
    pub(super) fn set_records(&mut self, mut records: Vec<Bounds>, version: u64) {
        if self.records_changed > version {
            records.retain(|listed| !self.records.contains(listed));
            records.extend(&self.records);
        }
        if records == self.records {
            return;
        }
        let kept = Bounds {
            start: self.bounds.start,
            deleted_below: self.bounds.deleted_below,
            ..Bounds::default()
        };
        self.bounds = records.iter().copied().fold(kept, Bounds::merge);
        self.records = records;
        self.touch();
        self.records_changed = self.version;
    }

    /// Notes that a listing begins, and returns the version that it begins at.
    pub(super) fn begin_listing(&mut self) -> u64 {
        self.listings += 1;
        self.version
    }

    /// Notes that one has ended, and returns whether a segment has changed since `version`.
    pub(super) fn end_listing(&mut self, version: u64) -> impl Fn(Key) -> bool + use<> {
        self.listings -= 1;
        let changed = match self.listings {
            0 => std::mem::take(&mut self.changed),
            _ => self.changed.clone(),
        };
        move |key| changed.get(&key).is_some_and(|at| *at > version)
    }

    fn touch(&mut self) {
        self.shape = None;
        self.version += 1;
    }
}
