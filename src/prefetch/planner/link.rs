//! Finds how many bytes must be in flight to fill the link.
//!
//! More than that only makes every request slower, the urgent ones too. So prefetching stops at a
//! limit, which is never less than the link moves in [`HORIZON`]. If bytes take longer than that,
//! either the link is full or each connection is slow, and only a trial can tell: the limit is
//! halved or doubled for one period, and the change is kept if the measured rate justifies it.

use std::time::Duration;

use super::Time;

/// Half of Kafka's deadline for a fetch, so that a request which shares a full link is still in time.
const HORIZON: Duration = Duration::from_millis(250);

/// The link counts as full when the average byte is in flight for this share of the horizon. On an open
/// link it takes little more than a first byte's time.
const FULL: f64 = 0.6;

/// Enough for a new reader to reach full speed before anything has been measured.
const FIRST_LIMIT: u64 = 32 << 20;

/// A few ordinary requests, so that one's first byte is hidden behind another's body.
const MIN_LIMIT: u64 = 4 << 20;

/// Twice the bytes in flight must raise the rate by this factor, and half must not lower it by as much.
const GAIN: f64 = 1.25;

/// Periods between trials, once one in each direction has failed.
const COOLDOWN: u32 = 16;

pub(super) struct Link {
    limit: u64,
    full: bool,
    period: Period,
    /// The limit before the trial that is running.
    trial: Option<u64>,
    /// Whether the next trial raises the limit.
    raise: bool,
    cooldown: u32,
    /// The rate before the last trial.
    rate_before_trial: f64,
}

/// A measurement, over the time in which something was in flight.
#[derive(Default)]
struct Period {
    seconds: f64,
    bytes: u64,
    /// The integral of the bytes in flight.
    byte_seconds: f64,
}

impl Default for Link {
    fn default() -> Self {
        Self {
            limit: FIRST_LIMIT,
            full: false,
            period: Period::default(),
            trial: None,
            raise: false,
            cooldown: 0,
            rate_before_trial: 0.0,
        }
    }
}

impl Link {
    /// No prefetch starts while this many bytes are in flight.
    pub(super) fn limit(&self) -> u64 {
        self.limit
    }

    pub(super) fn is_full(&self) -> bool {
        self.full
    }

    /// `time` has passed with `in_flight` bytes asked for and not received.
    pub(super) fn pass(&mut self, time: Time, in_flight: u64) {
        if in_flight > 0 {
            self.period.seconds += time.as_secs_f64();
            self.period.byte_seconds += time.as_secs_f64() * in_flight as f64;
        }
    }

    pub(super) fn arrived(&mut self, bytes: u64) {
        self.period.bytes += bytes;
        let Period {
            seconds,
            bytes,
            byte_seconds,
        } = self.period;
        // A period lasts until all that was in flight has been replaced.
        let in_flight = byte_seconds / seconds;
        if seconds >= HORIZON.as_secs_f64() && bytes as f64 >= in_flight {
            self.period = Period::default();
            self.adjust(bytes as f64 / seconds, in_flight as u64);
        }
    }

    fn adjust(&mut self, rate: f64, in_flight: u64) {
        let in_horizon = rate * HORIZON.as_secs_f64();
        let floor = MIN_LIMIT.max(in_horizon as u64);
        self.full = in_flight as f64 >= FULL * in_horizon;
        let before = self.rate_before_trial;
        if let Some(limit) = self.trial.take() {
            let needed = if self.raise {
                before * GAIN
            } else {
                before / GAIN
            };
            if rate < needed {
                self.limit = limit.max(floor);
                self.cooldown = if self.raise { COOLDOWN } else { 1 };
                self.raise = !self.raise;
                return;
            }
        } else if rate < before / 2.0 {
            // Bandwidth has dropped, and what the trials showed no longer holds.
            (self.raise, self.cooldown, self.rate_before_trial) = (false, 0, rate);
        }
        self.limit = self.limit.max(floor);
        self.cooldown = self.cooldown.saturating_sub(1);
        if !self.full || self.cooldown > 0 {
            return;
        }
        self.raise |= self.limit as f64 <= GAIN * floor as f64;
        if self.raise && in_flight < self.limit / 2 {
            // The limit is not the bottleneck.
            (self.raise, self.cooldown) = (false, COOLDOWN);
            return;
        }
        (self.trial, self.rate_before_trial) = (Some(self.limit), rate);
        self.limit = match self.raise {
            true => self.limit.saturating_mul(2),
            false => floor.max(self.limit.min(in_flight) / 2),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: f64 = (1 << 20) as f64;

    /// The mean rate and limit in MiB over the second half of a minute, for a sender that always fills
    /// the limit, on a link of `capacity` MiB/s where a byte takes at least `latency` seconds.
    fn settled(link: &mut Link, capacity: f64, latency: f64) -> (f64, f64) {
        let (mut rates, mut limits) = (0.0, 0.0);
        for step in 0..6000 {
            let limit = link.limit() as f64 / MIB;
            let rate = capacity.min(limit / latency);
            link.pass(Duration::from_millis(10), link.limit());
            link.arrived((rate * MIB / 100.0) as u64);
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
                let (rate, limit) = settled(&mut Link::default(), capacity, latency);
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
        let mut link = Link::default();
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
