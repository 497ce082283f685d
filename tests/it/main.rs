//! The integration tests. They are one binary, so that the crate is linked once.
//!
//! Those that need LocalStack or MinIO are ignored here, and `localstack/test` runs them.

mod buffer;
mod log;
mod prefetch;
mod replication;
mod simulation;
mod state;
mod storage;
mod support;
