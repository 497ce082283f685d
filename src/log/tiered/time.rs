//! From a timestamp to an offset, across both tiers.

use super::TieredLog;
use crate::Result;
use crate::log::LogSource;
use crate::log::remote::first_at;

impl TieredLog {
    /// The first offset whose record has `timestamp` or a later one, in milliseconds since the Unix
    /// epoch; `None` if there is none below the high watermark.
    ///
    /// The cold tier answers from its indexes. What is not tiered yet is read through.
    pub async fn offset_for_timestamp(&self, timestamp: i64) -> Result<Option<i64>> {
        let view = self.view().await?;
        let cold = self.cold.under(&view.history);
        // Before the search, which then covers at least this much.
        let tiered = cold.view().await?;
        let mut offset = match cold.offset_for_timestamp(timestamp).await? {
            _ if tiered.start > view.start && view.local_start == view.start => view.start,
            Some(found) if found < view.start => view.start,
            Some(found) => return Ok(Some(found).filter(|found| *found < view.high_watermark)),
            None => tiered.high_watermark.max(view.start),
        };
        while offset < view.high_watermark {
            let page = self.scan(offset).await?;
            for batch in &page.batches {
                if let Some(found) = first_at(batch, offset, timestamp)? {
                    return Ok(Some(found));
                }
            }
            offset = page.next_offset;
        }
        Ok(None)
    }
}
