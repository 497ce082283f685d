//! Stores a segment: its data, its indexes, and last its manifest.

use std::sync::Arc;

use bytes::Bytes;

use super::Bucket;
use super::layout::{INDEXES, LOG, MANIFEST, Name};
use super::manifest::{Form, Manifest};
use crate::storage::custom::custom_metadata;
use crate::storage::transform::{Encoder, HEAD_BYTES};
use crate::storage::{IndexType, LogSegmentData, RemoteLogSegmentMetadata, RemoteStorageManager};
use crate::task::blocking;
use crate::{Error, ErrorKind, Result, limits};

impl Bucket {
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
        if !self.copies_are_identical() {
            if !data.has_new_id
                && let Some((data_bytes, all_bytes)) = self.keep_earlier_copy(meta).await?
            {
                data.stored_size.get_or_init(|| data_bytes);
                return self.custom_metadata(meta, all_bytes);
            }
            // An opaque segment has no batch header to read a codec from.
            let head = if self.0.transforms.needs_head() && !meta.is_opaque() {
                let length = HEAD_BYTES.min(meta.size());
                self.0.client.head_of(data, length).await?
            } else {
                Vec::new()
            };
            encoder = self.0.transforms.encoder(&head)?.map(Arc::new);
        }
        let has_own_keys = data.has_new_id || !self.copies_are_identical();
        let (manifest, all_bytes) = match self.store_data(meta, data, indexes, encoder).await {
            Err(error) if has_own_keys => return Err(self.abandon(meta, error).await),
            stored => stored?,
        };
        let (client, path) = (&self.0.client, self.path(meta, MANIFEST)?);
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
        self.forget(meta);
        self.custom_metadata(meta, all_bytes)
    }

    /// Deletes what a failed attempt has stored, since the next will not overwrite it. If the store is
    /// down or the delete fails, those objects are orphans.
    async fn abandon(&self, meta: &RemoteLogSegmentMetadata, error: Error) -> Error {
        if let (Ok(log), Ok(indexes)) = (self.path(meta, LOG), self.path(meta, INDEXES))
            && !error.is_retryable()
        {
            let _ = self.0.client.delete(&[log, indexes]).await;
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
            false if self.0.transforms.encrypts() => {
                "a plain object has no place for a data key, so it cannot be encrypted"
            }
            false => {
                return self
                    .0
                    .client
                    .upload(&self.path(meta, LOG)?, data, meta.size())
                    .await;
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
        let (client, log, size) = (&self.0.client, self.path(meta, LOG)?, meta.size());
        if let Some(encoder) = encoder.clone() {
            let encode =
                move |index: Option<Bytes>| index.map(|index| encoder.index(index)).transpose();
            indexes = blocking(move || indexes.into_iter().map(encode).collect()).await?;
        }
        let (manifest, joined) = Manifest::join(meta, &indexes).map_err(|e| e.context(meta))?;
        drop(indexes);
        let encode = |form| manifest.encode(form).map_err(|error| error.context(meta));
        let plain = encode(Form::plain(size))?;
        let (manifest, data_bytes) = match encoder {
            None => client
                .upload(&log, data, size)
                .await
                .map(|()| (plain, size))?,
            Some(encoder) => {
                let sizes = client
                    .upload_encoded(&log, data, size, encoder.clone())
                    .await?;
                let form = Form {
                    chunks: encoder.chunk_index(size, &sizes)?,
                    compressed: encoder.compresses,
                    key: encoder.wrapped_key(),
                };
                let stored = sizes.into_iter().map(u64::from).sum();
                data.stored_size.get_or_init(|| stored);
                (encode(form)?, stored)
            }
        };
        let all_bytes = data_bytes + (joined.len() + manifest.len()) as u64;
        client.put(&self.path(meta, INDEXES)?, joined).await?;
        if let Some(gate) = data.gate.clone() {
            gate.await?;
        }
        Ok((manifest, all_bytes))
    }

    /// New data would be unreadable under an old manifest. So an earlier copy with this id is kept
    /// if it is complete; otherwise its manifest is deleted first. Returns the kept copy's data
    /// size and total size.
    async fn keep_earlier_copy(
        &self,
        meta: &RemoteLogSegmentMetadata,
    ) -> Result<Option<(u64, u64)>> {
        let (client, path) = (&self.0.client, self.path(meta, MANIFEST)?);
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
            let (earlier, indexes) = (&manifest.segment, manifest.indexes_size());
            let is_same = (earlier.offsets(), earlier.size()) == (meta.offsets(), meta.size());
            let is_safe = manifest.is_encrypted() || !self.0.transforms.encrypts();
            for (suffix, size) in [(LOG, earlier.stored_size()), (INDEXES, indexes)] {
                let last =
                    client.download(self.path(meta, suffix)?, size.saturating_sub(1)..size, size);
                last.into_bytes().await?;
            }
            let sizes = (
                earlier.stored_size(),
                earlier.stored_size() + indexes + bytes.len() as u64,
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
        self.forget(meta);
        client.delete(&[path]).await.map(|()| None)
    }

    fn custom_metadata(
        &self,
        meta: &RemoteLogSegmentMetadata,
        bytes: u64,
    ) -> Result<Option<Bytes>> {
        let (fields, prefix) = (&self.0.custom_fields, self.0.client.prefix());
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
