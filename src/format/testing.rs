//! What the tests of the formats share.

use std::io::Write;

use proptest::test_runner::{Config, RngSeed};

use super::builder::seal;
use super::codec::SNAPPY_MAGIC;
use super::layout::at;
use super::{AbortedTransaction, Batch, BatchBuilder, BatchHeader, Codec};

/// The same cases on every run, unless `PROPTEST_RNG_SEED` asks for others.
pub(super) fn seeded() -> Config {
    let mut config = Config {
        failure_persistence: None,
        ..Config::default()
    };
    if matches!(config.rng_seed, RngSeed::Random) {
        config.rng_seed = RngSeed::Fixed(405);
    }
    config
}

/// A batch of epoch 3 that spans offsets 100 to 104, with records at 100, 101 and 103.
pub(super) fn sample() -> Batch {
    BatchBuilder::new(100, 3)
        .record(1000, Some(b"key"), Some(b"value value value value value"))
        .record(2000, None, Some(b""))
        .skip(1)
        .record(500, Some(b"key"), None)
        .skip(1)
        .build()
        .unwrap()
}

pub(super) fn aborted(producer_id: i64, first: i64, last: i64, stable: i64) -> AbortedTransaction {
    AbortedTransaction {
        producer_id,
        first_offset: first,
        last_offset: last,
        last_stable_offset: stable,
    }
}

/// The batch with `field` written at `position`, under a valid CRC.
pub(super) fn patched(batch: &Batch, position: usize, field: &[u8]) -> Batch {
    let mut bytes = batch.bytes().to_vec();
    bytes[position..][..field.len()].copy_from_slice(field);
    seal(&mut bytes);
    Batch::parse(bytes.into()).unwrap()
}

/// The stored records of a batch.
pub(super) fn payload(batch: &Batch) -> Vec<u8> {
    batch.bytes()[BatchHeader::SIZE..].to_vec()
}

/// The header of an uncompressed batch over other records, compressed with `codec`.
pub(super) fn with_payload(batch: &Batch, codec: Codec, records: &[u8]) -> Batch {
    let mut bytes = batch.bytes()[..BatchHeader::SIZE].to_vec();
    bytes[at::ATTRIBUTES + 1] |= codec as u8;
    bytes.extend(compress(codec, records));
    seal(&mut bytes);
    Batch::parse(bytes.into()).unwrap()
}

/// Compresses in the framing of Kafka's Java client.
pub(super) fn compress(codec: Codec, data: &[u8]) -> Vec<u8> {
    match codec {
        Codec::None => data.to_vec(),
        Codec::Gzip => {
            let level = flate2::Compression::fast();
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), level);
            encoder.write_all(data).unwrap();
            encoder.finish().unwrap()
        }
        Codec::Snappy => {
            let mut stream = [SNAPPY_MAGIC, &[0, 0, 0, 1, 0, 0, 0, 1]].concat();
            for block in data.chunks(32 << 10) {
                let block = snap::raw::Encoder::new().compress_vec(block).unwrap();
                stream.extend(u32::try_from(block.len()).unwrap().to_be_bytes());
                stream.extend(block);
            }
            stream
        }
        Codec::Lz4 => {
            let mut encoder = lz4_flex::frame::FrameEncoder::new(Vec::new());
            encoder.write_all(data).unwrap();
            encoder.finish().unwrap()
        }
        Codec::Zstd => {
            ruzstd::encoding::compress_to_vec(data, ruzstd::encoding::CompressionLevel::Fastest)
        }
    }
}
