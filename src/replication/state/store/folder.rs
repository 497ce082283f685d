//! State in a folder: one file per key, replaced by renaming.
//!
//! A writer locks the key's directory, compares, writes a temporary file, syncs it, renames it and
//! syncs the directory. A reader needs no lock, and a crash or a full disk leaves the old value
//! whole. The lock is the operating system's, so it ends with its process. Its file is never
//! deleted: two writers could otherwise lock two files of one name.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;

use super::{StateStore, StateValue, changed, require_version};
use crate::disk::{self, Locked, sync_dir};
use crate::storage::StoreOptions;
use crate::storage::location::Location;
use crate::task::blocking;
use crate::{Error, ErrorKind, Result, limits};

/// No key holds a `+`, so none can have this name.
const LOCK: &str = "+lock";

/// Only the lock's holder writes it, so one name is enough, and crashes cannot pile up temporary
/// files.
const TEMP_FILE: &str = "+draft";

#[derive(Debug)]
pub(crate) struct FolderStore(Arc<BlockingFolder>);

/// The same store with calls that block.
#[derive(Debug)]
struct BlockingFolder {
    root: PathBuf,
    prefix: String,
}

impl FolderStore {
    pub(crate) async fn open(folder: &Path, options: &StoreOptions) -> Result<Self> {
        let root = std::path::absolute(folder).map_err(|error| Error::io("open", folder, error))?;
        let path = root.clone();
        let missing = blocking(move || Ok(path.ancestors().take_while(|p| !p.exists()).count()));
        let missing = missing.await?;

        // Connecting checks or makes the folder, and checks the prefix, just as for segments.
        let client = Location::Folder(folder.to_owned()).connect(options).await?;
        let prefix = client.prefix().to_owned();
        blocking(move || {
            let parents = root.ancestors().skip(1);
            parents.take(missing).try_for_each(sync_dir)?;
            Ok(Self(Arc::new(BlockingFolder { root, prefix })))
        })
        .await
    }

    async fn run<T: Send + 'static>(
        &self,
        key: &str,
        work: impl FnOnce(&BlockingFolder, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let folder = Arc::clone(&self.0);
        let key = key.to_owned();
        blocking(move || work(&folder, &key)).await
    }
}

#[async_trait]
impl StateStore for FolderStore {
    async fn get(&self, key: &str) -> Result<Option<StateValue>> {
        self.run(key, BlockingFolder::get).await
    }

    async fn put(&self, key: &str, bytes: Bytes, expected: Option<&str>) -> Result<String> {
        let expected = expected.map(str::to_owned);
        self.run(key, move |folder, key| {
            folder.put(key, bytes, expected.as_deref())
        })
        .await
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.run(key, BlockingFolder::delete).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        self.run(folder, BlockingFolder::list).await
    }
}

impl BlockingFolder {
    fn get(&self, key: &str) -> Result<Option<StateValue>> {
        let path = self.path(key);
        let Some(file) = self.optional("open", &path, File::open(&path))? else {
            return Ok(None);
        };
        let failed = |error| Error::io("read", &path, error);
        let size = file.metadata().map_err(failed)?.len();
        limits::check(
            &path.display().to_string(),
            size,
            limits::STATE_RECORD_BYTES,
        )?;
        let mut bytes = Vec::new();
        file.take(size).read_to_end(&mut bytes).map_err(failed)?;
        Ok(Some(StateValue::hashed(bytes.into())))
    }

    fn put(&self, key: &str, bytes: Bytes, expected: Option<&str>) -> Result<String> {
        let path = self.path(key);
        let directory = path.parent().unwrap_or(&self.root);
        if expected.is_none() {
            self.make_directory(directory)?;
        }
        let _lock = self.lock(directory)?.ok_or_else(|| changed(key))?;
        require_version(key, self.get(key)?.as_ref(), expected)?;

        disk::replace(&path, &directory.join(TEMP_FILE), &bytes)?;
        Ok(StateValue::hashed(bytes).version)
    }

    fn delete(&self, key: &str) -> Result<()> {
        let path = self.path(key);
        let directory = path.parent().unwrap_or(&self.root);
        let Some(_lock) = self.lock(directory)? else {
            return Ok(());
        };
        self.optional("delete", &path, fs::remove_file(&path))?;
        sync_dir(directory)
    }

    fn list(&self, folder: &str) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        let mut pending = vec![folder.to_owned()];
        while let Some(folder) = pending.pop() {
            let path = self.path(&folder);
            let failed = |error| Error::io("list", &path, error);
            let entries = self.optional("list", &path, fs::read_dir(&path))?;
            for entry in entries.into_iter().flatten() {
                let entry = entry.map_err(failed)?;
                let name = entry.file_name();
                let Some(name) = name
                    .to_str()
                    .filter(|name| ![LOCK, TEMP_FILE].contains(name))
                else {
                    continue;
                };
                // Links are followed, as they are by a read.
                let found = self.optional("list", &path, fs::metadata(entry.path()))?;
                if found.is_some_and(|found| found.is_dir()) {
                    pending.push(format!("{folder}/{name}"))
                } else {
                    keys.push(format!("{folder}/{name}"))
                }
            }
        }
        Ok(keys)
    }

    fn path(&self, key: &str) -> PathBuf {
        self.root.join(format!("{}{key}", self.prefix))
    }

    /// Syncs every level, since whoever made one may have crashed before it did. That comes before
    /// a key's first write, so a file that can be seen has durable parents.
    fn make_directory(&self, directory: &Path) -> Result<()> {
        self.require_root()?;
        fs::create_dir_all(directory).map_err(|error| Error::io("create", directory, error))?;
        let parents = directory.ancestors().skip(1);
        parents
            .take_while(|parent| parent.starts_with(&self.root))
            .try_for_each(sync_dir)
    }

    /// Waits for the directory's lock, which is held until it is dropped. `None` if there is
    /// no such directory.
    fn lock(&self, directory: &Path) -> Result<Option<Locked>> {
        let path = directory.join(LOCK);
        let file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path);
        let locked = file.and_then(|file| file.lock().map(|()| Locked(file)));
        self.optional("lock", &path, locked)
    }

    /// Turns "not found" into `None`, unless the whole store is gone: that says nothing of a key.
    fn optional<T>(&self, action: &str, path: &Path, outcome: io::Result<T>) -> Result<Option<T>> {
        match outcome {
            Ok(value) => Ok(Some(value)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                self.require_root().map(|()| None)
            }
            Err(error) => Err(Error::io(action, path, error)),
        }
    }

    fn require_root(&self) -> Result<()> {
        if self.root.is_dir() {
            return Ok(());
        }
        let message = format!("the folder {} no longer exists", self.root.display());
        Err(Error::new(ErrorKind::StoreNotFound, message))
    }
}
