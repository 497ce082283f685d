//! One round of an upload, the same for every writer: branch, compare, plan, run and report.

use std::ops::Range;
use std::sync::Arc;

use super::branch::Branch;
use super::compare::{Compared, Findings, compare};
use super::plan::{Plan, plan_cleanup, plan_upload};
use super::runner::Runner;
use super::upload::{Carried, Uploader};
use super::{Inventory, Outlines};
use crate::log::RemoteLog;
use crate::log::catalog::Depth;
use crate::log::snapshot::{Damage, Key, Part, Snapshot, overlap};
use crate::log::source::hole;
use crate::storage::{Bounds, RemoteLogSegmentMetadata};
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
    /// The holes in the log that no segment has, and that have not been [accepted](RemoteLog::accept_hole).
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

    pub(super) fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        for warning in warnings {
            if !self.warnings.contains(&warning) {
                self.warnings.push(warning);
            }
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct Settings {
    pub(super) broker_id: Option<i32>,
    pub(super) repair: bool,
    pub(super) dry_run: bool,
    pub(super) progress: Option<Arc<dyn Fn(u64, u64) + Send + Sync>>,
}

/// Results that are reused from one round to the next.
#[derive(Default)]
pub(super) struct Cache {
    pub(super) outlines: Outlines,
    pub(super) compared: Compared,
    carried: Carried,
}

pub(super) struct Round<'a> {
    pub(super) log: &'a RemoteLog,
    pub(super) settings: &'a Settings,
    pub(super) local: &'a Inventory,
}

impl Round<'_> {
    /// Returns the bucket afterwards. What was done is in `report` even if it fails.
    pub(super) async fn run(
        &self,
        mut stored: Snapshot,
        cache: &mut Cache,
        report: &mut UploadReport,
    ) -> Result<Branch> {
        let Self {
            log,
            settings,
            local,
        } = *self;
        let mut branch = Branch::of(local, &stored)?;
        // What is missing is concluded from a whole listing.
        if !branch.snapshot.holes().is_empty()
            || branch.snapshot.offsets().end < local.offsets.start
        {
            stored = log.fresh_snapshot(Depth::WHOLE).await?;
            branch = Branch::of(local, &stored)?;
        }
        let guard = Runner::new(log, &branch, settings.broker_id);
        match &guard {
            Ok(runner) => {
                runner
                    .check_owner(local.cluster_id.as_deref(), false)
                    .await?
            }
            Err(error) if settings.dry_run => report.warn([error.to_string()]),
            Err(error) => return Err(error.clone()),
        }
        let findings = compare(log, local, &branch, settings.repair, &mut cache.compared).await?;
        branch.snapshot = without_damage(branch.snapshot, &findings);
        let plan = plan_upload(local, &branch, &findings);
        report.already_tiered = plan.already_tiered.saturating_sub(report.uploaded.len());
        report.active_left_out = local.active_left_out;
        report.uncommitted_from = local.uncommitted_from;
        report.warn([&local.warnings[..], &branch.warnings, &plan.warnings].concat());

        let runner = Runner::unguarded(log, &branch);
        let uploader = Uploader {
            log: log.under(branch.snapshot.history()),
            runner: &runner,
            snapshot: &branch.snapshot,
            local,
            broker_id: settings.broker_id.unwrap_or(-1),
        };
        let before = report.uploaded.len();
        let (after, outcome) = if settings.dry_run {
            for upload in plan.runs.iter().flatten() {
                report.uploaded.push(uploader.describe(*upload, 0).build()?);
            }
            let new = report.uploaded[before..].iter().cloned();
            (
                branch
                    .snapshot
                    .changed(|contents| new.for_each(|s| contents.insert(s))),
                Ok(()),
            )
        } else {
            let outcome = self
                .apply(&plan, &uploader, &mut cache.carried, &mut report.uploaded)
                .await;
            if outcome.as_ref().is_err_and(Error::is_retryable) {
                return outcome.map(|()| branch.clone());
            }
            (
                without_damage(uploader.log.snapshot(i64::MAX).await?, &findings),
                outcome,
            )
        };

        let uploaded = &report.uploaded[before..];
        let garbage = plan_cleanup(
            &after,
            local.offsets.clone(),
            uploaded,
            uploader.broker_id,
            settings.repair,
        );
        let replaced = if settings.dry_run {
            Ok(garbage.segments)
        } else {
            runner.clean_up(&garbage).await
        };
        report.replaced.extend(outcome.and(replaced)?);
        branch.snapshot = after;
        self.report_losses(&branch, &stored, &plan, report);
        Ok(branch)
    }

    async fn apply(
        &self,
        plan: &Plan,
        uploader: &Uploader<'_>,
        carried: &mut Carried,
        uploaded: &mut Vec<RemoteLogSegmentMetadata>,
    ) -> Result<()> {
        let (runner, local) = (uploader.runner, self.local);
        if !plan.runs.is_empty() {
            runner
                .check_owner(local.cluster_id.as_deref(), true)
                .await?;
        }
        if let Some(mark) = plan.mark {
            runner.mark(mark).await?;
        }
        runner.record(plan.bounds).await?;
        let total = plan
            .runs
            .iter()
            .flatten()
            .map(|upload| local.files[upload.file].size)
            .sum();
        let (mut sent, mut outcome, mut reached) = (0, Ok(()), local.offsets.start);
        let progress = |sent| {
            self.settings
                .progress
                .iter()
                .for_each(|progress| progress(sent, total))
        };
        progress(sent);
        for run in &plan.runs {
            let done = |segment: RemoteLogSegmentMetadata| {
                (sent, reached) = (sent + segment.size(), reached.max(segment.offsets().end));
                progress(sent);
                uploaded.push(segment);
            };
            match uploader.run(run, carried, done).await {
                Err(error) if error.is_retryable() => return Err(error),
                ran => outcome = outcome.and(ran),
            }
        }
        // Offsets that could not be tiered count too, so that they are a hole and not the log's end.
        let end = if outcome.is_ok() {
            local.offsets.end
        } else {
            reached
        };
        let recorded = runner
            .record(Bounds {
                next_offset: end.max(plan.bounds.next_offset),
                ..plan.bounds
            })
            .await;
        outcome.and(recorded)
    }

    fn report_losses(
        &self,
        after: &Branch,
        stored: &Snapshot,
        plan: &Plan,
        report: &mut UploadReport,
    ) {
        let mut snapshot = after.snapshot.clone();
        if after.dead_from.is_some() {
            snapshot = snapshot.under(stored.history());
        } else if self.settings.dry_run {
            snapshot = snapshot.recorded(Bounds {
                next_offset: self.local.offsets.end.max(plan.bounds.next_offset),
                ..plan.bounds
            });
        }
        let holes = snapshot.holes();
        report.damaged.clear();
        for error in self.local.unread.iter().chain(&plan.refused) {
            let offsets = error.offsets().unwrap_or_default();
            // The active segment has no last offset.
            if offsets.end == i64::MAX
                || holes
                    .iter()
                    .any(|hole| !overlap(&hole.offsets, &offsets).is_empty())
            {
                report.damaged.push(error.clone());
            } else if snapshot.has(offsets) {
                report.warn([format!(
                    "{error}; the bucket has those offsets, and keeps its own"
                )]);
            }
        }
        let (damaged, lost): (Vec<_>, Vec<_>) = holes.into_iter().partition(|hole| hole.is_damage);
        report
            .damaged
            .extend(damaged.into_iter().map(|hole| hole.error));
        report.lost = lost.into_iter().map(|hole| hole.offsets).collect();
    }
}

/// To a writer, a segment with any damage serves nothing, so that it is tiered again.
fn without_damage(snapshot: Snapshot, findings: &Findings) -> Snapshot {
    let listed = snapshot
        .contents
        .damage()
        .iter()
        .filter(|(_, damage)| damage.part == Part::Indexes);
    let listed = listed.map(|(key, damage)| {
        (
            *key,
            Damage {
                part: Part::Data,
                error: damage.error.clone(),
            },
        )
    });
    let damage: Vec<(Key, Damage)> = listed.chain(findings.damage.clone()).collect();
    if damage.is_empty() {
        return snapshot;
    }
    snapshot.changed(|contents| {
        damage
            .into_iter()
            .for_each(|(key, damage)| contents.set_damage(key, Some(damage)))
    })
}
