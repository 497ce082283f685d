//! One process that tiers a broker's disk, through any entry point of the library.

use std::fs;
use std::ops::Range;
use std::sync::Arc;

use segue::broker::{TieredPartition, TieringStatus, Tiers, TiersOptions};
use segue::format::{Batch, EpochHistory};
use segue::log::{ClosedSegment, LocalLog, RemoteLog, Retention, TieredLog, Tiering};
use segue::storage::TopicIdPartition;
use segue::{ErrorKind, Result, Segue};
use tokio::time::{sleep, timeout};

use crate::log::fixtures::{Folder, files, read_epochs};
use crate::support::{ms, secs};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Entry {
    /// `Tiering::upload`, and `apply_retention`.
    Folder,
    /// `Tiering::upload_segment`, and `apply_retention`.
    Segment,
    Tiers,
}

pub struct Writer {
    entry: Entry,
    log: RemoteLog,
    tiering: Tiering,
    broker: Option<(Tiers, TieredPartition)>,
    hot: Option<TieredLog>,
    /// What it last told `Tiers`.
    role: Option<(bool, EpochHistory)>,
    /// The segments below this have been given.
    pub given: i64,
    pub leads: bool,
    compacted: bool,
}

impl Writer {
    pub fn new(entry: Entry, segue: &Segue, partition: &TopicIdPartition, compacted: bool) -> Self {
        let broker = (entry == Entry::Tiers).then(|| {
            let options = TiersOptions::default().retention_interval(ms(100));
            let tiers = Tiers::new(segue, &options).unwrap();
            let partition = tiers.partition(partition);
            (tiers, partition)
        });
        let log = match &broker {
            Some((_, partition)) => partition.log(),
            None => segue.log_through(Arc::new(segue.clone()), partition.clone()),
        };
        Self {
            entry,
            // A folder has the cleaner's checkpoint to say so.
            tiering: Tiering::new(&log).compacted(compacted && entry != Entry::Folder),
            log,
            broker,
            hot: None,
            role: None,
            given: 0,
            leads: true,
            compacted,
        }
    }

    /// The offset below which it has been told that its files are not needed.
    pub fn deletable(&self) -> i64 {
        let status = self
            .broker
            .as_ref()
            .map(|(_, partition)| partition.status());
        status.map_or(self.given, |status| status.borrow().deletable_below)
    }

    /// Takes note of the disk's history, as a broker does at once.
    pub fn learn(&mut self, disk: &Folder) -> EpochHistory {
        let history = EpochHistory::new(read_epochs(disk.path())).unwrap();
        let old = self.role.replace((self.leads, history.clone()));
        if let Some((_, old)) = &old {
            let differs = |at: &i64| old.epoch_at(*at) != history.epoch_at(*at);
            self.given = (0..self.given).find(differs).unwrap_or(self.given);
        }
        if old != self.role {
            self.begin_term();
        }
        history
    }

    fn begin_term(&self) {
        match (&self.broker, self.role.clone()) {
            (Some((_, partition)), Some((true, history))) => partition.lead(history),
            (Some((_, partition)), Some((false, history))) => partition.follow(history),
            _ => {}
        }
    }

    /// Tiers the closed files, and fails if any offset is lost.
    pub async fn tier(&mut self, disk: &Folder) -> Result<()> {
        let history = self.learn(disk);
        let closed = self.closed(disk);
        let end = closed.last().map_or(0, |last| last.end);
        if self.entry == Entry::Folder {
            Box::pin(self.tiering.upload(&disk.open().await)).await?;
            self.given = end;
            return Ok(());
        }
        let hot = Arc::new(LocalLog::open(disk.path()).await?);
        self.hot = Some(TieredLog::new(hot, self.log.clone())?);
        let Some((_, partition)) = &self.broker else {
            let mut outcome = Ok(());
            let given = self.given;
            // The last is given again, for any records that were deleted since.
            for offsets in closed.into_iter().filter(|o| o.end > given || o.end == end) {
                let file = disk.file(offsets.start, "log");
                let span = offsets.start..=offsets.end - 1;
                match Box::pin(self.tiering.upload_segment(file, span, &history)).await {
                    Err(error) if error.is_retryable() => return Err(error),
                    Err(error) if error.kind() != ErrorKind::BelowStart => {
                        outcome = outcome.and(Err(error))
                    }
                    _ => (outcome, self.given) = (Ok(()), offsets.end),
                }
            }
            return outcome;
        };
        let given = self.given;
        for offsets in closed.into_iter().filter(|offsets| offsets.end > given) {
            if offsets.start > self.given {
                self.begin_term();
            }
            let segment = ClosedSegment::file(
                disk.file(offsets.start, "log"),
                offsets.start..=offsets.end - 1,
            );
            partition.segment_closed(if self.compacted {
                segment.compacted()
            } else {
                segment
            })?;
            self.given = offsets.end;
        }
        self.settle(2).await
    }

    /// Waits for at least `seconds`, and at most until `Tiers` has come back from its longest pause.
    async fn settle(&self, seconds: u64) -> Result<()> {
        sleep(secs(seconds)).await;
        let mut status = self.broker.as_ref().unwrap().1.status();
        let is_done = |status: &TieringStatus| match &status.error {
            Some(error) => error.kind() == ErrorKind::Diverged,
            None => status.lag_segments == 0 || !self.leads,
        };
        let has_ended = timeout(secs(70), status.wait_for(is_done)).await.is_ok();
        status.borrow().error.clone().map_or(Ok(()), Err)?;
        assert!(has_ended, "it has stopped with no error");
        Ok(())
    }

    /// Returns the cursor that holds it back, if any.
    pub async fn retain(&self, rule: Retention) -> Result<Option<String>> {
        let Some((_, partition)) = &self.broker else {
            self.role
                .iter()
                .for_each(|(_, history)| self.log.set_history(history.clone()));
            return Ok(Box::pin(self.log.apply_retention(rule)).await?.held_by);
        };
        partition.set_retention(rule.into());
        let outcome = self.settle(30).await;
        let held_by = partition.status().borrow().held_by.clone();
        partition.set_retention(Default::default());
        outcome.map(|()| held_by)
    }

    /// The offsets of each closed file, as its broker knows them.
    fn closed(&self, disk: &Folder) -> Vec<Range<i64>> {
        let logs = files(disk.path(), ".log");
        let base = |index: usize| {
            logs[index]
                .file_stem()
                .unwrap()
                .to_str()
                .unwrap()
                .parse()
                .unwrap()
        };
        let end = |index: usize| {
            let batches = Batch::parse_all(fs::read(&logs[index]).unwrap().into());
            let last = batches
                .ok()
                .and_then(|mut all| all.pop())
                .filter(|_| !self.compacted);
            last.map_or(base(index + 1), |last| last.next_offset())
        };
        (0..logs.len() - 1)
            .map(|index| base(index)..end(index))
            .collect()
    }
}
