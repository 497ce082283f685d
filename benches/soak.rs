//! Whether memory, tasks, descriptors and tracked readers stay flat while readers come and go.
//!
//! Readers of every habit run against a store with light faults. A wrong byte or an error ends the
//! run. The first third of the time is for caches and pools to fill; the last is then held against
//! the second.

#[allow(dead_code)]
#[path = "support/mod.rs"]
mod support;

use std::fs;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use segue::Segue;
use segue::prefetch::PrefetchOptions;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::support::child::{self, Meter};
use crate::support::log::Log;
use crate::support::options::Options;
use crate::support::readers::{Reader, Source};
use crate::support::report::{self, Targets};
use crate::support::run::{Run, resident};
use crate::support::s3::{Faults, Model};
use crate::support::stage::Stage;
use crate::support::{KIB, MIB, Result, mib};

const MINUTES: u64 = 10;

/// Together they hold twelve times the budget, so the cache never stops evicting.
const PARTITIONS: u64 = 64;
const BUDGET: u64 = 64 * MIB;

/// With their pauses they take some tens of MiB a second, which leaves the machine to other work.
const READERS: u64 = 12;
const PAUSE: Duration = Duration::from_millis(100);

/// The chance of each kind of fault.
const FAULT_CHANCE: f64 = 0.005;

/// The gauges swing with every read, so each row is the mean of this many samples, one a second.
const SAMPLES_PER_ROW: usize = 30;

/// Each gauge, and by how much its mean may rise by chance, on top of [`GROWTH`].
const GAUGES: [(&str, f64); 4] = [
    ("RSS, MiB", 0.0),
    ("Tasks", 2.0),
    ("Descriptors", 2.0),
    ("Tracked readers", 2.0),
];

/// Well below the two thirds by which a steady leak from nothing would rise between the thirds.
const GROWTH: f64 = 0.1;

type Sample = [f64; GAUGES.len()];

fn main() -> ExitCode {
    support::main(conduct, Soak::measure)
}

fn conduct(options: &Options) -> Result<()> {
    let named = options.filters.iter().any(|filter| filter == "soak");
    let Some(minutes) = options.minutes.or(named.then_some(MINUTES)) else {
        println!("soak: skipped; run `cargo bench --bench soak -- --minutes {MINUTES}`");
        return Ok(());
    };
    let log = Log::linked(3, 4 * MIB);
    let stage = Stage::new((0..PARTITIONS).map(|partition| log.partition(partition)))?;
    stage.server.set_faults(Faults {
        throttle: FAULT_CHANCE,
        error: FAULT_CHANCE,
        reset: FAULT_CHANCE,
        cut: FAULT_CHANCE,
        silent: FAULT_CHANCE,
        ..Faults::default()
    });
    report::section(
        "soak",
        format!(
            "{READERS} readers at a time for {minutes} minutes, with a budget of {} MiB. Each row \
             has the means of {SAMPLES_PER_ROW} s.",
            mib(BUDGET)
        ),
    );
    let run = stage.run(Model::s3(), &Soak { log, minutes })?;
    println!(
        "\n{} requests, {} faults, {:.0} MiB downloaded, {:.0} s of CPU, peak RSS {:.0} MiB.",
        run.server.requests,
        run.server.faults,
        mib(run.server.bytes_out),
        run.cpu_seconds,
        mib(run.peak_rss)
    );
    Ok(())
}

#[derive(Debug, Serialize, Deserialize)]
struct Soak {
    log: Log,
    minutes: u64,
}

impl Soak {
    /// Prints its own tables, since they are wanted while it runs.
    async fn measure(self) -> Result<Run> {
        let segue = child::open(PrefetchOptions::default().memory(BUDGET)).await?;
        let meter = Meter::start()?;
        let visits = Arc::new(AtomicU64::new(0));
        let mut readers = JoinSet::new();
        for seed in 0..READERS {
            readers.spawn(churn(segue.clone(), self.log, seed, visits.clone()));
        }
        report::header("Seconds", &GAUGES.map(|(name, _)| name));
        let mut samples: Vec<Sample> = Vec::new();
        for second in 1..=self.minutes * 60 {
            if let Ok(Some(ended)) = timeout(Duration::from_secs(1), readers.join_next()).await {
                ended??;
            }
            samples.push(sample(&segue)?);
            if samples.len().is_multiple_of(SAMPLES_PER_ROW) {
                report::row(second, &mean(&samples[samples.len() - SAMPLES_PER_ROW..]));
            }
        }
        judge(&samples);
        let visits = visits.load(Ordering::Relaxed);
        println!("\n{visits} readers came and went, and every byte that they took was right.");
        meter.stop(0, Vec::new())
    }
}

fn sample(segue: &Segue) -> Result<Sample> {
    Ok([
        mib(resident("self", "VmRSS")?),
        Handle::current().metrics().num_alive_tasks() as f64,
        fs::read_dir("/proc/self/fd")?.count() as f64,
        segue.prefetcher().stats().readers as f64,
    ])
}

fn mean(samples: &[Sample]) -> Sample {
    std::array::from_fn(|gauge| {
        samples.iter().map(|sample| sample[gauge]).sum::<f64>() / samples.len() as f64
    })
}

fn judge(samples: &[Sample]) {
    let third = samples.len() / 3;
    let second = mean(&samples[third..2 * third]);
    let last = mean(&samples[2 * third..]);
    let mut targets = Targets::default();
    for (((name, slack), second), last) in GAUGES.into_iter().zip(second).zip(last) {
        let what = format!(
            "{name}: flat in the last third, after {}",
            report::figure(second)
        );
        targets.at_most(what, last, second * (1.0 + GROWTH) + slack);
    }
    targets.print();
}

/// What a reader does with its visit.
#[derive(Clone, Copy)]
enum Habit {
    /// Reads a whole partition.
    Walks(Reader),
    /// Is dropped at any point of such a walk.
    Cancelled(Reader),
    /// Takes a small range.
    Random,
    /// Stops for seconds with its stream open, then reads on.
    Stalls,
    /// Drops its stream midway.
    Abandons,
}

const HABITS: [Habit; 7] = [
    Habit::Walks(Reader::Whole),
    Habit::Walks(Reader::Kafka),
    Habit::Cancelled(Reader::Whole),
    Habit::Cancelled(Reader::Kafka),
    Habit::Random,
    Habit::Stalls,
    Habit::Abandons,
];

/// One reader after another, until one fails.
async fn churn(segue: Segue, log: Log, seed: u64, visits: Arc<AtomicU64>) -> Result<()> {
    let mut rng = StdRng::seed_from_u64(seed);
    loop {
        let source = Source::new(log.partition(rng.random_range(0..PARTITIONS)))?;
        let habit = HABITS[rng.random_range(0..HABITS.len())];
        habit.visit(&segue, &source, &mut rng).await?;
        visits.fetch_add(1, Ordering::Relaxed);
        sleep(PAUSE).await;
    }
}

impl Habit {
    async fn visit(self, segue: &Segue, source: &Source, rng: &mut StdRng) -> Result<()> {
        let segment = rng.random_range(0..source.log.segments);
        let start = rng.random_range(0..source.log.segment_bytes / 2);
        match self {
            Self::Walks(reader) => reader.walk(segue, source, PAUSE).await.map(drop),
            Self::Cancelled(reader) => {
                let wait = Duration::from_millis(rng.random_range(0..200));
                match timeout(wait, reader.walk(segue, source, Duration::ZERO)).await {
                    Ok(walked) => walked.map(drop),
                    Err(_) => Ok(()),
                }
            }
            Self::Random => {
                let length = rng.random_range(1..=64 * KIB);
                let fetch = source.fetch(segue, segment, start, Some(length)).await?;
                fetch.finish().await
            }
            Self::Stalls | Self::Abandons => {
                let mut fetch = source.fetch(segue, segment, start, None).await?;
                fetch.take_until(start + MIB).await?;
                if matches!(self, Self::Abandons) {
                    return Ok(());
                }
                let stall = Duration::from_secs(rng.random_range(1..=20));
                sleep(stall).await;
                fetch.finish().await
            }
        }
    }
}
