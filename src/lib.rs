//! Tiered storage for log brokers.

pub mod blocking;
mod error;
mod flight;
pub mod format;
pub mod limits;
pub mod log;
pub mod metrics;
pub mod prefetch;
pub mod replication;
mod stack;
pub mod storage;
mod task;

/// Entry points for the fuzz targets.
#[cfg(fuzzing)]
pub mod fuzzing {
    /// Feeds `data` to the parsers of manifests, keys, cursors and policies.
    pub fn stored(data: &[u8]) {
        crate::storage::fuzz(data);
        crate::replication::fuzz(data);
    }
}

pub use async_trait::async_trait;
pub use error::{Error, ErrorKind, Result};
pub use stack::Segue;
pub use storage::{RemoteLogSegmentMetadata, RemoteStorageManager, SegmentStream};
pub use {bytes, futures, object_store, serde, tokio};
