//! The whole stack under real parallelism.

use futures::TryStreamExt;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use segue::prefetch::PrefetchOptions;
use segue::{RemoteStorageManager, Segue};
use tokio::task::JoinSet;

use crate::support::segments::{Layout, content, copy};
use crate::support::store::TestStore;

const BUDGET: u64 = 6 << 20;
const SEGMENT: u64 = 3 << 20;

#[tokio::test(flavor = "multi_thread", worker_threads = 16)]
async fn readers_on_many_threads_get_their_own_bytes_while_buffers_are_reused() {
    let store = TestStore::default();
    let segments = Vec::from_iter((0..6).map(|number| Layout::Kafka.segment(number, SEGMENT)));
    let mut expected = Vec::new();
    for segment in &segments {
        copy(&store.bucket(), segment).await.unwrap();
        expected.push(content(segment, 0..SEGMENT));
    }
    let segue = Segue::new(store.bucket(), &PrefetchOptions::default().memory(BUDGET)).unwrap();
    let mut readers = JoinSet::new();
    for seed in 0..32 {
        let segue = segue.clone();
        let segments = segments.clone();
        let expected = expected.clone();
        readers.spawn(async move {
            let mut rng = SmallRng::seed_from_u64(seed);
            let mut kept = Vec::new();
            let mut index = 0;
            let mut position = SEGMENT;
            for _ in 0..40 {
                if position == SEGMENT || rng.random_bool(0.1) {
                    (index, position) = (rng.random_range(0..segments.len()), 0);
                }
                position = position.saturating_sub(rng.random_range(0..20_000));
                let segment = &segments[index];
                let next = segments.get(index + 1);
                let mut stream = segue
                    .fetch_log_segment(segment, next, position, None)
                    .await
                    .unwrap();
                let goal = SEGMENT.min(position + rng.random_range(1..1 << 20));
                while position < goal {
                    let piece = stream.try_next().await.unwrap().unwrap();
                    let right =
                        expected[index].slice(position as usize..position as usize + piece.len());
                    assert!(piece == right, "seed {seed}: {segment} at {position}");
                    position += piece.len() as u64;
                    kept.extend(rng.random_bool(0.05).then_some((piece, right)));
                }
                if rng.random_bool(0.02) {
                    segue.forget(segment);
                }
                assert!(segue.prefetcher().stats().bytes_held <= BUDGET);
            }
            assert!(
                kept.iter().all(|(piece, right)| piece == right),
                "a piece was overwritten"
            );
        });
    }
    readers.join_all().await;
}
