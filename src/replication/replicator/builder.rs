//! A replicator's settings, and how it claims or creates its cursor.

use std::ops::Range;
use std::time::Duration;

use tracing::{info, warn};

use super::fork::{OnFork, ReadState};
use super::reader::SourceReader;
use super::{Replicator, ReplicatorSettings};
use crate::format::Position;
use crate::log::LogView;
use crate::replication::{AckLimits, Cursor, PolicyScope, ReadBuffer, SavedCursor, StartAt, State};
use crate::{Error, ErrorKind, Result};

/// A crash repeats at most this much delivery, and a cursor in S3 costs at most one request per
/// interval.
const SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// Kafka's own request time-out: an acknowledgement that takes longer is most likely lost.
const ACK_TIMEOUT: Duration = Duration::from_secs(30);

/// Long enough for a healthy sink and store, and short enough for any supervisor.
const STOP_TIMEOUT: Duration = Duration::from_secs(4);

/// How a replicator's cursor began.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Beginning {
    /// It existed, so no start policy applied.
    #[non_exhaustive]
    Resumed {
        /// Where it was saved.
        position: Position,
    },
    /// It was created, and is saved.
    #[non_exhaustive]
    Created {
        /// Where it starts.
        position: Position,
        /// The choice that put it there.
        start_at: StartAt,
        /// The stored policy that chose, or `None` for [`ReplicatorBuilder::start_at`] and for the
        /// default.
        policy: Option<PolicyScope>,
        /// The retained offsets that it will never deliver. It may be empty.
        skipped: Range<i64>,
    },
}

/// The settings of a [`Replicator`], from [`Replicator::builder`].
#[derive(Debug, Clone)]
#[must_use]
pub struct ReplicatorBuilder {
    reader: SourceReader,
    state: State,
    name: String,
    namespace: Option<String>,
    start_at: Option<StartAt>,
    settings: ReplicatorSettings,
}

impl ReplicatorBuilder {
    pub(super) fn new(buffer: ReadBuffer, state: State, name: String) -> Self {
        Self {
            reader: SourceReader {
                buffer,
                follow: false,
            },
            state,
            name,
            namespace: None,
            start_at: None,
            settings: ReplicatorSettings {
                on_fork: OnFork::default(),
                limits: AckLimits::default(),
                save_interval: SAVE_INTERVAL,
                ack_timeout: ACK_TIMEOUT,
                stop_timeout: STOP_TIMEOUT,
            },
        }
    }

    /// The namespace whose start policy applies to this topic. By default it has none.
    ///
    /// It does not scope the cursor. For that, give a state [in a namespace](State::with_namespace).
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// Where a new cursor starts, whatever the stored policies say. One that exists is not moved.
    pub fn start_at(mut self, start_at: StartAt) -> Self {
        self.start_at = Some(start_at);
        self
    }

    /// What to do on finding that the cursor is on a dead branch. The default is to stop.
    pub fn on_fork(mut self, on_fork: OnFork) -> Self {
        self.settings.on_fork = on_fork;
        self
    }

    /// Whether to wait for new records once caught up. By default the run ends there.
    ///
    /// A replicator that follows also waits out retryable errors, and a source that is behind the
    /// cursor.
    pub fn follow(mut self, follow: bool) -> Self {
        self.reader.follow = follow;
        self
    }

    /// How far delivery may run ahead of acknowledgement.
    pub fn limits(mut self, limits: AckLimits) -> Self {
        self.settings.limits = limits;
        self
    }

    /// The pause after a save of the cursor, in which acknowledgements gather for the next. The
    /// default is a second.
    pub fn save_interval(mut self, interval: Duration) -> Self {
        self.settings.save_interval = interval;
        self
    }

    /// How long [deferred](super::Receipt::Deferred) batches may make no progress before they are
    /// sent again. The default is 30 seconds.
    ///
    /// Progress is a move of the acknowledged position: acknowledging later batches does not count.
    /// The time includes that of the [`send`](super::Sink::send) call.
    pub fn ack_timeout(mut self, timeout: Duration) -> Self {
        self.settings.ack_timeout = timeout;
        self
    }

    /// How long a [stop](Replicator::run_until) waits for the sink and the cursor's store. The default
    /// is four seconds. What was not saved by then is delivered again by the next run.
    pub fn stop_timeout(mut self, timeout: Duration) -> Self {
        self.settings.stop_timeout = timeout;
        self
    }

    /// Claims the cursor, which fences any earlier owner, or creates it.
    ///
    /// # Errors
    ///
    /// These leave the cursor and its owner as they were: [`Diverged`](ErrorKind::Diverged) at a
    /// fork that [`OnFork`] does not pass; [`BelowStart`](ErrorKind::BelowStart) if retention has
    /// passed the cursor; [`BeyondEnd`](ErrorKind::BeyondEnd) if the source is behind it, unless
    /// following; [`Corrupt`](ErrorKind::Corrupt) if it is damaged; and
    /// [`Conflict`](ErrorKind::Conflict) if it is that of an earlier topic of the same name.
    pub async fn open(self) -> Result<Replicator> {
        let saved = self.state.cursor(self.reader.partition(), &self.name);
        let saved = saved.await?;
        let view = self.reader.view().await?;
        let (cursor, beginning) = match saved {
            Some(saved) => self.resume(&saved, &view).await?,
            None => self.create(&view).await?,
        };
        let partition = self.reader.partition();
        let name = &self.name;
        info!(%partition, cursor = %name, ?beginning, "opened a replicator");
        Ok(Replicator::new(
            self.reader,
            self.settings,
            cursor,
            beginning,
            view.high_watermark,
        ))
    }

    async fn resume(&self, saved: &SavedCursor, view: &LogView) -> Result<(Cursor, Beginning)> {
        let read_state = ReadState {
            cursor: saved,
            position: saved.position,
            history: &saved.history,
        };
        match read_state.check_branch(view, self.settings.on_fork) {
            Ok(_) => {}
            Err(error) if self.reader.follow && error.kind() == ErrorKind::BeyondEnd => {
                warn!(%error, "waiting for the source to reach the cursor");
            }
            Err(error) => return Err(error),
        }
        let partition = self.reader.partition();
        let name = &self.name;
        let cursor = self
            .state
            .claim_cursor(partition, name)
            .await?
            .ok_or_else(|| {
                let message =
                    format!("{partition}: the cursor {name} was removed as it was opened");
                Error::new(ErrorKind::Conflict, message)
            })?;
        let position = cursor.saved().position;
        Ok((cursor, Beginning::Resumed { position }))
    }

    async fn create(&self, view: &LogView) -> Result<(Cursor, Beginning)> {
        let partition = self.reader.partition();
        let state = &self.state;
        let (start_at, policy) = match self.start_at {
            Some(start_at) => (start_at, None),
            None => {
                let namespace = self.namespace.as_deref();
                let topic = Some(partition.topic());
                state.resolve_start(namespace, topic).await?
            }
        };
        let position = view.history.position_at(match start_at {
            StartAt::Earliest => view.start,
            StartAt::Latest => view.high_watermark,
        });
        let cursor = state.create_cursor(partition, &self.name, position, &view.history);
        let beginning = Beginning::Created {
            position,
            start_at,
            policy,
            skipped: view.start..position.offset,
        };
        Ok((cursor.await?, beginning))
    }
}
