//! From a timestamp to an offset.

use super::RemoteLog;
use super::timeline::{Span, hints};
use super::walk::Walk;
use crate::Result;
use crate::format::{Batch, time_index_floor};
use crate::storage::IndexType;

impl RemoteLog {
    /// The first offset whose record has `timestamp` or a later one, in milliseconds since the Unix
    /// epoch; `None` if the tiered log has no such record.
    pub async fn offset_for_timestamp(&self, timestamp: i64) -> Result<Option<i64>> {
        let view = self.view().await?;
        let mut offset = view.start;
        while offset < view.high_watermark {
            let span = self.timeline.require(&view, offset).await?;
            if span.segment.max_timestamp() >= timestamp
                && let Some(found) = self.search(&span, timestamp).await?
            {
                return Ok(Some(found));
            }
            offset = span.offsets.end;
        }
        Ok(None)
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
    /// batch which it names bears it out.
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
            batch.is_some_and(|b| b.base_offset() <= offset && b.max_timestamp() == indexed);
        Ok(right.then_some(walk))
    }
}

fn first_at(batch: &Batch, from: i64, timestamp: i64) -> Result<Option<i64>> {
    if batch.max_timestamp() < timestamp {
        return Ok(None);
    }
    let mut records = batch.records()?.into_iter();
    let found = records.find(|record| record.offset >= from && record.timestamp >= timestamp);
    Ok(found.map(|record| record.offset))
}
