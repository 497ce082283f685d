//! A repair puts back what a folder still has, and never at the cost of another record.

use segue::ErrorKind;
use segue::format::BatchBuilder;

use super::fixtures::{Folder, ONE_EPOCH, batches, offsets};
use super::harness::{FORKED, committed, extent, open, remove, streamed, until_error, upload};
use super::reconcile::{assert_sound, record, upload_with};
use crate::support::assert_fails;
use crate::support::segments::{INDEXES, LOG, delete_object, get_object, key, keys, put_object};
use crate::support::store::TestStore;

async fn flip_last_bit(store: &TestStore, object: &str) {
    let mut bytes = get_object(&store.objects(), object).await.to_vec();
    *bytes.last_mut().unwrap() ^= 1;
    put_object(&store.objects(), object, bytes).await;
}

#[tokio::test(start_paused = true)]
async fn damage_that_a_listing_shows_is_repaired_at_once_and_the_rest_on_request() {
    let folder = Folder::orders(&[0, 20, 40, 60, 60], FORKED);
    for (index, suffix, flipped) in [
        (0, LOG, false),
        (0, LOG, true),
        (2, INDEXES, false),
        (1, LOG, true),
    ] {
        let store = TestStore::default();
        let object = key(
            &upload(&store, &folder).await.unwrap().uploaded[index],
            suffix,
        );
        let mut bytes = get_object(&store.objects(), &object).await.to_vec();
        *bytes.last_mut().unwrap() ^= 1;
        if flipped {
            put_object(&store.objects(), &object, bytes).await
        } else {
            delete_object(&store.objects(), &object).await
        }

        let report = upload(&store, &folder).await.unwrap();
        assert_eq!(
            (report.damaged.len(), report.uploaded.len()),
            (0, usize::from(!flipped))
        );

        // Another replica's folder will do, whatever its borders.
        let other = Folder::orders(&[0, 30, 60, 60], FORKED);
        let source = if index == 1 { &other } else { &folder };
        assert!(
            upload_with(&store, source, |t| t.repair(true))
                .await
                .unwrap()
                .damaged
                .is_empty()
        );
        assert_eq!(
            streamed(&open(&store).await, 0).await,
            batches(0..60, FORKED)
        );
        assert_sound(&store).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_lost_first_or_last_manifest_is_a_hole_that_an_upload_fills() {
    let folder = Folder::orders(&[0, 20, 40, 40], ONE_EPOCH);
    for (index, lost) in [(0, 0..20), (1, 20..40)] {
        let store = TestStore::default();
        remove(
            &store,
            &upload(&store, &folder).await.unwrap().uploaded[index],
        )
        .await;
        let log = open(&store).await;
        assert_eq!(
            (extent(&log).await, until_error(&log, 0).await.1.offsets()),
            (0..40, Some(lost))
        );

        assert_eq!(upload(&store, &folder).await.unwrap().uploaded.len(), 1);
        assert_eq!(streamed(&log, 0).await, batches(0..40, ONE_EPOCH));
    }
}

#[tokio::test(start_paused = true)]
async fn what_is_left_of_a_damaged_segment_tells_another_log_from_its_own() {
    let folder_of = |value| {
        let folder = Folder::orders(&[], ONE_EPOCH);
        folder.append(0, &Vec::from_iter((0..10).map(|at| record(at, value))));
        folder.append(10, &[]);
        folder
    };
    let store = TestStore::default();
    let tiered = upload(&store, &folder_of("old")).await.unwrap().uploaded;
    flip_last_bit(&store, &key(&tiered[0], LOG)).await;
    let before = keys(&store.objects()).await;

    let outcome = upload_with(&store, &folder_of("new"), |t| t.repair(true)).await;

    assert_fails(outcome, ErrorKind::Conflict, "other records at");
    assert_eq!(keys(&store.objects()).await, before);
}

#[tokio::test(start_paused = true)]
async fn a_folder_with_a_file_missing_does_not_replace_a_damaged_segment() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 20, 40, 40], ONE_EPOCH);
    let whole = Folder::orders(&[0, 40, 40], ONE_EPOCH);
    let tiered = upload(&store, &whole).await.unwrap().uploaded;
    flip_last_bit(&store, &key(&tiered[0], LOG)).await;
    folder.remove_segment(20);

    let outcome = upload_with(&store, &folder, |t| t.repair(true)).await;

    assert_fails(outcome, ErrorKind::Missing, "00020.log is missing");
    assert!(
        open(&store)
            .await
            .segments()
            .await
            .unwrap()
            .contains(&tiered[0])
    );
}

#[tokio::test(start_paused = true)]
async fn a_file_that_was_missing_when_its_offsets_were_tiered_is_put_back() {
    let whole = || Folder::orders(&[0, 20, 40, 60, 60], ONE_EPOCH);
    let store = TestStore::default();
    let folder = whole();
    folder.remove_segment(20);
    upload(&store, &folder).await.unwrap_err();

    upload(&store, &whole()).await.unwrap();

    assert_eq!(
        streamed(&open(&store).await, 0).await,
        batches(0..60, ONE_EPOCH)
    );
    assert_sound(&store).await;
}

#[tokio::test(start_paused = true)]
async fn an_aborted_record_is_not_put_back_before_a_segment_that_has_lost_its_marker() {
    let aborted = BatchBuilder::new(1, 0)
        .transactional(7)
        .record(0, None, None);
    let folder_of = |cleaned: bool| {
        let folder = Folder::orders(&[], ONE_EPOCH);
        let first = [record(0, "kept"), aborted.clone().build().unwrap()];
        let second = [BatchBuilder::abort(2, 0, 7, 0).unwrap(), record(3, "kept")];
        folder.append(0, &first[..2 - usize::from(cleaned)]);
        folder.append(2, &second[usize::from(cleaned)..]);
        folder.append(4, &[]);
        folder
    };
    for hole in [true, false] {
        let store = TestStore::default();
        let tiered = upload(&store, &folder_of(true)).await.unwrap().uploaded;
        if hole {
            remove(&store, &tiered[0]).await;
            let outcome = upload(&store, &folder_of(false)).await;
            assert_fails(outcome, ErrorKind::Conflict, "aborted or deleted records");
        } else {
            flip_last_bit(&store, &key(&tiered[0], LOG)).await;
            let outcome = upload_with(&store, &folder_of(false), |t| t.repair(true)).await;
            assert_fails(outcome, ErrorKind::Conflict, "aborted or deleted records");
        }

        upload_with(&store, &folder_of(true), |t| t.repair(true))
            .await
            .unwrap();
        assert_eq!(offsets(&committed(&open(&store).await, 0).await), [0, 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_partition_record_is_written_again() {
    for borders in [&[500, 500][..], &[500, 520, 520]] {
        let store = TestStore::default();
        let folder = Folder::orders(borders, &[(3, 500)]);
        upload(&store, &folder).await.unwrap();
        for object in keys(&store.objects())
            .await
            .iter()
            .filter(|key| key.ends_with(".record"))
        {
            put_object(&store.objects(), object, b"damaged".to_vec()).await;
        }

        upload(&store, &folder).await.unwrap();

        assert_sound(&store).await;
        assert_eq!(extent(&open(&store).await).await, 500..borders[1]);
    }
}
