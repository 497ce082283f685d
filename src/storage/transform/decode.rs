//! Decodes a transformed segment. A chunk is served only once all of it has been checked.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytes::{Buf, Bytes};
use futures::{TryStreamExt, stream};

use super::cipher::Cipher;
use super::compress::decompress;
use super::{Cores, Keyring, Table, Wrapped};
use crate::storage::{RemoteLogSegmentMetadata, SegmentStream};
use crate::{Error, ErrorKind, Result};

/// How a segment is stored, by its manifest.
pub(in crate::storage) struct Stored {
    pub(in crate::storage) table: Table,
    compressed: bool,
    wrapped: Option<Wrapped>,
    cipher: OnceLock<Result<Arc<Cipher>>>,
}

impl Stored {
    pub(in crate::storage) fn new(
        table: Table,
        compressed: bool,
        wrapped: Option<Wrapped>,
    ) -> Arc<Self> {
        Arc::new(Self {
            table,
            compressed,
            wrapped,
            cipher: OnceLock::new(),
        })
    }

    /// Unwraps the data key, the first time.
    pub(super) async fn decoder(
        self: &Arc<Self>,
        keyring: &Keyring,
        cores: &Cores,
    ) -> Result<Decoder> {
        let cipher = match (&self.wrapped, self.cipher.get()) {
            (None, _) => None,
            (_, Some(cipher)) => Some(cipher.clone()?),
            (Some(wrapped), None) => {
                let stored = self.clone();
                let wrapped = wrapped.clone();
                let keyring = keyring.clone();
                let unwrap = move || keyring.unwrap(&wrapped).map(Arc::new);
                let once = move || stored.cipher.get_or_init(unwrap).clone();
                Some(cores.run(once).await?)
            }
        };
        Ok(Decoder {
            stored: self.clone(),
            cipher,
            cores: cores.clone(),
        })
    }
}

#[derive(Clone)]
pub(in crate::storage) struct Decoder {
    stored: Arc<Stored>,
    cipher: Option<Arc<Cipher>>,
    cores: Cores,
}

impl Decoder {
    /// Streams `range` of `segment`. `download` gets the stored range that is needed, and the object's size.
    pub(in crate::storage) fn range(
        self,
        segment: RemoteLogSegmentMetadata,
        range: Range<u64>,
        checksums: Option<Arc<[u32]>>,
        download: impl FnOnce(Range<u64>, u64) -> SegmentStream,
    ) -> SegmentStream {
        let table = &self.stored.table;
        let chunks = table.chunks(&range);
        let reading = Decoding {
            body: download(table.stored(chunks.clone()), table.stored_size()),
            arrived: Bytes::new(),
            spare: Vec::new(),
            decoder: self,
            segment,
            range,
            chunks,
            checksums,
        };
        SegmentStream::new(stream::try_unfold(reading, |mut reading| async {
            Ok(reading.next().await?.map(|piece| (piece, reading)))
        }))
    }

    pub(in crate::storage) async fn index(self, stored: Bytes) -> Result<Bytes> {
        if self.cipher.is_none() || stored.is_empty() {
            return Ok(stored);
        }
        let cores = self.cores.clone();
        let open = move || Ok(Bytes::copy_from_slice(self.open(&mut Vec::from(stored))?));
        cores.run(open).await
    }

    fn open<'a>(&self, stored: &'a mut [u8]) -> Result<&'a [u8]> {
        match &self.cipher {
            Some(cipher) => cipher
                .open(stored)
                .ok_or_else(|| Error::corrupt("it fails its authentication tag")),
            None => Ok(stored),
        }
    }

    /// Returns the chunk's `size` bytes, and the buffer `stored` unless they are in it.
    fn chunk(&self, mut stored: Vec<u8>, size: u64) -> Result<(Bytes, Vec<u8>)> {
        let base = stored.as_ptr().addr();
        let opened = self.open(&mut stored)?;
        if self.stored.compressed {
            let mut original = Vec::new();
            decompress(opened, size..=size, &mut original)?;
            return Ok((original.into(), stored));
        }
        let start = opened.as_ptr().addr() - base;
        let within = start..start + opened.len();
        Ok((Bytes::from(stored).slice(within), Vec::new()))
    }
}

struct Decoding {
    decoder: Decoder,
    segment: RemoteLogSegmentMetadata,
    range: Range<u64>,
    /// The chunks not decoded yet.
    chunks: Range<u64>,
    /// Of each chunk as it is stored.
    checksums: Option<Arc<[u32]>>,
    body: SegmentStream,
    /// Bytes received for the next chunks.
    arrived: Bytes,
    spare: Vec<u8>,
}

impl Decoding {
    async fn next(&mut self) -> Result<Option<Bytes>> {
        let Some(number) = self.chunks.next() else {
            return Ok(None);
        };
        let table = &self.decoder.stored.table;
        let stored = table.stored(number..number + 1);
        let original = table.original(number);
        let stored = self.take((stored.end - stored.start) as usize).await?;
        let decoder = self.decoder.clone();
        let size = original.end - original.start;
        let expected = (self.checksums.as_ref()).map(|all| all.get(number as usize).copied());
        let decode = move || {
            if expected.is_some_and(|crc| crc != Some(crc_fast::crc32_iscsi(&stored))) {
                return Err(Error::corrupt("it fails its checksum"));
            }
            decoder.chunk(stored, size)
        };
        let decoded = self.decoder.cores.run(decode).await;
        let chunk;
        (chunk, self.spare) = decoded.map_err(|error| {
            error.context(format_args!(
                "{}: the chunk at byte {}",
                self.segment, original.start
            ))
        })?;
        let within = |position: u64| {
            (position.clamp(original.start, original.end) - original.start) as usize
        };
        Ok(Some(
            chunk.slice(within(self.range.start)..within(self.range.end)),
        ))
    }

    async fn take(&mut self, length: usize) -> Result<Vec<u8>> {
        let mut bytes = std::mem::take(&mut self.spare);
        bytes.clear();
        bytes.reserve_exact(length);
        while bytes.len() < length {
            if self.arrived.is_empty() {
                let arrived = self.body.try_next().await?;
                self.arrived = arrived
                    .ok_or_else(|| Error::new(ErrorKind::Internal, "a download ended early"))?;
            }
            let count = self.arrived.len().min(length - bytes.len());
            bytes.extend_from_slice(&self.arrived[..count]);
            self.arrived.advance(count);
        }
        Ok(bytes)
    }
}
