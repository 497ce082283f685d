//! A [`Batch`] is an entry's stored bytes, with the few facts that its format has read from them. They are checked
//! once, and passing a batch on never copies or re-encodes it. Kafka's other fields are read on demand.

use std::fmt;

use bytes::{Buf, Bytes};

use super::layout::{MAGIC, at, attribute};
use super::transaction::{Marker, MarkerRecord};
use super::{Codec, Entry, EpochHistory, Format, RecordFormat, legacy};
use crate::{Error, Result};

/// One whole entry of a log that has passed its format's check, exactly as stored.
///
/// A clone shares the bytes, and batches are equal if their bytes are. By default it is one of Kafka's record
/// batches, or a message from before Kafka 0.11, which has no epoch and no producer. In
/// [another format](RecordFormat) it has no producer, is in no transaction, and only you can decode its records.
#[derive(Clone, Eq)]
pub struct Batch {
    bytes: Bytes,
    base_offset: i64,
    max_timestamp: i64,
    last_offset_delta: i32,
    epoch: i32,
    kafka_records: Option<u32>,
}

impl PartialEq for Batch {
    fn eq(&self, other: &Self) -> bool {
        self.bytes == other.bytes
    }
}

impl Batch {
    /// Checks that `bytes` are exactly one of Kafka's batches.
    ///
    /// # Errors
    ///
    /// [`Corrupt`](crate::ErrorKind::Corrupt) if they are damaged, too few or too many;
    /// [`LimitExceeded`](crate::ErrorKind::LimitExceeded) above [`BATCH_BYTES`](crate::limits::BATCH_BYTES).
    pub fn parse(mut bytes: Bytes) -> Result<Self> {
        let batch = Self::split_from(Format::default(), &mut bytes)?;
        if !bytes.is_empty() {
            return Err(batch.corrupt(format_args!("{} stray bytes follow it", bytes.len())));
        }
        Ok(batch)
    }

    /// Splits `bytes` into whole batches of Kafka's, without copying.
    ///
    /// # Errors
    ///
    /// As [`Batch::parse`], naming the position of the first bad or partial batch.
    pub fn parse_all(bytes: Bytes) -> Result<Vec<Self>> {
        Self::split_all(Format::default(), bytes)
    }

    /// As [`parse_all`](Self::parse_all), for entries in a format of your own, with no segment header before them.
    pub fn split(format: &'static dyn RecordFormat, bytes: Bytes) -> Result<Vec<Self>> {
        Self::split_all(Format::of_host(format), bytes)
    }

    fn split_all(format: Format, mut bytes: Bytes) -> Result<Vec<Self>> {
        let total = bytes.len();
        let mut batches = Vec::new();
        while !bytes.is_empty() {
            let position = total - bytes.len();
            let batch = Self::split_from(format, &mut bytes)
                .map_err(|error| error.context(format_args!("position {position}")))?;
            batches.push(batch);
        }
        Ok(batches)
    }

    fn split_from(format: Format, bytes: &mut Bytes) -> Result<Self> {
        let left = bytes.len() as u64;
        let entry = format.entry(bytes, left)?.ok_or_else(|| cut_short(left))?;
        let bytes = bytes.split_to(entry.size);
        format.check(&bytes)?;
        Ok(Self::of(entry, bytes))
    }

    /// `entry` is what a [`Format`] said of `bytes`.
    pub(super) fn of(entry: Entry, bytes: Bytes) -> Self {
        Self {
            bytes,
            base_offset: entry.base_offset,
            max_timestamp: entry.max_timestamp,
            last_offset_delta: (entry.last_offset - entry.base_offset) as i32,
            epoch: entry.epoch,
            kafka_records: entry.kafka_records,
        }
    }

    /// A copy with the base offset and leader epoch that a leader gives a producer's batch.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if either is negative, or if it is not
    /// Kafka's with magic 2.
    pub fn assigned(&self, base_offset: i64, epoch: i32) -> Result<Self> {
        let span = i64::from(self.last_offset_delta()) + 1;
        if self.fields().is_none()
            || epoch < 0
            || base_offset < 0
            || base_offset.checked_add(span).is_none()
        {
            return Err(Error::invalid(format!(
                "cannot put a batch at offset {base_offset} of epoch {epoch}: it must have magic 2, \
                 and neither may be negative"
            )));
        }
        let mut bytes = self.bytes.to_vec();
        bytes[at::BASE_OFFSET..at::LENGTH].copy_from_slice(&base_offset.to_be_bytes());
        bytes[at::EPOCH..at::MAGIC].copy_from_slice(&epoch.to_be_bytes());
        Ok(Self {
            bytes: bytes.into(),
            base_offset,
            epoch,
            ..self.clone()
        })
    }

    pub(crate) fn is_kafka(&self) -> bool {
        self.kafka_records.is_some()
    }

    /// Whether it is a message of magic 0 or 1.
    pub(crate) fn is_legacy(&self) -> bool {
        self.is_kafka() && self.bytes[at::MAGIC] < MAGIC
    }

    /// Whether its format leaves its epoch to the log's history.
    pub(crate) fn lacks_epoch(&self) -> bool {
        self.epoch == -1 && !self.is_kafka()
    }

    /// Gives it the epoch that `history` has for it, if it [lacks one](Self::lacks_epoch).
    pub(crate) fn adopt_epoch(&mut self, history: &EpochHistory) {
        if self.lacks_epoch() {
            self.epoch = history.epoch_at(self.base_offset).unwrap_or(-1);
        }
    }

    /// The bytes that tell it from any other batch. Of Kafka's, those are its offset, length, epoch and CRC.
    pub(crate) fn fingerprint(&self) -> &[u8] {
        match self.fields() {
            Some(fields) => &fields[..at::ATTRIBUTES],
            None if self.is_legacy() => legacy::fingerprint(&self.bytes),
            None => &self.bytes,
        }
    }

    /// The batch as stored.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Bytes in the batch as stored.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    /// The first offset of the batch's span. Compaction may have removed that record.
    pub fn base_offset(&self) -> i64 {
        self.base_offset
    }

    /// The last offset of the batch's span. Compaction may have removed that record.
    pub fn last_offset(&self) -> i64 {
        self.base_offset() + i64::from(self.last_offset_delta())
    }

    /// The offset after the batch's span.
    pub fn next_offset(&self) -> i64 {
        self.last_offset() + 1
    }

    /// The epoch of the leader that appended the batch, or -1 if it has none. Where a host's format has none,
    /// a batch that was read from one of segue's logs has that of the history.
    pub fn epoch(&self) -> i32 {
        self.epoch
    }

    /// The greatest timestamp of its records, in milliseconds since 1970, or -1 for none.
    pub fn max_timestamp(&self) -> i64 {
        self.max_timestamp
    }

    /// The id of the idempotent or transactional producer that wrote the batch, or -1.
    pub fn producer_id(&self) -> i64 {
        self.fields()
            .map_or(-1, |fields| (&fields[at::PRODUCER_ID..]).get_i64())
    }

    /// How many records it holds. After compaction that is fewer than its span, and may be none.
    pub fn record_count(&self) -> u32 {
        self.kafka_records
            .unwrap_or(self.last_offset_delta.cast_unsigned() + 1)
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

    /// Whether this is the marker that aborts its producer's open transaction.
    pub fn is_abort_marker(&self) -> Result<bool> {
        Ok(self.marker()? == Some(Marker::Abort))
    }

    /// How it ends a transaction, if it does.
    pub(crate) fn marker(&self) -> Result<Option<Marker>> {
        Ok(MarkerRecord::of(self)?.map(|record| record.marker))
    }

    pub(super) fn last_offset_delta(&self) -> i32 {
        self.last_offset_delta
    }

    pub(super) fn base_timestamp(&self) -> i64 {
        self.field(at::BASE_TIMESTAMP).get_i64()
    }

    pub(super) fn has_log_append_time(&self) -> bool {
        self.attributes() & attribute::LOG_APPEND_TIME != 0
    }

    pub(crate) fn producer_epoch(&self) -> i16 {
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
        match self.fields() {
            Some(fields) => (&fields[at::ATTRIBUTES..]).get_u16(),
            None if self.is_legacy() => legacy::attributes(&self.bytes),
            None => 0,
        }
    }

    /// Its bytes, if they begin with the whole header of magic 2.
    fn fields(&self) -> Option<&[u8]> {
        (self.is_kafka() && !self.is_legacy()).then_some(&self.bytes)
    }

    /// The bytes from a field of that header onward.
    fn field(&self, position: usize) -> &[u8] {
        &self.bytes[position..]
    }
}

/// The error for the last `left` bytes, which their format cannot describe.
pub(super) fn cut_short(left: u64) -> Error {
    Error::corrupt(format!("the batch is cut short at {left} bytes"))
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
    fn sequence_numbers_wrap_to_zero() {
        let batch = patched(&sample(), at::BASE_SEQUENCE, &(i32::MAX - 1).to_be_bytes());
        assert_eq!(batch.last_sequence(), 2);
        assert_eq!(sample().last_sequence(), -1);
    }
}
