//! Delivery, redelivery, limits, saves and stops.

use std::future::pending;

use segue::ErrorKind::{Conflict, PermissionDenied, Unavailable};
use segue::format::{BatchBuilder, Position};
use segue::log::LogSource;
use segue::replication::{AckLimits, BatchKey, ReadBuffer, Receipt, Replicator, StartAt};
use segue::{Error, ErrorKind};
use tokio::time::{sleep, timeout};

use super::recorder::{Event, Recorder};
use super::{CURSOR, Rig, follow, run};
use crate::support::{alive_tasks, assert_fails, ms, secs, timed};

/// A sink that fails the batch at `base` the first `times` times.
fn failing(base: i64, mut times: u32, kind: ErrorKind) -> Recorder {
    Recorder::answering(move |shipment| {
        if shipment.key.base_offset != base || times == 0 {
            return Ok(Receipt::Durable);
        }
        times -= 1;
        Err(Error::new(kind, "the sink was told to fail"))
    })
}

#[tokio::test(start_paused = true)]
async fn batches_are_in_flight_together_in_log_order_and_within_the_limits() {
    let size = Rig::new(10).log.batches()[0].size() as u64;
    for limits in [
        AckLimits::new(4, u64::MAX),
        AckLimits::new(100, size * 9 / 2),
    ] {
        let rig = Rig::new(80);
        let sink = Recorder::durable().with_latency(ms(100));
        let (progress, took) = timed(run(rig.builder().limits(limits), &sink)).await;
        assert_eq!(took, ms(200));
        assert_eq!(sink.bases(), [0, 10, 20, 30, 40, 50, 60, 70]);
        assert_eq!(progress.unwrap().batches, 8);
        assert_eq!(rig.cursor().await.position, Position::new(80, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_failed_batch_is_sent_again_after_a_growing_pause_and_before_new_ones() {
    let rig = Rig::new(50);
    let sink = failing(0, 3, Unavailable).with_latency(ms(10));
    let builder = rig.builder().limits(AckLimits::new(3, u64::MAX));
    let (progress, took) = timed(run(builder, &sink)).await;
    assert_eq!(sink.bases(), [0, 10, 20, 0, 0, 0, 30, 40]);
    assert_eq!(took, ms(100 + 200 + 400 + 5 * 10));
    assert_eq!(progress.unwrap().saved.offset, 50);
}

#[tokio::test(start_paused = true)]
async fn a_fatal_failure_ends_the_run_after_saving_what_was_acknowledged() {
    let rig = Rig::new(50);
    let sink = failing(20, 1, PermissionDenied).with_latency(ms(10));
    assert_fails(rig.catch_up(&sink).await, PermissionDenied, "told to fail");
    assert_eq!(rig.cursor().await.position.offset, 20);
}

#[tokio::test(start_paused = true)]
async fn a_deferred_batch_that_is_never_acknowledged_is_sent_again_and_keeps_its_progress() {
    let mut halves = [5..10, 0..5].into_iter();
    let sink = Recorder::answering(move |shipment| {
        let records = halves.next().unwrap().map(|offset| (&shipment.key, offset));
        shipment.acks.ack_records(records);
        Ok(Receipt::Deferred)
    });
    let rig = Rig::new(10);
    let (progress, took) = timed(run(rig.builder().ack_timeout(secs(5)), &sink)).await;
    assert_eq!((sink.bases(), took), (vec![0, 0], secs(5)));
    assert_eq!(progress.unwrap().saved.offset, 10);
}

#[tokio::test(start_paused = true)]
async fn a_lost_acknowledgement_times_out_while_other_batches_flow() {
    // With the longer latency, some call is in flight at every moment.
    for latency in [ms(0), ms(250)] {
        let mut lost = false;
        let sink = Recorder::answering(move |_| {
            if std::mem::replace(&mut lost, true) {
                Ok(Receipt::Durable)
            } else {
                Ok(Receipt::Deferred)
            }
        });
        let rig = Rig::new(0);
        let sink = sink.with_latency(latency);
        let builder = rig.builder().ack_timeout(secs(1));
        let following = follow(builder, &sink, async |mut watcher| {
            for end in 1..=30 {
                rig.log.append_to(end, 1);
                sleep(ms(70)).await;
            }
            watcher.saved(30).await;
        });
        following.await.unwrap();
        // Fifteen batches begin within the time-out, and no other before the lost one is resent.
        let expected: Vec<i64> = (0..15).chain([0]).chain(15..30).collect();
        assert_eq!(sink.bases(), expected, "{latency:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_quiet_spell_does_not_count_against_the_next_acknowledgement() {
    let rig = Rig::new(0);
    let sink = Recorder::deferring();
    let builder = rig.builder().ack_timeout(secs(5));
    let following = follow(builder, &sink, async |mut watcher| {
        sleep(secs(60)).await;
        rig.log.append_to(10, 10);
        sleep(secs(4)).await;
        let key = BatchKey::new(rig.log.partition().clone(), 1, 0);
        assert!(sink.shipments()[0].acks.ack_batch(&key));
        watcher.saved(10).await;
    });
    following.await.unwrap();
    assert_eq!(sink.bases(), [0]);
}

#[tokio::test(start_paused = true)]
async fn the_rest_of_a_batch_is_delivered_after_a_cumulative_acknowledgement_and_a_restart() {
    let rig = Rig::new(30);
    let sink = Recorder::deferring();
    let first = follow(rig.builder(), &sink, async |mut watcher| {
        watcher.delivered(30).await;
        let second = sink.shipments().remove(1);
        assert_eq!(second.acks.ack_through(&second.key, 14), 1);
    });
    assert_eq!(first.await.unwrap().saved, Position::new(15, 1));

    let sink = Recorder::answering(|shipment| {
        let wanted = shipment.from..shipment.batch.next_offset();
        let records = wanted.map(|offset| (&shipment.key, offset));
        assert_eq!(shipment.acks.ack_records(records), 1);
        Ok(Receipt::Deferred)
    });
    assert_eq!(rig.catch_up(&sink).await.unwrap().saved.offset, 30);
    assert_eq!((sink.bases(), sink.shipments()[0].from), (vec![10, 20], 15));
}

#[tokio::test(start_paused = true)]
async fn what_compaction_removed_needs_no_acknowledgement() {
    let rig = Rig::new(0);
    let emptied = BatchBuilder::new(5, 1).skip(5);
    rig.log.push(emptied.build().unwrap());
    rig.log.append_to(30, 10);
    rig.log.compact(10..30);
    let sink = Recorder::deferring();
    assert_eq!(rig.catch_up(&sink).await.unwrap().saved.offset, 30);
    assert_eq!(sink.bases(), [5]);
}

#[tokio::test(start_paused = true)]
async fn saves_are_coalesced_and_the_last_needs_no_further_batch() {
    let rig = Rig::new(0);
    let sink = Recorder::durable();
    let following = follow(rig.builder(), &sink, async |mut watcher| {
        for end in 1..=100 {
            rig.log.append_to(end, 1);
            sleep(ms(25)).await;
        }
        watcher.saved(100).await;
    });
    following.await.unwrap();
    let events = sink.events();
    let saves = events.iter().filter(|e| matches!(e, Event::Checkpoint(_)));
    assert_eq!(saves.count(), 4, "{events:?}");
}

#[tokio::test(start_paused = true)]
async fn a_stop_waits_for_calls_in_flight_then_flushes_and_saves() {
    let rig = Rig::new(100);
    let sink = Recorder::durable().with_latency(secs(1));
    let builder = rig.builder().limits(AckLimits::new(3, u64::MAX));
    let stopped = follow(builder, &sink, async |_| sleep(ms(10)).await);
    assert_eq!(stopped.await.unwrap().saved.offset, 30);
    assert_eq!(sink.bases(), [0, 10, 20]);
    let expected = [Event::Start(0), Event::Flush, Event::Checkpoint(30)];
    assert_eq!(sink.events(), expected);
}

#[tokio::test(start_paused = true)]
async fn a_run_that_is_stopping_does_not_hold_up_the_buffers_other_readers() {
    let rig = Rig::new(10);
    let sink = Recorder::durable().with_latency(secs(60));
    let buffer = ReadBuffer::new(rig.log.clone());
    let builder = Replicator::builder(buffer.clone(), rig.state.clone(), CURSOR);
    let builder = builder.start_at(StartAt::Earliest).stop_timeout(secs(100));
    let stopping = follow(builder, &sink, async |_| sleep(secs(1)).await);
    let waiting = async {
        sleep(secs(2)).await;
        buffer.wait(Position::new(10, 1)).await.unwrap();
    };
    let appending = async {
        sleep(secs(3)).await;
        rig.log.append_to(20, 10);
    };
    let (stopped, ((), waited), ()) = tokio::join!(stopping, timed(waiting), appending);
    assert_eq!(waited, secs(3));
    assert_eq!(stopped.unwrap().saved.offset, 10);
}

#[tokio::test(start_paused = true)]
async fn a_run_that_is_dropped_leaves_no_task_and_loses_nothing() {
    let rig = Rig::new(100);
    let sink = Recorder::durable().with_latency(ms(700));
    let builder = rig.builder().limits(AckLimits::new(2, u64::MAX));
    assert!(timeout(ms(1500), run(builder, &sink)).await.is_err());
    assert_eq!(alive_tasks(), 0);

    let saved = rig.cursor().await.position.offset;
    assert!((10..=40).contains(&saved), "{saved}");
    let sink = Recorder::durable();
    rig.catch_up(&sink).await.unwrap();
    assert_eq!(sink.bases(), (saved..100).step_by(10).collect::<Vec<_>>());
}

#[tokio::test(start_paused = true)]
async fn a_retryable_read_error_ends_a_run_only_if_it_does_not_follow() {
    let rig = Rig::new(20);
    let sink = Recorder::durable();
    rig.log.fail_reads(3, Unavailable);
    assert_fails(rig.catch_up(&sink).await, Unavailable, "told to fail");
    let following = follow(rig.builder(), &sink, async |mut watcher| {
        watcher.saved(20).await
    });
    following.await.unwrap();
    assert_eq!(sink.bases(), [0, 10]);
}

#[tokio::test(start_paused = true)]
async fn a_second_owner_fences_the_first() {
    let rig = Rig::new(10);
    let sink = Recorder::durable();
    let first = follow(rig.builder(), &sink, async |mut watcher| {
        watcher.saved(10).await;
        rig.state
            .claim_cursor(rig.log.partition(), CURSOR)
            .await
            .unwrap();
        rig.log.append_to(20, 10);
        pending::<()>().await;
    });
    assert_fails(first.await, Conflict, CURSOR);
    assert_eq!(rig.cursor().await.position.offset, 10);
}

#[tokio::test(start_paused = true)]
async fn a_follower_passes_deleted_records_on_although_the_log_is_idle() {
    let rig = Rig::new(50);
    let sink = Recorder::durable();
    let script = async |mut watcher: super::Watcher| {
        watcher.saved(50).await;
        sleep(secs(10)).await;
        rig.log
            .change(|log| (log.start, log.local_start, log.deleted_below) = (20, 20, 20));
        sleep(secs(10)).await;
        assert!(sink.events().contains(&Event::DeleteRecords(20)));
    };
    follow(rig.builder(), &sink, script).await.unwrap();
}
