//! Logs by offset: the remote log and its catalog, a broker's local folder, and the two joined.
//!
//! A read returns whole, CRC-checked batches and the offset that it is complete up to: below that, an
//! offset that was not returned does not exist. A segment is found by epoch and offset under the
//! current epoch history, and read only as far as it agrees with that history, because its tail can
//! be a dead branch.

mod bookmarks;
mod catalog;
pub(crate) mod folder;
mod listed;
mod local;
pub(crate) mod log_directory;
mod opaque;
mod orphans;
mod partition_folder;
mod remote;
mod scanner;
pub(crate) mod source;
mod splitter;
mod survey;
mod tiered;
mod tiering;
mod verify;

pub(crate) use catalog::OpenCatalogs;
pub use catalog::{Extent, MemoryCatalog, SegmentCatalog};
pub use listed::ListedSuccessors;
pub use local::LocalLog;
pub(crate) use orphans::delete_orphans;
pub use partition_folder::PartitionFolder;
pub use remote::{Aborted, Fetched, RemoteLog, Retention};
pub(crate) use remote::{Chain, Link};
pub use source::{LogSource, LogView, Page};
pub use tiered::TieredLog;
pub use tiering::{ClosedSegment, Tiering, UploadReport};
pub(crate) use tiering::{Floor, now};
pub use verify::Verification;
pub(crate) use verify::verify;
