//! What to upload so that the bucket has all that a writer has, and what that makes needless. Both are
//! functions of an inventory and a snapshot, with no I/O and no clock.
//!
//! **Compaction.** The cleaner removes a tombstone or an abort marker only after the records that it
//! cancels. So the tiered log must never be more compacted later on than it is earlier, or those records
//! would come back. Hence a compacted file goes up together with the same replica's copy of all before it,
//! and nothing is added before a part that is more compacted than the writer's.
//!
//! The exception is a copy that another cluster's cleaner, or a deposed leader's, made for the sake of records that this
//! log never had. Then the writer puts back all that it has and the bucket lacks, newest first, so that each tombstone
//! is there before the records that it cancels.

use std::ops::Range;

use super::branch::Branch;
use super::compare::Findings;
use super::round::UploadSettings;
use super::runner::Garbage;
use super::{Inventory, Outline};
use crate::log::snapshot::{Key, Part, Snapshot, Span, covers, offset_set, overlap, overlaps};
use crate::storage::{Bounds, Mark, Orphan, RemoteLogSegmentMetadata as Segment};
use crate::{Error, ErrorKind};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct PlannedUpload {
    /// Its place among the inventory's files.
    pub(super) file: usize,
    /// Whether it is to be served in place of whatever else is tiered at its offsets.
    pub(super) compacted: bool,
}

#[derive(Debug, Default)]
pub(super) struct UploadPlan {
    /// To be stored first, with `bounds`: they tell readers of a fork, a new start or deleted records.
    pub(super) marks: Vec<Mark>,
    pub(super) bounds: Bounds,
    /// The files that bring records back, in order. They become visible first, from the last one down.
    pub(super) restored: Vec<PlannedUpload>,
    /// Those of one run become visible in order. The failure of one run does not stop the others.
    pub(super) runs: Vec<Vec<PlannedUpload>>,
    pub(super) already_tiered: usize,
    /// An error, with its offsets, for each file that is not safe to tier.
    pub(super) refused: Vec<Error>,
    pub(super) warnings: Vec<String>,
}

impl UploadPlan {
    pub(super) fn uploads(&self) -> impl Iterator<Item = PlannedUpload> {
        self.restored
            .iter()
            .chain(self.runs.iter().flatten())
            .copied()
    }

    /// The record to store once the log is tiered up to `end`.
    pub(super) fn reaching(&self, end: i64) -> Bounds {
        let mut bounds = self.bounds;
        bounds.next_offset = bounds.next_offset.max(end);
        bounds
    }
}

/// Damaged segments must serve nothing in the snapshot of `branch`.
pub(super) fn plan_upload(
    local: &Inventory,
    branch: &Branch,
    findings: &Findings,
    replace_compacted_since: Option<i64>,
) -> UploadPlan {
    let snapshot = &branch.snapshot;
    let layout = &*branch.snapshot.layout;
    let mut plan = UploadPlan::default();
    let is_current = branch.dead_from.is_none();
    plan.bounds = snapshot.bounds();
    if is_current && local.deleted_below > plan.bounds.deleted_below {
        let start = local.deleted_below;
        plan.bounds.deleted_below = start;
        plan.warnings.extend((start > layout.view.start).then(|| {
            format!("the broker has deleted the records below offset {start}, so the log now starts there")
        }));
    }
    let floor = layout.floor.max(plan.bounds.deleted_below);
    let belongs = floor..branch.dead_from.unwrap_or(i64::MAX);
    let sides = Sides::new(local, snapshot, findings, belongs);

    let is_ahead = replace_compacted_since.is_some() && findings.only_local.is_empty();
    let is_cleaner = |f: &Outline| is_ahead && findings.only_tiered.overlaps(&f.offsets);
    let is_new = |f: &&Outline| {
        is_current && f.is_sparse() && (sides.first_gap(f).is_some() || is_cleaner(f))
    };
    let is_safe = |file: &&Outline| sides.objection(file).is_none() && !sides.restores(file);
    let cleaned = local.files.iter().filter(is_new).rfind(is_safe);
    let restored_below = sides
        .foreign_below(local, findings, replace_compacted_since)
        .filter(|_| is_current);
    let cleaned_below = cleaned
        .map(|file| file.offsets.end)
        .max(restored_below)
        .unwrap_or(0);
    let mut in_order = Vec::new();
    for (index, file) in local.files.iter().enumerate() {
        let wanted = overlap(&file.offsets, &sides.belongs);
        let name = file.name();
        if wanted.is_empty() {
            continue;
        }
        let lacks = sides.first_gap(file).is_some();
        let restores = sides.restores(file);
        let is_cleaned = file.offsets.start < cleaned_below;
        let only_tiered = findings.only_tiered.overlaps(&wanted);
        let only_local = findings.only_local.overlaps(&wanted);
        let replaces = is_cleaned && (only_tiered || only_local);
        let upload = PlannedUpload {
            file: index,
            compacted: replaces || file.is_sparse(),
        };
        if replaces && only_local && restored_below.is_some() {
            plan.restored.push(upload);
        } else if replaces || (lacks && is_cleaned) {
            in_order.push(upload);
            plan.warnings.extend(only_tiered.then(|| format!(
                "{name} replaces tiered records that the broker has since compacted, since newer \
                 segments were compacted before they could be tiered"
            )));
        } else if !lacks {
            plan.already_tiered += 1;
            plan.warnings.extend(only_local.then(|| format!(
                "{name} has records that the bucket's copy lacks, which is kept: it was compacted; or, \
                 if it was tiered while this file was missing, repair it"
            )));
        } else if let Some(objection) = sides.objection(file).filter(|_| !restores) {
            let message = format!("{name} is left out: {objection}");
            let error = Error::new(ErrorKind::Conflict, message);
            plan.refused.push(error.with_offsets(wanted));
        } else if file.is_sparse() && !restores {
            // It waits for a writer that is not deposed.
        } else if wanted.end <= layout.reach {
            plan.runs.push(vec![upload]);
        } else {
            in_order.push(upload);
        }
    }
    plan.runs.extend((!in_order.is_empty()).then_some(in_order));

    // Where the log begins is recorded too, or the loss of its first segment would only shorten it.
    let starts = plan.uploads().map(|u| local.files[u.file].offsets.start);
    let offered = (local.offsets.end > 0).then_some(local.offsets.start);
    let first = starts.chain(layout.first.or(offered)).min();
    match first.filter(|_| layout.fixed_start.is_none()) {
        Some(0) => plan.bounds.start = 0,
        first => plan.marks.extend(first.map(Mark::First)),
    }
    // A segment with no notes may have been tiered after a hole, by a writer that left no mark.
    let filled = offset_set(plan.uploads().map(|u| local.files[u.file].offsets.clone()));
    let ends = (&snapshot.gaps() & &filled).into_iter().map(|gap| gap.end);
    let has_no_notes = |at: &i64| {
        snapshot
            .find(*at)
            .is_some_and(|s| s.segment.notes().is_none())
    };
    plan.marks
        .extend(ends.filter(has_no_notes).map(Mark::Break));
    plan
}

struct Sides<'a> {
    snapshot: &'a Snapshot,
    /// The offsets that may be added to the bucket.
    belongs: Range<i64>,
    /// The first tiered offset of which the writer has no copy.
    unseen_from: i64,
    /// Where the last part ends that may be more compacted in the bucket than at the writer.
    cleaner_until: i64,
}

impl<'a> Sides<'a> {
    fn new(
        local: &Inventory,
        snapshot: &'a Snapshot,
        findings: &Findings,
        belongs: Range<i64>,
    ) -> Self {
        let seen = &local.covered() | &local.vouched;
        let tiered = belongs.start..snapshot.offsets().end.max(belongs.start);
        let unseen = Vec::from_iter(seen.gaps(&tiered).flat_map(|gap| snapshot.spans(gap)));
        let is_later = |span: &&Span| span.offsets.start > local.offsets.start;
        let cleaned = unseen
            .iter()
            .filter(is_later)
            .rfind(|s| s.segment.is_compacted());
        let ends = cleaned
            .map(|span| &span.offsets)
            .into_iter()
            .chain(findings.only_local.last());
        Self {
            unseen_from: unseen.first().map_or(i64::MAX, |span| span.offsets.start),
            cleaner_until: ends.map(|offsets| offsets.end).max().unwrap_or(0),
            snapshot,
            belongs,
        }
    }

    /// If a cleaner of another log has removed some of the writer's records: where those that the bucket lacks end. The
    /// writer must be able to replace every compacted copy up to there. The bucket is its cluster's since `ours_since`.
    fn foreign_below(
        &self,
        local: &Inventory,
        findings: &Findings,
        ours_since: Option<i64>,
    ) -> Option<i64> {
        let end = findings.only_local.last()?.end;
        let reach = local.files.last()?.offsets.end.min(self.unseen_from);
        let ours_since = ours_since.max(self.snapshot.distrust_compacted_before())?;
        let mut spans = findings
            .only_local
            .iter()
            .flat_map(|o| self.snapshot.spans(o.clone()));
        let is_foreign = spans.any(|span| span.segment.event_timestamp() < ours_since);
        (is_foreign && reach >= self.cleaner_until).then_some(end)
    }

    /// The first offsets of `file` that the bucket should have, and lacks.
    fn first_gap(&self, file: &Outline) -> Option<Range<i64>> {
        let wanted = Some(overlap(&file.offsets, &self.belongs)).filter(|w| !w.is_empty())?;
        self.snapshot.layout.live.gaps(&wanted).next()
    }

    /// Whether `file` is exactly what a damaged segment had, so that putting it back changes nothing.
    fn restores(&self, file: &Outline) -> bool {
        let starts = file.offsets.start..file.offsets.start + 1;
        let mut damaged = self.snapshot.contents.damage().range(Key::within(starts));
        damaged.any(|(key, _)| key.id().is_copy_of(file.id(self.snapshot.history())))
    }

    /// Why tiering `file` could bring a record back.
    fn objection(&self, file: &Outline) -> Option<String> {
        let gap = self.first_gap(file)?;
        // A compacted file overrules what is tiered at its own offsets.
        let until = if file.is_sparse() {
            file.offsets.end
        } else {
            gap.start
        };
        if self.cleaner_until > until {
            return Some(
                "it may hold aborted or deleted records whose markers were compacted away in the bucket; \
                 tier a copy that is compacted at least as far, with the segments after it"
                    .to_owned(),
            );
        }
        // Whoever has accepted the loss of these offsets has accepted that of their tombstones.
        let is_accepted = covers(&self.snapshot.layout.accepted, &gap);
        (file.is_sparse() && self.unseen_from < file.offsets.start && !is_accepted).then(|| {
            format!(
                "it is compacted, so it may have lost the tombstones of records that the bucket has from \
                 offset {} on; tier it with the compacted segments before it, or accept the hole that it \
                 leaves and tier it again",
                self.unseen_from
            )
        })
    }
}

/// What is needless at the writer's offsets, in a `snapshot` that has the `uploaded` segments and no damaged ones.
pub(super) fn plan_cleanup(
    local: &Inventory,
    snapshot: &Snapshot,
    uploaded: &[Segment],
    settings: &UploadSettings,
) -> Garbage {
    let contents = &snapshot.contents;
    let live = &snapshot.layout.live;
    let offsets = &local.offsets;
    let is_own = |s: &&Segment| s.broker_id() == settings.broker_id.unwrap_or(-1);
    let redundant = snapshot.redundant(0..offsets.end).filter(is_own);
    let is_served = |offsets: Range<i64>| !offsets.is_empty() && covers(live, &offsets);
    let replaced = contents.damaged().filter(|s| is_served(snapshot.live(s)));
    let mut garbage = Garbage::default();
    garbage.segments.extend(redundant.chain(replaced).cloned());
    let is_due = |s: &Segment| settings.backup_clock.is_none() && overlaps(&s.offsets(), offsets);
    garbage.segments.retain(is_due);

    let restored = offset_set(uploaded.iter().map(Segment::offsets));
    for (key, damage) in contents.damage() {
        // Where it ended is not known, so nothing may be missing after it.
        if (damage.part, damage.error.kind()) == (Part::Manifest, ErrorKind::Corrupt)
            && (restored.contains(&key.start) || (settings.repair && offsets.contains(&key.start)))
            && covers(live, &(key.start..snapshot.offsets().end))
        {
            garbage.unreadable.push(*key);
        }
    }
    let is_outranked = |o: &&Orphan| contents.has_better_twin(Key::new(o.start_offset, o.id));
    garbage.orphans = Vec::from_iter(contents.orphans.iter().filter(is_outranked).cloned());
    // What has been put back must be missed if it is lost again.
    for &mark in &contents.marks {
        if let Mark::Accepted { epoch, start, end } = mark
            && restored.overlaps(&(start..end))
        {
            for Range { start, end } in restored.gaps(&(start..end)) {
                garbage.new_marks.push(Mark::Accepted { epoch, start, end });
            }
            garbage.marks.push(mark);
        }
    }
    garbage
}
