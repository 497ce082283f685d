//! The files of one partition, as each of its replicas starts with them.

use std::path::{Path, PathBuf};

use bytes::Bytes;

use crate::format::{
    Batch, EpochHistory, ProducerState, SegmentIndexer, encode_partition_metadata,
    encode_transaction_index,
};
use crate::log::kafka::{EPOCH_CHECKPOINT, PARTITION_METADATA, segment_file};
use crate::storage::TopicIdPartition;
use crate::{Result, disk};

/// A local log of one segment, which continues the tiered log.
#[derive(Debug)]
pub(super) struct Folder {
    pub(super) partition: TopicIdPartition,
    /// The log start, which may be in the bucket.
    pub(super) start: i64,
    pub(super) end: i64,
    /// Each with its name.
    pub(super) files: Vec<(PathBuf, Bytes)>,
}

/// The segment of a [`Folder`].
#[derive(Debug, Default)]
pub(super) struct Segment {
    pub(super) base: i64,
    /// The producers' state at `base`.
    pub(super) producers: ProducerState,
    pub(super) batches: Vec<Batch>,
}

impl Folder {
    /// The log starts where `history` does. Also returns the segment's indexes.
    pub(super) fn new(
        partition: TopicIdPartition,
        history: &EpochHistory,
        segment: Segment,
    ) -> Result<(Self, SegmentIndexer)> {
        let (base, mut producers) = (segment.base, segment.producers);
        let file = |suffix| segment_file(Path::new(""), base, suffix);
        let mut files = vec![
            (
                PARTITION_METADATA.into(),
                encode_partition_metadata(partition.topic_id()),
            ),
            (EPOCH_CHECKPOINT.into(), history.encode()),
        ];
        files.extend((base > 0).then(|| (file("snapshot"), producers.encode())));
        let (mut indexer, mut log) = (SegmentIndexer::new(base), Vec::new());
        for batch in &segment.batches {
            indexer.append(batch, &mut producers)?;
            log.extend_from_slice(batch.bytes());
        }
        files.push((file("log"), log.into()));
        files.push((file("index"), indexer.offset_index()));
        files.push((file("timeindex"), indexer.time_index()));
        if !indexer.aborted().is_empty() {
            files.push((
                file("txnindex"),
                encode_transaction_index(indexer.aborted()),
            ));
        }
        let folder = Self {
            partition,
            start: history.start().unwrap_or(base),
            end: segment.batches.last().map_or(base, Batch::next_offset),
            files,
        };
        Ok((folder, indexer))
    }

    /// Makes it in the log directory `dir`. This blocks.
    pub(super) fn write(&self, dir: &Path) -> Result<()> {
        let dir = dir.join(self.partition.to_string());
        std::fs::create_dir(&dir).map_err(|error| disk::write_error(&dir, error))?;
        for (name, bytes) in &self.files {
            disk::write(&dir.join(name), bytes)?;
        }
        disk::sync_dir(&dir)
    }
}
