//! An interface for hosts that do not run tokio: calls that block, and [`Read`] in place of a
//! stream.
//!
//! ```
//! use std::io::Read;
//!
//! use segue::RemoteLogSegmentMetadata;
//! use segue::blocking::BlockingStorage;
//!
//! # let folder = tempfile::tempdir()?;
//! # std::fs::write(folder.path().join("a"), "some bytes")?;
//! # let store = folder.path().to_str().unwrap();
//! let storage = BlockingStorage::open(store)?;
//! let segment = RemoteLogSegmentMetadata::plain("a", 10);
//! let mut text = String::new();
//! storage.fetch_log_segment(&segment, None, 5, None)?.read_to_string(&mut text)?;
//! assert_eq!(text, "bytes");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::fmt;
use std::io::{self, BufRead, Read};
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures::TryStreamExt;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::storage::{IndexType, LogSegmentData};
use crate::{
    Error, ErrorKind, RemoteLogSegmentMetadata, RemoteStorageManager, Result, SegmentStream, Segue,
};

/// How often a blocked call checks for an interrupt.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

/// How long a dropped runtime is given to abort the uploads that were interrupted.
const SHUTDOWN: Duration = Duration::from_secs(5);

type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;

/// A [`Segue`] with a runtime of its own, whose threads keep prefetching between calls.
///
/// It is cheap to clone and can be called from many threads, but not from any thread of a tokio
/// runtime, `spawn_blocking`'s included. The runtime
/// stops when the last clone and the last [`SegmentReader`] are dropped.
#[derive(Clone)]
pub struct BlockingStorage {
    shared: Arc<Engine>,
    interrupt: Option<Interrupt>,
}

struct Engine {
    segue: Segue,
    handle: Handle,
    /// `None` only while it is dropped.
    runtime: Option<Runtime>,
}

impl BlockingStorage {
    /// As [`Segue::open`].
    pub fn open(store: &str) -> Result<Self> {
        Self::build(Segue::open(store))
    }

    /// Starts the runtime and runs `setup` on it, for settings other than the defaults.
    pub fn build(setup: impl Future<Output = Result<Segue>>) -> Result<Self> {
        refuse_async()?;
        let mut runtime = Builder::new_multi_thread();
        let runtime = runtime.thread_name("segue").enable_all().build();
        let runtime = runtime.map_err(|error| {
            Error::new(ErrorKind::Internal, "cannot start segue's threads").with_source(error)
        })?;
        let shared = Engine {
            segue: runtime.block_on(setup)?,
            handle: runtime.handle().clone(),
            runtime: Some(runtime),
        };
        Ok(Self {
            shared: Arc::new(shared),
            interrupt: None,
        })
    }

    /// Makes every blocked call and read poll `interrupted`, on the waiting thread, every 50 ms. If
    /// it returns true, the call fails as [`Interrupted`](ErrorKind::Interrupted).
    #[must_use]
    pub fn with_interrupt(
        mut self,
        interrupted: impl Fn() -> bool + Send + Sync + 'static,
    ) -> Self {
        self.interrupt = Some(Arc::new(interrupted));
        self
    }

    /// The stack inside, for its statistics and for what is not wrapped here.
    pub fn segue(&self) -> &Segue {
        &self.shared.segue
    }

    /// Runs any of this crate's futures to its end, such as a read of a
    /// [`RemoteLog`](crate::log::RemoteLog).
    pub fn block_on<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        refuse_async()?;
        self.shared.handle.block_on(async {
            let Some(interrupted) = &self.interrupt else {
                return work.await;
            };
            let mut work = std::pin::pin!(work);
            loop {
                if let Ok(outcome) = tokio::time::timeout(INTERRUPT_INTERVAL, &mut work).await {
                    return outcome;
                }
                if interrupted() {
                    return Err(Error::new(
                        ErrorKind::Interrupted,
                        "the call was interrupted",
                    ));
                }
            }
        })
    }

    /// As [`RemoteStorageManager::copy_log_segment_data`].
    pub fn copy_log_segment_data(
        &self,
        meta: &RemoteLogSegmentMetadata,
        data: &LogSegmentData,
    ) -> Result<Option<Bytes>> {
        self.block_on(self.segue().copy_log_segment_data(meta, data))
    }

    /// As [`RemoteStorageManager::fetch_log_segment`].
    pub fn fetch_log_segment(
        &self,
        meta: &RemoteLogSegmentMetadata,
        next_meta: Option<&RemoteLogSegmentMetadata>,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentReader> {
        let fetch = self.segue().fetch_log_segment(meta, next_meta, start, end);
        Ok(self.reader(self.block_on(fetch)?))
    }

    /// Reads a stream that one of this crate's futures returned.
    pub fn reader(&self, stream: SegmentStream) -> SegmentReader {
        SegmentReader {
            stream: Ok(stream),
            piece: Bytes::new(),
            storage: self.clone(),
        }
    }

    /// As [`RemoteStorageManager::fetch_index`].
    pub fn fetch_index(&self, meta: &RemoteLogSegmentMetadata, index: IndexType) -> Result<Bytes> {
        self.block_on(self.segue().fetch_index(meta, index))
    }

    /// As [`RemoteStorageManager::delete_log_segment_data`].
    pub fn delete_log_segment_data(&self, meta: &RemoteLogSegmentMetadata) -> Result<()> {
        self.block_on(self.segue().delete_log_segment_data(meta))
    }
}

impl fmt::Debug for BlockingStorage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BlockingStorage")
            .field(self.segue())
            .finish()
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let Some(runtime) = self.runtime.take() else {
            return;
        };
        if refuse_async().is_ok() {
            let aborts = async {
                tokio::time::timeout(SHUTDOWN, self.segue.bucket().wait_for_aborts()).await
            };
            let _ = runtime.block_on(aborts);
        }
        runtime.shutdown_background();
    }
}

/// Blocking on a runtime's thread would panic.
fn refuse_async() -> Result<()> {
    match Handle::try_current() {
        Ok(_) => Err(Error::invalid(
            "a blocking call was made inside a tokio runtime: use Segue there",
        )),
        Err(_) => Ok(()),
    }
}

/// The bytes of a fetch.
///
/// An error is an [`io::Error`] that wraps this crate's, and every later read gives it again: a
/// failed or interrupted read never looks like the end.
#[derive(Debug)]
pub struct SegmentReader {
    stream: Result<SegmentStream>,
    piece: Bytes,
    /// Last, so that the stream is dropped while the runtime still runs.
    storage: BlockingStorage,
}

impl BufRead for SegmentReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.piece.is_empty() {
            let stream = self.stream.as_mut().map_err(|error| error.clone())?;
            match self.storage.block_on(stream.try_next()) {
                Ok(Some(piece)) => self.piece = piece,
                Ok(None) => break,
                Err(error) => self.stream = Err(error),
            }
        }
        Ok(&self.piece)
    }

    fn consume(&mut self, amount: usize) {
        self.piece.advance(amount.min(self.piece.len()));
    }
}

impl Read for SegmentReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
