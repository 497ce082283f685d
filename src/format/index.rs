//! Look-ups in a segment's offset and time indexes, on their stored bytes.
//!
//! Indexes have no checksum and may be sparse, empty, padded with zeros or wrong. So nothing here
//! fails: an answer is a hint, which the caller checks against the batch that it finds.

use bytes::{Buf, BufMut};

/// An offset less the segment's base (`i32`), and a position (`i32`).
const OFFSET_ENTRY_BYTES: usize = 8;

/// A timestamp (`i64`), and an offset less the segment's base (`i32`).
const TIME_ENTRY_BYTES: usize = 12;

/// The position in the last entry whose offset is below `target`.
pub(crate) fn offset_index_floor(index: &[u8], base_offset: i64, target: i64) -> Option<u64> {
    let (below, _) = split_offset_index(index, base_offset, target);
    let (offset, position) = offset_entry(below.last()?, base_offset)?;
    (offset < target).then_some(position)
}

/// The position in the first entry whose offset is `target` or above.
pub(crate) fn offset_index_ceiling(index: &[u8], base_offset: i64, target: i64) -> Option<u64> {
    let (_, rest) = split_offset_index(index, base_offset, target);
    let (offset, position) = offset_entry(rest.first()?, base_offset)?;
    (offset >= target).then_some(position)
}

type OffsetEntry = [u8; OFFSET_ENTRY_BYTES];

/// The entries below `target`, and the rest. Padding sorts last, so it needs no trimming.
fn split_offset_index(
    index: &[u8],
    base_offset: i64,
    target: i64,
) -> (&[OffsetEntry], &[OffsetEntry]) {
    let (entries, _) = index.as_chunks::<OFFSET_ENTRY_BYTES>();
    entries.split_at(entries.partition_point(|entry| {
        offset_entry(entry, base_offset).is_some_and(|(offset, _)| offset < target)
    }))
}

/// An entry's offset and position, unless it is padding or impossible.
fn offset_entry(entry: &OffsetEntry, base_offset: i64) -> Option<(i64, u64)> {
    let mut fields = entry.as_slice();
    let offset = absolute(base_offset, fields.get_i32())?;
    let position = u64::try_from(fields.get_i32()).ok()?;
    (position > 0).then_some((offset, position))
}

/// The timestamp and offset in the last entry whose timestamp is below `timestamp`.
///
/// A wrong answer would skip records unseen, so the whole index must be well-formed to give one.
pub(crate) fn time_index_floor(
    index: &[u8],
    base_offset: i64,
    timestamp: i64,
) -> Option<(i64, i64)> {
    let (entries, tail) = index.as_chunks::<TIME_ENTRY_BYTES>();
    if tail.iter().any(|&byte| byte != 0) {
        return None;
    }
    let last = entries
        .iter()
        .rposition(|entry| *entry != [0; TIME_ENTRY_BYTES])?;

    let mut floor = None;
    let mut previous: Option<(i64, i64)> = None;
    for entry in &entries[..=last] {
        let mut fields = entry.as_slice();
        let time = fields.get_i64();
        let offset = absolute(base_offset, fields.get_i32())?;
        if previous.is_some_and(|previous| time <= previous.0 || offset < previous.1) {
            return None;
        }
        if time < timestamp {
            floor = Some((time, offset));
        }
        previous = Some((time, offset));
    }
    floor
}

fn absolute(base_offset: i64, relative_offset: i32) -> Option<i64> {
    base_offset.checked_add(i64::from(u32::try_from(relative_offset).ok()?))
}

pub(super) fn put_offset_entry(index: &mut Vec<u8>, relative_offset: i32, position: i32) {
    index.put_i32(relative_offset);
    index.put_i32(position);
}

pub(super) fn put_time_entry(index: &mut Vec<u8>, timestamp: i64, relative_offset: i32) {
    index.put_i64(timestamp);
    index.put_i32(relative_offset);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn time_index(entries: &[(i64, i32)]) -> Vec<u8> {
        let mut index = Vec::new();
        for &(timestamp, offset) in entries {
            put_time_entry(&mut index, timestamp, offset);
        }
        index
    }

    #[test]
    fn offsets_are_bracketed_whatever_the_padding() {
        for padding in [0, 3, 8, 8000] {
            let mut index = Vec::new();
            put_offset_entry(&mut index, 10, 5000);
            put_offset_entry(&mut index, 20, 9500);
            index.resize(index.len() + padding, 0);
            let bracket = |target| {
                let floor = offset_index_floor(&index, 100, target);
                (floor, offset_index_ceiling(&index, 100, target))
            };
            assert_eq!(bracket(0), (None, Some(5000)));
            assert_eq!(bracket(110), (None, Some(5000)));
            assert_eq!(bracket(111), (Some(5000), Some(9500)));
            assert_eq!(bracket(120), (Some(5000), Some(9500)));
            assert_eq!(bracket(121), (Some(9500), None));
        }
    }

    #[test]
    fn an_index_without_real_entries_gives_no_hint() {
        let indexes: [&[u8]; 3] = [&[], &[0; 96], &[0xff; 96]];
        for index in indexes {
            assert_eq!(offset_index_floor(index, 100, 150), None);
            assert_eq!(offset_index_ceiling(index, 100, 50), None);
            assert_eq!(time_index_floor(index, 100, 150), None);
        }
    }

    #[test]
    fn the_time_floor_is_strictly_earlier_whatever_the_padding() {
        for padding in [0, 5, 12, 1200] {
            let mut index = time_index(&[(1000, 0), (2000, 256)]);
            index.resize(index.len() + padding, 0);
            let floors = [1000, 1001, 2000, 2001]
                .map(|time| time_index_floor(&index, 100, time).map(|entry| entry.1));
            assert_eq!(floors, [None, Some(100), Some(100), Some(356)]);
        }
    }

    #[test]
    fn a_time_index_with_a_flaw_anywhere_gives_no_hint() {
        let mut ragged = time_index(&[(1000, 5)]);
        ragged.push(1);
        for index in [
            ragged,
            time_index(&[(1000, 5), (2000, 6), (2000, 7)]),
            time_index(&[(1000, 5), (2000, 4)]),
            time_index(&[(1000, -1)]),
            time_index(&[(1000, 5), (0, 0), (2000, 6)]),
        ] {
            assert_eq!(time_index_floor(&index, 100, 1500), None);
        }
    }
}
