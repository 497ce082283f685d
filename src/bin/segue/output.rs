//! All that goes to stdout.
//!
//! A report is written in one piece. A stream of records goes through an [`Output`], whose own
//! thread does the writing: reading and writing overlap, and a slow consumer holds the reader back
//! without blocking the runtime.

use std::io::{self, BufWriter, Write};
use std::mem;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use bytes::Bytes;
use serde::Serialize;
use tokio::sync::{mpsc, oneshot};

use crate::failure::{Failure, Outcome};

/// Large enough that a write's fixed cost vanishes, and small enough to stay in the CPU's cache.
const CHUNK: usize = 256 << 10;

/// Chunks that may wait for the writer: enough to keep it busy while the reader wakes.
const QUEUE: usize = 8;

pub fn print(text: impl AsRef<[u8]>) -> Outcome {
    let mut stdout = io::stdout().lock();
    let written = stdout.write_all(text.as_ref());
    written.and_then(|()| stdout.flush()).map_err(failure)
}

pub fn print_json(value: &impl Serialize) -> Outcome {
    let json = serde_json::to_string_pretty(value).map_err(|error| failure(error.into()))?;
    print(json + "\n")
}

/// A buffered stdout. Nothing is known to be written until [`finish`](Self::finish) has returned.
pub struct Output {
    buffer: Vec<u8>,
    chunks: mpsc::Sender<Bytes>,
    /// Buffers that have been written. A new one for each chunk would cost a page fault for each page.
    spares: Receiver<Bytes>,
    written: oneshot::Receiver<io::Result<()>>,
}

impl Output {
    pub fn open() -> Outcome<Self> {
        let (chunks, queue) = mpsc::channel(QUEUE);
        let (spent, spares) = sync_channel(QUEUE);
        let (done, written) = oneshot::channel();
        // Not one of the runtime's threads, whose shutdown would wait for a stalled pipe.
        let writer = std::thread::Builder::new().name("stdout".into());
        let spawned = writer.spawn(move || {
            let _ = done.send(write_chunks(queue, &spent));
        });
        spawned.map_err(failure)?;
        Ok(Self {
            buffer: Vec::new(),
            chunks,
            spares,
            written,
        })
    }

    /// Where to append. Call [`flush_if_full`](Self::flush_if_full) afterwards.
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.buffer
    }

    pub async fn flush_if_full(&mut self) -> Outcome {
        if self.buffer.len() >= CHUNK {
            self.flush().await
        } else {
            Ok(())
        }
    }

    /// Hands the buffer to the writer. If that has stopped, [`finish`](Self::finish) says why.
    pub async fn flush(&mut self) -> Outcome {
        if self.buffer.is_empty() {
            return Ok(());
        }
        // Leaves room for the append that exceeds `CHUNK`.
        let room = 2 * CHUNK;
        let mut next = self.spares.try_recv().map(Vec::from).unwrap_or_default();
        next.clear();
        next.shrink_to(room);
        next.reserve(room);
        let mut bytes = Bytes::from(mem::replace(&mut self.buffer, next));
        // In pieces, so that the queue's length bounds its bytes whatever the size of a record.
        while !bytes.is_empty() {
            let piece = bytes.split_to(bytes.len().min(room));
            let sent = self.chunks.send(piece).await;
            sent.map_err(|_| Failure::PipeClosed)?;
        }
        Ok(())
    }

    /// Has `write` produce output of any size on a thread of its own, a chunk at a time.
    pub async fn stream(
        &mut self,
        write: impl FnOnce(&mut BufWriter<Chunks>) -> io::Result<()> + Send + 'static,
    ) -> Outcome {
        self.flush().await?;
        let mut out = BufWriter::with_capacity(CHUNK, Chunks(self.chunks.clone()));
        let written =
            tokio::task::spawn_blocking(move || write(&mut out).and_then(|()| out.flush()));
        let written = written.await;
        written
            .unwrap_or_else(|error| Err(io::Error::other(error)))
            .map_err(failure)
    }

    /// Waits until everything is written.
    pub async fn finish(mut self) -> Outcome {
        let flushed = self.flush().await;
        drop(self.chunks);
        let written = self.written.await;
        let written = written.unwrap_or_else(|error| Err(io::Error::other(error)));
        written.map_err(failure).and(flushed)
    }
}

/// The writer's queue, for a thread that may block.
pub struct Chunks(mpsc::Sender<Bytes>);

impl Write for Chunks {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let piece = &bytes[..bytes.len().min(CHUNK)];
        let sent = self.0.blocking_send(Bytes::copy_from_slice(piece));
        sent.map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(piece.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_chunks(mut queue: mpsc::Receiver<Bytes>, spent: &SyncSender<Bytes>) -> io::Result<()> {
    let mut stdout = unbuffered_stdout()?;
    while let Some(chunk) = queue.blocking_recv() {
        stdout.write_all(&chunk)?;
        if chunk.is_unique() {
            let _ = spent.try_send(chunk);
        }
    }
    stdout.flush()
}

/// The standard handle searches every write for its last newline, and splits it there.
#[cfg(unix)]
fn unbuffered_stdout() -> io::Result<impl Write> {
    use std::os::fd::AsFd;

    let descriptor = io::stdout().as_fd().try_clone_to_owned()?;
    Ok(std::fs::File::from(descriptor))
}

#[cfg(not(unix))]
fn unbuffered_stdout() -> io::Result<impl Write> {
    Ok(io::stdout())
}

fn failure(error: io::Error) -> Failure {
    match error.kind() {
        io::ErrorKind::BrokenPipe => Failure::PipeClosed,
        _ => Failure::io("write to stdout", &error),
    }
}
