//! Readers queue to decode, and none can hold up the others for good.

use std::sync::mpsc;
use std::thread::available_parallelism;

use futures::{TryStreamExt, poll};
use segue::storage::{Bucket, RemoteStorageManager, SegmentStream};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use super::*;
use crate::support::secs;
use crate::support::segments::{Layout, Segment, copy, read_all};
use crate::support::store::TestStore;

/// With paused time, and one thread to decode on.
fn runtime() -> Runtime {
    let mut builder = Builder::new_current_thread();
    builder.enable_time().start_paused(true);
    builder.max_blocking_threads(1).build().unwrap()
}

async fn stored() -> (Bucket, Segment) {
    let bucket = TestStore::default().bucket_with(&both());
    let segment = Layout::Kafka.segment(0, 3 * CHUNK);
    copy(&bucket, &segment).await.unwrap();
    (bucket, segment)
}

/// Streams that have asked for their second chunk, which cannot be decoded until the sender is dropped.
async fn queued(bucket: &Bucket, segment: &Segment) -> (Vec<SegmentStream>, mpsc::Sender<()>) {
    let mut streams = Vec::new();
    for _ in 0..2 * available_parallelism().unwrap().get() {
        let mut stream = bucket.fetch_range(segment, 0, None).await.unwrap();
        stream.try_next().await.unwrap();
        streams.push(stream);
    }
    let (busy, freed) = mpsc::channel();
    tokio::task::spawn_blocking(move || freed.recv());
    for stream in &mut streams {
        assert!(poll!(stream.try_next()).is_pending());
    }
    (streams, busy)
}

#[test]
fn readers_that_pause_while_they_wait_to_decode_hold_up_no_other() {
    runtime().block_on(async {
        let (bucket, segment) = stored().await;
        let (paused, busy) = queued(&bucket, &segment).await;
        drop(busy);

        let read = timeout(secs(3600), read_all(&bucket, &segment)).await;

        read.expect("the read is stuck").unwrap();
        for stream in paused {
            assert_eq!(stream.into_bytes().await.unwrap().len() as u64, 2 * CHUNK);
        }
    });
}

#[test]
fn a_runtime_that_is_held_up_holds_up_no_bucket_of_another() {
    let held_up = runtime();
    let _queued = held_up.block_on(async {
        let (bucket, segment) = stored().await;
        queued(&bucket, &segment).await
    });

    runtime().block_on(async {
        let (bucket, segment) = stored().await;
        let read = timeout(secs(3600), read_all(&bucket, &segment)).await;
        read.expect("the read is stuck").unwrap();
    });
}
