//! What readers share: bytes, fetches and the watch on the tip.

use futures::future::{join_all, try_join_all};
use segue::format::Position;
use segue::{Error, ErrorKind, Result};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::rig::{ALL, Rig, bases, bytes_of};
use crate::support::{alive_tasks, assert_fails, ms, secs};

#[tokio::test(start_paused = true)]
async fn readers_share_bytes_and_own_the_records_that_they_decode() {
    let rig = Rig::with(1).await;
    let first = rig.read(0, ALL).await.batches.remove(0);
    let mut records = first.records().unwrap();
    let original = records.clone();
    records[0].value = None;

    let second = rig.read(0, ALL).await.batches.remove(0);
    assert_eq!(first.bytes().as_ptr(), second.bytes().as_ptr());
    assert_eq!(second.records().unwrap(), original);
    assert_ne!(records, original);
}

#[tokio::test(start_paused = true)]
async fn hits_obey_the_byte_limit_and_give_at_least_one_batch() {
    let rig = Rig::with(10).await;
    rig.read_exactly(0..10).await;
    for (max_bytes, next) in [(0, 3), (bytes_of(3) - 1, 4), (bytes_of(3), 5), (ALL, 10)] {
        assert_eq!(rig.read(2, max_bytes).await.next.offset, next);
    }
    assert_eq!(rig.hot_reads(), [0]);
}

#[tokio::test(start_paused = true)]
async fn concurrent_misses_share_one_fetch_and_keep_their_own_byte_limits() {
    let rig = Rig::with(16).await;
    rig.hot.lock().read_time = ms(100);
    let reads = (1..=16).rev().map(|end| rig.read_exactly(0..end));
    join_all(reads).await;
    assert_eq!(rig.hot_reads(), [0]);
}

#[tokio::test(start_paused = true)]
async fn a_fetch_survives_the_reader_that_began_it() {
    let rig = Rig::with(3).await;
    rig.hot.lock().read_time = ms(100);
    let first = rig.begin_read(Position::at(0)).await;
    let second = rig.begin_read(Position::at(0)).await;
    first.abort();
    assert_eq!(bases(&second.await.unwrap().unwrap()), [0, 1, 2]);
    assert_eq!(rig.hot_reads(), [0]);
}

#[tokio::test(start_paused = true)]
async fn a_fetch_that_every_reader_left_still_fills_the_buffer() {
    let rig = Rig::with(3).await;
    rig.hot.lock().read_time = ms(100);
    assert!(timeout(ms(50), rig.read(0, ALL)).await.is_err());
    sleep(ms(100)).await;
    assert_eq!(rig.buffer.coverage(), Some(0..3));
}

#[tokio::test(start_paused = true)]
async fn dropping_the_buffer_stops_its_fetches() {
    let rig = Rig::with(3).await;
    rig.hot.lock().read_time = secs(100);
    assert!(timeout(ms(50), rig.read(0, ALL)).await.is_err());
    assert_ne!(alive_tasks(), 0);
    drop(rig);
    sleep(ms(1)).await;
    assert_eq!(alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_failed_fetch_reaches_all_its_readers_and_is_not_remembered() {
    let rig = Rig::with(3).await;
    rig.hot.lock().read_time = ms(100);
    let failure = Error::new(ErrorKind::Io, "the disk failed");
    rig.hot.lock().answers.push_back(Err(failure));
    for outcome in join_all((0..3).map(|_| rig.buffer.read(Position::at(0), ALL))).await {
        assert_fails(outcome, ErrorKind::Io, "the disk failed");
    }
    rig.read_exactly(0..3).await;
    assert_eq!(rig.hot_reads(), [0, 0]);
}

/// Starts a wait, and lets it settle.
async fn begin_wait(rig: &Rig, position: Position) -> JoinHandle<Result<()>> {
    let buffer = rig.buffer.clone();
    let wait = tokio::spawn(async move { buffer.wait(position).await });
    sleep(ms(1)).await;
    assert!(!wait.is_finished());
    wait
}

async fn assert_all_wake(waits: Vec<JoinHandle<Result<()>>>) {
    let outcomes = timeout(ms(1), try_join_all(waits)).await;
    for outcome in outcomes.expect("a reader still waits").unwrap() {
        outcome.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn readers_at_the_tip_wait_on_one_watch_and_do_not_poll() {
    let rig = Rig::with(3).await;
    let mut waits = Vec::new();
    for _ in 0..16 {
        waits.push(begin_wait(&rig, Position::new(3, 0)).await);
    }
    let views = rig.hot.lock().views;
    sleep(secs(60)).await;
    assert_eq!(rig.hot.lock().views, views);
    assert_eq!(rig.hot.lock().watches, 1);
    assert!(!waits.iter().any(JoinHandle::is_finished));

    rig.broker.append(1, 1);
    assert_all_wake(waits).await;
}

#[tokio::test(start_paused = true)]
async fn another_reader_takes_over_the_watch_from_one_that_is_cancelled() {
    let rig = Rig::with(3).await;
    let watcher = begin_wait(&rig, Position::at(3)).await;
    let other = begin_wait(&rig, Position::at(3)).await;
    watcher.abort();
    sleep(ms(1)).await;
    rig.broker.append(1, 1);
    assert_all_wake(vec![other]).await;
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_queues_with_an_older_view_than_the_watchers_is_woken() {
    let rig = Rig::with(3).await;
    rig.hot.lock().view_time = Some(ms(10));
    let late = begin_wait(&rig, Position::at(3)).await;
    rig.broker.append(1, 1);
    let watcher = begin_wait(&rig, Position::at(4)).await;

    sleep(ms(10)).await;
    assert_all_wake(vec![late]).await;

    assert!(!watcher.is_finished());
    rig.broker.append(1, 1);
    assert_all_wake(vec![watcher]).await;
}

#[tokio::test(start_paused = true)]
async fn a_wait_outlasts_changes_that_bring_nothing_and_ends_at_a_fork() {
    let rig = Rig::with(6).await;
    let wait = begin_wait(&rig, Position::new(6, 0)).await;
    rig.make_cold(&[2]).await;
    rig.fork(6);
    sleep(secs(1)).await;
    assert!(!wait.is_finished());

    rig.fork(4);
    assert_all_wake(vec![wait]).await;
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_is_no_longer_polled_holds_up_no_other() {
    let rig = Rig::with(3).await;
    let tip = Position::new(3, 0);
    let mut paused = Box::pin(rig.buffer.wait(tip));
    assert!(timeout(ms(1), &mut paused).await.is_err());
    let other = begin_wait(&rig, tip).await;

    rig.broker.append(1, 1);

    assert_all_wake(vec![other]).await;
    paused.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_reader_that_is_behind_does_not_wait() {
    let rig = Rig::with(3).await;
    let waited = timeout(ms(1), rig.buffer.wait(Position::at(2))).await;
    waited.expect("it waited").unwrap();
}
