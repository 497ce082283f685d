//! What a replicator does when the log changes branch under its cursor.

use std::future::pending;

use segue::ErrorKind::{BelowStart, BeyondEnd, Conflict, Diverged};
use segue::format::Position;
use segue::log::LogSource;
use segue::replication::{OnFork, ReplicatorBuilder};
use tokio::time::sleep;

use super::recorder::{Event, Recorder};
use super::{CURSOR, Rig, follow, run};
use crate::support::memory_log::MemoryLog;
use crate::support::metrics::Logs;
use crate::support::{assert_fails, secs};

/// A replica that read to 1000 on epoch 1, of a log that then forked at 500 and grew to `end`.
async fn forked(end: i64) -> Rig {
    let rig = Rig::new(1000);
    rig.catch_up(&Recorder::durable()).await.unwrap();
    rig.log.fork_as(500, 2);
    rig.log.append_to(end, 10);
    rig
}

fn rewinding(rig: &Rig) -> ReplicatorBuilder {
    rig.builder().on_fork(OnFork::Rewind)
}

#[tokio::test(start_paused = true)]
async fn a_fork_stops_the_run_and_changes_nothing_whether_the_new_log_is_shorter_or_longer() {
    for end in [700, 1500] {
        let rig = forked(end).await;
        let owner = rig.state.claim_cursor(rig.log.partition(), CURSOR).await;
        let mut owner = owner.unwrap().unwrap();
        let before = rig.cursor().await;
        let sink = Recorder::durable();

        let error = assert_fails(rig.catch_up(&sink).await, Diverged, "epoch 1 ends at 500");
        assert_eq!(error.offsets(), Some(500..1000));
        assert!(sink.events().is_empty() && sink.bases().is_empty());
        assert_eq!(rig.cursor().await, before);
        owner.save(before.position, &before.history).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_rewind_saves_then_discards_whether_the_new_log_is_shorter_or_longer() {
    for end in [700, 1500] {
        let rig = forked(end).await;
        let sink = Recorder::durable();
        let progress = run(rewinding(&rig), &sink).await.unwrap();
        let expected = [
            Event::Start(1000),
            Event::Checkpoint(500),
            Event::Rewind(500, 500..1000),
        ];
        assert_eq!(sink.events()[..3], expected);
        assert_eq!(sink.bases(), (500..end).step_by(10).collect::<Vec<_>>());
        assert_eq!(progress.rewinds, std::slice::from_ref(&(500..1000)));
        assert_eq!(rig.cursor().await.position, Position::new(end, 2));
    }
}

#[tokio::test(start_paused = true)]
async fn continuing_goes_on_at_the_same_offset_only_if_the_new_log_has_it() {
    let rig = forked(700).await;
    let sink = Recorder::durable();
    let continuing = rig.builder().on_fork(OnFork::Continue);
    assert_fails(
        run(continuing.clone(), &sink).await,
        Diverged,
        "ends at 700",
    );
    assert!(sink.events().is_empty());

    rig.log.append_to(1020, 10);
    let progress = run(continuing, &sink).await.unwrap();
    assert_eq!(sink.bases(), [1000, 1010]);
    assert_eq!(progress.saved, Position::new(1020, 2));
    assert!(progress.rewinds.is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_cursor_at_the_end_of_its_epoch_is_valid_and_one_past_it_is_not() {
    for (read_to, dead) in [(500, None), (501, Some(500..501))] {
        let rig = Rig::new(read_to);
        let sink = Recorder::durable();
        rig.catch_up(&sink).await.unwrap();
        rig.log.fork_as(500, 2);
        rig.log.append_to(600, 10);
        let error = rig.catch_up(&sink).await.err();
        assert_eq!(error.map(|error| error.offsets().unwrap()), dead);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fork_is_located_by_the_cursors_own_epochs() {
    let replica = Rig::new(11);
    replica.log.elect(2);
    replica.log.append_to(15, 10);
    replica.catch_up(&Recorder::durable()).await.unwrap();

    let leader = replica.over(MemoryLog::new());
    leader.log.append_to(21, 1);
    leader.log.elect(3);
    leader.log.append_to(30, 1);
    let error = assert_fails(
        leader.builder().open().await,
        Diverged,
        "epoch 1 ends at 21",
    );
    assert_eq!(error.offsets(), Some(11..15));
}

#[tokio::test(start_paused = true)]
async fn a_rewind_ends_after_elections_with_no_writes() {
    let rig = forked(500).await;
    let sink = Recorder::durable();
    for epoch in [3, 5, 6] {
        rig.log.elect(epoch);
        let progress = run(rewinding(&rig), &sink).await.unwrap();
        assert_eq!(progress.saved, Position::new(500, 1));
        assert_eq!(progress.rewinds.len(), usize::from(epoch == 3));
    }
    rig.log.append_to(510, 10);
    assert_eq!(
        rig.catch_up(&sink).await.unwrap().saved,
        Position::new(510, 6)
    );
}

#[tokio::test(start_paused = true)]
async fn a_rewind_is_out_of_range_once_retention_has_passed_the_fork_or_the_cursor() {
    for start in [800, 1200] {
        let rig = forked(1500).await;
        let sink = Recorder::durable();
        rig.log.retain_from(start);
        let before = rig.cursor().await;
        assert_fails(
            run(rewinding(&rig), &sink).await,
            BelowStart,
            &start.to_string(),
        );
        assert!(sink.events().is_empty());
        assert_eq!(rig.cursor().await, before);
    }
}

#[tokio::test(start_paused = true)]
async fn a_fork_below_the_cursors_origin_delivers_the_new_branch_from_the_fork() {
    let rig = Rig::new(1000);
    let sink = Recorder::durable();
    run(rig.by_policy(), &sink).await.unwrap();
    rig.log.fork_as(980, 2);
    rig.log.append_to(1010, 10);
    run(rewinding(&rig), &sink).await.unwrap();
    assert_eq!(sink.bases(), [980, 990, 1000]);
}

#[tokio::test(start_paused = true)]
async fn a_fork_in_mid_run_counts_from_what_was_delivered_and_late_acknowledgements_miss() {
    let rig = Rig::new(40);
    let sink = Recorder::deferring();
    let following = follow(rewinding(&rig), &sink, async |mut watcher| {
        watcher.delivered(40).await;
        let old = sink.shipments();
        assert!(old[0].acks.ack_batch(&old[0].key));
        rig.log.fork_as(20, 2);
        rig.log.append_to(50, 10);
        watcher.delivered(50).await;
        assert!(!old[2].acks.ack_batch(&old[2].key));
        assert_eq!(old[3].acks.ack_through(&old[3].key, 39), 0);
    });
    assert_eq!(following.await.unwrap().saved.offset, 10);
    assert!(sink.events().contains(&Event::Rewind(10, 20..40)));
    assert_eq!(sink.bases(), [0, 10, 20, 30, 10, 20, 30, 40]);
}

#[tokio::test(start_paused = true)]
async fn a_stop_at_a_fork_in_mid_run_saves_so_that_the_next_run_stops_too() {
    let rig = Rig::new(100);
    let sink = Recorder::durable();
    let builder = rig.builder().save_interval(secs(3600));
    let following = follow(builder, &sink, async |mut watcher| {
        watcher.saved(100).await;
        rig.log.append_to(1000, 10);
        watcher.delivered(1000).await;
        rig.log.fork_as(500, 2);
        pending::<()>().await;
    });
    let error = assert_fails(following.await, Diverged, "epoch 1 ends at 500");
    assert_eq!(error.offsets(), Some(500..1000));
    assert_fails(rig.catch_up(&sink).await, Diverged, "epoch 1 ends at 500");
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_was_fenced_does_not_cut_the_sink() {
    let rig = forked(700).await;
    let first = rewinding(&rig).open().await.unwrap();
    let _second = rewinding(&rig).open().await.unwrap();
    let sink = Recorder::durable();
    assert_fails(first.run(&sink).await, Conflict, CURSOR);
    assert!(!sink.events().iter().any(|e| matches!(e, Event::Rewind(..))));
}

#[tokio::test(start_paused = true)]
async fn a_source_that_is_behind_is_waited_for_and_never_rewound_to() {
    let ahead = Rig::new(100);
    ahead.catch_up(&Recorder::durable()).await.unwrap();
    let behind = ahead.over(MemoryLog::new());
    let sink = Recorder::durable();
    behind.log.append_to(50, 10);
    assert_fails(run(rewinding(&behind), &sink).await, BeyondEnd, "50");

    let following = follow(rewinding(&behind), &sink, async |mut watcher| {
        sleep(secs(60)).await;
        behind.log.append_to(110, 10);
        watcher.saved(110).await;
    });
    assert!(following.await.unwrap().rewinds.is_empty());
    assert_eq!(sink.bases(), [100]);
}

#[tokio::test(start_paused = true)]
async fn continuing_is_a_warning_and_rewinding_is_not() {
    for (on_fork, warnings) in [(OnFork::Continue, 1), (OnFork::Rewind, 0)] {
        let rig = forked(1020).await;
        let sink = Recorder::durable();
        let logs = Logs::capture();
        run(rig.builder().on_fork(on_fork), &sink).await.unwrap();
        assert!(logs.text().contains("500..1000"), "{}", logs.text());
        assert_eq!(logs.complaints().len(), warnings, "{}", logs.text());
    }
}
