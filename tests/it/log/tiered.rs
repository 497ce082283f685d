//! A hot log and its cold tier as one.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use segue::format::Batch;
use segue::log::{LocalLog, LogSource, LogView, Page, Retention, TieredLog, Tiering};
use segue::storage::TopicIdPartition;
use segue::{ErrorKind, Result};

use super::fixtures::{self, CHECKPOINT, Epochs, Folder, ONE_EPOCH, joined};
use super::harness::{
    FORKED, extent, history, open, open_uncached, paged, put, put_all, unloaded, view_when,
};
use crate::support::formats::{tested, tested_header};
use crate::support::segments::{LOG, partition};
use crate::support::store::{Fault, TestStore};
use crate::support::{assert_fails, ms, timed};

fn batches(offsets: Range<i64>, epochs: Epochs<'_>) -> Vec<Batch> {
    fixtures::batches(offsets, epochs)
        .into_iter()
        .map(tested)
        .collect()
}

/// Tiers a segment behind the back of any open log.
async fn upload(store: &TestStore, offsets: Range<i64>, epochs: Epochs<'_>) {
    let bytes = [tested_header(), &joined(&batches(offsets.clone(), epochs))].concat();
    let file = tempfile::NamedTempFile::new().unwrap();
    let tiering = Tiering::new(&open(store).await);
    std::fs::write(&file, bytes).unwrap();
    let offsets = offsets.start..=offsets.end - 1;
    let history = history(epochs);
    tiering
        .upload_segment(&file, offsets, &history)
        .await
        .unwrap();
}

/// A folder's log, in the format that is tested.
async fn local(folder: &Folder) -> Arc<Host> {
    host(folder, None).await
}

async fn host(folder: &Folder, view: Option<LogView>) -> Arc<Host> {
    let files = LocalLog::open(folder.path()).await.unwrap();
    Arc::new(Host { files, view })
}

async fn join(folder: &Folder, store: &TestStore) -> TieredLog {
    TieredLog::new(local(folder).await, open(store).await).unwrap()
}

struct Host {
    files: LocalLog,
    /// That of a broker's own hot log, which does not follow its files.
    view: Option<LogView>,
}

#[async_trait]
impl LogSource for Host {
    fn partition(&self) -> &TopicIdPartition {
        self.files.partition()
    }

    async fn view(&self) -> Result<LogView> {
        match &self.view {
            Some(view) => Ok(view.clone()),
            None => self.files.view().await,
        }
    }

    async fn read(&self, offset: i64, max_bytes: usize) -> Result<Page> {
        let page = self.files.read(offset, max_bytes).await?;
        let batches = page.batches.into_iter().map(tested).collect();
        Ok(Page::new(batches, page.next_offset))
    }

    async fn changed(&self, seen: &LogView) -> Result<()> {
        self.files.changed(seen).await
    }
}

#[tokio::test(start_paused = true)]
async fn a_reader_goes_from_cold_to_hot_and_prefers_the_hot_copy() {
    let store = TestStore::default();
    put_all(&store, &[0, 100, 200, 300], FORKED).await;
    let folder = Folder::orders(&[200, 300, 350], &[(1, 200)]);
    let log = join(&folder, &store).await;

    let view = log.view().await.unwrap();
    assert_eq!(
        (view.start, view.local_start, view.high_watermark),
        (0, 200, 350)
    );
    assert_eq!(view.history.entries(), FORKED);
    assert_eq!(paged(&log, 200, 500).await, batches(200..350, FORKED));
    assert!(store.gets(LOG).is_empty());
    assert_eq!(paged(&log, 0, 500).await, batches(0..350, FORKED));
}

#[tokio::test(start_paused = true)]
async fn no_offset_is_lost_or_repeated_while_segments_are_tiered_and_deleted() {
    const EPOCHS: Epochs<'static> = &[(0, 0), (3, 35), (4, 90)];
    const SEGMENT: i64 = 20;
    for seed in 0..8 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let store = TestStore::default();
        let folder = Folder::orders(&[0, 0], EPOCHS);
        let log = join(&folder, &store).await;
        let mut local_start = 0;
        let mut end = 0;
        let mut offset = 0;
        let mut read = Vec::new();
        for _ in 0..60 {
            match rng.random_range(0..6_u32) {
                0 | 1 => {
                    folder.append(
                        end / SEGMENT * SEGMENT,
                        &fixtures::batches(end..end + 10, EPOCHS),
                    );
                    end += 10;
                }
                2 if end > local_start + SEGMENT => {
                    upload(&store, local_start..local_start + SEGMENT, EPOCHS).await;
                    folder.remove_segment(local_start);
                    local_start += SEGMENT;
                }
                3 => log.changed(&log.view().await.unwrap()).await.unwrap(),
                _ => {
                    let page = log.read(offset, rng.random_range(1..500)).await;
                    let page = page.unwrap_or_else(|error| panic!("seed {seed}: {error:?}"));
                    offset = page.next_offset;
                    read.extend(page.batches);
                }
            }
        }
        view_when(&log, |view| view.high_watermark == end).await;
        read.extend(paged(&log, offset, 500).await);
        assert_eq!(read, batches(0..end, EPOCHS), "seed {seed}");
        assert_eq!(paged(&log, 0, 1 << 20).await, read, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn files_unlinked_before_the_local_start_moves_are_read_from_the_cold_tier() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 20, 40, 60], ONE_EPOCH);
    let view = LogView::new(0..60, history(ONE_EPOCH));
    let host = host(&folder, Some(view)).await;
    let logs = [
        join(&folder, &store).await,
        TieredLog::new(host, open(&store).await).unwrap(),
    ];
    for log in &logs {
        assert_eq!(log.view().await.unwrap().local_start, 0);
    }

    upload(&store, 0..20, ONE_EPOCH).await;
    upload(&store, 20..40, ONE_EPOCH).await;
    folder.remove_segment(0);
    folder.remove_segment(20);

    for log in &logs {
        assert_eq!(paged(log, 25, 300).await, batches(25..60, ONE_EPOCH));
    }
}

#[tokio::test(start_paused = true)]
async fn retention_that_passes_a_reader_is_an_error_with_the_lost_range() {
    let store = TestStore::default();
    let folder = Folder::orders(&[200, 250], ONE_EPOCH);
    put_all(&store, &[0, 100, 200], ONE_EPOCH).await;
    let cold = open_uncached(&store, &partition()).await;
    let log = TieredLog::new(local(&folder).await, cold).unwrap();
    assert_eq!(extent(&log).await, 0..250);

    for start in [100, 200] {
        open(&store)
            .await
            .apply_retention(Retention::BelowOffset(start))
            .await
            .unwrap();
        let lost = start - 90..start;
        let error = assert_fails(
            log.read(lost.start, 1).await,
            ErrorKind::BelowStart,
            "orders-0",
        );
        assert_eq!(error.offsets(), Some(lost));
        assert_eq!(extent(&log).await, start..250);
    }
}

#[tokio::test(start_paused = true)]
async fn offsets_in_neither_tier_are_missing() {
    let store = TestStore::default();
    let folder = Folder::orders(&[200, 250], ONE_EPOCH);
    put(&store, 0..100, ONE_EPOCH).await;
    let log = join(&folder, &store).await;

    assert_eq!(log.read(95, 1 << 20).await.unwrap().next_offset, 100);
    let error = assert_fails(log.read(100, 1).await, ErrorKind::Missing, "100 to 199");
    assert_eq!(error.offsets(), Some(100..200));
}

#[tokio::test(start_paused = true)]
async fn the_hot_logs_history_cuts_a_dead_tail_that_the_bucket_does_not_know_of() {
    let store = TestStore::default();
    let folder = Folder::orders(&[150, 250], &[(1, 150)]);
    put(&store, 0..200, ONE_EPOCH).await;

    assert_eq!(
        paged(&join(&folder, &store).await, 0, 1 << 20).await,
        batches(0..250, FORKED)
    );
}

#[tokio::test(start_paused = true)]
async fn an_empty_folder_with_no_checkpoint_does_not_revive_a_dead_branch() {
    let store = TestStore::default();
    let folder = Folder::orders(&[200, 200], FORKED);
    folder.remove_all(CHECKPOINT);
    put(&store, 0..200, ONE_EPOCH).await;
    put(&store, 150..200, FORKED).await;

    assert_eq!(
        paged(&join(&folder, &store).await, 140, 1 << 20).await,
        batches(140..200, FORKED)
    );
}

#[tokio::test(start_paused = true)]
async fn while_the_catalog_loads_hot_reads_work_and_cold_ones_wait() {
    let store = TestStore::default();
    let folder = Folder::orders(&[100, 150], ONE_EPOCH);
    put(&store, 0..100, ONE_EPOCH).await;
    let view = LogView::new(0..150, history(ONE_EPOCH)).with_local_start(100);
    let host = host(&folder, Some(view)).await;
    let cold = unloaded(&store, &partition());
    let log = TieredLog::new(host, cold).unwrap();
    store.set_rule(|_| Fault::Delay(ms(500)));

    let (hot, took) = timed(paged(&log, 100, 500)).await;
    assert_eq!((hot, took), (batches(100..150, ONE_EPOCH), ms(0)));
    assert_eq!(paged(&log, 0, 500).await, batches(0..150, ONE_EPOCH));
}

#[tokio::test(start_paused = true)]
async fn tiers_of_different_partitions_are_refused() {
    let folder = Folder::of_kafka("epochs-0");
    let joined = TieredLog::new(local(&folder).await, open(&TestStore::default()).await);
    assert_fails(joined, ErrorKind::InvalidInput, "epochs-0");
}
