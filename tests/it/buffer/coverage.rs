//! The one range that the buffer covers, and its capacity.

use segue::ErrorKind;
use segue::format::Position;
use segue::log::Page;

use super::rig::{ALL, Rig, bases, bytes_of};
use crate::support::formats::split_tested;
use crate::support::memory_log::batch;
use crate::support::metrics::Logs;
use crate::support::{MIB, assert_fails};

#[tokio::test(start_paused = true)]
async fn a_read_that_runs_past_coverage_gets_the_covered_part_with_no_fetch() {
    let rig = Rig::with(20).await;
    rig.read_exactly(10..13).await;

    let delivery = rig.read(11, bytes_of(9)).await;
    assert_eq!(bases(&delivery), [11, 12]);
    assert_eq!(delivery.next, Position::new(13, 0));
    assert_eq!(rig.hot_reads(), [10]);
}

#[tokio::test(start_paused = true)]
async fn a_covered_range_with_no_batches_is_a_hit_that_moves_the_reader_on() {
    let rig = Rig::with(2).await;
    rig.broker.skip(8);
    rig.read(0, ALL).await;

    let delivery = rig.read(4, ALL).await;
    assert!(delivery.batches.is_empty());
    assert_eq!(delivery.next, Position::new(10, 0));
    assert_eq!(rig.hot_reads(), [0]);
}

#[tokio::test(start_paused = true)]
async fn a_read_inside_a_batch_gets_that_batch_whole() {
    let rig = Rig::with(0).await;
    rig.broker.append(3, 5);
    assert_eq!(bases(&rig.read(7, ALL).await), [5, 10]);
    assert_eq!(bases(&rig.read(9, ALL).await), [5, 10]);
    assert_eq!(rig.hot_reads(), [7]);
}

#[tokio::test(start_paused = true)]
async fn a_shortened_page_extends_coverage_only_as_far_as_it_is_complete() {
    let rig = Rig::with(10).await;
    rig.answer(&[0, 1], 2);
    assert_eq!(rig.read(0, ALL).await.next.offset, 2);
    assert_eq!(rig.buffer.coverage(), Some(0..2));

    assert_eq!(rig.read(2, ALL).await.next.offset, 10);
    assert_eq!(rig.hot_reads(), [0, 2]);
}

#[tokio::test(start_paused = true)]
async fn an_empty_page_with_more_to_come_covers_nothing() {
    let rig = Rig::with(3).await;
    rig.answer(&[], 0);
    rig.answer(&[], 0);
    assert_eq!(bases(&rig.read(0, ALL).await), [0, 1, 2]);
    assert_eq!(rig.hot_reads(), [0, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn a_source_that_only_gives_empty_pages_is_an_error_and_not_the_end_of_the_log() {
    let rig = Rig::with(3).await;
    (0..10_000).for_each(|_| rig.answer(&[], 0));
    let outcome = rig.buffer.read(Position::at(0), ALL).await;
    assert_fails(outcome, ErrorKind::NotReady, "empty pages");
    assert_eq!(rig.buffer.coverage(), None);
}

#[tokio::test(start_paused = true)]
async fn a_page_from_either_tier_extends_coverage_if_it_adjoins_and_restarts_it_if_further_on() {
    for cold in [&[][..], &[10, 20][..]] {
        let rig = Rig::with(20).await;
        rig.make_cold(cold).await;
        rig.read_exactly(0..3).await;
        rig.read_exactly(3..5).await;
        assert_eq!(rig.buffer.coverage(), Some(0..5));
        let size_of_five = rig.buffer.size();

        rig.read_exactly(11..16).await;
        assert_eq!(rig.buffer.coverage(), Some(11..16));
        assert!((bytes_of(5) as u64..=size_of_five).contains(&rig.buffer.size()));
    }
}

#[tokio::test(start_paused = true)]
async fn reads_stop_at_the_high_watermark_although_the_source_has_more() {
    let rig = Rig::with(2).await;
    rig.answer(&[0, 1, 2, 3], 4);
    assert_eq!(bases(&rig.read(0, ALL).await), [0, 1]);
    assert_eq!(rig.buffer.coverage(), Some(0..2));

    let caught_up = rig.read(2, ALL).await;
    assert_eq!(
        (caught_up.batches.len(), caught_up.next),
        (0, Position::at(2))
    );
    let beyond = rig.buffer.read(Position::at(3), ALL).await;
    assert_fails(beyond, ErrorKind::BeyondEnd, "offset 3");
    assert_eq!(rig.hot_reads(), [0]);
}

#[tokio::test(start_paused = true)]
async fn appends_between_reads_of_the_log_leave_a_read_with_one_high_watermark() {
    for capacity in [0, MIB] {
        let rig = Rig::with(3).await;
        rig.resize(capacity);
        rig.hot.lock().restless = true;
        let mut offset = 0;
        for _ in 0..3 {
            let delivery = rig.read(offset, ALL).await;
            offset = delivery.next.offset;
            assert_eq!(offset, delivery.view.high_watermark);
            assert!(offset < rig.broker.now().end);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_page_with_batches_out_of_place_is_logged_and_served_uncached() {
    let rig = Rig::with(6).await;
    let logs = Logs::capture();
    rig.read_exactly(0..2).await;
    rig.answer(&[2, 3, 3], 4);
    let delivery = rig.buffer.read(Position::at(2), ALL).await.unwrap();
    assert_eq!(bases(&delivery), [2, 3, 3]);
    assert_eq!(rig.buffer.coverage(), Some(0..2));
    let complaints = logs.complaints();
    assert!(
        matches!(&complaints[..], [line] if line.contains("ERROR") && line.contains("uncached")),
        "{complaints:?}"
    );

    rig.read_exactly(2..6).await;
    assert_eq!(rig.buffer.coverage(), Some(0..6));
}

#[tokio::test(start_paused = true)]
async fn a_batch_of_the_wrong_epoch_is_neither_served_nor_kept() {
    let rig = Rig::with(1).await;
    let page = Page::new(vec![batch(0..1, 7)], 1);
    rig.hot.lock().answers.push_back(Ok(page));
    let outcome = rig.buffer.read(Position::at(0), ALL).await;
    assert_fails(outcome, ErrorKind::Corrupt, "epoch 7");
    assert_eq!(rig.buffer.coverage(), None);
}

#[tokio::test(start_paused = true)]
async fn eviction_shrinks_coverage_from_the_front() {
    let rig = Rig::with(100).await;
    let capacity = 1000;
    rig.resize(capacity);
    for offset in 0..100 {
        rig.read_exactly(offset..offset + 1).await;
        assert_eq!(rig.buffer.coverage().unwrap().end, offset + 1);
        assert!(rig.buffer.size() <= capacity);
    }
    let covered = rig.buffer.coverage().unwrap();
    assert!((90..98).contains(&covered.start), "{covered:?}");
    rig.read_exactly(covered).await;
    assert_eq!(rig.hot_reads().len(), 100);
}

#[tokio::test(start_paused = true)]
async fn a_batch_larger_than_the_capacity_is_still_shared() {
    let rig = Rig::with(3).await;
    rig.resize(1);
    rig.read_exactly(0..3).await;
    assert_eq!(rig.buffer.coverage(), Some(2..3));
    rig.read_exactly(2..3).await;
    assert_eq!(rig.hot_reads(), [0]);
}

#[tokio::test(start_paused = true)]
async fn it_is_off_until_it_is_given_a_capacity() {
    let rig = Rig::off(3).await;
    rig.read_exactly(0..3).await;
    rig.read_exactly(0..3).await;
    assert_eq!(rig.hot_reads(), [0, 0]);
    assert_eq!((rig.buffer.coverage(), rig.buffer.size()), (None, 0));
}

#[tokio::test(start_paused = true)]
async fn a_new_capacity_applies_at_once() {
    let rig = Rig::with(10).await;
    rig.read_exactly(0..10).await;
    let less = rig.buffer.size() * 2 / 3;
    rig.resize(less);
    assert_eq!(rig.buffer.coverage(), Some(5..10));
    assert!(rig.buffer.size() <= less);

    rig.resize(MIB);
    rig.broker.append(10, 1);
    rig.read_exactly(10..20).await;
    assert_eq!(rig.buffer.coverage(), Some(5..20));
}

#[tokio::test(start_paused = true)]
async fn a_buffered_batch_does_not_keep_alive_the_block_that_it_was_cut_from() {
    let rig = Rig::with(2).await;
    let block =
        bytes::Bytes::from([&batch(0..1, 0).bytes()[..], &batch(1..2, 0).bytes()[..]].concat());
    let first = split_tested(block.clone()).remove(0);
    rig.hot
        .lock()
        .answers
        .push_back(Ok(Page::new(vec![first], 1)));
    rig.read(0, ALL).await;
    assert_eq!(rig.buffer.coverage(), Some(0..1));
    assert!(block.is_unique());
}
