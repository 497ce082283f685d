//! Record batches of magic 2, and through [`legacy`] the messages of magic 0 and 1.
//!
//! A [`Batch`] is its stored bytes and nothing more: they are checked once, fields are read from
//! them on demand, and passing a batch on never copies or re-encodes it. The CRC leaves out the
//! base offset, length, epoch and magic, so whoever knows the segment must check offsets and epoch
//! too.

use std::fmt;

use bytes::{Buf, Bytes};

use super::layout::{BatchHeader, MAGIC, at, attribute};
use super::{Codec, legacy, wire};
use crate::{Error, Result, limits};

impl BatchHeader {
    /// Bytes before a batch's records. An old message needs fewer, and may have fewer in all.
    pub(crate) const SIZE: usize = 61;

    /// Reads the header at the start of `bytes`.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        if bytes.get(at::MAGIC).is_some_and(|magic| *magic < MAGIC) {
            return legacy::header(bytes);
        }
        if bytes.len() < Self::SIZE {
            return Err(cut_short("batch header", bytes.len(), Self::SIZE as u64));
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

fn cut_short(what: &str, found: usize, size: u64) -> Error {
    Error::corrupt(format!("{what} is cut short at {found} of {size} bytes"))
}

/// One whole record batch that has passed its CRC check, exactly as stored.
///
/// A clone shares the bytes. A message of magic 0 or 1, from before Kafka 0.11, is a batch too: it has
/// no epoch and no producer.
#[derive(Clone, PartialEq, Eq)]
pub struct Batch(Bytes, Option<LegacyFields>);

/// Fields that a message of magic 0 or 1 lacks, derived from its records.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct LegacyFields {
    base_offset: i64,
    max_timestamp: i64,
    record_count: u32,
}

impl Batch {
    /// Checks that `bytes` are exactly one batch.
    ///
    /// # Errors
    ///
    /// [`Corrupt`](crate::ErrorKind::Corrupt) if they are damaged, too few or too many;
    /// [`LimitExceeded`](crate::ErrorKind::LimitExceeded) above [`limits::BATCH_BYTES`].
    pub fn parse(mut bytes: Bytes) -> Result<Self> {
        let batch = Self::split_from(&mut bytes)?;
        if !bytes.is_empty() {
            return Err(batch.corrupt(format_args!("{} stray bytes follow it", bytes.len())));
        }
        Ok(batch)
    }

    /// Splits `bytes` into whole batches, without copying.
    ///
    /// # Errors
    ///
    /// As [`Batch::parse`], naming the position of the first bad or partial batch.
    pub fn parse_all(mut bytes: Bytes) -> Result<Vec<Self>> {
        let total = bytes.len();
        let mut batches = Vec::new();
        while !bytes.is_empty() {
            let position = total - bytes.len();
            let batch = Self::split_from(&mut bytes)
                .map_err(|error| error.context(format_args!("position {position}")))?;
            batches.push(batch);
        }
        Ok(batches)
    }

    fn split_from(bytes: &mut Bytes) -> Result<Self> {
        let size = BatchHeader::parse(bytes)?.size;
        if size > bytes.len() as u64 {
            return Err(cut_short("batch", bytes.len(), size));
        }
        let bytes = bytes.split_to(size as usize);
        if bytes[at::MAGIC] < MAGIC {
            return Self::of_legacy(bytes);
        }
        let batch = Self(bytes, None);
        batch.check_crc()?;
        if batch.field(at::RECORD_COUNT).get_i32() < 0 {
            return Err(batch.corrupt("its record count is negative"));
        }
        Ok(batch)
    }

    fn of_legacy(bytes: Bytes) -> Result<Self> {
        legacy::check_crc(&bytes)?;
        let offset = (&bytes[at::BASE_OFFSET..]).get_i64();
        let records = legacy::records(&bytes, limits::DECOMPRESSED_BYTES as usize);
        let records = records.map_err(|e| e.context(format_args!("message at offset {offset}")))?;
        let fields = LegacyFields {
            base_offset: records.first().map_or(offset, |first| first.offset),
            max_timestamp: records.iter().map(|r| r.timestamp).fold(-1, i64::max),
            record_count: records.len() as u32,
        };
        if i32::try_from(offset - fields.base_offset).is_err() {
            return Err(Error::corrupt(format!(
                "message at offset {offset} spans too many offsets"
            )));
        }
        Ok(Self(bytes, Some(fields)))
    }

    /// A copy with the base offset and leader epoch that a leader gives a producer's batch.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if either is negative, or for a message of
    /// magic 0 or 1.
    pub fn assigned(&self, base_offset: i64, epoch: i32) -> Result<Self> {
        let span = i64::from(self.last_offset_delta()) + 1;
        if self.is_legacy()
            || epoch < 0
            || base_offset < 0
            || base_offset.checked_add(span).is_none()
        {
            return Err(Error::invalid(format!(
                "cannot put a batch at offset {base_offset} of epoch {epoch}: it must have magic 2, \
                 and neither may be negative"
            )));
        }
        let mut bytes = self.0.to_vec();
        bytes[at::BASE_OFFSET..at::LENGTH].copy_from_slice(&base_offset.to_be_bytes());
        bytes[at::EPOCH..at::MAGIC].copy_from_slice(&epoch.to_be_bytes());
        Ok(Self(bytes.into(), None))
    }

    /// Whether it is a message of magic 0 or 1.
    pub(crate) fn is_legacy(&self) -> bool {
        self.1.is_some()
    }

    /// The bytes that tell it from any other batch: its offset, length, epoch and CRC.
    pub(crate) fn fingerprint(&self) -> &[u8] {
        match self.1 {
            Some(_) => legacy::fingerprint(&self.0),
            None => &self.0[..at::ATTRIBUTES],
        }
    }

    /// The batch as stored.
    pub fn bytes(&self) -> &Bytes {
        &self.0
    }

    /// Bytes in the batch as stored.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// The first offset of the batch's span. Compaction may have removed that record.
    pub fn base_offset(&self) -> i64 {
        self.1.map_or_else(
            || self.field(at::BASE_OFFSET).get_i64(),
            |old| old.base_offset,
        )
    }

    /// The last offset of the batch's span. Compaction may have removed that record.
    pub fn last_offset(&self) -> i64 {
        self.base_offset() + i64::from(self.last_offset_delta())
    }

    /// The offset after the batch's span.
    pub fn next_offset(&self) -> i64 {
        self.last_offset() + 1
    }

    /// The epoch of the leader that appended the batch, or -1 if it has none.
    pub fn epoch(&self) -> i32 {
        self.1
            .map_or_else(|| self.field(at::EPOCH).get_i32(), |_| -1)
    }

    /// The greatest timestamp of its records, in milliseconds since 1970, or -1 for none.
    pub fn max_timestamp(&self) -> i64 {
        self.1.map_or_else(
            || self.field(at::MAX_TIMESTAMP).get_i64(),
            |old| old.max_timestamp,
        )
    }

    /// The id of the idempotent or transactional producer that wrote the batch, or -1.
    pub fn producer_id(&self) -> i64 {
        self.1
            .map_or_else(|| self.field(at::PRODUCER_ID).get_i64(), |_| -1)
    }

    /// How many records it holds. After compaction that is fewer than its span, and may be none.
    pub fn record_count(&self) -> u32 {
        self.1.map_or_else(
            || self.field(at::RECORD_COUNT).get_u32(),
            |old| old.record_count,
        )
    }

    /// How its records are compressed.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](crate::ErrorKind::Unsupported) for a codec that Kafka has not defined.
    pub fn codec(&self) -> Result<Codec> {
        Codec::from_id(self.attributes() & attribute::CODEC)
    }

    /// Whether the batch belongs to a transaction, as data or as the marker that ends it.
    pub fn is_transactional(&self) -> bool {
        self.attributes() & attribute::TRANSACTIONAL != 0
    }

    /// Whether it holds a broker's own records, such as a transaction's marker, which consumers
    /// skip.
    pub fn is_control(&self) -> bool {
        self.attributes() & attribute::CONTROL != 0
    }

    #[cfg(any(test, fuzzing))]
    pub(super) fn header(&self) -> BatchHeader {
        BatchHeader {
            base_offset: self.base_offset(),
            last_offset: self.last_offset(),
            epoch: self.epoch(),
            size: self.size() as u64,
            max_timestamp: self.max_timestamp(),
        }
    }

    /// Checks the bytes against the CRC that they carry.
    pub(crate) fn check_crc(&self) -> Result<()> {
        if self.is_legacy() {
            return legacy::check_crc(&self.0);
        }
        let stored = self.field(at::CRC).get_u32();
        wire::check_crc(self.name(), stored, self.field(at::ATTRIBUTES))
    }

    /// A copy that does not keep alive the larger buffer which this batch was cut from.
    pub(crate) fn detached(&self) -> Self {
        Self(Bytes::copy_from_slice(&self.0), self.1)
    }

    /// The batch with one bit wrong, as faulty memory would leave it.
    #[cfg(test)]
    pub(crate) fn damaged(&self) -> Self {
        let mut bytes = self.0.to_vec();
        bytes[at::MAX_TIMESTAMP] ^= 1;
        Self(bytes.into(), self.1)
    }

    pub(super) fn last_offset_delta(&self) -> i32 {
        match self.1 {
            Some(old) => (self.field(at::BASE_OFFSET).get_i64() - old.base_offset) as i32,
            None => self.field(at::LAST_OFFSET_DELTA).get_i32(),
        }
    }

    pub(super) fn base_timestamp(&self) -> i64 {
        self.field(at::BASE_TIMESTAMP).get_i64()
    }

    pub(super) fn has_log_append_time(&self) -> bool {
        self.attributes() & attribute::LOG_APPEND_TIME != 0
    }

    pub(super) fn producer_epoch(&self) -> i16 {
        self.field(at::PRODUCER_EPOCH).get_i16()
    }

    /// The producer's sequence number for the last offset, or -1. It wraps from `i32::MAX` to 0.
    pub(super) fn last_sequence(&self) -> i32 {
        match self.field(at::BASE_SEQUENCE).get_i32() {
            ..0 => -1,
            base => base.wrapping_add(self.last_offset_delta()) & i32::MAX,
        }
    }

    /// How errors refer to this batch.
    pub(super) fn name(&self) -> impl fmt::Display {
        fmt::from_fn(move |f| write!(f, "batch at offset {}", self.base_offset()))
    }

    pub(super) fn corrupt(&self, problem: impl fmt::Display) -> Error {
        Error::corrupt(format!("{}: {problem}", self.name()))
    }

    fn attributes(&self) -> u16 {
        self.1.map_or_else(
            || self.field(at::ATTRIBUTES).get_u16(),
            |_| legacy::attributes(&self.0),
        )
    }

    /// The bytes from a header field onward. Parsing has checked that the header is whole.
    fn field(&self, position: usize) -> &[u8] {
        &self.0[position..]
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("offsets", &(self.base_offset()..=self.last_offset()))
            .field("epoch", &self.epoch())
            .field("records", &self.record_count())
            .field("size", &self.size())
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;
    use crate::format::testing::{patched, sample};

    fn header_error(position: usize, field: &[u8]) -> Error {
        let mut bytes = sample().bytes().to_vec();
        bytes[position..][..field.len()].copy_from_slice(field);
        BatchHeader::parse(&bytes).unwrap_err()
    }

    #[test]
    fn the_header_alone_describes_the_batch() {
        let batch = sample();
        let header = BatchHeader::parse(&batch.bytes()[..BatchHeader::SIZE]).unwrap();
        assert_eq!(header, batch.header());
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

    #[test]
    fn any_flipped_byte_from_the_crc_onward_is_caught() {
        for position in at::CRC..sample().size() {
            let mut bytes = sample().bytes().to_vec();
            bytes[position] ^= 0x10;
            let error = Batch::parse(bytes.into()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Corrupt, "{position}");
        }
    }

    #[test]
    fn only_whole_batches_parse() {
        let size = sample().size();
        let two = Bytes::from(sample().bytes().repeat(2));
        for length in (0..=two.len()).filter(|&length| length != size) {
            assert!(Batch::parse(two.slice(..length)).is_err(), "{length}");
        }
        let error = Batch::parse_all(two.slice(..two.len() - 1)).unwrap_err();
        assert!(error.to_string().starts_with(&format!("position {size}:")));
        assert_eq!(Batch::parse_all(two).unwrap(), [sample(), sample()]);
    }

    #[test]
    fn a_detached_batch_shares_no_memory() {
        let batch = sample();
        let copy = batch.detached();
        assert_eq!(copy, batch);
        assert_ne!(copy.bytes().as_ptr(), batch.bytes().as_ptr());
    }

    #[test]
    fn sequence_numbers_wrap_to_zero() {
        let batch = patched(&sample(), at::BASE_SEQUENCE, &(i32::MAX - 1).to_be_bytes());
        assert_eq!(batch.last_sequence(), 2);
        assert_eq!(sample().last_sequence(), -1);
    }
}
