//! Uploads one segment with the indexes that its batches give, and enters it in the catalog.

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use super::Tiering;
use super::branch::Recording;
use super::compare::compare;
use super::outline::Outline;
use super::plan::contains;
use super::scan::{Scanned, changed};
use crate::format::{EpochHistory, encode_transaction_index};
use crate::log::catalog::Depth;
use crate::log::remote::timeline::live_stretches;
use crate::storage::{
    Bounds, Gate, IndexType, LogSegmentData, MetadataBuilder, RemoteLogSegmentMetadata,
    SegmentState,
};
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

impl Tiering {
    /// Tiers one closed file of batches, for a broker that keeps no Kafka folder. It answers for
    /// `offsets`, and `history` runs from the log start.
    ///
    /// Tier a partition's segments in order: which transactions are open at a segment's start is
    /// taken from the tiered log below it. Records that are tiered already are not uploaded again.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the file ends before `offsets` do, unless it is
    /// said to be [compacted](Self::compacted); [`BelowStart`](ErrorKind::BelowStart) if retention has
    /// taken them; [`Conflict`](ErrorKind::Conflict) if other records are tiered there.
    pub async fn upload_segment(
        &self,
        file: impl AsRef<Path>,
        offsets: RangeInclusive<i64>,
        history: &EpochHistory,
    ) -> Result<RemoteLogSegmentMetadata> {
        let outline = self.outline_of(file.as_ref(), offsets, history).await?;
        let (log, offsets) = (self.log.under(history), outline.offsets.clone());
        let (timeline, catalog) = (&log.timeline, &log.timeline.catalog);
        catalog.refresh(Depth::Newest).await?;
        // That nothing is tiered just below would mean that no transaction is open there.
        if timeline.find(history, offsets.start - 1).await?.is_none() && offsets.start > 0 {
            catalog.refresh(Depth::Whole).await?;
        }
        let shape = catalog.shape(i64::MAX).await?;
        let live = live_stretches(&shape.extent, history);
        let start = live.first().filter(|_| shape.bounds.start < 0);
        let start = start.map_or(shape.bounds.start, |stretch| stretch.start);
        if offsets.end <= start {
            let message = format!(
                "{}: the log starts at offset {start}",
                outline.path.display()
            );
            return Err(Error::new(ErrorKind::BelowStart, message).with_offsets(offsets));
        }

        let wanted = offsets.start.max(shape.bounds.start)..offsets.end;
        let tiered = timeline.find(history, wanted.start).await?;
        if tiered
            .as_ref()
            .is_none_or(|span| span.segment.id() != outline.id(history))
        {
            let cut = live
                .iter()
                .map(|s| s.start.max(wanted.start)..s.end.min(wanted.end));
            compare(
                &log,
                &outline,
                &Vec::from_iter(cut.filter(|cut| !cut.is_empty())),
            )
            .await?;
        }
        let tiered = tiered.filter(|_| contains(&live, &wanted));
        if self.dry_run {
            let new = || self.describe(&outline, history, &[]).build();
            return tiered.map_or_else(new, |span| Ok(span.segment));
        }

        // A deposed leader may still add its segment, but has nothing to say of the log.
        let bucket = self.bucket_view().await?;
        let recording = Recording {
            bucket: &bucket,
            history,
        };
        let current = history.latest_epoch() >= bucket.history.latest_epoch();
        if current && recording.overruling_epoch().is_some() {
            self.record(&recording, Bounds::default()).await?;
        }
        let segment = match tiered {
            Some(span) => span.segment,
            None => {
                let producers = log.producers_before(offsets.start).await?;
                let (own, own_history) = (outline.clone(), history.clone());
                let scanned =
                    blocking(move || Scanned::read(&own, producers, &own_history)).await?;
                let segment = self.describe(&outline, history, &[]);
                self.copy(segment, &outline, scanned, history, None).await?
            }
        };
        if current {
            let bounds = Bounds {
                next_offset: offsets.end,
                ..Bounds::default()
            };
            self.record(&recording, bounds).await?;
        }
        catalog.summarise().await;
        Ok(segment)
    }

    async fn outline_of(
        &self,
        file: &Path,
        offsets: RangeInclusive<i64>,
        history: &EpochHistory,
    ) -> Result<Outline> {
        let (first, last) = offsets.into_inner();
        let refuse = |message: String| Err(Error::invalid(message).context(file.display()));
        if last < first || history.epoch_at(first).is_none() {
            return refuse(format!(
                "the history has no epoch for offsets {first} to {last}"
            ));
        }
        let path = file.to_owned();
        let read = move || Outline::of_closed(&path, first..last.saturating_add(1));
        let outline = blocking(read).await?;
        if outline.end <= last && !self.settings.compacted {
            return refuse(format!(
                "its batches end before offset {}, and it is said to reach {last}; if compaction \
                 removed the rest, say so with Tiering::compacted",
                outline.end
            ));
        }
        Ok(outline)
    }

    pub(super) async fn record(&self, recording: &Recording<'_>, bounds: Bounds) -> Result<()> {
        let (bounds, history) = recording.record(bounds);
        self.log.timeline.catalog.record(bounds, &history).await
    }

    /// The metadata of a file's copy, which counts as later than those that it overlaps.
    pub(super) fn describe(
        &self,
        file: &Outline,
        history: &EpochHistory,
        tiered: &[RemoteLogSegmentMetadata],
    ) -> MetadataBuilder {
        let (id, offsets) = (file.id(history), file.offsets.clone());
        let now = SystemTime::now().duration_since(UNIX_EPOCH);
        let now = now.unwrap_or_default().as_millis() as i64;
        let before = &tiered[..tiered.partition_point(|s| s.start_offset() < offsets.end)];
        let overlapped = before.iter().filter(|s| s.end_offset() >= offsets.start);
        // A repair in place leaves the manifest as it was, and so the summary true.
        let time = match overlapped.clone().find(|segment| segment.id() == id) {
            Some(same) => same.event_timestamp(),
            None => overlapped
                .map(|s| s.event_timestamp().saturating_add(1))
                .fold(now, i64::max),
        };
        let (partition, epochs) = (self.log.partition().clone(), history.slice(offsets.clone()));
        let span = offsets.start..=offsets.end - 1;
        RemoteLogSegmentMetadata::builder(partition, id, span, file.size, epochs)
            .max_timestamp(file.max_timestamp)
            .broker_id(self.settings.broker_id)
            .event_timestamp(time)
    }

    /// Uploads a file, and makes it visible once `gate` opens.
    pub(super) async fn copy(
        &self,
        segment: MetadataBuilder,
        outline: &Outline,
        scanned: Scanned,
        history: &EpochHistory,
        gate: Option<Gate>,
    ) -> Result<RemoteLogSegmentMetadata> {
        let (log, indexer) = (&self.log, scanned.indexer);
        let (catalog, storage) = (&log.timeline.catalog, &log.timeline.storage);
        let segment = segment
            .max_timestamp(indexer.max_timestamp())
            .transaction_index_empty(scanned.aborted.is_empty());
        let epochs = history.slice(0..outline.offsets.end);
        let mut data = LogSegmentData::new(&outline.path)
            .checked(scanned.file.clone(), gate.clone())
            .with_index(IndexType::Offset, indexer.offset_index())
            .with_index(IndexType::Timestamp, indexer.time_index())
            .with_index(IndexType::ProducerSnapshot, scanned.snapshot)
            .with_index(IndexType::LeaderEpoch, epochs.encode());
        drop(indexer);
        if !scanned.aborted.is_empty() {
            let index = encode_transaction_index(&scanned.aborted);
            data = data.with_index(IndexType::Transaction, index);
        }

        let started = segment.clone().state(SegmentState::CopyStarted).build()?;
        catalog.enter(&started, SegmentState::CopyStarted).await?;
        let custom = storage.copy_log_segment_data(&started, &data).await?;
        // A host's own storage has read the file by its name, which may have been another's by then.
        if !scanned.file.was_read() {
            let (path, offsets) = (outline.path.clone(), outline.offsets.clone());
            let now = blocking(move || Outline::of_open(&path, offsets.start, offsets.end)).await;
            if !now.map_or_else(
                |e| e.is_missing_file(),
                |now| now.content() == outline.content(),
            ) {
                log.remove(&started).await?;
                return Err(changed(outline));
            }
        }
        futures::future::OptionFuture::from(gate)
            .await
            .transpose()?;
        let finished = segment.custom_metadata(custom).build()?;
        catalog.enter(&finished, SegmentState::CopyFinished).await?;
        Ok(finished)
    }
}
