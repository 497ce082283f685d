//! The congestion window: how many bytes may be in flight.
//!
//! More than fill the link only make every request slower, the urgent ones too. So the window is what the link moves in a
//! [`PERIOD`], or in a few first bytes' time if the store is far away. If bytes take longer than that, either they queue or each
//! connection is slow. The window is then cut, period
//! by period, and doubled if the rate turns out to follow it.

use super::network::Network;
use super::{PERIOD, Time, USUAL_REQUEST};

/// The window shrinks as the store's throttled share rises, and at this share it is shut.
const THROTTLED_OUT: f64 = 0.3;

/// A few requests, so that one's first byte is hidden behind another's body.
const LEAST_WINDOW: u64 = 4 * USUAL_REQUEST;

pub(super) struct Link {
    window: u64,
    pub(super) throttling: f64,
    /// The highest rate of a period since the link was last full, in bytes a second.
    best: Option<f64>,
    /// The highest since the rate last jumped, or the window was not the limit.
    peak: f64,
    is_full: bool,
    period: Period,
}

/// A measurement, over the time in which something was in flight.
#[derive(Default)]
struct Period {
    seconds: f64,
    bytes: u64,
    /// The integral of the bytes in flight.
    byte_seconds: f64,
}

impl Link {
    /// Until a period has been measured, the window is what one connection and a half would move in it.
    pub(super) fn new(network: &Network) -> Self {
        Self {
            window: window_for(1.5 * network.connection_rate(), network),
            throttling: 0.0,
            best: None,
            peak: 0.0,
            is_full: false,
            period: Period::default(),
        }
    }

    /// No prefetch starts while this many bytes are in flight.
    pub(super) fn window(&self) -> u64 {
        (self.window as f64 * (1.0 - self.throttling / THROTTLED_OUT)) as u64
    }

    /// Whether half of the window was in use in the last period, or this one is overrunning.
    pub(super) fn is_full(&self) -> bool {
        self.is_full || self.period.seconds > 1.25 * PERIOD.as_secs_f64()
    }

    /// No reader is expected to go faster than this.
    pub(super) fn top_rate(&self) -> f64 {
        self.best.map_or(f64::INFINITY, |rate| 2.0 * rate)
    }

    /// `time` has passed with `in_flight` bytes asked for and not received.
    pub(super) fn pass(&mut self, time: Time, in_flight: u64) {
        if in_flight > 0 {
            self.period.seconds += time.as_secs_f64();
            self.period.byte_seconds += time.as_secs_f64() * in_flight as f64;
        }
    }

    pub(super) fn arrived(&mut self, bytes: u64, network: &Network) {
        if self.best.is_none() {
            self.window = Self::new(network).window;
        }
        self.period.bytes += bytes;
        let Period {
            seconds,
            bytes,
            byte_seconds,
        } = self.period;
        // A period lasts until all that was in flight has been replaced.
        let in_flight = byte_seconds / seconds;
        if seconds >= PERIOD.as_secs_f64() && bytes as f64 >= in_flight {
            self.period = Period::default();
            self.adjust(bytes as f64 / seconds, in_flight as u64, network);
        }
    }

    fn adjust(&mut self, rate: f64, in_flight: u64, network: &Network) {
        let enough = window_for(rate, network);
        let is_limit = in_flight >= self.window / 2;
        let is_slow = in_flight as f64 > rate * delay(network);
        // A cut that cost rate, or a gain with no cut. A collapse is the link's own.
        let change = rate / self.peak;
        let follows = (0.5..0.8).contains(&change) || (1.25..f64::INFINITY).contains(&change);
        let doubles = is_limit && is_slow && follows;
        if doubles {
            self.window = self.window.saturating_mul(2);
        } else if is_slow {
            let cut = change.min(0.75) * self.window.min(in_flight) as f64;
            self.window = enough.max(cut as u64);
        } else if is_limit {
            self.window = self.window.max(enough);
        }
        let is_steady = is_limit && (0.8..1.25).contains(&change);
        self.peak = if is_steady { self.peak.max(rate) } else { rate };
        self.is_full = in_flight >= self.window / 2;
        self.best = Some(
            self.best
                .filter(|_| !self.is_full)
                .map_or(rate, |best| best.max(rate)),
        );
    }
}

/// The seconds that a byte may be in flight.
fn delay(network: &Network) -> f64 {
    PERIOD.max(2 * network.late()).as_secs_f64()
}

fn window_for(rate: f64, network: &Network) -> u64 {
    LEAST_WINDOW.max((rate * delay(network)) as u64)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MIB: f64 = (1 << 20) as f64;

    /// The mean rate and limit in MiB over the second half of a minute, for a sender that always fills
    /// the limit, on a link of `capacity` MiB/s where a byte takes at least `latency` seconds.
    fn settled(link: &mut Link, capacity: f64, latency: f64) -> (f64, f64) {
        let mut rates = 0.0;
        let mut limits = 0.0;
        for step in 0..6000 {
            let limit = link.window() as f64 / MIB;
            let rate = capacity.min(limit / latency);
            link.pass(Duration::from_millis(10), link.window());
            link.arrived((rate * MIB / 100.0) as u64, &Network::default());
            if step >= 3000 {
                (rates, limits) = (rates + rate, limits + limit);
            }
        }
        (rates / 3000.0, limits / 3000.0)
    }

    #[test]
    fn any_link_is_filled_with_little_more_in_flight_than_that_takes() {
        for capacity in [10.0, 25.0, 100.0, 600.0, 5000.0] {
            for latency in [0.003, 0.04, 0.2, 0.6] {
                let (rate, limit) = settled(&mut Link::new(&Network::default()), capacity, latency);
                let enough = (capacity * f64::max(latency, 0.25)).max(4.0);
                assert!(
                    rate >= 0.8 * capacity && limit <= 2.0 * enough,
                    "{rate} of {capacity} MiB/s at {latency} s, with {limit} MiB"
                );
            }
        }
    }

    #[test]
    fn the_limit_follows_a_link_that_changes() {
        let mut link = Link::new(&Network::default());
        for capacity in [600.0, 25.0, 600.0] {
            let (rate, limit) = settled(&mut link, capacity, 0.04);
            assert!(
                rate >= 0.99 * capacity && limit <= capacity / 2.0,
                "{limit} MiB"
            );
            assert!(link.is_full());
        }
    }
}
