//! Reads a segment of a folder through, for all that its upload needs. All of this blocks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use crate::Result;
use crate::format::{
    AbortedTransaction, Batch, EpochHistory, Marker, ProducerState, SegmentIndexer,
    parse_transaction_index,
};
use crate::log::PartitionFolder;
use crate::log::folder::{Listing, SegmentFile, read_optional, segment_file};
use crate::log::source::check_epoch;

/// A folder, with its segments as they were when the upload began.
pub(super) struct Source {
    pub(super) folder: PartitionFolder,
    pub(super) listing: Listing,
}

pub(super) struct Scanned {
    pub(super) offsets: Range<i64>,
    pub(super) indexer: SegmentIndexer,
    pub(super) aborted: Vec<AbortedTransaction>,
    /// At the segment's end.
    pub(super) producers: ProducerState,
    /// The last batch, and its position.
    pub(super) last: Option<(u64, Batch)>,
    /// Whether every batch has the epoch that the history gives it.
    pub(super) agrees: bool,
    /// A warning, if the active segment ends in something other than a whole batch.
    pub(super) torn: Option<String>,
}

impl Source {
    pub(super) fn scan(
        &self,
        index: usize,
        mut producers: ProducerState,
        history: &EpochHistory,
    ) -> Result<Scanned> {
        let mut offsets = self.listing.offsets(index);
        let mut indexer = SegmentIndexer::new(offsets.start);
        let (mut last, mut agrees, mut markers) = (None, true, Vec::new());
        let file = self.folder.scan(&self.listing, index, |batch, position| {
            agrees &= check_epoch(batch, history).is_ok();
            if batch.marker()? == Some(Marker::Abort) {
                markers.push((batch.base_offset(), batch.producer_id()));
            }
            last = Some((position, batch.clone()));
            indexer.append(batch, &mut producers)
        })?;
        if index + 1 == self.listing.bases.len() {
            offsets.end = file.next_offset();
        }
        let (whole, size) = (file.position(), file.size());
        let torn = (whole < size).then(|| {
            let name = format!("{:020}.log", offsets.start);
            format!(
                "{name}: the {} bytes from position {whole} are no whole batch, and are left out",
                size - whole
            )
        });
        Ok(Scanned {
            aborted: self.aborted(&offsets, indexer.aborted(), &markers)?,
            // The broker's also has the producers whose batches are older than the folder.
            producers: self.snapshot(offsets.end)?.unwrap_or(producers),
            offsets,
            indexer,
            last,
            agrees,
            torn,
        })
    }

    /// The broker's snapshot for `offset`, if it has a good one.
    pub(super) fn snapshot(&self, offset: i64) -> Result<Option<ProducerState>> {
        let bytes = read_optional(&segment_file(self.folder.path(), offset, "snapshot"))?;
        Ok(bytes.and_then(|bytes| ProducerState::parse(&bytes).ok()))
    }

    /// The aborts that the batches show, with what only the broker's index can know: where a
    /// transaction began that is older than the folder. An entry of the broker's counts only if
    /// an abort marker of that producer is really at its offset.
    fn aborted(
        &self,
        offsets: &Range<i64>,
        seen: &[AbortedTransaction],
        markers: &[(i64, i64)],
    ) -> Result<Vec<AbortedTransaction>> {
        let bytes = read_optional(&segment_file(self.folder.path(), offsets.start, "txnindex"))?;
        let brokers = bytes
            .and_then(|bytes| parse_transaction_index(&bytes).ok())
            .unwrap_or_default();
        let folder_start = self.listing.bases.first().copied().unwrap_or(0);
        let mut all: BTreeMap<_, _> = seen
            .iter()
            .map(|abort| (abort.last_offset, *abort))
            .collect();
        for abort in brokers {
            if markers
                .binary_search(&(abort.last_offset, abort.producer_id))
                .is_ok()
            {
                let ours = all.entry(abort.last_offset).or_insert(abort);
                if abort.first_offset < folder_start {
                    ours.first_offset = abort.first_offset;
                }
                ours.last_stable_offset = ours.last_stable_offset.min(abort.last_stable_offset);
            }
        }
        Ok(all.into_values().collect())
    }
}

/// Whether compaction or a truncation has moved a segment's last batch since it was read. A file
/// that has merely been deleted was uploaded as it was.
pub(super) fn was_rewritten(path: &Path, position: u64, last: &Batch) -> bool {
    let file = SegmentFile::open_at(path, position, last.base_offset()..i64::MAX);
    match file.and_then(|mut file| file.next_batch()) {
        Ok(found) => found.as_ref() != Some(last),
        Err(error) => !error.is_missing_file(),
    }
}
