//! Where each record lives. These keys are a stored format.
//!
//! ```text
//! segue-state/clusters/<cluster>/[<scope>/]cursors/<topic>/<partition>/<name>.json
//! segue-state/clusters/<cluster>/groups/<id>.json
//! segue-state/clusters/<cluster>/start-at/broker.json
//! segue-state/clusters/<cluster>/start-at/namespaces/<label>.<id>.json
//! segue-state/clusters/<cluster>/[<scope>/]start-at/topics/<topic>.json
//! segue-state/global/[<scope>/]start-at/topics/<topic>.json
//! ```
//!
//! A scope is `namespaces/<label>.<id>`.
//!
//! Every name has a part of the path to itself, so the longest still fits a 255-byte file name. A
//! cursor's key leaves out the topic id: a recreated topic must find its old cursors.

use std::sync::Arc;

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

/// The owner of a set of records: a cluster, or one of its namespaces.
#[derive(Debug, Clone)]
pub(super) struct Scope {
    pub(super) cluster: Arc<str>,
    /// The label, and the part of a key that stands for it.
    namespace: Option<Arc<(String, String)>>,
}

impl Scope {
    pub(super) fn of_cluster(cluster: &str) -> Self {
        Self {
            cluster: cluster.into(),
            namespace: None,
        }
    }

    pub(super) fn with_namespace(&self, label: &str) -> Result<Self> {
        let part = format!("/namespaces/{}", escape(label)?);
        Ok(Self {
            namespace: Some(Arc::new((label.to_owned(), part))),
            ..self.clone()
        })
    }

    pub(super) fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref().map(|(label, _)| label.as_str())
    }

    /// The same cluster outside any namespace, if this is in one.
    pub(super) fn outer(&self) -> Option<Self> {
        self.namespace
            .as_ref()
            .map(|_| Self::of_cluster(&self.cluster))
    }

    fn part(&self) -> &str {
        self.namespace.as_deref().map_or("", |(_, part)| part)
    }

    /// The folder of its cursors, or of those on one partition.
    pub(super) fn cursors(&self, partition: Option<&TopicPartition>) -> String {
        let all = format!("{ROOT}/clusters/{}{}/cursors", self.cluster, self.part());
        match partition {
            Some(partition) => format!("{all}/{}/{}", partition.topic(), partition.partition()),
            None => all,
        }
    }

    pub(super) fn cursor(&self, partition: &TopicPartition, name: &str) -> Result<String> {
        check_name("cursor", name)?;
        Ok(format!("{}/{name}{SUFFIX}", self.cursors(Some(partition))))
    }

    /// The partition and name of the cursor at `key`, if a cursor can have that key.
    pub(super) fn parse_cursor(&self, key: &str) -> Option<(TopicPartition, String)> {
        let mut parts = key.strip_suffix(SUFFIX)?.rsplit('/');
        let name = parts.next()?;
        let number = parts.next()?;
        let topic = parts.next()?;
        let partition = TopicPartition::new(topic, number.parse().ok()?).ok()?;
        (self.cursor(&partition, name).ok()? == key).then(|| (partition, name.to_owned()))
    }

    /// The folder of the cluster's namespaces.
    pub(super) fn namespaces(&self) -> String {
        format!("{ROOT}/clusters/{}/namespaces", self.cluster)
    }

    /// The name of the cursor at `key`, if it is one on `partition` in any namespace.
    pub(super) fn parse_inner_cursor<'a>(
        &self,
        key: &'a str,
        partition: &TopicPartition,
    ) -> Option<&'a str> {
        let (_, rest) = key
            .strip_prefix(&self.namespaces())?
            .strip_prefix('/')?
            .split_once('/')?;
        let folder = format!("cursors/{}/{}/", partition.topic(), partition.partition());
        let name = rest.strip_prefix(&folder)?.strip_suffix(SUFFIX)?;
        check_name("cursor", name).ok().map(|()| name)
    }

    /// The folder of the cluster's cursor groups.
    pub(super) fn groups(&self) -> String {
        format!("{ROOT}/clusters/{}/groups", self.cluster)
    }

    pub(super) fn policy(&self, scope: &PolicyScope) -> Result<String> {
        let topic = |name: &str| check_name("topic", name).map(|()| format!("topics/{name}"));
        let local = format!("clusters/{}", self.cluster);
        let part = self.part();
        let (owner, subject) = match scope {
            PolicyScope::Broker => (local, "broker".to_owned()),
            PolicyScope::Namespace(label) => (local, format!("namespaces/{}", escape(label)?)),
            PolicyScope::Topic(name) => (local + part, topic(name)?),
            PolicyScope::GlobalTopic(name) => (format!("global{part}"), topic(name)?),
        };
        Ok(format!("{ROOT}/{owner}/start-at/{subject}{SUFFIX}"))
    }
}

pub(super) fn group(folder: &str, id: Uuid) -> String {
    format!("{folder}/{id}{SUFFIX}")
}

pub(super) fn parse_group(folder: &str, key: &str) -> Option<Uuid> {
    let id = key.strip_suffix(SUFFIX)?.rsplit('/').next()?.parse().ok()?;
    (group(folder, id) == key).then_some(id)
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
