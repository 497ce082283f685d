//! Adopts one partition: what Kafka must be told of its segments, and the local log that follows them.

use std::ops::Range;

use super::chain::{Chain, live_part};
use super::folder::{Folder, Segment};
use super::records::{self, Record};
use super::takeover::Seen;
use super::topics::Topic;
use crate::format::{AbortedTransaction, BatchBuilder, EpochHistory};
use crate::log::snapshot::{Snapshot, Span};
use crate::log::{RemoteLog, transactions_at};
use crate::plugin::amendment::Amendment;
use crate::storage::{RemoteLogSegmentMetadata, TopicIdPartition};
use crate::{Error, ErrorKind, Result, Segue};

/// The lost cluster may have had elections after its last tiered segment. A client that is still running
/// ignores a leader with a lower epoch than it has seen, so the new one is well above.
const EPOCH_MARGIN: i32 = 1000;

/// What comes back of one partition.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct RestoredPartition {
    /// Which it is.
    pub partition: TopicIdPartition,
    /// From the log start to the offset after the last that was tiered.
    pub offsets: Range<i64>,
    /// The segments in the bucket that Kafka is told of.
    pub segments: usize,
    /// The time of its newest record, in milliseconds since the Unix epoch, or -1.
    pub max_timestamp: i64,
    /// An error, with its [offsets](Error::offsets), for each stretch that is lost. Consumers skip them.
    pub holes: Vec<Error>,
    /// Offsets that the bucket also has as a deposed leader wrote them. Those records are not served.
    pub dead_branches: Vec<Range<i64>>,
    /// The transactions that were open at the tiered end. Their markers follow `offsets`.
    pub aborted: Vec<AbortedTransaction>,
}

#[derive(Debug)]
pub(super) struct Adopted {
    pub(super) report: RestoredPartition,
    pub(super) folder: Folder,
    /// For `__remote_log_metadata`.
    pub(super) events: Vec<Record>,
    pub(super) leader_epoch: i32,
    pub(super) highest_producer: Option<i64>,
    pub(super) warning: Option<String>,
    pub(super) seen: Seen,
}

pub(super) async fn adopt(
    segue: &Segue,
    partition: TopicIdPartition,
    topic: &Topic,
) -> Result<Adopted> {
    let (log, stored) = if topic.stored.contains(&partition.partition()) {
        let log = segue.checked_log(&partition).await?;
        let stored = log.snapshot(i64::MAX).await?;
        (log, stored)
    } else {
        (
            segue.unloaded_log(partition.clone()),
            Snapshot::empty(partition),
        )
    };
    let mut chain = Chain::of(&stored);
    // Kafka gives a consumer nothing, for good, between the last remote batch and the local log.
    if topic.was_compacted {
        chain.trim_to_last_batch(&log).await?;
    }
    let (links, end) = (&chain.links, chain.snapshot.offsets().end);
    let start = links.first().map_or(end, |link| link.offsets.start);
    let base = links.last().map_or(end, |link| link.offsets.end);
    let transactions = transactions_at(&log, &chain.snapshot, base).await?;

    let mut history = chain.snapshot.history().slice(start..end);
    let (mut events, mut max_timestamp) = (Vec::new(), -1);
    for (index, link) in links.iter().enumerate() {
        let until = links.get(index + 1).map_or(base, |next| next.offsets.start);
        let segment = as_adopted(&log, link, until, &history, &transactions.aborted).await?;
        max_timestamp = max_timestamp.max(segment.max_timestamp());
        events.extend(records::copied(&segment));
    }
    let epoch = chain
        .highest_epoch
        .saturating_add(EPOCH_MARGIN)
        .min(i32::MAX - 1);

    let mut segment = Segment {
        base,
        producers: transactions.producers,
        ..Segment::default()
    };
    // Empty batches lead a consumer over a gap at the end, whose offsets must not be used again.
    for (epoch, lost) in history.runs(base..end) {
        let span = u32::try_from(lost.end - lost.start).unwrap_or(u32::MAX);
        segment
            .batches
            .push(BatchBuilder::new(lost.start, epoch).skip(span).build()?);
    }
    let markers = segment
        .producers
        .abort_markers(end, epoch, max_timestamp.max(0))?;
    if !markers.is_empty() {
        history = history.with_epoch(epoch, end)?;
    }
    segment.batches.extend(markers);
    let highest_producer = segment.producers.highest_id();
    let (folder, indexes) = Folder::new(log.partition().clone(), &history, segment)?;
    Ok(Adopted {
        report: RestoredPartition {
            partition: log.partition().clone(),
            offsets: start..end,
            segments: links.len(),
            max_timestamp,
            holes: chain.holes,
            dead_branches: chain.dead_branches,
            aborted: indexes.aborted().to_vec(),
        },
        folder,
        events,
        leader_epoch: epoch + 1,
        highest_producer,
        seen: Seen::of(&log, &stored),
        warning: chain.expired.map(|gone| {
            let (partition, first, last) = (log.partition(), gone.start, gone.end - 1);
            format!(
                "{partition}: offsets {first} to {last} are gone, presumably by Kafka's retention"
            )
        }),
    })
}

/// The segment as Kafka is to know it. Its epochs are those of `history`, since Kafka deletes or ignores
/// what does not fit. It reaches `until`, so that a hole after it reads as a gap that compaction left.
async fn as_adopted(
    log: &RemoteLog,
    link: &Span,
    until: i64,
    history: &EpochHistory,
    unindexed: &[AbortedTransaction],
) -> Result<RemoteLogSegmentMetadata> {
    let stored = &link.segment;
    if !stored.is_kafka() {
        let message = format!("{stored} is in a broker's own format, which Kafka cannot read");
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let (mut amendment, mut max_timestamp) = (Amendment::default(), stored.max_timestamp());
    if link.offsets.end < stored.offsets().end {
        let part = live_part(log, link).await?;
        max_timestamp = part.max_timestamp;
        amendment.live = Some([part.data_bytes, part.transaction_index_bytes]);
    }
    amendment.set_aborts(
        unindexed
            .iter()
            .filter(|a| a.first_offset < until && a.last_offset >= link.offsets.start),
    );
    let (partition, start) = (stored.partition().clone(), stored.start_offset());
    let epochs = history.slice(start..until);
    RemoteLogSegmentMetadata::builder(
        partition,
        stored.id(),
        start..=until - 1,
        stored.size(),
        epochs,
    )
    .broker_id(stored.broker_id())
    .max_timestamp(max_timestamp)
    .event_timestamp(stored.event_timestamp())
    .transaction_index_empty(stored.is_transaction_index_empty() && amendment.aborts.is_empty())
    .custom_metadata(amendment.encode())
    .build()
}
