//! Counts reads that no retry can put right, and logs them once in a while.
//!
//! A consumer asks for such a segment again at once and for ever, and is told nothing of the cause.

use std::time::{Duration, Instant};

use metrics::{Unit, counter, describe_counter};
use parking_lot::Mutex;
use segue::Error;
use segue::ErrorKind::{Corrupt, LimitExceeded, PermissionDenied, Unsupported};

use crate::logs;

const UNREADABLE: &str = "segue_unreadable_fetches_total";
const INTERVAL: Duration = Duration::from_secs(60);

/// When the last line was logged, and the failures since.
static LAST: Mutex<(Option<Instant>, u64)> = Mutex::new((None, 0));

/// Makes the count known before the first failure.
pub(crate) fn describe() {
    describe_counter!(
        UNREADABLE,
        Unit::Count,
        "Fetches that failed for damage, a missing key or a refusal."
    );
    counter!(UNREADABLE).increment(0);
}

pub(crate) fn note(error: &Error) {
    if !matches!(
        error.kind(),
        Corrupt | LimitExceeded | PermissionDenied | Unsupported
    ) {
        return;
    }
    counter!(UNREADABLE).increment(1);
    let mut last = LAST.lock();
    last.1 += 1;
    if last.0.is_none_or(|logged| logged.elapsed() >= INTERVAL) {
        let (_, failures) = std::mem::replace(&mut *last, (Some(Instant::now()), 0));
        tracing::error!(
            target: logs::TARGET,
            "consumers wait for a segment that cannot be read ({failures} such fetches since the last report): {error}"
        );
    }
}
