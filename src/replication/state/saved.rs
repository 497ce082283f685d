//! A saved cursor: its public form, and its stored record.

use serde::{Deserialize, Serialize};

use super::group::GroupEntry;
use super::record::{Value, Written};
use crate::format::{EpochHistory, Position, Uuid};
use crate::storage::{TopicIdPartition, TopicPartition};
use crate::{Error, ErrorKind, Result};

/// A cursor as it was last saved.
///
/// Only a [`State`](super::State) makes one. For a test, [create](super::State::create_cursor) a
/// cursor in [`State::in_memory`](super::State::in_memory) and take
/// [`Cursor::saved`](super::Cursor::saved).
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct SavedCursor {
    /// The partition that it reads.
    pub partition: TopicIdPartition,
    /// Its name, which is unique on that partition within its cluster.
    pub name: String,
    /// Where reading resumes.
    pub position: Position,
    /// The epochs of the offsets below the position, as the reader saw them.
    pub history: EpochHistory,
    /// The offset at which it was created or last reset, or the lowest that it has been saved at
    /// since, if that is lower.
    pub origin: i64,
    /// Fixed from its creation until it is reset or removed.
    pub id: Uuid,
}

/// A cursor's record. Its key names the partition and the cursor.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct StoredCursor {
    pub(super) topic_id: Uuid,
    pub(super) id: Uuid,
    pub(super) owner: Uuid,
    pub(super) origin: i64,
    pub(super) position: Position,
    pub(super) epochs: EpochHistory,
    /// The group whose entry for the owner overrules the origin and the position.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) group: Option<Uuid>,
}

impl Written for StoredCursor {
    fn is_in_group(&self) -> bool {
        self.group.is_some()
    }
}

impl Value for StoredCursor {
    const REMEDY: &'static str = "reset the cursor to a position that is known to be safe, or \
                                  remove it (`segue cursor reset`, `segue cursor rm`)";
}

impl StoredCursor {
    /// A newly created or reset cursor.
    pub(super) fn new(topic_id: Uuid, position: Position, history: &EpochHistory) -> Result<Self> {
        Ok(Self {
            topic_id,
            id: Uuid::random(),
            owner: Uuid::random(),
            origin: position.offset,
            position,
            epochs: epochs_below(position, history)?,
            group: None,
        })
    }

    pub(super) fn at(self, entry: GroupEntry) -> Self {
        Self {
            origin: entry.origin,
            position: entry.position,
            group: None,
            ..self
        }
    }

    /// Refuses a cursor from an earlier topic of the same name, whose offsets mean nothing in this
    /// one.
    pub(super) fn check(self, partition: &TopicIdPartition, name: &str) -> Result<Self> {
        let saved = self.topic_id;
        let current = partition.topic_id();
        if saved == current {
            return Ok(self);
        }
        let problem = format!(
            "belongs to topic id {saved}, but the topic now has id {current}: it was deleted and \
             made again; reset or remove the cursor"
        );
        Err(conflict(partition, name, &problem))
    }

    pub(super) fn into_saved(self, partition: &TopicPartition, name: &str) -> SavedCursor {
        SavedCursor {
            partition: partition.clone().with_id(self.topic_id),
            name: name.to_owned(),
            position: self.position,
            history: self.epochs,
            origin: self.origin,
            id: self.id,
        }
    }
}

pub(super) fn epochs_below(position: Position, history: &EpochHistory) -> Result<EpochHistory> {
    if position.offset < 0 || position.epoch.is_some_and(i32::is_negative) {
        return Err(Error::invalid(format!(
            "a cursor cannot be at {position}: offsets and epochs are never negative"
        )));
    }
    Ok(history.slice(0..position.offset))
}

pub(super) fn conflict(partition: &TopicIdPartition, name: &str, problem: &str) -> Error {
    let message = format!("{partition}: the cursor {name} {problem}");
    Error::new(ErrorKind::Conflict, message)
}
