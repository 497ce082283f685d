//! The front for hosts that do not run tokio.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use segue::blocking::{BlockingStorage, SegmentReader};
use segue::prefetch::{PrefetchMode, PrefetchOptions};
use segue::storage::{IndexType, LogSegmentData};
use segue::{Error, ErrorKind, Segue};

use super::fixtures::{ONE_EPOCH, batches};
use super::harness::put;
use crate::support::segments::{LOG, Layout, Segment, assert_content, log_file};
use crate::support::store::{Fault, TestStore};
use crate::support::{KIB, MIB, assert_fails};

fn storage_on(store: &TestStore, mode: PrefetchMode) -> BlockingStorage {
    let options = PrefetchOptions::default().mode(mode);
    BlockingStorage::build(async { Segue::new(store.bucket(), &options) }).unwrap()
}

fn copied(storage: &BlockingStorage, number: u32, size: u64) -> Segment {
    let segment = Layout::Kafka.segment(number, size);
    let file = log_file(&segment);
    let data = LogSegmentData::new(file.path()).with_index(IndexType::Offset, "an index");
    storage.copy_log_segment_data(&segment, &data).unwrap();
    segment
}

/// Reads to the end, checks each byte, and returns how many there were.
fn read_rest(mut reader: SegmentReader, segment: &Segment, start: u64) -> u64 {
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    assert_content(segment, start, &bytes);
    bytes.len() as u64
}

/// The body of a segment's first request has `first` as its fault, and later requests have `then`.
fn break_off(store: &TestStore, first: Fault, then: Fault) {
    store.set_rule(move |request| match &request.range {
        Some(range) if request.key.ends_with(LOG) && range.start == 0 => first,
        Some(_) if request.key.ends_with(LOG) => then,
        _ => Fault::None,
    });
}

/// Asserts that a reader gives only right bytes, and then this error for good.
fn assert_stays_failed(
    reader: &mut SegmentReader,
    segment: &Segment,
    kind: ErrorKind,
    repair: impl FnOnce(),
) {
    let mut bytes = Vec::new();
    let first = reader.read_to_end(&mut bytes).unwrap_err();
    assert_content(segment, 0, &bytes);
    repair();
    for error in [first, reader.read(&mut [0; 16]).unwrap_err()] {
        // `Read`'s callers would try that kind again for ever.
        assert_ne!(error.kind(), io::ErrorKind::Interrupted);
        assert_eq!(error.downcast::<Error>().unwrap().kind(), kind);
    }
}

#[test]
fn a_segment_is_copied_read_and_deleted() {
    let storage = storage_on(&TestStore::default(), PrefetchMode::Across);
    let segment = copied(&storage, 0, 100 * KIB);

    for (start, end, length) in [(0, None, 100 * KIB), (1000, Some(1999), 1000)] {
        let reader = storage
            .fetch_log_segment(&segment, None, start, end)
            .unwrap();
        assert_eq!(read_rest(reader, &segment, start), length);
    }
    assert_eq!(
        storage.fetch_index(&segment, IndexType::Offset).unwrap(),
        "an index"
    );
    assert_fails(
        storage.fetch_index(&segment, IndexType::Transaction),
        ErrorKind::NotFound,
        "transaction index",
    );

    storage.delete_log_segment_data(&segment).unwrap();
    assert_fails(
        storage.fetch_log_segment(&segment, None, 0, None),
        ErrorKind::NotFound,
        "",
    );
}

#[test]
fn many_threads_read_at_once() {
    let storage = storage_on(&TestStore::default(), PrefetchMode::Across);
    let log = [0, 1].map(|number| copied(&storage, number, MIB));
    std::thread::scope(|scope| {
        for thread in 0..6 {
            let storage = &storage;
            let log = &log;
            let start = thread * 1000;
            scope.spawn(move || {
                let reader = storage.fetch_log_segment(&log[0], Some(&log[1]), start, None);
                assert_eq!(read_rest(reader.unwrap(), &log[0], start), MIB - start);
            });
        }
    });
}

#[test]
fn a_log_is_read_by_offset() {
    let store = TestStore::default();
    let storage = storage_on(&store, PrefetchMode::Across);
    let page = storage.block_on(async {
        put(&store, 0..20, ONE_EPOCH).await;
        storage.segue().log("orders-0").await?.read(10, 1000).await
    });
    assert_eq!(page.unwrap().batches, batches(10..20, ONE_EPOCH));
}

#[test]
fn a_failed_read_never_looks_like_the_end() {
    let store = TestStore::default();
    let storage = storage_on(&store, PrefetchMode::Off);
    let segment = copied(&storage, 0, 100 * KIB);
    break_off(&store, Fault::CutBody(70_000), Fault::Denied);

    let mut reader = storage.fetch_log_segment(&segment, None, 0, None).unwrap();
    assert_stays_failed(&mut reader, &segment, ErrorKind::PermissionDenied, || {
        store.heal()
    });
}

#[test]
fn an_io_error_converts_to_the_error_that_it_wraps_or_else_to_io() {
    let own = Error::new(ErrorKind::Missing, "a hole").with_offsets(3..7);
    let back = Error::from(io::Error::from(own));
    assert_eq!(
        (back.kind(), back.offsets()),
        (ErrorKind::Missing, Some(3..7))
    );
    assert_eq!(back.to_string(), "a hole");

    // A missing local file must not read as a missing segment.
    let foreign = Error::from(io::Error::new(io::ErrorKind::NotFound, "no such file"));
    assert_eq!(foreign.kind(), ErrorKind::Io);
    assert!(foreign.to_string().contains("no such file"), "{foreign}");
}

#[test]
fn an_interrupt_fails_the_calls_and_reads_that_wait() {
    let store = TestStore::default();
    let flag = Arc::new(AtomicBool::new(false));
    let own = flag.clone();
    let storage = storage_on(&store, PrefetchMode::Off).with_interrupt(move || own.load(SeqCst));
    let segment = copied(&storage, 0, 100 * KIB);
    break_off(&store, Fault::SilentBody(70_000), Fault::NeverAnswer);
    let mut reader = storage.fetch_log_segment(&segment, None, 0, None).unwrap();

    flag.store(true, SeqCst);
    assert_fails(
        storage.fetch_log_segment(&segment, None, 80_000, None),
        ErrorKind::Interrupted,
        "interrupted",
    );
    assert_stays_failed(&mut reader, &segment, ErrorKind::Interrupted, || {
        flag.store(false, SeqCst);
        store.heal();
    });

    let reader = storage.fetch_log_segment(&segment, None, 0, None).unwrap();
    assert_eq!(read_rest(reader, &segment, 0), segment.size());
}

#[test]
fn a_reader_outlives_its_storage() {
    let storage = storage_on(&TestStore::default(), PrefetchMode::Across);
    let segment = copied(&storage, 0, 6 * MIB);
    let reader = storage.fetch_log_segment(&segment, None, 0, None).unwrap();
    let unread = storage
        .fetch_log_segment(&segment, None, 3 * MIB, None)
        .unwrap();

    drop(storage);

    assert_eq!(read_rest(reader, &segment, 0), segment.size());
    drop(unread);
}

#[test]
fn inside_a_runtime_calls_are_refused_and_a_drop_does_not_panic() {
    let store = TestStore::default();
    let storage = storage_on(&store, PrefetchMode::Across);
    let segment = copied(&storage, 0, KIB);

    let runtime = tokio::runtime::Builder::new_current_thread()
        .build()
        .unwrap();
    runtime.block_on(async move {
        let another = BlockingStorage::build(async { Segue::from_store(store.objects()) });
        assert_fails(another, ErrorKind::InvalidInput, "tokio runtime");
        let fetched = storage.fetch_log_segment(&segment, None, 0, None);
        assert_fails(fetched, ErrorKind::InvalidInput, "tokio runtime");
        drop(storage);
    });
}
