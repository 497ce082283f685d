//! No changed byte is served, and no stated size is believed, even in a segment that has no checksums.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::TryStreamExt;
use segue::ErrorKind::{Corrupt, LimitExceeded, PermissionDenied};
use segue::storage::{IndexType, RemoteStorageManager};
use serde_json::{Value, json};

use super::*;
use crate::support::assert_fails;
use crate::support::segments::{
    INDEXES, LOG, Layout, MANIFEST, Segment, assert_content, copy, get_object, index_content, key,
    listed, put_object, read_all, strip_checksums,
};
use crate::support::store::TestStore;

async fn stored(options: StoreOptions, size: u64) -> (TestStore, Segment) {
    let store = TestStore::default();
    let segment = Layout::Kafka.segment(0, size);
    copy(&store.bucket_with(&options), &segment).await.unwrap();
    strip_checksums(&store.objects()).await;
    (store, segment)
}

async fn edit(store: &TestStore, segment: &Segment, change: impl FnOnce(&mut Value)) {
    let objects = store.objects();
    let key = key(segment, MANIFEST);
    let mut manifest = serde_json::from_slice(&get_object(&objects, &key).await).unwrap();
    change(&mut manifest);
    put_object(&objects, &key, manifest.to_string()).await;
}

/// `bytes` with one bit flipped, for each of its bytes.
fn flips(bytes: &[u8]) -> impl Iterator<Item = (usize, Vec<u8>)> {
    (0..bytes.len()).map(|at| {
        let mut flipped = bytes.to_vec();
        flipped[at] ^= 1 << (at % 8);
        (at, flipped)
    })
}

#[tokio::test]
async fn a_flipped_bit_in_a_chunk_is_an_error_before_any_of_that_chunk() {
    let (store, segment) = stored(encrypted().chunk_size(4 * KIB), 4 * KIB + 100).await;
    let bucket = store.bucket_with(&reader());
    let key = key(&segment, LOG);
    for (at, flipped) in flips(&get_object(&store.objects(), &key).await) {
        put_object(&store.objects(), &key, flipped).await;
        let mut served = 0;
        let outcome = async {
            let mut stream = bucket.fetch_range(&segment, 0, None).await?;
            while let Some(piece) = stream.try_next().await? {
                assert_content(&segment, served, &piece);
                served += piece.len() as u64;
            }
            Ok(())
        };
        assert_fails(outcome.await, Corrupt, "authentication tag");
        assert_eq!(served, at as u64 / (4 * KIB + 28) * 4 * KIB);
    }
}

#[tokio::test]
async fn a_flipped_bit_in_a_chunk_that_is_only_compressed_is_never_served() {
    let (store, segment) = stored(compressed(), 300).await;
    let bucket = store.bucket();
    let key = key(&segment, LOG);
    let mut errors = 0;
    let bytes = get_object(&store.objects(), &key).await;
    for (_, flipped) in flips(&bytes) {
        put_object(&store.objects(), &key, flipped).await;
        // A frame has a few bits that mean nothing, and `read_all` checks every byte.
        errors += usize::from(read_all(&bucket, &segment).await.is_err());
    }
    assert!(errors + 4 >= bytes.len());
}

#[tokio::test]
async fn a_flipped_bit_in_an_index_is_an_error_for_that_index() {
    let (store, segment) = stored(both(), 10).await;
    let bucket = store.bucket_with(&reader());
    let key = key(&segment, INDEXES);
    for (_, flipped) in flips(&get_object(&store.objects(), &key).await) {
        put_object(&store.objects(), &key, flipped).await;
        let mut failed = 0;
        for index in IndexType::ALL {
            match bucket.fetch_index(&segment, *index).await {
                Ok(bytes) => assert_eq!(bytes, index_content(&segment, *index)),
                Err(error) => failed += u32::from(error.kind() == Corrupt),
            }
        }
        assert_eq!(failed, 1);
    }
}

#[tokio::test]
async fn a_flipped_bit_in_the_wrapped_key_or_the_aad_opens_nothing() {
    let (store, segment) = stored(both(), 10).await;
    let bucket = store.bucket_with(&reader());
    let mut original = Value::Null;
    edit(&store, &segment, |manifest| {
        original = manifest["encryption"].clone()
    })
    .await;
    for (field, start, kind) in [("dataKey", "a:", PermissionDenied), ("aad", "", Corrupt)] {
        let bytes = BASE64_STANDARD
            .decode(&original[field].as_str().unwrap()[start.len()..])
            .unwrap();
        for (_, flipped) in flips(&bytes).step_by(5) {
            let mut changed = original.clone();
            changed[field] = json!(format!("{start}{}", BASE64_STANDARD.encode(flipped)));
            edit(&store, &segment, |manifest| {
                manifest["encryption"] = changed
            })
            .await;
            bucket.forget(&segment);
            assert_fails(bucket.fetch_range(&segment, 0, None).await, kind, "");
        }
    }
}

/// A zstd frame that states `size` bytes, and has `content` in one raw block.
fn frame(size: u64, content: &[u8]) -> Vec<u8> {
    let block = (content.len() as u32) << 3 | 1;
    [
        &[0x28, 0xb5, 0x2f, 0xfd, 0xc0, 0x00][..],
        &size.to_le_bytes(),
        &block.to_le_bytes()[..3],
        content,
    ]
    .concat()
}

#[tokio::test]
async fn a_false_size_is_refused_before_memory_is_taken_for_it() {
    let table = |size, sizes: &[u32]| {
        json!(BASE64_STANDARD.encode(frame(
            size,
            &Vec::from_iter(sizes.iter().flat_map(|n| n.to_be_bytes()))
        )))
    };
    for (changes, kind, words) in [
        (
            vec![("transformedChunks", table(1 << 50, &[1, 30]))],
            Corrupt,
            "states 1125899906842624 bytes",
        ),
        (
            vec![("transformedChunks", table(8, &[u32::MAX, 30]))],
            Corrupt,
            "sizes of 1 chunks",
        ),
        (
            vec![("transformedChunks", table(8, &[1, u32::MAX]))],
            Corrupt,
            "cannot be stored in",
        ),
        (
            vec![
                ("originalChunkSize", json!(0)),
                ("originalFileSize", json!(i32::MAX)),
            ],
            LimitExceeded,
            "chunks",
        ),
        (
            vec![
                ("originalChunkSize", json!(u64::MAX)),
                ("originalFileSize", json!(i32::MAX)),
            ],
            LimitExceeded,
            "a chunk has",
        ),
    ] {
        let (store, segment) = stored(compressed(), 100).await;
        let change = |manifest: &mut Value| {
            changes
                .into_iter()
                .for_each(|(name, value)| manifest["chunkIndex"][name] = value)
        };
        edit(&store, &segment, change).await;
        let listed = listed(&store.bucket(), segment.partition())
            .await
            .unwrap()
            .segments;
        assert_fails(
            store.bucket().fetch_range(&listed[0], 0, None).await,
            kind,
            words,
        );
    }
    for (stated, content, words) in [
        (1 << 50, 100, "states"),
        (100, 99, "frame"),
        (100, 101, "frame"),
    ] {
        let (store, segment) = stored(compressed(), 100).await;
        let chunk = frame(stated, &vec![0; content]);
        let sizes = table(8, &[1, chunk.len() as u32]);
        edit(&store, &segment, |manifest| {
            manifest["chunkIndex"]["transformedChunks"] = sizes
        })
        .await;
        put_object(&store.objects(), &key(&segment, LOG), chunk).await;
        assert_fails(read_all(&store.bucket(), &segment).await, Corrupt, words);
    }
}
