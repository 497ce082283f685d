//! Which transactions were aborted, and how far that is known.
//!
//! An abort is indexed in the segment of its marker, which may be far after its data, or not tiered
//! yet. So a search runs forward until an entry shows that no transaction from before the range's end
//! was still open; and what is open at the end of the tiered log comes from its last producer
//! snapshot. Segments that the catalog knows to have no aborts are passed over without a step each.

use std::collections::HashMap;
use std::ops::Range;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::RemoteLog;
use super::timeline::{Span, live_stretches};
use super::walk::{Walk, is_gone, lost};
use crate::format::{AbortedTransaction, Batch, Position, parse_transaction_index};
use crate::log::LogView;
use crate::log::catalog::Depth;
use crate::storage::IndexType;
use crate::task::TaskLock;
use crate::{Error, ErrorKind, Result};

/// The aborted transactions that overlap a range of offsets.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Aborted {
    /// In the order of their markers.
    pub transactions: Vec<AbortedTransaction>,
    /// False if a transaction that began before the range's end is still open where the tiered log
    /// ends. Its marker is then in the hot log or unwritten: search there too, or stop at
    /// [`RemoteLog::last_stable_offset`].
    pub complete: bool,
}

/// The last stable offset, and the end of the log that it was found for.
pub(super) type StableOffset = TaskLock<Option<(Position, i64)>>;

impl RemoteLog {
    /// The aborted transactions that a committed read of `offsets` must know of, as far as their
    /// markers are tiered. For a range beyond the tiered log that is none, and not complete.
    pub async fn aborted_transactions(&self, offsets: Range<i64>) -> Result<Aborted> {
        let tiered = offsets.start.min(self.view().await?.high_watermark);
        let view = self.checked_view(Position::at(tiered)).await?;
        let mut search = Search::new(self.clone(), view);
        let mut transactions = search.extend(offsets.clone()).await?;
        transactions.retain(|aborted| aborted.first_offset < offsets.end);
        let complete =
            search.settled >= offsets.end || self.stable_offset(&search.view).await? >= offsets.end;
        Ok(Aborted {
            transactions,
            complete,
        })
    }

    /// Where a committed read of the tiered log must stop: at the oldest transaction that is still
    /// open at its end, or else at that end.
    pub async fn last_stable_offset(&self) -> Result<i64> {
        self.stable_offset(&self.view().await?).await
    }

    /// As [`batches`](Self::batches), without the data of aborted transactions, and only up to the
    /// [last stable offset](Self::last_stable_offset). Control batches are included.
    pub fn committed_batches(&self, from: i64) -> BoxStream<'static, Result<Batch>> {
        let log = self.clone();
        let begin = async move {
            log.checked_view(Position::at(from)).await?;
            let view = log.view().await?;
            let (end, readable) = log.stable_and_readable(&view).await?;
            let committed = Box::new(Committed {
                end,
                readable,
                walk: Walk::new(log.clone(), from).await?,
                search: Search::new(log, view),
                aborted: HashMap::new(),
            });
            Ok::<_, crate::Error>(stream::try_unfold(committed, |mut committed| async {
                Ok(committed.next().await?.map(|batch| (batch, committed)))
            }))
        };
        stream::once(begin).try_flatten().boxed()
    }

    /// Where the last segment of `view` that can be read ends. If that is below the high watermark, the
    /// newest segments are lost or unreadable.
    async fn readable_end(&self, view: &LogView) -> Result<i64> {
        let shape = self.timeline.catalog.shape(i64::MAX).await?;
        let live = live_stretches(&shape.extent, &view.history);
        let end = live.last().map_or(view.start, |stretch| stretch.end);
        Ok(end.clamp(view.start, view.high_watermark))
    }

    async fn stable_offset(&self, view: &LogView) -> Result<i64> {
        Ok(self.stable_and_readable(view).await?.0)
    }

    /// The last stable offset, and the [readable end](Self::readable_end) that it is for.
    async fn stable_and_readable(&self, view: &LogView) -> Result<(i64, i64)> {
        // A record can be known before the segments that it tells of.
        if self.readable_end(view).await? < view.high_watermark {
            Box::pin(self.timeline.catalog.refresh(Depth::Whole)).await?;
        }
        let mut readable = view.clone();
        readable.high_watermark = self.readable_end(view).await?;
        let (start, end) = (readable.start, readable.high_watermark);
        Ok((
            self.first_open_offset(readable).await?.clamp(start, end),
            end,
        ))
    }

    /// Where the oldest transaction that is open at the end of `view` began, or else that end.
    async fn first_open_offset(&self, view: LogView) -> Result<i64> {
        let end = view.history.position_at(view.high_watermark);
        let cached = move |known: &Option<(Position, i64)>| {
            known.and_then(|(at, stable)| (at == end).then_some(stable))
        };
        if let Some(stable) = self.stable.peek(cached) {
            return Ok(stable);
        }
        let log = self.clone();
        let find = self.stable.with(move |mut known| async move {
            if let Some(stable) = cached(&known) {
                return Ok(stable);
            }
            let producers = log.producers_at_end(&view).await?;
            let stable = producers.first_open_offset().unwrap_or(end.offset);
            *known = Some((end, stable));
            Ok(stable)
        });
        find.await
    }
}

/// A search through the transaction indexes that only ever moves forward.
struct Search {
    log: RemoteLog,
    view: LogView,
    /// Markers below this have been looked at.
    searched: i64,
    /// Every transaction that began below this had ended by `searched`.
    settled: i64,
}

impl Search {
    fn new(log: RemoteLog, view: LogView) -> Self {
        Self {
            log,
            view,
            searched: 0,
            settled: 0,
        }
    }

    /// Searches on until all aborts that overlap `offsets` are known, and returns the new ones.
    async fn extend(&mut self, offsets: Range<i64>) -> Result<Vec<AbortedTransaction>> {
        self.searched = self.searched.max(offsets.start);
        let mut found = Vec::new();
        while self.settled < offsets.end && self.searched < self.view.high_watermark {
            let (catalog, rest) = (
                &self.log.timeline.catalog,
                self.searched..self.view.high_watermark,
            );
            self.searched = catalog.skip_settled(&self.view.history, rest);
            if self.searched == self.view.high_watermark {
                break;
            }
            let (span, mut aborts) = match self.read_next().await {
                Err(error) if is_gone(&error) => {
                    // What had ended before this segment does not depend on it.
                    self.settle_by_snapshot().await?;
                    if self.settled >= offsets.end {
                        break;
                    }
                    self.read_again().await?
                }
                read => read?,
            };
            // A follower that was catching up writes last stable offsets that are too high.
            let sound = |aborted: &AbortedTransaction| {
                aborted.last_stable_offset <= aborted.last_offset + 1
            };
            let trusted = span.segment.broker_id() == -1 && aborts.iter().all(sound);
            // A marker in a dead tail aborts nothing on this branch.
            aborts.retain(|aborted| span.offsets.contains(&aborted.last_offset));
            self.searched = span.offsets.end;
            match aborts
                .iter()
                .map(|aborted| aborted.last_stable_offset)
                .max()
            {
                Some(stable) if trusted => self.settled = self.settled.max(stable),
                Some(_) => self.settle_by_snapshot().await?,
                None => {}
            }
            found.extend(aborts);
        }
        Ok(found)
    }

    /// Learns what is open at `searched` from the snapshot of the segment that ends there, if any.
    async fn settle_by_snapshot(&mut self) -> Result<()> {
        let (log, end) = (&self.log, self.searched);
        if let Some(span) = log.timeline.find(&self.view.history, end - 1).await?
            && let Some(producers) = log.snapshot_at(&span, end).await?
        {
            self.settled = self
                .settled
                .max(producers.first_open_offset().unwrap_or(end));
        }
        Ok(())
    }

    /// The segment may have been replaced, or taken by retention.
    async fn read_again(&self) -> Result<(Span, Vec<AbortedTransaction>)> {
        self.log.timeline.catalog.refresh(Depth::Whole).await?;
        match self.log.checked_view(Position::at(self.searched)).await {
            Err(error) if error.kind() == ErrorKind::BelowStart => Err(error),
            _ => self.read_next().await,
        }
    }

    async fn read_next(&self) -> Result<(Span, Vec<AbortedTransaction>)> {
        let span = self.log.require(&self.view, self.searched).await?;
        let aborts = self.read(&span).await?;
        Ok((span, aborts))
    }

    async fn read(&self, span: &Span) -> Result<Vec<AbortedTransaction>> {
        let (storage, segment) = (&self.log.timeline.storage, &span.segment);
        if segment.is_transaction_index_empty() {
            return Ok(Vec::new());
        }
        match storage.fetch_index(segment, IndexType::Transaction).await {
            Ok(index) => parse_transaction_index(&index).map_err(|error| error.context(segment)),
            // "No such index" means no aborts, but "no such segment" must not.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                match storage.prepare(segment).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => {
                        Err(lost(span, span.offsets.start, error))
                    }
                    prepared => prepared.map(|()| Vec::new()),
                }
            }
            Err(error) => Err(error),
        }
    }
}

/// A walk that leaves out aborted data.
struct Committed {
    /// How far the log could be read when `end` was found.
    readable: i64,
    walk: Walk,
    end: i64,
    search: Search,
    /// By producer: the offsets of its aborted transactions that may still lie ahead.
    aborted: HashMap<i64, Vec<Range<i64>>>,
}

impl Committed {
    async fn next(&mut self) -> Result<Option<Batch>> {
        while self.walk.offset() < self.end
            && let Some(batch) = self.walk.next_batch().await?
        {
            if self.walk.view().history != self.search.view.history {
                // The log has forked ahead, where the markers that were found may be.
                let (log, view) = (self.search.log.clone(), self.walk.view().clone());
                (self.end, self.readable) = Box::pin(log.stable_and_readable(&view)).await?;
                self.search = Search::new(log, view);
                self.aborted.clear();
            }
            if batch.base_offset() >= self.end {
                break;
            }
            let aborted = self.is_aborted(&batch).await;
            if !aborted.map_err(|error| undecided(batch.base_offset(), error))? {
                return Ok(Some(batch));
            }
        }
        Box::pin(self.check_end()).await.map(|()| None)
    }

    /// The log has not ended if its newest segments are lost.
    async fn check_end(&mut self) -> Result<()> {
        let Search { log, view, .. } = &self.search;
        if self.readable == view.high_watermark {
            return Ok(());
        }
        log.timeline.catalog.refresh(Depth::Whole).await?;
        let mut now = log.view().await?;
        now.high_watermark = now.high_watermark.min(view.high_watermark).max(now.start);
        let readable = log.readable_end(&now).await?;
        if readable == now.high_watermark {
            // They have come back since, unless retention or a fork is what took them.
            if now.history == view.history && readable > self.readable.max(now.start) {
                let message = format!("{}: the catalog is changing", log.partition());
                return Err(Error::new(ErrorKind::NotReady, message));
            }
            return Ok(());
        }
        let shape = log.timeline.catalog.shape(i64::MAX).await?;
        Err(undecided(
            self.end,
            log.timeline.absence(&shape, &now, readable),
        ))
    }

    async fn is_aborted(&mut self, batch: &Batch) -> Result<bool> {
        if !batch.is_transactional() || batch.is_control() {
            return Ok(false);
        }
        let offset = batch.last_offset();
        let found = Box::pin(self.search.extend(offset..offset + 1)).await?;
        if !found.is_empty() {
            self.aborted.retain(|_, ranges| {
                ranges.retain(|range| range.end > offset);
                !ranges.is_empty()
            });
        }
        for aborted in found {
            let ranges = self.aborted.entry(aborted.producer_id).or_default();
            ranges.push(aborted.first_offset..aborted.last_offset);
        }
        let ranges = self
            .aborted
            .get(&batch.producer_id())
            .map_or(&[][..], Vec::as_slice);
        let next = ranges.get(ranges.partition_point(|range| range.end <= offset));
        Ok(next.is_some_and(|range| range.contains(&offset)))
    }
}

/// An error about later offsets, as it bears on a committed read that has come to `offset`.
fn undecided(offset: i64, error: Error) -> Error {
    match error
        .offsets()
        .filter(|later| is_gone(&error) && later.start > offset)
    {
        Some(later) => error.with_offsets(offset..later.end).context(format_args!(
            "there is no telling how the transaction that is open at offset {offset} ended"
        )),
        None => error,
    }
}
