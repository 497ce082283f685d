//! Every change to a partition in the bucket takes one path.
//!
//! ```text
//! a Kafka folder ─┐
//! ClosedSegment ──┼─ Inventory ─┐          ┌─ compare ─ plan_upload ─┐
//! upload_segment ─┘             ├─ Branch ─┤                         ├─ Runner
//! one listing ─────── Snapshot ─┘          └─────────── plan_expiry ─┘
//! ```
//!
//! [`branch`] has the rules for forks, [`plan`] those for compaction, holes and repair, and [`expiry`] those for
//! retention. None of them has I/O, and nothing is written before they have succeeded. The [`runner`] fences both
//! plans. This file has the entry points, which only make an inventory.

mod branch;
mod broker;
mod closed;
mod compare;
mod expiry;
mod folder;
mod inventory;
mod losses;
mod outline;
mod plan;
mod report;
mod retention;
mod round;
mod runner;
mod scan;
#[cfg(test)]
mod tests;
mod upload;

use std::collections::HashMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use self::branch::Branch;
pub(crate) use self::broker::BrokerLog;
pub use self::closed::ClosedSegment;
use self::closed::KnownSegments;
pub(super) use self::inventory::Inventory;
pub(crate) use self::losses::delete_orphans;
pub(super) use self::outline::{FileVersion, Outline, Outliner, Outlines};
pub use self::report::UploadReport;
pub(crate) use self::retention::Hold;
pub use self::retention::{Cursors, Expired, Retention, RetentionPolicy};
use self::round::{Round, RoundCache, UploadSettings};
pub(crate) use self::runner::is_encrypted;
use super::kafka::{FolderState, UploadScope};
use super::{Depth, PartitionFolder, RemoteLog, Snapshot};
use crate::format::EpochHistory;
use crate::storage::RemoteLogSegmentMetadata;
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

/// Uploads what a partition folder or a host has, and a [`RemoteLog`] lacks. It never writes to a folder,
/// which a broker may be using.
///
/// Keep it from one upload to the next: it remembers the files that it has read, and
/// [`has_news`](Self::has_news) says when another upload of a folder is due.
#[derive(Clone)]
#[must_use]
pub struct Tiering {
    log: RemoteLog,
    scope: UploadScope,
    settings: UploadSettings,
    memory: Arc<Mutex<Memory>>,
}

#[derive(Default)]
struct Memory {
    /// By folder. Closed segments have none.
    caches: HashMap<Option<PathBuf>, RoundCache>,
    /// Each folder as it was when it was last tiered.
    tiered: HashMap<PathBuf, FolderState>,
    given: KnownSegments,
}

impl Tiering {
    /// Uploads to `log`, through its storage and its catalog.
    pub fn new(log: &RemoteLog) -> Self {
        Self {
            log: log.clone(),
            scope: UploadScope::default(),
            settings: UploadSettings::default(),
            memory: Arc::default(),
        }
    }

    /// Whether to upload the active segment too, as far as it has whole batches below the high
    /// watermark. The default is not to. A longer copy replaces a shorter one.
    pub fn include_active(mut self, include: bool) -> Self {
        self.scope.include_active = include;
        self
    }

    /// The broker id to record. The default is -1, which stands for none. With one, writers that have none
    /// leave the partition alone, as they do Kafka's.
    pub fn broker_id(mut self, id: i32) -> Self {
        self.settings.broker_id = Some(id).filter(|id| *id != -1);
        self
    }

    /// Whether to report what would be done, and write nothing.
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.settings.dry_run = dry_run;
        self
    }

    /// Whether to read back all that is tiered of the files' offsets, to find damage. Without that, a segment
    /// is put back only if a listing or a comparison shows that it is damaged.
    pub fn repair(mut self, repair: bool) -> Self {
        self.settings.repair = repair;
        self
    }

    /// Says that the log is compacted, so that a file may end before its offsets do.
    pub fn compacted(mut self, compacted: bool) -> Self {
        self.scope.compacted = compacted;
        self
    }

    /// Whether a row in the broker's `log-start-offset-checkpoint` raises the start of the tiered log.
    ///
    /// By default it does if `DeleteRecords` must have written it: the offset is inside a batch, or inside a file of a
    /// cluster that has one broker. Retention writes rows too, on a follower or for a tiered topic, and must not cut the
    /// bucket. So any other row gives a warning.
    pub fn follow_deletes(mut self, follow: bool) -> Self {
        self.scope.follow_deletes = Some(follow);
        self
    }

    /// Is called at the start and after each segment, with the bytes uploaded and the bytes to upload.
    pub fn on_progress(mut self, progress: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        self.settings.progress = Some(Arc::new(progress));
        self
    }

    /// For a backup, which has the files below `tiered_below` already. It deletes no segment, and records no log start.
    pub(crate) fn for_backup(
        mut self,
        tiered_below: i64,
        replace_compacted_since: Option<i64>,
        clock: impl Fn() -> i64 + Send + Sync + 'static,
    ) -> Self {
        self.scope.tiered_below = tiered_below;
        self.settings.replace_compacted_since = replace_compacted_since;
        self.settings.backup_clock = Some(Arc::new(clock));
        self.follow_deletes(false)
    }

    /// Tiers `folder`, up to its high watermark. If it is interrupted, a second call finishes the job
    /// with no duplicates.
    ///
    /// # Errors
    ///
    /// Once all that can be tiered has been, the first of the [problems](UploadReport::problems): a hole is
    /// [`Missing`](ErrorKind::Missing), and a damaged file [`Corrupt`](ErrorKind::Corrupt). With nothing changed,
    /// [`Conflict`](ErrorKind::Conflict) if the bucket has another log under this name or a broker tiered it, and
    /// [`NotReady`](ErrorKind::NotReady) until the folder's broker has checkpointed a high watermark for it.
    pub async fn upload(&self, folder: &PartitionFolder) -> Result<UploadReport> {
        let report = self.upload_with_report(folder).await?;
        report
            .clone()
            .check()
            .inspect_err(|_| self.log_warnings(&report))
    }

    /// As [`upload`](Self::upload), but losses and damage are only in the report.
    #[tracing::instrument(name = "upload", level = "debug", skip_all, fields(partition = %folder.partition()))]
    pub async fn upload_with_report(&self, folder: &PartitionFolder) -> Result<UploadReport> {
        let path = folder.path().to_owned();
        let log = self.log.partition();
        if folder.partition() != log {
            let message = format!("it is no folder of {log} with topic id {}", log.topic_id());
            return Err(Error::invalid(message).context(path.display()));
        }
        if !self.settings.dry_run {
            self.memory.lock().tiered.remove(&path);
        }
        let mut round = self.round(&Some(path.clone()));
        let outcome = round.upload(folder, self.scope).await;
        let mut memory = self.memory.lock();
        memory.caches.insert(Some(path.clone()), round.cache);
        let state = outcome.inspect_err(|_| self.log_warnings(&round.report))?;
        if !self.settings.dry_run {
            memory.tiered.insert(path, state);
        }
        Ok(round.report)
    }

    /// Whether `folder` has more to tier than at the last [`upload`](Self::upload) that did all it could. It
    /// asks nothing of the store.
    ///
    /// A partition that its broker has not given a high watermark yet has none until a segment closes.
    /// The upload then says what it is waiting for.
    pub async fn has_news(&self, folder: &PartitionFolder) -> Result<bool> {
        let state = FolderState::take(folder, self.scope).await?;
        Ok(state.has_news(self.memory.lock().tiered.get(folder.path())))
    }

    /// Tiers one closed file of batches, for a broker that keeps no Kafka folder. It covers `offsets`, and
    /// `history` runs from the log start. Records that are tiered already are not uploaded again.
    ///
    /// # Errors
    ///
    /// Those of [`upload`](Self::upload), so a hole before the file is [`Missing`](ErrorKind::Missing) once the file
    /// is tiered. [`InvalidInput`](ErrorKind::InvalidInput) if the file ends before `offsets` do, unless it is said
    /// to be [compacted](Self::compacted); [`BelowStart`](ErrorKind::BelowStart) if retention has taken them;
    /// [`Diverged`](ErrorKind::Diverged) if a later leader has replaced them.
    pub async fn upload_segment(
        &self,
        file: impl AsRef<Path>,
        offsets: RangeInclusive<i64>,
        history: &EpochHistory,
    ) -> Result<RemoteLogSegmentMetadata> {
        let segment = ClosedSegment::file(file.as_ref(), offsets);
        let offsets = segment.offsets();
        let outline = self.outline(&segment, history).await?;
        let closed = Some((&segment, outline));
        let (report, branch) = self.upload_closed(closed, history).await?;
        if branch.dead_from.is_some_and(|fork| fork < offsets.end) {
            branch.require_current()?;
        }
        report.check()?;
        let start = branch.snapshot.offsets().start;
        let tiered = branch.snapshot.spans(offsets.start.max(start)..offsets.end);
        tiered.last().map(|span| span.segment).ok_or_else(|| {
            let message = format!("the log starts at offset {start}");
            let error = Error::new(ErrorKind::BelowStart, message);
            error.with_offsets(offsets).context(file.as_ref().display())
        })
    }

    /// One round for a leader in [`Tiers`](crate::broker::Tiers). With no segment, it only records the epoch and any
    /// deleted records. Also returns whether the segment may be deleted.
    ///
    /// One that cannot be read is among the report's problems, until the bucket has its offsets or their loss is accepted.
    pub(crate) async fn lead(
        &self,
        segment: Option<&ClosedSegment>,
        history: &EpochHistory,
    ) -> Result<(UploadReport, Snapshot, bool)> {
        let mut closed = None;
        let mut damage = None;
        if let Some(segment) = segment {
            match self.outline(segment, history).await {
                Ok(outline) => closed = Some((segment, outline)),
                Err(error) => {
                    self.log
                        .fresh_snapshot(Depth::from(segment.offsets().start))
                        .await?;
                    damage = Some(error);
                }
            }
        }
        let (mut report, branch) = self.upload_closed(closed, history).await?;
        branch.require_current()?;
        let snapshot = branch.snapshot;
        let is_done = segment.is_some_and(|segment| match damage {
            None => snapshot.has(segment.offsets()),
            Some(_) => snapshot.is_settled(&segment.offsets()),
        });
        if let Some(error) = damage.filter(|_| !is_done) {
            report.damaged.insert(0, error);
        }
        Ok((report, snapshot, is_done))
    }

    /// Notes a segment that another replica has tiered.
    pub(crate) fn remember(&self, segment: &ClosedSegment, history: &EpochHistory, start: i64) {
        let given = &mut self.memory.lock().given;
        given.prune(history, start);
        if self.log.format.is_kafka() {
            given.add(segment, false);
        }
    }

    fn round(&self, folder: &Option<PathBuf>) -> Round {
        Round {
            log: self.log.clone(),
            settings: self.settings.clone(),
            cache: self.memory.lock().caches.remove(folder).unwrap_or_default(),
            report: UploadReport::default(),
        }
    }

    async fn outline(&self, segment: &ClosedSegment, history: &EpochHistory) -> Result<Outline> {
        let segment = segment.clone();
        let history = history.clone();
        let scope = self.scope;
        let format = self.log.format;
        blocking(move || segment.outline(format, &history, scope.compacted)).await
    }

    async fn upload_closed(
        &self,
        closed: Option<(&ClosedSegment, Outline)>,
        history: &EpochHistory,
    ) -> Result<(UploadReport, Branch)> {
        let mut local = Inventory::of_history(history);
        local.deleted_below = self.log.deleted_below().await?;
        let from = closed.as_ref().map_or(i64::MAX, |(_, f)| f.offsets.start);
        let stored = self.log.fresh_snapshot(Depth::from(from)).await?;
        let own = stored.under(history);
        let mut round = self.round(&None);
        if let Some((segment, file)) = &closed {
            self.remember(segment, history, own.offsets().start);
            (local.offsets, local.read_below) = (file.offsets.clone(), file.offsets.end);
            local.files.push(file.clone());
            // Only then can the rules for compaction depend on the other segments.
            let is_fill = file.offsets.end < own.offsets().end;
            let is_new = (file.is_sparse() || is_fill) && !own.has(file.offsets.clone());
            if is_new || own.distrust_compacted_before().is_some() {
                let given = self.memory.lock().given.clone();
                let known = round.cache.outlines.clone();
                known.forget_below(own.offsets().start);
                local = blocking(move || Ok(given.complete(local, &known))).await?;
            }
        }
        let branch = Box::pin(round.run(&local, &stored)).await;
        let mut memory = self.memory.lock();
        memory.caches.insert(None, round.cache);
        if let (Ok(branch), Some((segment, file))) = (&branch, closed)
            && file.format.is_kafka()
        {
            let tiered = branch.snapshot.find(file.offsets.start);
            let is_same = tiered.is_some_and(|t| t.segment.id().is_copy_of(file.id(history)));
            memory.given.add(segment, is_same);
        }
        Ok((round.report, branch?))
    }

    /// The warnings of an upload that fails are in no report that the caller gets.
    fn log_warnings(&self, report: &UploadReport) {
        for warning in &report.warnings {
            tracing::warn!(partition = %self.log.partition(), "{warning}");
        }
    }
}

impl fmt::Debug for Tiering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tiering({})", self.log.partition())
    }
}
