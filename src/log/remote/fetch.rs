//! Reads bytes by offset, for a broker whose records segue cannot read.

use std::ops::Range;

use super::RemoteLog;
use super::walk::{is_gone, lost};
use crate::format::Position;
use crate::log::catalog::Depth;
use crate::storage::{IndexType, SegmentStream};
use crate::{Error, ErrorKind, Result};

/// The bytes of a segment, from [`RemoteLog::fetch`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Fetched {
    /// From the offset asked for to where the log leaves its segment. Any later records in it are on a
    /// dead branch. Fetch next at its end.
    pub offsets: Range<i64>,
    /// From the position that was chosen to the segment's end.
    pub bytes: SegmentStream,
}

impl RemoteLog {
    /// Streams the segment that has `offset`, and prefetches on into those that follow. It is `None` at
    /// the end of the log.
    ///
    /// `locate` is given the segment's offset index, as it was stored, and answers with the position at
    /// which to start. It is not called for a segment's first offset.
    ///
    /// # Errors
    ///
    /// Those of [`read`](Self::read), except that the bytes are not checked.
    pub async fn fetch(
        &self,
        offset: i64,
        locate: impl Fn(&[u8]) -> u64 + Send + Sync,
    ) -> Result<Option<Fetched>> {
        match self.try_fetch(offset, &locate).await {
            // The segment may have been replaced, or taken by retention.
            Err(error) if is_gone(&error) => self.timeline.catalog.refresh(Depth::Whole).await?,
            outcome => return outcome,
        }
        self.try_fetch(offset, &locate).await
    }

    async fn try_fetch(
        &self,
        offset: i64,
        locate: &(impl Fn(&[u8]) -> u64 + Sync),
    ) -> Result<Option<Fetched>> {
        let view = self.checked_view(Position::at(offset)).await?;
        if offset == view.high_watermark {
            return Ok(None);
        }
        let (span, timeline) = (self.require(&view, offset).await?, &self.timeline);
        let (storage, segment) = (&timeline.storage, &span.segment);
        let explain = |error: Error| match error.kind() {
            ErrorKind::NotFound => lost(&span, offset, error),
            _ => error,
        };
        let position = match offset > segment.start_offset() {
            true => locate(
                &storage
                    .fetch_index(segment, IndexType::Offset)
                    .await
                    .map_err(explain)?,
            ),
            false => 0,
        };
        let bytes = storage.fetch_with_successors(segment, None, timeline.clone(), position, None);
        let bytes = bytes.await.map_err(explain)?;
        Ok(Some(Fetched {
            offsets: span.offsets,
            bytes,
        }))
    }
}
