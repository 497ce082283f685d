//! The replicator's side of the source: reads that are retried when following.

use std::time::Duration;

use tracing::warn;

use crate::backoff::Backoff;
use crate::format::Position;
use crate::log::LogView;
use crate::replication::budget::Lease;
use crate::replication::{Delivery, ReadBuffer};
use crate::storage::TopicIdPartition;
use crate::{Error, ErrorKind, Result};

/// What a Kafka follower asks of a partition at a time.
const PAGE_BYTES: u64 = 1 << 20;

/// The memory to track a batch until it is acknowledged, beyond its bytes.
const SHIPMENT_BYTES: u64 = 512;

/// A page, and its part of the budget if there is one.
pub(super) type Leased = (Delivery, Option<Lease>);

/// Short enough that one hiccup goes unnoticed.
pub(super) const PAUSE: Duration = Duration::from_millis(100);

/// The limit bounds both the load on whatever is failing and how late its recovery is seen.
pub(super) const BACKOFF: Backoff = Backoff::new(PAUSE, Duration::from_secs(10));

#[derive(Debug, Clone)]
pub(super) struct SourceReader {
    pub buffer: ReadBuffer,
    pub follow: bool,
}

impl SourceReader {
    pub(super) fn partition(&self) -> &TopicIdPartition {
        self.buffer.source().partition()
    }

    pub(super) async fn view(&self) -> Result<LogView> {
        let mut backoff = BACKOFF;
        loop {
            match self.buffer.source().view().await {
                Ok(view) => return Ok(view),
                Err(error) => self.back_off(error, &mut backoff).await?,
            }
        }
    }

    /// What comes after `position`, or `None` if the reader is caught up and does not follow. The page is empty if
    /// all that is new is a deletion of records past `deleted_below`.
    pub(super) async fn page(
        &self,
        position: Position,
        deleted_below: i64,
    ) -> Result<Option<Leased>> {
        let mut backoff = BACKOFF;
        loop {
            // A source and a sink that are always ready would otherwise never yield the thread.
            tokio::task::yield_now().await;
            let waited = match Box::pin(self.read(position, deleted_below)).await {
                Ok(Some(page)) => return Ok(Some(page)),
                Ok(None) if !self.follow => return Ok(None),
                Ok(None) => {
                    self.buffer
                        .wait_or_deletion(position, Some(deleted_below))
                        .await
                }
                Err(error) => Err(error),
            };
            if let Err(error) = waited {
                self.wait_to_retry(error, position, &mut backoff).await?;
            }
        }
    }

    async fn read(&self, position: Position, deleted_below: i64) -> Result<Option<Leased>> {
        let mut lease = self.buffer.budget().map(|budget| budget.lease(PAGE_BYTES));
        let max_bytes = lease.as_ref().map_or(PAGE_BYTES, Lease::bytes);
        let mut page = self.buffer.read(position, max_bytes as usize).await?;
        if let Some(lease) = &mut lease {
            // Small batches cost more to track than to hold, so fewer may fit than were read.
            let mut bytes = 0;
            let mut kept = 0;
            for batch in &page.batches {
                let cost = batch.size() as u64 + SHIPMENT_BYTES;
                if kept > 0 && bytes + cost > max_bytes {
                    page.next = page.view.history.position_at(batch.base_offset());
                    break;
                }
                (bytes, kept) = (bytes + cost, kept + 1);
            }
            page.batches.truncate(kept);
            lease.settle(bytes);
        }
        let is_news = page.next.offset > position.offset || page.view.deleted_below > deleted_below;
        Ok(is_news.then_some((page, lease)))
    }

    /// Waits until it is worth trying again after `error`, or returns it if it never will be.
    pub(super) async fn wait_to_retry(
        &self,
        error: Error,
        position: Position,
        backoff: &mut Backoff,
    ) -> Result<()> {
        if !self.follow || error.kind() != ErrorKind::BeyondEnd {
            return self.back_off(error, backoff).await;
        }
        // The pause is for a source whose reads lag its own view.
        tokio::time::sleep(PAUSE).await;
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
