//! A replicator, its operator, and a flaky sink that checks each cursor against what it has
//! acknowledged.

use std::collections::BTreeMap;
use std::future::pending;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use async_trait::async_trait;
use parking_lot::Mutex;
use segue::format::{Batch, Position, Uuid};
use segue::log::LogSource;
use segue::replication::{
    AckLimits, OnFork, Progress, Receipt, Replicator, SavedCursor, Shipment, Sink, StartAt,
};
use segue::{Error, ErrorKind, Result};

use super::NAP_MS;
use super::world::Life;
use crate::buffer::seeds::Run;
use crate::support::memory_log::{MemoryLog, SKIPPED, WRONG};
use crate::support::ms;

const CURSOR: &str = "replica";

pub const EVENTS: &[&str] = &[
    "send failed",
    "acknowledgement lost",
    "acknowledged by record",
    "acknowledged",
    "checkpoint",
    "cursor resumed",
    "rewind",
    "replica lost offsets",
];

pub struct Replica {
    run: Arc<Run>,
    broker: Arc<MemoryLog>,
    disk: Mutex<Disk>,
    flaky: AtomicBool,
}

#[derive(Default)]
struct Disk {
    /// By base offset.
    acknowledged: BTreeMap<i64, Batch>,
    /// The id and origin of the cursor that it was filled under.
    cursor: Option<(Uuid, i64)>,
    /// Whether the replicator has reported a loss, which alone allows a new cursor.
    loss_reported: bool,
}

impl Replica {
    pub fn new(run: Arc<Run>, broker: Arc<MemoryLog>) -> Self {
        Self {
            run,
            broker,
            disk: Mutex::default(),
            flaky: AtomicBool::new(true),
        }
    }

    pub fn heal(&self) {
        self.flaky.store(false, SeqCst);
    }

    fn misbehaves(&self, probability: f64) -> bool {
        self.flaky.load(SeqCst) && self.run.chance(probability)
    }

    /// Asserts that it has acknowledged exactly the branch that leads to `position`.
    fn check_holds(&self, position: Position) {
        let Some(branch) = self.broker.find(0, |log| log.leads_to(position)) else {
            panic!("{SKIPPED}: a cursor is at {position}, which the log never reached");
        };
        let disk = self.disk.lock();
        let origin = disk.cursor.expect("the sink was not started").1;
        for batch in disk
            .acknowledged
            .range(origin..position.offset)
            .map(|entry| entry.1)
        {
            assert!(
                branch.has(batch),
                "{WRONG}: below its cursor at {position}, the replica has {batch:?}"
            );
        }
        for batch in branch.between(origin..position.offset) {
            let held = disk.acknowledged.contains_key(&batch.base_offset());
            assert!(held, "{SKIPPED}: a cursor at {position} is past {batch:?}");
        }
    }

    /// Asserts that `cursor` is the one that it knows, or replaces one that retention passed.
    fn adopt(&self, cursor: &SavedCursor) {
        let mut disk = self.disk.lock();
        match disk.cursor.replace((cursor.id, cursor.origin)) {
            Some((id, _)) if id == cursor.id => {
                self.run.note("cursor resumed", cursor.position.offset)
            }
            earlier => {
                let allowed = std::mem::take(&mut disk.loss_reported) || earlier.is_none();
                assert!(
                    allowed && cursor.origin <= self.broker.now().start,
                    "{SKIPPED}: a new cursor began at {}",
                    cursor.origin
                );
            }
        }
    }

    fn cut_back_to(&self, position: Position) {
        self.check_holds(position);
        self.disk
            .lock()
            .acknowledged
            .retain(|base, _| *base < position.offset);
    }
}

#[async_trait]
impl Sink for Replica {
    async fn start(&self, cursor: &SavedCursor) -> Result<()> {
        self.run.nap(3).await;
        self.adopt(cursor);
        self.cut_back_to(cursor.position);
        Ok(())
    }

    async fn send(&self, shipment: Shipment) -> Result<Receipt> {
        let batch = &shipment.batch;
        let offset = shipment.batch.base_offset();
        assert!(
            self.broker.find(0, |log| log.has(batch)).is_some(),
            "{WRONG}: the replica was sent {batch:?}"
        );
        self.run.nap(8).await;
        if self.misbehaves(0.05) {
            self.run.note("send failed", offset);
            return Err(Error::new(ErrorKind::Unavailable, "the replica is down"));
        }
        if self.misbehaves(0.04) {
            self.run.note("acknowledgement lost", offset);
            return Ok(Receipt::Deferred);
        }
        self.disk.lock().acknowledged.insert(offset, batch.clone());
        if self.run.chance(0.8) {
            self.run.note("acknowledged", offset);
            return Ok(Receipt::Durable);
        }
        for record in (offset..batch.next_offset()).rev() {
            shipment.acks.ack_record(&shipment.key, record);
        }
        self.run.note("acknowledged by record", offset);
        Ok(Receipt::Deferred)
    }

    async fn rewind(&self, cursor: &SavedCursor, discard: Range<i64>) -> Result<()> {
        self.run.nap(3).await;
        self.run.note("rewind", discard.start);
        self.cut_back_to(cursor.position);
        Ok(())
    }

    async fn checkpoint(&self, position: Position) -> Result<()> {
        self.run.note("checkpoint", position.offset);
        self.check_holds(position);
        Ok(())
    }
}

/// Follows the log until the faults stop, and starts again after each failure.
pub async fn follow(life: &Life<'_>) {
    while life.goes_on_after(NAP_MS / 2).await {
        life.attempt("replication", replicate(life, true)).await;
    }
}

/// Replicates to the end of a log that has stopped changing.
pub async fn catch_up(life: &Life<'_>) {
    let mut progress = life.must("replication", replicate(life, false)).await;
    if progress.is_none() {
        progress = life.must("replication", replicate(life, false)).await;
    }
    let broker = &life.world.broker;
    let log = life.world.broker.now();
    let end = log.history.position_at(log.end);
    let stored = life
        .must(
            "reading the cursor",
            life.state.cursor(broker.partition(), CURSOR),
        )
        .await;
    let reached = (
        progress.map(|progress| progress.saved),
        stored.map(|cursor| cursor.position),
    );
    assert!(
        reached == (Some(end), Some(end)),
        "{SKIPPED}: the log ends at {end}, but replication reported and saved {reached:?}"
    );
    life.world.replica.check_holds(end);
}

/// One run. If retention has passed the cursor, the operator removes it, and there is no progress.
async fn replicate(life: &Life<'_>, follow: bool) -> Result<Option<Progress>> {
    let world = life.world;
    let run = &life.world.run;
    let builder = Replicator::builder(life.stack.buffer.clone(), life.state.clone(), CURSOR)
        .start_at(StartAt::Earliest)
        .on_fork(OnFork::Rewind)
        .follow(follow)
        .limits(AckLimits::new(run.choose(&[2, 8, 64]), 1 << 20))
        .save_interval(ms(run.pick(50..400)))
        .ack_timeout(ms(150));
    let stop = async {
        while life.goes_on_after(NAP_MS).await {}
        if !follow {
            pending::<()>().await;
        }
    };
    let outcome = async { builder.open().await?.run_until(&world.replica, stop).await };
    let error = match outcome.await {
        Err(error) if error.kind() == ErrorKind::BelowStart => error,
        outcome => return outcome.map(Some),
    };
    let lost = error.offsets();
    let start = world.broker.now().start;
    assert!(
        lost.is_some_and(|lost| lost.start < start),
        "{SKIPPED}: the log starts at {start}, yet {error:?}"
    );
    run.note("replica lost offsets", start);
    world.replica.disk.lock().loss_reported = true;
    life.state
        .remove_cursor(world.broker.partition().name(), CURSOR)
        .await?;
    Ok(None)
}
