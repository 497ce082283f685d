//! The segments that make up a log from its start to its end, for a broker that is to adopt them.

use std::ops::Range;

use crate::format::{encode_transaction_index, parse_transaction_index};
use crate::log::snapshot::{Snapshot, Span, offset_set};
use crate::log::{RemoteLog, Scanner};
use crate::storage::{IndexType, Mark};
use crate::{Error, Result};

/// What a segment has of the offsets below the end of its span.
#[derive(Debug)]
pub(super) struct LivePart {
    pub(super) data_bytes: u64,
    pub(super) transaction_index_bytes: u64,
    pub(super) max_timestamp: i64,
    /// The offset after its last batch.
    pub(super) next_offset: i64,
}

#[derive(Debug)]
pub(super) struct Chain {
    /// The log as it will be restored: with every hole accepted.
    pub(super) snapshot: Snapshot,
    /// In order. Each segment starts after the one before it.
    pub(super) links: Vec<Span>,
    /// An error, with its offsets, for each stretch whose loss nobody has accepted.
    pub(super) holes: Vec<Error>,
    /// The offsets that are also stored under epochs that lost an election.
    pub(super) dead_branches: Vec<Range<i64>>,
    /// Of all that is stored, live or dead. -1 if nothing is.
    pub(super) highest_epoch: i32,
    /// Offsets at the log start that are gone, in a log that a plugin tiers which keeps no record. Kafka's
    /// retention then does not raise a start that an upload recorded, so they are no hole.
    pub(super) expired: Option<Range<i64>>,
}

impl Chain {
    pub(super) fn of(stored: &Snapshot) -> Self {
        // Kafka reads no segment without its indexes.
        let snapshot = stored.without_damaged(&[]);
        let (offsets, history) = (snapshot.offsets(), snapshot.history());
        let mut links = Vec::<Span>::new();
        for mut span in snapshot.spans(offsets.clone()) {
            let start = span.segment.start_offset();
            while let Some(covered) = links.pop_if(|last| last.segment.start_offset() >= start) {
                span.offsets.start = covered.offsets.start;
            }
            links.push(span);
        }
        let mut holes = snapshot.holes();
        let is_brokers = snapshot
            .segments()
            .next_back()
            .is_some_and(|last| last.broker_id() != -1 && !last.packing().is_checked);
        let expired = holes.extract_if(.., |hole| {
            is_brokers && !hole.is_damage && hole.offsets.start == offsets.start
        });
        let expired = expired.last().map(|hole| hole.offsets);
        let dead = snapshot
            .segments()
            .map(|segment| snapshot.live(segment).end..segment.offsets().end);
        let epochs = snapshot
            .segments()
            .map(|s| s.leader_epochs())
            .chain([history])
            .map(|h| h.latest_epoch());
        let (epoch, start, end) = (
            history.latest_epoch().unwrap_or(-1),
            offsets.start,
            offsets.end,
        );
        Self {
            links,
            holes: (snapshot.lost_start().into_iter().chain(holes))
                .map(|hole| hole.error)
                .collect(),
            dead_branches: offset_set(dead).into_iter().collect(),
            highest_epoch: epochs.max().flatten().unwrap_or(-1),
            expired,
            snapshot: snapshot.changed(|contents| {
                contents
                    .marks
                    .extend([Mark::Accepted { epoch, start, end }])
            }),
        }
    }

    /// Ends it at its last batch, if compaction has removed what followed that.
    pub(super) async fn trim_to_last_batch(&mut self, log: &RemoteLog) -> Result<()> {
        while let Some(last) = self.links.last_mut() {
            if log.read(last.offsets.end - 1, 1).await?.batches.is_empty() {
                last.offsets.end = live_part(log, last).await?.next_offset;
            }
            if !last.offsets.is_empty() {
                break;
            }
            self.links.pop();
        }
        Ok(())
    }
}

/// It reads the segment's data.
pub(super) async fn live_part(log: &RemoteLog, link: &Span) -> Result<LivePart> {
    let (storage, segment) = (log.storage(), &link.segment);
    let mut part = LivePart {
        data_bytes: 0,
        transaction_index_bytes: 0,
        max_timestamp: -1,
        next_offset: segment.start_offset(),
    };
    let mut scanner = Scanner::of_kafka(storage, segment).await?;
    while let Some(batch) = scanner.next_batch().await?
        && batch.base_offset() < link.offsets.end
    {
        part.data_bytes += batch.size() as u64;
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
