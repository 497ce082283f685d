//! Logs by offset: the remote log and its catalog, a broker's local folder, and the two joined.
//!
//! A read returns whole, CRC-checked batches and the offset that it is complete up to: below that, an
//! offset that was not returned does not exist. A segment is found by epoch and offset under the
//! current epoch history, and read only as far as it agrees with that history, because its tail can
//! be a dead branch.

mod bookmarks;
mod catalog;
pub(crate) mod kafka;
mod listed;
mod remote;
mod scanner;
mod segment_file;
pub(crate) mod snapshot;
pub(crate) mod source;
mod tiered;
mod tiering;
mod verify;

pub(crate) use catalog::{Depth, OpenCatalogs, StoredCatalog};
pub use catalog::{Extent, MemoryCatalog, SegmentCatalog};
pub use kafka::{LocalLog, PartitionFolder};
pub use listed::ListedSuccessors;
pub use remote::{Aborted, Fetched, RemoteLog};
pub(crate) use remote::{
    Guards, begin_audit, confirm_aborts, stored_producers, transactions_at, transactions_before,
};
pub(crate) use scanner::Scanner;
pub(crate) use segment_file::SegmentFile;
pub use snapshot::Snapshot;
pub use source::{LogSource, LogView, Page};
pub use tiered::TieredLog;
pub(crate) use tiering::{BrokerLog, Hold, delete_orphans, is_encrypted};
pub use tiering::{
    ClosedSegment, Cursors, Expired, Retention, RetentionPolicy, Tiering, UploadReport,
};
pub use verify::Verification;
pub(crate) use verify::{read_snapshot, verify};
