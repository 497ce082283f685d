//! A hot log and its cold tier as one log.

mod transactions;

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::OptionFuture;
use parking_lot::Mutex;

use self::transactions::Untiered;
use super::catalog::Depth;
use super::remote::first_at;
use super::source::{check_epoch, hole};
use super::{LogSource, LogView, Page, RemoteLog};
use crate::format::{Batch, EpochHistory, Position};
use crate::storage::TopicIdPartition;
use crate::task::TaskLock;
use crate::{Error, ErrorKind, Result};

/// Bytes that a scan of the log reads at a time.
const SCAN_BYTES: usize = 1 << 20;

/// Reads from a hot source, and below its local start from the [`RemoteLog`].
///
/// The hot source's epoch history and high watermark govern both tiers: it
/// [sets the history](RemoteLog::set_history) of the remote log. A read of the hot log never waits for
/// the remote one. A [`Tiers`](crate::broker::Tiers) that the remote log came from learns of the hot log's
/// [deleted records](LogView::with_deleted_below).
#[derive(Clone)]
pub struct TieredLog {
    hot: Arc<dyn LogSource>,
    cold: RemoteLog,
    /// For a hot log that knows only its own files: the last joined view.
    joined: Arc<Mutex<Option<LogView>>>,
    untiered: TaskLock<Option<Untiered>>,
}

impl TieredLog {
    /// Joins the two, which must be of the same partition and topic id.
    pub fn new(hot: Arc<dyn LogSource>, cold: RemoteLog) -> Result<Self> {
        let local = hot.partition();
        let remote = cold.partition();
        if local != remote {
            let local_id = local.topic_id();
            let remote_id = remote.topic_id();
            return Err(Error::invalid(format!(
                "the hot log is {local} of topic id {local_id}, but the remote log is {remote} of \
                 topic id {remote_id}"
            )));
        }
        *cold.timeline.hot.lock() = Some(Arc::downgrade(&hot));
        Ok(Self {
            hot,
            cold,
            joined: Arc::default(),
            untiered: TaskLock::default(),
        })
    }

    /// The cold tier alone.
    pub fn cold(&self) -> &RemoteLog {
        &self.cold
    }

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

    /// `hot`, with what is known of the cold tier without waiting for it.
    fn without_waiting(&self, mut hot: LogView) -> LogView {
        if !hot.local_only {
            self.cold.set_history(hot.history.clone());
            let cold = self.cold.under(&hot.history);
            // The host's log start is trusted unless the offsets below its local start are known to
            // be deleted. If they are merely absent, they are reported as missing.
            let stored = cold.timeline.catalog.stored();
            if stored.is_none_or(|stored| stored.is_loaded())
                && let Some(Ok(cold)) = cold.view_at(-1).now_or_never()
            {
                hot.deleted_below = hot.deleted_below.max(cold.deleted_below);
                hot.start = hot.start.max(cold.start.min(hot.local_start));
            }
        } else if let Some(joined) = &*self.joined.lock() {
            hot.history = joined.history.continued_by(&hot.history);
            if joined.local_start == hot.local_start && joined.deleted_below >= hot.deleted_below {
                (hot.start, hot.deleted_below) = (joined.start, joined.deleted_below);
                hot.local_only = false;
                self.cold.set_history(hot.history.clone());
            }
        }
        hot
    }

    /// The hot log's branch. Where compaction has left the two tiers unsure of an epoch's start, the
    /// bucket's is taken, unless a hot batch shows otherwise.
    async fn join_history(&self, hot: &LogView) -> Result<EpochHistory> {
        let stored = self.cold.timeline.stored(i64::MAX).await?;
        let stored = &stored.view()?.history;
        let history = stored.continued_by(&hot.history);
        let offsets = hot.local_start..hot.high_watermark;
        if let Some(offset) = history.first_difference(&hot.history, offsets)
            && let Some(batch) = self.hot.read(offset, 1).await?.batches.first()
            && check_epoch(batch, &history).is_err()
        {
            return Ok(stored.extended(&hot.history));
        }
        Ok(history)
    }

    /// The view of both tiers, for a hot log that knows only its own files.
    async fn join(&self, hot: &LogView) -> Result<LogView> {
        let cold_view = || async {
            let history = self.join_history(hot).await?;
            self.cold.under(&history).view().await
        };
        let mut cold = cold_view().await?;
        // The catalog must include the segments that have left the hot log, or they would seem
        // lost.
        let seen = self.joined.lock().as_ref().map(|view| view.local_start);
        if cold.high_watermark < hot.local_start && seen != Some(hot.local_start) {
            self.cold.timeline.catalog.refresh(Depth::NEWEST).await?;
            cold = cold_view().await?;
        }
        let mut oldest = hot.local_start;
        if cold.start < cold.high_watermark {
            oldest = oldest.min(cold.start);
        }
        let deleted_below = hot.deleted_below.max(cold.deleted_below.min(oldest));
        let view = LogView::new(oldest.max(deleted_below)..hot.high_watermark, cold.history)
            .with_local_start(hot.local_start)
            .with_deleted_below(deleted_below);
        self.cold.set_history(view.history.clone());
        *self.joined.lock() = Some(view.clone());
        Ok(view)
    }

    /// A view in which `offset` can be read. The catalog is refreshed before the offset is rejected
    /// as below the start.
    async fn checked_view(&self, offset: i64) -> Result<LogView> {
        let mut view = self.view_at(offset).await?;
        if (view.deleted_below..view.start).contains(&offset) {
            let hot = self.hot.view().await?;
            if hot.local_only || hot.start <= offset {
                self.cold.timeline.catalog.refresh(Depth::ENDS).await?;
                view = self.view_at(offset).await?;
            }
        }
        let checked = view.check(Position::at(offset));
        checked.map_err(|error| error.context(self.partition()))?;
        Ok(view)
    }

    /// Reads one page of a scan. It fails if the page makes no progress.
    async fn scan(&self, offset: i64) -> Result<Page> {
        let page = self.read(offset, SCAN_BYTES).await?;
        if page.next_offset > offset {
            return Ok(page);
        }
        let message = format!("the log has nothing at offset {offset} yet");
        Err(Error::new(ErrorKind::NotReady, message).context(self.partition()))
    }

    async fn read_cold(&self, view: &LogView, offset: i64, max_bytes: usize) -> Result<Page> {
        let cold = self.cold.under(&view.history);
        if cold.view_at(offset).await?.high_watermark <= offset {
            // It may have been tiered, and deleted locally, since the catalog was last refreshed.
            cold.timeline.catalog.refresh(Depth::NEWEST).await?;
            if cold.view().await?.high_watermark <= offset {
                // A new leader's segment may lie anywhere among the keys.
                cold.timeline.catalog.refresh(Depth::WHOLE).await?;
            }
            self.view().await?.check(Position::at(offset))?;
            if cold.view().await?.high_watermark <= offset {
                let missing = offset..view.local_start.max(offset + 1);
                return Err(hole(missing).context(self.partition()));
            }
        }
        cold.read(offset, max_bytes).await
    }
}

#[async_trait]
impl LogSource for TieredLog {
    fn partition(&self) -> &TopicIdPartition {
        self.hot.partition()
    }

    async fn view(&self) -> Result<LogView> {
        self.view_at(-1).await
    }

    async fn view_at(&self, offset: i64) -> Result<LogView> {
        let hot = self.hot.view().await?;
        if hot.local_only && offset < hot.local_start {
            return self.join(&hot).await;
        }
        Ok(self.without_waiting(hot))
    }

    async fn read(&self, offset: i64, max_bytes: usize) -> Result<Page> {
        let mut view = self.checked_view(offset).await?;
        let hot = (offset >= view.local_start).then(|| self.hot.read(offset, max_bytes));
        let mut page = match OptionFuture::from(hot).await {
            None => self.read_cold(&view, offset, max_bytes).await?,
            // A file went away before the local start moved.
            Some(Err(error))
                if matches!(error.kind(), ErrorKind::BelowStart | ErrorKind::NotFound)
                    || error.is_missing_file() =>
            {
                self.view().await?;
                view = self.checked_view(offset).await?;
                self.read_cold(&view, offset, max_bytes).await?
            }
            // A file is lost or damaged, and the bucket may have it.
            Some(Err(error)) if error.is_loss() => self
                .read_cold(&view, offset, max_bytes)
                .await
                .or(Err(error))?,
            Some(page) => page?,
        };
        page.cut_at(view.high_watermark);
        if page.batches.iter().any(Batch::lacks_epoch) {
            // Nothing in them says which branch they are of.
            let now = self.view_at(offset).await?.history;
            if now
                .first_difference(&view.history, offset..page.next_offset)
                .is_some()
            {
                return self.read(offset, max_bytes).await;
            }
            page.batches
                .iter_mut()
                .for_each(|batch| batch.adopt_epoch(&now));
        }
        page.next_offset = page.next_offset.max(offset);
        Ok(page)
    }

    async fn changed(&self, seen: &LogView) -> Result<()> {
        // In this order, so that a change between the two checks is not missed.
        let hot = self.hot.view().await?;
        if self.without_waiting(hot.clone()) == *seen {
            self.hot.changed(&hot).await?;
        }
        Ok(())
    }
}

impl fmt::Debug for TieredLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TieredLog({})", self.partition())
    }
}
