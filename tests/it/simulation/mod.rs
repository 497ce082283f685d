//! The whole stack over a faulty store, from a seed and on paused time.
//!
//! A broker writes, forks, tiers and expires its log, while readers of every kind and a replicator
//! use it. The store misbehaves, callers are dropped, and the stack crashes and starts again. Then
//! the faults stop, and everything must finish. Five things hold throughout, and a failure starts
//! with the words of the one that did not: [`WRONG`](crate::support::memory_log::WRONG),
//! [`SKIPPED`](crate::support::memory_log::SKIPPED), [`OVER_BUDGET`](steps::OVER_BUDGET),
//! [`ENDLESS`](steps::ENDLESS) and [`LEFT_OVER`].

mod catalog;
mod faults;
mod leaders;
mod readers;
mod replica;
mod world;
mod writers;

use std::sync::Arc;

use futures::FutureExt;
use tokio::time::{sleep, timeout};

use self::readers::ByteReader;
use self::world::{Life, World};
use crate::buffer::interleave::interleave;
use crate::buffer::seeds::{Run, assert_repeatable, run_seeds};
use crate::buffer::steps;
use crate::support::{alive_tasks, ms, secs};

const LEFT_OVER: &str = "A TASK OR RESERVATION WAS LEFT OVER";

/// The longest pause between two steps of an actor. With the length of a life, it sets the work in
/// a seed.
const NAP_MS: u64 = 250;

#[test]
fn the_whole_stack_gives_right_bytes_or_a_clear_error() {
    let expected = [
        steps::EVENTS,
        faults::EVENTS,
        readers::EVENTS,
        replica::EVENTS,
        world::EVENTS,
        &["restart"],
    ];
    run_seeds(
        "simulation::the_whole_stack",
        200,
        &expected.concat(),
        simulate,
    );
}

#[test]
fn a_seed_gives_the_same_trace_every_time() {
    assert_repeatable(simulate);
}

async fn simulate(run: Arc<Run>) {
    let world = World::new(run.clone()).await;
    for _ in 0..run.pick(0..=2) {
        let life = world.start();
        let crashed = timeout(ms(run.pick(100..900)), act(&life)).await;
        assert!(crashed.is_err(), "the actors stopped before the faults did");
        drop(life);
        run.note("restart", 0);
        check_nothing_runs(&world, "after a crash").await;
    }

    // The last stack is not restarted, so it has to recover from what it has been through.
    let life = world.start();
    let calm = async {
        sleep(ms(run.pick(700..1800))).await;
        world.stop_faults();
    };
    interleave(vec![act(&life).boxed_local(), calm.boxed_local()]).await;
    // A request that met a fault may still be waiting for an answer, with its deadline running.
    sleep(secs(5)).await;
    life.must("an upload", steps::tier(&run, &life.stack)).await;
    interleave(vec![
        readers::read_everything(&life).boxed_local(),
        replica::catch_up(&life).boxed_local(),
    ])
    .await;

    // Longer than an idle reader is remembered.
    sleep(secs(70)).await;
    let stats = life.stack.segue.prefetcher().stats();
    assert!(
        stats.bytes_pinned == 0 && stats.readers == 0,
        "{LEFT_OVER}: an idle prefetcher has {stats:?}"
    );
    check_nothing_runs(&world, "in an idle stack").await;
}

/// Runs every actor until the faults stop.
async fn act(life: &Life<'_>) {
    interleave(vec![
        load_catalog(life).boxed_local(),
        write(life).boxed_local(),
        tier(life).boxed_local(),
        watch_budgets(life).boxed_local(),
        readers::read_bytes(life, ByteReader::Whole).boxed_local(),
        readers::read_bytes(life, ByteReader::KafkaLike).boxed_local(),
        readers::read_bytes(life, ByteReader::Random).boxed_local(),
        readers::read_remote_log(life).boxed_local(),
        readers::read_buffer(life).boxed_local(),
        readers::read_buffer(life).boxed_local(),
        replica::follow(life).boxed_local(),
    ])
    .await;
}

async fn load_catalog(life: &Life<'_>) {
    while life
        .attempt("loading the catalog", life.stack.remote.refresh())
        .await
        .is_none()
    {
        sleep(ms(10)).await;
    }
}

async fn write(life: &Life<'_>) {
    while life.goes_on_after(NAP_MS / 2).await {
        steps::write(&life.world.run, &life.stack).await;
    }
}

async fn tier(life: &Life<'_>) {
    while life.goes_on_after(NAP_MS).await {
        life.attempt("tiering", steps::tier(&life.world.run, &life.stack))
            .await;
    }
}

/// Readers check after each piece, and this between them.
async fn watch_budgets(life: &Life<'_>) {
    while life.goes_on_after(40).await {
        life.check_budgets();
    }
}

async fn check_nothing_runs(world: &World, when: &str) {
    // Tasks that were told to stop have to be polled once more.
    sleep(ms(1)).await;
    let tasks = alive_tasks();
    let requests = world.store.in_flight();
    assert!(
        tasks == 0 && requests == 0,
        "{LEFT_OVER}: {tasks} tasks and {requests} requests {when}"
    );
}
