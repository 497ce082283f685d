//! Uploads one segment with the indexes that its batches give, and adds it to the catalog.

use std::ops::{Range, RangeInclusive};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use super::branch::{Recording, conflict};
use super::compare::compare;
use super::outline::Outline;
use super::plan::contains;
use super::scan::{Scanned, changed};
use super::{ClosedSegment, Tiering};
use crate::format::{EpochHistory, encode_transaction_index};
use crate::log::catalog::Depth;
use crate::log::remote::timeline::live_stretches;
use crate::storage::{
    Bounds, Gate, IndexType, LogSegmentData, MetadataBuilder, RemoteLogSegmentMetadata,
    SegmentState,
};
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

/// The offset below which nothing is uploaded, in a bucket that has no recorded start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Floor {
    /// Its oldest segment: retention by 0.1.0 may have taken what was before that.
    Oldest,
    /// None. The caller is about to delete the local copy, and applies retention itself.
    Recorded,
}

impl Tiering {
    /// Tiers one closed file of batches, for a broker that keeps no Kafka folder. It covers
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
        let closed = ClosedSegment::file(file.as_ref(), offsets);
        self.upload_closed(&closed, history, Floor::Oldest).await
    }

    pub(crate) async fn upload_closed(
        &self,
        closed: &ClosedSegment,
        history: &EpochHistory,
        floor: Floor,
    ) -> Result<RemoteLogSegmentMetadata> {
        let (log, offsets) = (self.log.under(history), closed.offsets());
        let content = self.read_closed(closed, history).await?;
        let (timeline, catalog) = (&log.timeline, &log.timeline.catalog);
        catalog.refresh(Depth::Newest).await?;
        // If nothing is tiered just below, no transaction is taken to be open there. Confirm that
        // with a full listing.
        if timeline.find(history, offsets.start - 1).await?.is_none() && offsets.start > 0 {
            catalog.refresh(Depth::Whole).await?;
        }
        let shape = catalog.shape(i64::MAX).await?;
        let live = live_stretches(&shape.extent, history);
        let start = live
            .first()
            .filter(|_| shape.bounds.start < 0 && floor == Floor::Oldest);
        let start = start.map_or(shape.bounds.start, |stretch| stretch.start);
        if offsets.end <= start {
            let message = format!(
                "{}: the log starts at offset {start}",
                closed.name().display()
            );
            return Err(Error::new(ErrorKind::BelowStart, message).with_offsets(offsets));
        }

        let wanted = offsets.start.max(shape.bounds.start)..offsets.end;
        let tiered = timeline.find(history, wanted.start).await?;
        let described = match &content {
            Content::Batches(outline) => self.describe(outline, history, &[]),
            Content::Opaque(segment, _) => self.for_one_copy(segment.clone()),
        };
        let new = described.clone().build()?;
        let digest = new.id();
        let other = tiered.as_ref().map(|span| &span.segment);
        match &content {
            _ if other.is_some_and(|other| other.id().is_copy_of(digest)) => {}
            Content::Batches(outline) => {
                let cut = live
                    .iter()
                    .map(|s| s.start.max(wanted.start)..s.end.min(wanted.end));
                let overlap = Vec::from_iter(cut.filter(|cut| !cut.is_empty()));
                compare(&log, outline, &overlap).await?;
            }
            Content::Opaque(..) => {
                // Only this leader wrote its epoch, so different segment boundaries there mean
                // different records.
                let own = history.entries().last().map_or(0, |(_, start)| *start);
                let own = wanted.start.max(own)..wanted.end;
                let overlaps = |s: &Range<i64>| s.start.max(own.start) < s.end.min(own.end);
                if let Some(tiered) = live.iter().find(|s| overlaps(s)) {
                    return Err(conflict(format_args!(
                        "offsets {tiered:?} are tiered in this epoch, with other bytes or borders \
                         than {offsets:?}"
                    )));
                }
                compare_opaque(&new, other)?;
            }
        }
        let tiered = tiered.filter(|_| contains(&live, &wanted));
        if self.dry_run {
            return Ok(tiered.map_or(new, |span| span.segment));
        }

        // A deposed leader may still add its segment, but must not write a partition record.
        let bucket = self.bucket_view().await?;
        let recording = Recording {
            bucket: &bucket,
            history,
        };
        let current = history.latest_epoch() >= bucket.history.latest_epoch();
        if current && recording.overruling_epoch().is_some() {
            self.record(&recording, Bounds::default()).await?;
        }
        let segment = match (tiered, content) {
            (Some(span), _) => span.segment,
            (None, Content::Batches(outline)) => {
                let producers = log.producers_before(offsets.start).await?;
                let (own, own_history) = (outline.clone(), history.clone());
                let scanned =
                    blocking(move || Scanned::read(&own, producers, &own_history)).await?;
                self.copy(described, &outline, scanned, history, None)
                    .await?
            }
            (None, Content::Opaque(_, data)) => {
                let started = self.begin_copy(&described).await?;
                let custom = timeline
                    .storage
                    .copy_log_segment_data(&started, &data)
                    .await?;
                self.finish_copy(described.custom_metadata(custom), &data)
                    .await?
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

    /// Reads and validates a whole segment.
    async fn read_closed(&self, closed: &ClosedSegment, history: &EpochHistory) -> Result<Content> {
        let (offsets, name) = (closed.offsets(), closed.name());
        let (first, last) = (offsets.start, offsets.end - 1);
        let refuse = |message: String| Err(Error::invalid(message).context(name.display()));
        if offsets.is_empty() || history.epoch_at(first).is_none() {
            return refuse(format!(
                "the history has no epoch for offsets {first} to {last}"
            ));
        }
        if closed.is_opaque() {
            let (closed, partition, history) = (
                closed.clone(),
                self.log.partition().clone(),
                history.clone(),
            );
            let (segment, data) = blocking(move || closed.read_opaque(partition, &history)).await?;
            let segment = segment
                .broker_id(self.settings.broker_id)
                .event_timestamp(now());
            return Ok(Content::Opaque(segment, Box::new(data)));
        }
        let (path, memory) = (name.clone(), closed.memory().cloned());
        let outline = blocking(move || Outline::of_whole(&path, memory, offsets)).await?;
        if outline.end <= last && !self.settings.compacted && !closed.is_compacted() {
            return refuse(format!(
                "its batches end before offset {}, and it is said to reach {last}; if compaction \
                 removed the rest, say that it is compacted",
                outline.end
            ));
        }
        Ok(Content::Batches(outline))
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
        let before = &tiered[..tiered.partition_point(|s| s.start_offset() < offsets.end)];
        let overlapped = before.iter().filter(|s| s.end_offset() >= offsets.start);
        // A repair in place leaves the manifest as it was, so the summary stays valid.
        let in_place = self.log.timeline.storage.copies_are_identical();
        let time = match overlapped
            .clone()
            .find(|segment| in_place && segment.id() == id)
        {
            Some(same) => same.event_timestamp(),
            None => overlapped
                .map(|s| s.event_timestamp().saturating_add(1))
                .fold(now(), i64::max),
        };
        let (partition, epochs) = (self.log.partition().clone(), history.slice(offsets.clone()));
        let span = offsets.start..=offsets.end - 1;
        let segment = RemoteLogSegmentMetadata::builder(partition, id, span, file.size, epochs);
        self.for_one_copy(segment)
            .max_timestamp(file.max_timestamp)
            .broker_id(self.settings.broker_id)
            .event_timestamp(time)
    }

    /// Two writers that shared an id could leave one's data under the other's manifest and data key.
    fn for_one_copy(&self, segment: MetadataBuilder) -> MetadataBuilder {
        match self.log.timeline.storage.copies_are_identical() {
            true => segment,
            false => segment.unique(),
        }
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
        let segment = segment
            .max_timestamp(indexer.max_timestamp())
            .transaction_index_empty(scanned.aborted.is_empty());
        let epochs = history.slice(0..outline.offsets.end);
        let in_file = || LogSegmentData::new(&outline.path);
        let mut data = (outline
            .memory
            .clone()
            .map_or_else(in_file, LogSegmentData::from_bytes))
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

        let started = self.begin_copy(&segment).await?;
        let custom = log
            .timeline
            .storage
            .copy_log_segment_data(&started, &data)
            .await?;
        // A host's own storage has read the file by its name, which may have referred to another
        // file by then.
        if scanned.file.is_some_and(|file| !file.was_read()) {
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
        self.finish_copy(segment.custom_metadata(custom), &data)
            .await
    }

    async fn begin_copy(&self, segment: &MetadataBuilder) -> Result<RemoteLogSegmentMetadata> {
        let started = segment.clone().state(SegmentState::CopyStarted).build()?;
        self.log
            .timeline
            .catalog
            .enter(&started, SegmentState::CopyStarted)
            .await?;
        Ok(started)
    }

    async fn finish_copy(
        &self,
        segment: MetadataBuilder,
        data: &LogSegmentData,
    ) -> Result<RemoteLogSegmentMetadata> {
        let finished = segment
            .stored_size(data.stored_size.get().copied())
            .build()?;
        self.log
            .timeline
            .catalog
            .enter(&finished, SegmentState::CopyFinished)
            .await?;
        Ok(finished)
    }
}

/// What is known of a closed segment once it has been read.
enum Content {
    Batches(Outline),
    Opaque(MetadataBuilder, Box<LogSegmentData>),
}

/// Opaque segments can be compared only if they have the same boundaries. `other` has another id.
fn compare_opaque(
    segment: &RemoteLogSegmentMetadata,
    other: Option<&RemoteLogSegmentMetadata>,
) -> Result<()> {
    let is_twin = |other: &&RemoteLogSegmentMetadata| {
        (other.offsets(), other.leader_epochs()) == (segment.offsets(), segment.leader_epochs())
    };
    match other.filter(|other| is_twin(other) || !other.is_opaque()) {
        Some(other) => Err(conflict(format_args!(
            "{other} has other bytes at these offsets"
        ))),
        None => Ok(()),
    }
}

/// In milliseconds since the Unix epoch.
pub(crate) fn now() -> i64 {
    let since = SystemTime::now().duration_since(UNIX_EPOCH);
    since.unwrap_or_default().as_millis() as i64
}
