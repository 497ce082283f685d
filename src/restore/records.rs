//! The records of Kafka's two metadata logs: the cluster's, and `__remote_log_metadata`.
//!
//! Each is a frame version, a type and a version, then a message in Kafka's flexible encoding. All but one
//! are written in version 0, which every tested Kafka reads.

use bytes::{Buf, BufMut};

use crate::Result;
use crate::backup::metadata::kind::{
    CONFIG, FEATURE_LEVEL, PARTITION, PARTITION_CHANGE, PRODUCER_IDS, TOPIC,
};
use crate::format::wire::{put_compact, put_tagged, put_unsigned, take_compact};
use crate::format::{Batch, BatchBuilder, Uuid};
use crate::storage::{RemoteLogSegmentMetadata, TopicIdPartition};

pub(super) type NewRecord = Vec<u8>;

const FRAME_VERSION: u8 = 1;

const SEGMENT: u8 = 0;
const SEGMENT_UPDATE: u8 = 1;
const COPY_STARTED: u8 = 0;
const COPY_FINISHED: u8 = 1;

/// A batch takes records until it has this many bytes, far below every limit of Kafka's.
const BATCH_BYTES: usize = 64 << 10;

/// `fields` writes all but the tagged fields.
fn record(kind: u8, tagged: &[(u64, Vec<u8>)], fields: impl FnOnce(&mut NewRecord)) -> NewRecord {
    let mut record = vec![FRAME_VERSION, kind, 0];
    fields(&mut record);
    put_tagged(&mut record, tagged);
    record
}

fn put_brokers(record: &mut NewRecord, brokers: &[i32]) {
    put_unsigned(record, brokers.len() as u64 + 1);
    brokers.iter().for_each(|broker| record.put_i32(*broker));
}

pub(super) fn topic(name: &str, id: Uuid) -> NewRecord {
    record(TOPIC, &[], |record| {
        put_compact(record, name);
        record.put_u128(id.as_u128());
    })
}

/// Whether every tested Kafka reads a record that an earlier cluster wrote.
pub(super) fn is_portable(record: &[u8]) -> bool {
    matches!(record, [FRAME_VERSION, _, 0, ..])
}

pub(super) fn is_topic(record: &[u8]) -> bool {
    record.starts_with(&[FRAME_VERSION, TOPIC])
}

/// The first replica leads, and is alone in sync. A broker that registers leaves the ISR of every
/// partition, so with more in it, the order of the starts would decide who leads.
pub(super) fn partition(partition: &TopicIdPartition, replicas: &[i32], epoch: i32) -> NewRecord {
    record(PARTITION, &[], |record| {
        let leader = replicas.get(..1).unwrap_or_default();
        record.put_i32(partition.partition());
        record.put_u128(partition.topic_id().as_u128());
        // The replicas, those in sync, those being removed and those being added.
        for brokers in [replicas, leader, &[], &[]] {
            put_brokers(record, brokers);
        }
        record.put_i32(leader.first().copied().unwrap_or(-1));
        record.put_i32(epoch);
        record.put_i32(epoch);
    })
}

/// For a cluster with eligible leader replicas. There a leader that registers leaves even an ISR of one, and
/// is elected again only as the last known leader. Kafka does not note that if a follower starts first.
pub(super) fn last_known_leader(partition: &TopicIdPartition, replicas: &[i32]) -> NewRecord {
    const LAST_KNOWN_ELR: u64 = 7;
    const VERSION: u8 = 2;
    let mut record = vec![FRAME_VERSION, PARTITION_CHANGE, VERSION];
    let mut leader = Vec::new();
    put_brokers(&mut leader, replicas.get(..1).unwrap_or_default());
    record.put_i32(partition.partition());
    record.put_u128(partition.topic_id().as_u128());
    put_tagged(&mut record, &[(LAST_KNOWN_ELR, leader)]);
    record
}

pub(super) fn setting(resource: u8, owner: &str, name: &str, value: &str) -> NewRecord {
    record(CONFIG, &[], |record| {
        record.put_u8(resource);
        for text in [owner, name, value] {
            put_compact(record, text);
        }
    })
}

/// Says that the producer ids below `next` are taken.
pub(super) fn producer_ids(broker: i32, next: i64) -> NewRecord {
    record(PRODUCER_IDS, &[], |record| {
        record.put_i32(broker);
        // The broker's epoch.
        record.put_i64(-1);
        record.put_i64(next);
    })
}

/// The level, if the record is the one that sets `feature`.
pub(super) fn feature_level(record: &[u8], feature: &str) -> Option<i16> {
    let mut fields = record.strip_prefix(&[FRAME_VERSION, FEATURE_LEVEL, 0])?;
    let name = take_compact(&mut fields)?;
    fields
        .try_get_i16()
        .ok()
        .filter(|_| name == feature.as_bytes())
}

/// That the segment's copy started, and that it finished.
pub(super) fn copied(segment: &RemoteLogSegmentMetadata) -> [NewRecord; 2] {
    let put_id = |record: &mut NewRecord| {
        let partition = segment.partition();
        put_compact(record, partition.topic());
        record.put_u128(partition.topic_id().as_u128());
        record.put_i32(partition.partition());
        put_tagged(record, &[]);
        record.put_u128(segment.id().as_u128());
        put_tagged(record, &[]);
    };
    let put_custom = |record: &mut NewRecord| match segment.custom_metadata() {
        Some(custom) => put_compact(record, custom),
        None => put_unsigned(record, 0),
    };
    let no_aborts = segment.is_transaction_index_empty().then(|| (0, vec![1]));
    let started = record(SEGMENT, no_aborts.as_slice(), |record| {
        put_id(record);
        record.put_i64(segment.start_offset());
        record.put_i64(segment.end_offset());
        record.put_i32(segment.broker_id());
        record.put_i64(segment.max_timestamp());
        record.put_i64(segment.event_timestamp());
        let epochs = segment.leader_epochs().entries();
        put_unsigned(record, epochs.len() as u64 + 1);
        for (epoch, start) in epochs {
            record.put_i32(*epoch);
            record.put_i64(*start);
            put_tagged(record, &[]);
        }
        record.put_u32(segment.size() as u32);
        put_custom(record);
        record.put_u8(COPY_STARTED);
    });
    let finished = record(SEGMENT_UPDATE, &[], |record| {
        put_id(record);
        record.put_i32(segment.broker_id());
        record.put_i64(segment.event_timestamp());
        put_custom(record);
        record.put_u8(COPY_FINISHED);
    });
    [started, finished]
}

/// The partition of `__remote_log_metadata` in which Kafka looks for the segments of `partition`.
pub(super) fn metadata_partition(partition: &TopicIdPartition, partitions: usize) -> usize {
    // Java's `Objects.hash` of the id's lower half, its upper half and the partition's number.
    let id = partition.topic_id().as_u128();
    let half = |n: u64| (n ^ (n >> 32)) as i32;
    let parts = [
        half(id as u64),
        half((id >> 64) as u64),
        partition.partition(),
    ];
    let hash = parts
        .into_iter()
        .fold(1_i32, |hash, part| hash.wrapping_mul(31).wrapping_add(part));
    let hash = murmur2::murmur2(&hash.to_be_bytes(), murmur2::KAFKA_SEED);
    (hash & 0x7fff_ffff) as usize % partitions
}

/// The records in batches of epoch 0, from `offset` on. They have no time, so that all runs agree.
pub(super) fn batches<'a>(
    mut offset: i64,
    records: impl IntoIterator<Item = &'a NewRecord>,
) -> Result<Vec<Batch>> {
    let mut batches = Vec::new();
    let mut records = records.into_iter().peekable();
    while records.peek().is_some() {
        let mut builder = BatchBuilder::new(offset, 0);
        let mut size = 0;
        while let Some(record) = records.next_if(|_| size < BATCH_BYTES) {
            builder = builder.record(0, None, Some(record));
            size += record.len();
        }
        let batch = builder.build()?;
        offset = batch.next_offset();
        batches.push(batch);
    }
    Ok(batches)
}
