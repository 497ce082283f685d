//! How far ahead of one reader to download.

use std::time::Duration;

use super::Time;
use super::network::Network;

/// While a new reader keeps stalling, its window is this many times what it has read: two round
/// trips to full speed, and bounded waste if it stops.
const RAMP_FACTOR: u64 = 16;

/// Beyond this, only a measured rate grows a window.
pub(super) const RAMP_LIMIT: u64 = 32 << 20;

/// Two ordinary requests, so that the slowest reader has one to read while the other downloads.
const MIN_SETTLED: u64 = 2 << 20;

/// Several round trips, so that the burst after a late request does not read as a rate.
const SAMPLE: Duration = Duration::from_millis(250);

/// A stream that takes more than this is a long read, and not a fetch that will come again at once.
pub(super) const MAX_BURST: u64 = 16 << 20;

pub(super) struct Window {
    bytes: u64,
    /// The ramp begins once the reader has taken this much, and ends (`None`) at its first sample
    /// without a stall.
    ramp_from: Option<u64>,
    total: u64,
    /// What the reader took from its last stream.
    burst: u64,
    sample: Option<Sample>,
    /// Bytes a second in the last sample, unless the reader has had to wait in it or since.
    steady_rate: Option<f64>,
}

struct Sample {
    began: Time,
    bytes: u64,
    starved: bool,
}

impl Window {
    pub(super) fn new(bytes: u64) -> Self {
        Self {
            bytes,
            ramp_from: Some(bytes - bytes / 4),
            total: 0,
            burst: 0,
            sample: None,
            steady_rate: None,
        }
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Whether the reader could consume `bytes` within `time`. Always true of one that has been
    /// stalling.
    pub(super) fn may_take(&self, bytes: u64, time: Duration) -> bool {
        self.steady_rate
            .is_none_or(|rate| bytes as f64 <= rate * time.as_secs_f64())
    }

    /// The reader has to wait. Returns whether the window grew.
    pub(super) fn stalled(&mut self) -> bool {
        self.steady_rate = None;
        if let Some(sample) = &mut self.sample {
            sample.starved = true;
        }
        let ramped = self.total.saturating_mul(RAMP_FACTOR).min(RAMP_LIMIT);
        let grows = self.ramp_from.is_some_and(|from| self.total >= from) && ramped > self.bytes;
        if grows {
            self.bytes = ramped;
        }
        grows
    }

    /// A fetch continues one from which the reader took `bytes`.
    pub(super) fn continued(&mut self, bytes: u64) {
        self.burst = if bytes <= MAX_BURST { bytes } else { 0 };
        self.bytes = self.bytes.max(2 * self.burst);
    }

    /// The reader took `bytes`. Returns whether the window was resized.
    pub(super) fn consumed(
        &mut self,
        bytes: u64,
        now: Time,
        network: &Network,
        limit: u64,
    ) -> bool {
        self.total += bytes;
        let fresh = Sample {
            began: now,
            bytes: 0,
            starved: false,
        };
        let Some(sample) = &mut self.sample else {
            self.sample = Some(fresh);
            return false;
        };
        sample.bytes += bytes;
        let elapsed = now - sample.began;
        if elapsed < SAMPLE {
            return false;
        }
        // A starved reader gets one window per round trip, so this doubles its window until the
        // reader or the link is the limit.
        let latency = network.latency(request_size(self.bytes, limit).max(far_request(self.bytes)));
        let needed = (2.0 * sample.bytes as f64 * latency.div_duration_f64(elapsed)) as u64;
        let needed = needed.max(2 * self.burst).max(MIN_SETTLED);
        let kept = match sample.starved {
            true => self.bytes,
            false => {
                self.ramp_from = None;
                self.bytes - self.bytes / 8
            }
        };
        self.bytes = needed.max(kept).min(limit);
        self.steady_rate = (!sample.starved).then(|| sample.bytes as f64 / elapsed.as_secs_f64());
        *sample = fresh;
        true
    }
}

/// Below this, a request's price and its headers outweigh the memory that it saves.
pub(super) const MIN_REQUEST: u64 = 32 << 10;

/// The default request size. On S3 its transfer takes about half as long as its first byte.
pub(super) const USUAL_REQUEST: u64 = 1 << 20;

/// The largest request that a reader may have to wait for.
const MAX_NEAR_REQUEST: u64 = 4 << 20;

/// Larger requests save little money, and hold memory for longer than they use it.
const MAX_REQUEST: u64 = 16 << 20;

/// The size of a request for a reader with this window, who may hold `share` bytes.
///
/// With memory to spare, a window is eight requests, because few large ones are cheap. Where memory
/// is the limit it is up to 32, because a request holds all its bytes from start to end.
pub(super) fn request_size(window: u64, share: u64) -> u64 {
    let preferred = (window / 8).clamp(window.min(USUAL_REQUEST), MAX_NEAR_REQUEST);
    let affordable = (share / 32).max(USUAL_REQUEST.min(share / 2));
    preferred.min(affordable).max(MIN_REQUEST)
}

/// How large a request may be that starts `ahead` bytes before its reader. One connection must
/// finish it while the reader consumes those, and a reader that fills a link is as fast as about
/// six connections.
pub(super) fn far_request(ahead: u64) -> u64 {
    (ahead.saturating_sub(RAMP_LIMIT) / 6).min(MAX_REQUEST)
}
