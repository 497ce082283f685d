//! Partitions that Kafka wrote, tiered and read back, against its consumer and its own indexes.

use std::fs;

use bytes::{Buf, Bytes};
use segue::RemoteStorageManager;
use segue::format::Batch;
use segue::log::{LocalLog, LogSource, RemoteLog};
use segue::storage::{IndexType, LogSegmentData};

use super::fixtures::{
    Folder, Isolation, PARTITIONS, consume, expected, files, kafka_logs, stored_batches,
};
use super::harness::{committed, from_offset, open_uncached, paged, stack, streamed, upload_all};
use crate::support::store::TestStore;

const TRANSACTIONS: &str = "txn.orders-0";

/// Tiers a folder whole, and opens it by its name.
async fn tiered(folder: &Folder) -> (TestStore, RemoteLog) {
    let store = TestStore::default();
    let report = upload_all(&store, folder).await.unwrap();
    assert!(report.warnings.is_empty(), "{report:?}");
    let name = folder.open().await.partition().to_string();
    let log = stack(&store).log(&name).await.unwrap();
    (store, log)
}

fn end_of(batches: &[Batch]) -> i64 {
    batches.last().unwrap().next_offset()
}

#[tokio::test(start_paused = true)]
async fn every_offset_reads_as_kafkas_consumer_read_it() {
    for name in PARTITIONS {
        let folder = Folder::of_kafka(name);
        let (_, log) = tiered(&folder).await;
        let all = streamed(&log, 0).await;
        assert_eq!(all, stored_batches(folder.path()), "{name}");
        assert_eq!(
            consume(&all),
            expected(name, Isolation::Uncommitted),
            "{name}"
        );
        for from in 0..=end_of(&all) {
            let rest = from_offset(&all, from);
            assert_eq!(streamed(&log, from).await, rest, "{name} from {from}");
            assert_eq!(paged(&log, from, 1000).await, rest, "{name} from {from}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn every_offset_reads_as_kafkas_committed_consumer_read_it() {
    for name in PARTITIONS {
        let folder = Folder::of_kafka(name);
        let (_, log) = tiered(&folder).await;
        let all = committed(&log, 0).await;
        assert_eq!(
            consume(&all),
            expected(name, Isolation::Committed),
            "{name}"
        );
        for from in 0..=end_of(&stored_batches(folder.path())) {
            assert_eq!(
                committed(&log, from).await,
                from_offset(&all, from),
                "{name} from {from}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn pages_with_their_aborts_give_what_kafkas_committed_consumer_read() {
    let (_, log) = tiered(&Folder::of_kafka(TRANSACTIONS)).await;
    let records = expected(TRANSACTIONS, Isolation::Committed);
    let stable = log.last_stable_offset().await.unwrap();
    for from in 0..stable {
        let page = log.read(from, 500).await.unwrap();
        let wanted = from..page.next_offset.min(stable);
        let aborted = log.aborted_transactions(wanted.clone()).await.unwrap();
        assert!(aborted.complete, "{wanted:?}");

        let mut batches = page.batches;
        batches.retain(|batch| {
            !aborted.transactions.iter().any(|abort| {
                let offsets = abort.first_offset..abort.last_offset;
                abort.producer_id == batch.producer_id() && offsets.contains(&batch.base_offset())
            })
        });
        let mut read = consume(&batches);
        let mut right = records.clone();
        read.retain(|record| wanted.contains(&record.offset));
        right.retain(|record| wanted.contains(&record.offset));
        assert_eq!(read, right, "{wanted:?}");
    }
    assert!(
        !log.aborted_transactions(0..stable + 1)
            .await
            .unwrap()
            .complete
    );
}

/// Checks each timestamp in the log, and its neighbours, against a linear search. As in Kafka,
/// transaction markers count.
async fn assert_finds_timestamps(log: &RemoteLog, all: &[Batch], what: &str) {
    let records: Vec<_> = all
        .iter()
        .flat_map(|batch| batch.records().unwrap())
        .collect();
    let mut times: Vec<_> = records
        .iter()
        .flat_map(|r| [r.timestamp, r.timestamp + 1])
        .collect();
    times.push(0);
    times.sort_unstable();
    times.dedup();
    for time in times {
        let first = records.iter().find(|record| record.timestamp >= time);
        let found = log.offset_for_timestamp(time).await.unwrap();
        assert_eq!(found, first.map(|record| record.offset), "{what} at {time}");
    }
}

#[tokio::test(start_paused = true)]
async fn every_timestamp_is_found_where_a_linear_search_finds_it() {
    for name in PARTITIONS {
        let folder = Folder::of_kafka(name);
        let (_, log) = tiered(&folder).await;
        assert_finds_timestamps(&log, &stored_batches(folder.path()), name).await;
    }
}

/// The id of each producer in a snapshot that has a transaction open, and where that began.
fn open_transactions(snapshot: &[u8]) -> Vec<(i64, i64)> {
    let entries = snapshot[10..].chunks(46);
    let mut open: Vec<_> = entries
        .map(|entry| ((&entry[..8]).get_i64(), (&entry[38..]).get_i64()))
        .collect();
    open.retain(|(_, first_offset)| *first_offset >= 0);
    open.sort_unstable();
    open
}

#[tokio::test(start_paused = true)]
async fn what_is_rebuilt_from_batches_agrees_with_the_brokers_files() {
    let mut aborts = 0;
    for name in PARTITIONS {
        let brokers = Folder::of_kafka(name);
        let bare = Folder::of_kafka(name);
        bare.remove_all("index");
        bare.remove_all(".snapshot");
        let (store, log) = tiered(&bare).await;
        let bucket = store.bucket();
        for segment in log.segments().await.unwrap() {
            let base = segment.start_offset();
            let end = segment.end_offset() + 1;
            let theirs = |base, extension| fs::read(brokers.file(base, extension)).ok();

            let ours = bucket
                .fetch_index(&segment, IndexType::Transaction)
                .await
                .ok();
            aborts += ours.iter().count();
            assert_eq!(ours, theirs(base, "txnindex").map(Bytes::from), "{segment}");

            let ours = bucket
                .fetch_index(&segment, IndexType::ProducerSnapshot)
                .await
                .unwrap();
            let snapshot = theirs(end, "snapshot").unwrap();
            assert_eq!(
                open_transactions(&ours),
                open_transactions(&snapshot),
                "{segment}"
            );

            // The broker indexed at a shorter interval, so only the closing entries compare.
            let newest = |index: &[u8]| (&index[index.len() - 12..]).get_i64();
            let ours = bucket
                .fetch_index(&segment, IndexType::Timestamp)
                .await
                .unwrap();
            assert_eq!(
                newest(&ours),
                newest(&theirs(base, "timeindex").unwrap()),
                "{segment}"
            );
            assert_eq!(newest(&ours), segment.max_timestamp(), "{segment}");
        }
    }
    assert_eq!(
        aborts,
        files(&kafka_logs().join(TRANSACTIONS), ".txnindex").len()
    );
}

#[tokio::test(start_paused = true)]
async fn the_buckets_history_is_the_brokers() {
    let (_, log) = tiered(&Folder::of_kafka("epochs-0")).await;
    assert_eq!(
        log.view().await.unwrap().history.entries(),
        [(0, 0), (2, 15), (6, 30), (8, 54)]
    );
}

/// Makes an offset index and a time index from the broker's own.
type Spoil = fn(Vec<u8>, Vec<u8>) -> (Vec<u8>, Vec<u8>);

/// Changes the last four bytes of each entry: a position, or a time index's offset.
fn shifted(mut index: Vec<u8>, entry_size: usize, change: fn(i32) -> i32) -> Vec<u8> {
    for entry in index.chunks_mut(entry_size) {
        let field = entry.last_chunk_mut::<4>().unwrap();
        *field = change(i32::from_be_bytes(*field)).to_be_bytes();
    }
    index
}

const SPOILED: [(&str, Spoil); 6] = [
    ("the broker's", |offsets, times| (offsets, times)),
    ("padded", |offsets, times| {
        (
            [offsets, vec![0; 800]].concat(),
            [times, vec![0; 1200]].concat(),
        )
    }),
    ("garbage", |_, _| {
        (
            b"\0\0\0\x01\0\0\0 is no index".to_vec(),
            b"and this is none either!".to_vec(),
        )
    }),
    ("misaligned", |offsets, times| {
        (
            shifted(offsets, 8, |at| at + 3),
            shifted(times, 12, |at| at + 3),
        )
    }),
    ("out of range", |offsets, times| {
        (
            shifted(offsets, 8, |_| i32::MAX),
            shifted(times, 12, |_| i32::MAX),
        )
    }),
    ("too far on", |offsets, _| {
        let last_position = offsets.last_chunk::<4>().copied().unwrap_or_default();
        let ancient = [&1_i64.to_be_bytes()[..], &5_i32.to_be_bytes()[..]].concat();
        ([[0; 4], last_position].concat(), ancient)
    }),
];

#[tokio::test(start_paused = true)]
async fn bad_indexes_in_the_bucket_change_no_result() {
    for name in ["compacted_keys-0", "epochs-0", TRANSACTIONS] {
        let folder = Folder::of_kafka(name);
        let (store, log) = tiered(&folder).await;
        let all = stored_batches(folder.path());
        let visible = committed(&log, 0).await;
        for (how, spoil) in SPOILED {
            for segment in log.segments().await.unwrap() {
                let file = |extension| folder.file(segment.start_offset(), extension);
                let read = |extension| fs::read(file(extension)).unwrap();
                let (offsets, times) = spoil(read("index"), read("timeindex"));
                let mut data = LogSegmentData::new(file("log"))
                    .with_index(IndexType::Offset, offsets)
                    .with_index(IndexType::Timestamp, times)
                    .with_index(IndexType::ProducerSnapshot, "no snapshot")
                    .with_index(IndexType::LeaderEpoch, "no history");
                if file("txnindex").exists() {
                    data = data.with_index_file(IndexType::Transaction, file("txnindex"));
                }
                store
                    .bucket()
                    .copy_log_segment_data(&segment, &data)
                    .await
                    .unwrap();
            }

            let log = open_uncached(&store, log.partition()).await;
            let what = format!("{name}, {how}");
            assert_eq!(committed(&log, 0).await, visible, "{what}");
            assert_finds_timestamps(&log, &all, &what).await;
            // Backwards, so that no read can go on from where another stopped.
            for from in (0..end_of(&all)).rev() {
                let page = log.read(from, 1).await.unwrap();
                assert_eq!(
                    page.batches,
                    from_offset(&all, from)[..1],
                    "{what} from {from}"
                );
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_local_log_reads_kafkas_folders_from_every_offset() {
    for name in PARTITIONS {
        let path = kafka_logs().join(name);
        let log = LocalLog::open(&path).await.unwrap();
        let all = stored_batches(&path);
        assert_eq!(paged(&log, 0, 1000).await, all, "{name}");
        for from in (0..end_of(&all)).rev() {
            let page = log.read(from, 1).await.unwrap();
            assert_eq!(
                page.batches,
                from_offset(&all, from)[..1],
                "{name} from {from}"
            );
        }
    }
}
