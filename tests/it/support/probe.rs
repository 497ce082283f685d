//! A log that counts the calls to another, and misbehaves on command.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use segue::log::{LogSource, LogView, Page};
use segue::storage::TopicIdPartition;
use segue::{Result, async_trait};
use tokio::time::sleep;

use super::memory_log::{MemoryLog, not_local};
use crate::buffer::seeds::Run;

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
    /// Whether `changed` returns at once, as one does whose sender is gone.
    pub never_waits: bool,
    pub pauses: Option<Arc<Run>>,
}

pub struct Probe(pub Arc<MemoryLog>, pub Arc<Mutex<Hot>>);

impl Probe {
    /// It may pause before and after each read, so that its answers can be out of date.
    pub fn pausing(log: Arc<MemoryLog>, run: Arc<Run>) -> Self {
        Self(
            log,
            Arc::new(Mutex::new(Hot {
                pauses: Some(run),
                ..Hot::default()
            })),
        )
    }

    async fn around<T>(&self, read: impl Future<Output = T>) -> T {
        let Some(run) = self.1.lock().pauses.clone() else {
            return read.await;
        };
        run.nap(1).await;
        let seen = read.await;
        run.nap(2).await;
        seen
    }
}

#[async_trait]
impl LogSource for Probe {
    fn partition(&self) -> &TopicIdPartition {
        self.0.partition()
    }

    async fn view(&self) -> Result<LogView> {
        let view = self.around(self.0.view()).await;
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
        if self
            .1
            .lock()
            .pauses
            .as_ref()
            .is_some_and(|run| run.chance(0.05))
        {
            return Ok(Page::new(Vec::new(), offset));
        }
        let page = self.around(self.0.read(offset, max_bytes)).await;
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
        if !time.is_zero() {
            sleep(time).await;
        }
        page
    }

    async fn changed(&self, seen: &LogView) -> Result<()> {
        self.1.lock().watches += 1;
        if self.1.lock().never_waits {
            assert!(self.1.lock().watches <= 300, "it is a busy loop");
            return Ok(());
        }
        self.0.changed(seen).await
    }
}
