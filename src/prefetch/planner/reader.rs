//! One reader: a run of fetches, each starting about where the last one stopped.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use super::chunks::{Chunk, ChunkId, Chunks};
use super::route::{Leg, Route, Spot};
use super::window::{MAX_BURST, RAMP_LIMIT, USUAL_REQUEST, Window};
use super::{Fetch, Time};
use crate::Error;

/// Pieces start this small and grow with what the stream has taken, so that the bytes delivered are
/// a good measure of the bytes that the caller wanted.
const PIECE: RangeInclusive<u64> = (64 << 10)..=(256 << 10);

/// The urgency of a reader's next chunk, lowest first: how many ordinary requests' worth of data it
/// has ahead, then when it last fetched, since a consumer fetches its partitions in rotation.
pub(super) type Priority = (u64, Time);

pub(super) struct Reader {
    pub(super) route: Route,
    pub(super) window: Window,
    /// The next byte of the current segment to deliver.
    pub(super) position: u64,
    /// Where its latest stream began.
    pub(super) began: u64,
    /// The end of its stream, while one is open.
    pub(super) end: Option<u64>,
    /// Nothing is prefetched past this: a lone bounded fetch is no sign of more to come.
    pub(super) prefetch_end: Option<u64>,
    /// Whether its latest stream is its first, and was opened without an end position.
    pub(super) first_unbounded: bool,
    /// By the spot at which each starts.
    pub(super) held: BTreeMap<Spot, ChunkId>,
    pub(super) held_bytes: u64,
    /// Where the window is extended next.
    pub(super) frontier: Spot,
    /// Where a prefetch failed. The window stops there until the reader has passed it by itself.
    barrier: Option<Spot>,
    /// How far before its position fetches have lately begun. That much stays pinned behind it.
    pub(super) step_back: u64,
    /// As `step_back`, without the fetches that only repeat one.
    overlap: u64,
    /// If its stream repeats the previous fetch, the middle of that.
    repeated: Option<u64>,
    /// Whether it has had to download the fetch that it repeats again, on a full link.
    pub(super) lost_repeat: bool,
    /// Whether what its stream reads stays pinned until its next one opens.
    pub(super) keeps_fetch: bool,
    /// The bytes that it usually reads per stream, if it reads in short fetches.
    pub(super) fetch_bytes: Option<u64>,
    /// When its latest stream was opened.
    opened: Time,
    /// When it began to wait for bytes. Cleared once it reads some.
    pub(super) waiting_since: Option<Time>,
    pub(super) failure: Option<Error>,
    pub(super) last_active: Time,
    /// About its longest recent pause between reads.
    pub(super) pause: Time,
    pub(super) idle: bool,
    /// Whether it is in the queue of demands.
    pub(super) demanding: bool,
    /// Its key in the prefetch queue, if it is queued.
    pub(super) queued: Option<Priority>,
    /// Whether it holds all that there is to prefetch, and so wants no more of the budget.
    pub(super) window_full: bool,
}

impl Reader {
    /// `guess` is how much a new reader that names no end is expected to take.
    pub(super) fn new(fetch: &Fetch<'_>, guess: u64, now: Time) -> Self {
        let (start, end) = (fetch.range.start, fetch.range.end);
        let route = Route::new(fetch.segment);
        let has_next = fetch.hint.is_some() || fetch.successors.is_some();
        let continues = !fetch.bounded || (end == fetch.segment.size() && has_next);
        Self {
            frontier: route.spot(start),
            route,
            window: Window::new(if fetch.bounded {
                (end - start).min(RAMP_LIMIT)
            } else {
                guess
            }),
            position: start,
            began: start,
            end: Some(end),
            prefetch_end: (!continues).then_some(end),
            first_unbounded: !fetch.bounded,
            held: BTreeMap::new(),
            held_bytes: 0,
            barrier: None,
            step_back: 0,
            overlap: 0,
            repeated: None,
            lost_repeat: false,
            keeps_fetch: false,
            fetch_bytes: None,
            opened: now,
            waiting_since: None,
            failure: None,
            last_active: now,
            pause: Time::ZERO,
            idle: false,
            demanding: false,
            queued: None,
            window_full: false,
        }
    }

    /// Applies a fetch that continues this reader, in its segment or at the start of the next.
    pub(super) fn resume(&mut self, fetch: &Fetch<'_>, crosses: bool, now: Time) {
        let (start, taken) = (fetch.range.start, self.position - self.began);
        self.window.continued(taken);
        self.repeated = None;
        if crosses {
            self.route.cross();
        } else {
            let back = self.position.saturating_sub(start);
            self.step_back = back.max(self.step_back - self.step_back / 4);
            if back < taken / 2 {
                self.overlap = back.max(self.overlap - self.overlap / 16);
            } else {
                self.repeated = (back > 0).then_some(start + back / 2);
            }
            let longest = taken.max(self.fetch_bytes.map_or(0, |bytes| bytes - bytes / 64));
            self.fetch_bytes = Some(longest).filter(|bytes| (1..=MAX_BURST).contains(bytes));
        }
        self.lost_repeat &= self.repeated.is_some();
        self.keeps_fetch = false;
        // The fetch's metadata may locate the segment better than the hint's did.
        self.route.set_segment(fetch.segment);
        // A fetch that only repeats an abandoned one is no sign of more to come.
        let moved_on = crosses || start > self.began || !fetch.bounded;
        self.prefetch_end = self
            .prefetch_end
            .filter(|_| !moved_on)
            .map(|_| fetch.range.end);
        (self.first_unbounded, self.opened) = (false, now);
        (self.position, self.began, self.end) = (start, start, Some(fetch.range.end));
    }

    /// Whether to need `range` shows that the cache has lost the fetch that it repeats.
    pub(super) fn lost_its_fetch(&self, range: &Range<u64>) -> bool {
        self.repeated.is_some_and(|middle| range.contains(&middle))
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
            match start.leg == next.leg {
                true => cost.min(next.position - start.position),
                false => cost,
            }
        };
        self.held_bytes - self.held.range(..next).map(passed).sum::<u64>()
    }

    pub(super) fn priority(&self, chunks: &Chunks) -> Priority {
        (self.ahead(chunks) / USUAL_REQUEST, self.opened)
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
        // Pieces shrink again near the usual end of a fetch, since the caller discards the rest of
        // the last one.
        let piece = match self.fetch_bytes.filter(|usual| taken < *usual) {
            Some(usual) => taken.min((usual - taken) / 2),
            None => taken,
        };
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

    /// Whether it is inactive only because it is waiting for bytes.
    pub(super) fn is_starved(&self, chunks: &Chunks) -> bool {
        self.waiting_since.is_some() && self.failure.is_none() && self.available(chunks).is_none()
    }

    pub(super) fn advance(&mut self, bytes: u64) {
        self.position += bytes;
        self.waiting_since = None;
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

    /// The bytes of the budget that it could use.
    pub(super) fn wanted_bytes(&self) -> u64 {
        match self.window_full {
            true => self.held_bytes.min(self.window.bytes()),
            false => self.window.bytes(),
        }
    }
}
