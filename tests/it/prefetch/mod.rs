//! [`Prefetcher`] over a store with S3's latency. Time is paused, so every wait is exact.

mod borders;
mod faults;
mod hints;
mod memory;
mod overwrites;
mod threads;

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use segue::prefetch::{PrefetchOptions, Prefetcher};
use segue::storage::SegmentStream;
use tokio::time::sleep;

use crate::support::segments::{Segment, assert_content};
use crate::support::store::TestStore;
use crate::support::{KIB, ms, secs};

const FIRST_BYTE: Duration = ms(30);

/// Bodies come at about 85 MiB/s.
fn s3_like() -> TestStore {
    TestStore::default()
        .with_first_byte(FIRST_BYTE)
        .with_pace(256 * KIB, ms(3))
}

fn prefetcher_with(store: &TestStore, options: &PrefetchOptions) -> Prefetcher {
    Prefetcher::new(Arc::new(store.bucket()), options).unwrap()
}

fn prefetcher(store: &TestStore) -> Prefetcher {
    prefetcher_with(store, &PrefetchOptions::default())
}

/// Lets the downloads in flight end.
async fn settle() {
    sleep(secs(1)).await;
}

/// Lets the prefetcher forget every reader that has no open stream.
async fn expire_readers() {
    sleep(secs(120)).await;
}

/// Takes pieces from a stream that is at `start` until it has given `bytes` or ended. Checks them,
/// and returns how many bytes they had.
async fn take(stream: &mut SegmentStream, segment: &Segment, start: u64, bytes: u64) -> u64 {
    let mut taken = 0;
    while taken < bytes
        && let Some(piece) = stream.try_next().await.unwrap()
    {
        assert_content(segment, start + taken, &piece);
        taken += piece.len() as u64;
    }
    assert!(
        taken >= bytes || start + taken == segment.size(),
        "{segment} ended early"
    );
    taken
}
