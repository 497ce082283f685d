//! Counts reads that no retry can put right, and logs them once in a while.
//!
//! A consumer asks for such a segment again at once and for ever, and is told nothing of the cause.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use metrics::{Unit, counter, describe_counter};
use parking_lot::Mutex;
use segue::Error;
use segue::ErrorKind::{Corrupt, LimitExceeded, Missing, NotFound, PermissionDenied, Unsupported};

use crate::logs;

const UNREADABLE: &str = "segue_unreadable_fetches_total";
const INTERVAL: Duration = Duration::from_secs(60);

/// When the last line was logged, and the failures since.
static LAST: Mutex<(Option<Instant>, u64)> = Mutex::new((None, 0));

/// The latest messages about objects that were not found.
static ABSENT: Mutex<VecDeque<String>> = Mutex::new(VecDeque::new());

/// Enough for as many stuck partitions as a broker is likely to have.
const ABSENT_KEPT: usize = 1024;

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
    let is_lasting = match error.kind() {
        Corrupt | LimitExceeded | PermissionDenied | Unsupported => true,
        NotFound | Missing => is_repeat(error),
        _ => false,
    };
    if !is_lasting {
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

/// A fetch that races retention finds nothing too, but Kafka does not try that one again.
fn is_repeat(error: &Error) -> bool {
    let message = error.to_string();
    let mut absent = ABSENT.lock();
    if absent.contains(&message) {
        return true;
    }
    absent.truncate(ABSENT_KEPT - 1);
    absent.push_front(message);
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_object_counts_as_lost_once_it_is_asked_for_again() {
        let absent = |key| is_repeat(&Error::new(NotFound, key));
        assert_eq!(["a", "b", "a", "b"].map(absent), [false, false, true, true]);
    }
}
