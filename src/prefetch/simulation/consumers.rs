//! Those who read: streams that go from end to end, and a Kafka consumer of many partitions.

use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use super::{KIB, MIB, STEP, Subject, Workload};

/// Kafka's `remote.log.reader.threads` and `remote.fetch.max.wait.ms`.
const THREADS: usize = 10;
const DEADLINE: Duration = Duration::from_millis(500);

#[derive(Debug, Clone, Copy)]
pub(super) enum Consumer {
    /// Readers of a log each, with a stream for each segment.
    Streams(usize),
    /// One consumer of so many partitions. A round takes 1 MiB of each, and ends when all have answered or at the
    /// deadline. A fetch that is too late runs on, and is made again.
    Rounds(usize),
}

struct Fetch<S: Subject> {
    stream: S::Stream,
    log: usize,
    position: u64,
    goal: u64,
    round: u64,
}

pub(super) struct Consumers<S: Subject> {
    workload: Workload,
    rng: SmallRng,
    pub(super) positions: Vec<u64>,
    /// When each log's reader is done with what it has taken. A Kafka consumer has one for all.
    busy_until: Vec<Duration>,
    fetches: Vec<Fetch<S>>,
    /// The logs, those that answered longest ago first, and when.
    order: Vec<(Duration, usize)>,
    /// The round's number and deadline, how many fetches it has begun, and which have answered.
    round: (u64, Duration, usize, Vec<usize>),
    /// The longest that a partition went without an answer, after its first two.
    pub(super) unserved: Duration,
}

impl<S: Subject> Consumers<S> {
    pub(super) fn new(workload: &Workload, seed: u64) -> Self {
        let logs = workload.logs();
        Self {
            workload: workload.clone(),
            rng: SmallRng::seed_from_u64(seed),
            positions: vec![0; logs],
            busy_until: vec![Duration::ZERO; logs],
            fetches: Vec::new(),
            order: Vec::from_iter((0..logs).map(|log| (Duration::ZERO, log))),
            round: (0, DEADLINE, 0, Vec::new()),
            unserved: Duration::ZERO,
        }
    }

    pub(super) fn step(&mut self, subject: &mut S, now: Duration) {
        match self.workload.consumer {
            Consumer::Streams(_) => self.step_streams(subject, now),
            Consumer::Rounds(_) => self.step_round(subject, now),
        }
    }

    fn time_for(&self, bytes: u64) -> Duration {
        Duration::from_secs_f64(bytes as f64 / (self.workload.appetite * MIB) as f64)
    }

    fn step_streams(&mut self, subject: &mut S, now: Duration) {
        let Workload { segment, bytes, .. } = self.workload;
        let mut open = Vec::from_iter((0..self.positions.len()).map(|_| None));
        self.fetches.drain(..).for_each(|fetch| {
            let log = fetch.log;
            open[log] = Some(fetch);
        });
        for (log, mut slot) in open.into_iter().enumerate() {
            while self.positions[log] < bytes && self.busy_until[log] < now + STEP {
                let position = self.positions[log];
                let fetch = slot.get_or_insert_with(|| Fetch {
                    stream: subject.open(log, position),
                    log,
                    position,
                    goal: position + segment,
                    round: 0,
                });
                let taken = subject.take(&mut fetch.stream);
                if taken == 0 {
                    break;
                }
                self.positions[log] += taken;
                self.busy_until[log] = self.busy_until[log].max(now) + self.time_for(taken);
                if let Some(done) = slot.take_if(|fetch| fetch.goal == position + taken) {
                    subject.close(done.stream);
                }
            }
            self.fetches.extend(slot);
        }
    }

    fn step_round(&mut self, subject: &mut S, now: Duration) {
        let (round, deadline, begun, answered) = &mut self.round;
        while now >= self.busy_until[0] && self.fetches.len() < THREADS && *begun < self.order.len()
        {
            let log = self.order[*begun].1;
            let start = self.positions[log];
            let back = self.rng.random_range(4 * KIB..20 * KIB);
            let position = start - back.min(start % self.workload.segment);
            *begun += 1;
            self.fetches.push(Fetch {
                stream: subject.open(log, position),
                log,
                position,
                goal: start + MIB,
                round: *round,
            });
        }
        let is_done = |fetch: &mut Fetch<S>| {
            while fetch.position < fetch.goal
                && let taken @ 1.. = subject.take(&mut fetch.stream)
            {
                fetch.position += taken;
            }
            fetch.position >= fetch.goal
        };
        for fetch in Vec::from_iter(self.fetches.extract_if(.., is_done)) {
            answered.extend((fetch.round == *round).then_some(fetch.log));
            subject.close(fetch.stream);
        }
        if answered.len() < self.order.len() && now < *deadline {
            return;
        }
        let round = *round;
        let answered = std::mem::take(answered);
        for (at, log) in &mut self.order {
            if self.positions[*log] >= 2 * MIB {
                self.unserved = self.unserved.max(now - *at);
            }
            if answered.contains(log) {
                self.positions[*log] += MIB;
                *at = now;
            }
        }
        self.order
            .retain(|(_, log)| self.positions[*log] < self.workload.bytes);
        self.order.sort_by_key(|(at, _)| *at);
        self.busy_until[0] = now + self.time_for(answered.len() as u64 * MIB);
        self.round = (round + 1, self.busy_until[0] + DEADLINE, 0, Vec::new());
    }
}
