//! Uploads one segment with the indexes that its batches give, and enters it in the catalog.

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use super::Tiering;
use super::scan::Scanned;
use crate::format::{Batch, EpochHistory, Uuid, encode_transaction_index};
use crate::log::folder::SegmentFile;
use crate::storage::{IndexType, LogSegmentData, RemoteLogSegmentMetadata, SegmentState};
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

impl Tiering {
    /// Tiers one closed file of batches, for a broker that keeps no Kafka folder. It answers for
    /// `offsets`, and `history` runs from the log start.
    ///
    /// Tier a partition's segments in order: which transactions are open at a segment's start is
    /// taken from the tiered log below it. Offsets that are tiered already are not uploaded again.
    pub async fn upload_segment(
        &self,
        file: impl AsRef<Path>,
        offsets: RangeInclusive<i64>,
        history: &EpochHistory,
    ) -> Result<RemoteLogSegmentMetadata> {
        let offsets = *offsets.start()..offsets.end().saturating_add(1);
        if history.epoch_at(offsets.start).is_none() {
            let message = format!(
                "the history has no epoch for offset {}, where the segment starts",
                offsets.start
            );
            return Err(Error::invalid(message).context(file.as_ref().display()));
        }
        let log = self.log.under(history);
        let mut below = log.view().await?;
        below.high_watermark = offsets.start.clamp(below.start, below.high_watermark);
        let mut scanned = Scanned::new(file.as_ref(), offsets, log.producers_at_end(&below).await?);
        let own_history = history.clone();
        let scanned = blocking(move || {
            let mut file = SegmentFile::open_at(&scanned.path, 0, scanned.offsets.clone())?;
            while let Some(batch) = file.next_batch()? {
                scanned.append(&batch, &own_history)?;
            }
            Ok(scanned)
        })
        .await?;
        if let Some(error) = &scanned.disagreement {
            return Err(error.clone().context(scanned.path.display()));
        }
        match log.timeline.find(history, scanned.offsets.start).await? {
            Some(tiered) if tiered.offsets.end >= scanned.offsets.end => Ok(tiered.segment),
            _ => self.copy(&scanned, history).await,
        }
    }

    pub(super) async fn copy(
        &self,
        scanned: &Scanned,
        history: &EpochHistory,
    ) -> Result<RemoteLogSegmentMetadata> {
        let (log, offsets, indexer) = (&self.log, scanned.offsets.clone(), &scanned.indexer);
        let epochs = history.slice(offsets.clone());
        let last = scanned.last.as_ref().map(|(_, batch)| &batch.bytes()[..]);
        // The same segment gets the same id, so a second try replaces what a first left behind.
        let name = format!("{offsets:?} {} {:?}", indexer.size(), epochs.entries());
        let id = Uuid::from_name(&[name.as_bytes(), last.unwrap_or_default()].concat());
        let now = SystemTime::now()
            .duration_since(UNIX_EPOCH)
            .unwrap_or_default();
        let span = offsets.start..=offsets.end - 1;
        let segment = RemoteLogSegmentMetadata::builder(
            log.partition().clone(),
            id,
            span,
            indexer.size(),
            epochs,
        )
        .max_timestamp(indexer.max_timestamp())
        .broker_id(self.broker_id)
        .event_timestamp(now.as_millis() as i64)
        .transaction_index_empty(scanned.aborted.is_empty());
        let path = scanned.path.clone();
        let mut data = LogSegmentData::new(&path)
            .with_index(IndexType::Offset, indexer.offset_index())
            .with_index(IndexType::Timestamp, indexer.time_index())
            .with_index(IndexType::ProducerSnapshot, scanned.producers.encode())
            .with_index(
                IndexType::LeaderEpoch,
                history.slice(0..offsets.end).encode(),
            );
        if !scanned.aborted.is_empty() {
            data = data.with_index(
                IndexType::Transaction,
                encode_transaction_index(&scanned.aborted),
            );
        }

        let started = segment.clone().state(SegmentState::CopyStarted).build()?;
        log.timeline.catalog.add(started.clone()).await?;
        let custom = log
            .timeline
            .storage
            .copy_log_segment_data(&started, &data)
            .await?;
        let last = scanned.last.clone();
        if blocking(move || {
            Ok(last.is_some_and(|(position, batch)| was_rewritten(&path, position, &batch)))
        })
        .await?
        {
            log.delete_segment(&started).await?;
            return Err(changed(&scanned.path));
        }
        let finished = segment.custom_metadata(custom).build()?;
        log.timeline.catalog.update(finished.clone()).await?;
        Ok(finished)
    }
}

pub(super) fn changed(path: &Path) -> Error {
    let path = path.display();
    let message = format!("{path} was compacted or truncated during the upload; run it again");
    Error::new(ErrorKind::NotReady, message)
}

/// Whether compaction or a truncation has moved a segment's last batch since it was read. A file
/// that has merely been deleted was uploaded as it was.
fn was_rewritten(path: &Path, position: u64, last: &Batch) -> bool {
    let file = SegmentFile::open_at(path, position, last.base_offset()..i64::MAX);
    match file.and_then(|mut file| file.next_batch()) {
        Ok(found) => found.as_ref() != Some(last),
        Err(error) => !error.is_missing_file(),
    }
}
