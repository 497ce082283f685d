//! A partition folder read while a broker writes it.
//!
//! On paused time a local log keeps its listing of the folder until the test waits, so a test can also
//! act in the moment before the log notices a change.

use segue::ErrorKind;
use segue::format::{Position, Uuid};
use segue::log::{LocalLog, LogSource};

use super::fixtures::{CHECKPOINT, Folder, ONE_EPOCH, batch, batches, joined};
use super::harness::{FORKED, extent, paged, view_when};
use crate::support::assert_fails;

async fn opened(folder: &Folder) -> LocalLog {
    let log = LocalLog::open(folder.path()).await.unwrap();
    log.view().await.unwrap();
    log
}

#[tokio::test(start_paused = true)]
async fn a_reader_follows_appends_and_rolls() {
    let folder = Folder::orders(&[0, 0], ONE_EPOCH);
    let log = opened(&folder).await;
    assert_eq!(extent(&log).await, 0..0);

    for (base, offsets) in [
        (0, 0..10),
        (0, 10..25),
        (25, 25..25),
        (25, 25..40),
        (40, 40..50),
    ] {
        let new = batches(offsets.clone(), ONE_EPOCH);
        folder.append(base, &new);
        view_when(&log, |view| view.high_watermark == offsets.end).await;
        assert_eq!(paged(&log, offsets.start, 300).await, new);
    }
    assert_eq!(paged(&log, 0, 1).await, batches(0..50, ONE_EPOCH));
    assert_fails(log.read(51, 1).await, ErrorKind::BeyondEnd, "orders-0");
}

#[tokio::test(start_paused = true)]
async fn a_batch_appears_only_once_it_is_whole() {
    let folder = Folder::orders(&[0, 10], ONE_EPOCH);
    let log = opened(&folder).await;
    let next = batch(10..15, 0);

    for piece in next.bytes().chunks(7) {
        log.changed(&log.view().await.unwrap()).await.unwrap();
        assert_eq!(paged(&log, 5, 1000).await, [batch(5..10, 0)]);
        folder.append_bytes(0, piece);
    }
    view_when(&log, |view| view.high_watermark == 15).await;
    assert_eq!(paged(&log, 10, 1000).await, [next]);
}

#[tokio::test(start_paused = true)]
async fn a_preallocated_segment_ends_at_its_zeros() {
    let folder = Folder::orders(&[0, 0], ONE_EPOCH);
    let log = opened(&folder).await;
    for end in [10, 20] {
        let mut bytes = joined(&batches(0..end, ONE_EPOCH));
        bytes.resize(4096, 0);
        folder.rewrite(0, &bytes);
        view_when(&log, |view| view.high_watermark == end).await;
        assert_eq!(paged(&log, 0, 1000).await, batches(0..end, ONE_EPOCH));
    }
}

#[tokio::test(start_paused = true)]
async fn reads_stop_at_the_brokers_high_watermark() {
    let folder = Folder::orders(&[0, 20, 40], ONE_EPOCH);
    let log = opened(&folder).await;
    for (checkpointed, end) in [(10, 10), (20, 20), (35, 35), (90, 40)] {
        folder.set_high_watermark(checkpointed);
        view_when(&log, |view| view.high_watermark == end).await;
        assert_eq!(paged(&log, 0, 1 << 20).await, batches(0..end, ONE_EPOCH));
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_truncation_old_positions_diverge_and_the_new_epoch_is_read() {
    let folder = Folder::orders(&[0, 100, 180], ONE_EPOCH);
    let log = opened(&folder).await;
    assert_eq!(paged(&log, 100, 1).await, batches(100..180, ONE_EPOCH));

    folder.set_epochs(FORKED);
    folder.rewrite(100, &joined(&batches(100..200, FORKED)));

    assert_eq!(paged(&log, 140, 1 << 20).await, batches(140..200, FORKED));
    let view = view_when(&log, |view| view.history.entries() == FORKED).await;
    view.check(Position::new(150, 0)).unwrap();
    let error = assert_fails(
        view.check(Position::new(180, 0)),
        ErrorKind::Diverged,
        "dead branch",
    );
    assert_eq!(error.offsets(), Some(150..180));
}

#[tokio::test(start_paused = true)]
async fn a_closed_segment_that_was_just_truncated_is_not_taken_for_a_compacted_one() {
    let folder = Folder::orders(&[0, 200, 250], ONE_EPOCH);
    let log = opened(&folder).await;

    folder.remove_segment(200);
    folder.rewrite(0, &joined(&batches(0..150, ONE_EPOCH)));

    let page = log.read(140, 1 << 20).await.unwrap();
    assert_eq!(
        (page.batches, page.next_offset),
        (batches(140..150, ONE_EPOCH), 150)
    );
}

#[tokio::test(start_paused = true)]
async fn a_deleted_segment_is_below_the_start_at_once() {
    let folder = Folder::orders(&[0, 20, 40], ONE_EPOCH);
    let log = opened(&folder).await;

    folder.remove_segment(0);

    let error = assert_fails(log.read(5, 1).await, ErrorKind::BelowStart, "orders-0");
    assert_eq!(error.offsets(), Some(5..20));
    assert_eq!(extent(&log).await, 20..40);
}

#[tokio::test(start_paused = true)]
async fn a_folder_whose_topic_was_made_again_is_refused() {
    let folder = Folder::orders(&[0, 20], ONE_EPOCH);
    let set_topic_id = |id: Uuid| {
        let text = format!("version: 0\ntopic_id: {id}\n");
        std::fs::write(folder.path().join("partition.metadata"), text).unwrap();
    };
    set_topic_id(Uuid::from_name(b"first"));
    let log = opened(&folder).await;

    set_topic_id(Uuid::from_name(b"second"));

    assert_fails(log.read(0, 1).await, ErrorKind::Conflict, "another topic");
    assert_fails(log.view().await, ErrorKind::Conflict, "another topic");
    assert_eq!(extent(&opened(&folder).await).await, 0..20);
}

#[tokio::test(start_paused = true)]
async fn a_folder_with_no_checkpoint_takes_its_history_from_its_batches() {
    let folder = Folder::orders(&[0, 100, 200], FORKED);
    folder.remove_all(CHECKPOINT);
    let log = opened(&folder).await;

    assert_eq!(log.view().await.unwrap().history.entries(), FORKED);
    assert_eq!(paged(&log, 0, 1000).await, batches(0..200, FORKED));
}

#[tokio::test(start_paused = true)]
async fn a_damaged_batch_ends_the_page_and_fails_the_next_read() {
    let folder = Folder::orders(&[0, 15, 30], ONE_EPOCH);
    let mut bytes = joined(&batches(0..15, ONE_EPOCH));
    *bytes.last_mut().unwrap() ^= 1;
    folder.rewrite(0, &bytes);
    let log = opened(&folder).await;

    let page = log.read(0, 1 << 20).await.unwrap();
    assert_eq!(
        (page.batches, page.next_offset),
        (batches(0..10, ONE_EPOCH), 10)
    );
    assert_fails(
        log.read(10, 1 << 20).await,
        ErrorKind::Corrupt,
        "00000000000000000000.log",
    );
}
