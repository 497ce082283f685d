//! Tiered storage for log brokers.

mod error;
pub mod limits;

pub use error::{Error, ErrorKind, Result};
