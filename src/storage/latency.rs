//! Tracks recent request latencies, and decides when to hedge. No I/O and no clock.

use std::collections::VecDeque;
use std::time::Duration;

/// Enough samples for a 99th percentile, and few enough to follow a store that changes.
const SAMPLES: usize = 512;

/// Fewer samples than this say nothing about a tail.
const MIN_SAMPLES: usize = 12;

/// Each request earns this much of a hedge.
const HEDGE_SHARE: f64 = 0.06;

/// Late requests come in clusters, so hedges can be saved up, but not without end. The bucket starts full.
const SAVED_HEDGES: f64 = 16.0;

/// Below this, lateness is the scheduler's and a second request would not help.
const MIN_LATE: Duration = Duration::from_millis(5);

/// At or above this share of throttled requests, a hedge would only add to the load.
pub(crate) const THROTTLED: f64 = 0.01;

/// The quantiles of recent durations.
#[derive(Debug, Default)]
pub(crate) struct Samples {
    recent: VecDeque<Duration>,
    sorted: Vec<Duration>,
    unsorted: usize,
}

impl Samples {
    pub(crate) fn record(&mut self, sample: Duration) {
        if self.recent.len() == SAMPLES {
            self.recent.pop_front();
        }
        self.recent.push_back(sample);
        self.unsorted += 1;
        // Sorting on every sample would cost more than the request's own bookkeeping.
        if self.unsorted >= self.sorted.len() / 16 {
            self.sorted.clear();
            self.sorted.extend(&self.recent);
            self.sorted.sort_unstable();
            self.unsorted = 0;
        }
    }

    /// `None` until there are enough samples.
    pub(crate) fn quantile(&self, q: f64) -> Option<Duration> {
        let count = self.sorted.len();
        (count >= MIN_SAMPLES).then(|| self.sorted[((count - 1) as f64 * q) as usize])
    }
}

/// Learns first-byte times, and limits hedges to a budget.
#[derive(Debug)]
pub(crate) struct Hedging {
    pub(crate) first_byte: Samples,
    saved: f64,
}

impl Default for Hedging {
    fn default() -> Self {
        Self {
            first_byte: Samples::default(),
            saved: SAVED_HEDGES,
        }
    }
}

impl Hedging {
    /// Credits the budget for one original request.
    pub(crate) fn earn(&mut self) {
        self.saved = (self.saved + HEDGE_SHARE).min(SAVED_HEDGES);
    }

    /// How long a first byte may take before it is late.
    pub(crate) fn late(&self) -> Option<Duration> {
        // Where there is no tail, the quantile is the median and a hedge would always lose.
        let median = self.first_byte.quantile(0.5)?;
        // A little rarer than the bucket pays for, so that it is seldom empty.
        let mut rare = self.first_byte.quantile(1.0 - 0.8 * HEDGE_SHARE)?;
        // Among few samples, two or three slow requests would set it.
        if self.first_byte.sorted.len() < SAMPLES / 2 {
            rare = rare.min(median * 2);
        }
        Some(rare.max(median.mul_f64(1.5)).max(MIN_LATE))
    }

    /// Takes one hedge from the budget for a request that has been silent for `waited`, if it can. The later the
    /// request, the deeper it may reach, so that the last hedges go to the worst.
    pub(crate) fn spend(&mut self, waited: Duration) -> bool {
        let lateness = self
            .late()
            .map_or(1.0, |late| waited.div_duration_f64(late));
        let enough = self.saved >= (SAVED_HEDGES / 2.0 / lateness.max(1.0).powi(2)).max(1.0);
        self.saved -= f64::from(u8::from(enough));
        enough
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn taught(milliseconds: impl Iterator<Item = u64>) -> Hedging {
        let mut hedging = Hedging::default();
        milliseconds.for_each(|ms| hedging.first_byte.record(Duration::from_millis(ms)));
        hedging
    }

    #[test]
    fn lateness_is_learned_from_the_tail() {
        assert_eq!(taught(1..5).late(), None);
        let late = taught((0..500).map(|n| n % 100)).late().unwrap();
        assert!((90..100).contains(&late.as_millis()), "{late:?}");
    }

    #[test]
    fn a_store_with_no_tail_is_not_hedged_at_its_median() {
        let late = taught((0..100).map(|_| 20)).late();
        assert_eq!(late, Some(Duration::from_millis(30)));
    }

    #[test]
    fn hedges_stay_within_their_share_of_requests() {
        let mut hedging = Hedging::default();
        let spent = (0..1000).filter(|_| {
            hedging.earn();
            hedging.spend(Duration::ZERO)
        });
        assert!((68..=69).contains(&spent.count()));
    }
}
