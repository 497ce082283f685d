//! Decompression of a batch's records, within a limit.
//!
//! Output grows as it is produced and never by a size that the input declares, unless the input is
//! long enough to produce that size. Beside the output, a decoder holds one window of its own: at
//! most 12 MiB for LZ4, and for Zstandard up to 128 MiB of what it has really decoded.

use std::io::Read;

use bytes::Bytes;

use crate::{Error, ErrorKind, Result};

/// How a stream in the block framing of snappy-java starts. Raw Snappy cannot start this way, as it
/// would copy before it has any output.
pub(super) const SNAPPY_MAGIC: &[u8] = b"\x82SNAPPY\0";

/// That magic and two version numbers, which have only ever been 1.
const SNAPPY_HEADER_BYTES: usize = 16;

/// Snappy's densest element turns 3 bytes into 64.
const SNAPPY_MAX_RATIO: usize = 22;

/// Bytes taken from a decoder at a time: a producer's default batch size, and fit for the stack.
const READ_BYTES: usize = 16 << 10;

/// How the records of a batch are compressed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Codec {
    /// Not compressed.
    None,
    /// Gzip.
    Gzip,
    /// Snappy, in the block framing of the Java client or raw.
    Snappy,
    /// LZ4 frames.
    Lz4,
    /// Zstandard.
    Zstd,
}

impl Codec {
    /// Every codec, each at the index of its id in a batch's attributes.
    pub(super) const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    pub(super) fn from_id(id: u16) -> Result<Self> {
        Self::ALL.get(usize::from(id)).copied().ok_or_else(|| {
            let message = format!("compression codec {id} is not gzip, snappy, lz4 or zstd");
            Error::new(ErrorKind::Unsupported, message)
        })
    }

    /// Decompresses every member or frame of `stored`, to at most `limit` bytes.
    pub(super) fn decompress(self, stored: Bytes, limit: usize) -> Result<Bytes> {
        let decode: fn(&mut &[u8], &mut Output) -> Result<()> = match self {
            Self::None => return Ok(stored),
            Self::Gzip => |input, output| output.drain(flate2::bufread::MultiGzDecoder::new(input)),
            Self::Snappy => snappy,
            Self::Lz4 => |input, output| output.drain(lz4_flex::frame::FrameDecoder::new(input)),
            Self::Zstd => zstandard,
        };
        let mut input = &stored[..];
        let mut output = Output {
            bytes: Vec::new(),
            limit,
        };
        while !input.is_empty() {
            decode(&mut input, &mut output)?;
        }
        Ok(output.bytes.into())
    }
}

/// Decodes all of `input`.
#[cfg(feature = "zstd")]
fn zstandard(input: &mut &[u8], output: &mut Output) -> Result<()> {
    output.drain(zstd::Decoder::with_buffer(input).map_err(damaged)?)
}

/// Decodes the first frame of `input`.
#[cfg(not(feature = "zstd"))]
fn zstandard(input: &mut &[u8], output: &mut Output) -> Result<()> {
    output.drain(ruzstd::decoding::StreamingDecoder::new(input).map_err(damaged)?)
}

/// Decodes all of `input`, framed or raw.
fn snappy(input: &mut &[u8], output: &mut Output) -> Result<()> {
    let mut rest = std::mem::take(input);
    if !rest.starts_with(SNAPPY_MAGIC) {
        return snappy_block(rest, output);
    }
    let cut_short = || damaged("a Snappy block is cut short");
    while !rest.is_empty() {
        if rest.starts_with(SNAPPY_MAGIC) {
            rest = rest.get(SNAPPY_HEADER_BYTES..).ok_or_else(cut_short)?;
            continue;
        }
        let (length, tail) = rest.split_first_chunk::<4>().ok_or_else(cut_short)?;
        let length = u32::from_be_bytes(*length) as usize;
        let (block, tail) = tail.split_at_checked(length).ok_or_else(cut_short)?;
        snappy_block(block, output)?;
        rest = tail;
    }
    Ok(())
}

fn snappy_block(block: &[u8], output: &mut Output) -> Result<()> {
    let length = snap::raw::decompress_len(block).map_err(damaged)?;
    if length > block.len().saturating_mul(SNAPPY_MAX_RATIO) {
        return Err(damaged("a Snappy block declares more than it can hold"));
    }
    output.reserve(length)?;
    let start = output.bytes.len();
    output.bytes.resize(start + length, 0);
    snap::raw::Decoder::new()
        .decompress(block, &mut output.bytes[start..])
        .map_err(damaged)?;
    Ok(())
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::corrupt(format!("its records do not decompress: {cause}"))
}

/// The refusal of records that need more than `limit` bytes of memory.
pub(super) fn over_limit(limit: usize) -> Error {
    let message = format!("its records take over the limit of {limit} bytes once decompressed");
    Error::new(ErrorKind::LimitExceeded, message)
}

/// A buffer whose capacity never passes its limit.
struct Output {
    bytes: Vec<u8>,
    limit: usize,
}

impl Output {
    fn reserve(&mut self, more: usize) -> Result<()> {
        let length = self.bytes.len();
        let capacity = self.bytes.capacity();
        if more > self.limit - length {
            return Err(over_limit(self.limit));
        }
        if more > capacity - length {
            let wanted = capacity.saturating_mul(2).clamp(length + more, self.limit);
            self.bytes.reserve_exact(wanted - length);
        }
        Ok(())
    }

    fn drain(&mut self, mut decoder: impl Read) -> Result<()> {
        let mut piece = [0; READ_BYTES];
        loop {
            let length = decoder.read(&mut piece).map_err(damaged)?;
            if length == 0 {
                return Ok(());
            }
            self.reserve(length)?;
            self.bytes.extend_from_slice(&piece[..length]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::testing::compress;

    const LIMIT: usize = 50_000;

    fn decompress(codec: Codec, stored: Vec<u8>) -> Result<Bytes> {
        codec.decompress(stored.into(), LIMIT)
    }

    #[test]
    fn streams_that_were_joined_decode_as_one() {
        for codec in Codec::ALL {
            let parts: [&[u8]; 2] = [b"first, ", b"second"];
            let joined = parts.map(|part| compress(codec, part)).concat();
            let decoded = decompress(codec, joined).unwrap();
            assert_eq!(decoded, "first, second", "{codec:?}");
        }
    }

    #[test]
    fn snappy_is_read_without_framing_too() {
        let raw = snap::raw::Encoder::new().compress_vec(&[7; 40_000]);
        let decoded = decompress(Codec::Snappy, raw.unwrap()).unwrap();
        assert_eq!(decoded, vec![7_u8; 40_000]);
    }

    #[test]
    fn a_bomb_is_stopped_at_the_limit() {
        for &codec in &Codec::ALL[1..] {
            let fits = decompress(codec, compress(codec, &vec![0; LIMIT])).unwrap();
            assert!(Vec::from(fits).capacity() <= LIMIT, "{codec:?}");

            let just_over = compress(codec, &vec![0; LIMIT + 1]);
            let many_frames = compress(codec, &vec![0; LIMIT / 2]).repeat(100);
            for bomb in [just_over, many_frames] {
                let error = decompress(codec, bomb).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::LimitExceeded, "{codec:?}");
            }
        }
    }

    #[test]
    fn a_declared_size_that_the_input_cannot_fill_is_not_allocated() {
        let mut output = Output {
            bytes: Vec::new(),
            limit: usize::MAX,
        };
        let declares_256_mib = [0x80, 0x80, 0x80, 0x80, 0x01, 0, 0];
        let error = snappy_block(&declares_256_mib, &mut output).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Corrupt);
        assert_eq!(output.bytes.capacity(), 0);
    }

    #[test]
    fn garbage_after_a_stream_is_corrupt() {
        for &codec in &Codec::ALL[1..] {
            let mut stored = compress(codec, b"records");
            stored.extend_from_slice(b"and something else");
            let error = decompress(codec, stored).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Corrupt, "{codec:?}");
        }
    }

    #[test]
    fn an_unknown_codec_is_unsupported() {
        let error = Codec::from_id(5).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
    }
}
