//! Random interleavings of all that can happen to a log, over a store that is slow and never fails.

use std::cell::Cell;
use std::sync::Arc;

use futures::FutureExt;
use segue::format::Position;
use segue::prefetch::PrefetchOptions;
use tokio::time::timeout;

use super::interleave::interleave;
use super::seeds::{Run, run_seeds};
use super::stack::Stack;
use super::steps::{self, ENDLESS, EVENTS};
use crate::support::memory_log::MemoryLog;
use crate::support::probe::Probe;
use crate::support::store::{Fault, TestStore};
use crate::support::{KIB, ms, secs};

const WRITES: usize = 30;
const READERS: usize = 4;

#[test]
fn every_delivery_equals_the_live_branch_of_a_plain_log() {
    run_seeds("buffer::model", 100, EVENTS, simulate);
}

async fn simulate(run: Arc<Run>) {
    // Bodies come a batch or two at a time, so that the log can change in the middle of a page.
    let store = TestStore::default().with_pace(256, ms(1));
    let delays = run.clone();
    store.set_rule(move |_| Fault::Delay(ms(delays.pick(0..=4))));
    let broker = MemoryLog::empty();
    broker.append(8, 2);
    let hot = Arc::new(Probe::pausing(broker.clone(), run.clone()));
    let options = PrefetchOptions::default().memory(128 * KIB);
    let stack = Stack::new(broker, hot, store.bucket(), &options);
    stack.remote.refresh().await.unwrap();
    stack.resize(steps::any_capacity(&run));

    let writing = Cell::new(true);
    let mut actors = vec![
        write(&run, &stack, &writing).boxed_local(),
        tier(&run, &stack, &writing).boxed_local(),
    ];
    actors.extend((0..READERS).map(|_| read(&run, &stack, &writing).boxed_local()));
    timeout(secs(60), interleave(actors)).await.expect(ENDLESS);
}

async fn write(run: &Run, stack: &Stack, writing: &Cell<bool>) {
    for _ in 0..WRITES {
        run.nap(10).await;
        steps::write(run, stack).await;
        steps::check_capacity(stack);
    }
    // This ends the wait of every reader at the tip.
    stack.broker.append(1, 1);
    writing.set(false);
}

async fn tier(run: &Run, stack: &Stack, writing: &Cell<bool>) {
    while writing.get() {
        steps::tier(run, stack).await.unwrap();
        run.nap(20).await;
    }
}

/// Follows the log with a jump now and then, and to its end once nothing more is written.
async fn read(run: &Run, stack: &Stack, writing: &Cell<bool>) {
    let mut position = Position::at(0);
    while writing.get() {
        stack.buffer.wait(position).await.unwrap();
        steps::read(run, stack, &mut position).await.unwrap();
        if run.chance(0.15) {
            position = steps::any_position(run, &stack.broker.now());
        }
        run.nap(6).await;
    }
    let log = stack.broker.now();
    while position != log.history.position_at(log.end) {
        steps::read(run, stack, &mut position).await.unwrap();
    }
}
