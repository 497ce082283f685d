//! Batches, in Kafka's format or [your own](RecordFormat), and Kafka's indexes, producer snapshots and leader epoch
//! history.
//!
//! Everything here works on bytes in memory and does no I/O. No input is trusted: a parser returns
//! an error rather than panic, and allocates only in proportion to the bytes that it was given or,
//! when it decompresses, up to a stated [limit](crate::limits). Errors do not know where their
//! bytes came from, so callers add the file and position.
//!
//! Offsets are `i64`, byte positions `u64` and epochs `i32`.
//!
//! ```
//! use segue::format::{Batch, BatchBuilder};
//!
//! let written = BatchBuilder::new(100, 3)
//!     .record(1_700_000_000_000, None, Some(b"hello"))
//!     .build()?;
//!
//! let batch = Batch::parse(written.bytes().clone())?;
//! let records = batch.records()?;
//! assert_eq!(records[0].offset, 100);
//! assert_eq!(records[0].value.as_deref(), Some(&b"hello"[..]));
//! # Ok::<(), segue::Error>(())
//! ```

mod audit;
mod batch;
mod builder;
mod codec;
mod decode;
mod entry;
mod epoch;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod index;
mod indexer;
mod kafka;
mod layout;
mod legacy;
mod position;
mod producer;
mod record;
mod run;
mod splitter;
#[cfg(test)]
mod testing;
mod text;
mod transaction;
mod uuid;
pub(crate) mod wire;

pub use self::batch::Batch;
pub use self::builder::BatchBuilder;
pub use self::codec::Codec;
pub use self::entry::{Entry, RecordFormat};
pub use self::epoch::EpochHistory;
pub use self::position::Position;
pub use self::record::{Header, Record};
pub use self::transaction::AbortedTransaction;
pub use self::uuid::Uuid;

pub(crate) use self::audit::{AbortAudit, HintAudit, Hints};
pub(crate) use self::entry::Format;
pub(crate) use self::index::{offset_index_ceiling, offset_index_floor, time_index_floor};
pub(crate) use self::indexer::SegmentIndexer;
pub(crate) use self::layout::BatchHeader;
pub(crate) use self::producer::ProducerState;
pub(crate) use self::run::Run;
pub(crate) use self::splitter::{Split, Splitter};
pub(crate) use self::text::{
    Offsets, encode_offsets, encode_partition_metadata, parse_offsets, parse_partition_metadata,
};
pub(crate) use self::transaction::{Marker, encode_transaction_index, parse_transaction_index};
