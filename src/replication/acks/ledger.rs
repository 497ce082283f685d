//! The batches that a tracker holds.
//!
//! A map has the incomplete ones, and a queue has the order of all that the position has not
//! passed. An acknowledgement touches one entry of the map, so it costs one cache miss however many
//! there are; the queue is only ever read at its ends. The rare questions about a batch that is
//! already complete are answered by a binary search.

use std::collections::{BTreeSet, HashMap, VecDeque};

use super::records::AckedRecords;
use super::{AckLimits, Admission};
use crate::format::{Batch, Position};
use crate::{Error, Result};

#[derive(Debug)]
pub(super) struct Ledger {
    position: Position,
    /// The incomplete batches, by base offset.
    open: HashMap<i64, Open>,
    /// In log order. The first is always open.
    window: VecDeque<Slot>,
    /// The total size of the batches in `window`.
    bytes: u64,
    /// The open batches that were redelivered after the position had passed them.
    behind: BTreeSet<i64>,
}

/// An incomplete batch. Offsets are relative to its base.
#[derive(Debug)]
struct Open {
    epoch: i32,
    span: u32,
    /// Everything below this is acknowledged.
    floor: u32,
    /// `None` while every offset has a record and none is acknowledged singly.
    records: Option<Box<AckedRecords>>,
}

impl Open {
    fn relative(&self, base: i64, offset: i64) -> Option<u32> {
        let relative = u32::try_from(offset.checked_sub(base)?).ok()?;
        (relative < self.span).then_some(relative)
    }

    fn is_complete(&self) -> bool {
        match &self.records {
            Some(records) => records.last_pending().is_none_or(|last| last < self.floor),
            None => self.floor >= self.span,
        }
    }
}

#[derive(Debug)]
struct Slot {
    base: i64,
    /// The offset after the batch.
    next: i64,
    epoch: i32,
    size: u64,
    /// The position once this batch and those before it are complete.
    after: Position,
}

/// What an acknowledgement did. It owns the completed batches, so that they are freed outside the
/// lock.
#[derive(Default)]
pub(super) struct Settled {
    pub completed: usize,
    last: Option<Open>,
    earlier: Vec<Open>,
}

impl Settled {
    fn add(&mut self, batch: Open) {
        self.completed += 1;
        let earlier = self.last.replace(batch);
        self.earlier
            .extend(earlier.filter(|earlier| earlier.records.is_some()));
    }
}

impl Ledger {
    pub(super) fn new(position: Position) -> Self {
        Self {
            position,
            open: HashMap::new(),
            window: VecDeque::new(),
            bytes: 0,
            behind: BTreeSet::new(),
        }
    }

    pub(super) fn position(&self) -> Position {
        self.position
    }

    pub(super) fn outstanding(&self) -> usize {
        self.open.len()
    }

    /// The batches that count against the limits.
    pub(super) fn held(&self) -> usize {
        self.window.len() + self.behind.len()
    }

    pub(super) fn is_open(&self, epoch: i32, base: i64) -> bool {
        self.open.get(&base).is_some_and(|open| open.epoch == epoch)
    }

    pub(super) fn is_full_for(&self, batch: &Batch, limits: AckLimits) -> bool {
        let over = self.held() >= limits.batches || self.bytes + batch.size() as u64 > limits.bytes;
        over && self.held() > 0 && batch.next_offset() > self.end()
    }

    /// Takes `records` only if it needs them, so that they are never freed here.
    pub(super) fn admit(
        &mut self,
        batch: &Batch,
        records: &mut Option<Box<AckedRecords>>,
        limits: AckLimits,
    ) -> Result<Admission> {
        let epoch = batch.epoch();
        let base = batch.base_offset();
        let next = batch.next_offset();
        match self.open.get(&base) {
            Some(open) if open.epoch == epoch => return Ok(Admission::Redelivered),
            Some(_) => return Err(overlap(batch)),
            None => {}
        }

        let end = self.end();
        let (admission, floor) = if next > end {
            if self.window.back().is_some_and(|last| base < last.next) {
                return Err(overlap(batch));
            }
            if self.is_full_for(batch, limits) {
                return Ok(Admission::Full);
            }
            let size = batch.size() as u64;
            self.bytes += size;
            self.window.push_back(Slot {
                base,
                next,
                epoch,
                size,
                after: position_in(epoch, next),
            });
            (Admission::New, end.max(base) - base)
        } else if next <= self.position.offset {
            self.behind.insert(base);
            (Admission::Redelivered, 0)
        } else if self.slot(epoch, base).is_some() {
            (Admission::Redelivered, 0)
        } else {
            return Err(overlap(batch));
        };

        // A batch spans at most 2^31 offsets, and the floor is inside it.
        let open = Open {
            epoch,
            span: (next - base) as u32,
            floor: floor as u32,
            records: records.take(),
        };
        self.open.insert(base, open);
        Ok(admission)
    }

    pub(super) fn advance(&mut self, to: Position) -> Settled {
        if to.offset >= self.end() {
            match self.window.back_mut() {
                Some(last) => last.after = to,
                None => self.position = to,
            }
        }
        Settled::default()
    }

    pub(super) fn ack_batch(&mut self, epoch: i32, base: i64) -> Settled {
        self.update(epoch, base, |open| open.floor = open.span)
    }

    pub(super) fn release_if_empty(&mut self, epoch: i32, base: i64) -> Settled {
        self.update(epoch, base, |open| {
            if open.is_complete() {
                open.floor = open.span;
            }
        })
    }

    pub(super) fn ack_record(&mut self, epoch: i32, base: i64, offset: i64) -> Settled {
        self.update(epoch, base, |open| {
            if let Some(relative) = open.relative(base, offset) {
                let span = open.span;
                let records = open
                    .records
                    .get_or_insert_with(|| AckedRecords::dense(span));
                records.ack(relative);
                if open.is_complete() {
                    open.floor = span;
                }
            }
        })
    }

    pub(super) fn ack_through(&mut self, epoch: i32, base: i64, offset: i64) -> Settled {
        let mut settled = Settled::default();
        let named = match self.open.get_mut(&base) {
            Some(open) => match open.relative(base, offset) {
                Some(relative) if open.epoch == epoch => {
                    open.floor = open.floor.max(relative + 1);
                    Some(open.is_complete())
                }
                _ => None,
            },
            None => self
                .slot(epoch, base)
                .filter(|slot| (base..slot.next).contains(&offset))
                .map(|_| false),
        };
        let Some(completes) = named else {
            return settled;
        };

        while let Some(&earlier) = self.behind.first().filter(|&&first| first < base) {
            self.complete(earlier, &mut settled);
        }
        while let Some(earlier) = self.first().filter(|&first| first < base) {
            self.complete(earlier, &mut settled);
        }
        if completes {
            self.complete(base, &mut settled);
        } else if offset >= self.position.offset {
            self.position = position_in(epoch, offset + 1);
        }
        settled
    }

    /// Changes an open batch, and completes it if that brings its floor to its end.
    fn update(&mut self, epoch: i32, base: i64, change: impl FnOnce(&mut Open)) -> Settled {
        let mut settled = Settled::default();
        if let Some(open) = self.open.get_mut(&base).filter(|open| open.epoch == epoch) {
            change(open);
            if open.floor == open.span {
                self.complete(base, &mut settled);
            }
        }
        settled
    }

    fn complete(&mut self, base: i64, settled: &mut Settled) {
        if let Some(open) = self.open.remove(&base) {
            settled.add(open);
        }
        if self.behind.remove(&base) || self.first() != Some(base) {
            return;
        }
        while let Some(slot) = self.window.pop_front() {
            self.position = slot.after;
            self.bytes -= slot.size;
            if self
                .first()
                .is_some_and(|next| self.open.contains_key(&next))
            {
                break;
            }
        }
    }

    fn first(&self) -> Option<i64> {
        self.window.front().map(|slot| slot.base)
    }

    /// The offset after everything that has been tracked.
    fn end(&self) -> i64 {
        self.window
            .back()
            .map_or(self.position, |last| last.after)
            .offset
    }

    fn slot(&self, epoch: i32, base: i64) -> Option<&Slot> {
        let index = self.window.binary_search_by_key(&base, |slot| slot.base);
        self.window
            .get(index.ok()?)
            .filter(|slot| slot.epoch == epoch)
    }
}

/// The position at `offset`, in or just after a batch of `epoch`. Kafka's -1 is no epoch.
fn position_in(epoch: i32, offset: i64) -> Position {
    let epoch = (epoch >= 0).then_some(epoch);
    Position { offset, epoch }
}

fn overlap(batch: &Batch) -> Error {
    Error::invalid(format!(
        "the batch at offset {} (epoch {}) is out of order or overlaps another that is tracked; \
         seek the tracker before delivering another branch",
        batch.base_offset(),
        batch.epoch()
    ))
}
