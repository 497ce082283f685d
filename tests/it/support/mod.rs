//! What the tests share: a faulty store, recognisable segments, recorders and S3 servers.

pub mod formats;
pub mod memory_log;
pub mod metrics;
pub mod probe;
#[cfg(feature = "s3")]
pub mod relay;
#[cfg(feature = "s3")]
mod scratch;
pub mod segments;
#[cfg(feature = "s3")]
pub mod servers;
pub mod store;
pub mod writer;

use std::fmt::Debug;
use std::time::Duration;

use segue::{Error, ErrorKind, Result};
use tokio::time::Instant;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// The outcome of `work` and how long it took. Only paused time makes that worth asserting.
pub async fn timed<T>(work: impl Future<Output = T>) -> (T, Duration) {
    let began = Instant::now();
    (work.await, began.elapsed())
}

/// Asserts that `outcome` is an error of this kind whose message has `words`, and returns it.
#[track_caller]
pub fn assert_fails<T: Debug>(outcome: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = match outcome {
        Ok(value) => panic!("expected {kind:?}, but got {:.200}", format!("{value:?}")),
        Err(error) => error,
    };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(
        error.to_string().contains(words),
        "no {words:?} in {error:?}"
    );
    error
}

/// The tasks that are alive on this runtime. The test itself is not one.
pub fn alive_tasks() -> usize {
    tokio::runtime::Handle::current()
        .metrics()
        .num_alive_tasks()
}
