//! A stack whose hot log counts its reads and misbehaves on command.

use std::ops::{Deref, Range};
use std::sync::Arc;

use parking_lot::Mutex;
use segue::Result;
use segue::format::{Batch, Position};
use segue::log::Page;
use segue::prefetch::PrefetchOptions;
use segue::replication::Delivery;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::stack::Stack;
use crate::support::memory_log::{MemoryLog, batch};
use crate::support::probe::{Hot, Probe};
use crate::support::store::TestStore;
use crate::support::{MIB, ms};

/// A byte limit that no test's log reaches.
pub const ALL: usize = 1 << 20;

/// The bytes in this many batches of one record.
pub fn bytes_of(batches: usize) -> usize {
    batches * batch(0..1, 0).size()
}

pub fn bases(delivery: &Delivery) -> Vec<i64> {
    delivery.batches.iter().map(Batch::base_offset).collect()
}

pub fn epochs(delivery: &Delivery) -> Vec<i32> {
    delivery.batches.iter().map(Batch::epoch).collect()
}

pub struct Rig {
    pub hot: Arc<Mutex<Hot>>,
    pub store: TestStore,
    stack: Stack,
}

impl Deref for Rig {
    type Target = Stack;

    fn deref(&self) -> &Stack {
        &self.stack
    }
}

impl Rig {
    /// A hot log of this many one-record batches, behind a buffer that has room for them all.
    pub async fn with(batches: usize) -> Self {
        let rig = Self::off(batches).await;
        rig.resize(MIB);
        rig
    }

    /// The same, with a buffer that was never given a capacity.
    pub async fn off(batches: usize) -> Self {
        let broker = MemoryLog::empty();
        let hot = Arc::new(Mutex::new(Hot::default()));
        broker.append(batches, 1);
        let store = TestStore::default().with_first_byte(ms(20));
        let probe = Arc::new(Probe(broker.clone(), hot.clone()));
        let stack = Stack::new(broker, probe, store.bucket(), &PrefetchOptions::default());
        stack.remote.refresh().await.unwrap();
        Self { hot, store, stack }
    }

    /// Tiers a segment up to each of `ends`, and deletes them locally.
    pub async fn make_cold(&self, ends: &[i64]) {
        for end in ends {
            self.tier(*end).await.unwrap();
            self.broker.delete_locally(*end);
        }
    }

    /// Reads, and checks the batches against the log.
    pub async fn read(&self, offset: i64, max_bytes: usize) -> Delivery {
        let since = self.broker.clock();
        let delivery = self
            .buffer
            .read(Position::at(offset), max_bytes)
            .await
            .unwrap();
        self.broker
            .check_page(since, offset..delivery.next.offset, &delivery.batches);
        delivery
    }

    /// Reads exactly these offsets, each of which is a batch, as one page.
    pub async fn read_exactly(&self, offsets: Range<i64>) {
        let delivery = self
            .read(offsets.start, bytes_of(offsets.clone().count()))
            .await;
        assert_eq!(delivery.next.offset, offsets.end);
    }

    /// Starts a read, and lets it run until it has to wait.
    pub async fn begin_read(&self, position: Position) -> JoinHandle<Result<Delivery>> {
        let buffer = self.buffer.clone();
        let read = tokio::spawn(async move { buffer.read(position, ALL).await });
        sleep(ms(1)).await;
        read
    }

    pub fn hot_reads(&self) -> Vec<i64> {
        self.hot.lock().reads.clone()
    }

    /// Has the hot log answer its next read with one-record batches at these offsets.
    pub fn answer(&self, offsets: &[i64], next_offset: i64) {
        let batches = offsets
            .iter()
            .map(|offset| batch(*offset..offset + 1, 0))
            .collect();
        self.hot
            .lock()
            .answers
            .push_back(Ok(Page::new(batches, next_offset)));
    }
}
