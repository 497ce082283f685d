//! One round of an upload, the same for every writer: branch, compare, plan, run and report.

use std::sync::Arc;

use super::branch::Branch;
use super::compare::{Compared, Findings, compare};
use super::plan::{UploadPlan, plan_cleanup, plan_upload};
use super::runner::Runner;
use super::upload::{Carried, Uploader};
use super::{Inventory, Outlines, UploadReport};
use crate::Result;
use crate::log::{Depth, RemoteLog, Snapshot};

#[derive(Clone, Default)]
pub(super) struct UploadSettings {
    pub(super) broker_id: Option<i32>,
    pub(super) repair: bool,
    pub(super) dry_run: bool,
    /// A backup keeps the segments that it replaces, and dates its own by the clock of its cuts.
    pub(super) backup_clock: Option<Arc<dyn Fn() -> i64 + Send + Sync>>,
    /// If set, tiered segments are replaced whenever the cleaner rewrites them. Those from before this time are another
    /// cluster's.
    pub(super) replace_compacted_since: Option<i64>,
    pub(super) progress: Option<Arc<dyn Fn(u64, u64) + Send + Sync>>,
}

/// Results that are reused from one round to the next.
#[derive(Default)]
pub(super) struct RoundCache {
    pub(super) outlines: Outlines,
    pub(super) compared: Compared,
    carried: Carried,
}

pub(super) struct Round {
    pub(super) log: RemoteLog,
    pub(super) settings: UploadSettings,
    pub(super) cache: RoundCache,
    /// It has what was done, even after a failure.
    pub(super) report: UploadReport,
}

impl Round {
    /// Returns the bucket afterwards.
    pub(super) async fn run(&mut self, local: &Inventory, stored: &Snapshot) -> Result<Branch> {
        let log = &self.log.clone();
        let mut branch = Branch::of(local, stored)?;
        // What is missing is concluded from a whole listing.
        let is_behind = branch.snapshot.offsets().end < local.offsets.start;
        if is_behind || !branch.snapshot.holes().is_empty() {
            branch = Branch::of(local, &log.fresh_snapshot(Depth::WHOLE).await?)?;
        }
        let runner = Runner::new(log, &branch);
        match runner.check_broker(self.settings.broker_id) {
            Err(error) if self.settings.dry_run => self.report.warn([error.to_string()]),
            checked => checked?,
        }
        runner.check_owner(local.cluster_id.clone()).await?;
        let compared = &mut self.cache.compared;
        let findings = compare(log, local, &branch, self.settings.repair, compared).await?;
        branch.snapshot = branch.snapshot.without_damaged(&findings.damage);
        let plan = plan_upload(
            local,
            &branch,
            &findings,
            self.settings.replace_compacted_since,
        );
        self.report.note_plan(local, &branch, &plan);

        branch.snapshot = self.carry_out(local, &branch, &findings, &plan).await?;
        let mut after = branch.live_snapshot();
        // Another writer may have been at work during the listing, or have taken the lead.
        if !self.settings.dry_run && !after.holes().is_empty() {
            branch = Branch::of(local, &log.fresh_snapshot(Depth::WHOLE).await?)?;
            branch.snapshot = branch.snapshot.without_damaged(&findings.damage);
            after = branch.live_snapshot();
        }
        self.report.note_losses(local, &plan, &after);
        Ok(branch)
    }

    async fn carry_out(
        &mut self,
        local: &Inventory,
        branch: &Branch,
        findings: &Findings,
        plan: &UploadPlan,
    ) -> Result<Snapshot> {
        let log = self.log.under(branch.snapshot.history());
        let settings = &self.settings;
        let runner = Runner::new(&log, branch);
        let uploader = Uploader::new(&runner, local, settings);
        let mut new = Vec::new();
        let mut outcome = Ok(());
        let after = if settings.dry_run {
            for upload in plan.uploads() {
                new.push(uploader.describe(upload, 0).build()?);
            }
            self.report.uploaded.extend(new.clone());
            let recorded = branch.snapshot.recorded(plan.reaching(local.offsets.end));
            recorded.changed(|contents| new.iter().for_each(|s| contents.insert(s.clone())))
        } else {
            outcome = uploader.run(plan, &mut self.cache.carried, &mut new).await;
            self.report.uploaded.extend(new.clone());
            if let Some(error) = outcome.clone().err().filter(|error| error.is_retryable()) {
                return Err(error);
            }
            let stored = log.snapshot(i64::MAX).await?;
            stored.without_damaged(&findings.damage)
        };
        if branch.dead_from.is_none() {
            let garbage = plan_cleanup(local, &after, &new, settings);
            if !settings.dry_run {
                outcome = outcome.and(runner.clean_up(&garbage).await);
                let mut records = branch.snapshot.contents.records().iter();
                if settings.repair || records.any(|record| record.history.is_err()) {
                    outcome = outcome.and(runner.repair_bookkeeping().await);
                }
            }
            outcome.clone()?;
            self.report.replaced.extend(garbage.segments);
        }
        outcome.map(|()| after)
    }
}
