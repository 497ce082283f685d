//! The backup that a restore starts from: the cluster at the chosen time, and what becomes of its transactions.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use futures::future::try_join_all;

use super::download::LogDownload;
use super::topics::{INTERNAL, TRANSACTION_STATE};
use super::transactions::{Judge, LEAD, SKEW, Verdicts};
use crate::backup::cut::{LogState, LogStates};
use crate::backup::journal::RESTORE;
use crate::backup::metadata::Metadata;
use crate::backup::point::Point;
use crate::backup::source::RecordSources;
use crate::backup::spool::{Packs, Spool};
use crate::backup::window::Window;
use crate::backup::{Backup, LEFT_OUT, SHARE_GROUP_STATE};
use crate::format::Uuid;
use crate::log::Snapshot;
use crate::storage::{TopicIdPartition, TopicPartition};
use crate::time::show;
use crate::{Error, ErrorKind, Result, Segue};

/// A backup has stopped if segments were tiered this many milliseconds after its last cut.
const STALE: i64 = 10 * 60_000;

/// A topic that is younger than this many milliseconds may have no backup yet. A restore can lose records of that age.
const GRACE: i64 = 10_000;

/// Which backup, and which time.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Choice {
    pub(super) backup: Option<Uuid>,
    pub(super) is_ignored: bool,
    pub(super) until: Option<i64>,
}

pub(super) struct Origin {
    pub(super) backup: Backup,
    pub(super) until: Option<i64>,
    pub(super) point: Point,
    /// The cluster at its last cut.
    pub(super) newest: Point,
    pub(super) metadata: Metadata,
    pub(super) packs: Packs,
    pub(super) verdicts: Arc<Verdicts>,
    /// The time that transactions are decided by.
    pub(super) decided_by: i64,
    /// The logs just before any transaction was in doubt.
    certain: LogStates,
    /// The time that compacted logs are taken from.
    cleaned_by: i64,
    /// An error for each part of it that cannot be read.
    pub(super) problems: Vec<Error>,
}

impl Choice {
    /// The backup, and the cluster at its last cut. `None` if the bucket has none.
    async fn find(self, segue: &Segue) -> Result<Option<(Backup, Point)>> {
        let mut found = Vec::new();
        for backup in Backup::all(segue.bucket()).await? {
            if self
                .backup
                .is_none_or(|id| backup.owners().contains_key(&id))
            {
                found.extend(backup.newest().await?.map(|point| (backup, point)));
            }
        }
        let describe = |(backup, point): &(Backup, Point)| {
            let cluster = backup.cluster_id().unwrap_or("unknown");
            format!(
                "{} (of the cluster {cluster}, to {})",
                backup.id(),
                show(point.time)
            )
        };
        let problem = match (&found[..], self.backup, self.until) {
            ([_, _, ..], ..) => {
                let all = Vec::from_iter(found.iter().map(describe)).join(", ");
                format!("it has several backups, so choose one with --backup: {all}")
            }
            ([], Some(id), _) => format!("it has no backup {id}"),
            ([], _, Some(_)) => "it has no backup, so no time can be chosen".to_owned(),
            _ => return Ok(found.pop()),
        };
        Err(Error::invalid(problem).context(segue.bucket()))
    }
}

impl Origin {
    /// `scratch` is a folder for temporary files.
    pub(super) async fn load(
        segue: &Segue,
        choice: Choice,
        scratch: &Path,
    ) -> Result<Option<Self>> {
        if choice.is_ignored {
            return choice.until.map_or(Ok(None), |_| {
                Err(Error::invalid("only a backup has times to choose from"))
            });
        }
        let Some((backup, newest)) = choice.find(segue).await? else {
            return Ok(None);
        };
        let point = match choice.until {
            None => Some(newest.clone()),
            Some(until) if (newest.earliest..=newest.time).contains(&until) => {
                backup.point(until).await?
            }
            Some(_) => None,
        };
        let point = point.ok_or_else(|| {
            let (from, to) = newest.window().into_inner();
            let [until, from, to] = [choice.until.unwrap_or(0), from, to].map(show);
            Error::invalid(format!(
                "{until} cannot be restored: the backup reaches from {from} to {to}"
            ))
        })?;
        let ((metadata, lost), packs) =
            futures::try_join!(point.best_metadata(), Packs::list(&backup))?;
        let mut losses = Vec::from_iter(lost);
        if !losses.is_empty() {
            let unknown = point
                .logs
                .keys()
                .filter(|p| !metadata.topics.contains_key(&p.topic_id()));
            let names = BTreeSet::from_iter(unknown.map(TopicIdPartition::topic));
            let missing = |name| {
                Error::new(
                    ErrorKind::Missing,
                    format!("{name} is not restored: the metadata that is left lacks it"),
                )
            };
            losses.extend(names.into_iter().map(missing));
        }
        let mut origin = Self {
            problems: [&point.problems[..], &packs.problems, &losses].concat(),
            decided_by: point.time - LEAD,
            until: choice.until,
            verdicts: Arc::default(),
            certain: LogStates::new(),
            cleaned_by: 0,
            backup,
            point,
            newest,
            metadata,
            packs,
        };
        origin.problems.extend(origin.unfinished()?);
        origin.decide(segue, scratch).await?;
        Ok(Some(origin))
    }

    /// An error if the backup of a partition had yet to catch up for the first time. That takes a while once the backup is
    /// turned on, and after a restore until each partition has had a leader.
    fn unfinished(&self) -> Result<Option<Error>> {
        let restore = self
            .point
            .journals
            .iter()
            .find(|journal| journal.node == RESTORE);
        let is_unfinished = |(partition, created): &(TopicIdPartition, i64)| {
            let log = self.point.logs.get(partition);
            let is_due = *created < self.point.time - GRACE || (restore.is_some() && log.is_some());
            is_due
                && log.is_none_or(|log| log.as_of.is_none())
                && !LEFT_OUT.contains(&partition.topic())
        };
        let Some((partition, _)) = self.cut_times()?.into_iter().find(is_unfinished) else {
            return Ok(None);
        };
        let message = match restore {
            Some(restore) => format!(
                "the cluster that was last restored has not backed {partition} up; restore with --until {} for the cluster \
                 that it came from",
                show(restore.began)
            ),
            None => format!(
                "the backup had not yet caught up with {partition} by {}",
                show(self.point.time)
            ),
        };
        Ok(Some(Error::new(ErrorKind::Missing, message)))
    }

    pub(super) fn window(&self) -> Window {
        let millis = self.newest.cuts.last().map_or(0, |(_, cut)| cut.window);
        Window { millis }
    }

    /// A line for each thing that the cluster had, and the backup has not.
    pub(super) fn left_out(&self) -> Vec<String> {
        let withheld = Vec::from_iter(self.metadata.withheld.iter().map(String::as_str));
        let mut lines = Vec::from_iter((!withheld.is_empty()).then(|| {
            format!("these are not in the backup, which keeps secrets only if it is encrypted, and never a token: {}", withheld.join(", "))
        }));
        if self
            .metadata
            .topics
            .values()
            .any(|topic| topic.name == SHARE_GROUP_STATE)
        {
            lines.push("share groups are not restored".to_owned());
        }
        lines.extend(self.verdicts.margin.filter(|margin| *margin < SKEW).map(|margin| format!(
            "transactions of Kafka's older protocol are told apart by time, so the last of a producer may be torn if the \
             brokers' clocks differed by over {margin} ms"
        )));
        lines
    }

    /// Every partition that the cluster had, with the time of its cut. If it has none, that is when its topic was made.
    fn cut_times(&self) -> Result<Vec<(TopicIdPartition, i64)>> {
        let mut all = Vec::new();
        for (id, topic) in &self.metadata.topics {
            for number in 0..topic.partitions {
                let partition = TopicIdPartition::new(*id, &topic.name, number)?;
                let time = self.point.logs.get(&partition).and_then(|log| log.as_of);
                all.push((partition, time.unwrap_or(0).max(topic.created)));
            }
        }
        Ok(all)
    }

    async fn decide(&mut self, segue: &Segue, scratch: &Path) -> Result<()> {
        let window = self.window();
        let mut times = self.cut_times()?;
        let floor = (self.newest.earliest.min(self.point.time)
            - (window.retention() - window.millis))
            .max(self.point.first);
        let oldest = times
            .iter()
            .filter(|(p, _)| self.point.logs.contains_key(p))
            .map(|(_, time)| *time);
        self.cleaned_by = (oldest.fold(self.decided_by, i64::min) - 4 * SKEW).max(floor);
        let by_name =
            HashMap::<_, _>::from_iter(times.iter().map(|(p, time)| (p.name().clone(), *time)));
        times.retain(|(partition, _)| partition.topic() == TRANSACTION_STATE);
        let Some(oldest_cut) = times.iter().map(|(_, time)| *time).min() else {
            return Ok(());
        };
        let list = |partition: TopicIdPartition| async move {
            segue.checked_log(&partition).await?.known_snapshot().await
        };
        let stored =
            try_join_all(times.iter().map(|(partition, _)| list(partition.clone()))).await?;
        let whole = |stored: &Snapshot| Ok(LogDownload::whole(self.source(stored, false)?.0));
        let logs = stored.iter().map(whole).collect::<Result<Vec<_>>>()?;
        let spool = self.spool(&logs, scratch, &|_| {}).await?;

        // A topic that has been deleted holds nothing back.
        let cut_at =
            |partition: &TopicPartition| by_name.get(partition).copied().unwrap_or(i64::MAX);
        let mut judge = Judge::new(self.decided_by, floor, &cut_at);
        for (log, (partition, cut)) in logs.iter().zip(&times) {
            let mut pages = log.pages(segue, &spool).await?;
            while let Some(page) = pages.next().await? {
                for batch in page.iter().filter(|batch| !batch.is_control()) {
                    let read = batch
                        .records()?
                        .iter()
                        .try_for_each(|record| judge.read(record, *cut));
                    read.map_err(|error| error.context(partition))?;
                }
            }
            self.problems.extend(pages.losses);
        }
        let verdicts = judge.finish(oldest_cut);
        let certain = self
            .backup
            .point(verdicts.doubt_from.unwrap_or(floor))
            .await?;
        self.certain = certain.map(|point| point.logs).unwrap_or_default();
        self.decided_by = self.decided_by.min(oldest_cut).max(floor);
        self.verdicts = Arc::new(verdicts);
        self.problems.extend(spool.problems);
        Ok(())
    }

    /// Downloads what `logs` need of the packs.
    pub(super) async fn spool<'a>(
        &self,
        logs: impl IntoIterator<Item = &'a LogDownload>,
        scratch: &Path,
        progress: &(dyn Fn(u64) + Send + Sync),
    ) -> Result<Spool> {
        let wanted = Vec::from_iter(
            logs.into_iter()
                .map(|log| log.source.wanted(log.offsets.clone())),
        );
        let mut spool = Spool::new(scratch);
        spool
            .fill(&self.backup, &self.packs, &wanted, progress)
            .await
            .map(|()| spool)
    }

    /// The log to restore of the partition that has `stored`, and when it was cut. If it `is_tiered`, Kafka may have got
    /// further than a broker whose backup was behind.
    pub(super) fn source(
        &self,
        stored: &Snapshot,
        is_tiered: bool,
    ) -> Result<(RecordSources, Option<i64>)> {
        let cut = self.point.logs.get(stored.partition());
        let mut log = cut.cloned().unwrap_or_default();
        if log.as_of.is_none() || (is_tiered && self.until.is_none()) {
            self.add_later_segments(&mut log, stored)?;
        }
        Ok((
            RecordSources::new(stored, &log, &self.packs, self.cleaned_by),
            log.as_of,
        ))
    }

    fn add_later_segments(&self, log: &mut LogState, stored: &Snapshot) -> Result<()> {
        let (tiered, _) = stored.contents.guess_history();
        if tiered.latest_epoch() > log.history.latest_epoch() {
            log.follow(&tiered, log.offsets.start);
        }
        let mut start = stored.offsets().start;
        // An earlier run may have recorded where a coordinator's new log starts.
        if INTERNAL.contains(&stored.partition().topic()) {
            start = stored
                .segments()
                .next()
                .map_or(0, |first| first.start_offset());
        }
        let start = start.max(log.offsets.start);
        let all = stored.slice(start..i64::MAX, &log.history);
        let spans = all.spans(log.offsets.end.max(start)..i64::MAX);
        let last = spans
            .take_while(|span| span.segment.event_timestamp() <= self.until.unwrap_or(i64::MAX))
            .last();
        if let Some(time) = last.as_ref().map(|span| span.segment.event_timestamp())
            && time > self.newest.time + STALE
        {
            let cut = show(self.newest.time);
            let tiered = show(time);
            return Err(Error::new(
                ErrorKind::Conflict,
                format!(
                    "the backup ends at {cut}, but a segment was tiered at {tiered}; restore with --no-backup for all that is \
                 tiered, or with --until {cut} for the whole cluster as it was then"
                ),
            ));
        }
        log.offsets = start
            ..last
                .map_or(log.offsets.end, |span| span.offsets.end)
                .max(start);
        Ok(())
    }

    /// The first offset of `log` at which a marker may have to be changed.
    pub(super) fn first_in_doubt(&self, log: &Snapshot) -> i64 {
        let (offsets, Some(time)) = (log.offsets(), self.verdicts.doubt_from) else {
            return log.offsets().end;
        };
        let shared = |then: &LogState| {
            then.offsets
                .end
                .min(then.history.leaves(log.history()).unwrap_or(i64::MAX))
        };
        let cut = self.certain.get(log.partition()).map_or(0, shared);
        let tiered = log
            .spans(offsets.clone())
            .filter(|span| span.segment.event_timestamp() <= time);
        tiered
            .fold(cut, |end, span| end.max(span.offsets.end))
            .clamp(offsets.start, offsets.end)
    }
}
