//! Reads an object, checks its length, and resumes a broken body from where it stopped.
//!
//! Time counts only while the caller waits, so a slow reader is never mistaken for a stalled store.

use std::io::SeekFrom;
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, Stream, StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{GetOptions, GetResult, GetResultPayload};
use tokio::io::{AsyncReadExt, AsyncSeekExt};
use tokio_util::io::ReaderStream;

use super::conditional::version_of;
use super::retry::{Attempts, BodyTimer, Operation};
use super::{Client, disk_error};
use crate::storage::{SegmentStream, Version};
use crate::{Error, ErrorKind, Result, limits};

/// Files are read in pieces of this size: object_store's 8 KiB cost a thread hop each.
const FILE_PIECE: usize = 256 << 10;

type Body = BoxStream<'static, object_store::Result<Bytes>>;

/// A small object, whole.
pub(crate) struct Object {
    pub(crate) bytes: Bytes,
    pub(super) version: Option<String>,
}

/// A retry starts over, so the bytes are all of one version.
pub(super) async fn get(client: &Client, path: &Path, limit: u64) -> Result<Object> {
    let mut attempts = client.0.retry.begin(Duration::ZERO);
    let mut timer = BodyTimer::default();
    let mut furthest = 0;
    loop {
        match try_get(
            client,
            path,
            limit,
            &mut attempts,
            (&mut timer, &mut furthest),
        )
        .await
        {
            Ok(object) => return Ok(object),
            Err(error) => attempts.back_off(client.add_context(path, error)).await?,
        }
    }
}

async fn try_get(
    client: &Client,
    path: &Path,
    limit: u64,
    attempts: &mut Attempts<'_>,
    (timer, furthest): (&mut BodyTimer, &mut usize),
) -> Result<Object> {
    let path = client.stored(path);
    let request = client.store().get_opts(&path, GetOptions::default());
    let answer = attempts.send(Operation::Get, request).await?;
    let size = answer.meta.size;
    let meta = &answer.meta;
    let version = version_of(meta.e_tag.clone(), meta.version.clone());
    limits::check("the object", size, limit)?;
    let mut body = body_of(answer);
    let mut bytes = Vec::new();
    while let Some(piece) = attempts.receive_body(timer, body.try_next()).await? {
        bytes.extend_from_slice(&piece);
        if bytes.len() as u64 > size {
            return Err(wrong_length("long"));
        }
        // Only getting further than before is progress, or a body that is always cut would never fail.
        if bytes.len() > *furthest {
            *furthest = bytes.len();
            attempts.progressed();
        }
    }
    if (bytes.len() as u64) < size {
        return Err(wrong_length("short"));
    }
    let bytes = bytes.into();
    Ok(Object { bytes, version })
}

/// A range of an object, which must have a known size.
pub(super) struct Download {
    client: Client,
    path: Path,
    /// The bytes not received yet.
    range: Range<u64>,
    size: u64,
    body: Option<Body>,
    timer: BodyTimer,
    /// That of the latest answer, and whether later answers must have the same.
    version: Option<Version>,
    pinned: bool,
}

impl Download {
    pub(super) fn new(client: &Client, path: Path, range: Range<u64>, size: u64) -> Self {
        Self {
            client: client.clone(),
            path,
            range,
            size,
            body: None,
            timer: BodyTimer::default(),
            version: None,
            pinned: false,
        }
    }

    /// For an object that may be overwritten with other bytes. It waits for the first piece, and resumes only from that
    /// version.
    pub(super) async fn pinned(mut self) -> Result<SegmentStream> {
        let first = self.next().await?;
        let version = self.version;
        self.pinned = true;
        let mut bytes = SegmentStream::new(stream::iter(first.map(Ok)).chain(self.pieces()));
        bytes.version = version;
        Ok(bytes)
    }

    pub(super) fn pieces(self) -> impl Stream<Item = Result<Bytes>> {
        stream::try_unfold(self, |mut download| async {
            Ok(download.next().await?.map(|piece| (piece, download)))
        })
    }

    async fn next(&mut self) -> Result<Option<Bytes>> {
        if self.range.is_empty() {
            return Ok(None);
        }
        let client = self.client.clone();
        let mut attempts = client.0.retry.begin(Duration::ZERO);
        loop {
            match self.try_next(&mut attempts).await {
                Ok(piece) => return Ok(Some(piece)),
                Err(error) => {
                    attempts
                        .back_off(client.add_context(&self.path, error))
                        .await?
                }
            }
        }
    }

    async fn try_next(&mut self, attempts: &mut Attempts<'_>) -> Result<Bytes> {
        let mut body = match self.body.take() {
            Some(body) => body,
            None => self.request(attempts).await?,
        };
        let piece = attempts
            .receive_body(&mut self.timer, body.try_next())
            .await?;
        let piece = piece.ok_or_else(|| wrong_length("short"))?;
        let length = piece.len() as u64;
        if length > self.range.end - self.range.start {
            return Err(wrong_length("long"));
        }
        if length == self.range.end - self.range.start {
            // Seeing the end also frees the connection for another request.
            if let Some(Some(Ok(_))) = body.next().now_or_never() {
                return Err(wrong_length("long"));
            }
        } else {
            self.body = Some(body);
        }
        self.range.start += length;

        Ok(piece)
    }

    async fn request(&mut self, attempts: &mut Attempts<'_>) -> Result<Body> {
        let options = GetOptions::new().with_range(Some(self.range.clone()));
        let path = self.client.stored(&self.path);
        let request = self.client.store().get_opts(&path, options);
        let answer = attempts.send(Operation::Get, request).await?;
        if answer.meta.size != self.size {
            let found = answer.meta.size;
            let expected = self.size;
            let message = format!("the object has {found} bytes, but its metadata says {expected}");
            return Err(Error::corrupt(message));
        }
        if answer.range != self.range {
            let found = &answer.range;
            let asked = &self.range;
            let message = format!("the store answered with bytes {found:?} in place of {asked:?}");
            return Err(Error::new(ErrorKind::Unavailable, message));
        }
        let e_tag = version_of(answer.meta.e_tag.clone(), None);
        let version = e_tag.as_deref().map(Version::of);
        if self.pinned {
            Version::pin(&mut self.version, version)?
        } else {
            self.version = version;
        }
        Ok(body_of(answer))
    }
}

/// The non-empty pieces of an answer.
fn body_of(answer: GetResult) -> Body {
    let Range { start, end } = answer.range;
    let pieces = match answer.payload {
        GetResultPayload::Stream(pieces) => pieces,
        GetResultPayload::File(file, _) => {
            let mut file = tokio::fs::File::from_std(file);
            let capacity = (end - start).clamp(1, FILE_PIECE as u64) as usize;
            let pieces = async move {
                file.seek(SeekFrom::Start(start)).await?;
                Ok::<_, std::io::Error>(ReaderStream::with_capacity(
                    file.take(end - start),
                    capacity,
                ))
            };
            stream::once(pieces)
                .try_flatten()
                .map_err(disk_error)
                .boxed()
        }
    };
    pieces
        .try_filter(|piece| std::future::ready(!piece.is_empty()))
        .boxed()
}

fn wrong_length(how: &str) -> Error {
    Error::new(ErrorKind::Unavailable, format!("the body was too {how}"))
}
