//! Goes through the remote log batch by batch, from segment to segment.

use futures::future::BoxFuture;

use super::timeline::hints;
use super::{RemoteLog, transactions_before};
use crate::format::{Batch, Position, Split, offset_index_floor};
use crate::log::LogView;
use crate::log::bookmarks::Bookmark;
use crate::log::catalog::Depth;
use crate::log::scanner::Scanner;
use crate::log::snapshot::Span;
use crate::storage::{IndexType, RemoteLogSegmentMetadata};
use crate::{Error, ErrorKind, Result};

pub(super) enum Step {
    Batch(Batch),
    /// The next batch is larger than the room given.
    Full,
    /// A segment has ended.
    Border,
    CaughtUp,
}

pub(super) struct Walk {
    log: RemoteLog,
    view: LogView,
    /// Every batch below it has been returned.
    offset: i64,
    visit: Option<Box<Visit>>,
    /// Whether it puts an abort marker in an accepted hole for each transaction that is open there. A copy of the log
    /// would otherwise commit those records with their producer's next marker.
    pub(super) ends_transactions: bool,
    /// Where it first skipped an accepted hole.
    pub(super) skipped_from: Option<i64>,
}

/// The state of reading one segment.
struct Visit {
    span: Span,
    next: Option<RemoteLogSegmentMetadata>,
    scanner: Scanner,
    trust: Trust,
}

/// How far the position at which a visit began is known to be right.
#[derive(PartialEq, Eq)]
enum Trust {
    /// An index gave it. The batch there must be a good one that ends before the offset wanted.
    Hint,
    /// The hint passed that check, but no batch has been returned yet.
    Anchored,
    Proven,
}

impl Walk {
    pub(super) async fn new(log: RemoteLog, offset: i64) -> Result<Self> {
        let view = log.checked(Position::at(offset)).await?.layout.view.clone();
        Ok(Self {
            log,
            view,
            offset,
            visit: None,
            ends_transactions: false,
            skipped_from: None,
        })
    }

    pub(super) fn offset(&self) -> i64 {
        self.offset
    }

    /// The view under which the last step was taken.
    pub(super) fn view(&self) -> &LogView {
        &self.view
    }

    /// The segment that the last batch came from.
    pub(super) fn segment(&self) -> Option<&RemoteLogSegmentMetadata> {
        Some(&self.visit.as_ref()?.span.segment)
    }

    /// Saves the walk's position, for the read that will continue it.
    pub(super) fn leave_bookmark(&self) {
        if let Some(visit) = self.visit.as_deref().filter(|v| v.trust == Trust::Proven) {
            let segment = visit.span.segment.key();
            let mark = visit.scanner.bookmark();
            self.log.bookmarks.add(segment, mark);
        }
    }

    /// Goes back to `offset`, if it has passed that, in whichever segment has it now.
    pub(super) fn go_back_to(&mut self, offset: i64) {
        (self.offset, self.visit) = (self.offset.min(offset), None);
    }

    /// The next batch, whatever segment it is in.
    pub(super) async fn next_batch(&mut self) -> Result<Option<Batch>> {
        self.next_batch_before(i64::MAX).await
    }

    /// The same, if it begins below `end`. No segment beyond that is entered.
    pub(super) async fn next_batch_before(&mut self, end: i64) -> Result<Option<Batch>> {
        while self.offset < end {
            match self.step(u64::MAX).await? {
                Step::Batch(batch) => return Ok((batch.base_offset() < end).then_some(batch)),
                Step::CaughtUp => break,
                Step::Full | Step::Border => {}
            }
        }
        Ok(None)
    }

    /// After an error, the offset is still right.
    pub(super) async fn step(&mut self, room: u64) -> Result<Step> {
        let mut failed = None;
        match self.try_step(room, &mut failed).await {
            Err(error) if error.is_damage() => self.recover(room, failed, error).await,
            outcome => outcome,
        }
    }

    /// Tries again if a segment is gone, and skips what cannot be read if its loss was accepted.
    fn recover(
        &mut self,
        room: u64,
        failed: Option<Span>,
        error: Error,
    ) -> BoxFuture<'_, Result<Step>> {
        Box::pin(async move {
            let end = failed.as_ref().map(|span| span.offsets.end);
            let retried = if is_gone(&error) {
                self.refresh_and_retry(room, failed, error).await
            } else {
                Err(error)
            };
            let error = match retried {
                Err(error) if error.is_loss() => error,
                outcome => return outcome,
            };
            let log = self.log.under(&self.view.history);
            let snapshot = log.snapshot(self.offset).await?;
            let end = error.offsets().map(|offsets| offsets.end).or(end);
            let accepted = snapshot.layout.accepted.get(&self.offset);
            let (end, accepted) = end.zip(accepted).ok_or(error.clone())?;
            let gap_start = snapshot.gaps().get(&self.offset).map_or(0, |gap| gap.start);
            let start = gap_start.max(accepted.start);
            let end = end.min(accepted.end);
            if self.ends_transactions {
                let open = transactions_before(&log, start).await?.producers;
                let markers = open.abort_markers(start, 0, 0)?;
                if markers.len() as i64 > end - start {
                    return Err(
                        error.context("more transactions are open than the hole has offsets")
                    );
                }
                if let Some(marker) = markers.get((self.offset - start) as usize) {
                    let epoch = self.view.history.epoch_at(self.offset).unwrap_or(0);
                    let marker = marker.assigned(self.offset, epoch)?;
                    self.offset += 1;
                    return Ok(Step::Batch(marker));
                }
            }
            self.skipped_from.get_or_insert(start);
            self.offset = end;
            Ok(Step::Border)
        })
    }

    /// A segment that is gone may have been replaced, or deleted by retention.
    async fn refresh_and_retry(
        &mut self,
        room: u64,
        mut failed: Option<Span>,
        mut error: Error,
    ) -> Result<Step> {
        let key = |span: &Option<Span>| span.as_ref().map(|span| span.segment.key());
        loop {
            let timeline = self.log.timeline.clone();
            failed
                .iter()
                .for_each(|span| timeline.storage.forget(&span.segment));
            timeline.catalog.refresh(Depth::WHOLE).await?;
            let history = self.view.history.clone();
            let mut again = None;
            match self.try_step(room, &mut again).await {
                Err(next) if is_gone(&next) && again.is_some() && key(&again) != key(&failed) => {
                    (failed, error) = (again, next);
                    continue;
                }
                Err(next) if is_gone(&next) && again.is_none() => return Err(next),
                Err(next) if is_gone(&next) => {}
                // Only a fork makes a log shorter: otherwise its last segment is lost.
                Ok(Step::CaughtUp) if self.view.history == history => {}
                Err(next)
                    if next.kind() == ErrorKind::BeyondEnd && self.log.still_uses(&history) => {}
                outcome => return outcome,
            }
            return Err(match failed {
                Some(span) => lost(&span, self.offset, error),
                None => error,
            });
        }
    }

    /// On an error from a segment, `failed` says which. This future is made for every batch, so its
    /// large and rare parts are boxed.
    async fn try_step(&mut self, room: u64, failed: &mut Option<Span>) -> Result<Step> {
        let is_current = self.log.still_uses(&self.view.history);
        let mut visit = match self.visit.take().filter(|_| is_current) {
            Some(visit) => visit,
            None => match self.look_up(failed).await? {
                Some(visit) => visit,
                None => return Ok(Step::CaughtUp),
            },
        };
        let step = match self.advance(&mut visit, room).await {
            // The index may be wrong, so retry without it.
            Err(error) if visit.trust != Trust::Proven && error.is_undecodable() => {
                async {
                    visit =
                        Box::pin(self.enter(visit.span.clone(), visit.next.clone(), false)).await?;
                    self.advance(&mut visit, room).await
                }
                .await
            }
            step => step,
        };
        match &step {
            Err(_) => *failed = Some(visit.span),
            Ok(Step::Border) => {}
            Ok(_) => self.visit = Some(visit),
        }
        step
    }

    /// Enters the segment that has the offset, unless the log ends there.
    fn look_up<'a>(
        &'a mut self,
        failed: &'a mut Option<Span>,
    ) -> BoxFuture<'a, Result<Option<Box<Visit>>>> {
        Box::pin(async move {
            let position = self.view.history.position_at(self.offset);
            let snapshot = self.log.checked(position).await?;
            self.view = snapshot.layout.view.clone();
            if self.offset == self.view.high_watermark {
                return Ok(None);
            }
            let span = snapshot.require(self.offset)?;
            let next = snapshot.find(span.offsets.end).map(|next| next.segment);
            drop(snapshot);
            let visit = self.enter(span.clone(), next, true).await;
            visit.map(Some).inspect_err(|_| *failed = Some(span))
        })
    }

    async fn enter(
        &mut self,
        span: Span,
        next: Option<RemoteLogSegmentMetadata>,
        use_index: bool,
    ) -> Result<Box<Visit>> {
        let timeline = &self.log.timeline;
        let segment = &span.segment;
        let base = segment.start_offset();
        let bookmark = self.log.bookmarks.floor(&segment.key(), self.offset);
        let mut from = bookmark.unwrap_or(Bookmark::start_of(segment));
        let mut trust = Trust::Proven;
        if use_index && from.offset < self.offset && !segment.is_opaque() {
            let index = hints(&*timeline.storage, segment, IndexType::Offset).await?;
            let hint = offset_index_floor(&index, base, self.offset);
            if let Some(position) =
                hint.filter(|hint| (from.position + 1..segment.size()).contains(hint))
            {
                (from.position, trust) = (position, Trust::Hint);
            }
        }
        let bytes = if from.position == segment.size() && from.position > 0 {
            crate::SegmentStream::new(futures::stream::empty())
        } else {
            let storage = &timeline.storage;
            let successors = timeline.clone();
            storage
                .fetch_with_successors(segment, next.as_ref(), successors, from.position, None)
                .await?
        };
        let scanner = Scanner::new(self.log.format, segment.clone(), from, bytes)?;
        Ok(Box::new(Visit {
            span,
            next,
            scanner,
            trust,
        }))
    }

    async fn advance(&mut self, visit: &mut Visit, room: u64) -> Result<Step> {
        let end = visit.span.offsets.end;
        let segment = &visit.span.segment;
        while self.offset < end {
            let batch = match visit.scanner.next(room).await? {
                Split::Batch(batch) => batch,
                Split::TooLarge => return Ok(Step::Full),
                Split::End | Split::NeedsMore => break,
            };
            if visit.trust == Trust::Hint {
                if batch.last_offset() >= self.offset {
                    return Err(Error::corrupt("the offset index points too far"));
                }
                visit.trust = Trust::Anchored;
            }
            if batch.base_offset() >= end {
                break;
            }
            if batch.next_offset() > end {
                let message = format!("{segment}: a batch spans the fork at offset {end}");
                return Err(Error::corrupt(message));
            }
            if batch.last_offset() >= self.offset {
                (self.offset, visit.trust) = (batch.next_offset(), Trust::Proven);
                return Ok(Step::Batch(batch));
            }
        }
        self.offset = end;
        Ok(Step::Border)
    }
}

/// Whether a segment is missing, or its manifest unreadable. A catalog refresh may resolve it.
pub(super) fn is_gone(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Missing)
        || (error.is_undecodable() && error.offsets().is_some())
}

/// The error for a segment that is in the catalog and not in the store.
pub(super) fn lost(span: &Span, from: i64, cause: Error) -> Error {
    let segment = &span.segment;
    let end = span.offsets.end;
    let message = format!("{segment}: offsets {from} to {} are missing", end - 1);
    Error::new(ErrorKind::Missing, message)
        .with_offsets(from..end)
        .with_source(cause)
}
