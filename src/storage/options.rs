//! A store's settings.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::time::Duration;

use super::{Compression, CustomField, EncryptionKey, transform};

/// Settings for a store.
#[derive(Debug, Clone)]
#[must_use]
pub struct StoreOptions {
    pub(super) deadline: Duration,
    pub(super) upload_rate: Option<u64>,
    pub(super) key_prefix: String,
    pub(super) settings: Settings,
    pub(super) create: bool,
    pub(super) read_only: bool,
    pub(super) transforms: transform::Options,
    pub(super) custom_fields: BTreeSet<CustomField>,
}

/// Settings by name. Their values may be secrets, so `Debug` shows none.
#[derive(Clone, Default)]
pub(super) struct Settings(BTreeMap<String, String>);

impl Settings {
    /// Takes a setting out, so that what is left in the end is known to be unused.
    pub(super) fn take(&mut self, name: &str) -> Option<String> {
        self.0.remove(name)
    }

    pub(super) fn into_rest(self) -> impl Iterator<Item = (String, String)> {
        self.0.into_iter()
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self {
            deadline: Duration::from_secs(30),
            upload_rate: None,
            key_prefix: String::new(),
            settings: Settings::default(),
            create: false,
            read_only: false,
            transforms: transform::Options::default(),
            custom_fields: BTreeSet::new(),
        }
    }
}

impl StoreOptions {
    /// How long an operation is retried without progress before it fails. The default is 30 s.
    /// An endpoint that has never been reached is given up sooner, after about 2 s.
    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Caps all uploads together, a part at a time, in bytes a second. The default, 0, is no cap.
    pub fn upload_rate(mut self, bytes_per_second: u64) -> Self {
        self.upload_rate = Some(bytes_per_second).filter(|rate| *rate > 0);
        self
    }

    /// Text to put before every key, after the URL's path. No `/` is added to it, as with
    /// `key.prefix` in Aiven's plugin.
    pub fn key_prefix(mut self, prefix: impl Into<String>) -> Self {
        self.key_prefix = prefix.into();
        self
    }

    /// The store's endpoint, in place of the one in the cloud's own settings. It does not redirect STS.
    pub fn endpoint(self, url: impl Into<String>) -> Self {
        self.set("endpoint", url)
    }

    /// The S3 region, in place of the one in the AWS settings.
    pub fn region(self, region: impl Into<String>) -> Self {
        self.set("region", region)
    }

    /// A fixed S3 access key, in place of the credentials in the AWS settings.
    pub fn access_key(self, id: impl Into<String>, secret: impl Into<String>) -> Self {
        self.set("access_key_id", id)
            .set("secret_access_key", secret)
    }

    /// Any setting of a cloud store by its name, such as `server_side_encryption`, `storage_class` or
    /// `ca_bundle`. Most are object_store's own, and the manual's page on stores lists them.
    ///
    /// Letter case does not matter, and `.` or `-` may stand for `_`. A name that the store does not
    /// have is an error when it is opened. No value is ever logged.
    pub fn set(mut self, name: &str, value: impl Into<String>) -> Self {
        let name = name.trim().to_ascii_lowercase().replace(['.', '-'], "_");
        let name = name.strip_prefix("aws_").unwrap_or(&name);
        self.settings.0.insert(name.to_owned(), value.into());
        self
    }

    /// Which segments to compress as they are uploaded. The default is none. A reader needs no setting.
    pub fn compression(mut self, compression: Compression) -> Self {
        self.transforms.compression = compression;
        self
    }

    /// Adds a key to decrypt with. Give every key that a segment in the store is encrypted under.
    pub fn key(mut self, key: EncryptionKey) -> Self {
        self.transforms.keys.push(key);
        self
    }

    /// Encrypts uploads under the [key](Self::key) with this id. Without it they are in clear text, which a topic
    /// that has been encrypted refuses.
    pub fn encrypt_with(mut self, id: impl Into<String>) -> Self {
        self.transforms.encrypt_with = Some(id.into());
        self
    }

    /// Whether uploads that are not encrypted may go to a topic that has been. The default is to refuse them as a
    /// [`Conflict`](crate::ErrorKind::Conflict).
    pub fn clear_text(mut self, allow: bool) -> Self {
        self.transforms.clear_text = allow;
        self
    }

    /// The bytes of a log that are compressed or encrypted together, which is the least that a read
    /// downloads. The default is 1 MiB.
    pub fn chunk_size(mut self, bytes: u64) -> Self {
        self.transforms.chunk_size = Some(bytes);
        self
    }

    /// Has each copy return this field in its custom metadata.
    pub fn custom_field(mut self, field: CustomField) -> Self {
        self.custom_fields.insert(field);
        self
    }

    /// Whether to create a folder that does not exist. The default is not to, so that a mistyped
    /// name is an error and not an empty store. A bucket is never created.
    pub fn create(mut self, create: bool) -> Self {
        self.create = create;
        self
    }

    /// Whether to refuse every write and delete, as [`PermissionDenied`](crate::ErrorKind::PermissionDenied),
    /// without sending it. The default is not to.
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.read_only = read_only;
        self
    }
}

impl StoreOptions {
    /// Rejects cloud settings on a folder or a host's store, where they would silently do nothing:
    /// encryption, for example. The endpoint, region, access key and part size are accepted.
    pub(super) fn refuse_cloud_settings(&self) -> crate::Result<()> {
        let ignored = [
            "endpoint",
            "region",
            "access_key_id",
            "secret_access_key",
            "part_size",
        ];
        let mut names = self.settings.clone().into_rest().map(|(name, _)| name);
        match names.find(|name| !ignored.contains(&name.as_str())) {
            Some(name) => Err(crate::Error::invalid(format!(
                "a folder, or a store that you set up, has no setting {name}"
            ))),
            None => Ok(()),
        }
    }
}
