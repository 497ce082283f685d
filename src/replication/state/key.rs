//! Where each record lives. These keys are a stored format.
//!
//! ```text
//! segue-state/clusters/<cluster>/cursors/<topic>/<partition>/<name>.json
//! segue-state/clusters/<cluster>/start-at/broker.json
//! segue-state/clusters/<cluster>/start-at/namespaces/<label>.<id>.json
//! segue-state/clusters/<cluster>/start-at/topics/<topic>.json
//! segue-state/global/start-at/topics/<topic>.json
//! ```
//!
//! Every name has a part of the path to itself, so the longest still fits a 255-byte file name. A
//! cursor's key leaves out the topic id: a topic that was made again must meet its old cursors.

use super::PolicyScope;
use crate::format::Uuid;
use crate::storage::TopicPartition;
use crate::storage::partition::check_name;
use crate::{Error, Result, limits};

/// Too short to end in a topic id, so a bucket's listing never takes it for a topic.
pub(in crate::replication) const ROOT: &str = "segue-state";

/// With the longest name, of 249 bytes, this makes 254.
const SUFFIX: &str = ".json";

/// How much of a namespace its key shows: enough to recognise it, with room left for its id.
const NAMESPACE_SHOWN: usize = 100;

/// The folder of a cluster's cursors, or of those on one partition.
pub(super) fn cursors(cluster: &str, partition: Option<&TopicPartition>) -> String {
    let all = format!("{ROOT}/clusters/{cluster}/cursors");
    match partition {
        Some(partition) => format!("{all}/{}/{}", partition.topic(), partition.partition()),
        None => all,
    }
}

pub(super) fn cursor(cluster: &str, partition: &TopicPartition, name: &str) -> Result<String> {
    check_name("cursor", name)?;
    let folder = cursors(cluster, Some(partition));
    Ok(format!("{folder}/{name}{SUFFIX}"))
}

/// The partition and name of the cursor at `key`, if a cursor can have that key.
pub(super) fn parse_cursor(cluster: &str, key: &str) -> Option<(TopicPartition, String)> {
    let mut parts = key.strip_suffix(SUFFIX)?.rsplit('/');
    let (name, number, topic) = (parts.next()?, parts.next()?, parts.next()?);
    let partition = TopicPartition::new(topic, number.parse().ok()?).ok()?;
    (cursor(cluster, &partition, name).ok()? == key).then(|| (partition, name.to_owned()))
}

pub(super) fn policy(cluster: &str, scope: &PolicyScope) -> Result<String> {
    let topic = |name: &str| check_name("topic", name).map(|()| format!("topics/{name}"));
    let local = || format!("clusters/{cluster}");
    let (owner, subject) = match scope {
        PolicyScope::Broker => (local(), "broker".to_owned()),
        PolicyScope::Namespace(label) => (local(), format!("namespaces/{}", escape(label)?)),
        PolicyScope::Topic(name) => (local(), topic(name)?),
        PolicyScope::GlobalTopic(name) => ("global".to_owned(), topic(name)?),
    };
    Ok(format!("{ROOT}/{owner}/start-at/{subject}{SUFFIX}"))
}

/// A file name for any label. What is shown is for people; the id is what tells labels apart.
fn escape(namespace: &str) -> Result<String> {
    if namespace.is_empty() {
        let message = "a namespace cannot be empty: give a label, such as tenant/ns";
        return Err(Error::invalid(message));
    }
    let bytes = namespace.len() as u64;
    limits::check("the namespace", bytes, limits::NAMESPACE_BYTES)?;
    let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '_' };
    let shown: String = namespace.chars().take(NAMESPACE_SHOWN).map(plain).collect();
    Ok(format!("{shown}.{}", Uuid::from_name(namespace.as_bytes())))
}
