//! Tiering a folder again and again, as it grows, forks and loses its oldest segments.

use std::sync::Arc;

use parking_lot::Mutex;
use segue::log::{Retention, Tiering};
use segue::storage::IndexType;
use segue::{ErrorKind, RemoteStorageManager};

use super::fixtures::{Epochs, Folder, ONE_EPOCH, batches, joined, timestamp};
use super::harness::{
    FORKED, extent, history, offset_index, open, spans, streamed, upload, upload_all,
};
use crate::support::assert_fails;
use crate::support::segments::{MANIFEST, keys, segment_keys};
use crate::support::store::{Fault, Operation, TestStore};

#[tokio::test(start_paused = true)]
async fn the_active_segment_is_left_out_unless_it_is_asked_for() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 100, 200, 250], ONE_EPOCH);

    let report = upload(&store, &folder).await.unwrap();
    assert_eq!(spans(&report.uploaded), [(0, 100), (100, 200)]);
    assert!(report.active_left_out);

    let report = upload_all(&store, &folder).await.unwrap();
    assert_eq!(spans(&report.uploaded), [(200, 250)]);
    assert!(!report.active_left_out);
}

#[tokio::test(start_paused = true)]
async fn a_second_run_writes_nothing() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 100, 200, 250], FORKED);
    upload_all(&store, &folder).await.unwrap();
    let before = store.requests().len();

    let report = upload_all(&store, &folder).await.unwrap();

    assert_eq!((report.uploaded.len(), report.already_tiered), (0, 3));
    for request in &store.requests()[before..] {
        assert!(
            matches!(request.operation, Operation::Get | Operation::List),
            "{request:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_interrupted_run_is_finished_with_no_duplicates_or_orphans() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 100, 200, 200], ONE_EPOCH);
    store.inject(Fault::Denied, usize::MAX, |request| {
        request.key.contains("00000000000000000100-") && request.key.ends_with(MANIFEST)
    });
    assert_fails(
        upload(&store, &folder).await,
        ErrorKind::PermissionDenied,
        "",
    );
    assert_eq!(extent(&open(&store).await).await, 0..100);

    store.heal();
    assert_eq!(
        spans(&upload(&store, &folder).await.unwrap().uploaded),
        [(100, 200)]
    );
    assert_eq!(segment_keys(&store.objects()).await.len(), 6);
    assert_eq!(
        streamed(&open(&store).await, 0).await,
        batches(0..200, ONE_EPOCH)
    );
}

#[tokio::test(start_paused = true)]
async fn a_new_leaders_log_is_uploaded_from_the_fork_and_the_old_ones_no_more() {
    let store = TestStore::default();
    upload(&store, &Folder::orders(&[0, 100, 200, 200], ONE_EPOCH))
        .await
        .unwrap();

    let report = upload(&store, &Folder::orders(&[0, 60, 120, 180, 180], FORKED))
        .await
        .unwrap();
    assert_eq!(
        (spans(&report.uploaded), report.already_tiered),
        (vec![(120, 180)], 2)
    );

    let report = upload(&store, &Folder::orders(&[0, 100, 200, 300, 300], ONE_EPOCH))
        .await
        .unwrap();
    assert!(report.uploaded.is_empty());
    assert!(
        report.warnings.concat().contains("offset 150"),
        "{report:?}"
    );
    assert_eq!(
        streamed(&open(&store).await, 0).await,
        batches(0..180, FORKED)
    );
}

#[tokio::test(start_paused = true)]
async fn the_bucket_keeps_the_segments_and_epochs_that_the_folder_has_lost() {
    const WHOLE: Epochs<'static> = &[(0, 0), (2, 50), (5, 150), (6, 250)];
    let store = TestStore::default();
    upload(&store, &Folder::orders(&[0, 100, 200, 200], &WHOLE[..3]))
        .await
        .unwrap();

    let report = upload(
        &store,
        &Folder::orders(&[200, 300, 300], &[(5, 200), (6, 250)]),
    )
    .await
    .unwrap();

    assert_eq!(spans(&report.uploaded), [(200, 300)]);
    let log = open(&store).await;
    assert_eq!(log.view().await.unwrap().history.entries(), WHOLE);
    assert_eq!(streamed(&log, 0).await, batches(0..300, WHOLE));
}

#[tokio::test(start_paused = true)]
async fn a_fork_at_or_before_the_start_of_the_folders_history_is_warned_of() {
    // The bucket has epoch 0 up to 200. Only the second history shows where that ended.
    let histories: [(Epochs<'_>, bool); 2] = [(&[(1, 150)], true), (&[(0, 150), (1, 170)], false)];
    for (epochs, warns) in histories {
        let store = TestStore::default();
        upload(&store, &Folder::orders(&[0, 100, 200, 200], ONE_EPOCH))
            .await
            .unwrap();

        let report = upload(&store, &Folder::orders(&[150, 250, 250], epochs))
            .await
            .unwrap();

        assert_eq!(spans(&report.uploaded), [(150, 250)]);
        let warned = report
            .warnings
            .concat()
            .contains("forked at or before offset 150");
        assert_eq!(warned, warns, "{report:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_active_segment_that_has_grown_is_uploaded_again_and_read_once() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 100, 130], ONE_EPOCH);
    upload_all(&store, &folder).await.unwrap();
    folder.append(100, &batches(130..170, ONE_EPOCH));

    assert_eq!(
        spans(&upload_all(&store, &folder).await.unwrap().uploaded),
        [(100, 170)]
    );
    assert_eq!(
        streamed(&open(&store).await, 0).await,
        batches(0..170, ONE_EPOCH)
    );

    folder.append(170, &[]);
    assert!(
        upload_all(&store, &folder)
            .await
            .unwrap()
            .uploaded
            .is_empty()
    );
}

#[tokio::test(start_paused = true)]
async fn what_retention_took_is_not_uploaded_again() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 100, 200, 200], ONE_EPOCH);
    upload(&store, &folder).await.unwrap();
    open(&store)
        .await
        .apply_retention(Retention::BelowOffset(100))
        .await
        .unwrap();

    assert!(upload(&store, &folder).await.unwrap().uploaded.is_empty());
    assert_eq!(extent(&open(&store).await).await, 100..200);
}

#[tokio::test(start_paused = true)]
async fn rebuilt_indexes_are_sparse_and_true() {
    let store = TestStore::default();
    let folder = Folder::orders(&[100, 700, 700], ONE_EPOCH);
    let segment = upload(&store, &folder).await.unwrap().uploaded.remove(0);

    let index = store
        .bucket()
        .fetch_index(&segment, IndexType::Offset)
        .await
        .unwrap();
    let dense = offset_index(100, &batches(100..700, ONE_EPOCH));
    assert!(
        index
            .chunks(8)
            .all(|entry| dense.chunks(8).any(|right| right == entry))
    );
    let entries = index.len() as u64 / 8;
    assert!(
        (segment.size() / 8192..=segment.size() / 4096).contains(&entries),
        "{entries}"
    );

    let log = open(&store).await;
    for offset in (100..700).step_by(7) {
        assert_eq!(
            log.offset_for_timestamp(timestamp(offset)).await.unwrap(),
            Some(offset)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn progress_is_reported_and_the_broker_id_recorded() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 100, 200, 200], ONE_EPOCH);
    let calls = Arc::new(Mutex::new(Vec::new()));
    let own = calls.clone();
    let tiering = Tiering::new(&open(&store).await).broker_id(7);
    let tiering = tiering.on_progress(move |done, total| own.lock().push((done, total)));

    let report = tiering.upload(&folder.open().await).await.unwrap();

    assert!(
        report
            .uploaded
            .iter()
            .all(|segment| segment.broker_id() == 7)
    );
    let [first, total] = [100, 200].map(|end| joined(&batches(0..end, ONE_EPOCH)).len() as u64);
    assert_eq!(*calls.lock(), [(0, total), (first, total), (total, total)]);
}

#[tokio::test(start_paused = true)]
async fn another_partitions_folder_is_refused() {
    let store = TestStore::default();
    let folder = Folder::of_kafka("epochs-0");
    let outcome = Tiering::new(&open(&store).await)
        .upload(&folder.open().await)
        .await;
    assert_fails(outcome, ErrorKind::InvalidInput, "orders-0");
}

#[tokio::test(start_paused = true)]
async fn a_segment_file_that_contradicts_the_given_history_is_refused() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 200], ONE_EPOCH);
    let tiering = Tiering::new(&open(&store).await);
    let forked = history(FORKED);

    let outcome = tiering
        .upload_segment(folder.file(0, "log"), 0..=199, &forked)
        .await;

    assert_fails(outcome, ErrorKind::Corrupt, "offset 150 has epoch 0");
    assert_eq!(keys(&store.objects()).await, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn tiering_a_segment_file_again_is_harmless() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 200], FORKED);
    let file = folder.file(0, "log");
    let forked = history(FORKED);
    let tiering = Tiering::new(&open(&store).await);
    let first = tiering
        .upload_segment(&file, 0..=199, &forked)
        .await
        .unwrap();

    let restarted = Tiering::new(&open(&store).await);
    for tiering in [tiering, restarted] {
        let again = tiering.upload_segment(&file, 0..=199, &forked).await;
        assert_eq!(again.unwrap().id(), first.id());
    }

    assert_eq!(segment_keys(&store.objects()).await.len(), 3);
    assert_eq!(
        streamed(&open(&store).await, 0).await,
        batches(0..200, FORKED)
    );
}
