//! The one contiguous range that a read buffer covers. No I/O.
//!
//! It holds batches in [`Run`]s, so that small ones cost little more than their bytes. The short runs that the tip
//! of a log gives are merged once they fill one, so a byte is copied at most twice.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Weak;

use crate::format::{Batch, EpochHistory, Run};
use crate::log::{LogView, Page};
use crate::metrics::{self, GaugeShare};
use crate::replication::budget::{Evict, ReplicationBudget, Ticket};

/// What a run takes beyond its bytes: two slots in a queue that doubles, its reference count, and
/// the allocator's headers.
const RUN_OVERHEAD: u64 = 120;

/// The bytes at which a run is full. Its overhead is then 2%, and a read of one batch checks all of it in under 1 µs.
const RUN_BYTES: u64 = 8 << 10;

/// Runs are evicted whole, so a small buffer has shorter ones: at least this many fit in it.
const LEAST_RUNS: u64 = 64;

/// Invariant: `runs` have all the batches that the log has in `range`, under `history`, and none after it.
pub(super) struct Pages {
    range: Range<i64>,
    runs: VecDeque<Run>,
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
            runs: VecDeque::new(),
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
        let first = self
            .runs
            .front()
            .map_or(i64::MAX, |run| run.offsets().start);
        while shared
            .pages
            .pop_front_if(|(end, _)| *end <= first)
            .is_some()
        {}
        // An idle partition must not keep the capacity that it needed when busy.
        if self.runs.len() < self.runs.capacity() / 4 {
            self.runs.shrink_to(2 * self.runs.len());
            shared.pages.shrink_to_fit();
        }
    }

    pub(super) fn is_on(&self) -> bool {
        self.capacity > 0
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn run_bytes(&self) -> usize {
        RUN_BYTES.min(self.capacity / LEAST_RUNS) as usize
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
        self.runs.shrink_to_fit();
    }

    pub(super) fn clear(&mut self) {
        self.truncate(0);
    }

    /// Drops `offset` and everything after it.
    pub(super) fn truncate(&mut self, offset: i64) {
        self.range.end = self.range.end.min(offset);
        while let Some(run) = self.runs.pop_back_if(|run| run.offsets().end > offset) {
            self.bytes -= cost(&run);
            let mut end = run.offsets().start;
            let mut kept = Vec::new();
            if end < offset {
                kept = run.batches().unwrap_or_default();
                let cut = kept.partition_point(|batch| batch.next_offset() <= offset);
                end = kept.drain(cut..).next().map_or(end, |b| b.base_offset());
            }
            self.range.end = self.range.end.min(end);
            self.extend(Run::of(&kept));
        }
        for (end, _) in self.shared.iter_mut().flat_map(|shared| &mut shared.pages) {
            *end = offset.min(*end);
        }
        self.report();
    }

    /// Runs with `max_bytes` of the batches from `offset` on, and how far they are all that `view` has. `None` if
    /// `offset` is not covered.
    pub(super) fn get(
        &mut self,
        view: &LogView,
        offset: i64,
        max_bytes: usize,
    ) -> Option<(Vec<Run>, i64)> {
        let end = self.reconcile(view).min(view.high_watermark);
        if !(self.range.start..end).contains(&offset) {
            return None;
        }
        let first = self.runs.partition_point(|run| run.offsets().end <= offset);
        let mut runs = Vec::new();
        let mut bytes = 0;
        for run in self.runs.range(first..) {
            if run.offsets().start >= end || bytes > max_bytes {
                return Some((runs, end.min(run.offsets().start)));
            }
            bytes += if run.offsets().start < offset {
                0
            } else {
                run.data_size()
            };
            runs.push(run.clone());
        }
        Some((runs, end))
    }

    /// Adds a well-formed page that covers `offsets` under `view`, unless it lies below.
    pub(super) fn add(&mut self, view: &LogView, offsets: Range<i64>, runs: Vec<Run>) {
        self.reconcile(view);
        let below = self
            .range()
            .is_some_and(|range| offsets.start < range.start || offsets.end <= range.end);
        if !self.is_on() || below || self.history != view.history {
            return;
        }
        if self.range.is_empty() || offsets.start > self.range.end {
            self.clear();
            self.range = offsets.start..offsets.start;
        }
        for mut run in runs {
            let covered = self.runs.back().map_or(0, |last| last.offsets().end);
            if run.offsets().start < covered {
                let Some(mut new) = run.batches() else {
                    return self.clear();
                };
                new.retain(|batch| batch.base_offset() >= covered);
                let Some(rest) = Run::of(&new) else { continue };
                run = rest;
            }
            self.extend(Some(run));
            self.merge_tip();
        }
        self.range.end = offsets.end;
        if let Some(shared) = &mut self.shared {
            let ticket = shared.budget.enter(shared.buffer.clone());
            shared.pages.push_back((offsets.end, ticket));
        }
        self.evict(view.start);
    }

    fn extend(&mut self, run: Option<Run>) {
        self.bytes += run.as_ref().map_or(0, cost);
        self.runs.extend(run);
    }

    /// Makes one run of the short ones at the end, if they fill it.
    fn merge_tip(&mut self) {
        let full = self.run_bytes();
        let short = self
            .runs
            .iter()
            .rev()
            .take_while(|run| run.size() < full / 2);
        let (count, bytes) = short.fold((0, 0), |(n, bytes), run| (n + 1, bytes + run.size()));
        let from = self.runs.len() - count;
        let tip = self.runs.range(from..).map(Run::batches);
        let batches = (count > 1 && bytes >= full).then(|| tip.collect::<Option<Vec<_>>>());
        let Some(merged) = batches.flatten().and_then(|all| Run::of(&all.concat())) else {
            return;
        };
        self.bytes -= self.runs.drain(from..).map(|run| cost(&run)).sum::<u64>();
        // Evicting a page that ends inside it would free nothing.
        if let Some(shared) = &mut self.shared {
            let is_inside = |(end, _): &mut (i64, Ticket)| *end > merged.offsets().start;
            while shared.pages.pop_back_if(is_inside).is_some() {}
        }
        self.extend(Some(merged));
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
        while let Some(run) = self.runs.front() {
            let is_over = self.bytes > self.capacity;
            if run.offsets().end > start && !is_over {
                break;
            }
            let mut end = run.offsets().end;
            let mut kept = Vec::new();
            if self.runs.len() == 1 && end > start {
                kept = run.batches().unwrap_or_default();
                if kept.len() == 1 {
                    break;
                }
                end = kept
                    .drain(..kept.len() / 2)
                    .next_back()
                    .map_or(end, |b| b.next_offset());
            }
            self.range.start = self.range.start.max(end);
            self.bytes -= cost(run);
            self.runs.pop_front();
            self.extend(Run::of(&kept));
        }
        self.range.start = self.range.start.max(start.min(self.range.end));
        self.report();
    }

    #[cfg(test)]
    pub(super) fn damage(&mut self) {
        self.runs.iter_mut().for_each(Run::damage);
    }
}

fn cost(run: &Run) -> u64 {
    run.size() as u64 + RUN_OVERHEAD
}

/// Copies `batches` into runs of at most `run_bytes` of data, or of one batch.
pub(super) fn pack(mut batches: &[Batch], run_bytes: usize) -> Vec<Run> {
    let mut runs = Vec::new();
    while !batches.is_empty() {
        let mut bytes = 0;
        let fitting = batches.iter().take_while(|batch| {
            bytes += batch.size();
            bytes <= run_bytes
        });
        let (run, rest) = batches.split_at(fitting.count().max(1));
        runs.extend(Run::of(run));
        batches = rest;
    }
    runs
}

/// A page of at most `max_bytes`, or one batch, from `batches`, which are complete up to `end`.
pub(super) fn take(batches: impl Iterator<Item = Batch>, end: i64, max_bytes: usize) -> Page {
    let mut page = Page::new(Vec::new(), end);
    let mut bytes = 0;
    for batch in batches {
        bytes += batch.size();
        if batch.next_offset() > end || (bytes > max_bytes && !page.batches.is_empty()) {
            page.next_offset = batch.base_offset().min(end);
            break;
        }
        page.batches.push(batch);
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
