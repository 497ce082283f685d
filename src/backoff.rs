//! The wait before another try.

use std::time::Duration;

/// A delay that doubles with each use, up to a limit.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    pub(crate) const fn new(first: Duration, longest: Duration) -> Self {
        Self {
            first,
            longest,
            next: first,
        }
    }

    pub(crate) fn next_delay(&mut self) -> Duration {
        let doubled = self.next.saturating_mul(2).min(self.longest);
        std::mem::replace(&mut self.next, doubled)
    }

    pub(crate) async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    pub(crate) fn is_longest(&self) -> bool {
        self.next == self.longest
    }

    pub(crate) fn reset(&mut self) {
        self.next = self.first;
    }
}
