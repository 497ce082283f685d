//! Many readers on one prefetcher: far apart, close together, and stalled or gone.

use std::time::{Duration, Instant};

use segue::Segue;
use segue::prefetch::{PrefetchMode, PrefetchOptions};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use crate::support::child::{self, Meter};
use crate::support::log::Log;
use crate::support::options::Options;
use crate::support::readers::{Fetch, PAUSE, Reader, Source};
use crate::support::report::{self, Targets};
use crate::support::run::{Run, Runs, Spread};
use crate::support::s3::Model;
use crate::support::stage::Stage;
use crate::support::{KIB, MIB, Result, mib};
use crate::{DEFAULT_BUDGET, FEW_SEEDS, Job, TIGHT_BUDGET, check_memory, memory_limit};

const THOUSAND: u64 = 1000;

/// What a thousand readers may take beside the budget, for their tasks and connections.
const THOUSAND_BASE_MEMORY: u64 = 100 * MIB;

const NEAR: u32 = 16;

/// At their pace, this puts each reader about 3 MiB behind the one before.
const NEAR_GAP: Duration = Duration::from_millis(20);

/// Half of them stall and half leave. Their windows together would exceed any budget here.
const IDLE_READERS: u64 = 64;

/// Enough for a reader's window to have grown.
const READ_BEFORE_IDLE: u64 = 4 * MIB;

/// The job of several readers that each walk a log, with the default budget.
#[derive(Debug, Serialize, Deserialize)]
pub struct Crowd {
    members: Vec<Member>,
    /// A `PrefetchMode`, by name.
    mode: String,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Member {
    log: Log,
    reader: Reader,
    /// Before it starts.
    delay: Duration,
    /// After each fetch.
    pause: Duration,
}

impl Crowd {
    fn job(members: impl Iterator<Item = Member>, mode: PrefetchMode) -> Job {
        Job::Crowd(Self {
            members: members.collect(),
            mode: mode.to_string(),
        })
    }

    /// Its samples are the readers' own rates in MiB/s.
    pub async fn measure(self) -> Result<Run> {
        let options = PrefetchOptions::default().mode(self.mode.parse()?);
        let segue = child::open(options).await?;
        let mut walks = Vec::new();
        let mut delivered = 0;
        for member in self.members {
            walks.push(member.walk(segue.clone(), Source::new(member.log)?));
            delivered += member.log.bytes();
        }
        let meter = Meter::start()?;
        let mut readers: JoinSet<_> = walks.into_iter().collect();
        let mut rates = Vec::new();
        while let Some(outcome) = readers.join_next().await {
            rates.push(outcome??);
        }
        meter.stop(delivered, rates)
    }
}

impl Member {
    async fn walk(self, segue: Segue, source: Source) -> Result<f64> {
        tokio::time::sleep(self.delay).await;
        let began = Instant::now();
        self.reader.walk(&segue, &source, self.pause).await?;
        Ok(mib(self.log.bytes()) / began.elapsed().as_secs_f64())
    }
}

/// The slowest reader's rate over the median one's.
fn fairness(run: &Run) -> f64 {
    let rates = Spread::of(run.samples.iter().copied());
    rates.percentile(0.0) / rates.median()
}

fn downloaded(run: &Run) -> f64 {
    mib(run.server.bytes_out)
}

fn header() {
    let figures = [
        "MiB/s in all",
        "Slowest / median reader",
        "MiB downloaded",
        "Downloaded / delivered",
        "Requests",
        "Peak RSS, MiB",
    ];
    report::header("Readers", &figures);
}

/// Measures and prints one row.
fn enter(label: &str, stage: &Stage, seeds: u64, job: &Job) -> Result<Runs> {
    let runs = stage.runs(&Model::s3(), seeds, job)?;
    let figures = [
        runs.median(Run::rate),
        runs.median(fairness),
        runs.median(downloaded),
        runs.median(Run::amplification),
        runs.median(Run::requests),
        runs.peak_rss(),
    ];
    report::row(label, &figures);
    Ok(runs)
}

/// More readers than the budget has room to read ahead for.
pub fn thousand(options: &Options, targets: &mut Targets) -> Result<()> {
    // Short, since all share one link; but each reader crosses a border.
    let log = Log::linked(2, options.pick(1536 * KIB, 512 * KIB));
    let few = options.seeds.min(FEW_SEEDS);
    report::section(
        "thousand",
        format!(
            "{THOUSAND} readers start at once and read a partition each, {} segments of {} MiB, \
             flat out with the default budget. Mode `off` is over {few} seeds.",
            log.segments,
            mib(log.segment_bytes)
        ),
    );
    header();
    let logs = || (0..THOUSAND).map(move |partition| log.partition(partition));
    let stage = Stage::new(logs())?;
    for reader in Reader::BY_BYTE {
        let member = |log: Log| Member {
            log,
            reader,
            delay: Duration::ZERO,
            pause: Duration::ZERO,
        };
        let job = |mode: PrefetchMode| Crowd::job(logs().map(member), mode);
        let off = enter(
            &format!("{reader}/off"),
            &stage,
            few,
            &job(PrefetchMode::Off),
        )?;
        let label = format!("{reader}/across");
        let runs = enter(&label, &stage, options.seeds, &job(PrefetchMode::Across))?;

        let amplification = runs.median(Run::amplification);
        targets.at_most(
            format!("{reader}: downloaded / delivered"),
            amplification,
            1.25,
        );
        targets.at_least(
            format!("{reader}: slowest / median reader"),
            runs.median(fairness),
            0.5,
        );
        let gain = runs.median(Run::rate) / off.median(Run::rate);
        targets.at_least(format!("{reader}: MiB/s, across / off"), gain, 1.0);
        let limit = memory_limit(DEFAULT_BUDGET, THOUSAND_BASE_MEMORY);
        targets.at_most(format!("{reader}: peak RSS, MiB"), runs.peak_rss(), limit);
    }
    Ok(())
}

/// Whether readers that follow one another share their downloads.
pub fn near(options: &Options, targets: &mut Targets) -> Result<()> {
    // Larger than the budget, so that the cache cannot just keep it all.
    let log = Log::linked(options.pick(20, 6), 16 * MIB);
    report::section(
        "near",
        format!(
            "Paced readers of both kinds start {NEAR_GAP:?} apart on one partition of {} MiB, with \
             the default budget.",
            mib(log.bytes())
        ),
    );
    header();
    let stage = Stage::new([log])?;
    let member = |(place, reader): (u32, Reader)| Member {
        log,
        reader,
        delay: NEAR_GAP * place,
        pause: PAUSE,
    };
    let crowd = |count: u32| {
        let members = (0..count)
            .zip(Reader::BY_BYTE.into_iter().cycle())
            .map(member);
        let job = Crowd::job(members, PrefetchMode::Across);
        enter(&count.to_string(), &stage, options.seeds, &job)
    };
    let one = crowd(1)?;
    let all = crowd(NEAR)?;
    let cost = all.median(downloaded) / one.median(downloaded);
    targets.at_most(
        format!("Bytes downloaded, {NEAR} readers / one"),
        cost,
        1.15,
    );
    check_memory(targets, format!("{NEAR} readers"), &all, DEFAULT_BUDGET);
    Ok(())
}

/// The job of reading partition 0 flat out, after the readers of the others have gone idle.
#[derive(Debug, Serialize, Deserialize)]
pub struct Stalled {
    log: Log,
    budget: u64,
}

impl Stalled {
    /// It has no samples.
    pub async fn measure(self) -> Result<Run> {
        let segue = child::open(PrefetchOptions::default().memory(self.budget)).await?;
        let mut idle = JoinSet::new();
        for partition in 1..=IDLE_READERS {
            let log = self.log.partition(partition);
            let stays = partition.is_multiple_of(2);
            idle.spawn(go_idle(segue.clone(), log, stays));
        }
        let mut open = Vec::new();
        while let Some(outcome) = idle.join_next().await {
            open.push(outcome??);
        }
        let source = Source::new(self.log)?;
        let meter = Meter::start()?;
        Reader::Whole.walk(&segue, &source, Duration::ZERO).await?;
        let run = meter.stop(self.log.bytes(), Vec::new());
        drop(open);
        run
    }
}

/// Reads a little, and returns the open stream if the reader `stays`.
async fn go_idle(segue: Segue, log: Log, stays: bool) -> Result<Option<Fetch>> {
    let source = Source::new(log)?;
    let mut fetch = source.fetch(&segue, 0, 0, None).await?;
    fetch.take_until(READ_BEFORE_IDLE).await?;
    Ok(stays.then_some(fetch))
}

/// Whether idle readers hold on to memory, or hold up a live one.
pub fn stalled(options: &Options, targets: &mut Targets) -> Result<()> {
    let log = Log::linked(options.pick(24, 8), 16 * MIB);
    report::section(
        "stalled",
        format!(
            "{IDLE_READERS} readers take {} MiB each; half then stall with an open stream and half \
             leave. At once, another reads {} MiB flat out.",
            mib(READ_BEFORE_IDLE),
            mib(log.bytes())
        ),
    );
    report::header("Budget", &["The live reader's MiB/s", "Peak RSS, MiB"]);
    let stage = Stage::new((0..=IDLE_READERS).map(|partition| log.partition(partition)))?;
    for budget in [TIGHT_BUDGET, DEFAULT_BUDGET] {
        let job = Job::Stalled(Stalled { log, budget });
        let runs = stage.runs(&Model::s3(), options.seeds, &job)?;
        let label = format!("{} MiB", mib(budget));
        report::row(&label, &[runs.median(Run::rate), runs.peak_rss()]);
        check_memory(targets, label, &runs, budget);
    }
    Ok(())
}
