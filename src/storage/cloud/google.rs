//! Sets up a client for Google Cloud Storage's XML API, with Application Default Credentials.

use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};

use super::transport::Transport;
use super::{
    backend, cannot_build, checked_endpoint, http_client, no_retries, passed_on, without_slash,
};
use crate::storage::client::Backend;
use crate::storage::options::Settings;
use crate::{Error, Result};

const CREDENTIALS: &str = "GOOGLE_APPLICATION_CREDENTIALS";

pub(super) fn connect(bucket: &str, name: &str, mut settings: Settings) -> Result<Backend> {
    let transport = Transport {
        client: http_client::build(&mut settings, None)?,
        remedies: None,
        bucket: Some(bucket.to_owned()),
    };
    let mut builder = GoogleCloudStorageBuilder::new()
        .with_bucket_name(bucket)
        .with_http_connector(transport)
        .with_retry(no_retries());
    if let Some(file) = std::env::var(CREDENTIALS)
        .ok()
        .filter(|file| !file.is_empty())
    {
        // It is not quoted, since it may be the key itself.
        if !std::path::Path::new(&file).is_file() {
            return Err(Error::invalid(format!(
                "{CREDENTIALS} does not name a file"
            )));
        }
        builder = builder.with_application_credentials(file);
    }
    if let Some(endpoint) = settings.take("endpoint") {
        builder = builder.with_config(
            GoogleConfigKey::BaseUrl,
            without_slash(&checked_endpoint(&endpoint)?),
        );
    }
    for (key, value) in passed_on(settings, &["bucket"])? {
        builder = builder.with_config(key, value);
    }
    let store = builder
        .build()
        .map_err(|error| cannot_build(name, &error))?;
    Ok(backend(store, name))
}
