//! Stores a pack for each of the broker's reports that has news.

use std::sync::Arc;

use bytes::Bytes;
use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::logs::Logs;
use super::replay::MetadataReplay;
use super::segments::{self, Visited};
use super::{BrokerBackup, duration};
use crate::backup::cut::{self, Cut, LogStates};
use crate::backup::journal::{Journal, Kind, PACKS_AT_ONCE};
use crate::backup::metadata::Metadata;
use crate::backup::pack::Draft;
use crate::backup::point::Point;
use crate::backup::{REMOTE_LOG_METADATA, owner_key, relisting};
use crate::plugin::{BrokerState, REST, TICK};
use crate::storage::Bundle;
use crate::task::{Tasks, blocking, stopped};
use crate::{Error, ErrorKind, Result};

/// A base cut comes after this many others at most, which is all that a restore or a new leader has to read.
const CUTS_A_BASE: usize = 60;

/// Milliseconds from the last news to one more cut. It shows that nothing followed, so a restore can keep the last transactions.
const SETTLING: i64 = 2_500;

/// A failure is logged once it has lasted this many milliseconds, as those of a start or an election do not, and then as often.
const PATIENCE: i64 = 30_000;

pub(super) async fn run(shared: Arc<BrokerBackup>) -> Result<()> {
    let mut reports = shared.context.report.subscribe();
    let mut writer = PackWriter::new(&shared);
    let mut has_more = false;
    let mut failing_since = None;
    reports.mark_changed();
    loop {
        if !has_more {
            reports.changed().await.map_err(|_| stopped())?;
        }
        let began = Instant::now();
        let broker = reports.borrow_and_update().1.clone();
        if broker.cluster_id.is_none() || shared.context.require_writable().is_err() {
            has_more = false;
            continue;
        }
        let outcome = writer.round(&broker).await;
        has_more = outcome.as_ref().is_ok_and(|has_more| *has_more);
        let failure = outcome
            .clone()
            .err()
            .or_else(|| writer.failure(broker.time));
        let since = failure.as_ref().and(failing_since.or(Some(broker.time)));
        failing_since = since;
        if let Some(error) =
            failure.filter(|e| !e.is_retryable() || since < Some(broker.time - PATIENCE))
            && writer.warned < broker.time - PATIENCE
        {
            tracing::warn!(%error, "the backup is falling behind");
            writer.warned = broker.time;
        }
        // Whoever has had the backup meanwhile may have deleted what this run relies on.
        if outcome.is_err_and(|error| error.kind() == ErrorKind::Conflict) {
            writer = PackWriter {
                warned: writer.warned,
                ..PackWriter::new(&shared)
            };
            sleep(REST).await;
        } else if !has_more {
            sleep_until(began + TICK * 9 / 10).await;
        }
    }
}

struct PackWriter {
    shared: Arc<BrokerBackup>,
    /// It goes to a blocking thread and back.
    disk: Option<Disk>,
    journal: Option<Journal>,
    metadata: Arc<Metadata>,
    is_metadata_unsaved: bool,
    /// That of the last metadata object.
    metadata_time: i64,
    cuts: Cuts,
    visits: JoinSet<Visited>,
    /// A permit for each pack that may be under way.
    sending: Arc<Semaphore>,
    /// It ends once the last pack is stored, and all before it.
    last_sent: Option<BoxFuture<'static, Result<()>>>,
    tasks: Tasks,
    warned: i64,
}

#[derive(Default)]
struct Disk {
    replay: Option<MetadataReplay>,
    logs: Logs,
}

/// The cuts that this run has made.
#[derive(Default)]
struct Cuts {
    /// The logs at the last one.
    states: LogStates,
    last: i64,
    base: i64,
    since_base: usize,
    /// When one is due even with no news.
    due: i64,
    /// When the last news has settled.
    settled: i64,
}

impl PackWriter {
    fn new(shared: &Arc<BrokerBackup>) -> Self {
        shared.progress.lock().journal = None;
        Self {
            shared: shared.clone(),
            disk: None,
            journal: None,
            metadata: Arc::default(),
            is_metadata_unsaved: false,
            metadata_time: 0,
            cuts: Cuts::default(),
            visits: JoinSet::new(),
            sending: Arc::new(Semaphore::new(PACKS_AT_ONCE)),
            last_sent: None,
            tasks: Tasks::default(),
            warned: 0,
        }
    }

    async fn on_disk<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut Disk) -> T + Send + 'static,
    ) -> Result<T> {
        let mut disk = self.disk.take().unwrap_or_default();
        let (outcome, disk) = blocking(move || Ok((work(&mut disk), disk))).await?;
        self.disk = Some(disk);
        Ok(outcome)
    }

    /// Why a partition has not been read for a while.
    fn failure(&self, now: i64) -> Option<Error> {
        let mut failing = self.disk.iter().flat_map(|disk| &disk.logs.failing);
        let (name, (_, error)) = failing.find(|(_, (since, _))| *since < now - PATIENCE)?;
        Some(error.clone().context(name))
    }

    /// Returns whether the logs have more than the pack could take.
    async fn round(&mut self, broker: &Arc<BrokerState>) -> Result<bool> {
        let metadata_offset = self.read_metadata(broker).await?;
        let journal = self.claim(broker).await?;
        if self.observe(broker).await? {
            let now = broker.time;
            let load = || async {
                Point::load(
                    Journal::all(&journal.bucket, journal.backup).await?,
                    i64::MAX,
                )
                .await
            };
            let stored = relisting(load)
                .await?
                .map(|point| point.logs)
                .unwrap_or_default();
            self.on_disk(move |disk| disk.logs.resume(&stored, now))
                .await?;
        }
        self.save_metadata(&journal, broker).await?;
        // The store may have kept it waiting, and the cut must not date back what has happened meanwhile.
        let latest = self.shared.context.report.borrow().1.clone();
        if latest.time > broker.time {
            self.observe(&latest).await?;
        }
        let broker = &latest;
        let now = latest.time;
        self.visit(now);
        let (draft, has_more) = self.on_disk(move |disk| disk.logs.pack(now)).await?;
        self.visit(now);
        self.cut(&journal, broker, metadata_offset, draft).await?;
        Ok(has_more)
    }

    /// A cut names only topics that the stored metadata has.
    async fn save_metadata(&mut self, journal: &Journal, broker: &BrokerState) -> Result<()> {
        // After so long a silence, another broker may have deleted this journal.
        let is_passed = self.shared.context.now() - self.cuts.last > self.shared.window.millis;
        if self.is_metadata_unsaved || is_passed {
            let metadata = self.metadata.clone();
            self.check_encryption(&metadata).await?;
            let time = self.cuts.next_time(broker);
            let key = journal.key(Kind::Metadata, time, 0);
            metadata.put(&journal.bucket, &key).await?;
            self.is_metadata_unsaved = false;
            self.metadata_time = time;
            self.cuts.due = 0;
        }
        Ok(())
    }

    /// Returns whether any partition needs another leader's state.
    async fn observe(&mut self, broker: &Arc<BrokerState>) -> Result<bool> {
        let broker = broker.clone();
        let metadata = self.metadata.clone();
        let context = self.shared.context.clone();
        self.on_disk(move |disk| disk.logs.observe(&broker, &metadata, &context))
            .await
    }

    /// Returns how far the log has been read.
    async fn read_metadata(&mut self, broker: &BrokerState) -> Result<i64> {
        let keeps_secrets = self.shared.context.segue.bucket().encryption() == Some(true);
        let log_dirs = broker.log_dirs.clone();
        let known = self.metadata.clone();
        let read = move |disk: &mut Disk| {
            let mut replay = disk
                .replay
                .take()
                .map_or_else(|| MetadataReplay::open(&log_dirs, keeps_secrets), Ok)?;
            if !replay.catch_up()? {
                return Err(Error::new(
                    ErrorKind::NotReady,
                    "the metadata log was truncated",
                ));
            }
            let is_new = replay.take_touched() && *replay.metadata() != *known;
            let replay = disk.replay.insert(replay);
            Ok((replay.offset, is_new.then(|| replay.metadata().clone())))
        };
        let (offset, new) = self.on_disk(read).await??;
        if let Some(new) = new {
            self.metadata = Arc::new(new);
            self.is_metadata_unsaved = true;
        }
        Ok(offset)
    }

    /// A pack harms no new owner, so the owner is asked for only now and then.
    async fn claim(&mut self, broker: &BrokerState) -> Result<Journal> {
        if broker.node_id < 0 {
            return Err(Error::invalid(
                "Kafka has not given the plugin its broker.id",
            ));
        }
        let mut topics = self.metadata.topics.iter();
        let Some((&id, _)) = topics.find(|(_, topic)| topic.name == REMOTE_LOG_METADATA) else {
            let message = format!(
                "Kafka has not created {REMOTE_LOG_METADATA}; check its replication factor"
            );
            return Err(Error::new(ErrorKind::NotReady, message));
        };
        let context = &self.shared.context;
        let max_age = duration(self.shared.window.merge_interval() / 2);
        let bucket = context.segue.bucket();
        let is_taken = context.claim(&owner_key(id), max_age).await?.heir.is_some();
        if is_taken
            || self
                .journal
                .as_ref()
                .is_some_and(|journal| journal.backup != id)
        {
            return Err(Error::new(
                ErrorKind::Conflict,
                "another backup has taken its place",
            ));
        }
        bucket.admit(&owner_key(id), max_age).await?;
        let new = || Journal::new(bucket, id, broker.node_id, broker.time);
        Ok(self.journal.get_or_insert_with(new).clone())
    }

    /// A topic that has been encrypted takes no clear text, in a pack either.
    async fn check_encryption(&mut self, metadata: &Metadata) -> Result<()> {
        let bucket = self.shared.context.segue.bucket();
        if bucket.encryption().is_none() && self.cuts.last == 0 {
            for (topic, owner) in bucket
                .owners()
                .all(|t| metadata.topics.contains_key(&t.id))
                .await?
            {
                if owner.is_ok_and(|owner| owner.encrypted) {
                    bucket.admit(&topic, TICK).await?;
                }
            }
        }
        Ok(())
    }

    /// Takes in the visits that have ended, and starts those that are due.
    fn visit(&mut self, now: i64) {
        if let Some(Disk { logs, .. }) = &mut self.disk {
            segments::tend(&self.shared, logs, &mut self.visits, now);
        }
    }

    async fn cut(
        &mut self,
        journal: &Journal,
        broker: &BrokerState,
        metadata_offset: i64,
        mut draft: Draft,
    ) -> Result<()> {
        let window = self.shared.window;
        let time = self.cuts.next_time(broker);
        let logs = &mut self.disk.as_mut().ok_or_else(stopped)?.logs;
        let cuts = &mut self.cuts;
        let mut rows = cut::rows(&cuts.states, &logs.states);
        let complete_to = logs.complete_to(broker.time);
        if rows.is_empty() && time < cuts.due {
            if self.sending.available_permits() == PACKS_AT_ONCE {
                self.shared.progress.lock().complete_to = Some(complete_to);
            }
            return Ok(());
        }
        let idle = window.merge_interval() / 2;
        if !rows.is_empty() {
            cuts.settled = time + SETTLING.min(idle);
        }
        cuts.due = if time < cuts.settled {
            cuts.settled
        } else {
            time + idle
        };
        let is_base =
            cuts.since_base >= CUTS_A_BASE || time - cuts.base >= window.expiry_interval();
        if is_base {
            rows = cut::rows(&LogStates::new(), &logs.states);
            (cuts.base, cuts.since_base) = (time, 0);
        }
        logs.missed
            .retain(|missed| missed.time > time - window.millis);
        draft.head.cut = Some(Cut {
            time,
            follows: (!is_base).then_some(cuts.last),
            complete_to,
            metadata_offset,
            metadata_time: Some(self.metadata_time),
            window: window.millis,
            missed: logs.missed.clone(),
            rows,
        });
        (cuts.last, cuts.since_base) = (time, cuts.since_base + 1);
        cuts.states.clone_from(&logs.states);
        let key = journal.key(Kind::Pack, time, cuts.base);
        // The logs have moved on, so nothing can follow a pack that is not made.
        let pack = Bundle::encode(&journal.bucket, &key, draft.head, draft.body).await;
        let pack = pack.map_err(|error| {
            Error::new(ErrorKind::Conflict, "no pack can be made").with_source(error)
        })?;
        // A reader believes a base cut by itself, so all before it must be there.
        if is_base {
            OptionFuture::from(self.last_sent.take())
                .await
                .transpose()?;
        }
        let permit = self
            .sending
            .clone()
            .acquire_owned()
            .await
            .map_err(|_| stopped())?;
        let shared = self.shared.clone();
        let journal = journal.clone();
        let before = self.last_sent.take();
        let send = async move {
            store(&journal, &key, pack).await;
            OptionFuture::from(before).await.transpose()?;
            let progress = &mut *shared.progress.lock();
            (progress.journal, progress.complete_to) = (Some((journal, time)), Some(complete_to));
            drop(permit);
            Ok(())
        };
        self.last_sent = Some(self.tasks.spawn(send).boxed());
        Ok(())
    }
}

impl Cuts {
    fn next_time(&self, broker: &BrokerState) -> i64 {
        broker.time.max(self.last + 1)
    }
}

/// Later cuts count on it, so it is tried for as long as it takes.
async fn store(journal: &Journal, key: &str, pack: Bytes) {
    let client = journal.bucket.client();
    while let Err(error) = async { client.put(&client.path(key)?, pack.clone()).await }.await {
        tracing::warn!(%error, "the backup is falling behind");
        sleep(if error.is_retryable() { TICK } else { REST }).await;
    }
}
