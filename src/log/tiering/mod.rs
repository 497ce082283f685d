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
mod closed;
mod compare;
mod expiry;
mod inventory;
mod outline;
mod plan;
mod retention;
mod round;
mod runner;
mod scan;
mod upload;

use std::collections::HashMap;
use std::fmt;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;

use self::branch::Branch;
pub use self::closed::ClosedSegment;
use self::closed::Given;
pub(super) use self::inventory::Inventory;
pub(super) use self::outline::{Outline, Outliner, Outlines, Stamp};
pub use self::retention::{Cursors, Expired, Retention, RetentionPolicy};
pub(crate) use self::retention::{Hold, delete_orphans};
pub use self::round::UploadReport;
use self::round::{Cache, Round, Settings};
use super::kafka::{FolderState, Scope};
use super::{Depth, PartitionFolder, RemoteLog, Snapshot, StoredCatalog};
use crate::format::EpochHistory;
use crate::storage::{Mark, RemoteLogSegmentMetadata};
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

/// An upload fails if the folder's closed files change during this many rounds in a row.
const ROUNDS: usize = 4;

/// Uploads what a partition folder or a host has, and a [`RemoteLog`] lacks. It never writes to a folder,
/// which a broker may be using.
///
/// Keep it from one upload to the next: it remembers the files that it has read, and
/// [`has_news`](Self::has_news) says when another upload of a folder is due.
#[derive(Clone)]
#[must_use]
pub struct Tiering {
    log: RemoteLog,
    scope: Scope,
    settings: Settings,
    memory: Arc<Mutex<Memory>>,
}

#[derive(Default)]
struct Memory {
    /// By folder. Closed segments have none.
    caches: HashMap<Option<PathBuf>, Cache>,
    /// Each folder as it was when it was last tiered.
    tiered: HashMap<PathBuf, FolderState>,
    given: Given,
}

impl Tiering {
    /// Uploads to `log`, through its storage and its catalog.
    pub fn new(log: &RemoteLog) -> Self {
        Self {
            log: log.clone(),
            scope: Scope::default(),
            settings: Settings::default(),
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
    /// By default it does if `DeleteRecords` must have written it: the offset is inside a batch, or the
    /// cluster has one broker. A follower also writes one when the leader's retention runs, which must
    /// not cut the bucket; so any other row gives a warning.
    pub fn follow_deletes(mut self, follow: bool) -> Self {
        self.scope.follow_deletes = Some(follow);
        self
    }

    /// Is called at the start and after each segment, with the bytes uploaded and the bytes to upload.
    pub fn on_progress(mut self, progress: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        self.settings.progress = Some(Arc::new(progress));
        self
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
        if report.problems().next().is_some() {
            log_warnings(folder, &report);
        }
        report.check()
    }

    /// As [`upload`](Self::upload), but losses and damage are only in the report.
    #[tracing::instrument(name = "upload", level = "debug", skip_all, fields(partition = %folder.partition()))]
    pub async fn upload_with_report(&self, folder: &PartitionFolder) -> Result<UploadReport> {
        let (path, log) = (folder.path().to_owned(), self.log.partition());
        if folder.partition() != log {
            let (path, id) = (path.display(), log.topic_id());
            return Err(Error::invalid(format!(
                "{path} is not a folder of {log} with topic id {id}"
            )));
        }
        self.memory.lock().tiered.remove(&path);
        let mut cache = self
            .memory
            .lock()
            .caches
            .remove(&Some(path.clone()))
            .unwrap_or_default();
        let (mut report, mut rounds) = (UploadReport::default(), 0);
        let outcome = loop {
            let state = self.state(folder).await?;
            let stamps = stamps_of(&state).await?;
            rounds += 1;
            match Box::pin(self.upload_folder(&state, &stamps, &mut cache, &mut report)).await {
                // Retention or the cleaner changed the files during the round.
                Err(error)
                    if rounds < ROUNDS
                        && (error.is_missing_file() || stamps_of(&state).await? != stamps) => {}
                outcome => break outcome.map(|()| state),
            }
        };
        let mut memory = self.memory.lock();
        memory.caches.insert(Some(path.clone()), cache);
        memory.tiered.insert(
            path,
            outcome.inspect_err(|_| log_warnings(folder, &report))?,
        );
        Ok(report)
    }

    /// Whether `folder` has more to tier than at the last [`upload`](Self::upload) that did all it could. It
    /// asks nothing of the store.
    ///
    /// A partition that its broker has not given a high watermark yet has none until a segment closes.
    /// The upload then says what it is waiting for.
    pub async fn has_news(&self, folder: &PartitionFolder) -> Result<bool> {
        let state = self.state(folder).await?;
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
        let (offsets, mut report) = (segment.offsets(), UploadReport::default());
        let outline = self.outline(&segment, history).await?;
        let branch = self
            .upload_closed(Some((&segment, outline)), history, &mut report)
            .await?;
        if branch.dead_from.is_some_and(|fork| fork < offsets.end) {
            branch.require_current()?;
        }
        let uploaded = report
            .check()?
            .uploaded
            .pop()
            .filter(|last| last.offsets() == offsets);
        let start = branch.snapshot.offsets().start;
        let tiered = branch
            .snapshot
            .find(offsets.start.max(start))
            .filter(|_| start < offsets.end);
        uploaded.or(tiered.map(|span| span.segment)).ok_or_else(|| {
            let message = format!(
                "{}: the log starts at offset {start}",
                file.as_ref().display()
            );
            Error::new(ErrorKind::BelowStart, message).with_offsets(offsets)
        })
    }

    /// One round for a leader in [`Tiers`](crate::broker::Tiers). With no segment, it only records the epoch and any
    /// deleted records. A segment that cannot be read is among the report's problems, and gives no snapshot.
    pub(crate) async fn lead(
        &self,
        segment: Option<&ClosedSegment>,
        history: &EpochHistory,
    ) -> Result<(UploadReport, Option<Snapshot>)> {
        let (mut report, mut outlined) = (UploadReport::default(), None);
        if let Some(segment) = segment {
            match self.outline(segment, history).await {
                Ok(outline) => outlined = Some((segment, outline)),
                Err(error) if error.kind() == ErrorKind::Io && !error.is_missing_file() => {
                    return Err(error);
                }
                Err(error) => {
                    return Ok((
                        UploadReport {
                            damaged: vec![error],
                            ..report
                        },
                        None,
                    ));
                }
            }
        }
        let branch = self.upload_closed(outlined, history, &mut report).await?;
        branch.require_current()?;
        Ok((report, Some(branch.snapshot)))
    }

    /// Notes a segment that another replica has tiered.
    pub(crate) fn remember(&self, segment: &ClosedSegment, log_start: i64) {
        let given = &mut self.memory.lock().given;
        given.add(segment, false);
        given.forget_below(log_start);
    }

    /// The offset below which the hot log says that records were deleted on request.
    pub(crate) async fn deleted_below(&self) -> Result<i64> {
        let hot = self
            .log
            .timeline
            .hot
            .lock()
            .as_ref()
            .and_then(|hot| hot.upgrade());
        match hot {
            Some(hot) => Ok(hot.view().await?.deleted_below),
            None => Ok(0),
        }
    }

    async fn state(&self, folder: &PartitionFolder) -> Result<FolderState> {
        let (folder, scope) = (folder.clone(), self.scope);
        blocking(move || FolderState::take(folder, scope)).await
    }

    async fn upload_folder(
        &self,
        state: &FolderState,
        stamps: &[Option<Stamp>],
        cache: &mut Cache,
        report: &mut UploadReport,
    ) -> Result<()> {
        let (mut log, settings) = (self.log.clone(), &self.settings);
        let mut stored = log.fresh_snapshot(Depth::from(state.first())).await?;
        if let Some(earlier) = self
            .log_before_topic_id(state, &stored, cache, report)
            .await?
        {
            (log, stored) = earlier;
        }
        let local = &inventory_of(state, &stored, cache).await?;
        if stamps_of(state).await? != stamps {
            let message = format!(
                "the folder of {} keeps changing while it is read",
                log.partition()
            );
            return Err(Error::new(ErrorKind::NotReady, message));
        }
        Round {
            log: &log,
            settings,
            local,
        }
        .run(stored, cache, report)
        .await
        .map(drop)
    }

    /// An upgrade of Kafka gives a topic an id. If the folder was tiered before that, and goes on with the same
    /// records, it stays one log under the id that was derived from its name.
    async fn log_before_topic_id(
        &self,
        state: &FolderState,
        stored: &Snapshot,
        cache: &mut Cache,
        report: &mut UploadReport,
    ) -> Result<Option<(RemoteLog, Snapshot)>> {
        let (own, derived) = (stored.partition(), stored.partition().with_derived_id());
        let catalog = self.log.timeline.catalog.stored();
        let Some(bucket) = catalog
            .filter(|_| own.has_topic_id() && stored.offsets().end == 0)
            .map(|c| c.bucket())
        else {
            return Ok(None);
        };
        let (storage, catalog) = (
            self.log.timeline.storage.clone(),
            StoredCatalog::new(bucket, &derived),
        );
        let log = RemoteLog::in_bucket(storage, catalog, derived.clone(), self.log.guards.clone());
        let earlier = log.fresh_snapshot(Depth::WHOLE).await?;
        if earlier.offsets().end == 0 {
            return Ok(None);
        }
        let local = inventory_of(state, &earlier, cache).await?;
        let same_log = async {
            if let Some(cluster_id) = &local.cluster_id {
                bucket.check_owner(&derived, cluster_id, false).await?;
            }
            let branch = Branch::of(&local, &earlier)?;
            let findings =
                compare::compare(&log, &local, &branch, false, &mut cache.compared).await?;
            Ok::<_, Error>(findings.share_records || local.offsets.start == earlier.offsets().end)
        };
        match same_log.await {
            Ok(true) if self.settings.dry_run => Ok(Some((log, earlier))),
            Ok(true) => {
                bucket.put_mark(own, Mark::Derived).await?;
                Ok(Some((
                    self.log.clone(),
                    self.log.fresh_snapshot(Depth::WHOLE).await?,
                )))
            }
            Err(error) if error.kind() != ErrorKind::Conflict => Err(error),
            _ => {
                report.warn([format!(
                    "the store has another log of this name under topic id {}; they are kept apart, and readers \
                     choose by id",
                    derived.topic_id()
                )]);
                Ok(None)
            }
        }
    }

    async fn outline(&self, segment: &ClosedSegment, history: &EpochHistory) -> Result<Outline> {
        let (segment, history, compacted) =
            (segment.clone(), history.clone(), self.scope.compacted);
        blocking(move || segment.outline(&history, compacted)).await
    }

    async fn upload_closed(
        &self,
        segment: Option<(&ClosedSegment, Outline)>,
        history: &EpochHistory,
        report: &mut UploadReport,
    ) -> Result<Branch> {
        let mut local = Inventory {
            deleted_below: self.deleted_below().await?,
            ..Inventory::of_history(history)
        };
        let from = segment
            .as_ref()
            .map_or(i64::MAX, |(_, file)| file.offsets.start);
        let stored = self.log.fresh_snapshot(Depth::from(from)).await?;
        let mut cache = self.memory.lock().caches.remove(&None).unwrap_or_default();
        if let Some((segment, file)) = &segment {
            self.remember(segment, stored.offsets().start);
            (local.offsets, local.read_below) = (file.offsets.clone(), file.offsets.end);
            local.files.push(file.clone());
            // Only then can the rules for compaction depend on the other segments.
            let is_fill = file.offsets.end < stored.offsets().end;
            if (file.is_sparse() || is_fill) && !stored.has(file.offsets.clone()) {
                let (given, mut known) = (
                    self.memory.lock().given.clone(),
                    std::mem::take(&mut cache.outlines),
                );
                known.forget_below(stored.offsets().start);
                let complete = move || {
                    given.complete(&mut local, &mut known);
                    Ok((local, known))
                };
                (local, cache.outlines) = blocking(complete).await?;
            }
        }
        let round = Round {
            log: &self.log,
            settings: &self.settings,
            local: &local,
        };
        let branch = Box::pin(round.run(stored, &mut cache, report)).await;
        let mut memory = self.memory.lock();
        memory.caches.insert(None, cache);
        if let (Ok(branch), Some((segment, file))) = (&branch, segment) {
            let tiered = branch.snapshot.find(file.offsets.start);
            memory.given.add(
                segment,
                tiered.is_some_and(|t| t.segment.id().is_copy_of(file.id(history))),
            );
        }
        branch
    }
}

async fn stamps_of(state: &FolderState) -> Result<Vec<Option<Stamp>>> {
    let state = state.clone();
    blocking(move || Ok(state.stamps())).await
}

async fn inventory_of(
    state: &FolderState,
    stored: &Snapshot,
    cache: &mut Cache,
) -> Result<Inventory> {
    let (state, tiered, mut known) = (
        state.clone(),
        stored.offsets(),
        std::mem::take(&mut cache.outlines),
    );
    let inventory;
    (inventory, cache.outlines) =
        blocking(move || Ok((state.inventory(tiered, &mut known), known))).await?;
    inventory
}

/// The warnings of an upload that fails are in no report that the caller gets.
fn log_warnings(folder: &PartitionFolder, report: &UploadReport) {
    for warning in &report.warnings {
        tracing::warn!(partition = %folder.partition(), "{warning}");
    }
}

/// In milliseconds since the Unix epoch.
fn now() -> i64 {
    let since = SystemTime::now().duration_since(UNIX_EPOCH);
    since.unwrap_or_default().as_millis() as i64
}

impl fmt::Debug for Tiering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tiering")
            .field("log", &self.log)
            .finish_non_exhaustive()
    }
}
