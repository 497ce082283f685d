//! How far back a restore may go, and the rhythms that follow from that.

use std::time::Duration;

use crate::{Error, Result};

/// A shorter window would hold too few cuts to decide transactions by.
const LEAST: Duration = Duration::from_secs(10);

/// In milliseconds, as are its rhythms. Those are shorter than their names say if the window is.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Window(pub(crate) i64);

impl Window {
    pub(crate) fn new(window: Duration) -> Result<Self> {
        if window < LEAST {
            return Err(Error::invalid(format!(
                "a backup's window must be at least {LEAST:?}"
            )));
        }
        Ok(Self(window.as_millis().min(i64::MAX as u128 / 4) as i64))
    }

    /// How often packs are merged. An idle broker writes two cuts in this time.
    pub(crate) fn minute(self) -> i64 {
        (self.0 / 4).min(60_000)
    }

    /// How often the window's start is moved on.
    pub(crate) fn hour(self) -> i64 {
        (self.0 / 24).min(3_600_000).max(self.minute())
    }

    /// How long everything is kept. A restore to a time reads cuts and compacted copies from a little before it.
    pub(crate) fn kept(self) -> i64 {
        self.0 + self.minute().max(8_000)
    }
}
