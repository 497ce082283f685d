//! Segments as bytes in a store: Kafka's `RemoteStorageManager`, and its implementation on
//! [`object_store`].
//!
//! Nothing here knows the record format, except that [`Compression::Auto`] looks at the first batch's codec. A broker
//! with a format and keys of its own needs only this module, with [`RemoteLogSegmentMetadata::plain`], and [`prefetch`](crate::prefetch).

mod bucket;
mod checked;
pub(crate) mod client;
#[cfg(feature = "_cloud")]
mod cloud;
mod custom;
mod data;
pub(crate) mod latency;
pub(crate) mod location;
mod manager;
mod metadata;
mod options;
pub(crate) mod partition;
mod provider;
mod queue;
mod stream;
mod successors;
mod transform;

#[cfg(fuzzing)]
pub(crate) use bucket::fuzz;
pub(crate) use bucket::{
    BULK_READS, Bounds, Bundle, Described, Heartbeats, Heir, KeyListing, Keys, LEASE,
    ListedSegment, Mark, Name, Orphan, Owner, READ_ONLY, SummaryPart, refuse_read_only,
};
pub use bucket::{Bucket, Capability};
pub(crate) use checked::{CheckedFile, Gate, PartChecksums};
pub use client::BucketStats;
pub use custom::CustomField;
pub use data::{IndexType, LogSegmentData};
pub use manager::RemoteStorageManager;
pub use metadata::{MetadataBuilder, Notes, RemoteLogSegmentMetadata, SegmentState};
pub(crate) use metadata::{SegmentKey, StoredForm};
pub use options::StoreOptions;
pub(crate) use partition::TopicKey;
pub use partition::{TopicIdPartition, TopicPartition};
pub use queue::JobQueue;
pub use stream::SegmentStream;
pub(crate) use stream::Version;
pub use successors::{Successor, Successors};
pub use transform::{Compression, EncryptionKey};
