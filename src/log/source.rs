//! What every log offers: a view of its extent, and pages of batches.

use std::ops::Range;
use std::time::Duration;

use async_trait::async_trait;

use crate::format::{Batch, EpochHistory, Position};
use crate::storage::TopicIdPartition;
use crate::{Error, ErrorKind, Result};

/// The poll interval for a source that has no change notification.
const POLL: Duration = Duration::from_millis(50);

/// One partition's log. A broker implements it for its hot log.
#[async_trait]
pub trait LogSource: Send + Sync {
    /// The partition that this is the log of.
    fn partition(&self) -> &TopicIdPartition;

    /// The log's extent at one moment. A read buffer asks on every read, so it should be cheap.
    async fn view(&self) -> Result<LogView>;

    /// A view for a reader at `offset`. What that reader does not depend on may be out of date or left
    /// out, so that it need not be waited for. The default is the whole [`view`](Self::view).
    async fn view_at(&self, offset: i64) -> Result<LogView> {
        let _ = offset;
        self.view().await
    }

    /// Reads whole batches, from the one that holds `offset` or else the first after it.
    ///
    /// A page has at most `max_bytes`, unless its first batch alone has more. An offset that the
    /// source no longer has is [`BelowStart`](ErrorKind::BelowStart), even if its view said
    /// otherwise a moment ago.
    async fn read(&self, offset: i64, max_bytes: usize) -> Result<Page>;

    /// Returns when the view may have become other than `seen`. Returning early is harmless. The
    /// default sleeps for 50 ms.
    async fn changed(&self, seen: &LogView) -> Result<()> {
        let _ = seen;
        tokio::time::sleep(POLL).await;
        Ok(())
    }
}

/// Batches in order, and the offset up to which they are complete.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// The first may begin below the offset that was asked for.
    pub batches: Vec<Batch>,
    /// Where to read next. Every batch of the log from the offset asked for up to here is in the
    /// page. If it is the offset asked for, the page covers nothing: at the high watermark the
    /// reader has caught up, and below it the reader should retry.
    pub next_offset: i64,
}

impl Page {
    /// A page that is complete up to `next_offset`.
    pub fn new(batches: Vec<Batch>, next_offset: i64) -> Self {
        Self {
            batches,
            next_offset,
        }
    }

    /// Drops the batches that reach past `end`, and caps `next_offset` to match.
    pub(crate) fn cut_at(&mut self, end: i64) {
        let kept = self.batches.partition_point(|b| b.next_offset() <= end);
        let cut = self.batches.get(kept).map_or(end, Batch::base_offset);
        self.batches.truncate(kept);
        self.next_offset = self.next_offset.min(end).min(cut);
    }
}

/// A log's extent and timeline at one moment.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct LogView {
    /// The oldest offset that is retained, in any tier.
    pub start: i64,
    /// The oldest offset in the hot tier.
    pub local_start: i64,
    /// Reads stop here.
    pub high_watermark: i64,
    /// The leader epochs, from `start` on.
    pub history: EpochHistory,
    /// Whether the source knows only its own files, so that older offsets may be in a cold tier.
    pub local_only: bool,
    /// Records below this offset were deleted on request, as by Kafka's `DeleteRecords`, and copies of
    /// the log should drop them too. Retention does not raise it.
    pub deleted_below: i64,
}

impl LogView {
    /// A log that has `offsets`, up to its high watermark, and has them all locally.
    pub fn new(offsets: Range<i64>, history: EpochHistory) -> Self {
        Self {
            start: offsets.start,
            local_start: offsets.start,
            high_watermark: offsets.end,
            history,
            local_only: false,
            deleted_below: 0,
        }
    }

    /// Says that the offsets below `local_start` are only in the cold tier.
    #[must_use]
    pub fn with_local_start(mut self, local_start: i64) -> Self {
        self.local_start = local_start;
        self
    }

    /// Says that the records below `offset`, which is not above the start, were deleted on request.
    #[must_use]
    pub fn with_deleted_below(mut self, offset: i64) -> Self {
        self.deleted_below = offset;
        self
    }

    /// Says that the source does not know of a cold tier. A [`TieredLog`](super::TieredLog) then
    /// takes the older offsets and their epochs from the bucket; otherwise `start` is final.
    #[must_use]
    pub fn local_only(mut self) -> Self {
        self.local_only = true;
        self
    }

    /// Checks that a reader at `position` can go on in this log.
    ///
    /// # Errors
    ///
    /// - [`BelowStart`](ErrorKind::BelowStart), with the offsets that are gone.
    /// - [`Diverged`](ErrorKind::Diverged) if it has read from a dead branch, with the offsets that
    ///   are known to be dead. A position alone may not reveal all of them.
    /// - [`BeyondEnd`](ErrorKind::BeyondEnd) if it is ahead on the same timeline or in a newer epoch.
    ///   The source may only be behind, so this is no reason to discard anything.
    pub fn check(&self, position: Position) -> Result<()> {
        let Position { offset, epoch } = position;
        let start = self.start;
        let end = self.high_watermark;
        if offset < start {
            let message = format!("offset {offset} is below the log start {start}");
            return Err(Error::new(ErrorKind::BelowStart, message).with_offsets(offset..start));
        }
        if let Some(epoch) = epoch.filter(|_| !self.history.is_empty() || offset != start) {
            let Some((known, epoch_end)) = self.history.end_of_epoch(epoch, i64::MAX) else {
                let message = format!("the log does not know epoch {epoch}, of offset {offset}");
                return Err(Error::new(ErrorKind::BeyondEnd, message));
            };
            if known < epoch || epoch_end < offset {
                let message = format!(
                    "offset {offset} on epoch {epoch} is on a dead branch: epoch {known} ends at \
                     {epoch_end}"
                );
                let dead = epoch_end.min(offset)..offset;
                return Err(Error::new(ErrorKind::Diverged, message).with_offsets(dead));
            }
        }
        if offset > end {
            let message = format!("offset {offset} is beyond the log end {end}");
            return Err(Error::new(ErrorKind::BeyondEnd, message));
        }
        Ok(())
    }
}

/// The error for offsets that a log should have and no segment does.
pub(crate) fn hole(offsets: Range<i64>) -> Error {
    let first = offsets.start;
    let last = offsets.end - 1;
    let message = format!("offsets {first} to {last} are missing: no segment has them");
    Error::new(ErrorKind::Missing, message).with_offsets(offsets)
}

/// Checks a batch's epoch, which its CRC does not cover. Kafka's -1 is a batch with none.
pub(crate) fn check_epoch(batch: &Batch, history: &EpochHistory) -> Result<()> {
    let offset = batch.base_offset();
    let epoch = batch.epoch();
    match history.epoch_at(offset) {
        Some(expected) if epoch != expected && epoch != -1 => Err(Error::corrupt(format!(
            "the batch at offset {offset} has epoch {epoch}, where the history has {expected}"
        ))),
        _ => Ok(()),
    }
}
