//! The summary: the metadata of many manifests, in a few objects. It is only a cache.
//!
//! Each part covers the segments whose start offsets lie in a range. Its key sorts before every
//! segment's, so the first page of a listing names all parts.

use serde::{Deserialize, Serialize};

use super::{Bucket, layout, sealed};
use crate::format::{EpochHistory, Uuid};
use crate::storage::{Notes, RemoteLogSegmentMetadata, TopicIdPartition};
use crate::{Result, limits};

const START: &str = "0-summary_";

/// A segment's id, first and last offset, size, greatest timestamp, broker, time of upload, whether it
/// has no aborts, its epochs, whether it is opaque, the size of its stored data, and its notes.
#[derive(Serialize, Deserialize)]
pub(super) struct Row(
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
    #[serde(default)] Option<(bool, i64)>,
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
    pub(crate) fn key(self, partition: &TopicIdPartition) -> String {
        self.key_in(&layout::folder(partition))
    }

    fn key_in(self, folder: &str) -> String {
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
        (part.key_in(folder) == key && (0..=part.last).contains(&part.first)).then_some(part)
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
        let path = client.path(&part.key(partition))?;
        client.put(&path, sealed::seal(&(folder, rows))?).await
    }

    pub(crate) async fn summary(
        &self,
        partition: &TopicIdPartition,
        part: SummaryPart,
    ) -> Result<Vec<RemoteLogSegmentMetadata>> {
        let (client, folder) = (&self.0.client, layout::folder(partition));
        let path = client.path(&part.key(partition))?;
        let object = client.get(&path, limits::INDEX_BYTES).await?;
        let (own, rows) = sealed::open::<(String, Vec<Row>)>(&object.bytes)?;
        if own != folder {
            return Err(crate::Error::corrupt(format!("it is a summary of {own}")));
        }
        let segments = rows.into_iter().map(|row| segment(partition, row));
        segments.collect()
    }
}

fn row(segment: &RemoteLogSegmentMetadata) -> Row {
    Row(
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
        segment.notes().map(|n| (n.compacted, n.stable_offset)),
    )
}

fn segment(partition: &TopicIdPartition, row: Row) -> Result<RemoteLogSegmentMetadata> {
    let Row(id, start, end, size, newest, broker, tiered, no_aborts, epochs, opaque, stored, notes) =
        row;
    let notes = notes.map(|(compacted, stable_offset)| Notes {
        compacted,
        stable_offset,
    });
    RemoteLogSegmentMetadata::builder(partition.clone(), id, start..=end, size, epochs)
        .max_timestamp(newest)
        .broker_id(broker)
        .event_timestamp(tiered)
        .transaction_index_empty(no_aborts)
        .opaque(opaque)
        .notes(notes)
        .stored_size(Some(stored))
        .build()
}
