//! From a timestamp to an offset.

use super::RemoteLog;
use super::timeline::{Span, hints};
use super::walk::{Walk, is_gone};
use crate::format::{Batch, time_index_floor};
use crate::log::LogView;
use crate::log::catalog::Depth;
use crate::storage::IndexType;
use crate::{Error, Result};

impl RemoteLog {
    /// The first offset whose record has `timestamp` or a later one, in milliseconds since the Unix
    /// epoch; `None` if the tiered log has no such record.
    ///
    /// A hole is an error if the record may have been in it. That is ruled out if a record with an
    /// earlier timestamp follows the hole.
    pub async fn offset_for_timestamp(&self, timestamp: i64) -> Result<Option<i64>> {
        let view = self.view().await?;
        let found = self.find_time(&view, timestamp).await;
        let depth = match &found {
            Ok(None) => Depth::Newest,
            Err(error) if is_gone(error) => Depth::Whole,
            _ => return found,
        };
        self.timeline.catalog.refresh(depth).await?;
        match self.view().await? {
            same if same == view && found.is_ok() => found,
            view => self.find_time(&view, timestamp).await,
        }
    }

    async fn find_time(&self, view: &LogView, timestamp: i64) -> Result<Option<i64>> {
        let mut offset = view.start;
        // The last hole, and whether an earlier record is known to follow it.
        let mut hole: Option<(Error, bool)> = None;
        while offset < view.high_watermark {
            let span = match self.require(view, offset).await {
                Ok(span) => span,
                Err(error) => {
                    offset = error
                        .offsets()
                        .filter(|_| is_gone(&error))
                        .ok_or(error.clone())?
                        .end;
                    hole = Some((error, false));
                    continue;
                }
            };
            // A segment has no greatest timestamp if a broker tiered batches that have none.
            let newest = span.segment.max_timestamp();
            if (newest >= timestamp || newest < 0)
                && let Some(found) = self.search(&span, timestamp).await?
            {
                return match hole {
                    Some((error, false)) if self.begins_after(&span, timestamp).await? => {
                        Err(error)
                    }
                    _ => Ok(Some(found)),
                };
            }
            hole = hole.map(|(error, passed)| (error, passed || newest >= 0));
            offset = span.offsets.end;
        }
        hole.map_or(Ok(None), |(error, _)| Err(error))
    }

    /// Whether the first record of `span` is later than `timestamp`.
    async fn begins_after(&self, span: &Span, timestamp: i64) -> Result<bool> {
        let mut walk = Walk::new(self.clone(), span.offsets.start).await?;
        let records = walk.next_batch().await?.map(|batch| batch.records());
        let records = records.transpose()?.unwrap_or_default();
        Ok(records
            .first()
            .is_none_or(|first| first.timestamp > timestamp))
    }

    async fn search(&self, span: &Span, timestamp: i64) -> Result<Option<i64>> {
        let mut walk = match self.skip_by_index(span, timestamp).await? {
            Some(walk) => walk,
            None => Walk::new(self.clone(), span.offsets.start).await?,
        };
        while walk.offset() < span.offsets.end
            && let Some(batch) = walk.next_batch().await?
        {
            if let Some(found) = first_at(&batch, span.offsets.start, timestamp)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    /// A walk that has passed only earlier records, if the time index has an entry for that and the
    /// batch that it points to confirms it.
    async fn skip_by_index(&self, span: &Span, timestamp: i64) -> Result<Option<Walk>> {
        let index = hints(&*self.timeline.storage, &span.segment, IndexType::Timestamp).await?;
        let entry = time_index_floor(&index, span.segment.start_offset(), timestamp);
        let Some((indexed, offset)) = entry.filter(|(_, offset)| span.offsets.contains(offset))
        else {
            return Ok(None);
        };
        let mut walk = Walk::new(self.clone(), offset).await?;
        let batch = walk.next_batch().await?;
        let right =
            batch.is_some_and(|b| b.base_offset() <= offset && b.newest_timestamp() == indexed);
        Ok(right.then_some(walk))
    }
}

/// The first record of `batch`, from offset `from` on, that has `timestamp` or a later one.
pub(in crate::log) fn first_at(batch: &Batch, from: i64, timestamp: i64) -> Result<Option<i64>> {
    if batch.newest_timestamp() < timestamp {
        return Ok(None);
    }
    let mut records = batch.records()?.into_iter();
    let found = records.find(|record| record.offset >= from && record.timestamp >= timestamp);
    Ok(found.map(|record| record.offset))
}
