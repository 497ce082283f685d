//! Segments in a broker's own format. segue cannot check their records, so a segment's id is a digest of
//! all its bytes.

use std::ops::Range;

use crc_fast::{CrcAlgorithm, Digest};
use futures::TryStreamExt;

use crate::format::{EpochHistory, Uuid};
use crate::storage::{RemoteLogSegmentMetadata, SegmentStream};
use crate::{Error, Result};

pub(super) fn digest() -> Digest {
    Digest::new(CrcAlgorithm::Crc64Nvme)
}

/// `epochs` are those of `offsets` alone.
pub(super) fn id(offsets: &Range<i64>, size: u64, epochs: &EpochHistory, digest: &Digest) -> Uuid {
    let (epochs, digest) = (epochs.entries(), digest.finalize());
    Uuid::from_name(format!("opaque {offsets:?} {size} {epochs:?} {digest:016x}").as_bytes())
}

/// Reads all of `segment` from `bytes`. `progress` is given the position.
pub(super) async fn check(
    segment: &RemoteLogSegmentMetadata,
    mut bytes: SegmentStream,
    mut progress: impl FnMut(u64),
) -> Result<()> {
    let (mut digest, mut size) = (digest(), 0);
    while let Some(piece) = bytes.try_next().await? {
        digest.update(&piece);
        size += piece.len() as u64;
        progress(size);
    }
    match segment.id().is_copy_of(id(
        &segment.offsets(),
        size,
        segment.leader_epochs(),
        &digest,
    )) {
        true => Ok(()),
        false => Err(Error::corrupt("its bytes are not those that were tiered").context(segment)),
    }
}
