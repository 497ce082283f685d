//! All that segue knows of how Kafka keeps a log on disk. It only reads.

mod directory;
mod files;
mod folder;
mod inventory;
mod local;
mod tail;

pub(crate) use self::directory::{
    CLUSTER_METADATA, HIGH_WATERMARKS, LOG_STARTS, META_PROPERTIES, RECOVERY_POINTS,
    parse_properties,
};
pub(crate) use self::files::{
    EPOCH_CHECKPOINT, PARTITION_METADATA, read_optional, segment_bases, segment_file,
};
pub use self::folder::PartitionFolder;
pub(super) use self::inventory::{FolderState, UploadScope};
pub use self::local::LocalLog;
pub(crate) use self::tail::{LogDirectories, Tail};
