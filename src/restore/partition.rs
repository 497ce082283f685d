//! Adopts one partition: what Kafka must be told of its segments, and the local log that follows them.

use std::ops::Range;

use super::folder::{Folder, Segment};
use super::live::LiveBytes;
use super::records::{self, Record};
use crate::format::{AbortedTransaction, BatchBuilder, EpochHistory};
use crate::log::{Chain, Link, LogView, RemoteLog};
use crate::storage::{RemoteLogSegmentMetadata, TopicIdPartition};
use crate::{Error, ErrorKind, Result};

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
}

/// `stored` says whether the bucket has a folder of the partition.
pub(super) async fn adopt(log: RemoteLog, stored: bool) -> Result<Adopted> {
    let mut chain = match stored {
        true => log.chain().await?,
        false => Chain {
            view: LogView::new(0..0, EpochHistory::default()),
            links: Vec::new(),
            holes: Vec::new(),
            dead_branches: Vec::new(),
            highest_epoch: -1,
        },
    };
    let (links, end) = (&chain.links, chain.view.high_watermark);
    let start = links.first().map_or(end, |link| link.offsets.start);
    let base = links.last().map_or(end, |link| link.offsets.end);
    // Kafka's retention does not raise a start that an upload recorded.
    if links
        .last()
        .is_some_and(|link| link.segment.broker_id() != -1)
    {
        let is_expired = |hole: &Error| {
            hole.kind() == ErrorKind::Missing && hole.offsets() == Some(chain.view.start..start)
        };
        chain.holes.retain(|hole| !is_expired(hole));
    }
    for hole in &mut chain.holes {
        let lost = hole.offsets().unwrap_or_default();
        if lost.end < base
            && let Some(open) = log.producers_before(lost.start).await?.first_open_offset()
        {
            *hole = hole.clone().context(format_args!(
                "transactions that are open from offset {open} will read as committed if they ended in the hole"
            ));
        }
    }

    let mut history = chain.view.history.slice(start..end);
    let mut events = Vec::new();
    for (index, link) in links.iter().enumerate() {
        let until = links.get(index + 1).map_or(base, |next| next.offsets.start);
        events.extend(records::copied(
            &as_adopted(&log, link, until, &history).await?,
        ));
    }
    let max_timestamp = links
        .iter()
        .map(|link| link.segment.max_timestamp())
        .max()
        .unwrap_or(-1);
    let epoch = chain
        .highest_epoch
        .saturating_add(EPOCH_MARGIN)
        .min(i32::MAX - 1);

    let mut segment = Segment {
        base,
        ..Segment::default()
    };
    if !links.is_empty() {
        segment.producers = log.producers_before(base).await?;
    }
    // Empty batches lead a consumer over a hole at the end, whose offsets must not be used again.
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
    })
}

/// The segment as Kafka is to know it. Its epochs are those of `history`, since Kafka deletes or ignores
/// what does not fit. It reaches `until`, so that a hole after it reads as a gap that compaction left.
async fn as_adopted(
    log: &RemoteLog,
    link: &Link,
    until: i64,
    history: &EpochHistory,
) -> Result<RemoteLogSegmentMetadata> {
    let stored = &link.segment;
    if stored.is_opaque() {
        let message = format!("{stored} is in a broker's own format, which Kafka cannot read");
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let mut live = None;
    if link.offsets.end < stored.offsets().end {
        let (data, transaction_index) = log.live_bytes(link).await?;
        live = Some(LiveBytes {
            data,
            transaction_index,
        });
    }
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
    .max_timestamp(stored.max_timestamp())
    .event_timestamp(stored.event_timestamp())
    .transaction_index_empty(stored.is_transaction_index_empty())
    .custom_metadata(live.map(LiveBytes::encode))
    .build()
}
