//! A sink that writes a Kafka partition folder.
//!
//! Only the `.log` files and the mark are authoritative. Indexes, snapshots and the epoch
//! checkpoint follow from them and the cursor, and every start truncates the folder to the cursor
//! and derives them again. A crash can therefore leave anything at all beyond the cursor, and
//! recovery, a rewind and a first start are one piece of code. Only what the sink cannot have
//! written is never truncated: see [`takeover`].
//!
//! Commits are grouped. A call queues its batch and waits for the folder's mutex. The holder writes
//! every queued batch under one `fsync`, including those of the calls still waiting.

mod files;
mod folder;
mod log_start;
mod mark;
mod segment;
mod takeover;
mod truncate;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::OwnedMutexGuard;

use self::files::Lock;
use self::folder::ReplicaFolder;
use self::mark::ReplicaMark;
use crate::format::Position;
use crate::replication::{Receipt, SavedCursor, Shipment, Sink};
use crate::{Error, ErrorKind, Result, limits, task};

/// Kafka's default `segment.bytes`.
const SEGMENT_BYTES: u64 = 1 << 30;

/// Exclusive access to the folder. It moves into the blocking task, so it lasts as long as the I/O
/// does even if the caller is dropped.
type FolderGuard = OwnedMutexGuard<Option<ReplicaFolder>>;

/// A [`Sink`] that rebuilds a partition as a folder which a Kafka broker can take for its own.
///
/// It writes segments, their offset, time and transaction indexes, producer snapshots,
/// `leader-epoch-checkpoint` and `partition.metadata`. The last segment gets its indexes and
/// snapshot when the run ends. A batch is acknowledged only after `fsync`, and is written once
/// however often it is sent or the process is killed.
///
/// If records were deleted from the source on request, the folder gets a row in the
/// `log-start-offset-checkpoint` beside it. An empty log is an empty segment at its next offset.
///
/// The folder belongs to one cursor. It is marked as such by the file `segue.replica`, and locked
/// through `segue.lock` until the sink is dropped; a broker ignores both. It holds one branch of
/// the log, so it refuses to go past a fork under [`OnFork::Continue`](super::OnFork::Continue).
///
/// Once a broker has appended to the folder, the sink refuses it with a
/// [`Conflict`](ErrorKind::Conflict) and changes nothing. If the last run was killed or could not
/// write, it does so as soon as a broker has opened the folder.
#[derive(Debug)]
pub struct FolderSink {
    dir: PathBuf,
    segment_bytes: u64,
    queue: Mutex<Vec<Shipment>>,
    /// `None` until the sink is started.
    folder: Arc<tokio::sync::Mutex<Option<ReplicaFolder>>>,
}

impl FolderSink {
    /// A sink for the partition folder `dir`, which a broker expects to be named
    /// `<topic>-<partition>`. Nothing is read or created until it is started.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        Self {
            dir: dir.into(),
            segment_bytes: SEGMENT_BYTES,
            queue: Mutex::default(),
            folder: Arc::default(),
        }
    }

    /// The size that a segment does not pass unless its only batch does. The default is 1 GiB, and
    /// anything above [`limits::SEGMENT_BYTES`] means that limit.
    #[must_use]
    pub fn with_segment_bytes(mut self, bytes: u64) -> Self {
        self.segment_bytes = bytes.min(limits::SEGMENT_BYTES);
        self
    }

    /// Checks that the folder can be that of `cursor`, or of a new one. It changes nothing.
    ///
    /// Call it with the answer of [`State::cursor`](super::State::cursor) before opening a
    /// replicator, so that a refused folder neither leaves a new cursor nor fences a running one.
    ///
    /// # Errors
    ///
    /// [`Conflict`](ErrorKind::Conflict) if the folder is in use, is another cursor's, is unmarked
    /// and not empty, or has been appended to by a broker; [`Missing`](ErrorKind::Missing) if it is
    /// gone or empty although the cursor has moved.
    pub async fn check(&self, cursor: Option<&SavedCursor>) -> Result<()> {
        let dir = self.dir.clone();
        let cursor = cursor.cloned();
        let guard = self.lock_folder().await;
        task::blocking(move || {
            let mark = ReplicaMark::find(&dir, cursor.as_ref())?;
            if guard.is_none() {
                Lock::probe(&dir)?;
            }
            mark.map_or(Ok(()), |mark| takeover::check(&dir, &mark, cursor.as_ref()))
        })
        .await
    }

    async fn lock_folder(&self) -> FolderGuard {
        self.folder.clone().lock_owned().await
    }

    async fn write<T: Send + 'static>(
        &self,
        mut guard: FolderGuard,
        work: impl FnOnce(&mut ReplicaFolder) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let dir = self.dir.clone();
        task::blocking(move || match guard.as_mut() {
            Some(folder) => folder.unless_failed(work),
            None => Err(Error::invalid(format!(
                "the sink for {} has not been started",
                dir.display()
            ))),
        })
        .await
    }
}

#[async_trait]
impl Sink for FolderSink {
    async fn start(&self, cursor: &SavedCursor) -> Result<()> {
        let dir = self.dir.clone();
        let cursor = cursor.clone();
        let segment_bytes = self.segment_bytes;
        let mut guard = self.lock_folder().await;
        self.queue.lock().clear();
        task::blocking(move || {
            let lock = guard.take().map(ReplicaFolder::into_lock);
            *guard = Some(ReplicaFolder::open(dir, lock, &cursor, segment_bytes)?);
            Ok(())
        })
        .await
    }

    async fn send(&self, shipment: Shipment) -> Result<Receipt> {
        let from = shipment.from;
        let end = shipment.batch.next_offset();
        if !shipment.batch.is_kafka() {
            let message = "it is a Kafka folder, and the log is in another format";
            return Err(Error::new(ErrorKind::Unsupported, message).context(self.dir.display()));
        }
        self.queue.lock().push(shipment);
        let guard = self.lock_folder().await;
        if reaches(&guard, end) {
            return Ok(Receipt::Durable);
        }
        let group = std::mem::take(&mut *self.queue.lock());
        let durable = self.write(guard, move |folder| folder.append(&group));
        let durable = durable.await?;
        if durable >= end {
            return Ok(Receipt::Durable);
        }
        let message = format!(
            "{} ends at offset {durable}, and cannot yet take the batch that follows {from}",
            self.dir.display()
        );
        Err(Error::new(ErrorKind::NotReady, message))
    }

    async fn rewind(&self, cursor: &SavedCursor, _discard: Range<i64>) -> Result<()> {
        self.start(cursor).await
    }

    async fn continue_past(&self, dead: Range<i64>) -> Result<()> {
        let message = format!(
            "{} holds one branch of the log, so it cannot continue past a fork; rewind to discard \
             offsets {dead:?}",
            self.dir.display()
        );
        Err(Error::new(ErrorKind::Diverged, message).with_offsets(dead))
    }

    async fn checkpoint(&self, position: Position) -> Result<()> {
        let guard = self.lock_folder().await;
        if reaches(&guard, position.offset) {
            return Ok(());
        }
        self.write(guard, move |folder| folder.record_gap(position.offset))
            .await
    }

    async fn delete_records(&self, offset: i64) -> Result<()> {
        let guard = self.lock_folder().await;
        self.write(guard, move |folder| folder.delete_records(offset))
            .await
    }

    async fn flush(&self) -> Result<()> {
        let guard = self.lock_folder().await;
        self.write(guard, ReplicaFolder::finish).await
    }
}

fn reaches(guard: &FolderGuard, offset: i64) -> bool {
    guard
        .as_ref()
        .is_some_and(|folder| folder.durable() >= offset)
}
