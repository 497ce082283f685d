//! One budget for all of a broker's read buffers and replicators.
//!
//! Replicators may have up to half, and buffers have the rest: the page that was filled longest ago
//! goes first, whichever partition it is of. No replicator ever waits for another, whose sink may
//! be stuck. It reads smaller pages as memory gets short, and reads ahead of its acknowledgements
//! only while replicators hold under a quarter of the budget.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::metrics::{self, GaugeShare};

/// However short memory is, a replicator may ask for a page of this size. It gets at least one batch.
const MIN_PAGE: u64 = 4 << 10;

/// Memory that [read buffers](super::ReadBuffer::with_budget) share with each other, and with the
/// replicators that read through them. It is cheap to clone.
///
/// It can be exceeded by one page of 4 KiB, or one batch, for each replicator.
#[derive(Clone)]
pub struct ReplicationBudget(Arc<Mutex<BudgetLedger>>);

/// What a [`ReplicationBudget`] holds now, and what its buffers have done so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BudgetStats {
    /// The budget, in bytes.
    pub capacity: u64,
    /// Bytes in read buffers.
    pub buffered: u64,
    /// Bytes that replicators are reading, or have read and not had acknowledged.
    pub in_flight: u64,
    /// Reads that were served from memory, or from a fetch that another reader began.
    pub hits: u64,
    /// Pages that were fetched.
    pub misses: u64,
}

struct BudgetLedger {
    stats: BudgetStats,
    /// Every buffered page, oldest first.
    pages: BTreeMap<u64, Weak<dyn Evict>>,
    serial: u64,
    leases: u64,
    gauge: GaugeShare,
}

/// A buffer, as its budget sees it.
pub(super) trait Evict: Send + Sync {
    /// Drops its oldest page.
    fn evict_page(&self);
}

impl ReplicationBudget {
    /// A budget of this many bytes. With 0, nothing is buffered.
    pub fn new(bytes: u64) -> Self {
        Self(Arc::new(Mutex::new(BudgetLedger {
            stats: BudgetStats {
                capacity: bytes,
                ..BudgetStats::default()
            },
            pages: BTreeMap::new(),
            serial: 0,
            leases: 0,
            gauge: GaugeShare::new(metrics::REPLICATION_BYTES),
        })))
    }

    /// Changes it, at any time. Buffers shrink at once, and replicators as their sinks acknowledge.
    pub fn set_capacity(&self, bytes: u64) {
        self.0.lock().stats.capacity = bytes;
        self.trim();
    }

    /// Its size, hits and misses.
    pub fn stats(&self) -> BudgetStats {
        self.0.lock().stats
    }

    pub(super) fn count(&self, change: impl FnOnce(&mut BudgetStats)) {
        change(&mut self.0.lock().stats);
    }

    /// Adds a page of `buffer` to the eviction order, until the ticket is dropped.
    pub(super) fn enter(&self, buffer: Weak<dyn Evict>) -> Ticket {
        let mut ledger = self.0.lock();
        ledger.serial += 1;
        let serial = ledger.serial;
        ledger.pages.insert(serial, buffer);
        Ticket(self.clone(), serial)
    }

    /// Evicts pages until all fits. The caller must hold no buffer's lock.
    pub(super) fn trim(&self) {
        loop {
            let oldest = {
                let mut ledger = self.0.lock();
                let BudgetStats {
                    capacity,
                    buffered,
                    in_flight,
                    ..
                } = ledger.stats;
                (buffered.saturating_add(in_flight) > capacity).then(|| ledger.pages.pop_first())
            };
            let Some((_, buffer)) = oldest.flatten() else {
                return;
            };
            buffer.upgrade().inspect(|buffer| buffer.evict_page());
        }
    }

    /// Whether a replicator that holds a page may read another.
    pub(super) fn allows_read_ahead(&self) -> bool {
        let stats = self.stats();
        stats.in_flight < stats.capacity / 4
    }

    /// Memory for a replicator's next page, of at most `bytes`.
    pub(super) fn lease(&self, bytes: u64) -> Lease {
        let mut ledger = self.0.lock();
        ledger.leases += 1;
        let half = ledger.stats.capacity / 2;
        let free = half.saturating_sub(ledger.stats.in_flight);
        let bytes = (free / 4)
            .min(half / ledger.leases)
            .max(MIN_PAGE)
            .min(bytes);
        ledger.lend(0, bytes);
        Lease {
            budget: self.clone(),
            bytes,
        }
    }
}

impl BudgetLedger {
    fn lend(&mut self, old: u64, new: u64) {
        self.stats.in_flight = self.stats.in_flight - old + new;
        self.gauge.set(self.stats.in_flight);
    }
}

impl fmt::Debug for ReplicationBudget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReplicationBudget")
            .field(&self.stats())
            .finish()
    }
}

pub(super) struct Ticket(ReplicationBudget, u64);

impl Drop for Ticket {
    fn drop(&mut self) {
        self.0.0.lock().pages.remove(&self.1);
    }
}

pub(super) struct Lease {
    budget: ReplicationBudget,
    bytes: u64,
}

impl Lease {
    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Resizes the lease to the page's actual size.
    pub(super) fn settle(&mut self, bytes: u64) {
        self.budget
            .0
            .lock()
            .lend(std::mem::replace(&mut self.bytes, bytes), bytes);
        self.budget.trim();
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut ledger = self.budget.0.lock();
        ledger.leases -= 1;
        ledger.lend(self.bytes, 0);
    }
}
