//! Cursors: how far a reader has come, kept by one owner at a time.
//!
//! Ownership is a random id in the record. Claiming, resetting or removing a cursor replaces it, so
//! the old owner's next compare-and-swap fails; no lease or clock is involved.
//!
//! Removal overwrites the record with an empty one, and does not delete it. Some stores (MinIO)
//! accept a conditional write to a missing key, which would let the old owner bring the cursor back.

use futures::future::BoxFuture;
use futures::{StreamExt, TryStreamExt, stream};

use super::State;
use super::owner::Cursor;
use super::record::{ATTEMPTS, Written, contended, decode, is_present};
use super::saved::{SavedCursor, StoredCursor, conflict};
use crate::Result;
use crate::format::{EpochHistory, Position, Uuid};
use crate::storage::{TopicIdPartition, TopicPartition};

/// Cursors read at once for a listing: enough to hide a store's latency, with few files open.
const CONCURRENT: usize = 32;

impl State {
    /// Reads a cursor without disturbing its owner.
    ///
    /// # Errors
    ///
    /// [`Corrupt`](crate::ErrorKind::Corrupt) if it is damaged, and
    /// [`Conflict`](crate::ErrorKind::Conflict) if it belongs to another topic id. Only a cursor
    /// that does not exist is `None`.
    pub async fn cursor(
        &self,
        partition: &TopicIdPartition,
        name: &str,
    ) -> Result<Option<SavedCursor>> {
        let key = self.key_of(partition, name).await?;
        let Some(stored) = self.read_cursor(&key).await? else {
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
            Ok(Some(StoredCursor {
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
    /// [`Conflict`](crate::ErrorKind::Conflict) if it exists. Of several who race, at most one
    /// succeeds.
    pub async fn create_cursor(
        &self,
        partition: &TopicIdPartition,
        name: &str,
        position: Position,
        history: &EpochHistory,
    ) -> Result<Cursor> {
        let created = self.own(partition, name, |found| match found {
            Some(stored) => stored.check(partition, name).map(|_| None),
            None => StoredCursor::new(partition.topic_id(), position, history).map(Some),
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
        let key = self.key_of(partition, name).await?;
        let reset = self.replace(&key, |found| {
            is_present(found)?;
            StoredCursor::new(partition.topic_id(), position, history).map(Some)
        });
        reset.await.map(drop)
    }

    /// Removes a cursor, even a damaged one, and says whether there was one.
    ///
    /// A small record stays in its place, so that its owner cannot bring it back.
    pub async fn remove_cursor(&self, partition: &TopicPartition, name: &str) -> Result<bool> {
        let key = self.scope.cursor(partition, name)?;
        let removed = self.replace(&key, |found| Ok(is_present(found)?.then_some(())));
        Ok(removed.await?.is_some())
    }

    /// This cluster's cursors, or those on one partition, in order of partition and name. Those of
    /// every topic id are included.
    ///
    /// # Errors
    ///
    /// [`Corrupt`](crate::ErrorKind::Corrupt), naming the cursor, if one is damaged.
    pub async fn cursors(&self, partition: Option<&TopicPartition>) -> Result<Vec<SavedCursor>> {
        let folder = self.scope.cursors(partition);
        let keys = self.records.store.list(&folder).await?;
        let reads = stream::iter(keys).map(|key| self.listed_cursor(key));
        let found: Vec<_> = reads.buffer_unordered(CONCURRENT).try_collect().await?;
        let mut cursors: Vec<SavedCursor> = found.into_iter().flatten().collect();
        cursors.sort_by(|a, b| (a.partition.name(), &a.name).cmp(&(b.partition.name(), &b.name)));
        Ok(cursors)
    }

    /// This cluster's cursor with the lowest offset on a partition.
    /// Cursors of another topic id do not count. Outside a namespace, those in every namespace do.
    ///
    /// # Errors
    ///
    /// [`Corrupt`](crate::ErrorKind::Corrupt) if any cursor on the partition is damaged, since that
    /// may be the slowest.
    pub async fn slowest_cursor(
        &self,
        partition: &TopicIdPartition,
    ) -> Result<Option<SavedCursor>> {
        let cursors = self.readers_of(partition).await?;
        Ok(cursors
            .into_iter()
            .min_by_key(|cursor| cursor.position.offset))
    }

    /// The cursors with this topic id. Outside a namespace, those in every namespace count too.
    pub(super) async fn readers_of(
        &self,
        partition: &TopicIdPartition,
    ) -> Result<Vec<SavedCursor>> {
        let name = partition.name();
        let mut cursors = self.cursors(Some(name)).await?;
        match self.scope.outer() {
            Some(outer) => cursors.extend(self.within(outer).cursors(Some(name)).await?),
            None => {
                for key in self.records.store.list(&self.scope.namespaces()).await? {
                    if let Some(cursor) = self.scope.parse_inner_cursor(&key, name) {
                        let stored = self.read_cursor(&key).await?;
                        cursors.extend(stored.map(|stored| stored.into_saved(name, cursor)));
                    }
                }
            }
        }
        // A log that began before its topic had an id is read under that id too.
        cursors.retain(|cursor| cursor.partition == *partition || !partition.has_topic_id());
        Ok(cursors)
    }

    /// `None` for a removed cursor, and for a stray file such as an editor's backup.
    async fn listed_cursor(&self, key: String) -> Result<Option<SavedCursor>> {
        let Some((partition, name)) = self.scope.parse_cursor(&key) else {
            return Ok(None);
        };
        let stored = self.read_cursor(&key).await?;
        Ok(stored.map(|stored| stored.into_saved(&partition, &name)))
    }

    /// Writes what `decide` makes of the cursor, if anything, and returns the owner that it names.
    async fn own(
        &self,
        partition: &TopicIdPartition,
        name: &str,
        decide: impl Fn(Option<StoredCursor>) -> Result<Option<StoredCursor>>,
    ) -> Result<Option<Cursor>> {
        let key = self.key_of(partition, name).await?;
        let written = self.replace(&key, move |found| decide(found?)).await?;
        Ok(written.map(|(stored, version)| {
            let owner = (stored.owner, version);
            Cursor::new(self, key, owner, stored.into_saved(partition.name(), name))
        }))
    }

    /// The cursor's key. In a namespace, a cursor with this topic id that exists only outside the
    /// namespace keeps its key there.
    async fn key_of(&self, partition: &TopicIdPartition, name: &str) -> Result<String> {
        let key = self.scope.cursor(partition.name(), name)?;
        let Some(outer) = self.scope.outer() else {
            return Ok(key);
        };
        if self.records.store.get(&key).await?.is_some() {
            return Ok(key);
        }
        let outer = outer.cursor(partition.name(), name)?;
        let found = self.records.read::<StoredCursor>(&outer).await?;
        let is_ours = found.is_some_and(|found| found.topic_id == partition.topic_id());
        Ok(if is_ours { outer } else { key })
    }

    fn read_cursor<'a>(&'a self, key: &'a str) -> BoxFuture<'a, Result<Option<StoredCursor>>> {
        Box::pin(async move {
            let Some(stored) = self.records.read::<StoredCursor>(key).await? else {
                return Ok(None);
            };
            Ok(Some(match stored.group {
                Some(id) => {
                    let entry = self.groups.read(&self.records, id, stored.owner).await?;
                    stored.at(entry)
                }
                None => stored,
            }))
        })
    }

    /// As `Records::update`. If `decide` wants to write, the owner is first fenced in its group, and
    /// `decide` is asked again with the position that it had reached.
    async fn replace<U: Written>(
        &self,
        key: &str,
        decide: impl Fn(Result<Option<StoredCursor>>) -> Result<Option<U>>,
    ) -> Result<Option<(U, String)>> {
        let records = &self.records;
        for _ in 0..ATTEMPTS {
            let found = records.store.get(key).await?;
            let old = found
                .as_ref()
                .map_or(Ok(None), |old| decode::<StoredCursor>(key, &old.bytes));
            let mut new = decide(old.clone())?;
            match old {
                _ if new.is_none() => {}
                Ok(Some(
                    old @ StoredCursor {
                        group: Some(id), ..
                    },
                )) => {
                    let entry = self.groups.fence(records, id, old.owner).await;
                    new = decide(entry.map(|entry| Some(old.at(entry))))?;
                }
                Err(_) => self.groups.fence_all(records, key).await?,
                Ok(_) => {}
            }
            let Some(new) = new else {
                return Ok(None);
            };
            let expected = found.as_ref().map(|old| old.version.as_str());
            if let Some(version) = records.swap(key, &new, expected).await? {
                return Ok(Some((new, version)));
            }
        }
        Err(contended(key))
    }
}
