//! A replicator among others: fenced before it runs, stuck, or on a source that cannot say when it changes.

use std::sync::Arc;

use segue::format::Position;
use segue::replication::ReadBuffer;
use segue::{ErrorKind, metrics};
use tokio::time::{Instant, sleep, timeout};

use super::recorder::Recorder;
use super::{Rig, follow};
use crate::support::memory_log::MemoryLog;
use crate::support::metrics::Metrics;
use crate::support::probe::Probe;
use crate::support::{assert_fails, secs};

#[tokio::test(start_paused = true)]
async fn one_that_was_fenced_before_it_ran_does_not_touch_the_sink() {
    let rig = Rig::new(100);
    let sink = Recorder::durable();
    let first = rig.builder().open().await.unwrap();
    rig.catch_up(&Recorder::durable()).await.unwrap();

    assert_fails(first.run(&sink).await, ErrorKind::Conflict, "someone else");

    assert!(sink.events().is_empty() && sink.bases().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_stuck_sink_shows_as_lag_and_does_not_hold_up_a_stop() {
    let rig = Rig::new(100);
    let mut captured = Metrics::capture();
    let mut stopped = None;
    let builder = rig
        .builder()
        .limits(segue::replication::AckLimits::new(2, 1 << 20));
    let script = async |_| {
        for end in [100, 200, 300] {
            rig.log.append_to(end, 10);
            sleep(secs(5)).await;
            assert_eq!(captured.gauge(metrics::REPLICATION_LAG), end as f64);
        }
        stopped = Some(Instant::now());
    };

    let progress = follow(
        builder,
        &Recorder::durable().with_latency(secs(3600)),
        script,
    )
    .await;

    assert!(stopped.unwrap().elapsed() < secs(5));
    assert_fails(progress, ErrorKind::Interrupted, "follows offset 0");
}

#[tokio::test(start_paused = true)]
async fn a_source_that_always_says_it_has_changed_is_only_polled() {
    let log = MemoryLog::new();
    let probe = Probe(log.clone(), Arc::default());
    probe.1.lock().never_waits = true;
    let buffer = ReadBuffer::new(Arc::new(probe));
    let append = async {
        sleep(secs(10)).await;
        log.append_to(10, 10);
    };
    let (woken, ()) = tokio::join!(timeout(secs(11), buffer.wait(Position::at(0))), append);
    woken.unwrap().unwrap();
}
