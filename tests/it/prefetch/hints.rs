//! `next_meta` and [`Successors`]: good ones look far ahead, and bad ones change no read.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream;
use segue::ErrorKind::{NotReady, Unavailable, Unsupported};
use segue::prefetch::{PrefetchOptions, Prefetcher};
use segue::storage::{
    IndexType, LogSegmentData, RemoteStorageManager, SegmentStream, Successor, Successors,
};
use segue::{Error, Result};
use tokio::time::sleep;

use super::{FIRST_BYTE, prefetcher, prefetcher_with, s3_like, settle, take};
use crate::support::segments::{
    LOG, Layout, Segment, content, copy, key, read, read_all, read_index,
};
use crate::support::store::Fault;
use crate::support::{KIB, assert_fails, ms, secs, timed};

const SIZE: u64 = 64 * KIB;

#[tokio::test(start_paused = true)]
async fn successors_look_several_segments_ahead_where_next_meta_looks_one() {
    for (knows_the_log, expected) in [(false, 2), (true, 8)] {
        let store = s3_like();
        let log = store.add_log(Layout::Kafka, 8, SIZE).await;
        let mut options = PrefetchOptions::default();
        if knows_the_log {
            options = options.successors(Arc::new(log.clone()));
        }
        let storage = prefetcher_with(&store, &options);
        read(&storage, &log[0], Some(&log[1]), 0, None)
            .await
            .unwrap();
        settle().await;
        assert_eq!(store.gets(LOG).len(), expected);
        for segment in &log[1..expected] {
            let (outcome, took) = timed(read_all(&storage, segment)).await;
            outcome.unwrap();
            assert_eq!(took, Duration::ZERO, "{segment}");
        }
    }
}

/// Gives one answer, whatever it is asked.
enum Always {
    Names(Successor),
    Fails,
    Panics,
    Hangs,
}

#[async_trait]
impl Successors for Always {
    async fn after(&self, _: &Segment) -> Result<Option<Successor>> {
        match self {
            Self::Names(successor) => Ok(Some(successor.clone())),
            Self::Fails => Err(Error::new(NotReady, "the catalog is loading")),
            Self::Panics => panic!("the catalog has a bug"),
            Self::Hangs => pending().await,
        }
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_wanted_blocks_of_a_successor_are_prefetched() {
    let store = s3_like();
    let log = store.add_log(Layout::Kafka, 2, SIZE).await;
    let storage = prefetcher(&store);
    let wanted = Successor::new(log[1].clone()).with_bytes(20_000..50_000);
    let successors = Arc::new(Always::Names(wanted));
    let stream = storage.fetch_with_successors(&log[0], None, successors.clone(), 0, None);
    take(&mut stream.await.unwrap(), &log[0], 0, SIZE).await;
    settle().await;
    assert_eq!(store.ranges(&key(&log[1], LOG)), [(0, 65_536)]);

    let (length, took) = timed(read(&storage, &log[1], None, 20_000, Some(49_999))).await;
    assert_eq!((length.unwrap(), took), (30_000, Duration::ZERO));
    read_all(&storage, &log[1]).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_wrong_next_meta_neither_fails_nor_slows_a_read() {
    for layout in Layout::BOTH {
        let store = s3_like();
        let log = store.add_log(layout, 3, SIZE).await;
        for (what, hint) in [
            ("none", None),
            ("missing", Some(layout.segment(9, SIZE))),
            ("the segment itself", Some(log[1].clone())),
            ("the one before", Some(log[0].clone())),
            ("too small", Some(layout.segment(2, SIZE - 1))),
            ("too large", Some(layout.segment(2, SIZE + 1))),
            ("empty", Some(layout.segment(2, 0))),
            ("an impossible key", Some(Segment::plain("../", u64::MAX))),
        ] {
            let storage = prefetcher(&store);
            for (segment, hint) in [(&log[1], hint.as_ref()), (&log[2], None)] {
                let (length, took) = timed(read(&storage, segment, hint, 0, None)).await;
                assert_eq!(
                    (length.unwrap(), took),
                    (SIZE, FIRST_BYTE),
                    "{layout:?}: {what}"
                );
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_hint_that_lacks_the_segments_custom_metadata_does_not_fail_its_read() {
    // The reader arrives after the prefetch has failed, or while that is in flight.
    for pause in [secs(1), ms(0)] {
        let store = s3_like();
        let first = store.add(Layout::Kafka, 0, SIZE).await;
        let hint = Layout::Kafka.segment(1, SIZE);
        // In Kafka's tagged fields: the segment is under the prefix `old/`.
        let custom = Some(Bytes::from_static(b"\x01\x01\x05\x05old/"));
        let moved = hint.to_builder().custom_metadata(custom).build().unwrap();
        copy(&store.bucket(), &moved).await.unwrap();
        let stem = key(&hint, "");
        store.inject(Fault::Delay(ms(100)), usize::MAX, move |request| {
            request.key.starts_with(&stem)
        });
        let storage = prefetcher(&store);

        read(&storage, &first, Some(&hint), 0, None).await.unwrap();
        sleep(pause).await;
        let hinted = key(&hint, LOG);
        assert!(store.gets(LOG).iter().any(|get| get.key == hinted));

        let index = read_index(&storage, &moved, IndexType::Offset);
        futures::try_join!(index, read_all(&storage, &moved)).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn broken_successors_neither_fail_nor_slow_a_read() {
    let store = s3_like();
    let log = store.add_log(Layout::Kafka, 2, SIZE).await;
    let first = Successor::new(log[0].clone());
    for (what, successors) in [
        ("failing", Always::Fails),
        ("panicking", Always::Panics),
        ("hanging", Always::Hangs),
        (
            "missing",
            Always::Names(Successor::new(Layout::Kafka.segment(9, SIZE))),
        ),
        ("a cycle", Always::Names(first.clone())),
        (
            "a cycle of no bytes",
            Always::Names(first.with_bytes(SIZE..SIZE)),
        ),
    ] {
        let options = PrefetchOptions::default().successors(Arc::new(successors));
        let storage = prefetcher_with(&store, &options);
        let before = store.requests().len();
        for segment in &log {
            let (outcome, took) = timed(read_all(&storage, segment)).await;
            outcome.unwrap();
            assert_eq!(took, FIRST_BYTE, "{what}");
        }
        settle().await;
        let requests = store.requests().len() - before;
        assert!(requests < 100, "{what}: {requests} requests");
    }
}

/// Has only the required methods. Its streams have this many bytes more than they should.
struct Bare(i64);

fn read_only<T>() -> Result<T> {
    Err(Error::new(Unsupported, "it has only data to read"))
}

#[async_trait]
impl RemoteStorageManager for Bare {
    async fn copy_log_segment_data(
        &self,
        _: &Segment,
        _: &LogSegmentData,
    ) -> Result<Option<Bytes>> {
        read_only()
    }

    async fn fetch_range(
        &self,
        meta: &Segment,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentStream> {
        let end = end
            .map_or(meta.size(), |end| end + 1)
            .saturating_add_signed(self.0);
        Ok(SegmentStream::new(stream::iter([Ok(content(
            meta,
            start..end,
        ))])))
    }

    async fn fetch_index(&self, _: &Segment, _: IndexType) -> Result<Bytes> {
        read_only()
    }

    async fn delete_log_segment_data(&self, _: &Segment) -> Result<()> {
        read_only()
    }
}

#[tokio::test(start_paused = true)]
async fn the_traits_defaults_ignore_the_hints() {
    let storage: Arc<dyn RemoteStorageManager> = Arc::new(Bare(0));
    let [segment, next] = [0, 1].map(|number| Layout::Kafka.segment(number, SIZE));
    assert_eq!(
        read(&*storage, &segment, Some(&next), 5, Some(14))
            .await
            .unwrap(),
        10
    );
    let stream =
        storage.fetch_with_successors(&segment, Some(&next), Arc::new(Always::Panics), 5, Some(14));
    let bytes = stream.await.unwrap().into_bytes().await.unwrap();
    assert_eq!(bytes, content(&segment, 5..15));
    storage.prepare(&next).await.unwrap();
    assert_eq!(storage.throttling(), 0.0);
}

#[tokio::test(start_paused = true)]
async fn any_manager_can_be_wrapped_and_its_lengths_are_checked() {
    let wrap = |extra| Prefetcher::new(Arc::new(Bare(extra)), &PrefetchOptions::default()).unwrap();
    let [segment, next] = [0, 1].map(|number| Layout::Kafka.segment(number, SIZE));
    assert_eq!(
        read(&wrap(0), &segment, Some(&next), 0, None)
            .await
            .unwrap(),
        SIZE
    );
    assert_fails(
        read_all(&wrap(1), &segment).await,
        Unavailable,
        "more bytes",
    );
    assert_fails(
        read_all(&wrap(-1), &segment).await,
        Unavailable,
        "fewer bytes",
    );
}
