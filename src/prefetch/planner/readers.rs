//! The table of readers: recognises them across fetches, keeps them in the order of their deadlines, and forgets them.
//!
//! Kafka opens a new stream for every fetch, takes about 1 MiB, drops it, and starts the next one
//! slightly before where it stopped. So a reader whose stream has closed is *parked* at its
//! position, and a fetch that starts near there is taken to be it. A wrong match costs only bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::reader::Reader;
use super::{Fetch, Place, ReaderId, Time, USUAL_REQUEST};
use crate::storage::SegmentKey;
use crate::{Error, ErrorKind, Result, limits};

/// How far back a fetch may start: a cut batch, and what the caller was given but did not use.
const MAX_STEP_BACK: u64 = 4 << 20;

/// How far ahead a fetch may start: a few batches that the caller skips.
const MAX_STEP_FORWARD: u64 = 16 << 10;

/// After this long, a parked reader is not coming back.
pub(super) const EXPIRY: Duration = Duration::from_secs(60);

/// Where a parked reader's next fetch may start.
type Parking = (SegmentKey, u64, ReaderId);

/// Where a reader stands among the others.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Rank {
    /// That of the first byte that it does not hold.
    pub(super) deadline: Time,
    /// Whether it has more than an equal share of the budget, and so waits for those that have less.
    pub(super) is_over: bool,
    pub(super) wants_more: bool,
    pub(super) holds: bool,
    pub(super) is_active: bool,
}

struct RankedReader {
    reader: Reader,
    places: Vec<Parking>,
    rank: Rank,
}

pub(super) struct Readers {
    by_id: BTreeMap<ReaderId, RankedReader>,
    parked: BTreeSet<Parking>,
    wanting: BTreeSet<(bool, Time, ReaderId)>,
    holding: BTreeSet<(Time, ReaderId)>,
    streams: u64,
    active: u64,
    /// What a new reader that names no end is expected to take. It starts a little above Kafka's fetch size.
    guess: u64,
    serial: u64,
}

impl Default for Readers {
    fn default() -> Self {
        Self {
            by_id: BTreeMap::new(),
            parked: BTreeSet::new(),
            wanting: BTreeSet::new(),
            holding: BTreeSet::new(),
            streams: 0,
            active: 0,
            guess: USUAL_REQUEST + USUAL_REQUEST / 8,
            serial: 0,
        }
    }
}

impl Readers {
    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn ids(&self) -> Vec<ReaderId> {
        self.by_id.keys().copied().collect()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (ReaderId, &Reader)> {
        self.by_id.iter().map(|(id, entry)| (*id, &entry.reader))
    }

    pub(super) fn get(&self, id: ReaderId) -> Option<&Reader> {
        self.by_id.get(&id).map(|entry| &entry.reader)
    }

    pub(super) fn get_mut(&mut self, id: ReaderId) -> Option<&mut Reader> {
        self.by_id.get_mut(&id).map(|entry| &mut entry.reader)
    }

    /// How many have a stream open.
    pub(super) fn streams(&self) -> u64 {
        self.streams
    }

    /// How many are not overdue.
    pub(super) fn active(&self) -> u64 {
        self.active
    }

    /// Of those that want more, the one to serve next.
    pub(super) fn earliest(&self) -> Option<ReaderId> {
        self.wanting.first().map(|(.., id)| *id)
    }

    /// Those that hold chunks, with the latest deadline first.
    pub(super) fn latest(&self) -> impl Iterator<Item = (ReaderId, &Reader)> {
        self.holding
            .iter()
            .rev()
            .filter_map(|(_, id)| Some((*id, self.get(*id)?)))
    }

    pub(super) fn rank(&self, id: ReaderId) -> Rank {
        self.by_id
            .get(&id)
            .map(|entry| entry.rank)
            .unwrap_or_default()
    }

    pub(super) fn set_rank(&mut self, id: ReaderId, new: Rank) {
        let Some(entry) = self.by_id.get_mut(&id) else {
            return;
        };
        let old = std::mem::replace(&mut entry.rank, new);
        self.active = self.active - u64::from(old.is_active) + u64::from(new.is_active);
        self.wanting.remove(&(old.is_over, old.deadline, id));
        self.holding.remove(&(old.deadline, id));
        self.wanting
            .extend(new.wants_more.then_some((new.is_over, new.deadline, id)));
        self.holding.extend(new.holds.then_some((new.deadline, id)));
    }

    /// Finds the reader that `fetch` continues, or makes one.
    pub(super) fn open(&mut self, fetch: &Fetch<'_>, now: Time) -> Result<(ReaderId, Place)> {
        if let Some((id, place)) = self.recognise(fetch.segment.key(), fetch.range.start) {
            if let Some(reader) = self.get_mut(id) {
                reader.resume(fetch, place == Place::Border, now);
                reader.last_active = now;
            }
            self.streams += 1;
            self.reindex(id);
            return Ok((id, place));
        }
        if self.len() as u64 >= limits::READERS {
            let message = format!("{} streams are open, which is the limit", limits::READERS);
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        self.serial += 1;
        self.streams += 1;
        let id = ReaderId(self.serial);
        let entry = RankedReader {
            reader: Reader::new(fetch, self.guess, now),
            places: Vec::new(),
            rank: Rank::default(),
        };
        self.by_id.insert(id, entry);
        Ok((id, Place::Seek))
    }

    fn recognise(&self, segment: SegmentKey, start: u64) -> Option<(ReaderId, Place)> {
        let from = (segment, start.saturating_sub(MAX_STEP_FORWARD), ReaderId(0));
        let to = (
            segment,
            start.saturating_add(MAX_STEP_BACK),
            ReaderId(u64::MAX),
        );
        let candidates = self
            .parked
            .range(from..=to)
            .filter_map(|&(_, position, id)| {
                let reader = self.get(id)?;
                let place = match reader.route.current().segment.key() == segment {
                    true if start < reader.began.saturating_sub(MAX_STEP_FORWARD) => return None,
                    true => Place::Inside,
                    false => Place::Border,
                };
                // Of equally near readers, the one that was active last.
                Some((
                    (position.abs_diff(start), Time::MAX - reader.last_active),
                    id,
                    place,
                ))
            });
        candidates
            .min_by_key(|found| found.0)
            .map(|(_, id, place)| (id, place))
    }

    pub(super) fn close(&mut self, id: ReaderId, now: Time) {
        let Some(RankedReader { reader, .. }) = self.by_id.get_mut(&id) else {
            return;
        };
        let taken = reader.taken();
        if reader.is_guessed && taken > 0 {
            // A stream that ran into the end of its segment would have taken more.
            let cut_short = reader.end == Some(reader.position);
            let wanted = (taken + taken / 16).min(2 * USUAL_REQUEST);
            if !cut_short || wanted > self.guess {
                self.guess = (self.guess * 3 + wanted) / 4;
            }
        }
        self.streams -= u64::from(reader.end.is_some());
        (reader.end, reader.waiting_since, reader.failure) = (None, None, None);
        (reader.is_starved, reader.last_active) = (false, now);
        self.reindex(id);
    }

    /// A late fetch and its repeat can be open at once, and so make two readers of one. If `id` has parked beside
    /// another, this is the one that has read less.
    pub(super) fn twin(&self, id: ReaderId) -> Option<ReaderId> {
        let reader = self.get(id)?;
        let key = reader.route.current().segment.key();
        let near = USUAL_REQUEST / 4;
        let from = (key, reader.position.saturating_sub(near), ReaderId(0));
        let beside = self
            .parked
            .range(from..(key, reader.position.saturating_add(near), ReaderId(0)));
        let mut others = beside.filter_map(|(.., other)| Some((*other, self.get(*other)?)));
        let (other, twin) = others.find(|(other, twin)| {
            *other != id
                && twin.began.abs_diff(reader.began) < near
                && twin.route.current().segment.key() == key
        })?;
        Some(if twin.rhythm.total() < reader.rhythm.total() {
            other
        } else {
            id
        })
    }

    /// Updates a reader's entries in `parked`.
    pub(super) fn reindex(&mut self, id: ReaderId) {
        let Some(RankedReader { reader, places, .. }) = self.by_id.get_mut(&id) else {
            return;
        };
        for place in places.drain(..) {
            self.parked.remove(&place);
        }
        if reader.end.is_some() {
            return;
        }
        let here = reader.route.current();
        places.push((here.segment.key(), reader.position, id));
        let near_border = here.wanted.end.saturating_sub(reader.position) <= MAX_STEP_BACK;
        let next = reader.route.next().filter(|_| near_border);
        places.extend(next.map(|next| (next.segment.key(), next.wanted.start, id)));
        self.parked.extend(places.iter().copied());
    }

    pub(super) fn remove(&mut self, id: ReaderId) {
        self.set_rank(id, Rank::default());
        if let Some(RankedReader { reader, places, .. }) = self.by_id.remove(&id) {
            for place in &places {
                self.parked.remove(place);
            }
            self.streams -= u64::from(reader.end.is_some());
        }
    }

    /// If the table is full, the older half of the parked readers.
    pub(super) fn overflow(&self) -> Vec<ReaderId> {
        if (self.len() as u64) < limits::READERS || self.parked.is_empty() {
            return Vec::new();
        }
        let parked = self.iter().filter(|(_, reader)| reader.end.is_none());
        let mut parked: Vec<_> = parked
            .map(|(id, reader)| (reader.last_active, id))
            .collect();
        parked.sort_unstable();
        parked.truncate(parked.len().div_ceil(2));
        parked.into_iter().map(|(_, id)| id).collect()
    }
}
