//! Damage anywhere in a bucket gives the right bytes or an error, and `verify` finds it.

use bytes::Bytes;
use futures::TryStreamExt;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use segue::ErrorKind::Corrupt;
use segue::format::{Batch, BatchBuilder};
use segue::log::Tiering;
use segue::plugin::Plugin;
use segue::prefetch::PrefetchOptions;
use segue::storage::{IndexType, RemoteStorageManager, StoreOptions};
use segue::{Result, Segue};

use crate::log::fixtures::{Folder, ONE_EPOCH, timestamp};
use crate::support::segments::{
    INDEXES, LOG, Layout, MANIFEST, Segment, get_object, key, keys, partition, put_object,
    read_all, read_index,
};
use crate::support::store::{Fault, TestStore};
use crate::support::{KIB, assert_fails};

const BLOCK: usize = 64 << 10;

/// A cluster's folder whose first segment has four blocks. Each segment has a commit and an abort.
fn folder(segments: i64) -> Folder {
    let folder = Folder::orders(&[], ONE_EPOCH);
    let mut random = SmallRng::seed_from_u64(1);
    for base in (0..segments * 10).step_by(10) {
        let batch = |offset: i64| match offset % 10 {
            8 => BatchBuilder::commit(offset, 0, 0, timestamp(offset)),
            9 => BatchBuilder::abort(offset, 0, 1, timestamp(offset)),
            _ => {
                let mut value = vec![0; if base == 0 { 30_000 } else { 700 }];
                random.fill(&mut value[..]);
                let builder = BatchBuilder::new(offset, 0).transactional(offset % 2);
                builder
                    .record(timestamp(offset), None, Some(&value))
                    .build()
            }
        };
        let batches: Result<Vec<_>> = (base..base + 10).map(batch).collect();
        folder.append(base, &batches.unwrap());
    }
    folder.append(segments * 10, &[]);
    folder.set_high_watermark(segments * 10);
    std::fs::write(
        folder.path().with_file_name("meta.properties"),
        "cluster.id=a\n",
    )
    .unwrap();
    folder
}

struct Site {
    store: TestStore,
    options: StoreOptions,
    segments: Vec<Segment>,
}

impl Site {
    async fn new(options: StoreOptions, segments: i64) -> Self {
        let mut site = Self {
            store: TestStore::default(),
            options,
            segments: Vec::new(),
        };
        let log = site.stack().log_by_id(partition()).await.unwrap();
        let folder = folder(segments);
        let report = Tiering::new(&log).upload(&folder.open().await).await;
        site.segments = report.unwrap().uploaded;
        site
    }

    fn stack(&self) -> Segue {
        let bucket = self.store.bucket_with(&self.options);
        Segue::new(bucket, &PrefetchOptions::default()).unwrap()
    }

    /// The outcome of every way to read `segment`, and the log.
    async fn read(&self, segment: &Segment) -> Vec<Result<Bytes>> {
        let segue = self.stack();
        let mut all = Vec::new();
        let plugin = Plugin::start(segue.clone()).await;
        let middle = segment.size() / 2;
        for storage in [segue.bucket() as &dyn RemoteStorageManager, &segue] {
            for (start, end) in [(0, None), (middle, Some(middle + 9))] {
                let read = async {
                    storage
                        .fetch_range(segment, start, end)
                        .await?
                        .into_bytes()
                        .await
                };
                all.push(read.await);
            }
        }
        all.push(async { plugin.fetch(segment, 0, None).await?.into_bytes().await }.await);
        for index in IndexType::ALL {
            all.push(plugin.fetch_index(segment, *index).await);
        }
        let log = segue.log_by_id(partition()).await.unwrap();
        for batches in [log.batches(0), log.committed_batches(0), log.batches(5)] {
            let batches: Result<Vec<Batch>> = batches.try_collect().await;
            all.push(batches.map(|batches| crate::log::fixtures::joined(&batches).into()));
        }
        let found = log
            .offset_for_timestamp(timestamp(segment.start_offset() + 6))
            .await;
        all.push(found.map(|offset| format!("{offset:?}").into()));
        all
    }

    /// Reads and verifies with `damaged` in place of the object at `key`.
    async fn assert_found(&self, key: &str, damaged: Vec<u8>, what: &str) {
        let objects = self.store.objects();
        let is_own = |s: &&Segment| key.contains(&s.id().to_string());
        let segment = self
            .segments
            .iter()
            .find(is_own)
            .unwrap_or(&self.segments[0]);
        let sound = get_object(&objects, key).await;
        let right = self.read(segment).await;
        put_object(&objects, key, damaged).await;
        for (way, (found, right)) in self.read(segment).await.into_iter().zip(right).enumerate() {
            match found {
                Ok(found) => assert!(
                    found == right.unwrap(),
                    "{key}, {what}: read {way} is wrong"
                ),
                Err(error) => assert_eq!(error.kind(), Corrupt, "{key}, {what}: {error}"),
            }
        }
        let found = self.stack().verify(&partition(), |_, _| {}).await.unwrap();
        assert!(!found.problems.is_empty(), "{key}, {what}: it is verified");
        put_object(&objects, key, sound).await;
    }

    /// `block` is the stored size of one.
    async fn assert_any_damage_is_found(&self, flips: usize, block: usize) {
        let objects = self.store.objects();
        let mut random = SmallRng::seed_from_u64(2);
        let found = self.stack().verify(&partition(), |_, _| {}).await.unwrap();
        assert!(found.problems.is_empty(), "{found:?}");
        let is_plenty = |key: &str| {
            self.segments[2..]
                .iter()
                .any(|s| key.contains(&s.id().to_string()))
        };
        for key in keys(&objects).await.iter().filter(|key| !is_plenty(key)) {
            let sound = get_object(&objects, key).await.to_vec();
            for _ in 0..flips {
                let bit = random.random_range(0..sound.len() * 8);
                let mut damaged = sound.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                self.assert_found(key, damaged, &format!("bit {bit}")).await;
            }
            if sound.len() > 3 * block {
                let mut swapped = sound.clone();
                swapped[block..3 * block].rotate_left(block);
                self.assert_found(key, swapped, "two blocks swapped").await;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn any_flipped_bit_or_swapped_block_is_found_in_every_kind_of_object() {
    let site = Site::new(StoreOptions::default(), 17).await;
    let keys = keys(&site.store.objects()).await;
    for kind in ["owners/", ".record", "0-summary"] {
        assert!(keys.iter().any(|key| key.contains(kind)), "{kind}");
    }
    site.assert_any_damage_is_found(10, BLOCK).await;
}

#[cfg(all(feature = "zstd", feature = "encryption"))]
#[tokio::test(start_paused = true)]
async fn so_it_is_in_compressed_and_encrypted_segments() {
    use crate::transforms::{CHUNK, both, compressed, encrypted};

    // Random bytes do not compress, so every chunk has the same stored size.
    for (options, overhead) in [(compressed(), 14), (encrypted(), 28), (both(), 38)] {
        let site = Site::new(options, 2).await;
        site.assert_any_damage_is_found(2, CHUNK as usize + overhead)
            .await;
    }
}

#[tokio::test(start_paused = true)]
async fn every_bit_of_a_manifest_is_checked() {
    let store = TestStore::default();
    let segment = store.add(Layout::Kafka, 0, KIB).await;
    let objects = store.objects();
    let key = key(&segment, MANIFEST);
    let bucket = store.bucket();
    let sound = get_object(&objects, &key).await;
    for bit in 0..sound.len() * 8 {
        let mut damaged = sound.to_vec();
        damaged[bit / 8] ^= 1 << (bit % 8);
        put_object(&objects, &key, damaged).await;
        assert_fails(bucket.prepare(&segment).await, Corrupt, "manifest");
    }
}

#[tokio::test(start_paused = true)]
async fn one_damaged_response_is_read_again_and_two_are_an_error() {
    let store = TestStore::default();
    let segment = store.add(Layout::Kafka, 0, 200 * KIB).await;
    for (suffix, at) in [(LOG, 0), (LOG, 150 * KIB), (INDEXES, 0), (MANIFEST, 100)] {
        let read = async || {
            let bucket = store.bucket();
            read_all(&bucket, &segment).await?;
            read_index(&bucket, &segment, IndexType::Offset).await
        };
        store.inject(Fault::FlipAt(at), 1, move |get| get.key.ends_with(suffix));
        read().await.unwrap();
        store.inject(Fault::FlipAt(at), 4, move |get| get.key.ends_with(suffix));
        assert_fails(read().await, Corrupt, "checksum");
    }
}

#[tokio::test(start_paused = true)]
async fn a_cold_read_asks_for_whole_blocks_beside_the_manifest_and_for_nothing_else() {
    let store = TestStore::default().with_first_byte(crate::log::harness::LATENCY);
    let segment = store.add(Layout::Kafka, 0, 200 * KIB).await;
    let bucket = store.bucket();
    let start = 100 * KIB;
    let read = crate::support::segments::read(&bucket, &segment, None, start, Some(start + 9));
    assert_eq!(read.await.unwrap(), 10);
    assert_eq!(store.ranges(LOG), [(64 * KIB, 128 * KIB)]);
    let requests = store.requests();
    assert_eq!((requests.len(), requests[0].at), (2, requests[1].at));
}
