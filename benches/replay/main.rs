//! Replays logs from modelled S3 in every way that matters, beside the usual ways to do it.
//!
//! Each workload prints its figures and then its targets. Figures are medians over the seeds unless
//! a table says otherwise; peak memory is the highest of any seed. segue is given no setting but
//! its memory budget.

mod broker;
mod catalog;
mod command;
mod crowd;
mod latency;
mod peers;
mod restore;
mod rounds;
#[allow(dead_code)]
#[path = "../support/mod.rs"]
mod support;
mod sweep;
mod throughput;
mod transforms;
mod upload;

use std::fmt::Display;
use std::process::ExitCode;

use serde::{Deserialize, Serialize};

use crate::support::log::Log;
use crate::support::options::Options;
use crate::support::readers::Paced;
use crate::support::report::Targets;
use crate::support::run::{Run, Runs};
use crate::support::{MIB, Result, mib};

type Workload = fn(&Options, &mut Targets) -> Result<()>;

const WORKLOADS: [(&str, Workload); 22] = [
    ("flat", throughput::flat),
    ("command", throughput::command),
    ("link", throughput::link),
    ("rounds", rounds::rounds),
    ("sweep", sweep::sweep),
    ("steady", sweep::steady),
    ("paced", latency::paced),
    ("thousand", crowd::thousand),
    ("near", crowd::near),
    ("random", latency::random),
    ("seek", latency::seek),
    ("stalled", crowd::stalled),
    ("cpu", throughput::cpu),
    ("tls", throughput::tls),
    ("transforms", transforms::transforms),
    ("upload", upload::upload),
    ("profiles", throughput::profiles),
    ("catalog", catalog::catalog),
    ("broker", broker::broker),
    ("restore", restore::restore),
    ("small", command::small),
    ("faults", command::faults),
];

/// What a prefetcher has if it is given no budget.
const DEFAULT_BUDGET: u64 = 256 * MIB;

/// Small enough that memory, and not the link, bounds one reader.
const TIGHT_BUDGET: u64 = 32 * MIB;

/// For the program, its runtime and its connections, which no budget covers.
const BASE_MEMORY: u64 = 40 * MIB;

/// Seeds for a figure that has no target, or that is slow to get and varies little.
const FEW_SEEDS: u64 = 3;

/// What a child is to measure.
#[derive(Debug, Serialize, Deserialize)]
enum Job {
    FlatOut(throughput::FlatOut),
    /// With its budget.
    Batches(Log, u64),
    Rounds(rounds::Rounds),
    Paced(Paced),
    Random(latency::Random),
    FirstRecord(latency::FirstRecord),
    Catalog(catalog::Catalog),
    Broker(broker::Broker),
    Crowd(crowd::Crowd),
    Stalled(crowd::Stalled),
    Upload(upload::Upload),
    Scattered(transforms::Scattered),
}

impl Job {
    async fn measure(self) -> Result<Run> {
        match self {
            Self::FlatOut(job) => job.measure().await,
            Self::Batches(log, budget) => throughput::read_batches(log, budget).await,
            Self::Rounds(job) => job.measure().await,
            Self::Paced(job) => job.measure().await,
            Self::Random(job) => job.measure().await,
            Self::FirstRecord(job) => job.measure().await,
            Self::Catalog(job) => job.measure().await,
            Self::Broker(job) => job.measure().await,
            Self::Crowd(job) => job.measure().await,
            Self::Stalled(job) => job.measure().await,
            Self::Scattered(job) => job.measure().await,
            Self::Upload(job) => job.measure().await,
        }
    }
}

fn main() -> ExitCode {
    support::main(conduct, Job::measure)
}

fn conduct(options: &Options) -> Result<()> {
    for (name, workload) in WORKLOADS {
        if options.selects(name) {
            let mut targets = Targets::default();
            workload(options, &mut targets).map_err(|error| format!("{name}: {error}"))?;
            targets.print();
        }
    }
    Ok(())
}

/// The most memory in MiB that a process may take with this budget, and `base` beside it.
fn memory_limit(budget: u64, base: u64) -> f64 {
    1.25 * mib(budget) + mib(base)
}

/// Holds `runs` to the usual limit on memory.
fn check_memory(targets: &mut Targets, label: impl Display, runs: &Runs, budget: u64) {
    let limit = memory_limit(budget, BASE_MEMORY);
    targets.at_most(format!("{label}: peak RSS, MiB"), runs.peak_rss(), limit);
}
