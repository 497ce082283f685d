//! Scores the planner against an [oracle], in simulated time.
//!
//! `cargo test --release --lib scores -- --ignored --nocapture` prints the table for every workload.

mod consumers;
mod oracle;
mod planned;
mod store;

use std::time::Duration;

use self::consumers::Consumer::{self, Rounds, Streams};
use self::consumers::Consumers;
use self::oracle::Oracle;
use self::planned::Planned;
use self::store::{Command, Store};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const STEP: Duration = Duration::from_millis(1);

/// What stands between consumers and a store.
trait Subject {
    type Stream;
    type Request: Copy + PartialEq;

    fn pass(&mut self, now: Duration);
    /// `position` counts over all of the log's segments. The stream ends with the segment.
    fn open(&mut self, log: usize, position: u64) -> Self::Stream;
    /// The size of the stream's next piece, or 0 if it must wait.
    fn take(&mut self, stream: &mut Self::Stream) -> u64;
    fn close(&mut self, stream: Self::Stream);
    fn arrived(&mut self, request: Self::Request, bytes: u64);
    fn commands(&mut self) -> Vec<Command<Self::Request>>;
}

#[derive(Debug, Clone)]
struct Workload {
    consumer: Consumer,
    /// The MiB/s that a consumer could take.
    appetite: u64,
    budget: u64,
    segment: u64,
    /// In each log.
    bytes: u64,
    /// In MiB/s.
    link: u64,
    /// The median time to a first byte, in ms.
    latency: f64,
}

/// Means over the seeds.
#[derive(Debug, Default, Clone, Copy)]
struct Score {
    seconds: f64,
    requests_a_gib: f64,
    /// Bytes downloaded for each one delivered.
    amplification: f64,
    /// In seconds.
    unserved: f64,
}

impl Workload {
    /// A cold start, and then ten seconds of the link or at least eight fetches of each log. `budget` is in MiB.
    fn new(consumer: Consumer, budget: u64, link: u64) -> Self {
        let (Streams(logs) | Rounds(logs)) = consumer;
        let bytes = (10 * link / logs as u64).max(8).next_power_of_two() * MIB;
        Self {
            consumer,
            appetite: 2000,
            budget: budget * MIB,
            segment: bytes.min(16 * MIB),
            bytes,
            link,
            latency: 26.0,
        }
    }

    fn logs(&self) -> usize {
        let (Streams(logs) | Rounds(logs)) = self.consumer;
        logs
    }

    fn segments(&self) -> u64 {
        self.bytes / self.segment
    }

    fn score<S: Subject>(&self, seeds: u64, subject: impl Fn() -> S) -> Score {
        let mut score = Score::default();
        let total = self.logs() as u64 * self.bytes;
        for seed in 0..seeds {
            let mut subject = subject();
            let mut now = Duration::ZERO;
            let mut store = Store::new(self.link, self.latency, seed);
            let mut consumers = Consumers::new(self, seed);
            while consumers
                .positions
                .iter()
                .any(|position| *position < self.bytes)
            {
                now += STEP;
                assert!(now.as_secs() < 3600, "seed {seed} is stuck: {self:?}");
                subject.pass(now);
                for (request, bytes) in store.step(now) {
                    subject.arrived(request, bytes);
                }
                consumers.step(&mut subject, now);
                subject
                    .commands()
                    .into_iter()
                    .for_each(|command| store.obey(command, now));
            }
            let all = (seeds * total) as f64;
            score.seconds += now.as_secs_f64() / seeds as f64;
            score.requests_a_gib += (store.started << 30) as f64 / all;
            score.amplification += store.downloaded as f64 / all;
            score.unserved += consumers.unserved.as_secs_f64() / seeds as f64;
        }
        score
    }

    fn planned(&self, seeds: u64) -> Score {
        self.score(seeds, || Planned::new(self))
    }

    fn oracle_seconds(&self, seeds: u64) -> f64 {
        let time = |request| self.score(seeds, || Oracle::new(self, request)).seconds;
        oracle::REQUESTS
            .map(time)
            .into_iter()
            .fold(f64::MAX, f64::min)
    }
}

fn workloads() -> Vec<(String, Workload)> {
    let mut all = Vec::new();
    let flat = |budget, link| Workload::new(Streams(1), budget, link);
    for size in [1, 16, 128] {
        let segment = size * MIB;
        let bytes = 1024 * MIB;
        all.push((
            format!("flat out, {size} MiB segments"),
            Workload {
                segment,
                bytes,
                ..flat(32, 600)
            },
        ));
    }
    let long = Workload {
        segment: 128 * MIB,
        bytes: 2048 * MIB,
        ..flat(256, 600)
    };
    for (name, workload) in [
        (
            "flat out",
            Workload {
                link: 300,
                ..long.clone()
            },
        ),
        ("flat out", long.clone()),
        (
            "flat out",
            Workload {
                bytes: 256 * MIB,
                ..flat(4, 600)
            },
        ),
        (
            "flat out, 2.5 ms away",
            Workload {
                latency: 2.5,
                budget: 32 * MIB,
                ..long.clone()
            },
        ),
        (
            "flat out, 300 ms away",
            Workload {
                latency: 300.0,
                ..long.clone()
            },
        ),
        (
            "paced",
            Workload {
                appetite: 150,
                bytes: 512 * MIB,
                ..flat(256, 600)
            },
        ),
        (
            "paced",
            Workload {
                appetite: 150,
                bytes: 512 * MIB,
                ..flat(32, 600)
            },
        ),
        (
            "8 paced streams",
            Workload {
                appetite: 50,
                ..Workload::new(Streams(8), 64, 600)
            },
        ),
        ("200 streams", Workload::new(Streams(200), 256, 600)),
        (
            "a broker's 1 partition",
            Workload {
                appetite: 350,
                bytes: 1024 * MIB,
                ..Workload::new(Rounds(1), 256, 600)
            },
        ),
        (
            "a broker's 32 partitions",
            Workload {
                appetite: 450,
                bytes: 32 * MIB,
                ..Workload::new(Rounds(32), 256, 600)
            },
        ),
    ] {
        all.push((name.to_owned(), workload));
    }
    for link in [25, 100, 600] {
        for partitions in [1, 8, 32, 128, 512] {
            for budget in [32, 256, 1024] {
                all.push((
                    format!("{partitions} partitions"),
                    Workload::new(Rounds(partitions), budget, link),
                ));
            }
        }
    }
    all
}

#[test]
#[ignore = "it takes minutes"]
fn scores() {
    const SEEDS: u64 = 10;
    println!(
        "| Workload | Budget, MiB | Link, MiB/s | Time / the oracle's | Requests a GiB | Downloaded / delivered |"
    );
    println!("|---|--:|--:|--:|--:|--:|");
    for (name, workload) in workloads() {
        let score = workload.planned(SEEDS);
        let budget = workload.budget / MIB;
        let link = workload.link;
        let time = score.seconds / workload.oracle_seconds(SEEDS);
        let Score {
            requests_a_gib,
            amplification,
            ..
        } = score;
        println!(
            "| {name} | {budget} | {link} | {time:.2} | {requests_a_gib:.0} | {amplification:.2} |"
        );
    }
}

#[test]
fn a_reader_flat_out_and_a_consumer_of_many_partitions_are_near_the_oracle() {
    let flat = Workload {
        bytes: 512 * MIB,
        ..Workload::new(Streams(1), 32, 600)
    };
    let broker = Workload {
        appetite: 450,
        bytes: 32 * MIB,
        ..Workload::new(Rounds(32), 256, 600)
    };
    for (workload, requests) in [(flat, 1150.0), (broker, 400.0)] {
        let score = workload.planned(2);
        let oracle = workload.oracle_seconds(2);
        let is_near = score.seconds <= 1.1 * oracle && score.amplification <= 1.01;
        assert!(
            is_near && score.requests_a_gib <= requests,
            "{score:?} against {oracle} s"
        );
    }
}

#[test]
fn no_link_budget_or_number_of_partitions_collapses_a_consumer() {
    for link in [25, 100] {
        for (count, budget) in [(8, 32), (32, 32), (32, 256), (64, 32), (128, 32)] {
            let workload = Workload::new(Rounds(count), budget, link);
            let score = workload.planned(1);
            let fair_round = count as f64 / link as f64;
            let share = fair_round * (workload.bytes / MIB) as f64 / score.seconds;
            // Where the end of a fetch cannot be kept until the next, it is downloaded twice.
            let (least, most) = if budget >= 3 * count as u64 {
                (0.9, 1.05)
            } else {
                (0.8, 1.2)
            };
            let is_fair = score.unserved <= (3.0 * fair_round).max(1.0);
            let is_frugal = score.amplification <= most && score.requests_a_gib <= 1536.0;
            assert!(
                share >= least && is_fair && is_frugal,
                "{share}: {score:?} of {workload:?}"
            );
        }
    }
}
