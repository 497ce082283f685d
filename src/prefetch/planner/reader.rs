//! One reader: a run of fetches, each starting about where the last one stopped.

use std::collections::BTreeMap;

use super::chunks::{ChunkId, Chunks};
use super::route::{Leg, Route, Spot};
use super::window::{RAMP_LIMIT, Window};
use super::{Fetch, Time};
use crate::Error;

/// Pieces start this small and grow with what the stream has taken, so that what a caller is given
/// says how much it really wanted.
const PIECE: std::ops::RangeInclusive<u64> = (64 << 10)..=(256 << 10);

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
    pub(super) horizon: Option<u64>,
    /// Whether its latest stream is its first, and had no end.
    pub(super) exploring: bool,
    /// By the spot at which each starts.
    pub(super) held: BTreeMap<Spot, ChunkId>,
    pub(super) held_bytes: u64,
    /// Where the window is extended next.
    pub(super) frontier: Spot,
    /// Where a prefetch failed. The window stops there until the reader has passed it by itself.
    barrier: Option<Spot>,
    /// How far before its position fetches have lately begun. That much stays pinned behind it.
    pub(super) step_back: u64,
    /// Set from when it finds no bytes until it takes some.
    pub(super) waiting_since: Option<Time>,
    pub(super) failure: Option<Error>,
    pub(super) last_active: Time,
    /// About its longest recent pause between reads.
    pub(super) pause: Time,
    pub(super) idle: bool,
    /// Whether it is in the queue of demands.
    pub(super) demanding: bool,
    /// Whether it is in the queue of windows with room.
    pub(super) hungry: bool,
    /// Whether it holds all that there is to prefetch, and so wants no more of the budget.
    pub(super) sated: bool,
}

impl Reader {
    /// `guess` is how much a new reader that names no end is expected to take.
    pub(super) fn new(fetch: &Fetch<'_>, guess: u64, now: Time) -> Self {
        let (start, end) = (fetch.range.start, fetch.range.end);
        let route = Route::new(fetch.segment);
        let told_more = fetch.hint.is_some() || fetch.successors.is_some();
        let goes_on = !fetch.bounded || (end == fetch.segment.size() && told_more);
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
            horizon: (!goes_on).then_some(end),
            exploring: !fetch.bounded,
            held: BTreeMap::new(),
            held_bytes: 0,
            barrier: None,
            step_back: 0,
            waiting_since: None,
            failure: None,
            last_active: now,
            pause: Time::ZERO,
            idle: false,
            demanding: false,
            hungry: false,
            sated: false,
        }
    }

    /// Takes up a fetch that continues this reader, in its segment or at the start of the next.
    pub(super) fn resume(&mut self, fetch: &Fetch<'_>, crosses: bool) {
        let start = fetch.range.start;
        self.window.continued(self.position - self.began);
        if crosses {
            self.route.cross();
        } else {
            let recent = self.step_back - self.step_back / 4;
            self.step_back = recent.max(self.position.saturating_sub(start));
        }
        // A hint may say less of where the segment is than the fetch itself does.
        self.route.describe(fetch.segment);
        // A fetch that only repeats one that was given up is no sign of more to come.
        let moved_on = crosses || start > self.began || !fetch.bounded;
        self.horizon = self.horizon.filter(|_| !moved_on).map(|_| fetch.range.end);
        self.exploring = false;
        (self.position, self.began, self.end) = (start, start, Some(fetch.range.end));
    }

    pub(super) fn spot(&self) -> Spot {
        self.route.spot(self.position)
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
        let piece = (self.position - self.began).clamp(*PIECE.start(), *PIECE.end());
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

    /// Whether it is quiet only because it has nothing to take.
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

    /// Where the window goes on, if anywhere: the spot, its leg, and the end of what is wanted there.
    pub(super) fn next_to_prefetch(&self, across: bool) -> Option<(Spot, &Leg, u64)> {
        let from = self.frontier.max(self.spot());
        let (spot, leg) = self
            .route
            .first_wanted(from, across && self.horizon.is_none())?;
        let end = self.horizon.unwrap_or(leg.wanted.end);
        let open = spot.position < end && self.barrier.is_none_or(|barrier| spot < barrier);
        open.then_some((spot, leg, end))
    }

    /// The bytes of the budget that it could use.
    pub(super) fn appetite(&self) -> u64 {
        match self.sated {
            true => self.held_bytes.min(self.window.bytes()),
            false => self.window.bytes(),
        }
    }
}
