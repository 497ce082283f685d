//! What a broker appends to a rebuilt folder is never taken for the remains of a crash.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use segue::ErrorKind::Conflict;
use segue::log::LogSource;
use segue::replication::{AckLimits, AckTracker, OnFork, Receipt, SavedCursor, Shipment, Sink};

use super::folder::Destination;
use super::{Rig, run};
use crate::support::assert_fails;
use crate::support::memory_log::batch;

fn append(to: &Destination, base: i64, bytes: &[u8]) {
    let mut options = fs::File::options();
    let file = options.create(true).append(true).open(to.file(base, "log"));
    file.unwrap().write_all(bytes).unwrap();
}

fn broker_appends(to: &Destination, offsets: Range<i64>, epoch: i32) {
    let base = to.segments().last().map_or(0, |segment| segment.0);
    append(to, base, batch(offsets, epoch).bytes());
}

fn every_file(to: &Destination) -> BTreeMap<PathBuf, Vec<u8>> {
    let entries = fs::read_dir(&to.dir).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    let read = |path: PathBuf| (path.clone(), fs::read(path).unwrap());
    paths.map(read).collect()
}

/// A run that writes the rest of the log, and dies before it flushes or saves.
async fn killed_run(rig: &Rig, to: &Destination) {
    let cursor = rig.builder().open().await.unwrap().cursor().clone();
    let sink = to.sink();
    sink.start(&cursor).await.unwrap();
    send_all(rig, &sink, &cursor).await.unwrap();
}

async fn send_all(rig: &Rig, sink: &impl Sink, cursor: &SavedCursor) -> segue::Result<()> {
    let start = cursor.position;
    let history = rig.log.view().await?.history;
    let tracker = AckTracker::new(cursor.partition.clone(), start, AckLimits::default());
    let tracker = Arc::new(tracker);
    for batch in rig.log.batches() {
        let from = batch.base_offset();
        if from >= start.offset {
            let shipment = Shipment::new(batch, from, history.clone(), tracker.clone());
            assert_eq!(sink.send(shipment).await?, Receipt::Durable);
        }
    }
    Ok(())
}

async fn assert_refused(rig: &Rig, to: &Destination, words: &str) {
    let files = every_file(to);
    let cursor = rig.cursor().await;
    assert_fails(to.sink().check(Some(&cursor)).await, Conflict, words);
    let rewinding = rig.builder().on_fork(OnFork::Rewind);
    assert_fails(run(rewinding, &to.sink()).await, Conflict, words);
    assert!(every_file(to) == files);
    assert_eq!(rig.cursor().await, cursor);
}

#[tokio::test]
async fn a_batch_past_the_end_of_a_run_is_refused_whatever_its_epoch() {
    for (end, epoch) in [(0, 0), (100, 1), (100, 2)] {
        let rig = Rig::new(end);
        let to = Destination::new();
        rig.catch_up(&to.sink()).await.unwrap();
        broker_appends(&to, end..end + 5, epoch);
        assert_refused(&rig, &to, &format!("ended at offset {end}")).await;
    }
}

#[tokio::test]
async fn a_takeover_is_seen_through_rolls_retention_and_a_fork_of_the_source() {
    let rig = Rig::new(700);
    let to = Destination::new();
    rig.catch_up(&to.sink()).await.unwrap();
    append(&to, 700, batch(700..705, 2).bytes());
    append(&to, 705, &[]);
    fs::remove_file(to.file(0, "log")).unwrap();
    rig.log.fork_as(500, 3);
    assert_refused(&rig, &to, "now end at 705").await;
}

#[tokio::test]
async fn a_takeover_is_seen_in_the_gap_below_the_cursor() {
    let rig = Rig::new(100);
    let to = Destination::new();
    rig.log.compact(50..100);
    rig.catch_up(&to.sink()).await.unwrap();
    broker_appends(&to, 50..55, 1);
    assert_refused(&rig, &to, "ended at offset 50").await;
}

#[tokio::test]
async fn after_a_kill_an_epoch_that_the_sink_never_wrote_is_refused() {
    let rig = Rig::new(50);
    let to = Destination::new();
    killed_run(&rig, &to).await;
    broker_appends(&to, 50..55, 2);
    assert_refused(&rig, &to, "in epoch 2").await;
}

#[tokio::test]
async fn after_a_kill_a_broker_of_the_same_epoch_is_known_by_its_index() {
    for rolled in [false, true] {
        let rig = Rig::new(700);
        let to = Destination::new();
        killed_run(&rig, &to).await;
        if rolled {
            append(&to, 700, &[]);
        }
        broker_appends(&to, 700..705, 1);
        fs::write(to.file(to.segments().last().unwrap().0, "index"), []).unwrap();
        assert_refused(&rig, &to, "has an index").await;
    }
}

#[tokio::test]
async fn a_takeover_is_seen_below_the_end_of_a_run_that_was_rewound() {
    let rig = Rig::new(100);
    let to = Destination::new();
    rig.catch_up(&to.sink()).await.unwrap();
    let mut cursor = rig.cursor().await;
    cursor.position.offset = 50;
    to.sink().start(&cursor).await.unwrap();
    broker_appends(&to, 50..55, 1);
    let outcome = to.sink().start(&cursor).await;
    assert_fails(outcome, Conflict, "ended at offset 50");
}

#[tokio::test]
async fn a_takeover_is_seen_after_a_truncation_that_was_interrupted() {
    let rig = Rig::new(700);
    let to = Destination::new();
    killed_run(&rig, &to).await;
    let end = to.segments()[1].0;
    let obstacle = to.file(1, "snapshot");
    fs::create_dir(&obstacle).unwrap();
    assert!(to.sink().start(&rig.cursor().await).await.is_err());
    fs::remove_dir(obstacle).unwrap();
    broker_appends(&to, end..end + 5, 1);
    fs::write(to.file(0, "index"), []).unwrap();
    assert_refused(&rig, &to, "has an index").await;
}

/// A run that fails after it has written the first segment's indexes.
async fn failed_roll() -> (Rig, Destination) {
    let rig = Rig::new(700);
    let to = Destination::new();
    let twin = Destination::new();
    Rig::new(700).catch_up(&twin.sink()).await.unwrap();
    let cursor = rig.builder().open().await.unwrap().cursor().clone();
    let sink = to.sink();
    sink.start(&cursor).await.unwrap();
    let obstacle = to.file(twin.segments()[1].0, "snapshot");
    fs::create_dir(&obstacle).unwrap();
    assert!(send_all(&rig, &sink, &cursor).await.is_err());
    drop(sink);
    fs::remove_dir(obstacle).unwrap();
    assert!(to.file(0, "index").exists() && to.segments().len() == 1);
    (rig, to)
}

#[tokio::test]
async fn a_roll_that_fails_after_writing_the_indexes_is_no_takeover() {
    let (rig, to) = failed_roll().await;
    rig.catch_up(&to.sink()).await.unwrap();
    to.assert_mirrors(&rig, "a failed roll").await;
}

#[tokio::test]
async fn a_takeover_is_seen_after_a_roll_that_failed() {
    let (rig, to) = failed_roll().await;
    let end = to.segments()[0].1.last().unwrap().next_offset();
    broker_appends(&to, end..end + 5, 1);
    assert_refused(&rig, &to, "has grown").await;
}

#[tokio::test]
async fn what_a_killed_run_wrote_past_the_last_end_and_in_a_new_epoch_is_its_own() {
    let rig = Rig::new(50);
    let to = Destination::new();
    rig.catch_up(&to.sink()).await.unwrap();
    for epoch in [None, Some(2)] {
        if let Some(epoch) = epoch {
            rig.log.elect(epoch);
        }
        rig.log
            .append_to(rig.cursor().await.position.offset + 20, 10);
        killed_run(&rig, &to).await;
        rig.catch_up(&to.sink()).await.unwrap();
        to.assert_mirrors(&rig, "a kill").await;
    }
}

#[tokio::test]
async fn half_a_batch_past_the_end_of_a_run_is_cut() {
    let rig = Rig::new(50);
    let to = Destination::new();
    rig.catch_up(&to.sink()).await.unwrap();
    let torn = batch(50..60, 2);
    append(&to, 0, &torn.bytes()[..torn.size() / 2]);
    rig.catch_up(&to.sink()).await.unwrap();
    to.assert_mirrors(&rig, "a torn batch").await;
}
