//! What the benchmarks over S3 share.
//!
//! One program plays three parts. The parent writes logs, starts the others and prints tables. One
//! child is the [`s3`] server. Each measurement is a further child, so that its peak memory and CPU
//! time are its own. Both are read as Linux reports them.

pub mod child;
pub mod log;
pub mod options;
pub mod readers;
pub mod report;
pub mod run;
pub mod s3;
pub mod stage;

use std::process::ExitCode;

use serde::de::DeserializeOwned;

use self::options::Options;
use self::run::Run;

/// A benchmark ends at its first error, whatever the kind.
pub type Error = Box<dyn std::error::Error + Send + Sync>;
pub type Result<T> = std::result::Result<T, Error>;

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// `bytes` in MiB.
pub fn mib(bytes: u64) -> f64 {
    bytes as f64 / MIB as f64
}

/// A benchmark's `main`: `conduct` runs in the parent, and `measure` in a child for each job.
pub fn main<J, F>(
    conduct: impl FnOnce(&Options) -> Result<()>,
    measure: impl FnOnce(J) -> F,
) -> ExitCode
where
    J: DeserializeOwned,
    F: Future<Output = Result<Run>> + Send + 'static,
{
    s3::serve_if_child();
    let outcome = if child::is_child() {
        child::serve(measure)
    } else {
        Options::parse().and_then(|options| conduct(&options))
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{}: {error}", env!("CARGO_CRATE_NAME"));
            ExitCode::FAILURE
        }
    }
}
