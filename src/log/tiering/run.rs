//! Carries out a plan. Files are scanned in order and uploaded concurrently, and each becomes
//! visible only after the one before it, so that a reader of the bucket never sees a hole.

use std::sync::Arc;

use futures::channel::oneshot;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};

use super::plan::{Sides, Step};
use super::scan::{Scanned, replay, snapshot};
use super::{Tiering, UploadReport};
use crate::Result;
use crate::format::{EpochHistory, ProducerState};
use crate::storage::{Gate, RemoteLogSegmentMetadata};
use crate::task::{blocking, stopped};

/// Segments of one partition that are in flight at once, each with its file open and its indexes in
/// memory. At least three are needed to keep manifest writes back to back.
const SEGMENTS_AT_ONCE: u64 = 8;

/// Fewer go at once if they are large, since the parts of two then fill the link.
const BYTES_AT_ONCE: u64 = 256 << 20;

/// What a step did.
type Done = (
    Option<RemoteLogSegmentMetadata>,
    Vec<RemoteLogSegmentMetadata>,
);

pub(super) struct Run<'a> {
    pub(super) tiering: &'a Tiering,
    pub(super) sides: &'a Sides<'a>,
    /// The history that the segments are stored with.
    pub(super) history: EpochHistory,
}

/// What one step hands to the next.
#[derive(Default)]
struct Handoff {
    /// The producers' state, and the offset that it holds for.
    producers: Option<(i64, ProducerState)>,
    gate: Option<Gate>,
    failed: bool,
}

impl Run<'_> {
    /// Adds what is done to `report`, even if a later step fails.
    pub(super) async fn execute(&self, steps: &[Step], report: &mut UploadReport) -> Result<()> {
        let files = &self.sides.folder.files;
        let sizes = || {
            steps
                .iter()
                .filter(|s| s.upload)
                .map(|s| files[s.file].size)
        };
        let at_once = (BYTES_AT_ONCE / sizes().fold(1, u64::max)).clamp(2, SEGMENTS_AT_ONCE);
        let (mut done, total) = (0, sizes().sum());
        self.tiering.report_progress(done, total);

        let begin = |(index, mut handoff): (usize, Handoff)| async move {
            let step = steps.get(index).filter(|_| !handoff.failed)?;
            let scanned = self.scan(step, &mut handoff).await;
            handoff.failed = scanned.is_err();
            let (open, opened) = oneshot::channel();
            let gate = handoff
                .gate
                .replace(opened.map_err(|_| stopped()).boxed().shared());
            let rest = async move {
                let done = self.finish(step, scanned?, gate).await?;
                // The last step has no receiver.
                let _ = open.send(());
                Ok::<Done, crate::Error>(done)
            };
            Some((rest, (index + 1, handoff)))
        };
        let begun = stream::unfold((0, Handoff::default()), begin);
        let mut finished = begun.buffered(at_once as usize).boxed();
        while let Some((uploaded, replaced)) = finished.try_next().await? {
            if let Some(segment) = &uploaded {
                done += segment.size();
                self.tiering.report_progress(done, total);
            }
            report.uploaded.extend(uploaded);
            report.replaced.extend(replaced);
        }
        Ok(())
    }

    async fn scan(&self, step: &Step, handoff: &mut Handoff) -> Result<Option<Scanned>> {
        if !step.upload || self.tiering.dry_run {
            return Ok(None);
        }
        let (folder, history) = (self.sides.folder, self.history.clone());
        let file = Arc::new(folder.files[step.file].clone());
        let producers = match handoff.producers.take() {
            Some((offset, producers)) if offset == file.offsets.start => producers,
            _ => self.producers_before(step.file).await?,
        };
        let (own, start) = (file.clone(), folder.start);
        let read = move || Scanned::read(&own, producers, &history)?.consult_broker(&own, start);
        let mut scanned = blocking(read).await?;
        handoff.producers = Some((file.offsets.end, std::mem::take(&mut scanned.producers)));
        Ok(Some(scanned))
    }

    async fn finish(
        &self,
        step: &Step,
        scanned: Option<Scanned>,
        gate: Option<Gate>,
    ) -> Result<Done> {
        let (tiering, file) = (self.tiering, &self.sides.folder.files[step.file]);
        let segment = tiering.describe(file, self.sides.history(), &self.sides.bucket.segments);
        let uploaded = match scanned {
            Some(scanned) => Some(
                tiering
                    .copy(segment, file, scanned, &self.history, gate)
                    .await?,
            ),
            None => {
                futures::future::OptionFuture::from(gate)
                    .await
                    .transpose()?;
                step.upload.then(|| segment.build()).transpose()?
            }
        };
        for segment in step.replaces.iter().filter(|_| !tiering.dry_run) {
            tiering.log.remove(segment).await?;
        }
        Ok((uploaded, step.replaces.clone()))
    }

    /// The producers' state at the start of a file: from the nearest snapshot at or before it, in the
    /// folder or the bucket, and the batches since.
    async fn producers_before(&self, index: usize) -> Result<ProducerState> {
        let (log, files) = (&self.tiering.log, &self.sides.folder.files);
        let (mut from, mut found) = (index + 1, None);
        while found.is_none() && from > 0 {
            from -= 1;
            let (dir, base) = (
                files[from].path.with_file_name(""),
                files[from].offsets.start,
            );
            found = blocking(move || snapshot(&dir, base)).await?;
            if found.is_none()
                && let Some(span) = log.timeline.find(self.sides.history(), base - 1).await?
            {
                found = match log.snapshot_at(&span, base).await {
                    // A writer with only the public key can still learn it from earlier files.
                    Err(error) if error.is_missing_key() && from > 0 => None,
                    snapshot => snapshot?,
                };
            }
        }
        let (since, producers) = (files[from..index].to_vec(), found.unwrap_or_default());
        blocking(move || {
            since
                .iter()
                .try_fold(producers, |state, file| replay(file, state))
        })
        .await
    }
}
