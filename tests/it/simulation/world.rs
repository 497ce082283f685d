//! What outlasts a crash, what does not, and how a caller's outcome is judged.

use std::cell::Cell;
use std::future::poll_fn;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use segue::prefetch::{PrefetchMode, PrefetchOptions};
use segue::replication::State;
use segue::storage::StoreOptions;
use segue::{ErrorKind, Result};
use tokio::time::timeout;

use super::faults::{self, VANISHED};
use super::replica::Replica;
use crate::buffer::seeds::Run;
use crate::buffer::stack::Stack;
use crate::buffer::steps::{self, ENDLESS, OVER_BUDGET};
use crate::support::memory_log::MemoryLog;
use crate::support::probe::Probe;
use crate::support::segments::{Layout, Segment};
use crate::support::store::TestStore;
use crate::support::{KIB, ms, secs};

const UNEXPLAINED: &str = "AN ERROR HAD NO CAUSE";

pub const EVENTS: &[&str] = &[
    "caller dropped",
    "gave up: unavailable",
    "gave up: throttled",
    "reported missing",
];

/// Four times the longest deadline.
const TIMEOUT: Duration = secs(120);

/// The store, the broker's own log and the replica's disk.
pub struct World {
    pub run: Arc<Run>,
    pub store: TestStore,
    pub broker: Arc<MemoryLog>,
    pub replica: Replica,
    /// What the byte readers read. Together they are larger than the budget.
    pub segments: Vec<Segment>,
    calm: Cell<bool>,
}

impl World {
    pub async fn new(run: Arc<Run>) -> Self {
        let store = TestStore::default()
            .with_first_byte(ms(run.pick(1..10)))
            .with_pace(run.choose(&[16 * KIB, 48 * KIB]), ms(1));
        let layout = run.choose(&Layout::BOTH);
        let mut segments = Vec::new();
        let sizes = [
            run.pick(40 * KIB..90 * KIB),
            run.pick(1..2 * KIB),
            run.pick(130 * KIB..200 * KIB),
        ];
        for (number, size) in (0..).zip(sizes) {
            segments.push(store.add(layout, number, size).await);
        }
        faults::inject(&store, &run);
        let broker = MemoryLog::empty();
        broker.append(8, 2);
        Self {
            replica: Replica::new(run.clone(), broker.clone()),
            run,
            store,
            broker,
            segments,
            calm: Cell::new(false),
        }
    }

    /// Starts a stack that has nothing cached, with new settings.
    pub fn start(&self) -> Life<'_> {
        use PrefetchMode::{Across, Off, Within};
        let run = &self.run;
        let deadline = run.choose(&[ms(200), ms(500), secs(30)]);
        let options = StoreOptions::default().deadline(deadline);
        let budget = run.choose(&[128 * KIB, 192 * KIB]);
        let mut prefetch = PrefetchOptions::default()
            .memory(budget)
            .mode(run.choose(&[Across, Across, Across, Across, Within, Off]));
        if run.chance(0.5) {
            prefetch = prefetch.successors(Arc::new(self.segments.clone()));
        }
        let hot = Arc::new(Probe::pausing(self.broker.clone(), run.clone()));
        let stack = Stack::new(
            self.broker.clone(),
            hot,
            self.store.bucket_with(&options),
            &prefetch,
        );
        stack.resize(steps::any_capacity(run));
        let state = State::from_store(Arc::new(self.store.clone()), &options).unwrap();
        Life {
            world: self,
            stack,
            state,
            budget,
        }
    }

    pub fn stop_faults(&self) {
        self.run.note("calm", 0);
        self.store.heal();
        self.replica.heal();
        self.calm.set(true);
    }

    pub fn is_calm(&self) -> bool {
        self.calm.get()
    }
}

/// One process, from its start to its crash.
pub struct Life<'a> {
    pub world: &'a World,
    pub stack: Stack,
    pub state: State,
    budget: u64,
}

impl Life<'_> {
    /// Pauses, and says whether the faults go on.
    pub async fn goes_on_after(&self, longest_ms: u64) -> bool {
        tokio::time::sleep(ms(self.world.run.pick(1..=longest_ms))).await;
        !self.world.is_calm()
    }

    /// Runs `work` among the faults. It may be dropped at any await, or fail in a way that a fault
    /// explains, and then there is no value.
    pub async fn attempt<T>(
        &self,
        what: &'static str,
        work: impl Future<Output = Result<T>>,
    ) -> Option<T> {
        let run = &self.world.run;
        let waits = if run.chance(0.2) {
            run.pick(0..run.choose(&[4_usize, 12, 60]))
        } else {
            usize::MAX
        };
        let Some(outcome) = self.ends(what, drop_after(waits, work)).await else {
            run.note("caller dropped", waits as i64);
            return None;
        };
        let error = match outcome {
            Ok(value) => return Some(value),
            Err(error) => error,
        };
        let start = self.world.broker.now().start;
        let is_gone = |offsets: Range<i64>| offsets.start < start || run.has_seen(VANISHED);
        let cause = match error.kind() {
            ErrorKind::Unavailable => "gave up: unavailable",
            ErrorKind::Throttled => "gave up: throttled",
            ErrorKind::NotFound if what == super::readers::BYTES && run.has_seen(VANISHED) => {
                "not found"
            }
            ErrorKind::Missing if error.offsets().is_some_and(is_gone) => "reported missing",
            _ => panic!("{UNEXPLAINED}: {what} failed with {error:?}"),
        };
        run.note(cause, 0);
        None
    }

    /// Runs `work` once the faults are over.
    pub async fn must<T>(&self, what: &str, work: impl Future<Output = Result<T>>) -> T {
        let outcome = self.ends(what, work).await;
        outcome.unwrap_or_else(|error| {
            panic!("{UNEXPLAINED}: with no faults, {what} failed with {error:?}")
        })
    }

    async fn ends<T>(&self, what: &str, work: impl Future<Output = T>) -> T {
        let outcome = timeout(TIMEOUT, Box::pin(work)).await;
        self.check_budgets();
        outcome.unwrap_or_else(|_| panic!("{ENDLESS}: {what} has taken {TIMEOUT:?}"))
    }

    pub fn check_budgets(&self) {
        let held = self.stack.segue.prefetcher().stats().bytes_held;
        let budget = self.budget;
        assert!(
            held <= budget,
            "{OVER_BUDGET}: a prefetcher of {budget} bytes holds {held}"
        );
        steps::check_capacity(&self.stack);
    }
}

/// Lets `work` wait this many times, and drops it at the next.
async fn drop_after<T>(mut waits: usize, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Ready(outcome) => Poll::Ready(Some(outcome)),
        Poll::Pending if waits == 0 => Poll::Ready(None),
        Poll::Pending => {
            waits -= 1;
            Poll::Pending
        }
    })
    .await
}
