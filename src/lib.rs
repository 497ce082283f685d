//! Tiered storage for log brokers: segments in S3, read with no stall at the borders between them.
//!
//! # Read by offset
//!
//! [`Segue`] is a store behind a prefetcher. A [`RemoteLog`](log::RemoteLog) finds the segments,
//! checks each batch, and keeps the prefetcher ahead of the reader.
//!
//! ```no_run
//! use segue::Segue;
//! use segue::futures::TryStreamExt;
//!
//! # async fn example() -> segue::Result<()> {
//! let segue = Segue::open("s3://my-bucket/kafka").await?;
//! let log = segue.log("orders-0").await?;
//! let mut batches = log.batches(log.view().await?.start);
//! while let Some(batch) = batches.try_next().await? {
//!     println!("{} records at {}", batch.record_count(), batch.base_offset());
//! }
//! # Ok(())
//! # }
//! ```
//!
//! # Fetch bytes
//!
//! `Segue` is also a [`RemoteStorageManager`]. That needs nothing of Kafka: a segment can be any
//! object, under a key of your own.
//!
//! ```
//! use std::sync::Arc;
//!
//! use segue::object_store::{ObjectStoreExt, memory::InMemory};
//! use segue::{RemoteLogSegmentMetadata, RemoteStorageManager, Segue};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let store = Arc::new(InMemory::new());
//! store.put(&"journal/1".into(), "first".into()).await?;
//! store.put(&"journal/2".into(), "second".into()).await?;
//!
//! let segue = Segue::from_store(store)?;
//! let first = RemoteLogSegmentMetadata::plain("journal/1", 5);
//! let second = RemoteLogSegmentMetadata::plain("journal/2", 6);
//! // Streams the first segment, and warms the second.
//! let stream = segue.fetch_log_segment(&first, Some(&second), 0, None).await?;
//! assert_eq!(stream.into_bytes().await?, "first");
//! # Ok(())
//! # }
//! ```
//!
//! # Where to look
//!
//! | To | Use |
//! |---|---|
//! | Set the deadline, the upload rate or S3's endpoint | [`storage::StoreOptions`] |
//! | Set the memory budget, or prefetch over storage of your own | [`prefetch`] |
//! | Tier all of your broker's partitions | [`broker::Tiers`] |
//! | Tier a Kafka folder or a segment file; apply retention | [`log::Tiering`], [`log::Retention`] |
//! | Join your hot log to the cold tier | [`log::LogSource`], [`log::TieredLog`] |
//! | Serve many replicas from one read of the log | [`replication::ReadBuffer`] |
//! | Feed another cluster from a durable cursor | [`replication::Replicator`] |
//! | Bring a lost Kafka cluster back from its bucket | [`restore::Restore`] |
//! | See which times a cluster can be restored to | [`backup`] |
//! | See or change which cluster writes a topic | [`owners`] |
//! | Decode records | [`format::Batch`] |
//! | Do without tokio | [`blocking`] |
//! | Act on a failure | [`ErrorKind`], [`limits`], [`metrics`] |
//!
//! An offset is an `i64`, a byte position a `u64` and a leader epoch an `i32`. A range of offsets
//! leaves out its end, unless it is a `RangeInclusive`; a fetch's `end` is inclusive, as in Kafka.
//!
//! # Features
//!
//! `s3`, `gcs` and `azure` add `s3://`, `gs://` and `az://` stores, `zstd` compression and a faster
//! decoder, `encryption` what it says, and `cli` the `segue` command. All are on by default; with none, the crate builds no C code.

mod backoff;
pub mod backup;
pub mod blocking;
pub mod broker;
mod disk;
mod error;
mod flight;
pub mod format;
#[cfg(doc)]
#[doc = include_str!("formats.md")]
pub mod formats {}
pub mod limits;
pub mod log;
pub mod metrics;
pub mod owners;
pub mod plugin;
pub mod prefetch;
pub mod replication;
pub mod restore;
mod stack;
pub mod storage;
mod task;
mod time;

/// Entry points for the fuzz targets.
#[cfg(fuzzing)]
pub mod fuzzing {
    /// Feeds `data` to the parsers of manifests, keys, cursors, policies and a restore's inputs.
    pub fn stored(data: &[u8]) {
        crate::storage::fuzz(data);
        crate::replication::fuzz(data);
        crate::restore::fuzz(data);
        crate::backup::fuzz(data);
    }
}

pub use async_trait::async_trait;
pub use error::{Error, ErrorKind, Result};
pub use stack::Segue;
pub use storage::{RemoteLogSegmentMetadata, RemoteStorageManager, SegmentStream};
pub use {bytes, futures, object_store, serde, tokio};

/// Has the tests compile the Rust in the manual.
#[cfg(doctest)]
#[doc = include_str!("../docs/broker.md")]
struct Manual;
