//! Single Zstandard frames that state their size.

use std::ops::RangeInclusive;

use crate::{Error, Result};

/// Zstandard's own default, and that of Aiven's plugin.
#[cfg(feature = "zstd")]
const LEVEL: i32 = 3;

#[cfg(feature = "zstd")]
pub(super) fn compress(bytes: &[u8], checksum: bool) -> Result<Vec<u8>> {
    let compressed = zstd::bulk::Compressor::new(LEVEL).and_then(|mut compressor| {
        compressor.include_checksum(checksum)?;
        compressor.compress(bytes)
    });
    compressed.map_err(|error| {
        Error::new(crate::ErrorKind::Internal, "cannot compress").with_source(error)
    })
}

#[cfg(not(feature = "zstd"))]
pub(super) fn compress(_: &[u8], _: bool) -> Result<Vec<u8>> {
    Err(Error::new(
        crate::ErrorKind::Unsupported,
        "compressing needs segue's `zstd` feature",
    ))
}

/// Replaces `out` with the content of `frame`. Nothing is allocated unless it states a size in `sizes`.
pub(super) fn decompress(
    frame: &[u8],
    sizes: RangeInclusive<u64>,
    out: &mut Vec<u8>,
) -> Result<()> {
    let size = stated_size(frame)
        .ok_or_else(|| Error::corrupt("it is no zstd frame that states its size"))?;
    if !sizes.contains(&size) {
        let message = format!(
            "its zstd frame states {size} bytes, where {} fit",
            sizes.end()
        );
        return Err(Error::corrupt(message));
    }
    out.clear();
    out.reserve_exact(size as usize);
    decode(frame, out)
        .map_err(|error| Error::corrupt("its zstd frame is damaged").with_source(error))?;
    if out.len() as u64 == size {
        Ok(())
    } else {
        Err(Error::corrupt(
            "its zstd frame does not have the size that it states",
        ))
    }
}

#[cfg(feature = "zstd")]
fn stated_size(frame: &[u8]) -> Option<u64> {
    zstd::zstd_safe::get_frame_content_size(frame).ok()?
}

/// Fills no more than the capacity of `out`.
#[cfg(feature = "zstd")]
fn decode(frame: &[u8], out: &mut Vec<u8>) -> std::io::Result<()> {
    zstd::bulk::Decompressor::new()?
        .decompress_to_buffer(frame, out)
        .map(drop)
}

#[cfg(not(feature = "zstd"))]
fn stated_size(frame: &[u8]) -> Option<u64> {
    let mut decoder = ruzstd::decoding::FrameDecoder::new();
    decoder.init(frame).ok().map(|()| decoder.content_size())
}

#[cfg(not(feature = "zstd"))]
fn decode(frame: &[u8], out: &mut Vec<u8>) -> std::io::Result<()> {
    let decoded = ruzstd::decoding::FrameDecoder::new().decode_all_to_vec(frame, out);
    decoded.map_err(std::io::Error::other)
}
