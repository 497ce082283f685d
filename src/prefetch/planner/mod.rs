//! Decides what to download, keep and give up. It has no I/O and no clock: reads, arrivals and the time go in, and
//! [`Action`]s come out.
//!
//! A *chunk* is a byte range of a segment and the download that fills it. A *reader* is a run of fetches, each of which
//! starts about where the last one stopped. It holds the chunks from its position to its *frontier*, along a *route* of
//! segments. A held chunk is *pinned*: it counts against the budget from when it is started until it is read. Then it is
//! left to the cache.
//!
//! # The algorithm
//!
//! Every byte has a *deadline*: when its reader is expected to want it, by that reader's [rhythm]. It is now if the
//! reader waits, and it recedes while the reader is more silent than usual.
//!
//! 1. **Fetch the earliest deadline first.** Readers that wait come before all others. The rest are served up to a
//!    *horizon* of half a second or their next fetch, and to no more than 16 times what they have read. One with more
//!    than an equal share of the budget goes last.
//! 2. **Evict the latest deadline first**, and for a prefetch only if it is far later than that one's own. The chunk that
//!    a stream is in stays until that has been silent for a second, so every stream makes progress. When waiting readers have had to evict, or
//!    have found the cache too small, prefetches leave a *reserve* free for a while.
//! 3. **One [congestion window](link) is the only meaning of "full".** No prefetch starts while that many bytes are in
//!    flight. It follows the link's rate, and is cut when bytes queue or the store throttles. While it is in use, what is
//!    due beyond the horizon waits.
//! 4. **A request is the largest that fits its slack**, so that one connection keeps ahead of the reader even after a
//!    late first byte. Beyond 1 MiB or a fetch, it is no larger than twice what the reader has read, than its share of the
//!    budget, or than a part of the window. A request that will miss its deadline is raced by a second one, a *hedge*, from one token bucket.
//!
//! The first two are the rules of Cao, Felten, Karlin and Li (1995). Readers of many partitions fall out of step by
//! themselves: each takes a large request in its turn, while the others are partway through theirs.
//!
//! A failed prefetch is dropped, and the reader asks again when it gets there. `prefetch::simulation` scores all this
//! against an oracle.

mod chunks;
mod holdings;
mod link;
mod network;
mod reader;
mod readers;
mod rhythm;
mod route;
mod schedule;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Weak;
use std::time::Duration;

use self::chunks::Chunks;
pub(super) use self::chunks::{ChunkId, RequestId};
use self::holdings::Holdings;
use self::link::Link;
use self::network::Network;
use self::readers::{EXPIRY, Readers};
use super::PrefetchStats;
use crate::storage::{RemoteLogSegmentMetadata, SegmentKey, Successor, Successors};
use crate::{Error, Result};

/// Time since the prefetcher was made.
pub(super) type Time = Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct ReaderId(u64);

/// How long bytes may be in flight, and how often rates and deadlines are looked at again. It is half of Kafka's
/// deadline for a fetch, so that a request which shares a full link is still in time.
const PERIOD: Duration = Duration::from_millis(250);

/// The request for a reader that has no slack. On S3 its transfer takes about half as long as its first byte.
const USUAL_REQUEST: u64 = 1 << 20;

/// A reader that has waited this long on a prefetch that fails gets the error, and does not retry.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) enum Action {
    /// Download `range`, and report each arrival or the failure.
    Start {
        request: RequestId,
        segment: RemoteLogSegmentMetadata,
        range: Range<u64>,
    },
    Cancel(RequestId),
    /// The chunk's bytes below `at` are now those of `front`.
    Split {
        chunk: ChunkId,
        at: u64,
        front: ChunkId,
    },
    /// Nobody holds the chunk: the cache may evict it.
    Unpin {
        chunk: ChunkId,
        bytes: u64,
    },
    /// A cached chunk is held again.
    Pin(ChunkId),
    /// Drop the chunk's bytes.
    Free(ChunkId),
    /// The reader has bytes or an error to take.
    Wake(ReaderId),
    /// Load a segment's manifest, and perhaps its indexes.
    Warm {
        segment: RemoteLogSegmentMetadata,
        indexes: bool,
    },
    /// Ask what follows `after`, and report it. If the answer is not `hint`, report `hint`.
    Resolve {
        reader: ReaderId,
        successors: Weak<dyn Successors>,
        after: RemoteLogSegmentMetadata,
        hint: Option<RemoteLogSegmentMetadata>,
    },
}

/// A call to fetch a segment.
pub(super) struct Fetch<'a> {
    pub(super) segment: &'a RemoteLogSegmentMetadata,
    pub(super) hint: Option<&'a RemoteLogSegmentMetadata>,
    /// Weak, because it may own the prefetcher, and a reader outlives its stream.
    pub(super) successors: Option<Weak<dyn Successors>>,
    pub(super) range: Range<u64>,
    /// Whether the caller named an end, and so means to read that far.
    pub(super) bounded: bool,
}

/// Where in a log a stream begins.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Place {
    /// Where no known reader was.
    Seek,
    /// Where a reader left off, in the same segment.
    Inside,
    /// At the start of the segment that a reader was heading for.
    Border,
}

/// What a stream gets when it asks for more.
#[derive(Debug)]
pub(super) enum Next {
    /// It may take the start of this range, and must report how much it took.
    Bytes(ChunkId, Range<u64>),
    Wait,
    Failed(Error),
}

type UnitOf = Box<dyn Fn(&RemoteLogSegmentMetadata) -> Option<u64> + Send>;

pub(super) struct Planner {
    /// Whether readers hold chunks past the end of a segment.
    across: bool,
    /// Invariant: `chunks.pinned() <= limit`.
    limit: u64,
    /// The part of that which prefetches leave free.
    reserve: u64,
    max_downloads: usize,
    /// The size of the units in which a segment must be read, if it must.
    unit_of: UnitOf,
    chunks: Chunks,
    readers: Readers,
    network: Network,
    link: Link,
    /// Readers that wait for a chunk that has not been started, in the order they asked.
    demand: VecDeque<ReaderId>,
    /// Segments whose indexes the host has lately asked for.
    indexed: HashMap<SegmentKey, Time>,
    /// Segments whose manifests are being loaded.
    warming: HashSet<SegmentKey>,
    now: Time,
    last_arrival: Time,
    sweep_at: Option<Time>,
    hedge_at: Option<Time>,
    actions: Vec<Action>,
}

impl Planner {
    /// Aligns its requests to the units that `unit_of` gives.
    pub(super) fn with_units(self, unit_of: UnitOf) -> Self {
        Self { unit_of, ..self }
    }

    /// The pinned bytes that are set aside for decoding.
    pub(super) fn scratch(&self) -> u64 {
        self.chunks.scratch()
    }

    pub(super) fn new(budget: u64, across: bool) -> Self {
        Self {
            across,
            limit: budget,
            reserve: 0,
            // Each connection can hold 400 KiB of buffers, which should be a small part of the budget. But a small
            // budget still gets enough to spend it on usual requests.
            max_downloads: 32 + (budget / (8 * USUAL_REQUEST) * 3) as usize,
            unit_of: Box::new(|_| None),
            chunks: Chunks::default(),
            readers: Readers::default(),
            network: Network::default(),
            link: Link::new(&Network::default()),
            demand: VecDeque::new(),
            indexed: HashMap::new(),
            warming: HashSet::new(),
            now: Time::ZERO,
            last_arrival: Time::ZERO,
            sweep_at: None,
            hedge_at: None,
            actions: Vec::new(),
        }
    }

    /// Sets the time and the store's throttled share, for the events that follow.
    pub(super) fn observe(&mut self, now: Time, throttling: f64) {
        self.link
            .pass(now.saturating_sub(self.now), self.chunks.in_flight());
        self.now = self.now.max(now);
        self.link.throttling = throttling;
    }

    /// What the events so far have decided.
    pub(super) fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// When [`tick`](Self::tick) is next due.
    pub(super) fn next_tick(&self) -> Option<Time> {
        self.sweep_at.into_iter().chain(self.hedge_at).min()
    }

    pub(super) fn stats(&self) -> PrefetchStats {
        PrefetchStats {
            bytes_held: self.chunks.pinned() + self.chunks.cached(),
            bytes_pinned: self.chunks.pinned(),
            readers: self.readers.len(),
            ..self.chunks.totals()
        }
    }

    /// A stream opens. Its range must not be empty.
    pub(super) fn open(&mut self, fetch: &Fetch<'_>) -> Result<(ReaderId, Place)> {
        for id in self.readers.overflow() {
            self.retire(id);
        }
        let (id, place) = self.readers.open(fetch, self.now)?;
        if let Some(reader) = self.readers.get_mut(id) {
            let used = self.indexed.contains_key(&fetch.segment.key());
            match place {
                Place::Border => reader.route.want_indexes(used),
                // The host may have had the indexes cached, so prefetch them anyway unless readers
                // are queued.
                Place::Seek => reader.route.want_indexes(used || self.demand.is_empty()),
                Place::Inside => {}
            }
            if let Some(cut) = reader.route.apply_hint(fetch) {
                self.holdings().release_from(id, cut);
            }
        }
        self.holdings().release_passed(id);
        self.sweep_at.get_or_insert(self.now + PERIOD);
        // The chunk at the reader's position comes before any prefetch.
        self.claim(id);
        self.top_up(id);
        Ok((id, place))
    }

    /// A stream asks for more. It must not have reached its end.
    pub(super) fn next(&mut self, id: ReaderId) -> Next {
        if let Some(reader) = self.readers.get_mut(id) {
            reader.polled(self.network.late(), self.now);
        }
        self.claim(id);
        let Some(reader) = self.readers.get_mut(id) else {
            return Next::Failed(crate::task::stopped());
        };
        if let Some(error) = reader.failure.take() {
            return Next::Failed(error);
        }
        if let Some((chunk, end)) = reader.available(&self.chunks) {
            return Next::Bytes(chunk, reader.position..end);
        }
        reader.waiting_since.get_or_insert(self.now);
        if !std::mem::replace(&mut reader.is_starved, true) {
            self.top_up(id);
        }
        Next::Wait
    }

    /// A stream took `bytes` of what [`next`](Self::next) offered from `chunk`.
    pub(super) fn consumed(&mut self, id: ReaderId, chunk: ChunkId, bytes: u64) {
        let Some(reader) = self.readers.get_mut(id) else {
            return;
        };
        reader.advance(bytes, self.now);
        self.chunks.used(chunk, reader.position);
        if self.holdings().release_passed(id) || !self.readers.rank(id).is_active {
            self.top_up(id);
        }
    }

    /// A stream ended or was dropped. Its reader stays, in case the next fetch continues it.
    pub(super) fn close(&mut self, id: ReaderId) {
        self.readers.close(id, self.now);
        if let Some(twin) = self.readers.twin(id) {
            self.retire(twin);
        }
        self.park(id);
        self.top_up(id);
    }

    /// `bytes` more came for a request. Returns the position from which they are new, if any are.
    pub(super) fn arrived(&mut self, request: RequestId, bytes: u64) -> Option<u64> {
        let chunk = self.chunks.get_mut(request.chunk)?;
        self.last_arrival = self.now;
        let filled = chunk.filled;
        let cancelled = self.network.arrived(chunk, request, bytes, self.now);
        let grew = chunk.filled - filled;
        let complete = chunk.is_complete();
        let holders = chunk.holders.clone();
        self.actions.extend(cancelled.map(Action::Cancel));
        self.chunks.arrived(request.chunk, grew);
        let was_limited = self.chunks.in_flight() + grew >= self.link.window();
        self.link.arrived(bytes, &self.network);
        for (id, _) in holders {
            self.end_wait(id);
        }
        if complete || cancelled.is_some() || was_limited {
            self.schedule();
        }
        (grew > 0).then_some(filled)
    }

    /// A request failed, after whatever retries the storage makes.
    pub(super) fn failed(&mut self, request: RequestId, error: &Error) {
        let Some(chunk) = self.chunks.get_mut(request.chunk) else {
            return;
        };
        chunk.requests.retain(|other| other.id != request);
        if chunk.requests.is_empty() && !chunk.is_complete() {
            let now = self.now;
            let prefetched = chunk.prefetched;
            let age = self.now - chunk.started;
            // A failed prefetch is hidden, and the reader retries with a request of its own. But a
            // reader that has already waited long on it gets the error, or it would wait out the
            // deadline twice.
            let waited_out =
                |since: Time| error.is_retryable() && now - since >= LONG_WAIT.max(age / 2);
            let is_own = |since: Time| !prefetched || waited_out(since);
            for (id, _) in chunk.holders.clone() {
                if let Some(reader) = self.readers.get_mut(id)
                    && reader.current(&self.chunks) == Some(request.chunk)
                    && reader.waiting_since.is_some_and(is_own)
                {
                    reader.failure = Some(error.clone());
                }
            }
            // If the store sent nothing at all meanwhile, queued readers would fail too, so fail
            // them now.
            if now - self.last_arrival >= age {
                for id in self.demand.clone() {
                    let reader = self.readers.get_mut(id);
                    if let Some(reader) = reader.filter(|r| r.waiting_since.is_some_and(waited_out))
                    {
                        reader.failure = Some(error.clone());
                        self.wake(id);
                    }
                }
            }
            self.abandon(request.chunk);
        }
        self.schedule();
    }

    /// The answer to an [`Action::Resolve`].
    pub(super) fn resolved(&mut self, id: ReaderId, after: SegmentKey, next: Option<Successor>) {
        if let Some(reader) = self.readers.get_mut(id) {
            reader.route.resolved(after, next, self.now);
            self.readers.reindex(id);
            self.top_up(id);
        }
    }

    /// The cache evicted a chunk.
    pub(super) fn evicted(&mut self, id: ChunkId) {
        if self
            .chunks
            .get(id)
            .is_some_and(|chunk| chunk.holders.is_empty())
        {
            self.chunks.remove(id, &mut self.actions);
        }
    }

    /// Drops every chunk of a segment.
    pub(super) fn forget(&mut self, segment: SegmentKey) {
        for chunk in self.chunks.of_segment(segment) {
            self.abandon(chunk);
        }
        self.schedule();
    }

    /// The host asked for an index of `segment`.
    pub(super) fn index_asked(&mut self, segment: SegmentKey) {
        self.indexed.insert(segment, self.now);
        self.sweep_at.get_or_insert(self.now + PERIOD);
    }

    /// Changes the bytes that chunks may pin. Returns false, and keeps the old limit, if the chunks that
    /// readers are on need more.
    pub(super) fn set_limit(&mut self, limit: u64) -> bool {
        let fits = self.make_room(self.limit.saturating_sub(limit), None);
        if fits {
            self.limit = limit;
            self.schedule();
        }
        fits
    }

    /// A segment's manifest is being loaded. Its bytes wait for that, and a hedge's would too.
    pub(super) fn warming(&mut self, segment: SegmentKey) {
        self.warming.insert(segment);
    }

    /// The manifest load has succeeded or failed.
    pub(super) fn warmed(&mut self, segment: SegmentKey) {
        self.warming.remove(&segment);
    }

    /// A request's first bytes waited this long for a manifest. Counting that as its latency would delay every hedge.
    pub(super) fn held_back(&mut self, id: RequestId, time: Duration) {
        let chunk = self.chunks.get_mut(id.chunk);
        let request = chunk.and_then(|chunk| chunk.requests.iter_mut().find(|r| r.id == id));
        if let Some(request) = request {
            request.started = (request.started + time).min(self.now);
            request.last_arrival = self.now;
        }
    }

    /// Hedges late requests, and lets the deadlines of silent readers recede.
    pub(super) fn tick(&mut self) {
        if self.hedge_at.is_some_and(|at| at <= self.now) {
            self.hedge();
        }
        if self.sweep_at.is_some_and(|at| at <= self.now) {
            for id in self.readers.ids() {
                self.review(id);
            }
            self.indexed.retain(|_, asked| self.now - *asked < EXPIRY);
            self.reserve -= self.reserve / 64;
            let busy = self.readers.len() > 0 || !self.indexed.is_empty();
            self.sweep_at = busy.then(|| self.now + PERIOD);
        }
        self.schedule();
    }

    /// Drops every reader and chunk, because the downloads' runtime is gone.
    pub(super) fn halt(&mut self) {
        for id in self.readers.ids() {
            self.retire(id);
            self.actions.push(Action::Wake(id));
        }
        self.warming.clear();
        (self.sweep_at, self.hedge_at) = (None, None);
    }

    fn holdings(&mut self) -> Holdings<'_> {
        Holdings {
            readers: &mut self.readers,
            chunks: &mut self.chunks,
            actions: &mut self.actions,
        }
    }

    fn end_wait(&mut self, id: ReaderId) {
        if self
            .readers
            .get_mut(id)
            .is_some_and(|reader| reader.end_wait(&self.chunks, self.now))
        {
            self.wake(id);
        }
    }

    fn wake(&mut self, id: ReaderId) {
        self.actions.push(Action::Wake(id));
    }

    /// Takes a chunk from its holders, which then stop short of it until they get there.
    fn abandon(&mut self, id: ChunkId) {
        let holders = self.chunks.get(id).map(|chunk| chunk.holders.clone());
        for (holder, spot) in holders.unwrap_or_default() {
            if let Some(reader) = self.readers.get_mut(holder) {
                reader.block_at(spot);
                if reader.waiting_since.is_some() {
                    self.wake(holder);
                }
            }
            self.holdings().release(holder, spot);
        }
        self.chunks.remove(id, &mut self.actions);
    }

    /// Applies the passing of time to a reader.
    fn review(&mut self, id: ReaderId) {
        if let Some(reader) = self
            .readers
            .get_mut(id)
            .filter(|reader| reader.end.is_none())
        {
            let silence = self.now - reader.last_active;
            if silence >= EXPIRY {
                return self.retire(id);
            }
            // A repeat comes with the consumer's next round.
            if reader.keeps_fetch && silence >= 2 * PERIOD.max(reader.gap) {
                reader.keeps_fetch = false;
                self.park(id);
            }
        }
        self.rank(id, true);
    }

    fn retire(&mut self, id: ReaderId) {
        self.holdings().release_from(id, route::Spot::default());
        self.readers.remove(id);
    }
}
