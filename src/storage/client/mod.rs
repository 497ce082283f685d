//! Objects by key, with retries. Every request to a store goes through here.
//!
//! object_store's own retry loop hides throttling and has no deadline, so [`s3`](super::s3) turns
//! it off, and the policy in [`retry`] serves every backend.

mod classify;
mod download;
mod parts;
mod retry;
mod upload;

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use object_store::local::LocalFileSystem;
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{ObjectStore, PutMode, PutResult};

use self::classify::classify;
use self::retry::{Operation, Retry};
use self::upload::Uploads;
use super::StoreOptions;
use crate::{Error, ErrorKind, Result};

/// An object store, and where in it our keys are.
#[derive(Debug)]
pub(crate) struct Backend {
    store: Arc<dyn ObjectStore>,
    /// The same store, if single parts of an upload can be retried on it.
    pub(super) parts: Option<Arc<dyn PartStore>>,
    /// The same store, if it is a folder.
    pub(super) folder: Option<Arc<LocalFileSystem>>,
    /// Whether it lists keys in order, which is what lets a listing stop early or resume.
    pub(super) ordered: bool,
    /// For messages.
    name: String,
    pub(super) prefix: String,
}

pub(super) trait PartStore: MultipartStore + std::fmt::Debug {}
impl<T: MultipartStore + std::fmt::Debug> PartStore for T {}

impl Backend {
    pub(crate) fn new(store: Arc<dyn ObjectStore>, name: String) -> Self {
        Self {
            store,
            parts: None,
            folder: None,
            ordered: false,
            name,
            prefix: String::new(),
        }
    }
}

/// A handle on a store. Keys are relative to its prefix.
#[derive(Debug, Clone)]
pub(crate) struct Client(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    backend: Backend,
    retry: Retry,
    uploads: Uploads,
}

/// What a [`Bucket`](super::Bucket) has asked of its store so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BucketStats {
    /// Requests, with retries and hedges. A listing counts once, whatever its pages.
    pub requests: u64,
    /// Requests that failed in a way that a retry may mend.
    pub failed_requests: u64,
    /// Bytes of data, indexes and manifests received.
    pub bytes_downloaded: u64,
    /// Bytes of data, indexes and manifests stored.
    pub bytes_uploaded: u64,
}

/// An entry of a listing.
#[derive(Debug)]
pub(crate) struct Listed {
    pub(crate) key: String,
    pub(crate) size: u64,
}

impl Client {
    pub(crate) fn new(mut backend: Backend, options: &StoreOptions) -> Result<Self> {
        if options.deadline.is_zero() {
            return Err(Error::invalid("the deadline must be longer than zero"));
        }
        backend.prefix.push_str(&options.key_prefix);
        let client = Self(Arc::new(Inner {
            backend,
            retry: Retry::new(options.deadline),
            uploads: Uploads::new(options.upload_rate),
        }));
        client
            .path("key")
            .map_err(|error| error.context("the key prefix"))?;
        Ok(client)
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.backend.name
    }

    pub(crate) fn prefix(&self) -> &str {
        &self.0.backend.prefix
    }

    pub(crate) fn throttling(&self) -> f64 {
        self.0.retry.throttling()
    }

    pub(crate) fn stats(&self) -> BucketStats {
        let counts = &self.0.retry.counts;
        BucketStats {
            requests: counts.requests.load(Ordering::Relaxed),
            failed_requests: counts.failures.load(Ordering::Relaxed),
            bytes_downloaded: counts.downloaded.load(Ordering::Relaxed),
            bytes_uploaded: counts.uploaded.load(Ordering::Relaxed),
        }
    }

    pub(crate) fn path(&self, key: &str) -> Result<Path> {
        exact_path(&format!("{}{key}", self.prefix()))
    }

    fn store(&self) -> &Arc<dyn ObjectStore> {
        &self.0.backend.store
    }

    /// Says which object of which store an error is about.
    fn blame(&self, path: &Path, error: Error) -> Error {
        match (error.kind(), path.as_ref()) {
            (ErrorKind::StoreNotFound | ErrorKind::Unreachable, _) | (_, "") => {
                error.context(self.name())
            }
            _ => error.context(format_args!("{}/{path}", self.name())),
        }
    }

    /// Runs one request, again and again while that may help. `allowance` is time for its body.
    async fn request<T, F>(
        &self,
        operation: Operation,
        path: &Path,
        allowance: Duration,
        mut send: impl FnMut() -> F,
    ) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let mut attempts = self.0.retry.begin(allowance);
        loop {
            match attempts.send(operation, send()).await {
                Ok(answer) => return Ok(answer),
                Err(error) => attempts.back_off(self.blame(path, error)).await?,
            }
        }
    }

    /// Writes a small object. After a retry, a conditional write may be refused because of itself.
    pub(crate) async fn put(&self, path: &Path, bytes: Bytes, mode: PutMode) -> Result<PutResult> {
        let size = bytes.len() as u64;
        let allowance = self.0.uploads.admit(size).await;
        let send = || {
            self.store()
                .put_opts(path, bytes.clone().into(), mode.clone().into())
        };
        let result = self.request(Operation::Put, path, allowance, send).await?;
        self.0.retry.moved_up(size);
        self.remove_staged(path).await;
        Ok(result)
    }

    /// Removes what killed writers of `path` left in a folder. object_store stages a write in
    /// `path#1`, or the next free number, and no listing shows those.
    async fn remove_staged(&self, path: &Path) {
        let folder = self.0.backend.folder.as_ref();
        let Some(file) = folder.and_then(|folder| folder.path_to_filesystem(path).ok()) else {
            return;
        };
        for number in 1_u32.. {
            let mut staged = file.clone().into_os_string();
            staged.push(format!("#{number}"));
            if tokio::fs::remove_file(staged).await.is_err() {
                break;
            }
        }
    }

    /// Deletes a few objects. Those that do not exist are no error.
    pub(crate) async fn delete(&self, paths: &[Path]) -> Result<()> {
        let Some(first) = paths.first() else {
            return Ok(());
        };
        for path in paths {
            self.remove_staged(path).await;
        }
        let send = || async {
            let paths = futures::stream::iter(paths.to_vec()).map(Ok).boxed();
            let mut outcomes = self.store().delete_stream(paths);
            while let Some(outcome) = outcomes.next().await {
                match outcome {
                    Err(error) if classify(&error).kind() != ErrorKind::NotFound => {
                        return Err(error);
                    }
                    _ => {}
                }
            }
            Ok(())
        };
        self.request(Operation::Delete, first, Duration::ZERO, send)
            .await
    }

    /// The names of the folders whose keys start with `start`, which need not end at a `/`.
    pub(crate) async fn list_folders(&self, start: &str) -> Result<Vec<String>> {
        let whole = format!("{}{start}", self.prefix());
        let parent = exact_path(whole.rsplit_once('/').map_or("", |(parent, _)| parent))?;
        // All pages come in one call, so there is no progress to see until the end.
        let allowance = Duration::from_secs(10);
        let send = || self.store().list_with_delimiter(Some(&parent));
        let listing = self
            .request(Operation::List, &parent, allowance, send)
            .await?;
        let folders = listing.common_prefixes.iter().map(Path::as_ref);
        let folders = folders.filter(|folder| folder.starts_with(&whole));
        Ok(folders.filter_map(|folder| self.relative(folder)).collect())
    }

    /// The objects in `folder` and below it, in order, from after the key `after`. With a `limit`,
    /// a store that lists in order is left once it has given that many.
    pub(crate) async fn list(
        &self,
        folder: &str,
        after: Option<&str>,
        limit: Option<usize>,
    ) -> Result<Vec<Listed>> {
        let folder = self.path(folder)?;
        let mut after = after.map(|key| self.path(key)).transpose()?;
        let ordered = self.0.backend.ordered;
        let limit = limit.filter(|_| ordered).unwrap_or(usize::MAX);
        let mut attempts = self.0.retry.begin(Duration::ZERO);
        let mut found = Vec::new();
        loop {
            let mut entries = match &after {
                Some(after) => self.store().list_with_offset(Some(&folder), after),
                None => self.store().list(Some(&folder)),
            };
            let mut next = attempts.send(Operation::List, entries.try_next()).await;
            while let Ok(Some(entry)) = next {
                let (key, size) = (self.relative(entry.location.as_ref()), entry.size);
                found.extend(key.map(|key| Listed { key, size }));
                if ordered {
                    after = Some(entry.location);
                    attempts.progressed();
                }
                next = match found.len() < limit {
                    true => attempts.receive(entries.try_next()).await,
                    false => Ok(None),
                };
            }
            let Err(error) = next else {
                found.sort_unstable_by(|a, b| a.key.cmp(&b.key));
                return Ok(found);
            };
            attempts.back_off(self.blame(&folder, error)).await?;
            if !ordered {
                found.clear();
            }
        }
    }

    fn relative(&self, key: &str) -> Option<String> {
        key.strip_prefix(self.prefix()).map(str::to_owned)
    }
}

/// `Path::from` would rewrite some characters, and so name another object.
pub(crate) fn exact_path(key: &str) -> Result<Path> {
    let bad = || Error::invalid(format!("{key:?} cannot be an object's key"));
    let path = Path::parse(key).map_err(|error| bad().with_source(error))?;
    match path.as_ref() == key {
        true => Ok(path),
        false => Err(bad().context("it starts or ends with '/'")),
    }
}
