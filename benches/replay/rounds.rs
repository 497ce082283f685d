//! One Kafka consumer on many partitions, as a broker serves it.
//!
//! A round asks for 1 MiB of each partition, on ten threads, and ends when all have answered or at the
//! deadline. A fetch that is late runs on, its bytes are dropped, and the next round asks for them again.
//! Partitions that have answered go to the back, as in a fetch session.

use std::sync::Arc;
use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::StdRng};
use segue::Segue;
use segue::prefetch::{PrefetchMode, PrefetchOptions};
use serde::{Deserialize, Serialize};
use tokio::sync::{OnceCell, Semaphore, mpsc};
use tokio::time::{Instant, timeout_at};

use crate::support::child::{self, Meter};
use crate::support::log::Log;
use crate::support::options::Options;
use crate::support::readers::{FETCH, STEP_BACK, Source};
use crate::support::report::{self, Targets};
use crate::support::run::{Run, Runs};
use crate::support::s3::Model;
use crate::support::stage::{Stage, side_by_side};
use crate::support::{GIB, MIB, Result, mib};
use crate::{DEFAULT_BUDGET, FEW_SEEDS, Job, check_memory};

/// Kafka's `remote.log.reader.threads` and `remote.fetch.max.wait.ms`.
const THREADS: usize = 10;
const DEADLINE: Duration = Duration::from_millis(500);

pub const SEGMENT: u64 = 16 * MIB;

/// In MiB/s.
pub const LINKS: [u32; 3] = [25, 100, 600];

const PARTITIONS: u64 = 32;

/// A partition is warm once it has answered this often.
const WARM: u64 = 2;

/// The job of that consumer.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Rounds {
    pub log: Log,
    pub partitions: u64,
    pub budget: u64,
    /// A `PrefetchMode`, by name.
    pub mode: String,
    /// It stops then, if the logs have not ended.
    pub time: Duration,
}

/// A partition, and which of its segments the broker has the indexes of.
struct Remote {
    source: Source,
    indexed: Vec<OnceCell<()>>,
}

/// Where the consumer is in a partition.
struct Cursor {
    remote: Arc<Remote>,
    position: u64,
    answered: Instant,
}

impl Rounds {
    /// Runs the job against a server of its own.
    pub fn run(&self, model: Model) -> Result<Run> {
        let logs = (0..self.partitions).map(|partition| self.log.partition(partition));
        Stage::new(logs)?.run(model, &Job::Rounds(self.clone()))
    }

    /// Its one sample is the longest that a warm partition went without an answer, in seconds.
    pub async fn measure(self) -> Result<Run> {
        let options = PrefetchOptions::default().memory(self.budget);
        let segue = child::open(options.mode(self.mode.parse()?)).await?;
        let mut cursors = Vec::new();
        for partition in 0..self.partitions {
            let source = Source::new(self.log.partition(partition))?;
            let indexed = vec![OnceCell::new(); self.log.segments as usize];
            cursors.push(Cursor {
                remote: Arc::new(Remote { source, indexed }),
                position: 0,
                answered: Instant::now(),
            });
        }
        let threads = Arc::new(Semaphore::new(THREADS));
        let mut rng = StdRng::seed_from_u64(0);
        let meter = Meter::start()?;
        let mut delivered = 0;
        let mut unserved = Duration::ZERO;
        while !cursors.is_empty() && meter.elapsed() < self.time {
            let deadline = Instant::now() + DEADLINE;
            let (answer, mut answers) = mpsc::unbounded_channel();
            let mut served = Vec::new();
            for (index, cursor) in cursors.iter().enumerate() {
                let Ok(thread) = timeout_at(deadline, threads.clone().acquire_owned()).await else {
                    break;
                };
                let segue = segue.clone();
                let remote = cursor.remote.clone();
                let answer = answer.clone();
                let position = cursor.position;
                let step_back = rng.random_range(STEP_BACK);
                tokio::spawn(async move {
                    let outcome = remote.fetch(&segue, position, step_back).await;
                    // The round may be over.
                    let _ = answer.send(outcome.map(|()| index));
                    drop(thread);
                });
            }
            drop(answer);
            while let Ok(Some(index)) = timeout_at(deadline, answers.recv()).await {
                served.push(index?);
            }
            let now = Instant::now();
            for cursor in cursors.iter().filter(|c| c.position >= WARM * FETCH) {
                unserved = unserved.max(now - cursor.answered);
            }
            for index in served {
                (cursors[index].position, cursors[index].answered) =
                    (cursors[index].position + FETCH, now);
                delivered += FETCH;
            }
            cursors.retain(|cursor| cursor.position < self.log.bytes());
            cursors.sort_by_key(|cursor| cursor.answered);
        }
        meter.stop(delivered, vec![unserved.as_secs_f64()])
    }
}

impl Remote {
    async fn fetch(&self, segue: &Segue, position: u64, step_back: u64) -> Result<()> {
        let segment = position / SEGMENT;
        let start = position % SEGMENT;
        let indexes = || self.source.fetch_indexes(segue, segment);
        self.indexed[segment as usize]
            .get_or_try_init(indexes)
            .await?;
        let from = start.saturating_sub(step_back);
        let mut fetch = self.source.fetch(segue, segment, from, None).await?;
        fetch.take_until(start + FETCH).await.map(drop)
    }
}

/// Whether that consumer fills each link, wastes nothing and starves no partition.
pub fn rounds(options: &Options, targets: &mut Targets) -> Result<()> {
    let seeds = options.seeds.min(FEW_SEEDS);
    report::section(
        "rounds",
        format!(
            "One consumer reads {PARTITIONS} partitions of {} MiB segments to their ends, in Kafka's \
             rounds, with the default budget, over {seeds} seeds. Start-up is included.",
            mib(SEGMENT)
        ),
    );
    let figures = [
        "MiB/s",
        "Downloaded / delivered",
        "Requests a GiB",
        "Longest unserved, s",
        "Peak RSS, MiB",
    ];
    report::header("Link", &figures);
    for link in LINKS {
        // Ten seconds of the link, and at least one border.
        let segments = (10 * u64::from(link) * MIB)
            .div_ceil(PARTITIONS * SEGMENT)
            .max(2);
        let log = Log::linked(options.pick(segments, segments / 2), SEGMENT);
        let fair_round = mib(PARTITIONS * FETCH) / f64::from(link);
        let job = Rounds {
            log,
            partitions: PARTITIONS,
            budget: DEFAULT_BUDGET,
            mode: PrefetchMode::Across.to_string(),
            time: Duration::from_secs_f64(2.0 * fair_round * (log.bytes() / FETCH) as f64),
        };
        let shapes = [
            ("smooth", Model::s3().slice_kib),
            ("in bursts of 256 KiB", 256),
        ];
        let model = |slice_kib, seed| {
            Model {
                slice_kib,
                ..Model::s3()
            }
            .with_link(link)
            .with_seed(seed)
        };
        let models = shapes.map(|(_, slice)| (1..=seeds).map(move |seed| model(slice, seed)));
        let models = Vec::from_iter(models.into_iter().flatten());
        let mut all = side_by_side(link, &models, |model| job.run(model.clone()))?.into_iter();
        for (shape, _) in shapes {
            let runs = Runs(all.by_ref().take(seeds as usize).collect());
            let label = format!("{link} MiB/s, {shape}");
            let row = [
                runs.median(Run::rate),
                runs.median(Run::amplification),
                runs.median(|run| run.requests() * GIB as f64 / run.delivered as f64),
                runs.median(|run| run.samples[0]),
                runs.peak_rss(),
            ];
            report::row(&label, &row);
            let share = 100.0 * row[0] / f64::from(link);
            let least = if link < 600 { 90.0 } else { 85.0 };
            targets.at_least(format!("{label}: % of the link"), share, least);
            targets.at_most(format!("{label}: downloaded / delivered"), row[1], 1.05);
            targets.at_most(format!("{label}: requests a GiB"), row[2], 1500.0);
            let longest = (3.0 * fair_round).max(1.0);
            targets.at_most(format!("{label}: longest unserved, s"), row[3], longest);
            check_memory(targets, label, &runs, DEFAULT_BUDGET);
        }
    }
    Ok(())
}
