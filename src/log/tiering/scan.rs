//! Reads a whole segment file to build its indexes, and keeps it open for its upload. All of this blocks.

use super::outline::{Outline, Outliner};
use crate::format::{EpochHistory, ProducerState, SegmentIndexer, encode_transaction_index};
use crate::log::source::check_epoch;
use crate::storage::{CheckedFile, IndexType, LogSegmentData, PartChecksums};
use crate::{Error, ErrorKind, Result};

pub(super) struct Scanned {
    /// `None` for a segment in memory.
    pub(super) file: Option<CheckedFile>,
    pub(super) data: LogSegmentData,
    pub(super) max_timestamp: i64,
    pub(super) has_aborts: bool,
}

impl Scanned {
    /// Fails unless the file is still what `outline` says. It takes `producers` from the file's start to its
    /// end, where `brokers` is the broker's own snapshot.
    pub(super) fn read(
        outline: &Outline,
        producers: &mut ProducerState,
        brokers: Option<ProducerState>,
        history: &EpochHistory,
    ) -> Result<Self> {
        let path = &outline.path;
        let offsets = outline.offsets.clone();
        let data = outline
            .memory
            .clone()
            .map_or_else(|| LogSegmentData::new(path), LogSegmentData::from_bytes);
        let mut data = data.with_index(
            IndexType::LeaderEpoch,
            history.slice(0..offsets.end).encode(),
        );
        let mut checksums = PartChecksums::default();
        let mut max_timestamp = outline.max_timestamp;
        let mut has_aborts = false;
        let (again, file) = if let Some(index) = outline.opaque_index.clone() {
            data = data.with_index(IndexType::Offset, index);
            Outline::of_opaque(path, outline.memory.clone(), offsets, |piece| {
                checksums.update(piece)
            })?
        } else {
            let mut file = outline.open(0, offsets.start..i64::MAX)?;
            let header = file.header()?;
            checksums.update(&header);
            let mut indexer = SegmentIndexer::new(offsets.start).after_header(file.position());
            let mut again =
                Outliner::new(path, offsets).after_header(outline.format, file.position());
            while file.position() < outline.size
                && let Some(batch) = file.next_batch()?
            {
                let indexed =
                    check_epoch(&batch, history).and_then(|()| indexer.append(&batch, producers));
                indexed.map_err(|error| error.context(path.display()))?;
                again.append(&batch);
                checksums.update(batch.bytes());
            }
            (max_timestamp, has_aborts) = (indexer.max_timestamp(), !indexer.aborted().is_empty());
            producers.expire(max_timestamp);
            // The broker knows more idle producers, but not a transaction that began before its first offset.
            let snapshot = match brokers {
                Some(mut brokers) => {
                    brokers.add_open(producers);
                    brokers.encode()
                }
                None => producers.encode_for_segment(outline.size),
            };
            data = data
                .with_index(IndexType::Offset, indexer.offset_index())
                .with_index(IndexType::Timestamp, indexer.time_index())
                .with_index(IndexType::ProducerSnapshot, snapshot);
            if has_aborts {
                data = data.with_index(
                    IndexType::Transaction,
                    encode_transaction_index(indexer.aborted()),
                );
            }
            (again.finish(), file.into_file())
        };
        if again.content() != outline.content() {
            return Err(changed(outline));
        }
        let file = file.map(|file| CheckedFile::new(file, checksums));
        Ok(Self {
            file,
            data,
            max_timestamp,
            has_aborts,
        })
    }
}

pub(super) fn changed(outline: &Outline) -> Error {
    let message = format!(
        "{} was compacted or truncated during the upload; run it again",
        outline.name()
    );
    Error::new(ErrorKind::NotReady, message)
}
