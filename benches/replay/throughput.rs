//! One reader that never pauses: segue beside its peers, against the link, and by CPU time.
//!
//! segue gets what the pipelines have: the list of segments, and objects with no manifest to fetch.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt, stream};
use segue::prefetch::PrefetchOptions;
use segue::{RemoteLogSegmentMetadata, RemoteStorageManager};
use serde::{Deserialize, Serialize};

use crate::peers::{self, Pieces, Ranged};
use crate::support::child::{self, Meter};
use crate::support::log::Log;
use crate::support::options::Options;
use crate::support::report::{self, Targets, figure};
use crate::support::run::{Run, Runs};
use crate::support::s3::Model;
use crate::support::stage::Stage;
use crate::support::{Error, GIB, KIB, MIB, Result, mib};
use crate::{DEFAULT_BUDGET, FEW_SEEDS, Job, TIGHT_BUDGET, check_memory};

/// A sweep tries the largest [`SWEPT`] of these that fit a segment.
const REQUESTS: [u64; 6] = [8 * MIB, 4 * MIB, 2 * MIB, MIB, 512 * KIB, 256 * KIB];
const SWEPT: usize = 5;

/// No reported run has this seed, so a size cannot win by luck that then counts.
const SWEEP_SEED: u64 = 0;

/// Some hundreds of requests, which is enough to rank sizes.
const SWEEP_TIME: Duration = Duration::from_millis(1200);

/// The peers that stop at borders would take up to a minute over the whole log.
const SLOW_PEER_TIME: Duration = Duration::from_millis(2500);

/// Low enough that the default budget can fill it.
const NARROW_LINK: f64 = 300.0;

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
enum Contender {
    Segue,
    Streaming,
    /// With its request size.
    Ranged(Ranged, u64),
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Segue => f.write_str("segue"),
            Self::Streaming => f.write_str("One streaming GET a segment"),
            Self::Ranged(peer, request) => write!(f, "{peer}, {} MiB requests", mib(*request)),
        }
    }
}

/// The job of reading a log's bytes as fast as they come.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct FlatOut {
    log: Log,
    contender: Contender,
    memory: u64,
    /// When to stop short of the log's end.
    time: Option<Duration>,
    check_content: bool,
}

impl FlatOut {
    fn new(log: Log, memory: u64) -> Self {
        Self {
            log,
            contender: Contender::Segue,
            memory,
            time: None,
            check_content: true,
        }
    }

    fn by(self, contender: Contender, time: Option<Duration>) -> Self {
        Self {
            contender,
            time,
            ..self
        }
    }

    /// It has no samples.
    pub async fn measure(self) -> Result<Run> {
        let log = self.log;
        let memory = self.memory;
        let mut pieces = match self.contender {
            Contender::Segue => prefetched(log, memory).await?,
            Contender::Streaming => peers::streaming(peers::open()?, log),
            Contender::Ranged(peer, request) => peer.read(peers::open()?, log, request, memory),
        };
        let meter = Meter::start()?;
        let mut delivered = 0;
        while self.time.is_none_or(|time| meter.elapsed() < time) {
            let Some(piece) = pieces.try_next().await? else {
                log.check_length(delivered)?;
                break;
            };
            if self.check_content {
                log.check(delivered, &piece)?;
            }
            delivered += piece.len() as u64;
        }
        meter.stop(delivered, Vec::new())
    }

    /// `peer` at the request size at which it does this job fastest. Prints each size's rate.
    fn tuned(self, peer: Ranged, stage: &Stage, model: &Model) -> Result<Contender> {
        let sizes = REQUESTS
            .into_iter()
            .filter(|request| *request <= self.log.segment_bytes);
        let mut rates = Vec::new();
        for request in sizes.take(SWEPT) {
            let job = Job::FlatOut(self.by(Contender::Ranged(peer, request), Some(SWEEP_TIME)));
            let run = stage.run(model.clone().with_seed(SWEEP_SEED), &job)?;
            rates.push((request, run.rate()));
        }
        let shown: Vec<_> = rates
            .iter()
            .map(|(request, rate)| format!("{} at {} MiB", figure(*rate), mib(*request)))
            .collect();
        println!("- {peer}, MiB/s by request size: {}", shown.join(", "));
        let best = rates.into_iter().max_by(|a, b| a.1.total_cmp(&b.1));
        let (request, _) = best.ok_or("no request size fits a segment")?;
        Ok(Contender::Ranged(peer, request))
    }
}

async fn prefetched(log: Log, memory: u64) -> Result<Pieces> {
    let plain = |segment| RemoteLogSegmentMetadata::plain(&log.key(segment), log.segment_bytes);
    let segments: Arc<Vec<_>> = Arc::new((0..log.segments).map(plain).collect());
    let options = PrefetchOptions::default()
        .memory(memory)
        .successors(segments.clone());
    let segue = child::open(options).await?;
    let open = move |index: usize| {
        let segue = segue.clone();
        let segments = segments.clone();
        async move {
            let meta = &segments[index];
            let next = segments.get(index + 1);
            segue.fetch_log_segment(meta, next, 0, None).await
        }
    };
    let streams = stream::iter(0..log.segments as usize).then(open);
    Ok(streams.try_flatten().err_into::<Error>().boxed())
}

/// Reads a log as checked batches, with its catalog loaded before the clock starts.
pub async fn read_batches(log: Log, budget: u64) -> Result<Run> {
    let segue = child::open(PrefetchOptions::default().memory(budget)).await?;
    let remote = segue.log_by_id(log.id()?).await?;
    let meter = Meter::start()?;
    let mut batches = remote.batches(0);
    let mut delivered = 0;
    let mut offset = 0;
    while let Some(batch) = batches.try_next().await? {
        if batch.base_offset() != offset {
            return Err(format!("the batch at offset {offset} was passed over").into());
        }
        offset = batch.next_offset();
        delivered += batch.size() as u64;
    }
    log.check_length(delivered)?;
    meter.stop(delivered, Vec::new())
}

/// How many segments of this size make one run.
fn segments(options: &Options, segment_bytes: u64) -> u64 {
    options.pick(GIB, 256 * MIB).div_ceil(segment_bytes)
}

fn gib(run: &Run) -> f64 {
    run.delivered as f64 / GIB as f64
}

fn gets_per_gib(run: &Run) -> f64 {
    run.server.data_gets as f64 / gib(run)
}

pub fn cpu_per_gib(run: &Run) -> f64 {
    run.cpu_seconds / gib(run)
}

fn header(label: &str) {
    let figures = [
        "MiB/s",
        "Slowest seed",
        "Fastest seed",
        "GETs a GiB",
        "Downloaded / delivered",
        "CPU s a GiB",
        "Peak RSS, MiB",
    ];
    report::header(label, &figures);
}

fn row(label: impl fmt::Display, runs: &Runs) {
    let rates = runs.spread(Run::rate);
    let figures = [
        rates.median(),
        rates.percentile(0.0),
        rates.percentile(100.0),
        runs.median(gets_per_gib),
        runs.median(Run::amplification),
        runs.median(cpu_per_gib),
        runs.peak_rss(),
    ];
    report::row(label, &figures);
}

/// How segue did beside its peers.
struct Standing {
    segue: Runs,
    /// Its rate over that of the fixed pipeline.
    over_pipeline: f64,
    over_hedged: f64,
}

/// Tunes the peers, then runs them all and segue at equal memory, and prints a table.
fn contest(title: &str, log: Log, model: &Model, seeds: u64) -> Result<Standing> {
    println!("\n### {title}\n");
    let stage = Stage::new([log])?;
    let job = FlatOut::new(log, TIGHT_BUDGET);
    let inside = job.tuned(Ranged::Inside, &stage, model)?;
    let pipeline = job.tuned(Ranged::Pipeline, &stage, model)?;
    let hedged = job.tuned(Ranged::Hedged, &stage, model)?;
    header("Reader");
    let enter = |contender: Contender, time: Option<Duration>| -> Result<Runs> {
        let runs = stage.runs(model, seeds, &Job::FlatOut(job.by(contender, time)))?;
        row(contender, &runs);
        Ok(runs)
    };
    enter(Contender::Streaming, Some(SLOW_PEER_TIME))?;
    enter(inside, Some(SLOW_PEER_TIME))?;
    let pipeline = enter(pipeline, None)?.median(Run::rate);
    let hedged = enter(hedged, None)?.median(Run::rate);
    let segue = enter(Contender::Segue, None)?;
    // Whether it is memory that holds segue back.
    let roomier = FlatOut::new(log, TIGHT_BUDGET + TIGHT_BUDGET / 4);
    let runs = stage.runs(model, seeds.min(FEW_SEEDS), &Job::FlatOut(roomier))?;
    row(format!("segue with {} MiB", mib(roomier.memory)), &runs);
    let rate = segue.median(Run::rate);
    Ok(Standing {
        segue,
        over_pipeline: rate / pipeline,
        over_hedged: rate / hedged,
    })
}

fn terms(seeds: u64) -> String {
    format!(
        "One reader flat out with {} MiB of memory, start-up included, over {seeds} seeds. segue \
         and the pipelines read the whole log; the others stop after {SLOW_PEER_TIME:?}.",
        mib(TIGHT_BUDGET)
    )
}

/// segue beside its peers under the S3 model, at three sizes of segment.
pub fn flat(options: &Options, targets: &mut Targets) -> Result<()> {
    report::section("flat", terms(options.seeds));
    for size in [MIB, 16 * MIB, 128 * MIB] {
        let log = Log::linked(segments(options, size), size);
        let label = format!("{} segments of {} MiB", log.segments, mib(size));
        let standing = contest(&label, log, &Model::s3(), options.seeds)?;
        targets.at_least(
            format!("{label}: segue / pipeline"),
            standing.over_pipeline,
            1.3,
        );
        targets.at_least(
            format!("{label}: segue / hedged"),
            standing.over_hedged,
            1.1,
        );
        check_memory(targets, label, &standing.segue, TIGHT_BUDGET);
    }
    Ok(())
}

/// The whole command, from its start and with manifests to load, beside the best peer's bare loop.
pub fn command(options: &Options, targets: &mut Targets) -> Result<()> {
    let about = "`segue cat --format raw` is timed from its start to its exit, and checks all. The pipeline only counts bytes.";
    report::section("command", format!("{} {about}", terms(options.seeds)));
    for size in [MIB, 16 * MIB, 128 * MIB] {
        let log = Log::real(segments(options, size), size);
        let stage = Stage::new([log])?;
        let model = Model::s3();
        let job = FlatOut {
            check_content: false,
            ..FlatOut::new(log, TIGHT_BUDGET)
        };
        let label = format!("Segments of {} MiB", mib(size));
        let peer = job.tuned(Ranged::Hedged, &stage, &model)?;
        header(&label);
        let hedged = stage.runs(&model, options.seeds, &Job::FlatOut(job.by(peer, None)))?;
        row(peer, &hedged);
        let segue = Runs::over(options.seeds, |seed| {
            stage.server.set_model(model.clone().with_seed(seed));
            crate::command::discarding(&stage, log, TIGHT_BUDGET)
        })?;
        row("`segue cat`", &segue);
        let ratio = |figure: fn(&Run) -> f64| segue.median(figure) / hedged.median(figure);
        targets.at_least(
            format!("{label}: rate, segue cat / hedged"),
            ratio(Run::rate),
            1.0,
        );
        targets.at_most(
            format!("{label}: CPU, segue cat / hedged"),
            ratio(cpu_per_gib),
            1.2,
        );
    }
    Ok(())
}

/// The same where segue has little to gain: no tail to hedge, little latency to hide, no borders.
pub fn profiles(options: &Options, targets: &mut Targets) -> Result<()> {
    let seeds = options.seeds.min(FEW_SEEDS);
    report::section("profiles", terms(seeds));
    let profiles = [
        ("No tail", Model::no_tail(), 16 * MIB),
        ("Express", Model::express(), 16 * MIB),
        ("S3", Model::s3(), options.pick(GIB, 256 * MIB)),
    ];
    let mut standings = Vec::new();
    for (name, model, size) in profiles {
        let log = Log::linked(segments(options, size), size);
        let label = format!("{name}, {} × {} MiB", log.segments, mib(size));
        let standing = contest(&label, log, &model, seeds)?;
        check_memory(targets, &label, &standing.segue, TIGHT_BUDGET);
        standings.push((label, standing));
    }
    report::header("Profile", &["segue / pipeline", "segue / hedged"]);
    for (label, standing) in standings {
        report::row(label, &[standing.over_pipeline, standing.over_hedged]);
    }
    Ok(())
}

/// Whether segue fills a link, and with how many requests.
pub fn link(options: &Options, targets: &mut Targets) -> Result<()> {
    let about =
        format!("One reader flat out with the default budget, on a link of {NARROW_LINK} MiB/s.");
    report::section("link", about);
    header("Segments");
    let model = Model::s3().with_link(NARROW_LINK);
    for (size, most_gets) in [(MIB, None), (128 * MIB, Some(300.0))] {
        let log = Log::linked(segments(options, size), size);
        let job = Job::FlatOut(FlatOut::new(log, DEFAULT_BUDGET));
        let runs = Stage::new([log])?.runs(&model, options.seeds, &job)?;
        let label = format!("{} MiB", mib(size));
        row(&label, &runs);
        let share = 100.0 * runs.median(Run::rate) / NARROW_LINK;
        targets.at_least(format!("{label}: % of the link"), share, 90.0);
        if let Some(most) = most_gets {
            targets.at_most(
                format!("{label}: data GETs a GiB"),
                runs.median(gets_per_gib),
                most,
            );
        }
        check_memory(targets, label, &runs, DEFAULT_BUDGET);
    }
    Ok(())
}

/// The CPU time of a read by offset, against that of only moving the bytes.
pub fn cpu(options: &Options, targets: &mut Targets) -> Result<()> {
    report::section(
        "cpu",
        format!(
            "The same objects with {} MiB of memory. segue splits them into batches and checks \
             each CRC; the pipeline only counts their bytes.\n",
            mib(TIGHT_BUDGET)
        ),
    );
    let log = Log::real(segments(options, 16 * MIB), 16 * MIB);
    let unchecked = log.without_checksums();
    let stage = Stage::new([log, unchecked])?;
    let model = Model::s3();
    let job = FlatOut {
        check_content: false,
        ..FlatOut::new(log, TIGHT_BUDGET)
    };
    let peer = job.tuned(Ranged::Pipeline, &stage, &model)?;
    header("Reader");
    let pipeline = stage.runs(&model, options.seeds, &Job::FlatOut(job.by(peer, None)))?;
    row(peer, &pipeline);
    let segue = stage.runs(&model, options.seeds, &Job::Batches(log, TIGHT_BUDGET))?;
    row("segue, `RemoteLog::batches`", &segue);
    let plain = stage.runs(
        &model,
        options.seeds,
        &Job::Batches(unchecked, TIGHT_BUDGET),
    )?;
    row("The same, on segments with no checksums", &plain);
    let cost = |other: &Runs| segue.median(cpu_per_gib) / other.median(cpu_per_gib);
    targets.at_most("CPU a GiB, segue / pipeline", cost(&pipeline), 1.25);
    targets.at_most("CPU a GiB, with checksums / without", cost(&plain), 1.05);
    check_memory(targets, "segue", &segue, TIGHT_BUDGET);
    Ok(())
}

/// The same over TLS, against the least that any reader can spend; and the bill on large segments.
pub fn tls(options: &Options, targets: &mut Targets) -> Result<()> {
    let about = format!(
        "Segments of 128 MiB over TLS, at 50 MiB/s a connection. segue has the default budget, and \
         checks each CRC. The streaming GET only counts bytes, and stops after {SLOW_PEER_TIME:?}."
    );
    report::section("tls", about);
    let log = Log::real(2 * segments(options, 128 * MIB), 128 * MIB);
    let stage = Stage::new([log])?.with_tls();
    let model = Model::slow_connections();
    let job = FlatOut {
        check_content: false,
        ..FlatOut::new(log, DEFAULT_BUDGET)
    };
    header("Reader");
    let job = Job::FlatOut(job.by(Contender::Streaming, Some(SLOW_PEER_TIME)));
    let streaming = stage.runs(&model, options.seeds, &job)?;
    row(Contender::Streaming, &streaming);
    let segue = stage.runs(&model, options.seeds, &Job::Batches(log, DEFAULT_BUDGET))?;
    row("segue, `RemoteLog::batches`", &segue);
    let cost = segue.median(cpu_per_gib) / streaming.median(cpu_per_gib);
    targets.at_most("CPU a GiB, segue / streaming GET", cost, 1.1);
    targets.at_most("Data GETs a GiB", segue.median(gets_per_gib), 100.0);
    check_memory(targets, "segue", &segue, DEFAULT_BUDGET);
    Ok(())
}
