//! Drives every parser with arbitrary bytes, for the fuzz targets and the property tests.
//!
//! Errors are expected. A panic means a bug: in a parser, or a broken promise about what it
//! accepts.

use bytes::Bytes;

use super::{
    Batch, BatchHeader, EpochHistory, Header, ProducerState, Record, SegmentIndexer, builder,
    encode_partition_metadata, encode_transaction_index, offset_index_ceiling, offset_index_floor,
    parse_offsets, parse_partition_metadata, parse_transaction_index, producer, time_index_floor,
};

/// Low enough that short inputs reach it, and that a bomb does not slow the search.
const DECOMPRESSED_BYTES: usize = 1 << 20;

/// Reads `data` as batches, and then as one batch with its length, magic and CRC repaired.
pub fn batch(data: &[u8]) {
    if let Ok(batches) = Batch::parse_all(Bytes::copy_from_slice(data)) {
        assert_eq!(batches.iter().map(Batch::size).sum::<usize>(), data.len());
    }
    old_message(data);
    if data.len() < BatchHeader::SIZE {
        return;
    }
    let mut repaired = data.to_vec();
    builder::seal(&mut repaired);
    let Ok(batch) = Batch::parse(repaired.into()) else {
        return;
    };
    assert_eq!(batch.size(), data.len());

    match batch.records_within(DECOMPRESSED_BYTES) {
        Ok(records) => check_records(&batch, &records),
        // Reading a marker would decompress it again, under the full limit.
        Err(error) if error.kind() == crate::ErrorKind::LimitExceeded => return,
        Err(_) => {}
    }
    if let Ok(Some(_)) = batch.marker() {
        assert!(batch.is_control());
    }
    let mut indexer = SegmentIndexer::new(batch.base_offset());
    let mut producers = ProducerState::default();
    if indexer.append(&batch, &mut producers).is_ok() {
        assert_eq!(indexer.size(), data.len() as u64);
        check_snapshot(producers);
    }
}

/// Reads `data` as a message of magic 0 or 1, with its length and CRC repaired.
fn old_message(data: &[u8]) {
    let mut message = data.to_vec();
    if message.len() < BatchHeader::SIZE / 2 + 4 {
        return;
    }
    let length = message.len() as u32 - 12;
    message[16] &= 1;
    let crc = crc_fast::crc32_iso_hdlc(&message[16..]);
    message[8..16].copy_from_slice([length, crc].map(u32::to_be_bytes).as_flattened());
    let message = Bytes::from(message);
    // Parsing would decompress it under the full limit.
    if BatchHeader::parse(&message).is_ok()
        && let Ok(records) = super::legacy::records(&message, DECOMPRESSED_BYTES)
        && let Ok(batch) = Batch::parse(message)
    {
        check_records(&batch, &records);
    }
}

fn check_records(batch: &Batch, records: &[Record]) {
    let span = batch.base_offset()..batch.next_offset();
    assert_eq!(records.len(), batch.record_count() as usize);
    assert!(records.is_sorted_by(|a, b| a.offset < b.offset));
    assert!(records.iter().all(|record| span.contains(&record.offset)));
    let headers: usize = records.iter().map(|record| record.headers.capacity()).sum();
    assert!(size_of_val(records) + headers * size_of::<Header>() <= DECOMPRESSED_BYTES);
}

fn check_snapshot(state: ProducerState) {
    assert_eq!(ProducerState::parse(&state.encode()).ok(), Some(state));
}

/// Reads the rest of `data` as the index, snapshot or text file that its first byte selects.
pub fn indexes(data: &[u8]) {
    const READERS: [fn(&[u8]); 7] = [
        offset_index,
        time_index,
        transaction_index,
        snapshot,
        epoch_checkpoint,
        partition_metadata,
        high_watermarks,
    ];
    if let Some((&kind, bytes)) = data.split_first() {
        READERS[usize::from(kind) % READERS.len()](bytes);
    }
}

/// Pairs of a base offset and a value to look up, from the ordinary to the extreme.
fn look_ups() -> impl Iterator<Item = (i64, i64)> {
    let values = [i64::MIN, 0, 1000, 1 << 30, i64::MAX];
    let bases = [0, 1000, i64::MAX].into_iter();
    bases.flat_map(move |base| values.map(|value| (base, value)))
}

fn offset_index(bytes: &[u8]) {
    for (base, target) in look_ups() {
        let floor = offset_index_floor(bytes, base, target);
        let ceiling = offset_index_ceiling(bytes, base, target);
        for position in floor.into_iter().chain(ceiling) {
            assert!((1..=crate::limits::SEGMENT_BYTES).contains(&position));
        }
    }
}

fn time_index(bytes: &[u8]) {
    for (base, timestamp) in look_ups() {
        assert!(time_index_floor(bytes, base, timestamp).is_none_or(|entry| entry.1 >= base));
    }
}

fn transaction_index(bytes: &[u8]) {
    if let Ok(aborted) = parse_transaction_index(bytes) {
        assert_eq!(encode_transaction_index(&aborted), bytes);
    }
}

fn snapshot(bytes: &[u8]) {
    let mut repaired = bytes.to_vec();
    producer::seal(&mut repaired);
    if let Ok(state) = ProducerState::parse(&repaired) {
        check_snapshot(state);
    }
}

fn epoch_checkpoint(bytes: &[u8]) {
    if let Ok(history) = EpochHistory::parse(bytes) {
        let written = history.slice(0..i64::MAX);
        assert_eq!(history.first_difference(&written, 0..i64::MAX), None);
        assert_eq!(EpochHistory::parse(&history.encode()).ok(), Some(history));
    }
}

fn partition_metadata(bytes: &[u8]) {
    if let Ok(id) = parse_partition_metadata(bytes) {
        let encoded = encode_partition_metadata(id);
        assert_eq!(parse_partition_metadata(&encoded).ok(), Some(id));
    }
}

fn high_watermarks(bytes: &[u8]) {
    for offset in parse_offsets(bytes).unwrap_or_default().into_values() {
        assert!(offset >= 0);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;
    use crate::format::index::{put_offset_entry, put_time_entry};
    use crate::format::testing::{aborted, payload, sample, seeded, with_payload};
    use crate::format::{BatchBuilder, Codec, Uuid};

    /// A data batch in each codec, and a marker.
    static BATCHES: LazyLock<Vec<Batch>> = LazyLock::new(|| {
        let data = Codec::ALL.map(|codec| with_payload(&sample(), codec, &payload(&sample())));
        data.into_iter().chain([marker()]).collect()
    });

    fn marker() -> Batch {
        BatchBuilder::abort(5, 0, 7, 1000).unwrap()
    }

    /// A valid file of each kind, in the order that `indexes` numbers them.
    fn files() -> [Bytes; 7] {
        let mut offsets = Vec::new();
        let mut times = Vec::new();
        for n in 1..5 {
            put_offset_entry(&mut offsets, n * 400, n * 5000);
            put_time_entry(&mut times, i64::from(n) * 400, n);
        }
        let mut producers = ProducerState::default();
        producers.apply(&marker()).unwrap();
        [
            offsets.into(),
            times.into(),
            encode_transaction_index(&[aborted(7, 1, 5, 2), aborted(8, 2, 9, 10)]),
            producers.encode(),
            "0\n3\n0 0\n1 50\n4 50\n".into(),
            encode_partition_metadata(Uuid::from_u128(1)),
            "0\n2\nt 0 15\nu 1 20\n".into(),
        ]
    }

    /// Where to edit, which kind of edit, and with which byte.
    type Edit = (Index, u8, u8);

    /// Random bytes fail at the first field, so most cases are a few edits to a valid input.
    fn edits() -> impl Strategy<Value = Vec<Edit>> {
        vec((any::<Index>(), 0..8_u8, any::<u8>()), 0..4)
    }

    fn edited(bytes: &[u8], edits: &[Edit]) -> Vec<u8> {
        let mut bytes = bytes.to_vec();
        for &(index, kind, byte) in edits {
            let position = index.index(bytes.len());
            match kind {
                0 => bytes.truncate(position + 1),
                1 => bytes.insert(position, byte),
                2 => bytes[position..].iter_mut().take(4).for_each(|b| *b = 0xff),
                3 => bytes[position] = b'0' + byte % 10,
                _ => bytes[position] = byte,
            }
        }
        bytes
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn random_bytes_panic_no_parser(data in vec(any::<u8>(), 0..200)) {
            batch(&data);
            indexes(&data);
        }

        #[test]
        fn damage_under_a_repaired_crc_panics_no_codec(edits in edits()) {
            for valid in BATCHES.iter() {
                batch(&edited(valid.bytes(), &edits));
            }
        }

        #[test]
        fn damaged_records_that_decompress_panic_no_decoder(
            codec in 0..Codec::ALL.len(),
            edits in edits(),
        ) {
            for valid in [sample(), marker()] {
                let records = edited(&payload(&valid), &edits);
                batch(with_payload(&valid, Codec::ALL[codec], &records).bytes());
            }
        }

        #[test]
        fn damaged_files_panic_no_parser(edits in edits()) {
            for (kind, valid) in (0_u8..).zip(files()) {
                let mut data = edited(&valid, &edits);
                data.insert(0, kind);
                indexes(&data);
            }
        }
    }
}
