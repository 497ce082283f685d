//! The buffer over both tiers, as segments move from one to the other.

use segue::ErrorKind;
use segue::format::Position;
use tokio::time::sleep;

use super::rig::{ALL, Rig, bases, bytes_of};
use crate::support::metrics::Metrics;
use crate::support::segments::LOG;
use crate::support::{assert_fails, ms};

#[tokio::test(start_paused = true)]
async fn a_miss_below_the_local_start_is_fed_by_the_cold_tier_which_reads_ahead() {
    let rig = Rig::with(30).await;
    rig.make_cold(&[10, 20]).await;
    rig.read_exactly(0..10).await;
    sleep(ms(500)).await;
    assert_eq!(rig.store.gets(LOG).len(), 2);

    rig.read_exactly(10..20).await;
    rig.read_exactly(20..30).await;
    assert_eq!(rig.store.gets(LOG).len(), 2);
    assert_eq!(rig.hot_reads(), [20]);
    assert_eq!(rig.buffer.coverage(), Some(0..30));
}

#[tokio::test(start_paused = true)]
async fn files_that_are_unlinked_before_the_local_start_moves_are_read_from_the_cold_tier() {
    let rig = Rig::with(10).await;
    rig.make_cold(&[4]).await;
    for end in 5..=7 {
        rig.tier(end).await.unwrap();
    }
    rig.hot.lock().unlinked = 7;

    let delivery = rig.read(6, ALL).await;
    assert_eq!((bases(&delivery), delivery.view.local_start), (vec![6], 4));
    assert!(!rig.store.gets(LOG).is_empty());
    rig.read_exactly(7..10).await;
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_retention_passes_is_told_what_it_lost_even_if_that_is_buffered() {
    let rig = Rig::with(30).await;
    rig.make_cold(&[10, 20]).await;
    rig.read_exactly(0..10).await;
    assert_eq!(rig.retain_from(20).await.unwrap(), 2);

    for offset in [3, 12] {
        let outcome = rig.buffer.read(Position::new(offset, 0), ALL).await;
        let error = assert_fails(outcome, ErrorKind::BelowStart, "log start 20");
        assert_eq!(error.offsets(), Some(offset..20));
    }
    rig.read_exactly(20..30).await;
}

#[tokio::test(start_paused = true)]
async fn a_reader_goes_cold_then_hot_then_buffer_while_segments_are_tiered_under_it() {
    let rig = Rig::with(100).await;
    let mut metrics = Metrics::capture();
    rig.make_cold(&[10, 20, 30]).await;
    let mut counts = || {
        let misses = segue::metrics::BUFFER_MISSES;
        [
            ("cold", metrics.counter(misses, &[("tier", "cold")])),
            ("hot", metrics.counter(misses, &[("tier", "hot")])),
            ("buffer", metrics.counter(segue::metrics::BUFFER_HITS, &[])),
        ]
    };
    // Another replica is at the tip.
    rig.read_exactly(80..100).await;

    let mut position = Position::at(0);
    let mut offsets = Vec::new();
    let mut places = Vec::new();
    while position.offset < 100 {
        let before = counts();
        let delivery = rig.buffer.read(position, bytes_of(5)).await.unwrap();
        rig.broker
            .check_page(0, position.offset..delivery.next.offset, &delivery.batches);
        let risen = counts().into_iter().filter(|count| !before.contains(count));
        places.extend(risen.map(|(place, _)| place));
        offsets.extend(bases(&delivery));
        position = delivery.next;
        match position.offset {
            15 => rig.make_cold(&[40]).await,
            // The reader has reached the hot log, and the local start overtakes it.
            45 => rig.make_cold(&[50, 60]).await,
            85 => rig.make_cold(&[90]).await,
            _ => {}
        }
    }
    assert_eq!(offsets, Vec::from_iter(0..100));
    places.dedup();
    assert_eq!(places, ["cold", "hot", "cold", "hot", "buffer"]);
}

#[tokio::test(start_paused = true)]
async fn a_reader_misses_nothing_while_the_local_start_races_it() {
    for pause in [0, 10, 30, 50] {
        let rig = Rig::with(60).await;
        rig.make_cold(&[10]).await;
        rig.hot.lock().read_time = ms(pause);
        let reading = async {
            let mut offsets = Vec::new();
            while offsets.len() < 60 {
                offsets.extend(bases(&rig.read(offsets.len() as i64, bytes_of(3)).await));
                sleep(ms(pause)).await;
            }
            offsets
        };
        let (offsets, ()) = futures::join!(reading, rig.make_cold(&[20, 30, 40, 50, 60]));
        assert_eq!(offsets, Vec::from_iter(0..60));
    }
}
