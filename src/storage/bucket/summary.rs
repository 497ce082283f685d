//! The summary: the metadata of many manifests, in a few objects. It is only a cache.
//!
//! Each part covers the segments whose start offsets lie in a range. Its key sorts before every
//! segment's, so the first page of a listing names all parts.

use serde::{Deserialize, Serialize};

use super::{Bucket, layout, sealed};
use crate::format::{EpochHistory, Uuid};
use crate::storage::{Notes, RemoteLogSegmentMetadata, StoredForm, TopicIdPartition};
use crate::{Result, limits};

const START: &str = "0-summary_";

/// A segment, as a JSON array.
#[derive(Serialize, Deserialize)]
pub(super) struct SummaryRow(
    Uuid,
    /// The start offset.
    i64,
    /// The end offset.
    i64,
    /// The size.
    u64,
    /// The greatest timestamp.
    i64,
    /// The broker.
    i32,
    /// The time of the upload.
    i64,
    /// Whether it has no aborts.
    bool,
    EpochHistory,
    /// Whether it is in another format than Kafka's.
    bool,
    /// The size of its stored data.
    u64,
    /// Its notes.
    #[serde(default)]
    Option<(bool, i64)>,
    /// Whether it has checksums, and whether it is encrypted.
    #[serde(default)]
    (bool, bool),
    /// The name of its format.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    Option<String>,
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
        let first = self.first;
        let last = self.last;
        let segments = self.segments;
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

    /// Stores `segments`, which are by start offset, as this part.
    pub(crate) async fn put(
        self,
        bucket: &Bucket,
        partition: &TopicIdPartition,
        segments: &[RemoteLogSegmentMetadata],
    ) -> Result<()> {
        let rows: Vec<_> = segments.iter().map(row).collect();
        let client = bucket.client();
        let folder = layout::folder(partition);
        let path = client.path(&self.key(partition))?;
        client.put(&path, sealed::seal(&(folder, rows))?).await
    }

    pub(crate) async fn read(
        self,
        bucket: &Bucket,
        partition: &TopicIdPartition,
    ) -> Result<Vec<RemoteLogSegmentMetadata>> {
        let path = bucket.client().path(&self.key(partition))?;
        let read =
            sealed::read::<(String, Vec<SummaryRow>)>(bucket.client(), &path, limits::INDEX_BYTES);
        let segments = read.await.and_then(|(own, rows)| {
            if own != layout::folder(partition) {
                return Err(crate::Error::corrupt(format!("it is that of {own}")));
            }
            rows.into_iter()
                .map(|row| segment(partition, row))
                .collect()
        });
        segments.map_err(|error| error.context(format_args!("the summary {path}")))
    }
}

fn row(segment: &RemoteLogSegmentMetadata) -> SummaryRow {
    SummaryRow(
        segment.id(),
        segment.start_offset(),
        segment.end_offset(),
        segment.size(),
        segment.max_timestamp(),
        segment.broker_id(),
        segment.event_timestamp(),
        segment.is_transaction_index_empty(),
        segment.leader_epochs().clone(),
        !segment.is_kafka(),
        segment.stored_form().size,
        segment.notes().map(|n| (n.compacted, n.stable_offset)),
        (segment.stored_form().has_checksums, segment.is_encrypted()),
        segment.format().map(str::to_owned),
    )
}

fn segment(partition: &TopicIdPartition, row: SummaryRow) -> Result<RemoteLogSegmentMetadata> {
    let SummaryRow(id, start, end, size, newest, broker, tiered, no_aborts, ..) = row;
    let SummaryRow(.., epochs, opaque, stored, notes, (has_checksums, is_encrypted), format) = row;
    let stored_form = StoredForm {
        size: stored,
        index_bytes: 0,
        has_checksums,
        is_encrypted,
    };
    let notes = notes.map(|(compacted, stable_offset)| Notes {
        compacted,
        stable_offset,
    });
    RemoteLogSegmentMetadata::builder(partition.clone(), id, start..=end, size, epochs)
        .max_timestamp(newest)
        .broker_id(broker)
        .event_timestamp(tiered)
        .transaction_index_empty(no_aborts)
        .format(format.as_deref())
        .opaque(opaque)
        .notes(notes)
        .stored_form(Some(stored_form))
        .build()
}
