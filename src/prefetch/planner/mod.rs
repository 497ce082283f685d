//! Decides what to download, keep and give up. It has no I/O and no clock: reads, arrivals and the
//! time go in, and [`Action`]s come out.
//!
//! A *chunk* is a byte range of a segment and the one download that fills it. A *reader* holds the
//! chunks from its position to its frontier, along a *route* of segments. A chunk that any reader
//! holds is *pinned* and counts whole against the budget from the moment it is started; one that
//! none holds is cancelled or, if complete, left to the cache.

mod chunks;
mod hedge;
mod link;
mod network;
mod reader;
mod readers;
mod reclaim;
mod route;
mod schedule;
#[cfg(test)]
mod tests;
mod window;

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::ops::Range;
use std::sync::Weak;
use std::time::Duration;

use self::chunks::Chunks;
pub(super) use self::chunks::{ChunkId, RequestId};
use self::link::Link;
use self::network::Network;
use self::reader::Priority;
use self::readers::Readers;
use super::PrefetchStats;
use crate::storage::{RemoteLogSegmentMetadata, SegmentKey, Successor, Successors};
use crate::{Error, Result};

/// Time since the prefetcher was made.
pub(super) type Time = Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct ReaderId(u64);

/// How often readers are checked for idleness.
const SWEEP: Duration = Duration::from_millis(250);

/// Kafka asks for a segment's indexes just before its data, so this need not be remembered long.
const INDEX_MEMORY: Duration = Duration::from_secs(10);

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
    /// Whether windows run on past the end of a segment.
    across: bool,
    /// Invariant: `chunks.pinned() <= limit`.
    limit: u64,
    max_downloads: usize,
    /// The size of the units in which a segment must be read, if it must.
    unit_of: UnitOf,
    chunks: Chunks,
    readers: Readers,
    network: Network,
    link: Link,
    /// Readers that wait for a chunk that has not been started, in the order they asked.
    demand: VecDeque<ReaderId>,
    /// Readers whose windows may have room, served a chunk at a time, the most urgent first.
    prefetch_queue: BTreeSet<(Priority, ReaderId)>,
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
            max_downloads: schedule::max_downloads(budget),
            unit_of: Box::new(|_| None),
            chunks: Chunks::default(),
            readers: Readers::default(),
            network: Network::default(),
            link: Link::default(),
            demand: VecDeque::new(),
            prefetch_queue: BTreeSet::new(),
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
        self.network.throttling = throttling;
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
                self.release_from(id, cut);
            }
        }
        self.release_passed(id);
        self.readers.rebalance(self.limit);
        self.sweep_at.get_or_insert(self.now + SWEEP);
        // The chunk at the reader's position comes before any prefetch.
        self.claim(id);
        self.top_up(id);
        Ok((id, place))
    }

    /// A stream asks for more. It must not have reached its end.
    pub(super) fn next(&mut self, id: ReaderId) -> Next {
        self.readers.touch(id, self.now);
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
        if reader.window.stalled() {
            self.readers.rebalance(self.limit);
            self.top_up(id);
        }
        Next::Wait
    }

    /// A stream took `bytes` of what [`next`](Self::next) offered from `chunk`.
    pub(super) fn consumed(&mut self, id: ReaderId, chunk: ChunkId, bytes: u64) {
        let Some(reader) = self.readers.get_mut(id) else {
            return;
        };
        reader.advance(bytes);
        self.chunks.used(chunk, reader.position);
        let resized = reader
            .window
            .consumed(bytes, self.now, &self.network, self.limit);
        if self.release_passed(id) || resized {
            self.readers.rebalance(self.limit);
            self.top_up(id);
        }
    }

    /// A stream ended or was dropped. Its reader stays, in case the next fetch continues it.
    pub(super) fn close(&mut self, id: ReaderId) {
        self.readers.close(id, self.now);
        self.release_mostly_read(id);
        self.top_up(id);
    }

    /// `bytes` more came for a request. Returns the position from which they are new, if any are.
    pub(super) fn arrived(&mut self, request: RequestId, bytes: u64) -> Option<u64> {
        let chunk = self.chunks.get_mut(request.chunk)?;
        self.last_arrival = self.now;
        let filled = chunk.filled;
        let cancelled = self.network.arrived(chunk, request, bytes, self.now);
        let (grew, complete) = (chunk.filled - filled, chunk.is_complete());
        let holders = chunk.holders.clone();
        self.actions.extend(cancelled.map(Action::Cancel));
        self.chunks.arrived(request.chunk, grew);
        let was_limited = self.chunks.in_flight() + grew >= self.link.limit();
        self.link.arrived(bytes);
        for (id, _) in holders {
            if complete {
                self.release_mostly_read(id);
            }
            let reader = self.readers.get(id);
            if reader.is_some_and(|r| r.waiting_since.is_some() && !r.is_starved(&self.chunks)) {
                self.wake(id);
            }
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
            let (now, prefetched, age) = (self.now, chunk.prefetched, self.now - chunk.started);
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
        self.sweep_at.get_or_insert(self.now + SWEEP);
    }

    /// Changes the bytes that chunks may pin. Returns false, and changes nothing, if the chunks that
    /// readers are on need more.
    pub(super) fn set_limit(&mut self, limit: u64) -> bool {
        let fits = self.make_room(self.limit.saturating_sub(limit), true);
        if fits {
            self.limit = limit;
            self.schedule();
        }
        fits
    }

    /// Hedges late requests, and marks idle readers.
    pub(super) fn tick(&mut self) {
        if self.hedge_at.is_some_and(|at| at <= self.now) {
            self.hedge();
        }
        if self.sweep_at.is_some_and(|at| at <= self.now) {
            for id in self.readers.sweep(self.now, &self.chunks) {
                self.retire(id);
            }
            self.indexed
                .retain(|_, asked| self.now - *asked < INDEX_MEMORY);
            let busy = self.readers.len() > 0 || !self.indexed.is_empty();
            self.sweep_at = busy.then(|| self.now + SWEEP);
            self.readers.reshare(self.limit);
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

    fn wake(&mut self, id: ReaderId) {
        self.readers.touch(id, self.now);
        self.actions.push(Action::Wake(id));
    }

    /// Takes a chunk from its holders, whose windows then stop short of it until they get there.
    fn abandon(&mut self, id: ChunkId) {
        let holders = self.chunks.get(id).map(|chunk| chunk.holders.clone());
        for (holder, spot) in holders.unwrap_or_default() {
            if let Some(reader) = self.readers.get_mut(holder) {
                reader.block_at(spot);
                if reader.waiting_since.is_some() {
                    self.wake(holder);
                }
            }
            self.release(holder, spot);
        }
        self.chunks.remove(id, &mut self.actions);
    }

    fn retire(&mut self, id: ReaderId) {
        self.release_from(id, route::Spot::default());
        if let Some(priority) = self.readers.remove(id).and_then(|reader| reader.queued) {
            self.prefetch_queue.remove(&(priority, id));
        }
    }
}
