//! A stack whose hot log counts its reads and misbehaves on command.

use std::collections::VecDeque;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use segue::Result;
use segue::format::{Batch, Position};
use segue::log::{LogSource, LogView, Page};
use segue::prefetch::PrefetchOptions;
use segue::replication::Delivery;
use segue::storage::TopicIdPartition;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use super::broker::{Broker, batch, not_local};
use super::stack::Stack;
use crate::support::store::TestStore;
use crate::support::{MIB, ms};

/// A byte limit that no test's log reaches.
pub const ALL: usize = 1 << 20;

/// The bytes in this many batches of one record.
pub fn bytes_of(batches: usize) -> usize {
    batches * batch(0, 0, 1).size()
}

pub fn bases(delivery: &Delivery) -> Vec<i64> {
    delivery.batches.iter().map(Batch::base_offset).collect()
}

pub fn epochs(delivery: &Delivery) -> Vec<i32> {
    delivery.batches.iter().map(Batch::epoch).collect()
}

#[derive(Default)]
pub struct Hot {
    /// The offset of each read so far.
    pub reads: Vec<i64>,
    pub views: usize,
    /// Calls of `changed`.
    pub watches: usize,
    /// How long a read takes to return what it saw when it began.
    pub read_time: Duration,
    /// How long the next read of the log takes to return what it saw when it began.
    pub view_time: Option<Duration>,
    /// What the next reads answer, in place of the log.
    pub answers: VecDeque<Result<Page>>,
    /// Offsets below this cannot be read, whatever the view says.
    pub unlinked: i64,
    /// Whether a batch is appended after each read of the log.
    pub restless: bool,
}

struct Probe(Arc<Broker>, Arc<Mutex<Hot>>);

#[async_trait]
impl LogSource for Probe {
    fn partition(&self) -> &TopicIdPartition {
        self.0.partition()
    }

    async fn view(&self) -> Result<LogView> {
        let view = self.0.view().await;
        let time = {
            let mut hot = self.1.lock();
            hot.views += 1;
            if hot.restless {
                self.0.append(1, 1);
            }
            hot.view_time.take()
        };
        if let Some(time) = time {
            sleep(time).await;
        }
        view
    }

    async fn read(&self, offset: i64, max_bytes: usize) -> Result<Page> {
        let page = self.0.read(offset, max_bytes).await;
        let (page, time) = {
            let mut hot = self.1.lock();
            hot.reads.push(offset);
            let page = if offset < hot.unlinked {
                Err(not_local(offset))
            } else {
                page
            };
            (hot.answers.pop_front().unwrap_or(page), hot.read_time)
        };
        sleep(time).await;
        page
    }

    async fn changed(&self, seen: &LogView) -> Result<()> {
        self.1.lock().watches += 1;
        self.0.changed(seen).await
    }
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
        let (broker, hot) = (Broker::empty(), Arc::new(Mutex::new(Hot::default())));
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
        let batches = offsets.iter().map(|offset| batch(*offset, 0, 1)).collect();
        self.hot
            .lock()
            .answers
            .push_back(Ok(Page::new(batches, next_offset)));
    }
}
