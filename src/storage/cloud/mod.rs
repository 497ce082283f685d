//! Sets up object_store's clients for S3, Google Cloud Storage and Azure, on a [`transport`] of segue's.

#[cfg(feature = "azure")]
mod azure;
#[cfg(feature = "gcs")]
mod google;
mod http_client;
mod listing;
mod repair;
#[cfg(feature = "s3")]
mod s3;
#[cfg(any(feature = "azure", feature = "gcs"))]
mod tokens;
mod transport;

use std::sync::Arc;

use object_store::list::PaginatedListStore;
use object_store::multipart::MultipartStore;
use object_store::{Attribute, ClientConfigKey, ObjectStore, RetryConfig};
use url::Url;

use self::listing::RawPages;
use super::StoreOptions;
use super::client::Backend;
use super::options::Settings;
use super::provider::Cloud;
use crate::{Error, Result};

pub(super) async fn connect(cloud: Cloud, bucket: &str, options: &StoreOptions) -> Result<Backend> {
    let mut settings = options.settings.clone();
    settings.take("part_size");
    let class = settings.take("storage_class");
    let name = format!("{}://{bucket}", cloud.scheme());
    let backend = match cloud {
        #[cfg(feature = "s3")]
        Cloud::S3 => s3::connect(bucket, &name, settings).await,
        #[cfg(feature = "gcs")]
        Cloud::Google => google::connect(bucket, &name, settings),
        #[cfg(feature = "azure")]
        Cloud::Azure => azure::connect(bucket, &name, settings),
        #[allow(unreachable_patterns, reason = "it depends on the features")]
        _ => return Err(cloud.unsupported()),
    };
    let mut backend = backend.map_err(|error| without_values(&error, &options.settings))?;
    if let Some(class) = class {
        // Azure takes it with the list of blocks, which only object_store's own upload sends it with.
        backend.parts.take_if(|_| cloud == Cloud::Azure);
        backend.data_attributes.insert(
            Attribute::StorageClass,
            header_text("storage_class", class)?.into(),
        );
    }
    Ok(backend)
}

fn backend<S>(store: S, name: &str) -> Backend
where
    S: ObjectStore + MultipartStore + PaginatedListStore,
{
    let store = Arc::new(store);
    let mut backend = Backend::new(store.clone(), name.to_owned());
    backend.pages = Some(Arc::new(RawPages(store.clone())));
    backend.parts = Some(store);
    backend.ordered = true;
    backend
}

/// The client module does the retries.
fn no_retries() -> RetryConfig {
    RetryConfig {
        max_retries: 0,
        ..RetryConfig::default()
    }
}

/// The settings that are left, as object_store's keys. Those in `refused` would have no effect.
fn passed_on<K: std::str::FromStr>(
    settings: Settings,
    refused: &[&str],
) -> Result<Vec<(K, String)>> {
    let parse = |(name, value): (String, String)| {
        let bare = name
            .trim_start_matches("azure_")
            .trim_start_matches("google_");
        let is_own = bare.parse::<ClientConfigKey>().is_ok()
            || refused.iter().any(|part| name.contains(part));
        match name.parse().ok().filter(|_| !is_own) {
            // A key in JSON has line ends.
            Some(key) if name.ends_with("service_account_key") => Ok((key, value)),
            Some(key) => Ok((key, header_text(&name, value)?)),
            None => Err(Error::invalid(format!(
                "this kind of store has no setting {name}"
            ))),
        }
    };
    settings.into_rest().map(parse).collect()
}

/// object_store panics on a control character in a header.
fn header_text(name: &str, value: String) -> Result<String> {
    if value.trim().contains(char::is_control) {
        Err(Error::invalid(format!(
            "the setting {name} has a control character"
        )))
    } else {
        Ok(value.trim().to_owned())
    }
}

/// object_store repeats some values that it refuses without quoting them, and any may be a misplaced secret.
fn without_values(error: &Error, settings: &Settings) -> Error {
    /// Anything shorter may as well be a word of the message.
    const SHORTEST_SECRET: usize = 8;
    let is_shown = |name: &str| ["ca_bundle", "region"].contains(&name);
    let hidden = settings
        .clone()
        .into_rest()
        .filter(|(name, value)| !is_shown(name) && value.trim().len() >= SHORTEST_SECRET);
    Error::new(
        error.kind(),
        hidden.fold(error.to_string(), |text, (_, value)| {
            text.replace(value.trim(), "…")
        }),
    )
}

/// Why a client could not be built. object_store quotes the values that it cannot parse, and any of those
/// may be a secret.
fn cannot_build(name: &str, error: &object_store::Error) -> Error {
    let text = error.to_string();
    let outside_quotes = Vec::from_iter(text.split(['"', '\'', '`']).step_by(2));
    Error::invalid(format!(
        "cannot set up a client for {name}: {}",
        outside_quotes.join("…")
    ))
}

fn checked_endpoint(text: &str) -> Result<Url> {
    let url = Url::parse(text).ok().filter(|url| {
        let bare = url.username().is_empty() && url.password().is_none() && url.query().is_none();
        matches!(url.scheme(), "http" | "https") && bare
    });
    url.ok_or_else(|| {
        Error::invalid("the endpoint must be an http:// or https:// URL, with no user or query")
    })
}

fn without_slash(url: &Url) -> &str {
    url.as_str().trim_end_matches('/')
}

fn take_flag(settings: &mut Settings, name: &str) -> Result<Option<bool>> {
    let parse = |value: String| match value.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(Error::invalid(format!(
            "the setting {name} must be true or false"
        ))),
    };
    settings.take(name).map(parse).transpose()
}
