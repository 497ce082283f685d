//! Forks, whether or not the host announces them.

use segue::ErrorKind;
use segue::format::Position;
use tokio::time::sleep;

use super::rig::{ALL, Rig, bases, epochs};
use crate::support::{assert_fails, ms, secs};

#[tokio::test(start_paused = true)]
async fn a_truncation_trims_coverage_at_once_and_what_is_left_still_hits() {
    let rig = Rig::with(10).await;
    rig.read_exactly(0..10).await;
    let _truncation = rig.buffer.truncation(6);
    assert_eq!(rig.buffer.coverage(), Some(0..6));
    assert_eq!(rig.read(2, ALL).await.next.offset, 6);
    assert_eq!(rig.hot_reads(), [0]);
}

#[tokio::test(start_paused = true)]
async fn a_truncation_inside_a_batch_gives_up_all_of_that_batch() {
    let rig = Rig::with(0).await;
    rig.broker.append(3, 5);
    rig.read(0, ALL).await;
    drop(rig.buffer.truncation(7));
    assert_eq!(rig.buffer.coverage(), Some(0..5));
}

/// The epoch history stays as it was, so that the announcement alone has to void the fill.
#[tokio::test(start_paused = true)]
async fn a_fill_that_began_before_or_during_a_truncation_is_neither_kept_nor_served() {
    for began_before in [true, false] {
        let rig = Rig::with(4).await;
        rig.hot.lock().read_time = ms(100);
        // What a log can show in the middle of a cut: no batches, up to its old end.
        rig.answer(&[], 4);
        let early = (!began_before).then(|| rig.buffer.truncation(0));
        let read = rig.begin_read(Position::at(0)).await;
        drop(early.unwrap_or_else(|| rig.buffer.truncation(0)));
        assert!(!read.is_finished(), "the truncation outlasted the fill");

        sleep(ms(150)).await;
        assert_eq!(rig.buffer.coverage(), None);
        assert_eq!(bases(&read.await.unwrap().unwrap()), [0, 1, 2, 3]);
        assert_eq!(rig.hot_reads(), [0, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_miss_waits_until_every_truncation_has_ended() {
    let rig = Rig::with(4).await;
    let truncations = [rig.buffer.truncation(3), rig.buffer.truncation(2)];
    let read = rig.begin_read(Position::at(0)).await;
    rig.fork(2);
    rig.broker.append(1, 1);
    for truncation in truncations {
        sleep(secs(1)).await;
        assert!(!read.is_finished());
        drop(truncation);
    }
    assert_eq!(epochs(&read.await.unwrap().unwrap()), [0, 0, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_fork_that_nobody_announced_is_seen_by_the_next_read() {
    let rig = Rig::with(6).await;
    rig.read_exactly(0..6).await;
    rig.fork(4);
    rig.broker.append(4, 1);

    assert_eq!(bases(&rig.read(2, ALL).await), [2, 3]);
    assert_eq!(rig.buffer.coverage(), Some(0..4));
    assert_eq!(epochs(&rig.read(4, ALL).await), [1; 4]);
}

#[tokio::test(start_paused = true)]
async fn a_fork_that_nobody_announced_voids_a_fill_in_flight() {
    let rig = Rig::with(4).await;
    rig.hot.lock().read_time = ms(100);
    let read = rig.begin_read(Position::at(0)).await;
    rig.fork(2);
    rig.broker.append(2, 1);
    assert_eq!(epochs(&read.await.unwrap().unwrap()), [0, 0, 1, 1]);
    assert_eq!(epochs(&rig.read(0, ALL).await), [0, 0, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn a_position_on_a_dead_branch_is_refused_although_its_offset_is_covered() {
    let rig = Rig::with(6).await;
    rig.fork(3);
    rig.broker.append(5, 1);
    rig.read_exactly(0..8).await;

    let outcome = rig.buffer.read(Position::new(5, 0), ALL).await;
    let error = assert_fails(outcome, ErrorKind::Diverged, "events-0");
    assert_eq!(error.offsets(), Some(3..5));
    let at_the_fork = rig.buffer.read(Position::new(3, 0), ALL).await.unwrap();
    assert_eq!(at_the_fork.next, Position::new(8, 1));
}

#[tokio::test(start_paused = true)]
async fn a_position_takes_its_epoch_from_the_history_and_not_from_the_last_batch() {
    let rig = Rig::with(2).await;
    rig.fork(2);
    rig.broker.skip(3);
    let delivery = rig.read(0, ALL).await;
    assert_eq!(
        (epochs(&delivery), delivery.next),
        (vec![0, 0], Position::new(5, 1))
    );
}

#[tokio::test(start_paused = true)]
async fn a_fork_ahead_of_a_cold_reader_is_no_error_for_that_reader() {
    let rig = Rig::with(20).await;
    rig.make_cold(&[20]).await;
    let _ = rig.store.clone().with_pace(200, ms(10));
    let read = rig.begin_read(Position::at(0)).await;
    // By now the read is past offset 2, and far from the segment's end.
    sleep(ms(60)).await;
    assert!(!read.is_finished());
    rig.fork(2);
    rig.broker.append(2, 1);
    rig.read_exactly(2..4).await;

    let delivery = read.await.unwrap().unwrap();
    assert_eq!(bases(&delivery)[..2], [0, 1]);
    let live = rig.broker.now();
    assert_eq!(delivery.batches, live.between(0..delivery.next.offset));
}
