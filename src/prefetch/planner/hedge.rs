//! Races a second request (a hedge) against one that is late.
//!
//! A hedge asks only for what its chunk still lacks and fills the same chunk, so it takes no more
//! of the budget. Whichever request falls behind is cancelled.

use std::time::Duration;

use super::chunks::{Chunk, RequestId};
use super::network::FIRST_BYTE_GUESS;
use super::{Planner, Time};
use crate::storage::SegmentKey;
use crate::storage::latency::THROTTLED;

impl Planner {
    /// A segment's manifest is being loaded. Its bytes wait for that, and a hedge's would too.
    pub(in crate::prefetch) fn warming(&mut self, segment: SegmentKey) {
        self.warming.insert(segment);
    }

    /// The manifest load has succeeded or failed.
    pub(in crate::prefetch) fn warmed(&mut self, segment: SegmentKey) {
        self.warming.remove(&segment);
    }

    /// A request's first bytes waited this long for a manifest. Counting that as its latency would
    /// raise the threshold, and so delay every hedge.
    pub(in crate::prefetch) fn held_back(&mut self, id: RequestId, time: Duration) {
        let chunk = self.chunks.get_mut(id.chunk);
        let request = chunk.and_then(|chunk| chunk.requests.iter_mut().find(|r| r.id == id));
        if let Some(request) = request {
            request.started = (request.started + time).min(self.now);
            request.last_arrival = self.now;
        }
    }

    /// Schedules a hedge check for when a request that has been silent since `last_byte_at` becomes
    /// late.
    pub(super) fn schedule_hedge_check(&mut self, last_byte_at: Time) {
        let late = self.network.hedging.late().unwrap_or(FIRST_BYTE_GUESS);
        // A request that is already late was skipped for lack of hedge budget or bandwidth.
        let due = Some(last_byte_at + late)
            .filter(|due| *due > self.now)
            .unwrap_or(self.now + late / 4);
        self.hedge_at = Some(self.hedge_at.map_or(due, |at| at.min(due)));
    }

    /// Whether a reader could reach a chunk within `time`, which should allow for the hedge being
    /// late too. Otherwise the hedge budget is better spent elsewhere.
    fn is_needed(&self, chunk: &Chunk, time: Duration) -> bool {
        chunk.holders.iter().any(|(id, spot)| {
            let reader = self.readers.get(*id);
            reader.is_some_and(|r| r.window.may_take(r.distance_to(*spot, &self.chunks), time))
        })
    }

    /// Races the requests that have fallen behind, oldest first.
    pub(super) fn hedge(&mut self) {
        self.hedge_at = None;
        let late = self
            .network
            .hedging
            .late()
            .filter(|_| self.network.throttling < THROTTLED);
        let full = self.link.is_full() || self.network.is_saturated();
        for id in self.chunks.downloading().clone() {
            let Some(chunk) = self.chunks.get(id) else {
                continue;
            };
            let [request] = chunk.requests.as_slice() else {
                self.schedule_hedge_check(self.now);
                continue;
            };
            let (end, last_byte_at) = (chunk.range.end, request.last_arrival);
            let behind = late.is_some_and(|late| {
                // On a full link every body is slow, but an unanswered request uses no bandwidth.
                let behind = match full {
                    true => request.first.is_none() && self.now - last_byte_at >= late * 2,
                    false => self.network.is_behind(request, end, late, self.now),
                };
                behind
                    && self.is_needed(chunk, late * 2)
                    && !self.warming.contains(&chunk.segment.key())
            });
            if behind && self.network.hedging.spend(self.now - last_byte_at) {
                self.chunks.request(id, self.now, &mut self.actions);
            }
            self.schedule_hedge_check(last_byte_at);
        }
    }
}
