//! The table of readers: recognises them across fetches, shares the budget out, and forgets them.
//!
//! Kafka opens a new stream for every fetch, takes about 1 MiB, drops it, and starts the next one
//! slightly before where it stopped. So a reader whose stream has closed is *parked* at its
//! position, and a fetch that starts near there is taken to be it. A wrong match costs only bytes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::chunks::Chunks;
use super::reader::Reader;
use super::{Fetch, Place, ReaderId, Time};
use crate::storage::SegmentKey;
use crate::{Error, ErrorKind, Result, limits};

/// How far back a fetch may start: a cut batch, and what the caller was given but did not use.
const MAX_STEP_BACK: u64 = 4 << 20;

/// How far ahead a fetch may start: a few batches that the caller skips.
const MAX_STEP_FORWARD: u64 = 16 << 10;

/// A reader is idle, and its window can be reclaimed, once it has paused for this many times as
/// long as it usually does or as the store keeps readers waiting: it may be waiting for another of
/// its consumer's partitions.
const IDLE_PAUSES: u32 = 4;
pub(super) const MIN_IDLE: Duration = Duration::from_millis(250);
pub(super) const MAX_IDLE: Duration = Duration::from_secs(30);

/// After this long, a parked reader is not coming back.
const EXPIRY: Duration = Duration::from_secs(60);

/// What a new reader that names no end is expected to take, until there are measurements: Kafka's
/// fetch size.
const FIRST_GUESS: u64 = 1 << 20;

/// Bounds on the learned value that replaces `FIRST_GUESS`.
pub(super) const GUESSES: std::ops::RangeInclusive<u64> = (64 << 10)..=(2 << 20);

/// Where a parked reader's next fetch may start.
type Parking = (SegmentKey, u64, ReaderId);

pub(super) struct Readers {
    /// With the places at which each is parked.
    by_id: BTreeMap<ReaderId, (Reader, Vec<Parking>)>,
    parked: BTreeSet<Parking>,
    /// Idle readers that may still hold chunks, by when they were last active.
    idle: BTreeSet<(Time, ReaderId)>,
    /// About the longest that a reader has lately waited for a download.
    wait: Time,
    streams: u64,
    /// Those that were not idle when the budget was last shared.
    active: u64,
    /// The most that any one reader may hold.
    share: u64,
    changes_since_shared: usize,
    guess: u64,
    serial: u64,
}

impl Default for Readers {
    fn default() -> Self {
        Self {
            by_id: BTreeMap::new(),
            parked: BTreeSet::new(),
            idle: BTreeSet::new(),
            wait: Time::ZERO,
            streams: 0,
            active: 0,
            share: 0,
            changes_since_shared: 0,
            guess: FIRST_GUESS,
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
        self.by_id.iter().map(|(id, (reader, _))| (*id, reader))
    }

    pub(super) fn get(&self, id: ReaderId) -> Option<&Reader> {
        self.by_id.get(&id).map(|(reader, _)| reader)
    }

    pub(super) fn get_mut(&mut self, id: ReaderId) -> Option<&mut Reader> {
        self.by_id.get_mut(&id).map(|(reader, _)| reader)
    }

    pub(super) fn share(&self) -> u64 {
        self.share
    }

    /// How many have a stream open.
    pub(super) fn streams(&self) -> u64 {
        self.streams
    }

    pub(super) fn active(&self) -> u64 {
        self.active
    }

    /// Finds the reader that `fetch` continues, or makes one.
    pub(super) fn open(&mut self, fetch: &Fetch<'_>, now: Time) -> Result<(ReaderId, Place)> {
        if let Some((id, place)) = self.recognise(fetch.segment.key(), fetch.range.start) {
            if let Some(reader) = self.get_mut(id) {
                reader.resume(fetch, place == Place::Border, now);
            }
            self.streams += 1;
            self.reindex(id);
            self.touch(id, now);
            return Ok((id, place));
        }
        if self.len() as u64 >= limits::READERS {
            let message = format!("{} streams are open, which is the limit", limits::READERS);
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        self.serial += 1;
        self.streams += 1;
        let id = ReaderId(self.serial);
        self.by_id
            .insert(id, (Reader::new(fetch, self.guess, now), Vec::new()));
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
        let Some((reader, _)) = self.by_id.get_mut(&id) else {
            return;
        };
        let taken = reader.position - reader.began;
        if reader.first_unbounded && taken > 0 {
            // A stream that ran into the end of its segment would have taken more.
            let cut_short = reader.end == Some(reader.position);
            let wanted = (taken + taken / 2).clamp(*GUESSES.start(), *GUESSES.end());
            if !cut_short || wanted > self.guess {
                self.guess = (self.guess * 3 + wanted) / 4;
            }
        }
        self.streams -= u64::from(reader.end.is_some());
        (reader.end, reader.waiting_since, reader.failure) = (None, None, None);
        self.reindex(id);
        self.touch(id, now);
    }

    /// Updates a reader's entries in `parked`.
    pub(super) fn reindex(&mut self, id: ReaderId) {
        let Some((reader, places)) = self.by_id.get_mut(&id) else {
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

    pub(super) fn touch(&mut self, id: ReaderId, now: Time) {
        if let Some((reader, _)) = self.by_id.get_mut(&id) {
            if reader.waiting_since.is_none() {
                reader.pause = (now - reader.last_active).max(reader.pause - reader.pause / 64);
            }
            if std::mem::take(&mut reader.idle) {
                self.idle.remove(&(reader.last_active, id));
            }
            reader.last_active = now;
        }
    }

    pub(super) fn remove(&mut self, id: ReaderId) -> Option<Reader> {
        let (reader, places) = self.by_id.remove(&id)?;
        for place in &places {
            self.parked.remove(place);
        }
        self.idle.remove(&(reader.last_active, id));
        self.streams -= u64::from(reader.end.is_some());
        Some(reader)
    }

    /// Of the idle readers that hold a chunk, the one that was active longest ago, and when.
    pub(super) fn idle_holder(&mut self) -> Option<(Time, ReaderId)> {
        loop {
            let (active, id) = *self.idle.first()?;
            if self.get(id).is_some_and(|reader| !reader.held.is_empty()) {
                return Some((active, id));
            }
            self.idle.pop_first();
        }
    }

    /// Marks the readers that have gone idle, and returns those that have expired.
    pub(super) fn sweep(&mut self, now: Time, chunks: &Chunks) -> Vec<ReaderId> {
        // One that waits for memory does not count: it may be waiting for others to go idle.
        let downloading = self.iter().filter(|(_, r)| r.current(chunks).is_some());
        let waits = downloading.filter_map(|(_, reader)| Some(now - reader.waiting_since?));
        self.wait = waits.fold(self.wait - self.wait / 4, Time::max);
        let mut expired = Vec::new();
        for (id, (reader, _)) in &mut self.by_id {
            let quiet = now - reader.last_active;
            let usual = reader
                .fetch_bytes
                .map_or(reader.pause, |_| reader.pause.max(self.wait));
            if reader.end.is_none() && quiet >= EXPIRY {
                expired.push(*id);
            } else if !reader.idle
                && quiet >= (usual * IDLE_PAUSES).clamp(MIN_IDLE, MAX_IDLE)
                && !reader.is_starved(chunks)
            {
                reader.idle = true;
                self.idle.insert((reader.last_active, *id));
            }
        }
        expired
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

    /// Notes that a reader wants more or fewer bytes. Sharing takes a pass over all readers, so
    /// with many it waits for many changes.
    pub(super) fn rebalance(&mut self, limit: u64) {
        self.changes_since_shared += 1;
        if self.changes_since_shared > self.len() / 4 {
            self.reshare(limit);
        }
    }

    /// Shares `limit` by max-min fairness: readers that want little get all of it, and the others
    /// split the rest evenly.
    pub(super) fn reshare(&mut self, limit: u64) {
        self.changes_since_shared = 0;
        let active = self.iter().filter(|(_, reader)| !reader.idle);
        let mut wants: Vec<_> = active.map(|(_, reader)| reader.wanted_bytes()).collect();
        wants.sort_unstable();
        self.active = wants.len() as u64;
        // Where readers come and go, a little stays free, so that a new one need not cancel a download.
        let mut left = limit - if wants.len() > 1 { limit / 128 } else { 0 };
        self.share = left;
        for (served, wanted_bytes) in wants.iter().enumerate() {
            self.share = left / (wants.len() - served) as u64;
            if *wanted_bytes > self.share {
                break;
            }
            left -= wanted_bytes;
        }
    }
}
