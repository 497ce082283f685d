//! What segue does inside a Kafka broker. The Java plugin passes Kafka's calls on, and says what the broker knows.
//!
//! Kafka fences nothing, checks nothing that it reads back, and keeps a log's start to itself. So a [`Plugin`]:
//!
//! - writes a topic only while its cluster [owns](crate::owners) it;
//! - checks what can be checked of segments that were stored with no checksums;
//! - keeps each partition's record and summary, with Kafka's log start;
//! - deletes a deleted topic in the background, since Kafka's metadata thread waits for every call;
//! - if it is asked to, keeps a [backup](crate::backup) of all that Kafka does not tier.

pub(crate) mod amendment;
mod backup;
mod deletions;
mod recorder;
mod unchecked;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{OptionFuture, join_all};
use futures::{FutureExt, stream};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use self::amendment::Amendment;
use self::deletions::Deletions;
use self::recorder::Recorder;
use crate::backup::window::Window;
use crate::format::EpochHistory;
use crate::log::BrokerLog;
use crate::storage::{
    Heartbeats, IndexType, LEASE, LogSegmentData, Owner, RemoteLogSegmentMetadata as Segment,
    RemoteStorageManager, SegmentState, SegmentStream, TopicIdPartition, TopicKey, TopicPartition,
    refuse_read_only,
};
use crate::task::Tasks;
use crate::{Error, ErrorKind, Result, Segue, time};

/// How soon background work follows its cause.
const TICK: Duration = Duration::from_secs(1);

/// How long background work rests after a failure that the store's own retries did not cure.
const REST: Duration = Duration::from_secs(10);

/// A consumer's default fetch, and room to finish its last batch.
const FIRST_FETCH: u64 = (1 << 20) + (128 << 10);

/// What a broker knows of itself at one moment. The default has the time of its making.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct BrokerState {
    /// Just before the rest was read, in milliseconds since the Unix epoch.
    pub time: i64,
    /// Its cluster's id.
    pub cluster_id: Option<String>,
    /// Its own.
    pub node_id: i32,
    /// Its `log.dirs`.
    pub log_dirs: Vec<PathBuf>,
    /// The partitions that it leads, each with the offsets from its log start to its log end.
    pub led: Vec<(TopicPartition, Range<i64>)>,
}

impl Default for BrokerState {
    fn default() -> Self {
        Self {
            time: time::now(),
            cluster_id: None,
            node_id: 0,
            log_dirs: Vec::new(),
            led: Vec::new(),
        }
    }
}

/// Why Kafka deletes a segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Deletion {
    /// It has expired, or its copy failed.
    Segment,
    /// Tiering was turned off for its topic, so all segments go.
    Tiering,
    /// Its topic was deleted.
    Topic,
}

/// A broker's remote storage. Its background work stops when it is dropped.
#[derive(Debug)]
pub struct Plugin {
    context: Arc<BrokerContext>,
    recorder: Arc<Recorder>,
    deletions: Arc<Deletions>,
    backup: Option<Arc<backup::BrokerBackup>>,
    tasks: Tasks,
}

/// The bucket, and the broker that is using it.
#[derive(Debug)]
struct BrokerContext {
    segue: Segue,
    /// The broker's last report, and when it came.
    report: watch::Sender<(Instant, Arc<BrokerState>)>,
}

impl BrokerContext {
    fn cluster_id(&self) -> Option<String> {
        self.report.borrow().1.cluster_id.clone()
    }

    fn node_id(&self) -> i32 {
        self.report.borrow().1.node_id
    }

    /// The time by the broker's clock.
    fn now(&self) -> i64 {
        let (at, broker) = &*self.report.borrow();
        broker.time + at.elapsed().as_millis() as i64
    }

    /// Fails if the settings, or the restore that made this cluster, forbid every write.
    fn require_writable(&self) -> Result<()> {
        self.segue.bucket().client().require_writable()?;
        refuse_read_only(self.cluster_id().as_deref())
    }

    /// Fails unless this cluster owns the topic, by an answer that is younger than `max_age`. One that has no owner
    /// becomes its own.
    async fn claim(&self, topic: &TopicKey, max_age: Duration) -> Result<Owner> {
        self.require_writable()?;
        let cluster = self.cluster_id();
        let claim = |owner: &mut Owner| owner.claim(cluster.as_deref());
        self.segue
            .bucket()
            .owners()
            .update(topic, max_age, claim)
            .await
    }

    async fn beat(self: Arc<Self>) -> Result<()> {
        loop {
            let cluster = self.cluster_id();
            let node = self.node_id();
            let Some(cluster) = cluster.filter(|_| self.require_writable().is_ok()) else {
                sleep(TICK).await;
                continue;
            };
            let beat = Heartbeats::beat(self.segue.bucket(), &cluster, node);
            if let (Err(error), ()) = tokio::join!(beat, sleep(Heartbeats::INTERVAL)) {
                tracing::warn!(%error, "no heartbeat was written");
            }
        }
    }
}

impl Plugin {
    /// Starts its background work, on the current tokio runtime.
    pub async fn start(segue: Segue) -> Self {
        Self::new(segue, None)
    }

    /// The same, with a [backup](crate::backup) that can be restored to any time within `window`. Whatever Kafka deletes
    /// then stays in the bucket for that long.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a window under 10 s, or if it encrypts with only a public key.
    pub async fn start_with_backup(segue: Segue, window: Duration) -> Result<Self> {
        let window = Window::new(window)?;
        let mut plugin = Self::new(segue, Some(window));
        plugin.backup = Some(backup::BrokerBackup::start(
            plugin.context.clone(),
            window,
            &plugin.tasks,
        )?);
        Ok(plugin)
    }

    fn new(segue: Segue, window: Option<Window>) -> Self {
        let report = watch::Sender::new((Instant::now(), Arc::default()));
        let context = Arc::new(BrokerContext { segue, report });
        let recorder = Arc::new(Recorder::new(context.clone()));
        let deletions = Arc::new(Deletions::new(context.clone(), window));
        let tasks = Tasks::default();
        tasks.detach(context.clone().beat());
        tasks.detach(recorder.clone().run());
        tasks.detach(deletions.clone().run());
        Self {
            context,
            recorder,
            deletions,
            backup: None,
            tasks,
        }
    }

    /// Call this before any copy or delete, and about once a second. It reads a few small files, so it blocks.
    pub fn observe(&self, broker: &BrokerState) {
        self.context
            .report
            .send_replace((Instant::now(), Arc::new(broker.clone())));
        if let Some(backup) = &self.backup {
            backup.report_lag(broker.time);
        }
        self.recorder.observe(broker);
        self.deletions.observe(&broker.log_dirs);
    }

    /// Stores a segment, and returns its custom metadata. `log_start` is the partition's, if the broker says.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) if another cluster owns the topic, or an encrypted one would get clear text.
    pub async fn copy(
        &self,
        segment: &Segment,
        data: &LogSegmentData,
        log_start: Option<i64>,
    ) -> Result<Option<Bytes>> {
        let partition = segment.partition();
        let segue = &self.context.segue;
        let topic = TopicKey::of(partition);
        let copy = async {
            let log = self.claimed_log(partition, Duration::MAX).await?;
            log.before_copy(segue.bucket(), segment).await?;
            let context = self.context.clone();
            let own_topic = topic.clone();
            let gate = async move {
                context.claim(&own_topic, LEASE).await?;
                context.segue.bucket().admit(&own_topic, LEASE).await
            };
            let mut data = data.clone();
            (data.gate, data.stored_form) = (Some(gate.boxed().shared()), Arc::default());
            let custom = segue.copy_log_segment_data(segment, &data).await?;
            // Kafka deletes its own file once this returns.
            self.context.claim(&topic, LEASE).await?;
            let stored = segment
                .to_builder()
                .stored_form(data.stored_form.get().copied());
            let aborts = data.read_index(IndexType::Transaction).await?;
            let stored = stored.transaction_index_empty(aborts.is_none_or(|a| a.is_empty()));
            log.enter(&stored.build()?, SegmentState::CopyFinished)
                .await?;
            let epochs = data.read_index(IndexType::LeaderEpoch).await?;
            let history = EpochHistory::parse(&epochs.unwrap_or_default());
            let history = history.unwrap_or_default().slice(0..segment.offsets().end);
            self.recorder.record_copy(&log, log_start, history).await;
            Ok(custom)
        };
        copy.await
            .inspect_err(|e| self.recorder.note_failure(partition, e))
    }

    /// Deletes a segment. For a deleted topic it only notes that on the broker's disk, and returns.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) if another cluster owns the topic.
    pub async fn delete(
        &self,
        segment: &Segment,
        why: Deletion,
        log_start: Option<i64>,
    ) -> Result<()> {
        let partition = segment.partition();
        let segue = &self.context.segue;
        let topic = TopicKey::of(partition);
        self.context.require_writable()?;
        if why == Deletion::Topic
            && self.deletions.begin(&topic).await
            && !segue.bucket().is_relocated(segment)?
        {
            return Ok(());
        }
        let delete = async {
            let log = self.claimed_log(partition, LEASE).await?;
            if let Some(start) = log_start.filter(|_| why == Deletion::Segment) {
                // A full store has no room for the record until something has gone.
                match log.record(start, &EpochHistory::default()).await {
                    Err(error) if error.kind() != ErrorKind::Io && !error.is_damage() => {
                        return Err(error);
                    }
                    _ => self.context.claim(&topic, LEASE).await?,
                };
            }
            if self.is_left_to_backup(segment).await? {
                return Ok(());
            }
            segue.delete_log_segment_data(segment).await?;
            log.enter(segment, SegmentState::DeleteFinished).await?;
            if why != Deletion::Segment && log.is_empty().await? {
                self.recorder.forget(partition);
                segue.bucket().delete_partition(partition).await?;
            }
            Ok(())
        };
        delete
            .await
            .inspect_err(|e| self.recorder.note_failure(partition, e))
    }

    /// A backup deletes a segment once its window has passed it. What a failed copy has left is no segment.
    async fn is_left_to_backup(&self, segment: &Segment) -> Result<bool> {
        let bucket = self.context.segue.bucket();
        if self.backup.is_none() || bucket.is_relocated(segment)? {
            return Ok(false);
        }
        match bucket.described(segment).await {
            Err(error) if error.is_damage() => Ok(false),
            described => described.map(|_| true),
        }
    }

    /// The owner is asked for afresh when this broker has just become the leader.
    async fn claimed_log(
        &self,
        partition: &TopicIdPartition,
        max_age: Duration,
    ) -> Result<BrokerLog> {
        let (log, is_new) = self.recorder.log(partition);
        let max_age = if is_new { LEASE } else { max_age };
        self.context
            .claim(&TopicKey::of(partition), max_age)
            .await?;
        Ok(log)
    }

    /// Streams a segment from position `start` to the inclusive `end`.
    pub async fn fetch(
        &self,
        segment: &Segment,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentStream> {
        let segue = &self.context.segue;
        let mut range = segment.byte_range(start, end)?;
        let live = Amendment::of(segment).data_bytes();
        range.end = range.end.min(live.unwrap_or(u64::MAX));
        if range.is_empty() && live.is_some() {
            return Ok(SegmentStream::new(stream::empty()));
        }
        let end = end.or(live).map(|_| range.end.saturating_sub(1));
        let bytes = segue.fetch_log_segment(segment, None, start, end).await?;
        if self.is_checked(segment).await? {
            return Ok(bytes);
        }
        unchecked::batches(segue, segment, range, bytes).await
    }

    /// Whether it has checksums, which only its manifest says.
    async fn is_checked(&self, segment: &Segment) -> Result<bool> {
        let described = self.context.segue.bucket().described(segment).await?;
        Ok(described.stored_form().has_checksums)
    }

    /// Kafka asks for a segment's three indexes and then its data, one after another. This asks for them at once. The
    /// position of the data is known only at the start of the log, where a new consumer begins.
    fn anticipate(&self, segment: &Segment) {
        let segue = self.context.segue.clone();
        let segment = segment.clone();
        if !segue.prefetcher().keeps_bytes() {
            return;
        }
        let is_first =
            self.recorder.start(segment.partition().name()) == Some(segment.start_offset());
        self.tasks.detach(async move {
            let aborts = (!segment.is_transaction_index_empty()).then_some(IndexType::Transaction);
            let indexes = aborts.into_iter().chain([IndexType::Timestamp]);
            let indexes = join_all(indexes.map(|index| segue.fetch_index(&segment, index)));
            let data =
                is_first.then(|| segue.fetch_log_segment(&segment, None, 0, Some(FIRST_FETCH - 1)));
            // Kafka's own calls report what fails.
            drop(tokio::join!(indexes, OptionFuture::from(data)));
            Ok(())
        });
    }

    /// Reads an index. One that the segment lacks is [`NotFound`](ErrorKind::NotFound).
    pub async fn fetch_index(&self, segment: &Segment, index: IndexType) -> Result<Bytes> {
        let segue = &self.context.segue;
        if index == IndexType::Offset {
            self.anticipate(segment);
        }
        let read = async {
            let stored = segue.fetch_index(segment, index).await?;
            if self.is_checked(segment).await? {
                return Ok::<_, Error>(stored);
            }
            unchecked::index(segue, segment, index, stored).await
        };
        match index {
            IndexType::Transaction => Amendment::of(segment).transaction_index(read.await),
            _ => read.await,
        }
    }
}
