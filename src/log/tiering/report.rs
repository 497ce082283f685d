//! What an upload tells its caller.

use std::ops::Range;

use super::Inventory;
use super::branch::Branch;
use super::plan::UploadPlan;
use crate::log::snapshot::{Snapshot, overlap, overlaps};
use crate::log::source::hole;
use crate::storage::RemoteLogSegmentMetadata;
use crate::{Error, Result};

/// What an upload did or, in a dry run, would do.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct UploadReport {
    /// The segments that were uploaded.
    pub uploaded: Vec<RemoteLogSegmentMetadata>,
    /// How many files were already tiered, with the same records.
    pub already_tiered: usize,
    /// Whether the active segment has data, and was left out because it was not asked for.
    pub active_left_out: bool,
    /// What was replaced, assumed or left out with no loss, for a person to read.
    pub warnings: Vec<String>,
    /// The first offset of a segment that was left for a later upload because it reaches past the high
    /// watermark.
    pub uncommitted_from: Option<i64>,
    /// The segments that were deleted because a longer, cleaned or repaired copy took their place.
    pub replaced: Vec<RemoteLogSegmentMetadata>,
    /// The holes in the log that no segment has, and that have not been [accepted](crate::log::RemoteLog::accept_hole).
    pub lost: Vec<Range<i64>>,
    /// An error, with its offsets, for each file that could not be tiered, and each tiered segment that is
    /// damaged and could not be put back.
    pub damaged: Vec<Error>,
}

impl UploadReport {
    /// An error for each loss or damage, the causes first.
    pub fn problems(&self) -> impl Iterator<Item = Error> {
        let is_explained = |lost: &&Range<i64>| {
            let mut causes = self.damaged.iter().filter_map(Error::offsets);
            causes.any(|cause| overlap(&cause, lost) == **lost)
        };
        let holes = self.lost.iter().filter(move |lost| !is_explained(lost));
        self.damaged.iter().cloned().chain(holes.cloned().map(hole))
    }

    /// Fails with the first of the [problems](Self::problems).
    pub fn check(self) -> Result<Self> {
        let problem = self.problems().next();
        problem.map_or(Ok(self), Err)
    }

    pub(super) fn note_plan(&mut self, local: &Inventory, branch: &Branch, plan: &UploadPlan) {
        self.already_tiered = plan.already_tiered.saturating_sub(self.uploaded.len());
        self.active_left_out = local.active_left_out;
        self.uncommitted_from = local.uncommitted_from;
        self.warn([&local.warnings[..], &branch.warnings, &plan.warnings].concat());
    }

    /// A file that was not tiered matters only if the bucket lacks its offsets `after` the upload.
    pub(super) fn note_losses(&mut self, local: &Inventory, plan: &UploadPlan, after: &Snapshot) {
        let holes = after.holes();
        for error in local.unread.iter().chain(&plan.refused) {
            let offsets = error.offsets().unwrap_or_default();
            let is_past_end = offsets.end > after.offsets().end;
            if is_past_end || holes.iter().any(|hole| overlaps(&hole.offsets, &offsets)) {
                self.damaged.push(error.clone());
            } else if after.has(offsets) {
                self.warn([format!("{error}; the bucket has those offsets")]);
            }
        }
        for hole in holes {
            if hole.is_damage {
                self.damaged.push(hole.error);
            } else {
                self.lost.push(hole.offsets);
            }
        }
    }

    pub(super) fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        for warning in warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }
}
