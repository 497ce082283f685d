//! [`RemoteStorageManager`] on an object store.
//!
//! The manifest is written last and deleted first, so a segment exists exactly when its manifest
//! does.

mod bundle;
mod check;
mod checksums;
mod copy;
mod heartbeat;
mod keys;
mod layout;
mod listing;
mod manifest;
mod manifests;
mod mark;
mod owner;
mod read;
mod record;
mod sealed;
mod summary;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use object_store::ObjectStore;
use object_store::list::PaginatedListStore;

pub(crate) use self::bundle::Bundle;
pub use self::check::Capability;
use self::copy::Copier;
pub(crate) use self::heartbeat::Heartbeats;
pub(crate) use self::keys::{KeyListing, Keys, ListedSegment, Orphan};
pub(crate) use self::layout::Name;
use self::layout::{INDEXES, LOG, MANIFEST};
pub(crate) use self::listing::Described;
pub(crate) use self::manifests::BULK_READS;
use self::manifests::Manifests;
pub(crate) use self::mark::Mark;
use self::owner::Owners;
pub(crate) use self::owner::{Heir, LEASE, Owner, READ_ONLY, refuse_read_only};
use self::read::{BucketReader, no_such_index};
pub(crate) use self::record::Bounds;
pub(crate) use self::summary::SummaryPart;
use super::client::{Backend, BucketStats, Client};
use super::custom::CustomField;
use super::location::Location;
use super::transform::Transforms;
use super::{
    IndexType, LogSegmentData, RemoteLogSegmentMetadata, RemoteStorageManager, SegmentStream,
    StoreOptions, TopicIdPartition, TopicKey,
};
use crate::{ErrorKind, Result};

/// Segments in S3, in a folder or in any [`ObjectStore`], with no prefetch. It is cheap to clone.
///
/// The metadata of each segment says which layout it is in: see [`RemoteLogSegmentMetadata`].
#[derive(Clone)]
pub struct Bucket(Arc<BucketParts>);

struct BucketParts {
    reader: Arc<BucketReader>,
    owners: Owners,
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
        Ok(Self(Arc::new(BucketParts {
            owners: Owners::new(client.clone()),
            reader: Arc::new(BucketReader {
                manifests: Manifests::new(client.clone()),
                client,
                transforms: Transforms::new(&options.transforms)?,
            }),
            custom_fields: options.custom_fields.clone(),
        })))
    }

    /// Counts of requests and bytes.
    pub fn stats(&self) -> BucketStats {
        self.client().stats()
    }

    /// Waits until the multipart uploads that failed or were dropped have been aborted. Call it
    /// before the runtime shuts down.
    pub async fn wait_for_aborts(&self) {
        self.client().wait_for_aborts().await;
    }

    /// Tests every capability that segue needs from the store, under a scratch key that it then
    /// deletes. It uploads a little more than one part.
    ///
    /// If writes fail, only that failure is reported.
    pub async fn check(&self) -> Vec<Capability> {
        check::check(self.client()).await
    }

    pub(crate) fn client(&self) -> &Client {
        &self.0.reader.client
    }

    pub(crate) fn owners(&self) -> &Owners {
        &self.0.owners
    }

    /// Whether it encrypts, if its settings say so either way.
    pub(crate) fn encryption(&self) -> Option<bool> {
        self.0.reader.transforms.encryption()
    }

    /// Whether it has the key to read what it writes.
    pub(crate) fn reads_its_writes(&self) -> bool {
        self.0.reader.transforms.decrypts_its_own()
    }

    /// Fails unless `topic` takes a segment with these settings, by an answer that is younger than `max_age`.
    pub(crate) async fn admit(&self, topic: &TopicKey, max_age: Duration) -> Result<()> {
        self.client().require_writable()?;
        let admit = |owner: &mut Owner| owner.admit(self.encryption());
        self.owners().update(topic, max_age, admit).await.map(drop)
    }

    /// A segment as its manifest describes it.
    pub(crate) async fn described(
        &self,
        meta: &RemoteLogSegmentMetadata,
    ) -> Result<RemoteLogSegmentMetadata> {
        Ok(self.0.reader.manifest(meta).await?.segment.clone())
    }

    /// Whether a segment's custom metadata puts it outside this bucket's layout.
    pub(crate) fn is_relocated(&self, meta: &RemoteLogSegmentMetadata) -> Result<bool> {
        let usual = self.client().path(&Name::of(meta).manifest_key())?;
        Ok(self.0.reader.path(meta, MANIFEST)? != usual)
    }

    pub(crate) async fn delete_keys(&self, keys: impl IntoIterator<Item = String>) -> Result<()> {
        /// Within every store's limit for one request.
        const KEYS: usize = 250;
        let paths = keys.into_iter().map(|key| self.client().path(&key));
        for paths in paths.collect::<Result<Vec<_>>>()?.chunks(KEYS) {
            self.client().delete(paths).await?;
        }
        Ok(())
    }

    /// Deletes all that segue has stored of a partition: manifests first and records last, so that
    /// what an interruption leaves is never served. Other programs' objects stay.
    pub(crate) async fn delete_partition(&self, partition: &TopicIdPartition) -> Result<()> {
        let listed = self.client().list(&layout::folder(partition), None);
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

    /// Whether the objects at the keys of `meta` are its own. Custom metadata can name any key, so a
    /// relocated segment must be one that would be read.
    async fn owns_its_keys(&self, meta: &RemoteLogSegmentMetadata) -> Result<bool> {
        if !self.is_relocated(meta)? {
            return Ok(true);
        }
        self.forget(meta);
        match self.described(meta).await {
            // An interrupted delete leaves no manifest. Then only the key says whose the rest is.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let path = self.0.reader.path(meta, MANIFEST)?;
                Ok(path.as_ref().ends_with(&Name::of(meta).manifest_key()))
            }
            manifest => manifest
                .map(|_| true)
                .map_err(|error| error.context(format_args!("{meta} is not deleted"))),
        }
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
        if meta.plain_key().is_none() {
            let topic = TopicKey::of(meta.partition());
            // Only a writer of clear text needs to learn of a change.
            let max_age = self
                .encryption()
                .map_or(Heartbeats::INTERVAL, |_| Duration::MAX);
            self.admit(&topic, max_age).await?;
        }
        let copier = Copier {
            client: self.client(),
            transforms: &self.0.reader.transforms,
            custom_fields: &self.0.custom_fields,
            reader: &self.0.reader,
        };
        copier.copy(meta, data).await
    }

    #[tracing::instrument(level = "debug", skip_all, fields(segment = %meta, start = start, end = end))]
    async fn fetch_range(
        &self,
        meta: &RemoteLogSegmentMetadata,
        start: u64,
        end: Option<u64>,
    ) -> Result<SegmentStream> {
        let range = meta.byte_range(start, end)?;
        let Some(key) = meta.plain_key() else {
            return self.0.reader.range(meta, range).await;
        };
        let client = self.client();
        let size = meta.size();
        client.download_pinned(client.path(key)?, range, size).await
    }

    #[tracing::instrument(level = "debug", skip_all, fields(segment = %meta, %index))]
    async fn fetch_index(
        &self,
        meta: &RemoteLogSegmentMetadata,
        index: IndexType,
    ) -> Result<Bytes> {
        if meta.plain_key().is_some() {
            return Err(no_such_index(meta, index));
        }
        self.0.reader.index(meta, index).await
    }

    #[tracing::instrument(level = "debug", skip_all, fields(segment = %meta))]
    async fn delete_log_segment_data(&self, meta: &RemoteLogSegmentMetadata) -> Result<()> {
        let mut rest = vec![self.0.reader.path(meta, LOG)?];
        if meta.plain_key().is_none() {
            if !self.owns_its_keys(meta).await? {
                return Ok(());
            }
            let deleted = self
                .client()
                .delete(&[self.0.reader.path(meta, MANIFEST)?])
                .await;
            self.forget(meta);
            deleted?;
            rest.push(self.0.reader.path(meta, INDEXES)?);
        }
        self.client().delete(&rest).await
    }

    async fn prepare(&self, meta: &RemoteLogSegmentMetadata) -> Result<()> {
        if meta.plain_key().is_none() {
            let manifest = self.0.reader.manifest(meta).await?;
            self.0.reader.decoder(&manifest).await?;
        }
        Ok(())
    }

    fn forget(&self, meta: &RemoteLogSegmentMetadata) {
        self.0.reader.forget(meta);
    }

    fn chunk_size(&self, meta: &RemoteLogSegmentMetadata) -> Option<u64> {
        meta.plain_key().is_none().then(|| self.0.reader.unit(meta))
    }

    fn copies_are_identical(&self) -> bool {
        !self.0.reader.transforms.changes_uploads()
    }

    fn throttling(&self) -> f64 {
        self.client().throttling()
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.client().name(), self.client().prefix()) {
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
    super::custom::Relocation::parse(data);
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
    let _ = sealed::open::<Owner>(&sealed);
    let _ = sealed::open::<record::RecordBody>(&sealed);
    let _ = sealed::open::<(String, Vec<summary::SummaryRow>)>(&sealed);
    if let Ok(manifest) = manifest::Manifest::parse(data) {
        let again = manifest
            .encode(manifest::Form::plain(manifest.segment.size()))
            .and_then(|bytes| manifest::Manifest::parse(&bytes));
        assert_eq!(
            again.ok().map(|again| again.segment),
            Some(manifest.segment)
        );
    }
}
