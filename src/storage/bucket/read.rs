//! Reads a segment's data and indexes, and checks them against its manifest.
//!
//! No byte is served before the manifest has said how the bytes are stored; but on a cold manifest, if they are
//! likely to be stored as they are, the request for them goes out beside it. What fails its check is read once more,
//! with nothing cached, since the damage may be that of one response.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use futures::future::{Either, select};
use futures::{FutureExt, TryStreamExt, stream};
use object_store::path::Path;
use tokio::time::Instant;

use super::checksums::{block_size, checked, whole_blocks};
use super::layout::{INDEXES, LOG, MANIFEST, Name, path_of};
use super::manifest::Manifest;
use super::manifests::Manifests;
use crate::storage::client::Client;
use crate::storage::transform::{Decoder, Transforms};
use crate::storage::{IndexType, RemoteLogSegmentMetadata as Segment, SegmentStream};
use crate::{Error, ErrorKind, Result};

pub(super) struct BucketReader {
    pub(super) client: Client,
    pub(super) manifests: Manifests,
    pub(super) transforms: Transforms,
}

impl BucketReader {
    pub(super) fn path(&self, segment: &Segment, suffix: &str) -> Result<Path> {
        path_of(&self.client, segment, suffix)
    }

    /// The manifest of a segment that can be served as `segment` describes it.
    pub(super) async fn manifest(&self, segment: &Segment) -> Result<Arc<Manifest>> {
        let path = self.path(segment, MANIFEST)?;
        let name = Name::of(segment);
        let manifest = self.manifests.get(&path, &name).await?;
        if Name::of(&manifest.segment) != name {
            let message = format!("{path} describes {}, and not {segment}", manifest.segment);
            return Err(Error::corrupt(message));
        }
        let stored = manifest.segment.size();
        let given = segment.size();
        if stored != given {
            let message = format!("{segment} has {stored} bytes, but its metadata says {given}");
            return Err(Error::corrupt(message));
        }
        Ok(manifest)
    }

    /// `None` for a segment that is stored as it is.
    pub(super) async fn decoder(&self, manifest: &Manifest) -> Result<Option<Decoder>> {
        let Some(stored) = manifest.stored.clone() else {
            return Ok(None);
        };
        let decoder = async { self.transforms.decoder(&stored?).await };
        let decoder = decoder.await.map_err(|e| e.context(&manifest.segment))?;
        Ok(Some(decoder))
    }

    pub(super) fn forget(&self, segment: &Segment) {
        let paths = (self.path(segment, MANIFEST), self.path(segment, INDEXES));
        if let (Ok(manifest), Ok(indexes)) = paths {
            self.manifests.forget(&manifest, &indexes);
        }
    }

    /// The bytes that are checked, and so downloaded, together. It is a guess until the manifest is cached.
    pub(super) fn unit(&self, segment: &Segment) -> u64 {
        let chunk = self.likely_chunk(segment);
        chunk.unwrap_or(block_size(segment.size()))
    }

    fn likely_chunk(&self, segment: &Segment) -> Option<u64> {
        let path = || self.path(segment, MANIFEST).ok();
        self.manifests.likely_chunk(path)
    }

    pub(super) async fn range(
        self: &Arc<Self>,
        segment: &Segment,
        range: Range<u64>,
    ) -> Result<SegmentStream> {
        let mut reading = Reading {
            reader: self.clone(),
            segment: segment.clone(),
            rest: range,
            body: None,
            failed_at: None,
        };
        let first = reading.next().await?;
        let held_back = reading.body.as_ref().map(|body| body.held_back);
        let pieces = stream::try_unfold((first, reading), |(first, mut reading)| async {
            let piece = match first {
                Some(first) => Some(first),
                None => reading.next().await?,
            };
            Ok(piece.map(|piece| (piece, (None, reading))))
        });
        let mut pieces = SegmentStream::new(pieces);
        pieces.held_back = held_back.unwrap_or_default();
        Ok(pieces)
    }

    async fn open(&self, segment: &Segment, range: Range<u64>) -> Result<SegmentStream> {
        let log = self.path(segment, LOG)?;
        let size = segment.size();
        let download = |range, size| self.client.download(log.clone(), range, size);
        let plain = download(whole_blocks(&range, size), size).begun();
        let mut plain = Box::pin(plain.map(|bytes| (bytes, Instant::now())));
        let mut early = None;
        let manifest = pin!(self.manifest(segment));
        // The manifest's error goes first: it says why the bytes are not as expected.
        let manifest = match self.likely_chunk(segment) {
            Some(_) => manifest.await?,
            None => match select(manifest, &mut plain).await {
                Either::Left((manifest, _)) => manifest?,
                Either::Right((begun, manifest)) => {
                    early = Some(begun);
                    manifest.await?
                }
            },
        };
        let checksums = manifest.checksums.as_ref().map(|all| all.blocks.clone());
        if let Some(decoder) = self.decoder(&manifest).await? {
            drop((plain, early));
            return Ok(decoder.range(segment.clone(), range, checksums, download));
        }
        let (body, arrived) = match early {
            Some(begun) => begun,
            None => plain.await,
        };
        let mut bytes = checked(body?, segment, range, checksums);
        bytes.held_back = arrived.elapsed();
        Ok(bytes)
    }

    pub(super) async fn index(&self, segment: &Segment, index: IndexType) -> Result<Bytes> {
        match self.index_once(segment, index).await {
            Err(error) if error.kind() == ErrorKind::Corrupt => self.forget(segment),
            outcome => return outcome,
        }
        self.index_once(segment, index).await
    }

    async fn index_once(&self, segment: &Segment, index: IndexType) -> Result<Bytes> {
        let manifests = &self.manifests;
        let path = self.path(segment, INDEXES)?;
        let is_cold = manifests.cached(&self.path(segment, MANIFEST)?).is_none();
        let all = is_cold.then(|| manifests.all_indexes(&path, segment.size()));
        let manifest = self.manifest(segment).await?;
        let decoder = self.decoder(&manifest).await?;
        let range = manifest.index(index);
        let range = range.ok_or_else(|| no_such_index(segment, index))?;
        let size = manifest.indexes_size();
        let stored = match all.flatten().filter(|_| !range.is_empty()) {
            Some(all) => all.await.and_then(|all| {
                let found = all.len() as u64;
                if found != size {
                    let message = format!("{path} has {found} bytes, but its manifest says {size}");
                    return Err(Error::corrupt(message));
                }
                let own = &all[range.start as usize..range.end as usize];
                Ok(Bytes::copy_from_slice(own))
            }),
            None => manifests.index(&path, range, size).await,
        };
        let stored = match stored {
            // Kafka takes "not found" for "no aborts", and remembers it. Here it would be a lie.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let message = format!("{segment}: it has a manifest, but its {index} is gone");
                self.forget(segment);
                self.manifest(segment).await?;
                return Err(Error::corrupt(message).with_source(error));
            }
            stored => stored?,
        };
        let decode = async {
            let mut checksums = manifest.checksums.iter();
            checksums.try_for_each(|all| all.check_index(index, &stored))?;
            match decoder {
                Some(decoder) => decoder.index(stored).await,
                None => Ok(stored),
            }
        };
        let decoded = decode.await;
        decoded.map_err(|error| error.context(format_args!("{segment}: its {index}")))
    }
}

pub(super) fn no_such_index(segment: &Segment, index: IndexType) -> Error {
    Error::new(ErrorKind::NotFound, format!("{segment} has no {index}"))
}

/// A read of a range, which begins again where it has met damage.
struct Reading {
    reader: Arc<BucketReader>,
    segment: Segment,
    rest: Range<u64>,
    body: Option<SegmentStream>,
    failed_at: Option<u64>,
}

impl Reading {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        loop {
            match self.try_next().await {
                Err(error)
                    if error.kind() == ErrorKind::Corrupt
                        && self.failed_at.replace(self.rest.start) != Some(self.rest.start) =>
                {
                    tracing::debug!(%error, "reading it again");
                    self.reader.forget(&self.segment);
                    self.body = None;
                }
                outcome => return outcome,
            }
        }
    }

    async fn try_next(&mut self) -> Result<Option<Bytes>> {
        let body = match &mut self.body {
            Some(body) => body,
            None => {
                let open = self.reader.open(&self.segment, self.rest.clone());
                self.body.insert(Box::pin(open).await?)
            }
        };
        let piece = body.try_next().await?;
        self.rest.start += piece.as_ref().map_or(0, |piece| piece.len() as u64);
        Ok(piece)
    }
}
