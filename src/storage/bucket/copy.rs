//! Stores a segment: its data, its indexes, and last its manifest.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::Bytes;

use super::checksums::{Checksums, block_size};
use super::layout::{INDEXES, LOG, MANIFEST, Name};
use super::manifest::{Form, Manifest};
use super::read::BucketReader;
use crate::storage::client::{Client, Upload, head_of};
use crate::storage::custom::{CustomField, custom_metadata};
use crate::storage::transform::{Encoder, HEAD_BYTES, Transforms};
use crate::storage::{IndexType, LogSegmentData, RemoteLogSegmentMetadata, StoredForm};
use crate::task::blocking;
use crate::{Error, ErrorKind, Result, limits};

pub(super) struct Copier<'a> {
    pub(super) client: &'a Client,
    pub(super) transforms: &'a Transforms,
    pub(super) custom_fields: &'a BTreeSet<CustomField>,
    /// Its cache must not outlive an earlier copy.
    pub(super) reader: &'a BucketReader,
}

impl Copier<'_> {
    /// Returns the segment's custom metadata.
    pub(super) async fn copy(
        &self,
        meta: &RemoteLogSegmentMetadata,
        data: &LogSegmentData,
    ) -> Result<Option<Bytes>> {
        let mut indexes = Vec::new();
        for index in IndexType::ALL {
            indexes.push(data.read_index(*index).await?);
        }
        if meta.plain_key().is_some() {
            return self.copy_plain(meta, data, &indexes).await.map(|()| None);
        }
        // Rejects oversized custom metadata before anything is written.
        self.custom_metadata(meta, 2 * limits::SEGMENT_BYTES)?;
        let mut encoder = None;
        if self.transforms.changes_uploads() {
            if !data.has_new_id
                && let Some((stored_form, all_bytes)) = self.keep_earlier_copy(meta).await?
            {
                data.stored_form.get_or_init(|| stored_form);
                return self.custom_metadata(meta, all_bytes);
            }
            // Only Kafka's batches say whether they are compressed.
            let head = if self.transforms.needs_head() && meta.is_kafka() {
                let length = HEAD_BYTES.min(meta.size());
                head_of(data, length).await?
            } else {
                Vec::new()
            };
            encoder = self.transforms.encoder(&head)?.map(Arc::new);
        }
        let has_own_keys = data.has_new_id || self.transforms.changes_uploads();
        let (manifest, all_bytes) = match self.store_data(meta, data, indexes, encoder).await {
            Err(error) if has_own_keys => return Err(self.abandon(meta, error).await),
            stored => stored?,
        };
        let client = self.client;
        let path = self.reader.path(meta, MANIFEST)?;
        if let Err(error) = client.put(&path, manifest).await {
            // A manifest that may have landed, or may still, must keep its data.
            let is_absent =
                |found: Result<_>| found.is_err_and(|e| e.kind() == ErrorKind::NotFound);
            if has_own_keys
                && !error.is_retryable()
                && is_absent(client.get(&path, limits::MANIFEST_BYTES).await)
            {
                return Err(self.abandon(meta, error).await);
            }
            return Err(error);
        }
        self.reader.forget(meta);
        self.custom_metadata(meta, all_bytes)
    }

    /// Deletes what a failed attempt has stored, since the next will not overwrite it. If the store is
    /// down or the delete fails, those objects are orphans.
    async fn abandon(&self, meta: &RemoteLogSegmentMetadata, error: Error) -> Error {
        if let (Ok(log), Ok(indexes)) =
            (self.reader.path(meta, LOG), self.reader.path(meta, INDEXES))
            && !error.is_retryable()
        {
            let _ = self.client.delete(&[log, indexes]).await;
        }
        error
    }

    async fn copy_plain(
        &self,
        meta: &RemoteLogSegmentMetadata,
        data: &LogSegmentData,
        indexes: &[Option<Bytes>],
    ) -> Result<()> {
        let problem = match indexes.iter().flatten().any(|index| !index.is_empty()) {
            true => "a plain object has no place for indexes: store each as an object too",
            false if self.transforms.encrypts() => {
                "a plain object has no place for a data key, so it cannot be encrypted"
            }
            false => {
                let path = self.reader.path(meta, LOG)?;
                let upload = Upload::open(self.client, path, data, meta.size());
                return upload.await?.plain().await;
            }
        };
        Err(Error::invalid(problem).context(meta))
    }

    /// Stores the data and the indexes. Returns the manifest, and the total size of all three
    /// objects.
    async fn store_data(
        &self,
        meta: &RemoteLogSegmentMetadata,
        data: &LogSegmentData,
        mut indexes: Vec<Option<Bytes>>,
        encoder: Option<Arc<Encoder>>,
    ) -> Result<(Bytes, u64)> {
        let client = self.client;
        let log = self.reader.path(meta, LOG)?;
        let size = meta.size();
        if let Some(encoder) = encoder.clone() {
            let encode =
                move |index: Option<Bytes>| index.map(|index| encoder.index(index)).transpose();
            indexes = blocking(move || indexes.into_iter().map(encode).collect()).await?;
        }
        let (manifest, joined) = Manifest::join(meta, &indexes).map_err(|e| e.context(meta))?;
        let of_index = |index: IndexType| {
            let stored = indexes[index as usize].as_deref();
            crc_fast::crc32_iscsi(stored.unwrap_or_default())
        };
        let of_indexes = std::array::from_fn(|number| of_index(IndexType::ALL[number]));
        drop(indexes);
        let encode = |form| manifest.encode(form).map_err(|error| error.context(meta));
        // Rejects an oversized manifest before anything is written.
        let mut form = Form::plain(size);
        let mut data_bytes = size;
        encode(Form::plain(size))?;
        let upload = Upload::open(client, log, data, size).await?;
        let (block_size, blocks) = match encoder {
            None => (block_size(size), upload.in_blocks(block_size(size)).await?),
            Some(encoder) => {
                let chunks = upload.encoded(encoder.clone()).await?;
                let sizes = Vec::from_iter(chunks.iter().map(|chunk| chunk.size));
                form.chunks = encoder.chunk_index(size, &sizes)?;
                (form.compressed, form.key) = (encoder.compresses, encoder.wrapped_key());
                data_bytes = sizes.into_iter().map(u64::from).sum();
                (
                    encoder.chunk_size,
                    chunks.iter().map(|c| c.checksum).collect(),
                )
            }
        };
        form.checksums = Some(Checksums {
            block_size,
            blocks: blocks.into(),
            indexes: of_indexes,
        });
        data.stored_form.get_or_init(|| StoredForm {
            size: data_bytes,
            index_bytes: 0,
            has_checksums: true,
            is_encrypted: form.key.is_some(),
        });
        let manifest = encode(form)?;
        let all_bytes = data_bytes + (joined.len() + manifest.len()) as u64;
        client
            .put(&self.reader.path(meta, INDEXES)?, joined)
            .await?;
        if let Some(gate) = data.gate.clone() {
            gate.await?;
        }
        Ok((manifest, all_bytes))
    }

    /// New data would be unreadable under an old manifest. So an earlier copy with this id is kept
    /// if it is complete; otherwise its manifest is deleted first. Returns how the kept copy is
    /// stored, and its total size.
    async fn keep_earlier_copy(
        &self,
        meta: &RemoteLogSegmentMetadata,
    ) -> Result<Option<(StoredForm, u64)>> {
        let client = self.client;
        let path = self.reader.path(meta, MANIFEST)?;
        let bytes = match client.get(&path, limits::MANIFEST_BYTES).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            // Without the right to list, S3 refuses a missing key.
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return client.delete(&[path]).await.map(|()| None);
            }
            object => object?.bytes,
        };
        let whole = async {
            let manifest = Manifest::parse(&bytes).map_err(|error| error.context(&path))?;
            let earlier = &manifest.segment;
            let indexes = manifest.indexes_size();
            let is_same = (earlier.offsets(), earlier.size()) == (meta.offsets(), meta.size());
            let is_safe = earlier.is_encrypted() || !self.transforms.encrypts();
            for (suffix, size) in [(LOG, earlier.stored_form().size), (INDEXES, indexes)] {
                let last = client.download(
                    self.reader.path(meta, suffix)?,
                    size.saturating_sub(1)..size,
                    size,
                );
                last.into_bytes().await?;
            }
            let sizes = (
                earlier.stored_form(),
                earlier.stored_form().size + indexes + bytes.len() as u64,
            );
            Ok::<_, Error>((is_same && is_safe).then_some(sizes))
        };
        match whole.await {
            Ok(Some(sizes)) => return Ok(Some(sizes)),
            Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Corrupt) => {
                return Err(error);
            }
            _ => {}
        }
        self.reader.forget(meta);
        client.delete(&[path]).await.map(|()| None)
    }

    fn custom_metadata(
        &self,
        meta: &RemoteLogSegmentMetadata,
        bytes: u64,
    ) -> Result<Option<Bytes>> {
        let fields = self.custom_fields;
        let prefix = self.client.prefix();
        if fields.is_empty() {
            return Ok(None);
        }
        let custom = custom_metadata(fields, bytes, prefix, &Name::of(meta).stem());
        limits::check(
            "its custom metadata",
            custom.len() as u64,
            limits::CUSTOM_METADATA_BYTES,
        )
        .map_err(|error| error.context(meta))?;
        Ok(Some(custom.into()))
    }
}
