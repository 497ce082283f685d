//! A read-through buffer over the tip of one partition, for all who replicate it.
//!
//! It covers one contiguous range of offsets and is the authority inside it. Logs can be truncated,
//! and it learns of that in two ways: each read brings a view whose epoch history may show a fork,
//! and the host can announce a [`Truncation`]. A fill notes the generation before its I/O, and is
//! discarded if a truncation began or ended meanwhile.

mod fill;
mod pages;
#[cfg(test)]
mod tests;

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

use ::metrics::counter;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use self::fill::Filled;
use self::pages::{Pages, take};
use super::budget::{Evict, ReplicationBudget};
use crate::flight::{Flights, Load};
use crate::format::{Batch, Position, Run};
use crate::log::{LogSource, LogView, Page};
use crate::task::TaskLock;
use crate::{Error, ErrorKind, Result, metrics};

/// A read that has retried this many times in a row is racing something, and pauses between
/// retries.
const IMMEDIATE_RETRIES: u32 = 8;
const RETRY_PAUSE: Duration = Duration::from_millis(1);

/// How often a source is polled whose `changed` keeps returning at once.
const POLL: Duration = Duration::from_millis(50);

/// Shares the pages of one partition's log among its readers. It is cheap to clone.
///
/// A page that starts where coverage ends extends it, one further on restarts it, and eviction
/// shrinks it from the front. A read below coverage goes to the source and disturbs nothing. The
/// buffer is off until it is given a [capacity](Self::set_capacity) or a [budget](Self::with_budget).
#[derive(Clone)]
pub struct ReadBuffer {
    core: Arc<Core>,
    /// By generation and offset.
    fills: Arc<Flights<(u64, i64), Filled>>,
}

struct Core {
    source: Arc<dyn LogSource>,
    budget: Option<ReplicationBudget>,
    state: Mutex<BufferState>,
    /// Signals that the view has changed or a truncation has ended.
    changes: watch::Sender<()>,
    /// Held by the one waiter that watches the source for all, with the view that it started from.
    watcher: TaskLock<Option<LogView>>,
}

impl Core {
    fn count_hit(&self) {
        counter!(metrics::BUFFER_HITS).increment(1);
        self.budget
            .iter()
            .for_each(|budget| budget.count(|stats| stats.hits += 1));
    }

    /// Returns once the source's view at `offset` is no longer `view`.
    async fn watch_source(&self, view: &LogView, offset: i64) -> Result<()> {
        let mut idle = 0;
        while self.source.view_at(offset).await? == *view {
            let began = Instant::now();
            self.source.changed(view).await?;
            idle = if began.elapsed() < RETRY_PAUSE {
                idle + 1
            } else {
                0
            };
            if idle > IMMEDIATE_RETRIES {
                tokio::time::sleep(POLL).await;
            }
        }
        Ok(())
    }
}

impl Evict for Core {
    fn evict_page(&self) {
        self.state.lock().pages.evict_page();
    }
}

#[derive(Default)]
struct BufferState {
    pages: Pages,
    /// Rises when a truncation begins and when it ends.
    generation: u64,
    truncations: usize,
}

impl BufferState {
    fn no_truncation_since(&self, generation: u64) -> bool {
        self.generation == generation && self.truncations == 0
    }
}

/// What a read of the buffer gives.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Delivery {
    /// Whole batches, whose bytes are shared with other readers. The first may begin below the
    /// position. There are none if the reader is caught up, or if compaction left none.
    pub batches: Vec<Batch>,
    /// Where to read next. It has not moved only if the reader is caught up.
    pub next: Position,
    /// The view that the position was checked against, and that the batches belong to.
    pub view: LogView,
}

impl ReadBuffer {
    /// A buffer over `source`, which is often a [`TieredLog`](crate::log::TieredLog).
    pub fn new(source: Arc<dyn LogSource>) -> Self {
        Self::build(source, None)
    }

    /// A buffer that is on, and shares `budget` with others. So do the replicators that read through it.
    pub fn with_budget(source: Arc<dyn LogSource>, budget: &ReplicationBudget) -> Self {
        Self::build(source, Some(budget))
    }

    fn build(source: Arc<dyn LogSource>, budget: Option<&ReplicationBudget>) -> Self {
        let core = |core: &Weak<Core>| {
            let pages =
                budget.map_or_else(Pages::default, |budget| Pages::within(budget, core.clone()));
            Core {
                source,
                budget: budget.cloned(),
                state: Mutex::new(BufferState {
                    pages,
                    ..BufferState::default()
                }),
                changes: watch::Sender::new(()),
                watcher: TaskLock::default(),
            }
        };
        Self {
            core: Arc::new_cyclic(core),
            fills: Arc::default(),
        }
    }

    pub(super) fn budget(&self) -> Option<&ReplicationBudget> {
        self.core.budget.as_ref()
    }

    /// The log that it reads.
    pub fn source(&self) -> &Arc<dyn LogSource> {
        &self.core.source
    }

    /// Sets how many bytes it holds, at any time. It goes over that by at most one batch. 0, the
    /// default, turns it off and frees its memory; reads then go straight to the source.
    pub fn set_capacity(&self, bytes: u64) {
        self.core.state.lock().pages.set_capacity(bytes);
    }

    /// The bytes that it holds.
    pub fn size(&self) -> u64 {
        self.core.state.lock().pages.bytes()
    }

    /// The offsets that it covers.
    pub fn coverage(&self) -> Option<Range<i64>> {
        self.core.state.lock().pages.range()
    }

    /// Reads up to `max_bytes`, or one batch if that is larger, as far as the high watermark.
    ///
    /// Readers that miss at the same offset share one fetch, which goes on if they are cancelled.
    ///
    /// # Errors
    ///
    /// Those of [`LogView::check`], which every read makes, and those of the source.
    pub async fn read(&self, position: Position, max_bytes: usize) -> Result<Delivery> {
        let offset = position.offset;
        let mut retries = 0;
        loop {
            let generation = self.core.state.lock().generation;
            let mut view = self.core.source.view_at(offset).await?;
            // The cold tier may know that what looks like a fork is a gap that compaction left.
            if view.local_only
                && view
                    .check(position)
                    .is_err_and(|e| e.kind() == ErrorKind::Diverged)
            {
                view = self.core.source.view().await?;
            }
            view.check(position)
                .map_err(|error| error.context(self.core.source.partition()))?;
            let page = if offset == view.high_watermark {
                Some(Page::new(Vec::new(), offset))
            } else if let Some(page) = self.hit(generation, &view, offset, max_bytes) {
                Some(page)
            } else {
                self.miss(generation, &view, offset, max_bytes).await?
            };
            if let Some(Page {
                batches,
                next_offset,
            }) = page
            {
                let moved = next_offset > offset;
                if !moved && offset < view.high_watermark {
                    let partition = self.source().partition();
                    let message = format!(
                        "{partition}: no whole batch at offset {offset} is below the high watermark"
                    );
                    return Err(Error::new(ErrorKind::NotReady, message));
                }
                let next = if moved {
                    view.history.position_at(next_offset)
                } else {
                    position
                };
                return Ok(Delivery {
                    batches,
                    next,
                    view,
                });
            }
            self.truncations_over().await;
            retries += 1;
            if retries > IMMEDIATE_RETRIES {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
    }

    fn hit(&self, generation: u64, view: &LogView, offset: i64, max_bytes: usize) -> Option<Page> {
        let (runs, end) = {
            let mut state = self.core.state.lock();
            (state.generation == generation).then(|| state.pages.get(view, offset, max_bytes))??
        };
        let Some(batches) = runs.iter().map(Run::batches).collect::<Option<Vec<_>>>() else {
            let partition = self.core.source.partition();
            tracing::error!(%partition, "buffered data fails its CRC check, so all of it is dropped");
            self.core.state.lock().pages.clear();
            return None;
        };
        let batches = batches.into_iter().flatten();
        let page = take(batches.filter(|b| b.next_offset() > offset), end, max_bytes);
        (page.next_offset > offset).then(|| {
            self.core.count_hit();
            page
        })
    }

    /// `None` means "retry".
    async fn miss(
        &self,
        generation: u64,
        view: &LogView,
        offset: i64,
        max_bytes: usize,
    ) -> Result<Option<Page>> {
        let core = self.core.clone();
        let own_view = view.clone();
        let fill = async move {
            // Another reader's fill may have landed since this one missed.
            if core.state.lock().pages.get(&own_view, offset, 0).is_some() {
                return Ok(None);
            }
            core.fill(generation, own_view, offset, max_bytes).await
        };
        let on = self.core.state.lock().pages.is_on();
        let (filled, joined) = if on {
            match self.fills.start_or_join((generation, offset), fill, |_| {}) {
                Load::Started(own) => (own.await?, false),
                Load::Joined(other) => (other.await?, true),
            }
        } else {
            (fill.await?, false)
        };
        let Some((page, filled_under)) = filled.as_deref() else {
            return Ok(None);
        };
        let forked = view
            .history
            .first_difference(&filled_under.history, offset - 1..page.next_offset);
        if forked.is_some() || !self.core.state.lock().no_truncation_since(generation) {
            return Ok(None);
        }
        if joined {
            self.core.count_hit();
        }
        Ok(Some(take(
            page.batches.iter().cloned(),
            page.next_offset.min(view.high_watermark),
            max_bytes,
        )))
    }

    /// Returns once there is something to read at `position`, or a read there would fail for a
    /// fork or for retention. However many wait, only one of them watches the source.
    pub async fn wait(&self, position: Position) -> Result<()> {
        self.wait_or_deletion(position, None).await
    }

    /// As [`wait`](Self::wait), but it also returns once records past `deleted_below` have been deleted.
    pub(super) async fn wait_or_deletion(
        &self,
        position: Position,
        deleted_below: Option<i64>,
    ) -> Result<()> {
        let Core {
            source,
            changes,
            watcher,
            ..
        } = &*self.core;
        loop {
            let mut updates = changes.subscribe();
            let view = source.view_at(position.offset).await?;
            let has_deleted = deleted_below.is_some_and(|known| view.deleted_below > known);
            match view.check(position) {
                Ok(()) if position.offset == view.high_watermark && !has_deleted => {}
                // The source may only be behind.
                Err(error) if error.kind() == ErrorKind::BeyondEnd => {}
                _ => return Ok(()),
            }
            let core = self.core.clone();
            let watch = watcher.with(move |mut watched| async move {
                // A new view is announced first: another waiter may have queued with an older one.
                if watched.replace(view.clone()).as_ref() == Some(&view) {
                    core.watch_source(&view, position.offset).await?;
                }
                core.changes.send_replace(());
                Ok(())
            });
            tokio::select! {
                biased;
                _ = updates.changed() => {}
                watched = watch => watched?,
            }
        }
    }

    /// Announces that the host is truncating its log to `offset`. Hold the guard until the log and
    /// its view both show the truncation.
    ///
    /// It trims coverage at once and waits for nothing. Until it is dropped, reads that miss wait.
    pub fn truncation(&self, offset: i64) -> Truncation {
        let mut state = self.core.state.lock();
        state.generation += 1;
        state.truncations += 1;
        state.pages.truncate(offset);
        Truncation(self.clone())
    }

    async fn truncations_over(&self) {
        let mut updates = self.core.changes.subscribe();
        while self.core.state.lock().truncations > 0 {
            // The sender is in `self`, so this cannot fail.
            let _ = updates.changed().await;
        }
    }
}

impl fmt::Debug for ReadBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReadBuffer")
            .field("partition", self.source().partition())
            .field("coverage", &self.coverage())
            .finish_non_exhaustive()
    }
}

/// A truncation in progress: see [`ReadBuffer::truncation`].
#[derive(Debug)]
#[must_use = "the truncation ends when this is dropped"]
pub struct Truncation(ReadBuffer);

impl Drop for Truncation {
    fn drop(&mut self) {
        let core = &self.0.core;
        let mut state = core.state.lock();
        state.generation += 1;
        state.truncations -= 1;
        drop(state);
        core.changes.send_replace(());
    }
}
