//! A plain object has no manifest or id that would change with its bytes.

use futures::TryStreamExt;
use segue::ErrorKind::Conflict;
use segue::prefetch::PrefetchOptions;
use segue::storage::RemoteStorageManager;

use super::{prefetcher, prefetcher_with, s3_like, settle};
use crate::support::segments::{Segment, put_object};
use crate::support::store::{Fault, TestStore};
use crate::support::{KIB, MIB, assert_fails};

const SIZE: u64 = 32 * MIB;

async fn fill(store: &TestStore, byte: u8) -> Segment {
    put_object(&*store.objects(), "blob", vec![byte; SIZE as usize]).await;
    Segment::plain("blob", SIZE)
}

/// Overwrites the object during a fetch, which must give old bytes alone, and then fail.
async fn assert_no_mix(store: &TestStore, storage: &dyn RemoteStorageManager) {
    let segment = fill(store, 1).await;
    let mut stream = storage.fetch_range(&segment, 0, None).await.unwrap();
    fill(store, 2).await;
    let outcome = loop {
        match stream.try_next().await {
            Ok(Some(piece)) => assert!(piece[0] == 1 && piece[piece.len() - 1] == 1),
            outcome => break outcome,
        }
    };
    assert_fails(outcome, Conflict, "overwritten");

    let again = storage.fetch_range(&segment, 0, None).await.unwrap();
    assert!(again.into_bytes().await.unwrap() == vec![2; SIZE as usize]);
}

#[tokio::test(start_paused = true)]
async fn a_fetch_never_joins_chunks_of_two_versions() {
    let store = s3_like();
    let options = PrefetchOptions::default().memory(16 * MIB);
    assert_no_mix(&store, &prefetcher_with(&store, &options)).await;
}

#[tokio::test(start_paused = true)]
async fn a_broken_body_is_not_resumed_from_another_version() {
    let store = s3_like();
    store.inject(Fault::CutBody(512 * KIB), 1, |_| true);
    assert_no_mix(&store, &store.bucket()).await;
}

#[tokio::test(start_paused = true)]
async fn a_body_that_cannot_be_resumed_takes_the_older_chunks_with_it() {
    let store = s3_like();
    let storage = prefetcher(&store);
    let segment = fill(&store, 1).await;
    let first = storage.fetch_range(&segment, 0, Some(KIB)).await.unwrap();
    first.into_bytes().await.unwrap();
    settle().await;

    store.inject(Fault::CutBody(64 * KIB), 1, |_| true);
    let start = SIZE - 256 * KIB;
    let end = None;
    let broken = storage.fetch_range(&segment, start, end).await.unwrap();
    fill(&store, 2).await;
    assert_fails(broken.into_bytes().await.map(drop), Conflict, "overwritten");
    let again = storage.fetch_range(&segment, 0, None).await.unwrap();
    assert!(again.into_bytes().await.unwrap() == vec![2; SIZE as usize]);
}

#[tokio::test(start_paused = true)]
async fn cached_chunks_of_an_old_version_fail_one_fetch_and_are_dropped() {
    let store = s3_like();
    let storage = prefetcher(&store);
    let segment = fill(&store, 1).await;
    let fetch = async |end| {
        let stream = storage.fetch_range(&segment, 0, end).await?;
        stream.into_bytes().await
    };
    fetch(Some(KIB)).await.unwrap();
    settle().await;
    fill(&store, 2).await;
    assert_fails(fetch(None).await.map(drop), Conflict, "overwritten");
    assert!(fetch(None).await.unwrap() == vec![2; SIZE as usize]);
}
