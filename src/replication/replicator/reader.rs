//! The replicator's side of the source: reads that, when following, outlast its troubles.

use std::time::Duration;

use tracing::warn;

use crate::format::Position;
use crate::log::LogView;
use crate::replication::{Delivery, ReadBuffer};
use crate::storage::TopicIdPartition;
use crate::{Error, ErrorKind, Result};

/// What a Kafka follower asks of a partition at a time.
const PAGE_BYTES: usize = 1 << 20;

/// Short enough that one hiccup goes unnoticed.
const FIRST_DELAY: Duration = Duration::from_millis(100);

/// Bounds both the load on whatever is failing and how late its recovery is seen.
const LONGEST_DELAY: Duration = Duration::from_secs(10);

/// A delay that doubles with each failure in a row.
#[derive(Debug, Clone, Copy)]
pub(super) struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(FIRST_DELAY)
    }
}

impl Backoff {
    pub(super) fn next_delay(&mut self) -> Duration {
        let delay = self.0;
        self.0 = LONGEST_DELAY.min(delay * 2);
        delay
    }

    pub(super) async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }
}

#[derive(Debug, Clone)]
pub(super) struct Reader {
    pub buffer: ReadBuffer,
    pub follow: bool,
}

impl Reader {
    pub(super) fn partition(&self) -> &TopicIdPartition {
        self.buffer.source().partition()
    }

    pub(super) async fn view(&self) -> Result<LogView> {
        let mut backoff = Backoff::default();
        loop {
            match self.buffer.source().view().await {
                Ok(view) => return Ok(view),
                Err(error) => self.back_off(error, &mut backoff).await?,
            }
        }
    }

    /// What comes after `position`, or `None` if the reader is caught up and does not follow.
    pub(super) async fn page(&self, position: Position) -> Result<Option<Delivery>> {
        let mut backoff = Backoff::default();
        loop {
            // A source and a sink that are always ready would otherwise keep the thread.
            tokio::task::yield_now().await;
            let waited = match self.buffer.read(position, PAGE_BYTES).await {
                Ok(page) if page.next.offset > position.offset => return Ok(Some(page)),
                Ok(_) if !self.follow => return Ok(None),
                Ok(_) => self.buffer.wait(position).await,
                Err(error) => Err(error),
            };
            if let Err(error) = waited {
                self.ride_out(error, position, &mut backoff).await?;
            }
        }
    }

    /// Waits until it is worth trying again after `error`, or returns it if it never will be.
    pub(super) async fn ride_out(
        &self,
        error: Error,
        position: Position,
        backoff: &mut Backoff,
    ) -> Result<()> {
        if !self.follow || error.kind() != ErrorKind::BeyondEnd {
            return self.back_off(error, backoff).await;
        }
        // The pause is for a source whose reads lag its own view.
        Backoff::default().wait().await;
        match self.buffer.wait(position).await {
            Ok(()) => Ok(()),
            Err(error) => self.back_off(error, backoff).await,
        }
    }

    async fn back_off(&self, error: Error, backoff: &mut Backoff) -> Result<()> {
        if !self.follow || !error.is_retryable() {
            return Err(error);
        }
        warn!(partition = %self.partition(), %error, "replication is held up; trying again");
        backoff.wait().await;
        Ok(())
    }
}
