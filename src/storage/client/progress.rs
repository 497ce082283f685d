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
    static CURRENT: BodyProgress;
}

/// When the request that is being awaited last made progress.
#[derive(Clone)]
pub(in crate::storage) struct BodyProgress(Arc<Mutex<Instant>>);

#[cfg(feature = "_cloud")]
impl BodyProgress {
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

impl Allowance<'_> {
    /// How many share the link now.
    fn parts(self) -> u32 {
        self.sharing.map_or(0, PartMemory::parts_in_use).max(1) as u32
    }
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
/// the time from its start to its last progress, and the most parts that shared the link.
pub(super) async fn while_moving<T>(
    time: Duration,
    allowance: Allowance<'_>,
    answer: impl Future<Output = T>,
) -> (Option<T>, Duration, u32) {
    let began = Instant::now();
    let progress = BodyProgress(Arc::new(Mutex::new(began)));
    let mut answer = std::pin::pin!(CURRENT.scope(progress.clone(), answer));
    let moved = || *progress.0.lock();
    // The last progress, and the other parts' share of the time since.
    let mut since = began;
    let mut shared = Duration::ZERO;
    let mut most = 0;
    loop {
        let now = Instant::now();
        let parts = allowance.parts();
        most = most.max(parts);
        if moved() > since {
            since = moved();
            shared = (now - since) / parts * (parts - 1);
        }
        let sent_by = since + shared + allowance.time;
        let sending = allowance.sharing.is_some() && now < sent_by;
        let step = (sent_by - now).saturating_mul(parts).min(RECOUNT);
        let until = if sending { now + step } else { sent_by + time };
        match timeout_at(until, &mut answer).await {
            Err(_) if sending => shared += step - step / parts,
            Err(_) if moved() > since => {}
            outcome => return (outcome.ok(), moved() - began, most),
        }
    }
}

#[cfg(all(test, feature = "_cloud"))]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_body_that_socket_buffers_take_at_once_keeps_its_share_of_the_link() {
        let memory = PartMemory::all_in_use();
        let second = Duration::from_secs(1);
        let allowance = Allowance {
            time: second,
            sharing: Some(&memory),
        };
        for (answered_after, in_time) in [(9, true), (11, false)] {
            let request = async {
                sleep(second / 100).await;
                BodyProgress::current().unwrap().note();
                sleep(answered_after * second).await;
            };
            let (answer, ..) = while_moving(2 * second, allowance, request).await;
            assert_eq!(answer.is_some(), in_time, "{answered_after} s");
        }
    }
}
