//! The part of a log that goes on the brokers' disks: read from segments and packs, with every transaction ended.

use std::ops::Range;
use std::sync::Arc;

use futures::TryStreamExt;
use futures::stream::BoxStream;

use super::transactions::{Markers, Verdicts};
use crate::backup::source::RecordPlaces;
use crate::backup::spool::Spool;
use crate::format::{Batch, BatchBuilder, EpochHistory, ProducerState};
use crate::log::snapshot::without;
use crate::log::{Depth, RemoteLog};
use crate::{Error, ErrorKind, Result, Segue};

/// Bytes that are read before they are handed on.
const PAGE: usize = 1 << 20;

#[derive(Debug, Clone)]
pub(super) struct LogDownload {
    pub(super) source: RecordPlaces,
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
    pub(super) fn whole(source: RecordPlaces) -> Self {
        let (offsets, history) = (source.snapshot.offsets(), source.snapshot.history().clone());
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
        let (mut source, partition) = (self.source.clone(), self.source.snapshot.partition());
        let spooled = spool.offsets(partition);
        let lacks = |source: &RecordPlaces| {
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
            log: source.log(segue),
            source,
            markers: Markers::new(&self.verdicts, partition.name()),
            producers: self.producers.clone(),
            segments: None,
            read: self.offsets.start,
            given: self.offsets.start,
            is_closed: false,
        })
    }
}

pub(super) struct LogPages<'a> {
    download: &'a LogDownload,
    source: RecordPlaces,
    log: RemoteLog,
    spool: &'a Spool,
    markers: Markers<'a>,
    producers: ProducerState,
    /// The batches of segments that are being read, up to `read`.
    segments: Option<BoxStream<'static, Result<Batch>>>,
    read: i64,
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
        let (history, mut page) = (&self.download.history, Vec::new());
        for mut batch in stored {
            if batch.next_offset() <= self.given {
                continue;
            }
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

    async fn stored(&mut self) -> Result<Option<Vec<Batch>>> {
        if let Some(mut batches) = self.segments.take() {
            let (mut page, mut bytes) = (Vec::new(), 0);
            while let Some(batch) = batches.try_next().await? {
                bytes += batch.size();
                page.push(batch);
                if bytes >= PAGE {
                    self.segments = Some(batches);
                    break;
                }
            }
            return Ok(Some(page));
        }
        let (mut rest, snapshot) = (self.read..self.download.offsets.end, &self.source.snapshot);
        if rest.is_empty() {
            return Ok(None);
        }
        if let Some(stretch) = snapshot.layout.live.overlapping(&rest).next() {
            if stretch.start <= rest.start {
                self.read = rest.end.min(stretch.end);
                self.segments = Some(self.log.batches_within(rest.start..self.read));
                return Ok(Some(Vec::new()));
            }
            rest.end = stretch.start;
        }
        if let Some((batches, end)) = self.spool.read(snapshot.partition(), rest.clone()).await? {
            self.read = end;
            return Ok(Some(batches));
        }
        let hole = self
            .spool
            .offsets(snapshot.partition())
            .gaps(&rest)
            .next()
            .unwrap_or(rest);
        self.read = hole.end;
        // A later marker would commit what was open at the hole, with part of it lost.
        let epoch = self.download.history.epoch_at(hole.start).unwrap_or(0);
        let mut markers = self
            .producers
            .abort_markers(hole.start, epoch, self.download.time)?;
        markers.retain(|marker| {
            marker.next_offset() <= hole.end && hole.end < self.download.offsets.end
        });
        Ok(Some(markers))
    }

    /// Empty batches lead a consumer over a gap at the end, whose offsets must not be used again. The markers follow.
    fn closing(&self) -> Result<Vec<Batch>> {
        let (history, end) = (
            &self.download.history,
            self.download.offsets.end.max(self.given),
        );
        let mut batches = Vec::new();
        for (epoch, lost) in history.runs(self.given..end) {
            let span = u32::try_from(lost.end - lost.start).unwrap_or(u32::MAX);
            batches.push(BatchBuilder::new(lost.start, epoch).skip(span).build()?);
        }
        let epoch = history.latest_epoch().unwrap_or(0);
        batches.extend(
            self.markers
                .close(&self.producers, end, epoch, self.download.time)?,
        );
        Ok(batches)
    }
}
