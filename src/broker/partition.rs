//! One partition's inputs from the broker (role, closed segments, retention), and its status.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::RetentionPolicy;
use crate::format::EpochHistory;
use crate::log::{ClosedSegment, RemoteLog};
use crate::metrics::{self, GaugeShare};
use crate::{Error, Result};

/// One partition of a [`Tiers`](super::Tiers). It is cheap to clone.
#[derive(Clone)]
pub struct TieredPartition(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) log: RemoteLog,
    pub(super) inputs: Mutex<Inputs>,
    /// Tells the worker that the inputs have changed.
    pub(super) inputs_changed: Notify,
    status: watch::Sender<TieringStatus>,
    pub(super) stopped: CancellationToken,
    /// Held by the worker for as long as it lives.
    pub(super) working: tokio::sync::Mutex<()>,
}

pub(super) struct Inputs {
    pub(super) term: Term,
    /// The closed segments that are not known to be tiered, in order.
    pub(super) closed: VecDeque<Queued>,
    pub(super) retention: RetentionPolicy,
    /// Where the next segment should begin, once one has closed.
    next_offset: Option<i64>,
    /// Whether it may begin later. That is allowed in a new term, since a follower that is far
    /// behind restarts its log.
    may_skip: bool,
    gauge: GaugeShare,
}

#[derive(Clone)]
pub(super) struct Queued {
    pub(super) segment: ClosedSegment,
    /// The offsets between the last segment and this one. They must be in the bucket already.
    pub(super) skipped: Range<i64>,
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
    /// Why the last attempt failed. It is tried again, except after
    /// [`Diverged`](crate::ErrorKind::Diverged): the bucket has a later leader, and this one acts as a
    /// follower until it is told to lead again.
    pub error: Option<Error>,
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
            gauge: GaugeShare::new(metrics::TIERING_LAG),
        };
        Self(Arc::new(Shared {
            log,
            inputs: Mutex::new(inputs),
            inputs_changed: Notify::new(),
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
        let ended = self.0.stopped.child_token();
        let old = std::mem::replace(
            &mut inputs.term,
            Term {
                leads,
                history,
                ended,
            },
        );
        old.ended.cancel();
        inputs.next_offset = inputs.next_offset.map(|next| next.min(fork));
        inputs.may_skip = true;
        self.publish(&mut inputs, |status| {
            (status.deletable_below, status.error) = (status.deletable_below.min(fork), None);
        });
    }

    /// A segment has closed, and is wholly below the high watermark. Call this on leaders and
    /// followers alike, in order; and after a restart, for every closed segment that is still
    /// local.
    ///
    /// One that begins below the end of the last takes the place of those that it overlaps or
    /// precedes. The first of a term may leave a gap, but is not tiered or deletable until the
    /// bucket has the offsets in the gap.
    ///
    /// # Errors
    ///
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if it leaves a gap after the last one of this
    /// term, if the history has no epoch for it, or if the partition has been stopped.
    pub fn segment_closed(&self, segment: ClosedSegment) -> Result<()> {
        let (mut inputs, offsets) = (self.0.inputs.lock(), segment.offsets());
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
                inputs.closed.push_back(Queued { segment, skipped });
                (inputs.next_offset, inputs.may_skip) = (Some(offsets.end), false);
                self.publish(&mut inputs, |status| {
                    status.deletable_below = status.deletable_below.min(offsets.start);
                });
                self.0.inputs_changed.notify_one();
                return Ok(());
            }
        };
        let message = format!("cannot take the segment at offsets {offsets:?}: {problem}");
        Err(Error::invalid(message).context(self.0.log.partition()))
    }

    /// Sets what the bucket keeps. It applies while the broker leads.
    pub fn set_retention(&self, policy: RetentionPolicy) {
        self.0.inputs.lock().retention = policy;
        self.0.inputs_changed.notify_one();
    }

    /// What may be deleted locally, the lag and the last error, now and as they change.
    pub fn status(&self) -> watch::Receiver<TieringStatus> {
        self.0.status.subscribe()
    }

    /// The worker has found `segment` in the bucket. That counts only if it is still the next one.
    pub(super) fn tiered(&self, term: &Term, queued: &Queued) {
        let (mut inputs, offsets) = (self.0.inputs.lock(), queued.offsets());
        if !term.ended.is_cancelled()
            && inputs
                .closed
                .pop_front_if(|next| {
                    (next.offsets(), &next.skipped) == (offsets.clone(), &queued.skipped)
                })
                .is_some()
        {
            let next = inputs
                .closed
                .front()
                .map_or(i64::MAX, |next| next.offsets().start);
            inputs.closed.shrink_to_fit();
            self.publish(&mut inputs, |status| {
                status.deletable_below = offsets.end.min(next)
            });
        }
    }

    pub(super) fn set_error(&self, term: &Term, error: Option<Error>) {
        let _inputs = self.0.inputs.lock();
        self.0.status.send_if_modified(|status| {
            let changes = !term.ended.is_cancelled() && (status.error.is_some() || error.is_some());
            if changes {
                status.error = error;
            }
            changes
        });
    }

    fn publish(&self, inputs: &mut Inputs, change: impl FnOnce(&mut TieringStatus)) {
        inputs.gauge.set(inputs.closed.len() as u64);
        self.0.status.send_modify(|status| {
            status.lag_segments = inputs.closed.len();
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
