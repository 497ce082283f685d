//! A broker's settings.

use std::time::Duration;

/// Settings for [`Tiers`](super::Tiers).
#[derive(Debug, Clone)]
#[must_use]
pub struct TiersOptions {
    pub(super) uploads: usize,
    pub(super) retention_interval: Duration,
    pub(super) replication_memory: u64,
}

impl Default for TiersOptions {
    fn default() -> Self {
        Self {
            uploads: 16,
            retention_interval: Duration::from_secs(300),
            replication_memory: 128 << 20,
        }
    }
}

impl TiersOptions {
    /// How many segments are uploaded at once, each with an open file and at times a thread. The
    /// default is 16. While requests fail, up to 64 slow ones stand aside and do not count.
    pub fn uploads(mut self, segments: usize) -> Self {
        self.uploads = segments;
        self
    }

    /// The least time between two runs of a partition's retention, each of which lists it. The default
    /// is five minutes.
    pub fn retention_interval(mut self, interval: Duration) -> Self {
        self.retention_interval = interval;
        self
    }

    /// The bytes that the [replication budget](super::Tiers::budget) starts with. The default is 128 MiB.
    pub fn replication_memory(mut self, bytes: u64) -> Self {
        self.replication_memory = bytes;
        self
    }
}
