//! The integration tests. They are one binary, so that the crate is linked once.
//!
//! Those that need LocalStack, MinIO or Azurite, or a minute of real time, are ignored here, and `localstack/test` runs them.

#[cfg(all(feature = "cli", unix))]
mod backup;
mod broker;
mod buffer;
mod checksums;
#[cfg(all(feature = "cli", unix))]
mod cli;
mod log;
#[cfg(all(feature = "cli", feature = "zstd", feature = "encryption", unix))]
mod one_path;
mod paused;
#[cfg(all(feature = "cli", unix))]
mod plugin;
mod prefetch;
mod released;
mod replication;
mod simulation;
mod state;
mod storage;
mod support;
#[cfg(all(feature = "zstd", feature = "encryption"))]
mod transforms;
