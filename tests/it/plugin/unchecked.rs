//! Segments with no checksums, read as Kafka reads them.

use bytes::{Buf, Bytes};
use futures::TryStreamExt;
use segue::ErrorKind::NotFound;
use segue::Result;
use segue::format::{Batch, BatchBuilder};
use segue::plugin::Plugin;
use segue::storage::IndexType;

use super::verify;
use crate::log::fixtures::{Folder, ONE_EPOCH, timestamp};
use crate::log::harness::{open, stack, upload};
use crate::support::segments::{
    INDEXES, LOG, Segment, get_object, key, put_object, strip_checksums,
};
use crate::support::store::TestStore;

/// The second of two segments. Its batches are 2 KiB apart, so every third is indexed. One of its aborts began in
/// the first.
async fn stored() -> (TestStore, Segment) {
    let store = TestStore::default();
    let folder = Folder::orders(&[], ONE_EPOCH);
    for offset in 0..20 {
        let data = BatchBuilder::new(offset, 0).record(timestamp(offset), None, Some(&[0; 2000]));
        let batch = match offset {
            9 | 17 => BatchBuilder::abort(offset, 0, 1, timestamp(offset)),
            12 => BatchBuilder::commit(offset, 0, 1, timestamp(offset)),
            _ => data.transactional(1).build(),
        };
        folder.append(if offset < 4 { 0 } else { 4 }, &[batch.unwrap()]);
    }
    folder.append(20, &[]);
    let segment = upload(&store, &folder).await.unwrap().uploaded.remove(1);
    strip_checksums(&store.objects()).await;
    (store, segment)
}

/// The place in the last entry whose key is at most `target`.
fn look_up(index: &[u8], key_bytes: usize, target: i64) -> i64 {
    let entries = index
        .chunks(key_bytes + 4)
        .map(|mut e| (e.get_int(key_bytes), e.get_int(4)));
    let entries = Vec::from_iter(entries);
    let below = entries.partition_point(|entry| entry.0 <= target);
    below.checked_sub(1).map_or(0, |last| entries[last].1)
}

/// The offsets that a consumer gets from `offset` on. Like Kafka, it believes each batch's offset and length.
async fn consume(plugin: &Plugin, segment: &Segment, offset: i64) -> Result<Vec<i64>> {
    let index = plugin.fetch_index(segment, IndexType::Offset).await?;
    let position = look_up(&index, 4, offset - segment.start_offset()) as u64;
    let mut bytes = plugin
        .fetch(segment, position, None)
        .await?
        .into_bytes()
        .await?;
    let mut offsets = Vec::new();
    while !bytes.is_empty() {
        let base = bytes.get_i64();
        let length = bytes.get_i32();
        bytes.advance(length as usize);
        offsets.extend((base >= offset).then_some(base));
    }
    Ok(offsets)
}

/// Each abort's producer and offsets.
async fn aborts(plugin: &Plugin, segment: &Segment) -> Result<Vec<[i64; 3]>> {
    let index = plugin.fetch_index(segment, IndexType::Transaction).await?;
    let entries = index.chunks(34).map(|entry| &entry[2..]);
    Ok(entries
        .map(|mut e| [e.get_i64(), e.get_i64(), e.get_i64()])
        .collect())
}

/// Whether any read fails. None may be wrong.
async fn any_fails(store: &TestStore, segment: &Segment, bit: usize) -> bool {
    let plugin = Plugin::start(stack(store)).await;
    let mut fails = false;
    let mut check = |outcome: Result<bool>, what: &str| match outcome {
        Ok(is_right) => assert!(is_right, "bit {bit}: {what}"),
        Err(error) => {
            assert_ne!(error.kind(), NotFound);
            fails = true;
        }
    };
    for offset in 4..20 {
        let consumed = consume(&plugin, segment, offset).await;
        check(
            consumed.map(|got| got == Vec::from_iter(offset..20)),
            "a record is skipped",
        );
        let index = plugin.fetch_index(segment, IndexType::Timestamp).await;
        check(
            index.map(|i| 4 + look_up(&i, 8, timestamp(offset)) <= offset),
            "a time is passed",
        );
    }
    // A transaction may as well begin at the marker before it.
    let is_right = |got: Vec<[i64; 3]>| matches!(got[..], [[1, 0, 9], [1, 12 | 13, 17]]);
    check(
        aborts(&plugin, segment).await.map(is_right),
        "an abort is wrong",
    );
    let committed: Result<Vec<Batch>> = open(store).await.committed_batches(0).try_collect().await;
    let offsets = committed.map(|batches| crate::log::fixtures::offsets(&batches));
    check(
        offsets.map(|got| got == [9, 10, 11, 12, 17]),
        "a committed read is wrong",
    );
    fails
}

async fn flip_each(suffix: &str, bits: impl Fn(&Bytes) -> Vec<usize>) {
    let (store, segment) = stored().await;
    assert!(!any_fails(&store, &segment, 0).await && verify(&store).await.problems.is_empty());
    let objects = store.objects();
    let key = key(&segment, suffix);
    let sound = get_object(&objects, &key).await;
    let mut failures = 0;
    for bit in bits(&sound) {
        let mut damaged = sound.to_vec();
        damaged[bit / 8] ^= 1 << (bit % 8);
        put_object(&objects, &key, damaged).await;
        if any_fails(&store, &segment, bit).await {
            assert!(
                !verify(&store).await.problems.is_empty(),
                "bit {bit} is verified"
            );
            failures += 1;
        }
    }
    assert!(failures > 0);
}

#[tokio::test(start_paused = true)]
async fn no_flipped_bit_in_a_batchs_offset_or_length_skips_a_record() {
    // The first batch, one that the index names, and the one after it.
    flip_each(LOG, |log| {
        let size = 12 + (&log[8..]).get_i32() as usize;
        let header = |batch: usize| (batch * size + 6) * 8..(batch * size + 12) * 8;
        [0, 2, 3].into_iter().flat_map(header).collect()
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn no_flipped_bit_in_an_index_skips_a_record_or_shows_an_aborted_one() {
    // The low bits of each byte, which make the least obvious changes.
    let bits = |all: &Bytes| {
        (0..all.len())
            .step_by(2)
            .flat_map(|at| [at * 8 + 8, at * 8 + 10])
            .filter(|bit| *bit < all.len() * 8)
            .collect()
    };
    flip_each(INDEXES, bits).await;
}

#[tokio::test(start_paused = true)]
async fn a_segment_whose_data_is_lost_is_not_taken_to_have_no_aborts() {
    let (store, segment) = stored().await;
    crate::support::segments::delete_object(&store.objects(), &key(&segment, LOG)).await;
    let plugin = Plugin::start(stack(&store)).await;
    let error = aborts(&plugin, &segment).await.unwrap_err();
    assert_eq!(error.kind(), segue::ErrorKind::Corrupt, "{error}");
}
