//! What readers wait for and what is downloaded, as they walk a log.

use std::time::Duration;

use segue::metrics::{FETCHES, PREFETCHED_BYTES, READ_WAIT, USED_BYTES};
use segue::prefetch::{PrefetchMode, PrefetchOptions, Prefetcher};
use segue::storage::{IndexType, RemoteStorageManager};
use tokio::time::{Instant, sleep};

use super::{FIRST_BYTE, prefetcher, prefetcher_with, s3_like, settle, take};
use crate::support::metrics::{Logs, Metrics};
use crate::support::segments::{LOG, Layout, MANIFEST, Segment, key, read, read_index};
use crate::support::{KIB, MIB, ms, timed};

/// What a reader does with each MiB takes this long.
const WORK: Duration = ms(20);

/// What Kafka reads, one after another, before a segment's first byte.
const KAFKAS_INDEXES: [IndexType; 3] = [
    IndexType::Offset,
    IndexType::Timestamp,
    IndexType::Transaction,
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Reader {
    /// One stream for each segment.
    Streaming,
    /// The indexes, then a stream for each MiB, which starts a little before the last one's end.
    Kafka,
}

impl Reader {
    /// Reads a segment, and returns the wait for its first byte.
    async fn read(
        self,
        storage: &Prefetcher,
        segment: &Segment,
        next: Option<&Segment>,
    ) -> Duration {
        let began = Instant::now();
        if self == Self::Kafka {
            for index in KAFKAS_INDEXES {
                read_index(storage, segment, index).await.unwrap();
            }
        }
        let mut stream = storage
            .fetch_log_segment(segment, next, 0, None)
            .await
            .unwrap();
        let wait = began.elapsed();
        let mut position = 0;
        loop {
            let taken = take(&mut stream, segment, position, MIB).await;
            let done = position + taken == segment.size();
            if self == Self::Kafka && !done {
                drop(stream);
                sleep(WORK).await;
                position += MIB - KIB;
                stream = storage
                    .fetch_log_segment(segment, next, position, None)
                    .await
                    .unwrap();
                continue;
            }
            sleep(WORK).await;
            if done {
                return wait;
            }
            position += taken;
        }
    }

    /// Reads a log with only `next_meta` to go on, and returns the wait at each border.
    async fn replay(self, layout: Layout, mode: PrefetchMode) -> Vec<Duration> {
        const SEGMENTS: u32 = 5;
        const SIZE: u64 = 4 * MIB;
        let store = s3_like();
        let log = store.add_log(layout, SEGMENTS, SIZE).await;
        let storage = prefetcher_with(&store, &PrefetchOptions::default().mode(mode));
        let mut waits = Vec::new();
        for (number, segment) in log.iter().enumerate() {
            waits.push(self.read(&storage, segment, log.get(number + 1)).await);
        }
        assert_eq!(
            store.pulled(LOG),
            u64::from(SEGMENTS) * SIZE,
            "each byte is downloaded once"
        );
        waits.split_off(1)
    }
}

#[tokio::test(start_paused = true)]
async fn a_streaming_reader_does_not_wait_at_a_border() {
    for layout in Layout::BOTH {
        let waits = Reader::Streaming.replay(layout, PrefetchMode::Across).await;
        assert_eq!(waits, [Duration::ZERO; 4], "{layout:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_like_kafka_does_not_wait_at_a_border() {
    let waits = Reader::Kafka
        .replay(Layout::Kafka, PrefetchMode::Across)
        .await;
    assert_eq!(waits, [Duration::ZERO; 4]);
}

#[tokio::test(start_paused = true)]
async fn prefetch_within_a_segment_leaves_a_wait_at_every_border() {
    for (reader, round_trips) in [(Reader::Streaming, 1), (Reader::Kafka, 2)] {
        let waits = reader.replay(Layout::Kafka, PrefetchMode::Within).await;
        assert!(
            waits.iter().all(|wait| *wait >= FIRST_BYTE * round_trips),
            "{reader:?}: {waits:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn with_prefetch_off_each_fetch_is_one_get_of_its_blocks() {
    let store = s3_like();
    let log = store.add_log(Layout::Kafka, 2, 100_000).await;
    let storage = prefetcher_with(&store, &PrefetchOptions::default().mode(PrefetchMode::Off));
    for (start, end) in [(0, Some(9)), (0, Some(9)), (70_000, None)] {
        read(&storage, &log[0], Some(&log[1]), start, end)
            .await
            .unwrap();
    }
    settle().await;
    assert_eq!(
        store.ranges(LOG),
        [(0, 65_536), (0, 65_536), (65_536, 100_000)]
    );
    assert_eq!(store.gets(MANIFEST).len(), 1);
    assert_eq!(storage.stats().bytes_held, 0);
}

#[tokio::test(start_paused = true)]
async fn the_next_segments_manifest_indexes_and_data_are_warmed() {
    let store = s3_like();
    let log = store.add_log(Layout::Kafka, 2, 256 * KIB).await;
    let storage = prefetcher(&store);
    read(&storage, &log[0], Some(&log[1]), 0, None)
        .await
        .unwrap();
    settle().await;
    assert_eq!(store.gets(&key(&log[1], MANIFEST)).len(), 1);

    let before = store.requests().len();
    assert_eq!(
        Reader::Kafka.read(&storage, &log[1], None).await,
        Duration::ZERO
    );
    assert_eq!(store.requests().len(), before);
}

#[tokio::test(start_paused = true)]
async fn a_reader_gets_the_first_bytes_of_a_download_before_its_last() {
    let store = s3_like().with_pace(64 * KIB, ms(10));
    let segment = store.add(Layout::Plain, 0, MIB).await;
    let storage = prefetcher(&store);
    let (stream, took) = timed(storage.fetch_range(&segment, 0, None)).await;
    assert_eq!(took, FIRST_BYTE);
    assert_eq!(take(&mut stream.unwrap(), &segment, 0, MIB).await, MIB);
}

#[tokio::test(start_paused = true)]
async fn small_overlapping_fetches_download_no_byte_twice() {
    const SIZE: u64 = 3 * MIB;
    for bounded in [true, false] {
        let store = s3_like();
        let segment = store.add(Layout::Kafka, 0, SIZE).await;
        let storage = prefetcher(&store);
        for start in (0..SIZE).step_by(63 << 10) {
            let end = bounded.then_some(start + 64 * KIB - 1);
            let mut stream = storage.fetch_range(&segment, start, end).await.unwrap();
            take(&mut stream, &segment, start, 64 * KIB).await;
        }
        assert_eq!(store.pulled(LOG), SIZE, "bounded: {bounded}");
        assert!(store.gets(LOG).len() < 24, "{:?}", store.ranges(LOG));
        assert_eq!(storage.stats().readers, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_bounded_fetch_downloads_only_its_range() {
    let store = s3_like();
    let log = store.add_log(Layout::Plain, 2, MIB).await;
    let storage = prefetcher(&store);
    read(&storage, &log[0], Some(&log[1]), 1000, Some(1999))
        .await
        .unwrap();
    settle().await;
    assert_eq!(store.ranges(LOG), [(1000, 2000)]);
}

#[tokio::test(start_paused = true)]
async fn a_crossing_shows_in_the_metrics_and_spans() {
    const SIZE: u64 = 256 * KIB;
    let mut metrics = Metrics::capture();
    let logs = Logs::capture();
    let store = s3_like();
    let log = store.add_log(Layout::Kafka, 2, SIZE).await;
    let storage = prefetcher(&store);
    for (number, segment) in log.iter().enumerate() {
        read_index(&storage, segment, IndexType::Offset)
            .await
            .unwrap();
        read(&storage, segment, log.get(number + 1), 0, None)
            .await
            .unwrap();
        settle().await;
    }
    assert_eq!(
        metrics.histogram(READ_WAIT, &[("place", "seek")]),
        [FIRST_BYTE.as_secs_f64()]
    );
    assert_eq!(metrics.histogram(READ_WAIT, &[("place", "border")]), [0.0]);
    for what in ["data", "index"] {
        for result in ["hit", "miss"] {
            let labels = [("what", what), ("result", result)];
            assert_eq!(metrics.counter(FETCHES, &labels), 1, "{labels:?}");
        }
    }
    assert_eq!(metrics.counter(PREFETCHED_BYTES, &[]), SIZE);
    assert_eq!(metrics.counter(USED_BYTES, &[]), SIZE);
    let stats = storage.stats();
    assert_eq!(
        (stats.bytes_prefetched, stats.bytes_used, stats.bytes_wasted),
        (SIZE, SIZE, 0)
    );

    let missing = Layout::Plain.segment(9, 100);
    storage.fetch_range(&missing, 0, None).await.unwrap_err();
    let text = logs.text();
    assert!(
        text.contains(&format!("download{{segment={missing} range=0..100}}")),
        "{text}"
    );
}
