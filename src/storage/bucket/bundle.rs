//! A bundle: one object with a *body*, which is compressed, encrypted and checked as a segment's data is, and a *head*
//! in clear text that describes it. It takes one request to store, where a segment takes three.
//!
//! The body's chunks come first, then the deflated head, then the head's length in four bytes.

use std::io::{Read, Write};
use std::ops::Range;
use std::sync::Arc;

use bytes::{BufMut, Bytes};
use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Bucket, sealed};
use crate::storage::RemoteLogSegmentMetadata;
use crate::storage::client::Listed;
use crate::storage::transform::{ChunkIndex, Stored, Table, Wrapped};
use crate::task::blocking;
use crate::{Error, Result, limits};

/// The head is looked for in this many bytes at the end, which hold that of several thousand partitions.
const FIRST_READ: u64 = 64 << 10;

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    /// So that an object which was copied to another key is refused.
    key: String,
    head: T,
    body: Option<BundleBody>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct BundleBody {
    chunk_index: ChunkIndex,
    compression: bool,
    encryption: Option<Wrapped>,
    checksums: Vec<u32>,
}

/// A stored bundle, whose head has been read.
#[derive(Clone)]
pub(crate) struct Bundle {
    bucket: Bucket,
    object: Listed,
    /// How its body is stored, and the checksum of each chunk.
    body: Option<(Arc<Stored>, Arc<[u32]>)>,
    /// The bytes of its body.
    pub(crate) size: u64,
}

impl Bundle {
    /// The bytes to store at `key`.
    pub(crate) async fn encode(
        bucket: &Bucket,
        key: &str,
        head: impl Serialize + Send + 'static,
        body: Vec<u8>,
    ) -> Result<Bytes> {
        let bucket = bucket.clone();
        let key = key.to_owned();
        blocking(move || {
            let mut object = Vec::with_capacity(body.len() + FIRST_READ as usize);
            let body = Some(&body).filter(|body| !body.is_empty());
            let body = body.map(|body| encode_body(&bucket, body, &mut object));
            let body = body.transpose()?;
            let start = object.len();
            let mut deflater = DeflateEncoder::new(object, flate2::Compression::fast());
            deflater.write_all(&sealed::seal(&Envelope { key, head, body })?)?;
            let mut object = deflater.finish()?;
            object.put_u32((object.len() - start) as u32);
            Ok(object.into())
        })
        .await
    }

    /// Encodes it, and stores it.
    pub(crate) async fn put(
        bucket: &Bucket,
        key: &str,
        head: impl Serialize + Send + 'static,
        body: Vec<u8>,
    ) -> Result<()> {
        let client = bucket.client();
        let bytes = Self::encode(bucket, key, head, body);
        client.put(&client.path(key)?, bytes.await?).await
    }

    /// Reads the head of a listed bundle.
    pub(crate) async fn open<T>(bucket: &Bucket, object: &Listed) -> Result<(T, Self)>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let open = async {
            let envelope = sealed::read_twice(|| read_envelope(bucket, object)).await?;
            let Envelope { key, head, body } = envelope;
            if key != object.key {
                return Err(Error::corrupt(format!("it is a copy of {key}")));
            }
            let size = (body.as_ref()).map_or(0, |body| body.chunk_index.original_file_size);
            let stored = |body: BundleBody| {
                let is_encrypted = body.encryption.is_some();
                let table = Table::new(&body.chunk_index, body.compression, is_encrypted)?;
                let stored = Stored::new(table, body.compression, body.encryption);
                Ok::<_, Error>((stored, body.checksums.into()))
            };
            let bundle = Self {
                bucket: bucket.clone(),
                object: object.clone(),
                body: body.map(stored).transpose()?,
                size,
            };
            Ok((head, bundle))
        };
        open.await.map_err(|error| error.context(&object.key))
    }

    pub(crate) fn key(&self) -> &str {
        &self.object.key
    }

    /// Reads `range` of its body.
    pub(crate) async fn read(&self, range: Range<u64>) -> Result<Bytes> {
        if range.end > self.size {
            return Err(Error::corrupt("its head is of a longer body").context(self.key()));
        }
        let Some((stored, checksums)) = self.body.as_ref().filter(|_| !range.is_empty()) else {
            return Ok(Bytes::new());
        };
        let client = self.bucket.client();
        let transforms = &self.bucket.0.reader.transforms;
        let read = || async {
            let path = client.path(self.key())?;
            let decoder = transforms.decoder(stored).await?;
            let download = |range, _| client.download(path, range, self.object.size);
            let name = RemoteLogSegmentMetadata::plain(self.key(), self.size);
            let bytes = decoder.range(name, range.clone(), Some(checksums.clone()), download);
            bytes.into_bytes().await
        };
        let bytes = sealed::read_twice(read).await;
        bytes.map_err(|error| error.context(self.key()))
    }
}

fn encode_body(bucket: &Bucket, body: &[u8], object: &mut Vec<u8>) -> Result<BundleBody> {
    let encoder = bucket.0.reader.transforms.chunker(body)?;
    let mut sizes = Vec::new();
    let mut checksums = Vec::new();
    for chunk in body.chunks(encoder.chunk_size as usize) {
        let start = object.len();
        sizes.push(encoder.chunk(chunk, object)?);
        checksums.push(crc_fast::crc32_iscsi(&object[start..]));
    }
    Ok(BundleBody {
        chunk_index: encoder.chunk_index(body.len() as u64, &sizes)?,
        compression: encoder.compresses,
        encryption: encoder.wrapped_key(),
        checksums,
    })
}

async fn read_envelope<T>(bucket: &Bucket, object: &Listed) -> Result<Envelope<T>>
where
    T: DeserializeOwned + Send + 'static,
{
    let client = bucket.client();
    let size = object.size;
    let path = client.path(&object.key)?;
    let last = |bytes: u64| client.download(path.clone(), size - bytes..size, size);
    let damaged = || Error::corrupt("its head is damaged");
    let mut end = last(size.min(FIRST_READ)).into_bytes().await?;
    let length = u64::from(u32::from_be_bytes(*end.last_chunk().ok_or_else(damaged)?)) + 4;
    if length > size.min(limits::INDEX_BYTES) {
        return Err(damaged());
    }
    if length > end.len() as u64 {
        end = last(length).into_bytes().await?;
    }
    blocking(move || {
        let deflated = DeflateDecoder::new(&end[end.len() - length as usize..]);
        let mut head = Vec::new();
        let inflated = deflated.take(limits::INDEX_BYTES).read_to_end(&mut head);
        inflated.map_err(|error| damaged().with_source(error))?;
        sealed::open(&head)
    })
    .await
}
