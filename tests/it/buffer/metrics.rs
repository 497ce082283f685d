//! What the buffer counts.

use futures::future::join_all;
use segue::format::Position;
use segue::metrics::{BUFFER_BYTES, BUFFER_HITS, BUFFER_MISS_LAG, BUFFER_MISSES};
use segue::{Error, ErrorKind};

use super::rig::{ALL, Rig};
use crate::support::metrics::Metrics;
use crate::support::store::Fault;
use crate::support::{assert_fails, ms};

/// Hits, hot misses and cold misses.
fn counts(metrics: &mut Metrics) -> [u64; 3] {
    [
        metrics.counter(BUFFER_HITS, &[]),
        metrics.counter(BUFFER_MISSES, &[("tier", "hot")]),
        metrics.counter(BUFFER_MISSES, &[("tier", "cold")]),
    ]
}

#[tokio::test(start_paused = true)]
async fn hits_are_counted_and_misses_by_tier() {
    let rig = Rig::with(20).await;
    let mut metrics = Metrics::capture();
    rig.make_cold(&[10]).await;
    rig.read_exactly(0..10).await;
    assert_eq!(counts(&mut metrics), [0, 0, 1]);
    rig.read_exactly(10..20).await;
    assert_eq!(counts(&mut metrics), [0, 1, 1]);
    rig.read_exactly(0..20).await;
    assert_eq!(counts(&mut metrics), [1, 1, 1]);

    rig.read(20, ALL).await;
    assert_eq!(counts(&mut metrics), [1, 1, 1], "a caught-up read counted");
    assert!(metrics.histogram(BUFFER_MISS_LAG, &[]).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_shared_fetch_is_one_miss_and_a_hit_for_each_reader_that_joined() {
    let rig = Rig::with(3).await;
    let mut metrics = Metrics::capture();
    rig.hot.lock().read_time = ms(100);
    join_all((0..16).map(|_| rig.read_exactly(0..3))).await;
    assert_eq!(counts(&mut metrics), [15, 1, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_read_below_coverage_is_served_records_its_lag_and_leaves_the_tip_alone() {
    for (cold, misses) in [(&[][..], [2, 0]), (&[10][..], [1, 1])] {
        let rig = Rig::with(52).await;
        let mut metrics = Metrics::capture();
        rig.make_cold(cold).await;
        rig.read_exactly(50..52).await;
        let size = rig.buffer.size();

        rig.read_exactly(1..3).await;
        assert_eq!(metrics.histogram(BUFFER_MISS_LAG, &[]), [49.0]);
        assert_eq!(
            (rig.buffer.coverage(), rig.buffer.size()),
            (Some(50..52), size)
        );
        rig.read_exactly(50..52).await;
        assert_eq!(counts(&mut metrics), [1, misses[0], misses[1]]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fetch_that_fails_is_not_a_miss() {
    let rig = Rig::with(30).await;
    let mut metrics = Metrics::capture();
    rig.make_cold(&[10]).await;
    rig.read_exactly(20..30).await;
    rig.store.set_rule(|_| Fault::Denied);
    let failure = Error::new(ErrorKind::Io, "the disk failed");
    rig.hot.lock().answers.push_back(Err(failure));

    for (offset, kind) in [(0, ErrorKind::PermissionDenied), (10, ErrorKind::Io)] {
        assert_fails(rig.buffer.read(Position::at(offset), ALL).await, kind, "");
    }
    assert_eq!(counts(&mut metrics), [0, 1, 0]);
    assert!(metrics.histogram(BUFFER_MISS_LAG, &[]).is_empty());
}

#[tokio::test(start_paused = true)]
async fn nothing_is_counted_while_it_is_off() {
    let rig = Rig::off(20).await;
    let mut metrics = Metrics::capture();
    rig.make_cold(&[10]).await;
    for offsets in [10..20, 10..20, 0..10] {
        rig.read_exactly(offsets).await;
    }
    assert_eq!(counts(&mut metrics), [0, 0, 0]);
    assert!(metrics.histogram(BUFFER_MISS_LAG, &[]).is_empty());
}

#[tokio::test(start_paused = true)]
async fn the_gauge_follows_the_bytes_held_and_is_taken_back_on_drop() {
    let rig = Rig::with(10).await;
    let mut metrics = Metrics::capture();
    rig.read_exactly(0..10).await;
    let size = rig.buffer.size() as f64;
    assert_eq!(metrics.gauge(BUFFER_BYTES), size);
    drop(rig.buffer.truncation(5));
    assert_eq!(metrics.gauge(BUFFER_BYTES), rig.buffer.size() as f64);
    assert!(metrics.gauge(BUFFER_BYTES) < size * 0.7);
    drop(rig);
    assert_eq!(metrics.gauge(BUFFER_BYTES), 0.0);
}
