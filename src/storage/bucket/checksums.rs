//! The CRC-32Cs that a manifest keeps of its segment's blocks, of each index, and of itself.
//!
//! All are of the stored bytes, so they need no key, and they bind each encrypted chunk to its place. They
//! are inside the manifest, which every read waits for anyway, so a check costs no request.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest, crc32_iscsi};
use futures::{TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::sealed::checksum;
use crate::storage::{IndexType, RemoteLogSegmentMetadata, SegmentStream};
use crate::{Error, ErrorKind, Result};

/// A read waits for a whole block, which takes about a millisecond at this size.
const SMALLEST_BLOCK: u64 = 64 << 10;

/// Blocks grow with a segment, so that their checksums take at most 11 KB of its manifest.
const MOST_BLOCKS: u64 = 2048;

/// A manifest ends with this field, eight digits, and [`END`].
const SEAL: &str = r#","crc32c":""#;
const END: &str = r#""}}"#;

/// For a segment of `size` bytes that is stored as it is. A transformed one has a block for each chunk.
pub(super) fn block_size(size: u64) -> u64 {
    let least = size.div_ceil(MOST_BLOCKS).next_power_of_two();
    least.max(SMALLEST_BLOCK)
}

/// The whole blocks that have `range` of such a segment.
pub(super) fn whole_blocks(range: &Range<u64>, size: u64) -> Range<u64> {
    let block = block_size(size);
    range.start / block * block..range.end.next_multiple_of(block).min(size)
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Checksums {
    pub(super) block_size: u64,
    #[serde(with = "packed")]
    pub(super) blocks: Arc<[u32]>,
    /// In the order of [`IndexType::ALL`].
    pub(super) indexes: [u32; 5],
}

impl Checksums {
    pub(super) fn check_index(&self, index: IndexType, stored: &[u8]) -> Result<()> {
        if self.indexes.get(index as usize) == Some(&crc32_iscsi(stored)) {
            return Ok(());
        }
        Err(Error::corrupt("it fails its checksum"))
    }
}

mod packed {
    use serde::{Deserializer, Serializer, de::Error};

    use super::*;

    pub(super) fn serialize<S: Serializer>(all: &Arc<[u32]>, out: S) -> Result<S::Ok, S::Error> {
        let bytes = Vec::from_iter(all.iter().flat_map(|crc| crc.to_be_bytes()));
        out.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub(super) fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<Arc<[u32]>, D::Error> {
        let bytes = BASE64_STANDARD.decode(String::deserialize(input)?);
        let bytes = bytes.map_err(D::Error::custom)?;
        let (all, _) = bytes.as_chunks();
        Ok(all.iter().copied().map(u32::from_be_bytes).collect())
    }
}

/// Adds a checksum of all that precedes it, as the last field of a manifest's last object.
pub(super) fn seal(mut json: Vec<u8>) -> Vec<u8> {
    json.truncate(json.len() - "}}".len());
    let field = format!("{SEAL}{}{END}", checksum(&json));
    json.extend_from_slice(field.as_bytes());
    json
}

/// Whether a manifest has that checksum. It fails if that is wrong.
pub(super) fn is_sealed(json: &[u8]) -> Result<bool> {
    let (covered, field) = json.split_at(json.len().saturating_sub(SEAL.len() + 8 + END.len()));
    let Some(stored) = field.strip_prefix(SEAL.as_bytes()) else {
        return Ok(false);
    };
    if stored == format!("{}{END}", checksum(covered)).as_bytes() {
        return Ok(true);
    }
    Err(Error::corrupt("the manifest fails its checksum"))
}

/// Streams `wanted` from a `body` that has its [whole blocks](whole_blocks). No byte of a block is passed on before
/// all of it has been checked, and none is copied.
pub(super) fn checked(
    body: SegmentStream,
    segment: &RemoteLogSegmentMetadata,
    wanted: Range<u64>,
    checksums: Option<Arc<[u32]>>,
) -> SegmentStream {
    let blocks = Blocks {
        body,
        position: whole_blocks(&wanted, segment.size()).start,
        segment: segment.clone(),
        wanted,
        checksums,
        arrived: Bytes::new(),
        ready: VecDeque::new(),
    };
    SegmentStream::new(stream::try_unfold(blocks, |mut blocks| async {
        while blocks.ready.is_empty() && blocks.position < blocks.wanted.end {
            blocks.receive().await?;
        }
        Ok(blocks.ready.pop_front().map(|piece| (piece, blocks)))
    }))
}

struct Blocks {
    body: SegmentStream,
    segment: RemoteLogSegmentMetadata,
    wanted: Range<u64>,
    /// `None` for a segment that was stored without.
    checksums: Option<Arc<[u32]>>,
    /// Where `arrived` begins.
    position: u64,
    arrived: Bytes,
    ready: VecDeque<Bytes>,
}

impl Blocks {
    /// Receives and checks the next block.
    async fn receive(&mut self) -> Result<()> {
        let size = self.segment.size();
        let block = block_size(self.segment.size());
        let start = self.position;
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        let end = size.min(start + block);
        // With nothing to check, each piece is passed on as it arrives.
        while self.position < end && (self.checksums.is_some() || self.ready.is_empty()) {
            if self.arrived.is_empty() {
                let early = || Error::new(ErrorKind::Internal, "a download ended early");
                self.arrived = self.body.try_next().await?.ok_or_else(early)?;
            }
            let length = (end - self.position).min(self.arrived.len() as u64);
            let piece = self.arrived.split_to(length as usize);
            digest.update(&piece);
            let within = |at: u64| at.saturating_sub(self.position).min(length) as usize;
            let piece = piece.slice(within(self.wanted.start)..within(self.wanted.end));
            self.ready.extend((!piece.is_empty()).then_some(piece));
            self.position += length;
        }
        let expected = self
            .checksums
            .as_ref()
            .map(|all| all.get((start / block) as usize));
        if expected.is_some_and(|expected| expected != Some(&(digest.finalize() as u32))) {
            let message = format!("bytes {start} to {} fail their checksum", end - 1);
            return Err(Error::corrupt(message).context(&self.segment));
        }
        Ok(())
    }
}
