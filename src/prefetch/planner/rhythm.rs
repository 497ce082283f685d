//! When a reader will want a byte.
//!
//! A reader spends time on each piece that it takes, and between one stream and the next. A replay has only the first,
//! and a Kafka consumer only the second. Its waits for downloads are left out, or a starved reader would seem slow.

use std::time::Duration;

use super::Time;

#[derive(Debug, Default)]
pub(super) struct Rhythm {
    /// The seconds spent on recent pieces, and their bytes. Older pieces count less.
    spent: (f64, f64),
    /// The usual time between its streams.
    pause: Duration,
    /// About the most that it has lately taken from one stream.
    fetch: Option<u64>,
    /// About its longest recent silence.
    longest: Duration,
    total: u64,
}

impl Rhythm {
    /// It has taken `bytes`, after `time` on what it had before. That makes `taken` of its stream.
    pub(super) fn took(&mut self, bytes: u64, taken: u64, time: Duration) {
        self.fetch = self.fetch.map(|fetch| fetch.max(taken / 2));
        let fade = |sum: f64, new: f64| sum - sum / 32.0 + new;
        self.spent = (
            fade(self.spent.0, time.as_secs_f64()),
            fade(self.spent.1, bytes as f64),
        );
        self.longest = time.max(self.longest - self.longest / 64);
        self.total += bytes;
    }

    /// It goes on, `pause` after a stream of which it took `bytes`.
    pub(super) fn resumed(&mut self, bytes: u64, pause: Duration) {
        self.pause = self.fetch.map_or(pause, |_| (self.pause + pause) / 2);
        self.longest = self.longest.max(pause);
        let before = self.fetch.map_or(1, |fetch| fetch - fetch / 64);
        self.fetch = Some(bytes.max(before));
    }

    /// All that it has taken.
    pub(super) fn total(&self) -> u64 {
        self.total
    }

    pub(super) fn fetch(&self) -> Option<u64> {
        self.fetch
    }

    /// What it takes at a time, if it is mostly between streams.
    pub(super) fn burst(&self) -> Option<u64> {
        self.fetch
            .filter(|bytes| self.pause.as_secs_f64() > *bytes as f64 * self.pace())
    }

    /// Seconds a byte, within a stream.
    fn pace(&self) -> f64 {
        self.spent.0 / self.spent.1.max(1.0)
    }

    /// Bytes a second, over all. It may be infinite.
    pub(super) fn rate(&self) -> f64 {
        let pauses = self
            .fetch
            .map_or(0.0, |bytes| self.pause.as_secs_f64() / bytes as f64);
        1.0 / (self.pace() + pauses)
    }

    /// How long it takes to read `bytes`. `taken` is what it has of its stream, if one is open.
    pub(super) fn time_for(&self, bytes: u64, taken: Option<u64>) -> Time {
        let streams = taken.map_or(1 + self.fetches(bytes), |taken| self.fetches(taken + bytes));
        let pauses = streams as f64 * self.pause.as_secs_f64();
        seconds(bytes as f64 * self.pace() + pauses)
    }

    /// How many whole fetches `bytes` make. Most are a little short of the largest.
    pub(super) fn fetches(&self, bytes: u64) -> u64 {
        self.fetch.map_or(0, |fetch| bytes / (fetch - fetch / 16))
    }

    /// A silence longer than this is no part of its rhythm.
    pub(super) fn patience(&self) -> Duration {
        (4 * self.longest).max(super::PERIOD)
    }
}

/// It saturates, far beyond any deadline that matters.
pub(super) fn seconds(seconds: f64) -> Duration {
    Duration::from_secs_f64(seconds.max(0.0).min(f64::from(u32::MAX)))
}
