//! Kafka's record batches of magic 2, and through [`legacy`] its messages of magic 0 and 1, as a [`RecordFormat`].
//!
//! A batch's CRC leaves out the base offset, length, epoch and magic, so whoever knows the segment must check
//! offsets and epoch too.

use bytes::Buf;

use super::layout::{BatchHeader, MAGIC, at};
use super::{Entry, RecordFormat, legacy, wire};
use crate::{Error, Result, limits};

pub(super) struct Kafka;

impl RecordFormat for Kafka {
    fn name(&self) -> &str {
        "kafka"
    }

    fn entry(&self, bytes: &[u8]) -> Result<Option<Entry>> {
        if bytes.get(at::MAGIC).is_some_and(|magic| *magic < MAGIC) {
            return legacy::entry(bytes);
        }
        if bytes.len() < BatchHeader::SIZE {
            return Ok(None);
        }
        let header = BatchHeader::parse(bytes)?;
        Ok(Some(Entry {
            size: header.size as usize,
            base_offset: header.base_offset,
            last_offset: header.last_offset,
            max_timestamp: header.max_timestamp,
            epoch: header.epoch,
            kafka_records: Some((&bytes[at::RECORD_COUNT..]).get_u32()),
        }))
    }

    fn check(&self, batch: &[u8]) -> Result<()> {
        // An old message was checked to be described.
        if batch[at::MAGIC] < MAGIC {
            return Ok(());
        }
        let offset = (&batch[at::BASE_OFFSET..]).get_i64();
        let name = format_args!("batch at offset {offset}");
        let stored = (&batch[at::CRC..]).get_u32();
        wire::check_crc(name, stored, &batch[at::ATTRIBUTES..])?;
        if (&batch[at::RECORD_COUNT..]).get_i32() < 0 {
            return Err(Error::corrupt("its record count is negative").context(name));
        }
        Ok(())
    }
}

impl BatchHeader {
    /// Bytes before a batch's records. An old message needs fewer, and may have fewer in all.
    pub(crate) const SIZE: usize = 61;

    /// Reads the header at the start of `bytes`.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.get(at::MAGIC).is_some_and(|magic| *magic < MAGIC) {
            return legacy::header(bytes);
        }
        if bytes.len() < Self::SIZE {
            let message = format!("batch header is cut short at {} bytes", bytes.len());
            return Err(Error::corrupt(message));
        }
        let magic = bytes[at::MAGIC];
        if magic != MAGIC {
            return Err(Error::corrupt(format!(
                "no batch starts here: the magic byte is {magic}, not {MAGIC}"
            )));
        }

        let length = (&bytes[at::LENGTH..]).get_i32();
        let size = u64::try_from(length)
            .map(|length| length + at::EPOCH as u64)
            .ok()
            .filter(|&size| size >= Self::SIZE as u64)
            .ok_or_else(|| Error::corrupt(format!("batch has the impossible length {length}")))?;
        limits::check("batch", size, limits::BATCH_BYTES)?;

        let base_offset = (&bytes[at::BASE_OFFSET..]).get_i64();
        let delta = i64::from((&bytes[at::LAST_OFFSET_DELTA..]).get_i32());
        if base_offset < 0 || delta < 0 || base_offset.checked_add(delta + 1).is_none() {
            return Err(Error::corrupt(format!(
                "batch has impossible offsets: base {base_offset}, last offset delta {delta}"
            )));
        }
        Ok(Self {
            base_offset,
            last_offset: base_offset + delta,
            epoch: (&bytes[at::EPOCH..]).get_i32(),
            size,
            max_timestamp: (&bytes[at::MAX_TIMESTAMP..]).get_i64(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;
    use crate::format::testing::sample;

    fn header_error(position: usize, field: &[u8]) -> Error {
        let mut bytes = sample().bytes().to_vec();
        bytes[position..][..field.len()].copy_from_slice(field);
        BatchHeader::parse(&bytes).unwrap_err()
    }

    #[test]
    fn the_header_alone_describes_the_batch() {
        let batch = sample();
        let header = BatchHeader::parse(&batch.bytes()[..BatchHeader::SIZE]).unwrap();
        assert_eq!(header.size, batch.size() as u64);
        assert_eq!((header.base_offset, header.last_offset), (100, 104));
        assert_eq!((header.epoch, header.max_timestamp), (3, 2000));
    }

    #[test]
    fn an_old_message_that_is_cut_short_is_corrupt() {
        for (magic, length) in [(0, 14), (1, 22)] {
            let mut bytes = [0; 17];
            (bytes[at::EPOCH - 1], bytes[at::MAGIC]) = (length, magic);
            let error = BatchHeader::parse(&bytes).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Corrupt);
            assert!(error.to_string().contains("cut short"));
        }
    }

    #[test]
    fn zeros_are_damage_and_not_an_old_format() {
        for length in [0, 16, 17, 61, 200] {
            let error = BatchHeader::parse(&vec![0; length]).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Corrupt);
        }
    }

    #[test]
    fn impossible_headers_are_corrupt() {
        for error in [
            header_error(at::MAGIC, &[3]),
            header_error(at::LENGTH, &48_i32.to_be_bytes()),
            header_error(at::LENGTH, &(-1_i32).to_be_bytes()),
            header_error(at::BASE_OFFSET, &(-1_i64).to_be_bytes()),
            header_error(at::BASE_OFFSET, &(i64::MAX - 4).to_be_bytes()),
            header_error(at::LAST_OFFSET_DELTA, &(-1_i32).to_be_bytes()),
        ] {
            assert_eq!(error.kind(), ErrorKind::Corrupt, "{error}");
        }
    }

    #[test]
    fn a_huge_batch_is_refused_from_its_header() {
        let error = header_error(at::LENGTH, &i32::MAX.to_be_bytes());
        assert_eq!(error.kind(), ErrorKind::LimitExceeded);
    }
}
