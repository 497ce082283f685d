//! The one retry policy: how long to wait for an answer, when to retry and when to give up.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ::metrics::counter;
use bytes::Bytes;
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep, timeout};

use super::classify::classify;
use super::progress::{Allowance, while_moving};
use crate::backoff::Backoff;
use crate::{Error, ErrorKind, Result, metrics};

/// How long the first attempt waits for an answer. Hedging handles slow answers; this catches lost
/// ones, so it is above S3's slowest. It doubles each time it expires.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a body may be silent: two TCP retransmissions. It doubles each time it expires.
const BODY_TIMEOUT: Duration = Duration::from_millis(500);

/// A body must deliver this many bytes within its time-out. One that only trickles counts as
/// stalled.
const MIN_PROGRESS: u64 = 4 << 10;

/// A saturated link serves its connections in bursts. A silent body does not count as stalled until
/// the link has delivered this much for each of the others.
const BURST: u64 = 1 << 20;

/// The first is about as long as one request. The longest is how long the end of an outage can go unnoticed.
const BACKOFF: Backoff = Backoff::new(Duration::from_millis(25), Duration::from_secs(1));

/// An endpoint that has never been reached is more likely mistyped than down.
const FIRST_CONTACT: Duration = Duration::from_secs(2);

/// Keeps sums of deadlines clear of overflow.
const FOREVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// The weight of one answer in the throttled share.
const THROTTLE_WEIGHT: f64 = 1.0 / 32.0;

/// The throttled share also halves in this time, so that it falls when no requests are made.
const THROTTLE_HALF_LIFE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub(super) enum Operation {
    Get,
    Put,
    List,
    Delete,
}

impl Operation {
    fn label(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::Put => "put",
            Self::List => "list",
            Self::Delete => "delete",
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Counts {
    pub(super) requests: AtomicU64,
    pub(super) failures: AtomicU64,
    pub(super) downloaded: AtomicU64,
    pub(super) uploaded: AtomicU64,
}

/// The policy, and the store's health as seen by all its requests.
#[derive(Debug)]
pub(super) struct Retry {
    deadline: Duration,
    read_only: bool,
    reached: AtomicBool,
    /// Its reference count tracks the bodies that are being awaited.
    bodies: Arc<()>,
    /// The throttled share when it was last updated; `None` while it is zero.
    throttled: Mutex<Option<(f64, Instant)>>,
    /// Seeded alike in every client, so that a simulation replays. Requests draw from it in the
    /// order in which they fail, which is enough to spread their retries.
    jitter: Mutex<SmallRng>,
    pub(super) counts: Counts,
}

impl Retry {
    pub(super) fn new(deadline: Duration, read_only: bool) -> Self {
        Self {
            read_only,
            deadline: deadline.min(FOREVER),
            reached: AtomicBool::new(false),
            bodies: Arc::default(),
            throttled: Mutex::new(None),
            jitter: Mutex::new(SmallRng::seed_from_u64(0)),
            counts: Counts::default(),
        }
    }

    /// Starts an operation. `allowance` is added to each wait, for a body that is being sent.
    pub(super) fn begin<'a>(&'a self, allowance: impl Into<Allowance<'a>>) -> Attempts<'a> {
        let allowance = allowance.into();
        Attempts {
            retry: self,
            allowance,
            credit: Duration::ZERO,
            credited_parts: 0,
            first: true,
            last_progress: Instant::now(),
            backoff: BACKOFF,
            answer_timeout: ANSWER_TIMEOUT,
            last_failure: None,
        }
    }

    pub(super) fn throttling(&self) -> f64 {
        self.throttled.lock().map_or(0.0, decayed)
    }

    /// Fails if the store is read-only and `operation` would change it.
    pub(super) fn allow(&self, operation: Operation) -> Result<()> {
        if self.read_only && matches!(operation, Operation::Put | Operation::Delete) {
            let message = "the store is opened read-only, so nothing is written or deleted";
            return Err(Error::new(ErrorKind::PermissionDenied, message));
        }
        Ok(())
    }

    /// Counts a request that is about to be made, if it is [allowed](Self::allow).
    pub(super) fn admit(&self, operation: Operation) -> Result<()> {
        self.allow(operation)?;
        self.counts.requests.fetch_add(1, Relaxed);
        counter!(metrics::REQUESTS, "operation" => operation.label()).increment(1);
        Ok(())
    }

    fn count_downloaded(&self, bytes: u64) {
        self.counts.downloaded.fetch_add(bytes, Relaxed);
        counter!(metrics::STORE_BYTES, "direction" => "down").increment(bytes);
    }

    pub(super) fn count_uploaded(&self, bytes: u64) {
        self.counts.uploaded.fetch_add(bytes, Relaxed);
        counter!(metrics::STORE_BYTES, "direction" => "up").increment(bytes);
    }

    fn note_answer(&self, failure: Option<ErrorKind>) {
        if failure != Some(ErrorKind::Unreachable) {
            self.reached.store(true, Relaxed);
        }
        let refused = f64::from(u8::from(failure == Some(ErrorKind::Throttled)));
        let mut throttled = self.throttled.lock();
        let share = throttled.map_or(0.0, decayed);
        let share = share + (refused - share) * THROTTLE_WEIGHT;
        *throttled = (share > THROTTLE_WEIGHT / 100.0).then(|| (share, Instant::now()));
    }
}

fn decayed((share, at): (f64, Instant)) -> f64 {
    share * 0.5_f64.powf(at.elapsed().div_duration_f64(THROTTLE_HALF_LIFE))
}

/// A body's time-out, and its bytes and waiting time since it last made [`MIN_PROGRESS`].
pub(super) struct BodyTimer {
    timeout: Duration,
    bytes: u64,
    waited: Duration,
}

impl Default for BodyTimer {
    fn default() -> Self {
        Self {
            timeout: BODY_TIMEOUT,
            bytes: 0,
            waited: Duration::ZERO,
        }
    }
}

/// The attempts at one operation.
pub(super) struct Attempts<'a> {
    retry: &'a Retry,
    allowance: Allowance<'a>,
    /// Time that may have been spent sending, and so does not count against the deadline.
    credit: Duration,
    /// The credit has had one allowance for each of this many parts on the link.
    credited_parts: u32,
    first: bool,
    last_progress: Instant,
    backoff: Backoff,
    answer_timeout: Duration,
    /// Reported instead of the error of an attempt that the deadline cut short, which is less
    /// informative.
    last_failure: Option<Error>,
}

impl Attempts<'_> {
    /// Makes one request and waits for its answer.
    pub(super) async fn send<T>(
        &mut self,
        operation: Operation,
        request: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        self.retry.admit(operation)?;
        let outcome = self.receive(request).await;
        self.retry
            .note_answer(outcome.as_ref().err().map(Error::kind));
        outcome
    }

    /// Says that `time` was spent waiting for something other than the store.
    pub(super) fn excuse(&mut self, time: Duration) {
        self.last_progress += time;
    }

    /// Waits for an answer, such as the next page of a listing.
    pub(super) async fn receive<T>(
        &mut self,
        answer: impl Future<Output = object_store::Result<T>>,
    ) -> Result<T> {
        let began = Instant::now();
        let timeout = self.answer_timeout.min(self.time_left());
        let (outcome, moving, parts) = while_moving(timeout, self.allowance, answer).await;
        let parts = parts.max(self.credited_parts);
        self.credit += self.allowance.time * (parts - self.credited_parts);
        self.credited_parts = parts;
        // Only once, or a body that is always cut near its end would never fail.
        self.credit += if std::mem::take(&mut self.first) {
            moving
        } else {
            Duration::ZERO
        };
        let sending = began.elapsed().min(self.credit);
        (self.last_progress, self.credit) = (self.last_progress + sending, self.credit - sending);
        match outcome {
            Some(outcome) => outcome.map_err(|error| classify(&error)),
            None => {
                self.answer_timeout = (self.answer_timeout * 2).min(FOREVER);
                Err(Error::new(
                    ErrorKind::Unavailable,
                    "the store did not answer",
                ))
            }
        }
    }

    /// Waits for more of a body.
    pub(super) async fn receive_body(
        &mut self,
        timer: &mut BodyTimer,
        piece: impl Future<Output = object_store::Result<Option<Bytes>>>,
    ) -> Result<Option<Bytes>> {
        let began = Instant::now();
        let timeout = timer.timeout.saturating_sub(timer.waited);
        let Some(piece) = self.unless_stalled(timeout, piece).await else {
            *timer = BodyTimer {
                timeout: (timer.timeout * 2).min(self.retry.deadline),
                ..BodyTimer::default()
            };
            return Err(Error::new(ErrorKind::Unavailable, "the body stalled"));
        };
        let piece = piece.map_err(|error| classify(&error))?;
        let length = piece.as_ref().map_or(0, Bytes::len) as u64;
        self.retry.count_downloaded(length);
        (timer.bytes, timer.waited) = (timer.bytes + length, timer.waited + began.elapsed());
        if timer.bytes >= MIN_PROGRESS {
            // A slow link stays slow, so the time-out shrinks only as far as the measured rate
            // allows.
            let timeout = (timer.waited * 4).min(timer.timeout).max(BODY_TIMEOUT);
            *timer = BodyTimer {
                timeout,
                ..BodyTimer::default()
            };
        }
        Ok(piece)
    }

    /// Waits for `time`, and longer while a saturated link explains the silence.
    async fn unless_stalled<T>(&self, time: Duration, piece: impl Future<Output = T>) -> Option<T> {
        let bodies = self.retry.bodies.clone();
        let mut piece = std::pin::pin!(piece);
        let downloaded = || self.retry.counts.downloaded.load(Relaxed);
        let before = downloaded();
        let mut seen = 0;
        let mut time = time;
        loop {
            if let Ok(piece) = timeout(time.min(self.time_left()), &mut piece).await {
                return Some(piece);
            }
            let others = Arc::strong_count(&bodies).saturating_sub(2) as u64;
            let moved = downloaded() - before;
            if moved < seen + MIN_PROGRESS || moved >= others * BURST || self.time_left().is_zero()
            {
                return None;
            }
            (seen, time) = (moved, BODY_TIMEOUT);
        }
    }

    /// Restarts the deadline.
    pub(super) fn progressed(&mut self) {
        self.last_progress = Instant::now();
        self.backoff.reset();
        self.last_failure = None;
    }

    /// Sleeps before the next attempt, or gives up with the error.
    pub(super) async fn back_off(&mut self, error: Error) -> Result<()> {
        if !error.is_retryable() {
            return Err(error);
        }
        self.retry.counts.failures.fetch_add(1, Relaxed);
        let cause = match error.kind() {
            ErrorKind::Throttled => "throttled",
            _ => "failed",
        };
        counter!(metrics::REQUEST_FAILURES, "cause" => cause).increment(1);

        let waited = self.last_progress.elapsed();
        let was_longest = self.backoff.is_longest();
        let backoff = self
            .backoff
            .next_delay()
            .mul_f64(self.retry.jitter.lock().random_range(0.5..1.0));
        let mistyped = !self.retry.reached.load(Relaxed) && waited >= FIRST_CONTACT;
        if mistyped || backoff >= self.time_left() {
            let cut_short = self.time_left().is_zero();
            let error = self
                .last_failure
                .take()
                .filter(|_| cut_short)
                .unwrap_or(error);
            let message = format!("{error}; gave up after {waited:.1?} without progress");
            return Err(Error::new(error.kind(), message));
        }
        // One failure is routine for S3; a run of them is worth an operator's attention, once.
        if self.backoff.is_longest() && !was_longest {
            tracing::warn!(%error, "still retrying");
        } else {
            tracing::debug!(%error, "retrying");
        }
        self.last_failure = Some(error);
        sleep(backoff).await;
        Ok(())
    }

    fn time_left(&self) -> Duration {
        self.retry
            .deadline
            .saturating_sub(self.last_progress.elapsed())
    }
}
