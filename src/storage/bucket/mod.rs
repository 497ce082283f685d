//! [`RemoteStorageManager`] on an object store.
//!
//! The manifest is written last and deleted first, so a segment exists exactly when its manifest
//! does. No byte is served before the manifest has said how the bytes are stored; but on a cold
//! manifest, if they are likely to be stored as they are, the request for them goes out beside it.

mod check;
mod copy;
mod keys;
mod layout;
mod listing;
mod manifest;
mod manifests;
mod mark;
mod owner;
mod record;
mod sealed;
mod summary;

use std::collections::BTreeSet;
use std::fmt;
use std::pin::pin;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::FutureExt;
use futures::future::{Either, select};
use object_store::ObjectStore;
use object_store::list::PaginatedListStore;
use object_store::path::Path;
use tokio::time::Instant;

pub use self::check::Capability;
pub(crate) use self::keys::{Keys, ListedSegment, Orphan};
pub(crate) use self::layout::Name;
use self::layout::{INDEXES, LOG, MANIFEST};
pub(crate) use self::listing::Described;
use self::manifest::Manifest;
pub(crate) use self::manifests::BULK_READS;
use self::manifests::Manifests;
pub(crate) use self::mark::Mark;
pub(crate) use self::record::Bounds;
pub(crate) use self::summary::SummaryPart;
use super::client::{Backend, BucketStats, Client, exact_path};
use super::custom::{CustomField, Relocation};
use super::location::Location;
use super::transform::{Decoder, Transforms};
use super::{
    IndexType, LogSegmentData, RemoteLogSegmentMetadata, RemoteStorageManager, SegmentStream,
    StoreOptions, TopicIdPartition,
};
use crate::{Error, ErrorKind, Result};

/// Segments in S3, in a folder or in any [`ObjectStore`], with no prefetch. It is cheap to clone.
///
/// The metadata of each segment says which layout it is in: see [`RemoteLogSegmentMetadata`].
#[derive(Clone)]
pub struct Bucket(Arc<Inner>);

struct Inner {
    client: Client,
    manifests: Manifests,
    transforms: Transforms,
    custom_fields: BTreeSet<CustomField>,
}

impl Bucket {
    /// Opens `s3://bucket[/prefix]`, the same with `gs://` or `az://`, a `file://` URL or a folder.
    ///
    /// Credentials, region and endpoint are found as each cloud's own tools find them. No request is
    /// made to the store until the first operation.
    pub async fn open(store: &str, options: &StoreOptions) -> Result<Self> {
        let location = Location::parse(store)?;
        if let Location::Folder(_) = location {
            options.refuse_cloud_settings()?;
        }
        Self::on(location.connect(options).await?, options)
    }

    /// Uses a store that you set up. Turn its own retries off, or they hide throttling from segue
    /// and multiply its attempts.
    pub fn from_store(store: Arc<dyn ObjectStore>, options: &StoreOptions) -> Result<Self> {
        options.refuse_cloud_settings()?;
        let name = store.to_string();
        Self::on(Client::new(Backend::new(store, name), options)?, options)
    }

    /// As [`from_store`](Self::from_store), for a store that lists its keys in order and a page at a
    /// time, as S3, Google Cloud Storage and Azure do. A large partition then opens without a whole
    /// listing.
    pub fn from_paginated_store<S>(store: Arc<S>, options: &StoreOptions) -> Result<Self>
    where
        S: ObjectStore + PaginatedListStore,
    {
        options.refuse_cloud_settings()?;
        let mut backend = Backend::new(store.clone(), store.to_string());
        backend.pages = Some(store);
        backend.ordered = true;
        Self::on(Client::new(backend, options)?, options)
    }

    fn on(client: Client, options: &StoreOptions) -> Result<Self> {
        Ok(Self(Arc::new(Inner {
            manifests: Manifests::new(client.clone()),
            client,
            transforms: Transforms::new(&options.transforms)?,
            custom_fields: options.custom_fields.clone(),
        })))
    }

    /// Counts of requests and bytes.
    pub fn stats(&self) -> BucketStats {
        self.0.client.stats()
    }

    /// Waits until the multipart uploads that failed or were dropped have been aborted. Call it
    /// before the runtime shuts down.
    pub async fn wait_for_aborts(&self) {
        self.0.client.wait_for_aborts().await;
    }

    pub(crate) fn client(&self) -> &Client {
        &self.0.client
    }

    pub(crate) async fn delete_keys(&self, keys: impl IntoIterator<Item = String>) -> Result<()> {
        /// Within every store's limit for one request.
        const KEYS: usize = 250;
        let paths = keys.into_iter().map(|key| self.0.client.path(&key));
        for paths in paths.collect::<Result<Vec<_>>>()?.chunks(KEYS) {
            self.0.client.delete(paths).await?;
        }
        Ok(())
    }

    /// Deletes all that segue has stored of a partition: manifests first and records last, so that
    /// what an interruption leaves is never served. Other programs' objects stay.
    pub(crate) async fn delete_partition(&self, partition: &TopicIdPartition) -> Result<()> {
        let listed = self.0.client.list(&layout::folder(partition), None);
        let stage = |key: String| {
            let file = layout::parse_file(key.rsplit('/').next()?);
            let stage = match file.map(|(_, _, suffix)| suffix) {
                Some(suffix) => u8::from(suffix != MANIFEST),
                None if SummaryPart::parse(&key).is_some() || Mark::parse(&key).is_some() => 1,
                None => Bounds::parse(&key).map(|_| 2)?,
            };
            Some((stage, key))
        };
        let listed = listed.collect().await?.into_iter();
        let mut keys = Vec::from_iter(listed.filter_map(|object| stage(object.key)));
        keys.sort_unstable();
        for stage in keys.chunk_by(|a, b| a.0 == b.0) {
            let keys = Vec::from_iter(stage.iter().map(|(_, key)| key.clone()));
            self.delete_keys(keys).await?;
        }
        Ok(())
    }

    fn path(&self, meta: &RemoteLogSegmentMetadata, suffix: &str) -> Result<Path> {
        if let Some(key) = meta.plain_key() {
            return self.0.client.path(key);
        }
        let moved = Relocation::parse(meta.custom_metadata().map_or(&[], |bytes| bytes));
        let prefix = moved.prefix.unwrap_or(self.0.client.prefix());
        let stem = moved
            .stem
            .map_or_else(|| Name::of(meta).stem(), str::to_owned);
        exact_path(&format!("{prefix}{stem}{suffix}"))
    }

    /// The manifest of a segment that can be served as `meta` describes it.
    async fn manifest(&self, meta: &RemoteLogSegmentMetadata) -> Result<Arc<Manifest>> {
        let path = self.path(meta, MANIFEST)?;
        let manifest = self.0.manifests.get(&path, &Name::of(meta)).await?;
        if Name::of(&manifest.segment) != Name::of(meta) {
            let message = format!("{path} describes {}, and not {meta}", manifest.segment);
            return Err(Error::corrupt(message));
        }
        let (stored, given) = (manifest.segment.size(), meta.size());
        if stored != given {
            let message = format!("{meta} has {stored} bytes, but its metadata says {given}");
            return Err(Error::corrupt(message));
        }
        Ok(manifest)
    }

    /// Whether the objects at the keys of `meta` are its own. Custom metadata can name any key, so a
    /// relocated segment must be one that would be read.
    async fn owns_its_keys(&self, meta: &RemoteLogSegmentMetadata) -> Result<bool> {
        let (path, usual) = (self.path(meta, MANIFEST)?, Name::of(meta).stem() + MANIFEST);
        if path == self.0.client.path(&usual)? {
            return Ok(true);
        }
        self.forget(meta);
        match self.manifest(meta).await {
            // An interrupted delete leaves no manifest. Then only the key says whose the rest is.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                Ok(path.as_ref().ends_with(&usual))
            }
            manifest => manifest
                .map(|_| true)
                .map_err(|error| error.context(format_args!("{meta} is not deleted"))),
        }
    }

    /// `None` for a segment that is stored as it is.
    async fn decoder(&self, meta: &RemoteLogSegmentMetadata) -> Result<Option<Decoder>> {
        if meta.plain_key().is_some() {
            return Ok(None);
        }
        self.decoder_of(&*self.manifest(meta).await?).await
    }

    async fn decoder_of(&self, manifest: &Manifest) -> Result<Option<Decoder>> {
        let Some(stored) = manifest.stored.clone() else {
            return Ok(None);
        };
        let decoder = async { self.0.transforms.decoder(&stored?).await };
        decoder
            .await
            .map(Some)
            .map_err(|error| error.context(&manifest.segment))
    }
}

#[async_trait]
impl RemoteStorageManager for Bucket {
    #[tracing::instrument(level = "debug", skip_all, fields(segment = %meta))]
    async fn copy_log_segment_data(
        &self,
        meta: &RemoteLogSegmentMetadata,
        data: &LogSegmentData,
    ) -> Result<Option<Bytes>> {
        self.copy(meta, data).await
    }

    #[tracing::instrument(level = "debug", skip_all, fields(segment = %meta, start = start, end = end))]
    async fn fetch_range(
        &self,
        meta: &RemoteLogSegmentMetadata,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentStream> {
        let (range, log) = (meta.byte_range(start, end)?, self.path(meta, LOG)?);
        if meta.plain_key().is_some() {
            return self.0.client.download_pinned(log, range, meta.size()).await;
        }
        let download = |range, size| self.0.client.download(log.clone(), range, size);
        let plain = download(range.clone(), meta.size()).begun();
        let mut plain = Box::pin(plain.map(|bytes| (bytes, Instant::now())));
        let (mut early, decoder) = (None, pin!(self.decoder(meta)));
        // The manifest's error goes first: it says why the bytes are not as expected.
        let decoder = match self.chunk_size(meta) {
            Some(_) => decoder.await?,
            None => match select(decoder, &mut plain).await {
                Either::Left((decoder, _)) => decoder?,
                Either::Right((begun, decoder)) => {
                    early = Some(begun);
                    decoder.await?
                }
            },
        };
        if let Some(decoder) = decoder {
            drop((plain, early));
            return decoder.range(meta.clone(), range, download).begun().await;
        }
        let (bytes, arrived) = match early {
            Some(begun) => begun,
            None => plain.await,
        };
        let mut bytes = bytes?;
        bytes.held_back = arrived.elapsed();
        Ok(bytes)
    }

    #[tracing::instrument(level = "debug", skip_all, fields(segment = %meta, %index))]
    async fn fetch_index(
        &self,
        meta: &RemoteLogSegmentMetadata,
        index: IndexType,
    ) -> Result<Bytes> {
        let lacking = || Error::new(ErrorKind::NotFound, format!("{meta} has no {index}"));
        if meta.plain_key().is_some() {
            return Err(lacking());
        }
        let (manifests, path) = (&self.0.manifests, self.path(meta, INDEXES)?);
        let cold = manifests.cached(&self.path(meta, MANIFEST)?).is_none();
        let all = cold
            .then(|| manifests.all_indexes(&path, meta.size()))
            .flatten();
        let manifest = self.manifest(meta).await?;
        let decoder = self.decoder_of(&manifest).await?;
        let (range, size) = (
            manifest.index(index).ok_or_else(lacking)?,
            manifest.indexes_size(),
        );
        let found = match all {
            Some(all) if !range.is_empty() => all.await.and_then(|all| {
                let whole = all.len() as u64 == size;
                let found = all
                    .get(range.start as usize..range.end as usize)
                    .filter(|_| whole);
                found.map(Bytes::copy_from_slice).ok_or_else(|| {
                    let found = all.len();
                    Error::corrupt(format!(
                        "{path} has {found} bytes, but its manifest says {size}"
                    ))
                })
            }),
            _ => manifests.index(&path, range, size).await,
        };
        match found {
            // Kafka takes "not found" for "no aborts", and remembers it. Here it would be a lie.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.forget(meta);
                self.manifest(meta).await?;
                let message = format!("{meta} has a manifest, but its {index} is gone");
                Err(Error::corrupt(message).with_source(error))
            }
            Ok(stored) if let Some(decoder) = decoder => {
                let decoded = decoder.index(stored).await;
                decoded.map_err(|error| error.context(format_args!("{meta}: its {index}")))
            }
            found => found,
        }
    }

    #[tracing::instrument(level = "debug", skip_all, fields(segment = %meta))]
    async fn delete_log_segment_data(&self, meta: &RemoteLogSegmentMetadata) -> Result<()> {
        let mut rest = vec![self.path(meta, LOG)?];
        if meta.plain_key().is_none() {
            if !self.owns_its_keys(meta).await? {
                return Ok(());
            }
            let deleted = self.0.client.delete(&[self.path(meta, MANIFEST)?]).await;
            self.forget(meta);
            deleted?;
            rest.push(self.path(meta, INDEXES)?);
        }
        self.0.client.delete(&rest).await
    }

    async fn prepare(&self, meta: &RemoteLogSegmentMetadata) -> Result<()> {
        self.decoder(meta).await.map(drop)
    }

    fn forget(&self, meta: &RemoteLogSegmentMetadata) {
        if let (Ok(manifest), Ok(indexes)) = (self.path(meta, MANIFEST), self.path(meta, INDEXES)) {
            self.0.manifests.forget(&manifest, &indexes);
        }
    }

    fn chunk_size(&self, meta: &RemoteLogSegmentMetadata) -> Option<u64> {
        let manifest = || {
            self.path(meta, MANIFEST)
                .ok()
                .filter(|_| meta.plain_key().is_none())
        };
        self.0.manifests.likely_chunk(manifest)
    }

    fn copies_are_identical(&self) -> bool {
        !self.0.transforms.changes_uploads()
    }

    fn throttling(&self) -> f64 {
        self.0.client.throttling()
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0.client.name(), self.0.client.prefix()) {
            (name, "") => f.write_str(name),
            (name, prefix) => write!(f, "{name}/{prefix}"),
        }
    }
}

impl fmt::Debug for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Bucket({self})")
    }
}

/// Feeds `data` to each parser of what a bucket holds.
#[cfg(fuzzing)]
pub(crate) fn fuzz(data: &[u8]) {
    Relocation::parse(data);
    super::transform::fuzz(data);
    let text = String::from_utf8_lossy(data);
    if let Some((start_offset, id, suffix)) = layout::parse_file(&text) {
        assert_eq!(format!("{start_offset:020}-{id}{suffix}"), text);
    }
    let _ = (
        Bounds::parse(&text),
        Mark::parse(&text),
        SummaryPart::parse(&text),
    );
    let sealed = [sealed::checksum(data).as_bytes(), b"\n", data].concat();
    let _ = sealed::open::<record::Record>(&sealed);
    let _ = sealed::open::<(String, Vec<summary::Row>)>(&sealed);
    if let Ok(manifest) = Manifest::parse(data) {
        let again = manifest
            .encode(manifest::Form::plain(manifest.segment.size()))
            .and_then(|bytes| Manifest::parse(&bytes));
        assert_eq!(
            again.ok().map(|again| again.segment),
            Some(manifest.segment)
        );
    }
}
