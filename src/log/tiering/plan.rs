//! What to upload and delete so that a bucket agrees with a folder. It is a function of the two
//! inventories and of how their content compared, and has no I/O.

use std::ops::Range;

use super::branch::Branch;
use super::compare::Content;
use super::inventory::Inventory;
use super::outline::Outline;
use crate::format::{EpochHistory, Uuid};
use crate::log::remote::timeline::{live_end, live_stretches};
use crate::log::{Extent, LogView};
use crate::storage::RemoteLogSegmentMetadata;
use crate::{Error, ErrorKind, Result};

/// The bucket's side.
#[derive(Debug)]
pub(super) struct Tiered {
    pub(super) view: LogView,
    /// The finished segments that reach into the folder's offsets, by start offset.
    pub(super) segments: Vec<RemoteLogSegmentMetadata>,
    /// Those of them that are damaged.
    pub(super) damaged: Vec<Uuid>,
}

/// A tiered segment that is damaged, and how.
pub(super) type Damage = (RemoteLogSegmentMetadata, Error);

/// The error for a segment that a listing shows without its data or its indexes.
pub(super) fn incomplete(segment: &RemoteLogSegmentMetadata) -> Error {
    Error::corrupt(format!("{segment} has lost its data or its indexes"))
}

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Settings {
    pub(super) broker_id: i32,
    pub(super) repair: bool,
    pub(super) compacted: bool,
}

/// The upload of one file if it needs one, and the deletes that may follow it.
#[derive(Debug, Default)]
pub(super) struct Step {
    pub(super) file: usize,
    pub(super) upload: bool,
    /// The segments that this file and the earlier ones supersede.
    pub(super) replaces: Vec<RemoteLogSegmentMetadata>,
}

#[derive(Debug, Default)]
pub(super) struct Plan {
    pub(super) steps: Vec<Step>,
    pub(super) already_tiered: usize,
    /// Offsets that were deleted from the folder before they were tiered.
    pub(super) lost: Option<Range<i64>>,
    pub(super) warnings: Vec<String>,
}

/// A folder and a bucket, side by side under one history.
pub(super) struct Sides<'a> {
    pub(super) folder: &'a Inventory,
    pub(super) bucket: &'a Tiered,
    pub(super) branch: Branch,
    settings: Settings,
    /// The offsets that the bucket has, except in segments to be repaired.
    covered: Vec<Range<i64>>,
}

impl<'a> Sides<'a> {
    pub(super) fn new(
        folder: &'a Inventory,
        bucket: &'a Tiered,
        settings: Settings,
    ) -> Result<Self> {
        let under = |branch: Branch| {
            let mut sides = Self {
                folder,
                bucket,
                branch,
                settings,
                covered: Vec::new(),
            };
            sides.covered = sides.stretches(|segment| !sides.repairs(segment));
            sides
        };
        let sides = under(Branch::of(folder, &bucket.view)?);
        let mut new = folder.files.iter().filter(|file| sides.lacks(file));
        Ok(match new.all(|file| file.agrees_with(sides.history())) {
            true => sides,
            false => under(sides.branch.by_folder(folder, &bucket.view)),
        })
    }

    pub(super) fn history(&self) -> &EpochHistory {
        &self.branch.history
    }

    /// The offset below which the broker's records were deleted on request, if that is to be followed.
    pub(super) fn deleted_below(&self) -> i64 {
        let ours = self
            .branch
            .dead_from
            .map_or(self.folder.deleted_below, |_| 0);
        ours.max(self.bucket.view.deleted_below)
    }

    /// Where the bucket's log starts, or will.
    pub(super) fn start(&self) -> i64 {
        let start = match self.bucket.view.high_watermark {
            0 => self.folder.start,
            _ => self.bucket.view.start,
        };
        start.max(self.deleted_below())
    }

    /// The offsets of `file` that belong in the bucket.
    fn wanted(&self, file: &Outline) -> Range<i64> {
        let end = self.branch.dead_from.unwrap_or(i64::MAX);
        file.offsets.start.max(self.start())..file.offsets.end.min(end)
    }

    fn stretches(&self, counts: impl Fn(&RemoteLogSegmentMetadata) -> bool) -> Vec<Range<i64>> {
        let segments = self.bucket.segments.iter().filter(|s| counts(s));
        live_stretches(&Extent::of(segments), self.history())
    }

    /// The offsets that `segment` has of the live log.
    fn live(&self, segment: &RemoteLogSegmentMetadata) -> Range<i64> {
        let start = segment.start_offset().max(self.start());
        start..live_end(segment, self.history(), start)
    }

    /// Whether `segment` is damaged, and is to be uploaded again from the folder.
    pub(super) fn repairs(&self, segment: &RemoteLogSegmentMetadata) -> bool {
        self.settings.repair && self.bucket.damaged.contains(&segment.id()) && {
            let (files, live) = (self.folder.files.iter(), self.live(segment));
            !live.is_empty() && contains(&joined(files.map(|file| self.wanted(file))), &live)
        }
    }

    fn lacks(&self, file: &Outline) -> bool {
        let wanted = self.wanted(file);
        !wanted.is_empty() && !contains(&self.covered, &wanted)
    }

    /// The segments that start where `file` does and have the same end offset and size.
    pub(super) fn twins(
        &self,
        file: &Outline,
    ) -> impl Iterator<Item = &'a RemoteLogSegmentMetadata> {
        let segments = &self.bucket.segments;
        let from = segments.partition_point(|s| s.start_offset() < file.offsets.start);
        let same_start = segments[from..]
            .iter()
            .take_while(|s| s.start_offset() == file.offsets.start);
        same_start.filter(|s| (s.offsets(), s.size()) == (file.offsets.clone(), file.size))
    }

    /// For each file that was read, the offsets at which the bucket has sound records to compare.
    pub(super) fn overlaps(&self) -> Vec<Vec<Range<i64>>> {
        self.overlaps_with(&self.stretches(|segment| !self.bucket.damaged.contains(&segment.id())))
    }

    /// For each file that was read, the offsets that it shares with each segment that is repaired.
    pub(super) fn repaired_overlaps(&self) -> Vec<Vec<Range<i64>>> {
        let repaired = self.bucket.segments.iter().filter(|s| self.repairs(s));
        self.overlaps_with(&Vec::from_iter(repaired.map(|s| self.live(s))))
    }

    /// Records below the folder's log start are compared too, since the folder may hold a different
    /// log.
    fn overlaps_with(&self, stretches: &[Range<i64>]) -> Vec<Vec<Range<i64>>> {
        let overlap = |file: &Outline| {
            let start = file.offsets.start.max(self.bucket.view.start);
            let end = self.wanted(file).end;
            let cut = |s: &Range<i64>| s.start.max(start)..s.end.min(end);
            let cuts = stretches.iter().map(cut);
            cuts.filter(|cut| !cut.is_empty()).collect()
        };
        self.folder.outlines().map(overlap).collect()
    }

    /// For a repair: the segments that were tiered while a file was missing from the folder. The bucket
    /// has nothing of that file, all of every other, and the folder shows no compaction.
    pub(super) fn tiered_without_a_file(&self, contents: &[Content]) -> Vec<Damage> {
        let clear = |content: &Content| matches!(content, Content::Same | Content::Absent);
        if !self.settings.repair || self.is_compacted() || !contents.iter().all(clear) {
            return Vec::new();
        }
        let files = self.folder.files.iter().zip(contents);
        let absent = Vec::from_iter(files.filter(|(_, content)| **content == Content::Absent));
        let short = |segment: &RemoteLogSegmentMetadata| {
            let live = self.live(segment);
            let (file, _) = absent.iter().find(|(f, _)| intersect(&f.offsets, &live))?;
            let message = format!("{segment} lacks the records of {}", file.name());
            Some((segment.clone(), Error::new(ErrorKind::Missing, message)))
        };
        let segments = self.bucket.segments.iter();
        let sound = segments.filter(|segment| !self.bucket.damaged.contains(&segment.id()));
        sound.filter_map(short).collect()
    }

    /// `contents` says how each file compared with its overlap.
    pub(super) fn plan(&self, contents: &[Content]) -> Result<Plan> {
        let files = &self.folder.files;
        let mut plan = Plan::default();
        self.note_what_is_left_out(&mut plan);
        // The cleaner removes a marker or a tombstone only after the records that it cancels. So
        // once a compacted file is tiered, all earlier files must be tiered compacted too, or those
        // records would reappear.
        let cleaned_to = files
            .iter()
            .rposition(|file| self.lacks(file) && file.is_sparse());
        let is_cleaned =
            |index: usize| contents[index].file_lacks_some() && Some(index) <= cleaned_to;
        let compacted = self.is_compacted();
        let is_due = |index: usize| {
            let file = files.get(index);
            file.is_some_and(|file| self.lacks(file) || (is_cleaned(index) && compacted))
        };
        // For the same reason, nothing is added before a part that only the bucket has cleaned.
        let stays_cleaned = |index: &usize| contents[*index].bucket_lacks_some() && !is_due(*index);
        let cleaned_in_bucket = (0..contents.len()).rfind(stays_cleaned);
        let mut own = Vec::new();
        for (index, (file, content)) in files.iter().zip(contents).enumerate() {
            if self.wanted(file).is_empty() {
                continue;
            }
            let (name, lacks, upload) = (file.name(), self.lacks(file), is_due(index));
            if !compacted && file.is_sparse() && (lacks || content.file_lacks_some()) {
                let (end, last) = (file.end, file.offsets.end - 1);
                let doubt = format!("{name} has no records from offset {end} to {last}");
                if (is_cleaned(index) && lacks) || self.repairs_more_than(file) {
                    return Err(missing_or_compacted(&doubt));
                }
                plan.warnings.push(match lacks {
                    true => format!("{doubt}, which is taken for compaction; or a file is missing"),
                    false => {
                        format!("{doubt}, as if a file were missing; the bucket keeps its own")
                    }
                });
            }
            if upload && Some(index) < cleaned_in_bucket && (lacks || content.bucket_lacks_some()) {
                let risk = format!(
                    "{name} may hold aborted or deleted records whose markers were compacted away \
                     in the bucket"
                );
                let advice = "tier a folder that is compacted at least as far as the bucket";
                if content.file_lacks_some() || self.repairs_within(&file.offsets).next().is_some()
                {
                    let message = format!("{risk}; nothing was changed; {advice}");
                    return Err(Error::new(ErrorKind::Conflict, message));
                }
                plan.warnings
                    .push(format!("{risk}, so it is left out; {advice}"));
                continue;
            }
            if upload && content.file_lacks_some() {
                plan.warnings.push(format!(
                    "{name} replaces tiered records that the broker has since compacted, since newer \
                     segments were compacted before they could be tiered"
                ));
            } else if !upload && content.bucket_lacks_some() {
                plan.warnings.push(format!(
                    "{name} has records that the bucket's copy lacks, which is kept: it was \
                     compacted; or, if it was tiered while this file was missing, repair it"
                ));
            }
            plan.already_tiered += usize::from(!upload);
            let id = file.id(self.history());
            let copies = self.twins(file).filter(|twin| twin.id().is_copy_of(id));
            let is_sound =
                |copy: &RemoteLogSegmentMetadata| !self.bucket.damaged.contains(&copy.id());
            let copy =
                copies.max_by_key(|copy| (is_sound(copy), copy.event_timestamp(), copy.id()));
            let age = match copy.filter(|_| !upload) {
                Some(copy) => (copy.event_timestamp(), copy.id()),
                None if upload => (i64::MAX, id),
                None => continue,
            };
            own.push((self.wanted(file), age));
            plan.steps.push(Step {
                file: index,
                upload,
                replaces: Vec::new(),
            });
        }
        self.find_replaced(&mut plan.steps, &own, contents);
        plan.steps
            .retain(|step| step.upload || !step.replaces.is_empty());
        Ok(plan)
    }

    /// Whether there is evidence of compaction. A file that just ends early is not evidence, since
    /// a missing file has the same effect.
    fn is_compacted(&self) -> bool {
        self.settings.compacted || self.folder.files.iter().any(|file| file.has_gaps)
    }

    /// The segments that are repaired, and have any of `offsets`.
    fn repairs_within(
        &self,
        offsets: &Range<i64>,
    ) -> impl Iterator<Item = &RemoteLogSegmentMetadata> {
        let segments = self.bucket.segments.iter();
        segments.filter(|segment| self.repairs(segment) && intersect(&segment.offsets(), offsets))
    }

    /// Whether `file` would replace a damaged segment that may have records after the file's last.
    fn repairs_more_than(&self, file: &Outline) -> bool {
        let tail = file.end..file.offsets.end;
        let is_twin = |segment| self.twins(file).any(|twin| twin == segment);
        !self.repairs_within(&tail).all(is_twin)
    }

    /// Gives each step the segments that it supersedes. `own` has, for each step, the offsets and
    /// the age of the folder's own copy. A segment is replaced only by later ones, so two writers
    /// cannot delete each other's.
    fn find_replaced(
        &self,
        steps: &mut [Step],
        own: &[(Range<i64>, (i64, Uuid))],
        contents: &[Content],
    ) {
        let covered = joined(own.iter().map(|(offsets, _)| offsets.clone()));
        for segment in &self.bucket.segments {
            let live = self.live(segment);
            if live.is_empty() || !contains(&covered, &live) {
                continue;
            }
            let first = own.partition_point(|(offsets, _)| offsets.end <= live.start);
            let last = own.partition_point(|(offsets, _)| offsets.end < live.end);
            let age = (segment.event_timestamp(), segment.id());
            let is_later = |(_, own): &(_, (i64, Uuid))| *own > age && own.1 != segment.id();
            let stale = |step: &Step| contents[step.file].file_lacks_some();
            // Otherwise it does no harm, and may be another writer's, or show what a dead branch had.
            let in_the_way = self.repairs(segment) || steps[first..=last].iter().any(stale);
            let redundant =
                live.end == segment.offsets().end && segment.broker_id() == self.settings.broker_id;
            if (in_the_way || redundant) && own[first..=last].iter().all(is_later) {
                steps[last].replaces.push(segment.clone());
            }
        }
    }

    fn note_what_is_left_out(&self, plan: &mut Plan) {
        let (folder, bucket, start) = (self.folder, &self.bucket.view, self.start());
        let mut warn = |warning: String| plan.warnings.push(warning);
        if self.deleted_below() > bucket.deleted_below.max(bucket.start) {
            warn(format!(
                "the broker has deleted the records below offset {}, so the log now starts there",
                self.deleted_below()
            ));
        } else if start > self.deleted_below()
            && folder.files.iter().any(|file| file.offsets.start < start)
        {
            warn(format!(
                "the log starts at offset {start}; what lies below that is left out, and can only be \
                 tiered under another prefix"
            ));
        }
        if let Some(fork) = self.branch.dead_from {
            if folder.files.iter().any(|file| file.end > fork.max(start)) {
                warn(format!(
                    "the bucket has a newer leader's log from offset {fork}; the folder's is left out"
                ));
            }
            return;
        }
        let begins = folder.history.start().unwrap_or(0);
        let tiered_as = bucket.history.epoch_at(begins);
        let tiered_as =
            tiered_as.filter(|_| bucket.start < begins && begins < bucket.high_watermark);
        if let Some(old) = tiered_as.filter(|old| Some(*old) < self.history().epoch_at(begins)) {
            warn(format!(
                "the log forked at or before offset {begins}, where the folder's history begins; what \
                 the bucket has of epoch {old} just below that may be a dead branch, and is still served"
            ));
        }
        let lost = bucket.high_watermark.max(start)..folder.start;
        if bucket.high_watermark > 0 && !lost.is_empty() {
            warn(format!(
                "offsets {} to {} left the folder before they were tiered, and are lost unless another \
                 replica's folder has them",
                lost.start,
                lost.end - 1
            ));
            plan.lost = Some(lost);
        }
    }
}

fn missing_or_compacted(doubt: &str) -> Error {
    let message = format!(
        "{doubt}, and the bucket has some; nothing else shows compaction, so a file may be missing; \
         nothing was changed; restore the file, or say that the topic is compacted"
    );
    Error::new(ErrorKind::Conflict, message)
}

fn intersect(one: &Range<i64>, other: &Range<i64>) -> bool {
    one.start.max(other.start) < one.end.min(other.end)
}

/// Ranges in order, merged where they meet.
fn joined(ranges: impl Iterator<Item = Range<i64>>) -> Vec<Range<i64>> {
    let mut stretches: Vec<Range<i64>> = Vec::new();
    for range in ranges.filter(|range| !range.is_empty()) {
        match stretches.last_mut() {
            Some(last) if last.end == range.start => last.end = range.end,
            _ => stretches.push(range),
        }
    }
    stretches
}

/// Whether one of `stretches`, which are in order, has all of `offsets`.
pub(super) fn contains(stretches: &[Range<i64>], offsets: &Range<i64>) -> bool {
    let from = &stretches[..stretches.partition_point(|s| s.start <= offsets.start)];
    from.last()
        .is_some_and(|stretch| stretch.end >= offsets.end)
}
