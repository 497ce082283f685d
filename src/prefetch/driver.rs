//! Runs the planner on tokio: feeds it events and carries out its actions.
//!
//! All state is behind one lock, which is never held across an await, a copy of data or a spawn.
//! Tasks refer to the driver weakly, so they end when the last handle or stream is dropped.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use ::metrics::counter;
use bytes::{Buf, Bytes, BytesMut};
use futures::FutureExt;
use futures::future::{AbortHandle, Abortable, BoxFuture};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};
use tracing::Instrument;

use super::PrefetchStats;
use super::cache::{ChunkCache, Piece};
use super::download::{Receiver, drain};
use super::indexes::{IndexCache, WARMED};
use super::planner::{Action, Fetch, LONG_WAIT, Next, Place, Planner, ReaderId, RequestId, Time};
use super::pool::Pool;
use crate::flight::Load;
use crate::metrics::{self, GaugeShare};
use crate::storage::{
    IndexType, RemoteLogSegmentMetadata, RemoteStorageManager, SegmentKey, Successor, Successors,
    Version,
};
use crate::task::{Tasks, catch_panic};
use crate::{Error, ErrorKind, Result};

/// What the HTTP client's read buffer grows to on a busy connection.
const CONNECTION_BUFFER: u64 = 400 << 10;

pub(super) struct Driver {
    pub(super) storage: Arc<dyn RemoteStorageManager>,
    indexes: IndexCache,
    budget: u64,
    state: Mutex<DriverState>,
    /// Tells the timer that the next tick has moved closer.
    timer_moved: Arc<Notify>,
    tasks: Tasks,
    created: Instant,
}

struct DriverState {
    planner: Planner,
    cache: ChunkCache,
    index_bytes: u64,
    wakers: HashMap<ReaderId, Waker>,
    requests: HashMap<RequestId, AbortHandle>,
    /// The most requests that have been in flight at once.
    connections: u64,
    /// The runtime of the latest call made from one, since a stream may be dropped on any thread.
    runtime: Option<Handle>,
    /// A token that lives as long as the timer task, and the time that task next wakes.
    timer: (Weak<()>, Time),
    gauge: GaugeShare,
}

/// Work that must wait until the lock is released.
#[derive(Default)]
struct Deferred {
    wakers: Vec<Waker>,
    tasks: Vec<BoxFuture<'static, Result<()>>>,
}

impl Driver {
    pub(super) fn new(
        storage: Arc<dyn RemoteStorageManager>,
        budget: u64,
        across: bool,
    ) -> Arc<Self> {
        let own = storage.clone();
        let state = DriverState {
            planner: Planner::new(budget, across)
                .with_units(Box::new(move |segment| own.chunk_size(segment))),
            cache: ChunkCache::new(budget),
            index_bytes: 0,
            wakers: HashMap::new(),
            requests: HashMap::new(),
            connections: 0,
            runtime: None,
            timer: (Weak::new(), Time::ZERO),
            gauge: GaugeShare::new(metrics::HELD_BYTES),
        };
        Arc::new(Self {
            storage,
            indexes: IndexCache::new(budget),
            budget,
            state: Mutex::new(state),
            timer_moved: Arc::default(),
            tasks: Tasks::default(),
            created: Instant::now(),
        })
    }

    pub(super) fn stats(&self) -> PrefetchStats {
        let state = self.state.lock();
        let mut stats = state.planner.stats();
        stats.bytes_held += state.index_bytes;
        stats
    }

    pub(super) fn open(self: &Arc<Self>, fetch: &Fetch<'_>) -> Result<(ReaderId, Place)> {
        self.step(|state| state.planner.open(fetch))
    }

    pub(super) fn poll(
        self: &Arc<Self>,
        reader: ReaderId,
        waker: &Waker,
    ) -> Poll<Result<(Bytes, Option<Version>)>> {
        self.step(|state| match state.planner.next(reader) {
            Next::Bytes(chunk, range) => {
                let (piece, version) = state.cache.read(chunk, range).ok_or_else(|| {
                    Error::new(
                        ErrorKind::Internal,
                        "the prefetcher lost a chunk that it held",
                    )
                })?;
                state.planner.consumed(reader, chunk, piece.len() as u64);
                Poll::Ready(Ok((piece, version)))
            }
            Next::Wait => {
                state.wakers.insert(reader, waker.clone());
                Poll::Pending
            }
            Next::Failed(error) => Poll::Ready(Err(error)),
        })
    }

    pub(super) fn close(self: &Arc<Self>, reader: ReaderId) {
        self.step(|state| {
            state.wakers.remove(&reader);
            state.planner.close(reader);
        });
    }

    /// Gives the planner an event that returns nothing.
    pub(super) fn update_planner(self: &Arc<Self>, event: impl FnOnce(&mut Planner)) {
        self.step(|state| event(&mut state.planner));
    }

    pub(super) async fn fetch_index(
        self: &Arc<Self>,
        segment: &RemoteLogSegmentMetadata,
        index: IndexType,
    ) -> Result<Bytes> {
        self.update_planner(|planner| planner.index_asked(segment.key()));
        let cached = self.indexes.get(&(segment.key(), index));
        let result = if cached.is_some() { "hit" } else { "miss" };
        counter!(metrics::FETCHES, "what" => "index", "result" => result).increment(1);
        if let Some(bytes) = cached {
            return Ok(bytes);
        }
        let began = Instant::now();
        match self.load_index(segment, index) {
            Load::Started(own) => own.await,
            // The joined load may be a prefetch, whose failure a reader should not see.
            Load::Joined(other) => match other.await {
                Err(_) if began.elapsed() < LONG_WAIT => {
                    self.load_index(segment, index).flight().await
                }
                outcome => outcome,
            },
        }
    }

    pub(super) fn forget_indexes(self: &Arc<Self>, segment: SegmentKey) {
        self.indexes
            .forget(segment, |size| self.reserve_for_indexes(size));
    }

    fn load_index(
        self: &Arc<Self>,
        segment: &RemoteLogSegmentMetadata,
        index: IndexType,
    ) -> Load<Bytes> {
        let key = (segment.key(), index);
        let weak = Arc::downgrade(self);
        let keep = move |bytes: &Bytes| {
            if let Some(driver) = weak.upgrade() {
                driver
                    .indexes
                    .keep(key, bytes, |size| driver.reserve_for_indexes(size));
            }
        };
        self.indexes
            .load(self.storage.clone(), segment.clone(), index, keep)
    }

    /// Sets the part of the budget that indexes take. Returns false if readers cannot spare it.
    fn reserve_for_indexes(self: &Arc<Self>, bytes: u64) -> bool {
        self.step(|state| {
            let granted = state.planner.set_limit(self.budget.saturating_sub(bytes));
            if granted {
                state.index_bytes = bytes;
            }
            granted
        })
    }

    fn step<T>(self: &Arc<Self>, event: impl FnOnce(&mut DriverState) -> T) -> T {
        let now = self.created.elapsed();
        let throttling = self.storage.throttling();
        let mut deferred = Deferred::default();
        let mut state = self.state.lock();
        state.planner.observe(now, throttling);
        let outcome = event(&mut state);
        self.act(&mut state, &mut deferred);
        self.trim_cache(&mut state, &mut deferred);
        let held = state.planner.stats().bytes_held + state.index_bytes;
        state.gauge.set(held);
        self.set_timer(&mut state, &mut deferred);
        let mut runtime = None;
        if !deferred.tasks.is_empty() {
            state.runtime = Handle::try_current().ok().or(state.runtime.take());
            runtime.clone_from(&state.runtime);
        }
        drop(state);

        deferred.wakers.into_iter().for_each(Waker::wake);
        if let Some(_entered) = runtime.as_ref().map(Handle::enter) {
            deferred
                .tasks
                .into_iter()
                .for_each(|task| self.tasks.detach(task));
        }
        outcome
    }

    fn act(self: &Arc<Self>, state: &mut DriverState, deferred: &mut Deferred) {
        for action in state.planner.take_actions() {
            match action {
                Action::Start {
                    request,
                    segment,
                    range,
                } => {
                    let (abort, registration) = AbortHandle::new_pair();
                    state.requests.insert(request, abort);
                    // The span has no parent: a download serves all readers, and is started by
                    // whichever event made room for it.
                    let span = tracing::debug_span!(parent: None, "download", %segment, ?range);
                    let download = RunningRequest {
                        driver: Arc::downgrade(self),
                        request,
                    };
                    let download = download.run(self.storage.clone(), segment, range);
                    let download = Abortable::new(download.instrument(span), registration);
                    deferred.tasks.push(download.map(|_| Ok(())).boxed());
                }
                Action::Cancel(request) => state
                    .requests
                    .remove(&request)
                    .iter()
                    .for_each(AbortHandle::abort),
                Action::Split { chunk, at, front } => state.cache.split(chunk, at, front),
                Action::Unpin { chunk, bytes } => state.cache.unpin(chunk, bytes),
                Action::Pin(chunk) => state.cache.pin(chunk),
                Action::Free(chunk) => state.cache.free(chunk),
                Action::Wake(reader) => deferred.wakers.extend(state.wakers.remove(&reader)),
                Action::Warm { segment, indexes } => {
                    state.planner.warming(segment.key());
                    let task = warm(Arc::downgrade(self), segment, indexes);
                    deferred.tasks.push(task.boxed());
                }
                Action::Resolve {
                    reader,
                    successors,
                    after,
                    hint,
                } => {
                    let resolve = resolve(Arc::downgrade(self), reader, successors, after, hint);
                    deferred.tasks.push(resolve.boxed());
                }
            }
        }
    }

    /// Evicts unpinned chunks until everything fits in the budget. It also leaves room for
    /// connection buffers, which can only be estimated and stay allocated while a connection is
    /// idle.
    fn trim_cache(self: &Arc<Self>, state: &mut DriverState, deferred: &mut Deferred) {
        state.connections = state.connections.max(state.requests.len() as u64);
        let buffers = self.buffers(state);
        loop {
            let stats = state.planner.stats();
            let reserved = (stats.bytes_pinned + state.index_bytes + buffers).min(self.budget);
            if stats.bytes_held - stats.bytes_pinned <= self.budget - reserved {
                return;
            }
            let evicted = state.cache.make_room(reserved);
            if evicted.is_empty() {
                return;
            }
            evicted
                .into_iter()
                .for_each(|chunk| state.planner.evicted(chunk));
            self.act(state, deferred);
        }
    }

    fn buffers(&self, state: &DriverState) -> u64 {
        (state.connections * CONNECTION_BUFFER).min(self.budget / 4)
    }

    fn set_timer(self: &Arc<Self>, state: &mut DriverState, deferred: &mut Deferred) {
        let Some(due) = state.planner.next_tick() else {
            return;
        };
        if state.timer.0.strong_count() == 0 {
            let alive = Arc::new(());
            state.timer = (Arc::downgrade(&alive), due);
            deferred
                .tasks
                .push(run_timer(Arc::downgrade(self), self.timer_moved.clone(), alive).boxed());
        } else if due < state.timer.1 {
            state.timer.1 = due;
            self.timer_moved.notify_one();
        }
    }
}

/// Ticks the planner for as long as it has a tick due.
async fn run_timer(driver: Weak<Driver>, timer_moved: Arc<Notify>, _alive: Arc<()>) -> Result<()> {
    let tick = || {
        let driver = driver.upgrade()?;
        let due = driver.step(|state| {
            state.planner.tick();
            let due = state.planner.next_tick();
            match due {
                Some(due) => state.timer.1 = due,
                None => state.timer.0 = Weak::new(),
            }
            due
        });
        Some(driver.created + due?)
    };
    while let Some(due) = tick() {
        let _ = timeout_at(due, timer_moved.notified()).await;
    }
    Ok(())
}

/// Prepares the storage for a segment and, if `indexes` is set, loads its indexes concurrently.
async fn warm(weak: Weak<Driver>, segment: RemoteLogSegmentMetadata, indexes: bool) -> Result<()> {
    let Some(driver) = weak.upgrade() else {
        return Ok(());
    };
    if indexes && segment.plain_key().is_none() {
        for index in WARMED {
            if driver.indexes.lacks(&segment, index) {
                driver.load_index(&segment, index);
            }
        }
    }
    let storage = driver.storage.clone();
    drop(driver);
    let outcome = catch_panic(storage.prepare(&segment)).await;
    if let Some(driver) = weak.upgrade() {
        driver.update_planner(|planner| planner.warmed(segment.key()));
    }
    outcome
}

async fn resolve(
    driver: Weak<Driver>,
    reader: ReaderId,
    successors: Weak<dyn Successors>,
    after: RemoteLogSegmentMetadata,
    hint: Option<RemoteLogSegmentMetadata>,
) -> Result<()> {
    let answer = match successors.upgrade() {
        Some(successors) => catch_panic(successors.after(&after)).await,
        None => Ok(None),
    };
    let answer = answer.inspect_err(|error| tracing::debug!(%error, %after, "no successor"));
    let next = match (answer.ok().flatten(), hint) {
        (Some(next), Some(hint)) if next.segment().key() == hint.key() => Some(next),
        (_, Some(hint)) => Some(Successor::new(hint)),
        (next, None) => next,
    };
    if let Some(driver) = driver.upgrade() {
        driver.update_planner(|planner| planner.resolved(reader, after.key(), next));
    }
    Ok(())
}

/// One request.
struct RunningRequest {
    driver: Weak<Driver>,
    request: RequestId,
}

impl RunningRequest {
    async fn run(
        self,
        storage: Arc<dyn RemoteStorageManager>,
        segment: RemoteLogSegmentMetadata,
        range: Range<u64>,
    ) {
        let outcome = catch_panic(self.fetch(&*storage, &segment, range)).await;
        if let Some(driver) = self.driver.upgrade() {
            driver.step(|state| {
                state.requests.remove(&self.request);
                if let Err(error) = &outcome {
                    tracing::debug!(%error, "download failed");
                    state.planner.failed(self.request, error);
                }
            });
        }
    }

    async fn fetch(
        &self,
        storage: &dyn RemoteStorageManager,
        segment: &RemoteLogSegmentMetadata,
        range: Range<u64>,
    ) -> Result<()> {
        let body = storage
            .fetch_range(segment, range.start, Some(range.end - 1))
            .await?;
        if let Some(driver) = self.driver.upgrade() {
            driver.update_planner(|planner| planner.held_back(self.request, body.held_back));
        }
        drain(body, segment, range, self).await
    }
}

impl Receiver for RunningRequest {
    fn buffer(&self, bytes: u64) -> BytesMut {
        match self.driver.upgrade() {
            Some(driver) => driver.state.lock().cache.buffer(bytes),
            None => Pool::default().take(bytes),
        }
    }

    fn receive(&self, mut piece: Piece) {
        let Some(driver) = self.driver.upgrade() else {
            return;
        };
        driver.step(|state| {
            if let Some(new) = state
                .planner
                .arrived(self.request, piece.bytes.len() as u64)
            {
                piece.bytes.advance((new - piece.position) as usize);
                piece.position = new;
                let buffers = driver.buffers(state) + state.planner.scratch();
                state.cache.append(self.request.chunk, piece, buffers);
            }
        });
    }
}

impl Drop for RunningRequest {
    /// A request that is still wanted is dropped only by a runtime that shuts down. Streams that are
    /// polled from elsewhere must then fail and not hang.
    fn drop(&mut self) {
        let driver = self.driver.upgrade();
        if let Some(driver) = driver.filter(|d| d.state.lock().requests.contains_key(&self.request))
        {
            driver.update_planner(Planner::halt);
        }
    }
}
