//! The upload of a Kafka partition folder, whose files may change while they are read.

use futures::future::BoxFuture;

use super::Inventory;
use super::branch::Branch;
use super::compare::compare;
use super::round::Round;
use super::runner::Runner;
use crate::log::kafka::{FolderState, UploadScope};
use crate::log::{Depth, PartitionFolder, Snapshot};
use crate::storage::Mark;
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

/// An upload fails if the folder's closed files change during this many rounds in a row.
const ROUNDS: usize = 4;

impl Round {
    /// Returns the state that was tiered.
    pub(super) fn upload<'a>(
        &'a mut self,
        folder: &'a PartitionFolder,
        scope: UploadScope,
    ) -> BoxFuture<'a, Result<FolderState>> {
        Box::pin(async move {
            let mut rounds = 0;
            loop {
                let state = FolderState::take(folder, scope).await?.stamped().await?;
                let Err(error) = self.upload_once(&state).await else {
                    return Ok(state);
                };
                rounds += 1;
                // Retention or the cleaner may have changed the files during the round.
                if rounds == ROUNDS || !(error.is_missing_file() || state.has_changed().await?) {
                    return Err(error);
                }
            }
        })
    }

    async fn upload_once(&mut self, state: &FolderState) -> Result<()> {
        let mut stored = self.log.fresh_snapshot(Depth::from(state.first())).await?;
        if stored.partition().has_topic_id() && stored.offsets().end == 0 {
            stored = self.log_before_topic_id(state).await?.unwrap_or(stored);
        }
        let local = self.inventory(state, &stored).await?;
        if state.has_changed().await? {
            let message = "its folder keeps changing while it is read";
            return Err(Error::new(ErrorKind::NotReady, message).context(self.log.partition()));
        }
        self.run(&local, &stored).await.map(drop)
    }

    async fn inventory(&self, state: &FolderState, stored: &Snapshot) -> Result<Inventory> {
        let state = state.clone();
        let tiered = stored.offsets();
        let known = self.cache.outlines.clone();
        blocking(move || state.inventory(tiered, &known)).await
    }

    /// An upgrade of Kafka gives a topic an id. If the folder was tiered before that, and goes on with the same
    /// records, it stays one log under the id that was derived from its name.
    async fn log_before_topic_id(&mut self, state: &FolderState) -> Result<Option<Snapshot>> {
        let Some((bucket, log)) = self.log.with_derived_id() else {
            return Ok(None);
        };
        let earlier = log.fresh_snapshot(Depth::WHOLE).await?;
        if earlier.offsets().end == 0 {
            return Ok(None);
        }
        let local = self.inventory(state, &earlier).await?;
        let same_log = async {
            let branch = Branch::of(&local, &earlier)?;
            let runner = Runner::new(&log, &branch);
            runner.check_owner(local.cluster_id.clone()).await?;
            let findings = compare(&log, &local, &branch, false, &mut self.cache.compared).await?;
            Ok::<_, Error>(findings.share_records || local.offsets.start == earlier.offsets().end)
        };
        match same_log.await {
            Ok(true) if self.settings.dry_run => self.log = log,
            Ok(true) => Mark::Derived.put(&bucket, self.log.partition()).await?,
            Err(error) if error.kind() != ErrorKind::Conflict => return Err(error),
            _ => self.report.warn([format!(
                "the store has another log of this name under topic id {}; they are kept apart, \
                 and readers choose by id",
                log.partition().topic_id()
            )]),
        }
        self.log.fresh_snapshot(Depth::WHOLE).await.map(Some)
    }
}
