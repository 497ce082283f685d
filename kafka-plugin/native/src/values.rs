//! The values that settings take, and the errors for those that are wrong.

use std::fmt::Display;
use std::time::Duration;

use bytesize::ByteSize;
use segue::{Error, ErrorKind, Result};

/// What Kafka takes off each name, by default.
pub(crate) const PREFIX: &str = "rsm.config.";

pub(crate) fn full(name: &str) -> String {
    format!("{PREFIX}{name}")
}

pub(crate) fn invalid(problem: impl Display) -> Error {
    Error::new(ErrorKind::InvalidInput, problem.to_string())
}

pub(crate) fn size(text: &str) -> Result<u64> {
    let size = text.parse::<ByteSize>().map(|size| size.as_u64());
    size.map_err(|_| invalid(format!("{text:?} is not a size such as 256MiB")))
}

pub(crate) fn duration(text: &str) -> Result<Duration> {
    let duration = humantime::parse_duration(text)
        .ok()
        .filter(|duration| !duration.is_zero());
    duration.ok_or_else(|| invalid(format!("{text:?} is not a time above zero, such as 30s")))
}

pub(crate) fn flag(text: &str) -> Result<bool> {
    text.to_ascii_lowercase()
        .parse()
        .map_err(|_| invalid(format!("{text:?} is neither true nor false")))
}
