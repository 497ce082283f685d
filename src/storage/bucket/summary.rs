//! The summary: the metadata of many manifests, in a few objects. It is only a cache.
//!
//! Each part covers the segments whose start offsets lie in a range. Its key sorts before every
//! segment's, so the first page of a listing names all parts.

use super::{Bucket, layout, sealed};
use crate::format::{EpochHistory, Uuid};
use crate::storage::{RemoteLogSegmentMetadata, TopicIdPartition};
use crate::{Result, limits};

const START: &str = "0-summary_";

/// A segment's id, first and last offset, size, greatest timestamp, broker, time of upload, whether it
/// has no aborts, its epochs, whether it is opaque, and the size of its stored data.
pub(super) type Row = (
    Uuid,
    i64,
    i64,
    u64,
    i64,
    i32,
    i64,
    bool,
    EpochHistory,
    bool,
    u64,
);

/// One object of a summary, as its key describes it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SummaryPart {
    /// The start offset of its first segment.
    pub(crate) first: i64,
    /// The start offset of its last segment.
    pub(crate) last: i64,
    pub(crate) segments: usize,
}

impl SummaryPart {
    fn key(self, folder: &str) -> String {
        let (first, last, segments) = (self.first, self.last, self.segments);
        format!("{folder}/{START}{first}_{last}_{segments}")
    }

    pub(super) fn parse(key: &str) -> Option<Self> {
        let (folder, file) = key.rsplit_once('/')?;
        let mut fields = file.strip_prefix(START)?.split('_');
        let part = Self {
            first: fields.next()?.parse().ok()?,
            last: fields.next()?.parse().ok()?,
            segments: fields.next()?.parse().ok()?,
        };
        (part.key(folder) == key && (0..=part.last).contains(&part.first)).then_some(part)
    }
}

impl Bucket {
    /// Stores `segments`, which are by start offset, as `part`.
    pub(crate) async fn put_summary(
        &self,
        partition: &TopicIdPartition,
        part: SummaryPart,
        segments: &[RemoteLogSegmentMetadata],
    ) -> Result<()> {
        let rows: Vec<_> = segments.iter().map(row).collect();
        let (client, folder) = (&self.0.client, layout::folder(partition));
        let path = client.path(&part.key(&folder))?;
        client.put(&path, sealed::seal(&(folder, rows))?).await
    }

    pub(crate) async fn summary(
        &self,
        partition: &TopicIdPartition,
        part: SummaryPart,
    ) -> Result<Vec<RemoteLogSegmentMetadata>> {
        let (client, folder) = (&self.0.client, layout::folder(partition));
        let path = client.path(&part.key(&folder))?;
        let object = client.get(&path, limits::INDEX_BYTES).await?;
        let (own, rows) = sealed::open::<(String, Vec<Row>)>(&object.bytes)?;
        if own != folder {
            return Err(crate::Error::corrupt(format!("it is a summary of {own}")));
        }
        let segments = rows.into_iter().map(|row| segment(partition, row));
        segments.collect()
    }

    pub(crate) async fn delete_summaries(
        &self,
        partition: &TopicIdPartition,
        parts: &[SummaryPart],
    ) -> Result<()> {
        let folder = layout::folder(partition);
        let keys = parts.iter().map(|part| part.key(&folder));
        self.delete_keys(keys).await
    }
}

fn row(segment: &RemoteLogSegmentMetadata) -> Row {
    (
        segment.id(),
        segment.start_offset(),
        segment.end_offset(),
        segment.size(),
        segment.max_timestamp(),
        segment.broker_id(),
        segment.event_timestamp(),
        segment.is_transaction_index_empty(),
        segment.leader_epochs().clone(),
        segment.is_opaque(),
        segment.stored_size(),
    )
}

fn segment(partition: &TopicIdPartition, row: Row) -> Result<RemoteLogSegmentMetadata> {
    let (id, start, end, size, newest, broker, tiered, no_aborts, epochs, opaque, stored) = row;
    RemoteLogSegmentMetadata::builder(partition.clone(), id, start..=end, size, epochs)
        .max_timestamp(newest)
        .broker_id(broker)
        .event_timestamp(tiered)
        .transaction_index_empty(no_aborts)
        .opaque(opaque)
        .stored_size(Some(stored))
        .build()
}
