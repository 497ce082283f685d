//! The one contiguous range that a read buffer covers. No I/O.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Weak;

use crate::format::{Batch, EpochHistory};
use crate::log::{LogView, Page};
use crate::metrics::{self, GaugeShare};
use crate::replication::budget::{Evict, ReplicationBudget, Ticket};

/// What a batch takes beyond its bytes: two slots in a queue that doubles, its reference count, and
/// the allocator's headers.
const BATCH_OVERHEAD: u64 = 120;

/// Invariant: `batches` are all the batches that the log has in `range`, under `history`.
pub(super) struct Pages {
    range: Range<i64>,
    batches: VecDeque<Batch>,
    history: EpochHistory,
    bytes: u64,
    capacity: u64,
    gauge: GaugeShare,
    shared: Option<Share>,
}

/// A buffer's part in a budget.
struct Share {
    budget: ReplicationBudget,
    buffer: Weak<dyn Evict>,
    /// What the budget has been told that the buffer holds.
    bytes: u64,
    /// Where each page ends, oldest first.
    pages: VecDeque<(i64, Ticket)>,
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.count(|stats| stats.buffered -= self.bytes);
    }
}

impl Default for Pages {
    fn default() -> Self {
        Self {
            range: 0..0,
            batches: VecDeque::new(),
            history: EpochHistory::default(),
            bytes: 0,
            capacity: 0,
            gauge: GaugeShare::new(metrics::BUFFER_BYTES),
            shared: None,
        }
    }
}

impl Pages {
    /// Pages with no capacity of their own, which `budget` evicts through `buffer`.
    pub(super) fn within(budget: &ReplicationBudget, buffer: Weak<dyn Evict>) -> Self {
        let shared = Share {
            budget: budget.clone(),
            buffer,
            bytes: 0,
            pages: VecDeque::new(),
        };
        Self {
            capacity: u64::MAX,
            shared: Some(shared),
            ..Self::default()
        }
    }

    /// Drops the oldest page.
    pub(super) fn evict_page(&mut self) {
        let oldest = self
            .shared
            .as_mut()
            .and_then(|shared| shared.pages.pop_front());
        if let Some((end, _)) = oldest {
            self.evict(end);
            self.range.start = self.range.start.max(end).min(self.range.end);
        }
    }

    /// Tells the gauge and the budget what it holds now.
    fn report(&mut self) {
        self.gauge.set(self.bytes);
        let Some(shared) = &mut self.shared else {
            return;
        };
        let old = std::mem::replace(&mut shared.bytes, self.bytes);
        shared
            .budget
            .count(|stats| stats.buffered = stats.buffered - old + self.bytes);
        let first = self.batches.front().map_or(i64::MAX, Batch::base_offset);
        while shared
            .pages
            .pop_front_if(|(end, _)| *end <= first)
            .is_some()
        {}
        // An idle partition must not keep the capacity that it needed when busy.
        if self.batches.len() < self.batches.capacity() / 4 {
            self.batches.shrink_to(2 * self.batches.len());
            shared.pages.shrink_to_fit();
        }
    }

    pub(super) fn is_on(&self) -> bool {
        self.capacity > 0
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn range(&self) -> Option<Range<i64>> {
        Some(self.range.clone()).filter(|range| !range.is_empty())
    }

    pub(super) fn set_capacity(&mut self, capacity: u64) {
        self.capacity = capacity;
        if capacity == 0 {
            self.clear();
        }
        self.evict(0);
        self.batches.shrink_to_fit();
    }

    pub(super) fn clear(&mut self) {
        self.truncate(0);
    }

    /// Drops `offset` and everything after it.
    pub(super) fn truncate(&mut self, offset: i64) {
        self.range.end = self.range.end.min(offset);
        while let Some(batch) = self
            .batches
            .pop_back_if(|batch| batch.next_offset() > offset)
        {
            self.range.end = self.range.end.min(batch.base_offset());
            self.bytes -= cost(&batch);
        }
        for (end, _) in self.shared.iter_mut().flat_map(|shared| &mut shared.pages) {
            *end = offset.min(*end);
        }
        self.report();
    }

    /// The covered batches from `offset` on that `view` has too, or `None` if that is not covered.
    pub(super) fn get(&mut self, view: &LogView, offset: i64, max_bytes: usize) -> Option<Page> {
        let end = self.reconcile(view).min(view.high_watermark);
        if !(self.range.start..end).contains(&offset) {
            return None;
        }
        let first = self
            .batches
            .partition_point(|batch| batch.next_offset() <= offset);
        Some(take(self.batches.range(first..), end, max_bytes))
            .filter(|page| page.next_offset > offset)
    }

    /// Adds a well-formed page that was read at `offset` under `view`, unless it lies below.
    pub(super) fn add(&mut self, view: &LogView, offset: i64, page: &Page) {
        self.reconcile(view);
        let below = self
            .range()
            .is_some_and(|range| offset < range.start || page.next_offset <= range.end);
        if !self.is_on() || below || self.history != view.history {
            return;
        }
        if self.range.is_empty() || offset > self.range.end {
            self.clear();
            self.range = offset..offset;
        }
        let covered = self.range.end;
        for batch in page
            .batches
            .iter()
            .filter(|batch| batch.next_offset() > covered)
        {
            self.bytes += cost(batch);
            self.batches.push_back(batch.clone());
        }
        self.range.end = page.next_offset;
        if let Some(shared) = &mut self.shared {
            let ticket = shared.budget.enter(shared.buffer.clone());
            shared.pages.push_back((page.next_offset, ticket));
        }
        self.evict(view.start);
    }

    /// Follows a fork that `view` shows, and returns how far the covered range holds for `view`.
    fn reconcile(&mut self, view: &LogView) -> i64 {
        if self.history == view.history {
            return self.range.end;
        }
        let fork = self
            .history
            .first_difference(&view.history, self.range.clone());
        // A reader with a stale view must not undo a newer one.
        if view.history.latest_epoch() >= self.history.latest_epoch() || self.range.is_empty() {
            self.truncate(fork.unwrap_or(i64::MAX));
            self.history = view.history.clone();
        }
        fork.unwrap_or(self.range.end)
    }

    /// Drops from the front what is below `start` or over the capacity. The last batch stays
    /// whatever its size, or readers of large batches would share nothing.
    fn evict(&mut self, start: i64) {
        while let Some(batch) = self.batches.front()
            && (batch.next_offset() <= start
                || (self.bytes > self.capacity && self.batches.len() > 1))
        {
            self.range.start = batch.next_offset();
            self.bytes -= cost(batch);
            self.batches.pop_front();
        }
        self.report();
    }

    #[cfg(test)]
    pub(super) fn damage(&mut self) {
        self.batches
            .iter_mut()
            .for_each(|batch| *batch = batch.damaged());
    }
}

fn cost(batch: &Batch) -> u64 {
    batch.size() as u64 + BATCH_OVERHEAD
}

/// A page of at most `max_bytes`, or one batch, from `batches`, which are complete up to `end`.
pub(super) fn take<'a>(
    batches: impl Iterator<Item = &'a Batch>,
    end: i64,
    max_bytes: usize,
) -> Page {
    let (mut page, mut bytes) = (Page::new(Vec::new(), end), 0);
    for batch in batches {
        bytes += batch.size();
        if batch.next_offset() > end || (bytes > max_bytes && !page.batches.is_empty()) {
            page.next_offset = batch.base_offset().min(end);
            break;
        }
        page.batches.push(batch.clone());
    }
    page
}

/// Whether a page that was read at `offset` has its batches in order, and within the offsets that
/// it covers.
pub(super) fn is_well_formed(offset: i64, page: &Page) -> bool {
    let batches = &page.batches;
    batches
        .first()
        .is_none_or(|first| first.next_offset() > offset)
        && batches
            .windows(2)
            .all(|pair| pair[0].next_offset() <= pair[1].base_offset())
        && batches
            .last()
            .is_none_or(|last| last.next_offset() <= page.next_offset)
}
