//! Carries out a plan's uploads. Files are scanned in order and sent concurrently, and each becomes visible
//! only after the one before it, so that a reader of the bucket never sees a hole.

use futures::channel::oneshot;
use futures::future::OptionFuture;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};

use super::plan::Upload;
use super::runner::{Runner, remove};
use super::scan::{Scanned, changed};
use super::{Inventory, Outline, now};
use crate::Result;
use crate::format::{Position, ProducerState};
use crate::log::snapshot::{Snapshot, covers};
use crate::log::{RemoteLog, transactions_before};
use crate::storage::{
    Gate, Mark, MetadataBuilder, Notes, RemoteLogSegmentMetadata as Segment, SegmentState,
};
use crate::task::{blocking, stopped};

/// Segments of one partition that are in flight at once, each with its file open and its indexes in
/// memory. At least three are needed to keep manifest writes back to back.
const SEGMENTS_AT_ONCE: u64 = 8;

/// Fewer go at once if they are large, since the parts of two then fill the link.
const BYTES_AT_ONCE: u64 = 256 << 20;

/// The producers' state, and the place that it holds for.
pub(super) type Carried = Option<(Position, ProducerState)>;

pub(super) struct Uploader<'a> {
    /// Under the writer's history.
    pub(super) log: RemoteLog,
    pub(super) runner: &'a Runner<'a>,
    pub(super) snapshot: &'a Snapshot,
    pub(super) local: &'a Inventory,
    pub(super) broker_id: i32,
}

impl Uploader<'_> {
    /// `done` is given each segment once it is visible.
    pub(super) async fn run(
        &self,
        uploads: &[Upload],
        carried: &mut Carried,
        mut done: impl FnMut(Segment) + Send,
    ) -> Result<()> {
        let largest = uploads
            .iter()
            .map(|upload| self.local.files[upload.file].size)
            .fold(1, u64::max);
        let at_once = (BYTES_AT_ONCE / largest).clamp(2, SEGMENTS_AT_ONCE);
        let carried = &tokio::sync::Mutex::new(carried);
        let begin = |(index, gate): (usize, Option<Gate>)| async move {
            let upload = *uploads.get(index)?;
            let scanned = self.scan(upload, *carried.lock().await).await;
            let next = if scanned.is_ok() {
                index + 1
            } else {
                uploads.len()
            };
            let (open, opened) = oneshot::channel();
            let rest = async move {
                let segment = self.copy(upload, scanned?, gate).await?;
                // The last one has no receiver.
                let _ = open.send(());
                Ok::<_, crate::Error>(segment)
            };
            Some((
                rest,
                (next, Some(opened.map_err(|_| stopped()).boxed().shared())),
            ))
        };
        let mut finished = stream::unfold((0, None), begin)
            .buffered(at_once as usize)
            .boxed();
        while let Some(segment) = finished.try_next().await? {
            done(segment);
        }
        Ok(())
    }

    /// A new copy of a file. Its id and its time are later than those of all that it overlaps.
    pub(super) fn describe(&self, upload: Upload, stable_offset: i64) -> MetadataBuilder {
        let (file, contents) = (&self.local.files[upload.file], &self.snapshot.contents);
        let (offsets, history) = (file.offsets.clone(), self.snapshot.history());
        let twins = contents
            .starting(offsets.start..offsets.start + 1)
            .map(Segment::id);
        let earlier = twins.chain(contents.orphans.iter().map(|orphan| orphan.id));
        let id = file
            .id(history)
            .salted(earlier.chain(contents.damage().keys().map(|key| key.id())));
        let overlapped = self.snapshot.spans(offsets.clone());
        let time = overlapped
            .map(|span| span.segment.event_timestamp().saturating_add(1))
            .fold(now(), i64::max);
        let (partition, epochs) = (
            self.snapshot.partition().clone(),
            history.slice(offsets.clone()),
        );
        Segment::builder(
            partition,
            id,
            offsets.start..=offsets.end - 1,
            file.size,
            epochs,
        )
        .max_timestamp(file.max_timestamp)
        .broker_id(self.broker_id)
        .event_timestamp(time)
        .opaque(file.opaque_index.is_some())
        .notes(Some(Notes {
            compacted: upload.compacted,
            stable_offset,
        }))
    }

    async fn scan(
        &self,
        upload: Upload,
        carried: &mut Carried,
    ) -> Result<(MetadataBuilder, Scanned)> {
        let (file, history) = (
            self.local.files[upload.file].clone(),
            self.snapshot.history(),
        );
        let [start, end] = [file.offsets.start, file.offsets.end].map(|at| history.position_at(at));
        let mut producers = match carried.take() {
            Some((at, producers)) if at == start => producers,
            _ if file.opaque_index.is_some() => ProducerState::default(),
            _ => self.producers_before(upload).await?,
        };
        // With no record, a history that begins late is the only way to say where the log starts.
        let mut history = history.clone();
        if self.log.timeline.catalog.stored().is_none() {
            let deleted_below = self
                .local
                .deleted_below
                .max(self.snapshot.layout.view.deleted_below);
            history = history.slice(deleted_below..i64::MAX);
        }
        let folder = self.local.folder.clone();
        let (scanned, producers) = blocking(move || {
            let brokers = folder
                .map(|folder| folder.producers_at(end.offset))
                .transpose()?;
            Ok((
                Scanned::read(&file, &mut producers, brokers.flatten(), &history)?,
                producers,
            ))
        })
        .await?;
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
    async fn producers_before(&self, upload: Upload) -> Result<ProducerState> {
        let (files, base) = (
            &self.local.files[..upload.file],
            self.local.files[upload.file].offsets.start,
        );
        let (covered, floor) = (self.local.covered(), self.snapshot.layout.floor);
        let tiered = self.log.snapshot(i64::MAX).await?;
        let start = tiered.offsets().start.max(floor);
        let mut from = start;
        // A tiered snapshot may have a transaction whose marker the cleaner has since removed.
        if base > start && !(upload.compacted && covers(&covered, &(start..base))) {
            let below = tiered.find(base - 1).map(|span| span.segment);
            if below.is_some() {
                match transactions_before(&self.log, base).await {
                    Err(error) if error.is_missing_key() || error.is_damage() => {}
                    found => return Ok(found?.producers),
                }
            }
            // What is open at `base` began after the last stable offset of a segment that ends by then.
            let earlier = |segment: Segment| {
                let is_done = segment.offsets().end == base;
                if is_done {
                    Some(segment)
                } else {
                    Some(tiered.find(segment.start_offset() - 1)?.segment)
                }
            };
            let earlier = below
                .and_then(earlier)
                .filter(|segment| segment.offsets().end <= base);
            from = earlier
                .and_then(|segment| segment.notes())
                .map_or(start, |n| n.stable_offset.max(start));
        }
        if !covers(&covered, &(from..base)) {
            self.runner.mark(Mark::Break(base)).await?;
            from = base;
        }
        let since = Vec::from_iter(
            files
                .iter()
                .filter(|file| file.offsets.end > from && from < base)
                .cloned(),
        );
        let folder = self
            .local
            .folder
            .clone()
            .filter(|_| since.is_empty() && !upload.compacted);
        blocking(move || {
            let brokers = folder.map(|folder| folder.producers_at(base)).transpose()?;
            let mut producers = brokers.flatten().unwrap_or_default();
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
        upload: Upload,
        scanned: (MetadataBuilder, Scanned),
        gate: Option<Gate>,
    ) -> Result<Segment> {
        let (segment, Scanned { file, data, .. }) = scanned;
        let (catalog, data) = (
            &self.log.timeline.catalog,
            data.checked(file.clone(), gate.clone()),
        );
        let started = segment.clone().state(SegmentState::CopyStarted).build()?;
        catalog.enter(&started, SegmentState::CopyStarted).await?;
        let custom = self
            .log
            .storage()
            .copy_log_segment_data(&started, &data)
            .await?;
        // A host's own storage has read the file by its name, which may have meant another file by then.
        let outline = self.local.files[upload.file].clone();
        if file.is_some_and(|file| !file.was_read()) && outline.opaque_index.is_none() {
            let Outline { path, offsets, .. } = outline.clone();
            let now = blocking(move || Outline::of_open(&path, offsets.start, offsets.end)).await;
            if !now.map_or_else(
                |e| e.is_missing_file(),
                |now| now.content() == outline.content(),
            ) {
                remove(&self.log, &started).await?;
                return Err(changed(&outline));
            }
        }
        OptionFuture::from(gate).await.transpose()?;
        let finished = segment
            .custom_metadata(custom)
            .stored_size(data.stored_size.get().copied())
            .build()?;
        catalog.enter(&finished, SegmentState::CopyFinished).await?;
        Ok(finished)
    }
}
