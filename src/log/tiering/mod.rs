//! Tiers a partition folder.
//!
//! Each segment is read through before it is uploaded, which checks it and gives its offset and
//! time indexes afresh; so a broker's own, which may be padded, missing or wrong, are never needed.
//! Segments go up one at a time and in order, so that a reader of the bucket never meets a hole.

mod scan;
mod segment;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use self::scan::Source;
use self::segment::changed;
use super::folder::{Listing, segment_file};
use super::{LogView, PartitionFolder, RemoteLog};
use crate::format::{EpochHistory, ProducerState};
use crate::storage::RemoteLogSegmentMetadata;
use crate::task::blocking;
use crate::{Error, Result};

type Progress = Arc<dyn Fn(u64, u64) + Send + Sync>;

/// Uploads what a partition folder has and a [`RemoteLog`] lacks. It never writes to the folder,
/// which a broker may be using.
#[derive(Clone)]
#[must_use]
pub struct Tiering {
    log: RemoteLog,
    include_active: bool,
    broker_id: i32,
    progress: Option<Progress>,
}

/// What an upload did.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct UploadReport {
    /// The segments that were uploaded.
    pub uploaded: Vec<RemoteLogSegmentMetadata>,
    /// How many were already tiered on the same history.
    pub already_tiered: usize,
    /// Whether the active segment has data, and was left out because it was not asked for.
    pub active_left_out: bool,
    /// What was repaired or left out, for a person to read.
    pub warnings: Vec<String>,
}

impl Tiering {
    /// Uploads to `log`, through its storage and its catalog.
    pub fn new(log: &RemoteLog) -> Self {
        Self {
            log: log.clone(),
            include_active: false,
            broker_id: -1,
            progress: None,
        }
    }

    /// Whether to upload the active segment too, as far as it has whole batches. The default is not to.
    pub fn include_active(mut self, include: bool) -> Self {
        self.include_active = include;
        self
    }

    /// The broker id to record. The default is -1, which stands for none.
    pub fn broker_id(mut self, id: i32) -> Self {
        self.broker_id = id;
        self
    }

    /// Is called at the start and after each segment, with the bytes dealt with and the bytes in all.
    pub fn on_progress(mut self, progress: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        self.progress = Some(Arc::new(progress));
        self
    }

    /// Tiers `folder`. If it is interrupted, a second call finishes the job with no duplicates.
    ///
    /// # Errors
    ///
    /// A damaged segment is [`Corrupt`](crate::ErrorKind::Corrupt), by file and position. The segments
    /// before it stay tiered.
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
        let own = folder.clone();
        let (listing, checkpoint) =
            blocking(move || Ok((Listing::read(own.path())?, own.checkpoint()?))).await?;
        listing.check_start(folder.path())?;
        let closed = listing.bases.len().saturating_sub(1);
        let mut run = Run {
            tiering: self,
            count: if self.include_active {
                listing.bases.len()
            } else {
                closed
            },
            source: Arc::new(Source {
                folder: folder.clone(),
                listing,
            }),
            report: UploadReport::default(),
        };
        run.report.active_left_out = !self.include_active && run.size_of(closed).await > 0;
        if run.count == 0 {
            return Ok(run.report);
        }
        let problem = match checkpoint {
            Some(history) => match run.upload_under(history).await? {
                true => return Ok(run.report),
                false => "disagrees with the batches",
            },
            None => "is missing or damaged",
        };
        run.warn(format!(
            "the leader epoch checkpoint {problem}; its history was rebuilt"
        ));
        let source = run.source.clone();
        let history = blocking(move || source.folder.scan_history(&source.listing)).await?;
        if history.is_empty() {
            return Ok(run.report);
        }
        match run.upload_under(history).await? {
            true => Ok(run.report),
            false => Err(changed(folder.path())),
        }
    }
}

impl fmt::Debug for Tiering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tiering")
            .field("log", &self.log)
            .finish_non_exhaustive()
    }
}

struct Run<'a> {
    tiering: &'a Tiering,
    source: Arc<Source>,
    /// How many of the folder's segments are to be tiered.
    count: usize,
    report: UploadReport,
}

impl Run<'_> {
    /// Returns false at the first segment whose batches contradict `local`.
    async fn upload_under(&mut self, local: EpochHistory) -> Result<bool> {
        let bucket = self.tiering.log.view().await?;
        // The folder may have lost its oldest epochs to retention, and the bucket still needs them.
        let history = bucket.history.extended(&local);
        let start = local.start().unwrap_or(0);
        let tiered_as = bucket
            .history
            .epoch_at(start)
            .filter(|_| start < bucket.high_watermark);
        if let Some(old) =
            tiered_as.filter(|old| Some(*old) < local.epoch_at(start) && start > bucket.start)
        {
            self.warn(format!("the log forked at or before offset {start}, where the folder's history begins; what the bucket has of epoch {old} just below that may be a dead branch, and is still served"));
        }
        let wanted = self.wanted(&history, &bucket);
        let mut sizes = Vec::new();
        for index in 0..self.count {
            sizes.push(self.size_of(index).await);
        }
        let (mut done, total) = (0, sizes.iter().sum());
        self.report.already_tiered = 0;
        let mut producers = None;
        for (index, size) in sizes.into_iter().enumerate() {
            self.tiering
                .progress
                .iter()
                .for_each(|progress| progress(done, total));
            done += size;
            let (offsets, carried) = (self.source.listing.offsets(index), producers.take());
            if offsets.end <= wanted.start || self.skips(&history, &offsets, &wanted).await? {
                continue;
            }
            let before = match carried {
                Some(producers) => producers,
                None => self.producers_before(index, &history).await?,
            };
            let (source, own_history) = (self.source.clone(), history.clone());
            let scanned = blocking(move || source.scan(index, before, &own_history)).await?;
            if scanned.disagreement.is_some() {
                return Ok(false);
            }
            if let Some(torn) = &scanned.torn {
                self.warn(torn.clone());
            }
            // Only now is it known where the active segment ends.
            let empty = scanned.offsets.end <= scanned.offsets.start.max(wanted.start);
            if !empty && !self.skips(&history, &scanned.offsets, &wanted).await? {
                self.report
                    .uploaded
                    .push(self.tiering.copy(&scanned, &history).await?);
            }
            producers = Some(scanned.producers);
        }
        self.tiering
            .progress
            .iter()
            .for_each(|progress| progress(total, total));
        Ok(true)
    }

    /// The offsets worth tiering: not those that were deleted, and not those of a dead branch.
    fn wanted(&mut self, history: &EpochHistory, bucket: &LogView) -> Range<i64> {
        let tiered = bucket.start..bucket.high_watermark;
        let start =
            history
                .start()
                .unwrap_or(0)
                .max(if tiered.is_empty() { 0 } else { tiered.start });
        if self
            .source
            .listing
            .bases
            .first()
            .is_some_and(|first| *first < start)
        {
            self.warn(format!(
                "the log starts at offset {start}; what lies below that is left out"
            ));
        }
        let newer = bucket.history.latest_epoch() > history.latest_epoch();
        let fork = history
            .first_difference(&bucket.history, 0..i64::MAX)
            .filter(|_| newer);
        start..fork.unwrap_or(i64::MAX)
    }

    /// Whether a segment is left out, because it is tiered already or on a dead branch.
    async fn skips(
        &mut self,
        history: &EpochHistory,
        offsets: &Range<i64>,
        wanted: &Range<i64>,
    ) -> Result<bool> {
        let (mut offset, end) = (offsets.start.max(wanted.start), offsets.end.min(wanted.end));
        if offset >= end {
            let fork = wanted.end;
            self.warn(format!(
                "the bucket has a newer leader's log from offset {fork}; the folder's is left out"
            ));
            return Ok(true);
        }
        while offset < end {
            match self.tiering.log.timeline.find(history, offset).await? {
                Some(span) => offset = span.offsets.end,
                None => return Ok(false),
            }
        }
        self.report.already_tiered += 1;
        Ok(true)
    }

    /// The producers' state at the start of a segment: from the nearest snapshot at or before it, in
    /// the folder or the bucket, and the batches since.
    async fn producers_before(
        &self,
        index: usize,
        history: &EpochHistory,
    ) -> Result<ProducerState> {
        let log = &self.tiering.log;
        let (mut from, mut snapshot) = (index + 1, None);
        while snapshot.is_none() && from > 0 {
            from -= 1;
            let (source, base) = (self.source.clone(), self.source.listing.bases[from]);
            snapshot = blocking(move || source.snapshot(base)).await?;
            if snapshot.is_none()
                && let Some(span) = log.timeline.find(history, base - 1).await?
            {
                snapshot = log.snapshot_at(&span, base).await?;
            }
        }
        let (source, mut producers) = (self.source.clone(), snapshot.unwrap_or_default());
        blocking(move || {
            for earlier in from..index {
                source.folder.scan(&source.listing, earlier, |batch, _| {
                    producers.apply(batch).map(drop)
                })?;
            }
            Ok(producers)
        })
        .await
    }

    async fn size_of(&self, index: usize) -> u64 {
        let Some(base) = self.source.listing.bases.get(index) else {
            return 0;
        };
        let found =
            tokio::fs::metadata(segment_file(self.source.folder.path(), *base, "log")).await;
        found.map_or(0, |found| found.len())
    }

    fn warn(&mut self, warning: String) {
        if !self.report.warnings.contains(&warning) {
            self.report.warnings.push(warning);
        }
    }
}
