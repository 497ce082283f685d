//! All of a broker's tiering in one value, so that its author writes only the hot log.
//!
//! Tell a [`TieredPartition`] whether the broker leads or follows it, and when a segment closes. It
//! uploads in order, says what may be deleted locally, and applies retention. A partition with nothing
//! to do makes no request.
//!
//! ```
//! use std::sync::Arc;
//!
//! use segue::Segue;
//! use segue::broker::{Tiers, TiersOptions};
//! use segue::format::{BatchBuilder, EpochHistory, Uuid};
//! use segue::log::ClosedSegment;
//! use segue::object_store::memory::InMemory;
//! use segue::storage::TopicIdPartition;
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let segue = Segue::from_store(Arc::new(InMemory::new()))?;
//! let tiers = Tiers::new(&segue, &TiersOptions::default())?;
//! let orders = tiers.partition(&TopicIdPartition::new(Uuid::random(), "orders", 0)?);
//! orders.lead(EpochHistory::new([(0, 0)])?);
//!
//! let batch = BatchBuilder::new(0, 0).record(0, None, Some(b"first")).build()?;
//! orders.segment_closed(ClosedSegment::bytes(batch.bytes().clone(), 0..=0))?;
//! orders.status().wait_for(|status| status.deletable_below == 1).await?;
//! tiers.stop().await;
//! # Ok(())
//! # }
//! ```

mod options;
mod partition;
mod worker;

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

pub use self::options::TiersOptions;
pub use self::partition::{TieredPartition, TieringStatus};
use self::worker::{Limits, Worker};
pub use crate::log::RetentionPolicy;
use crate::replication::ReplicationBudget;
use crate::storage::TopicIdPartition;
use crate::{Error, Result, Segue};

/// How long a stop waits for interrupted uploads to be aborted. A lifecycle rule removes the rest.
const ABORT_TIMEOUT: Duration = Duration::from_secs(3);

/// Tiers the partitions of one broker. It is cheap to clone, and its work stops with its last clone.
#[derive(Clone)]
pub struct Tiers(Arc<TiersState>);

struct TiersState {
    segue: Segue,
    budget: ReplicationBudget,
    limits: Arc<Limits>,
    partitions: Mutex<HashMap<TopicIdPartition, TieredPartition>>,
    runtime: Handle,
    workers: TaskTracker,
    stopped: CancellationToken,
    _stop_on_drop: DropGuard,
}

impl Tiers {
    /// Tiers to the store of `segue`, on the current tokio runtime. Its methods that are not `async` may
    /// then be called from any thread, and never wait.
    pub fn new(segue: &Segue, options: &TiersOptions) -> Result<Self> {
        let runtime = Handle::try_current()
            .map_err(|_| Error::invalid("Tiers must be made inside a tokio runtime"))?;
        let stopped = CancellationToken::new();
        Ok(Self(Arc::new(TiersState {
            segue: segue.clone(),
            budget: ReplicationBudget::new(options.replication_memory),
            limits: Arc::new(Limits::new(segue.bucket(), options)?),
            partitions: Mutex::default(),
            runtime,
            workers: TaskTracker::new(),
            _stop_on_drop: stopped.clone().drop_guard(),
            stopped,
        })))
    }

    /// The partition with this name and topic id. A new one starts as a follower.
    pub fn partition(&self, id: &TopicIdPartition) -> TieredPartition {
        let inner = &self.0;
        let add = || {
            let log = inner.segue.unloaded_log(id.clone());
            let partition = TieredPartition::new(log, inner.stopped.child_token());
            let worker = Worker::new(partition.clone(), inner.limits.clone());
            inner.workers.spawn_on(worker.run(), &inner.runtime);
            partition
        };
        let mut partitions = inner.partitions.lock();
        partitions.entry(id.clone()).or_insert_with(add).clone()
    }

    /// The memory for all the broker's [read buffers](crate::replication::ReadBuffer::with_budget), and
    /// the replicators that read through them.
    pub fn budget(&self) -> &ReplicationBudget {
        &self.0.budget
    }

    /// Stops work on a partition that has left this broker, and forgets it. The bucket keeps its log.
    pub async fn remove(&self, id: &TopicIdPartition) {
        let partition = self.0.partitions.lock().remove(id);
        if let Some(partition) = partition {
            partition.stop().await;
        }
    }

    /// As [`remove`](Self::remove), and deletes the partition from the bucket. Cursors stay.
    ///
    /// Every other broker must have stopped leading it. If it is interrupted, call it again.
    pub async fn delete(&self, id: &TopicIdPartition) -> Result<()> {
        self.remove(id).await;
        self.0.segue.delete_partition(id).await
    }

    /// Stops all work at once, and aborts the uploads that were under way. Nothing is lost: segments that
    /// were not tiered are not deletable, and are announced again after a restart.
    pub async fn stop(&self) {
        self.0.stopped.cancel();
        self.0.workers.close();
        self.0.workers.wait().await;
        let _ = tokio::time::timeout(ABORT_TIMEOUT, self.0.segue.bucket().wait_for_aborts()).await;
    }
}

impl fmt::Debug for Tiers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tiers")
            .field("partitions", &self.0.partitions.lock().len())
            .finish_non_exhaustive()
    }
}
