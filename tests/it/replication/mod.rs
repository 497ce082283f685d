//! The replicator and the folder sink, over a log in memory.

mod delivery;
mod folder;
mod forks;
mod owners;
pub mod recorder;
mod starts;
mod takeover;

use std::sync::Arc;

use segue::Result;
use segue::log::LogSource;
use segue::replication::{
    Progress, ReadBuffer, Replicator, ReplicatorBuilder, SavedCursor, Sink, StartAt, State,
};
use tokio::sync::watch;

use crate::support::memory_log::MemoryLog;

const CURSOR: &str = "mirror";

/// A source, and the state of its replicator.
struct Rig {
    log: Arc<MemoryLog>,
    state: State,
}

impl Rig {
    /// A log that ends at `end`, in batches of ten records.
    fn new(end: i64) -> Self {
        let log = MemoryLog::new();
        log.append_to(end, 10);
        let state = State::in_memory();
        Self { log, state }
    }

    /// The same state over another source.
    fn over(&self, log: Arc<MemoryLog>) -> Self {
        let state = self.state.clone();
        Self { log, state }
    }

    fn by_policy(&self) -> ReplicatorBuilder {
        let buffer = ReadBuffer::new(self.log.clone());
        Replicator::builder(buffer, self.state.clone(), CURSOR)
    }

    fn builder(&self) -> ReplicatorBuilder {
        self.by_policy().start_at(StartAt::Earliest)
    }

    async fn catch_up(&self, sink: &dyn Sink) -> Result<Progress> {
        run(self.builder(), sink).await
    }

    async fn cursor(&self) -> SavedCursor {
        let found = self.state.cursor(self.log.partition(), CURSOR).await;
        found.unwrap().unwrap()
    }
}

async fn run(builder: ReplicatorBuilder, sink: &dyn Sink) -> Result<Progress> {
    builder.open().await?.run(sink).await
}

/// Follows the source until `script` ends or the run fails.
async fn follow(
    builder: ReplicatorBuilder,
    sink: &dyn Sink,
    script: impl AsyncFnOnce(Watcher),
) -> Result<Progress> {
    let replicator = builder.follow(true).open().await?;
    let watcher = Watcher(replicator.progress());
    replicator.run_until(sink, script(watcher)).await
}

struct Watcher(watch::Receiver<Progress>);

impl Watcher {
    async fn until(&mut self, reached: impl FnMut(&Progress) -> bool) {
        self.0.wait_for(reached).await.unwrap();
    }

    async fn delivered(&mut self, offset: i64) {
        self.until(|now| now.delivered.offset == offset).await;
    }

    async fn saved(&mut self, offset: i64) {
        self.until(|now| now.saved.offset == offset).await;
    }
}
