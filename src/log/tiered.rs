//! A hot log and its cold tier as one log.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::source::hole;
use super::{LogSource, LogView, Page, RemoteLog};
use crate::format::Position;
use crate::storage::TopicIdPartition;
use crate::{Error, ErrorKind, Result};

/// Reads from a hot source, and below its local start from the [`RemoteLog`].
///
/// The hot source's epoch history and high watermark govern both tiers: it
/// [sets the history](RemoteLog::set_history) of the remote log.
pub struct TieredLog {
    hot: Arc<dyn LogSource>,
    cold: RemoteLog,
    /// The local start for which the catalog was last refreshed.
    refreshed_for: Mutex<Option<i64>>,
}

impl TieredLog {
    /// Joins the two, which must be of the same partition and topic id.
    pub fn new(hot: Arc<dyn LogSource>, cold: RemoteLog) -> Result<Self> {
        let (local, remote) = (hot.partition(), cold.partition());
        if local != remote {
            let (local_id, remote_id) = (local.topic_id(), remote.topic_id());
            return Err(Error::invalid(format!(
                "the hot log is {local} of topic id {local_id}, but the remote log is {remote} of \
                 topic id {remote_id}"
            )));
        }
        let refreshed_for = Mutex::new(None);
        Ok(Self {
            hot,
            cold,
            refreshed_for,
        })
    }

    /// The cold tier, for its aborted transactions, its timestamps and its retention.
    pub fn cold(&self) -> &RemoteLog {
        &self.cold
    }

    /// The joined view, and the cold tier's own.
    async fn join(&self, hot: &LogView) -> Result<(LogView, LogView)> {
        let mut view = hot.clone();
        if hot.local_only {
            view.history = self
                .cold
                .timeline
                .bucket_history()
                .await?
                .extended(&hot.history);
            (view.start, view.local_only) = (0, false);
        }
        self.cold.set_history(view.history.clone());
        let cold = self.cold.under(&view.history).view().await?;
        let oldest = match cold.start < cold.high_watermark {
            true => cold.start.min(hot.local_start),
            // A host that counts offsets below its local start is believed: they are missing.
            false if !hot.local_only && cold.high_watermark == 0 => hot.start,
            false => hot.local_start,
        };
        view.start = view.start.max(oldest);
        Ok((view, cold))
    }

    async fn read_cold(&self, view: &LogView, offset: i64, max_bytes: usize) -> Result<Page> {
        let cold = self.cold.under(&view.history);
        if cold.view().await?.high_watermark <= offset {
            // It may have been tiered, and deleted locally, since the catalog was last refreshed.
            cold.refresh().await?;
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
        let hot = self.hot.view().await?;
        match self.join(&hot).await {
            // The host's own view will do for its hot offsets; a cold read says "not ready" itself.
            Err(error) if error.kind() == ErrorKind::NotReady && !hot.local_only => Ok(hot),
            // The catalog must know of what has left the hot log, or it would seem to be lost.
            Ok((_, cold))
                if hot.local_only
                    && cold.high_watermark < hot.local_start
                    && *self.refreshed_for.lock() != Some(hot.local_start) =>
            {
                self.cold.refresh().await?;
                *self.refreshed_for.lock() = Some(hot.local_start);
                Ok(self.join(&hot).await?.0)
            }
            joined => Ok(joined?.0),
        }
    }

    async fn read(&self, offset: i64, max_bytes: usize) -> Result<Page> {
        let checked_view = || async {
            let view = self.view().await?;
            view.check(Position::at(offset))
                .map_err(|error| error.context(self.partition()))?;
            Ok::<_, Error>(view)
        };
        let mut view = checked_view().await?;
        let hot = match offset >= view.local_start {
            true => Some(self.hot.read(offset, max_bytes).await),
            false => None,
        };
        let mut page = match hot {
            None => self.read_cold(&view, offset, max_bytes).await?,
            // A file went away before the local start moved.
            Some(Err(error))
                if matches!(error.kind(), ErrorKind::BelowStart | ErrorKind::NotFound)
                    || error.is_missing_file() =>
            {
                view = checked_view().await?;
                self.read_cold(&view, offset, max_bytes).await?
            }
            Some(page) => page?,
        };
        page.cut_at(view.high_watermark);
        page.next_offset = page.next_offset.max(offset);
        Ok(page)
    }

    async fn changed(&self, seen: &LogView) -> Result<()> {
        // In this order, so that a change between the two looks is not slept through.
        let hot = self.hot.view().await?;
        if self.view().await? == *seen {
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
