//! Lets the HTTP layer report the progress of a request's body, which object_store hides.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

tokio::task_local! {
    static CURRENT: Progress;
}

/// When the request that is being awaited last made progress.
#[derive(Clone)]
pub(in crate::storage) struct Progress(Arc<Mutex<Instant>>);

#[cfg(feature = "_cloud")]
impl Progress {
    pub(in crate::storage) fn current() -> Option<Self> {
        CURRENT.try_with(Self::clone).ok()
    }

    pub(in crate::storage) fn note(&self) {
        *self.0.lock() = Instant::now();
    }
}

/// Waits for `answer` until `time` has passed with no progress. Also returns the time from its
/// start to its last progress.
pub(super) async fn while_moving<T>(
    time: Duration,
    answer: impl Future<Output = T>,
) -> (Option<T>, Duration) {
    let began = Instant::now();
    let progress = Progress(Arc::new(Mutex::new(began)));
    let mut answer = std::pin::pin!(CURRENT.scope(progress.clone(), answer));
    let moved = || *progress.0.lock();
    loop {
        let since = moved();
        match timeout_at(since + time, &mut answer).await {
            Err(_) if moved() > since => {}
            outcome => return (outcome.ok(), moved() - began),
        }
    }
}
