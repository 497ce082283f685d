//! Reads a segment of a folder through, for all that its upload needs. All of this blocks.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::format::{
    AbortedTransaction, Batch, EpochHistory, ProducerState, SegmentIndexer, parse_transaction_index,
};
use crate::log::PartitionFolder;
use crate::log::folder::{Listing, read_optional, segment_file};
use crate::log::source::check_epoch;
use crate::{Error, Result};

/// A folder, with its segments as they were when the upload began.
pub(super) struct Source {
    pub(super) folder: PartitionFolder,
    pub(super) listing: Listing,
}

pub(super) struct Scanned {
    pub(super) path: PathBuf,
    pub(super) offsets: Range<i64>,
    pub(super) indexer: SegmentIndexer,
    pub(super) aborted: Vec<AbortedTransaction>,
    /// At the segment's end.
    pub(super) producers: ProducerState,
    /// The last batch, and its position.
    pub(super) last: Option<(u64, Batch)>,
    /// The offset and producer of each abort marker.
    markers: Vec<(i64, i64)>,
    /// The first batch whose epoch is not the one that the history gives it.
    pub(super) disagreement: Option<Error>,
    /// A warning, if the active segment ends in something other than a whole batch.
    pub(super) torn: Option<String>,
}

impl Scanned {
    /// `producers` are as of the segment's start.
    pub(super) fn new(path: &Path, offsets: Range<i64>, producers: ProducerState) -> Self {
        Self {
            path: path.to_owned(),
            indexer: SegmentIndexer::new(offsets.start),
            offsets,
            aborted: Vec::new(),
            producers,
            last: None,
            markers: Vec::new(),
            disagreement: None,
            torn: None,
        }
    }

    pub(super) fn append(&mut self, batch: &Batch, history: &EpochHistory) -> Result<()> {
        self.disagreement = self
            .disagreement
            .take()
            .or(check_epoch(batch, history).err());
        if batch.is_abort_marker()? {
            self.markers
                .push((batch.base_offset(), batch.producer_id()));
        }
        self.last = Some((self.indexer.size(), batch.clone()));
        self.indexer.append(batch, &mut self.producers)?;
        self.aborted
            .extend(&self.indexer.aborted()[self.aborted.len()..]);
        Ok(())
    }
}

impl Source {
    pub(super) fn scan(
        &self,
        index: usize,
        producers: ProducerState,
        history: &EpochHistory,
    ) -> Result<Scanned> {
        let offsets = self.listing.offsets(index);
        let path = segment_file(self.folder.path(), offsets.start, "log");
        let mut scanned = Scanned::new(&path, offsets.clone(), producers);
        let file = self.folder.scan(&self.listing, index, |batch, _| {
            scanned.append(batch, history)
        })?;
        if index + 1 == self.listing.bases.len() {
            scanned.offsets.end = file.next_offset();
        }
        let (whole, size) = (file.position(), file.size());
        scanned.torn = (whole < size).then(|| {
            let name = format!("{:020}.log", offsets.start);
            format!(
                "{name}: the {} bytes from position {whole} are no whole batch, and are left out",
                size - whole
            )
        });
        self.folder.check_same_topic()?;
        scanned.aborted = self.aborted(&scanned)?;
        // The broker's also has the producers whose batches are older than the folder.
        if let Some(producers) = self.snapshot(scanned.offsets.end)? {
            scanned.producers = producers;
        }
        Ok(scanned)
    }

    /// The broker's snapshot for `offset`, if it has a good one.
    pub(super) fn snapshot(&self, offset: i64) -> Result<Option<ProducerState>> {
        let bytes = read_optional(&segment_file(self.folder.path(), offset, "snapshot"))?;
        Ok(bytes.and_then(|bytes| ProducerState::parse(&bytes).ok()))
    }

    /// The aborts that the batches show, with what only the broker's index can know: where a
    /// transaction began that is older than the folder. An entry of the broker's counts only if
    /// an abort marker of that producer is really at its offset.
    fn aborted(&self, scanned: &Scanned) -> Result<Vec<AbortedTransaction>> {
        let Scanned {
            offsets,
            aborted: seen,
            markers,
            ..
        } = scanned;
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
