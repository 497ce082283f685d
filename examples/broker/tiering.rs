//! All that this broker has to say about tiering.

use std::sync::Arc;
use std::time::Duration;

use segue::Result;
use segue::broker::{RetentionPolicy, TieredPartition, Tiers};
use segue::log::{ClosedSegment, LogSource, TieredLog};
use segue::replication::{ReadBuffer, State};

use super::hot::HotLog;

/// One broker's replica of one partition.
pub struct Replica {
    pub hot: Arc<HotLog>,
    /// Both tiers, for consumers; and the same behind a buffer, for other replicas.
    pub log: Arc<TieredLog>,
    pub buffer: ReadBuffer,
    tiering: TieredPartition,
}

impl Replica {
    pub fn new(hot: Arc<HotLog>, tiers: &Tiers, cursors: &State) -> Result<Self> {
        let tiering = tiers.partition(hot.partition());
        let week = RetentionPolicy::default().max_age(Duration::from_secs(7 * 24 * 3600));
        tiering.set_retention(week.wait_for_cursors(cursors.clone()));
        let log = Arc::new(TieredLog::new(hot.clone(), tiering.log())?);
        let buffer = ReadBuffer::with_budget(log.clone(), tiers.budget());
        Ok(Self {
            hot,
            log,
            buffer,
            tiering,
        })
    }

    pub fn elected(&self, leads: bool) {
        if leads {
            self.tiering.lead(self.hot.history())
        } else {
            self.tiering.follow(self.hot.history())
        }
    }

    /// Called when every replica has all that this one has.
    pub fn committed(&self) -> std::io::Result<()> {
        for (file, offsets) in self.hot.newly_closed() {
            self.tiering
                .segment_closed(ClosedSegment::file(file, offsets))?;
        }
        let below = self.tiering.status().borrow().deletable_below;
        self.hot.delete_below(below)
    }

    /// Waits until the files that end by `offset` are in the bucket, and deletes them.
    pub async fn offload(&self, offset: i64) -> std::io::Result<()> {
        let mut status = self.tiering.status();
        self.committed()?;
        while self.hot.has_file_below(offset) && status.changed().await.is_ok() {
            self.committed()?;
        }
        Ok(())
    }
}
