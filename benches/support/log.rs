//! Logs whose every byte follows from its position, so that any read can be checked cheaply.
//!
//! A log is a run of real 16 KiB batches. The CRC does not cover a batch's base offset, so each is
//! one of a few templates under an offset of its own. Objects are written straight into the
//! server's folder in the default layout, and those with the same bytes are hard links.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::sync::LazyLock;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Buf, BufMut, Bytes};
use crc_fast::crc32_iscsi;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use segue::format::{BatchBuilder, Entry, EpochHistory, RecordFormat, Uuid};
use segue::storage::TopicIdPartition;
use segue::{ErrorKind, RemoteLogSegmentMetadata};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{KIB, MIB, Result};

/// The default `batch.size` of Kafka's producer.
const BATCH: u64 = 16 * KIB;
const RECORDS: u64 = 16;

/// With a batch's header and the records' framing, these fill a batch exactly.
const FIRST_VALUE: usize = 1014;
const OTHER_VALUES: usize = 1011;

/// Prime, so that bytes misplaced by a power of two meet another template.
const TEMPLATE_COUNT: u64 = 7;

/// Enough that a linked segment differs from both its neighbours.
const LINKED_FILES: u64 = 3;

const TIMESTAMP: i64 = 1_700_000_000_000;
const EPOCH_CHECKPOINT: &[u8] = b"0\n1\n0 0\n";

/// A producer snapshot: its version, its CRC and a count of 0.
const NO_PRODUCERS: &[u8] = b"\0\x01\x48\x67\x4b\xc7\0\0\0\0";

static TEMPLATES: LazyLock<Vec<Bytes>> =
    LazyLock::new(|| (0..TEMPLATE_COUNT).map(template).collect());

fn template(seed: u64) -> Bytes {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut builder = BatchBuilder::new(0, 0);
    for record in 0..RECORDS {
        let size = if record == 0 {
            FIRST_VALUE
        } else {
            OTHER_VALUES
        };
        let value: Vec<u8> = (0..size).map(|_| rng.random()).collect();
        builder = builder.record(TIMESTAMP, None, Some(value.as_slice()));
    }
    let batch = builder
        .build()
        .expect("the template should be a valid batch");
    assert_eq!(batch.size() as u64, BATCH);
    batch.bytes().clone()
}

/// The batch with this number: its base offset as stored, and the bytes that follow that.
fn batch(number: u64) -> ([u8; 8], &'static [u8]) {
    let offset = (number * RECORDS).to_be_bytes();
    (
        offset,
        &TEMPLATES[(number % TEMPLATE_COUNT) as usize][offset.len()..],
    )
}

/// Reads the same bytes as a host would its own format, CRCs and all. So only segue's path differs.
#[derive(Debug)]
pub struct HostFormat;

impl RecordFormat for HostFormat {
    fn name(&self) -> &str {
        "host"
    }

    fn entry(&self, bytes: &[u8]) -> segue::Result<Option<Entry>> {
        Ok(bytes.get(..12).map(|mut fields| {
            let first = fields.get_i64();
            let size = fields.get_u32() as usize + 12;
            Entry::new(size, first..=first + RECORDS as i64 - 1).max_timestamp(TIMESTAMP)
        }))
    }

    fn check(&self, entry: &[u8]) -> segue::Result<()> {
        let is_sound = entry[17..21] == crc32_iscsi(&entry[21..]).to_be_bytes();
        let damaged = || segue::Error::new(ErrorKind::Corrupt, "its CRC is wrong");
        is_sound.then_some(()).ok_or_else(damaged)
    }
}

/// A partition of equal segments.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Log {
    pub segments: u64,
    pub segment_bytes: u64,
    partition: u64,
    /// How many different `.log` files the segments take in turn.
    files: u64,
    pub has_checksums: bool,
    /// Whether its manifests name [`HostFormat`].
    pub is_hosts: bool,
}

impl Log {
    /// A log that can be read by offset from end to end. It takes its full size on disk.
    pub fn real(segments: u64, segment_bytes: u64) -> Self {
        assert!(segment_bytes.is_multiple_of(BATCH));
        Self {
            segments,
            segment_bytes,
            partition: 0,
            files: segments,
            has_checksums: true,
            is_hosts: false,
        }
    }

    /// A log for readers of bytes. Its files repeat, so only its first offsets are right.
    pub fn linked(segments: u64, segment_bytes: u64) -> Self {
        Self {
            files: segments.min(LINKED_FILES),
            ..Self::real(segments, segment_bytes)
        }
    }

    /// Another partition of the same topic, with the files in another order.
    pub fn partition(self, partition: u64) -> Self {
        Self { partition, ..self }
    }

    /// The same in a host's format, as another topic.
    pub fn hosts(self) -> Self {
        Self {
            is_hosts: true,
            ..self
        }
    }

    /// The same as Aiven's plugin would store it, as another topic.
    pub fn without_checksums(self) -> Self {
        Self {
            has_checksums: false,
            ..self
        }
    }

    /// The size of all segments together.
    pub fn bytes(self) -> u64 {
        self.segments * self.segment_bytes
    }

    /// The offset after the last record.
    pub fn end_offset(self) -> i64 {
        self.start_offset(self.segments)
    }

    /// `topic-partition`.
    pub fn name(self) -> String {
        format!("{}-{}", self.topic(), self.partition)
    }

    /// The partition with its topic's id.
    pub fn id(self) -> Result<TopicIdPartition> {
        let partition = i32::try_from(self.partition)?;
        Ok(TopicIdPartition::new(
            self.topic_id(),
            &self.topic(),
            partition,
        )?)
    }

    /// The key of a segment's data.
    pub fn key(self, segment: u64) -> String {
        format!("{}.log", self.stem(segment))
    }

    /// The segments as a broker knows them, without a listing of the bucket.
    pub fn metadata(self) -> Result<Vec<RemoteLogSegmentMetadata>> {
        let partition = self.id()?;
        let describe = |segment: u64| -> Result<RemoteLogSegmentMetadata> {
            let start = self.start_offset(segment);
            let builder = RemoteLogSegmentMetadata::builder(
                partition.clone(),
                segment_id(segment),
                start..=self.start_offset(segment + 1) - 1,
                self.segment_bytes,
                EpochHistory::new([(0, start)])?,
            );
            Ok(builder.transaction_index_empty(true).build()?)
        };
        (0..self.segments).map(describe).collect()
    }

    /// Fails unless `bytes` are what the log has at `position`, counted over all its segments.
    pub fn check(self, mut position: u64, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let segment = position / self.segment_bytes;
            let at = position % self.segment_bytes;
            let (offset, rest) = batch(self.file(segment) * self.batches() + at / BATCH);
            let in_batch = (at % BATCH) as usize;
            let expected = match in_batch.checked_sub(offset.len()) {
                Some(in_rest) => &rest[in_rest..],
                None => &offset[in_batch..],
            };
            let length = expected.len().min(bytes.len());
            if segment >= self.segments || expected[..length] != bytes[..length] {
                let name = self.name();
                return Err(format!("{name}: wrong bytes in segment {segment} near {at}").into());
            }
            position += length as u64;
            bytes = &bytes[length..];
        }
        Ok(())
    }

    /// Fails unless `delivered` is the size of the whole log.
    pub fn check_length(self, delivered: u64) -> Result<()> {
        let name = self.name();
        let size = self.bytes();
        if delivered != size {
            return Err(format!("{name}: {delivered} bytes were delivered of {size}").into());
        }
        Ok(())
    }

    /// Writes the log's objects into `bucket`, as links to files that logs share in `pool`.
    pub fn write(self, bucket: &Path, pool: &Path) -> Result<()> {
        fs::create_dir_all(bucket.join(self.folder()))?;
        let (indexes, spans, index_crcs) = self.indexes();
        for segment in 0..self.segments {
            let file = self.file(segment);
            let data = pool.join(format!("{}-{file}.log", self.segment_bytes));
            // A file can have only so many links, so each has indexes of its own.
            let indexes_file = data.with_extension("indexes");
            if !data.exists() {
                self.write_batches(file, &data)?;
                fs::write(&indexes_file, &indexes)?;
                let bytes = fs::read(&data)?;
                let crcs = bytes.chunks(self.block() as usize).map(crc32_iscsi);
                let crcs = Vec::from_iter(crcs.flat_map(u32::to_be_bytes));
                fs::write(data.with_extension("crcs"), BASE64_STANDARD.encode(crcs))?;
            }
            let stem = self.stem(segment);
            fs::hard_link(&data, bucket.join(self.key(segment)))?;
            fs::hard_link(&indexes_file, bucket.join(format!("{stem}.indexes")))?;
            let checksums = json!({
                "blockSize": self.block(),
                "blocks": fs::read_to_string(data.with_extension("crcs"))?,
                "indexes": index_crcs,
            });
            let manifest = self.manifest(segment, &spans, checksums);
            fs::write(bucket.join(format!("{stem}.rsm-manifest")), manifest)?;
        }
        Ok(())
    }

    fn write_batches(self, file: u64, path: &Path) -> Result<()> {
        let mut out = BufWriter::with_capacity(MIB as usize, File::create(path)?);
        for number in file * self.batches()..(file + 1) * self.batches() {
            let (offset, rest) = batch(number);
            out.write_all(&offset)?;
            out.write_all(rest)?;
        }
        Ok(out.flush()?)
    }

    /// The `.indexes` object, where each index is in it, and the CRC of each.
    ///
    /// As in Kafka, each batch but the first has an entry in both indexes. Nothing here seeks by
    /// time, so of the time index only the size is true.
    fn indexes(self) -> (Vec<u8>, Value, [u32; 5]) {
        let mut offsets = Vec::<u8>::new();
        let mut times = Vec::<u8>::new();
        for number in 1..self.batches() {
            let last_offset = ((number + 1) * RECORDS - 1) as u32;
            offsets.put_u32(last_offset);
            offsets.put_u32((number * BATCH) as u32);
            times.put_i64(TIMESTAMP);
            times.put_u32(last_offset);
        }
        let mut joined: Vec<u8> = Vec::new();
        let mut spans = json!({ "transaction": null });
        let indexes = [
            ("offset", offsets.as_slice()),
            ("timestamp", times.as_slice()),
            ("producerSnapshot", NO_PRODUCERS),
            ("leaderEpoch", EPOCH_CHECKPOINT),
        ];
        for (name, index) in indexes {
            spans[name] = json!({ "position": joined.len(), "size": index.len() });
            joined.extend_from_slice(index);
        }
        let [offsets, times, producers, epochs] = indexes.map(|(_, index)| crc32_iscsi(index));
        (joined, spans, [offsets, times, producers, epochs, 0])
    }

    fn manifest(self, segment: u64, spans: &Value, checksums: Value) -> String {
        let size = self.segment_bytes;
        let start = self.start_offset(segment);
        let partition = json!({
            "topicId": self.topic_id(),
            "topicPartition": { "topic": self.topic(), "partition": self.partition },
        });
        let head = json!({
            "version": "1",
            "chunkIndex": {
                "type": "fixed",
                "originalChunkSize": size,
                "originalFileSize": size,
                "transformedChunkSize": size,
                "finalTransformedChunkSize": size,
            },
            "segmentIndexes": spans,
            "compression": false,
        });
        let mut own = json!({
                "remoteLogSegmentId": { "topicIdPartition": partition, "id": segment_id(segment) },
                "startOffset": start,
                "endOffset": self.start_offset(segment + 1) - 1,
                "maxTimestampMs": TIMESTAMP,
                "brokerId": -1,
                "eventTimestampMs": TIMESTAMP,
                "segmentLeaderEpochs": { "0": start },
        });
        if self.is_hosts {
            (own["opaque"], own["format"]) = (true.into(), HostFormat.name().into());
        }
        if self.has_checksums {
            own["checksums"] = checksums;
        }
        // Both objects are left open for the manifest's own checksum.
        let [mut head, mut own] = [head, own].map(|object| object.to_string());
        head.pop();
        own.pop();
        let mut text = format!(r#"{head},"remoteLogSegmentMetadata":{own}"#);
        if self.has_checksums {
            text += &format!(r#","crc32c":"{:08x}""#, crc32_iscsi(text.as_bytes()));
        }
        text + "}}"
    }

    fn block(self) -> u64 {
        (self.segment_bytes / 2048)
            .next_power_of_two()
            .max(64 * KIB)
    }

    fn topic(self) -> String {
        format!(
            "log_{}_{}_{}_{}_{}",
            self.segments, self.segment_bytes, self.files, self.has_checksums, self.is_hosts
        )
    }

    fn topic_id(self) -> Uuid {
        Uuid::from_name(self.topic().as_bytes())
    }

    fn folder(self) -> String {
        format!("{}-{}/{}", self.topic(), self.topic_id(), self.partition)
    }

    fn stem(self, segment: u64) -> String {
        let start = self.start_offset(segment);
        let id = segment_id(segment);
        format!("{}/{start:020}-{id}", self.folder())
    }

    fn start_offset(self, segment: u64) -> i64 {
        (segment * self.batches() * RECORDS) as i64
    }

    fn batches(self) -> u64 {
        self.segment_bytes / BATCH
    }

    fn file(self, segment: u64) -> u64 {
        (self.partition + segment) % self.files
    }
}

fn segment_id(segment: u64) -> Uuid {
    Uuid::from_name(&segment.to_be_bytes())
}
