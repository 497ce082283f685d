//! The catalog in memory, and a host's own.

use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use segue::log::{Extent, MemoryCatalog, RemoteLog, Retention, SegmentCatalog, Tiering};
use segue::storage::SegmentState::{
    self, CopyFinished, CopyStarted, DeleteFinished, DeleteStarted,
};
use segue::storage::TopicIdPartition;
use segue::{ErrorKind, Result};
use tokio::time::sleep;

use super::fixtures::{Folder, ONE_EPOCH, batches};
use super::harness::{
    FORKED, LATENCY, describe, extent, open, put, put_all, remove, spans, stack, streamed, upload,
};
use crate::support::segments::{LOG, MANIFEST, Segment, key, partition, put_object};
use crate::support::store::{Fault, Operation, TestStore};
use crate::support::{assert_fails, timed};

const STATES: [SegmentState; 4] = [CopyStarted, CopyFinished, DeleteStarted, DeleteFinished];

fn in_state(segment: &Segment, state: SegmentState) -> Segment {
    segment.to_builder().state(state).build().unwrap()
}

fn has(segment: &Segment, epoch: i32, offset: i64) -> bool {
    segment.state() == CopyFinished
        && offset <= segment.end_offset()
        && segment.leader_epochs().epoch_at(offset) == Some(epoch)
}

#[tokio::test]
async fn a_segment_moves_only_through_kafkas_states_and_is_found_only_when_finished() {
    let legal: [&[SegmentState]; 3] = [
        &[CopyStarted, CopyFinished, DeleteStarted],
        &[CopyFinished, DeleteStarted],
        &[DeleteStarted, DeleteFinished],
    ];
    for (steps, allowed) in legal.into_iter().enumerate() {
        for to in STATES {
            let catalog = MemoryCatalog::new();
            let segment = describe(0..100, ONE_EPOCH, 1);
            catalog.add(in_state(&segment, CopyStarted)).await.unwrap();
            for state in &STATES[..=steps] {
                catalog.update(in_state(&segment, *state)).await.unwrap();
            }

            let outcome = catalog.update(in_state(&segment, to)).await;

            let now = if allowed.contains(&to) {
                outcome.unwrap();
                to
            } else {
                assert_fails(outcome, ErrorKind::InvalidInput, &segment.to_string());
                STATES[steps]
            };
            let listed = catalog.list(&partition()).await.unwrap();
            assert_eq!(listed.first().map_or(DeleteFinished, Segment::state), now);
            let found = catalog.find(&partition(), 0, 50).await.unwrap();
            assert_eq!(found.is_some(), now == CopyFinished, "{now:?}");
        }
    }
}

#[tokio::test]
async fn an_unknown_segment_cannot_be_updated_or_added_as_deleted() {
    let catalog = MemoryCatalog::new();
    let segment = describe(0..100, ONE_EPOCH, 1);
    let name = segment.to_string();
    assert_fails(
        catalog.add(in_state(&segment, DeleteStarted)).await,
        ErrorKind::InvalidInput,
        &name,
    );
    assert_fails(catalog.update(segment).await, ErrorKind::NotFound, &name);
    assert!(catalog.list(&partition()).await.unwrap().is_empty());
}

#[tokio::test]
async fn find_agrees_with_a_linear_search() {
    let partition = partition();
    for seed in 0..20 {
        let mut rng = SmallRng::seed_from_u64(seed);
        let catalog = MemoryCatalog::new();
        let mut model = Vec::<Segment>::new();
        for step in 0..40_i64 {
            if !model.is_empty() && rng.random_bool(0.3) {
                let chosen = rng.random_range(0..model.len());
                let next = if model[chosen].state() == CopyStarted {
                    CopyFinished
                } else {
                    DeleteStarted
                };
                model[chosen] = in_state(&model[chosen], next);
                catalog.update(model[chosen].clone()).await.unwrap();
            } else {
                // Even seeds mostly append, as a broker does.
                let start: i64 = if seed % 2 == 0 {
                    step * 4 + rng.random_range(0..6_i64)
                } else {
                    rng.random_range(0..160)
                };
                let end = start + rng.random_range(1..30_i64);
                let epochs = [(0, 0), (rng.random_range(1..3), rng.random_range(1..200))];
                let state = if rng.random_bool(0.2) {
                    CopyStarted
                } else {
                    CopyFinished
                };
                let segment = in_state(&describe(start..end, &epochs, 1), state);
                model.push(segment.clone());
                catalog.add(segment).await.unwrap();
            }
            for _ in 0..20 {
                let (epoch, offset): (i32, i64) =
                    (rng.random_range(0..3), rng.random_range(0..200));
                let what = format!("seed {seed}, step {step}, epoch {epoch}, offset {offset}");
                match catalog.find(&partition, epoch, offset).await.unwrap() {
                    Some(found) => assert!(
                        model.contains(&found) && has(&found, epoch, offset),
                        "{what}"
                    ),
                    None => assert!(!model.iter().any(|s| has(s, epoch, offset)), "{what}"),
                }
            }
            assert_eq!(
                catalog.extent(&partition).await.unwrap(),
                Extent::of(&model),
                "seed {seed}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_refresh_follows_the_bucket_and_reads_only_new_manifests() {
    let store = TestStore::default();
    let segments = put_all(&store, &[0, 10, 20], ONE_EPOCH).await;
    let log = open(&store).await;

    remove(&store, &segments[0]).await;
    put(&store, 20..30, ONE_EPOCH).await;
    log.refresh().await.unwrap();

    assert_eq!(spans(&log.segments().await.unwrap()), [(10, 20), (20, 30)]);
    assert_eq!(store.gets(MANIFEST).len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_refresh_does_not_undo_what_this_process_did_meanwhile() {
    let store = TestStore::default();
    let folder = Folder::orders(&[0, 10, 10], ONE_EPOCH);
    let log = open(&store).await;
    let folder = folder.open().await;
    let store = store.with_listing_pace(1, 20 * LATENCY);
    put_object(
        &store.objects(),
        &format!("orders-{}/0/notes", partition().topic_id()),
        "",
    )
    .await;
    store.set_rule(|request| match request.operation {
        Operation::Put => Fault::Delay(LATENCY),
        _ => Fault::None,
    });

    let tiering = Tiering::new(&log);
    let (uploaded, ()) = tokio::join!(tiering.upload(&folder), async {
        while store.count(Operation::Put) == 0 {
            sleep(LATENCY / 4).await;
        }
        log.refresh().await.unwrap();
    });

    uploaded.unwrap();
    assert_eq!(spans(&log.segments().await.unwrap()), [(0, 10)]);
}

#[tokio::test(start_paused = true)]
async fn manifests_are_loaded_many_at_a_time() {
    let store = TestStore::default();
    let borders = Vec::from_iter(0..=200);
    put_all(&store, &borders, ONE_EPOCH).await;
    let store = store.with_first_byte(LATENCY);

    let (log, took) = timed(open(&store)).await;

    assert_eq!(log.segments().await.unwrap().len(), 200);
    assert!(took <= 5 * LATENCY, "{took:?}");
}

/// The least that a host can write: the required methods, on a list, for one partition.
#[derive(Default)]
struct ListCatalog {
    all: Mutex<Vec<Segment>>,
    /// Whether it keeps only the fields that Kafka has.
    drops_notes: bool,
}

#[async_trait]
impl SegmentCatalog for ListCatalog {
    async fn add(&self, segment: Segment) -> Result<()> {
        self.update(segment).await
    }

    async fn update(&self, segment: Segment) -> Result<()> {
        let mut all = self.all.lock();
        let notes = segment.notes().filter(|_| !self.drops_notes);
        let segment = segment.to_builder().notes(notes).build()?;
        all.retain(|other| other.id() != segment.id());
        if segment.state() != DeleteFinished {
            all.push(segment);
        }
        all.sort_by_key(Segment::start_offset);
        Ok(())
    }

    async fn find(&self, _: &TopicIdPartition, epoch: i32, offset: i64) -> Result<Option<Segment>> {
        Ok(self
            .all
            .lock()
            .iter()
            .find(|segment| has(segment, epoch, offset))
            .cloned())
    }

    async fn list(&self, _: &TopicIdPartition) -> Result<Vec<Segment>> {
        Ok(self.all.lock().clone())
    }
}

#[tokio::test(start_paused = true)]
async fn a_hosts_own_catalog_serves_tiering_reads_and_retention() {
    let storage = Arc::new(stack(&TestStore::default()));
    let log = RemoteLog::new(storage, Arc::new(ListCatalog::default()), partition());
    for folder in [
        Folder::orders(&[0, 100, 200, 200], ONE_EPOCH),
        Folder::orders(&[0, 120, 250, 250], FORKED),
    ] {
        Tiering::new(&log)
            .upload(&folder.open().await)
            .await
            .unwrap();
    }
    assert_eq!(streamed(&log, 0).await, batches(0..250, FORKED));

    log.apply_retention(Retention::BelowOffset(150))
        .await
        .unwrap();
    assert_eq!(extent(&log).await, 120..250);
    assert_eq!(streamed(&log, 120).await, batches(120..250, FORKED));
}

#[tokio::test(start_paused = true)]
async fn a_catalog_that_would_forget_which_copy_is_compacted_is_given_none() {
    for drops_notes in [false, true] {
        let storage = Arc::new(stack(&TestStore::default()));
        let all = Mutex::default();
        let catalog = Arc::new(ListCatalog { all, drops_notes });
        let log = RemoteLog::new(storage, catalog.clone(), partition());
        let folder = Folder::orders(&[0, 90], ONE_EPOCH);
        folder.append(100, &[]);
        folder.set_cleaned_below(100);

        let outcome = Tiering::new(&log).upload(&folder.open().await).await;

        if drops_notes {
            assert_fails(outcome, ErrorKind::Unsupported, "notes");
        }
        assert_eq!(catalog.all.lock().is_empty(), drops_notes);
    }
}

#[tokio::test(start_paused = true)]
async fn a_listing_ends_although_compacted_segments_are_cut_short() {
    let store = TestStore::default();
    let folder = Folder::orders(&[], ONE_EPOCH);
    for base in [0, 20, 40] {
        folder.append(base, &batches(base..base + 10, ONE_EPOCH));
    }
    folder.append(60, &[]);
    folder.set_cleaned_below(60);
    upload(&store, &folder).await.unwrap();
    for segment in &open(&store).await.segments().await.unwrap()[1..] {
        put_object(&store.objects(), &key(segment, LOG), "short").await;
    }
    let store = store.with_first_byte(LATENCY);

    let (log, took) = tokio::time::timeout(1000 * LATENCY, timed(open(&store)))
        .await
        .unwrap();

    assert_eq!(log.segments().await.unwrap().len(), 3);
    assert!(took <= 10 * LATENCY, "{took:?}");
}
