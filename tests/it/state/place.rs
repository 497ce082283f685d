//! Empty stores of each kind, which can be opened many times.

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use object_store::local::LocalFileSystem;
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use parking_lot::Mutex;
use segue::replication::{State, StateStore, StateValue};
use segue::storage::StoreOptions;
use segue::{Error, ErrorKind, Result};
use tempfile::TempDir;

#[cfg(feature = "s3")]
use crate::support::servers::Scratch;

pub(super) enum Place {
    Shared(State),
    Folder(TempDir),
    Objects(Arc<dyn ObjectStore>),
    #[cfg(feature = "s3")]
    Cloud(Scratch),
}

impl Place {
    pub(super) fn memory() -> Self {
        Self::Shared(State::in_memory())
    }

    pub(super) fn host_store() -> Self {
        Self::Shared(State::new(Arc::new(HostStore::default())))
    }

    pub(super) fn folder() -> Self {
        Self::Folder(TempDir::new().unwrap())
    }

    pub(super) fn objects() -> Self {
        Self::Objects(Arc::new(InMemory::new()))
    }

    #[cfg(feature = "s3")]
    pub(super) fn localstack() -> Self {
        Self::Cloud(Scratch::localstack())
    }

    #[cfg(feature = "s3")]
    pub(super) fn minio() -> Self {
        Self::Cloud(Scratch::minio())
    }

    #[cfg(all(feature = "s3", feature = "azure"))]
    pub(super) fn azurite() -> Self {
        Self::Cloud(Scratch::azurite())
    }

    #[cfg(all(feature = "s3", feature = "gcs"))]
    pub(super) fn google_model() -> Self {
        Self::Cloud(Scratch::google_model())
    }

    /// The state as a process that has just started finds it.
    pub(super) async fn open(&self) -> State {
        let options = StoreOptions::default();
        let opened = match self {
            Self::Shared(state) => Ok(state.clone()),
            Self::Folder(folder) => State::open(folder.path().to_str().unwrap(), &options).await,
            Self::Objects(store) => State::from_store(Arc::clone(store), &options),
            #[cfg(feature = "s3")]
            Self::Cloud(scratch) => State::open(&scratch.url(), &scratch.aim(options)).await,
        };
        opened.unwrap()
    }

    /// The stored objects themselves.
    pub(super) fn raw(&self) -> Arc<dyn ObjectStore> {
        match self {
            Self::Shared(_) => panic!("this place has no objects"),
            Self::Folder(folder) => Arc::new(LocalFileSystem::new_with_prefix(folder).unwrap()),
            Self::Objects(store) => Arc::clone(store),
            #[cfg(feature = "s3")]
            Self::Cloud(scratch) => scratch.objects(),
        }
    }

    pub(super) async fn read(&self, key: &str) -> String {
        let object = self.raw().get(&Path::from(key)).await.unwrap();
        String::from_utf8(object.bytes().await.unwrap().to_vec()).unwrap()
    }

    pub(super) async fn write(&self, key: &str, text: &str) {
        let path = Path::from(key);
        let payload = text.to_owned().into();
        self.raw().put(&path, payload).await.unwrap();
    }
}

/// A store as a broker might write one, with a counter for versions and no `Debug`.
#[derive(Default)]
struct HostStore(Mutex<(u64, HashMap<String, StateValue>)>);

#[async_trait]
impl StateStore for HostStore {
    async fn get(&self, key: &str) -> Result<Option<StateValue>> {
        Ok(self.0.lock().1.get(key).cloned())
    }

    async fn put(&self, key: &str, bytes: Bytes, expected: Option<&str>) -> Result<String> {
        // Lets racing writers all read before any of them writes.
        tokio::task::yield_now().await;
        let mut guard = self.0.lock();
        let (writes, values) = &mut *guard;
        if values.get(key).map(|value| value.version.as_str()) != expected {
            return Err(Error::new(ErrorKind::Conflict, "another version"));
        }
        *writes += 1;
        values.insert(key.to_owned(), StateValue::new(bytes, writes.to_string()));
        Ok(writes.to_string())
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.0.lock().1.remove(key);
        Ok(())
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let start = format!("{folder}/");
        let guard = self.0.lock();
        let keys = guard.1.keys().filter(|key| key.starts_with(&start));
        Ok(keys.cloned().collect())
    }
}
