//! A segment's manifest, in the JSON of Aiven's plugin. Its reader refuses unknown fields, except
//! inside `remoteLogSegmentMetadata`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::checksums::{self, Checksums};
use crate::format::{EpochHistory, Uuid};
use crate::storage::transform::{ChunkIndex, Stored, Table, Wrapped};
use crate::storage::{IndexType, Notes, RemoteLogSegmentMetadata, StoredForm, TopicIdPartition};
use crate::{Error, ErrorKind, Result, limits};

const VERSION: &str = "1";

pub(super) struct Manifest {
    pub(super) segment: RemoteLogSegmentMetadata,
    indexes: IndexRanges,
    /// How its data is transformed, if it is. A segment that cannot be read can still be listed.
    pub(super) stored: Option<Result<Arc<Stored>>>,
    /// `None` if Aiven's plugin wrote it, or a release before 0.3.
    pub(super) checksums: Option<Checksums>,
}

/// The manifest fields that describe how the data is stored.
pub(super) struct Form {
    pub(super) chunks: ChunkIndex,
    pub(super) compressed: bool,
    pub(super) key: Option<Wrapped>,
    pub(super) checksums: Option<Checksums>,
}

impl Form {
    pub(super) fn plain(size: u64) -> Self {
        Self {
            chunks: ChunkIndex::plain(size),
            compressed: false,
            key: None,
            checksums: None,
        }
    }
}

impl Manifest {
    /// Lays out `indexes`, which are in the order of [`IndexType::ALL`], as one object.
    pub(super) fn join(
        segment: &RemoteLogSegmentMetadata,
        indexes: &[Option<Bytes>],
    ) -> Result<(Self, Bytes)> {
        let size = indexes
            .iter()
            .flatten()
            .map(|index| index.len() as u64)
            .sum();
        limits::check("the indexes", size, limits::INDEX_BYTES)?;
        let mut joined = Vec::with_capacity(size as usize);
        let mut indexes = indexes.iter();
        let mut next = || {
            let index = indexes.next().and_then(Option::as_deref);
            let position = joined.len() as u64;
            let bytes = index.unwrap_or_default();
            joined.extend_from_slice(bytes);
            let size = bytes.len() as u64;
            (ByteSpan { position, size }, index.is_some())
        };
        let indexes = IndexRanges {
            offset: next().0,
            timestamp: next().0,
            producer_snapshot: next().0,
            leader_epoch: next().0,
            transaction: Some(next())
                .filter(|(_, given)| *given)
                .map(|(span, _)| span),
        };
        let manifest = Self {
            segment: segment.clone(),
            indexes,
            stored: None,
            checksums: None,
        };
        Ok((manifest, joined.into()))
    }

    pub(super) fn table(&self) -> Option<&Table> {
        Some(&self.stored.as_ref()?.as_ref().ok()?.table)
    }

    /// Where an index is in the object of indexes.
    pub(super) fn index(&self, index: IndexType) -> Option<Range<u64>> {
        self.indexes.get(index)
    }

    pub(super) fn indexes_size(&self) -> u64 {
        self.indexes.size()
    }

    pub(super) fn encode(&self, form: Form) -> Result<Bytes> {
        let segment = &self.segment;
        let partition = segment.partition();
        let json = Json {
            version: VERSION.to_owned(),
            chunk_index: form.chunks,
            segment_indexes: self.indexes,
            compression: form.compressed,
            encryption: form.key,
            remote_log_segment_metadata: SegmentJson {
                remote_log_segment_id: SegmentId {
                    topic_id_partition: IdPartition {
                        topic_id: partition.topic_id(),
                        topic_partition: Partition {
                            topic: partition.topic().to_owned(),
                            partition: partition.partition(),
                        },
                    },
                    id: segment.id(),
                },
                start_offset: segment.start_offset(),
                end_offset: segment.end_offset(),
                max_timestamp_ms: segment.max_timestamp(),
                broker_id: segment.broker_id(),
                event_timestamp_ms: segment.event_timestamp(),
                segment_leader_epochs: segment.leader_epochs().entries().iter().copied().collect(),
                opaque: !segment.is_kafka(),
                format: segment.format().map(str::to_owned),
                notes: segment.notes(),
                checksums: form.checksums,
            },
        };
        let bytes = serde_json::to_vec(&json)
            .map_err(|error| Error::invalid("cannot write a manifest").with_source(error))?;
        let bytes = checksums::seal(bytes);
        limits::check("the manifest", bytes.len() as u64, limits::MANIFEST_BYTES)?;
        Ok(bytes.into())
    }

    pub(super) fn parse(bytes: &[u8]) -> Result<Self> {
        let damaged = |error| Error::corrupt("the manifest is damaged").with_source(error);
        let is_sealed = checksums::is_sealed(bytes)?;
        let Versioned { version } = serde_json::from_slice(bytes).map_err(damaged)?;
        if version != VERSION {
            let message =
                format!("the manifest has version {version:?}, and segue reads {VERSION:?}");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let json: Json = serde_json::from_slice(bytes).map_err(damaged)?;
        let chunks = json.chunk_index;
        let compressed = json.compression;
        let key = json.encryption;
        let mut segment = json.remote_log_segment_metadata;
        let checksums = segment.checksums.take();
        let is_encrypted = key.is_some();
        if checksums.is_some() && !is_sealed {
            return Err(Error::corrupt("the manifest has lost its checksum"));
        }
        let stored = (compressed || key.is_some() || !chunks.is_fixed()).then(|| {
            let table = Table::new(&chunks, compressed, key.is_some())?;
            Ok(Stored::new(table, compressed, key))
        });
        let size = chunks.original_file_size;
        let table = stored.iter().flatten().map(|stored| &stored.table).next();
        let stored_form = StoredForm {
            size: table.map_or(size, Table::stored_size),
            index_bytes: u32::try_from(json.segment_indexes.size()).unwrap_or(u32::MAX),
            has_checksums: checksums.is_some(),
            is_encrypted,
        };
        let block = checksums.as_ref().map(|all| all.block_size);
        if stored.is_none() && block.is_some_and(|block| block != checksums::block_size(size)) {
            let message = "its blocks are of a size that this version does not know";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let indexes = json.segment_indexes;
        limits::check("the indexes", indexes.size(), limits::INDEX_BYTES)?;
        let no_aborts = indexes.transaction.is_none_or(|span| span.size == 0);
        let segment = segment.build(size, stored_form, no_aborts);
        let segment = segment.map_err(|error| match error.kind() {
            ErrorKind::LimitExceeded => error,
            _ => Error::corrupt("the manifest is damaged").with_source(error),
        })?;
        Ok(Self {
            segment,
            indexes,
            stored,
            checksums,
        })
    }
}

#[derive(Deserialize)]
struct Versioned {
    version: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Json {
    version: String,
    chunk_index: ChunkIndex,
    segment_indexes: IndexRanges,
    compression: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    encryption: Option<Wrapped>,
    remote_log_segment_metadata: SegmentJson,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct IndexRanges {
    offset: ByteSpan,
    timestamp: ByteSpan,
    producer_snapshot: ByteSpan,
    leader_epoch: ByteSpan,
    transaction: Option<ByteSpan>,
}

impl IndexRanges {
    fn get(&self, index: IndexType) -> Option<Range<u64>> {
        let span = match index {
            IndexType::Offset => self.offset,
            IndexType::Timestamp => self.timestamp,
            IndexType::ProducerSnapshot => self.producer_snapshot,
            IndexType::LeaderEpoch => self.leader_epoch,
            IndexType::Transaction => self.transaction?,
        };
        Some(span.position..span.position.saturating_add(span.size))
    }

    fn size(&self) -> u64 {
        let spans = IndexType::ALL.iter().filter_map(|index| self.get(*index));
        spans.map(|span| span.end).max().unwrap_or(0)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct ByteSpan {
    position: u64,
    size: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SegmentJson {
    remote_log_segment_id: SegmentId,
    start_offset: i64,
    end_offset: i64,
    max_timestamp_ms: i64,
    broker_id: i32,
    event_timestamp_ms: i64,
    segment_leader_epochs: BTreeMap<i32, i64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    opaque: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    format: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    notes: Option<Notes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    checksums: Option<Checksums>,
}

impl SegmentJson {
    fn build(
        self,
        size: u64,
        stored_form: StoredForm,
        no_aborts: bool,
    ) -> Result<RemoteLogSegmentMetadata> {
        let SegmentId {
            topic_id_partition: ids,
            id,
        } = self.remote_log_segment_id;
        let Partition { topic, partition } = ids.topic_partition;
        let partition = TopicIdPartition::new(ids.topic_id, &topic, partition)?;
        let epochs = EpochHistory::new(self.segment_leader_epochs)?;
        let offsets = self.start_offset..=self.end_offset;
        RemoteLogSegmentMetadata::builder(partition, id, offsets, size, epochs)
            .max_timestamp(self.max_timestamp_ms)
            .broker_id(self.broker_id)
            .event_timestamp(self.event_timestamp_ms)
            .transaction_index_empty(no_aborts)
            .format(self.format.as_deref())
            .opaque(self.opaque)
            .notes(self.notes)
            .stored_form(Some(stored_form))
            .build()
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SegmentId {
    topic_id_partition: IdPartition,
    id: Uuid,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct IdPartition {
    topic_id: Uuid,
    topic_partition: Partition,
}

#[derive(Serialize, Deserialize)]
struct Partition {
    topic: String,
    partition: i32,
}
