//! The segments that make up a log from its start to its end, for a broker that is to adopt them.

use std::ops::Range;

use super::RemoteLog;
use super::timeline::live_end;
use crate::format::{encode_transaction_index, parse_transaction_index};
use crate::log::LogView;
use crate::log::bookmarks::Bookmark;
use crate::log::catalog::Depth;
use crate::log::scanner::Scanner;
use crate::log::splitter::Split;
use crate::storage::{IndexType, RemoteLogSegmentMetadata};
use crate::{Error, ErrorKind, Result};

/// A segment, and the offsets that a reader of the log takes from it.
#[derive(Debug)]
pub(crate) struct Link {
    pub(crate) segment: RemoteLogSegmentMetadata,
    pub(crate) offsets: Range<i64>,
}

/// What a segment has of the offsets below the end of its [`Link`].
#[derive(Debug)]
pub(crate) struct LivePart {
    pub(crate) data_bytes: u64,
    pub(crate) transaction_index_bytes: u64,
    pub(crate) max_timestamp: i64,
    /// The offset after its last batch.
    pub(crate) next_offset: i64,
}

#[derive(Debug)]
pub(crate) struct Chain {
    pub(crate) view: LogView,
    /// In order. Each segment starts after the one before it.
    pub(crate) links: Vec<Link>,
    /// An error, with its offsets, for each stretch that cannot be read.
    pub(crate) holes: Vec<Error>,
    /// The offsets that are also stored under epochs that lost an election.
    pub(crate) dead_branches: Vec<Range<i64>>,
    /// Of all that is stored, live or dead. -1 if nothing is.
    pub(crate) highest_epoch: i32,
    /// Offsets at the log start that are gone, in a log that a broker tiers. Kafka's retention does not
    /// raise a start that an upload recorded, so they are no hole.
    pub(crate) expired: Option<Range<i64>>,
}

impl RemoteLog {
    /// From a whole listing. It reads no segment's data.
    pub(crate) async fn chain(&self) -> Result<Chain> {
        let catalog = &self.timeline.catalog;
        catalog.refresh(Depth::Whole).await?;
        let view = self.view().await?;
        let (mut links, mut holes) = (Vec::<Link>::new(), Vec::new());
        let segments = self.segments().await?;
        let is_brokers = segments.last().is_some_and(|last| last.broker_id() != -1);
        let (mut offset, mut expired) = (view.start, None);
        while offset < view.high_watermark {
            let span = match self.require(&view, offset).await {
                Ok(span) => span,
                Err(error) => {
                    let gone = error.offsets().ok_or_else(|| error.clone())?;
                    offset = gone.end;
                    match error.kind() {
                        ErrorKind::Missing if is_brokers && gone.start == view.start => {
                            expired = Some(gone)
                        }
                        _ => holes.push(error),
                    }
                    continue;
                }
            };
            let (segment, mut offsets) = (span.segment, span.offsets);
            offset = offsets.end;
            if catalog.is_incomplete(&segment) {
                let message = format!("{segment} has lost its data or its indexes");
                holes.push(Error::new(ErrorKind::Missing, message).with_offsets(offsets));
                continue;
            }
            let covered = |last: &mut Link| last.segment.start_offset() >= segment.start_offset();
            while let Some(covered) = links.pop_if(covered) {
                offsets.start = covered.offsets.start;
            }
            links.push(Link { segment, offsets });
        }

        let mut dead = Vec::from_iter(segments.iter().map(|segment| {
            let from = segment.start_offset().max(view.start);
            live_end(segment, &view.history, from)..segment.offsets().end
        }));
        dead.retain(|offsets| !offsets.is_empty() && offsets.end > view.start);
        dead.sort_unstable_by_key(|offsets| offsets.start);
        dead.dedup_by(|next, last| {
            let joins = next.start <= last.end;
            last.end = if joins {
                last.end.max(next.end)
            } else {
                last.end
            };
            joins
        });
        let histories = segments.iter().map(|s| s.leader_epochs());
        let epochs = histories.chain([&view.history]).map(|h| h.latest_epoch());
        Ok(Chain {
            highest_epoch: epochs.max().flatten().unwrap_or(-1),
            view,
            links,
            holes,
            dead_branches: dead,
            expired,
        })
    }

    /// It reads the segment's data.
    pub(crate) async fn live_part(&self, link: &Link) -> Result<LivePart> {
        let (storage, segment) = (&self.timeline.storage, &link.segment);
        let mut part = LivePart {
            data_bytes: 0,
            transaction_index_bytes: 0,
            max_timestamp: -1,
            next_offset: segment.start_offset(),
        };
        let start = Bookmark {
            offset: segment.start_offset(),
            position: 0,
        };
        let bytes = storage.fetch_range(segment, 0, None).await?;
        let mut scanner = Scanner::new(segment.clone(), start, bytes);
        while let Split::Batch(batch) = scanner.next(u64::MAX).await?
            && batch.base_offset() < link.offsets.end
        {
            part.data_bytes = scanner.bookmark().position;
            part.max_timestamp = part.max_timestamp.max(batch.max_timestamp());
            part.next_offset = batch.next_offset();
        }
        if !segment.is_transaction_index_empty() {
            let index = storage.fetch_index(segment, IndexType::Transaction).await?;
            let mut aborts = parse_transaction_index(&index).map_err(|e| e.context(segment))?;
            aborts.retain(|abort| abort.last_offset < link.offsets.end);
            part.transaction_index_bytes = encode_transaction_index(&aborts).len() as u64;
        }
        Ok(part)
    }

    /// Ends `links` at their last batch, if compaction has removed what followed it.
    pub(crate) async fn trim_to_last_batch(&self, links: &mut Vec<Link>) -> Result<()> {
        while let Some(last) = links.last_mut() {
            let rest = self.read(last.offsets.end - 1, 1).await?;
            if rest.batches.is_empty() {
                last.offsets.end = self.live_part(last).await?.next_offset;
            }
            if !last.offsets.is_empty() {
                break;
            }
            links.pop();
        }
        Ok(())
    }
}
