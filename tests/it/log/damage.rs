//! Damage in the bucket: a reader gets only right batches and then an error, and `verify` finds it.

use segue::ErrorKind;
use segue::log::Verification;

use super::fixtures::{Epochs, ONE_EPOCH, batches, joined};
use super::harness::{
    FORKED, open, open_uncached, put, put_all, remove, stack, streamed, until_error,
};
use crate::support::assert_fails;
use crate::support::segments::{
    INDEXES, LOG, MANIFEST, Segment, delete_object, key, partition, put_object, strip_checksums,
};
use crate::support::store::TestStore;

async fn three_segments() -> (TestStore, Vec<Segment>) {
    let store = TestStore::default();
    let segments = put_all(&store, &[0, 15, 30, 45], ONE_EPOCH).await;
    (store, segments)
}

async fn verify(store: &TestStore) -> Verification {
    stack(store).verify(&partition(), |_, _| {}).await.unwrap()
}

/// Asserts that `verify` finds one problem, of this kind and with these words.
async fn assert_one_problem(store: &TestStore, kind: ErrorKind, words: &str) -> Verification {
    let found = verify(store).await;
    assert_eq!(found.problems.len(), 1, "{found:?}");
    assert_fails::<()>(Err(found.problems[0].clone()), kind, words);
    found
}

#[tokio::test(start_paused = true)]
async fn with_no_checksums_any_flipped_byte_stops_the_reader_at_its_batch() {
    const EPOCHS: Epochs<'static> = &[(2, 0), (3, 20)];
    let store = TestStore::default();
    let segment = put_all(&store, &[0, 15, 30, 45], EPOCHS).await.remove(1);
    strip_checksums(&store.objects()).await;
    let log = open_uncached(&store, &partition()).await;
    let own = batches(15..30, EPOCHS);
    let owners = own
        .iter()
        .flat_map(|batch| std::iter::repeat_n(batch.base_offset(), batch.size()));

    for (position, offset) in owners.enumerate() {
        for mask in [0x01, 0x82] {
            let mut bytes = joined(&own);
            bytes[position] ^= mask;
            put_object(&store.objects(), &key(&segment, LOG), bytes).await;

            let (read, error) = until_error(&log, 10).await;

            let what = format!("byte {position} ^ {mask:#x}: {error:?}");
            assert_eq!(read, batches(10..offset, EPOCHS), "{what}");
            let message = error.to_string();
            assert!(message.contains(&segment.to_string()), "{what}");
            assert!(message.contains(&format!("offset {offset}")), "{what}");
            assert!(!error.is_retryable(), "{what}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_page_ends_before_a_damaged_batch_and_the_next_read_fails() {
    let (store, segments) = three_segments().await;
    strip_checksums(&store.objects()).await;
    let mut bytes = joined(&batches(15..30, ONE_EPOCH));
    *bytes.last_mut().unwrap() ^= 1;
    put_object(&store.objects(), &key(&segments[1], LOG), bytes).await;
    let log = open(&store).await;
    let name = segments[1].to_string();

    let page = log.read(15, 1 << 20).await.unwrap();
    assert_eq!(
        (page.batches, page.next_offset),
        (batches(15..25, ONE_EPOCH), 25)
    );
    assert_fails(log.read(25, 1 << 20).await, ErrorKind::Corrupt, &name);
    assert_eq!(
        assert_one_problem(&store, ErrorKind::Corrupt, &name)
            .await
            .batches,
        8
    );
}

#[tokio::test(start_paused = true)]
async fn an_object_cut_between_batches_is_not_taken_for_a_gap() {
    let (store, segments) = three_segments().await;
    put_object(
        &store.objects(),
        &key(&segments[1], LOG),
        joined(&batches(15..25, ONE_EPOCH)),
    )
    .await;
    let id = segments[1].id().to_string();

    let (read, error) = until_error(&open(&store).await, 0).await;
    assert_eq!(read, batches(0..15, ONE_EPOCH));
    assert_fails::<()>(Err(error), ErrorKind::Corrupt, &id);
    assert_one_problem(&store, ErrorKind::Corrupt, &id).await;
}

#[tokio::test(start_paused = true)]
async fn a_missing_object_is_an_error_that_names_its_segment_and_offsets() {
    let (store, segments) = three_segments().await;
    delete_object(&store.objects(), &key(&segments[1], LOG)).await;
    let name = segments[1].to_string();

    let (read, error) = until_error(&open(&store).await, 0).await;
    assert_eq!(read, batches(0..15, ONE_EPOCH));
    assert_eq!(error.offsets(), Some(15..30));
    assert_fails::<()>(Err(error), ErrorKind::Missing, &name);
    assert_one_problem(&store, ErrorKind::Missing, &name).await;
}

#[tokio::test(start_paused = true)]
async fn a_missing_middle_segment_is_a_hole_and_not_a_gap() {
    let (store, segments) = three_segments().await;
    let opened_before = open(&store).await;
    remove(&store, &segments[1]).await;

    for log in [opened_before, open(&store).await] {
        let (read, error) = until_error(&log, 0).await;
        assert_eq!(read, batches(0..15, ONE_EPOCH));
        assert_eq!(
            (error.kind(), error.offsets()),
            (ErrorKind::Missing, Some(15..30))
        );
        assert_fails(
            log.offset_for_timestamp(i64::MAX).await,
            ErrorKind::Missing,
            "15 to 29",
        );
        assert_eq!(streamed(&log, 30).await, batches(30..45, ONE_EPOCH));
    }
    assert_one_problem(&store, ErrorKind::Missing, "15 to 29").await;
}

#[tokio::test(start_paused = true)]
async fn a_last_segment_that_vanishes_does_not_look_like_the_end_of_the_log() {
    let (store, segments) = three_segments().await;
    let log = open(&store).await;
    remove(&store, &segments[2]).await;

    let (read, error) = until_error(&log, 0).await;
    assert_eq!(read, batches(0..30, ONE_EPOCH));
    assert_eq!(
        (error.kind(), error.offsets()),
        (ErrorKind::Missing, Some(30..45))
    );
}

#[tokio::test(start_paused = true)]
async fn missing_indexes_cost_a_reader_nothing_but_are_reported() {
    let (store, segments) = three_segments().await;
    delete_object(&store.objects(), &key(&segments[2], INDEXES)).await;

    assert_eq!(
        streamed(&open(&store).await, 37).await,
        batches(35..45, ONE_EPOCH)
    );
    assert_one_problem(&store, ErrorKind::Corrupt, &segments[2].to_string()).await;
}

#[tokio::test(start_paused = true)]
async fn a_forked_log_whose_history_is_lost_is_refused() {
    let store = TestStore::default();
    put(&store, 0..200, ONE_EPOCH).await;
    let head = put(&store, 150..180, FORKED).await;
    delete_object(&store.objects(), &key(&head, INDEXES)).await;

    assert_fails(
        stack(&store).log("orders-0").await,
        ErrorKind::Corrupt,
        "which branch is live",
    );
}

#[tokio::test(start_paused = true)]
async fn a_damaged_manifest_does_not_shorten_the_log() {
    let (store, segments) = three_segments().await;
    let manifest = key(&segments[2], MANIFEST);
    put_object(&store.objects(), &manifest, "{").await;

    let log = stack(&store).log("orders-0").await.unwrap();
    let (read, error) = until_error(&log, 0).await;
    assert_eq!(read, batches(0..30, ONE_EPOCH));
    assert_fails::<()>(Err(error), ErrorKind::Corrupt, &manifest);
    assert_fails(log.read(40, 1).await, ErrorKind::Corrupt, &manifest);
    assert_one_problem(&store, ErrorKind::Corrupt, &manifest).await;
}

#[tokio::test(start_paused = true)]
async fn verify_counts_a_sound_log_and_lists_its_orphans() {
    let (store, segments) = three_segments().await;
    let unfinished = put(&store, 45..60, ONE_EPOCH).await;
    delete_object(&store.objects(), &key(&unfinished, MANIFEST)).await;

    let mut last = None;
    let found = stack(&store)
        .verify(&partition(), |done, total| last = Some((done, total)))
        .await
        .unwrap();

    let size: u64 = segments.iter().map(Segment::size).sum();
    assert!(found.problems.is_empty(), "{found:?}");
    assert_eq!(
        (found.segments, found.batches, found.records, found.bytes),
        (3, 9, 45, size)
    );
    assert_eq!(last, Some((size, size)));
    let mut orphans: Vec<_> = found.orphans.into_iter().map(|(key, _)| key).collect();
    orphans.sort_unstable();
    assert_eq!(orphans, [key(&unfinished, INDEXES), key(&unfinished, LOG)]);
}
