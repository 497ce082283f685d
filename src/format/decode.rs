//! Decodes the records inside a batch.
//!
//! Keys and values are slices of the batch, or of its decompressed records. A stored record can be
//! far smaller than the [`Record`] made from it, so that memory counts against the limit as well.

use bytes::Bytes;

use super::codec::over_limit;
use super::wire::{take_field, take_varint};
use super::{Batch, BatchHeader, Header, Record, legacy};
use crate::{Error, ErrorKind, Result, limits};

/// The smallest stored record: a byte each for its length and six fields.
const MIN_RECORD_BYTES: usize = 7;

/// The smallest stored header: a byte each for the lengths of its key and value.
const MIN_HEADER_BYTES: usize = 2;

impl Batch {
    /// Decompresses and decodes the records, in offset order.
    ///
    /// # Errors
    ///
    /// [`Corrupt`](crate::ErrorKind::Corrupt) if they are malformed or contradict the batch's
    /// header; [`Unsupported`](crate::ErrorKind::Unsupported) for an unknown codec, or a format that is not Kafka's;
    /// [`LimitExceeded`](crate::ErrorKind::LimitExceeded) if they would take more memory than
    /// [`limits::DECOMPRESSED_BYTES`].
    pub fn records(&self) -> Result<Vec<Record>> {
        self.records_within(limits::DECOMPRESSED_BYTES as usize)
    }

    /// The greatest timestamp of its records, or -1. Some producers leave it out of the header.
    pub(crate) fn newest_timestamp(&self) -> i64 {
        match self.max_timestamp() {
            ..0 if self.is_kafka() && !self.is_legacy() => self
                .records()
                .unwrap_or_default()
                .iter()
                .map(|r| r.timestamp)
                .fold(-1, i64::max),
            stated => stated,
        }
    }

    pub(super) fn records_within(&self, limit: usize) -> Result<Vec<Record>> {
        if !self.is_kafka() {
            let message = "it is not in Kafka's format, so decode its bytes yourself";
            return Err(Error::new(ErrorKind::Unsupported, message).context(self.name()));
        }
        if self.is_legacy() {
            return legacy::records(self.bytes(), limit)
                .map_err(|error| error.context(self.name()));
        }
        let stored = self.bytes().slice(BatchHeader::SIZE..);
        self.codec()
            .and_then(|codec| codec.decompress(stored, limit))
            .and_then(|data| {
                let mut decoder = RecordDecoder {
                    batch: self,
                    data: &data,
                    used: data.len(),
                    limit,
                };
                decoder.records()
            })
            .map_err(|error| error.context(self.name()))
    }
}

/// Decodes one batch's records, and counts the memory that they take.
struct RecordDecoder<'a> {
    batch: &'a Batch,
    data: &'a Bytes,
    used: usize,
    limit: usize,
}

impl RecordDecoder<'_> {
    fn records(&mut self) -> Result<Vec<Record>> {
        let data = self.data;
        let mut input = &data[..];
        let count = self.batch.record_count() as usize;
        if count > input.len() / MIN_RECORD_BYTES {
            return Err(Error::corrupt(format!(
                "{count} records cannot fit in {} bytes",
                input.len()
            )));
        }
        let mut records: Vec<Record> = self.allocate(count)?;
        let mut least_offset = self.batch.base_offset();
        for _ in 0..count {
            let stored = take_field(&mut input).flatten().ok_or_else(malformed)?;
            let record = self.record(stored)?;
            if !(least_offset..self.batch.next_offset()).contains(&record.offset) {
                return Err(Error::corrupt(format!(
                    "record offset {} is out of order or outside the batch",
                    record.offset
                )));
            }
            least_offset = record.offset + 1;
            records.push(record);
        }
        if !input.is_empty() {
            return Err(Error::corrupt(format!(
                "{} stray bytes follow its last record",
                input.len()
            )));
        }
        Ok(records)
    }

    fn record(&mut self, stored: &[u8]) -> Result<Record> {
        // The first byte holds attributes, of which none is defined.
        let mut input = stored.get(1..).ok_or_else(malformed)?;
        let timestamp_delta = take_varint(&mut input).ok_or_else(malformed)?;
        let offset = take_varint(&mut input)
            .and_then(|delta| self.batch.base_offset().checked_add(delta))
            .ok_or_else(malformed)?;
        let timestamp = if self.batch.has_log_append_time() {
            self.batch.max_timestamp()
        } else {
            // Producers subtract with wrapping, so this restores any timestamp.
            self.batch.base_timestamp().wrapping_add(timestamp_delta)
        };
        let key = self.field(&mut input)?;
        let value = self.field(&mut input)?;
        let headers = self.headers(&mut input)?;
        if !input.is_empty() {
            return Err(malformed());
        }
        Ok(Record {
            offset,
            timestamp,
            key,
            value,
            headers,
        })
    }

    fn headers(&mut self, input: &mut &[u8]) -> Result<Vec<Header>> {
        let count = take_varint(input)
            .and_then(|count| usize::try_from(count).ok())
            .filter(|&count| count <= input.len() / MIN_HEADER_BYTES)
            .ok_or_else(malformed)?;
        let mut headers: Vec<Header> = self.allocate(count)?;
        for _ in 0..count {
            let key = take_field(input).flatten().ok_or_else(malformed)?;
            self.charge(lossy_len(key))?;
            headers.push(Header {
                key: String::from_utf8_lossy(key).into_owned(),
                value: self.field(input)?,
            });
        }
        Ok(headers)
    }

    fn field(&self, input: &mut &[u8]) -> Result<Option<Bytes>> {
        let field = take_field(input).ok_or_else(malformed)?;
        Ok(field.map(|field| self.data.slice_ref(field)))
    }

    fn allocate<T>(&mut self, count: usize) -> Result<Vec<T>> {
        self.charge(count.saturating_mul(size_of::<T>()))?;
        Ok(Vec::with_capacity(count))
    }

    fn charge(&mut self, bytes: usize) -> Result<()> {
        self.used = self.used.saturating_add(bytes);
        if self.used > self.limit {
            return Err(over_limit(self.limit));
        }
        Ok(())
    }
}

/// The length of `String::from_utf8_lossy(bytes)`, which can be thrice that of `bytes`.
fn lossy_len(bytes: &[u8]) -> usize {
    let lengths = bytes.utf8_chunks().map(|chunk| match chunk.invalid() {
        [] => chunk.valid().len(),
        _ => chunk.valid().len() + char::REPLACEMENT_CHARACTER.len_utf8(),
    });
    lengths.sum()
}

fn malformed() -> Error {
    Error::corrupt("a record's fields do not match its length")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::layout::{at, attribute};
    use crate::format::testing::{patched, payload, sample, with_payload};
    use crate::format::wire::{put_field, put_varint};
    use crate::format::{BatchBuilder, Codec};

    /// A batch of one record, whose fields from the header count onward are `headers`.
    fn with_headers(headers: &[u8]) -> Batch {
        let record = [&[0_u8, 0, 0, 1, 1][..], headers].concat();
        let mut stored = Vec::new();
        put_field(&mut stored, Some(&record));
        let batch = BatchBuilder::new(0, 0).record(0, None, None).build();
        with_payload(&batch.unwrap(), Codec::None, &stored)
    }

    fn assert_corrupt(batch: &Batch) {
        let error = batch.records().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Corrupt, "{error}");
    }

    #[test]
    fn every_codec_gives_the_same_records() {
        for codec in Codec::ALL {
            let batch = with_payload(&sample(), codec, &payload(&sample()));
            assert_eq!(batch.codec().unwrap(), codec);
            assert_eq!(batch.records().unwrap(), sample().records().unwrap());
        }
    }

    #[test]
    fn log_append_time_overrides_each_timestamp() {
        let attributes = attribute::LOG_APPEND_TIME.to_be_bytes();
        let records = patched(&sample(), at::ATTRIBUTES, &attributes).records();
        let timestamps: Vec<_> = records.unwrap().iter().map(|r| r.timestamp).collect();
        assert_eq!(timestamps, [2000; 3]);
    }

    #[test]
    fn headers_keep_their_order_nulls_and_what_is_readable_of_a_key() {
        let batch = with_headers(&[4, 2, b'k', 2, b'v', 4, b'k', 0xff, 1]);
        let header = |key: &str, value| Header {
            key: key.to_owned(),
            value,
        };
        let expected = [header("k", Some("v".into())), header("k\u{fffd}", None)];
        assert_eq!(batch.records().unwrap()[0].headers, expected);
        assert_eq!(lossy_len(b"k\xff"), expected[1].key.len());
    }

    #[test]
    fn counts_and_lengths_beyond_the_data_are_corrupt_before_any_allocation() {
        for count in [0, 2, 4, i32::MAX] {
            assert_corrupt(&patched(&sample(), at::RECORD_COUNT, &count.to_be_bytes()));
        }
        for claim in [-2, 1000, i64::MAX] {
            let mut varint = Vec::new();
            put_varint(&mut varint, claim);
            assert_corrupt(&with_headers(&varint));
            assert_corrupt(&with_headers(&[&[2_u8][..], &varint, &[1]].concat()));
        }
    }

    #[test]
    fn stray_bytes_inside_a_record_are_corrupt() {
        assert!(with_headers(&[0]).records().is_ok());
        assert_corrupt(&with_headers(&[0, 0]));
    }

    #[test]
    fn offsets_must_rise_within_the_span() {
        let narrow = 2_i32.to_be_bytes();
        assert_corrupt(&patched(&sample(), at::LAST_OFFSET_DELTA, &narrow));

        let twice = with_payload(&sample(), Codec::None, &payload(&sample()).repeat(2));
        assert_corrupt(&patched(&twice, at::RECORD_COUNT, &6_i32.to_be_bytes()));
    }

    #[test]
    fn tiny_records_and_headers_count_at_their_size_in_memory() {
        let builder = (0..60).fold(BatchBuilder::new(0, 0), |b, _| b.record(0, None, None));
        let many_headers = [&[120_u8][..], &[0_u8, 1].repeat(60)].concat();
        for batch in [builder.build().unwrap(), with_headers(&many_headers)] {
            assert!(batch.size() < 500);
            assert!(batch.records().is_ok());
            let error = batch.records_within(1000).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::LimitExceeded);
        }
    }
}
