//! Reads a whole segment file to build its indexes, and keeps it open for its upload. All of this
//! blocks.

use std::collections::BTreeMap;

use super::outline::{Outline, Outliner};
use crate::format::{
    AbortedTransaction, EpochHistory, ProducerState, SegmentIndexer, parse_transaction_index,
};
use crate::log::folder::{SegmentFile, read_optional, segment_file};
use crate::log::source::check_epoch;
use crate::storage::{CheckedFile, PartChecksums};
use crate::{Error, ErrorKind, Result};

pub(super) struct Scanned {
    /// `None` for a segment in memory.
    pub(super) file: Option<CheckedFile>,
    pub(super) indexer: SegmentIndexer,
    pub(super) aborted: Vec<AbortedTransaction>,
    /// At the segment's end.
    pub(super) producers: ProducerState,
    /// The snapshot to store.
    pub(super) snapshot: bytes::Bytes,
    /// Each abort marker, as an abort of no records.
    markers: Vec<AbortedTransaction>,
}

impl Scanned {
    /// Fails unless the file is still what `outline` says. `producers` are as of its start.
    pub(super) fn read(
        outline: &Outline,
        mut producers: ProducerState,
        history: &EpochHistory,
    ) -> Result<Self> {
        let (path, offsets) = (&outline.path, outline.offsets.clone());
        let mut file = outline.open(0, offsets.start..i64::MAX)?;
        let (mut indexer, mut again) = (
            SegmentIndexer::new(offsets.start),
            Outliner::new(path, offsets),
        );
        let (mut checksums, mut markers) = (PartChecksums::default(), Vec::new());
        while file.position() < outline.size
            && let Some(batch) = file.next_batch()?
        {
            let indexed =
                check_epoch(&batch, history).and_then(|()| indexer.append(&batch, &mut producers));
            indexed.map_err(|error| error.context(path.display()))?;
            if batch.is_abort_marker()? {
                let offset = batch.base_offset();
                let stable = producers.first_open_offset().unwrap_or(offset + 1);
                markers.push(AbortedTransaction::new(
                    batch.producer_id(),
                    offset..=offset,
                    stable,
                ));
            }
            again.append(&batch);
            checksums.update(batch.bytes());
        }
        if again.finish().content() != outline.content() {
            return Err(changed(outline));
        }
        producers.expire(indexer.max_timestamp());
        Ok(Self {
            file: file
                .into_file()
                .map(|file| CheckedFile::new(file, checksums)),
            aborted: indexer.aborted().to_vec(),
            snapshot: producers.encode_for_segment(outline.size),
            indexer,
            producers,
            markers,
        })
    }

    /// Adds what only the broker's own files can say: the producers and transactions that are older
    /// than the folder, which begins at `folder_start`. An entry of its index counts only if an abort
    /// marker of that producer is really at its offset, and can only lower a last stable offset.
    pub(super) fn consult_broker(mut self, outline: &Outline, folder_start: i64) -> Result<Self> {
        let dir = outline.path.parent().unwrap_or(&outline.path);
        if let Some(producers) = snapshot(dir, outline.offsets.end)? {
            (self.snapshot, self.producers) = (producers.encode(), producers);
        }
        let index = read_optional(&segment_file(dir, outline.offsets.start, "txnindex"))?;
        let brokers = index.and_then(|bytes| parse_transaction_index(&bytes).ok());
        let mut all: BTreeMap<_, _> = self.aborted.iter().map(|a| (a.last_offset, *a)).collect();
        for abort in brokers.unwrap_or_default() {
            let key = |a: &AbortedTransaction| (a.last_offset, a.producer_id);
            let Ok(marker) = self.markers.binary_search_by_key(&key(&abort), key) else {
                continue;
            };
            let unseen = AbortedTransaction {
                first_offset: abort.first_offset,
                ..self.markers[marker]
            };
            let ours = all.entry(abort.last_offset).or_insert(unseen);
            if abort.first_offset < folder_start {
                ours.first_offset = abort.first_offset;
            }
            ours.last_stable_offset = ours.last_stable_offset.min(abort.last_stable_offset);
        }
        self.aborted = all.into_values().collect();
        Ok(self)
    }
}

/// The broker's snapshot for `offset`, if it has a good one.
pub(super) fn snapshot(dir: &std::path::Path, offset: i64) -> Result<Option<ProducerState>> {
    let bytes = read_optional(&segment_file(dir, offset, "snapshot"))?;
    Ok(bytes.and_then(|bytes| ProducerState::parse(&bytes).ok()))
}

/// Applies the batches of a file to `producers`.
pub(super) fn replay(outline: &Outline, mut producers: ProducerState) -> Result<ProducerState> {
    let mut file = SegmentFile::open_at(&outline.path, 0, outline.offsets.clone())?;
    while let Some(batch) = file.next_batch()? {
        producers.apply(&batch)?;
    }
    producers.expire(outline.max_timestamp);
    Ok(producers)
}

pub(super) fn changed(outline: &Outline) -> Error {
    let path = outline.path.display();
    let message = format!("{path} was compacted or truncated during the upload; run it again");
    Error::new(ErrorKind::NotReady, message)
}
