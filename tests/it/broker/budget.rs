//! One budget for many read buffers and replicators.

use std::sync::Arc;

use segue::format::Position;
use segue::replication::{ReadBuffer, ReplicationBudget, Replicator, StartAt, State};
use tokio::time::sleep;

use super::*;
use crate::replication::recorder::Recorder;
use crate::support::memory_log::MemoryLog;

fn buffer(end: i64, budget: &ReplicationBudget) -> (Arc<MemoryLog>, ReadBuffer) {
    let log = MemoryLog::new();
    log.append_to(end, 10);
    (log.clone(), ReadBuffer::with_budget(log, budget))
}

#[tokio::test(start_paused = true)]
async fn the_oldest_page_of_any_buffer_goes_first_and_the_budget_can_change() {
    let budget = ReplicationBudget::new(1 << 20);
    let buffers = Vec::from_iter((0..3).map(|_| buffer(100, &budget).1));
    for offset in (0..100).step_by(10) {
        for buffer in buffers.iter().chain(&buffers) {
            buffer.read(Position::at(offset), 1).await.unwrap();
        }
    }
    let stats = budget.stats();
    assert_eq!((stats.hits, stats.misses), (30, 30));
    assert_eq!(
        stats.buffered,
        buffers.iter().map(ReadBuffer::size).sum::<u64>()
    );

    budget.set_capacity(stats.buffered * 35 / 100);
    assert!(budget.stats().buffered <= budget.stats().capacity);
    assert_eq!(buffers[0].coverage(), Some(70..100));
    assert_eq!(buffers[1].coverage(), Some(70..100));

    drop(buffers[2].truncation(80));
    budget.set_capacity(0);
    let read = buffers[0].read(Position::at(0), 1).await.unwrap();
    assert_eq!((read.next.offset, budget.stats().buffered), (10, 0));
    budget.set_capacity(1 << 20);
    buffers[0].read(Position::at(0), 1).await.unwrap();
    assert!(budget.stats().buffered > 0);
    drop(buffers);
    assert_eq!(budget.stats().buffered, 0);
}

#[tokio::test(start_paused = true)]
async fn stuck_replicators_stay_within_the_budget_and_starve_no_other() {
    const STUCK: u64 = 30;
    let budget = ReplicationBudget::new(1 << 20);
    let open = async || {
        let builder = Replicator::builder(buffer(30_000, &budget).1, State::in_memory(), "mirror");
        builder.start_at(StartAt::Earliest).open().await.unwrap()
    };
    let mut stuck = tokio::task::JoinSet::new();
    for _ in 0..STUCK {
        let replicator = open().await;
        stuck.spawn(async move { replicator.run(&Recorder::deferring()).await });
    }
    sleep(secs(5)).await;
    let stats = budget.stats();
    assert!(
        stats.buffered + stats.in_flight <= stats.capacity,
        "{stats:?}"
    );

    let progress = open().await.run(&Recorder::durable()).await.unwrap();

    assert_eq!(progress.saved.offset, 30_000);
    stuck.shutdown().await;
    assert_eq!(budget.stats().in_flight, 0);
}
