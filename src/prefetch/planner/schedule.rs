//! Gives out memory and connections: demand first and in order, then windows in turn.

use std::ops::Range;

use super::chunks::{ChunkId, Found, cost};
use super::route::Spot;
use super::window::request_size;
use super::{Planner, ReaderId};
use crate::storage::RemoteLogSegmentMetadata;

/// How many chunks may download at once. Each connection can hold 400 KiB of buffers outside the
/// budget, so a small budget gets fewer; but always enough to spend it on requests of 1 MiB.
pub(super) fn max_downloads(budget: u64) -> usize {
    (budget / (768 << 10)).clamp(32, 128) as usize
}

/// Windows shrink as the store's throttled share rises, and at this share they are gone.
const THROTTLED_OUT: f64 = 0.3;

/// Manifests and indexes are loaded this many windows ahead, since data can wait on them.
const WARM_WINDOWS: u64 = 2;

/// How an attempt to give a reader one more chunk went.
#[derive(PartialEq, Eq)]
enum Step {
    Done,
    /// It needs none.
    Needless,
    /// There is no memory or no connection for it now.
    Blocked,
}

/// A chunk that a reader should hold.
enum Target {
    Existing(ChunkId),
    New(RemoteLogSegmentMetadata, Range<u64>),
}

impl Planner {
    /// Sees to it that a reader with an open stream holds the chunk at its position, or is in line.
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

    /// Looks further along a reader's route, and puts its window in line to be filled.
    pub(super) fn top_up(&mut self, id: ReaderId) {
        let allowance = self.allowance(id);
        if let Some(reader) = self.readers.get_mut(id) {
            if reader.horizon.is_none() && allowance > 0 {
                let reach = (reader.position, WARM_WINDOWS * allowance);
                reader
                    .route
                    .look_ahead(id, reach, self.across, self.now, &mut self.actions);
            }
            if !std::mem::replace(&mut reader.hungry, true) {
                self.hungry.push_back(id);
            }
        }
        self.schedule();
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
        while let Some(id) = self.hungry.pop_front() {
            match self.extend(id) {
                Step::Done => self.hungry.push_back(id),
                Step::Blocked => return self.hungry.push_front(id),
                Step::Needless => self
                    .readers
                    .get_mut(id)
                    .into_iter()
                    .for_each(|r| r.hungry = false),
            }
        }
    }

    /// The bytes that a reader may hold by prefetching.
    fn allowance(&self, id: ReaderId) -> u64 {
        let reader = self.readers.get(id).filter(|reader| !reader.idle);
        let bytes = reader.map_or(0, |reader| reader.window.bytes().min(self.readers.share()));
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
            return Step::Needless;
        };
        let mut share = self.readers.share();
        if self.demand.len() > 1 {
            // While readers queue for connections, each must get all that it can from its turn: its
            // whole share in one request, or what memory is free for each connection.
            let free = (self.limit - self.chunks.pinned()) / self.max_downloads as u64;
            share = 2 * share.max(free);
        }
        let size = request_size(reader.window.bytes(), share);
        let (spot, segment) = (reader.spot(), &reader.route.current().segment);
        let end = reader.horizon.unwrap_or(segment.size());
        let target = self.target(segment, spot.position..end, size);
        self.acquire(id, spot, target, true)
    }

    /// Gives a reader the next chunk of its window.
    fn extend(&mut self, id: ReaderId) -> Step {
        let allowance = self.allowance(id);
        let Some(reader) = self.readers.get_mut(id) else {
            return Step::Needless;
        };
        reader.sated = reader.next_to_prefetch(self.across).is_none();
        let Some(reader) = self.readers.get(id) else {
            return Step::Needless;
        };
        let Some((spot, leg, end)) = reader.next_to_prefetch(self.across) else {
            return Step::Needless;
        };
        let size = request_size(reader.window.bytes(), self.readers.share());
        let target = self.target(&leg.segment, spot.position..end, size);
        let range = self.range_of(&target);
        let held = reader.held.contains_key(&Spot {
            position: range.start,
            ..spot
        });
        if !held && reader.held_bytes + cost(&range) > allowance {
            return Step::Needless;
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
                Target::New(segment.clone(), wanted.start..wanted.start + length)
            }
        }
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
                if self.chunks.downloading().len() >= most || !self.make_room(cost(&range), demand)
                {
                    return Step::Blocked;
                }
                self.network.hedging.earn();
                self.watch_from(self.now);
                self.chunks
                    .start(segment, range.clone(), !demand, self.now, &mut self.actions)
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

    /// Unpins until `bytes` more fit. Idle readers give way to anyone. To a demand, so does the far
    /// end of the largest window, and last the chunk that a parked reader stopped in. The chunk that
    /// an active stream is on never does, so every stream gets on.
    pub(super) fn make_room(&mut self, bytes: u64, demand: bool) -> bool {
        while self.chunks.pinned() + bytes > self.limit {
            let victim = match self.readers.idle_holder() {
                Some(id) => self
                    .readers
                    .get(id)
                    .and_then(|r| Some((id, *r.held.keys().next_back()?))),
                None if demand => self.least_needed(),
                None => None,
            };
            let Some((id, spot)) = victim else {
                return false;
            };
            self.release(id, spot);
        }
        true
    }

    fn least_needed(&self) -> Option<(ReaderId, Spot)> {
        let candidates = self.readers.iter().filter_map(|(id, reader)| {
            let current = reader.current(&self.chunks);
            let spare = reader
                .held
                .iter()
                .rfind(|(_, chunk)| Some(**chunk) != current);
            let parked = reader
                .held
                .first_key_value()
                .filter(|_| reader.end.is_none());
            let (spot, _) = spare.or(parked)?;
            Some(((spare.is_some(), reader.held_bytes), id, *spot))
        });
        candidates.max().map(|(_, id, spot)| (id, spot))
    }

    /// Takes one chunk from a reader. If it is ahead of the reader, it will be planned again.
    pub(super) fn release(&mut self, id: ReaderId, spot: Spot) {
        let Some(reader) = self.readers.get_mut(id) else {
            return;
        };
        if let Some(chunk) = reader.held.remove(&spot) {
            reader.held_bytes -= self.chunks.get(chunk).map_or(0, |chunk| chunk.cost());
            let end = self.chunks.get(chunk).map_or(0, |chunk| chunk.range.end);
            if (Spot {
                position: end,
                ..spot
            }) > reader.spot()
            {
                reader.frontier = reader.frontier.min(spot);
            }
            self.chunks.release(chunk, (id, spot), &mut self.actions);
        }
    }

    /// Takes from a reader all that it holds from `spot` on.
    pub(super) fn release_from(&mut self, id: ReaderId, spot: Spot) {
        let Some(reader) = self.readers.get_mut(id) else {
            return;
        };
        reader.replan_from(spot);
        let spots: Vec<_> = reader.held.range(spot..).map(|(spot, _)| *spot).collect();
        spots.into_iter().for_each(|spot| self.release(id, spot));
    }

    /// Takes from a reader the chunks that it has passed. Returns whether there were any.
    pub(super) fn release_passed(&mut self, id: ReaderId) -> bool {
        let mut any = false;
        while let Some(reader) = self.readers.get(id)
            && let Some((&spot, &chunk)) = reader.held.first_key_value()
            && let Some(chunk) = self.chunks.get(chunk)
            // For a reader that is over its share, the cache must do for a step back.
            && let kept = if reader.held_bytes <= self.readers.share() { reader.step_back } else { 0 }
            && (Spot {
                position: chunk.range.end.saturating_add(kept),
                ..spot
            }) <= reader.spot()
        {
            self.release(id, spot);
            any = true;
        }
        any
    }
}
