//! How far back a restore may go, and the intervals that follow from that.

use std::time::Duration;

use crate::{Error, Result};

/// A shorter window would hold too few cuts to decide transactions by.
const LEAST: Duration = Duration::from_secs(10);

/// Its intervals are in milliseconds too, and shorter than usual if it is short.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Window {
    pub(crate) millis: i64,
}

impl Window {
    pub(crate) fn new(window: Duration) -> Result<Self> {
        if window < LEAST {
            return Err(Error::invalid(format!(
                "a backup's window must be at least {LEAST:?}"
            )));
        }
        let millis = window.as_millis().min(i64::MAX as u128 / 4) as i64;
        Ok(Self { millis })
    }

    /// How often packs are merged. An idle broker writes two cuts in this time.
    pub(crate) fn merge_interval(self) -> i64 {
        (self.millis / 4).min(60_000)
    }

    /// How often the window's start is moved on.
    pub(crate) fn expiry_interval(self) -> i64 {
        (self.millis / 24).min(3_600_000).max(self.merge_interval())
    }

    /// How long everything is kept. A restore to a time reads cuts and compacted copies from a little before it.
    pub(crate) fn retention(self) -> i64 {
        self.millis + self.merge_interval().max(8_000)
    }
}
