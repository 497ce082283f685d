//! Checks a segment's indexes against its batches. It is for segments that were stored with no checksums.

use std::collections::{HashMap, VecDeque};

use bytes::{Buf, BufMut, Bytes};

use super::{AbortedTransaction, Batch, ProducerState};
use crate::{Error, Result};

/// The two indexes that only say where to start a scan. An entry is a key and then a 4-byte place.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Hints {
    /// From an offset less the segment's base, to a position.
    Offsets = 4,
    /// From a timestamp, to an offset less the segment's base.
    Times = 8,
}

type IndexEntry = (i64, i64);

impl Hints {
    /// Without the padding.
    fn entries(self, index: &[u8]) -> Vec<IndexEntry> {
        let read = |mut entry: &[u8]| (entry.get_int(self as usize), entry.get_int(4));
        let mut entries = Vec::from_iter(index.chunks_exact(self as usize + 4).map(read));
        while entries.pop_if(|entry| *entry == (0, 0)).is_some() {}
        entries
    }

    /// An index that leads no scan past its target, even if one entry is wrong.
    ///
    /// Entries that are out of order are left out, so a wrong one lies between its neighbours. Each key then
    /// gets the place of the entry before it.
    pub(crate) fn cautious(self, index: &[u8]) -> Bytes {
        let entries = self.entries(index);
        let is_sound = |at: &usize| {
            let around = &entries[at.saturating_sub(1)..entries.len().min(at + 2)];
            is_in_order(around)
        };
        let sound = (0..entries.len()).filter(is_sound).map(|at| entries[at]);
        let mut index = Vec::new();
        for pair in Vec::from_iter(sound).windows(2) {
            index.put_int(pair[1].0, self as usize);
            index.put_int(pair[0].1, 4);
        }
        index.into()
    }
}

fn is_in_order(entries: &[IndexEntry]) -> bool {
    entries.iter().all(|(key, place)| *key >= 0 && *place >= 0)
        && entries.is_sorted_by(|a, b| a.0 < b.0 && a.1 <= b.1)
}

/// Finds the entries of an offset and a time index that would make a scan miss records.
pub(crate) struct HintAudit {
    base: i64,
    position: i64,
    newest: i64,
    offsets: VecDeque<IndexEntry>,
    times: VecDeque<IndexEntry>,
}

impl HintAudit {
    pub(crate) fn new(base: i64, offset_index: &[u8], time_index: &[u8]) -> Result<Self> {
        let offsets = Hints::Offsets.entries(offset_index);
        let times = Hints::Times.entries(time_index);
        require(is_in_order(&offsets), "offset index is out of order")?;
        require(is_in_order(&times), "timestamp index is out of order")?;
        Ok(Self {
            base,
            position: 0,
            newest: -1,
            offsets: offsets.into(),
            times: times.into(),
        })
    }

    pub(crate) fn append(&mut self, batch: &Batch) -> Result<()> {
        let first = batch.base_offset() - self.base;
        let last = batch.last_offset() - self.base;
        while let Some((offset, at)) = self.offsets.pop_front_if(|e| e.1 <= self.position) {
            let is_right = at == self.position && offset >= first;
            require(
                is_right,
                "offset index points past an offset, or into a batch",
            )?;
        }
        while let Some((time, _)) = self.times.pop_front_if(|entry| entry.1 <= last) {
            require(time >= self.newest, "timestamp index points past a time")?;
        }
        self.position += batch.size() as i64;
        self.newest = self.newest.max(batch.newest_timestamp());
        Ok(())
    }

    /// `max_timestamp` is what the manifest says.
    pub(crate) fn finish(self, max_timestamp: i64) -> Result<()> {
        require(
            self.offsets.is_empty(),
            "offset index points past its batches",
        )?;
        require(
            self.times.is_empty(),
            "timestamp index points past its batches",
        )?;
        let is_newest = max_timestamp < 0 || max_timestamp >= self.newest;
        require(is_newest, "manifest has a time that is not the newest")
    }
}

/// Checks that a transaction index aborts exactly the batches that the segment's markers do.
pub(crate) struct AbortAudit {
    /// No transaction that is not in `producers` began below this.
    known_from: i64,
    producers: ProducerState,
    last_markers: HashMap<i64, i64>,
    /// By offset.
    aborts: HashMap<i64, Abort>,
}

struct Abort {
    producer_id: i64,
    /// The lowest offset at which it can have begun. The cleaner may have removed its first batches.
    earliest: i64,
    /// `None` if none of its batches is known.
    seen: Option<AbortedTransaction>,
}

impl AbortAudit {
    /// `before` is the producers' state at the segment's `base`, if that is known.
    pub(crate) fn new(base: i64, before: Option<ProducerState>) -> Self {
        Self {
            known_from: before.as_ref().map_or(0, |_| base),
            producers: before.unwrap_or_default(),
            last_markers: HashMap::new(),
            aborts: HashMap::new(),
        }
    }

    pub(crate) fn append(&mut self, batch: &Batch) -> Result<()> {
        let seen = self.producers.apply(batch)?;
        let offset = batch.base_offset();
        if batch.is_control() {
            let producer_id = batch.producer_id();
            let previous = self.last_markers.insert(producer_id, offset);
            let first = seen.map_or(offset, |seen| seen.first_offset);
            let abort = Abort {
                producer_id,
                earliest: previous.unwrap_or(self.known_from.min(first)),
                seen,
            };
            self.aborts
                .extend(batch.is_abort_marker()?.then_some((offset, abort)));
        }
        Ok(())
    }

    /// Returns `indexed`, with no last stable offset above the one that the batches show.
    pub(crate) fn finish(
        mut self,
        mut indexed: Vec<AbortedTransaction>,
    ) -> Result<Vec<AbortedTransaction>> {
        for entry in &mut indexed {
            let abort = self.aborts.remove(&entry.last_offset);
            let seen = abort.as_ref().and_then(|a| a.seen).unwrap_or(*entry);
            let is_right = abort.is_some_and(|abort| {
                abort.producer_id == entry.producer_id
                    && (abort.earliest..=seen.first_offset).contains(&entry.first_offset)
            });
            require(
                is_right,
                "transaction index has an abort that its batches lack",
            )?;
            entry.last_stable_offset = entry.last_stable_offset.min(seen.last_stable_offset);
        }
        let is_complete = self.aborts.values().all(|abort| abort.seen.is_none());
        require(is_complete, "transaction index lacks an abort")?;
        Ok(indexed)
    }
}

fn require(holds: bool, problem: &str) -> Result<()> {
    let error = || Error::corrupt(format!("its {problem}"));
    holds.then_some(()).ok_or_else(error)
}
