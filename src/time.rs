//! Times as Kafka keeps them: milliseconds since the Unix epoch.

use std::fmt::Display;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub(crate) const DAY: i64 = 24 * 3600 * 1000;

/// The end of the year 9999.
const LAST: i64 = 253_402_300_799_000;

pub(crate) fn now() -> i64 {
    millis(SystemTime::now())
}

pub(crate) fn millis(time: SystemTime) -> i64 {
    let since = time.duration_since(UNIX_EPOCH);
    since.unwrap_or_default().as_millis() as i64
}

/// In RFC 3339, to the second.
pub(crate) fn show(time: i64) -> impl Display {
    humantime::format_rfc3339_seconds(
        UNIX_EPOCH + Duration::from_millis(time.clamp(0, LAST) as u64),
    )
}
