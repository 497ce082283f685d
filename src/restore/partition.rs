//! Adopts one partition: what Kafka must be told of its segments, and the local log that follows them.

use std::ops::Range;

use super::chain::{Chain, live_part};
use super::download::LogDownload;
use super::folder::{Content, RestoredFolder};
use super::origin::Origin;
use super::records::{self, NewRecord};
use super::takeover::Seen;
use super::topics::Topic;
use crate::backup::metadata::is_compacted;
use crate::backup::source::RecordSources;
use crate::format::{AbortedTransaction, EpochHistory};
use crate::log::snapshot::{Snapshot, Span, offset_set};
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
    /// From the log start to the offset after the last that comes back.
    pub offsets: Range<i64>,
    /// The segments in the bucket that Kafka is told of.
    pub segments: usize,
    /// The time of the newest record in those, in milliseconds since the Unix epoch.
    pub max_timestamp: Option<i64>,
    /// With a backup: all that it had by this time comes back. `None` if its first backup had not caught up.
    pub as_of: Option<i64>,
    /// An error, with its [offsets](Error::offsets), for each stretch that is lost. Consumers skip them.
    pub holes: Vec<Error>,
    /// Offsets that the bucket also has as a deposed leader wrote them. Those records are not served.
    pub dead_branches: Vec<Range<i64>>,
    /// With no backup: the transactions that were open at the tiered end. Their markers follow `offsets`.
    pub aborted: Vec<AbortedTransaction>,
}

#[derive(Debug)]
pub(super) struct Adopted {
    pub(super) report: RestoredPartition,
    pub(super) folder: RestoredFolder,
    /// For `__remote_log_metadata`.
    pub(super) events: Vec<NewRecord>,
    /// That of what the restore writes. The first leader's is the next.
    pub(super) epoch: i32,
    pub(super) highest_producer: Option<i64>,
    pub(super) warning: Option<String>,
    pub(super) seen: Seen,
}

pub(super) async fn adopt(
    segue: &Segue,
    partition: TopicIdPartition,
    topic: &Topic,
    origin: Option<&Origin>,
) -> Result<Adopted> {
    let (log, stored) = if topic.stored.contains(&partition.partition()) {
        let log = segue.checked_log(&partition).await?;
        let stored = log.known_snapshot().await?;
        (log, stored)
    } else {
        (
            segue.unloaded_log(partition.clone()),
            Snapshot::empty(partition.clone()),
        )
    };
    let (source, as_of) = match origin {
        Some(origin) => origin.source(&stored, topic.is_tiered)?,
        None => (
            stored.view().map(|_| RecordSources::of_segments(&stored))?,
            None,
        ),
    };
    let whole = &source.snapshot;
    let mut offsets = source.snapshot.offsets();
    if let Some(foreign) = whole
        .spans(offsets.clone())
        .find(|span| !span.segment.is_kafka())
    {
        let message = format!(
            "{} is in a broker's own format, which Kafka cannot read",
            foreign.segment
        );
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let own_from = origin.map_or(offsets.end, |origin| origin.first_in_doubt(whole));
    let left = if topic.is_tiered {
        left_in_bucket(&source, own_from)
    } else {
        offsets.start
    };
    let chain = if origin.is_none() && left > offsets.start {
        Chain::of(whole)
    } else {
        Chain::of(&whole.slice(offsets.start..left, whole.history()))
    };
    let links = &chain.links;
    let reader = RemoteLog::of_snapshot(segue.storage(), &chain.snapshot);
    offsets.start = links.first().map_or(left, |link| link.offsets.start);
    let base = links.last().map_or(left, |link| link.offsets.end);
    let transactions = transactions_at(&reader, &chain.snapshot, base).await?;

    let epoch = highest_epoch(&stored, whole, origin.filter(|_| !topic.is_read_only));
    let epoch = epoch.saturating_add(EPOCH_MARGIN).min(i32::MAX - 1);
    let history = whole
        .history()
        .slice(offsets.start..own_from)
        .with_epoch(epoch, own_from)?;
    let mut events = Vec::new();
    let mut max_timestamp = -1;
    for (index, link) in links.iter().enumerate() {
        let until = links.get(index + 1).map_or(base, |next| next.offsets.start);
        let segment = as_adopted(&reader, link, until, &history, &transactions.aborted).await?;
        max_timestamp = max_timestamp.max(segment.max_timestamp());
        events.extend(records::copied(&segment));
    }

    let mut open = transactions.producers.clone();
    let mut aborted = Vec::new();
    for marker in open
        .abort_markers(offsets.end, epoch, 0)?
        .iter()
        .filter(|_| origin.is_none())
    {
        aborted.extend(open.apply(marker)?);
    }
    let dead = whole
        .segments()
        .map(|segment| whole.live(segment).end..segment.offsets().end);
    let report = RestoredPartition {
        partition: partition.clone(),
        offsets: offsets.clone(),
        segments: links.len(),
        max_timestamp: Some(max_timestamp).filter(|time| *time >= 0),
        as_of,
        holes: [chain.holes, source.holes(chain.snapshot.offsets().end)].concat(),
        dead_branches: offset_set(dead.filter(|_| origin.is_none()))
            .into_iter()
            .collect(),
        aborted,
    };
    let download = LogDownload {
        // What Kafka cannot be given of the segments at the end is a hole.
        source: if base < left {
            RecordSources::of_segments(&chain.snapshot)
        } else {
            source.clone()
        },
        offsets: base..offsets.end,
        history: history.clone(),
        producers: transactions.producers,
        verdicts: origin
            .map(|origin| origin.verdicts.clone())
            .unwrap_or_default(),
        time: origin.map_or(max_timestamp.max(0), |origin| origin.point.time),
    };
    Ok(Adopted {
        warning: chain.expired.map(|gone| {
            let first = gone.start;
            let last = gone.end - 1;
            format!(
                "{partition}: offsets {first} to {last} are gone, presumably by Kafka's retention"
            )
        }),
        highest_producer: download.producers.highest_id(),
        folder: RestoredFolder {
            partition,
            history,
            segment_bytes: topic.segment_bytes(),
            is_compacted: is_compacted(&topic.settings)
                || stored
                    .segments()
                    .any(RemoteLogSegmentMetadata::is_compacted),
            content: Content::Download(Box::new(download)),
        },
        seen: Seen::of(&log, &stored),
        report,
        events,
        epoch,
    })
}

/// The offset below which Kafka is to read a tiered topic from the bucket. It is where a segment ends, by `own_from`, and
/// before anything that only packs have.
fn left_in_bucket(source: &RecordSources, own_from: i64) -> i64 {
    let log = &source.snapshot;
    let offsets = source.snapshot.offsets();
    // Kafka gives a consumer nothing, for good, between the last remote batch and the local log.
    if log
        .spans(offsets.clone())
        .any(|span| span.segment.is_compacted())
    {
        return offsets.start;
    }
    let packed = source.wanted(offsets.clone()).offsets;
    let limit = packed
        .first()
        .map_or(own_from, |first| first.start.min(own_from));
    if limit == offsets.end && source.packed.is_empty() {
        return limit;
    }
    let whole = log
        .spans(offsets.start..limit)
        .filter(|span| span.offsets.end == log.live(&span.segment).end);
    let has_indexes = |span: &Span| log.has(span.offsets.clone());
    whole
        .filter(has_indexes)
        .last()
        .map_or(offsets.start, |span| span.offsets.end)
}

/// Of all that is stored of a partition, live or dead.
fn highest_epoch(stored: &Snapshot, restored: &Snapshot, origin: Option<&Origin>) -> i32 {
    let tiered = stored.segments().map(|segment| segment.leader_epochs());
    let newest = origin.and_then(|origin| origin.newest.logs.get(stored.partition()));
    let all = tiered
        .chain([restored.history()])
        .chain(newest.map(|log| &log.history));
    all.filter_map(EpochHistory::latest_epoch)
        .max()
        .unwrap_or(-1)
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
    let mut amendment = Amendment::default();
    let mut max_timestamp = stored.max_timestamp();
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
    let partition = stored.partition().clone();
    let start = stored.start_offset();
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
