//! Transactions across both tiers.
//!
//! The cold tier has indexes of its aborts, and a snapshot of what is open where it ends. From there on,
//! the log is read once as it grows, and its aborts are kept until they too are tiered.

use std::ops::Range;

use super::TieredLog;
use crate::format::{AbortedTransaction, Batch, Position, ProducerState};
use crate::log::remote::transactions_before;
use crate::log::{Aborted, LogSource, LogView, Page};
use crate::{Error, ErrorKind, Result};

/// A read fails as `NotReady` if the log forks during this many attempts in a row.
const ATTEMPTS: usize = 4;

/// The transaction state of the log after the end of the cold tier.
pub(super) struct Untiered {
    /// The cold tier has the markers below this offset.
    from: i64,
    /// How far the log has been read.
    end: Position,
    producers: ProducerState,
    /// In the order of their markers.
    aborted: Vec<AbortedTransaction>,
}

impl TieredLog {
    /// Where a committed read must stop: at the oldest open transaction, or else at the high watermark.
    ///
    /// The first call reads all that is not tiered yet, and later ones what has been added since.
    pub async fn last_stable_offset(&self) -> Result<i64> {
        self.on_one_branch(|view| async move { Ok(self.search_untiered(&view, 0..0).await?.0) })
            .await
    }

    /// The aborted transactions that a committed read of `offsets` must know of, from both tiers. They
    /// are complete if `offsets` end by the [last stable offset](Self::last_stable_offset).
    pub async fn aborted_transactions(&self, offsets: Range<i64>) -> Result<Aborted> {
        let offsets = &offsets;
        self.on_one_branch(|view| async move { self.search(&view, offsets.clone()).await })
            .await
    }

    /// As [`read`](LogSource::read), without the data of aborted transactions, and only up to the
    /// [last stable offset](Self::last_stable_offset). Control batches are included.
    ///
    /// The page is empty if all of it was aborted. Its next offset then still moves.
    pub async fn read_committed(&self, offset: i64, max_bytes: usize) -> Result<Page> {
        self.on_one_branch(|view| async move {
            let (stable, ..) = self.search_untiered(&view, 0..0).await?;
            let mut page = self.read(offset, max_bytes).await?;
            page.cut_at(stable);
            page.next_offset = page.next_offset.max(offset);
            if page.batches.iter().any(Batch::is_transactional) {
                let aborted = self.search(&view, offset..page.next_offset).await?;
                let is_aborted =
                    |batch: &Batch| aborted.transactions.iter().any(|a| is_part_of(batch, a));
                page.batches.retain(|batch| !is_aborted(batch));
            }
            Ok(page)
        })
        .await
    }

    /// Runs `work` under a view, and again if the log forks meanwhile.
    async fn on_one_branch<T, F>(&self, work: impl Fn(LogView) -> F) -> Result<T>
    where
        F: Future<Output = Result<T>>,
    {
        for _ in 0..ATTEMPTS {
            let view = self.view().await?;
            let outcome = work(view.clone()).await;
            let now = self.view().await?;
            let history = &view.history;
            let end = view.high_watermark;
            let fork = history.first_difference(&now.history, 0..end);
            if fork.is_none() && now.high_watermark >= end {
                return outcome;
            }
        }
        let message = format!("{}: the log keeps changing its leader", self.partition());
        Err(Error::new(ErrorKind::NotReady, message))
    }

    async fn search(&self, view: &LogView, offsets: Range<i64>) -> Result<Aborted> {
        let (stable, from, recent) = self.search_untiered(view, offsets.clone()).await?;
        let mut transactions = Vec::new();
        if offsets.start < from {
            let cold = self.cold.under(&view.history);
            let tiered = cold.aborted_transactions(offsets.clone()).await?;
            transactions = tiered.transactions;
            transactions.retain(|aborted| aborted.last_offset < from);
        }
        transactions.extend(recent);
        Ok(Aborted {
            transactions,
            complete: offsets.end <= stable,
        })
    }

    /// Reads up to the high watermark. Returns the last stable offset; the offset below which the cold
    /// tier has the markers; and the later aborts that overlap `offsets`.
    async fn search_untiered(
        &self,
        view: &LogView,
        offsets: Range<i64>,
    ) -> Result<(i64, i64, Vec<AbortedTransaction>)> {
        let log = self.clone();
        let view = view.clone();
        let search = self.untiered.with(|mut known| async move {
            log.catch_up_and_search(&mut known, &view, offsets).await
        });
        search.await
    }

    async fn catch_up_and_search(
        &self,
        known: &mut Option<Untiered>,
        view: &LogView,
        offsets: Range<i64>,
    ) -> Result<(i64, i64, Vec<AbortedTransaction>)> {
        let cold = self.cold.under(&view.history);
        let snapshot = cold.snapshot(i64::MAX).await?;
        let tiered = &snapshot.layout.view;
        // While the hot log has offsets that retention took from the cold tier, their aborts must
        // come from the hot log.
        let in_cold = tiered.start <= view.start || view.local_start > view.start;
        let mut reached = tiered.high_watermark.min(view.high_watermark);
        // So must those in a hole of the cold tier.
        let mut holes = snapshot.layout.accepted.iter();
        if let Some(hole) = holes.find(|hole| hole.end > view.local_start) {
            reached = reached.min(hole.start.max(view.local_start));
        }
        let from = view.start.max(if in_cold { reached } else { 0 });
        let usable = |old: &Untiered| {
            let refusal = view.check(old.end).err();
            let reads_on = refusal.is_none_or(|error| error.kind() == ErrorKind::BeyondEnd);
            reads_on && (old.from..=old.end.offset).contains(&from)
        };
        let untiered = match known.take().filter(usable) {
            Some(old) => old,
            None => Untiered {
                from,
                end: view.history.position_at(from),
                producers: transactions_before(&cold, from).await?.producers,
                aborted: Vec::new(),
            },
        };
        let untiered = known.insert(untiered);
        if untiered.from < from {
            untiered.from = from;
            untiered.aborted.retain(|a| a.last_offset >= from);
        }
        while untiered.end.offset < view.high_watermark {
            let page = self.scan(untiered.end.offset).await?;
            untiered.apply(&page, view)?;
        }
        let end = untiered.end.offset;
        let stable = untiered.producers.first_open_offset().unwrap_or(end);
        let stable = stable.min(view.high_watermark).max(view.start);
        let aborted = untiered.aborted.iter().filter(|a| a.overlaps(&offsets));
        Ok((stable, from, aborted.copied().collect()))
    }
}

impl Untiered {
    /// Applies the next page, as far as it is below the high watermark of `view`.
    fn apply(&mut self, page: &Page, view: &LogView) -> Result<()> {
        let limit = view.high_watermark;
        for batch in page.batches.iter().take_while(|b| b.base_offset() < limit) {
            // A batch of another branch must not be remembered as this one's.
            crate::log::source::check_epoch(batch, &view.history)?;
            if batch.is_transactional() {
                self.aborted.extend(self.producers.apply(batch)?);
            }
            if batch.is_control() {
                self.producers.forget_if_idle(batch.producer_id());
            }
            self.end = view.history.position_at(batch.next_offset());
        }
        let end = page.next_offset.min(limit).max(self.end.offset);
        self.end = view.history.position_at(end);
        Ok(())
    }
}

fn is_part_of(batch: &Batch, aborted: &AbortedTransaction) -> bool {
    batch.is_transactional()
        && !batch.is_control()
        && batch.producer_id() == aborted.producer_id
        && (aborted.first_offset..aborted.last_offset).contains(&batch.last_offset())
}
