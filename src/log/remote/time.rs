//! From a timestamp to an offset.

use super::RemoteLog;
use super::timeline::hints;
use super::walk::{Walk, is_gone};
use crate::Result;
use crate::format::{Batch, time_index_floor};
use crate::log::catalog::Depth;
use crate::log::snapshot::{Snapshot, Span};
use crate::storage::IndexType;

pub(super) async fn offset_for_timestamp(log: &RemoteLog, timestamp: i64) -> Result<Option<i64>> {
    let snapshot = log.snapshot(i64::MAX).await?;
    let found = find(log, &snapshot, timestamp).await;
    let depth = match &found {
        Ok(None) => Depth::NEWEST,
        Err(error) if is_gone(error) => Depth::WHOLE,
        _ => return found,
    };
    log.timeline.catalog.refresh(depth).await?;
    match log.snapshot(i64::MAX).await? {
        same if same.view()? == snapshot.view()? && found.is_ok() => found,
        snapshot => find(log, &snapshot, timestamp).await,
    }
}

async fn find(log: &RemoteLog, snapshot: &Snapshot, timestamp: i64) -> Result<Option<i64>> {
    let mut offset = snapshot.offsets().start;
    while offset < snapshot.offsets().end {
        if let Some(end) = snapshot.skip_accepted(offset) {
            offset = end;
            continue;
        }
        let span = snapshot.require(offset)?;
        // A segment has no greatest timestamp if a broker tiered batches that have none.
        let least = span.segment.format().map_or(0, |_| i64::MIN);
        if !(least..timestamp).contains(&span.segment.max_timestamp()) {
            let mut walk = match skip_by_index(log, &span, timestamp).await? {
                Some(walk) => walk,
                None => Walk::new(log.clone(), offset).await?,
            };
            while let Some(batch) = walk.next_batch_before(span.offsets.end).await? {
                if let Some(found) = first_at(&batch, offset, timestamp)? {
                    return Ok(Some(found));
                }
            }
        }
        offset = span.offsets.end;
    }
    Ok(None)
}

/// A walk that has passed only earlier records, if the time index has an entry for that and the batch that
/// it points to confirms it.
async fn skip_by_index(log: &RemoteLog, span: &Span, timestamp: i64) -> Result<Option<Walk>> {
    let index = hints(log.storage(), &span.segment, IndexType::Timestamp).await?;
    let entry = time_index_floor(&index, span.segment.start_offset(), timestamp);
    let Some((indexed, offset)) = entry.filter(|(_, offset)| span.offsets.contains(offset)) else {
        return Ok(None);
    };
    let mut walk = Walk::new(log.clone(), offset).await?;
    let batch = walk.next_batch().await?;
    let right = batch.is_some_and(|b| b.base_offset() <= offset && b.newest_timestamp() == indexed);
    Ok(right.then_some(walk))
}

/// The first record of `batch`, from offset `from` on, that has `timestamp` or a later one.
pub(crate) fn first_at(batch: &Batch, from: i64, timestamp: i64) -> Result<Option<i64>> {
    if batch.newest_timestamp() < timestamp {
        return Ok(None);
    }
    if !batch.is_kafka() {
        return Ok(Some(batch.base_offset().max(from)));
    }
    let mut records = batch.records()?.into_iter();
    let found = records.find(|record| record.offset >= from && record.timestamp >= timestamp);
    Ok(found.map(|record| record.offset))
}
