//! A store's settings.

use std::fmt;
use std::time::Duration;

/// Settings for a store.
#[derive(Debug, Clone)]
#[must_use]
pub struct StoreOptions {
    pub(super) deadline: Duration,
    pub(super) upload_rate: Option<u64>,
    pub(super) key_prefix: String,
    pub(super) endpoint: Option<String>,
    pub(super) region: Option<String>,
    pub(super) access_key: Option<AccessKey>,
    pub(super) create: bool,
}

#[derive(Clone)]
#[cfg_attr(
    not(feature = "s3"),
    expect(dead_code, reason = "only S3 has credentials")
)]
pub(super) struct AccessKey {
    pub(super) id: String,
    pub(super) secret: String,
}

impl fmt::Debug for AccessKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AccessKey").finish_non_exhaustive()
    }
}

impl Default for StoreOptions {
    fn default() -> Self {
        Self {
            deadline: Duration::from_secs(30),
            upload_rate: None,
            key_prefix: String::new(),
            endpoint: None,
            region: None,
            access_key: None,
            create: false,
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

    /// Caps all uploads together, in bytes a second. The default, 0, is no cap.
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

    /// The S3 endpoint, in place of the one in the AWS settings. It does not redirect STS.
    pub fn endpoint(mut self, url: impl Into<String>) -> Self {
        self.endpoint = Some(url.into());
        self
    }

    /// The S3 region, in place of the one in the AWS settings.
    pub fn region(mut self, region: impl Into<String>) -> Self {
        self.region = Some(region.into());
        self
    }

    /// A fixed S3 access key, in place of the credentials in the AWS settings.
    pub fn access_key(mut self, id: impl Into<String>, secret: impl Into<String>) -> Self {
        self.access_key = Some(AccessKey {
            id: id.into(),
            secret: secret.into(),
        });
        self
    }

    /// Whether to create a folder that does not exist. The default is not to, so that a mistyped
    /// name is an error and not an empty store. An S3 bucket is never created.
    pub fn create(mut self, create: bool) -> Self {
        self.create = create;
        self
    }
}
