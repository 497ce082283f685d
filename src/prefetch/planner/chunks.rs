//! The chunks that exist, who holds them, and what they cost.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use ::metrics::counter;

use super::route::Spot;
use super::{Action, ReaderId, Time};
use crate::metrics;
use crate::prefetch::PrefetchStats;
use crate::storage::{RemoteLogSegmentMetadata, SegmentKey};

/// The memory for a chunk's bookkeeping, so that a flood of tiny ones cannot outgrow the budget.
const MIN_COST: u64 = 1 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::prefetch) struct ChunkId(u64);

/// One of the requests that have tried to fill a chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::prefetch) struct RequestId {
    pub(in crate::prefetch) chunk: ChunkId,
    serial: u64,
}

pub(super) struct Request {
    pub(super) id: RequestId,
    pub(super) started: Time,
    /// The position that its bytes have reached.
    pub(super) position: u64,
    /// When its first piece came, and the position that this reached.
    pub(super) first: Option<(Time, u64)>,
    pub(super) last_arrival: Time,
}

impl Request {
    fn new(id: RequestId, position: u64, now: Time) -> Self {
        Self {
            id,
            started: now,
            position,
            first: None,
            last_arrival: now,
        }
    }
}

pub(super) struct Chunk {
    pub(super) segment: RemoteLogSegmentMetadata,
    pub(super) range: Range<u64>,
    /// The position up to which bytes have arrived.
    pub(super) filled: u64,
    /// The furthest position that any reader has reached.
    used: u64,
    /// Whether it was started before any reader needed it.
    pub(super) prefetched: bool,
    pub(super) started: Time,
    /// Memory for decoding, on top of its cost, until it is complete.
    pub(super) scratch: u64,
    /// Invariant: empty only if the chunk is complete.
    pub(super) holders: Vec<(ReaderId, Spot)>,
    /// The requests in flight: the original and perhaps its hedge. Invariant: empty exactly when it
    /// is complete.
    pub(super) requests: Vec<Request>,
}

impl Chunk {
    pub(super) fn is_complete(&self) -> bool {
        self.filled == self.range.end
    }

    pub(super) fn cost(&self) -> u64 {
        cost(&self.range)
    }
}

pub(super) fn cost(range: &Range<u64>) -> u64 {
    (range.end - range.start).max(MIN_COST)
}

/// What is at a position of a segment.
pub(super) enum Found {
    Chunk(ChunkId),
    /// Nothing, up to this position.
    Gap(u64),
}

/// Invariant: the chunks of a segment do not overlap.
#[derive(Default)]
pub(super) struct Chunks {
    by_id: HashMap<ChunkId, Chunk>,
    by_start: BTreeMap<(SegmentKey, u64), ChunkId>,
    downloading: BTreeSet<ChunkId>,
    /// This includes `scratch`.
    pinned: u64,
    scratch: u64,
    cached: u64,
    /// Bytes that chunks still lack.
    in_flight: u64,
    serial: u64,
    totals: PrefetchStats,
}

impl Chunks {
    pub(super) fn get(&self, id: ChunkId) -> Option<&Chunk> {
        self.by_id.get(&id)
    }

    pub(super) fn get_mut(&mut self, id: ChunkId) -> Option<&mut Chunk> {
        self.by_id.get_mut(&id)
    }

    pub(super) fn pinned(&self) -> u64 {
        self.pinned
    }

    pub(super) fn scratch(&self) -> u64 {
        self.scratch
    }

    pub(super) fn cached(&self) -> u64 {
        self.cached
    }

    pub(super) fn in_flight(&self) -> u64 {
        self.in_flight
    }

    #[cfg(test)]
    pub(super) fn iter(&self) -> impl Iterator<Item = (ChunkId, &Chunk)> {
        self.by_start.values().map(|id| (*id, &self.by_id[id]))
    }

    pub(super) fn totals(&self) -> PrefetchStats {
        self.totals
    }

    /// The chunks with requests in flight, oldest first.
    pub(super) fn downloading(&self) -> &BTreeSet<ChunkId> {
        &self.downloading
    }

    pub(super) fn find(&self, segment: &RemoteLogSegmentMetadata, position: u64) -> Found {
        let key = segment.key();
        let before = self.by_start.range((key, 0)..=(key, position)).next_back();
        let covers = |id: &ChunkId| self.get(*id).is_some_and(|c| position < c.range.end);
        if let Some((_, id)) = before.filter(|(_, id)| covers(id)) {
            return Found::Chunk(*id);
        }
        let after = self
            .by_start
            .range((key, position)..=(key, u64::MAX))
            .next();
        Found::Gap(after.map_or(segment.size(), |((_, start), _)| *start))
    }

    /// Where the gap begins that `position` is in.
    pub(super) fn gap_start(&self, segment: &RemoteLogSegmentMetadata, position: u64) -> u64 {
        let key = segment.key();
        let before = self.by_start.range((key, 0)..=(key, position)).next_back();
        before
            .and_then(|(_, id)| self.get(*id))
            .map_or(0, |chunk| chunk.range.end)
    }

    pub(super) fn of_segment(&self, key: SegmentKey) -> Vec<ChunkId> {
        let chunks = self.by_start.range((key, 0)..=(key, u64::MAX));
        chunks.map(|(_, id)| *id).collect()
    }

    /// Starts a chunk in a gap. The caller must then `hold` it.
    pub(super) fn start(
        &mut self,
        segment: RemoteLogSegmentMetadata,
        range: Range<u64>,
        scratch: u64,
        prefetched: bool,
        now: Time,
        actions: &mut Vec<Action>,
    ) -> ChunkId {
        self.serial += 1;
        let id = ChunkId(self.serial);
        self.by_start.insert((segment.key(), range.start), id);
        self.downloading.insert(id);
        self.pinned += cost(&range) + scratch;
        self.scratch += scratch;
        self.in_flight += range.end - range.start;
        let chunk = Chunk {
            segment,
            filled: range.start,
            used: range.start,
            range,
            prefetched,
            started: now,
            scratch,
            holders: Vec::new(),
            requests: Vec::new(),
        };
        self.by_id.insert(id, chunk);
        self.request(id, now, actions);
        id
    }

    /// Sends a request for what a chunk still lacks.
    pub(super) fn request(&mut self, id: ChunkId, now: Time, actions: &mut Vec<Action>) {
        let Some(chunk) = self.by_id.get_mut(&id) else {
            return;
        };
        self.serial += 1;
        self.totals.requests += 1;
        if !chunk.requests.is_empty() {
            self.totals.hedges += 1;
            counter!(metrics::HEDGES, "what" => "data").increment(1);
        }
        let serial = self.serial;
        let request = RequestId { chunk: id, serial };
        chunk
            .requests
            .push(Request::new(request, chunk.filled, now));
        actions.push(Action::Start {
            request,
            segment: chunk.segment.clone(),
            range: chunk.filled..chunk.range.end,
        });
    }

    /// Notes that a chunk grew by `bytes`.
    pub(super) fn arrived(&mut self, id: ChunkId, bytes: u64) {
        let Some(chunk) = self.by_id.get(&id) else {
            return;
        };
        self.in_flight -= bytes;
        if chunk.prefetched {
            self.totals.bytes_prefetched += bytes;
            counter!(metrics::PREFETCHED_BYTES).increment(bytes);
        }
        if chunk.is_complete() {
            self.end_download(id);
        }
    }

    fn end_download(&mut self, id: ChunkId) {
        self.downloading.remove(&id);
        let scratch = self
            .by_id
            .get_mut(&id)
            .map_or(0, |chunk| std::mem::take(&mut chunk.scratch));
        self.pinned -= scratch;
        self.scratch -= scratch;
    }

    /// Notes that a reader has reached `position` in a chunk.
    pub(super) fn used(&mut self, id: ChunkId, position: u64) {
        if let Some(chunk) = self
            .by_id
            .get_mut(&id)
            .filter(|c| c.prefetched && c.used < position)
        {
            self.totals.bytes_used += position - chunk.used;
            counter!(metrics::USED_BYTES).increment(position - chunk.used);
            chunk.used = position;
        }
    }

    pub(super) fn hold(
        &mut self,
        id: ChunkId,
        holder: (ReaderId, Spot),
        actions: &mut Vec<Action>,
    ) {
        let Some(chunk) = self.by_id.get_mut(&id) else {
            return;
        };
        if chunk.holders.is_empty() && chunk.is_complete() {
            self.cached -= chunk.cost();
            self.pinned += chunk.cost();
            actions.push(Action::Pin(id));
        }
        chunk.holders.push(holder);
    }

    pub(super) fn release(
        &mut self,
        id: ChunkId,
        holder: (ReaderId, Spot),
        actions: &mut Vec<Action>,
    ) {
        let Some(chunk) = self.by_id.get_mut(&id) else {
            return;
        };
        chunk.holders.retain(|other| *other != holder);
        if !chunk.holders.is_empty() {
            return;
        }
        let bytes = chunk.cost();
        self.pinned -= bytes;
        self.cached += bytes;
        if chunk.is_complete() {
            actions.push(Action::Unpin { chunk: id, bytes })
        } else {
            self.remove(id, actions)
        }
    }

    /// Leaves to the cache what is below `at` of a chunk that has one holder, and has arrived that far.
    pub(super) fn split(
        &mut self,
        id: ChunkId,
        at: u64,
        actions: &mut Vec<Action>,
    ) -> Option<ChunkId> {
        let chunk = self.by_id.get_mut(&id)?;
        self.serial += 1;
        let front_id = ChunkId(self.serial);
        let key = chunk.segment.key();
        let front = Chunk {
            segment: chunk.segment.clone(),
            range: chunk.range.start..at,
            filled: at,
            used: chunk.used.min(at),
            scratch: 0,
            holders: Vec::new(),
            requests: Vec::new(),
            ..*chunk
        };
        self.pinned -= chunk.cost();
        (chunk.range.start, chunk.used) = (at, chunk.used.max(at));
        chunk
            .holders
            .iter_mut()
            .for_each(|(_, spot)| spot.position = at);
        self.pinned += chunk.cost();
        self.cached += front.cost();
        self.by_start.insert((key, front.range.start), front_id);
        self.by_start.insert((key, at), id);
        actions.push(Action::Split {
            chunk: id,
            at,
            front: front_id,
        });
        actions.push(Action::Unpin {
            chunk: front_id,
            bytes: front.cost(),
        });
        self.by_id.insert(front_id, front);
        Some(front_id)
    }

    /// Drops a chunk that nobody holds.
    pub(super) fn remove(&mut self, id: ChunkId, actions: &mut Vec<Action>) {
        self.end_download(id);
        let Some(chunk) = self.by_id.remove(&id) else {
            return;
        };
        self.by_start
            .remove(&(chunk.segment.key(), chunk.range.start));
        self.cached -= chunk.cost();
        self.in_flight -= chunk.range.end - chunk.filled;
        if chunk.prefetched && chunk.used < chunk.filled {
            self.totals.bytes_wasted += chunk.filled - chunk.used;
            counter!(metrics::WASTED_BYTES).increment(chunk.filled - chunk.used);
        }
        actions.extend(
            chunk
                .requests
                .iter()
                .map(|request| Action::Cancel(request.id)),
        );
        actions.push(Action::Free(id));
    }
}
