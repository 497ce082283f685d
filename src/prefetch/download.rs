//! Drains one request's body into the pool's blocks, as fast as it arrives, whatever its readers
//! do.
//!
//! The bytes are copied, because an arrival is a slice of the connection's much larger buffer.

use std::ops::Range;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::TryStreamExt;
use tokio::time::{Instant, sleep};

use super::cache::Piece;
use super::pool::BLOCK;
use crate::storage::{RemoteLogSegmentMetadata, SegmentStream, Version};
use crate::{Error, ErrorKind, Result};

/// How long bytes may wait for their block to fill. Under TLS they arrive 16 KiB at a time, and handing
/// each on would cost more than decrypting it. A healthy connection fills a block in half this time.
const LINGER: Duration = Duration::from_millis(10);

/// Where a download's bytes go.
pub(super) trait Receiver {
    /// A buffer for the start of the `bytes` that are still to come.
    fn buffer(&self, bytes: u64) -> BytesMut;

    fn receive(&self, piece: Piece);
}

/// Hands `body`, which must have exactly the bytes of `range`, to `receiver`.
pub(super) async fn drain(
    mut body: SegmentStream,
    segment: &RemoteLogSegmentMetadata,
    range: Range<u64>,
    receiver: &(impl Receiver + Sync),
) -> Result<()> {
    let wrong_length = |how| {
        let message = format!("{segment}: the storage sent {how} bytes than were asked for");
        Error::new(ErrorKind::Unavailable, message)
    };
    let start = range.start;
    let mut filler = Filler {
        receiver,
        block: BytesMut::new(),
        pooled: false,
        version: body.version,
        left: range,
    };
    let mut linger = std::pin::pin!(sleep(LINGER));
    let mut lingers_for = None;
    while !filler.left.is_empty() {
        let arrival = tokio::select! {
            biased;
            arrival = body.try_next() => arrival,
            () = &mut linger, if !filler.block.is_empty() => {
                filler.flush();
                continue;
            }
        };
        let arrival = arrival.and_then(|arrival| match arrival {
            Some(bytes) if bytes.len() as u64 <= filler.left.end - filler.left.start => Ok(bytes),
            Some(_) => Err(wrong_length("more")),
            None => Err(wrong_length("fewer")),
        });
        let first = filler.left.start == start;
        let arrival = arrival.inspect_err(|_| filler.flush())?;
        filler.fill(&arrival);
        if first {
            // Flush at once: a reader may be waiting, and the planner measures first-byte latency.
            filler.flush();
        } else if lingers_for.replace(filler.pending()) != Some(filler.pending()) {
            linger.as_mut().reset(Instant::now() + LINGER);
        }
    }
    Ok(())
}

struct Filler<'a, R> {
    receiver: &'a R,
    /// The bytes that have not been handed on, and the spare capacity after them.
    block: BytesMut,
    pooled: bool,
    version: Option<Version>,
    /// What has not arrived.
    left: Range<u64>,
}

impl<R: Receiver> Filler<'_, R> {
    /// The position of the first byte that has not been handed on.
    fn pending(&self) -> u64 {
        self.left.start - self.block.len() as u64
    }

    fn room(&self) -> usize {
        self.block.capacity() - self.block.len()
    }

    fn fill(&mut self, arrival: &Bytes) {
        let mut rest = &arrival[..];
        while !rest.is_empty() {
            if self.room() == 0 {
                self.block = self.receiver.buffer(self.left.end - self.left.start);
                self.pooled = self.block.capacity() == BLOCK;
            }
            let part;
            (part, rest) = rest.split_at(self.room().min(rest.len()));
            self.block.extend_from_slice(part);
            self.left.start += part.len() as u64;
            if self.room() == 0 || self.left.is_empty() {
                self.flush();
            }
        }
    }

    fn flush(&mut self) {
        if self.block.is_empty() {
            return;
        }
        let position = self.pending();
        let full = self.room() == 0;
        let bytes = if full {
            std::mem::take(&mut self.block)
        } else {
            self.block.split()
        };
        self.receiver.receive(Piece {
            position,
            bytes: bytes.freeze(),
            ends_block: full && self.pooled,
            version: self.version,
        });
    }
}
