//! Delivers a partition to a sink, at least once, and remembers how far it came.
//!
//! A run is one future with no task of its own, though a miss in the buffer starts a fetch that can
//! outlive it. Inside it the pump reads and delivers while the saver writes the acknowledged
//! position, so neither waits for the other. Both stop at a fork, which is located from what was
//! *delivered*: the sink may hold dead records that the cursor never reached.
//!
//! Dropping the run is the same as a crash, and two rules make a crash harmless. The saved cursor
//! is never ahead of what the sink holds, so a rewind saves before the sink truncates. And every
//! run tells the sink where it starts, so the sink can drop what a crash left beyond that.

mod builder;
mod fork;
mod lag;
mod pump;
mod reader;
mod saver;
mod sink;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

pub use self::builder::{Beginning, ReplicatorBuilder};
pub use self::fork::OnFork;
pub use self::sink::{Receipt, Shipment, Sink};

use self::fork::{ReadState, Verdict};
use self::pump::{Exit, Pump};
use self::reader::{BACKOFF, PAUSE, SourceReader};
use self::saver::Saver;
use crate::format::{EpochHistory, Position};
use crate::log::LogView;
use crate::replication::{AckLimits, AckTracker, Cursor, ReadBuffer, SavedCursor, State};
use crate::{Error, Result};

/// How far a [`Replicator`] has come.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Everything below this has been handed to the sink.
    pub delivered: Position,
    /// Where the cursor is saved.
    pub saved: Position,
    /// The source's high watermark, as last seen.
    pub high_watermark: i64,
    /// Batches that this run has handed to the sink, not counting retries.
    pub batches: u64,
    /// Bytes in those batches.
    pub bytes: u64,
    /// The offsets that each rewind of this run discarded, oldest first.
    pub rewinds: Vec<Range<i64>>,
}

/// The owner of one cursor, which delivers that partition to a [`Sink`].
///
/// ```no_run
/// use segue::replication::{FolderSink, ReadBuffer, Replicator, StartAt, State};
///
/// # async fn rebuild(buffer: ReadBuffer, state: State) -> segue::Result<()> {
/// let replicator = Replicator::builder(buffer, state, "standby")
///     .start_at(StartAt::Earliest)
///     .open()
///     .await?;
/// let progress = replicator.run(&FolderSink::new("standby/orders-0")).await?;
/// println!("caught up at {}", progress.saved);
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Replicator {
    shared: Replication,
    cursor: Cursor,
    beginning: Beginning,
    /// Whether the sink has been started. Until then nothing is saved or flushed.
    started: bool,
    /// A dead branch that the sink has not yet been told to discard.
    discard: Option<Range<i64>>,
}

#[derive(Debug, Clone, Copy)]
struct ReplicatorSettings {
    on_fork: OnFork,
    limits: AckLimits,
    save_interval: Duration,
    ack_timeout: Duration,
    stop_timeout: Duration,
}

/// What the pump and the saver both use.
#[derive(Debug)]
struct Replication {
    reader: SourceReader,
    settings: ReplicatorSettings,
    acks: Arc<AckTracker>,
    /// The epochs of the branch that was delivered, at least as far as it was.
    history: Mutex<EpochHistory>,
    /// The source's [`LogView::deleted_below`].
    deleted_below: watch::Sender<i64>,
    /// What the sink has been told of that.
    sink_deleted_below: AtomicI64,
    progress: watch::Sender<Progress>,
}

impl Replication {
    fn delivered(&self) -> Position {
        self.progress.borrow().delivered
    }

    fn history(&self) -> EpochHistory {
        self.history.lock().clone()
    }

    /// Takes the branch of `view` as the one being delivered.
    fn adopt(&self, view: &LogView) {
        let history = self.history().extended(&view.history);
        *self.history.lock() = history;
        self.note_deletion(view);
        self.progress
            .send_modify(|progress| progress.high_watermark = view.high_watermark);
    }

    fn note_deletion(&self, view: &LogView) {
        let offset = view.deleted_below;
        self.deleted_below
            .send_if_modified(|known| std::mem::replace(known, offset) != offset);
    }

    fn seek(&self, position: Position) {
        self.acks.seek(position);
        self.progress
            .send_modify(|progress| progress.delivered = position);
    }
}

impl Replicator {
    /// Starts to set up a replicator that reads through `buffer` and keeps its cursor, named
    /// `cursor`, in `state`.
    pub fn builder(
        buffer: ReadBuffer,
        state: State,
        cursor: impl Into<String>,
    ) -> ReplicatorBuilder {
        ReplicatorBuilder::new(buffer, state, cursor.into())
    }

    fn new(
        reader: SourceReader,
        settings: ReplicatorSettings,
        cursor: Cursor,
        beginning: Beginning,
        high_watermark: i64,
    ) -> Self {
        let saved = cursor.saved();
        let acks = AckTracker::new(saved.partition.clone(), saved.position, settings.limits);
        let shared = Replication {
            reader,
            settings,
            acks: Arc::new(acks),
            history: Mutex::new(saved.history.clone()),
            deleted_below: watch::Sender::new(0),
            sink_deleted_below: AtomicI64::new(0),
            progress: watch::Sender::new(Progress {
                delivered: saved.position,
                saved: saved.position,
                high_watermark,
                batches: 0,
                bytes: 0,
                rewinds: Vec::new(),
            }),
        };
        Self {
            shared,
            cursor,
            beginning,
            started: false,
            discard: None,
        }
    }

    /// How the cursor began.
    pub fn beginning(&self) -> &Beginning {
        &self.beginning
    }

    /// The cursor, as it is saved.
    pub fn cursor(&self) -> &SavedCursor {
        self.cursor.saved()
    }

    /// A view of the run's progress, which keeps its last value when the run ends.
    pub fn progress(&self) -> watch::Receiver<Progress> {
        self.shared.progress.subscribe()
    }

    /// Delivers until caught up and acknowledged or, when following, until an error.
    ///
    /// # Errors
    ///
    /// Those of [`ReplicatorBuilder::open`], of the source and of the sink, and
    /// [`Conflict`](crate::ErrorKind::Conflict) once another owner has claimed the cursor. What was
    /// acknowledged is saved first, if it can be.
    pub async fn run(self, sink: &dyn Sink) -> Result<Progress> {
        self.run_until(sink, std::future::pending()).await
    }

    /// As [`run`](Self::run), but also ends when `stop` completes: it lets the calls in flight
    /// return, flushes the sink and saves the cursor. After the
    /// [time-out](ReplicatorBuilder::stop_timeout) it drops whatever is still in flight, and fails as
    /// [`Interrupted`](crate::ErrorKind::Interrupted).
    ///
    /// Dropping the future instead loses nothing, but the next run repeats what was not yet saved.
    pub async fn run_until(
        self,
        sink: &dyn Sink,
        stop: impl Future<Output = ()>,
    ) -> Result<Progress> {
        let halt = CancellationToken::new();
        let limit = self.shared.settings.stop_timeout;
        let reader = self.shared.reader.clone();
        let progress = self.shared.progress.clone();
        let failure = std::sync::OnceLock::new();
        let mut run = Box::pin(self.run_to_end(sink, &halt, &failure));
        tokio::select! {
            biased;
            () = stop => halt.cancel(),
            outcome = &mut run => return outcome,
            never = lag::report(&reader, &progress) => match never {},
        }
        tokio::time::timeout(limit, run).await.unwrap_or_else(|_| {
            let message = format!(
                "{}: the sink or the cursor's store was still busy {limit:?} after the stop; the next \
                 run repeats what follows offset {}",
                reader.partition(),
                progress.borrow().saved.offset
            );
            let interrupted = || Error::new(crate::ErrorKind::Interrupted, message);
            Err(failure.get().cloned().unwrap_or_else(interrupted))
        })
    }

    async fn run_to_end(
        mut self,
        sink: &dyn Sink,
        halt: &CancellationToken,
        failure: &std::sync::OnceLock<Error>,
    ) -> Result<Progress> {
        let mut outcome = self.replicate(sink, halt).await;
        if let Err(error) = &outcome {
            failure.get_or_init(|| error.clone());
        }
        if self.started {
            outcome = first_error(outcome, sink.flush().await);
            outcome = first_error(outcome, Box::pin(self.saver(sink).finish()).await);
        }
        outcome.map(|()| self.shared.progress.borrow().clone())
    }

    async fn replicate(&mut self, sink: &dyn Sink, halt: &CancellationToken) -> Result<()> {
        let mut backoff = BACKOFF;
        loop {
            let exit = self.follow_branch(sink, halt).await;
            let reader = &self.shared.reader;
            let position = self.shared.delivered();
            let pause = async {
                match exit {
                    Ok(Exit::Done) => return Ok(false),
                    // Pause, or a source whose reads and view disagree would make this spin.
                    Ok(Exit::Forked) => tokio::time::sleep(PAUSE).await,
                    Err(error) => reader.wait_to_retry(error, position, &mut backoff).await?,
                }
                Ok::<_, Error>(true)
            };
            // The pause goes first, so that a stop does not hide an error.
            let retry = tokio::select! {
                biased;
                retry = pause => retry?,
                () = halt.cancelled() => false,
            };
            if !retry {
                return Ok(());
            }
        }
    }

    /// Gets onto the source's branch, and delivers until the run ends or that branch dies.
    async fn follow_branch(&mut self, sink: &dyn Sink, halt: &CancellationToken) -> Result<Exit> {
        let Some(view) = halt.run_until_cancelled(self.shared.reader.view()).await else {
            return Ok(Exit::Done);
        };
        let view = view?;
        Box::pin(self.align(sink, &view)).await?;
        self.shared.note_deletion(&view);
        self.saver(sink).forward_deletion().await?;

        // Whichever ends first stops the other, which is never dropped in the middle of a call.
        let done = halt.child_token();
        let mut saver = Saver {
            shared: &self.shared,
            cursor: &mut self.cursor,
            sink,
        };
        let pump = Pump::new(&self.shared, sink);
        let pumping = async {
            let _stop_saver = done.drop_guard_ref();
            pump.run(&done).await
        };
        let saving = async {
            let _stop_pump = done.drop_guard_ref();
            saver.run(&done).await
        };
        let (exit, saved) = futures::future::join(pumping, saving).await;
        first_error(exit, saved)
    }

    /// Brings the cursor and the sink to one position on the branch of `view`. It can be repeated
    /// after a failure at any step.
    async fn align(&mut self, sink: &dyn Sink, view: &LogView) -> Result<()> {
        let delivered = self.shared.delivered();
        let history = self.shared.history();
        let read_state = ReadState {
            cursor: self.cursor.saved(),
            position: delivered,
            history: &history,
        };
        let verdict = read_state.check_branch(view, self.shared.settings.on_fork)?;
        if !self.started {
            // Another owner may have claimed the cursor since it was opened, and filled the sink.
            self.cursor.check_owner().await?;
            // Before any rewind too, so that a sink which refuses the cursor leaves it unmoved.
            sink.start(self.cursor.saved()).await?;
            self.started = true;
            if verdict == Verdict::Valid {
                return Ok(());
            }
        }

        let partition = self.shared.reader.partition();
        let acknowledged = self.shared.acks.position();
        let position = match verdict {
            Verdict::Valid => acknowledged,
            Verdict::Continue { dead } => {
                // Once the cursor is saved on the new branch, no rewind could find the fork.
                sink.continue_past(dead.clone()).await?;
                warn!(%partition, ?dead, "going on past a fork; the sink keeps the dead offsets");
                view.history.position_at(acknowledged.offset)
            }
            Verdict::Rewind { to, dead } => {
                info!(%partition, ?dead, "rewinding to a fork");
                self.shared.sink_deleted_below.fetch_min(to, Relaxed);
                let pending = self.discard.take().unwrap_or_else(|| dead.clone());
                self.discard = Some(pending.start.min(dead.start)..pending.end.max(dead.end));
                view.history.position_at(to.min(acknowledged.offset))
            }
        };
        self.shared.adopt(view);
        self.shared.seek(position);
        // Even an unmoved cursor is saved: an owner that has been fenced must not truncate the
        // sink.
        self.saver(sink).save(false).await?;

        let Some(discard) = self.discard.clone() else {
            return sink.start(self.cursor.saved()).await;
        };
        sink.rewind(self.cursor.saved(), discard).await?;
        let progress = &self.shared.progress;
        progress.send_modify(|progress| progress.rewinds.extend(self.discard.take()));
        Ok(())
    }

    fn saver<'a>(&'a mut self, sink: &'a dyn Sink) -> Saver<'a> {
        Saver {
            shared: &self.shared,
            cursor: &mut self.cursor,
            sink,
        }
    }
}

/// The first of two outcomes that failed. A second failure is logged, since it cannot be returned.
fn first_error<T>(first: Result<T>, second: Result<()>) -> Result<T> {
    if let (Err(first), Err(error)) = (&first, &second)
        && first.kind() != error.kind()
    {
        warn!(%error, "another failure while the replicator was stopping");
    }
    first.and_then(|value| second.map(|()| value))
}
