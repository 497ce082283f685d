//! What a writer has to offer: a Kafka folder's files, or the segments that a host has closed.

use std::ops::Range;

use rangemap::RangeSet;

use super::Outline;
use crate::format::EpochHistory;
use crate::log::PartitionFolder;
use crate::log::snapshot::{offset_set, overlap};
use crate::{Error, ErrorKind, Result};

#[derive(Debug, Default)]
pub(in crate::log) struct Inventory {
    /// The offsets that are committed and should be in the bucket, whether or not a file has them.
    pub(in crate::log) offsets: Range<i64>,
    pub(in crate::log) history: EpochHistory,
    pub(in crate::log) deleted_below: i64,
    /// The files to tier, in order.
    pub(in crate::log) files: Vec<Outline>,
    /// The file after them, if it is only to be compared with the bucket.
    pub(in crate::log) withheld: Option<Outline>,
    /// Files that reach past the high watermark, which only show where batches lie.
    pub(in crate::log) uncommitted: Vec<Outline>,
    /// From its first offset up to this one, it has no batches but those of its outlines.
    pub(in crate::log) read_below: i64,
    /// An error, with its offsets, for each file that is missing or cannot be read.
    pub(in crate::log) unread: Vec<Error>,
    /// Offsets of which it has no file any more, and whose latest compacted form is the tiered one.
    pub(in crate::log) vouched: RangeSet<i64>,
    pub(in crate::log) cluster_id: Option<String>,
    /// Where the broker's own producer snapshots are.
    pub(in crate::log) folder: Option<PartitionFolder>,
    pub(in crate::log) active_left_out: bool,
    pub(in crate::log) uncommitted_from: Option<i64>,
    pub(in crate::log) warnings: Vec<String>,
}

impl Inventory {
    /// Of a writer that has only a history.
    pub(super) fn of_history(history: &EpochHistory) -> Self {
        Self {
            history: history.clone(),
            ..Self::default()
        }
    }

    /// Notes that `offsets` could not be read, so that the other files are still tiered. A file that is
    /// changing is an error, for the caller to try again.
    pub(in crate::log) fn note_unread<T>(
        &mut self,
        offsets: Range<i64>,
        read: Result<T>,
    ) -> Result<Option<T>> {
        match read {
            Err(error) if !error.is_missing_file() && error.kind() != ErrorKind::NotReady => {
                self.unread.push(error.with_offsets(offsets));
                Ok(None)
            }
            read => read.map(Some),
        }
    }

    /// Every file that was read, up to the high watermark.
    pub(in crate::log) fn outlines(&self) -> impl Iterator<Item = &Outline> {
        self.files.iter().chain(&self.withheld)
    }

    pub(super) fn covered(&self) -> RangeSet<i64> {
        offset_set(self.outlines().map(|file| file.offsets.clone()))
    }

    /// Whether it is known to have no batch among `offsets`. It fails if only a damaged file could tell.
    pub(super) fn is_empty_at(&self, offsets: Range<i64>) -> Result<bool> {
        let overlaps = |other: &Range<i64>| !overlap(other, &offsets).is_empty();
        let mut runs = self
            .outlines()
            .chain(&self.uncommitted)
            .flat_map(|file| &file.runs);
        let is_read = self.offsets.start <= offsets.start && offsets.end <= self.read_below;
        if !is_read || runs.any(|(_, run)| overlaps(run)) {
            return Ok(false);
        }
        let mut unread = self.unread.iter();
        let doubt = unread.find(|error| error.offsets().is_some_and(|o| overlaps(&o)));
        doubt.map_or(Ok(true), |error| Err(error.clone()))
    }
}
