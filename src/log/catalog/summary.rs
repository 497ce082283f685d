//! Decides which parts of a partition's summary to write, and which to delete.
//!
//! New segments gather until they make a part, and a part absorbs those before it that are no larger,
//! as the carries of a binary counter do. So each segment is written about ten times in its life, and
//! a partition has few parts.

use std::cmp::Reverse;

use crate::log::snapshot::Contents;
use crate::storage::{RemoteLogSegmentMetadata, SummaryPart};

/// Fewer manifests than this are read concurrently about as fast as a part.
const SMALLEST: usize = 16;

/// About 1 MB, which is read and parsed in a few round trips' time.
const LARGEST: usize = 8192;

/// A part that lacks one in this many of its range's segments is written again.
const STALE: usize = 8;

#[derive(Default)]
pub(super) struct SummaryPlan {
    pub(super) write: Vec<(SummaryPart, Vec<RemoteLogSegmentMetadata>)>,
    /// To be deleted once the others are written.
    pub(super) delete: Vec<SummaryPart>,
}

pub(super) fn plan(contents: &Contents) -> SummaryPlan {
    let mut plan = SummaryPlan::default();
    let oldest = contents.starting(0..i64::MAX).next();
    let oldest = oldest.map_or(i64::MAX, RemoteLogSegmentMetadata::start_offset);
    let mut parts: Vec<_> = contents.summaries.iter().collect();
    parts.sort_by_key(|(part, _)| (part.first, Reverse(part.last)));
    let mut kept: Vec<SummaryPart> = Vec::new();
    for (part, lacking) in parts {
        let overlaps = kept.last().is_some_and(|before| part.first < before.last);
        if overlaps || part.last < oldest || *lacking > part.segments / STALE {
            plan.delete.push(*part);
        } else {
            kept.push(*part);
        }
    }

    let after = |part: Option<&SummaryPart>| part.map_or(0, |part| part.last.saturating_add(1));
    let mut newest = contents.starting(after(kept.last())..i64::MAX).count();
    if newest >= SMALLEST {
        let fits = |part: &SummaryPart, new| part.segments <= new && part.segments + new <= LARGEST;
        while let Some(part) = kept.pop_if(|part| fits(part, newest)) {
            newest += part.segments;
            plan.delete.push(part);
        }
    }
    for index in 0..=kept.len() {
        let end = kept.get(index).map_or(i64::MAX, |part| part.first);
        let between = after(kept[..index].last())..end;
        let segments: Vec<_> = contents.starting(between).cloned().collect();
        for segments in segments.chunks(LARGEST).filter(|s| s.len() >= SMALLEST) {
            let part = SummaryPart {
                first: segments[0].start_offset(),
                last: segments[segments.len() - 1].start_offset(),
                segments: segments.len(),
            };
            plan.delete.retain(|old| *old != part);
            plan.write.push((part, segments.to_vec()));
        }
    }
    plan
}
