//! Objects by key, with retries. Every request to a store goes through here.
//!
//! object_store's own retry loop hides throttling and has no deadline, so it is turned
//! off, and the policy in [`retry`] serves every backend.

mod classify;
mod conditional;
mod delete;
mod download;
mod encoded;
mod folder;
pub(super) mod list;
mod log;
mod parts;
pub(super) mod progress;
pub(super) mod refusal;
mod retry;
mod upload;

use std::borrow::Cow;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures::TryFutureExt;
use futures::future::BoxFuture;
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{Attributes, ObjectStore, PutMode, PutOptions, PutResult};

use self::classify::classify;
use self::conditional::Guarded;
#[cfg(feature = "_cloud")]
pub(super) use self::conditional::NO_ETAG;
use self::download::{Download, Object};
pub(super) use self::folder::Folder;
use self::list::PagedStore;
pub(crate) use self::list::{Listed, Listing};
use self::progress::Allowance;
use self::retry::{Operation, Retry};
use self::upload::Uploads;
pub(super) use self::upload::{Upload, head_of};
use super::{SegmentStream, StoreOptions};
use crate::task::blocking;
use crate::{Error, ErrorKind, Result};

/// An object store, and where in it our keys are.
#[derive(Debug)]
pub(crate) struct Backend {
    store: Arc<dyn ObjectStore>,
    /// The same store, if single parts of an upload can be retried on it.
    pub(super) parts: Option<Arc<dyn PartStore>>,
    /// The same store, if it is a folder.
    pub(super) folder: Option<Arc<Folder>>,
    /// The same store, if it lists in pages.
    pub(super) pages: Option<Arc<dyn PagedStore>>,
    /// Whether those pages are in order, which is what lets a listing stop early or resume.
    pub(super) ordered: bool,
    /// The same store, deleting with a request for each key, if it otherwise deletes in bulk.
    pub(super) single_deletes: Option<Arc<dyn ObjectStore>>,
    /// What segments' data is stored with, such as a storage class.
    pub(super) data_attributes: Attributes,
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
            pages: None,
            ordered: false,
            single_deletes: None,
            data_attributes: Attributes::new(),
            name,
            prefix: String::new(),
        }
    }
}

/// A handle on a store. Keys are relative to its prefix.
#[derive(Debug, Clone)]
pub(crate) struct Client(Arc<ClientParts>, Arc<str>);

#[derive(Debug)]
struct ClientParts {
    backend: Backend,
    retry: Retry,
    uploads: Uploads,
    /// Workarounds learned from the store's responses: no bulk deletes, and unquoted ETags.
    deletes_singly: AtomicBool,
    unquotes: AtomicBool,
}

/// What a [`Bucket`](super::Bucket) has asked of its store so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BucketStats {
    /// Requests, with retries and hedges. Each page of a listing is one.
    pub requests: u64,
    /// Requests that failed in a way that a retry may fix.
    pub failed_requests: u64,
    /// Bytes of data, indexes and manifests received.
    pub bytes_downloaded: u64,
    /// Bytes of data, indexes and manifests stored.
    pub bytes_uploaded: u64,
}

impl Client {
    pub(crate) fn new(backend: Backend, options: &StoreOptions) -> Result<Self> {
        if options.deadline.is_zero() {
            return Err(Error::invalid("the deadline must be longer than zero"));
        }
        let prefix = format!("{}{}", backend.prefix, options.key_prefix);
        let client = Self(
            Arc::new(ClientParts {
                backend,
                retry: Retry::new(options.deadline, options.read_only),
                uploads: Uploads::new(options)?,
                deletes_singly: AtomicBool::new(false),
                unquotes: AtomicBool::new(false),
            }),
            prefix.into(),
        );
        client
            .path("key")
            .map_err(|error| error.context("the key prefix"))?;
        Ok(client)
    }

    pub(crate) fn name(&self) -> &str {
        &self.0.backend.name
    }

    pub(crate) fn prefix(&self) -> &str {
        &self.1
    }

    /// The same store at its URL's own path.
    pub(crate) fn without_key_prefix(&self) -> Self {
        Self(self.0.clone(), self.0.backend.prefix.as_str().into())
    }

    pub(crate) fn is_folder(&self) -> bool {
        self.0.backend.folder.is_some()
    }

    /// Fails if the settings forbid every write.
    pub(crate) fn require_writable(&self) -> Result<()> {
        let allowed = self.0.retry.allow(Operation::Put);
        allowed.map_err(|error| error.context(self.name()))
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

    /// Whether a listing can start at any key and stop early, at a cost proportional to what it returns.
    pub(crate) fn lists_ranges(&self) -> bool {
        self.0.backend.ordered
    }

    /// The size from which an upload goes in parts.
    pub(crate) fn part_size(&self) -> u64 {
        self.0.uploads.part
    }

    /// Reads a whole object of at most `limit` bytes.
    pub(crate) fn get<'a>(&'a self, path: &'a Path, limit: u64) -> BoxFuture<'a, Result<Object>> {
        Box::pin(download::get(self, path, limit))
    }

    /// Streams `range` of an object, which must have `size` bytes.
    pub(crate) fn download(&self, path: Path, range: Range<u64>, size: u64) -> SegmentStream {
        SegmentStream::new(Download::new(self, path, range, size).pieces())
    }

    /// The same, for an object that may be overwritten with other bytes.
    pub(crate) async fn download_pinned(
        &self,
        path: Path,
        range: Range<u64>,
        size: u64,
    ) -> Result<SegmentStream> {
        Download::new(self, path, range, size).pinned().await
    }

    /// The objects in `folder` and below it, from after the key `after`.
    pub(crate) fn list(&self, folder: &str, after: Option<&str>) -> Listing {
        Listing::new(self, &format!("{folder}/"), after, false)
    }

    /// The folders whose keys start with `start`, which need not end at a `/`.
    pub(crate) async fn list_folders(&self, start: &str) -> Result<Vec<String>> {
        let folders = Listing::new(self, start, None, true).collect().await?;
        Ok(folders.into_iter().map(|folder| folder.key).collect())
    }

    /// Writes a small object, replacing any that exists.
    pub(crate) fn put<'a>(&'a self, path: &'a Path, bytes: Bytes) -> BoxFuture<'a, Result<()>> {
        match self.0.backend.folder.clone() {
            Some(folder) => Box::pin(self.put_file(folder, path, bytes)),
            None => Box::pin(
                self.send_put(path, bytes, PutOptions::default())
                    .map_ok(drop),
            ),
        }
    }

    /// Writes an object unless it exists. A store with no conditional writes overwrites it, so read it
    /// back to learn who won.
    pub(crate) async fn create(&self, path: &Path, bytes: Bytes) -> Result<()> {
        let stored = self.stored(path);
        let written = self.send_put(&stored, bytes.clone(), PutMode::Create.into());
        match written.await {
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(()),
            Err(error) if error.kind() == ErrorKind::Unsupported => self.put(path, bytes).await,
            written => written.map(drop),
        }
    }

    /// An object of at most `limit` bytes, for compare-and-swap.
    pub(crate) fn guarded(&self, key: &str, limit: u64) -> Result<Guarded<'_>> {
        Ok(Guarded {
            client: self,
            path: self.path(key)?,
            limit,
        })
    }

    /// Deletes a few objects. Those that do not exist are no error.
    pub(crate) fn delete<'a>(&'a self, paths: &'a [Path]) -> BoxFuture<'a, Result<()>> {
        Box::pin(delete::delete(self, paths))
    }

    /// Waits until every upload that failed or was dropped has been aborted.
    pub(crate) async fn wait_for_aborts(&self) {
        self.0.uploads.aborts.wait().await;
    }

    fn store(&self) -> &Arc<dyn ObjectStore> {
        &self.0.backend.store
    }

    /// Adds the store's name and the object's path to an error.
    fn add_context(&self, path: &Path, error: Error) -> Error {
        match (error.kind(), path.as_ref()) {
            (ErrorKind::StoreNotFound | ErrorKind::Unreachable, _) | (_, "") => {
                error.context(self.name())
            }
            _ => error.context(format_args!("{}/{path}", self.name())),
        }
    }

    /// Runs one request, with retries. `allowance` is extra time for sending its body.
    async fn request<T, F>(
        &self,
        operation: Operation,
        path: &Path,
        allowance: impl Into<Allowance<'_>>,
        mut send: impl FnMut() -> F,
    ) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let mut attempts = self.0.retry.begin(allowance.into());
        loop {
            match attempts.send(operation, send()).await {
                Ok(answer) => return Ok(answer),
                Err(error) => attempts.back_off(self.add_context(path, error)).await?,
            }
        }
    }

    /// Runs a folder store's equivalent of one request.
    async fn on_disk<T: Send + 'static>(
        &self,
        operation: Operation,
        path: &Path,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let admitted = self.0.retry.admit(operation);
        admitted.map_err(|error| self.add_context(path, error))?;
        let outcome = blocking(move || work().map_err(|error| classify(&disk_error(error))));
        outcome.await.map_err(|error| self.add_context(path, error))
    }

    /// The name under which the store keeps the object at `path`.
    fn stored<'a>(&self, path: &'a Path) -> Cow<'a, Path> {
        let name = self.0.backend.folder.as_ref();
        match name.map(|_| folder::file_name(path.as_ref())) {
            Some(Cow::Owned(name)) => Path::parse(name).map_or(Cow::Borrowed(path), Cow::Owned),
            _ => Cow::Borrowed(path),
        }
    }

    async fn put_file(&self, folder: Arc<Folder>, path: &Path, bytes: Bytes) -> Result<()> {
        let key = path.to_string();
        let size = bytes.len() as u64;
        self.0.uploads.admit(size).await;
        let write = move || {
            let mut staged = folder.stage(&key)?;
            staged.write(&bytes)?;
            staged.commit()
        };
        self.on_disk(Operation::Put, path, write).await?;
        self.0.retry.count_uploaded(size);
        Ok(())
    }

    async fn send_put(&self, path: &Path, bytes: Bytes, options: PutOptions) -> Result<PutResult> {
        let size = bytes.len() as u64;
        let allowance = self.0.uploads.admit(size).await;
        let send = || {
            self.store()
                .put_opts(path, bytes.clone().into(), options.clone())
        };
        let result = self.request(Operation::Put, path, allowance, send).await?;
        self.0.retry.count_uploaded(size);
        Ok(result)
    }
}

/// A failure of a folder store, as object_store reports its own.
fn disk_error(error: io::Error) -> object_store::Error {
    object_store::Error::Generic {
        store: "LocalFileSystem",
        source: error.into(),
    }
}

/// `Path::from` would rewrite some characters, and so name another object.
pub(crate) fn exact_path(key: &str) -> Result<Path> {
    let bad = || Error::invalid(format!("{key:?} cannot be an object's key"));
    let path = Path::parse(key).map_err(|error| bad().with_source(error))?;
    if path.as_ref() == key {
        Ok(path)
    } else {
        Err(bad().context("it starts or ends with '/'"))
    }
}
