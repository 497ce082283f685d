//! Writes a file to an object, in bounded memory and at a bounded rate.
//!
//! A large file goes in parts, several at a time. On S3 each part is retried by itself. Other
//! stores number their parts as they are sent, so there a failure starts the file again. An upload
//! that fails or is dropped is aborted, because its parts would be billed until it is.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use futures::future::OptionFuture;
use futures::{FutureExt, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{MultipartId, MultipartUpload, ObjectStoreExt, PutOptions};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::encoded::{Encoded, StoredChunk};
use super::log::Log;
use super::parts::{BlockChecksums, PARTS_IN_FLIGHT, PartMemory, PartSource, UploadPart};
use super::progress::Allowance;
use super::retry::Operation;
use super::{Client, Folder, PartStore};
use crate::storage::transform::Encoder;
use crate::storage::{LogSegmentData, StoreOptions};
use crate::task::{blocking, in_task, stopped};
use crate::{Error, ErrorKind, Result};

/// Progress is invisible once socket buffers have the body, which can be a whole part, and always on
/// a store that the host set up. So the time-out allows for a link of 1 Mbit/s, shared by the parts
/// in flight. In bytes a second.
const SLOWEST_RATE: f64 = 128.0 * 1024.0;

/// A store can take minutes to join the parts, and not all stores send keep-alive bytes meanwhile.
const COMPLETE_ALLOWANCE: Duration = Duration::from_secs(120);

/// In MiB. The minimum is S3's.
const PART_SIZES: std::ops::RangeInclusive<u64> = 5..=1024;

/// Large enough that a part's transfer outweighs its first byte.
const DEFAULT_PART: u64 = 8 << 20;

/// An abort must not hold up a shutdown for long. A lifecycle rule removes what it misses.
const ABORT_TIMEOUT: Duration = Duration::from_secs(10);

/// What a store's uploads share.
#[derive(Debug)]
pub(super) struct Uploads {
    pub(super) part: u64,
    memory: PartMemory,
    /// Bytes a second, and when the bytes admitted so far will have been sent at that rate.
    rate: Option<(u64, Mutex<Instant>)>,
    pub(super) aborts: TaskTracker,
}

impl Uploads {
    pub(super) fn new(options: &StoreOptions) -> Result<Self> {
        let part = options.settings.clone().take("part_size");
        let aborts = TaskTracker::new();
        aborts.close();
        Ok(Self {
            part: part.as_deref().map_or(Ok(DEFAULT_PART), part_size)?,
            memory: PartMemory::default(),
            rate: options
                .upload_rate
                .map(|rate| (rate, Mutex::new(Instant::now()))),
            aborts,
        })
    }

    /// Waits until the rate limit admits `bytes`. Returns the time to allow for sending them.
    pub(super) async fn admit(&self, bytes: u64) -> Allowance<'_> {
        if let Some((rate, busy_until)) = &self.rate {
            let send_at = {
                let mut busy_until = busy_until.lock();
                let send_at = Instant::now().max(*busy_until);
                *busy_until = send_at + Duration::from_secs_f64(bytes as f64 / *rate as f64);
                send_at
            };
            sleep_until(send_at).await;
        }
        Allowance {
            time: Duration::from_secs_f64(bytes as f64 / SLOWEST_RATE),
            sharing: Some(&self.memory),
        }
    }
}

fn part_size(text: &str) -> Result<u64> {
    let mib = text.trim().to_ascii_lowercase();
    let mib = mib
        .strip_suffix("mib")
        .and_then(|number| number.trim().parse().ok());
    let mib: Option<u64> = mib.filter(|mib| PART_SIZES.contains(mib));
    mib.map(|mib| mib << 20)
        .ok_or_else(|| Error::invalid("part_size must be from 5MiB to 1024MiB, in whole MiB"))
}

/// The first `length` bytes of the log of `data`.
pub(in crate::storage) async fn head_of(data: &LogSegmentData, length: u64) -> Result<Vec<u8>> {
    let log = Log::open(data, length).await?;
    let mut head = vec![0; length as usize];
    blocking(move || log.read_unchecked(0, &mut head).map(|()| head)).await
}

/// A log on its way to an object.
pub(in crate::storage) struct Upload {
    client: Client,
    path: Path,
    source: PartSource,
}

impl Upload {
    /// Of the first `size` bytes of the log of `data`.
    pub(in crate::storage) async fn open(
        client: &Client,
        path: Path,
        data: &LogSegmentData,
        size: u64,
    ) -> Result<Self> {
        let uploads = &client.0.uploads;
        Ok(Self {
            source: PartSource::open(data, size, uploads.part, &uploads.memory).await?,
            client: client.clone(),
            path,
        })
    }

    pub(in crate::storage) async fn plain(self) -> Result<()> {
        self.in_task().await.map(drop)
    }

    /// Returns the CRC-32C of each `block` bytes, which must divide a MiB.
    pub(in crate::storage) async fn in_blocks(mut self, block: u64) -> Result<Vec<u32>> {
        let checksums = Arc::new(BlockChecksums::new(self.source.size, block));
        self.source.checksums = Some(checksums.clone());
        self.in_task().await?;
        Ok(checksums.all.lock().clone())
    }

    pub(in crate::storage) async fn encoded(
        mut self,
        encoder: Arc<Encoder>,
    ) -> Result<Vec<StoredChunk>> {
        self.source.encoded = Some(Encoded::new(encoder));
        let encoded = self.in_task().await?.encoded;
        Ok(encoded.as_ref().map(Encoded::chunks).unwrap_or_default())
    }

    /// In a task, since its parts hold the memory that all uploads share.
    async fn in_task(self) -> Result<PartSource> {
        let tracked = TrackOnDrop(self.client.0.uploads.aborts.clone(), Arc::default());
        let token = tracked.1.clone();
        in_task(async move {
            let _token = token;
            self.send().await?;
            Ok(self.source)
        })
        .await
    }

    async fn send(&self) -> Result<()> {
        let Self {
            client,
            path,
            source,
        } = self;
        let backend = &client.0.backend;
        let uploads = &client.0.uploads;
        let is_whole = source.size <= uploads.part;
        let pass = (source.encoded.is_some() && !is_whole).then(|| uploads.memory.passes.acquire());
        let _pass = OptionFuture::from(pass).await;
        if let Some(folder) = &backend.folder {
            return self.copy_to_folder(folder.clone()).await;
        }
        if is_whole {
            let options = PutOptions::from(backend.data_attributes.clone());
            let send = |bytes: Bytes| client.store().put_opts(path, bytes.into(), options.clone());
            return self.send_part(source.whole().await?, send).await.map(drop);
        }
        if let Some(store) = &backend.parts {
            return self.send_retrying_parts(store).await;
        }
        let mut attempts = client.0.retry.begin(Duration::ZERO);
        let mut first_failure = true;
        while let Err(error) = self.send_once().await {
            if std::mem::take(&mut first_failure) {
                attempts.progressed();
            }
            attempts.back_off(client.add_context(path, error)).await?;
        }
        Ok(())
    }

    /// Sends a part, with retries. Between them it holds no memory, so that uploads which the store throttles do not
    /// keep the others waiting.
    async fn send_part<T, F>(&self, mut part: UploadPart, send: impl Fn(Bytes) -> F) -> Result<T>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let Self {
            client,
            path,
            source,
        } = self;
        let size = part.bytes.len() as u64;
        let mut attempts = client.0.retry.begin(client.0.uploads.admit(size).await);
        loop {
            let error = match attempts
                .send(Operation::Put, send(part.bytes.clone()))
                .await
            {
                Ok(stored) => {
                    client.0.retry.count_uploaded(size);
                    return Ok(stored);
                }
                Err(error) => client.add_context(path, error),
            };
            let mut resumed = Instant::now();
            let pause = attempts
                .back_off(error)
                .inspect(|_| resumed = Instant::now());
            part = source.lend(part, pause).await?;
            attempts.excuse(resumed.elapsed());
        }
    }

    async fn copy_to_folder(&self, folder: Arc<Folder>) -> Result<()> {
        let Self {
            client,
            path,
            source,
        } = self;
        let key = path.to_string();
        let stage = move || folder.stage(&key);
        let mut staged = client.on_disk(Operation::Put, path, stage).await?;
        let mut parts = source.parts();
        while let Some(part) = parts.next().await {
            let part = part.await?;
            let size = part.bytes.len() as u64;
            client.0.uploads.admit(size).await;
            let write = move || {
                let part = part;
                staged.write(&part.bytes).map(|()| staged)
            };
            staged = client.on_disk(Operation::Put, path, write).await?;
            client.0.retry.count_uploaded(size);
        }
        client
            .on_disk(Operation::Put, path, || staged.commit())
            .await
    }

    async fn send_retrying_parts(&self, store: &Arc<dyn PartStore>) -> Result<()> {
        let Self {
            client,
            path,
            source,
        } = self;
        // A task of its own, so that an upload dropped while it is being created is still aborted.
        let own = client.clone();
        let own_store = store.clone();
        let own_path = path.clone();
        let (answer, created) = tokio::sync::oneshot::channel();
        let create = async move {
            let attributes = &own.0.backend.data_attributes;
            let send = || own_store.create_multipart_opts(&own_path, attributes.clone().into());
            let id = own
                .request(Operation::Put, &own_path, Duration::ZERO, send)
                .await?;
            let open = OpenUpload::Numbered(own_store, id.clone());
            Ok::<_, Error>((id, AbortOnDrop::new(&own, &own_path, open)))
        };
        // If the caller is gone, the guard is dropped inside this task, which `aborts` still
        // tracks.
        client
            .0
            .uploads
            .aborts
            .spawn(async move { drop(answer.send(create.await)) });
        let (id, mut guard) = created.await.map_err(|_| stopped())??;
        let id = &id;
        let parts = source.parts().enumerate().map(|(number, part)| async move {
            let send = |bytes: Bytes| store.put_part(path, id, number, bytes.into());
            let stored = self.send_part(part.await?, send).await?;
            Ok::<_, Error>((number, stored))
        });
        let mut parts: Vec<_> = parts
            .buffer_unordered(PARTS_IN_FLIGHT)
            .boxed()
            .try_collect()
            .await?;
        parts.sort_unstable_by_key(|(number, _)| *number);
        let parts: Vec<_> = parts.into_iter().map(|(_, stored)| stored).collect();
        let attempts = AtomicUsize::new(0);
        let send = || {
            attempts.fetch_add(1, Relaxed);
            store.complete_multipart(path, id, parts.clone())
        };
        if let Err(error) = client
            .request(Operation::Put, path, COMPLETE_ALLOWANCE, send)
            .await
        {
            // If an attempt succeeded but its answer was lost, the retry found no such upload, or no such parts.
            let head = || client.store().head(path);
            let landed = error.kind() == ErrorKind::Conflict
                && attempts.load(Relaxed) > 1
                && (client
                    .request(Operation::Get, path, Duration::ZERO, head)
                    .await)
                    .is_ok_and(|found| found.size == source.stored_size());
            if !landed {
                return Err(error);
            }
        }
        guard.open = None;
        Ok(())
    }

    async fn send_once(&self) -> Result<()> {
        let Self {
            client,
            path,
            source,
        } = self;
        let retry = &client.0.retry;
        let attributes = client.0.backend.data_attributes.clone();
        let create = client.store().put_multipart_opts(path, attributes.into());
        let upload = retry
            .begin(Duration::ZERO)
            .send(Operation::Put, create)
            .await?;
        let upload = Arc::new(tokio::sync::Mutex::new(upload));
        let mut guard = AbortOnDrop::new(client, path, OpenUpload::Sequential(upload.clone()));
        let in_order = source.parts().then(|part| async {
            let part = part.await?;
            let size = part.bytes.len() as u64;
            let allowance = client.0.uploads.admit(size).await;
            let sending = upload.lock().await.put_part(part.bytes.clone().into());
            Ok(async move {
                retry.begin(allowance).send(Operation::Put, sending).await?;
                retry.count_uploaded(size);
                drop(part);
                Ok::<_, Error>(())
            })
        });
        in_order
            .try_for_each_concurrent(None, |sending| sending)
            .boxed()
            .await?;
        let mut upload = upload.lock().await;
        retry
            .begin(COMPLETE_ALLOWANCE)
            .send(Operation::Put, upload.complete())
            .await?;
        guard.open = None;
        Ok(())
    }
}

/// The abort of a dropped upload begins only once its task has ended. Until then the task holds the
/// token that this leaves, so that a wait for the aborts cannot miss it.
struct TrackOnDrop(TaskTracker, Arc<OnceLock<TaskTrackerToken>>);

impl Drop for TrackOnDrop {
    fn drop(&mut self) {
        self.1.get_or_init(|| self.0.token());
    }
}

enum OpenUpload {
    Numbered(Arc<dyn PartStore>, MultipartId),
    Sequential(Arc<tokio::sync::Mutex<Box<dyn MultipartUpload>>>),
}

struct AbortOnDrop {
    client: Client,
    path: Path,
    open: Option<OpenUpload>,
}

impl AbortOnDrop {
    fn new(client: &Client, path: &Path, open: OpenUpload) -> Self {
        Self {
            client: client.clone(),
            path: path.clone(),
            open: Some(open),
        }
    }
}

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        let (Some(open), Ok(runtime)) = (self.open.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        let client = self.client.clone();
        let path = self.path.clone();
        let abort = async move {
            let send = || async {
                match &open {
                    OpenUpload::Numbered(store, id) => store.abort_multipart(&path, id).await,
                    OpenUpload::Sequential(upload) => upload.lock().await.abort().await,
                }
            };
            let abort = client.request(Operation::Delete, &path, Duration::ZERO, send);
            if !matches!(timeout(ABORT_TIMEOUT, abort).await, Ok(Ok(()))) {
                tracing::warn!(%path, "could not abort a multipart upload");
            }
        };
        self.client.0.uploads.aborts.spawn_on(abort, &runtime);
    }
}
