//! The part of a log that goes on the brokers' disks: read from segments and packs, with every transaction ended.

use std::ops::Range;
use std::sync::Arc;

use futures::TryStreamExt;
use futures::stream::BoxStream;
use rangemap::RangeSet;

use super::transactions::{Markers, Verdicts};
use crate::backup::source::RecordSources;
use crate::backup::spool::Spool;
use crate::format::{Batch, BatchBuilder, EpochHistory, ProducerState};
use crate::log::snapshot::without;
use crate::log::{Depth, RemoteLog};
use crate::{Error, ErrorKind, Result, Segue};

/// Bytes that are read before they are handed on.
const PAGE: usize = 1 << 20;

#[derive(Debug, Clone)]
pub(super) struct LogDownload {
    pub(super) source: RecordSources,
    pub(super) offsets: Range<i64>,
    /// The restored log's. Its latest epoch is the restore's own, and has every batch whose transaction was in doubt. A marker
    /// that is changed there is so never taken for the one that the bucket has at its offset.
    pub(super) history: EpochHistory,
    /// At the first offset.
    pub(super) producers: ProducerState,
    pub(super) verdicts: Arc<Verdicts>,
    /// That of the markers which it writes.
    pub(super) time: i64,
}

impl LogDownload {
    /// All of a log, as it is.
    pub(super) fn whole(source: RecordSources) -> Self {
        let offsets = source.snapshot.offsets();
        let history = source.snapshot.history().clone();
        Self {
            source,
            offsets,
            history,
            producers: ProducerState::default(),
            verdicts: Arc::default(),
            time: 0,
        }
    }

    /// About the bytes that it takes from segments.
    pub(super) fn segment_bytes(&self) -> u64 {
        let spans = self.source.snapshot.spans(self.offsets.clone());
        spans.map(|span| span.segment.size()).sum()
    }

    /// `spool` has been filled with what its source wants.
    pub(super) async fn pages<'a>(
        &'a self,
        segue: &Segue,
        spool: &'a Spool,
    ) -> Result<LogPages<'a>> {
        let mut source = self.source.clone();
        let partition = self.source.snapshot.partition();
        let spooled = spool.offsets(partition);
        let lacks = |source: &RecordSources| {
            !without(&source.wanted(self.offsets.clone()).offsets, &spooled).is_empty()
        };
        // A running cluster drops what a new segment has.
        if lacks(&source) {
            let stored = segue
                .unloaded_log(partition.clone())
                .fresh_snapshot(Depth::WHOLE)
                .await?;
            source = source.with_segments_of(&stored);
        }
        if lacks(&source) && spool.problems.is_empty() {
            return Err(
                Error::new(ErrorKind::NotReady, "its packs went while they were read")
                    .context(partition),
            );
        }
        Ok(LogPages {
            download: self,
            spool,
            // It must fail at an accepted hole too, so that the transactions which are open there can be aborted.
            log: RemoteLog::of_snapshot(segue.storage(), &source.snapshot.without_accepted()),
            holes: RangeSet::new(),
            losses: Vec::new(),
            source,
            markers: Markers::new(&self.verdicts, partition.name()),
            producers: self.producers.clone(),
            segment: None,
            read: self.offsets.start,
            given: self.offsets.start,
            is_closed: false,
        })
    }
}

pub(super) struct LogPages<'a> {
    download: &'a LogDownload,
    source: RecordSources,
    log: RemoteLog,
    spool: &'a Spool,
    markers: Markers<'a>,
    producers: ProducerState,
    /// The batches of the segment that is being read, from `read` to the offset beside them.
    segment: Option<(BoxStream<'static, Result<Batch>>, i64)>,
    read: i64,
    /// The offsets that have been skipped.
    holes: RangeSet<i64>,
    /// An error for each that only reading has shown, unless its loss was accepted before.
    pub(super) losses: Vec<Error>,
    /// The offset after the last batch that was handed on.
    given: i64,
    is_closed: bool,
}

impl LogPages<'_> {
    /// The next batches, which may be none. `None` at the end.
    pub(super) async fn next(&mut self) -> Result<Option<Vec<Batch>>> {
        let Some(stored) = self.stored().await? else {
            return (!std::mem::replace(&mut self.is_closed, true))
                .then(|| self.closing())
                .transpose();
        };
        let download = self.download;
        let mut page = Vec::new();
        let history = &download.history;
        for mut batch in stored {
            if batch.next_offset() <= self.given {
                continue;
            }
            page.extend(self.aborts_before(&batch)?);
            let own = history
                .latest_epoch()
                .filter(|_| Some(batch.last_offset()) >= history.latest_start());
            if let Some(epoch) = own.filter(|epoch| *epoch != batch.epoch() && !batch.is_legacy()) {
                batch = self
                    .markers
                    .judge(batch.assigned(batch.base_offset(), epoch)?)?;
            }
            self.producers.apply(&batch)?;
            self.given = batch.next_offset();
            page.push(batch);
        }
        Ok(Some(page))
    }

    /// Aborts what was open at a hole before `batch`. A later marker would commit it, with part of it lost.
    fn aborts_before(&mut self, batch: &Batch) -> Result<Vec<Batch>> {
        let gap = self.given..batch.base_offset();
        let Some(hole) = self
            .holes
            .overlapping(&gap)
            .next()
            .filter(|_| !gap.is_empty())
        else {
            return Ok(Vec::new());
        };
        let start = hole.start.max(gap.start);
        let epoch = self.download.history.epoch_at(start).unwrap_or(0);
        let mut markers = self
            .producers
            .abort_markers(start, epoch, self.download.time)?;
        markers.retain(|marker| marker.next_offset() <= gap.end);
        for marker in &markers {
            self.producers.apply(marker)?;
        }
        Ok(markers)
    }

    async fn stored(&mut self) -> Result<Option<Vec<Batch>>> {
        if let Some((batches, end)) = self.segment.take() {
            return self.page_of_segment(batches, end).await.map(Some);
        }
        let mut rest = self.read..self.download.offsets.end;
        let snapshot = &self.source.snapshot;
        if rest.is_empty() {
            return Ok(None);
        }
        if let Some(span) = snapshot.spans(rest.clone()).next() {
            if span.offsets.start <= rest.start {
                let end = rest.end.min(span.offsets.end);
                self.segment = Some((self.log.batches_within(rest.start..end), end));
                return Ok(Some(Vec::new()));
            }
            rest.end = span.offsets.start;
        }
        if let Some((batches, end)) = self.spool.read(snapshot.partition(), rest.clone()).await? {
            self.read = end;
            return Ok(Some(batches));
        }
        let spooled = self.spool.offsets(snapshot.partition());
        let hole = spooled.gaps(&rest).next().unwrap_or(rest);
        self.read = hole.end;
        self.holes.insert(hole);
        Ok(Some(Vec::new()))
    }

    /// From damage on, the rest of the segment is a hole.
    async fn page_of_segment(
        &mut self,
        mut batches: BoxStream<'static, Result<Batch>>,
        end: i64,
    ) -> Result<Vec<Batch>> {
        let mut page = Vec::new();
        let mut bytes = 0;
        while bytes < PAGE {
            let batch = match batches.try_next().await {
                Err(error) if error.is_loss() => {
                    self.lose(self.read..end, error);
                    None
                }
                batch => batch?,
            };
            let Some(batch) = batch else {
                self.read = end;
                return Ok(page);
            };
            self.read = batch.next_offset();
            bytes += batch.size();
            page.push(batch);
        }
        self.segment = Some((batches, end));
        Ok(page)
    }

    fn lose(&mut self, offsets: Range<i64>, cause: Error) {
        let snapshot = &self.source.snapshot;
        if !snapshot.layout.accepted.overlaps(&offsets) {
            let message = format!(
                "offsets {} to {} cannot be read",
                offsets.start,
                offsets.end - 1
            );
            let error = Error::new(ErrorKind::Missing, message).with_source(cause);
            self.losses.push(error.context(snapshot.partition()));
        }
        self.holes.insert(offsets);
    }

    /// Empty batches lead a consumer over a gap at the end, whose offsets must not be used again. The markers follow.
    fn closing(&self) -> Result<Vec<Batch>> {
        let history = &self.download.history;
        let end = self.download.offsets.end.max(self.given);
        let mut batches = Vec::new();
        for (epoch, lost) in history.runs(self.given..end) {
            let span = u32::try_from(lost.end - lost.start).unwrap_or(u32::MAX);
            batches.push(BatchBuilder::new(lost.start, epoch).skip(span).build()?);
        }
        let epoch = history.latest_epoch().unwrap_or(0);
        let time = self.download.time;
        batches.extend(
            if self.given < end && self.holes.overlaps(&(self.given..end)) {
                self.producers.abort_markers(end, epoch, time)?
            } else {
                self.markers.close(&self.producers, end, epoch, time)?
            },
        );
        Ok(batches)
    }
}
