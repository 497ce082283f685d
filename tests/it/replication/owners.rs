//! A replicator among others: fenced before it runs, stuck, or on a source that cannot say when it changes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use segue::format::Position;
use segue::log::{LogSource, LogView, Page};
use segue::replication::ReadBuffer;
use segue::storage::TopicIdPartition;
use segue::{ErrorKind, Result, async_trait, metrics};
use tokio::time::{Instant, sleep, timeout};

use super::memory_log::MemoryLog;
use super::recorder::Recorder;
use super::{Rig, follow};
use crate::support::metrics::Metrics;
use crate::support::{assert_fails, secs};

#[tokio::test(start_paused = true)]
async fn one_that_was_fenced_before_it_ran_does_not_touch_the_sink() {
    let (rig, sink) = (Rig::new(100), Recorder::durable());
    let first = rig.builder().open().await.unwrap();
    rig.catch_up(&Recorder::durable()).await.unwrap();

    assert_fails(first.run(&sink).await, ErrorKind::Conflict, "someone else");

    assert!(sink.events().is_empty() && sink.bases().is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_stuck_sink_shows_as_lag_and_does_not_hold_up_a_stop() {
    let (rig, mut captured, mut stopped) = (Rig::new(100), Metrics::capture(), None);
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

/// Its `changed` returns at once, as one does whose sender is gone.
struct Restless(Arc<MemoryLog>, AtomicU32);

#[async_trait]
impl LogSource for Restless {
    fn partition(&self) -> &TopicIdPartition {
        self.0.partition()
    }

    async fn view(&self) -> Result<LogView> {
        self.0.view().await
    }

    async fn read(&self, offset: i64, max_bytes: usize) -> Result<Page> {
        self.0.read(offset, max_bytes).await
    }

    async fn changed(&self, _: &LogView) -> Result<()> {
        assert!(self.1.fetch_add(1, Relaxed) < 300, "it is a busy loop");
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn a_source_that_always_says_it_has_changed_is_only_polled() {
    let log = MemoryLog::new();
    let buffer = ReadBuffer::new(Arc::new(Restless(log.clone(), AtomicU32::new(0))));
    let append = async {
        sleep(secs(10)).await;
        log.append_to(10, 10);
    };
    let (woken, ()) = tokio::join!(timeout(secs(11), buffer.wait(Position::at(0))), append);
    woken.unwrap().unwrap();
}
