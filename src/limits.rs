//! The most that segue accepts. Exceeding a limit is an [`ErrorKind::LimitExceeded`] that names it.

use crate::{Error, ErrorKind, Result};

/// Bytes in a Kafka segment, whose indexes hold positions as 32-bit integers. A plain object has no
/// limit.
pub const SEGMENT_BYTES: u64 = i32::MAX as u64;

/// Bytes in a record batch as stored. Kafka's default is 1 MiB, and its requests end at 100 MiB.
pub const BATCH_BYTES: u64 = 256 << 20;

/// Bytes in the records of one batch once decompressed.
pub const DECOMPRESSED_BYTES: u64 = 512 << 20;

/// Bytes in a manifest. An ordinary one has under 12 KiB.
pub const MANIFEST_BYTES: u64 = 8 << 20;

/// Bytes in all indexes of a segment together. Kafka's default is 10 MiB for each.
pub const INDEX_BYTES: u64 = 256 << 20;

/// Bytes in one chunk of a compressed or encrypted segment. A read holds it in both forms.
pub const CHUNK_BYTES: u64 = 256 << 20;

/// Chunks in such a segment: the largest segment, in the smallest chunks that segue writes.
pub const CHUNKS: u64 = 1 << 19;

/// Bytes of custom metadata on a segment. Kafka's default is 128, which must be raised for long
/// topic names.
pub const CUSTOM_METADATA_BYTES: u64 = 4096;

/// Streams that can be open on one prefetcher at a time.
pub const READERS: u64 = 65_536;

/// Bytes in the record of a cursor or a start policy. Only a cursor's epochs grow, and this holds
/// over 100,000 of them.
pub const STATE_RECORD_BYTES: u64 = 4 << 20;

/// Bytes in a namespace's label: several times a tenant's name and a namespace's together.
pub const NAMESPACE_BYTES: u64 = 1024;

/// Refuses `what` if its `bytes` are over `limit`.
pub(crate) fn check(what: &str, bytes: u64, limit: u64) -> Result<()> {
    if bytes <= limit {
        return Ok(());
    }
    let message = format!("{what} has {bytes} bytes, over the limit of {limit}");
    Err(Error::new(ErrorKind::LimitExceeded, message))
}
