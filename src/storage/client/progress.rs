//! Times a request from the last progress of its body. The HTTP layer reports that progress, since
//! object_store hides it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::parts::PartMemory;

/// How often the parts that share the link are counted.
const RECOUNT: Duration = Duration::from_secs(1);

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

/// The time that a request gets before its time-out starts to run.
#[derive(Clone, Copy)]
pub(super) struct Allowance<'a> {
    pub(super) time: Duration,
    /// The parts with which its body shares the link. Only its own share of the time counts.
    pub(super) sharing: Option<&'a PartMemory>,
}

impl From<Duration> for Allowance<'_> {
    fn from(time: Duration) -> Self {
        Self {
            time,
            sharing: None,
        }
    }
}

/// Waits for `answer` until `allowance` and then `time` have passed with no progress. Also returns
/// how long it was making progress, or leaving the link to others.
pub(super) async fn while_moving<T>(
    time: Duration,
    allowance: Allowance<'_>,
    answer: impl Future<Output = T>,
) -> (Option<T>, Duration) {
    let began = Instant::now();
    let progress = Progress(Arc::new(Mutex::new(began)));
    let mut answer = std::pin::pin!(CURRENT.scope(progress.clone(), answer));
    let moved = || *progress.0.lock();
    // The last progress, and the other parts' share of the time since.
    let (mut since, mut shared) = (began, Duration::ZERO);
    loop {
        let (now, sent_by) = (Instant::now(), since + shared + allowance.time);
        let sharing = allowance.sharing.filter(|_| now < sent_by);
        let until = sharing.map_or(sent_by + time, |memory| {
            let parts = memory.parts_in_use().max(1) as u32;
            let step = ((sent_by - now) * parts).min(RECOUNT);
            shared += step - step / parts;
            now + step
        });
        match timeout_at(until, &mut answer).await {
            Err(_) if moved() > since => (since, shared) = (moved(), Duration::ZERO),
            Err(_) if sharing.is_some() => {}
            outcome => return (outcome.ok(), moved() - began + shared),
        }
    }
}
