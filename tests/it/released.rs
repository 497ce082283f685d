//! A bucket, a state and a replica as each release wrote them, which every later one must read.
//!
//! The files in `tests/fixtures/released` are never regenerated. If a test here fails, users' data
//! would be unreadable: change the code. A release that changes a format adds a folder of its own.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use segue::format::{Batch, Position, Record};
use segue::log::{PartitionFolder, Tiering};
use segue::plugin::Plugin;
use segue::replication::PolicyScope::{Broker, GlobalTopic, Namespace, Topic};
use segue::replication::StartAt::{Earliest, Latest};
use segue::replication::{FolderSink, ReadBuffer, Replicator, State};
use segue::storage::StoreOptions;
use segue::{ErrorKind, Segue};
use tempfile::TempDir;

use crate::log::fixtures::{Epochs, Folder, batches, copy_folder, files, joined, stored_batches};
use crate::log::harness::streamed;
use crate::support::assert_fails;
use crate::support::formats::{Framed, framed};
use crate::support::segments::{partition, segment_of};

const EPOCHS_OF_0_2: Epochs<'static> = &[(0, 0), (3, 40)];

/// A copy of what a release wrote.
struct Released(TempDir);

impl Released {
    fn of(version: &str) -> Self {
        let files = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/fixtures/released")
            .join(version);
        let copy = TempDir::new().unwrap();
        copy_folder(&files, copy.path());
        Self(copy)
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).to_str().unwrap().to_owned()
    }

    async fn bucket(&self) -> Segue {
        Segue::open(&self.path("bucket")).await.unwrap()
    }

    async fn state(&self) -> State {
        let path = self.path("state");
        let options = StoreOptions::default();
        State::open(&path, &options).await.unwrap()
    }
}

fn records(batches: &[Batch]) -> Vec<Record> {
    let data = batches.iter().filter(|batch| !batch.is_control());
    data.flat_map(|batch| batch.records().unwrap()).collect()
}

#[tokio::test]
async fn the_records_and_epochs_of_0_1_are_read() {
    let released = Released::of("0.1");
    let log = released.bucket().await.log("epochs-0").await.unwrap();
    assert_eq!(
        log.partition().topic_id().to_string(),
        "kO56e_m7Tcmgn1dUaySWOg"
    );
    let view = log.view().await.unwrap();
    assert_eq!((view.start, view.high_watermark), (0, 54));
    assert_eq!(view.history.entries(), [(0, 0), (2, 15), (6, 30)]);

    let batches: Vec<Batch> = log.batches(0).try_collect().await.unwrap();
    let records = records(&batches);
    assert_eq!(records.len(), 54);
    for (offset, record) in (0_i64..).zip(&records) {
        assert_eq!(record.offset, offset);
        assert_eq!(record.key, Some(format!("key-{offset}").into()));
        assert_eq!(record.value, Some(format!("value-{offset}").into()));
    }
    let found = log.offset_for_timestamp(1_700_172_800_210).await.unwrap();
    assert_eq!(found, Some(21));
}

#[tokio::test]
async fn the_transactions_of_0_1_are_read() {
    let released = Released::of("0.1");
    let log = released.bucket().await.log("txn.orders-0").await.unwrap();
    let aborted = log.aborted_transactions(0..74).await.unwrap().transactions;
    let aborted = aborted
        .iter()
        .map(|one| (one.producer_id, one.first_offset, one.last_offset));
    let wanted = [
        (3036, 2, 9),
        (3036, 14, 21),
        (3035, 24, 31),
        (3035, 34, 41),
        (3036, 44, 51),
        (3033, 10, 52),
        (3036, 64, 71),
    ];
    assert_eq!(aborted.collect::<Vec<_>>(), wanted);
    assert_eq!(log.last_stable_offset().await.unwrap(), 60);

    let batches: Vec<Batch> = log.committed_batches(0).try_collect().await.unwrap();
    let offsets: Vec<i64> = records(&batches).iter().map(|one| one.offset).collect();
    let committed = [
        0, 1, 4, 5, 12, 13, 16, 17, 22, 23, 26, 27, 32, 33, 36, 37, 42, 43, 46, 47, 53, 54, 55, 56,
        57, 58,
    ];
    assert_eq!(offsets, committed);
}

#[tokio::test]
async fn the_bucket_of_0_1_verifies() {
    let released = Released::of("0.1");
    let segue = released.bucket().await;
    let partitions = segue.bucket().partitions(None).await.unwrap();
    assert_eq!(partitions.len(), 2);
    for partition in &partitions {
        let found = segue.verify(partition, |_, _| {}).await.unwrap();
        assert!(
            found.problems.is_empty() && found.orphans.is_empty(),
            "{found:?}"
        );
    }
}

#[tokio::test]
async fn the_policies_of_0_1_are_read() {
    let released = Released::of("0.1");
    let state = released.state().await;
    for (scope, start_at) in [
        (Broker, Latest),
        (Namespace("billing".into()), Earliest),
        (Topic("txn.orders".into()), Latest),
        (GlobalTopic("txn.orders".into()), Earliest),
    ] {
        assert_eq!(state.start_policy(&scope).await.unwrap(), Some(start_at));
    }
}

#[tokio::test]
async fn a_replica_of_0_1_goes_on_from_its_cursor() {
    let released = Released::of("0.1");
    let state = released.state().await;
    let [cursor] = state.cursors(None).await.unwrap().try_into().unwrap();
    assert_eq!(cursor.name, "standby");
    assert_eq!(cursor.id.to_string(), "oP-01UO1R4y-_nJ8B0HgVA");
    assert_eq!((cursor.position, cursor.origin), (Position::new(48, 6), 0));
    assert_eq!(cursor.history.entries(), [(0, 0), (2, 15), (6, 30)]);

    let log = released.bucket().await.log("epochs-0").await.unwrap();
    let source: Vec<Batch> = log.batches(0).try_collect().await.unwrap();
    let buffer = ReadBuffer::new(Arc::new(log));
    let replica = released.path("replica/epochs-0");
    let replicator = Replicator::builder(buffer, state, "standby").open().await;
    let sink = FolderSink::new(&replica);
    let progress = replicator.unwrap().run(&sink).await.unwrap();
    assert_eq!(
        (progress.batches, progress.saved),
        (2, Position::new(54, 6))
    );
    assert_eq!(
        joined(&stored_batches(Path::new(&replica))),
        joined(&source)
    );
}

#[tokio::test]
async fn a_replica_of_0_1_that_a_broker_has_appended_to_is_not_cut() {
    let released = Released::of("0.1");
    let replica = released.path("replica/epochs-0");
    let log = released.bucket().await.log("epochs-0").await;
    let file = Path::new(&replica).join("00000000000000000000.log");
    let taken_over = [
        std::fs::read(&file).unwrap(),
        joined(&batches(48..50, &[(6, 0)])),
    ]
    .concat();
    std::fs::write(&file, &taken_over).unwrap();

    let buffer = ReadBuffer::new(Arc::new(log.unwrap()));
    let replicator = Replicator::builder(buffer, released.state().await, "standby")
        .open()
        .await;
    let outcome = replicator.unwrap().run(&FolderSink::new(&replica)).await;

    assert_fails(outcome, ErrorKind::Conflict, "a broker that took it over");
    assert_eq!(std::fs::read(&file).unwrap(), taken_over);
}

#[tokio::test]
async fn a_bucket_and_a_replica_of_0_1_are_added_to_and_repaired() {
    let released = Released::of("0.1");
    let folder = Folder::new("epochs-0");
    let segue = released.bucket().await;
    let log = segue.log("epochs-0").await.unwrap();
    // The broker's folder, as it was when 0.1 tiered it and with one segment more.
    let id = log.partition().topic_id();
    let objects = files(
        Path::new(&released.path(&format!("bucket/epochs-{id}/0"))),
        ".log",
    );
    for (segment, object) in log.segments().await.unwrap().iter().zip(&objects) {
        std::fs::copy(object, folder.file(segment.start_offset(), "log")).unwrap();
    }
    let epochs = log.view().await.unwrap().history;
    folder.set_epochs(epochs.entries());
    folder.append(54, &batches(54..60, epochs.entries()));
    folder.append(60, &[]);
    let metadata = format!("version: 0\ntopic_id: {id}");
    std::fs::write(folder.path().join("partition.metadata"), metadata).unwrap();
    let source = PartitionFolder::open(folder.path()).await.unwrap();

    let before = segue.bucket().stats().bytes_downloaded;
    let report = Tiering::new(&log)
        .dry_run(true)
        .upload(&source)
        .await
        .unwrap();
    assert_eq!(
        (
            report.already_tiered,
            segue.bucket().stats().bytes_downloaded
        ),
        (6, before)
    );

    std::fs::remove_file(&objects[0]).unwrap();
    let report = Tiering::new(&log)
        .repair(true)
        .upload(&source)
        .await
        .unwrap();
    assert_eq!((report.uploaded.len(), report.replaced.len()), (2, 1));

    let segue = released.bucket().await;
    let found = segue.verify(log.partition(), |_, _| {}).await.unwrap();
    assert!(
        found.problems.is_empty() && found.orphans.is_empty(),
        "{found:?}"
    );
    let buffer = ReadBuffer::new(Arc::new(segue.log("epochs-0").await.unwrap()));
    let replicator = Replicator::builder(buffer, released.state().await, "standby");
    let replica = released.path("replica/epochs-0");
    replicator
        .open()
        .await
        .unwrap()
        .run(&FolderSink::new(&replica))
        .await
        .unwrap();
    assert_eq!(
        stored_batches(Path::new(&replica)),
        stored_batches(folder.path())
    );
}

#[tokio::test]
async fn the_partition_record_and_the_summary_of_0_2_are_read() {
    let released = Released::of("0.2");
    let segue = Segue::open(&released.path("summarised")).await.unwrap();
    let log = segue.log("orders-0").await.unwrap();
    let view = log.view().await.unwrap();
    assert_eq!(
        (view.start, view.deleted_below, view.high_watermark),
        (2, 2, 90)
    );
    assert_eq!(log.segments().await.unwrap().len(), 18);
    assert!(
        segue.bucket().stats().requests < 18,
        "the summary was not used"
    );
    assert_eq!(streamed(&log, 5).await, batches(5..90, EPOCHS_OF_0_2));
}

#[tokio::test]
async fn the_buckets_of_0_2_are_added_to_and_repaired() {
    for (name, end) in [("summarised", 90), ("compressed", 600)] {
        let released = Released::of("0.2");
        let open = async || Segue::open(&released.path(name)).await.unwrap();
        let log = open().await.log("orders-0").await.unwrap();
        let mut borders = Vec::from_iter(
            log.segments()
                .await
                .unwrap()
                .iter()
                .map(|s| s.start_offset()),
        );
        borders.extend([end, end + 10, end + 10]);
        let folder = Folder::orders(&borders, EPOCHS_OF_0_2);
        folder.set_topic_id(log.partition().topic_id());
        let objects = released.path(&format!("{name}/orders-{}/0", log.partition().topic_id()));
        std::fs::remove_file(files(Path::new(&objects), ".log").pop().unwrap()).unwrap();

        let report = Tiering::new(&log)
            .upload(&folder.open().await)
            .await
            .unwrap();

        assert_eq!((report.uploaded.len(), report.replaced.len()), (2, 1));
        let found = open()
            .await
            .verify(log.partition(), |_, _| {})
            .await
            .unwrap();
        assert!(
            found.problems.is_empty() && found.orphans.is_empty(),
            "{found:?}"
        );
        let log = open().await.log("orders-0").await.unwrap();
        assert_eq!(streamed(&log, 5).await, batches(5..end + 10, EPOCHS_OF_0_2));
    }
}

#[tokio::test]
async fn the_compressed_encrypted_and_opaque_segments_of_0_2_are_understood() {
    let released = Released::of("0.2");
    let open = async |name| Segue::open(&released.path(name)).await.unwrap();
    let compressed = open("compressed").await.log("orders-0").await.unwrap();
    assert_eq!(
        streamed(&compressed, 0).await,
        batches(0..600, EPOCHS_OF_0_2)
    );

    // No private key is kept here. The plugin's tests decrypt with a second implementation.
    let encrypted = open("encrypted").await.log("orders-0").await.unwrap();
    assert_eq!(encrypted.view().await.unwrap().high_watermark, 90);
    let error = encrypted.read(0, 1).await.unwrap_err().to_string();
    assert!(
        error.contains("\"lost\"") || !cfg!(feature = "encryption"),
        "{error}"
    );

    let opaque = open("opaque").await.log("orders-0").await.unwrap();
    let fetched = opaque.fetch(4, |index| index.len() as u64).await;
    let bytes = fetched.unwrap().unwrap().bytes.into_bytes().await;
    assert_eq!(bytes.unwrap(), "fghij");
}

#[tokio::test]
async fn the_namespaces_and_grouped_cursors_of_0_2_are_read() {
    let released = Released::of("0.2");
    let state = released.state().await.with_namespace("billing").unwrap();
    let policy = state.start_policy(&Topic("orders".into())).await;
    assert_eq!(policy.unwrap(), Some(Earliest));
    let cursors = state.cursors(None).await.unwrap();
    let offsets = Vec::from_iter(cursors.iter().map(|cursor| cursor.position.offset));
    assert_eq!(offsets, [20; 3]);
}

#[tokio::test]
async fn the_live_bytes_that_a_restore_of_0_2_noted_are_read() {
    use segue::storage::{IndexType::Transaction, LogSegmentData, RemoteStorageManager};

    let segue = crate::log::harness::stack(&Default::default());
    let segment = segment_of(&partition(), 0, 1000);
    let data = LogSegmentData::from_bytes(vec![1; 1000]).with_index(Transaction, vec![7; 68]);
    segue.copy_log_segment_data(&segment, &data).await.unwrap();
    let custom = Bytes::from_static(b"\x01\x64\x10\0\0\0\0\0\0\x01\0\0\0\0\0\0\0\0\x22");
    let restored = segment
        .to_builder()
        .custom_metadata(Some(custom))
        .build()
        .unwrap();
    let plugin = Plugin::start(segue).await;
    let bytes = plugin.fetch(&restored, 0, None).await.unwrap();
    assert_eq!(bytes.into_bytes().await.unwrap(), vec![1; 256]);
    assert_eq!(
        plugin.fetch_index(&restored, Transaction).await.unwrap(),
        vec![7; 34]
    );
}

#[tokio::test]
async fn the_marks_and_checksums_of_0_3_are_read() {
    let released = Released::of("0.3");
    let segue = Segue::open(&released.path("accepted")).await.unwrap();
    let log = segue.log("epochs-0").await.unwrap();
    let offsets = records(&streamed(&log, 9).await)
        .into_iter()
        .map(|r| r.offset);
    assert_eq!(
        Vec::from_iter(offsets),
        Vec::from_iter((9..21).chain(39..54))
    );
    let found = segue.verify(log.partition(), |_, _| {}).await.unwrap();
    assert!(
        found.problems.is_empty() && found.orphans.is_empty(),
        "{found:?}"
    );
    assert_eq!(found.accepted, Vec::from_iter(Some(21..39)));
}

#[tokio::test]
async fn a_hosts_record_format_of_0_3_is_read() {
    let released = Released::of("0.3");
    let segue = Segue::open(&released.path("framed")).await.unwrap();
    let log = segue.format(&Framed).log("orders-0").await.unwrap();
    let written = Vec::from_iter(batches(0..50, EPOCHS_OF_0_2).iter().map(framed));
    assert_eq!(streamed(&log, 0).await, written);
}

#[cfg(all(feature = "cli", unix))]
#[tokio::test]
async fn the_backup_of_0_3_restores_a_cluster_and_its_ancestor() {
    let lost_at = 1_798_720_117_212;
    let ends_at = 1_798_720_129_212;
    let released = Released::of("0.3");
    let segue = Segue::open(&released.path("backup")).await.unwrap();
    let all = segue::backup::Backup::all(segue.bucket()).await.unwrap();
    let [backup] = all.try_into().unwrap();
    assert_eq!(backup.cluster_id(), Some("OegQ9qHVUIOwjb7RHV5n8w"));
    let window = backup.status().await.unwrap().unwrap().window;
    assert_eq!(window, 1_798_720_089_000..=ends_at);
    assert!(backup.verify(&segue).await.unwrap().problems.is_empty());

    for (time, end) in [(lost_at, 55), (ends_at, 65)] {
        let node = TempDir::new().unwrap();
        crate::cli::restore::format_dir(node.path(), 1, Some(("bootstrap.checkpoint", 29)));
        let restore = segue::restore::Restore::new(&segue).log_dir(node.path());
        let restore = restore.read_only(true).until(time);
        let plan = Box::pin(restore.plan()).await.unwrap();
        Box::pin(plan.apply()).await.unwrap();

        let offsets = |name| {
            let all = records(&stored_batches(&node.path().join(name)));
            Vec::from_iter(all.iter().map(|record| record.offset))
        };
        let compacted = [
            2, 4, 7, 10, 12, 14, 16, 18, 19, 20, 22, 23, 24, 25, 26, 27, 28, 30, 31,
        ];
        assert_eq!(offsets("events-0"), Vec::from_iter(0..end));
        assert_eq!(
            offsets("users-0"),
            Vec::from_iter(compacted.into_iter().chain(35..end))
        );
    }
}
