//! Consecutive batches in one allocation, for a holder of many small ones.
//!
//! A [`Batch`] on its own takes over 100 bytes beside its data. In a run it takes about 8: the batches' bytes lie back
//! to back, and then a table of their facts, as varints that are relative to the batch before.

use std::iter::repeat_n;
use std::ops::Range;
use std::sync::Arc;

use bytes::{BufMut, Bytes};

use super::wire::{crc32c, put_varint, take_varint};
use super::{Batch, Entry};

/// It shares no memory with the batches that it was made of, which may be slices of far larger buffers.
#[derive(Clone)]
pub(crate) struct Run {
    /// With its count in the same allocation: small ones in between would fragment the heap.
    bytes: Arc<[u8]>,
    /// Where the table begins.
    table: u32,
    crc: u32,
    offsets: Range<i64>,
}

impl Run {
    /// `batches` are in order, and under 4 GiB in all. `None` if there are none.
    pub(crate) fn of(batches: &[Batch]) -> Option<Self> {
        let offsets = batches.first()?.base_offset()..batches.last()?.next_offset();
        let mut table = Vec::new();
        let mut before = (offsets.start, 0, 0);
        for batch in batches {
            let epoch = i64::from(batch.epoch());
            let records = batch.is_kafka().then(|| batch.record_count());
            let row = [
                batch.size() as i64,
                batch.base_offset() - before.0,
                i64::from(batch.last_offset_delta()),
                batch.max_timestamp().wrapping_sub(before.1),
                epoch - before.2,
                records.map_or(-1, i64::from),
            ];
            row.into_iter().for_each(|n| put_varint(&mut table, n));
            before = (batch.next_offset(), batch.max_timestamp(), epoch);
        }
        let data: usize = batches.iter().map(Batch::size).sum();
        let mut bytes = Arc::from_iter(repeat_n(0, data + table.len()));
        let mut rest = Arc::get_mut(&mut bytes)?;
        batches
            .iter()
            .for_each(|batch| rest.put_slice(batch.bytes()));
        rest.put_slice(&table);
        Some(Self {
            crc: crc32c(&bytes),
            bytes,
            table: data as u32,
            offsets,
        })
    }

    /// From its first batch to the end of its last.
    pub(crate) fn offsets(&self) -> &Range<i64> {
        &self.offsets
    }

    /// The memory that it takes outside itself.
    pub(crate) fn size(&self) -> usize {
        self.bytes.len()
    }

    /// The bytes of its batches.
    pub(crate) fn data_size(&self) -> usize {
        self.table as usize
    }

    /// Its batches, which share its memory. `None` if faulty memory has changed it.
    pub(crate) fn batches(&self) -> Option<Vec<Batch>> {
        if crc32c(&self.bytes) != self.crc {
            return None;
        }
        let mut data = Bytes::from_owner(self.bytes.clone());
        let mut table = &self.bytes[self.table as usize..];
        let mut batches = Vec::new();
        let mut before = (self.offsets.start, 0_i64, 0);
        while !table.is_empty() {
            let mut next = || take_varint(&mut table);
            let size = next()? as usize;
            let base_offset = before.0 + next()?;
            let last_offset = base_offset + next()?;
            before = (
                last_offset + 1,
                before.1.wrapping_add(next()?),
                before.2 + next()?,
            );
            let entry = Entry {
                size,
                base_offset,
                last_offset,
                max_timestamp: before.1,
                epoch: before.2 as i32,
                kafka_records: u32::try_from(next()?).ok(),
            };
            batches.push(Batch::of(entry, data.split_to(size)));
        }
        Some(batches)
    }

    #[cfg(test)]
    pub(crate) fn memory(&self) -> std::sync::Weak<[u8]> {
        Arc::downgrade(&self.bytes)
    }

    /// Flips a bit, as faulty memory would.
    #[cfg(test)]
    pub(crate) fn damage(&mut self) {
        let mut bytes = self.bytes.to_vec();
        bytes[0] ^= 1;
        self.bytes = bytes.into();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::format::testing::seeded;

    fn facts(batch: &Batch) -> impl PartialEq + std::fmt::Debug {
        (
            format!("{batch:?}"),
            batch.max_timestamp(),
            batch.is_kafka(),
        )
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_run_gives_back_its_batches_in_memory_of_its_own(
            rows in prop::collection::vec(any::<(u8, u32, u16, i64, i32, Option<u32>)>(), 1..20),
        ) {
            let (mut batches, mut next) = (Vec::new(), 0);
            for (size, gap, span, max_timestamp, epoch, kafka_records) in rows {
                let first = next + i64::from(gap);
                next = first + i64::from(span) + 1;
                let entry = Entry::new(usize::from(size) + 61, first..=next - 1);
                let entry = Entry { max_timestamp, epoch, kafka_records, ..entry };
                batches.push(Batch::of(entry, vec![size; entry.size].into()));
            }
            let again = Run::of(&batches).unwrap().batches().unwrap();
            prop_assert_eq!(&again, &batches);
            for (copy, batch) in again.iter().zip(&batches) {
                prop_assert_eq!(facts(copy), facts(batch));
                prop_assert_ne!(copy.bytes().as_ptr(), batch.bytes().as_ptr());
            }
        }
    }
}
