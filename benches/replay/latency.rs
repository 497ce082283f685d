//! How long single reads wait: at borders, at random places and after a seek.

use std::time::Instant;

use futures::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::aws::AmazonS3;
use object_store::path::Path;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use segue::Segue;
use segue::prefetch::{PrefetchMode, PrefetchOptions};
use serde::{Deserialize, Serialize};
use tokio::task::JoinSet;

use crate::support::child::{self, Meter};
use crate::support::log::Log;
use crate::support::options::Options;
use crate::support::readers::{Paced, Reader, Source, Waits, millis};
use crate::support::report::{self, Targets};
use crate::support::run::{Run, Runs, Spread};
use crate::support::s3::Model;
use crate::support::stage::Stage;
use crate::support::{KIB, MIB, Result, mib};
use crate::{DEFAULT_BUDGET, Job, check_memory, peers};

const RANDOM_BYTES: u64 = 64 * KIB;

/// Enough to gather samples quickly, and too few to queue for the link or the CPU.
const RANDOM_READERS: u64 = 8;

/// The tail of the waits at borders, which takes many of them to see.
pub fn paced(options: &Options, targets: &mut Targets) -> Result<()> {
    let about =
        "The readers of `cross_segment` in mode `across`. Waits are in ms, pooled over the seeds.";
    report::section("paced", about);
    let figures = [
        "Borders",
        "Border median",
        "p99",
        "Longest",
        "Hedges, % of requests",
        "Downloaded / delivered",
        "Peak RSS, MiB",
    ];
    report::header("Reader", &figures);
    let hedged =
        |runs: &Runs| 100.0 * runs.total(|run| run.hedges as f64) / runs.total(Run::requests);
    let row = |label: &str, runs: &Runs| {
        let borders = Waits::of(runs).borders;
        let figures = [
            borders.count(),
            borders.median(),
            borders.percentile(99.0),
            borders.percentile(100.0),
            hedged(runs),
            runs.median(Run::amplification),
            runs.peak_rss(),
        ];
        report::row(label, &figures);
    };

    let borders = options.borders.unwrap_or(options.pick(1000, 100));
    let log = Paced::log(borders.div_ceil(options.seeds * Reader::BY_BYTE.len() as u64));
    let stage = Stage::new([log])?;
    let mut both = Runs(Vec::new());
    for reader in Reader::BY_BYTE {
        let mode = PrefetchMode::Across.to_string();
        let runs = stage.runs(
            &Model::s3(),
            options.seeds,
            &Job::Paced(Paced { log, reader, mode }),
        )?;
        row(&reader.to_string(), &runs);
        targets.at_most(
            format!("{reader}: hedges, % of requests"),
            hedged(&runs),
            7.0,
        );
        let amplification = runs.median(Run::amplification);
        targets.at_most(
            format!("{reader}: downloaded / delivered"),
            amplification,
            1.1,
        );
        both.0.extend(runs.0);
    }
    row("both", &both);
    targets.at_most(
        "both: border p99, ms",
        Waits::of(&both).borders.percentile(99.0),
        5.0,
    );
    check_memory(targets, "both", &both, DEFAULT_BUDGET);
    Ok(())
}

/// The job of small reads at random places.
#[derive(Debug, Serialize, Deserialize)]
pub struct Random {
    log: Log,
    /// By plain ranged GETs, and not through segue.
    plain: bool,
    /// For each reader.
    reads: u64,
    seed: u64,
}

#[derive(Clone)]
enum Client {
    Segue(Segue),
    Plain(AmazonS3),
}

impl Random {
    /// Its samples are the times of the reads in ms.
    pub async fn measure(self) -> Result<Run> {
        let client = if self.plain {
            Client::Plain(peers::open()?)
        } else {
            let segue = child::open(PrefetchOptions::default()).await?;
            segue.snapshot(&self.log.id()?).await?;
            Client::Segue(segue)
        };
        let source = Source::new(self.log)?;
        let mut rng = StdRng::seed_from_u64(self.seed);
        // Loading the manifests left segue with open connections, so both get some.
        client.read_together(&source, 1, &mut rng).await?;
        let meter = Meter::start()?;
        let times = client.read_together(&source, self.reads, &mut rng).await?;
        meter.stop(times.len() as u64 * RANDOM_BYTES, times)
    }
}

impl Client {
    async fn read_together(
        &self,
        source: &Source,
        reads: u64,
        rng: &mut StdRng,
    ) -> Result<Vec<f64>> {
        let mut readers = JoinSet::new();
        for _ in 0..RANDOM_READERS {
            readers.spawn(self.clone().read(source.clone(), reads, rng.random()));
        }
        let mut times = Vec::new();
        while let Some(outcome) = readers.join_next().await {
            times.extend(outcome??);
        }
        Ok(times)
    }

    async fn read(self, source: Source, reads: u64, seed: u64) -> Result<Vec<f64>> {
        let log = source.log;
        let mut rng = StdRng::seed_from_u64(seed);
        let mut times = Vec::new();
        for _ in 0..reads {
            let segment = rng.random_range(0..log.segments);
            let start = rng.random_range(0..log.segment_bytes - RANDOM_BYTES);
            let path = Path::from(log.key(segment));
            let began = Instant::now();
            match &self {
                Self::Segue(segue) => {
                    let fetch = source
                        .fetch(segue, segment, start, Some(RANDOM_BYTES))
                        .await?;
                    fetch.finish().await?;
                }
                Self::Plain(store) => {
                    let bytes = store.get_range(&path, start..start + RANDOM_BYTES).await?;
                    if bytes.len() as u64 != RANDOM_BYTES {
                        return Err(format!("{path}: a range came back short").into());
                    }
                    log.check(segment * log.segment_bytes + start, &bytes)?;
                }
            }
            times.push(millis(began.elapsed()));
        }
        Ok(times)
    }
}

/// What prefetch costs a reader that it cannot help.
pub fn random(options: &Options, targets: &mut Targets) -> Result<()> {
    // So large that hardly a read finds its bytes in the cache.
    let log = Log::linked(256, 16 * MIB);
    report::section(
        "random",
        format!(
            "{RANDOM_READERS} readers take {} KiB at a time from random places in {} MiB, with the \
             manifests cached. Times are in ms, pooled over the seeds.",
            RANDOM_BYTES / KIB,
            mib(log.bytes())
        ),
    );
    let figures = [
        "Reads",
        "Median",
        "p99",
        "Downloaded / delivered",
        "Peak RSS, MiB",
    ];
    report::header("Reader", &figures);
    let stage = Stage::new([log])?;
    let reads = options.pick(50, 25);
    let enter = |label: &str, plain: bool| -> Result<(f64, Runs)> {
        let runs = Runs::over(options.seeds, |seed| {
            let job = Job::Random(Random {
                log,
                plain,
                reads,
                seed,
            });
            stage.run(Model::s3().with_seed(seed), &job)
        })?;
        let times = Spread::of(runs.0.iter().flat_map(|run| &run.samples).copied());
        let figures = [
            times.count(),
            times.median(),
            times.percentile(99.0),
            runs.median(Run::amplification),
            runs.peak_rss(),
        ];
        report::row(label, &figures);
        Ok((times.median(), runs))
    };
    let (plain, _) = enter("Plain ranged GET", true)?;
    let (median, runs) = enter("segue", false)?;
    targets.at_most("Median time, segue / plain", median / plain, 1.1);
    targets.at_most(
        "Downloaded / delivered",
        runs.median(Run::amplification),
        4.0,
    );
    check_memory(targets, "segue", &runs, DEFAULT_BUDGET);
    Ok(())
}

/// The job of getting one record by its offset.
#[derive(Debug, Serialize, Deserialize)]
pub struct FirstRecord {
    log: Log,
    offset: i64,
    /// Whether the clock starts only once the catalog has loaded.
    catalog_loaded: bool,
}

impl FirstRecord {
    /// The first record of `log`, from its name.
    pub fn cold(log: Log) -> Self {
        Self {
            log,
            offset: 0,
            catalog_loaded: false,
        }
    }

    /// Its one sample is the seconds that the catalog took to load.
    pub async fn measure(self) -> Result<Run> {
        let name = self.log.name();
        let offset = self.offset;
        let segue = child::open(PrefetchOptions::default()).await?;
        let mut meter = Meter::start()?;
        let remote = segue.log(&name).await?;
        let loading = meter.elapsed().as_secs_f64();
        if self.catalog_loaded {
            meter = Meter::start()?;
        }
        let mut batches = remote.batches(offset);
        let batch = batches.try_next().await?.ok_or("the log gave no batch")?;
        if !batch
            .records()?
            .iter()
            .any(|record| record.offset == offset)
        {
            return Err(format!("{name}: the first batch lacks offset {offset}").into());
        }
        let run = meter.stop(batch.size() as u64, vec![loading])?;
        if remote.view().await?.high_watermark < self.log.end_offset() {
            return Err(format!("{name}: the catalog lacks segments").into());
        }
        Ok(run)
    }
}

/// The round trips of a cold seek, which a model with no tail lets a clock count.
pub fn seek(options: &Options, targets: &mut Targets) -> Result<()> {
    let model = Model::no_tail();
    let trip = model.first_byte_ms;
    report::section(
        "seek",
        format!(
            "From a loaded catalog to the first batch at a random offset, with every first byte \
             after {trip} ms. Under three of those, at most two requests ran one after the other."
        ),
    );
    let log = Log::real(options.pick(16, 4), 16 * MIB);
    let stage = Stage::new([log])?;
    let runs = Runs::over(options.seeds, |seed| {
        let offset = StdRng::seed_from_u64(seed).random_range(0..log.end_offset());
        let job = Job::FirstRecord(FirstRecord {
            log,
            offset,
            catalog_loaded: true,
        });
        stage.run(model.clone().with_seed(seed), &job)
    })?;
    let time = runs.median(|run| run.seconds * 1000.0);
    let figures = [
        "ms",
        "Round trips",
        "Requests",
        "For indexes",
        "For data",
        "Peak RSS, MiB",
    ];
    report::header("Until", &figures);
    let figures = [
        time,
        time / trip,
        runs.median(Run::requests),
        runs.median(|run| run.server.metadata_gets as f64),
        runs.median(|run| run.server.data_gets as f64),
        runs.peak_rss(),
    ];
    report::row("The first batch", &figures);
    targets.under("Time to the first batch, in round trips", time / trip, 3.0);
    check_memory(targets, "segue", &runs, DEFAULT_BUDGET);
    Ok(())
}
