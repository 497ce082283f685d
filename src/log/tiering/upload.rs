//! Carries out a plan's uploads. Files are scanned in order and sent concurrently, and each becomes visible
//! only after the one before it, so that a reader of the bucket never sees a hole.

use std::ops::Range;

use futures::channel::oneshot;
use futures::future::OptionFuture;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};

use super::plan::{PlannedUpload, UploadPlan};
use super::round::UploadSettings;
use super::runner::{Runner, remove};
use super::scan::{Scanned, changed};
use super::{Inventory, Outline};
use crate::Result;
use crate::format::{Position, ProducerState};
use crate::log::snapshot::covers;
use crate::log::{stored_producers, transactions_before};
use crate::storage::{
    Gate, Mark, MetadataBuilder, Notes, RemoteLogSegmentMetadata as Segment, SegmentState,
};
use crate::task::{blocking, stopped};
use crate::time::now;

/// Segments of one partition that are in flight at once, each with its file open and its indexes in
/// memory. At least three are needed to keep manifest writes back to back.
const SEGMENTS_AT_ONCE: u64 = 8;

/// Fewer go at once if they are large, since the parts of two then fill the link.
const BYTES_AT_ONCE: u64 = 256 << 20;

/// The producers' state, and the place that it holds for.
pub(super) type Carried = Option<(Position, ProducerState)>;

type ScannedUpload = (MetadataBuilder, Scanned);

pub(super) struct Uploader<'a> {
    /// Its log is under the writer's history.
    runner: &'a Runner<'a>,
    local: &'a Inventory,
    settings: &'a UploadSettings,
}

impl<'a> Uploader<'a> {
    pub(super) fn new(
        runner: &'a Runner<'a>,
        local: &'a Inventory,
        settings: &'a UploadSettings,
    ) -> Self {
        Self {
            runner,
            local,
            settings,
        }
    }

    /// Each segment is added to `new` once it is visible.
    pub(super) async fn run(
        &self,
        plan: &UploadPlan,
        carried: &mut Carried,
        new: &mut Vec<Segment>,
    ) -> Result<()> {
        let runner = self.runner;
        let local = self.local;
        let adds = plan.uploads().next().is_some();
        if plan.already_tiered > 0 || adds {
            runner.claim(local, adds).await?;
        }
        for mark in &plan.marks {
            runner.mark(*mark).await?;
        }
        runner.record(plan.bounds).await?;
        let total = plan.uploads().map(|u| local.files[u.file].size).sum();
        let progress = |sent| self.settings.progress.iter().for_each(|p| p(sent, total));
        let mut sent = 0;
        let mut outcome = Ok(());
        progress(sent);
        let mut done = |segment: Segment| {
            sent += segment.size();
            progress(sent);
            new.push(segment);
        };
        self.upload_newest_first(&plan.restored, carried, &mut done)
            .await?;
        for run in &plan.runs {
            match self.upload_in_order(run, carried, &mut done).await {
                Err(error) if error.is_retryable() => return Err(error),
                ran => outcome = outcome.and(ran),
            }
        }
        // Offsets that no file has count too, so that they are a hole and not the log's end.
        let end = match outcome {
            Ok(()) => local.offsets.end,
            Err(_) => new.last().map_or(local.offsets.start, |s| s.offsets().end),
        };
        outcome.and(runner.record(plan.reaching(end)).await)
    }

    /// The files are scanned in order first, for the producers' state at each.
    async fn upload_newest_first(
        &self,
        uploads: &[PlannedUpload],
        carried: &mut Carried,
        done: &mut (impl FnMut(Segment) + Send),
    ) -> Result<()> {
        let mut starts = Vec::new();
        for &upload in uploads {
            starts.push((upload, carried.clone()));
            drop(self.scan(upload, carried).await?);
            // A later segment may have been indexed while the records of that transaction were gone.
            if let Some((end, open)) = carried
                && open.first_open_offset().is_some()
            {
                self.runner.mark(Mark::Break(end.offset)).await?;
            }
        }
        for (upload, mut start) in starts.into_iter().rev() {
            self.upload_in_order(&[upload], &mut start, done).await?;
        }
        Ok(())
    }

    async fn upload_in_order(
        &self,
        uploads: &[PlannedUpload],
        carried: &mut Carried,
        done: &mut (impl FnMut(Segment) + Send),
    ) -> Result<()> {
        let sizes = uploads.iter().map(|u| self.local.files[u.file].size);
        let at_once = (BYTES_AT_ONCE / sizes.fold(1, u64::max)).clamp(2, SEGMENTS_AT_ONCE);
        let carried = &tokio::sync::Mutex::new(carried);
        let begin = |(index, gate): (usize, Option<Gate>)| async move {
            let upload = *uploads.get(index)?;
            let scanned = self.scan(upload, *carried.lock().await).await;
            let next = scanned.as_ref().map_or(uploads.len(), |_| index + 1);
            let (open, opened) = oneshot::channel();
            let rest = async move {
                let segment = self.copy(upload, scanned?, gate).await?;
                // The last one has no receiver.
                let _ = open.send(());
                Ok::<_, crate::Error>(segment)
            };
            let gate = opened.map_err(|_| stopped()).boxed().shared();
            Some((rest, (next, Some(gate))))
        };
        let begun = stream::unfold((0, None), begin);
        let mut finished = begun.buffered(at_once as usize).boxed();
        while let Some(segment) = finished.try_next().await? {
            done(segment);
        }
        Ok(())
    }

    /// A new copy of a file. Its id and its time are later than those of all that it overlaps.
    pub(super) fn describe(&self, upload: PlannedUpload, stable_offset: i64) -> MetadataBuilder {
        let file = &self.local.files[upload.file];
        let snapshot = &self.runner.branch.snapshot;
        let Range { start, end } = file.offsets.clone();
        let contents = &snapshot.contents;
        let twins = contents.starting(start..start + 1).map(Segment::id);
        let earlier = twins.chain(contents.orphans.iter().map(|orphan| orphan.id));
        let earlier = earlier.chain(contents.damage().keys().map(|key| key.id()));
        let id = file.id(snapshot.history()).salted(earlier);
        let overlapped = snapshot.spans(start..end);
        let times = overlapped.map(|span| span.segment.event_timestamp().saturating_add(1));
        let epochs = snapshot.history().slice(start..end);
        let partition = snapshot.partition().clone();
        let clock = self.settings.backup_clock.as_ref();
        Segment::builder(partition, id, start..=end - 1, file.size, epochs)
            .max_timestamp(file.max_timestamp)
            .broker_id(self.settings.broker_id.unwrap_or(-1))
            .event_timestamp(times.fold(clock.map_or_else(now, |clock| clock()), i64::max))
            .format(file.format.stored_name())
            .opaque(!file.is_kafka())
            .notes(Some(Notes {
                compacted: upload.compacted,
                stable_offset,
            }))
    }

    async fn scan(&self, upload: PlannedUpload, carried: &mut Carried) -> Result<ScannedUpload> {
        let file = self.local.files[upload.file].clone();
        let snapshot = &self.runner.branch.snapshot;
        let mut history = snapshot.history().clone();
        let [start, end] = [file.offsets.start, file.offsets.end].map(|at| history.position_at(at));
        let mut producers = match carried.take() {
            Some((at, producers)) if at == start => producers,
            _ if !file.is_kafka() => ProducerState::default(),
            _ => self.producers_before(upload).await?,
        };
        // With no record, a history that begins late is the only way to say where the log starts.
        if self.runner.log.timeline.catalog.stored().is_none() {
            let deleted_below = snapshot.layout.view.deleted_below;
            history = history.slice(deleted_below.max(self.local.deleted_below)..i64::MAX);
        }
        let folder = self.local.folder.clone();
        let scan = move || {
            let brokers_snapshot =
                folder.map_or(Ok(None), |folder| folder.producers_at(end.offset))?;
            let scanned = Scanned::read(&file, &mut producers, brokers_snapshot, &history)?;
            Ok((scanned, producers))
        };
        let (scanned, producers) = blocking(scan).await?;
        let segment = self.describe(upload, producers.first_open_offset().unwrap_or(end.offset));
        *carried = Some((end, producers));
        let segment = segment.max_timestamp(scanned.max_timestamp);
        Ok((
            segment.transaction_index_empty(!scanned.has_aborts),
            scanned,
        ))
    }

    /// The producers' state at the start of a file. It comes from the tiered log below, or else from the earlier
    /// files. If neither is sure to know every open transaction, a mark tells readers so.
    async fn producers_before(&self, upload: PlannedUpload) -> Result<ProducerState> {
        let log = self.runner.log;
        let covered = self.local.covered();
        let base = self.local.files[upload.file].offsets.start;
        let tiered = log.snapshot(i64::MAX).await?;
        let mut from = tiered.offsets().start.max(tiered.layout.floor);
        // A tiered snapshot may have a transaction whose marker the cleaner has since removed.
        let is_replaced = upload.compacted && covers(&covered, &(from..base));
        let mut partly = None;
        if let Some(below) = tiered
            .find(base - 1)
            .filter(|_| base > from && !is_replaced)
        {
            match transactions_before(log, base).await {
                Ok(found) if found.is_complete => return Ok(found.producers),
                Ok(found) => partly = Some(found.producers),
                Err(error) if error.is_missing_key() => {}
                Err(error) if !error.is_damage() => return Err(error),
                Err(_) => partly = stored_producers(log.storage(), &tiered, base).await?,
            }
            // What is open at `base` began after the last stable offset of a segment that ends by then.
            let before = tiered.find(below.segment.start_offset() - 1);
            let mut earlier = [below].into_iter().chain(before).map(|span| span.segment);
            let notes = earlier
                .find(|s| s.offsets().end <= base)
                .and_then(|s| s.notes());
            from = notes.map_or(from, |notes| notes.stable_offset.max(from));
        }
        if !covers(&covered, &(from..base)) {
            self.runner.mark(Mark::Break(base)).await?;
            from = base;
        }
        let mut since = self.local.files[..upload.file].to_vec();
        since.retain(|file| file.offsets.end > from && from < base);
        let trusts_broker = since.is_empty() && !upload.compacted;
        let folder = self.local.folder.clone().filter(|_| trusts_broker);
        blocking(move || {
            let brokers_snapshot = folder.map_or(Ok(None), |folder| folder.producers_at(base))?;
            let partly = partly.filter(|_| since.is_empty());
            let mut producers = brokers_snapshot.or(partly).unwrap_or_default();
            for file in &since {
                for batch in file.batches(file.offsets.clone()) {
                    producers.apply(&batch?)?;
                }
                producers.expire(file.max_timestamp);
            }
            Ok(producers)
        })
        .await
    }

    /// Uploads a file, and makes it visible once `gate` opens.
    async fn copy(
        &self,
        upload: PlannedUpload,
        scan: ScannedUpload,
        gate: Option<Gate>,
    ) -> Result<Segment> {
        let log = self.runner.log;
        let (segment, Scanned { file, data, .. }) = scan;
        let storage = log.storage();
        let catalog = &log.timeline.catalog;
        let is_owner = self.runner.check_owner(self.local.cluster_id.clone());
        let gate = OptionFuture::from(gate).map(|open| open.unwrap_or(Ok(())));
        let gate = gate.and_then(|()| is_owner).boxed().shared();
        let data = data.checked(file.clone(), gate.clone());
        let started = segment.clone().state(SegmentState::CopyStarted).build()?;
        catalog.enter(&started, SegmentState::CopyStarted).await?;
        let custom = storage.copy_log_segment_data(&started, &data).await?;
        // A host's own storage has read the file by its name, which may have meant another file by then.
        let outline = &self.local.files[upload.file];
        if file.is_some_and(|file| !file.was_read()) && outline.opaque_index.is_none() {
            let Outline {
                path,
                offsets,
                format,
                ..
            } = outline.clone();
            let now = blocking(move || {
                if format.is_kafka() {
                    Outline::of_open(&path, offsets.start, offsets.end)
                } else {
                    Outline::of_whole(format, &path, None, offsets)
                }
            })
            .await;
            let is_same = |now: Outline| now.content() == outline.content();
            if !now.map_or_else(|error| error.is_missing_file(), is_same) {
                remove(log, &started).await?;
                return Err(changed(outline));
            }
        }
        gate.await?;
        let segment = segment.stored_form(data.stored_form.get().copied());
        let finished = segment.custom_metadata(custom).build()?;
        catalog.enter(&finished, SegmentState::CopyFinished).await?;
        Ok(finished)
    }
}
