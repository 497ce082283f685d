//! The bytes of a fetch.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream, FusedStream};
use futures::{Stream, StreamExt, TryStreamExt};

use crate::Result;

/// The bytes of a segment, in order, in pieces of any size.
///
/// It ends after the last byte that was asked for, or after one error; never early. Drop it to stop
/// reading.
#[must_use = "a stream does nothing until it is polled"]
pub struct SegmentStream {
    pieces: Option<BoxStream<'static, Result<Bytes>>>,
    /// How long the first piece waited for the manifest. That is not part of its request's latency.
    pub(crate) held_back: Duration,
}

impl SegmentStream {
    /// Wraps a stream, for implementations of [`RemoteStorageManager`](super::RemoteStorageManager).
    pub fn new(pieces: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Self {
        Self {
            pieces: Some(pieces.boxed()),
            held_back: Duration::ZERO,
        }
    }

    /// Reads to the end, into one buffer.
    pub async fn into_bytes(mut self) -> Result<Bytes> {
        let mut all = Vec::new();
        while let Some(piece) = self.try_next().await? {
            all.extend_from_slice(&piece);
        }
        all.shrink_to_fit();
        Ok(all.into())
    }

    /// Waits for the first piece, so that a fetch that cannot start fails at the call, not in the
    /// stream.
    pub(crate) async fn begun(mut self) -> Result<Self> {
        let first = self.try_next().await?;
        Ok(Self::new(stream::iter(first.map(Ok)).chain(self)))
    }
}

impl Stream for SegmentStream {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(pieces) = &mut self.pieces else {
            return Poll::Ready(None);
        };
        let item = std::task::ready!(pieces.poll_next_unpin(cx));
        if !matches!(item, Some(Ok(_))) {
            self.pieces = None;
        }
        Poll::Ready(item)
    }
}

impl FusedStream for SegmentStream {
    fn is_terminated(&self) -> bool {
        self.pieces.is_none()
    }
}

impl fmt::Debug for SegmentStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SegmentStream").finish_non_exhaustive()
    }
}
