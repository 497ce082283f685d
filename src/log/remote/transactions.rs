//! Which transactions were aborted, and how far that is known.
//!
//! An abort is indexed in the segment of its marker, which may be far after its data, or not tiered
//! yet. So a search runs forward until an entry shows that no transaction from before the range's end
//! was still open; and what is open at the end of the tiered log comes from its last producer
//! snapshot. Segments that the catalog knows to have no aborts are passed over without a step each.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use futures::TryStreamExt;
use rangemap::RangeSet;

use super::producers::{stored_producers, transactions_at};
use super::walk::{Walk, is_gone, lost};
use super::{RemoteLog, confirm_aborts};
use crate::format::{AbortedTransaction, Batch, Position, parse_transaction_index};
use crate::log::catalog::{Catalog, Depth};
use crate::log::snapshot::{Key, Snapshot, Span};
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

/// What is known of the transactions where the log's readable part ends.
#[derive(Clone)]
pub(super) struct Stable {
    pub(super) offset: i64,
    /// Where the readable part ends. If that is below the log's end, its newest segments are lost.
    end: Position,
    /// What the answer depends on, beside that end: the breaks, the gaps, and which are accepted.
    basis: (Vec<i64>, [RangeSet<i64>; 2]),
    /// The aborts that were found across a break.
    aborted: Arc<[AbortedTransaction]>,
}

pub(super) type StableCache = TaskLock<Option<Stable>>;

pub(super) async fn stable(log: &RemoteLog, snapshot: &mut Snapshot) -> Result<Stable> {
    // A record can be known before the segments that it tells of.
    if readable_end(snapshot) < snapshot.offsets().end {
        log.timeline.catalog.refresh(Depth::WHOLE).await?;
        *snapshot = log.under(snapshot.history()).snapshot(i64::MAX).await?;
    }
    let end = snapshot.history().position_at(readable_end(snapshot));
    let holes = [snapshot.gaps(), snapshot.layout.accepted.clone()];
    let basis = (snapshot.breaks(), holes);
    let own = log.clone();
    let start = snapshot.offsets().start;
    let snapshot = snapshot.clone();
    let find = log.stable.with(move |mut known| async move {
        if let Some(stable) = known.clone().filter(|k| k.end == end && k.basis == basis) {
            return Ok(stable);
        }
        let found = transactions_at(&own, &snapshot, end.offset).await?;
        let offset = found.producers.first_open_offset().unwrap_or(end.offset);
        let aborted = found.aborted.into();
        Ok(known
            .insert(Stable {
                offset,
                end,
                basis,
                aborted,
            })
            .clone())
    });
    let mut stable = find.await?;
    stable.offset = stable.offset.clamp(start, end.offset);
    Ok(stable)
}

/// Where the log ends, or else the holes begin that reach that end.
fn readable_end(snapshot: &Snapshot) -> i64 {
    let holes = snapshot.holes().into_iter().map(|hole| hole.offsets);
    let join = |end, hole: Range<i64>| if hole.end == end { hole.start } else { end };
    holes.rev().fold(snapshot.offsets().end, join)
}

/// A fresh snapshot, if that may not give `error`: a segment can be replaced, repaired or expired, and the log can fork.
/// What was concluded from the old one is then void.
async fn look_again(log: &RemoteLog, old: &Snapshot, error: Error) -> Result<Snapshot> {
    let Some(offsets) = error.offsets().filter(|_| is_gone(&error)) else {
        return Err(error);
    };
    log.timeline.catalog.refresh(Depth::WHOLE).await?;
    let fresh = log.snapshot(i64::MAX).await?;
    let facts = |of: &Snapshot| {
        let segment = of.find(offsets.start).map(|span| span.segment.id());
        (
            segment,
            of.offsets().start,
            of.history().clone(),
            of.skip_accepted(offsets.start),
        )
    };
    (facts(&fresh) != facts(old)).then_some(fresh).ok_or(error)
}

pub(super) async fn aborted(log: &RemoteLog, offsets: Range<i64>) -> Result<Aborted> {
    let tiered = offsets.start.min(log.view().await?.high_watermark);
    let mut snapshot = log.checked(Position::at(tiered)).await?;
    loop {
        match aborted_in(log, snapshot.clone(), offsets.clone()).await {
            Err(error) => snapshot = look_again(log, &snapshot, error).await?,
            found => return found,
        }
    }
}

async fn aborted_in(
    log: &RemoteLog,
    mut snapshot: Snapshot,
    offsets: Range<i64>,
) -> Result<Aborted> {
    let mut transactions = Vec::new();
    let mut is_stable = None;
    if !snapshot.breaks().is_empty() {
        let stable = stable(log, &mut snapshot).await?;
        transactions.extend(stable.aborted.iter());
        is_stable = Some(stable.offset >= offsets.end);
    }
    let mut search = Search::new(log.clone(), snapshot);
    transactions.extend(search.extend(offsets.clone()).await?);
    transactions.retain(|a: &AbortedTransaction| a.overlaps(&offsets));
    transactions.sort_by_key(|a| (a.last_offset, a.producer_id, a.first_offset));
    transactions.dedup_by_key(|aborted| (aborted.last_offset, aborted.producer_id));
    let complete = match is_stable {
        Some(is_stable) => is_stable,
        None if search.settled >= offsets.end => true,
        None => stable(log, &mut search.snapshot).await?.offset >= offsets.end,
    };
    Ok(Aborted {
        transactions,
        complete,
    })
}

/// A search through the transaction indexes that only ever moves forward.
struct Search {
    log: RemoteLog,
    snapshot: Snapshot,
    /// Markers below this have been looked at.
    searched: i64,
    /// Every transaction that began below this had ended by `searched`.
    settled: i64,
}

impl Search {
    fn new(log: RemoteLog, snapshot: Snapshot) -> Self {
        Self {
            log,
            snapshot,
            searched: 0,
            settled: 0,
        }
    }

    /// Searches on until all aborts that overlap `offsets` are known, and returns the new ones.
    async fn extend(&mut self, offsets: Range<i64>) -> Result<Vec<AbortedTransaction>> {
        self.searched = self.searched.max(offsets.start);
        let mut found = Vec::new();
        let end = self.snapshot.offsets().end;
        self.snapshot
            .view()?
            .check(Position::at(self.searched.min(end)))?;
        while self.settled < offsets.end && self.searched < end {
            self.searched = self.snapshot.skip_without_aborts(self.searched..end);
            if let Some(after) = self.snapshot.skip_accepted(self.searched) {
                (self.searched, self.settled) = (after, after);
            } else if self.searched < end {
                match self.read_next().await {
                    Ok(aborts) => found.extend(aborts),
                    // What had ended before a segment that is gone does not depend on it.
                    Err(error) if is_gone(&error) => {
                        self.settle_by_snapshot().await?;
                        (self.settled >= offsets.end).then_some(()).ok_or(error)?;
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(found)
    }

    async fn read_next(&mut self) -> Result<Vec<AbortedTransaction>> {
        let span = self.snapshot.require(self.searched)?;
        let mut aborts = self.read(&span).await?;
        // A follower that was catching up writes last stable offsets that are too high.
        let is_sound = |a: &AbortedTransaction| a.last_stable_offset <= a.last_offset + 1;
        let is_trusted = !span.segment.is_from_broker() && aborts.iter().all(is_sound);
        // A marker in a dead tail aborts nothing on this branch.
        aborts.retain(|aborted| span.offsets.contains(&aborted.last_offset));
        self.searched = span.offsets.end;
        match aborts.iter().map(|a| a.last_stable_offset).max() {
            Some(stable) if is_trusted => self.settled = self.settled.max(stable),
            Some(_) => self.settle_by_snapshot().await?,
            None => {}
        }
        Ok(aborts)
    }

    /// Learns what is open at `searched` from the snapshot of the segment that ends there, if any.
    async fn settle_by_snapshot(&mut self) -> Result<()> {
        if let Some(producers) =
            stored_producers(self.log.storage(), &self.snapshot, self.searched).await?
        {
            let open = producers.first_open_offset();
            self.settled = self.settled.max(open.unwrap_or(self.searched));
        }
        Ok(())
    }

    async fn read(&self, span: &Span) -> Result<Vec<AbortedTransaction>> {
        let storage = self.log.storage();
        let segment = &span.segment;
        if segment.is_transaction_index_empty() {
            return Ok(Vec::new());
        }
        let read = async {
            let index = storage.fetch_index(segment, IndexType::Transaction).await?;
            let aborts = parse_transaction_index(&index)?;
            // A host's catalog does not say whether a segment has checksums.
            let is_hosts = matches!(self.log.timeline.catalog, Catalog::Host(_));
            if segment.stored_form().has_checksums || is_hosts {
                return Ok::<_, Error>(aborts);
            }
            Box::pin(confirm_aborts(&self.log, &self.snapshot, segment, aborts)).await
        };
        match read.await {
            // "No such index" means no aborts, but "no such segment" must not.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                match storage.prepare(segment).await {
                    Err(error) if error.kind() == ErrorKind::NotFound => {
                        Err(lost(span, span.offsets.start, error))
                    }
                    prepared => prepared.map(|()| Vec::new()),
                }
            }
            Err(error) if error.is_loss() => Box::pin(self.scan(span.offsets.clone())).await,
            aborts => aborts,
        }
    }

    /// Finds the aborts in the batches, for want of an index.
    async fn scan(&self, offsets: Range<i64>) -> Result<Vec<AbortedTransaction>> {
        let log = self.log.under(self.snapshot.history());
        let mut aborts = Vec::new();
        let mut open = transactions_at(&log, &self.snapshot, offsets.start).await?;
        let mut batches = log.batches_within(offsets);
        while let Some(batch) = batches.try_next().await? {
            aborts.extend(open.producers.apply(&batch)?);
        }
        Ok(aborts)
    }
}

/// A walk that leaves out aborted data.
pub(super) struct Committed {
    walk: Walk,
    /// The last stable offset.
    end: i64,
    /// Why the log cannot be read to its end, if it cannot.
    lost_end: Option<Error>,
    search: Search,
    /// By producer: the offsets of its aborted transactions that may still lie ahead.
    aborted: HashMap<i64, RangeSet<i64>>,
}

impl Committed {
    pub(super) async fn new(log: RemoteLog, from: i64) -> Result<Self> {
        let walk = Walk::new(log.clone(), from).await?;
        let snapshot = log.snapshot(i64::MAX).await?;
        let mut committed = Self {
            walk,
            end: from,
            lost_end: None,
            search: Search::new(log, snapshot.clone()),
            aborted: HashMap::new(),
        };
        committed.start_over(snapshot).await.map(|()| committed)
    }

    async fn start_over(&mut self, mut snapshot: Snapshot) -> Result<()> {
        let log = self.search.log.clone();
        let stable = loop {
            match stable(&log, &mut snapshot).await {
                Ok(stable) => break stable,
                Err(error) => snapshot = look_again(&log, &snapshot, error).await?,
            }
        };
        let readable = stable.end.offset;
        self.lost_end = (readable < snapshot.offsets().end).then(|| snapshot.absence(readable));
        (self.end, self.search) = (stable.offset, Search::new(log, snapshot));
        self.aborted.clear();
        self.note(stable.aborted.to_vec());
        Ok(())
    }

    pub(super) async fn next(&mut self) -> Result<Option<Batch>> {
        loop {
            while let Some(batch) = self.walk.next_batch_before(self.end).await? {
                match self.is_visible(&batch).await {
                    Ok(false) => {}
                    Ok(true) => return Ok(Some(batch)),
                    Err(error) => return Err(undecided(batch.base_offset(), error)),
                }
            }
            let Some(lost) = self.lost_end.take() else {
                return Ok(None);
            };
            // A listing that races a writer can show an end whose segments it lacks.
            let Search { log, snapshot, .. } = &self.search;
            let fresh = Box::pin(look_again(log, snapshot, lost)).await;
            let fresh = fresh.map_err(|error| undecided(self.end, error))?;
            self.walk.go_back_to(self.end);
            Box::pin(self.start_over(fresh)).await?;
        }
    }

    async fn is_visible(&mut self, batch: &Batch) -> Result<bool> {
        let Search { log, snapshot, .. } = &self.search;
        let history = &self.walk.view().history;
        let is_new = |segment| snapshot.contents.get(Key::of(segment)).is_none();
        let fresh = if history.latest_epoch() > snapshot.history().latest_epoch() {
            // The log has forked ahead, where the markers that were found may be.
            log.under(history).snapshot(i64::MAX).await?
        } else if batch.is_transactional() && self.walk.segment().is_some_and(is_new) {
            // A newer copy may have the records of a transaction that the older ones knew nothing of.
            log.snapshot(i64::MAX).await?
        } else {
            // If it has forked behind, the walk has yet to find out.
            if history != snapshot.history() {
                let after = history.position_at(batch.next_offset());
                snapshot.view()?.check(after)?;
            }
            match self.is_aborted(batch).await {
                Ok(is_aborted) => return Ok(!is_aborted),
                Err(error) => {
                    Box::pin(look_again(&self.search.log, &self.search.snapshot, error)).await?
                }
            }
        };
        // The cleaner may have removed the batch together with its marker, so it is read again.
        self.walk.go_back_to(batch.last_offset());
        Box::pin(self.start_over(fresh)).await.map(|()| false)
    }

    fn note(&mut self, aborts: Vec<AbortedTransaction>) {
        for aborted in aborts {
            if aborted.first_offset < aborted.last_offset {
                let offsets = self.aborted.entry(aborted.producer_id).or_default();
                offsets.insert(aborted.first_offset..aborted.last_offset);
            }
        }
    }

    async fn is_aborted(&mut self, batch: &Batch) -> Result<bool> {
        if !batch.is_transactional() || batch.is_control() {
            return Ok(false);
        }
        let offset = batch.last_offset();
        let found = Box::pin(self.search.extend(offset..offset + 1)).await?;
        if !found.is_empty() {
            self.aborted.retain(|_, offsets| {
                offsets.remove(-1..offset);
                !offsets.is_empty()
            });
            self.note(found);
        }
        let aborted = self.aborted.get(&batch.producer_id());
        Ok(aborted.is_some_and(|offsets| offsets.contains(&offset)))
    }
}

/// An error about later offsets, as it bears on a committed read that has come to `offset`.
fn undecided(offset: i64, error: Error) -> Error {
    match error.offsets() {
        Some(later) if is_gone(&error) && later.start > offset => {
            let doubt = format!(
                "there is no telling how the transaction that is open at offset {offset} ended"
            );
            error.with_offsets(offset..later.end).context(doubt)
        }
        _ => error,
    }
}
