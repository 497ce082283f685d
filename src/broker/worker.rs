//! Does one partition's work, a term at a time. A term's work is dropped the moment that it ends.
//!
//! A leader has two jobs, uploads and retention, and neither waits for the other. A follower, or a leader that
//! finds itself deposed, only watches for its closed segments to appear in the bucket.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::partition::Term;
use super::{TieredPartition, TiersOptions};
use crate::backoff::Backoff;
use crate::log::snapshot::overlaps;
use crate::log::source::hole;
use crate::log::{Depth, RemoteLog, Tiering};
use crate::storage::{Bucket, JobQueue};
use crate::task::catch_panic;
use crate::{Error, ErrorKind, Result};

/// Partitions that list or delete at once. They have permits of their own, so that no upload queues
/// behind the thousands of listings of a broker that is starting.
const LISTINGS: usize = 64;

/// The back-off after a failure doubles between these.
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

/// How often a leader asks its hot log for deleted records. That makes no request.
const HOT_POLL: Duration = Duration::from_secs(1);

/// Keeps sums of times clear of overflow.
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

/// What all of a broker's partitions share.
pub(super) struct Limits {
    uploads: JobQueue,
    listings: Semaphore,
    retention_interval: Duration,
}

impl Limits {
    pub(super) fn new(bucket: &Bucket, options: &TiersOptions) -> Result<Self> {
        if options.uploads == 0 {
            return Err(Error::invalid("at least one upload must be allowed"));
        }
        Ok(Self {
            uploads: JobQueue::new(bucket, options.uploads),
            listings: Semaphore::new(LISTINGS),
            retention_interval: options.retention_interval.min(LONGEST_WAIT),
        })
    }
}

pub(super) struct Worker {
    partition: TieredPartition,
    tiering: Tiering,
    limits: Arc<Limits>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Job {
    Upload,
    Retain,
    Watch,
}

/// What a job remembers between its passes.
#[derive(Default)]
struct Pace {
    /// `None` unless the last pass failed, or met a loss.
    failing: Option<Backoff>,
    /// `None` unless the last pass waited for the leader's upload or for a cursor. So an idle partition makes almost no requests.
    idle: Option<Backoff>,
    /// The deleted records that the bucket is known to have been told of, with this term's epoch.
    recorded: Option<i64>,
    /// The loss that the last upload met.
    loss: Option<Error>,
    /// Retention does not run again before this.
    not_before: Option<Instant>,
}

impl Pace {
    fn next_poll(&mut self, first: Duration) -> Duration {
        self.idle
            .get_or_insert(Backoff::new(first, LONGEST_WAIT))
            .next_delay()
    }

    fn back_off(&mut self) -> Duration {
        self.failing
            .get_or_insert(Backoff::new(FIRST_BACKOFF, LONGEST_BACKOFF))
            .next_delay()
    }
}

impl Worker {
    pub(super) fn new(partition: TieredPartition, limits: Arc<Limits>) -> Self {
        Self {
            tiering: Tiering::new(&partition.0.log),
            partition,
            limits,
        }
    }

    fn log(&self) -> &RemoteLog {
        &self.partition.0.log
    }

    pub(super) async fn run(self) {
        let shared = &self.partition.0;
        let _working = shared.working.lock().await;
        while !shared.stopped.is_cancelled() {
            let term = shared.inputs.lock().term.clone();
            let serve = async {
                if term.leads {
                    tokio::select! {
                        biased;
                        () = self.repeat(Job::Upload, &term) => {}
                        () = self.repeat(Job::Retain, &term) => {}
                    }
                }
                self.repeat(Job::Watch, &term).await;
            };
            tokio::select! {
                biased;
                () = term.ended.cancelled() => {}
                () = serve => {}
            }
        }
    }

    /// Makes a pass whenever one is due. It returns only if the bucket has a later leader.
    async fn repeat(&self, job: Job, term: &Term) {
        let shared = &self.partition.0;
        let mut pace = Pace::default();
        let mut changes = shared.changes.subscribe();
        loop {
            changes.mark_unchanged();
            // Boxed, so that an idle partition does not hold the future's memory.
            let outcome = Box::pin(catch_panic(self.pass(job, term, &mut pace))).await;
            let error = outcome.as_ref().err().or(pace.loss.as_ref());
            let error = error.map(|error| error.clone().context(shared.log.partition()));
            if let Some(error) = &error {
                tracing::warn!(%error, "tiering is held up");
            }
            self.partition.set_error(term, job as usize, error);
            let due = match outcome {
                Err(error) if error.kind() == ErrorKind::Diverged && job != Job::Watch => return,
                Err(_) => {
                    sleep(pace.back_off()).await;
                    continue;
                }
                Ok(_) if pace.loss.is_some() => pace.back_off(),
                Ok(due) => {
                    pace.failing = None;
                    due.unwrap_or(LONGEST_WAIT).min(LONGEST_WAIT)
                }
            };
            tokio::select! {
                biased;
                _ = changes.changed() => pace.idle = None,
                () = sleep(due) => {}
                () = self.records_deleted(pace.recorded), if job == Job::Upload => {}
            }
        }
    }

    async fn records_deleted(&self, recorded: Option<i64>) {
        loop {
            sleep(HOT_POLL).await;
            if Box::pin(self.log().deleted_below()).await.ok() > recorded {
                return;
            }
        }
    }

    /// Does all that can be done now, and returns when there will be more.
    async fn pass(&self, job: Job, term: &Term, pace: &mut Pace) -> Result<Option<Duration>> {
        match job {
            Job::Upload => self.upload(term, pace).await.map(|()| None),
            Job::Retain => self.retain(term, pace).await,
            Job::Watch => self.watch(term, pace).await,
        }
    }

    async fn upload(&self, term: &Term, pace: &mut Pace) -> Result<()> {
        let deleted_below = Some(self.log().deleted_below().await?);
        // The epoch is recorded first, so that an earlier leader finds out before it deletes anything.
        let mut is_due = deleted_below > pace.recorded || pace.loss.is_some();
        let mut from = 0;
        let mut left_out = None;
        loop {
            let queued = self.partition.next_untiered(from).filter(|_| !is_due);
            let segment = queued.as_ref().map(|queued| &queued.segment);
            let lead = self.tiering.lead(segment, &term.history);
            let (report, snapshot, is_done) = match &queued {
                Some(_) => self.limits.uploads.run(lead).await?,
                None if is_due => {
                    let _permit = self.limits.listings.acquire().await;
                    lead.await?
                }
                None => return Ok(()),
            };
            (is_due, pace.recorded) = (false, deleted_below);
            let problem = report.problems().next();
            let mut tiered = None;
            if let Some(queued) = queued {
                from = queued.number + 1;
                if is_done {
                    tiered = Some(queued.number);
                } else {
                    left_out.get_or_insert(problem.clone().unwrap_or(hole(queued.offsets())));
                }
            }
            let gap = self.partition.release(term, tiered, &snapshot);
            pace.loss = left_out.clone().or(problem).or(gap.map(hole));
            self.partition
                .set_error(term, Job::Upload as usize, pace.loss.clone());
        }
    }

    /// Makes no request unless the catalog says that a segment has expired.
    async fn retain(&self, term: &Term, pace: &mut Pace) -> Result<Option<Duration>> {
        let log = self.log().under(&term.history);
        let interval = self.limits.retention_interval;
        let policy = self.partition.0.inputs.lock().retention.clone();
        let wait = pace.not_before.map(|at| at.duration_since(Instant::now()));
        if wait.is_some_and(|wait| !wait.is_zero()) && pace.failing.is_none() {
            return Ok(wait);
        }
        let _permit = self.limits.listings.acquire().await;
        let (is_due, next) = if policy.keeps_all() {
            (false, None)
        } else {
            log.retention_due(&policy).await?
        };
        if !is_due {
            self.partition.set_held_by(None);
            return Ok(next);
        }
        pace.not_before = Some(Instant::now() + interval);
        let expired = log.apply_retention(policy).await?;
        self.partition.set_held_by(expired.held_by.clone());
        if expired.is_empty() {
            return Ok(Some(pace.next_poll(interval.max(FIRST_BACKOFF))));
        }
        pace.idle = None;
        Ok(Some(interval))
    }

    async fn watch(&self, term: &Term, pace: &mut Pace) -> Result<Option<Duration>> {
        let Some((start, waiting)) = self.partition.backlog() else {
            return Ok(None);
        };
        // A segment that has only just closed cannot be there yet, unless they close faster than the first wait.
        if pace.idle.is_none() && pace.failing.is_none() && waiting == 1 {
            return Ok(Some(pace.next_poll(FIRST_BACKOFF)));
        }
        let _permit = self.limits.listings.acquire().await;
        let partition = &self.partition;
        let stored = self.log().fresh_snapshot(Depth::from(start)).await?;
        let snapshot = stored.under(&stored.history().continued_by(&term.history));
        partition.release(term, None, &snapshot);
        while let Some(queued) = partition.next_untiered(0) {
            if term.ended.is_cancelled() || !snapshot.is_settled(&queued.offsets()) {
                let mut holes = snapshot.without_damaged(&[]).holes().into_iter();
                let cause = holes.find(|h| h.is_damage && overlaps(&h.offsets, &queued.offsets()));
                cause.map_or(Ok(()), |hole| Err(hole.error))?;
                break;
            }
            let history = &term.history;
            let start = snapshot.offsets().start;
            self.tiering.remember(&queued.segment, history, start);
            partition.release(term, Some(queued.number), &snapshot);
        }
        Ok(partition.backlog().map(|_| pace.next_poll(FIRST_BACKOFF)))
    }
}
