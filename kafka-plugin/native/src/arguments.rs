//! From Java's arguments to segue's types. The field names are those of the classes in
//! `Native.java`.

use jni::objects::{JByteArray, JLongArray, JObject, JObjectArray, JString};
use jni::strings::JNIStr;
use jni::sys::jint;
use jni::{Env, jni_sig, jni_str};
use segue::format::EpochHistory;
use segue::plugin::{BrokerState, Deletion};
use segue::storage::{IndexType, LogSegmentData, TopicIdPartition};
use segue::{Error, ErrorKind, RemoteLogSegmentMetadata};

use crate::failure::Failure;

type JniResult<T> = jni::errors::Result<T>;

/// Reads a `Native.Segment`.
pub(crate) fn segment(
    env: &mut Env<'_>,
    object: &JObject<'_>,
) -> Result<RemoteLogSegmentMetadata, Failure> {
    let topic = string(env, object, jni_str!("topic"))?;
    // Lets the tests see what a panic does to a JVM.
    #[cfg(debug_assertions)]
    assert!(topic != "__segue_panic", "the topic asks for it");

    let partition = TopicIdPartition::new(
        string(env, object, jni_str!("topicId"))?.parse()?,
        &topic,
        int(env, object, jni_str!("partition"))?,
    )?;
    let id = string(env, object, jni_str!("id"))?.parse()?;
    let start = long(env, object, jni_str!("startOffset"))?;
    let end = long(env, object, jni_str!("endOffset"))?;
    let size = unsigned("segment size", int(env, object, jni_str!("size"))?)?;
    let epochs = longs(env, object, jni_str!("epochsAndStarts"))?;
    let (epochs, _) = epochs.as_chunks::<2>();
    let epochs = EpochHistory::new(epochs.iter().map(|&[epoch, first]| (epoch as i32, first)))?;
    let custom = bytes(env, object, jni_str!("customMetadata"))?;
    let no_aborts = env
        .get_field(object, jni_str!("noAborts"), jni_sig!("Z"))?
        .z()?;
    Ok(
        RemoteLogSegmentMetadata::builder(partition, id, start..=end, size, epochs)
            .max_timestamp(long(env, object, jni_str!("maxTimestamp"))?)
            .broker_id(int(env, object, jni_str!("brokerId"))?)
            .event_timestamp(long(env, object, jni_str!("eventTimestamp"))?)
            .custom_metadata((!custom.is_empty()).then(|| custom.into()))
            .transaction_index_empty(no_aborts)
            .build()?,
    )
}

/// Reads a `Native.SegmentFiles`.
pub(crate) fn files(env: &mut Env<'_>, object: &JObject<'_>) -> JniResult<LogSegmentData> {
    let epochs = bytes(env, object, jni_str!("leaderEpochs"))?;
    let log = string(env, object, jni_str!("log"))?;
    let mut data = LogSegmentData::new(log).with_index(IndexType::LeaderEpoch, epochs);
    for (index, field) in [
        (IndexType::Offset, jni_str!("offsetIndex")),
        (IndexType::Timestamp, jni_str!("timeIndex")),
        (IndexType::ProducerSnapshot, jni_str!("producerSnapshot")),
        (IndexType::Transaction, jni_str!("transactionIndex")),
    ] {
        let path = string(env, object, field)?;
        if !path.is_empty() {
            data = data.with_index_file(index, path);
        }
    }
    Ok(data)
}

/// Reads an array in which names and values alternate.
pub(crate) fn pairs<'l>(
    env: &mut Env<'l>,
    array: &JObjectArray<'l, JString<'l>>,
) -> JniResult<Vec<(String, String)>> {
    let mut pairs = Vec::new();
    for pair in 0..array.len(env)? / 2 {
        let name = array.get_element(env, 2 * pair)?;
        let value = array.get_element(env, 2 * pair + 1)?;
        pairs.push((name.try_to_string(env)?, value.try_to_string(env)?));
    }
    Ok(pairs)
}

/// Reads what `Broker.describe` returns.
pub(crate) fn broker(facts: Vec<(String, String)>) -> BrokerState {
    let led = |line: &str| {
        let mut words = line.split(' ');
        let partition = words.next()?.parse().ok()?;
        let mut offset = || words.next()?.parse().ok();
        Some((partition, offset()?..offset()?))
    };
    let mut broker = BrokerState::default();
    for (name, value) in facts {
        match name.as_str() {
            "cluster.id" => broker.cluster_id = Some(value),
            "node.id" => broker.node_id = value.parse().unwrap_or(-1),
            "log.dir" => broker.log_dirs.push(value.into()),
            "time" => broker.time = value.parse().unwrap_or(broker.time),
            _ => broker.led.extend(value.lines().filter_map(led)),
        }
    }
    broker
}

/// Reads what `Broker.deletion` returns.
pub(crate) fn deletion(name: &str) -> Deletion {
    match name {
        "TOPIC" => Deletion::Topic,
        "TIERING" => Deletion::Tiering,
        _ => Deletion::Segment,
    }
}

/// Takes the name of a constant of Kafka's `IndexType`.
pub(crate) fn index_type(name: &str) -> segue::Result<IndexType> {
    match name {
        "OFFSET" => Ok(IndexType::Offset),
        "TIMESTAMP" => Ok(IndexType::Timestamp),
        "PRODUCER_SNAPSHOT" => Ok(IndexType::ProducerSnapshot),
        "LEADER_EPOCH" => Ok(IndexType::LeaderEpoch),
        "TRANSACTION" => Ok(IndexType::Transaction),
        _ => Err(Error::new(
            ErrorKind::Unsupported,
            format!("segue stores no {name} index"),
        )),
    }
}

pub(crate) fn unsigned(what: &str, value: jint) -> segue::Result<u64> {
    u64::try_from(value).map_err(|_| {
        Error::new(
            ErrorKind::InvalidInput,
            format!("the {what} {value} is negative"),
        )
    })
}

fn int(env: &mut Env<'_>, object: &JObject<'_>, field: &JNIStr) -> JniResult<i32> {
    env.get_field(object, field, jni_sig!("I"))?.i()
}

fn long(env: &mut Env<'_>, object: &JObject<'_>, field: &JNIStr) -> JniResult<i64> {
    env.get_field(object, field, jni_sig!("J"))?.j()
}

fn string(env: &mut Env<'_>, object: &JObject<'_>, field: &JNIStr) -> JniResult<String> {
    let value = env
        .get_field(object, field, jni_sig!("Ljava/lang/String;"))?
        .l()?;
    let value = env.cast_local::<JString>(value)?;
    value.try_to_string(env)
}

fn bytes(env: &mut Env<'_>, object: &JObject<'_>, field: &JNIStr) -> JniResult<Vec<u8>> {
    let value = env.get_field(object, field, jni_sig!("[B"))?.l()?;
    let value = env.cast_local::<JByteArray>(value)?;
    env.convert_byte_array(&value)
}

fn longs(env: &mut Env<'_>, object: &JObject<'_>, field: &JNIStr) -> JniResult<Vec<i64>> {
    let value = env.get_field(object, field, jni_sig!("[J"))?.l()?;
    let value = env.cast_local::<JLongArray>(value)?;
    let mut longs = vec![0_i64; value.len(env)?];
    value.get_region(env, 0, &mut longs)?;
    Ok(longs)
}
