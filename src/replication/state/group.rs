//! Saves the positions of many busy cursors in one write.
//!
//! A *group* is a record with an entry for each of its cursors' owners. A cursor joins by writing its
//! entry, and then naming the group in its own record; from then on the entry has its position. It leaves
//! with any save to its own record.
//!
//! Fencing stays exact. Whoever takes a cursor first marks its owner's entry as fenced, by
//! compare-and-swap, and only then reads the position and replaces the cursor's record. The owner's next
//! write of the group loses that race, reads the mark, and refuses that cursor alone.
//!
//! Entries and groups are never removed: some stores accept a conditional write to a missing key, which
//! would let a fenced owner save.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep_until};

use super::key;
use super::record::{Records, Value};
use crate::format::{Position, Uuid};
use crate::task::TaskLock;
use crate::{Error, ErrorKind, Result};

/// Entries in a group. A full group has about 30 KB, all of which is read to read one of its
/// cursors.
const MEMBERS: usize = 250;

/// The least time between two writes of a group.
const INTERVAL: Duration = Duration::from_secs(1);

/// Cursors begin to join groups once they save more often than this in an interval, all together.
const BUSY: u32 = 16;

/// A group's record: the entries by owner.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct StoredGroup(BTreeMap<Uuid, GroupEntry>);

impl super::record::Written for StoredGroup {}

impl Value for StoredGroup {
    const REMEDY: &'static str = "reset its cursors to positions that are known to be safe, or remove \
                                  them (`segue cursor reset`, `segue cursor rm`)";
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct GroupEntry {
    /// A digest of the cursor's key, by which its owner is found if its own record is damaged.
    cursor: Uuid,
    pub(super) origin: i64,
    pub(super) position: Position,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) fenced: bool,
}

impl GroupEntry {
    pub(super) fn new(key: &str, origin: i64, position: Position) -> Self {
        Self {
            cursor: Uuid::from_name(key.as_bytes()),
            origin,
            position,
            fenced: false,
        }
    }
}

/// The groups of one cluster that one process writes or fences in.
#[derive(Default)]
pub(super) struct Groups {
    folder: String,
    /// When the current interval began, and the saves in it.
    rate: Mutex<Option<(Instant, u32)>>,
    /// The group that takes new members, and how many it has been given.
    open: Mutex<(Weak<Group>, usize)>,
    others: Mutex<HashMap<Uuid, Weak<Group>>>,
}

pub(super) struct Group {
    pub(super) id: Uuid,
    key: String,
    queue: Mutex<SaveQueue>,
    /// Group commit: the holder writes every queued change, including those of the callers waiting
    /// for it.
    written: TaskLock<Written>,
}

#[derive(Default)]
struct SaveQueue {
    /// By owner: its new entry, or `None` to fence it. Each stays until a write of it has succeeded.
    changes: HashMap<Uuid, (u64, Option<GroupEntry>)>,
    serial: u64,
}

#[derive(Default)]
struct Written {
    /// The record as it was last written, and its version.
    record: Option<(StoredGroup, String)>,
    at: Option<Instant>,
    /// The last change that was tried, and why that failed if it did.
    serial: u64,
    failure: Option<Error>,
}

impl Groups {
    pub(super) fn new(folder: String) -> Arc<Self> {
        Arc::new(Self {
            folder,
            ..Self::default()
        })
    }

    fn group(&self, id: Uuid) -> Arc<Group> {
        Arc::new(Group {
            id,
            key: key::group(&self.folder, id),
            queue: Mutex::default(),
            written: TaskLock::default(),
        })
    }

    /// Counts a save of a cursor that is in no group, and returns a group for it if such saves are
    /// frequent.
    pub(super) fn offer(&self) -> Option<Arc<Group>> {
        let mut rate = self.rate.lock();
        let now = Instant::now();
        let (began, saves) = rate
            .filter(|(began, _)| now - *began < INTERVAL)
            .unwrap_or((now, 0));
        *rate = Some((began, saves.saturating_add(1)));
        if saves < BUSY {
            return None;
        }
        let mut open = self.open.lock();
        let group = open
            .0
            .upgrade()
            .filter(|_| open.1 < MEMBERS)
            .unwrap_or_else(|| {
                open.1 = 0;
                self.group(Uuid::random())
            });
        *open = (Arc::downgrade(&group), open.1 + 1);
        Some(group)
    }

    /// Stops `owner` from saving in a group, and returns its last entry.
    pub(super) async fn fence(
        &self,
        records: &Records,
        id: Uuid,
        owner: Uuid,
    ) -> Result<GroupEntry> {
        let group = {
            let mut others = self.others.lock();
            others.retain(|_, group| group.strong_count() > 0);
            let group = others
                .get(&id)
                .and_then(Weak::upgrade)
                .unwrap_or_else(|| self.group(id));
            others.insert(id, Arc::downgrade(&group));
            group
        };
        group.change(records, owner, None).await
    }

    /// Fences every owner that the cursor at `key` has had in any group.
    pub(super) async fn fence_all(&self, records: &Records, key: &str) -> Result<()> {
        let cursor = Uuid::from_name(key.as_bytes());
        let listed = records.store.list(&self.folder).await?;
        for id in Vec::from_iter(
            listed
                .iter()
                .filter_map(|key| key::parse_group(&self.folder, key)),
        ) {
            let mut entries = match records
                .read::<StoredGroup>(&key::group(&self.folder, id))
                .await
            {
                // Its owners cannot write a corrupt group either, so they need no fencing.
                Err(error) if error.kind() == ErrorKind::Corrupt => continue,
                read => read?.unwrap_or_default().0,
            };
            entries.retain(|_, entry| entry.cursor == cursor && !entry.fenced);
            for owner in entries.into_keys() {
                self.fence(records, id, owner).await?;
            }
        }
        Ok(())
    }

    /// The entry of `owner` in a group.
    pub(super) async fn read(
        &self,
        records: &Records,
        id: Uuid,
        owner: Uuid,
    ) -> Result<GroupEntry> {
        let key = key::group(&self.folder, id);
        let stored = records.read::<StoredGroup>(&key).await?;
        stored.unwrap_or_default().entry(&key, owner)
    }
}

impl StoredGroup {
    fn entry(&self, key: &str, owner: Uuid) -> Result<GroupEntry> {
        self.0.get(&owner).copied().ok_or_else(|| lost(key))
    }

    fn with(mut self, changes: &HashMap<Uuid, (u64, Option<GroupEntry>)>) -> Self {
        for (owner, (_, change)) in changes {
            match (self.0.get_mut(owner), change) {
                (Some(entry), None) => entry.fenced = true,
                (Some(GroupEntry { fenced: true, .. }), _) | (None, None) => {}
                (_, Some(entry)) => drop(self.0.insert(*owner, *entry)),
            }
        }
        self
    }
}

fn lost(key: &str) -> Error {
    Error::corrupt(format!(
        "{key} is gone, or lacks a cursor; {}",
        StoredGroup::REMEDY
    ))
}

impl Group {
    /// Writes the entry of `owner`, or with `None` fences it. Returns the entry that the group then has.
    pub(super) async fn change(
        self: &Arc<Self>,
        records: &Records,
        owner: Uuid,
        entry: Option<GroupEntry>,
    ) -> Result<GroupEntry> {
        let serial = {
            let mut queue = self.queue.lock();
            queue.serial += 1;
            let serial = queue.serial;
            queue.changes.insert(owner, (serial, entry));
            serial
        };
        let group = self.clone();
        let records = records.clone();
        let commit = self.written.with(move |mut written| async move {
            if written.serial < serial {
                group
                    .write_queued(&records, &mut written, entry.is_some())
                    .await;
            }
            match (&written.failure, &written.record) {
                (None, Some((record, _))) => record.entry(&group.key, owner),
                (failure, _) => Err(failure.clone().unwrap_or_else(|| lost(&group.key))),
            }
        });
        commit.await
    }

    /// Leaves the outcome in `written`. A save waits for the interval, and a fence does not.
    async fn write_queued(&self, records: &Records, written: &mut Written, is_save: bool) {
        if let Some(last) = written.at.filter(|_| is_save) {
            sleep_until(last + INTERVAL).await;
        }
        let (changes, serial) = {
            let queue = self.queue.lock();
            (queue.changes.clone(), queue.serial)
        };
        written.at = Some(Instant::now());
        let outcome = self
            .write(records, written.record.as_ref(), &changes, is_save)
            .await;
        (written.serial, written.failure) = (serial, outcome.as_ref().err().cloned());
        if let Ok(record) = outcome {
            written.record = Some(record);
            self.queue
                .lock()
                .changes
                .retain(|_, (queued, _)| *queued > serial);
        }
    }

    async fn write(
        &self,
        records: &Records,
        last: Option<&(StoredGroup, String)>,
        changes: &HashMap<Uuid, (u64, Option<GroupEntry>)>,
        may_create: bool,
    ) -> Result<(StoredGroup, String)> {
        let key = &self.key;
        if let Some((record, version)) = last {
            let record = record.clone().with(changes);
            if let Some(version) = records.swap(key, &record, Some(version)).await? {
                return Ok((record, version));
            }
        }
        // A group that has disappeared is not recreated, because its fencing marks are lost.
        let may_create = may_create && last.is_none();
        let updated = records.update::<StoredGroup, _>(key, |found| {
            let found = found?.or_else(|| may_create.then(StoredGroup::default));
            Ok(found.map(|found| found.with(changes)))
        });
        updated.await?.ok_or_else(|| lost(&self.key))
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Group({})", self.id)
    }
}
