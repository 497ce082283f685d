//! Limits how many partitions are worked on at once, without letting those that the store throttles
//! keep the others waiting.

use std::pin::pin;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::Bucket;

/// How often a job looks whether requests are failing.
const PATIENCE: Duration = Duration::from_millis(100);

/// Jobs that may go on without a turn. Each can have eight files open.
const ASIDE: usize = 64;

/// A queue for jobs on one bucket. While its requests fail, a job that takes long goes on aside, and
/// the next gets its turn.
#[derive(Debug)]
pub struct JobQueue {
    bucket: Bucket,
    turns: Semaphore,
    aside: Semaphore,
}

impl JobQueue {
    /// Runs `jobs` at once while the store is well.
    pub fn new(bucket: &Bucket, jobs: usize) -> Self {
        Self {
            bucket: bucket.clone(),
            turns: Semaphore::new(jobs.min(Semaphore::MAX_PERMITS)),
            aside: Semaphore::new(ASIDE),
        }
    }

    /// Runs `job` when its turn comes.
    pub async fn run<T>(&self, job: impl Future<Output = T>) -> T {
        let turn = self.turns.acquire().await;
        let failures = self.bucket.stats().failed_requests;
        let mut job = pin!(job);
        loop {
            if let Ok(outcome) = timeout(PATIENCE, &mut job).await {
                return outcome;
            }
            if self.bucket.stats().failed_requests > failures
                && let Ok(_aside) = self.aside.try_acquire()
            {
                drop(turn);
                return job.await;
            }
        }
    }
}
