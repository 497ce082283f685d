//! How long the store takes: to connect, to start an answer and to move a body.

use std::time::Duration;

use rand::{RngExt, rngs::StdRng};
use rand_distr::{Exp1, StandardNormal};
use serde::{Deserialize, Serialize};

/// The timing of a store. Fields that JSON leaves out are those of [`Model::s3`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Model {
    /// Seeds the one generator that every delay and fault is drawn from.
    pub seed: u64,
    /// The median of the lognormal time from the end of a request to its first byte.
    pub first_byte_ms: f64,
    /// The shape of that lognormal; 0 makes it a constant.
    pub sigma: f64,
    /// The share of requests that add an exponential delay.
    pub slow_share: f64,
    /// The mean of that delay.
    pub slow_mean_ms: f64,
    /// The share of requests that add a long, uniform delay.
    pub straggler_share: f64,
    /// The least and the greatest such delay.
    pub straggler_ms: (f64, f64),
    /// How long a new connection takes to become usable.
    pub connect_ms: f64,
    /// The rate of a body in either direction; `None` is unlimited.
    pub connection_mib_per_s: Option<f64>,
    /// The rate of all bodies together; `None` is unlimited.
    pub link_mib_per_s: Option<f64>,
    /// What one connection moves before the next has the link.
    pub slice_kib: usize,
    /// Count and pace uploads but store nothing, so that the disk is not what gets measured.
    pub discard_uploads: bool,
}

impl Model {
    /// S3 Standard, seen from a machine in its region.
    pub fn s3() -> Self {
        Self {
            seed: 0,
            first_byte_ms: 26.0,
            sigma: 0.4,
            slow_share: 0.03,
            slow_mean_ms: 75.0,
            straggler_share: 0.001,
            straggler_ms: (200.0, 1000.0),
            connect_ms: 10.0,
            connection_mib_per_s: Some(90.0),
            link_mib_per_s: Some(600.0),
            // 1.4 ms at S3's rate: fine against a first byte, yet under 5,000 wake-ups a second.
            slice_kib: 128,
            discard_uploads: false,
        }
    }

    /// [`Model::s3`] with every first byte at the median.
    pub fn no_tail() -> Self {
        Self {
            sigma: 0.0,
            slow_share: 0.0,
            straggler_share: 0.0,
            ..Self::s3()
        }
    }

    /// Like S3 Express: [`Model::s3`] with first-byte times scaled to a median of 2.5 ms.
    pub fn express() -> Self {
        let s3 = Self::s3();
        let first_byte_ms = 2.5;
        let scale = first_byte_ms / s3.first_byte_ms;
        Self {
            first_byte_ms,
            slow_mean_ms: s3.slow_mean_ms * scale,
            straggler_ms: (s3.straggler_ms.0 * scale, s3.straggler_ms.1 * scale),
            ..s3
        }
    }

    /// [`Model::s3`] as many find it: 50 MiB/s a connection.
    pub fn slow_connections() -> Self {
        Self {
            connection_mib_per_s: Some(50.0),
            ..Self::s3()
        }
    }

    /// No delay and no limit.
    pub fn instant() -> Self {
        Self {
            first_byte_ms: 0.0,
            connect_ms: 0.0,
            connection_mib_per_s: None,
            link_mib_per_s: None,
            ..Self::no_tail()
        }
    }

    /// The model called `name` (`s3`, `no_tail`, `express` or `instant`), with a seed if given.
    pub fn parse(name: &str, seed: Option<&str>) -> Result<Self, String> {
        let model = match name {
            "s3" => Self::s3(),
            "no_tail" => Self::no_tail(),
            "express" => Self::express(),
            "instant" => Self::instant(),
            _ => {
                return Err(format!(
                    "no model {name}; use s3, no_tail, express or instant"
                ));
            }
        };
        let Some(seed) = seed else { return Ok(model) };
        seed.parse()
            .map(|seed| model.with_seed(seed))
            .map_err(|_| format!("the seed {seed} is not a whole number"))
    }

    /// The same model with another seed.
    #[must_use]
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// The same model with another link cap.
    #[must_use]
    pub fn with_link(self, mib_per_s: impl Into<f64>) -> Self {
        Self {
            link_mib_per_s: Some(mib_per_s.into()),
            ..self
        }
    }

    pub(super) fn connect_time(&self) -> Duration {
        millis(self.connect_ms)
    }

    pub(super) fn draw_first_byte(&self, rng: &mut StdRng) -> Duration {
        let normal: f64 = rng.sample(StandardNormal);
        let mut ms = self.first_byte_ms * (self.sigma * normal).exp();
        if rng.random::<f64>() < self.slow_share {
            let exponential: f64 = rng.sample(Exp1);
            ms += self.slow_mean_ms * exponential;
        }
        if rng.random::<f64>() < self.straggler_share {
            let (least, greatest) = self.straggler_ms;
            ms += least + (greatest - least) * rng.random::<f64>();
        }
        millis(ms)
    }
}

impl Default for Model {
    fn default() -> Self {
        Self::s3()
    }
}

fn millis(ms: f64) -> Duration {
    Duration::try_from_secs_f64(ms / 1000.0).unwrap_or_default()
}
