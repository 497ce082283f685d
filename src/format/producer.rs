//! The state of a partition's producers, and its `.snapshot` file.
//!
//! It follows a log as a Kafka follower does: the leader has already validated sequences and
//! epochs, so batches are recorded and never refused. Producers expire by the log's own time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, BufMut, Bytes};

use super::transaction::MarkerRecord;
use super::{AbortedTransaction, Batch, BatchBuilder, Marker, wire};
use crate::{Error, Result};

/// The only version of a snapshot.
const VERSION: i16 = 1;

/// The version (`i16`) and the CRC (`u32`), which covers everything after it.
const CRC_END: usize = 6;

/// Those, and the count of entries (`i32`).
const HEADER_BYTES: usize = 10;

/// A producer id (`i64`) and the fields of a [`Producer`].
const ENTRY_BYTES: usize = 46;

/// Kafka's default `producer.id.expiration.ms`.
const EXPIRY_MS: i64 = 24 * 3600 * 1000;

/// A snapshot has room for this many idle producers, however small its segment.
const FEWEST_KEPT: usize = 16;

/// What a log's batches, up to some offset, say of its idempotent and transactional producers.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct ProducerState {
    producers: BTreeMap<i64, Producer>,
    /// The first offset and producer id of each open transaction in `producers`, to find the
    /// oldest.
    open: BTreeSet<(i64, i64)>,
}

/// The fields of a snapshot entry, in their stored order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Producer {
    epoch: i16,
    last_batch: LastBatch,
    timestamp: i64,
    coordinator_epoch: i32,
    open_since: Option<i64>,
}

impl Producer {
    const NEW: Self = Self {
        epoch: -1,
        last_batch: LastBatch::NONE,
        timestamp: -1,
        coordinator_epoch: -1,
        open_since: None,
    };
}

/// A producer's last data batch in its current epoch, by which a broker recognises a retry.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct LastBatch {
    last_sequence: i32,
    last_offset: i64,
    offset_delta: i32,
}

impl LastBatch {
    const NONE: Self = Self {
        last_sequence: -1,
        last_offset: -1,
        offset_delta: 0,
    };
}

impl ProducerState {
    /// Reads a `.snapshot`.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let corrupt = |problem: &str| Error::corrupt(format!("the producer snapshot {problem}"));
        let (mut header, body) = bytes
            .split_at_checked(HEADER_BYTES)
            .ok_or_else(|| corrupt("is shorter than its header"))?;
        if header.get_i16() != VERSION {
            return Err(corrupt("has an unknown version"));
        }
        wire::check_crc("the producer snapshot", header.get_u32(), &bytes[CRC_END..])?;
        let (entries, tail) = body.as_chunks::<ENTRY_BYTES>();
        if header.get_u32() as usize != entries.len() || !tail.is_empty() {
            return Err(corrupt("does not have the entries that it declares"));
        }

        let mut state = Self::default();
        for entry in entries {
            let mut fields = entry.as_slice();
            let id = fields.get_i64();
            let producer = Producer {
                epoch: fields.get_i16(),
                last_batch: LastBatch {
                    last_sequence: fields.get_i32(),
                    last_offset: fields.get_i64(),
                    offset_delta: fields.get_i32(),
                },
                timestamp: fields.get_i64(),
                coordinator_epoch: fields.get_i32(),
                open_since: Some(fields.get_i64()).filter(|&offset| offset >= 0),
            };
            if state.producers.insert(id, producer).is_some() {
                return Err(corrupt("lists a producer twice"));
            }
            if let Some(first_offset) = producer.open_since {
                state.open.insert((first_offset, id));
            }
        }
        Ok(state)
    }

    /// Forgets the producers that had been idle for a day at `now`, unless they have a transaction open.
    pub(crate) fn expire(&mut self, now: i64) {
        let oldest = now.saturating_sub(EXPIRY_MS);
        self.producers
            .retain(|_, p| p.open_since.is_some() || p.timestamp >= oldest);
    }

    /// The producers that have a transaction open, and no others.
    pub(crate) fn only_open(&self) -> Self {
        let mut open = Self::default();
        open.add_open(self);
        open
    }

    /// Takes over the open transactions of `other`, unless it knows them from at least as early.
    pub(crate) fn add_open(&mut self, other: &Self) {
        for &(first_offset, id) in &other.open {
            let producer = self.producers.entry(id).or_insert(other.producers[&id]);
            let known = producer.open_since.unwrap_or(first_offset);
            self.open.remove(&(known, id));
            producer.open_since = Some(known.min(first_offset));
            self.open.insert((known.min(first_offset), id));
        }
    }

    /// The first offset and the producer of each open transaction, oldest first.
    pub(crate) fn open_transactions(&self) -> impl Iterator<Item = (i64, i64)> {
        self.open.iter().copied()
    }

    /// Forgets a producer, unless it has a transaction open.
    pub(crate) fn forget_if_idle(&mut self, id: i64) {
        if self
            .producers
            .get(&id)
            .is_some_and(|p| p.open_since.is_none())
        {
            self.producers.remove(&id);
        }
    }

    /// Writes a `.snapshot` to go with a segment of `size` bytes. So that it stays under half of that,
    /// it may lack the producers that have been idle longest, whose retries a broker would then not
    /// recognise. It has every open transaction.
    pub(crate) fn encode_for_segment(&self, size: u64) -> Bytes {
        let room = (size as usize / 2 / ENTRY_BYTES).max(FEWEST_KEPT);
        let mut idle: Vec<_> = self
            .producers
            .iter()
            .filter(|(_, p)| p.open_since.is_none())
            .collect();
        idle.sort_unstable_by_key(|(id, producer)| {
            Reverse((producer.last_batch.last_offset, **id))
        });
        let mut kept = self.clone();
        for (id, _) in idle.iter().skip(room) {
            kept.producers.remove(id);
        }
        kept.encode()
    }

    /// Writes a `.snapshot`.
    pub(crate) fn encode(&self) -> Bytes {
        let count = self.producers.len();
        let mut bytes: Vec<u8> = Vec::with_capacity(HEADER_BYTES + count * ENTRY_BYTES);
        bytes.put_i16(VERSION);
        bytes.resize(CRC_END, 0);
        bytes.put_u32(count as u32);
        for (&id, producer) in &self.producers {
            bytes.put_i64(id);
            bytes.put_i16(producer.epoch);
            bytes.put_i32(producer.last_batch.last_sequence);
            bytes.put_i64(producer.last_batch.last_offset);
            bytes.put_i32(producer.last_batch.offset_delta);
            bytes.put_i64(producer.timestamp);
            bytes.put_i32(producer.coordinator_epoch);
            bytes.put_i64(producer.open_since.unwrap_or(-1));
        }
        seal(&mut bytes);
        bytes.into()
    }

    /// Records the log's next batch, and returns the transaction that it aborts, if any. An error
    /// changes nothing.
    pub(crate) fn apply(&mut self, batch: &Batch) -> Result<Option<AbortedTransaction>> {
        let id = batch.producer_id();
        if id < 0 {
            return Ok(None);
        }
        if !batch.is_control() {
            self.apply_data(id, batch);
            return Ok(None);
        }
        let Some(record) = MarkerRecord::of(batch)? else {
            return Ok(None);
        };

        let producer = self.producers.entry(id).or_insert(Producer::NEW);
        if producer.epoch != batch.producer_epoch() {
            // Sequences start again in a new epoch.
            producer.epoch = batch.producer_epoch();
            producer.last_batch = LastBatch::NONE;
        }
        producer.timestamp = record.timestamp;
        producer.coordinator_epoch = record.coordinator_epoch;
        let Some(first_offset) = producer.open_since.take() else {
            return Ok(None);
        };
        self.open.remove(&(first_offset, id));
        let aborted = AbortedTransaction {
            producer_id: id,
            first_offset,
            last_offset: batch.base_offset(),
            last_stable_offset: self.first_open_offset().unwrap_or(batch.base_offset() + 1),
        };
        Ok((record.marker == Marker::Abort).then_some(aborted))
    }

    fn apply_data(&mut self, id: i64, batch: &Batch) {
        let producer = self.producers.entry(id).or_insert(Producer::NEW);
        producer.epoch = batch.producer_epoch();
        producer.timestamp = batch.max_timestamp();
        producer.last_batch = LastBatch {
            last_sequence: batch.last_sequence(),
            last_offset: batch.last_offset(),
            offset_delta: batch.last_offset_delta(),
        };
        if batch.is_transactional() && producer.open_since.is_none() {
            producer.open_since = Some(batch.base_offset());
            self.open.insert((batch.base_offset(), id));
        }
    }

    /// A marker that aborts each open transaction, oldest first, at the offsets from `offset` on.
    pub(crate) fn abort_markers(&self, offset: i64, epoch: i32, time: i64) -> Result<Vec<Batch>> {
        self.end_markers(offset, epoch, time, |_| None)
    }

    /// The same, where `commits` gives the producer epoch for each producer whose transaction is to be committed.
    pub(crate) fn end_markers(
        &self,
        offset: i64,
        epoch: i32,
        time: i64,
        commits: impl Fn(i64) -> Option<i16>,
    ) -> Result<Vec<Batch>> {
        let marker = |(&(_, id), index): (&(i64, i64), i64)| {
            let (marker, producer_epoch) = match commits(id) {
                Some(producer_epoch) => (Marker::Commit, producer_epoch),
                None => (
                    Marker::Abort,
                    self.producers.get(&id).map_or(0, |p| p.epoch),
                ),
            };
            let builder = BatchBuilder::new(offset.saturating_add(index), epoch);
            builder
                .producer_epoch(producer_epoch)
                .marker(marker, id, time)
        };
        self.open.iter().zip(0..).map(marker).collect()
    }

    pub(crate) fn highest_id(&self) -> Option<i64> {
        self.producers.keys().next_back().copied()
    }

    /// Where the oldest open transaction starts. A committed read must stop there.
    pub(crate) fn first_open_offset(&self) -> Option<i64> {
        self.open.first().map(|&(offset, _)| offset)
    }
}

/// Fills in the CRC of a snapshot, if it has room for one.
pub(super) fn seal(snapshot: &mut [u8]) {
    if let Some((head, covered)) = snapshot.split_at_mut_checked(CRC_END) {
        head[size_of::<i16>()..].copy_from_slice(&wire::crc32c(covered).to_be_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;
    use crate::format::layout::at;
    use crate::format::testing::{aborted, patched, sample};

    /// Two records of a transaction.
    fn data(offset: i64, producer_id: i64) -> Batch {
        let builder = BatchBuilder::new(offset, 0).transactional(producer_id);
        let builder = builder.record(900, None, None).record(1000, None, None);
        builder.build().unwrap()
    }

    fn abort(offset: i64, producer_id: i64) -> Batch {
        BatchBuilder::abort(offset, 0, producer_id, 2000).unwrap()
    }

    fn replay(batches: &[Batch]) -> (ProducerState, Vec<AbortedTransaction>) {
        let mut state = ProducerState::default();
        let aborted = batches.iter().filter_map(|b| state.apply(b).unwrap());
        let aborted = aborted.collect();
        (state, aborted)
    }

    #[test]
    fn a_log_without_producers_has_kafkas_empty_snapshot() {
        let expected = [0, 1, 0x48, 0x67, 0x4b, 0xc7, 0, 0, 0, 0];
        assert_eq!(replay(&[sample()]).0.encode()[..], expected);
    }

    #[test]
    fn an_entry_has_kafkas_layout() {
        let batch = patched(&data(10, 7), at::PRODUCER_EPOCH, &[0, 3, 0, 0, 0, 40]);
        let fields: [&[u8]; 8] = [
            &7_i64.to_be_bytes(),
            &3_i16.to_be_bytes(),
            &41_i32.to_be_bytes(),
            &11_i64.to_be_bytes(),
            &1_i32.to_be_bytes(),
            &1000_i64.to_be_bytes(),
            &(-1_i32).to_be_bytes(),
            &10_i64.to_be_bytes(),
        ];
        assert_eq!(replay(&[batch]).0.encode()[HEADER_BYTES..], fields.concat());
    }

    #[test]
    fn the_stable_offset_waits_for_other_open_transactions() {
        let batches = [data(0, 7), data(2, 8), data(4, 7), abort(6, 7), abort(7, 8)];
        let (state, found) = replay(&batches);
        assert_eq!(found, [aborted(7, 0, 6, 2), aborted(8, 2, 7, 8)]);
        assert_eq!(state.first_open_offset(), None);
    }

    #[test]
    fn commits_and_aborts_of_nothing_are_not_indexed() {
        let commit = BatchBuilder::commit(2, 0, 7, 2000).unwrap();
        let (state, found) = replay(&[data(0, 7), commit, abort(3, 7), abort(4, 8)]);
        assert!(found.is_empty());
        assert_eq!(state.first_open_offset(), None);
    }

    #[test]
    fn only_a_marker_of_a_new_epoch_forgets_the_last_batch() {
        let fencing = patched(&abort(2, 7), at::PRODUCER_EPOCH, &[0, 1]);
        for (marker, last_offset) in [(abort(2, 7), 1), (fencing, -1)] {
            let producer = replay(&[data(0, 7), marker]).0.producers[&7];
            assert_eq!(producer.last_batch.last_offset, last_offset);
            assert_eq!((producer.timestamp, producer.coordinator_epoch), (2000, 0));
        }
    }

    #[test]
    fn open_transactions_survive_a_snapshot() {
        let (state, _) = replay(&[data(0, 9), data(2, 8), data(4, 7), abort(6, 9)]);
        let loaded = ProducerState::parse(&state.encode()).unwrap();
        assert_eq!(loaded.first_open_offset(), Some(2));
        assert_eq!(loaded, state);
    }

    #[test]
    fn a_cut_or_flipped_snapshot_is_corrupt() {
        let good = replay(&[data(0, 7)]).0.encode();
        for position in 0..good.len() {
            let mut flipped = good.to_vec();
            flipped[position] ^= 1;
            let mut cut = good[..position].to_vec();
            seal(&mut cut);
            for bytes in [flipped, cut] {
                let error = ProducerState::parse(&bytes).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Corrupt, "{position}");
            }
        }
    }
}
