//! Tracks recent request latencies, and decides when to hedge. No I/O and no clock.

use std::collections::VecDeque;
use std::time::Duration;

/// Enough samples for a 99th percentile, and few enough to follow a store that changes.
const SAMPLES: usize = 512;

/// Sorting on every sample would cost more than the request's own bookkeeping.
const SORT_EVERY: usize = 16;

/// Fewer samples than this say nothing about a tail.
const MIN_SAMPLES: usize = 12;

/// With fewer than this, two or three slow requests set the threshold, so the median must bound it.
const SURE_SAMPLES: usize = SAMPLES / 2;

/// Each request earns this much of a hedge.
const HEDGE_SHARE: f64 = 0.06;

/// Late requests come in clusters, so hedges can be saved up, but not without end.
const MAX_SAVED_HEDGES: f64 = 16.0;

/// Hedges are earned barely faster than they are spent, so a budget that starts empty would stay
/// empty.
const FIRST_HEDGES: f64 = 4.0;

/// A reader that is stuck behind one request makes no others, and so earns nothing. So a request
/// this many times over the threshold can borrow a hedge, which later requests pay back.
const VERY_LATE: f64 = 1.25;
const MAX_BORROWED_HEDGES: f64 = 6.0;

/// A little rarer than [`HEDGE_SHARE`] pays for, so that the budget is seldom empty when needed.
const LATE_QUANTILE: f64 = 0.95;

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
        if self.unsorted >= SORT_EVERY.min(self.sorted.len() / 4) {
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
            saved: FIRST_HEDGES,
        }
    }
}

impl Hedging {
    /// Credits the budget for one original request.
    pub(crate) fn earn(&mut self) {
        self.saved = (self.saved + HEDGE_SHARE).min(MAX_SAVED_HEDGES);
    }

    /// How long a first byte may take before it is late.
    pub(crate) fn late(&self) -> Option<Duration> {
        // Where there is no tail, the quantile is the median and a hedge would always lose.
        let median = self.first_byte.quantile(0.5)?;
        let mut rare = self.first_byte.quantile(LATE_QUANTILE)?;
        if self.first_byte.sorted.len() < SURE_SAMPLES {
            rare = rare.min(median * 2);
        }
        Some(rare.max(median.mul_f64(1.5)).max(MIN_LATE))
    }

    /// Takes one hedge from the budget for a request that has been silent for `waited`, if it can.
    pub(crate) fn spend(&mut self, waited: Duration) -> bool {
        let very_late = self
            .late()
            .is_some_and(|late| waited >= late.mul_f64(VERY_LATE));
        let enough = self.saved
            >= if very_late {
                1.0 - MAX_BORROWED_HEDGES
            } else {
                1.0
            };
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
        assert!((63..=64).contains(&spent.count()));
    }
}
