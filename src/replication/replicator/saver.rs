//! Saves the acknowledged position: at once after an idle period, then at most once per interval.

use std::sync::atomic::Ordering::Relaxed;

use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::reader::BACKOFF;
use super::{Replication, Sink};
use crate::Result;
use crate::replication::Cursor;

pub(super) struct Saver<'a> {
    pub shared: &'a Replication,
    pub cursor: &'a mut Cursor,
    pub sink: &'a dyn Sink,
}

impl Saver<'_> {
    /// Keeps the cursor current until `done`. A save that has begun is finished.
    pub(super) async fn run(&mut self, done: &CancellationToken) -> Result<()> {
        let shared = self.shared;
        let mut backoff = BACKOFF;
        while !done.is_cancelled() {
            let changed = shared.acks.changed();
            let mut deleted_below = shared.deleted_below.subscribe();
            if !self.has_moved() && self.untold_deletion().is_none() {
                tokio::select! {
                    biased;
                    () = done.cancelled() => {}
                    () = changed => {}
                    _ = deleted_below.changed() => {}
                }
                continue;
            }
            let mut pause = shared.settings.save_interval;
            match Box::pin(self.save(true)).await {
                Ok(()) => backoff.reset(),
                Err(error) if error.is_retryable() => {
                    let partition = shared.reader.partition();
                    warn!(%partition, %error, "the cursor was not saved; trying again");
                    pause = pause.max(backoff.next_delay());
                }
                Err(error) => return Err(error),
            }
            done.run_until_cancelled(tokio::time::sleep(pause)).await;
        }
        Ok(())
    }

    /// Saves the acknowledged position to the cursor's own record, not to a group.
    pub(super) async fn finish(&mut self) -> Result<()> {
        if self.has_moved() || self.untold_deletion().is_some() || self.cursor.is_in_group() {
            self.save(false).await?;
        }
        Ok(())
    }

    pub(super) async fn save(&mut self, together: bool) -> Result<()> {
        let position = self.shared.acks.position();
        let history = self.shared.history();
        self.sink.checkpoint(position).await?;
        if together {
            self.cursor.save_together(position, &history).await?
        } else {
            self.cursor.save(position, &history).await?
        }
        let progress = &self.shared.progress;
        progress.send_modify(|progress| progress.saved = position);
        self.forward_deletion().await
    }

    /// Tells the sink of records that were deleted, as far as the saved cursor has passed them.
    pub(super) async fn forward_deletion(&self) -> Result<()> {
        if let Some(offset) = self.untold_deletion() {
            self.sink.delete_records(offset).await?;
            self.shared.sink_deleted_below.store(offset, Relaxed);
        }
        Ok(())
    }

    fn untold_deletion(&self) -> Option<i64> {
        let known = *self.shared.deleted_below.borrow();
        let offset = known.min(self.cursor.saved().position.offset);
        (offset > self.shared.sink_deleted_below.load(Relaxed)).then_some(offset)
    }

    fn has_moved(&self) -> bool {
        self.shared.acks.position() != self.cursor.saved().position
    }
}
