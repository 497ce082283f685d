//! Moves a cursor: in its own record or, when many are busy, in a [`group`](super::group)'s.

use std::sync::Arc;

use super::State;
use super::group::{Group, GroupEntry};
use super::saved::{SavedCursor, StoredCursor, conflict, epochs_below};
use crate::format::{EpochHistory, Position, Uuid};
use crate::{Error, ErrorKind, Result};

/// The right to move a cursor, until someone else claims, resets or removes it.
///
/// Dropping it leaves the cursor as it was last saved.
#[derive(Debug)]
pub struct Cursor {
    state: State,
    key: String,
    owner: Uuid,
    /// The version of the last write that is known to have succeeded. A later one may have too.
    version: String,
    saved: SavedCursor,
    /// The group in which it has an entry, whether or not its record names that group now.
    group: Option<Arc<Group>>,
    record_state: RecordState,
}

/// What the cursor's own record says.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum RecordState {
    Alone,
    InGroup,
    /// A write of it has failed or been dropped, and may yet take effect.
    Unknown,
    Fenced,
}

impl Cursor {
    pub(super) fn new(
        state: &State,
        key: String,
        (owner, version): (Uuid, String),
        saved: SavedCursor,
    ) -> Self {
        Self {
            state: state.clone(),
            key,
            owner,
            version,
            saved,
            group: None,
            record_state: RecordState::Alone,
        }
    }

    /// The cursor as of its claim, or of the last save that returned `Ok`.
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
        let stored = self.record(position, history)?;
        self.write(stored).await
    }

    /// As [`save`](Self::save), with the same promises. But if many cursors of this [`State`] are busy,
    /// it waits up to a second and shares one write with hundreds of them.
    #[doc(hidden)]
    pub async fn save_together(
        &mut self,
        position: Position,
        history: &EpochHistory,
    ) -> Result<()> {
        let mut stored = self.record(position, history)?;
        // An entry has no epochs, so it is valid only if the cursor's own record is known to have
        // the current ones.
        if stored.epochs != self.saved.history
            || !matches!(self.record_state, RecordState::Alone | RecordState::InGroup)
        {
            return self.write(stored).await;
        }
        let Some(group) = self.group.clone().or_else(|| self.state.groups.offer()) else {
            return self.write(stored).await;
        };
        self.group = Some(group.clone());
        let entry = GroupEntry::new(&self.key, stored.origin, position);
        match group
            .change(&self.state.records, self.owner, Some(entry))
            .await
        {
            Ok(entry) if entry.fenced => {
                self.record_state = RecordState::Fenced;
                Err(self.fenced())
            }
            Ok(_) if self.record_state == RecordState::InGroup => {
                (self.saved.position, self.saved.origin) = (position, stored.origin);
                Ok(())
            }
            Ok(_) => {
                stored.group = Some(group.id);
                self.write(stored).await
            }
            // The group is damaged, so the cursor's own record must say who owns it.
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                self.group = None;
                self.write(stored).await
            }
            Err(error) => Err(error),
        }
    }

    pub(in crate::replication) fn is_in_group(&self) -> bool {
        self.record_state == RecordState::InGroup
    }

    /// Fails as a save would if this is no longer the owner, and writes nothing.
    pub(in crate::replication) async fn check_owner(&self) -> Result<()> {
        let records = &self.state.records;
        let found = records.read::<StoredCursor>(&self.key).await?;
        let found = found
            .filter(|found| found.owner == self.owner)
            .ok_or_else(|| self.fenced())?;
        match found.group {
            Some(id)
                if self
                    .state
                    .groups
                    .read(records, id, self.owner)
                    .await?
                    .fenced =>
            {
                Err(self.fenced())
            }
            _ => Ok(()),
        }
    }

    fn record(&self, position: Position, history: &EpochHistory) -> Result<StoredCursor> {
        Ok(StoredCursor {
            topic_id: self.saved.partition.topic_id(),
            id: self.saved.id,
            owner: self.owner,
            origin: self.saved.origin.min(position.offset),
            position,
            epochs: epochs_below(position, history)?,
            group: None,
        })
    }

    async fn write(&mut self, stored: StoredCursor) -> Result<()> {
        if self.record_state == RecordState::Fenced {
            return Err(self.fenced());
        }
        self.record_state = RecordState::Unknown;
        let records = &self.state.records;
        let version = match records
            .swap(&self.key, &stored, Some(&self.version))
            .await?
        {
            Some(version) => Some(version),
            // The conflicting write may be one of this owner's saves whose outcome it never saw.
            None => {
                let written = records.update::<StoredCursor, _>(&self.key, |found| {
                    let ours = found?.is_some_and(|found| found.owner == self.owner);
                    Ok(ours.then(|| stored.clone()))
                });
                written.await?.map(|(_, version)| version)
            }
        };
        self.version = version.ok_or_else(|| self.fenced())?;
        self.record_state = stored
            .group
            .map_or(RecordState::Alone, |_| RecordState::InGroup);
        (self.saved.position, self.saved.origin) = (stored.position, stored.origin);
        self.saved.history = stored.epochs;
        Ok(())
    }

    fn fenced(&self) -> Error {
        let problem = "was claimed, reset or removed by someone else; this owner must stop";
        conflict(&self.saved.partition, &self.saved.name, problem)
    }
}
