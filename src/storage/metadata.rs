//! What is known of a segment without reading it.

use std::fmt;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::TopicIdPartition;
use crate::format::{EpochHistory, Uuid};
use crate::{Error, ErrorKind, Result, limits};

/// Where a segment is in its life. Only [`CopyFinished`](Self::CopyFinished) segments are read.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SegmentState {
    /// The upload began, and may never end.
    CopyStarted,
    /// The segment is whole in the store.
    CopyFinished,
    /// Its objects are being deleted.
    DeleteStarted,
    /// It is gone.
    DeleteFinished,
}

impl SegmentState {
    /// Whether Kafka allows a segment in this state to move to `next`.
    pub fn can_become(self, next: Self) -> bool {
        use SegmentState::{CopyFinished, CopyStarted, DeleteFinished, DeleteStarted};
        self == next
            || matches!(
                (self, next),
                (CopyStarted, CopyFinished | DeleteStarted)
                    | (CopyFinished, DeleteStarted)
                    | (DeleteStarted, DeleteFinished)
            )
    }
}

/// The cache key for a segment's bytes. It covers the object's name and size, so that bytes cached
/// under a wrong hint are never served for the real segment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SegmentKey(Uuid);

/// A segment in the remote tier. It is immutable and cheap to clone.
///
/// [`builder`](Self::builder) describes a Kafka segment, which is stored with its indexes and a
/// manifest; [`plain`](Self::plain) describes an object that is already in the store under a key of
/// your own.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct RemoteLogSegmentMetadata(Arc<Fields>);

#[derive(Debug, Clone, PartialEq, Eq)]
struct Fields {
    key: SegmentKey,
    /// One pointer, for the same reason as `custom_metadata`.
    plain_key: Option<Arc<String>>,
    partition: TopicIdPartition,
    id: Uuid,
    start_offset: i64,
    end_offset: i64,
    size: u64,
    stored_form: StoredForm,
    max_timestamp: i64,
    broker_id: i32,
    event_timestamp: i64,
    leader_epochs: EpochHistory,
    /// Boxed, since it is rare and a catalog holds these fields for every segment.
    custom_metadata: Option<Box<Bytes>>,
    transaction_index_empty: bool,
    opaque: bool,
    /// Only if it is `opaque`. One pointer too.
    format: Option<Arc<String>>,
    notes: Option<Notes>,
    state: SegmentState,
}

/// What a later writer must know of a segment's records. A manifest has it in clear text, so that the writer needs no key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Notes {
    /// Whether the cleaner had been over its offsets when it was tiered.
    pub(crate) compacted: bool,
    /// Where the oldest transaction that is open at its end began, or else that end.
    pub(crate) stable_offset: i64,
}

/// How a segment's data is stored, as far as that is known: a host's metadata does not say. Equality ignores it.
#[derive(Debug, Clone, Copy, Default, Eq)]
pub(crate) struct StoredForm {
    pub(crate) size: u64,
    /// What its `.indexes` must have. 0 unless its manifest was read.
    pub(crate) index_bytes: u32,
    /// Whether its manifest has checksums.
    pub(crate) has_checksums: bool,
    pub(crate) is_encrypted: bool,
}

impl PartialEq for StoredForm {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl RemoteLogSegmentMetadata {
    /// Starts to describe a Kafka segment of `size` bytes.
    ///
    /// `offsets` runs from the file's base offset to the next segment's base minus one, whatever
    /// compaction left of it. `leader_epochs` has the first offset of each epoch in the segment.
    pub fn builder(
        partition: TopicIdPartition,
        id: Uuid,
        offsets: RangeInclusive<i64>,
        size: u64,
        leader_epochs: EpochHistory,
    ) -> MetadataBuilder {
        MetadataBuilder(Fields {
            key: SegmentKey(id),
            plain_key: None,
            stored_form: StoredForm {
                size,
                ..StoredForm::default()
            },
            partition,
            id,
            start_offset: *offsets.start(),
            end_offset: *offsets.end(),
            size,
            max_timestamp: -1,
            broker_id: -1,
            event_timestamp: 0,
            leader_epochs,
            custom_metadata: None,
            transaction_index_empty: false,
            opaque: false,
            format: None,
            notes: None,
            state: SegmentState::CopyFinished,
        })
    }

    /// Describes the object at `key`, below the store's prefix, which has `size` bytes.
    ///
    /// It has no manifest, indexes, offsets or epochs, and its partition has an empty name. If the
    /// object is overwritten, cached bytes are served until you call
    /// [`forget`](super::RemoteStorageManager::forget). A fetch that would mix two versions fails as
    /// a [`Conflict`](crate::ErrorKind::Conflict).
    pub fn plain(key: &str, size: u64) -> Self {
        let id = Uuid::from_name(format!("plain {size} {key}").as_bytes());
        let none = TopicIdPartition::none();
        let epochs = EpochHistory::default();
        let mut fields = Self::builder(none, id, RangeInclusive::new(0, -1), size, epochs).0;
        fields.plain_key = Some(Arc::new(key.to_owned()));
        fields.transaction_index_empty = true;
        Self(Arc::new(fields))
    }

    /// The key that was given to [`plain`](Self::plain).
    pub fn plain_key(&self) -> Option<&str> {
        self.0.plain_key.as_deref().map(String::as_str)
    }

    /// The partition that the segment belongs to.
    pub fn partition(&self) -> &TopicIdPartition {
        &self.0.partition
    }

    /// The id of this copy of the segment.
    pub fn id(&self) -> Uuid {
        self.0.id
    }

    /// The file's base offset, which is not always that of its first record.
    pub fn start_offset(&self) -> i64 {
        self.0.start_offset
    }

    /// The last offset that the segment covers, which is not always that of its last record.
    pub fn end_offset(&self) -> i64 {
        self.0.end_offset
    }

    /// The size of the log file in bytes.
    pub fn size(&self) -> u64 {
        self.0.size
    }

    /// The largest record timestamp, in milliseconds since the Unix epoch, or -1.
    pub fn max_timestamp(&self) -> i64 {
        self.0.max_timestamp
    }

    /// The broker that tiered it, or -1 if none did.
    pub fn broker_id(&self) -> i32 {
        self.0.broker_id
    }

    pub(crate) fn is_from_broker(&self) -> bool {
        self.0.broker_id != -1
    }

    /// When it was tiered, in milliseconds since the Unix epoch.
    pub fn event_timestamp(&self) -> i64 {
        self.0.event_timestamp
    }

    /// The first offset of each leader epoch in the segment.
    pub fn leader_epochs(&self) -> &EpochHistory {
        &self.0.leader_epochs
    }

    /// What the storage manager returned when the segment was copied.
    pub fn custom_metadata(&self) -> Option<&Bytes> {
        self.0.custom_metadata.as_deref()
    }

    /// Whether the segment is known to index no aborted transaction.
    pub fn is_transaction_index_empty(&self) -> bool {
        self.0.transaction_index_empty
    }

    /// The [name](crate::format::RecordFormat::name) of its record format, if it was tiered with one that is not
    /// Kafka's. A catalog of your own must keep it.
    pub fn format(&self) -> Option<&str> {
        self.0.format.as_deref().map(String::as_str)
    }

    pub(crate) fn is_kafka(&self) -> bool {
        !self.0.opaque
    }

    /// Whether it was tiered as bytes in no stated format, with an index of the host's own.
    pub(crate) fn is_opaque(&self) -> bool {
        self.0.opaque && self.0.format.is_none()
    }

    /// `None` if Kafka tiered it, or a release before 0.3. A catalog of your own must keep them, in any format of serde's.
    pub fn notes(&self) -> Option<Notes> {
        self.0.notes
    }

    pub(crate) fn is_compacted(&self) -> bool {
        self.0.notes.is_some_and(|notes| notes.compacted)
    }

    /// Where the segment is in its life.
    pub fn state(&self) -> SegmentState {
        self.0.state
    }

    /// A builder that starts from this segment's values.
    pub fn to_builder(&self) -> MetadataBuilder {
        MetadataBuilder(Fields::clone(&self.0))
    }

    /// Uses `partition`, which is equal to its own, so that many segments hold one copy of the name.
    pub(super) fn share_partition(&mut self, partition: &TopicIdPartition) {
        Arc::make_mut(&mut self.0).partition = partition.clone();
    }

    pub(crate) fn stored_form(&self) -> StoredForm {
        self.0.stored_form
    }

    /// Whether its manifest says that it is encrypted. Metadata that you built does not know.
    pub fn is_encrypted(&self) -> bool {
        self.0.stored_form.is_encrypted
    }

    pub(crate) fn key(&self) -> SegmentKey {
        self.0.key
    }

    pub(crate) fn offsets(&self) -> Range<i64> {
        self.0.start_offset..self.0.end_offset + 1
    }

    /// The bytes that a fetch from `start` to the inclusive `end` asks for, by the rules of
    /// [`RemoteStorageManager`](super::RemoteStorageManager).
    pub fn byte_range(&self, start: u64, end: Option<u64>) -> Result<Range<u64>> {
        let size = self.size();
        let problem = match end {
            Some(end) if end < start => {
                format!("the range ends at {end}, before its start {start}")
            }
            _ if start >= size && start > 0 => {
                format!("the range starts at {start}, but the segment has {size} bytes")
            }
            _ => return Ok(start..end.map_or(size, |end| end.saturating_add(1).min(size))),
        };
        Err(Error::new(ErrorKind::InvalidRange, problem).context(self))
    }
}

impl fmt::Display for RemoteLogSegmentMetadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.plain_key() {
            Some(key) => write!(f, "segment {key}"),
            None => {
                let start = self.start_offset();
                let id = self.id();
                write!(f, "{} segment {start:020}-{id}", self.partition())
            }
        }
    }
}

/// Sets the optional parts of a [`RemoteLogSegmentMetadata`].
#[derive(Debug, Clone)]
#[must_use]
pub struct MetadataBuilder(Fields);

impl MetadataBuilder {
    /// Sets the largest record timestamp. The default is -1.
    pub fn max_timestamp(mut self, milliseconds: i64) -> Self {
        self.0.max_timestamp = milliseconds;
        self
    }

    /// Sets the broker that tiers the segment. The default is -1.
    pub fn broker_id(mut self, id: i32) -> Self {
        self.0.broker_id = id;
        self
    }

    /// Sets when the segment was tiered. The default is 0.
    pub fn event_timestamp(mut self, milliseconds: i64) -> Self {
        self.0.event_timestamp = milliseconds;
        self
    }

    /// Sets what the storage manager returned from the copy.
    pub fn custom_metadata(mut self, bytes: Option<Bytes>) -> Self {
        self.0.custom_metadata = bytes.map(Box::new);
        self
    }

    /// Says that the segment indexes no abort, which saves searches a request.
    pub fn transaction_index_empty(mut self, empty: bool) -> Self {
        self.0.transaction_index_empty = empty;
        self
    }

    pub(crate) fn stored_form(mut self, stored_form: Option<StoredForm>) -> Self {
        self.0.stored_form = stored_form.unwrap_or(self.0.stored_form);
        self
    }

    /// Sets its [notes](RemoteLogSegmentMetadata::notes).
    pub fn notes(mut self, notes: Option<Notes>) -> Self {
        self.0.notes = notes;
        self
    }

    pub(crate) fn opaque(mut self, opaque: bool) -> Self {
        self.0.opaque = opaque || self.0.format.is_some();
        self
    }

    /// Sets the name of its [record format](RemoteLogSegmentMetadata::format). The default, `None`, is Kafka's.
    pub fn format(mut self, name: Option<&str>) -> Self {
        self.0.format = name.map(|name| Arc::new(name.to_owned()));
        self.opaque(false)
    }

    /// Sets the state. The default is [`SegmentState::CopyFinished`].
    pub fn state(mut self, state: SegmentState) -> Self {
        self.0.state = state;
        self
    }

    /// Checks the values against each other and against the [`limits`].
    pub fn build(self) -> Result<RemoteLogSegmentMetadata> {
        let mut fields = self.0;
        if fields.plain_key.is_none() {
            let start = fields.start_offset;
            let id = fields.id;
            let name = format!("{} segment {start:020}-{id}", fields.partition);
            fields.check().map_err(|error| error.context(&name))?;
            let name = format!("{name} {} {}", fields.partition.topic_id(), fields.size);
            fields.key = SegmentKey(Uuid::from_name(name.as_bytes()));
        }
        Ok(RemoteLogSegmentMetadata(Arc::new(fields)))
    }
}

impl Fields {
    fn check(&self) -> Result<()> {
        let start = self.start_offset;
        let end = self.end_offset;
        if start < 0 || end < start || end == i64::MAX {
            return Err(Error::invalid(format!(
                "{start} to {end} is not a valid range of offsets"
            )));
        }
        if self.leader_epochs.is_empty() {
            return Err(Error::invalid("a segment needs at least one leader epoch"));
        }
        let custom = self.custom_metadata.as_deref().map_or(0, Bytes::len) as u64;
        limits::check("its custom metadata", custom, limits::CUSTOM_METADATA_BYTES)?;
        limits::check("the segment", self.size, limits::SEGMENT_BYTES)
    }
}
