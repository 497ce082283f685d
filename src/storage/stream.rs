//! The bytes of a fetch.

use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream, FusedStream};
use futures::{Stream, StreamExt, TryStreamExt};

use crate::{Error, ErrorKind, Result};

/// A digest of an object's ETag.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Version(u64);

impl Version {
    pub(super) fn of(e_tag: &str) -> Self {
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one(e_tag))
    }

    /// Keeps the first version that a read meets in `pinned`, and fails on any other.
    pub(crate) fn pin(pinned: &mut Option<Self>, found: Option<Self>) -> Result<()> {
        if found.is_some_and(|found| *pinned.get_or_insert(found) != found) {
            let message = "the object was overwritten while it was read; fetch it again";
            return Err(Error::new(ErrorKind::Conflict, message));
        }
        Ok(())
    }
}

/// The bytes of a segment, in order, in pieces of any size.
///
/// It ends after the last byte that was asked for, or after one error; never early. Drop it to stop
/// reading.
#[must_use = "a stream does nothing until it is polled"]
pub struct SegmentStream {
    pieces: Option<BoxStream<'static, Result<Bytes>>>,
    /// How long the first piece waited for the manifest. That is not part of its request's latency.
    pub(crate) held_back: Duration,
    /// The version that the bytes are of, if they are a plain object's.
    pub(crate) version: Option<Version>,
}

impl SegmentStream {
    /// Wraps a stream, for implementations of [`RemoteStorageManager`](super::RemoteStorageManager).
    pub fn new(pieces: impl Stream<Item = Result<Bytes>> + Send + 'static) -> Self {
        Self {
            pieces: Some(pieces.boxed()),
            held_back: Duration::ZERO,
            version: None,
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
