//! The records of one batch that have been acknowledged singly.
//!
//! A batch is complete when its last unacknowledged record is below what was acknowledged
//! cumulatively. So only that record has to be known, and a cumulative acknowledgement changes no
//! bit. To find it without a scan, the bits form a tree: a bit at one level says that a word of the
//! level below is full, and six levels cover any batch. A word exists only once a bit is set in it,
//! so memory follows the acknowledgements and not what a header claims.

use std::collections::HashMap;

use crate::format::Batch;

/// How many bits of an index one level of 64-bit words takes up.
const LEVEL_BITS: u32 = u64::BITS.ilog2();

/// Offsets here are relative to the batch's base. A record's *index* counts back from the last.
#[derive(Debug)]
pub(super) struct AckedRecords {
    count: u32,
    /// `None` if every offset has a record.
    survivors: Option<Survivors>,
    /// By level and place in that level. Level 0 has one bit per index.
    words: HashMap<(u32, u32), u64>,
    /// The lowest index that is not acknowledged, or `count`.
    first_clear: u32,
}

/// The records that compaction left.
#[derive(Debug)]
struct Survivors {
    offsets: Vec<u32>,
    indexes: HashMap<u32, u32>,
}

impl AckedRecords {
    pub(super) fn dense(count: u32) -> Box<Self> {
        Box::new(Self {
            count,
            survivors: None,
            words: HashMap::new(),
            first_clear: 0,
        })
    }

    /// The records of a batch that has fewer than its span.
    ///
    /// One that cannot be decoded is taken to have them all. Nobody can then complete it early, and
    /// a sink that only copies its bytes can still acknowledge it whole.
    pub(super) fn if_compacted(batch: &Batch) -> Option<Box<Self>> {
        let base = batch.base_offset();
        if i64::from(batch.record_count()) >= batch.next_offset() - base {
            return None;
        }
        let decoded = match batch.record_count() {
            0 => Vec::new(),
            _ => batch.records().ok()?,
        };
        let offsets = decoded.iter().map(|record| (record.offset - base) as u32);
        let offsets: Vec<u32> = offsets.rev().collect();
        let indexes = offsets.iter().copied().zip(0..).collect();
        let mut records = Self::dense(batch.record_count());
        records.survivors = Some(Survivors { offsets, indexes });
        Some(records)
    }

    /// The offset of the last record that is not acknowledged.
    pub(super) fn last_pending(&self) -> Option<u32> {
        match &self.survivors {
            Some(survivors) => survivors.offsets.get(self.first_clear as usize).copied(),
            None => self.count.checked_sub(self.first_clear + 1),
        }
    }

    pub(super) fn ack(&mut self, offset: u32) {
        let index = match &self.survivors {
            Some(survivors) => survivors.indexes.get(&offset).copied(),
            None => self.count.checked_sub(offset + 1),
        };
        let Some(index) = index else {
            return;
        };
        // Climb while words fill up.
        let mut level = 0;
        let mut bit = index;
        let word = loop {
            let word = self.words.entry((level, bit >> LEVEL_BITS)).or_default();
            *word |= 1 << (bit % u64::BITS);
            if *word != u64::MAX {
                break *word;
            }
            (level, bit) = (level + 1, bit >> LEVEL_BITS);
        };
        if index != self.first_clear {
            return;
        }
        // Every lower index is set, so the first clear one is under that word's first clear bit.
        let mut clear = bit - bit % u64::BITS + word.trailing_ones();
        for level in (0..level).rev() {
            let word = self.words.get(&(level, clear)).copied().unwrap_or(0);
            clear = (clear << LEVEL_BITS) + word.trailing_ones();
        }
        self.first_clear = clear;
    }
}
