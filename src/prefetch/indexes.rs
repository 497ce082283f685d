//! Caches indexes, apart from data but within the same budget.

use std::sync::Arc;

use bytes::Bytes;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;

use super::cache::{UNIT, weight};
use crate::flight::{Flights, Load};
use crate::storage::{IndexType, RemoteLogSegmentMetadata, RemoteStorageManager, SegmentKey};

/// Indexes may take this fraction of the budget. Those of a 1 GiB segment have about 5 MiB.
const BUDGET_DIVISOR: u64 = 8;

/// What Kafka reads, one after another, before the first byte of a segment.
pub(super) const WARMED: [IndexType; 3] = [
    IndexType::Offset,
    IndexType::Timestamp,
    IndexType::Transaction,
];

type IndexKey = (SegmentKey, IndexType);

pub(super) struct IndexCache {
    cache: Cache<IndexKey, Bytes>,
    capacity: u64,
    loads: Flights<IndexKey, Bytes>,
    /// Keeps the cache's size and its reservation in step.
    changing: Mutex<()>,
}

impl IndexCache {
    pub(super) fn new(budget: u64) -> Self {
        let capacity = budget / BUDGET_DIVISOR / UNIT;
        let cache = Cache::builder()
            .max_capacity(capacity)
            .eviction_policy(EvictionPolicy::lru())
            .weigher(|_, index: &Bytes| weight(index.len() as u64).max(1))
            .build();
        Self {
            cache,
            capacity,
            loads: Flights::default(),
            changing: Mutex::new(()),
        }
    }

    pub(super) fn get(&self, key: &IndexKey) -> Option<Bytes> {
        self.cache.get(key)
    }

    /// Whether the segment has this index and it is not cached.
    pub(super) fn lacks(&self, segment: &RemoteLogSegmentMetadata, index: IndexType) -> bool {
        let absent = index == IndexType::Transaction && segment.is_transaction_index_empty();
        !absent && !self.cache.contains_key(&(segment.key(), index))
    }

    /// Starts or joins the load of an index. A load that this starts passes its bytes to `keep`.
    pub(super) fn load(
        &self,
        storage: Arc<dyn RemoteStorageManager>,
        segment: RemoteLogSegmentMetadata,
        index: IndexType,
        keep: impl FnOnce(&Bytes) + Send + 'static,
    ) -> Load<Bytes> {
        let key = (segment.key(), index);
        let load = async move { storage.fetch_index(&segment, index).await };
        self.loads.start_or_join(key, load, keep)
    }

    /// Caches an index, if `reserve` grants the bytes that the cache would then take.
    pub(super) fn keep(&self, key: IndexKey, bytes: &Bytes, reserve: impl FnOnce(u64) -> bool) {
        let _changing = self.changing.lock();
        let weight = u64::from(weight(bytes.len() as u64).max(1));
        let size = (self.size() + weight).min(self.capacity);
        if weight <= self.capacity && reserve(size * UNIT) {
            // Copied, because it may be a slice of something larger.
            self.cache.insert(key, Bytes::copy_from_slice(bytes));
            self.cache.run_pending_tasks();
        }
    }

    /// Drops a segment's indexes, and passes `reserve` the bytes that the cache still takes.
    pub(super) fn forget(&self, segment: SegmentKey, reserve: impl FnOnce(u64) -> bool) {
        for index in IndexType::ALL {
            self.loads.forget(&(segment, *index));
            self.cache.invalidate(&(segment, *index));
        }
        let _changing = self.changing.lock();
        reserve(self.size() * UNIT);
    }

    fn size(&self) -> u64 {
        self.cache.run_pending_tasks();
        self.cache.weighted_size()
    }
}
