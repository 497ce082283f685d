//! Sets up a client for Google Cloud Storage's XML API, with Application Default Credentials.

use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};

use super::tokens::Tokens;
use super::transport::Transport;
use super::{backend, cannot_build, checked_endpoint, no_retries, passed_on, without_slash};
use crate::storage::client::Backend;
use crate::storage::options::Settings;
use crate::{Error, Result};

const CREDENTIALS: &str = "GOOGLE_APPLICATION_CREDENTIALS";

pub(super) fn connect(bucket: &str, name: &str, mut settings: Settings) -> Result<Backend> {
    let transport = Transport::for_tokens(&mut settings)?;
    let mut builder = GoogleCloudStorageBuilder::new()
        .with_bucket_name(bucket)
        .with_http_connector(transport.clone())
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
    let own = builder.clone();
    let connect = move || Ok(own.clone().build()?.credentials().clone());
    let store = Tokens::new(connect, |token| Some(&token.bearer)).and_then(|tokens| {
        let builder = builder.with_http_connector(transport.for_store(tokens.clone()));
        builder.with_credentials(tokens).build()
    });
    Ok(backend(
        store.map_err(|error| cannot_build(name, &error))?,
        name,
    ))
}
