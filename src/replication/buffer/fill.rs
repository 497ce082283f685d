//! Fetches a page that the buffer lacks, and makes sure that the log did not fork under it.

use std::sync::Arc;
use std::time::Duration;

use ::metrics::{counter, histogram};

use super::Core;
use super::pages::{is_well_formed, pack};
use crate::format::Run;
use crate::log::source::check_epoch;
use crate::log::{LogView, Page};
use crate::replication::ReplicationBudget;
use crate::{Error, ErrorKind, Result, metrics};

/// A source that filters may return pages that cover no offsets. So many in a row are retried with no pause.
const QUICK_EMPTY_PAGES: u32 = 16;

/// So many fail the read. That is about ten seconds' worth.
const MOST_EMPTY_PAGES: u32 = 1000;

const EMPTY_PAGE_PAUSE: Duration = Duration::from_millis(10);

/// A page, and the view under which it holds. `None` means "retry".
pub(super) type Filled = Option<Arc<(Page, LogView)>>;

impl Core {
    /// Reads at `offset`, which `view` has. `generation` is from before that view was taken.
    pub(super) async fn fill(
        &self,
        generation: u64,
        view: LogView,
        offset: i64,
        max_bytes: usize,
    ) -> Result<Filled> {
        let mut page = None;
        for attempt in 0..MOST_EMPTY_PAGES {
            let read = self.source.read(offset, max_bytes).await;
            let now = self.source.view_at(offset).await?;
            let end = read
                .as_ref()
                .map_or(i64::MAX, |page| page.next_offset.max(offset + 1));
            let forked = view
                .history
                .first_difference(&now.history, offset - 1..end)
                .is_some();
            // An error counts only if it is about the log that the reader's position was checked in.
            if forked
                || now.high_watermark <= offset
                || !self.state.lock().no_truncation_since(generation)
            {
                return Ok(None);
            }
            page = Some(read?).filter(|page| !page.batches.is_empty() || page.next_offset > offset);
            if page.is_some() {
                break;
            }
            if attempt >= QUICK_EMPTY_PAGES {
                tokio::time::sleep(EMPTY_PAGE_PAUSE).await;
            }
        }
        let partition = self.source.partition();
        let mut page = page.ok_or_else(|| {
            let message =
                format!("{partition}: the source keeps giving empty pages at offset {offset}");
            Error::new(ErrorKind::NotReady, message)
        })?;
        let well_formed = is_well_formed(offset, &page);
        if !well_formed {
            tracing::error!(%partition, offset, "a page's batches are out of place, so it is served uncached");
        }
        page.cut_at(view.high_watermark);
        for batch in &mut page.batches {
            check_epoch(batch, &view.history).map_err(|error| error.context(partition))?;
            batch.adopt_epoch(&view.history);
        }
        self.keep(generation, &view, offset, &mut page, well_formed);
        self.budget.iter().for_each(ReplicationBudget::trim);
        Ok(Some(Arc::new((page, view))))
    }

    fn keep(
        &self,
        generation: u64,
        view: &LogView,
        offset: i64,
        page: &mut Page,
        well_formed: bool,
    ) {
        let (on, range, run_bytes) = {
            let state = self.state.lock();
            (
                state.pages.is_on(),
                state.pages.range(),
                state.pages.run_bytes(),
            )
        };
        if !on {
            return;
        }
        let tier = if offset < view.local_start {
            "cold"
        } else {
            "hot"
        };
        counter!(metrics::BUFFER_MISSES, "tier" => tier).increment(1);
        self.budget
            .iter()
            .for_each(|budget| budget.count(|stats| stats.misses += 1));
        if let Some(range) = range.filter(|range| offset < range.start) {
            histogram!(metrics::BUFFER_MISS_LAG).record((range.start - offset) as f64);
        } else if well_formed && page.next_offset > offset {
            let runs = pack(&page.batches, run_bytes);
            // The source's batches may be slices of larger buffers, which the capacity would not see.
            if let Some(copies) = runs.iter().map(Run::batches).collect::<Option<Vec<_>>>() {
                page.batches = copies.into_iter().flatten().collect();
            }
            let mut state = self.state.lock();
            if state.no_truncation_since(generation) {
                state.pages.add(view, offset..page.next_offset, runs);
            }
        }
    }
}
