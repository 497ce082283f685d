//! Versioned bytes by key: all that cursors and policies need of a store.

mod folder;
mod memory;
mod objects;

use async_trait::async_trait;
use bytes::Bytes;

use crate::format::Uuid;
use crate::{Error, ErrorKind, Result};

pub(super) use self::folder::FolderStore;
pub(super) use self::memory::MemoryStore;
pub(super) use self::objects::ObjectsStore;

/// A place for a [`State`](super::State), such as a broker's own metadata service.
///
/// A key is under 1,000 bytes. Its parts are joined by `/`; each is 1 to 255 of `a-z`, `A-Z`, `0-9`,
/// `.`, `_` and `-`, and is not `.` or `..`. A value is a line of JSON, usually of a few hundred
/// bytes and never over [`STATE_RECORD_BYTES`](crate::limits::STATE_RECORD_BYTES).
///
/// Each call on a key must be atomic and see every write that ended before it began. A write must
/// be durable when it returns. One that fails or is dropped may or may not take effect.
#[async_trait]
pub trait StateStore: Send + Sync {
    /// The value at `key`. `None` means that there is none, never that the store cannot tell.
    async fn get(&self, key: &str) -> Result<Option<StateValue>>;

    /// Writes `bytes` if the version at `key` is `expected`, or if none is expected and the key is
    /// absent. Returns the new version.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) if the condition does not hold, and for nothing else. An
    /// implementation that retries must not report its own earlier success as one.
    async fn put(&self, key: &str, bytes: Bytes, expected: Option<&str>) -> Result<String>;

    /// Deletes the value at `key`. If there is none, that is no error.
    async fn delete(&self, key: &str) -> Result<()>;

    /// Every key that starts with `folder` and a `/`, whole and in any order.
    async fn list(&self, folder: &str) -> Result<Vec<String>>;
}

/// What a [`StateStore`] holds at a key.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StateValue {
    /// The bytes, exactly as they were written.
    pub bytes: Bytes,
    /// Tells this value from every other that the key has had. No two writes have the same bytes,
    /// so a hash of them will do, as will a counter.
    pub version: String,
}

impl StateValue {
    /// Makes a value, for implementations of [`StateStore`].
    pub fn new(bytes: Bytes, version: String) -> Self {
        Self { bytes, version }
    }

    /// A value whose version is the hash of its bytes.
    fn hashed(bytes: Bytes) -> Self {
        let version = Uuid::from_name(&bytes).to_string();
        Self { bytes, version }
    }
}

/// The condition of [`StateStore::put`].
fn require_version(key: &str, found: Option<&StateValue>, expected: Option<&str>) -> Result<()> {
    if found.map(|value| value.version.as_str()) == expected {
        Ok(())
    } else {
        Err(changed(key))
    }
}

fn changed(key: &str) -> Error {
    let message = format!("{key} was changed by another writer");
    Error::new(ErrorKind::Conflict, message)
}
