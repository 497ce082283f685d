//! Messages of version 0 and 1, which Kafka wrote before 0.11 and still serves.
//!
//! A message is a batch of one record or, if it is compressed, of the messages in its value. It has no
//! epoch, producer or headers, and a compressed one states only its last offset.

use bytes::{Buf, Bytes};
use twox_hash::XxHash32;

use super::codec::over_limit;
use super::layout::{at, attribute};
use super::{BatchHeader, Codec, Entry, Record};
use crate::{Error, Result, limits};

/// The CRC comes after the offset and the length, and covers all from the magic on.
const CRC: usize = 12;
const ATTRIBUTES: usize = 17;
const TIMESTAMP: usize = 18;

/// Bytes in a message of each version that has no key or value.
const LEAST_BYTES: [usize; 2] = [26, 34];

/// Where an LZ4 frame's descriptor begins, and its flag for a stated content size.
const LZ4_DESCRIPTOR: usize = 4;
const LZ4_HAS_SIZE: u8 = 0x08;

fn size(bytes: &[u8]) -> Result<usize> {
    let length = (&bytes[at::LENGTH..]).get_i32();
    let size = usize::try_from(length).map(|length| length + CRC);
    let least = LEAST_BYTES[usize::from(bytes[at::MAGIC])];
    let size = size.ok().filter(|size| *size >= least);
    let size =
        size.ok_or_else(|| Error::corrupt(format!("message has the impossible length {length}")))?;
    limits::check("message", size as u64, limits::BATCH_BYTES).map(|()| size)
}

/// Describes a message, whose magic is 0 or 1. That takes all of it, since only its records say where it begins.
pub(super) fn entry(bytes: &[u8]) -> Result<Option<Entry>> {
    let Some(message) = bytes.get(..size(bytes)?) else {
        return Ok(None);
    };
    let offset = header(message)?.last_offset;
    check_crc(message)?;
    let limit = limits::DECOMPRESSED_BYTES as usize;
    let records = records(&Bytes::copy_from_slice(message), limit)
        .map_err(|error| error.context(format_args!("message at offset {offset}")))?;
    let first = records.first().map_or(offset, |first| first.offset);
    Ok(Some(Entry {
        kafka_records: Some(records.len() as u32),
        max_timestamp: records.iter().map(|r| r.timestamp).fold(-1, i64::max),
        ..Entry::new(message.len(), first..=offset)
    }))
}

/// Reads the start of a message. Its last offset stands in for its base offset.
pub(super) fn header(bytes: &[u8]) -> Result<BatchHeader> {
    let size = size(bytes)?;
    if bytes.len() < LEAST_BYTES[usize::from(bytes[at::MAGIC])] {
        let found = bytes.len();
        return Err(Error::corrupt(format!(
            "message is cut short at {found} of {size} bytes"
        )));
    }
    let offset = (&bytes[at::BASE_OFFSET..]).get_i64();
    if !(0..i64::MAX).contains(&offset) {
        return Err(Error::corrupt(format!(
            "message has the impossible offset {offset}"
        )));
    }
    Ok(BatchHeader {
        base_offset: offset,
        last_offset: offset,
        epoch: -1,
        size: size as u64,
        max_timestamp: timestamp(bytes),
    })
}

/// The bytes that tell a message from any other: its offset, length and CRC.
pub(super) fn fingerprint(message: &[u8]) -> &[u8] {
    &message[..at::MAGIC]
}

fn check_crc(message: &[u8]) -> Result<()> {
    let stored = (&message[CRC..]).get_u32();
    let computed = crc_fast::crc32_iso_hdlc(&message[at::MAGIC..]);
    if stored == computed {
        return Ok(());
    }
    let offset = (&message[at::BASE_OFFSET..]).get_i64();
    Err(Error::corrupt(format!(
        "message at offset {offset} fails its CRC check (stored {stored:08x}, computed {computed:08x})"
    )))
}

/// Those of its attributes that mean what they do in version 2.
pub(super) fn attributes(message: &[u8]) -> u16 {
    let known = match message[at::MAGIC] {
        0 => attribute::CODEC,
        _ => attribute::CODEC | attribute::LOG_APPEND_TIME,
    };
    u16::from(message[ATTRIBUTES]) & known
}

fn timestamp(message: &[u8]) -> i64 {
    match message[at::MAGIC] {
        0 => -1,
        _ => (&message[TIMESTAMP..]).get_i64(),
    }
}

/// The records of a whole message, in at most `limit` bytes of memory.
pub(super) fn records(message: &Bytes, limit: usize) -> Result<Vec<Record>> {
    let outer = record(message)?;
    let codec = Codec::from_id(attributes(message) & attribute::CODEC)?;
    if codec == Codec::None {
        return Ok(vec![outer]);
    }
    let mut stored = outer.value.unwrap_or_default();
    if codec == Codec::Lz4 && message[at::MAGIC] == 0 {
        stored = with_right_lz4_checksum(&stored);
    }
    let mut rest = codec.decompress(stored, limit)?;
    let most = (limit - rest.len()) / (2 * size_of::<Record>());
    let mut records = Vec::new();
    while !rest.is_empty() {
        let magic = rest
            .get(at::MAGIC)
            .filter(|magic| **magic == message[at::MAGIC]);
        let size = magic
            .map(|_| header(&rest))
            .transpose()?
            .map(|h| h.size as usize);
        let inner = rest.split_to(
            size.filter(|size| *size <= rest.len())
                .ok_or_else(malformed)?,
        );
        check_crc(&inner)?;
        if attributes(&inner) & attribute::CODEC != 0 {
            return Err(malformed());
        }
        if records.len() == most {
            return Err(over_limit(limit));
        }
        records.push(record(&inner)?);
    }

    // Version 1 counts inner offsets from any base, and version 0 has them absolute.
    let shift = outer.offset - records.last().ok_or_else(malformed)?.offset;
    let in_order = records.is_sorted_by(|a, b| a.offset < b.offset);
    if !in_order || records[0].offset + shift < 0 || (message[at::MAGIC] == 0 && shift != 0) {
        return Err(Error::corrupt(
            "the offsets of its inner messages are out of place",
        ));
    }
    for record in &mut records {
        record.offset += shift;
        if attributes(message) & attribute::LOG_APPEND_TIME != 0 {
            record.timestamp = outer.timestamp;
        }
    }
    Ok(records)
}

fn record(message: &Bytes) -> Result<Record> {
    let fields = LEAST_BYTES[usize::from(message[at::MAGIC])] - 2 * size_of::<i32>();
    let mut rest = message.slice(fields..);
    let mut field = || match rest.try_get_i32().map_err(|_| malformed())? {
        -1 => Ok(None),
        length => {
            let length = usize::try_from(length).ok().filter(|n| *n <= rest.len());
            Ok::<_, Error>(Some(rest.split_to(length.ok_or_else(malformed)?)))
        }
    };
    let record = Record {
        offset: (&message[at::BASE_OFFSET..]).get_i64(),
        timestamp: timestamp(message),
        key: field()?,
        value: field()?,
        headers: Vec::new(),
    };
    rest.is_empty().then_some(record).ok_or_else(malformed)
}

/// Kafka 0.8 and 0.9 included the frame's magic in the checksum of its descriptor.
fn with_right_lz4_checksum(frame: &[u8]) -> Bytes {
    let mut frame = frame.to_vec();
    let has_size = frame
        .get(LZ4_DESCRIPTOR)
        .is_some_and(|flags| flags & LZ4_HAS_SIZE != 0);
    let checksum = LZ4_DESCRIPTOR + 2 + if has_size { size_of::<u64>() } else { 0 };
    if checksum < frame.len() {
        frame[checksum] = (XxHash32::oneshot(0, &frame[LZ4_DESCRIPTOR..checksum]) >> 8) as u8;
    }
    frame.into()
}

fn malformed() -> Error {
    Error::corrupt("a message's fields do not match its length")
}
