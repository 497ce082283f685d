//! Reads of the remote log: gaps, overlaps, forks, and what it tells its storage.

use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use segue::format::{Batch, BatchBuilder};
use segue::log::{MemoryCatalog, RemoteLog, SegmentCatalog};
use segue::prefetch::{PrefetchMode, PrefetchOptions};
use segue::storage::SegmentState;
use segue::{ErrorKind, Segue};
use tokio::time::sleep;

use super::fixtures::{ONE_EPOCH, batch, batches, joined, timestamp};
use super::harness::{
    FORKED, LATENCY, Spy, extent, from_offset, history, offset_index, open, open_uncached, paged,
    put, put_all, put_batches, remove, stack, streamed, unloaded, view_when,
};
use crate::support::segments::{LOG, key, partition};
use crate::support::store::{Fault, Operation, TestStore};
use crate::support::{assert_fails, ms, secs, timed};

#[tokio::test(start_paused = true)]
async fn a_read_past_a_segments_last_record_gives_the_next_segments_first_batch() {
    let store = TestStore::default();
    let compacted = batches(0..81, ONE_EPOCH);
    put_batches(
        &store,
        0..100,
        ONE_EPOCH,
        &compacted,
        offset_index(0, &compacted),
    )
    .await;
    put(&store, 100..200, ONE_EPOCH).await;

    let page = open(&store).await.read(90, 1).await.unwrap();
    assert_eq!(page.batches, [batch(100..105, 0)]);
    assert_eq!(page.next_offset, 105);
}

#[tokio::test(start_paused = true)]
async fn segments_that_compaction_emptied_are_covered() {
    let store = TestStore::default();
    put(&store, 0..10, ONE_EPOCH).await;
    put_batches(&store, 10..20, ONE_EPOCH, &[], Vec::new()).await;
    put_batches(&store, 20..30, ONE_EPOCH, &[batch(22..24, 0)], Vec::new()).await;
    let log = open(&store).await;

    assert_eq!(streamed(&log, 5).await, [batch(5..10, 0), batch(22..24, 0)]);
    let page = log.read(24, 1000).await.unwrap();
    assert_eq!((page.batches.len(), page.next_offset), (0, 30));
}

#[tokio::test(start_paused = true)]
async fn overlapping_segments_give_each_offset_once() {
    let store = TestStore::default();
    put(&store, 10..90, &[(0, 10)]).await;
    let log = open(&store).await;
    put(&store, 5..101, &[(0, 5)]).await;
    log.refresh().await.unwrap();

    let all = batches(5..101, ONE_EPOCH);
    assert_eq!(paged(&log, 5, 400).await, all);
    for from in 5..=101 {
        assert_eq!(
            streamed(&log, from).await,
            from_offset(&all, from),
            "from {from}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_dead_tail_is_never_served() {
    let store = TestStore::default();
    put_all(&store, &[0, 100, 201], ONE_EPOCH).await;
    put(&store, 150..180, FORKED).await;
    let log = open(&store).await;

    assert_eq!(extent(&log).await, 0..180);
    assert_eq!(streamed(&log, 140).await, batches(140..180, FORKED));
    assert_eq!(paged(&log, 140, 1 << 20).await, batches(140..180, FORKED));
    assert_eq!(
        log.offset_for_timestamp(timestamp(179)).await.unwrap(),
        Some(179)
    );
    assert_eq!(
        log.offset_for_timestamp(timestamp(180)).await.unwrap(),
        None
    );
}

#[tokio::test(start_paused = true)]
async fn the_hosts_history_wins_over_the_buckets() {
    let store = TestStore::default();
    put(&store, 0..201, ONE_EPOCH).await;
    let log = open(&store).await;
    log.set_history(history(FORKED));

    assert_eq!(streamed(&log, 140).await, batches(140..150, ONE_EPOCH));
    assert_fails(log.read(160, 1).await, ErrorKind::BeyondEnd, "log end 150");
}

#[tokio::test(start_paused = true)]
async fn a_stream_follows_a_fork_ahead_of_it_and_fails_at_one_behind_it() {
    let store = TestStore::default();
    put(&store, 0..200, ONE_EPOCH).await;
    let log = open(&store).await;
    let mut before = log.batches(100);
    let mut past = log.batches(160);
    assert_eq!(before.try_next().await.unwrap(), Some(batch(100..105, 0)));
    assert_eq!(past.try_next().await.unwrap(), Some(batch(160..165, 0)));

    put(&store, 150..220, FORKED).await;
    log.refresh().await.unwrap();

    let rest: Vec<_> = before.try_collect().await.unwrap();
    assert_eq!(rest, batches(105..220, FORKED));
    let error = assert_fails(past.try_next().await, ErrorKind::Diverged, "orders-0");
    assert_eq!(error.offsets(), Some(150..165));
}

#[tokio::test(start_paused = true)]
async fn caught_up_below_the_start_and_beyond_the_end_are_distinct() {
    let store = TestStore::default();
    put(&store, 100..200, ONE_EPOCH).await;
    let log = open(&store).await;

    let page = log.read(200, 1000).await.unwrap();
    assert_eq!((page.batches.len(), page.next_offset), (0, 200));
    let error = assert_fails(log.read(40, 1000).await, ErrorKind::BelowStart, "orders-0");
    assert_eq!(error.offsets(), Some(40..100));
    assert_fails(log.read(201, 1000).await, ErrorKind::BeyondEnd, "orders-0");
}

#[tokio::test(start_paused = true)]
async fn a_page_has_the_batches_that_fit_and_at_least_one() {
    let store = TestStore::default();
    put(&store, 0..100, ONE_EPOCH).await;
    let log = open(&store).await;
    let three = batches(10..25, ONE_EPOCH);
    let size = joined(&three).len();

    for (max_bytes, count) in [(0, 1), (size - 1, 2), (size, 3), (size + 1, 3)] {
        let page = log.read(12, max_bytes).await.unwrap();
        assert_eq!(page.batches, three[..count], "{max_bytes} bytes");
        assert_eq!(page.next_offset, three[count - 1].next_offset());
    }
}

#[tokio::test(start_paused = true)]
async fn an_unfinished_copy_is_neither_read_nor_prefetched() {
    let store = TestStore::default();
    let catalog = Arc::new(MemoryCatalog::new());
    for segment in put_all(&store, &[0, 100, 150], ONE_EPOCH).await {
        catalog.add(segment).await.unwrap();
    }
    let unfinished = put(&store, 100..300, ONE_EPOCH).await;
    let started = unfinished.to_builder().state(SegmentState::CopyStarted);
    catalog.add(started.build().unwrap()).await.unwrap();
    let log = RemoteLog::new(Arc::new(stack(&store)), catalog, partition());

    assert_eq!(streamed(&log, 0).await, batches(0..150, ONE_EPOCH));
    sleep(secs(5)).await;
    let id = unfinished.id().to_string();
    assert!(store.gets("").iter().all(|get| !get.key.contains(&id)));
}

#[tokio::test(start_paused = true)]
async fn a_read_goes_on_when_segments_are_replaced_under_it() {
    let store = TestStore::default();
    let old = put_all(&store, &[0, 100, 200], ONE_EPOCH).await;
    // So that a part of a block is served.
    crate::support::segments::strip_checksums(&store.objects()).await;
    let log = open_uncached(&store, &partition()).await;
    // The rest of the body is asked for only once the object is gone.
    store.inject(Fault::CutBody(1000), 1, |request| {
        request.key.ends_with(LOG)
    });
    let mut stream = log.batches(0);
    assert_eq!(stream.try_next().await.unwrap(), Some(batch(0..5, 0)));

    let new = put_all(&store, &[0, 100, 200], ONE_EPOCH).await;
    for segment in &old {
        remove(&store, segment).await;
    }

    let rest: Vec<_> = stream.try_collect().await.unwrap();
    assert_eq!(rest, batches(5..200, ONE_EPOCH));
    assert_eq!(store.gets(&key(&new[0], LOG)).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn small_reads_with_an_empty_index_download_and_scan_each_byte_once() {
    let store = TestStore::default();
    let all = batches(0..2000, ONE_EPOCH);
    let segment = put_batches(&store, 0..2000, ONE_EPOCH, &all, Vec::new()).await;
    let spy = Spy::on(stack(&store));

    assert_eq!(paged(&spy.log(&store).await, 0, 1).await, all);

    let mut position = 0;
    assert_eq!(spy.fetches().len(), all.len());
    for (fetch, batch) in spy.fetches().iter().zip(&all) {
        assert_eq!(fetch.start, position, "the read of {batch:?}");
        position += batch.size() as u64;
    }
    assert_eq!(store.pulled(LOG), segment.size());
}

#[tokio::test(start_paused = true)]
async fn a_read_in_the_middle_starts_where_the_index_says() {
    let store = TestStore::default();
    put(&store, 0..1000, ONE_EPOCH).await;
    let spy = Spy::on(store.bucket());

    let page = spy.log(&store).await.read(902, 1).await.unwrap();

    assert_eq!(page.batches, [batch(900..905, 0)]);
    let starts: Vec<_> = spy.fetches().iter().map(|fetch| fetch.start).collect();
    assert_eq!(starts, [joined(&batches(0..895, ONE_EPOCH)).len() as u64]);
}

#[tokio::test(start_paused = true)]
async fn a_catalog_that_cannot_be_loaded_is_not_taken_for_empty() {
    let store = TestStore::default();
    put(&store, 0..100, ONE_EPOCH).await;
    let log = unloaded(&store, &partition());

    store.set_rule(|request| match request.operation {
        Operation::List => Fault::Denied,
        _ => Fault::None,
    });
    assert_fails(log.refresh().await, ErrorKind::PermissionDenied, "");
    let errors = [
        log.read(50, 1).await.unwrap_err(),
        log.read(500, 1).await.unwrap_err(),
        log.batches(0).try_next().await.unwrap_err(),
        log.committed_batches(0).try_next().await.unwrap_err(),
        log.offset_for_timestamp(0).await.unwrap_err(),
        log.aborted_transactions(0..10).await.unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
    }

    store.heal();
    log.refresh().await.unwrap();
    assert_eq!(streamed(&log, 50).await, batches(50..100, ONE_EPOCH));
}

#[tokio::test(start_paused = true)]
async fn a_refusal_by_the_store_is_not_taken_for_missing_data() {
    let store = TestStore::default();
    put(&store, 0..100, ONE_EPOCH).await;
    let log = open(&store).await;
    store.set_rule(|_| Fault::Denied);

    for offset in [0, 50] {
        assert_fails(log.read(offset, 1).await, ErrorKind::PermissionDenied, "");
    }
    assert_fails(
        log.offset_for_timestamp(0).await,
        ErrorKind::PermissionDenied,
        "",
    );
}

#[tokio::test(start_paused = true)]
async fn a_follower_sees_what_is_tiered_later() {
    let store = TestStore::default();
    let log = open(&store).await;
    assert_eq!(extent(&log).await, 0..0);

    put(&store, 0..100, ONE_EPOCH).await;
    view_when(&log, |view| view.high_watermark == 100).await;
    assert_eq!(streamed(&log, 0).await, batches(0..100, ONE_EPOCH));
}

#[tokio::test(start_paused = true)]
async fn a_plain_storage_manager_is_given_the_next_live_segment() {
    let store = TestStore::default();
    let old = put_all(&store, &[0, 100, 200, 300], ONE_EPOCH).await;
    let new = put(&store, 120..250, FORKED).await;
    let spy = Spy::on(store.bucket());

    assert_eq!(
        streamed(&spy.log(&store).await, 0).await,
        batches(0..250, FORKED)
    );

    let hints: Vec<_> = spy
        .fetches()
        .iter()
        .map(|fetch| (fetch.segment, fetch.next))
        .collect();
    let [first, second, last] = [old[0].id(), old[1].id(), new.id()];
    assert_eq!(
        hints,
        [(first, Some(second)), (second, Some(last)), (last, None)]
    );
}

/// How long a steady reader waits for the first batch of each segment, once it is under way.
async fn waits_at_borders(mode: PrefetchMode) -> Vec<Duration> {
    const SEGMENTS: i64 = 12;
    const BATCHES: i64 = 16;
    let store = TestStore::default();
    let wide = |offset| {
        BatchBuilder::new(offset, 0)
            .record(0, None, Some(&[7; 4096]))
            .build()
            .unwrap()
    };
    for base in (0..SEGMENTS).map(|number| number * BATCHES) {
        let batches: Vec<Batch> = (base..base + BATCHES).map(wide).collect();
        put_batches(
            &store,
            base..base + BATCHES,
            ONE_EPOCH,
            &batches,
            Vec::new(),
        )
        .await;
    }
    let store = store.with_first_byte(LATENCY);
    let segue = Segue::new(store.bucket(), &PrefetchOptions::default().mode(mode)).unwrap();
    let log = segue.log("orders-0").await.unwrap();

    let mut waits = Vec::new();
    for offset in 0..SEGMENTS * BATCHES {
        let (page, wait) = timed(log.read(offset, 1)).await;
        assert_eq!(page.unwrap().batches, [wide(offset)]);
        if offset % BATCHES == 0 && offset >= 2 * BATCHES {
            waits.push(wait);
        }
        sleep(ms(10)).await;
    }
    waits
}

#[tokio::test(start_paused = true)]
async fn a_steady_reader_does_not_wait_at_borders() {
    assert_eq!(
        waits_at_borders(PrefetchMode::Across).await,
        [Duration::ZERO; 10]
    );
    let within = waits_at_borders(PrefetchMode::Within).await;
    assert!(within.iter().all(|wait| *wait >= LATENCY), "{within:?}");
}
