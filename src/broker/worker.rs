//! Does one partition's work, a term at a time. A term's work is dropped the moment that it ends.
//!
//! A leader first records its epoch, so that a stale leader finds out before it deletes anything. A
//! follower only polls for its closed segments to appear in the bucket.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, timeout};

use super::partition::{Queued, Term};
use super::{TieredPartition, TiersOptions};
use crate::ErrorKind::{Conflict, Corrupt, Missing, NotReady};
use crate::log::{Floor, Tiering, now};
use crate::task::catch_panic;
use crate::{Error, ErrorKind, Result};

/// Partitions that list or delete at once. They have permits of their own, so that no upload queues
/// behind the thousands of listings of a broker that is starting.
const LISTINGS: usize = 64;

/// The back-off after a failure doubles between these.
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

/// Keeps sums of times clear of overflow.
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

/// What all of a broker's partitions share.
pub(super) struct Limits {
    uploads: Semaphore,
    listings: Semaphore,
    retention_interval: Duration,
}

impl Limits {
    pub(super) fn new(options: &TiersOptions) -> Result<Self> {
        if options.uploads == 0 {
            return Err(Error::invalid("at least one upload must be allowed"));
        }
        Ok(Self {
            uploads: Semaphore::new(options.uploads.min(Semaphore::MAX_PERMITS)),
            listings: Semaphore::new(LISTINGS),
            retention_interval: options.retention_interval.min(LONGEST_WAIT),
        })
    }
}

pub(super) struct Worker {
    partition: TieredPartition,
    limits: Arc<Limits>,
}

/// How far a term's work has come.
#[derive(Default)]
struct Progress {
    claimed: bool,
    fenced: Option<Error>,
    /// Why retention failed, until it has run again.
    retention_error: Option<Error>,
    /// The last failure may be fixed by a change to the bucket that the catalog has not seen.
    stale: bool,
    /// Failures since the last segment was tiered.
    failures: u32,
    /// Retention does not run again before this.
    next_retention_at: Option<Instant>,
    /// Consecutive polls for the leader's upload, or for a cursor to move. The interval doubles
    /// each time, so that an idle partition makes almost no requests.
    idle_polls: u32,
}

impl Progress {
    fn next_poll(&mut self, first: Duration) -> Duration {
        self.idle_polls += 1;
        doubled(first, self.idle_polls - 1).min(LONGEST_WAIT)
    }
}

fn doubled(first: Duration, times: u32) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(times))
}

impl Worker {
    pub(super) fn new(partition: TieredPartition, limits: Arc<Limits>) -> Self {
        Self { partition, limits }
    }

    pub(super) async fn run(self) {
        let shared = &self.partition.0;
        let _working = shared.working.lock().await;
        while !shared.stopped.is_cancelled() {
            let term = shared.inputs.lock().term.clone();
            tokio::select! {
                biased;
                () = term.ended.cancelled() => {}
                () = self.serve(&term) => {}
            }
        }
    }

    async fn serve(&self, term: &Term) {
        let (shared, mut progress) = (&self.partition.0, Progress::default());
        loop {
            // Boxed, so that an idle partition does not hold the future's memory.
            match Box::pin(catch_panic(self.work(term, &mut progress))).await {
                Ok(due) => {
                    progress.failures = 0;
                    let error = progress
                        .fenced
                        .as_ref()
                        .or(progress.retention_error.as_ref());
                    self.partition.set_error(term, error.cloned());
                    let due = due.unwrap_or(LONGEST_WAIT).min(LONGEST_WAIT);
                    if timeout(due, shared.inputs_changed.notified()).await.is_ok() {
                        progress.idle_polls = 0;
                    }
                }
                Err(error) => {
                    let error = error.context(shared.log.partition());
                    tracing::warn!(%error, "tiering is held up");
                    if error.kind() == ErrorKind::Diverged {
                        progress.fenced = Some(error.clone());
                    }
                    progress.stale |=
                        matches!(error.kind(), Corrupt | Conflict | Missing | NotReady);
                    self.partition.set_error(term, Some(error));
                    sleep(doubled(FIRST_BACKOFF, progress.failures).min(LONGEST_BACKOFF)).await;
                    progress.failures = progress.failures.saturating_add(1);
                }
            }
        }
    }

    /// Does all that can be done now, and returns when there will be more.
    async fn work(&self, term: &Term, progress: &mut Progress) -> Result<Option<Duration>> {
        let tiering = Tiering::new(&self.partition.0.log);
        if progress.stale {
            let _permit = self.limits.listings.acquire().await;
            tiering.refresh_whole().await?;
            progress.stale = false;
        }
        if !term.leads || progress.fenced.is_some() {
            return self.poll_bucket(&tiering, term, progress).await;
        }
        if !progress.claimed {
            let _permit = self.limits.listings.acquire().await;
            tiering.claim(&term.history).await?;
            progress.claimed = true;
        }
        while let Some(segment) = self.next_segment() {
            self.upload(&tiering, term, &segment).await?;
            self.partition.tiered(term, &segment);
            progress.failures = 0;
            // A backlog must not delay retention.
            self.retain(&tiering, term, progress).await?;
        }
        self.retain(&tiering, term, progress).await
    }

    fn next_segment(&self) -> Option<Queued> {
        self.partition.0.inputs.lock().closed.front().cloned()
    }

    async fn upload(&self, tiering: &Tiering, term: &Term, queued: &Queued) -> Result<()> {
        let (_permit, log) = (self.limits.uploads.acquire().await, &self.partition.0.log);
        let Queued { segment, skipped } = queued;
        log.check_leader(&term.history).await?;
        let history = tiering.whole_history(&term.history).await?;
        if !skipped.is_empty() && !tiering.has(skipped.clone(), &history).await? {
            let message = format!(
                "offsets {skipped:?} are not in the bucket, and no segment was closed with them; close \
                 it, or if they are lost, remove the partition and add it again"
            );
            return Err(Error::new(Missing, message).with_offsets(skipped.clone()));
        }
        // A log start that hides this branch is refused before anything is written.
        tiering.has(segment.offsets(), &history).await?;
        let outcome = tiering.upload_closed(segment, &history, Floor::Recorded);
        let outcome = outcome.await.map(drop);
        let tiered = tiering.has(segment.offsets(), &history).await?;
        match outcome {
            Err(error) if !tiered || error.kind() != ErrorKind::BelowStart => Err(error),
            _ if tiered => Ok(()),
            _ => Err(Error::new(
                NotReady,
                "a segment was deleted as it was tiered",
            )),
        }
    }

    async fn poll_bucket(
        &self,
        tiering: &Tiering,
        term: &Term,
        progress: &mut Progress,
    ) -> Result<Option<Duration>> {
        if self.next_segment().is_none() {
            return Ok(None);
        }
        let _permit = self.limits.listings.acquire().await;
        // A segment that has only just closed cannot be there yet.
        if progress.idle_polls > 0 {
            self.partition.0.log.refresh().await?;
        }
        let history = tiering.whole_history(&term.history).await?;
        while let Some(segment) = self.next_segment() {
            let offsets = segment.skipped.start..segment.offsets().end;
            if !tiering.has(offsets, &history).await? {
                // Segments may close faster than the first wait.
                if progress.idle_polls == 0 && self.partition.0.inputs.lock().closed.len() > 1 {
                    progress.idle_polls = 1;
                    return Ok(Some(Duration::ZERO));
                }
                return Ok(Some(progress.next_poll(FIRST_BACKOFF)));
            }
            self.partition.tiered(term, &segment);
        }
        Ok(None)
    }

    /// Makes no request unless the catalog says that a segment has expired.
    async fn retain(
        &self,
        tiering: &Tiering,
        term: &Term,
        progress: &mut Progress,
    ) -> Result<Option<Duration>> {
        let (log, interval) = (&self.partition.0.log, self.limits.retention_interval);
        let policy = self.partition.0.inputs.lock().retention.clone();
        if policy.keeps_all() {
            progress.retention_error = None;
            return Ok(None);
        }
        if let Some(until) = progress
            .next_retention_at
            .filter(|until| *until > Instant::now())
        {
            return Ok(Some(until - Instant::now()));
        }
        let history = tiering.whole_history(&term.history).await?;
        let segments = log.ages(&history).await?;
        let expiry = policy.evaluate(&segments, now());
        let unfinished = log.unfinished_retention().await?;
        progress.retention_error = None;
        if expiry.cut.or(unfinished).is_none() {
            return Ok(expiry.next);
        }
        // Set first, so that failing retention does not hold up every upload.
        progress.next_retention_at = Some(Instant::now() + interval);
        let _permit = self.limits.listings.acquire().await;
        let retained = async {
            let mut cut = expiry.cut;
            if let (Some(expired), Some(state)) = (cut, &policy.cursors) {
                let needed = state.needed_from(log.partition(), &history).await?;
                cut = Some(needed.map_or(expired, |needed| needed.min(expired)));
            }
            let frees = |cut: &i64| segments.iter().any(|(offsets, ..)| offsets.end <= *cut);
            match cut.filter(frees).or(unfinished) {
                Some(cut) => log.retain_as_leader(&history, cut).await.map(|()| true),
                None => Ok(false),
            }
        };
        let retained = retained.await;
        let error = retained.as_ref().err().cloned();
        progress.retention_error = error.map(|error| error.context(log.partition()));
        if !retained? {
            return Ok(Some(progress.next_poll(interval.max(FIRST_BACKOFF))));
        }
        progress.idle_polls = 0;
        Ok(Some(interval))
    }
}
