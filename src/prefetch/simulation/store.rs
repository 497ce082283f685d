//! The benchmarks' model of S3, in steps of a millisecond.

use std::collections::VecDeque;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rand_distr::{Distribution, Exp1, StandardNormal};

use super::{KIB, MIB, STEP};

/// MiB/s.
const CONNECTION: u64 = 90;

/// As a download hands bytes on: its first at once, and then by the block or after 10 ms.
const BLOCK: u64 = 256 * KIB;
const LINGER: Duration = Duration::from_millis(10);

pub(super) enum Command<Id> {
    Start(Id, u64),
    Cancel(Id),
}

struct Request<Id> {
    id: Id,
    left: u64,
    answered_at: Duration,
    /// What has come and is not handed on, and when it will be.
    held: (u64, Duration),
}

pub(super) struct Store<Id> {
    /// MiB/s.
    link: u64,
    /// The median time to a first byte, in ms.
    latency: f64,
    rng: SmallRng,
    requests: VecDeque<Request<Id>>,
    idle_connections: u64,
    pub(super) started: u64,
    pub(super) downloaded: u64,
}

impl<Id: Copy + PartialEq> Store<Id> {
    pub(super) fn new(link: u64, latency: f64, seed: u64) -> Self {
        Self {
            link,
            latency,
            rng: SmallRng::seed_from_u64(seed),
            requests: VecDeque::new(),
            idle_connections: 0,
            started: 0,
            downloaded: 0,
        }
    }

    pub(super) fn obey(&mut self, command: Command<Id>, now: Duration) {
        let (id, left) = match command {
            Command::Start(id, bytes) => (id, bytes),
            Command::Cancel(id) => return self.requests.retain(|request| request.id != id),
        };
        let normal: f64 = StandardNormal.sample(&mut self.rng);
        let tail: f64 = Exp1.sample(&mut self.rng);
        let mut wait = self.latency * (0.4 * normal).exp();
        match self.rng.random_range(0..1000) {
            0 => wait += self.rng.random_range(200.0..1000.0),
            1..=30 => wait += 75.0 * tail,
            _ => {}
        }
        match self.idle_connections.checked_sub(1) {
            Some(rest) => self.idle_connections = rest,
            None => wait += 10.0,
        }
        self.started += 1;
        self.requests.push_back(Request {
            id,
            left,
            answered_at: now + Duration::from_secs_f64(wait / 1000.0),
            held: (0, now),
        });
    }

    /// Shares one step of the link evenly, and returns what is handed on.
    pub(super) fn step(&mut self, now: Duration) -> Vec<(Id, u64)> {
        let per_step = |rate: u64| rate * MIB * STEP.as_millis() as u64 / 1000;
        let mut flowing = Vec::from_iter(self.requests.iter_mut().filter(|r| r.answered_at <= now));
        flowing.sort_by_key(|request| request.left);
        let mut room = per_step(self.link);
        let count = flowing.len();
        let mut arrived = Vec::new();
        for (served, request) in flowing.into_iter().enumerate() {
            let fair = room / (count - served) as u64;
            let bytes = fair.min(per_step(CONNECTION)).min(request.left);
            room -= bytes;
            self.downloaded += bytes;
            request.left -= bytes;
            request.held.0 += bytes;
            if request.left == 0 || request.held.0 >= BLOCK || now >= request.held.1 {
                arrived.push((request.id, request.held.0));
                request.held = (0, now + LINGER);
            }
            self.idle_connections += u64::from(request.left == 0);
        }
        self.requests.retain(|request| request.left > 0);
        arrived
    }
}
