//! Makes a bucket agree with a partition folder.
//!
//! Each round takes an [`inventory`] of the folder and one of the bucket, decides which [`branch`]
//! is live, [`compare`]s the content that both have, and makes a [`plan`]. Nothing is written
//! before that has succeeded. A segment's indexes are built from its batches, so a broker's own,
//! which may be padded, missing or wrong, are never needed.

mod branch;
mod closed;
mod compare;
mod inventory;
mod leader;
mod outline;
mod plan;
mod reconcile;
mod run;
mod scan;
mod segment;

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

pub use self::closed::ClosedSegment;
use self::inventory::FolderState;
use self::outline::Stamp;
use self::plan::Settings;
use self::reconcile::{Baseline, Cache};
pub(crate) use self::segment::{Floor, now};
use super::folder::segment_file;
use super::log_directory::Row;
use super::{LogView, PartitionFolder, RemoteLog};
use crate::storage::RemoteLogSegmentMetadata;
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

/// An upload fails if the folder's closed files change during this many rounds in a row.
const ROUNDS: usize = 4;

type Progress = Arc<dyn Fn(u64, u64) + Send + Sync>;

/// Uploads what a partition folder has and a [`RemoteLog`] lacks. It never writes to the folder,
/// which a broker may be using.
///
/// Keep it to follow a folder: it remembers the files that it has read, and
/// [`has_news`](Self::has_news) says when another upload is due.
#[derive(Clone)]
#[must_use]
pub struct Tiering {
    log: RemoteLog,
    include_active: bool,
    dry_run: bool,
    follow_deletes: Option<bool>,
    settings: Settings,
    progress: Option<Progress>,
    folders: Arc<Mutex<HashMap<PathBuf, Known>>>,
}

#[derive(Default)]
struct Known {
    cache: Cache,
    /// The folder when it was last tiered in full.
    tiered: Option<FolderVersion>,
}

/// Everything that determines what a folder has to tier. While it is unchanged, no upload is due.
#[derive(Clone)]
struct FolderVersion {
    state: FolderState,
    /// If the active segment is wanted: its stamp, and the high watermark.
    active: Option<(Option<Stamp>, Row)>,
}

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
    /// What was lost, damaged, replaced or left out, for a person to read.
    pub warnings: Vec<String>,
    /// The first offset of a segment that was left for a later upload because it reaches past the high
    /// watermark.
    pub uncommitted_from: Option<i64>,
    /// The segments that were deleted because a longer, cleaned or repaired copy took their place.
    pub replaced: Vec<RemoteLogSegmentMetadata>,
    /// Offsets that left the folder before they were tiered. They are a hole in the log.
    pub lost: Vec<Range<i64>>,
    /// An error for each tiered segment that was found damaged, and was not
    /// [repaired](Tiering::repair).
    pub damaged: Vec<Error>,
}

impl UploadReport {
    fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }
}

impl Tiering {
    /// Uploads to `log`, through its storage and its catalog.
    pub fn new(log: &RemoteLog) -> Self {
        Self {
            log: log.clone(),
            include_active: false,
            dry_run: false,
            follow_deletes: None,
            settings: Settings {
                broker_id: -1,
                ..Settings::default()
            },
            progress: None,
            folders: Arc::default(),
        }
    }

    /// Whether to upload the active segment too, as far as it has whole batches below the high
    /// watermark. The default is not to. A longer copy replaces a shorter one.
    pub fn include_active(mut self, include: bool) -> Self {
        self.include_active = include;
        self
    }

    /// The broker id to record. The default is -1, which stands for none.
    pub fn broker_id(mut self, id: i32) -> Self {
        self.settings.broker_id = id;
        self
    }

    /// Whether to report what would be done, and write nothing.
    pub fn dry_run(mut self, dry_run: bool) -> Self {
        self.dry_run = dry_run;
        self
    }

    /// Whether to read back all that is tiered of a folder's offsets, and upload again what is damaged.
    /// Otherwise only the damage that a listing shows is found, and it is only reported.
    pub fn repair(mut self, repair: bool) -> Self {
        self.settings.repair = repair;
        self
    }

    /// Says that the log is compacted, so that a file may end before its offsets do.
    pub fn compacted(mut self, compacted: bool) -> Self {
        self.settings.compacted = compacted;
        self
    }

    /// Whether a row in the broker's `log-start-offset-checkpoint` raises the start of the tiered log.
    ///
    /// By default it does if `DeleteRecords` must have written it: the offset is inside a batch, or the
    /// cluster has one broker. A follower also writes one when the leader's retention runs, which must
    /// not cut the bucket; so any other row gives a warning.
    pub fn follow_deletes(mut self, follow: bool) -> Self {
        self.follow_deletes = Some(follow);
        self
    }

    /// Is called at the start and after each segment, with the bytes uploaded and the bytes to upload.
    pub fn on_progress(mut self, progress: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(progress));
        self
    }

    /// Tiers `folder`, up to its high watermark. If it is interrupted, a second call finishes the job
    /// with no duplicates.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict), with nothing changed, if the bucket has another log under this
    /// name. A damaged file is [`Corrupt`](ErrorKind::Corrupt), by name and position; the segments
    /// before it stay tiered. [`NotReady`](ErrorKind::NotReady) until the folder's broker has
    /// checkpointed a high watermark for it.
    #[tracing::instrument(level = "debug", skip_all, fields(partition = %folder.partition()))]
    pub async fn upload(&self, folder: &PartitionFolder) -> Result<UploadReport> {
        if folder.partition() != self.log.partition() {
            let (path, log) = (folder.path().display(), self.log.partition());
            let message = format!(
                "{path} is not a folder of {log} with topic id {}",
                log.topic_id()
            );
            return Err(Error::invalid(message));
        }
        let known = self.folders.lock().remove(folder.path());
        let (mut known, mut report) = (known.unwrap_or_default(), UploadReport::default());
        let mut rounds = 0;
        let outcome = loop {
            let version = self.version(folder).await?;
            version.state.check_high_watermark(folder)?;
            let baseline = Baseline::begin(folder, &version.state).await?;
            let round = self.reconcile(&baseline, &mut known.cache, &mut report);
            rounds += 1;
            match Box::pin(round).await {
                // Retention or the cleaner changed the files during the round, so retry.
                Err(error)
                    if rounds < ROUNDS
                        && (error.is_missing_file() || baseline.is_stale().await?) => {}
                outcome => break outcome.map(|()| version),
            }
        };
        if !self.dry_run {
            self.log.timeline.catalog.summarise().await;
        }
        known.tiered = outcome.as_ref().ok().cloned();
        self.folders.lock().insert(folder.path().to_owned(), known);
        match outcome {
            Ok(_) => Ok(report),
            Err(error) => {
                for warning in &report.warnings {
                    tracing::warn!(partition = %folder.partition(), "{warning}");
                }
                Err(error)
            }
        }
    }

    /// Whether `folder` has more to tier than at the last [`upload`](Self::upload) that succeeded. It
    /// asks nothing of the store.
    ///
    /// A partition that its broker has not given a high watermark yet has none until a segment closes.
    /// The upload then says what it is waiting for.
    pub async fn has_news(&self, folder: &PartitionFolder) -> Result<bool> {
        let now = self.version(folder).await?;
        let folders = self.folders.lock();
        let tiered = folders
            .get(folder.path())
            .and_then(|known| known.tiered.as_ref());
        let same = |old: &FolderVersion| {
            old.state.has_same_segments(&now.state) && old.active == now.active
        };
        let waits = match now.state.high_watermark {
            Row::Absent => true,
            Row::Pending => now.state.closed == 0,
            Row::NoFile | Row::Offset(_) => false,
        };
        Ok(!waits && !tiered.is_some_and(same))
    }

    async fn version(&self, folder: &PartitionFolder) -> Result<FolderVersion> {
        let (folder, include_active) = (folder.clone(), self.include_active);
        blocking(move || {
            let state = FolderState::take(&folder)?;
            let last = state.listing.bases.last().filter(|_| include_active);
            let stamp = |base: &i64| Stamp::of(&segment_file(folder.path(), *base, "log")).ok();
            let active = last.map(|base| (stamp(base), state.high_watermark));
            Ok(FolderVersion { state, active })
        })
        .await
    }

    /// The log as a reader of the bucket alone sees it, or as the host says if the catalog is the host's.
    async fn bucket_view(&self) -> Result<LogView> {
        let timeline = &self.log.timeline;
        if !timeline.catalog.keeps_records() && timeline.has_host() {
            return self.log.view().await;
        }
        let history = match timeline.bucket_history().await {
            // The uploader's own history corrects the guess.
            Err(error)
                if error.kind() == ErrorKind::Corrupt
                    && (self.settings.repair || timeline.has_host()) =>
            {
                timeline.latest_claims().await?
            }
            history => history?,
        };
        self.log.under(&history).view().await
    }

    fn report_progress(&self, done: u64, total: u64) {
        self.progress
            .iter()
            .for_each(|progress| progress(done, total));
    }
}

impl fmt::Debug for Tiering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tiering")
            .field("log", &self.log)
            .finish_non_exhaustive()
    }
}
