//! A record format that is not Kafka's, and the switch that runs a suite in it.

use std::sync::LazyLock;

use bytes::{Buf, BufMut};
use segue::format::{Batch, Entry, RecordFormat};
use segue::{Error, ErrorKind, Result, Segue};

pub const SWITCH: &str = "SEGUE_TEST_FRAMED";

static IS_FRAMED: LazyLock<bool> = LazyLock::new(|| std::env::var_os(SWITCH).is_some());

/// A segment's header is a line of text. An entry has its size, first offset, count, time and CRC, and no epoch.
pub struct Framed;

pub const HEADER: &[u8] = b"framed, by replica 1\n";
const FIELDS: usize = 28;

impl RecordFormat for Framed {
    fn name(&self) -> &str {
        "framed"
    }

    fn first_entry(&self, bytes: &[u8]) -> Result<Option<usize>> {
        Ok(bytes.iter().position(|b| *b == b'\n').map(|end| end + 1))
    }

    fn entry(&self, mut bytes: &[u8]) -> Result<Option<Entry>> {
        Ok((bytes.len() >= FIELDS).then(|| {
            let size = bytes.get_u32();
            let first = bytes.get_i64();
            let count = bytes.get_u32();
            let last = first.wrapping_add(i64::from(count) - 1);
            Entry::new(size as usize, first..=last).max_timestamp(bytes.get_i64())
        }))
    }

    fn check(&self, entry: &[u8]) -> Result<()> {
        match entry.split_last_chunk() {
            Some((rest, crc)) if crc_fast::crc32_iscsi(rest).to_be_bytes() == *crc => Ok(()),
            _ => Err(Error::new(ErrorKind::InvalidInput, "its CRC is wrong")),
        }
    }
}

/// An entry with the offsets, time and values of one of Kafka's batches.
pub fn framed(batch: &Batch) -> Batch {
    let values = batch.records().unwrap().into_iter().flat_map(|r| r.value);
    let values = Vec::from_iter(values).concat();
    let mut bytes = Vec::new();
    bytes.put_u32((FIELDS + values.len()) as u32);
    bytes.put_i64(batch.base_offset());
    bytes.put_u32((batch.next_offset() - batch.base_offset()) as u32);
    bytes.put_i64(batch.max_timestamp());
    bytes.extend(values);
    bytes.put_u32(crc_fast::crc32_iscsi(&bytes));
    Batch::split(&Framed, bytes.into()).unwrap().remove(0)
}

/// The name of the format that this process tests, unless that is Kafka's.
pub fn tested_name() -> Option<&'static str> {
    IS_FRAMED.then(|| Framed.name())
}

/// What a segment begins with in the format that this process tests.
pub fn tested_header() -> &'static [u8] {
    if *IS_FRAMED { HEADER } else { &[] }
}

/// One of Kafka's batches, in the format that this process tests.
pub fn tested(batch: Batch) -> Batch {
    if *IS_FRAMED { framed(&batch) } else { batch }
}

pub fn tested_stack(segue: Segue) -> Segue {
    if *IS_FRAMED {
        segue.format(&Framed)
    } else {
        segue
    }
}

pub fn split_tested(bytes: bytes::Bytes) -> Vec<Batch> {
    let split = if *IS_FRAMED {
        Batch::split(&Framed, bytes)
    } else {
        Batch::parse_all(bytes)
    };
    split.unwrap()
}
