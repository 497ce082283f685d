//! Reads the committed offsets in a partition of `__consumer_offsets`, and writes them afresh. It has no I/O.
//!
//! The old log would not do: a commit past a restored log's end makes its consumer read everything again, one with a leader
//! epoch that the partition lacks makes it wait for ever, and old ones expire at once.

use std::collections::{BTreeMap, HashMap};

use bytes::{Buf, BufMut};

use crate::format::wire::{take_tagged, take_text};
use crate::format::{Batch, BatchBuilder, Marker, Uuid};
use crate::storage::TopicPartition;
use crate::{Error, Result};

/// Commits in a batch. With the longest metadata that Kafka allows by default, they stay below its limit on a message.
const COMMITS_A_BATCH: usize = 128;

/// A group and a partition.
type GroupPartition = (String, TopicPartition);

#[derive(Debug, Clone)]
struct Commit {
    /// Its own offset in `__consumer_offsets`. Of two, the later holds, whenever their transactions ended.
    record_offset: i64,
    offset: i64,
    metadata: String,
    topic_id: Option<Uuid>,
}

#[derive(Debug, Default)]
pub(super) struct Commits {
    committed: BTreeMap<GroupPartition, Commit>,
    /// By producer, those of its open transaction.
    pending: HashMap<i64, BTreeMap<GroupPartition, Commit>>,
}

impl Commits {
    pub(super) fn apply(&mut self, batch: &Batch) -> Result<()> {
        if batch.is_control() {
            let pending = self
                .pending
                .remove(&batch.producer_id())
                .unwrap_or_default();
            if batch.marker()? == Some(Marker::Commit) {
                for (key, commit) in pending {
                    if self
                        .committed
                        .get(&key)
                        .is_none_or(|other| other.record_offset < commit.record_offset)
                    {
                        self.committed.insert(key, commit);
                    }
                }
            }
            return Ok(());
        }
        for record in batch.records()? {
            // The other types of record are about a group's members.
            let Some(key) = record.key.as_deref().and_then(parse_key) else {
                continue;
            };
            let Some(value) = record.value else {
                self.pending
                    .values_mut()
                    .for_each(|pending| _ = pending.remove(&key));
                self.committed.remove(&key);
                continue;
            };
            let malformed = || {
                Error::corrupt(format!(
                    "the record at offset {} is no commit",
                    record.offset
                ))
            };
            let commit = parse_value(&value, record.offset).ok_or_else(malformed)?;
            if batch.is_transactional() {
                self.pending
                    .entry(batch.producer_id())
                    .or_default()
                    .insert(key, commit);
            } else {
                self.committed.insert(key, commit);
            }
        }
        Ok(())
    }

    /// Keeps the commits for the partitions that `ends` has, each with its topic id and its end, and none past that.
    pub(super) fn clamp(&mut self, ends: &HashMap<TopicPartition, (Uuid, i64)>) {
        self.committed.retain(|(_, partition), commit| {
            let Some(&(id, end)) = ends.get(partition) else {
                return false;
            };
            commit.offset = commit.offset.min(end);
            commit.topic_id.is_none_or(|own| own == id)
        });
    }

    pub(super) fn groups(&self) -> usize {
        let mut groups = Vec::from_iter(self.committed.keys().map(|(group, _)| group));
        groups.dedup();
        groups.len()
    }

    /// As batches of `epoch` from `offset` on, committed at `time`.
    pub(super) fn encode(&self, mut offset: i64, epoch: i32, time: i64) -> Result<Vec<Batch>> {
        let all = Vec::from_iter(&self.committed);
        let mut batches = Vec::new();
        for commits in all.chunks(COMMITS_A_BATCH) {
            let mut builder = BatchBuilder::new(offset, epoch);
            for ((group, partition), commit) in commits {
                // Each begins with its version.
                let mut key = vec![0, 1];
                let mut value = vec![0, 3];
                put_text(&mut key, group);
                put_text(&mut key, partition.topic());
                key.put_i32(partition.partition());
                value.put_i64(commit.offset);
                // No leader epoch.
                value.put_i32(-1);
                put_text(&mut value, &commit.metadata);
                value.put_i64(time);
                builder = builder.record(time, Some(&key), Some(&value));
            }
            batches.push(builder.build()?);
            offset += commits.len() as i64;
        }
        Ok(batches)
    }
}

/// Kafka allows no longer text than two bytes can count.
fn put_text(output: &mut Vec<u8>, text: &str) {
    output.put_i16(text.len() as i16);
    output.put_slice(text.as_bytes());
}

fn parse_key(mut key: &[u8]) -> Option<GroupPartition> {
    key.try_get_i16()
        .ok()
        .filter(|kind| (0..=1).contains(kind))?;
    let group = take_text(&mut key, false)??;
    let topic = take_text(&mut key, false)??;
    Some((
        group.to_owned(),
        TopicPartition::new(topic, key.try_get_i32().ok()?).ok()?,
    ))
}

fn parse_value(mut value: &[u8], record_offset: i64) -> Option<Commit> {
    const TOPIC_ID_TAG: u64 = 0;
    let version = value.try_get_i16().ok()?;
    let offset = value.try_get_i64().ok()?;
    if version >= 3 {
        value.try_get_i32().ok()?;
    }
    let metadata = take_text(&mut value, version >= 4)?
        .unwrap_or_default()
        .to_owned();
    // After the time of the commit.
    let tags = if version >= 4 {
        take_tagged(&mut value.get(8..)?)?
    } else {
        Vec::new()
    };
    let id = tags.into_iter().find(|(tag, _)| *tag == TOPIC_ID_TAG);
    let id = id
        .and_then(|(_, mut id)| id.try_get_u128().ok())
        .filter(|id| *id != 0);
    Some(Commit {
        record_offset,
        offset,
        metadata,
        topic_id: id.map(Uuid::from_u128),
    })
}
