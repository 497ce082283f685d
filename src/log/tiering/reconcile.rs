//! One round of tiering: takes both inventories, compares what they share, plans, and records the result.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use super::branch::Recording;
use super::compare::{Content, compare};
use super::inventory::{FolderState, Inventory, Outlines, Scope};
use super::outline::{Outline, Stamp};
use super::plan::{Damage, Sides, Step, Tiered, contains, incomplete};
use super::run::Run;
use super::{Tiering, UploadReport};
use crate::log::catalog::Depth;
use crate::log::remote::timeline::live_stretches;
use crate::log::survey::is_problem;
use crate::log::{PartitionFolder, Verification};
use crate::storage::{Bounds, RemoteLogSegmentMetadata, SegmentState};
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

/// Results that are reused between rounds while a folder is followed.
#[derive(Default)]
pub(super) struct Cache {
    outlines: Outlines,
    /// By a file's content.
    compared: HashMap<(u64, u64), Comparison>,
}

/// The overlap that a file was compared over, and the result.
type Comparison = (Vec<Range<i64>>, Content);

/// A folder's state at the start of a round, for detecting changes.
pub(super) struct Baseline {
    folder: PartitionFolder,
    state: FolderState,
    stamps: Vec<Option<Stamp>>,
}

impl Baseline {
    pub(super) async fn begin(folder: &PartitionFolder, state: &FolderState) -> Result<Self> {
        let (folder, state) = (folder.clone(), state.clone());
        let take = move || {
            Ok(Self {
                stamps: state.stamps(&folder),
                folder,
                state,
            })
        };
        blocking(take).await
    }

    /// Whether a closed file has changed since.
    pub(super) async fn is_stale(&self) -> Result<bool> {
        Ok(Self::begin(&self.folder, &self.state).await?.stamps != self.stamps)
    }
}

impl Tiering {
    /// Fails as [`NotReady`](ErrorKind::NotReady), and changes nothing, if the folder has changed while
    /// it was read.
    pub(super) async fn reconcile(
        &self,
        baseline: &Baseline,
        cache: &mut Cache,
        report: &mut UploadReport,
    ) -> Result<()> {
        let Baseline { folder, state, .. } = baseline;
        let catalog = &self.log.timeline.catalog;
        catalog.refresh(Depth::Newest).await?;
        // Offsets are reported lost only after a full listing.
        let tiered_end = self.bucket_view().await?.high_watermark;
        if state
            .listing
            .bases
            .first()
            .is_some_and(|first| (1..*first).contains(&tiered_end))
        {
            catalog.refresh(Depth::Whole).await?;
        }
        let mut inventory = self.take_inventory(folder, state, cache).await?;
        if baseline.is_stale().await? {
            let message = format!(
                "{} keeps changing while it is read",
                folder.path().display()
            );
            return Err(Error::new(ErrorKind::NotReady, message));
        }
        let mut damage = self.find_damage(&inventory).await?;
        let (bucket, contents) = loop {
            let bucket = self.take_tiered(inventory.start, &damage).await?;
            let sides = Sides::new(&inventory, &bucket, self.settings)?;
            match self.compare_all(&sides, cache).await {
                Ok(contents) => match sides.tiered_without_a_file(&contents) {
                    short if short.is_empty() => break (bucket, contents),
                    short => damage.extend(short),
                },
                // The comparison has found damage that no listing shows, or a change.
                Err(error)
                    if is_problem(&error) && damage.iter().all(|d| d.1.kind() != error.kind()) =>
                {
                    let found = self.check(bucket.segments).await?;
                    if found.len() <= damage.len() {
                        return Err(error);
                    }
                    damage = found;
                }
                Err(error) => return Err(error),
            }
        };
        let folder_damage = inventory.damage.take();
        let sides = Sides::new(&inventory, &bucket, self.settings)?;
        let plan = sides.plan(&contents)?;

        report.already_tiered = plan.already_tiered.saturating_sub(report.uploaded.len());
        report.active_left_out = inventory.active_left_out;
        report.uncommitted_from = inventory.uncommitted_from;
        report.lost.extend(plan.lost);
        for warning in inventory.warnings.iter().chain(&plan.warnings) {
            report.warn(warning.clone());
        }
        self.apply(&sides, &plan.steps, report).await?;
        damage.retain(|(segment, _)| !sides.repairs(segment));
        report.damaged = damage.into_iter().map(|(_, error)| error).collect();
        if self.settings.repair && !self.dry_run {
            let unrepaired = catalog.repair_records(sides.history()).await?;
            report.damaged.extend(unrepaired);
        }
        self.settle_unreadable(&sides, report).await?;
        for error in report.damaged.clone() {
            report.warn(format!("the bucket is damaged: {error}"));
        }
        folder_damage.map_or(Ok(()), Err)
    }

    async fn take_inventory(
        &self,
        folder: &PartitionFolder,
        state: &FolderState,
        cache: &mut Cache,
    ) -> Result<Inventory> {
        let (view, shape) = (
            self.bucket_view().await?,
            self.log.timeline.catalog.shape(i64::MAX).await?,
        );
        let (live, start) = (live_stretches(&shape.extent, &view.history), view.start);
        let scope = Scope {
            include_active: self.include_active,
            follow_deletes: self.follow_deletes,
            tiered_start: view.start,
            tiered_end: view.high_watermark,
            is_tiered: move |offsets: &Range<i64>| offsets.end <= start || contains(&live, offsets),
        };
        let (folder, state, mut known) = (
            folder.clone(),
            state.clone(),
            std::mem::take(&mut cache.outlines),
        );
        let take = move || Ok((Inventory::take(&folder, &state, &scope, &mut known), known));
        let inventory;
        (inventory, cache.outlines) = blocking(take).await?;
        inventory
    }

    async fn take_tiered(&self, from: i64, damage: &[Damage]) -> Result<Tiered> {
        let view = self.bucket_view().await?;
        let mut segments = self.finished_segments(view.start).await?;
        segments.retain(|segment| segment.end_offset() >= from);
        let damaged = damage.iter().map(|(segment, _)| segment.id()).collect();
        Ok(Tiered {
            view,
            segments,
            damaged,
        })
    }

    async fn finished_segments(&self, from: i64) -> Result<Vec<RemoteLogSegmentMetadata>> {
        let mut segments = self.log.segments().await?;
        segments.retain(|s| s.state() == SegmentState::CopyFinished && s.end_offset() >= from);
        Ok(segments)
    }

    /// Finds the damage that a listing shows. A repair also checks every segment that the folder
    /// could restore.
    async fn find_damage(&self, folder: &Inventory) -> Result<Vec<Damage>> {
        let catalog = &self.log.timeline.catalog;
        if self.settings.repair {
            catalog.refresh(Depth::Whole).await?;
        }
        let end = folder
            .outlines()
            .last()
            .map_or(folder.start, |file| file.offsets.end);
        let mut suspects = self
            .finished_segments(self.bucket_view().await?.start)
            .await?;
        suspects.retain(|segment| {
            let in_folder = segment.end_offset() >= folder.start && segment.start_offset() < end;
            catalog.is_incomplete(segment) || (self.settings.repair && in_folder)
        });
        self.check(suspects).await
    }

    /// Reads and verifies `segments`. One that someone else has deleted meanwhile is not damaged,
    /// and one that this version cannot decode may be sound.
    async fn check(&self, segments: Vec<RemoteLogSegmentMetadata>) -> Result<Vec<Damage>> {
        let (storage, mut damage) = (&*self.log.timeline.storage, Vec::new());
        segments.iter().for_each(|segment| storage.forget(segment));
        let all = Arc::new(segments);
        for segment in all.iter() {
            match Verification::default()
                .check(storage, segment, all.clone(), |_| {})
                .await
            {
                Err(error)
                    if matches!(
                        error.kind(),
                        ErrorKind::Unsupported | ErrorKind::LimitExceeded
                    ) => {}
                // A writer with only the public key cannot read the segment, so it relies on the
                // listing.
                Err(error)
                    if error.is_missing_key()
                        && self.log.timeline.catalog.is_incomplete(segment) =>
                {
                    damage.push((segment.clone(), incomplete(segment)));
                }
                Err(error) if is_problem(&error) => damage.push((segment.clone(), error)),
                outcome => outcome?,
            }
        }
        if !damage.is_empty() {
            self.log.timeline.catalog.refresh(Depth::Whole).await?;
            let kept = self
                .finished_segments(self.bucket_view().await?.start)
                .await?;
            damage.retain(|(segment, _)| kept.iter().any(|kept| kept.id() == segment.id()));
        }
        Ok(damage)
    }

    async fn compare_all(&self, sides: &Sides<'_>, cache: &mut Cache) -> Result<Vec<Content>> {
        let (log, mut contents) = (self.log.under(sides.history()), Vec::new());
        let mut compared = std::mem::take(&mut cache.compared);
        for (file, overlap) in sides.folder.outlines().zip(sides.overlaps()) {
            let content = match compared.remove(&file.content()) {
                Some((over, content)) if over == overlap => content,
                _ if overlap.is_empty() || has_copy(sides, file).await? => {
                    contents.push(Content::Same);
                    continue;
                }
                _ => compare(&log, file, &overlap).await?,
            };
            cache.compared.insert(file.content(), (overlap, content));
            contents.push(content);
        }
        // What is left of a damaged segment still shows whether the folder holds the same log.
        for (file, overlap) in sides.folder.outlines().zip(sides.repaired_overlaps()) {
            for offsets in overlap {
                match compare(&log, file, &[offsets]).await {
                    Err(error) if !is_problem(&error) => return Err(error),
                    _ => {}
                }
            }
        }
        Ok(contents)
    }

    /// Runs the uploads. One partition record is written before them if readers need it first, and
    /// one after them with the offset reached.
    async fn apply(
        &self,
        sides: &Sides<'_>,
        steps: &[Step],
        report: &mut UploadReport,
    ) -> Result<()> {
        let (catalog, bucket) = (&self.log.timeline.catalog, &sides.bucket.view);
        let recording = Recording {
            bucket,
            history: sides.history(),
        };
        let is_live = sides.branch.dead_from.is_none();
        let dead = recording.dead();
        if is_live && !dead.is_empty() && recording.overruling_epoch().is_some() {
            let (first, last) = (dead.start, dead.end - 1);
            report.warn(format!(
                "the log has forked: what the bucket has at offsets {first} to {last} is a dead branch, \
                 and is no longer served"
            ));
        }
        let mut bounds = Bounds {
            start: sides.start(),
            deleted_below: sides.deleted_below(),
            ..Bounds::default()
        };
        let records = is_live && !self.dry_run;
        let reaches_below =
            |step: &Step| sides.folder.files[step.file].offsets.start < bounds.start;
        let forks = recording.overruling_epoch().is_some();
        if records
            && (forks
                || bounds.deleted_below > bucket.deleted_below
                || steps.iter().any(reaches_below))
        {
            self.record(&recording, bounds).await?;
        }

        // Without a record, a history that begins late is the only way to say where the log starts.
        let history = match catalog.keeps_records() {
            true => sides.history().clone(),
            false => sides.history().slice(bounds.deleted_below..i64::MAX),
        };
        let run = Run {
            tiering: self,
            sides,
            history,
        };
        let before = report.uploaded.len();
        let outcome = run.execute(steps, report).await;
        let uploaded = report.uploaded[before..].iter().map(|s| s.offsets().end);
        bounds.next_offset = uploaded.fold(sides.folder.start, i64::max);
        if records && bounds.next_offset.max(bucket.high_watermark) > 0 {
            let recorded = self.record(&recording, bounds).await;
            return outcome.and(recorded);
        }
        outcome
    }

    /// Reports the manifests that cannot be read. A repair deletes those whose offsets the folder
    /// has restored.
    async fn settle_unreadable(&self, sides: &Sides<'_>, report: &mut UploadReport) -> Result<()> {
        let catalog = &self.log.timeline.catalog;
        let holes = match self.settings.repair && !self.dry_run {
            true => Some(self.log.timeline.holes(&self.bucket_view().await?).await?),
            false => None,
        };
        let unreadable = catalog.shape(i64::MAX).await?.unreadable.clone();
        for segment in unreadable {
            let start = segment.start_offset;
            let in_folder = sides
                .folder
                .files
                .iter()
                .any(|file| file.offsets.contains(&start));
            let replaced = in_folder
                && segment.error.kind() == ErrorKind::Corrupt
                && holes
                    .as_ref()
                    .is_some_and(|holes| holes.iter().all(|h| h.kind() == ErrorKind::Missing));
            match replaced {
                true => catalog.delete_unreadable(&segment).await?,
                false if self.dry_run && in_folder => {}
                false => report.damaged.push(segment.error),
            }
        }
        Ok(())
    }
}

/// Whether the bucket has a segment whose id is a digest of `file`.
async fn has_copy(sides: &Sides<'_>, file: &Outline) -> Result<bool> {
    let ids: Vec<_> = sides
        .twins(file)
        .map(RemoteLogSegmentMetadata::id)
        .collect();
    let digest = file.id(sides.history());
    if ids.is_empty() || ids.iter().any(|id| id.is_copy_of(digest)) {
        return Ok(!ids.is_empty());
    }
    let (file, history) = (file.clone(), sides.history().clone());
    Ok(ids.contains(&blocking(move || file.id_by_last_batch(&history)).await?))
}
