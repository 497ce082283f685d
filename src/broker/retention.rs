//! How much of a partition the bucket keeps.

use std::ops::Range;
use std::time::Duration;

use crate::replication::State;

/// What a leader keeps of a partition in the bucket. The default keeps everything.
///
/// Only whole segments are deleted, oldest first, as soon as either limit allows it.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct RetentionPolicy {
    age: Option<Duration>,
    bytes: Option<u64>,
    pub(super) cursors: Option<State>,
}

/// The result of applying a policy to a log now.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Expiry {
    /// The offsets below this have expired, if any have.
    pub(super) cut: Option<i64>,
    /// The time until the next segment expires, unless the log changes.
    pub(super) next: Option<Duration>,
}

impl RetentionPolicy {
    /// Deletes a segment once its newest record is this old.
    pub fn max_age(mut self, age: Duration) -> Self {
        self.age = Some(age);
        self
    }

    /// Deletes a segment if the newer ones in the bucket have at least this many bytes.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.bytes = Some(bytes);
        self
    }

    /// Deletes nothing that one of the partition's cursors in `state` has yet to read.
    pub fn wait_for_cursors(mut self, state: State) -> Self {
        self.cursors = Some(state);
        self
    }

    pub(super) fn keeps_all(&self) -> bool {
        self.age.is_none() && self.bytes.is_none()
    }

    /// `segments` are in order, each with its offsets, size and time. Times are in milliseconds.
    pub(super) fn evaluate(&self, segments: &[(Range<i64>, u64, i64)], now: i64) -> Expiry {
        let mut newer: u64 = segments.iter().map(|(_, size, _)| size).sum();
        let mut expiry = Expiry::default();
        for (offsets, size, time) in segments {
            newer -= size;
            let segment_age =
                Duration::from_millis(now.saturating_sub(*time).max(0).unsigned_abs());
            let left = self.age.map(|age| age.saturating_sub(segment_age));
            if left != Some(Duration::ZERO) && self.bytes.is_none_or(|bytes| newer < bytes) {
                // This one may overlap those before it, and is kept whole.
                let cut = expiry.cut.map(|cut| cut.min(offsets.start));
                let cut = cut.filter(|cut| segments[0].0.start < *cut);
                return Expiry { cut, next: left };
            }
            expiry.cut = expiry.cut.max(Some(offsets.end));
        }
        expiry
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stricter_limit_decides_and_a_young_segment_shields_later_ones() {
        let segments = [(0..10, 100, 1000), (10..20, 100, 5000), (20..30, 100, 2000)];
        let (all, ms) = (RetentionPolicy::default(), Duration::from_millis);
        for (policy, cut, next) in [
            (all.clone(), None, None),
            (all.clone().max_bytes(201), None, None),
            (all.clone().max_bytes(200), Some(10), None),
            (all.clone().max_bytes(0), Some(30), None),
            (all.clone().max_age(ms(3000)), Some(10), Some(ms(2000))),
            (
                all.clone().max_age(ms(9000)).max_bytes(100),
                Some(20),
                Some(ms(5000)),
            ),
        ] {
            assert_eq!(
                policy.evaluate(&segments, 6000),
                Expiry { cut, next },
                "{policy:?}"
            );
        }
    }
}
