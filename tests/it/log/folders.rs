//! Folders as brokers and people really leave them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use segue::ErrorKind;
use segue::log::{PartitionFolder, Tiering, UploadReport};
use tempfile::TempDir;

use super::fixtures::{
    CHECKPOINT, Folder, Isolation, ONE_EPOCH, PARTITIONS, batch, batches, consume, copy_folder,
    expected, files, joined, kafka_logs, stored_batches,
};
use super::harness::{committed, open, spans, stack, streamed, upload, upload_all};
use crate::support::assert_fails;
use crate::support::store::TestStore;

/// Each file with its bytes and when it was last written.
fn contents(dir: &Path) -> Vec<(PathBuf, Vec<u8>, SystemTime)> {
    let describe = |path: PathBuf| {
        let bytes = fs::read(&path).unwrap();
        let written = path.metadata().unwrap().modified().unwrap();
        (path, bytes, written)
    };
    files(dir, "").into_iter().map(describe).collect()
}

/// Tiers `path`, a copy of Kafka's partition `name`, and checks that it reads as the original does
/// and was not written to.
async fn assert_reads_as_kafkas(path: &Path, name: &str) -> UploadReport {
    let store = TestStore::default();
    let before = contents(path);
    let folder = PartitionFolder::open(path).await.unwrap();
    let log = stack(&store)
        .log_by_id(folder.partition().clone())
        .await
        .unwrap();
    let report = Tiering::new(&log)
        .include_active(true)
        .upload(&folder)
        .await
        .unwrap();
    assert!(contents(path) == before, "{name} was written to");

    let log = stack(&store)
        .log(&folder.partition().to_string())
        .await
        .unwrap();
    assert_eq!(
        streamed(&log, 0).await,
        stored_batches(&kafka_logs().join(name)),
        "{name}"
    );
    assert_eq!(
        consume(&committed(&log, 0).await),
        expected(name, Isolation::Committed),
        "{name}"
    );
    report
}

/// Does that for the partitions with gaps, epochs and transactions, and returns the warnings.
async fn assert_harmless(change: impl Fn(&Folder)) -> Vec<String> {
    let mut warnings = Vec::new();
    for name in ["compacted_keys-0", "epochs-0", "txn.orders-0"] {
        let folder = Folder::of_kafka(name);
        change(&folder);
        warnings.extend(assert_reads_as_kafkas(folder.path(), name).await.warnings);
    }
    warnings
}

fn edit(folder: &Folder, suffix: &str, change: impl Fn(Vec<u8>) -> Vec<u8>) {
    for path in files(folder.path(), suffix) {
        fs::write(&path, change(fs::read(&path).unwrap())).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn missing_indexes_change_nothing() {
    assert_harmless(|folder| folder.remove_all("index")).await;
}

#[tokio::test(start_paused = true)]
async fn empty_indexes_change_nothing() {
    assert_harmless(|folder| edit(folder, "index", |_| Vec::new())).await;
}

#[tokio::test(start_paused = true)]
async fn padded_indexes_change_nothing() {
    assert_harmless(|folder| edit(folder, "index", |index| [index, vec![0; 4080]].concat())).await;
}

#[tokio::test(start_paused = true)]
async fn garbage_indexes_and_snapshots_change_nothing() {
    let garbage =
        |bytes: Vec<u8>| -> Vec<u8> { bytes.iter().rev().map(|byte| byte ^ 0x5a).collect() };
    assert_harmless(|folder| {
        edit(folder, "index", garbage);
        edit(folder, ".snapshot", garbage);
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_folder_with_no_topic_id_gets_the_same_one_each_time() {
    assert_harmless(|folder| folder.remove_all("partition.metadata")).await;
    let one = Folder::new("orders-0");
    let other = Folder::new("orders-0");
    assert_eq!(one.open().await.partition(), other.open().await.partition());
}

#[tokio::test(start_paused = true)]
async fn a_missing_damaged_or_wrong_checkpoint_is_rebuilt_with_a_warning() {
    let changes: [fn(&Folder); 4] = [
        |folder| folder.remove_all(CHECKPOINT),
        |folder| edit(folder, CHECKPOINT, |_| Vec::new()),
        |folder| edit(folder, CHECKPOINT, |_| vec![0xff; 20]),
        |folder| folder.set_epochs(&[(0, 0), (9, 40)]),
    ];
    for change in changes {
        let warnings = assert_harmless(change).await;
        assert_eq!(
            warnings.iter().filter(|w| w.contains("rebuilt")).count(),
            3,
            "{warnings:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn text_files_with_crlf_and_a_byte_order_mark_are_read() {
    let windows = |bytes: Vec<u8>| {
        let text = String::from_utf8(bytes).unwrap().replace('\n', "\r\n");
        format!("\u{feff}{text}").into_bytes()
    };
    let warnings = assert_harmless(|folder| {
        edit(folder, CHECKPOINT, windows);
        edit(folder, "partition.metadata", windows);
    })
    .await;
    assert!(warnings.is_empty(), "{warnings:?}");
}

#[tokio::test(start_paused = true)]
async fn leftover_files_are_not_segments() {
    assert_harmless(|folder| {
        for extension in ["log.deleted", "log.cleaned", "log.swap", "index.deleted"] {
            fs::write(folder.file(0, extension), b"left over").unwrap();
        }
        fs::write(folder.file(3, "log.deleted"), joined(&[batch(3..4, 0)])).unwrap();
        fs::write(
            folder.file(999, "log.cleaned"),
            joined(&[batch(999..1000, 0)]),
        )
        .unwrap();
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_segment_that_is_being_swapped_in_is_not_taken_for_a_gap() {
    for base in [10, 0] {
        let store = TestStore::default();
        let folder = Folder::orders(&[0, 10, 20, 30, 30], ONE_EPOCH);
        let live = folder.file(base, "log");
        let swap = folder.file(base, "log.swap");
        fs::rename(&live, &swap).unwrap();
        assert_fails(
            upload(&store, &folder).await,
            ErrorKind::NotReady,
            "log.swap",
        );

        fs::rename(&swap, &live).unwrap();
        upload(&store, &folder).await.unwrap();
        assert_eq!(
            streamed(&open(&store).await, 0).await,
            batches(0..30, ONE_EPOCH)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn odd_names_and_paths_change_nothing() {
    for (path, topic, number) in [
        ("my-topic-2-7", "my-topic-2", 7),
        ("a.b_c-0/", "a.b_c", 0),
        ("données de test/café/_x-12", "_x", 12),
    ] {
        let folder = Folder::new(path);
        copy_folder(&kafka_logs().join("epochs-0"), folder.path());
        let partition = folder.open().await.partition().clone();
        assert_eq!((partition.topic(), partition.partition()), (topic, number));
        assert_reads_as_kafkas(folder.path(), "epochs-0").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_log_directory_gives_its_live_partitions() {
    let root = TempDir::new().unwrap();
    assert_fails(
        PartitionFolder::discover(root.path()).await,
        ErrorKind::InvalidInput,
        "no live partitions",
    );
    copy_folder(&kafka_logs(), root.path());
    let dead = [
        "old-0.1f2e-delete",
        "moved-0.1f2e-future",
        "lost-0.1f2e-stray",
        "__cluster_metadata-0",
        "lost+found",
    ];
    for name in dead {
        copy_folder(&kafka_logs().join("epochs-0"), &root.path().join(name));
    }

    let found = PartitionFolder::discover(root.path()).await.unwrap();
    let names: Vec<_> = found
        .iter()
        .map(|folder| folder.partition().to_string())
        .collect();
    assert_eq!(names, PARTITIONS);
    for (folder, name) in found.iter().zip(PARTITIONS) {
        assert_reads_as_kafkas(folder.path(), name).await;
    }
    assert_eq!(
        PartitionFolder::discover(found[0].path())
            .await
            .unwrap()
            .len(),
        1
    );
    assert_fails(
        PartitionFolder::open(root.path().join(dead[0])).await,
        ErrorKind::InvalidInput,
        "not live",
    );
}

#[tokio::test(start_paused = true)]
async fn a_torn_or_zero_filled_tail_is_left_out_with_a_warning() {
    let next = joined(&[batch(20..25, 0)]);
    for zeros in [0, 4096] {
        // Within the offset, after the length, after the magic, and within the records.
        for written in [5, 12, 17, 100] {
            let store = TestStore::default();
            let folder = Folder::orders(&[0, 10, 20], ONE_EPOCH);
            folder.append_bytes(10, &next[..written]);
            folder.append_bytes(10, &vec![0; zeros]);

            let report = upload_all(&store, &folder).await;
            let report = report.unwrap_or_else(|e| panic!("{written} bytes, {zeros} zeros: {e}"));
            assert_eq!(spans(&report.uploaded), [(0, 10), (10, 20)]);
            assert!(
                report
                    .warnings
                    .concat()
                    .contains("00000000000000000010.log"),
                "{report:?}"
            );
            assert_eq!(
                streamed(&open(&store).await, 0).await,
                batches(0..20, ONE_EPOCH)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn damage_that_is_no_torn_tail_is_refused_by_file_and_position() {
    let all = batches(10..25, ONE_EPOCH);
    let whole = joined(&all);
    let position = all[0].size();
    let mut flipped = whole.clone();
    flipped[position + 70] ^= 1;
    let (closed, active): (&[i64], &[i64]) = (&[0, 10, 25, 25], &[0, 10, 25]);
    let cut = &whole[..position + 70];

    for (borders, bytes) in [
        (closed, &flipped[..]),
        (closed, cut),
        (active, &flipped[..]),
    ] {
        let store = TestStore::default();
        let folder = Folder::orders(borders, ONE_EPOCH);
        folder.rewrite(10, bytes);
        let words = format!("00000000000000000010.log: position {position}");
        assert_fails(
            upload_all(&store, &folder).await,
            ErrorKind::Corrupt,
            &words,
        );
        let tiered = open(&store).await.segments().await.unwrap();
        assert_eq!(spans(&tiered), [(0, 10)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_epoch_does_not_become_the_buckets_newest() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 10, 20], ONE_EPOCH);
    let mut bytes = joined(&batches(0..10, ONE_EPOCH));
    // The CRC does not cover the epoch, and only the active segment shows that it never rose.
    bytes[batch(0..5, 0).size() + 15] = 64;
    folder.rewrite(0, &bytes);

    assert_fails(upload(&store, &folder).await, ErrorKind::Corrupt, ".log");
}
