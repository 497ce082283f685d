//! What a measurement gives, and statistics over several.

use std::fmt::Display;
use std::fs;

use serde::{Deserialize, Serialize};

use super::s3::Stats;
use super::{KIB, Result, mib};

/// One measurement.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Run {
    /// Bytes that readers took, each counted once for each reader.
    pub delivered: u64,
    pub seconds: f64,
    /// User and system time of all threads.
    pub cpu_seconds: f64,
    /// In bytes, over the whole life of the process.
    pub peak_rss: u64,
    /// Of data and of metadata together.
    pub hedges: u64,
    /// What the server counted meanwhile.
    pub server: Stats,
    /// Single observations, whose meaning is the job's.
    pub samples: Vec<f64>,
}

impl Run {
    /// MiB delivered a second, start-up included.
    pub fn rate(&self) -> f64 {
        mib(self.delivered) / self.seconds
    }

    /// Bytes downloaded, indexes and manifests included, for each byte delivered.
    pub fn amplification(&self) -> f64 {
        self.server.bytes_out as f64 / self.delivered as f64
    }

    /// Requests of every kind.
    pub fn requests(&self) -> f64 {
        self.server.requests as f64
    }
}

/// The same measurement under several seeds.
#[derive(Debug)]
pub struct Runs(pub Vec<Run>);

impl Runs {
    /// Measures under the seeds from 1 to `seeds`.
    pub fn over(seeds: u64, measure: impl FnMut(u64) -> Result<Run>) -> Result<Self> {
        Ok(Self((1..=seeds).map(measure).collect::<Result<_>>()?))
    }

    /// The distribution of a figure over the seeds.
    pub fn spread(&self, figure: impl Fn(&Run) -> f64) -> Spread {
        Spread::of(self.0.iter().map(figure))
    }

    /// The median of a figure over the seeds.
    pub fn median(&self, figure: impl Fn(&Run) -> f64) -> f64 {
        self.spread(figure).median()
    }

    /// The sum of a figure over the seeds.
    pub fn total(&self, figure: impl Fn(&Run) -> f64) -> f64 {
        self.0.iter().map(figure).sum()
    }

    /// The highest peak of any seed in MiB, since memory has to suffice every time.
    pub fn peak_rss(&self) -> f64 {
        self.spread(|run| mib(run.peak_rss)).percentile(100.0)
    }
}

/// Observations in ascending order.
#[derive(Debug)]
pub struct Spread(Vec<f64>);

impl Spread {
    /// Sorts `values`.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_unstable_by(f64::total_cmp);
        Self(values)
    }

    /// How many there are.
    pub fn count(&self) -> f64 {
        self.0.len() as f64
    }

    /// The least observation that `percent` of them do not exceed; NaN if there are none.
    pub fn percentile(&self, percent: f64) -> f64 {
        let rank = (percent * self.count() / 100.0).ceil() as usize;
        self.0
            .get(rank.saturating_sub(1))
            .copied()
            .unwrap_or(f64::NAN)
    }

    /// The 50th percentile.
    pub fn median(&self) -> f64 {
        self.percentile(50.0)
    }

    /// The percentage that is below `limit`.
    pub fn percent_under(&self, limit: f64) -> f64 {
        100.0 * self.0.partition_point(|value| *value < limit) as f64 / self.count()
    }
}

/// A size in bytes from `/proc/<process>/status`: `VmRSS` for now, or `VmHWM` for the peak.
pub fn resident(process: impl Display, field: &str) -> Result<u64> {
    let path = format!("/proc/{process}/status");
    let status = fs::read_to_string(&path).map_err(|error| format!("{path}: {error}"))?;
    let line = status.lines().find(|line| line.starts_with(field));
    let kib = line.and_then(|line| line.split_whitespace().nth(1));
    let kib: u64 = kib
        .ok_or_else(|| format!("{path} has no {field}"))?
        .parse()?;
    Ok(kib * KIB)
}
