//! The four rules: which chunk to start, which to give up, how large a request is, and when it is raced.

use std::ops::{Range, RangeInclusive};

use super::chunks::{Chunk, ChunkId, Found, cost};
use super::reader::{Reader, look_ahead};
use super::readers::Rank;
use super::rhythm::seconds;
use super::route::Spot;
use super::{LONG_WAIT, PERIOD, Planner, ReaderId, Time, USUAL_REQUEST};
use crate::prefetch::pool::BLOCK;
use crate::storage::RemoteLogSegmentMetadata;
use crate::storage::latency::THROTTLED;

/// A smaller request's price outweighs the memory that it saves, and a larger one saves little money.
const REQUESTS: RangeInclusive<u64> = (32 << 10)..=(16 << 20);

/// How an attempt to give a reader one more chunk went.
#[derive(PartialEq, Eq)]
enum Attempt {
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
    /// Ensures that a reader with an open stream holds the chunk at its position, or is queued for it.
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
        let is_served = matches!(found, Found::Chunk(_)) && self.serve(id) == Attempt::Done;
        if let Some(reader) = self.readers.get_mut(id).filter(|_| !is_served) {
            reader.demanding = true;
            self.demand.push_back(id);
        }
        self.top_up(id);
    }

    /// Resolves and warms more of a reader's route, and starts what that allows.
    pub(super) fn top_up(&mut self, id: ReaderId) {
        // Data can wait on manifests and indexes, so those are loaded twice as far ahead.
        let reach = self
            .readers
            .get(id)
            .map_or(0, |reader| 2 * self.horizon(reader));
        let reader = self.readers.get_mut(id);
        if let Some(reader) = reader.filter(|reader| reader.prefetch_end.is_none() && reach > 0) {
            let reach = (reader.position, reach);
            reader
                .route
                .look_ahead(id, reach, self.across, self.now, &mut self.actions);
        }
        self.rank(id, true);
        self.schedule();
    }

    /// Puts a reader in its place among the others.
    pub(super) fn rank(&mut self, id: ReaderId, wants_more: bool) {
        let Some(reader) = self.readers.get(id) else {
            return;
        };
        let ahead = reader.ahead(&self.chunks);
        let is_active = reader.overdue(self.now).is_none();
        let rank = Rank {
            deadline: self.deadline(reader, ahead),
            is_over: self.is_over(reader),
            wants_more: wants_more && is_active && ahead < self.horizon(reader),
            holds: !reader.held.is_empty(),
            is_active,
        };
        self.readers.set_rank(id, rank);
    }

    /// Whether a reader has more ahead than an equal share of the budget, and than its next fetch.
    fn is_over(&self, reader: &Reader) -> bool {
        let share = self.limit / self.readers.active().max(1);
        reader.ahead(&self.chunks) > share.max(reader.rhythm.burst().unwrap_or(0))
    }

    fn deadline(&self, reader: &Reader, ahead: u64) -> Time {
        reader.deadline(ahead, self.link.top_rate(), self.now)
    }

    fn horizon(&self, reader: &Reader) -> u64 {
        let horizon = reader.horizon(self.link.top_rate(), self.network.late());
        if self.link.window() == 0 {
            0
        } else {
            horizon.min(self.limit)
        }
    }

    /// Starts all that can be started.
    pub(super) fn schedule(&mut self) {
        while let Some(&id) = self.demand.front() {
            if self.serve(id) == Attempt::Blocked {
                return;
            }
            self.demand.pop_front();
            if let Some(reader) = self.readers.get_mut(id) {
                reader.demanding = false;
            }
            self.end_wait(id);
            self.rank(id, true);
        }
        while let Some(id) = self.readers.earliest() {
            match self.extend(id) {
                Attempt::Blocked => return,
                step => self.rank(id, step == Attempt::Done),
            }
        }
    }

    /// The size of a request for the bytes that are `ahead` of a reader.
    fn request_size(&self, reader: &Reader, ahead: u64) -> u64 {
        let late = self.network.late();
        // Even with no slack, the transfer may take a fair part of the wait for a first byte.
        let slack = self
            .deadline(reader, ahead)
            .saturating_sub(self.now + late)
            .max(late / 6);
        let mut largest = (self.limit - self.reserve.min(self.limit)) / (self.readers.active() + 3);
        let has_room = largest >= 2 * USUAL_REQUEST && reader.first.is_none();
        // On a full link no size is any faster, and bytes that are not due yet only keep other readers waiting.
        if self.link.is_full() {
            largest = largest.min(self.horizon(reader));
        } else {
            largest = largest.min((slack.as_secs_f64() * self.network.connection_rate()) as u64);
        }
        largest = largest
            .min(self.link.window() / 6)
            .min(2 * reader.rhythm.total());
        // A part of a fetch would save its reader no round trip, and more is not worth the memory where that is short.
        let size = match reader
            .rest_of_fetch(ahead)
            .filter(|rest| *rest <= 2 * USUAL_REQUEST)
        {
            Some(rest) if !has_room => rest,
            rest => largest.max(USUAL_REQUEST).max(rest.unwrap_or(0)),
        };
        let at_once = self.readers.streams().clamp(1, self.max_downloads as u64);
        size.min(self.limit / (at_once + 1))
            .clamp(*REQUESTS.start(), *REQUESTS.end())
    }

    /// Gives a reader the chunk at its position.
    fn serve(&mut self, id: ReaderId) -> Attempt {
        let reader = self.readers.get(id).filter(|r| r.failure.is_none());
        let Some(reader) = reader.filter(|r| r.end.is_some() && r.current(&self.chunks).is_none())
        else {
            return Attempt::NotNeeded;
        };
        let spot = reader.spot();
        let segment = &reader.route.current().segment;
        let end = reader.prefetch_end.unwrap_or(segment.size());
        let target = self.target(segment, spot.position..end, self.request_size(reader, 0));
        // A consumer repeats a fetch that came too late. Unless its bytes are still here, the repeat is as late, and so
        // on for ever.
        let is_lost = matches!(&target, Target::New(_, range) if reader.repeated.is_some_and(|at| range.contains(&at)));
        let bytes = cost(&self.range_of(&target));
        let evicts = self.chunks.pinned() + bytes > self.limit && self.readers.active() > 1;
        let step = self.acquire(id, spot, target, None);
        if step == Attempt::Done && (is_lost || evicts) {
            self.reserve = (self.reserve + 3 * bytes).min(self.limit);
        }
        if let Some(reader) = self.readers.get_mut(id) {
            reader.keeps_fetch |= is_lost;
        }
        if is_lost && step == Attempt::Done {
            self.make_room(self.reserve.min(self.limit / 2), None);
        }
        step
    }

    /// Gives a reader the chunk at its frontier.
    fn extend(&mut self, id: ReaderId) -> Attempt {
        let Some(reader) = self.readers.get(id) else {
            return Attempt::NotNeeded;
        };
        let Some((spot, leg, end)) = reader.next_to_prefetch(self.across) else {
            return Attempt::NotNeeded;
        };
        let ahead = reader.ahead(&self.chunks);
        let target = self.target(
            &leg.segment,
            spot.position..end,
            self.request_size(reader, ahead),
        );
        // Its first request was for all of its guess that nobody else had asked for.
        if reader.is_guessed
            && reader.first.is_some()
            && spot.leg == reader.spot().leg
            && matches!(target, Target::New(..))
        {
            return Attempt::NotNeeded;
        }
        let range = self.range_of(&target);
        let mut step = Attempt::Done;
        if !reader.held.contains_key(&spot.at(range.start)) {
            step = self.acquire(id, spot, target, Some(self.deadline(reader, ahead)));
        }
        if let Some(reader) = self.readers.get_mut(id).filter(|_| step == Attempt::Done) {
            reader.frontier = spot.at(range.end);
        }
        step
    }

    /// The chunk that has the first byte of `wanted`, or one of about `size` bytes that would.
    fn target(&self, segment: &RemoteLogSegmentMetadata, wanted: Range<u64>, size: u64) -> Target {
        match self.chunks.find(segment, wanted.start) {
            Found::Chunk(chunk) => Target::Existing(chunk),
            Found::Gap(end) => {
                let left = end.min(wanted.end) - wanted.start;
                let size = size.min(self.limit / 2);
                // A small remainder is not worth a request of its own.
                let length = if left <= size + size / 4 { left } else { size };
                let mut range = wanted.start..wanted.start + length;
                if let Some(unit) = self.unit(segment) {
                    let start = self
                        .chunks
                        .gap_start(segment, range.start)
                        .max(range.start / unit * unit);
                    let last = if length == left {
                        range.end.next_multiple_of(unit)
                    } else {
                        (range.end / unit * unit).max((range.start + 1).next_multiple_of(unit))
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

    /// Has a reader hold `target`, which covers `spot`. A demand has no `deadline`.
    fn acquire(
        &mut self,
        id: ReaderId,
        spot: Spot,
        target: Target,
        deadline: Option<Time>,
    ) -> Attempt {
        let range = self.range_of(&target);
        let is_prefetch = deadline.is_some();
        let chunk = match target {
            Target::Existing(chunk) => {
                let is_pinned = self
                    .chunks
                    .get(chunk)
                    .is_some_and(|c| !c.holders.is_empty());
                if !is_pinned && !self.make_room(cost(&range), deadline) {
                    return Attempt::Blocked;
                }
                chunk
            }
            Target::New(segment, _) => {
                // An eighth of the connections are kept for demand.
                let most = self.max_downloads
                    - if is_prefetch {
                        self.max_downloads / 8
                    } else {
                        0
                    };
                // The chunk's cost is for the decoded bytes. One unit at a time is also held as it is stored.
                let unit = (self.unit_of)(&segment)
                    .filter(|unit| *unit > BLOCK as u64)
                    .unwrap_or(0);
                let scratch = unit.min(segment.size()).min(self.limit / 4);
                if self.chunks.downloading().len() >= most
                    || deadline.is_some_and(|deadline| !self.link_has_room(deadline))
                    || !self.make_room(cost(&range) + scratch, deadline)
                {
                    return Attempt::Blocked;
                }
                self.network.hedging.earn();
                self.watch(self.now);
                let range = range.clone();
                let actions = &mut self.actions;
                self.chunks
                    .start(segment, range, scratch, is_prefetch, self.now, actions)
            }
        };
        self.holdings().hold(id, spot.at(range.start), chunk);
        Attempt::Done
    }

    /// Whether a prefetch may start that is due at `deadline`.
    fn link_has_room(&self, deadline: Time) -> bool {
        let in_flight = self.chunks.in_flight();
        let can_wait = deadline > self.now + look_ahead(self.network.late());
        in_flight < self.link.window() && !(can_wait && in_flight > 0 && self.link.is_full())
    }

    /// Unpins until `bytes` more fit, and returns whether they do. A demand has no `deadline`.
    pub(super) fn make_room(&mut self, bytes: u64, deadline: Option<Time>) -> bool {
        let needed = bytes + deadline.map_or(0, |_| self.reserve);
        while self.chunks.pinned() + needed > self.limit {
            let latest = self
                .readers
                .latest()
                .find_map(|(id, r)| Some((id, r, self.spare(r)?)));
            let Some((id, reader, spot)) = latest else {
                return false;
            };
            // Deadlines are guesses, and what is evicted must be downloaded again.
            let own = self.deadline(reader, reader.distance_to(spot, &self.chunks));
            let is_far =
                |other: Time| own > self.now + 4 * (other.saturating_sub(self.now) + PERIOD);
            let is_unneeded = reader.overdue(self.now).is_some() || self.is_over(reader);
            if !deadline.is_none_or(|other| is_unneeded && is_far(other)) {
                return false;
            }
            let excess = self.chunks.pinned() + needed - self.limit;
            let spot = self.holdings().tail(id, spot, excess);
            self.holdings().release(id, spot);
            self.rank(id, self.readers.rank(id).wants_more);
        }
        true
    }

    /// A reader's last chunk, unless its stream is reading that.
    fn spare(&self, reader: &Reader) -> Option<Spot> {
        let is_stalled = !reader.is_starved && self.now - reader.last_active >= LONG_WAIT;
        let current = reader
            .current(&self.chunks)
            .filter(|_| reader.end.is_some() && !is_stalled);
        let mut spares = reader
            .held
            .iter()
            .filter(|(_, chunk)| Some(**chunk) != current);
        spares.next_back().map(|(spot, _)| *spot)
    }

    /// Decides what a reader keeps until its next fetch, by how much of the budget there is for each.
    pub(super) fn park(&mut self, id: ReaderId) {
        self.holdings().release_passed(id);
        let share = self.limit / (self.readers.len() as u64).max(1);
        let Some(reader) = self
            .readers
            .get_mut(id)
            .filter(|reader| !reader.keeps_fetch)
        else {
            return;
        };
        let taken = reader.position - reader.began;
        let fetch = reader.rhythm.burst().or(reader.first).unwrap_or(0);
        // A new reader that took about what Kafka does is likely to come back for as much.
        if std::mem::take(&mut reader.is_guessed)
            && taken >= USUAL_REQUEST / 2
            && share >= 6 * taken
        {
            reader.first = reader.first.map(|_| 2 * taken + taken / 16);
        }
        // The end of its last fetch is not worth a block of memory.
        if share < fetch && taken > 0 && reader.ahead(&self.chunks) < fetch / 4 {
            self.holdings().release_from(id, Spot::default());
        }
    }

    /// Has [`hedge`](Self::hedge) called when a request that has been silent `since` becomes late.
    fn watch(&mut self, since: Time) {
        let late = self.network.late();
        let due = Some(since + late)
            .filter(|due| *due > self.now)
            .unwrap_or(self.now + late / 4);
        self.hedge_at = Some(self.hedge_at.map_or(due, |at| at.min(due)));
    }

    /// Races the requests that will miss their deadlines, oldest first. A hedge asks only for what its chunk lacks, and
    /// so takes no more of the budget. Whichever request falls behind is cancelled.
    pub(super) fn hedge(&mut self) {
        self.hedge_at = None;
        for id in self.chunks.downloading().clone() {
            let Some(chunk) = self.chunks.get(id) else {
                continue;
            };
            let [request] = chunk.requests.as_slice() else {
                self.watch(self.now);
                continue;
            };
            let since = request.last_arrival;
            let others = self.chunks.downloading().len() - 1;
            // On a full link every body is slow, and a second one would only take bandwidth from the others.
            if (request.first.is_none() || !self.link.is_full())
                && self.link.throttling < THROTTLED
                && self
                    .network
                    .is_behind(request, chunk.range.end, others, self.now)
                && self.is_urgent(chunk)
                && !self.warming.contains(&chunk.segment.key())
                && self.network.hedging.spend(self.now - since)
            {
                self.chunks.request(id, self.now, &mut self.actions);
            }
            self.watch(since);
        }
    }

    /// Whether a chunk is due before a hedge that is late too would have brought it.
    fn is_urgent(&self, chunk: &Chunk) -> bool {
        let transfer = (chunk.range.end - chunk.filled) as f64 / self.network.connection_rate();
        let soon = self.now + 2 * self.network.late() + seconds(transfer);
        chunk.holders.iter().any(|(id, spot)| {
            let reader = self.readers.get(*id);
            reader.is_some_and(|r| self.deadline(r, r.distance_to(*spot, &self.chunks)) <= soon)
        })
    }
}
