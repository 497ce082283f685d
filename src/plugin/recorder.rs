//! Keeps the records of the partitions that the broker leads up to date with their log starts.
//!
//! Kafka tells its plugin nothing of a `DeleteRecords` that leaves every segment in place, so the starts are watched.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{BrokerContext, BrokerState, REST, TICK};
use crate::format::{EpochHistory, parse_partition_metadata};
use crate::log::BrokerLog;
use crate::log::kafka::{PARTITION_METADATA, read_optional};
use crate::storage::{LEASE, Owner, TopicIdPartition, TopicKey, TopicPartition};
use crate::{Error, ErrorKind, Result};

/// Partitions that are brought up to date at once. The first time, each lists its keys.
const AT_ONCE: usize = 8;

/// The least time between two listings of the bucket's topics. Topics that are not tiered raise their starts too.
const RELIST: Duration = Duration::from_secs(4);

#[derive(Debug)]
pub(super) struct Recorder {
    context: Arc<BrokerContext>,
    led: Mutex<HashMap<TopicPartition, Led>>,
}

#[derive(Debug, Default)]
struct Led {
    /// The log start at the last report.
    start: i64,
    /// What is still to be recorded. An empty history is the bucket's own.
    due: Option<(TopicIdPartition, i64, EpochHistory)>,
    /// Once Kafka is known to tier the partition.
    log: Option<BrokerLog>,
}

impl Recorder {
    pub(super) fn new(context: Arc<BrokerContext>) -> Self {
        Self {
            context,
            led: Mutex::default(),
        }
    }

    pub(super) fn observe(&self, broker: &BrokerState) {
        let starts = broker
            .led
            .iter()
            .map(|(name, log)| (name.clone(), log.start));
        let starts = HashMap::<_, _>::from_iter(starts);
        self.led.lock().retain(|name, _| starts.contains_key(name));
        for (name, start) in starts {
            if self.led.lock().entry(name.clone()).or_default().start == start {
                continue;
            }
            let Some(id) = with_id(&name, &broker.log_dirs) else {
                continue;
            };
            let mut all = self.led.lock();
            let led = all.entry(name).or_default();
            let earlier = led.due.take().filter(|(earlier, ..)| *earlier == id);
            let history = earlier.map(|(.., history)| history).unwrap_or_default();
            (led.start, led.due) = (start, Some((id, start, history)));
        }
    }

    /// The log start at the last report.
    pub(super) fn start(&self, partition: &TopicPartition) -> Option<i64> {
        self.led.lock().get(partition).map(|led| led.start)
    }

    /// The log of a partition that Kafka tiers, and whether it has only now been opened.
    pub(super) fn log(&self, partition: &TopicIdPartition) -> (BrokerLog, bool) {
        let mut all = self.led.lock();
        let log = &mut all.entry(partition.name().clone()).or_default().log;
        log.take_if(|log| log.0.partition() != partition);
        let is_new = log.is_none();
        let open = || BrokerLog(self.context.segue.unloaded_log(partition.clone()));
        (log.get_or_insert_with(open).clone(), is_new)
    }

    /// Drops what is known of a partition.
    pub(super) fn forget(&self, partition: &TopicIdPartition) {
        if let Some(led) = self.led.lock().get_mut(partition.name()) {
            led.due = None;
        }
        self.close(partition);
    }

    fn close(&self, partition: &TopicIdPartition) {
        if let Some(led) = self.led.lock().get_mut(partition.name()) {
            led.log = None;
        }
        self.context.segue.forget_partition(partition);
    }

    /// Another cluster may change a partition in ways that no refresh expects.
    pub(super) fn note_failure(&self, partition: &TopicIdPartition, error: &Error) {
        if error.kind() == ErrorKind::Conflict {
            self.close(partition);
        }
    }

    /// The segment is stored whatever becomes of this, so a failure is left to the background.
    pub(super) async fn record_copy(
        &self,
        log: &BrokerLog,
        start: Option<i64>,
        history: EpochHistory,
    ) {
        let Some(start) = start else {
            return;
        };
        if log.record(start, &history).await.is_err() {
            let partition = log.0.partition();
            let mut all = self.led.lock();
            let due = &mut all.entry(partition.name().clone()).or_default().due;
            let start = due
                .as_ref()
                .map_or(start, |(_, later, _)| start.max(*later));
            *due = Some((partition.clone(), start, history));
        }
    }

    pub(super) async fn run(self: Arc<Self>) -> Result<()> {
        loop {
            let pause = match self.catch_up().await {
                Ok(pause) => pause,
                Err(error) => {
                    tracing::warn!(%error, "a log start is not recorded yet");
                    REST
                }
            };
            sleep(pause).await;
        }
    }

    /// Returns the time until it should be called again.
    async fn catch_up(&self) -> Result<Duration> {
        let pending = |led: &Led| {
            let due = led.due.clone()?;
            // The log may be that of a deleted topic with the same name.
            let is_tiered = led
                .log
                .as_ref()
                .is_some_and(|log| *log.0.partition() == due.0);
            Some((due, is_tiered))
        };
        let due = Vec::from_iter(self.led.lock().values().filter_map(pending));
        if self.context.require_writable().is_err() {
            return Ok(TICK);
        }
        let mut stored = HashSet::new();
        let mut pause = TICK;
        if due.iter().any(|(_, is_tiered)| !is_tiered) {
            stored.extend(self.context.segue.bucket().topics(None).await?);
            pause = RELIST;
        }
        let stored = &stored;
        let record = |(due, is_tiered): ((TopicIdPartition, i64, EpochHistory), bool)| async move {
            let (partition, start, history) = &due;
            if is_tiered || stored.contains(&TopicKey::of(partition)) {
                match self.record(partition, *start, history, is_tiered).await {
                    Err(error) if error.is_damage() => {
                        tracing::warn!(%partition, %error, "the log start is not recorded");
                    }
                    // The topic may be given back to this cluster.
                    recorded => recorded.inspect_err(|e| self.note_failure(partition, e))?,
                }
            }
            if let Some(led) = self.led.lock().get_mut(partition.name()) {
                led.due.take_if(|now| *now == due);
            }
            Ok(())
        };
        let records = stream::iter(due).map(record).buffer_unordered(AT_ONCE);
        let outcomes: Vec<Result<()>> = records.collect().await;
        outcomes.into_iter().collect::<Result<()>>().map(|()| pause)
    }

    /// A log that only `segue upload` has saved is left alone: it may be kept for longer than Kafka's.
    async fn record(
        &self,
        partition: &TopicIdPartition,
        start: i64,
        history: &EpochHistory,
        is_tiered: bool,
    ) -> Result<()> {
        let segue = &self.context.segue;
        let topic = TopicKey::of(partition);
        let cluster = self.context.cluster_id();
        let check = |owner: &mut Owner| owner.clone().claim(cluster.as_deref());
        let owner = segue.bucket().owners().update(&topic, LEASE, check).await?;
        let unknown = BrokerLog(segue.unloaded_log(partition.clone()));
        let is_adopted = owner.has_adopted(partition.partition());
        if !is_tiered && !is_adopted && !unknown.was_tiered_by_kafka().await? {
            return Ok(());
        }
        let (log, _) = self.log(partition);
        if log.is_recorded(start, history).await? {
            return Ok(());
        }
        if self
            .context
            .claim(&topic, LEASE)
            .await?
            .deleted_at
            .is_none()
        {
            log.record(start, history).await?;
        }
        Ok(())
    }
}

/// The broker's metrics name a partition without its topic's id, which is in its folder.
fn with_id(name: &TopicPartition, log_dirs: &[PathBuf]) -> Option<TopicIdPartition> {
    let read =
        |dir: &PathBuf| read_optional(&dir.join(name.to_string()).join(PARTITION_METADATA)).ok()?;
    let id = parse_partition_metadata(&log_dirs.iter().find_map(read)?).ok()?;
    Some(name.clone().with_id(id))
}
