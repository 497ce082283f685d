//! Measures how long requests take, which sizes windows and tells when a request is late.

use std::time::Duration;

use super::Time;
use super::chunks::{Chunk, Request, RequestId};
use crate::storage::latency::{Hedging, Samples};

const MIB: f64 = (1 << 20) as f64;

/// Defaults until there are measurements: a slow first byte on S3, and one connection's time per
/// MiB.
pub(super) const FIRST_BYTE_GUESS: Duration = Duration::from_millis(100);
const PACE_GUESS: Duration = Duration::from_millis(12);

/// A shorter body arrives in a burst or two, and says nothing of the connection's pace.
const MIN_PACED_BYTES: u64 = 256 << 10;

/// The link is full when requests typically take this many times as long as at the best pace.
const FULL_LINK: u32 = 3;

/// The best pace decays by this factor per request, in case the network has really got slower.
const PACE_DRIFT: f64 = 1.0005;

/// A body counts as slow if a new request would finish this many times sooner.
const SLOW_BODY_FACTOR: f64 = 2.0;

#[derive(Default)]
pub(super) struct Network {
    pub(super) hedging: Hedging,
    /// The time that a body takes for each MiB.
    pace: Samples,
    /// The pace when the link is not the limit.
    best_pace: Option<Duration>,
    pub(super) throttling: f64,
}

impl Network {
    /// How long a request of `bytes` can take, short of the very worst.
    ///
    /// It uses the best pace: on a full link a larger window only slows each request, and must not
    /// grow for that.
    pub(super) fn latency(&self, bytes: u64) -> Duration {
        let first_byte = self
            .hedging
            .first_byte
            .quantile(0.99)
            .unwrap_or(FIRST_BYTE_GUESS);
        first_byte
            + self
                .best_pace
                .unwrap_or(PACE_GUESS)
                .mul_f64(bytes as f64 / MIB)
    }

    /// Adds an arrival to its chunk. Returns the request that has now lost the race, if one has.
    pub(super) fn arrived(
        &mut self,
        chunk: &mut Chunk,
        id: RequestId,
        bytes: u64,
        now: Time,
    ) -> Option<RequestId> {
        let index = chunk.requests.iter().position(|request| request.id == id)?;
        let request = &mut chunk.requests[index];
        request.position += bytes;
        request.last_arrival = now;
        let answered = request.first.is_none();
        let (since, from) = *request.first.get_or_insert((now, request.position));
        if answered {
            self.hedging.first_byte.record(now - request.started);
        }
        let (overtook, done) = (
            request.position > chunk.filled,
            request.position == chunk.range.end,
        );
        chunk.filled = chunk.filled.max(request.position);
        if done && chunk.range.end - from >= MIN_PACED_BYTES {
            self.record_pace((now - since).mul_f64(MIB / (chunk.range.end - from) as f64));
        }
        // An original request that has been slow does not win just by delivering more bytes.
        let wins = done || (overtook && (index > 0 || answered));
        if !wins {
            return None;
        }
        let winner = chunk.requests.swap_remove(index);
        let loser = chunk.requests.pop();
        chunk.requests.extend((!done).then_some(winner));
        let loser = loser?;
        if loser.first.is_none() && index > 0 {
            // It would have taken at least this long. Leaving it out would hide the tail.
            self.hedging.first_byte.record(now - loser.started);
        }
        Some(loser.id)
    }

    fn record_pace(&mut self, pace: Duration) {
        self.pace.record(pace);
        if let Some(good) = self.pace.quantile(0.25) {
            let best = self.best_pace.map_or(good, |best| best.mul_f64(PACE_DRIFT));
            self.best_pace = Some(best.min(good));
        }
    }

    /// Whether bodies have slowed down, so that a second one could only take bandwidth from others.
    pub(super) fn is_saturated(&self) -> bool {
        let paces = self.pace.quantile(0.5).zip(self.best_pace);
        paces.is_some_and(|(usual, best)| !best.is_zero() && usual > best * FULL_LINK)
    }

    /// Whether a request for a chunk that ends at `end` is worth racing.
    pub(super) fn is_behind(&self, request: &Request, end: u64, late: Duration, now: Time) -> bool {
        if now - request.last_arrival >= late {
            return true;
        }
        let Some((since, from)) = request.first.filter(|(since, _)| now - *since >= late) else {
            return false;
        };
        let left = (end - request.position) as f64;
        let own = (now - since).as_secs_f64() * left / (request.position - from) as f64;
        let pace = self.pace.quantile(0.5).unwrap_or(PACE_GUESS);
        own > SLOW_BODY_FACTOR * (late.as_secs_f64() + pace.as_secs_f64() * left / MIB)
    }
}
