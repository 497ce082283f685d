//! The segments that make up a log from its start to its end, for a broker that is to adopt them.

use std::ops::Range;

use crate::format::{encode_transaction_index, parse_transaction_index};
use crate::log::snapshot::{Snapshot, Span};
use crate::log::{RemoteLog, Scanner};
use crate::storage::{IndexType, Mark, RemoteLogSegmentMetadata};
use crate::{Error, Result};

/// What a segment has of the offsets below the end of its span.
#[derive(Debug)]
pub(super) struct LivePart {
    pub(super) data_bytes: u64,
    pub(super) transaction_index_bytes: u64,
    pub(super) max_timestamp: i64,
}

#[derive(Debug)]
pub(super) struct Chain {
    /// The log as it will be restored: with every hole accepted.
    pub(super) snapshot: Snapshot,
    /// In order. Each segment starts after the one before it.
    pub(super) links: Vec<Span>,
    /// An error, with its offsets, for each stretch whose loss nobody has accepted.
    pub(super) holes: Vec<Error>,
    /// Offsets at the log start that are gone, in a log that a plugin tiers which keeps no record. Kafka's
    /// retention then does not raise a start that an upload recorded, so they are no hole.
    pub(super) expired: Option<Range<i64>>,
}

impl Chain {
    pub(super) fn of(stored: &Snapshot) -> Self {
        // Kafka reads no segment without its indexes.
        let snapshot = stored.without_damaged(&[]);
        let offsets = snapshot.offsets();
        let history = snapshot.history();
        let mut links = Vec::<Span>::new();
        for mut span in snapshot.spans(offsets.clone()) {
            let start = span.segment.start_offset();
            while let Some(covered) = links.pop_if(|last| last.segment.start_offset() >= start) {
                span.offsets.start = covered.offsets.start;
            }
            links.push(span);
        }
        let mut holes = snapshot.holes();
        let is_from_broker = snapshot
            .segments()
            .next_back()
            .is_some_and(is_tiered_without_record);
        let expired = holes.extract_if(.., |hole| {
            is_from_broker && !hole.is_damage && hole.offsets.start == offsets.start
        });
        let expired = expired.last().map(|hole| hole.offsets);
        let epoch = history.latest_epoch().unwrap_or(-1);
        let start = offsets.start;
        let end = offsets.end;
        Self {
            links,
            holes: (snapshot.lost_start().into_iter().chain(holes))
                .map(|hole| hole.error)
                .collect(),
            expired,
            snapshot: snapshot.changed(|contents| {
                contents
                    .marks
                    .extend([Mark::Accepted { epoch, start, end }])
            }),
        }
    }
}

/// Whether a plugin tiered it that keeps no partition record and no heartbeat: Aiven's, or segue's before 0.3.
pub(super) fn is_tiered_without_record(segment: &RemoteLogSegmentMetadata) -> bool {
    segment.is_from_broker() && !segment.stored_form().has_checksums
}

/// It reads the segment's data.
pub(super) async fn live_part(log: &RemoteLog, link: &Span) -> Result<LivePart> {
    let storage = log.storage();
    let segment = &link.segment;
    let mut part = LivePart {
        data_bytes: 0,
        transaction_index_bytes: 0,
        max_timestamp: -1,
    };
    let mut scanner = Scanner::of_kafka(storage, segment).await?;
    while let Some(batch) = scanner.next_batch().await?
        && batch.base_offset() < link.offsets.end
    {
        part.data_bytes += batch.size() as u64;
        part.max_timestamp = part.max_timestamp.max(batch.max_timestamp());
    }
    if !segment.is_transaction_index_empty() {
        let index = storage.fetch_index(segment, IndexType::Transaction).await?;
        let mut aborts = parse_transaction_index(&index).map_err(|e| e.context(segment))?;
        aborts.retain(|abort| abort.last_offset < link.offsets.end);
        part.transaction_index_bytes = encode_transaction_index(&aborts).len() as u64;
    }
    Ok(part)
}
