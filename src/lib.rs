//! Tiered storage for log brokers.

mod error;
mod flight;
pub mod format;
pub mod limits;
pub mod metrics;
pub mod prefetch;
pub mod storage;
mod task;

pub use error::{Error, ErrorKind, Result};
