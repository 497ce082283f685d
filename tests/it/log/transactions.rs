//! Aborted and open transactions in the remote log.

use std::sync::Arc;

use futures::TryStreamExt;
use segue::ErrorKind;
use segue::log::{Aborted, LocalLog, MemoryCatalog, RemoteLog, TieredLog, Tiering};

use super::fixtures::Entry::{self, Abort, Commit, Data, Plain};
use super::fixtures::{Folder, ONE_EPOCH, batch, offsets, stored_batches, written};
use super::harness::{
    committed, history, open, open_uncached, paged, put, put_batches, remove, stack, streamed,
    upload,
};
use crate::support::assert_fails;
use crate::support::segments::{
    INDEXES, LOG, MANIFEST, delete_object, get_object, key, partition, put_object, strip_checksums,
};
use crate::support::store::TestStore;

async fn tiered(segments: &[&[Entry]]) -> TestStore {
    let store = TestStore::default();
    upload(&store, &written(segments, ONE_EPOCH)).await.unwrap();
    store
}

/// The producer, first offset and marker of each.
fn listed(aborted: &Aborted) -> Vec<(i64, i64, i64)> {
    let all = aborted.transactions.iter();
    all.map(|abort| (abort.producer_id, abort.first_offset, abort.last_offset))
        .collect()
}

/// The requests of a committed fetch at offset 0, in a log of `count` segments with no aborts.
async fn requests_of_a_committed_fetch(count: i64) -> usize {
    let store = TestStore::default();
    for offset in 0..count - 1 {
        put(&store, offset..offset + 1, ONE_EPOCH).await;
    }
    // Tiering gives the last one a producer snapshot, as a broker does.
    upload(
        &store,
        &Folder::orders(&[count - 1, count, count], ONE_EPOCH),
    )
    .await
    .unwrap();
    let log = open_uncached(&store, &partition()).await;
    // Whether a manifest is still cached from the catalog's loading depends on their number.
    let requests = || store.requests().len() - store.gets(MANIFEST).len();
    let before = requests();
    let manifests = store.gets(MANIFEST).len();

    let page = log.read(0, 1).await.unwrap();
    let aborted = log.aborted_transactions(0..page.next_offset).await.unwrap();
    assert!(aborted.complete && aborted.transactions.is_empty());
    let first = log.committed_batches(0).try_next().await.unwrap();
    assert_eq!(first, Some(batch(0..1, 0)));
    assert!(store.gets(MANIFEST).len() <= manifests + 2);
    requests() - before
}

#[tokio::test(start_paused = true)]
async fn the_requests_of_a_committed_read_do_not_grow_with_the_log() {
    assert_eq!(
        requests_of_a_committed_fetch(1000).await,
        requests_of_a_committed_fetch(10).await
    );
}

#[tokio::test(start_paused = true)]
async fn aborts_are_listed_however_far_their_markers_are() {
    let store = tiered(&[
        &[Data(1), Plain, Plain, Data(2), Abort(2)],
        &[Data(3), Abort(3)],
        &[Plain],
        &[Abort(1), Data(1), Commit(1)],
    ])
    .await;
    let log = open(&store).await;

    let aborted = log.aborted_transactions(0..4).await.unwrap();
    assert_eq!(listed(&aborted), [(2, 3, 4), (1, 0, 8)]);
    assert!(aborted.complete);
    assert_eq!(
        offsets(&committed(&log, 0).await),
        [1, 2, 4, 6, 7, 8, 9, 10]
    );
}

#[tokio::test(start_paused = true)]
async fn a_marker_that_is_not_tiered_yet_leaves_the_search_incomplete() {
    let first: &[Entry] = &[Plain, Plain, Data(1), Plain];
    let store = tiered(&[first]).await;
    let log = open(&store).await;

    assert!(log.aborted_transactions(0..2).await.unwrap().complete);
    let aborted = log.aborted_transactions(0..4).await.unwrap();
    assert!(!aborted.complete && aborted.transactions.is_empty());
    assert_eq!(log.last_stable_offset().await.unwrap(), 2);
    assert_eq!(offsets(&committed(&log, 0).await), [0, 1]);

    upload(&store, &written(&[first, &[Abort(1)]], ONE_EPOCH))
        .await
        .unwrap();
    log.refresh().await.unwrap();
    let aborted = log.aborted_transactions(0..4).await.unwrap();
    assert_eq!(
        (listed(&aborted), aborted.complete),
        (vec![(1, 2, 4)], true)
    );
    assert_eq!(offsets(&committed(&log, 0).await), [0, 1, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn a_range_beyond_the_tiered_log_has_no_known_aborts_and_is_incomplete() {
    let store = tiered(&[&[Data(1), Abort(1)]]).await;
    let log = open(&store).await;

    for beyond in [2..4, 10..20] {
        let aborted = log.aborted_transactions(beyond).await.unwrap();
        assert!(!aborted.complete && aborted.transactions.is_empty());
    }
    let across = log.aborted_transactions(0..4).await.unwrap();
    assert_eq!((listed(&across), across.complete), (vec![(1, 0, 1)], false));
}

#[tokio::test(start_paused = true)]
async fn segment_files_tiered_one_by_one_index_an_abort_whose_data_is_in_an_earlier_one() {
    let folder = written(
        &[&[Plain, Data(1)], &[Plain], &[Abort(1), Plain]],
        ONE_EPOCH,
    );
    let store = TestStore::default();
    let epochs = history(ONE_EPOCH);
    for span in [0..=1, 2..=2, 3..=4] {
        // A new log each time, so that only the bucket knows what is open.
        let tiering = Tiering::new(&open(&store).await);
        let file = folder.file(*span.start(), "log");
        tiering.upload_segment(file, span, &epochs).await.unwrap();
    }

    let log = open(&store).await;
    let aborted = log.aborted_transactions(0..2).await.unwrap();
    assert_eq!(
        (listed(&aborted), aborted.complete),
        (vec![(1, 1, 3)], true)
    );
    assert_eq!(offsets(&committed(&log, 0).await), [0, 2, 3, 4]);
}

const ABORTED_THEN_FORKED: &[&[Entry]] = &[&[Plain, Data(1), Plain, Data(1), Abort(1)]];

/// The new leader took over at 3, and there the transaction commits.
fn committed_on_a_fork() -> Folder {
    written(
        &[&[Plain, Data(1), Plain], &[Data(1), Commit(1)]],
        &[(0, 0), (1, 3)],
    )
}

#[tokio::test(start_paused = true)]
async fn a_marker_on_a_dead_branch_aborts_nothing() {
    let store = tiered(ABORTED_THEN_FORKED).await;
    upload(&store, &committed_on_a_fork()).await.unwrap();
    let log = open(&store).await;

    assert!(
        log.aborted_transactions(0..5)
            .await
            .unwrap()
            .transactions
            .is_empty()
    );
    assert_eq!(offsets(&committed(&log, 0).await), [0, 1, 2, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn a_committed_stream_does_not_apply_a_dead_branchs_aborts_after_a_fork() {
    let store = tiered(ABORTED_THEN_FORKED).await;
    let log = open(&store).await;
    let mut stream = log.committed_batches(0);
    assert!(stream.try_next().await.unwrap().is_some());

    upload(&store, &committed_on_a_fork()).await.unwrap();
    log.refresh().await.unwrap();

    // It may give up, so that its reader starts again; it may not leave out committed data.
    match stream.try_collect::<Vec<_>>().await {
        Ok(rest) => assert_eq!(offsets(&rest), [1, 2, 3, 4]),
        Err(error) => assert!(
            error.is_retryable() || error.kind() == ErrorKind::Diverged,
            "{error:?}"
        ),
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_transaction_index_is_not_taken_for_no_aborts() {
    let store = tiered(&[&[Data(1)], &[Abort(1)], &[Plain]]).await;
    let log = open_uncached(&store, &partition()).await;
    let holder = log.segments().await.unwrap().remove(1);

    delete_object(&store.objects(), &key(&holder, INDEXES)).await;
    let aborted = log.aborted_transactions(0..1).await.unwrap();
    assert_eq!(listed(&aborted), [(1, 0, 1)]);

    remove(&store, &holder).await;
    let log = open_uncached(&store, &partition()).await;
    let error = assert_fails(
        log.aborted_transactions(0..1).await,
        ErrorKind::Missing,
        "orders-0",
    );
    assert_eq!(error.offsets(), Some(1..2));
}

#[tokio::test(start_paused = true)]
async fn an_aborted_batch_in_hand_is_not_judged_by_a_copy_that_has_lost_its_marker() {
    let store = TestStore::default();
    let folder = written(&[&[Plain, Data(1)], &[Abort(1), Plain]], ONE_EPOCH);
    let old = upload(&store, &folder).await.unwrap().uploaded;
    let log = open_uncached(&store, old[0].partition()).await;
    let mut committed = log.committed_batches(0);
    committed.try_next().await.unwrap();

    let all = stored_batches(folder.path());
    put_batches(&store, 0..2, ONE_EPOCH, &all[..1], Vec::new()).await;
    put_batches(&store, 2..4, ONE_EPOCH, &all[3..], Vec::new()).await;
    for segment in &old {
        remove(&store, segment).await;
    }
    let rest: Vec<_> = committed.try_collect().await.unwrap();
    assert_eq!(offsets(&rest), [3]);
}

#[tokio::test(start_paused = true)]
async fn a_transaction_that_is_open_at_accepted_damage_is_not_committed() {
    let whole: [&[Entry]; 3] = [&[Plain, Data(1)], &[Data(1)], &[Commit(1), Plain]];
    let with_its_abort: [&[Entry]; 3] = [&[Plain, Data(1)], &[Abort(1)], &[Plain, Plain]];
    for (segments, has_checksums) in [(whole, true), (with_its_abort, false)] {
        let store = tiered(&segments).await;
        let damaged = key(&open(&store).await.segments().await.unwrap()[1], LOG);
        let mut bytes = get_object(&store.objects(), &damaged).await.to_vec();
        bytes[30] ^= 1;
        put_object(&store.objects(), &damaged, bytes).await;
        if !has_checksums {
            strip_checksums(&store.objects()).await;
        }
        open(&store).await.accept_hole(2..3).await.unwrap();

        let log = open(&store).await;
        assert_eq!(offsets(&committed(&log, 0).await), [0, 3, 4]);
        assert_eq!(
            listed(&log.aborted_transactions(0..2).await.unwrap()),
            [(1, 1, 2)]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_hole_that_is_filled_in_a_hosts_catalog_commits_no_aborted_record() {
    let folder = written(
        &[&[Plain, Data(1)], &[Plain], &[Abort(1), Plain]],
        ONE_EPOCH,
    );
    let storage = Arc::new(stack(&TestStore::default()));
    let log = RemoteLog::new(storage, Arc::new(MemoryCatalog::new()), partition());
    for (span, leaves_hole) in [(0..=1, false), (3..=4, true), (2..=2, false)] {
        let file = folder.file(*span.start(), "log");
        let uploaded = Tiering::new(&log)
            .upload_segment(file, span, &history(ONE_EPOCH))
            .await;
        assert_eq!(uploaded.is_err(), leaves_hole);
    }
    assert_eq!(offsets(&committed(&log, 0).await), [0, 2, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn aborts_in_an_accepted_hole_are_found_in_the_hot_log_that_still_has_them() {
    let folder = written(&[&[Plain], &[Data(1), Abort(1)], &[Plain]], ONE_EPOCH);
    let store = TestStore::default();
    upload(&store, &folder).await.unwrap();
    remove(&store, &open(&store).await.segments().await.unwrap()[1]).await;
    open(&store).await.accept_hole(1..3).await.unwrap();
    let hot = Arc::new(LocalLog::open(folder.path()).await.unwrap());
    let log = TieredLog::new(hot, open(&store).await).unwrap();

    assert_eq!(
        offsets(&log.read_committed(1, 1 << 20).await.unwrap().batches),
        [2]
    );
}

#[tokio::test(start_paused = true)]
async fn a_damaged_local_file_is_read_from_the_bucket_or_skipped_if_its_loss_was_accepted() {
    for (is_lost, expected) in [(false, vec![1, 2]), (true, vec![2])] {
        let folder = written(&[&[Plain], &[Plain], &[Plain]], ONE_EPOCH);
        let store = TestStore::default();
        upload(&store, &folder).await.unwrap();
        if is_lost {
            remove(&store, &open(&store).await.segments().await.unwrap()[1]).await;
            open(&store).await.accept_hole(1..2).await.unwrap();
        }
        folder.rewrite(1, &[7; 100]);
        let hot = Arc::new(LocalLog::open(folder.path()).await.unwrap());
        let log = TieredLog::new(hot, open(&store).await).unwrap();

        assert_eq!(log.last_stable_offset().await.unwrap(), 3);
        assert_eq!(offsets(&paged(&log, 1, 1 << 20).await), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_loss_that_is_accepted_from_before_the_damage_still_aborts_what_is_open_there() {
    let store = tiered(&[&[Plain, Data(1), Abort(1)], &[Data(1), Commit(1)]]).await;
    strip_checksums(&store.objects()).await;
    let damaged = key(&open(&store).await.segments().await.unwrap()[0], LOG);
    let mut bytes = get_object(&store.objects(), &damaged).await.to_vec();
    *bytes.last_mut().unwrap() ^= 1;
    put_object(&store.objects(), &damaged, bytes).await;

    for _ in 0..2 {
        open(&store).await.accept_hole(0..3).await.unwrap();
    }

    let log = open(&store).await;
    assert_eq!(offsets(&committed(&log, 0).await), [0, 3, 4]);
    assert_eq!(offsets(&streamed(&log, 0).await), [0, 1, 2, 3, 4]);
}

#[tokio::test(start_paused = true)]
async fn a_dead_segment_does_not_hide_a_filled_hole_in_a_hosts_catalog() {
    let storage = Arc::new(stack(&TestStore::default()));
    let log = RemoteLog::new(storage, Arc::new(MemoryCatalog::new()), partition());
    let old = written(&[&[Plain], &[Plain], &[Plain]], ONE_EPOCH);
    Tiering::new(&log).upload(&old.open().await).await.unwrap();
    let epochs = &[(0, 0), (1, 1)];
    let new = written(&[&[Plain], &[Plain, Plain, Data(1)], &[Abort(1)]], epochs);
    // Copies are dated by the real clock, to the millisecond.
    std::thread::sleep(crate::support::ms(2));
    for (span, leaves_hole) in [(4..=4, true), (1..=3, false)] {
        let tiering = Tiering::new(&log);
        let uploaded = tiering
            .upload_segment(new.file(*span.start(), "log"), span, &history(epochs))
            .await;
        assert_eq!(uploaded.is_err(), leaves_hole);
    }
    assert_eq!(offsets(&committed(&log, 0).await), [0, 1, 2, 4]);
}
