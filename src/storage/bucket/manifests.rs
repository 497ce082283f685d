//! Loads manifests and indexes: the small objects that a read waits for before its data.
//!
//! Concurrent callers share one load, which continues if they are dropped. A slow request is
//! hedged. Every read runs in a task, since it holds permits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use ::metrics::counter;
use bytes::Bytes;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use object_store::path::Path;
use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::{Instant, timeout};

use super::layout::Name;
use super::manifest::Manifest;
use super::sealed::read_twice;
use crate::flight::{Flight, Flights, Load};
use crate::storage::client::Client;
use crate::storage::latency::{Hedging, THROTTLED};
use crate::task::in_task;
use crate::{Error, Result, limits, metrics};

/// At about 500 bytes each, this many manifests take 32 MiB.
const CACHED: u64 = 65_536;

/// A manifest weighs one, this much more for a key, and one more for each `ENTRIES_PER_WEIGHT` chunks or checksums.
const KEY_WEIGHT: usize = 3;
const ENTRIES_PER_WEIGHT: usize = 128;

/// Larger reads are not hedged: their time is mostly transfer, which a second request would repeat.
const HEDGED_BYTES: u64 = 1 << 20;

/// Small reads that readers may have in flight at once. Each is a connection, which goes back to the
/// pool and grows buffers there.
const CONCURRENT: usize = 96;

/// Manifests that catalogs and inventories may load at once. They have permits of their own, so no
/// reader queues behind them. Their time is all latency, so this sets how fast they load.
pub(crate) const BULK_READS: usize = 96;

/// A read takes one extra permit per this many bytes, so the reads in flight hold 24 MiB.
const PERMIT_BYTES: u64 = 256 << 10;

/// How often a read that waits for a permit checks that the queue is moving.
const STALL_CHECK: Duration = Duration::from_secs(1);

/// Kafka's offset and time indexes have at most 20 bytes for each 4 KiB of log, by default.
const LOG_PER_INDEX_BYTE: u64 = 200;

pub(super) struct Manifests {
    reads: Arc<SmallReads>,
    bulk: Arc<SmallReads>,
    /// By the manifest's path.
    cache: Cache<Path, Arc<Manifest>>,
    loads: Flights<Path, Arc<Manifest>>,
    index_loads: Flights<Path, Bytes>,
}

impl Manifests {
    pub(super) fn new(client: Client) -> Self {
        let hedging = Arc::<Mutex<Hedging>>::default();
        let seen = Arc::<ManifestHints>::default();
        let reads = |permits| SmallReads {
            client: client.clone(),
            hedging: hedging.clone(),
            seen: seen.clone(),
            permits: Semaphore::new(permits),
            done: AtomicU64::new(0),
        };
        Self {
            reads: Arc::new(reads(CONCURRENT)),
            bulk: Arc::new(reads(BULK_READS)),
            cache: Cache::builder()
                .max_capacity(CACHED)
                .weigher(|_, manifest: &Arc<Manifest>| {
                    let chunks = manifest.table().map_or(0, |table| table.len());
                    let blocks = manifest.checksums.as_ref().map_or(0, |c| c.blocks.len());
                    let key = KEY_WEIGHT * usize::from(manifest.segment.is_encrypted());
                    (1 + key + (chunks + blocks) / ENTRIES_PER_WEIGHT) as u32
                })
                .eviction_policy(EvictionPolicy::lru())
                .build(),
            loads: Flights::default(),
            index_loads: Flights::default(),
        }
    }

    pub(super) fn cached(&self, path: &Path) -> Option<Arc<Manifest>> {
        self.cache.get(path)
    }

    /// The chunk size of a transformed segment: from its manifest if that is cached, or else from
    /// the last manifest read.
    pub(super) fn likely_chunk(&self, path: impl FnOnce() -> Option<Path>) -> Option<u64> {
        let seen = &self.reads.seen;
        let path = seen.any_transformed.load(Ordering::Relaxed).then(path)??;
        match self.cached(&path) {
            Some(manifest) => manifest.table().map(|table| table.chunk),
            None => Some(seen.last_chunk.load(Ordering::Relaxed)).filter(|chunk| *chunk > 0),
        }
    }

    /// The manifest at `path`, which must be that of the segment `name`.
    pub(super) async fn get(&self, path: &Path, name: &Name) -> Result<Arc<Manifest>> {
        if let Some(manifest) = self.cached(path) {
            return Ok(manifest);
        }
        self.start_or_join(path, name).flight().await
    }

    /// As [`get`](Self::get), for a bulk load. It is added to the cache only if `cache` is set.
    pub(super) async fn get_in_bulk(
        &self,
        path: &Path,
        name: &Name,
        cache: bool,
    ) -> Result<Arc<Manifest>> {
        if let Some(manifest) = self.cached(path) {
            return Ok(manifest);
        }
        let reads = self.bulk.clone();
        let own_path = path.clone();
        let name = name.clone();
        let manifest = in_task(async move { reads.manifest(&own_path, &name).await }).await?;
        if cache {
            self.cache.insert(path.clone(), manifest.clone());
        }
        Ok(manifest)
    }

    fn start_or_join(&self, path: &Path, name: &Name) -> Load<Arc<Manifest>> {
        let reads = self.reads.clone();
        let own_path = path.clone();
        let name = name.clone();
        let load = async move { reads.manifest(&own_path, &name).await };
        let cache = self.cache.clone();
        let key = path.clone();
        self.loads.start_or_join(path.clone(), load, move |new| {
            cache.insert(key, new.clone())
        })
    }

    /// Starts to read the whole index object of a segment of `size` bytes, before the manifest
    /// gives each index's position. Returns `None` if the object may be large.
    pub(super) fn all_indexes(&self, path: &Path, size: u64) -> Option<Flight<Bytes>> {
        let bytes = Some(size / LOG_PER_INDEX_BYTE).filter(|bytes| *bytes <= HEDGED_BYTES)?;
        let reads = self.reads.clone();
        let own_path = path.clone();
        let load = async move { reads.whole(&own_path, bytes, limits::INDEX_BYTES).await };
        Some(
            self.index_loads
                .start_or_join(path.clone(), load, |_| {})
                .flight(),
        )
    }

    /// Reads `range` of an object of `size` bytes.
    pub(super) async fn index(
        &self,
        path: &Path,
        range: std::ops::Range<u64>,
        size: u64,
    ) -> Result<Bytes> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let reads = self.reads.clone();
        let path = path.clone();
        in_task(async move {
            let download = || reads.client.download(path.clone(), range.clone(), size);
            let read = || download().into_bytes();
            reads.run(range.end - range.start, read).await
        })
        .await
    }

    pub(super) fn forget(&self, manifest: &Path, indexes: &Path) {
        self.loads.forget(manifest);
        self.index_loads.forget(indexes);
        self.cache.invalidate(manifest);
    }
}

/// Hints from the manifests read so far, used to predict how the next segment is stored.
#[derive(Default)]
struct ManifestHints {
    any_transformed: AtomicBool,
    /// The chunk size in the last one, or 0 if its segment is not transformed.
    last_chunk: AtomicU64,
}

struct SmallReads {
    client: Client,
    hedging: Arc<Mutex<Hedging>>,
    seen: Arc<ManifestHints>,
    permits: Semaphore,
    /// Counts the reads that have succeeded.
    done: AtomicU64,
}

impl SmallReads {
    async fn manifest(&self, path: &Path, name: &Name) -> Result<Arc<Manifest>> {
        let read = || async {
            let bytes = self.whole(path, 0, limits::MANIFEST_BYTES).await?;
            Manifest::parse(&bytes).map_err(|error| error.context(path))
        };
        let mut manifest = read_twice(read).await?;
        if Name::of(&manifest.segment) != *name {
            let asked = name.manifest_key();
            let own = Name::of(&manifest.segment).manifest_key();
            return Err(match asked.strip_suffix(&own) {
                Some(prefix) => Error::invalid(format!(
                    "{} is stored under the key prefix {prefix:?}; give that prefix to read it",
                    manifest.segment.partition()
                )),
                None => Error::corrupt(format!(
                    "{path}: the manifest is that of {}",
                    manifest.segment
                )),
            });
        }
        manifest.segment.share_partition(&name.partition);
        let chunk = manifest.table().map_or(0, |table| table.chunk);
        self.seen
            .any_transformed
            .fetch_or(chunk > 0, Ordering::Relaxed);
        self.seen.last_chunk.store(chunk, Ordering::Relaxed);
        Ok(Arc::new(manifest))
    }

    async fn whole(&self, path: &Path, expected: u64, limit: u64) -> Result<Bytes> {
        Ok(self
            .run(expected, || self.client.get(path, limit))
            .await?
            .bytes)
    }

    /// Runs a read of about `bytes` once it has its permits.
    async fn run<T, F: Future<Output = Result<T>>>(
        &self,
        bytes: u64,
        read: impl Fn() -> F,
    ) -> Result<T> {
        let permits = (1 + bytes / PERMIT_BYTES).min(CONCURRENT as u64) as u32;
        let permit = {
            let mut waiting = std::pin::pin!(self.permits.acquire_many(permits));
            let health = || {
                (
                    self.done.load(Ordering::Relaxed),
                    self.client.stats().failed_requests,
                )
            };
            let (mut done, mut failed) = health();
            loop {
                if let Ok(permit) = timeout(STALL_CHECK, &mut waiting).await {
                    break Some(permit);
                }
                match health() {
                    (now, _) if now > done => (done, failed) = health(),
                    // During an outage, queued reads skip the semaphore, so that all fail within
                    // one deadline.
                    (_, now) if now > failed => break None,
                    _ => {}
                }
            }
        };
        let outcome = if bytes <= HEDGED_BYTES {
            self.hedged(read).await
        } else {
            read().await
        };
        self.done
            .fetch_add(u64::from(outcome.is_ok()), Ordering::Relaxed);
        drop(permit);
        outcome
    }

    /// Runs `read`, and hedges it with a second request if it is slow.
    async fn hedged<T, F: Future<Output = Result<T>>>(&self, read: impl Fn() -> F) -> Result<T> {
        let began = Instant::now();
        let late = {
            let mut hedging = self.hedging.lock();
            hedging.earn();
            hedging.late()
        };
        let mut first = std::pin::pin!(read());
        let mut wait = late.unwrap_or_default();
        let outcome = loop {
            let Some(late) = late else { break first.await };
            if let Ok(outcome) = timeout(std::mem::replace(&mut wait, late / 4), &mut first).await {
                break outcome;
            }
            if self.client.throttling() < THROTTLED && self.hedging.lock().spend(began.elapsed()) {
                counter!(metrics::HEDGES, "what" => "metadata").increment(1);
                break tokio::select! {
                    biased;
                    outcome = first => outcome,
                    Ok(value) = read() => Ok(value),
                };
            }
        };
        if outcome.is_ok() {
            self.hedging.lock().first_byte.record(began.elapsed());
        }
        outcome
    }
}
