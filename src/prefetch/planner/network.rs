//! Measures how long requests take, which sizes them and tells when a request is late.

use std::time::Duration;

use super::chunks::{Chunk, Request, RequestId};
use super::{Time, USUAL_REQUEST};
use crate::storage::latency::{Hedging, Samples};

/// Until there are measurements: a late first byte on S3, and one connection's time for a usual request.
const GUESS: (Duration, Duration) = (Duration::from_millis(60), Duration::from_millis(12));

#[derive(Default)]
pub(super) struct Network {
    pub(super) hedging: Hedging,
    /// The time that a body takes for the bytes of a usual request.
    pace: Samples,
    /// The pace when the link is not the limit.
    best_pace: Option<Duration>,
}

impl Network {
    /// How long a first byte may take before it is late.
    pub(super) fn late(&self) -> Duration {
        self.hedging.late().unwrap_or(GUESS.0)
    }

    /// The bytes a second of one connection, on a link that is not full.
    pub(super) fn connection_rate(&self) -> f64 {
        USUAL_REQUEST as f64 / self.best_pace.unwrap_or(GUESS.1).as_secs_f64()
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
        let overtook = request.position > chunk.filled;
        let done = request.position == chunk.range.end;
        chunk.filled = chunk.filled.max(request.position);
        // A short body arrives in a burst or two, and says nothing of the connection's pace.
        if done && chunk.range.end - from >= USUAL_REQUEST / 4 {
            let requests = (chunk.range.end - from) as f64 / USUAL_REQUEST as f64;
            self.record_pace((now - since).div_f64(requests));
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
        // It drifts, in case the network has really got slower.
        let best = self.best_pace.map_or(pace, |best| best + best / 2048);
        self.best_pace = Some(
            self.pace
                .quantile(0.25)
                .map_or(best.min(pace), |good| best.min(good)),
        );
    }

    /// Whether a new request would finish a chunk that ends at `end` well before this one. `others` are under way too.
    pub(super) fn is_behind(&self, request: &Request, end: u64, others: usize, now: Time) -> bool {
        let Some(late) = self.hedging.late() else {
            return false;
        };
        // Until bodies have been timed, a slow one may only be sharing a narrow link.
        let pace = self.pace.quantile(0.5).or((others == 0).then_some(GUESS.1));
        let is_crawling = request
            .first
            .zip(pace)
            .is_some_and(|((since, from), pace)| {
                let left = (end - request.position) as f64;
                let own = (now - since).as_secs_f64() * left / (request.position - from) as f64;
                let new = late.as_secs_f64() + pace.as_secs_f64() * left / USUAL_REQUEST as f64;
                now - since >= late && own > 2.0 * new
            });
        is_crawling || now - request.last_arrival >= late
    }
}
