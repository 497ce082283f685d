//! One reader: a run of fetches, each starting about where the last one stopped.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::chunks::{Chunk, ChunkId, Chunks};
use super::rhythm::{Rhythm, seconds};
use super::route::{Leg, Route, Spot};
use super::{Fetch, PERIOD, Time, USUAL_REQUEST};
use crate::Error;

/// Pieces grow with what the stream has taken, and shrink near the usual end of a fetch, since the caller discards the rest
/// of its last one.
const PIECE: RangeInclusive<u64> = (16 << 10)..=(256 << 10);

/// A reader may have this many times what it has read: two round trips to full speed, and bounded waste if it stops.
const SLOW_START: u64 = 16;

/// How long before its deadline a byte is fetched, if a late first byte takes `late`.
pub(super) fn look_ahead(late: Time) -> Time {
    (2 * PERIOD).max(4 * late)
}

pub(super) struct Reader {
    pub(super) route: Route,
    pub(super) rhythm: Rhythm,
    /// The next byte of the current segment to deliver.
    pub(super) position: u64,
    /// Where its latest stream began.
    pub(super) began: u64,
    /// The end of its stream, while one is open.
    pub(super) end: Option<u64>,
    /// Nothing is prefetched past this: a lone bounded fetch is no sign of more to come.
    pub(super) prefetch_end: Option<u64>,
    /// What a new reader is expected to take. `None` once it has asked for more, or has come back.
    pub(super) first: Option<u64>,
    /// Whether that is a guess, since its fetch named no end.
    pub(super) is_guessed: bool,
    /// By the spot at which each starts.
    pub(super) held: BTreeMap<Spot, ChunkId>,
    pub(super) held_bytes: u64,
    /// Where its chunks are extended next.
    pub(super) frontier: Spot,
    /// Where a prefetch failed. Its chunks stop there until the reader has passed it by itself.
    barrier: Option<Spot>,
    /// How far before its position fetches have lately begun, without those that only repeat one.
    overlap: u64,
    /// If its stream repeats the previous fetch, the middle of that.
    pub(super) repeated: Option<u64>,
    /// Whether it is expected to repeat its fetch once more, having found it gone from the cache.
    pub(super) keeps_fetch: bool,
    /// How long after the last fetch its latest began.
    pub(super) gap: Time,
    /// The time that it has spent since its last piece, without its waits.
    spent: Time,
    /// When it began to wait for bytes. Cleared once it reads some.
    pub(super) waiting_since: Option<Time>,
    /// Whether it still has none to take.
    pub(super) is_starved: bool,
    pub(super) failure: Option<Error>,
    pub(super) last_active: Time,
    /// Whether it is in the queue of demands.
    pub(super) demanding: bool,
}

impl Reader {
    /// `guess` is how much a new reader that names no end is expected to take.
    pub(super) fn new(fetch: &Fetch<'_>, guess: u64, now: Time) -> Self {
        let start = fetch.range.start;
        let end = fetch.range.end;
        let route = Route::new(fetch.segment);
        let has_next = fetch.hint.is_some() || fetch.successors.is_some();
        let continues = !fetch.bounded || (end == fetch.segment.size() && has_next);
        Self {
            frontier: route.spot(start),
            route,
            rhythm: Rhythm::default(),
            position: start,
            began: start,
            end: Some(end),
            prefetch_end: (!continues).then_some(end),
            first: Some(if fetch.bounded { end - start } else { guess }),
            is_guessed: !fetch.bounded,
            held: BTreeMap::new(),
            held_bytes: 0,
            barrier: None,
            overlap: 0,
            repeated: None,
            keeps_fetch: false,
            gap: Time::ZERO,
            spent: Time::ZERO,
            waiting_since: None,
            is_starved: false,
            failure: None,
            last_active: now,
            demanding: false,
        }
    }

    /// Applies a fetch that continues this reader, in its segment or at the start of the next.
    pub(super) fn resume(&mut self, fetch: &Fetch<'_>, crosses: bool, now: Time) {
        let start = fetch.range.start;
        let taken = self.position - self.began;
        let back = if crosses {
            0
        } else {
            self.position.saturating_sub(start)
        };
        let is_repeat = !crosses && back >= taken - taken / 8;
        (self.repeated, self.keeps_fetch) = (is_repeat.then_some(start + back / 2), false);
        self.gap = now - self.last_active;
        if !is_repeat {
            self.rhythm.resumed(taken, self.gap);
            self.overlap = back.max(self.overlap - self.overlap / 16);
            // A fetch that only repeats an abandoned one is no sign of more to come.
            (self.first, self.prefetch_end) = (None, None);
        }
        if crosses {
            self.route.cross();
        }
        // The fetch's metadata may locate the segment better than the hint's did.
        self.route.set_segment(fetch.segment);
        self.prefetch_end = self
            .prefetch_end
            .filter(|_| fetch.bounded)
            .map(|_| fetch.range.end);
        self.is_guessed = false;
        (self.position, self.began, self.end) = (start, start, Some(fetch.range.end));
    }

    /// When it is expected to want the byte that is `ahead` of it. It reads no faster than
    /// `top_rate`.
    pub(super) fn deadline(&self, ahead: u64, top_rate: f64, now: Time) -> Time {
        let taken = self.end.map(|_| self.taken());
        let time = self
            .rhythm
            .time_for(ahead, taken)
            .max(seconds(ahead as f64 / top_rate));
        match self.overdue(now) {
            None if self.is_starved => now + time,
            None => self.last_active + time,
            Some(overdue) => now + overdue + time,
        }
    }

    /// By how much its silence is longer than its rhythm explains.
    pub(super) fn overdue(&self, now: Time) -> Option<Time> {
        let silence = (now - self.last_active).checked_sub(self.rhythm.patience());
        silence.filter(|_| !self.is_starved)
    }

    /// How many bytes it may have ahead: those that are [due soon](look_ahead), and at least its next fetch.
    pub(super) fn horizon(&self, top_rate: f64, late: Time) -> u64 {
        if let Some(first) = self.first {
            return first.saturating_sub(self.position - self.began);
        }
        let time = look_ahead(late).as_secs_f64();
        let due = (self.rhythm.rate().min(top_rate) * time) as u64;
        let least = self
            .rhythm
            .burst()
            .map_or(USUAL_REQUEST, |fetch| fetch - fetch / 16);
        due.max(least)
            .min(self.rhythm.total().saturating_mul(SLOW_START))
    }

    /// The bytes from `ahead` on that it will want at one go, if it reads in fetches or is new.
    pub(super) fn rest_of_fetch(&self, ahead: u64) -> Option<u64> {
        if let Some(first) = self.first {
            return Some(first.saturating_sub(self.position - self.began + ahead));
        }
        let fetch = self.rhythm.burst()?;
        let from = self.taken() + ahead;
        Some(((self.rhythm.fetches(from) + 1) * fetch + fetch / 32).saturating_sub(from))
    }

    /// Below this, it needs nothing of its segment any more.
    pub(super) fn passed(&self) -> Spot {
        let back = if self.keeps_fetch {
            self.position - self.began
        } else {
            0
        };
        // A caller may have used little of its last piece.
        let overlap = if self.overlap > 0 || self.first.is_some() {
            self.overlap + PIECE.end() / 4
        } else {
            0
        };
        self.route
            .spot(self.position.saturating_sub(back + overlap))
    }

    pub(super) fn spot(&self) -> Spot {
        self.route.spot(self.position)
    }

    /// Where it will read next: for a parked reader, a little before where it stopped.
    fn next_spot(&self) -> Spot {
        let steps_back = self.end.is_none() && self.position < self.route.current().wanted.end;
        let back = if steps_back { self.overlap } else { 0 };
        self.route.spot(self.position.saturating_sub(back))
    }

    /// The bytes that it holds and has yet to read, whether they have arrived or not.
    pub(super) fn ahead(&self, chunks: &Chunks) -> u64 {
        let next = self.next_spot();
        let passed = |(start, id): (&Spot, &ChunkId)| {
            let cost = chunks.get(*id).map_or(0, Chunk::cost);
            if start.leg == next.leg {
                cost.min(next.position - start.position)
            } else {
                cost
            }
        };
        self.held_bytes - self.held.range(..next).map(passed).sum::<u64>()
    }

    /// What it has taken from the stream that is open.
    pub(super) fn taken(&self) -> u64 {
        self.end.map_or(0, |_| self.position - self.began)
    }

    /// The held chunk that covers the reader's position.
    pub(super) fn current(&self, chunks: &Chunks) -> Option<ChunkId> {
        let (_, id) = self
            .held
            .range(self.route.spot(0)..=self.spot())
            .next_back()?;
        (self.position < chunks.get(*id)?.range.end).then_some(*id)
    }

    /// The chunk that has the reader's next bytes, and the position up to which it may take them.
    pub(super) fn available(&self, chunks: &Chunks) -> Option<(ChunkId, u64)> {
        let id = self.current(chunks)?;
        let taken = self.taken();
        let usual = self.rhythm.fetch().unwrap_or(USUAL_REQUEST);
        let piece = taken.max(PIECE.end() / 4).min(usual.abs_diff(taken) / 2);
        let piece = piece.clamp(*PIECE.start(), *PIECE.end());
        let end = chunks
            .get(id)?
            .filled
            .min(self.end?)
            .min(self.position.saturating_add(piece));
        (end > self.position).then_some((id, end))
    }

    /// About how many bytes it has to read before it comes to the chunk that it holds at `spot`.
    pub(super) fn distance_to(&self, spot: Spot, chunks: &Chunks) -> u64 {
        let unread = |(start, id): (&Spot, &ChunkId)| {
            let end = chunks.get(*id)?.range.end;
            Some(end.saturating_sub(self.spot().max(*start).position))
        };
        self.held.range(..spot).filter_map(unread).sum()
    }

    /// Its stream asks for more.
    pub(super) fn polled(&mut self, late: Time, now: Time) {
        if !self.is_starved {
            self.spent += now - std::mem::replace(&mut self.last_active, now);
        }
        // A stream that takes its time is no short fetch.
        let taken = self.taken();
        let is_slow = self.rhythm.time_for(taken, Some(0)) >= late;
        self.first
            .take_if(|first| taken >= *first || (is_slow && taken >= *first / 2));
    }

    /// Ends its wait if it has bytes to take, and returns whether it did. Its caller may never come for them.
    pub(super) fn end_wait(&mut self, chunks: &Chunks, now: Time) -> bool {
        let ends = self.is_starved && self.available(chunks).is_some();
        if ends {
            (self.is_starved, self.last_active) = (false, now);
        }
        ends
    }

    pub(super) fn advance(&mut self, bytes: u64, now: Time) {
        self.position += bytes;
        let spent = std::mem::take(&mut self.spent);
        self.rhythm.took(bytes, self.taken(), spent);
        (self.waiting_since, self.is_starved, self.last_active) = (None, false, now);
        let spot = self.spot();
        self.barrier.take_if(|barrier| *barrier < spot);
    }

    pub(super) fn block_at(&mut self, spot: Spot) {
        let spot = spot.max(self.spot());
        self.barrier = Some(self.barrier.map_or(spot, |barrier| barrier.min(spot)));
    }

    /// The route from `spot` on is no longer the one that was planned for.
    pub(super) fn replan_from(&mut self, spot: Spot) {
        self.frontier = self.frontier.min(spot);
        self.barrier.take_if(|barrier| *barrier >= spot);
    }

    /// Where to prefetch next, if anywhere: the spot, its leg, and the end of what is wanted there.
    pub(super) fn next_to_prefetch(&self, across: bool) -> Option<(Spot, &Leg, u64)> {
        let from = self.frontier.max(self.next_spot());
        let (spot, leg) = self
            .route
            .first_wanted(from, across && self.prefetch_end.is_none())?;
        let end = self.prefetch_end.unwrap_or(leg.wanted.end);
        let open = spot.position < end && self.barrier.is_none_or(|barrier| spot < barrier);
        open.then_some((spot, leg, end))
    }
}
