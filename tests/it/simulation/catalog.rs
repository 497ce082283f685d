//! Several processes on one partition, each with a catalog that is out of date in its own way.
//!
//! In each round they tier, fork, apply retention and read side by side, while summaries are deleted,
//! damaged and put back as they once were. What a read gives then must have been the log at some time.
//! Between rounds, a new process and an old one that refreshes must both give exactly the model's answers.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{FutureExt, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use segue::format::{Batch, BatchBuilder, EpochHistory};
use segue::log::{RemoteLog, Retention, SegmentCatalog, Tiering};
use segue::storage::TopicIdPartition;
use segue::{ErrorKind, Result, Segue};
use tempfile::NamedTempFile;
use tokio::time::sleep;

use crate::buffer::interleave::interleave;
use crate::buffer::seeds::{Run, assert_repeatable, run_seeds};
use crate::log::fixtures::joined;
use crate::log::harness::{extent, history, stack};
use crate::support::segments::{SUMMARY, Segment, get_object, keys, partition, put_object};
use crate::support::store::{Fault, TestStore};
use crate::support::{ms, secs};

const EVENTS: &[&str] = &[
    "fork",
    "upload by an older version",
    "retention",
    "restart",
    "summary deleted",
    "summary damaged",
    "summary put back",
    "read below the start",
    "read beyond a stale end",
];

/// Each stretch of this many offsets has a transaction: its data at 0 and 1, and its marker at 4.
const PERIOD: i64 = 7;

#[test]
fn processes_with_stale_catalogs_give_the_models_answers() {
    run_seeds("simulation::catalog", 40, EVENTS, simulate);
}

#[test]
fn a_seed_gives_the_same_trace_every_time() {
    assert_repeatable(simulate);
}

fn marker_of(offset: i64) -> Option<i64> {
    (offset % PERIOD < 2).then_some(offset / PERIOD * PERIOD + 4)
}

fn aborts(marker: i64, epoch: i32) -> bool {
    (marker / PERIOD + i64::from(epoch)) % 2 == 0
}

/// One branch of the log, as far as it is tiered.
#[derive(Clone)]
struct Branch {
    history: EpochHistory,
    end: i64,
}

impl Branch {
    fn batch(&self, offset: i64) -> Batch {
        let epoch = self.history.epoch_at(offset).unwrap();
        let producer = offset / PERIOD;
        let data = BatchBuilder::new(offset, epoch).record(offset, None, None);
        let batch = match offset % PERIOD {
            0 | 1 => data.transactional(producer).build(),
            4 if aborts(offset, epoch) => BatchBuilder::abort(offset, epoch, producer, offset),
            4 => BatchBuilder::commit(offset, epoch, producer, offset),
            _ => data.build(),
        };
        batch.unwrap()
    }

    fn read(&self, from: i64, committed: bool) -> Vec<Batch> {
        let open = (self.end - 1) / PERIOD * PERIOD;
        let end = if committed && self.end <= open + 4 {
            open
        } else {
            self.end
        };
        let aborted = |marker| aborts(marker, self.history.epoch_at(marker).unwrap());
        let offsets =
            (from..end).filter(|offset| !committed || !marker_of(*offset).is_some_and(aborted));
        offsets.map(|offset| self.batch(offset)).collect()
    }
}

struct World {
    run: Arc<Run>,
    store: TestStore,
    /// The last is the live one.
    branches: RefCell<Vec<Branch>>,
    /// The start of each live segment.
    borders: RefCell<Vec<i64>>,
    /// The highest offset that retention has been asked to cut at.
    cut: Cell<i64>,
    /// Each process, and a handle that it has had for a while.
    processes: RefCell<Vec<(Segue, RemoteLog)>>,
    summaries: RefCell<Vec<(String, Bytes)>>,
    /// Whether there is a fork that no record tells of, which a refresh may miss until its slow timer.
    unrecorded_fork: Cell<bool>,
}

/// A host's own catalog, through which a writer leaves no record and no summary, as version 0.1 did.
struct Older(Segue, Mutex<Vec<Segment>>);

#[async_trait]
impl SegmentCatalog for Older {
    async fn add(&self, _: Segment) -> Result<()> {
        Ok(())
    }

    async fn update(&self, segment: Segment) -> Result<()> {
        self.refresh(segment.partition()).await
    }

    async fn find(&self, _: &TopicIdPartition, epoch: i32, offset: i64) -> Result<Option<Segment>> {
        let has = |s: &&Segment| {
            (s.start_offset()..=s.end_offset()).contains(&offset)
                && s.leader_epochs().epoch_at(offset) == Some(epoch)
        };
        Ok(self.1.lock().iter().find(has).cloned())
    }

    async fn list(&self, _: &TopicIdPartition) -> Result<Vec<Segment>> {
        Ok(self.1.lock().clone())
    }

    async fn refresh(&self, partition: &TopicIdPartition) -> Result<()> {
        let segments = self
            .0
            .snapshot(partition)
            .await?
            .segments()
            .cloned()
            .collect();
        *self.1.lock() = segments;
        Ok(())
    }
}

async fn simulate(run: Arc<Run>) {
    let store = TestStore::default().with_pages(run.choose(&[12, 20, 40]));
    let world = World {
        run: run.clone(),
        store: store.clone(),
        branches: RefCell::new(vec![Branch {
            history: history(&[(0, 0)]),
            end: 0,
        }]),
        borders: RefCell::default(),
        cut: Cell::new(0),
        processes: RefCell::default(),
        summaries: RefCell::default(),
        unrecorded_fork: Cell::new(false),
    };
    for _ in 0..3 {
        let process = world.start().await;
        world.processes.borrow_mut().push(process);
    }
    let first = world.handle().await;
    for _ in 0..run.pick(17..36) {
        world.tier(&first, true).await;
    }
    let own = run.clone();
    store.set_rule(move |_| match own.pick(0..30) {
        0 => Fault::Error,
        1 => Fault::LostReply,
        2 => Fault::Delay(ms(own.pick(20..200))),
        _ => Fault::Delay(ms(own.pick(0..10))),
    });
    for _ in 0..4 {
        let fork = run.chance(0.3);
        interleave(vec![
            world.write(fork).boxed_local(),
            // Retention cannot know of a fork that has not been tiered yet.
            world.retain(!fork).boxed_local(),
            world.tamper().boxed_local(),
            world.read().boxed_local(),
            world.read().boxed_local(),
        ])
        .await;
        world.check().await;
    }
}

impl World {
    fn live(&self) -> Branch {
        self.branches.borrow().last().unwrap().clone()
    }

    async fn start(&self) -> (Segue, RemoteLog) {
        let segue = stack(&self.store);
        let log = segue.log_by_id(partition()).await.unwrap();
        (segue, log)
    }

    /// An old handle, a new one of an old process, or that of a process which has just started again.
    async fn handle(&self) -> RemoteLog {
        let index = self.run.pick(0..3);
        let (segue, log) = self.processes.borrow()[index].clone();
        match self.run.pick(0..6) {
            0 => segue.log_by_id(partition()).await.unwrap(),
            1 => {
                let process = self.start().await;
                self.run.note("restart", index as i64);
                self.processes.borrow_mut()[index] = process.clone();
                process.1
            }
            _ => log,
        }
    }

    /// Tiers the live branch's next segment.
    async fn tier(&self, log: &RemoteLog, reads_records: bool) {
        let live = self.live();
        // A new leader's first segment begins at a border of the old one's, and reaches its own epoch.
        let from = self.borders.borrow_mut().pop().unwrap_or(0);
        let offsets = from..live.end + self.run.pick(1..=5_i64);
        let file = NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            joined(&Vec::from_iter(offsets.clone().map(|o| live.batch(o)))),
        )
        .unwrap();
        self.branches.borrow_mut().push(Branch {
            end: offsets.end,
            ..live.clone()
        });
        let tiering = Tiering::new(log);
        let span = offsets.start..=offsets.end - 1;
        if let Err(error) = Box::pin(tiering.upload_segment(&file, span, &live.history)).await {
            // With no record to read, what retention is deleting meanwhile looks like a hole.
            let expired = error
                .offsets()
                .is_some_and(|lost| lost.end <= self.cut.get());
            assert!(
                error.kind() == ErrorKind::Missing && expired && !reads_records,
                "{error}"
            );
        }
        self.borders
            .borrow_mut()
            .extend([offsets.start, offsets.end]);
    }

    async fn write(&self, fork: bool) {
        if fork {
            let live = self.live();
            let end = self.run.pick((self.cut.get() + 1).min(live.end)..=live.end);
            let kept = live
                .history
                .entries()
                .iter()
                .copied()
                .filter(|entry| entry.1 < end);
            let epoch = live.history.latest_epoch().unwrap() + 1;
            let history = EpochHistory::new(kept.chain([(epoch, end)])).unwrap();
            self.branches.borrow_mut().push(Branch { history, end });
            self.borders.borrow_mut().retain(|border| *border <= end);
            self.run.note("fork", end);
        }
        for _ in 0..self.run.pick(1..5) {
            self.run.nap(30).await;
            if self.run.chance(0.75) {
                self.tier(&self.handle().await, true).await;
                continue;
            }
            let catalog = Arc::new(Older(stack(&self.store), Mutex::default()));
            let log = RemoteLog::new(Arc::new(self.store.bucket()), catalog, partition());
            log.set_history(self.live().history);
            self.unrecorded_fork.set(self.unrecorded_fork.get() || fork);
            self.run.note("upload by an older version", 0);
            self.tier(&log, false).await;
        }
    }

    async fn retain(&self, allowed: bool) {
        if allowed && self.run.chance(0.6) {
            let cut = (self.cut.get() + self.run.pick(1..25_i64)).min(self.live().end);
            self.cut.set(cut);
            self.run.nap(100).await;
            let log = self.handle().await;
            let deleted = log
                .apply_retention(Retention::BelowOffset(cut))
                .await
                .unwrap();
            if !deleted.is_empty() {
                self.run.note("retention", cut);
            }
        }
    }

    async fn tamper(&self) {
        let objects = self.store.objects();
        self.run.nap(200).await;
        for key in keys(&objects)
            .await
            .into_iter()
            .filter(|key| key.contains(SUMMARY))
        {
            let bytes = get_object(&objects, &key).await;
            let event = match self.run.pick(0..8) {
                0 => {
                    crate::support::segments::delete_object(&objects, &key).await;
                    "summary deleted"
                }
                1 => {
                    let mut damaged = bytes.to_vec();
                    damaged[self.run.pick(0..bytes.len())] ^= 1;
                    put_object(&objects, &key, damaged).await;
                    "summary damaged"
                }
                _ => "summary kept",
            };
            self.run.note(event, 0);
            self.summaries.borrow_mut().push((key, bytes));
        }
        let old = self.summaries.borrow().clone();
        if !old.is_empty() && self.run.chance(0.4) {
            let (key, bytes) = self.run.choose(&old);
            put_object(&objects, &key, bytes).await;
            self.run.note("summary put back", 0);
        }
    }

    /// A read among the changes. It may be stale, but it may not be wrong about what is absent.
    async fn read(&self) {
        // This is before the branch that is being tiered, and after all that was.
        let tiered = self.borders.borrow().last().copied().unwrap_or(0);
        let since = self.branches.borrow().len();
        self.run.nap(100).await;
        let log = self.handle().await;
        let committed = self.run.chance(0.5);
        let from = self.run.pick(0..=tiered);
        if from > log.view().await.unwrap().high_watermark {
            self.run.note("read beyond a stale end", from);
        }
        let mut stream = if committed {
            log.committed_batches(from)
        } else {
            log.batches(from)
        };
        let mut read = Vec::new();
        let mut error = None;
        while let Some(next) = stream.next().await {
            match next {
                Ok(batch) => read.push(batch),
                Err(failure) => error = Some(failure),
            }
        }
        let branches = self.branches.borrow();
        let explains = |branch: &Branch| branch.read(from, committed).starts_with(&read);
        // A committed read that a fork overtakes has judged each transaction by the branch of its time.
        let judged = |batch: &Batch| {
            branches
                .iter()
                .any(|b| b.read(batch.base_offset(), true).first() == Some(batch))
        };
        let forked = branches[0].history != self.live().history;
        assert!(
            branches.iter().any(explains) || (committed && forked && read.iter().all(judged)),
            "from {from}, committed {committed}: no branch has {read:?}"
        );
        let Some(error) = error else { return };
        let shortened = branches[since.saturating_sub(3)..]
            .iter()
            .any(|b| b.end < from);
        let explained = match error.kind() {
            ErrorKind::BelowStart => error.offsets().unwrap().end <= self.cut.get(),
            ErrorKind::BeyondEnd => shortened || self.unrecorded_fork.get(),
            ErrorKind::Diverged => forked,
            _ => false,
        };
        assert!(
            explained,
            "from {from}, committed {committed}, after {:?}: {error:?}",
            read.last()
        );
        if error.kind() == ErrorKind::BelowStart {
            self.run.note("read below the start", from);
        }
    }

    async fn check(&self) {
        let live = self.live();
        let cut = self.cut.get();
        let fresh = self.start().await.1;
        let old = self.handle().await;
        // Before anything else, so that it rests on the summary.
        let read: Vec<_> = fresh.batches(cut).try_collect().await.unwrap();
        assert_eq!(read, live.read(cut, false), "a new process, from {cut}");

        if self.unrecorded_fork.take() {
            sleep(secs(600)).await;
            let logs = Vec::from_iter(self.processes.borrow().iter().map(|p| p.1.clone()));
            for log in logs {
                log.refresh().await.unwrap();
            }
        }
        old.refresh().await.unwrap();
        for (who, log) in [("a new process", fresh), ("an old handle", old)] {
            let Range { start, end } = extent(&log).await;
            assert!(
                start <= cut && end == live.end,
                "{who} has {start}..{end}, and the log is {cut}..{}",
                live.end
            );
            let from = self.run.pick(start..=end);
            let read: Vec<_> = log.committed_batches(from).try_collect().await.unwrap();
            // A transaction whose records retention took need not hold back the plain ones after it.
            let is_forgotten = start >= (end - 1) / PERIOD * PERIOD + 2;
            if !(is_forgotten && read == live.read(from, false)) {
                assert_eq!(read, live.read(from, true), "{who}, committed from {from}");
            }
            let all: Vec<_> = log.batches(start).try_collect().await.unwrap();
            assert_eq!(all, live.read(start, false), "{who}");
        }
    }
}
