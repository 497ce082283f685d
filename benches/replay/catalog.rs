//! What a partition of many segments costs: to open, to hold, to follow and to cut in half.

use std::fs;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use segue::format::BatchBuilder;
use segue::log::{LogSource, PartitionFolder, RemoteLog, Retention, Tiering};
use segue::prefetch::PrefetchOptions;
use serde::{Deserialize, Serialize};

use crate::latency::FirstRecord;
use crate::support::child::{self, Meter};
use crate::support::log::Log;
use crate::support::options::Options;
use crate::support::report::{self, Targets};
use crate::support::run::{Run, Runs, resident};
use crate::support::s3::Model;
use crate::support::stage::Stage;
use crate::support::{KIB, Result};
use crate::{FEW_SEEDS, Job};

/// The newest segments are tiered by segue, in runs of these lengths. That leaves what a writer has at
/// most times: a summary with several small parts, and a few segments that are in none.
const RUNS: [u64; 6] = [256, 128, 64, 32, 16, 8];

const FOLLOWERS: usize = 100;
const FOLLOWED: Duration = Duration::from_secs(20);

/// The library's interval between refreshes.
const REFRESH: Duration = Duration::from_secs(2);

/// The jobs on one partition, other than reading its first record.
#[derive(Debug, Serialize, Deserialize)]
pub enum Catalog {
    /// Tiers [`RUNS`] after the log.
    Tier(Log),
    /// Its one sample is the bytes by which the process grew.
    Load(Log),
    Follow(Log),
    DeleteHalf(Log),
}

impl Catalog {
    pub async fn measure(self) -> Result<Run> {
        let (Self::Tier(log) | Self::Load(log) | Self::Follow(log) | Self::DeleteHalf(log)) = self;
        let segue = child::open(PrefetchOptions::default()).await?;
        let before = resident("self", "VmRSS")?;
        let mut meter = Meter::start()?;
        let remote = segue.log(&log.name()).await?;
        remote.view().await?;
        let grown = resident("self", "VmRSS")?.saturating_sub(before);
        match self {
            Self::Load(_) => {}
            Self::Tier(_) => tier(log, &remote).await?,
            Self::Follow(_) => {
                let name = log.name();
                let logs = try_join_all((0..FOLLOWERS).map(|_| segue.log(&name))).await?;
                meter = Meter::start()?;
                let until = Instant::now() + FOLLOWED + REFRESH / 2;
                try_join_all(logs.iter().map(|log| follow(log, until))).await?;
            }
            Self::DeleteHalf(_) => {
                meter = Meter::start()?;
                let half = Retention::BelowOffset(log.end_offset() / 2);
                if remote.apply_retention(half).await?.len() as u64 != log.segments / 2 {
                    return Err("retention did not delete half the segments".into());
                }
            }
        }
        meter.stop(0, vec![grown as f64])
    }
}

async fn tier(log: Log, remote: &RemoteLog) -> Result<()> {
    let root = tempfile::tempdir()?;
    let mut offset = log.end_offset();
    let dir = root.path().join(log.name());
    fs::create_dir(&dir)?;
    let file = |base: i64| dir.join(format!("{base:020}.log"));
    for segments in RUNS {
        for _ in 0..segments {
            let batch = BatchBuilder::new(offset, 0).record(0, None, None).build()?;
            fs::write(file(offset), batch.bytes())?;
            offset += 1;
        }
        fs::write(file(offset), [])?;
        let folder = PartitionFolder::open(&dir).await?;
        Tiering::new(remote).upload(&folder).await?;
    }
    Ok(())
}

async fn follow(log: &RemoteLog, until: Instant) -> Result<()> {
    let view = log.view().await?;
    while let Ok(changed) = tokio::time::timeout_at(until.into(), log.changed(&view)).await {
        changed?;
    }
    Ok(())
}

/// Figures that should grow in step with the segments.
struct Linear {
    load: f64,
    bytes: f64,
    delete: f64,
}

pub fn catalog(options: &Options, targets: &mut Targets) -> Result<()> {
    report::section(
        "catalog",
        "From a partition's name to its first record, with nothing cached. The whole catalog is what \
         `view` waits for. Deletes are timed on a store with no delay.",
    );
    let figures = [
        "First record, s",
        "Requests",
        "Whole catalog, s",
        "Requests",
        "Peak RSS, MiB",
        "Requests a refresh",
        "Deleting half, s",
        "segue's CPU s",
        "Requests",
    ];
    report::header("Segments", &figures);
    let seconds = |runs: &Runs| runs.median(|run| run.seconds);
    let tiered: u64 = RUNS.iter().sum();
    let mut linear = Vec::new();
    let sizes = options.pick(
        [(10_000, 0.4), (100_000, 1.0)],
        [(1000, 0.4), (10_000, 0.4)],
    );
    for (segments, limit) in sizes {
        let first = |log, stage: &Stage, seeds| {
            let job = Job::FirstRecord(FirstRecord::cold(log));
            // The model reads a folder's names once.
            stage.run(Model::instant(), &Job::Catalog(Catalog::Load(log)))?;
            stage.runs(&Model::s3(), seeds, &job)
        };
        let log = Log::linked(segments, 16 * KIB);
        let bare = first(
            log,
            &Stage::new([log])?,
            if segments > 10_000 { 1 } else { FEW_SEEDS },
        )?;
        let mut row = [f64::NAN; 9];
        (row[0], row[1], row[4]) = (seconds(&bare), bare.median(Run::requests), bare.peak_rss());
        report::row(format!("{segments}, no summary"), &row);

        let log = Log::linked(segments - tiered, 16 * KIB);
        let stage = Stage::new([log])?;
        stage.run(Model::instant(), &Job::Catalog(Catalog::Tier(log)))?;
        let opened = first(log, &stage, options.seeds)?;
        let loaded = stage.runs(
            &Model::s3(),
            options.seeds,
            &Job::Catalog(Catalog::Load(log)),
        )?;
        let followed = stage.run(Model::s3(), &Job::Catalog(Catalog::Follow(log)))?;
        let per_refresh = followed.requests() / FOLLOWED.div_duration_f64(REFRESH);
        let deleted = stage.run(Model::instant(), &Job::Catalog(Catalog::DeleteHalf(log)))?;
        let row = [
            seconds(&opened),
            opened.median(Run::requests),
            seconds(&loaded),
            loaded.median(Run::requests),
            loaded.peak_rss(),
            per_refresh,
            deleted.seconds,
            deleted.cpu_seconds,
            deleted.requests(),
        ];
        report::row(format!("{segments}, tiered by segue"), &row);
        targets.under(
            format!("{segments} segments: first record, s"),
            row[0],
            limit,
        );
        let label = format!("{segments} segments, {FOLLOWERS} followers: requests a refresh");
        targets.at_most(label, per_refresh, 1.0);
        linear.push(Linear {
            load: row[2],
            bytes: loaded.median(|run| run.samples[0]),
            delete: deleted.seconds,
        });
    }
    let few = &linear[0];
    let many = &linear[1];
    let more = (sizes[1].0 - sizes[0].0) as f64;
    targets.under(
        "Resident bytes for each further segment",
        (many.bytes - few.bytes) / more,
        400.0,
    );
    // Linear is 10. The rest is for a logarithm, and for noise.
    targets.at_most(
        "Ten times the segments: time to load",
        many.load / few.load,
        12.5,
    );
    targets.at_most(
        "Ten times the segments: time to delete half",
        many.delete / few.delete,
        12.5,
    );
    Ok(())
}
