//! Cursors: how far a reader has come, kept by one owner at a time.
//!
//! Ownership is a random id in the record. Claiming, resetting or removing a cursor replaces it, so
//! the old owner's next compare-and-swap fails; no lease or clock is involved. A refused owner looks
//! before it gives up, since what is in its way may be a save of its own that it never saw end.
//!
//! Removal overwrites the record with an empty one, and does not delete it. Some stores (MinIO)
//! accept a conditional write to a missing key, which would let the old owner bring the cursor back.

use futures::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};

use super::record::{Records, Value, is_present};
use super::{State, key};
use crate::format::{EpochHistory, Position, Uuid};
use crate::storage::{TopicIdPartition, TopicPartition};
use crate::{Error, ErrorKind, Result};

/// Cursors read at once for a listing: enough to hide a store's latency, with few files open.
const CONCURRENT: usize = 32;

/// A cursor as it was last saved.
///
/// Only a [`State`] makes one. For a test, [create](State::create_cursor) a cursor in
/// [`State::in_memory`] and take [`Cursor::saved`].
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

/// The right to move a cursor, until someone else claims, resets or removes it.
///
/// Dropping it leaves the cursor as it was last saved.
#[derive(Debug)]
pub struct Cursor {
    records: Records,
    key: String,
    owner: Uuid,
    /// Of the last write that is known to have succeeded. A later one may have too.
    version: String,
    saved: SavedCursor,
}

/// A cursor's record. Its key names the partition and the cursor.
#[derive(Serialize, Deserialize)]
pub(super) struct Stored {
    topic_id: Uuid,
    id: Uuid,
    owner: Uuid,
    origin: i64,
    position: Position,
    epochs: EpochHistory,
}

impl Value for Stored {
    const REMEDY: &'static str = "reset the cursor to a position that is known to be safe, or \
                                  remove it (`segue cursor reset`, `segue cursor rm`)";
}

impl Stored {
    /// A cursor at the start of its life.
    fn new(topic_id: Uuid, position: Position, history: &EpochHistory) -> Result<Self> {
        Ok(Self {
            topic_id,
            id: Uuid::random(),
            owner: Uuid::random(),
            origin: position.offset,
            position,
            epochs: epochs_below(position, history)?,
        })
    }

    /// Refuses a cursor from another life of the topic, whose offsets mean nothing in this one.
    fn check(self, partition: &TopicIdPartition, name: &str) -> Result<Self> {
        let (saved, current) = (self.topic_id, partition.topic_id());
        if saved == current {
            return Ok(self);
        }
        let problem = format!(
            "belongs to topic id {saved}, but the topic now has id {current}: it was deleted and \
             made again; reset or remove the cursor"
        );
        Err(conflict(partition, name, &problem))
    }

    fn into_saved(self, partition: &TopicPartition, name: &str) -> SavedCursor {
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

impl State {
    /// Looks at a cursor without disturbing its owner.
    ///
    /// # Errors
    ///
    /// [`Corrupt`](ErrorKind::Corrupt) if it is damaged, and [`Conflict`](ErrorKind::Conflict) if
    /// it belongs to another topic id. Only a cursor that does not exist is `None`.
    pub async fn cursor(
        &self,
        partition: &TopicIdPartition,
        name: &str,
    ) -> Result<Option<SavedCursor>> {
        let key = key::cursor(&self.cluster, partition.name(), name)?;
        let Some(stored) = self.records.read::<Stored>(&key).await? else {
            return Ok(None);
        };
        let stored = stored.check(partition, name)?;
        Ok(Some(stored.into_saved(partition.name(), name)))
    }

    /// Becomes the owner of a cursor, if it exists. An earlier owner can save no more.
    ///
    /// # Errors
    ///
    /// Those of [`cursor`](Self::cursor), which leave the earlier owner in place.
    pub async fn claim_cursor(
        &self,
        partition: &TopicIdPartition,
        name: &str,
    ) -> Result<Option<Cursor>> {
        self.own(partition, name, |found| {
            let Some(stored) = found else {
                return Ok(None);
            };
            Ok(Some(Stored {
                owner: Uuid::random(),
                ..stored.check(partition, name)?
            }))
        })
        .await
    }

    /// Saves a new cursor at `position`, and becomes its owner. It is named by the rules for a topic.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) if it exists. Of several who race, at most one succeeds.
    pub async fn create_cursor(
        &self,
        partition: &TopicIdPartition,
        name: &str,
        position: Position,
        history: &EpochHistory,
    ) -> Result<Cursor> {
        let created = self.own(partition, name, |found| match found {
            Some(stored) => stored.check(partition, name).map(|_| None),
            None => Stored::new(partition.topic_id(), position, history).map(Some),
        });
        let problem = "already exists; claim it, or choose another name";
        created
            .await?
            .ok_or_else(|| conflict(partition, name, problem))
    }

    /// Starts a cursor afresh at `position`, with a new id and no owner.
    ///
    /// It works whether the cursor is sound, damaged, of another topic id or absent.
    pub async fn reset_cursor(
        &self,
        partition: &TopicIdPartition,
        name: &str,
        position: Position,
        history: &EpochHistory,
    ) -> Result<()> {
        let key = key::cursor(&self.cluster, partition.name(), name)?;
        let reset = self.records.update::<Stored, _>(&key, |found| {
            is_present(found)?;
            Stored::new(partition.topic_id(), position, history).map(Some)
        });
        reset.await.map(drop)
    }

    /// Removes a cursor, even a damaged one, and says whether there was one.
    ///
    /// A small record stays in its place, so that its owner cannot bring it back.
    pub async fn remove_cursor(&self, partition: &TopicPartition, name: &str) -> Result<bool> {
        let key = key::cursor(&self.cluster, partition, name)?;
        let removed = self
            .records
            .update::<Stored, ()>(&key, |found| Ok(is_present(found)?.then_some(())));
        Ok(removed.await?.is_some())
    }

    /// This cluster's cursors, or those on one partition, in order of partition and name. Those of
    /// every topic id are included.
    ///
    /// # Errors
    ///
    /// [`Corrupt`](ErrorKind::Corrupt), naming the cursor, if one is damaged.
    pub async fn cursors(&self, partition: Option<&TopicPartition>) -> Result<Vec<SavedCursor>> {
        let folder = key::cursors(&self.cluster, partition);
        let keys = self.records.store.list(&folder).await?;
        let reads = stream::iter(keys).map(|key| self.listed_cursor(key));
        let found: Vec<_> = reads.buffer_unordered(CONCURRENT).try_collect().await?;
        let mut cursors: Vec<SavedCursor> = found.into_iter().flatten().collect();
        cursors.sort_by(|a, b| (a.partition.name(), &a.name).cmp(&(b.partition.name(), &b.name)));
        Ok(cursors)
    }

    /// This cluster's cursor with the lowest offset on a partition: retention should not pass it.
    /// Cursors of another topic id do not count.
    ///
    /// # Errors
    ///
    /// [`Corrupt`](ErrorKind::Corrupt) if any cursor on the partition is damaged, since that may be
    /// the slowest.
    pub async fn slowest_cursor(
        &self,
        partition: &TopicIdPartition,
    ) -> Result<Option<SavedCursor>> {
        let cursors = self.cursors(Some(partition.name())).await?.into_iter();
        let current = cursors.filter(|cursor| cursor.partition == *partition);
        Ok(current.min_by_key(|cursor| cursor.position.offset))
    }

    /// `None` for a removed cursor, and for a stray file such as an editor's backup.
    async fn listed_cursor(&self, key: String) -> Result<Option<SavedCursor>> {
        let Some((partition, name)) = key::parse_cursor(&self.cluster, &key) else {
            return Ok(None);
        };
        let stored = self.records.read::<Stored>(&key).await?;
        Ok(stored.map(|stored| stored.into_saved(&partition, &name)))
    }

    /// Writes what `decide` makes of the cursor, if anything, and returns the owner that it names.
    async fn own(
        &self,
        partition: &TopicIdPartition,
        name: &str,
        decide: impl Fn(Option<Stored>) -> Result<Option<Stored>>,
    ) -> Result<Option<Cursor>> {
        let key = key::cursor(&self.cluster, partition.name(), name)?;
        let written = self
            .records
            .update::<Stored, Stored>(&key, move |found| decide(found?))
            .await?;
        Ok(written.map(|(stored, version)| Cursor {
            records: self.records.clone(),
            key,
            owner: stored.owner,
            version,
            saved: stored.into_saved(partition.name(), name),
        }))
    }
}

impl Cursor {
    /// The cursor as of its claim, or of the last [`save`](Self::save) that returned `Ok`.
    pub fn saved(&self) -> &SavedCursor {
        &self.saved
    }

    /// Durably moves the cursor to `position`, forward or back, and keeps the part of `history`
    /// that is below it.
    ///
    /// A save that fails or is dropped may still take effect, but never after a later one. Either
    /// way the cursor can be saved again.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict), now and from then on, once the cursor has been claimed,
    /// reset or removed.
    pub async fn save(&mut self, position: Position, history: &EpochHistory) -> Result<()> {
        let stored = Stored {
            topic_id: self.saved.partition.topic_id(),
            id: self.saved.id,
            owner: self.owner,
            origin: self.saved.origin.min(position.offset),
            position,
            epochs: epochs_below(position, history)?,
        };
        let expected = Some(self.version.as_str());
        let swapped = self.records.swap(&self.key, &stored, expected).await?;
        self.version = match swapped {
            Some(version) => version,
            None => self.save_if_owner(&stored).await?,
        };
        (self.saved.position, self.saved.origin) = (position, stored.origin);
        self.saved.history = stored.epochs;
        Ok(())
    }

    async fn save_if_owner(&self, stored: &Stored) -> Result<String> {
        let written = self.records.update::<Stored, _>(&self.key, |found| {
            let ours = found?.is_some_and(|found| found.owner == self.owner);
            Ok(ours.then_some(stored))
        });
        let problem = "was claimed, reset or removed by someone else; this owner must stop";
        match written.await? {
            Some((_, version)) => Ok(version),
            None => Err(conflict(&self.saved.partition, &self.saved.name, problem)),
        }
    }
}

fn epochs_below(position: Position, history: &EpochHistory) -> Result<EpochHistory> {
    if position.offset < 0 || position.epoch.is_some_and(i32::is_negative) {
        return Err(Error::invalid(format!(
            "a cursor cannot be at {position}: offsets and epochs are never negative"
        )));
    }
    Ok(history.slice(0..position.offset))
}

fn conflict(partition: &TopicIdPartition, name: &str, problem: &str) -> Error {
    let message = format!("{partition}: the cursor {name} {problem}");
    Error::new(ErrorKind::Conflict, message)
}
