//! The contract of `RemoteStorageManager`, on every backend, with and without a prefetcher.

use std::sync::Arc;

use object_store::ObjectStore;
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use segue::ErrorKind::{Corrupt, InvalidInput, InvalidRange, NotFound};
use segue::format::{BatchBuilder, Uuid};
use segue::prefetch::{PrefetchOptions, Prefetcher};
use segue::storage::{
    Bucket, IndexType, LogSegmentData, RemoteStorageManager, StoreOptions, TopicIdPartition,
};
use tempfile::{NamedTempFile, TempDir};

use crate::support::assert_fails;
use crate::support::segments::{
    INDEXES, LOG, Layout, MANIFEST, Segment, TWO_PARTS, content, copy, delete_object, get_object,
    index_content, key, keys, listed, log_file, partition, put_object, read, read_all, read_index,
    segment_of,
};
#[cfg(feature = "s3")]
use crate::support::servers::Scratch;

enum Backend {
    Memory(Arc<InMemory>),
    Folder(TempDir),
    #[cfg(feature = "s3")]
    Cloud(Scratch),
}

/// An empty store.
struct Store {
    backend: Backend,
    prefetch: bool,
}

impl Store {
    fn memory(prefetch: bool) -> Self {
        let backend = Backend::Memory(Arc::default());
        Self { backend, prefetch }
    }

    fn folder(prefetch: bool) -> Self {
        let backend = Backend::Folder(TempDir::new().unwrap());
        Self { backend, prefetch }
    }

    #[cfg(feature = "s3")]
    fn cloud(scratch: Scratch, prefetch: bool) -> Self {
        let backend = Backend::Cloud(scratch);
        Self { backend, prefetch }
    }

    /// A new bucket with nothing cached, and the manager under test on top of it.
    async fn open_with(&self, options: StoreOptions) -> (Bucket, Box<dyn RemoteStorageManager>) {
        let bucket = match &self.backend {
            Backend::Memory(store) => Bucket::from_store(store.clone(), &options).unwrap(),
            Backend::Folder(folder) => Bucket::open(folder.path().to_str().unwrap(), &options)
                .await
                .unwrap(),
            #[cfg(feature = "s3")]
            Backend::Cloud(scratch) => scratch.open(options).await,
        };
        if !self.prefetch {
            return (bucket.clone(), Box::new(bucket));
        }
        let prefetcher = Prefetcher::new(Arc::new(bucket.clone()), &PrefetchOptions::default());
        (bucket, Box::new(prefetcher.unwrap()))
    }

    async fn open(&self) -> (Bucket, Box<dyn RemoteStorageManager>) {
        self.open_with(StoreOptions::default()).await
    }

    /// The store as another program sees it.
    fn objects(&self) -> Arc<dyn ObjectStore> {
        match &self.backend {
            Backend::Memory(store) => store.clone(),
            Backend::Folder(folder) => {
                Arc::new(LocalFileSystem::new_with_prefix(folder.path()).unwrap())
            }
            #[cfg(feature = "s3")]
            Backend::Cloud(scratch) => scratch.objects(),
        }
    }
}

#[cfg(feature = "s3")]
macro_rules! on_a_server {
    ($case:ident, $server:ident $(, #[$attribute:meta])?) => {
        #[tokio::test]
        $(#[$attribute])?
        async fn $server() {
            for prefetch in [false, true] {
                super::$case(Store::cloud(super::Scratch::$server(), prefetch)).await;
            }
        }
    };
}

macro_rules! on_every_backend {
    ($($case:ident,)+) => {$(
        mod $case {
            use super::Store;

            #[tokio::test]
            async fn in_memory() {
                super::$case(Store::memory(false)).await;
            }

            #[tokio::test]
            async fn in_memory_with_prefetch() {
                super::$case(Store::memory(true)).await;
            }

            #[tokio::test]
            async fn in_a_folder() {
                super::$case(Store::folder(false)).await;
            }

            #[tokio::test]
            async fn in_a_folder_with_prefetch() {
                super::$case(Store::folder(true)).await;
            }

            #[cfg(feature = "s3")]
            on_a_server!($case, localstack, #[ignore = "needs LocalStack: run localstack/test"]);
            #[cfg(feature = "s3")]
            on_a_server!($case, minio, #[ignore = "needs MinIO: run localstack/test"]);
            #[cfg(all(feature = "s3", feature = "azure"))]
            on_a_server!($case, azurite, #[ignore = "needs Azurite: run localstack/test"]);
            #[cfg(all(feature = "s3", feature = "gcs"))]
            on_a_server!($case, google_model);
        }
    )+};
}

on_every_backend! {
    a_check_finds_all_that_is_needed_and_leaves_nothing,
    a_range_is_inclusive_and_clamped_to_the_segment,
    a_range_outside_the_segment_is_refused,
    every_index_comes_back,
    of_a_segment_with_empty_indexes_only_the_transaction_index_is_not_found,
    an_empty_segment_reads_as_no_bytes,
    a_missing_segment_is_not_found,
    metadata_with_another_size_is_refused,
    a_lost_index_is_damage_and_not_absence,
    copy_and_delete_can_be_repeated,
    a_segment_in_several_parts_comes_back_whole,
    plain_keys_are_used_exactly_as_given,
    a_key_prefix_gets_no_slash,
    the_inventory_tells_segments_from_orphans_and_damage,
    a_recreated_topic_is_kept_apart_by_its_id,
}

async fn a_range_is_inclusive_and_clamped_to_the_segment(store: Store) {
    const SIZE: u64 = 300_000;
    let (_, storage) = store.open().await;
    for layout in Layout::BOTH {
        let segment = layout.segment(0, SIZE);
        copy(&*storage, &segment).await.unwrap();
        for (start, end, length) in [
            (4095, Some(4096), 2),
            (0, Some(0), 1),
            (SIZE - 1, Some(SIZE - 1), 1),
            (SIZE - 1, None, 1),
            (1, Some(SIZE - 2), SIZE - 2),
            (0, Some(SIZE - 1), SIZE),
            (0, Some(SIZE), SIZE),
            (7, Some(u64::MAX), SIZE - 7),
            (0, None, SIZE),
        ] {
            let found = read(&*storage, &segment, None, start, end).await.unwrap();
            assert_eq!(found, length, "{segment} from {start} to {end:?}");
        }
    }
}

async fn a_range_outside_the_segment_is_refused(store: Store) {
    let (_, storage) = store.open().await;
    for layout in Layout::BOTH {
        let segment = layout.segment(0, 100);
        copy(&*storage, &segment).await.unwrap();
        for (start, end, words) in [
            (100, None, "has 100 bytes"),
            (100, Some(200), "has 100 bytes"),
            (u64::MAX, None, "has 100 bytes"),
            (10, Some(9), "before its start"),
        ] {
            assert_fails(
                storage.fetch_range(&segment, start, end).await,
                InvalidRange,
                words,
            );
        }
    }
}

async fn every_index_comes_back(store: Store) {
    let (_, storage) = store.open().await;
    let segment = Layout::Kafka.segment(0, 100);
    copy(&*storage, &segment).await.unwrap();
    for index in IndexType::ALL {
        // An index is fetched in one way before the manifest is known, and in another after.
        storage.forget(&segment);
        read_index(&*storage, &segment, *index).await.unwrap();
        storage.forget(&segment);
        storage.prepare(&segment).await.unwrap();
        read_index(&*storage, &segment, *index).await.unwrap();
    }
    let plain = Layout::Plain.segment(0, 100);
    copy(&*storage, &plain).await.unwrap();
    assert_fails(
        storage.fetch_index(&plain, IndexType::Offset).await,
        NotFound,
        "offset index",
    );
}

async fn of_a_segment_with_empty_indexes_only_the_transaction_index_is_not_found(store: Store) {
    let (_, storage) = store.open().await;
    let batch = BatchBuilder::new(0, 0)
        .record(1, None, Some(b"only"))
        .build()
        .unwrap();
    let file = NamedTempFile::new().unwrap();
    std::fs::write(file.path(), batch.bytes()).unwrap();
    let segment = Layout::Kafka.segment(0, batch.bytes().len() as u64);
    let data = LogSegmentData::new(file.path()).with_index(IndexType::Offset, "");
    storage
        .copy_log_segment_data(&segment, &data)
        .await
        .unwrap();

    for index in IndexType::ALL {
        let found = storage.fetch_index(&segment, *index).await;
        if *index == IndexType::Transaction {
            assert_fails(found, NotFound, "no transaction index");
        } else {
            assert_eq!(found.unwrap(), "", "{index}");
        }
    }
    let stream = storage.fetch_range(&segment, 0, None).await.unwrap();
    assert_eq!(&stream.into_bytes().await.unwrap(), batch.bytes());

    let data = data.with_index(IndexType::Transaction, "");
    storage
        .copy_log_segment_data(&segment, &data)
        .await
        .unwrap();
    let given_empty = storage.fetch_index(&segment, IndexType::Transaction).await;
    assert_eq!(given_empty.unwrap(), "");
}

async fn an_empty_segment_reads_as_no_bytes(store: Store) {
    let (_, storage) = store.open().await;
    for layout in Layout::BOTH {
        let segment = layout.segment(0, 0);
        copy(&*storage, &segment).await.unwrap();
        read_all(&*storage, &segment).await.unwrap();
        assert_eq!(
            read(&*storage, &segment, None, 0, Some(9)).await.unwrap(),
            0
        );
        assert_fails(
            storage.fetch_range(&segment, 1, None).await,
            InvalidRange,
            "has 0 bytes",
        );
    }
}

async fn a_missing_segment_is_not_found(store: Store) {
    let (_, storage) = store.open().await;
    for layout in Layout::BOTH {
        let segment = layout.segment(0, 100);
        let error = assert_fails(
            storage.fetch_range(&segment, 0, None).await,
            NotFound,
            &key(&segment, ""),
        );
        assert!(!error.is_retryable());
    }
    let segment = Layout::Kafka.segment(0, 100);
    assert_fails(
        storage.fetch_index(&segment, IndexType::Offset).await,
        NotFound,
        MANIFEST,
    );

    // Without its manifest, a segment is an upload that has not finished.
    put_object(
        &store.objects(),
        &key(&segment, LOG),
        content(&segment, 0..100),
    )
    .await;
    assert_fails(
        storage.fetch_range(&segment, 0, None).await,
        NotFound,
        MANIFEST,
    );
}

async fn metadata_with_another_size_is_refused(store: Store) {
    let (_, storage) = store.open().await;
    for layout in Layout::BOTH {
        copy(&*storage, &layout.segment(0, 100)).await.unwrap();
        for size in [99, 101] {
            let outcome = storage.fetch_range(&layout.segment(0, size), 0, None).await;
            assert_fails(
                outcome,
                Corrupt,
                &format!("100 bytes, but its metadata says {size}"),
            );
        }
        let past_the_object = storage
            .fetch_range(&layout.segment(0, 200), 150, None)
            .await;
        assert_fails(past_the_object, Corrupt, "its metadata says");
    }
}

async fn a_lost_index_is_damage_and_not_absence(store: Store) {
    let (_, storage) = store.open().await;
    let segment = Layout::Kafka.segment(0, 100);
    copy(&*storage, &segment).await.unwrap();
    delete_object(&store.objects(), &key(&segment, INDEXES)).await;
    for _ in ["cold", "warm"] {
        let outcome = storage.fetch_index(&segment, IndexType::Transaction).await;
        assert_fails(outcome, Corrupt, "transaction index is gone");
    }
}

async fn copy_and_delete_can_be_repeated(store: Store) {
    let (_, storage) = store.open().await;
    let objects = store.objects();
    for layout in Layout::BOTH {
        let segment = layout.segment(0, 5000);
        for _ in 0..2 {
            copy(&*storage, &segment).await.unwrap();
            read_all(&*storage, &segment).await.unwrap();
        }
        let mut expected = [INDEXES, LOG, MANIFEST]
            .map(|suffix| key(&segment, suffix))
            .to_vec();
        expected.dedup();
        assert_eq!(keys(&objects).await, expected);
        for _ in 0..2 {
            storage.delete_log_segment_data(&segment).await.unwrap();
            assert_fails(
                read_all(&*storage, &segment).await,
                NotFound,
                "no such object",
            );
        }
        assert_eq!(keys(&objects).await, [""; 0]);
    }
}

async fn a_segment_in_several_parts_comes_back_whole(store: Store) {
    let (bucket, storage) = store.open().await;
    let segment = Layout::Kafka.segment(0, TWO_PARTS);
    copy(&*storage, &segment).await.unwrap();
    read_all(&*storage, &segment).await.unwrap();
    assert!(bucket.stats().bytes_uploaded > TWO_PARTS);
    assert!(bucket.stats().bytes_downloaded > TWO_PARTS);
}

async fn plain_keys_are_used_exactly_as_given(store: Store) {
    let (_, storage) = store.open().await;
    let objects = store.objects();
    for name in ["a~b", "100%", "a%2Fb", "a#b", "a b+c", "größe/日本語"] {
        let theirs = Segment::plain(&format!("theirs/{name}"), 100);
        put_object(&objects, &key(&theirs, LOG), content(&theirs, 0..100)).await;
        read_all(&*storage, &theirs).await.unwrap();
        storage.delete_log_segment_data(&theirs).await.unwrap();
        assert_fails(read_all(&*storage, &theirs).await, NotFound, name);

        let ours = Segment::plain(&format!("ours/{name}"), 100);
        copy(&*storage, &ours).await.unwrap();
        assert_eq!(
            get_object(&objects, &key(&ours, LOG)).await,
            content(&ours, 0..100)
        );
    }
}

async fn a_key_prefix_gets_no_slash(store: Store) {
    let (_, unprefixed) = store.open().await;
    let other = TopicIdPartition::new(Uuid::from_name(b"other"), "other", 0).unwrap();
    copy(&*unprefixed, &segment_of(&other, 0, 100))
        .await
        .unwrap();

    let (bucket, storage) = store
        .open_with(StoreOptions::default().key_prefix("tier-"))
        .await;
    let segment = Layout::Kafka.segment(0, 100);
    copy(&*storage, &segment).await.unwrap();
    let stored = get_object(&store.objects(), &format!("tier-{}", key(&segment, LOG))).await;
    assert_eq!(stored, content(&segment, 0..100));
    read_all(&*storage, &segment).await.unwrap();
    assert_eq!(bucket.partitions(None).await.unwrap(), [partition()]);
    assert_eq!(
        listed(&bucket, &partition()).await.unwrap().segments,
        [segment]
    );
}

async fn the_inventory_tells_segments_from_orphans_and_damage(store: Store) {
    let (bucket, storage) = store.open().await;
    let [first, second, unfinished, damaged] = [0, 1, 2, 3].map(|n| Layout::Kafka.segment(n, 100));
    // Partition 1's folder is a prefix of partition 10's, as text.
    let [one, ten] =
        [1, 10].map(|n| TopicIdPartition::new(partition().topic_id(), "orders", n).unwrap());
    let in_one = segment_of(&one, 0, 100);
    for segment in [&second, &first, &in_one, &segment_of(&ten, 0, 100)] {
        copy(&*storage, segment).await.unwrap();
    }
    let objects = store.objects();
    put_object(&objects, &key(&unfinished, LOG), "half").await;
    put_object(&objects, &key(&damaged, MANIFEST), "{").await;
    put_object(&objects, "not-a-topic/0/notes", "text").await;

    let inventory = listed(&bucket, &partition()).await.unwrap();
    assert_eq!(inventory.segments, [first, second]);
    assert_eq!(inventory.orphans, [(key(&unfinished, LOG), 4)]);
    let [unreadable] = &inventory.unreadable[..] else {
        panic!("{:?}", inventory.unreadable);
    };
    assert_fails::<()>(Err(unreadable.clone()), Corrupt, &key(&damaged, MANIFEST));
    assert_eq!(listed(&bucket, &one).await.unwrap().segments, [in_one]);
    assert_eq!(
        bucket.partitions(None).await.unwrap(),
        [partition(), one, ten]
    );
    assert!(bucket.partitions(Some("order")).await.unwrap().is_empty());
}

async fn a_recreated_topic_is_kept_apart_by_its_id(store: Store) {
    let (bucket, storage) = store.open().await;
    let name = partition().name().clone();
    assert_fails(bucket.find_partition(&name).await, NotFound, "orders-0");

    let reborn = name.clone().with_id(Uuid::from_name(b"orders again"));
    let old = Layout::Kafka.segment(0, 100);
    // Everything but the topic id is the same, so that only it can tell the two apart.
    let epochs = old.leader_epochs().clone();
    let new = Segment::builder(reborn.clone(), old.id(), 0..=99, 100, epochs)
        .build()
        .unwrap();
    let other = Layout::Kafka.segment(1, 100);
    let file = log_file(&other);
    let data = LogSegmentData::new(file.path())
        .with_index(IndexType::Offset, index_content(&other, IndexType::Offset));
    copy(&*storage, &old).await.unwrap();
    storage.copy_log_segment_data(&new, &data).await.unwrap();

    read_all(&*storage, &old).await.unwrap();
    read_index(&*storage, &old, IndexType::Offset)
        .await
        .unwrap();
    let stream = storage.fetch_range(&new, 0, None).await.unwrap();
    assert_eq!(stream.into_bytes().await.unwrap(), content(&other, 0..100));
    let index = storage.fetch_index(&new, IndexType::Offset).await.unwrap();
    assert_eq!(index, index_content(&other, IndexType::Offset));

    for id in [partition().topic_id(), reborn.topic_id()] {
        assert_fails(
            bucket.find_partition(&name).await,
            InvalidInput,
            &id.to_string(),
        );
    }
    storage.delete_log_segment_data(&old).await.unwrap();
    assert_eq!(bucket.find_partition(&name).await.unwrap(), reborn);
}

async fn a_check_finds_all_that_is_needed_and_leaves_nothing(store: Store) {
    let found = store.open().await.0.check().await;
    assert!(
        found.len() == 8 && found.iter().all(|found| found.problem.is_none()),
        "{found:#?}"
    );
    assert_eq!(keys(&store.objects()).await, [""; 0]);
}
