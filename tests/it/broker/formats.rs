//! Logs in a record format of the host's.

use std::process::Command;
use std::sync::Arc;

use futures::TryStreamExt;
use segue::format::{Batch, Entry, RecordFormat};
use segue::log::{LogSource, RemoteLog, TieredLog, Tiering};
use segue::replication::{FolderSink, ReadBuffer, Replicator, StartAt, State};
use segue::{Result, Segue};

use super::*;
use crate::log::fixtures::{ONE_EPOCH, timestamp};
use crate::log::harness::{FORKED, from_offset, open, paged, streamed};
use crate::support::assert_fails;
use crate::support::formats::{Framed, HEADER, SWITCH, framed};
use crate::support::memory_log::MemoryLog;
use crate::support::segments::{LOG, delete_object, key, keys, put_object};

fn entries(offsets: Range<i64>, epochs: Epochs<'_>) -> Vec<Batch> {
    batches(offsets, epochs).iter().map(framed).collect()
}

fn bytes(header: &[u8], entries: &[Batch]) -> Vec<u8> {
    [header, &joined(entries)].concat()
}

fn framed_stack(store: &TestStore) -> Segue {
    stack(store).format(&Framed)
}

async fn log(store: &TestStore) -> RemoteLog {
    framed_stack(store).log_by_id(partition()).await.unwrap()
}

/// Uploads as a new process would.
async fn give(
    tiering: Tiering,
    bytes: &[u8],
    offsets: Range<i64>,
    epochs: Epochs<'_>,
) -> Result<()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let offsets = offsets.start..=offsets.end - 1;
    let history = history(epochs);
    tiering
        .upload_segment(&file, offsets, &history)
        .await
        .map(drop)
}

async fn tier(store: &TestStore, borders: &[i64], epochs: Epochs<'_>) {
    for pair in borders.windows(2) {
        let bytes = bytes(HEADER, &entries(pair[0]..pair[1], epochs));
        let tiering = Tiering::new(&log(store).await);
        give(tiering, &bytes, pair[0]..pair[1], epochs)
            .await
            .unwrap();
    }
}

#[test]
fn the_suites_of_the_tiered_log_the_buffer_and_the_replicator_pass_in_another_format() {
    let suites = ["log::tiered::", "buffer::", "replication::"];
    // A Kafka folder takes only Kafka's batches, and only those have an epoch, and records to decode.
    let skipped = [
        "replication::folder::",
        "replication::takeover::",
        "own_the_records",
        "of_the_wrong_epoch",
    ];
    let run = Command::new(std::env::current_exe().unwrap())
        .env(SWITCH, "1")
        .args(suites)
        .args(skipped.iter().flat_map(|name| ["--skip", name]))
        .output()
        .unwrap();
    let printed = String::from_utf8(run.stdout).unwrap();
    assert!(run.status.success(), "{printed}");
    assert!(
        suites
            .iter()
            .all(|suite| printed.contains(&format!("test {suite}")))
    );
}

#[tokio::test(start_paused = true)]
async fn entries_are_read_by_offset_and_time_along_the_live_branch_with_its_epochs() {
    let store = TestStore::default();
    tier(&store, &[0, 100, 200], ONE_EPOCH).await;
    tier(&store, &[150, 4000], FORKED).await;
    let log = log(&store).await;
    let live = entries(0..4000, FORKED);

    for from in [0, 1, 99, 100, 149, 150, 3333] {
        let read = paged(&log, from, 300).await;
        assert_eq!(read, from_offset(&live, from));
        assert!(
            read.iter()
                .all(|b| b.epoch() == i32::from(b.base_offset() >= 150))
        );
        let found = log.offset_for_timestamp(timestamp(from)).await.unwrap();
        assert_eq!(found, Some(from / 5 * 5));
    }
    assert_eq!(
        log.offset_for_timestamp(timestamp(4000)).await.unwrap(),
        None
    );
    let committed: Vec<_> = log.committed_batches(0).try_collect().await.unwrap();
    assert_eq!(committed, live);
    assert_fails(
        live[0].records(),
        ErrorKind::Unsupported,
        "not in Kafka's format",
    );
    assert_fails(live[0].assigned(5, 1), ErrorKind::InvalidInput, "magic 2");
}

#[tokio::test(start_paused = true)]
async fn a_read_in_the_middle_of_a_segment_goes_by_the_index() {
    let store = TestStore::default();
    tier(&store, &[0, 4000], ONE_EPOCH).await;
    let spy = crate::log::harness::Spy::on(store.bucket());
    let log = spy.log(&store).await.format(&Framed);

    assert_eq!(
        log.read(3900, 1).await.unwrap().batches,
        entries(3900..3905, ONE_EPOCH)
    );

    let size = log.segments().await.unwrap()[0].size();
    let starts = Vec::from_iter(spy.fetches().iter().map(|fetch| fetch.start));
    assert!(
        matches!(starts[..], [start] if start > size / 10 * 8),
        "{starts:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn replicas_may_differ_in_headers_and_borders_but_not_in_entries() {
    let store = TestStore::default();
    tier(&store, &[0, 100], ONE_EPOCH).await;
    let before = keys(&store.objects()).await;
    let replica = async |entries: Vec<Batch>, offsets: Range<i64>| {
        let tiering = Tiering::new(&log(&store).await);
        let bytes = bytes(b"2\n", &entries);
        give(tiering.compacted(true), &bytes, offsets, ONE_EPOCH).await
    };

    for offsets in [0..100, 20..60] {
        let same = entries(offsets.clone(), ONE_EPOCH);
        replica(same.clone(), offsets.clone()).await.unwrap();
        let others = replica(entries(offsets.clone(), &[(7, 0)]), offsets.clone()).await;
        assert_fails(others, ErrorKind::Conflict, "other records");
        let fewer = replica(same[1..].to_vec(), offsets).await;
        assert_fails(fewer, ErrorKind::Conflict, "other records");
    }
    assert_eq!(keys(&store.objects()).await, before);
    replica(entries(60..150, ONE_EPOCH), 60..150).await.unwrap();
    assert_eq!(
        streamed(&log(&store).await, 0).await,
        entries(0..150, ONE_EPOCH)
    );
}

#[tokio::test(start_paused = true)]
async fn offsets_with_no_entry_are_refused_unless_the_host_expects_them() {
    let store = TestStore::default();
    let all = entries(0..20, ONE_EPOCH);
    let sparse = [all[0].clone(), all[3].clone()];
    for lacking in [&all[1..], &all[..3], &sparse] {
        let tiering = Tiering::new(&log(&store).await);
        let refused = give(tiering, &bytes(HEADER, lacking), 0..20, ONE_EPOCH).await;
        assert_fails(refused, ErrorKind::InvalidInput, "say that it is compacted");
    }
    let tiering = Tiering::new(&log(&store).await).compacted(true);
    give(tiering, &bytes(HEADER, &sparse), 0..30, ONE_EPOCH)
        .await
        .unwrap();
    tier(&store, &[30, 35], ONE_EPOCH).await;
    let expected = [&sparse[..], &entries(30..35, ONE_EPOCH)].concat();
    assert_eq!(paged(&log(&store).await, 0, 1).await, expected);
}

#[tokio::test(start_paused = true)]
async fn damage_is_found_with_or_without_the_format_and_repaired() {
    let store = TestStore::default();
    tier(&store, &[0, 100, 200], ONE_EPOCH).await;
    let verify = async |segue: Segue| segue.verify(&partition(), |_, _| {}).await.unwrap();
    let sound = verify(framed_stack(&store)).await;
    assert_eq!(
        (sound.problems.len(), sound.batches, sound.records),
        (0, 40, 200)
    );
    assert!(verify(stack(&store)).await.problems.is_empty());

    let good = bytes(HEADER, &entries(0..100, ONE_EPOCH));
    let mut bad = good.clone();
    bad[200] ^= 1;
    let first = log(&store).await.segments().await.unwrap().remove(0);
    put_object(&store.objects(), &key(&first, LOG), bad.clone()).await;
    for segue in [framed_stack(&store), stack(&store)] {
        assert_eq!(verify(segue).await.holes, Vec::from_iter(Some(0..100)));
    }
    let repair = async |bytes: &[u8]| {
        give(
            Tiering::new(&log(&store).await).repair(true),
            bytes,
            0..100,
            ONE_EPOCH,
        )
        .await
    };
    assert_fails(repair(&bad).await, ErrorKind::Corrupt, "its CRC is wrong");
    repair(&good).await.unwrap();
    assert_eq!(
        streamed(&log(&store).await, 0).await,
        entries(0..200, ONE_EPOCH)
    );
}

/// It describes the entry at offset 10, or a header, as it is told to.
struct Liar(
    &'static str,
    fn(Entry) -> Result<Option<Entry>>,
    Option<usize>,
);

impl RecordFormat for Liar {
    fn name(&self) -> &str {
        self.0
    }

    fn first_entry(&self, _: &[u8]) -> Result<Option<usize>> {
        Ok(self.2)
    }

    fn entry(&self, bytes: &[u8]) -> Result<Option<Entry>> {
        match Framed.entry(bytes)? {
            Some(entry) if bytes[4..12] == 10_i64.to_be_bytes() => self.1(entry),
            entry => Ok(entry),
        }
    }
}

#[tokio::test(start_paused = true)]
#[allow(clippy::reversed_empty_ranges)]
async fn a_format_that_lies_gives_corrupt_at_upload_and_at_read() {
    const FIRST: Option<usize> = Some(HEADER.len());
    const SIZE: usize = 48;
    static LIARS: [Liar; 14] = [
        Liar("framed", |_| Ok(Some(Entry::new(0, 10..=14))), FIRST),
        Liar("framed", |_| Ok(Some(Entry::new(1 << 20, 10..=14))), FIRST),
        Liar(
            "framed",
            |_| Ok(Some(Entry::new(usize::MAX, 10..=14))),
            FIRST,
        ),
        Liar("framed", |_| Ok(Some(Entry::new(SIZE, 5..=14))), FIRST),
        Liar("framed", |_| Ok(Some(Entry::new(SIZE, 14..=10))), FIRST),
        Liar("framed", |_| Ok(Some(Entry::new(SIZE, 16..=17))), FIRST),
        Liar("framed", |_| Ok(Some(Entry::new(SIZE, 10..=100))), FIRST),
        Liar(
            "framed",
            |_| Ok(Some(Entry::new(SIZE, i64::MIN..=i64::MAX))),
            FIRST,
        ),
        Liar(
            "framed",
            |_| Ok(Some(Entry::new(SIZE, i64::MAX..=i64::MAX))),
            FIRST,
        ),
        Liar("framed", |entry| Ok(Some(entry.epoch(3))), FIRST),
        Liar("framed", |_| Ok(None), FIRST),
        Liar(
            "framed",
            |_| Err(Error::new(ErrorKind::Unavailable, "later")),
            FIRST,
        ),
        Liar("framed", |entry| Ok(Some(entry)), None),
        Liar("framed", |entry| Ok(Some(entry)), Some(usize::MAX)),
    ];
    let store = TestStore::default();
    let all = entries(0..100, ONE_EPOCH);
    assert_eq!(all[2].size(), SIZE);
    tier(&store, &[0, 100], ONE_EPOCH).await;
    for (number, liar) in LIARS.iter().enumerate() {
        let lied_to = log(&store).await.format(liar);
        let empty = TestStore::default();
        let read = lied_to.batches(0).try_collect::<Vec<_>>().await;
        assert_eq!(read.unwrap_err().kind(), ErrorKind::Corrupt, "{number}");
        let tiering = Tiering::new(&log(&empty).await.format(liar));
        let upload = give(tiering, &bytes(HEADER, &all), 0..100, ONE_EPOCH).await;
        assert_eq!(upload.unwrap_err().kind(), ErrorKind::Corrupt, "{number}");
        assert!(keys(&empty.objects()).await.is_empty());
    }
    for liar in &LIARS[..3] {
        assert_fails(
            Batch::split(liar, joined(&all).into()),
            ErrorKind::Corrupt,
            "position",
        );
    }
}

/// Each line is an offset, and then anything.
struct Lines;

impl RecordFormat for Lines {
    fn name(&self) -> &str {
        "lines"
    }

    fn entry(&self, bytes: &[u8]) -> Result<Option<Entry>> {
        let end = bytes.iter().position(|byte| *byte == b'\n');
        Ok(end.map(|end| {
            Entry::new(
                end + 1,
                i64::from(bytes[0] - b'0')..=i64::from(bytes[0] - b'0'),
            )
        }))
    }
}

#[tokio::test(start_paused = true)]
async fn an_entry_whose_end_must_be_searched_for_may_span_many_pieces() {
    let lines = [3, 3 << 20, 0, 128 << 10, 70_000, 1];
    let lines = (0..)
        .zip(lines)
        .map(|(n, length)| format!("{n}{}\n", " ".repeat(length)));
    let store = TestStore::default();
    let lines = Vec::from_iter(lines);
    let log = open(&store).await.format(&Lines);
    give(
        Tiering::new(&log),
        lines.concat().as_bytes(),
        0..6,
        ONE_EPOCH,
    )
    .await
    .unwrap();

    for from in 0..6 {
        let read = paged(&log, from as i64, 1).await;
        assert!(read.iter().map(|entry| entry.bytes()).eq(&lines[from..]));
    }
}

#[tokio::test(start_paused = true)]
async fn a_log_is_neither_read_nor_continued_in_another_format() {
    let framed_store = TestStore::default();
    let kafka_store = TestStore::default();
    tier(&framed_store, &[0, 5], ONE_EPOCH).await;
    let kafka = |offsets| joined(&batches(offsets, ONE_EPOCH));
    give(
        Tiering::new(&open(&kafka_store).await),
        &kafka(0..5),
        0..5,
        ONE_EPOCH,
    )
    .await
    .unwrap();
    let lines = b"5\n6\n7\n8\n9\n".to_vec();

    for (log, next, words) in [
        (
            open(&framed_store).await,
            kafka(5..10),
            "\"framed\", and the log was opened with Kafka's",
        ),
        (
            open(&framed_store).await.format(&Lines),
            lines.clone(),
            "opened with the format \"lines\"",
        ),
        (
            open(&kafka_store).await.format(&Lines),
            lines,
            "it is in Kafka's format",
        ),
    ] {
        assert_fails(log.read(0, 1).await, ErrorKind::Unsupported, words);
        let added = give(Tiering::new(&log), &next, 5..10, ONE_EPOCH).await;
        assert_fails(added, ErrorKind::Conflict, words);
    }
    let folder = tempfile::tempdir().unwrap();
    let source = log(&framed_store).await;
    let replicator =
        Replicator::builder(ReadBuffer::new(Arc::new(source)), State::in_memory(), "a");
    let replicator = replicator.start_at(StartAt::Earliest).open().await.unwrap();
    let sent = replicator
        .run(&FolderSink::new(folder.path().join("orders-0")))
        .await;
    assert_fails(sent, ErrorKind::Unsupported, "it is a Kafka folder");
}

#[tokio::test(start_paused = true)]
async fn opaque_segments_are_read_through_a_format_and_continued_in_it() {
    let store = TestStore::default();
    let (tiers, orders) = broker(&store, true, ONE_EPOCH);
    let old = ClosedSegment::bytes(bytes(HEADER, &entries(0..100, ONE_EPOCH)), 0..=99);
    // As one of segue's, this index would lead into the middle of an entry.
    let index = [10_i32, 77].map(i32::to_be_bytes).concat();
    orders
        .segment_closed(old.opaque(timestamp(99), index))
        .unwrap();
    until_deletable(&orders, 100).await;
    tiers.stop().await;

    tier(&store, &[0, 100, 200], ONE_EPOCH).await;

    let log = log(&store).await;
    let names = log.segments().await.unwrap();
    assert!(names.iter().map(|s| s.format()).eq([None, Some("framed")]));
    assert_eq!(paged(&log, 50, 200).await, entries(50..200, ONE_EPOCH));
    assert_eq!(
        log.offset_for_timestamp(timestamp(50)).await.unwrap(),
        Some(50)
    );
    let fetched = log
        .fetch(0, |_| HEADER.len() as u64)
        .await
        .unwrap()
        .unwrap();
    let bytes = fetched.bytes.into_bytes().await.unwrap();
    assert_eq!(bytes, joined(&entries(0..100, ONE_EPOCH)));

    delete_object(&store.objects(), &key(&names[0], LOG)).await;
    tier(&store, &[0, 100], ONE_EPOCH).await;
    assert_eq!(
        streamed(&self::log(&store).await, 0).await,
        entries(0..200, ONE_EPOCH)
    );
}

#[tokio::test(start_paused = true)]
async fn a_buffer_holds_small_entries_in_little_more_than_their_bytes() {
    for page_bytes in [1, 1000, 1 << 20] {
        let hot = MemoryLog::new();
        let store = TestStore::default();
        for offset in 0..3000 {
            let batch = segue::format::BatchBuilder::new(offset, 1);
            hot.push(framed(
                &batch
                    .record(timestamp(offset), None, Some(&[7; 172]))
                    .build()
                    .unwrap(),
            ));
        }
        let cold = framed_stack(&store)
            .log_by_id(hot.partition().clone())
            .await
            .unwrap();
        let buffer = ReadBuffer::new(Arc::new(TieredLog::new(hot.clone(), cold).unwrap()));
        buffer.set_capacity(1 << 20);
        for page_bytes in [page_bytes, 777] {
            let mut position = segue::format::Position::at(0);
            let mut read = Vec::new();
            while position.offset < 3000 {
                let delivery = buffer.read(position, page_bytes).await.unwrap();
                read.extend(delivery.batches);
                position = delivery.next;
            }
            assert!(
                read == hot.batches() && read.iter().all(|b| (b.size(), b.epoch()) == (200, 1))
            );
        }
        assert_eq!(buffer.coverage(), Some(0..3000));
        assert!(
            buffer.size() <= 3000 * 220,
            "{} in pages of {page_bytes}",
            buffer.size()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_search_by_time_reads_no_data_of_a_format_that_has_no_times() {
    let store = TestStore::default();
    let log = open(&store).await.format(&Lines);
    give(Tiering::new(&log), b"0\n1\n", 0..2, ONE_EPOCH)
        .await
        .unwrap();
    assert_eq!(log.offset_for_timestamp(5).await.unwrap(), None);
    assert!(store.gets(LOG).is_empty());
}
