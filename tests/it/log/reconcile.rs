//! Tiering never loses, splices or brings back a record, whatever a broker has done to its folder.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use segue::format::{Batch, BatchBuilder};
use segue::log::{LocalLog, Retention, Tiering, UploadReport};
use segue::storage::IndexType;
use segue::{ErrorKind, RemoteStorageManager, Result, Segue};
use tokio::time::sleep;

use super::fixtures::Entry::{Abort, Commit, Data};
use super::fixtures::{
    Epochs, Folder, ONE_EPOCH, batch, batches, joined, offsets, stored_batches, timestamp, written,
};
use super::harness::{
    FORKED, LATENCY, committed, extent, history, open, paged, put, spans, stack, streamed,
    until_error, upload, upload_all,
};
use crate::support::segments::{
    INDEXES, LOG, MANIFEST, get_object, key, keys, listed, partition, put_object, segment_keys,
};
use crate::support::store::{Fault, Operation, TestStore};
use crate::support::{assert_fails, ms, timed};

pub async fn upload_with(
    store: &TestStore,
    folder: &Folder,
    set: impl FnOnce(Tiering) -> Tiering,
) -> Result<UploadReport> {
    set(Tiering::new(&open(store).await))
        .upload(&folder.open().await)
        .await
}

pub async fn assert_sound(store: &TestStore) {
    let found = stack(store).verify(&partition(), |_, _| {}).await.unwrap();
    assert!(
        found.problems.is_empty() && found.orphans.is_empty(),
        "{found:?}"
    );
}

#[track_caller]
pub fn assert_warns(report: &UploadReport, words: &str) {
    assert!(
        report.warnings.concat().contains(words),
        "no {words:?} in {:?}",
        report.warnings
    );
}

/// A batch of one record with this value.
pub fn record(offset: i64, value: &str) -> Batch {
    let builder =
        BatchBuilder::new(offset, 0).record(timestamp(offset), None, Some(value.as_bytes()));
    builder.build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn an_epoch_checkpoint_that_begins_late_is_not_the_log_start() {
    const EPOCHS: Epochs<'static> = &[(0, 0), (2, 40)];
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 20, 40, 60, 60], EPOCHS);
    folder.set_epochs(&[(2, 40)]);

    assert_warns(
        &upload(&store, &folder).await.unwrap(),
        "begins at offset 40",
    );

    assert_eq!(
        streamed(&open(&store).await, 0).await,
        batches(0..60, EPOCHS)
    );
    let local = LocalLog::open(folder.path()).await.unwrap();
    assert_eq!(paged(&local, 0, 500).await, batches(0..60, EPOCHS));
}

#[tokio::test(start_paused = true)]
async fn other_records_at_tiered_offsets_are_a_conflict_that_changes_nothing() {
    let store = TestStore::default();
    let folder_of = |borders: &[i64], changed: i64| {
        let folder = Folder::orders(&[], ONE_EPOCH);
        for pair in borders.windows(2) {
            let value = |offset| record(offset, if offset == changed { "new" } else { "old" });
            folder.append(pair[0], &Vec::from_iter((pair[0]..pair[1]).map(value)));
        }
        folder
    };
    upload(&store, &folder_of(&[0, 10, 20, 20], -1))
        .await
        .unwrap();
    let before = keys(&store.objects()).await;

    // The same borders and sizes; other borders; and the difference in the active segment.
    for borders in [&[0, 10, 20, 30, 30][..], &[0, 25, 25], &[0, 10, 18]] {
        let outcome = upload(&store, &folder_of(borders, 13)).await;
        assert_fails(outcome, ErrorKind::Conflict, "other records at offset 13");
    }
    let again = folder_of(&[10, 20], 13);
    let epochs = history(ONE_EPOCH);
    let tiering = Tiering::new(&open(&store).await);
    let outcome = tiering
        .upload_segment(again.file(10, "log"), 10..=19, &epochs)
        .await;
    assert_fails(outcome, ErrorKind::Conflict, "offset 13");
    assert_eq!(keys(&store.objects()).await, before);

    let report = upload(&store, &folder_of(&[0, 7, 20, 20], -1))
        .await
        .unwrap();
    assert_eq!((report.uploaded.len(), report.already_tiered), (0, 2));
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_began_again_at_a_lower_epoch_is_a_conflict() {
    let store = TestStore::default();
    upload(&store, &Folder::orders(&[50, 100, 100], &[(3, 50)]))
        .await
        .unwrap();
    let outcome = upload(&store, &Folder::orders(&[100, 150, 150], &[(0, 100)])).await;
    assert_fails(outcome, ErrorKind::Conflict, "share none");
}

#[tokio::test(start_paused = true)]
async fn records_whose_marker_or_tombstone_was_cleaned_before_it_was_tiered_do_not_come_back() {
    let keyed = |offset, value| {
        BatchBuilder::new(offset, 0)
            .record(0, Some(b"k"), value)
            .build()
            .unwrap()
    };
    let aborted = BatchBuilder::new(1, 0)
        .transactional(7)
        .record(0, None, None)
        .build()
        .unwrap();
    // Whether the cleaner merged the files or not; and whether the second upload was interrupted.
    for (merged, interrupted) in [(true, false), (false, false), (false, true)] {
        let store = TestStore::default();
        let folder = Folder::orders(&[], ONE_EPOCH);
        folder.append(
            0,
            &[record(0, "kept"), aborted.clone(), keyed(2, Some(b"v"))],
        );
        folder.append(
            3,
            &[
                BatchBuilder::abort(3, 0, 7, 0).unwrap(),
                keyed(4, None),
                record(5, "kept"),
            ],
        );
        upload(&store, &folder).await.unwrap();

        folder.append(6, &[]);
        folder.rewrite(0, &joined(&[record(0, "kept")]));
        folder.remove_segment(3);
        folder.append(if merged { 0 } else { 3 }, &[record(5, "kept")]);
        if interrupted {
            store.inject(Fault::Denied, usize::MAX, |r| {
                r.operation == Operation::Delete
            });
            upload(&store, &folder).await.unwrap_err();
            assert_eq!(offsets(&committed(&open(&store).await, 0).await), [0, 5]);
            store.heal();
        }
        let report = upload(&store, &folder).await.unwrap();

        assert_eq!(spans(&report.replaced), [(0, 3)]);
        assert_eq!(offsets(&committed(&open(&store).await, 0).await), [0, 5]);
    }
}

#[tokio::test(start_paused = true)]
async fn what_was_tiered_whole_is_kept_when_the_broker_compacts_it() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 20, 40], ONE_EPOCH);
    upload(&store, &folder).await.unwrap();
    folder.rewrite(0, &joined(&[batch(15..20, 0)]));
    folder.append(40, &[]);

    let report = upload(&store, &folder).await.unwrap();

    assert_eq!(
        (spans(&report.uploaded), report.replaced.len()),
        (vec![(20, 40)], 0)
    );
    assert_eq!(
        streamed(&open(&store).await, 0).await,
        batches(0..40, ONE_EPOCH)
    );
}

#[tokio::test(start_paused = true)]
async fn a_missing_file_is_not_taken_for_compaction_at_the_cost_of_tiered_records() {
    let store = TestStore::default();
    upload(&store, &Folder::orders(&[0, 20, 40, 40], ONE_EPOCH))
        .await
        .unwrap();
    let folder = Folder::orders(&[0, 20, 40, 60, 80, 80], ONE_EPOCH);
    folder.remove_segment(20);
    assert_warns(
        &upload_with(&store, &folder, |t| t.dry_run(true))
            .await
            .unwrap(),
        "missing",
    );
    folder.remove_segment(40);
    assert_fails(
        upload(&store, &folder).await,
        ErrorKind::Missing,
        "00020.log is missing",
    );

    // Its index shows that it is missing, whatever the operator says.
    fs::write(folder.file(20, "index"), []).unwrap();
    let outcome = upload_with(&store, &folder, |t| t.compacted(true)).await;
    assert_fails(outcome, ErrorKind::Missing, "00020.log is missing");
    let (read, error) = until_error(&open(&store).await, 0).await;
    assert_eq!(
        (read, error.offsets()),
        (batches(0..40, ONE_EPOCH), Some(40..60))
    );
}

#[tokio::test(start_paused = true)]
async fn deleted_records_move_the_start_even_inside_a_batch() {
    for (tiered_before, keep) in [(true, false), (false, false), (true, true)] {
        let store = TestStore::default();
        let folder = Folder::orders(&[0, 20, 40], ONE_EPOCH);
        if tiered_before {
            upload(&store, &folder).await.unwrap();
        }
        folder.append(40, &[]);
        folder.remove_segment(0);
        folder.delete_records(32);
        folder.set_epochs(&[(0, 32)]);

        upload_with(&store, &folder, |t| {
            if keep { t.follow_deletes(false) } else { t }
        })
        .await
        .unwrap();

        let log = open(&store).await;
        let start = if keep { 0 } else { 32 };
        assert_eq!(extent(&log).await, start..40);
        assert_eq!(log.view().await.unwrap().deleted_below, start);
        assert_eq!(log.offset_for_timestamp(0).await.unwrap(), Some(start));
        assert_sound(&store).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_followers_log_start_cuts_the_bucket_only_if_retention_cannot_have_moved_it() {
    for (brokers, row, start) in [(1, 30, 30), (2, 30, 0), (0, 30, 0), (2, 32, 32)] {
        let store = TestStore::default();
        let folder = Folder::orders(&[0, 20, 40, 40], ONE_EPOCH);
        upload(&store, &folder).await.unwrap();
        fs::write(folder.path().with_file_name("meta.properties"), "").unwrap();
        let metadata = folder.path().with_file_name("__cluster_metadata-0");
        fs::create_dir(&metadata).unwrap();
        let register =
            |id: u8| BatchBuilder::new(id.into(), 0).record(0, None, Some(&[1, 0, 3, 0, 0, 0, id]));
        let records = Vec::from_iter((0..brokers).map(|id| register(id).build().unwrap()));
        fs::write(metadata.join(format!("{:020}.log", 0)), joined(&records)).unwrap();
        folder.delete_records(row);

        assert_warns(
            &upload(&store, &folder).await.unwrap(),
            &format!("offset {row}"),
        );
        assert_eq!(
            extent(&open(&store).await).await,
            start..40,
            "{brokers} brokers"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_partition_that_retention_emptied_is_tiered_as_an_empty_log() {
    let store = TestStore::default();
    let folder = Folder::orders(&[500, 500], &[(3, 500)]);
    assert!(upload(&store, &folder).await.unwrap().warnings.is_empty());
    let log = stack(&store).log("orders-0").await.unwrap();
    assert_eq!(extent(&log).await, 500..500);
    assert_eq!(log.view().await.unwrap().history.entries(), [(3, 500)]);

    upload(&store, &Folder::orders(&[500, 520, 520], &[(4, 500)]))
        .await
        .unwrap();
    assert_eq!(
        streamed(&open(&store).await, 500).await,
        batches(500..520, &[(4, 500)])
    );
}

#[tokio::test(start_paused = true)]
async fn offsets_that_the_broker_gave_up_first_are_named_and_reads_after_them_work() {
    let store = TestStore::default();
    upload(&store, &Folder::orders(&[0, 10, 10], ONE_EPOCH))
        .await
        .unwrap();

    let outcome = upload(&store, &Folder::orders(&[30, 50, 50], &[(0, 30)])).await;

    assert_fails(outcome, ErrorKind::Missing, "offsets 10 to 29");
    let log = open(&store).await;
    assert_eq!(until_error(&log, 0).await.1.offsets(), Some(10..30));
    assert_eq!(committed(&log, 30).await, batches(30..50, ONE_EPOCH));
    assert_eq!(
        log.offset_for_timestamp(timestamp(5)).await.unwrap(),
        Some(5)
    );
    for offset in [20, 30, 42] {
        assert_fails(
            log.offset_for_timestamp(timestamp(offset)).await,
            ErrorKind::Missing,
            "10 to 29",
        );
    }
    log.accept_hole(10..30).await.unwrap();
    for (offset, found) in [(20, 30), (30, 30), (42, 42)] {
        assert_eq!(
            log.offset_for_timestamp(timestamp(offset)).await.unwrap(),
            Some(found)
        );
    }

    // Another replica still has them.
    upload(&store, &Folder::orders(&[0, 15, 45, 45], ONE_EPOCH))
        .await
        .unwrap();
    assert_eq!(
        streamed(&open(&store).await, 0).await,
        batches(0..50, ONE_EPOCH)
    );
}

#[tokio::test(start_paused = true)]
async fn nothing_is_tiered_before_a_broker_has_checkpointed_the_high_watermark() {
    for checkpoint in ["", "0\n0\n", "0\n1\nother 0 99\n"] {
        let store = TestStore::default();
        let folder = Folder::orders(&[0, 5, 20, 25], ONE_EPOCH);
        let beside = |name| folder.path().with_file_name(name);
        fs::write(beside("replication-offset-checkpoint"), checkpoint).unwrap();
        fs::write(beside("meta.properties"), "").unwrap();
        let outcome = upload_all(&store, &folder).await;
        assert_fails(outcome, ErrorKind::NotReady, "no high watermark");
        assert_eq!(keys(&store.objects()).await, [""; 0]);
        // So a follower of the folder is told why it waits.
        let tiering = Tiering::new(&open(&store).await);
        assert!(tiering.has_news(&folder.open().await).await.unwrap());

        // Outside a log directory, no broker will ever add the row.
        fs::remove_file(beside("meta.properties")).unwrap();
        let report = upload(&store, &folder).await.unwrap();
        assert_eq!(spans(&report.uploaded), [(0, 5), (5, 20)]);
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_tiered_from_the_high_watermark_on() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 5, 20, 25], ONE_EPOCH);
    folder.set_high_watermark(12);
    let report = upload(&store, &folder).await.unwrap();
    assert_eq!(
        (spans(&report.uploaded), report.uncommitted_from),
        (vec![(0, 5)], Some(5))
    );
    assert_eq!(
        spans(&upload_all(&store, &folder).await.unwrap().uploaded),
        [(5, 10)]
    );

    folder.set_high_watermark(20);
    let report = upload(&store, &folder).await.unwrap();
    assert_eq!(
        (spans(&report.uploaded), spans(&report.replaced)),
        (vec![(5, 20)], vec![(5, 10)])
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_folder_that_rolls_while_it_is_listed_loses_no_segment() {
    let folder = Arc::new(Folder::orders(&Vec::from_iter(0..=300), ONE_EPOCH));
    let store = TestStore::default();
    let opened = folder.open().await;
    let tiering = Tiering::new(&open(&store).await);
    let own = folder.clone();
    let broker = std::thread::spawn(move || {
        (300..1500).for_each(|offset| own.append(offset, &[batch(offset..offset + 1, 0)]));
    });
    while !broker.is_finished() {
        match tiering.clone().dry_run(true).upload(&opened).await {
            Ok(report) => assert!(
                spans(&report.uploaded)
                    .iter()
                    .all(|(start, end)| *end == start + 1)
            ),
            Err(error) => assert_eq!(error.kind(), ErrorKind::NotReady, "{error}"),
        }
    }
    assert_eq!(tiering.upload(&opened).await.unwrap().uploaded.len(), 1499);
}

#[tokio::test(start_paused = true)]
async fn only_the_bytes_that_were_checked_get_a_manifest() {
    const PART: usize = 8 << 20;
    // A swap leaves the open file as it was; a write in place does not.
    for swapped in [true, false] {
        let store = TestStore::default();
        let folder = Folder::orders(&[], ONE_EPOCH);
        let original = [record(0, &"x".repeat(PART)), record(1, "last")];
        folder.append(0, &original);
        folder.append(2, &[]);
        let path = folder.file(0, "log");
        let once = AtomicBool::new(true);
        let mut other = joined(&original);
        other[PART + 10] ^= 1;
        store.set_rule(move |request| {
            if request.operation == Operation::BeginUpload && once.swap(false, SeqCst) {
                if swapped {
                    fs::remove_file(&path).unwrap();
                }
                fs::write(&path, &other).unwrap();
            }
            Fault::None
        });

        let outcome = upload(&store, &folder).await;

        assert_eq!(outcome.is_ok(), swapped);
        let log = open(&store).await;
        assert_eq!(log.segments().await.unwrap().len(), usize::from(swapped));
        assert!(!swapped || streamed(&log, 0).await == original);
    }
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_races_retention_brings_nothing_back() {
    let borders = Vec::from_iter((0..=200).step_by(10).chain([200]));
    let folder = Folder::orders(&borders, ONE_EPOCH);
    for delay in 0..12 {
        let store = TestStore::default().with_pages(12);
        upload(&store, &folder).await.unwrap();
        let store = store.with_first_byte(LATENCY);
        let log = open(&store).await;
        let tiering = Tiering::new(&open(&store).await);
        let late = async {
            sleep(delay * LATENCY).await;
            upload(&store, &folder).await.unwrap()
        };
        let (deleted, report) =
            tokio::join!(log.apply_retention(Retention::BelowOffset(100)), late);

        assert_eq!(
            (deleted.unwrap().len(), report.uploaded.len()),
            (10, 0),
            "after {delay}"
        );
        let again = tiering
            .upload_segment(folder.file(0, "log"), 0..=9, &history(ONE_EPOCH))
            .await;
        assert_fails(again, ErrorKind::BelowStart, "starts at offset 100");
        put(&store, 50..60, ONE_EPOCH).await;
        assert_eq!(extent(&open(&store).await).await, 100..200);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn overlapping_uploads_to_a_folder_store_do_not_harm_each_other() {
    let dir = tempfile::tempdir().unwrap();
    let folder = Folder::orders(&[], ONE_EPOCH);
    folder.append(0, &[record(0, &"x".repeat(9 << 20))]);
    folder.append(1, &[]);
    let store = dir.path().to_str().unwrap();
    let opened = folder.open().await;
    let upload = async |rate| {
        let options = segue::storage::StoreOptions::default().upload_rate(rate);
        let bucket = segue::storage::Bucket::open(store, &options).await?;
        let log = Segue::new(bucket, &Default::default())?
            .log_by_id(partition())
            .await?;
        Tiering::new(&log).upload(&opened).await
    };
    let staged = async {
        let objects = dir
            .path()
            .join(format!("orders-{}/0", partition().topic_id()));
        while fs::read_dir(&objects).map_or(0, Iterator::count) == 0 {
            sleep(ms(1)).await;
        }
        tokio::try_join!(upload(0), upload(0)).unwrap();
    };
    tokio::select! {
        slowest = upload(1000) => panic!("{slowest:?}"),
        () = staged => {}
    }
    // Each has made a copy of its own, and the next upload removes one.
    upload(0).await.unwrap();
    let found = Segue::open(store)
        .await
        .unwrap()
        .verify(&partition(), |_, _| {})
        .await
        .unwrap();
    assert!(found.problems.is_empty() && found.records == 1, "{found:?}");
}

#[tokio::test(start_paused = true)]
async fn a_fork_is_known_though_nothing_was_tiered_after_it() {
    let store = TestStore::default();
    upload(&store, &Folder::orders(&[0, 200, 200], ONE_EPOCH))
        .await
        .unwrap();
    let report = upload(&store, &Folder::orders(&[0, 170], FORKED))
        .await
        .unwrap();
    assert_warns(&report, "offsets 150 to 199 is a dead branch");
    assert_eq!(
        streamed(&open(&store).await, 0).await,
        batches(0..150, ONE_EPOCH)
    );
}

/// A bucket that a leader of epoch 1 wrote, and the folder of the next leader, who never followed it.
async fn unclean_election(borders: &[i64]) -> (TestStore, Folder) {
    let store = TestStore::default();
    let deposed = Folder::orders(&[0, 50, 120, 120], &[(0, 0), (1, 50)]);
    upload(&store, &deposed).await.unwrap();
    (store, Folder::orders(borders, &[(0, 0), (2, 100)]))
}

#[tokio::test(start_paused = true)]
async fn a_fork_is_placed_by_batches_beyond_a_high_watermark_that_lags() {
    for borders in [&[0, 110][..], &[0, 50, 110], &[0, 30, 50, 100, 110]] {
        let (store, folder) = unclean_election(borders).await;
        folder.set_high_watermark(40);
        let report = upload(&store, &folder).await.unwrap();
        assert_warns(&report, "offsets 50 to 119 is a dead branch");
        let log = open(&store).await;
        assert_eq!(streamed(&log, 0).await, batches(0..50, ONE_EPOCH));

        folder.set_high_watermark(110);
        upload_all(&store, &folder).await.unwrap();
        let log = open(&store).await;
        assert_eq!(streamed(&log, 0).await, stored_batches(folder.path()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_file_is_not_taken_for_compaction_when_a_fork_is_placed() {
    for borders in [&[0, 50, 100, 110][..], &[0, 50, 130, 130], &[0, 50, 110]] {
        let (store, folder) = unclean_election(borders).await;
        let mut bytes = fs::read(folder.file(50, "log")).unwrap();
        bytes[30] ^= 1;
        folder.rewrite(50, &bytes);
        let before = keys(&store.objects()).await;
        let outcome = upload(&store, &folder).await;
        assert_fails(outcome, ErrorKind::Corrupt, "where the log has forked");
        assert_eq!(keys(&store.objects()).await, before);
    }
}

#[tokio::test(start_paused = true)]
async fn replicas_that_disagree_on_an_epoch_within_a_gap_are_one_timeline() {
    const TRUE: Epochs<'static> = &[(0, 0), (1, 20), (2, 25)];
    let cleaned = |epochs: Epochs<'_>| {
        let folder = Folder::orders(&[], epochs);
        folder.append(0, &[batches(0..20, TRUE), batches(30..45, TRUE)].concat());
        folder.append(45, &[]);
        folder
    };
    let folders = [
        Folder::orders(&[0, 20, 30, 45, 45], TRUE),
        cleaned(TRUE),
        cleaned(&[(0, 0), (2, 30)]),
    ];
    for order in [[0, 1, 2], [0, 2, 1], [1, 2, 0], [2, 1, 0], [2, 0, 1]] {
        let store = TestStore::default();
        upload(&store, &folders[order[0]]).await.unwrap();
        let before = keys(&store.objects()).await;
        for later in &order[1..] {
            let report = upload(&store, &folders[*later]).await.unwrap();
            assert!(
                !report.warnings.concat().contains("fork"),
                "{order:?}: {report:?}"
            );
        }
        assert_eq!(keys(&store.objects()).await, before, "{order:?}");

        let grown = &folders[order[2]];
        let copy = Folder::new("orders-0");
        let mut expected = stored_batches(folders[order[0]].path());
        super::fixtures::copy_folder(grown.path(), copy.path());
        copy.append(45, &batches(45..50, TRUE));
        expected.extend(batches(45..50, TRUE));
        upload_all(&store, &copy).await.unwrap();
        assert_eq!(
            streamed(&open(&store).await, 0).await,
            expected,
            "{order:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_followers_last_stable_offsets_are_not_believed() {
    let folder = written(
        &[
            &[Data(1), Data(2), Abort(2)],
            &[Data(3), Commit(3), Abort(1)],
        ],
        ONE_EPOCH,
    );
    let entry = |stable: i64| {
        [
            &[0, 0][..],
            [2_i64, 1, 2, stable].map(i64::to_be_bytes).as_flattened(),
        ]
        .concat()
    };
    for stable in [3, 6] {
        fs::write(folder.file(0, "txnindex"), entry(stable)).unwrap();
        let store = TestStore::default();
        let first = upload_with(&store, &folder, |t| t.broker_id(1))
            .await
            .unwrap()
            .uploaded
            .remove(0);
        assert_eq!(
            offsets(&committed(&open(&store).await, 0).await),
            [2, 3, 4, 5]
        );

        // As a broker tiers it: with that index as it is.
        let index = store
            .bucket()
            .fetch_index(&first, IndexType::Transaction)
            .await
            .unwrap();
        let all = get_object(&store.objects(), &key(&first, INDEXES)).await;
        let changed = [&all[..all.len() - index.len()], &entry(stable)].concat();
        put_object(&store.objects(), &key(&first, INDEXES), changed).await;
        assert_eq!(
            offsets(&committed(&open(&store).await, 0).await),
            [2, 3, 4, 5]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn odd_timestamps_hold_up_neither_retention_nor_a_read_by_time() {
    const YEAR_2100: i64 = 4_102_444_800_000;
    let mut unstated = record(1, "no greatest timestamp").bytes().to_vec();
    unstated[35..43].fill(0xff);
    let crc = crc_fast::crc32_iscsi(&unstated[21..]);
    unstated[17..21].copy_from_slice(&crc.to_be_bytes());
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 1], ONE_EPOCH);
    folder.append_bytes(1, &unstated);
    folder.append(
        2,
        &[BatchBuilder::new(2, 0)
            .record(YEAR_2100, None, None)
            .build()
            .unwrap()],
    );
    let tiered = upload_all(&store, &folder).await.unwrap().uploaded[2].event_timestamp();
    let log = open(&store).await;

    assert_eq!(
        log.offset_for_timestamp(timestamp(1)).await.unwrap(),
        Some(1)
    );
    for (time, expired) in [(tiered, 2), (tiered + 1, 3)] {
        assert_eq!(
            log.expired_segments(Retention::OlderThan(time))
                .await
                .unwrap()
                .len(),
            expired
        );
    }
}

async fn stored_bytes(store: &TestStore) -> usize {
    let mut bytes = 0;
    for key in keys(&store.objects()).await {
        bytes += get_object(&store.objects(), &key).await.len();
    }
    bytes
}

#[tokio::test(start_paused = true)]
async fn neither_short_lived_producers_nor_a_growing_segment_double_the_store() {
    let store = TestStore::default();
    let folder = Folder::orders(&[], ONE_EPOCH);
    for first in (0..20_000).step_by(200) {
        let transaction = |id: i64| {
            let data =
                BatchBuilder::new(2 * id, 0)
                    .transactional(id)
                    .record(id * 60_000, None, None);
            [
                data.build().unwrap(),
                BatchBuilder::commit(2 * id + 1, 0, id, id * 60_000).unwrap(),
            ]
        };
        folder.append(
            2 * first,
            &Vec::from_iter((first..first + 200).flat_map(transaction)),
        );
    }
    upload_all(&store, &folder).await.unwrap();
    assert!(stored_bytes(&store).await < 2 * joined(&stored_batches(folder.path())).len());

    let store = TestStore::default();
    let folder = Folder::orders(&[], ONE_EPOCH);
    for end in (100..=2000).step_by(100) {
        folder.append(0, &batches(end - 100..end, ONE_EPOCH));
        upload_all(&store, &folder).await.unwrap();
    }
    assert_eq!(segment_keys(&store.objects()).await.len(), 3);
    assert!(stored_bytes(&store).await < 2 * joined(&batches(0..2000, ONE_EPOCH)).len());
}

#[tokio::test(start_paused = true)]
async fn a_file_that_ends_short_of_its_offsets_must_be_said_to_be_compacted() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 80], ONE_EPOCH);
    let tiering = Tiering::new(&open(&store).await);
    let file = folder.file(0, "log");
    let epochs = history(ONE_EPOCH);
    assert_fails(
        tiering.upload_segment(&file, 0..=99, &epochs).await,
        ErrorKind::InvalidInput,
        "offset 80",
    );
    assert_eq!(keys(&store.objects()).await, [""; 0]);
    tiering
        .compacted(true)
        .upload_segment(&file, 0..=99, &epochs)
        .await
        .unwrap();
    assert_eq!(extent(&open(&store).await).await, 0..100);
}

#[tokio::test(start_paused = true)]
async fn segments_go_up_and_are_deleted_side_by_side_and_appear_in_order() {
    let trip = ms(100);
    let store = TestStore::default().with_pages(1000).with_first_byte(trip);
    let folder = Folder::orders(&Vec::from_iter((0..=100).chain([100])), ONE_EPOCH);

    let (report, took) = timed(upload(&store, &folder)).await;
    assert_eq!(report.unwrap().uploaded.len(), 100);
    assert!(took < 150 * trip, "{took:?}");
    let puts = store
        .requests()
        .into_iter()
        .filter(|r| r.operation == Operation::Put);
    let manifests = Vec::from_iter(puts.filter(|put| put.key.ends_with(MANIFEST)));
    assert!(manifests.is_sorted_by(|a, b| a.key < b.key && a.at + trip <= b.at));

    let logs = store.pulled(LOG);
    assert_eq!(upload(&store, &folder).await.unwrap().already_tiered, 100);
    assert_eq!(store.pulled(LOG), logs);

    let retain = async {
        open(&store)
            .await
            .apply_retention(Retention::BelowOffset(100))
            .await
    };
    let (deleted, took) = timed(retain).await;
    assert_eq!(deleted.unwrap().len(), 100);
    assert!(took < 120 * trip, "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn a_folder_has_news_only_when_a_segment_has_closed_and_is_committed() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 20, 25], ONE_EPOCH);
    let tiering = Tiering::new(&open(&store).await);
    let opened = folder.open().await;
    folder.set_high_watermark(25);
    tiering.clone().dry_run(true).upload(&opened).await.unwrap();
    assert!(tiering.has_news(&opened).await.unwrap());
    tiering.upload(&opened).await.unwrap();
    let requests = store.requests().len();

    folder.append(20, &batches(25..40, ONE_EPOCH));
    folder.set_high_watermark(30);
    assert!(!tiering.has_news(&opened).await.unwrap());
    folder.append(40, &[]);
    folder.set_high_watermark(40);
    assert!(tiering.has_news(&opened).await.unwrap());
    assert_eq!(store.requests().len(), requests);
}

#[tokio::test(start_paused = true)]
async fn a_topic_that_began_again_at_a_higher_epoch_does_not_kill_the_tiered_log() {
    let store = TestStore::default();
    upload(&store, &Folder::orders(&[0, 100, 100], ONE_EPOCH))
        .await
        .unwrap();
    let outcome = upload(&store, &Folder::orders(&[0, 10, 10], &[(4, 0)])).await;
    assert_fails(outcome, ErrorKind::Conflict, "share none");
    assert_eq!(extent(&open(&store).await).await, 0..100);
}

#[tokio::test(start_paused = true)]
async fn a_dead_branch_with_no_live_segment_beside_it_goes_by_its_own_age() {
    let store = TestStore::default();
    put(&store, 0..100, ONE_EPOCH).await;
    let log = open(&store).await;
    log.set_history(history(&[(0, 0), (1, 0)]));
    let expired = async |time| {
        log.expired_segments(Retention::OlderThan(time))
            .await
            .unwrap()
    };
    assert_eq!(
        (expired(0).await.len(), expired(i64::MAX).await.len()),
        (0, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_log_start_from_another_log_deletes_nothing() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 20, 40, 40], ONE_EPOCH);
    upload(&store, &folder).await.unwrap();
    folder.delete_records(1000);
    assert_warns(&upload(&store, &folder).await.unwrap(), "is ignored");

    let other = Folder::orders(&[], ONE_EPOCH);
    other.append(0, &Vec::from_iter((0..30).map(|at| record(at, "other"))));
    other.append(30, &[]);
    other.delete_records(30);
    assert_fails(
        upload(&store, &other).await,
        ErrorKind::Conflict,
        "other records",
    );
    assert_eq!(extent(&open(&store).await).await, 0..40);
}

#[tokio::test(start_paused = true)]
async fn uploads_retention_and_verification_can_be_spawned() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 20, 40], ONE_EPOCH);
    let segue = stack(&store);
    let opened = folder.open().await;
    let file = folder.file(20, "log");
    let all = async move {
        let log = segue.log_by_id(partition()).await?;
        let tiering = Tiering::new(&log);
        tiering.upload(&opened).await?;
        tiering.has_news(&opened).await?;
        tiering
            .upload_segment(file, 20..=39, &history(ONE_EPOCH))
            .await?;
        log.apply_retention(Retention::BelowOffset(20)).await?;
        listed(segue.bucket(), &partition()).await?;
        segue.verify(&partition(), |_, _| {}).await
    };
    assert!(
        tokio::spawn(all)
            .await
            .unwrap()
            .unwrap()
            .problems
            .is_empty()
    );
}

#[tokio::test(start_paused = true)]
async fn the_checkpointed_start_of_a_topic_that_kafka_tiers_cuts_no_archive() {
    // Kafka gives such a topic a row for its retention too. That is at a file's base, or below the first.
    for row in [20, 40, 60] {
        let store = TestStore::default();
        let folder = Folder::orders(&[0, 20, 40, 60, 80, 80], ONE_EPOCH);
        upload(&store, &folder).await.unwrap();
        folder.remove_segment(0);
        folder.remove_segment(20);
        folder.delete_records(row);

        upload(&store, &folder).await.unwrap();

        assert_eq!(extent(&open(&store).await).await, 0..80, "{row}");
    }
}
