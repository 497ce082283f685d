//! What a writer has to offer: a Kafka folder's files, or the segments that a host has closed.

use std::ops::Range;

use rangemap::RangeSet;

use super::Outline;
use crate::format::EpochHistory;
use crate::log::PartitionFolder;
use crate::log::snapshot::{offset_set, overlaps};
use crate::storage::TopicIdPartition;
use crate::{Error, ErrorKind, Result};

#[derive(Debug, Default)]
pub(crate) struct Inventory {
    /// The offsets that are committed and should be in the bucket, whether or not a file has them.
    pub(crate) offsets: Range<i64>,
    pub(crate) history: EpochHistory,
    pub(crate) deleted_below: i64,
    /// The files to tier, in order.
    pub(crate) files: Vec<Outline>,
    /// The file after them, if it is only to be compared with the bucket.
    pub(crate) withheld: Option<Outline>,
    /// Files that reach past the high watermark, which only show where batches lie.
    pub(crate) uncommitted: Vec<Outline>,
    /// From its first offset up to this one, it has no batches but those of its outlines.
    pub(crate) read_below: i64,
    /// An error, with its offsets, for each file that is missing or cannot be read.
    pub(crate) unread: Vec<Error>,
    /// Offsets of which it has no file any more, and whose latest compacted form is the tiered one.
    pub(crate) vouched: RangeSet<i64>,
    pub(crate) cluster_id: Option<String>,
    /// Where the broker's own producer snapshots are.
    pub(crate) folder: Option<PartitionFolder>,
    pub(crate) active_left_out: bool,
    pub(crate) uncommitted_from: Option<i64>,
    pub(crate) warnings: Vec<String>,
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
    pub(crate) fn note_unread<T>(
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

    /// Whether the log that is stored as `partition` may be another topic's: a folder with no topic id cannot tell.
    pub(super) fn may_be_other_than(&self, partition: &TopicIdPartition) -> bool {
        self.folder.is_some() && !partition.has_topic_id()
    }

    /// Every file that was read, up to the high watermark.
    pub(crate) fn outlines(&self) -> impl Iterator<Item = &Outline> {
        self.files.iter().chain(&self.withheld)
    }

    pub(super) fn covered(&self) -> RangeSet<i64> {
        offset_set(self.outlines().map(|file| file.offsets.clone()))
    }

    /// Whether it is known to have no batch among `offsets`. It fails if only a damaged file could tell.
    pub(super) fn is_empty_at(&self, offsets: Range<i64>) -> Result<bool> {
        let mut runs = self
            .outlines()
            .chain(&self.uncommitted)
            .flat_map(|file| &file.runs);
        let is_read = self.offsets.start <= offsets.start && offsets.end <= self.read_below;
        if !is_read || runs.any(|(_, run)| overlaps(run, &offsets)) {
            return Ok(false);
        }
        let mut unread = self.unread.iter();
        let doubt = unread.find(|error| error.offsets().is_some_and(|o| overlaps(&o, &offsets)));
        doubt.map_or(Ok(true), |error| Err(error.clone()))
    }
}
