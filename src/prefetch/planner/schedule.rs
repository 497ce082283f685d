//! Allocates memory, connections and bandwidth: to demand first, in order, then to windows by
//! priority.

use std::ops::Range;

use super::chunks::{ChunkId, Found, cost};
use super::reader::Reader;
use super::readers::{GUESSES, MIN_IDLE};
use super::route::Spot;
use super::window::{MIN_REQUEST, USUAL_REQUEST, far_request, request_size};
use super::{Planner, ReaderId};
use crate::storage::RemoteLogSegmentMetadata;

/// How many chunks may download at once. Each connection can hold 400 KiB of buffers, which should be a
/// small part of the budget; but a small budget still gets enough to spend it on requests of 1 MiB.
pub(super) fn max_downloads(budget: u64) -> usize {
    32 + (budget / (8 << 20) * 3) as usize
}

/// A window needs room for the fetch that is read, the next one, and a chunk that spans the two.
const FETCHES_IN_A_WINDOW: u64 = 3;

/// A smaller share is not worth its requests, unless it is much of the budget.
const MIN_SHARE: u64 = 128 << 10;

/// Windows shrink as the store's throttled share rises, and at this share they are gone.
const THROTTLED_OUT: f64 = 0.3;

/// Manifests and indexes are loaded this many windows ahead, since data can wait on them.
const WARM_WINDOWS: u64 = 2;

/// How an attempt to give a reader one more chunk went.
#[derive(PartialEq, Eq)]
enum Step {
    Done,
    /// The reader needs no more.
    NotNeeded,
    /// There is no memory, no connection or no room on the link for it now.
    Blocked,
}

/// A chunk that a reader should hold.
enum Target {
    Existing(ChunkId),
    New(RemoteLogSegmentMetadata, Range<u64>),
}

impl Planner {
    /// Ensures that a reader with an open stream holds the chunk at its position, or is queued for
    /// it.
    pub(super) fn claim(&mut self, id: ReaderId) {
        let Some(reader) = self.readers.get_mut(id) else {
            return;
        };
        if reader.demanding || reader.failure.is_some() || reader.current(&self.chunks).is_some() {
            return;
        }
        if reader.route.include(reader.position) {
            reader.frontier = reader.spot();
        }
        // Bytes that are here already need no connection, so they need not queue behind those that do.
        let found = self
            .chunks
            .find(&reader.route.current().segment, reader.position);
        if matches!(found, Found::Chunk(_)) && self.serve(id) == Step::Done {
            return self.top_up(id);
        }
        if let Some(reader) = self.readers.get_mut(id) {
            reader.demanding = true;
            self.demand.push_back(id);
        }
        self.top_up(id);
    }

    /// Resolves and warms more of a reader's route, and queues its window to be filled.
    pub(super) fn top_up(&mut self, id: ReaderId) {
        let allowance = self.allowance(id);
        let reader = self.readers.get_mut(id);
        if let Some(reader) = reader.filter(|reader| reader.prefetch_end.is_none() && allowance > 0)
        {
            let reach = (reader.position, WARM_WINDOWS * allowance);
            reader
                .route
                .look_ahead(id, reach, self.across, self.now, &mut self.actions);
        }
        self.enqueue(id, true);
        self.schedule();
    }

    /// Puts a reader in the prefetch queue at its current priority, or takes it out.
    fn enqueue(&mut self, id: ReaderId, wants_more: bool) {
        let Some(reader) = self.readers.get_mut(id) else {
            return;
        };
        let priority = wants_more.then(|| reader.priority(&self.chunks));
        if let Some(old) = std::mem::replace(&mut reader.queued, priority) {
            self.prefetch_queue.remove(&(old, id));
        }
        self.prefetch_queue
            .extend(priority.map(|priority| (priority, id)));
    }

    /// Starts all that can be started.
    pub(super) fn schedule(&mut self) {
        while let Some(&id) = self.demand.front() {
            if self.serve(id) == Step::Blocked {
                return;
            }
            self.demand.pop_front();
            if let Some(reader) = self.readers.get_mut(id) {
                reader.demanding = false;
                if reader.waiting_since.is_some() && !reader.is_starved(&self.chunks) {
                    self.wake(id);
                }
            }
        }
        while let Some(&(_, id)) = self.prefetch_queue.first() {
            match self.extend(id) {
                Step::Blocked => return,
                step => self.enqueue(id, step == Step::Done),
            }
        }
    }

    /// If there are too many readers for each to have a window: the bytes of this one's next fetch.
    ///
    /// Part of a fetch would save it no round trip. So the readers that come next get a whole one each,
    /// in one request, and the others none.
    pub(super) fn single_fetch(&self, reader: &Reader) -> Option<u64> {
        let bytes = reader.fetch_bytes.filter(|_| self.readers.active() > 1)?;
        let short = self.readers.share() < FETCHES_IN_A_WINDOW * bytes || self.is_crowded(reader);
        short.then_some(bytes + bytes / 32)
    }

    /// Whether a reader is not known to fetch again soon, and there are too many readers for all to
    /// keep a window between fetches. Idle ones count: in a long round of partitions, nearly all
    /// seem idle.
    fn is_crowded(&self, reader: &Reader) -> bool {
        // A first stream counts as a short Kafka fetch until it has read more than one, unless the
        // segment ends by then.
        let first_fetch = reader.began + *GUESSES.end();
        let undecided =
            reader.position < first_fetch && first_fetch < reader.route.current().wanted.end;
        let fetch = match reader.fetch_bytes {
            Some(bytes) if reader.pause >= MIN_IDLE => bytes,
            None if reader.first_unbounded && undecided => USUAL_REQUEST,
            _ => return false,
        };
        self.readers.len() as u64 * FETCHES_IN_A_WINDOW * fetch > self.limit
    }

    /// The most that one request may ask for, so that several share the link, and all readers can.
    fn largest_request(&self) -> u64 {
        USUAL_REQUEST.max(self.link.limit() / (self.readers.active() + 3))
    }

    /// The bytes that a reader may have by prefetching.
    fn allowance(&self, id: ReaderId) -> u64 {
        let Some(reader) = self.readers.get(id).filter(|reader| !reader.idle) else {
            return 0;
        };
        let bytes = match (self.single_fetch(reader), self.readers.share()) {
            (Some(fetch), _) => fetch,
            (None, _) if self.readers.len() > 1 && self.is_crowded(reader) => 0,
            (None, share) if share < MIN_SHARE.min(self.limit / 8) => 0,
            (None, share) => reader.window.bytes().min(share),
        };
        match self.network.throttling {
            0.0 => bytes,
            share => (bytes as f64 * (1.0 - share / THROTTLED_OUT)) as u64,
        }
    }

    /// Gives a reader the chunk at its position.
    fn serve(&mut self, id: ReaderId) -> Step {
        let reader = self.readers.get(id).filter(|r| r.failure.is_none());
        let Some(reader) = reader.filter(|r| r.end.is_some() && r.current(&self.chunks).is_none())
        else {
            return Step::NotNeeded;
        };
        // Parked readers have a share, but no stream of theirs needs it now.
        let mut share = self
            .readers
            .share()
            .max(self.limit / self.readers.streams().max(1));
        if self.demand.len() > 1 {
            // While readers queue for connections, each must get all that it can from one: its
            // whole share in one request, or what memory is free for each connection.
            let free = (self.limit - self.chunks.pinned()) / self.max_downloads as u64;
            share = 2 * share.max(free);
        }
        let size = match self.single_fetch(reader) {
            // The rest of its fetch. If it takes more than usual, its requests double.
            Some(fetch) => {
                let rest = fetch.abs_diff(reader.taken()).max(fetch / 8);
                rest.min(share / 2).max(MIN_REQUEST)
            }
            None => request_size(reader.window.bytes(), share).min(self.largest_request()),
        };
        let (spot, segment) = (reader.spot(), &reader.route.current().segment);
        let end = reader.prefetch_end.unwrap_or(segment.size());
        let target = self.target(segment, spot.position..end, size);
        if matches!(&target, Target::New(_, range) if reader.lost_its_fetch(range)) {
            self.protect_repeats(id);
        }
        self.acquire(id, spot, target, true)
    }

    /// Gives a reader the next chunk of its window.
    fn extend(&mut self, id: ReaderId) -> Step {
        let allowance = self.allowance(id);
        let Some(reader) = self.readers.get_mut(id) else {
            return Step::NotNeeded;
        };
        reader.window_full = reader.next_to_prefetch(self.across).is_none();
        let Some(reader) = self.readers.get(id) else {
            return Step::NotNeeded;
        };
        let Some((spot, leg, end)) = reader.next_to_prefetch(self.across) else {
            return Step::NotNeeded;
        };
        let (ahead, single) = (
            reader.ahead(&self.chunks),
            self.single_fetch(reader).is_some(),
        );
        let size = match single {
            true => allowance.saturating_sub(reader.taken() + ahead),
            false => request_size(reader.window.bytes(), self.readers.share())
                .max(far_request(ahead))
                .min(self.largest_request()),
        };
        if single
            && (size <= allowance / 16 || size > self.limit / (2 * self.readers.streams() + 2))
        {
            return Step::NotNeeded;
        }
        let target = self.target(&leg.segment, spot.position..end, size);
        let range = self.range_of(&target);
        let held = reader.held.contains_key(&Spot {
            position: range.start,
            ..spot
        });
        // A window that is smaller than two units must still reach into the next.
        let most = match self.unit(&leg.segment).filter(|_| ahead < allowance) {
            Some(unit) => allowance.max((allowance + 2 * unit).min(self.readers.share())),
            None => allowance,
        };
        if !held && !single && reader.held_bytes + cost(&range) > most {
            return Step::NotNeeded;
        }
        // The other half of the budget is for demand, and for fetches that were too late and come again.
        let spares_idle = self.link.is_full() || self.is_crowded(reader);
        if !held && single && !self.reclaim(cost(&range) + self.limit / 2, false, spares_idle) {
            return Step::Blocked;
        }
        // Making room may have dropped the very chunk.
        if matches!(target, Target::Existing(chunk) if self.chunks.get(chunk).is_none()) {
            return self.extend(id);
        }
        let step = if held {
            Step::Done
        } else {
            self.acquire(id, spot, target, false)
        };
        if let Some(reader) = self.readers.get_mut(id).filter(|_| step == Step::Done) {
            reader.frontier = Spot {
                position: range.end,
                ..spot
            };
        }
        step
    }

    /// The chunk that has the first byte of `wanted`, or one of about `size` bytes that would.
    fn target(&self, segment: &RemoteLogSegmentMetadata, wanted: Range<u64>, size: u64) -> Target {
        match self.chunks.find(segment, wanted.start) {
            Found::Chunk(chunk) => Target::Existing(chunk),
            Found::Gap(end) => {
                let (left, size) = (end.min(wanted.end) - wanted.start, size.min(self.limit / 2));
                // A small remainder is not worth a request of its own.
                let length = if left <= size + size / 4 { left } else { size };
                let mut range = wanted.start..wanted.start + length;
                if let Some(unit) = self.unit(segment) {
                    let start = self
                        .chunks
                        .gap_start(segment, range.start)
                        .max(range.start / unit * unit);
                    let last = match length == left {
                        true => range.end.next_multiple_of(unit),
                        false => {
                            (range.end / unit * unit).max((range.start + 1).next_multiple_of(unit))
                        }
                    };
                    // With its scratch it must fit the budget, or its reader would wait for ever.
                    let furthest = (start / unit + self.limit / 4 / unit) * unit;
                    range = start..last.min(furthest).min(end);
                }
                Target::New(segment.clone(), range)
            }
        }
    }

    /// The unit that requests for `segment` are rounded to. Any part of one costs a download of all of it.
    /// A unit too large for the budget is read in smaller requests all the same.
    fn unit(&self, segment: &RemoteLogSegmentMetadata) -> Option<u64> {
        (self.unit_of)(segment).filter(|unit| (1..=self.limit / 4).contains(unit))
    }

    fn range_of(&self, target: &Target) -> Range<u64> {
        match target {
            Target::Existing(chunk) => self.chunks.get(*chunk).map_or(0..0, |c| c.range.clone()),
            Target::New(_, range) => range.clone(),
        }
    }

    /// Has a reader hold `target`, which covers `spot`.
    fn acquire(&mut self, id: ReaderId, spot: Spot, target: Target, demand: bool) -> Step {
        let range = self.range_of(&target);
        let chunk = match target {
            Target::Existing(chunk) => {
                let pinned = self
                    .chunks
                    .get(chunk)
                    .is_some_and(|c| !c.holders.is_empty());
                if !pinned && !self.make_room(cost(&range), demand) {
                    return Step::Blocked;
                }
                chunk
            }
            Target::New(segment, _) => {
                // An eighth of the connections are kept for demand.
                let most = self.max_downloads - if demand { 0 } else { self.max_downloads / 8 };
                // The chunk's cost is for the decoded bytes. One unit at a time is also held as it is stored.
                let unit = (self.unit_of)(&segment).unwrap_or(0);
                let scratch = unit.min(segment.size()).min(self.limit / 4);
                if self.chunks.downloading().len() >= most
                    || (!demand && self.chunks.in_flight() >= self.link.limit())
                    || !self.make_room(cost(&range) + scratch, demand)
                {
                    return Step::Blocked;
                }
                self.network.hedging.earn();
                self.schedule_hedge_check(self.now);
                self.chunks.start(
                    segment,
                    range.clone(),
                    scratch,
                    !demand,
                    self.now,
                    &mut self.actions,
                )
            }
        };
        let spot = Spot {
            position: range.start,
            ..spot
        };
        if let Some(reader) = self.readers.get_mut(id) {
            reader.held.insert(spot, chunk);
            reader.held_bytes += cost(&range);
        }
        self.chunks.hold(chunk, (id, spot), &mut self.actions);
        Step::Done
    }
}
