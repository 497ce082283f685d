//! Visits each led partition's segments: tiers the closed files that Kafka does not, and deletes what the window has passed.

use std::sync::Arc;

use rangemap::RangeSet;
use tokio::task::JoinSet;

use super::BrokerBackup;
use super::logs::{LedLog, Logs};
use crate::backup::cut::LogState;
use crate::format::EpochHistory;
use crate::log::kafka::segment_bases;
use crate::log::{BrokerLog, Depth, PartitionFolder, RemoteLog, Snapshot, Tiering};
use crate::storage::{LEASE, RemoteLogSegmentMetadata as Segment, TopicIdPartition, TopicKey};
use crate::task::{blocking, catch_panic};
use crate::{ErrorKind, Result, Segue};

/// Partitions that are visited at once. Their uploads share the memory that Kafka's own have.
const AT_ONCE: usize = 8;

/// What is known of a partition's segments, and when to look again.
#[derive(Debug)]
pub(super) struct Visits {
    log: RemoteLog,
    tiering: Tiering,
    /// When the last visit ended. `None` during one.
    last: Option<i64>,
    /// The log start at the last visit, and how far the segments reached from there.
    start: i64,
    end: i64,
}

impl Visits {
    pub(super) fn new(segue: &Segue, partition: &TopicIdPartition) -> Self {
        // It is the broker that would otherwise have to be protected.
        let log = segue.clone().force(true).unloaded_log(partition.clone());
        Self {
            tiering: Tiering::new(&log),
            log,
            last: Some(0),
            start: 0,
            end: 0,
        }
    }
}

/// What a partition's segments have.
#[derive(Debug)]
pub(super) struct SegmentCover {
    pub(super) partition: TopicIdPartition,
    pub(super) history: EpochHistory,
    pub(super) offsets: RangeSet<i64>,
    /// Where the broker's files began, before the bucket was listed.
    pub(super) first_file: i64,
}

pub(super) struct Visited(TopicIdPartition, i64, Result<SegmentCover>);

/// Takes in the visits that have ended, and starts those that are due, the waiting partitions' first.
pub(super) fn tend(
    shared: &Arc<BrokerBackup>,
    logs: &mut Logs,
    running: &mut JoinSet<Visited>,
    now: i64,
) {
    while let Some(Ok(Visited(partition, start, outcome))) = running.try_join_next() {
        let Some(visits) = logs
            .led
            .get_mut(partition.name())
            .map(|led| &mut led.visits)
        else {
            continue;
        };
        visits.last = Some(now);
        match outcome {
            Ok(stored) => {
                visits.end = stored
                    .offsets
                    .get(&start)
                    .map_or(start, |stretch| stretch.end);
                visits.start = start;
                logs.advance(partition.name(), &stored, now);
            }
            Err(error) => {
                if error.kind() != ErrorKind::NotReady {
                    tracing::warn!(%partition, %error, "its segments are not backed up yet");
                    visits.last = Some(now + shared.window.merge_interval() / 4);
                }
            }
        }
    }
    let mut due = Vec::from_iter(logs.led.values_mut().filter(|led| is_due(shared, led, now)));
    due.sort_by_cached_key(|led| (!led.waits, led.visits.last, led.partition().clone()));
    for led in due.into_iter().take(AT_ONCE.saturating_sub(running.len())) {
        let Some(state) = logs.states.get(led.partition()) else {
            continue;
        };
        led.visits.last = None;
        let tiering = led.visits.tiering.clone().compacted(led.is_compacted);
        let visit = SegmentVisit {
            shared: shared.clone(),
            log: BrokerLog(led.visits.log.clone()),
            folder: led.tail.folder().clone(),
            tiering: Some(tiering).filter(|_| !led.is_tiered),
            is_served: led.is_served,
            state: state.clone(),
        };
        let partition = led.partition().clone();
        let start = state.offsets.start;
        running.spawn(async move { Visited(partition, start, catch_panic(visit.run()).await) });
    }
}

fn is_due(shared: &BrokerBackup, led: &LedLog, now: i64) -> bool {
    let visits = &led.visits;
    let window = shared.window;
    let start = led.offsets.start;
    let active = led.tail.bases().last().copied().unwrap_or(0);
    let rest = if led.waits {
        0
    } else if start == 0 && active == 0 {
        return false;
    } else if led.is_tiered {
        window.expiry_interval()
    } else if visits.end.max(start) < active {
        window.merge_interval() / 4
    } else if visits.start < start.min(visits.end) {
        window.merge_interval()
    } else {
        window.expiry_interval()
    };
    visits.last.is_some_and(|last| last + rest < now)
}

struct SegmentVisit {
    shared: Arc<BrokerBackup>,
    log: BrokerLog,
    folder: PartitionFolder,
    /// `None` if Kafka tiers the partition.
    tiering: Option<Tiering>,
    /// Whether Kafka reads it from the bucket.
    is_served: bool,
    state: LogState,
}

impl SegmentVisit {
    async fn run(self) -> Result<SegmentCover> {
        let path = self.folder.path().to_owned();
        let log = &self.log.0;
        let first_file = blocking(move || segment_bases(&path))
            .await?
            .first()
            .copied();
        let stored = log.fresh_snapshot(Depth::ENDS).await?;
        let context = &self.shared.context;
        let topic = TopicKey::of(log.partition());
        let owner = context.claim(&topic, LEASE).await?;
        let is_ours =
            !BrokerLog::is_archive(&stored) || owner.has_adopted(log.partition().partition());
        if let Some(tiering) = &self.tiering {
            self.tier(
                tiering,
                &stored,
                is_ours.then(|| owner.taken_at.unwrap_or(0)),
                first_file,
            )
            .await?;
        }
        self.expire(is_ours).await?;
        let stored = log.known_snapshot().await?;
        let history = self.history_in(&stored);
        Ok(SegmentCover {
            partition: log.partition().clone(),
            offsets: stored.under(&history).layout.live.clone(),
            first_file: first_file.unwrap_or(0),
            history,
        })
    }

    fn history_in(&self, stored: &Snapshot) -> EpochHistory {
        stored.history().continued_by(&self.state.history)
    }

    /// `ours_since` is `None` for a log that `segue upload` keeps.
    async fn tier(
        &self,
        tiering: &Tiering,
        stored: &Snapshot,
        ours_since: Option<i64>,
        first_file: Option<i64>,
    ) -> Result<()> {
        let context = self.shared.context.clone();
        let start = self.state.offsets.start;
        let record_start = async || {
            let none = EpochHistory::default();
            if ours_since.is_some() && !self.log.is_recorded(start, &none).await? {
                self.log
                    .record_as(start, &none, first_file == Some(start))
                    .await?;
            }
            Ok::<_, crate::Error>(())
        };
        record_start().await?;
        let live = stored
            .under(&self.history_in(stored))
            .layout
            .live
            .get(&start)
            .cloned();
        let mut tiering = tiering.clone().broker_id(context.node_id());
        // Whatever its policy is now, its files must be compared with what a cleaner has left in the bucket.
        if stored.segments().any(Segment::is_compacted) {
            tiering = tiering.compacted(true);
        }
        // What a restored cluster began with holds for all of its cuts.
        let began = ours_since.filter(|since| *since > 0 && self.state.as_of.is_none());
        let clock = move || began.unwrap_or_else(|| context.now());
        let tiering = tiering.for_backup(live.map_or(start, |live| live.end), ours_since, clock);
        let report = tiering.upload_with_report(&self.folder).await?;
        for problem in report.problems() {
            tracing::warn!(partition = %self.folder.partition(), "{problem}");
        }
        record_start().await
    }

    /// Unless the log `is_ours`, only the backup's own copies go, and only those that have been replaced.
    async fn expire(&self, is_ours: bool) -> Result<()> {
        let Some(horizon) = self.shared.horizon.lock().clone() else {
            return Ok(());
        };
        let stored = self.log.0.known_snapshot().await?;
        let partition = self.log.0.partition();
        let Some(start) = horizon.start(partition, &self.state.history) else {
            return Ok(());
        };
        let start = if is_ours {
            start
        } else {
            stored.offsets().start
        };
        let is_needless = |segment: &&Segment| {
            let mut runs = segment.leader_epochs().runs(segment.offsets());
            let time = segment.event_timestamp();
            is_ours
                && runs.all(|(epoch, run)| horizon.needed(partition, epoch, run, time).is_empty())
        };
        let mut expired = Vec::from_iter(stored.segments().filter(is_needless).cloned());
        // Kafka may know either of two copies of a topic that it tiers, or has begun to tier during this visit.
        if !self.is_served {
            let then = stored.as_of(horizon.time);
            let may_go = |s: &&Segment| {
                s.event_timestamp() <= horizon.time && (is_ours || s.is_from_broker())
            };
            let replaced = then
                .redundant(0..i64::MAX)
                .filter(|s| may_go(s) && !is_needless(s));
            expired.extend(replaced.cloned());
        }
        if !expired.is_empty() {
            self.shared
                .context
                .claim(&TopicKey::of(partition), LEASE)
                .await?;
        }
        self.log
            .delete(&stored, &self.state.history, expired, start)
            .await
    }
}
