//! The names of partitions.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use crate::format::Uuid;
use crate::{Error, Result};

/// Kafka's own limit, which leaves room for a partition number in a 255-byte file name.
const MAX_NAME: usize = 249;

/// A partition by name, written `topic-partition`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicPartition {
    topic: Arc<str>,
    partition: i32,
}

impl TopicPartition {
    /// Checks the name by Kafka's rules, so that it cannot reach outside a prefix or a folder.
    pub fn new(topic: &str, partition: i32) -> Result<Self> {
        check_name("topic", topic)?;
        if partition < 0 {
            let message = format!("{topic}: partition number {partition} is negative");
            return Err(Error::invalid(message));
        }
        let topic = topic.into();
        Ok(Self { topic, partition })
    }

    /// The topic's name.
    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// The partition's number.
    pub fn partition(&self) -> i32 {
        self.partition
    }

    /// Adds the topic id.
    pub fn with_id(self, topic_id: Uuid) -> TopicIdPartition {
        TopicIdPartition(Arc::new((self, topic_id)))
    }
}

/// Refuses a name that Kafka would not give a topic. What passes is safe as part of any path.
pub(crate) fn check_name(what: &str, name: &str) -> Result<()> {
    let legal = |c: char| c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-');
    if matches!(name, "" | "." | "..") || name.len() > MAX_NAME || !name.chars().all(legal) {
        return Err(Error::invalid(format!(
            "{name:?} is not a {what} name: use 1 to {MAX_NAME} of the characters a-z, A-Z, 0-9, \
             '.', '_' and '-', and not just \".\" or \"..\""
        )));
    }
    Ok(())
}

impl FromStr for TopicPartition {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text.rsplit_once('-');
        let parts = parts.filter(|(_, number)| number.bytes().all(|b| b.is_ascii_digit()));
        match parts.map(|(topic, number)| (topic, number.parse())) {
            Some((topic, Ok(partition))) => Self::new(topic, partition),
            _ => Err(Error::invalid(format!(
                "{text:?} is not a partition name: write TOPIC-PARTITION, such as orders-0"
            ))),
        }
    }
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.partition)
    }
}

impl fmt::Debug for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A topic by its name and its id.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct TopicKey {
    pub(crate) name: Arc<str>,
    pub(crate) id: Uuid,
}

impl TopicKey {
    pub(crate) fn of(partition: &TopicIdPartition) -> Self {
        Self {
            name: partition.name().topic.clone(),
            id: partition.topic_id(),
        }
    }

    pub(crate) fn partition(&self, number: i32) -> Result<TopicIdPartition> {
        TopicIdPartition::new(self.id, &self.name, number)
    }
}

/// A partition with its topic id. A topic that is deleted and recreated gets a new id.
///
/// It displays as `topic-partition`.
// It is one pointer, since a catalog holds it for every segment.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicIdPartition(Arc<(TopicPartition, Uuid)>);

impl TopicIdPartition {
    /// Whether its id is Kafka's. A folder with no `partition.metadata` is given one that is derived from its name.
    pub fn has_topic_id(&self) -> bool {
        *self != self.with_derived_id()
    }

    /// The same partition with the id that stands in for a topic that has none: a digest of its name.
    pub(crate) fn with_derived_id(&self) -> Self {
        self.name()
            .clone()
            .with_id(Uuid::from_name(self.topic().as_bytes()))
    }

    /// Checks the name as [`TopicPartition::new`] does.
    pub fn new(topic_id: Uuid, topic: &str, partition: i32) -> Result<Self> {
        Ok(TopicPartition::new(topic, partition)?.with_id(topic_id))
    }

    /// The placeholder partition of a plain object.
    pub(crate) fn none() -> Self {
        let topic = "".into();
        let partition = 0;
        TopicPartition { topic, partition }.with_id(Uuid::default())
    }

    /// The topic's id.
    pub fn topic_id(&self) -> Uuid {
        self.0.1
    }

    /// The partition's name, without the id.
    pub fn name(&self) -> &TopicPartition {
        &self.0.0
    }

    /// The topic's name.
    pub fn topic(&self) -> &str {
        self.name().topic()
    }

    /// The partition's number.
    pub fn partition(&self) -> i32 {
        self.name().partition()
    }
}

impl fmt::Display for TopicIdPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name().fmt(f)
    }
}

impl fmt::Debug for TopicIdPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TopicIdPartition")
            .field("name", self.name())
            .field("topic_id", &self.topic_id())
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_splits_at_its_last_hyphen() {
        let name: TopicPartition = "a-1.b_c-12".parse().unwrap();
        assert_eq!((name.topic(), name.partition()), ("a-1.b_c", 12));
    }

    #[test]
    fn names_that_could_leave_a_prefix_are_refused() {
        let long = format!("{}-0", "x".repeat(250));
        for text in [
            "../x-0", "a/b-0", "..-0", "-0", "a\\b-0", "a", "a-", "a-+1", &long,
        ] {
            assert!(text.parse::<TopicPartition>().is_err(), "{text}");
        }
    }
}
