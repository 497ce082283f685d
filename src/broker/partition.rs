//! One partition's inputs from the broker (role, closed segments, retention), and its status.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::format::EpochHistory;
use crate::log::{ClosedSegment, RemoteLog, RetentionPolicy, Snapshot};
use crate::metrics::{self, GaugeShare};
use crate::{Error, Result};

/// One partition of a [`Tiers`](super::Tiers). It is cheap to clone.
#[derive(Clone)]
pub struct TieredPartition(pub(super) Arc<PartitionState>);

pub(super) struct PartitionState {
    pub(super) log: RemoteLog,
    pub(super) inputs: Mutex<Inputs>,
    /// Tells the worker's jobs that the inputs or the log have changed.
    pub(super) changes: watch::Sender<()>,
    status: watch::Sender<TieringStatus>,
    pub(super) stopped: CancellationToken,
    /// Held by the worker for as long as it lives.
    pub(super) working: tokio::sync::Mutex<()>,
}

pub(super) struct Inputs {
    pub(super) term: Term,
    /// The closed segments that are not deletable yet, in order.
    closed: VecDeque<Queued>,
    pub(super) retention: RetentionPolicy,
    /// Where the next segment should begin, once one has closed.
    next_offset: Option<i64>,
    /// Whether it may begin later. That is allowed in a new term, since a follower that is far
    /// behind restarts its log.
    may_skip: bool,
    /// How many segments have closed.
    count: u64,
    /// The last failure of each of the worker's jobs.
    errors: [Option<Error>; 3],
    gauge: GaugeShare,
}

#[derive(Clone)]
pub(super) struct Queued {
    pub(super) segment: ClosedSegment,
    /// Its place among all that have closed.
    pub(super) number: u64,
    /// The offsets between the last segment and this one. The broker may still have them, so it is not deletable
    /// until they are in the bucket, or their loss is accepted.
    skipped: Range<i64>,
    is_tiered: bool,
}

impl Queued {
    pub(super) fn offsets(&self) -> Range<i64> {
        self.segment.offsets()
    }
}

impl Inputs {
    /// Forgets the queued segments from the first that is `stale`, and expects their offsets again.
    fn forget(&mut self, stale: impl Fn(Range<i64>) -> bool) {
        if let Some(first) = self.closed.iter().position(|old| stale(old.offsets())) {
            self.next_offset = Some(self.closed[first].skipped.start);
            self.closed.truncate(first);
        }
    }
}

/// The time from one change of role to the next.
#[derive(Clone)]
pub(super) struct Term {
    pub(super) leads: bool,
    pub(super) history: EpochHistory,
    pub(super) ended: CancellationToken,
}

/// How far a partition's tiering has come.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct TieringStatus {
    /// The closed segments below this offset are in the bucket, or past its retention. Their local
    /// copies may be deleted.
    pub deletable_below: i64,
    /// The number of closed segments that are not yet in the bucket.
    pub lag_segments: usize,
    /// Why the last attempt failed, or which offsets are lost or damaged. It is tried again, except after
    /// [`Diverged`](crate::ErrorKind::Diverged): the bucket has a later leader, and this one acts as a
    /// follower until it is told to lead again.
    pub error: Option<Error>,
    /// Names the cursor that retention is waiting for.
    pub held_by: Option<String>,
}

impl TieredPartition {
    pub(super) fn new(log: RemoteLog, stopped: CancellationToken) -> Self {
        let inputs = Inputs {
            term: Term {
                leads: false,
                history: EpochHistory::default(),
                ended: stopped.child_token(),
            },
            closed: VecDeque::new(),
            retention: RetentionPolicy::default(),
            next_offset: None,
            may_skip: true,
            count: 0,
            errors: Default::default(),
            gauge: GaugeShare::new(metrics::TIERING_LAG),
        };
        Self(Arc::new(PartitionState {
            log,
            inputs: Mutex::new(inputs),
            changes: watch::Sender::default(),
            status: watch::Sender::default(),
            stopped,
            working: tokio::sync::Mutex::default(),
        }))
    }

    /// Its cold tier, to join to the hot log in a [`TieredLog`](crate::log::TieredLog). The catalog is
    /// loaded when it is first needed.
    pub fn log(&self) -> RemoteLog {
        self.0.log.clone()
    }

    /// The broker leads the partition, in the latest epoch of `history`. That must go back at least to
    /// the oldest local segment.
    pub fn lead(&self, history: EpochHistory) {
        self.begin_term(true, history);
    }

    /// The broker follows the partition, or has learned of another epoch. Uploads and retention stop at
    /// once. Closed segments that `history` puts on a dead branch are forgotten.
    pub fn follow(&self, history: EpochHistory) {
        self.begin_term(false, history);
    }

    fn begin_term(&self, leads: bool, history: EpochHistory) {
        let mut inputs = self.0.inputs.lock();
        let fork = inputs.term.history.first_difference(&history, 0..i64::MAX);
        let fork = fork.unwrap_or(i64::MAX);
        inputs.forget(|offsets| offsets.end > fork);
        let term = &mut inputs.term;
        term.ended.cancel();
        (term.leads, term.history, term.ended) = (leads, history, self.0.stopped.child_token());
        inputs.next_offset = inputs.next_offset.map(|next| next.min(fork));
        inputs.may_skip = true;
        inputs.errors = Default::default();
        inputs.closed.iter_mut().for_each(|q| q.is_tiered = false);
        self.publish(&mut inputs, |status| {
            status.deletable_below = status.deletable_below.min(fork);
            (status.error, status.held_by) = (None, None);
        });
    }

    /// A segment has closed, and is wholly below the high watermark. Call this on leaders and
    /// followers alike, in order; and after a restart, for every closed segment that is still
    /// local.
    ///
    /// One that begins below the end of the last takes the place of those that it overlaps or
    /// precedes. The first of a term may leave a gap. It is tiered, but is not deletable until the
    /// bucket has the offsets in the gap or their loss is [accepted](RemoteLog::accept_hole).
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it leaves a gap after the last one of this
    /// term, if the history has no epoch for it, or if the partition has been stopped.
    pub fn segment_closed(&self, segment: ClosedSegment) -> Result<()> {
        let mut inputs = self.0.inputs.lock();
        let offsets = segment.offsets();
        let problem = match inputs.next_offset {
            _ if self.0.stopped.is_cancelled() => "its tiering has been stopped".to_owned(),
            _ if offsets.is_empty() => "it has no offsets".to_owned(),
            _ if inputs.term.history.epoch_at(offsets.start).is_none() => {
                "no epoch is known for it: give the history to lead or follow first".to_owned()
            }
            Some(next) if next < offsets.start && !inputs.may_skip => {
                format!("the one before it ended at {next}")
            }
            _ => {
                // A queued segment that this one overlaps only in part is still needed for its
                // first part.
                inputs.forget(|old| old.start >= offsets.start);
                let from = inputs.next_offset.unwrap_or(offsets.start);
                let skipped = from.min(offsets.start)..offsets.start;
                let number = inputs.count;
                inputs.closed.push_back(Queued {
                    segment,
                    number,
                    skipped,
                    is_tiered: false,
                });
                inputs.count += 1;
                (inputs.next_offset, inputs.may_skip) = (Some(offsets.end), false);
                self.publish(&mut inputs, |status| {
                    status.deletable_below = status.deletable_below.min(offsets.start);
                });
                self.0.changes.send_replace(());
                return Ok(());
            }
        };
        let message = format!("cannot take the segment at offsets {offsets:?}: {problem}");
        Err(Error::invalid(message).context(self.0.log.partition()))
    }

    /// Sets what the bucket keeps. It applies while the broker leads.
    pub fn set_retention(&self, policy: RetentionPolicy) {
        self.0.inputs.lock().retention = policy;
        self.0.changes.send_replace(());
    }

    /// What may be deleted locally, the lag and the last error, now and as they change.
    pub fn status(&self) -> watch::Receiver<TieringStatus> {
        self.0.status.subscribe()
    }

    /// The first segment from number `from` on that is not known to be in the bucket.
    pub(super) fn next_untiered(&self, from: u64) -> Option<Queued> {
        let closed = &self.0.inputs.lock().closed;
        let later = closed.range(closed.partition_point(|queued| queued.number < from)..);
        later.into_iter().find(|queued| !queued.is_tiered).cloned()
    }

    /// Where the oldest segment that is not deletable begins, and how many there are.
    pub(super) fn backlog(&self) -> Option<(i64, usize)> {
        let closed = &self.0.inputs.lock().closed;
        Some((closed.front()?.skipped.start, closed.len()))
    }

    /// Notes that the segment `tiered` is in `snapshot`, and makes deletable all that can be. Returns the gap that
    /// holds back the rest, if one does.
    pub(super) fn release(
        &self,
        term: &Term,
        tiered: Option<u64>,
        snapshot: &Snapshot,
    ) -> Option<Range<i64>> {
        let mut inputs = self.0.inputs.lock();
        if term.ended.is_cancelled() {
            return None;
        }
        let closed = &mut inputs.closed;
        let found =
            tiered.and_then(|n| closed.binary_search_by_key(&n, |queued| queued.number).ok());
        found.into_iter().for_each(|at| closed[at].is_tiered = true);
        let mut below = None;
        while let Some(done) =
            closed.pop_front_if(|next| next.is_tiered && snapshot.is_settled(&next.skipped))
        {
            let next = closed.front().map_or(i64::MAX, |next| next.offsets().start);
            below = Some(next.min(done.offsets().end));
        }
        if closed.is_empty() {
            closed.shrink_to_fit();
        }
        let held = closed.front().filter(|next| next.is_tiered);
        let gap = held.map(|next| next.skipped.clone());
        if found.is_some() || below.is_some() {
            self.publish(&mut inputs, |status| {
                status.deletable_below = below.unwrap_or(status.deletable_below)
            });
            self.0.changes.send_replace(());
        }
        gap
    }

    /// The status shows the error of the first job that has one.
    pub(super) fn set_error(&self, term: &Term, job: usize, error: Option<Error>) {
        let mut inputs = self.0.inputs.lock();
        if !term.ended.is_cancelled() && (inputs.errors[job].is_some() || error.is_some()) {
            inputs.errors[job] = error;
            let first = inputs.errors.iter().flatten().next().cloned();
            self.0.status.send_modify(|status| status.error = first);
        }
    }

    pub(super) fn set_held_by(&self, held_by: Option<String>) {
        self.0.status.send_if_modified(|status| {
            std::mem::replace(&mut status.held_by, held_by) != status.held_by
        });
    }

    fn publish(&self, inputs: &mut Inputs, change: impl FnOnce(&mut TieringStatus)) {
        let lag = inputs.closed.iter().filter(|q| !q.is_tiered).count();
        inputs.gauge.set(lag as u64);
        self.0.status.send_modify(|status| {
            status.lag_segments = lag;
            change(status);
        });
    }

    /// Returns once the worker can make no more requests.
    pub(super) async fn stop(&self) {
        self.0.stopped.cancel();
        drop(self.0.working.lock().await);
    }
}

impl fmt::Debug for TieredPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TieredPartition({})", self.0.log.partition())
    }
}
