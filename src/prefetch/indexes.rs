//! Caches indexes, apart from data but within the same budget.

use std::sync::{Arc, Weak};

use ::metrics::counter;
use bytes::Bytes;
use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use parking_lot::Mutex;

use super::cache::{UNIT, weight};
use super::driver::Driver;
use super::planner::LONG_WAIT;
use crate::flight::{Boarded, Flights};
use crate::storage::{IndexType, RemoteLogSegmentMetadata, SegmentKey};
use crate::task::catch_panic;
use crate::{Result, metrics};

/// Indexes may take this fraction of the budget. Those of a 1 GiB segment have about 5 MiB.
const BUDGET_DIVISOR: u64 = 8;

/// What Kafka reads, one after another, before the first byte of a segment.
const WARMED: [IndexType; 3] = [
    IndexType::Offset,
    IndexType::Timestamp,
    IndexType::Transaction,
];

type Key = (SegmentKey, IndexType);

pub(super) struct Indexes {
    cache: Cache<Key, Bytes>,
    capacity: u64,
    loads: Flights<Key, Bytes>,
    /// Keeps the cache's size and its reservation in step.
    changing: Mutex<()>,
}

impl Indexes {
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

    pub(super) async fn fetch(
        driver: &Arc<Driver>,
        segment: &RemoteLogSegmentMetadata,
        index: IndexType,
    ) -> Result<Bytes> {
        driver.update_planner(|planner| planner.index_asked(segment.key()));
        let cached = driver.indexes.cache.get(&(segment.key(), index));
        let result = if cached.is_some() { "hit" } else { "miss" };
        counter!(metrics::FETCHES, "what" => "index", "result" => result).increment(1);
        if let Some(bytes) = cached {
            return Ok(bytes);
        }
        let began = tokio::time::Instant::now();
        match Self::load(driver, segment, index) {
            Boarded::Started(own) => own.await,
            // The joined load may be a prefetch, whose failure a reader should not see.
            Boarded::Joined(other) => match other.await {
                Err(_) if began.elapsed() < LONG_WAIT => {
                    Self::load(driver, segment, index).flight().await
                }
                outcome => outcome,
            },
        }
    }

    /// Prepares the storage for a segment and, if `indexes` is set, loads its indexes concurrently.
    pub(super) async fn warm(
        weak: Weak<Driver>,
        segment: RemoteLogSegmentMetadata,
        indexes: bool,
    ) -> Result<()> {
        let Some(driver) = weak.upgrade() else {
            return Ok(());
        };
        for index in WARMED
            .into_iter()
            .filter(|_| indexes && segment.plain_key().is_none())
        {
            let absent = index == IndexType::Transaction && segment.is_transaction_index_empty();
            if !absent && !driver.indexes.cache.contains_key(&(segment.key(), index)) {
                Self::load(&driver, &segment, index);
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

    pub(super) fn forget(driver: &Arc<Driver>, segment: SegmentKey) {
        let indexes = &driver.indexes;
        for index in IndexType::ALL {
            indexes.loads.forget(&(segment, *index));
            indexes.cache.invalidate(&(segment, *index));
        }
        let _changing = indexes.changing.lock();
        driver.reserve_for_indexes(indexes.size() * UNIT);
    }

    fn load(
        driver: &Arc<Driver>,
        segment: &RemoteLogSegmentMetadata,
        index: IndexType,
    ) -> Boarded<Bytes> {
        let key = (segment.key(), index);
        let (storage, segment, weak) = (
            driver.storage.clone(),
            segment.clone(),
            Arc::downgrade(driver),
        );
        let load = async move { storage.fetch_index(&segment, index).await };
        driver.indexes.loads.board(key, load, move |bytes| {
            if let Some(driver) = weak.upgrade() {
                Self::keep(&driver, key, bytes);
            }
        })
    }

    fn keep(driver: &Arc<Driver>, key: Key, bytes: &Bytes) {
        let indexes = &driver.indexes;
        let _changing = indexes.changing.lock();
        let weight = u64::from(weight(bytes.len() as u64).max(1));
        let size = (indexes.size() + weight).min(indexes.capacity);
        if weight <= indexes.capacity && driver.reserve_for_indexes(size * UNIT) {
            // Copied, because it may be a slice of something larger.
            indexes.cache.insert(key, Bytes::copy_from_slice(bytes));
            indexes.cache.run_pending_tasks();
        }
    }

    fn size(&self) -> u64 {
        self.cache.run_pending_tasks();
        self.cache.weighted_size()
    }
}
