//! Where a cursor begins, and what it takes to lose one.

use segue::ErrorKind::{BelowStart, Conflict, Corrupt};
use segue::format::Uuid;
use segue::replication::{Beginning, PolicyScope, StartAt, State};
use segue::storage::StoreOptions;

use super::recorder::Recorder;
use super::{Rig, run};
use crate::support::assert_fails;
use crate::support::memory_log::MemoryLog;

#[tokio::test(start_paused = true)]
async fn a_cursor_that_started_at_latest_resumes_there_before_any_acknowledgement() {
    let rig = Rig::new(100);
    let first = rig.by_policy().open().await.unwrap();
    assert!(matches!(
        first.beginning(),
        Beginning::Created { start_at: StartAt::Latest, policy: None, skipped, .. }
            if *skipped == (0..100)
    ));
    drop(first);

    rig.log.append_to(120, 10);
    let second = rig.by_policy().open().await.unwrap();
    assert!(matches!(
        second.beginning(),
        Beginning::Resumed { position, .. } if position.offset == 100
    ));
    let sink = Recorder::durable();
    second.run(&sink).await.unwrap();
    assert_eq!(sink.bases(), [100, 110]);
}

#[tokio::test(start_paused = true)]
async fn earliest_by_policy_is_the_oldest_retained_record_even_if_it_is_cold() {
    let rig = Rig::new(50);
    rig.log.retain_from(25);
    rig.log.delete_locally(40);
    let scope = PolicyScope::Namespace("eu".into());
    let set = rig.state.set_start_policy(&scope, StartAt::Earliest);
    set.await.unwrap();

    let replicator = rig.by_policy().namespace("eu").open().await.unwrap();
    assert!(matches!(
        replicator.beginning(),
        Beginning::Created { policy: Some(policy), skipped, .. }
            if *policy == scope && skipped.is_empty()
    ));
    let sink = Recorder::durable();
    replicator.run(&sink).await.unwrap();
    assert_eq!(sink.bases(), [20, 30, 40]);
    assert_eq!(sink.shipments()[0].from, 25);
}

#[tokio::test(start_paused = true)]
async fn a_cursor_survives_an_unload_and_a_change_of_policy() {
    let rig = Rig::new(20);
    rig.catch_up(&Recorder::durable()).await.unwrap();
    let before = rig.cursor().await;
    drop(rig.by_policy().open().await.unwrap());
    assert_eq!(rig.cursor().await, before);

    rig.log.append_to(30, 10);
    let set = rig
        .state
        .set_start_policy(&PolicyScope::Broker, StartAt::Latest);
    set.await.unwrap();
    let sink = Recorder::durable();
    run(rig.by_policy(), &sink).await.unwrap();
    assert_eq!(sink.bases(), [20]);
}

#[tokio::test(start_paused = true)]
async fn retention_that_passes_a_cursor_is_an_error_with_the_lost_range() {
    let rig = Rig::new(20);
    rig.catch_up(&Recorder::durable()).await.unwrap();
    rig.log.append_to(100, 10);
    rig.log.retain_from(50);
    let error = assert_fails(
        rig.builder().follow(true).open().await,
        BelowStart,
        "orders-0",
    );
    assert_eq!(error.offsets(), Some(20..50));
}

#[tokio::test(start_paused = true)]
async fn a_recreated_topic_is_an_error_and_not_a_fresh_start() {
    let rig = Rig::new(20);
    rig.catch_up(&Recorder::durable()).await.unwrap();
    let recreated = rig.over(MemoryLog::with_topic_id(Uuid::from_u128(2)));
    assert_fails(recreated.builder().open().await, Conflict, "topic id");
}

#[tokio::test]
async fn a_corrupt_cursor_is_an_error_and_not_a_fresh_start() {
    let dir = tempfile::tempdir().unwrap();
    let options = StoreOptions::default();
    let state = State::open(dir.path().to_str().unwrap(), &options).await;
    let rig = Rig {
        state: state.unwrap(),
        ..Rig::new(20)
    };
    rig.catch_up(&Recorder::durable()).await.unwrap();

    let mut paths = vec![dir.path().to_owned()];
    while let Some(path) = paths.pop() {
        match std::fs::read_dir(&path) {
            Ok(entries) => paths.extend(entries.map(|entry| entry.unwrap().path())),
            Err(_) => std::fs::write(path, "garbage").unwrap(),
        }
    }
    assert_fails(rig.builder().open().await, Corrupt, "mirror");
}
