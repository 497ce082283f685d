//! Three replicas tier one partition at once, each through an entry point of its own, over a faulty store.
//!
//! Between rounds leaders change, cleanly or not, and a deposed one may go on. Replicas are rebuilt from the middle
//! of a transaction, the cleaner runs, records are deleted and objects are lost. In a round, writers race each other,
//! retention, a sweep and a reader, and are killed. Each deletes its files as soon as it is told that it may.
//!
//! After each round the leader tiers once more, which must succeed, and a new reader must get exactly the model's log.

mod model;
mod replica;

use std::cell::Cell;
use std::sync::Arc;

use futures::{FutureExt, StreamExt, TryStreamExt};
use segue::format::{Batch, Position};
use segue::log::{RemoteLog, Retention};
use segue::replication::State;
use segue::storage::StoreOptions;
use segue::{Error, ErrorKind};
use tokio::time::{sleep, timeout};

use self::model::Branch;
use self::replica::{Replica, partition};
use crate::buffer::interleave::interleave;
use crate::buffer::seeds::{Run, assert_repeatable, run_seeds};
use crate::log::harness::{extent, stack};
use crate::support::segments::{INDEXES, LOG, MANIFEST, delete_object, key};
use crate::support::store::{Fault, Operation, TestStore};
use crate::support::writer::Entry;
use crate::support::{ms, secs};

const EVENTS: &[&str] = &[
    "unclean election",
    "fork at 0",
    "wrote a dead branch",
    "fenced",
    "rebuilt within a transaction",
    "cleaned",
    "cleaned for a dead branch",
    "records deleted",
    "object lost",
    "killed",
    "swept",
    "expired",
    "held by the cursor",
];

const ROUNDS: usize = 6;

#[test]
fn racing_writers_of_every_kind_leave_the_models_log() {
    run_seeds("simulation::writers", 100, EVENTS, simulate);
}

#[test]
fn a_seed_gives_the_same_trace_every_time() {
    assert_repeatable(simulate);
}

struct World {
    run: Arc<Run>,
    store: TestStore,
    is_compacted: bool,
    live: Branch,
    /// Every branch that was ever written, as far as it came.
    past: Vec<Branch>,
    /// The highest epoch that the bucket is sure to know of.
    recorded: i32,
    deleted_below: i64,
    /// The highest start that retention may have set.
    expired_below: Cell<i64>,
    /// How far the cursor has read, on which branch.
    cursor: Option<Branch>,
    /// Whether an object was taken from the bucket before this round.
    is_damaged: bool,
}

async fn simulate(run: Arc<Run>) {
    let mut world = World {
        store: TestStore::default().with_pages(run.choose(&[20, 1000])),
        is_compacted: run.chance(0.3),
        live: Branch::new(),
        past: Vec::new(),
        recorded: 0,
        deleted_below: 0,
        expired_below: Cell::new(0),
        cursor: None,
        is_damaged: false,
        run: run.clone(),
    };
    // The first is the leader.
    let mut replicas = Vec::from_iter((0..3).map(|_| world.replica(0)));
    for _ in 0..ROUNDS {
        world.between_rounds(&mut replicas).await;
        world.round(&mut replicas).await;

        world.store.heal();
        let leader = &mut replicas[0];
        run.note("the leader's last upload", leader.entry as i64);
        leader.roll();
        if world.is_damaged {
            leader.restart(&world.store);
        }
        leader
            .writer
            .tier(&leader.disk)
            .await
            .expect("the leader's last upload");
        if leader.entry != Entry::Segment || leader.bases.len() > 1 {
            world.recorded = world.live.epoch();
        }
        world.check().await;
    }
}

impl World {
    fn replica(&self, start: i64) -> Replica {
        let entry = self
            .run
            .choose(&[Entry::Folder, Entry::Segment, Entry::Tiers]);
        self.run.note("new replica", entry as i64);
        Replica::new(entry, &self.store, &self.live, start, self.is_compacted)
    }

    async fn log(&self) -> RemoteLog {
        stack(&self.store).log_by_id(partition()).await.unwrap()
    }

    async fn between_rounds(&mut self, replicas: &mut [Replica]) {
        let run = self.run.clone();
        let tiered = self.live.end();
        self.store.age_objects();
        if !self.is_compacted && run.chance(0.3) {
            let start = run.pick(self.deleted_below..=tiered);
            replicas[run.pick(1..3)] = self.replica(start);
            if self.live.open_at(start).next().is_some() {
                run.note("rebuilt within a transaction", start);
            }
        }
        let mut lost = tiered;
        if run.chance(0.4) {
            lost = self.elect(replicas);
        }
        for (number, replica) in replicas.iter_mut().enumerate() {
            if number == 0 || replica.log.epoch() == self.live.epoch() || run.chance(0.5) {
                self.rebuild_if_misled(replica);
                replica.writer.leads = number == 0;
                replica.follow(&self.live);
            }
        }
        self.write(replicas);
        for replica in replicas
            .iter_mut()
            .filter(|replica| replica.log.epoch() == self.live.epoch())
        {
            if self.is_compacted && run.chance(0.6) {
                replica.clean(run.chance(0.3));
                run.note("cleaned", replica.cleaned_below);
            }
        }
        if run.chance(0.15) {
            // Only a start inside a file tells a deletion from retention.
            let start = run.pick(self.deleted_below..=self.live.end());
            let bases = &replicas[0].bases;
            if (bases[0]..self.live.end()).contains(&start) && !bases.contains(&start) {
                self.deleted_below = start;
                run.note("records deleted", start);
            }
        }
        // A replica that is not told keeps no more than the others.
        replicas[0].disk.delete_records(self.deleted_below);
        self.is_damaged =
            !self.is_compacted && run.chance(0.2) && self.damage(replicas[0].bases[0]..lost).await;
        self.move_cursor().await;
    }

    /// One whose cleaner has gone by a dead branch lacks records itself, which no bucket can put right.
    fn rebuild_if_misled(&self, replica: &mut Replica) {
        if replica.cleaner_saw > replica.log.shared_with(&self.live) {
            self.run
                .note("cleaned for a dead branch", replica.cleaned_below);
            *replica = self.replica(0);
        }
    }

    /// Returns where the new leader goes on.
    fn elect(&mut self, replicas: &mut [Replica]) -> i64 {
        let mut fork = self.live.end();
        if self.run.chance(0.6) {
            fork = self.run.pick(self.deleted_below..=fork);
            self.run.note(
                if fork == 0 {
                    "fork at 0"
                } else {
                    "unclean election"
                },
                fork,
            );
        }
        self.past.push(self.live.clone());
        let leader = self.run.pick(1..3);
        self.rebuild_if_misled(&mut replicas[leader]);
        replicas[leader].follow(&self.live);
        replicas.swap(0, leader);
        self.live.fork(fork, self.live.epoch() + 1);
        self.expired_below.set(self.expired_below.get().min(fork));
        fork
    }

    /// The leader appends, and so does one that has not heard that it is deposed.
    fn write(&mut self, replicas: &mut [Replica]) {
        for _ in 0..self.run.pick(1..20) {
            self.live.append(&self.run);
            for replica in &mut *replicas {
                let mut log = replica.log.clone();
                if log.epoch() == self.live.epoch() {
                    log = self.live.clone();
                } else if replica.writer.leads {
                    log.append(&self.run);
                    self.run.note("wrote a dead branch", log.end());
                }
                replica.follow(&log);
                if self.run.chance(0.2) {
                    replica.roll();
                }
            }
        }
        self.past
            .extend(replicas.iter().map(|replica| replica.log.clone()));
    }

    /// Loses an object of a segment that the leader has a good copy of.
    async fn damage(&self, offsets: std::ops::Range<i64>) -> bool {
        let mut segments = self.log().await.segments().await.unwrap();
        segments.retain(|s| {
            let is_live = s.leader_epochs().epoch_at(s.end_offset())
                == self.live.history.epoch_at(s.end_offset());
            is_live && offsets.contains(&s.start_offset()) && offsets.contains(&s.end_offset())
        });
        if !segments.is_empty() {
            let segment = self.run.choose(&segments);
            delete_object(
                &self.store.objects(),
                &key(&segment, self.run.choose(&[LOG, INDEXES, MANIFEST])),
            )
            .await;
            self.run.note("object lost", segment.start_offset());
        }
        !segments.is_empty()
    }

    async fn move_cursor(&mut self) {
        let start = self.expired_below.get().max(self.deleted_below);
        if self.cursor.as_ref().is_some_and(|read| read.end() >= start) && self.run.chance(0.7) {
            return;
        }
        let state = State::from_store(self.store.objects(), &StoreOptions::default()).unwrap();
        state
            .remove_cursor(partition().name(), "standby")
            .await
            .unwrap();
        self.cursor = None;
        // It is above any start that the bucket may still have from a dead branch.
        let start = start.max(extent(&self.log().await).await.start);
        if start <= self.live.end() && self.run.chance(0.5) {
            let mut read = self.live.clone();
            let offset = self.run.pick(start..=self.live.end());
            let at = Position::at(offset);
            drop(
                state
                    .create_cursor(&partition(), "standby", at, &read.history)
                    .await
                    .unwrap(),
            );
            read.fork(offset, i32::MAX);
            self.run.note("cursor", offset);
            self.cursor = Some(read);
        }
    }

    async fn round(&self, replicas: &mut [Replica]) {
        let run = self.run.clone();
        self.store.set_rule(move |request| {
            run.say(format_args!("{:?} {}", request.operation, request.key));
            match run.pick(0..30) {
                0 => Fault::Error,
                1 => Fault::LostReply,
                2 => Fault::Delay(ms(run.pick(20..500))),
                ..10 if request.operation == Operation::Delete => {
                    Fault::Delay(ms(run.pick(20..900)))
                }
                _ => Fault::Delay(ms(run.pick(0..10))),
            }
        });
        let mut actors = vec![
            self.sweep().boxed_local(),
            self.read().boxed_local(),
            self.retain().boxed_local(),
        ];
        actors.extend(
            replicas
                .iter_mut()
                .map(|replica| self.act(replica).boxed_local()),
        );
        interleave(actors).await;
        // The writes of those that were killed have landed by now.
        sleep(secs(5)).await;
    }

    async fn act(&self, replica: &mut Replica) {
        let run = &self.run;
        let is_deposed = replica.log.epoch() < self.live.epoch();
        run.nap(300).await;
        run.say(format_args!(
            "{:?} tiers {:?} to {} under {:?}",
            replica.entry,
            replica.bases,
            replica.log.end(),
            replica.log.history
        ));
        let life = if run.chance(0.3) {
            ms(run.pick(0..200))
        } else {
            secs(3600)
        };
        match timeout(life, replica.writer.tier(&replica.disk)).await {
            Ok(Ok(())) => {}
            Ok(Err(error)) => self.explain(&error, is_deposed),
            Err(_) => {
                run.note("killed", replica.entry as i64);
                replica.restart(&self.store);
                replica.writer.learn(&replica.disk);
            }
        }
        if !self.is_compacted && !self.is_damaged && !is_deposed && run.chance(0.5) {
            replica.delete_tiered();
        }
        if run.chance(0.15) {
            let cut = run.pick(0..=replica.log.end());
            if replica.log.epoch() >= self.recorded {
                self.allow_expiry(cut.min(replica.log.shared_with(&self.live)));
            }
            run.note("retention by a replica", cut);
            match replica.writer.retain(Retention::BelowOffset(cut)).await {
                Ok(held_by) => held_by
                    .iter()
                    .for_each(|_| run.note("held by the cursor", cut)),
                Err(error) => self.explain(&error, is_deposed),
            }
        }
    }

    fn explain(&self, error: &Error, is_deposed: bool) {
        match error.kind() {
            ErrorKind::Diverged if is_deposed => self.run.note("fenced", 0),
            ErrorKind::Missing | ErrorKind::Corrupt if self.is_damaged => {}
            _ => panic!("an error with no cause: {error:?}"),
        }
    }

    fn allow_expiry(&self, cut: i64) {
        let needed = self
            .cursor
            .as_ref()
            .map_or(cut, |read| read.shared_with(&self.live));
        self.expired_below
            .set(self.expired_below.get().max(cut.min(needed)));
    }

    /// As the command does, with no history.
    async fn retain(&self) {
        if self.run.chance(0.2) {
            let cut = self.run.pick(0..=self.live.end());
            self.allow_expiry(cut);
            self.run.nap(400).await;
            self.run.note("retention", cut);
            let expired = self
                .log()
                .await
                .apply_retention(Retention::BelowOffset(cut))
                .await
                .unwrap();
            expired
                .iter()
                .for_each(|segment| self.run.note("expired", segment.start_offset()));
        }
    }

    async fn sweep(&self) {
        self.run.nap(200).await;
        let swept = stack(&self.store)
            .delete_orphans(&partition(), secs(24 * 3600))
            .await
            .unwrap();
        swept.iter().for_each(|_| self.run.note("swept", 0));
    }

    /// A read among the changes may be stale or fail, but it gives only records that were committed.
    async fn read(&self) {
        self.run.nap(400).await;
        let log = self.log().await;
        let mut batches = log.committed_batches(extent(&log).await.start);
        while let Some(next) = batches.next().await {
            let batch = match next {
                Err(error) if error.kind() == ErrorKind::BelowStart => return,
                Err(error) => return self.explain(&error, self.recorded < self.live.epoch()),
                Ok(batch) => batch,
            };
            let at = batch.base_offset();
            let has = |log: &Branch| {
                at < log.end() && log.batch(at) == batch && log.committed(at..at + 1) == [at]
            };
            assert!(
                batch.is_control() || self.past.iter().any(has),
                "{batch:?} was never committed"
            );
        }
    }

    async fn check(&self) {
        let log = self.log().await;
        let live = &self.live;
        let offsets = extent(&log).await;
        let latest = self.expired_below.get().max(self.deleted_below);
        assert!(
            (self.deleted_below..=latest).contains(&offsets.start) && offsets.end == live.end(),
            "the bucket has {offsets:?}, and the log {}..={latest} to {}",
            self.deleted_below,
            live.end()
        );
        let all: Vec<Batch> = log.batches(offsets.start).try_collect().await.unwrap();
        assert!(
            all.iter()
                .all(|batch| *batch == live.batch(batch.base_offset())),
            "{all:?}"
        );
        assert!(
            self.is_compacted || all.len() == offsets.clone().count(),
            "{offsets:?} has {all:?}"
        );

        // A transaction that is open holds back what follows, unless all its records lie below the start.
        let stable = log.last_stable_offset().await.unwrap();
        let mut open = live.open_at(offsets.end).chain([offsets.end]).peekable();
        let earliest = offsets.start.max(*open.peek().unwrap());
        let latest = open.find(|at| *at >= offsets.start).unwrap();
        assert!(
            (earliest..=latest).contains(&stable),
            "it is stable to {stable}, not {earliest}..={latest}"
        );
        let read: Vec<Batch> = log
            .committed_batches(offsets.start)
            .try_collect()
            .await
            .unwrap();
        let read = Vec::from_iter(
            read.iter()
                .filter(|batch| !batch.is_control())
                .map(Batch::base_offset),
        );
        let committed = live.committed(offsets.start..stable);
        if self.is_compacted {
            assert!(
                read.iter().all(|at| committed.contains(at)),
                "{read:?} is not among {committed:?}"
            );
            assert_eq!(live.table(&read), live.table(&committed));
        } else {
            assert_eq!(read, committed);
        }
        let found = stack(&self.store)
            .verify(&partition(), |_, _| {})
            .await
            .unwrap();
        assert!(found.problems.is_empty(), "{:?}", found.problems);
    }
}
