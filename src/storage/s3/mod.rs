//! Sets up an S3 client as the AWS CLI would: profiles, environment, roles and all.

mod credentials;
mod listing;

use std::sync::Arc;
use std::time::Duration;

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::credential_fn::provide_credentials_fn;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_types::service_config::ServiceConfigKey;
use object_store::aws::AmazonS3Builder;
use object_store::{ClientOptions, RetryConfig};
use url::Url;

use self::credentials::Credentials;
use self::listing::{Connector, S3Pages};
use super::StoreOptions;
use super::client::Backend;
use crate::{Error, Result};

/// What the AWS CLI signs for when no region is set, and what most other stores expect.
const DEFAULT_REGION: &str = "us-east-1";

/// Shorter than the wait for an answer, so that a host that drops packets reads as unreachable.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

/// S3 closes a connection after about 20 s idle, and each one that is kept holds its buffers.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) async fn connect(
    bucket: &str,
    prefix: String,
    options: &StoreOptions,
) -> Result<Backend> {
    let config = load_config(options.region.as_deref()).await;
    let region = config.region().map_or(DEFAULT_REGION, Region::as_ref);
    if region.is_empty()
        || !region
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    {
        return Err(Error::invalid(format!(
            "{region:?} is not the name of a region"
        )));
    }
    let endpoint = options
        .endpoint
        .clone()
        .or_else(|| configured_endpoint(&config));
    let endpoint = endpoint.as_deref().map(checked_endpoint).transpose()?;

    // Time-outs and retries are the client module's: object_store's count a slow reader's time.
    let client = ClientOptions::new()
        .with_allow_http(
            endpoint
                .as_ref()
                .is_some_and(|url| url.starts_with("http://")),
        )
        .with_timeout_disabled()
        .with_connect_timeout(CONNECT_TIMEOUT)
        .with_pool_idle_timeout(IDLE_TIMEOUT);
    let no_retries = RetryConfig {
        max_retries: 0,
        ..RetryConfig::default()
    };
    let provider = match &options.access_key {
        Some(key) => SharedCredentialsProvider::new(aws_credential_types::Credentials::new(
            &key.id,
            &key.secret,
            None,
            None,
            "segue",
        )),
        None => fresh_provider(region),
    };
    let builder = AmazonS3Builder::new()
        .with_bucket_name(bucket)
        .with_region(region)
        .with_client_options(client)
        .with_http_connector(Connector)
        .with_retry(no_retries)
        .with_credentials(Arc::new(Credentials::new(provider)));
    let express = bucket.ends_with("--x-s3");
    let builder = match endpoint {
        Some(url) => builder.with_endpoint(url),
        None if express => builder.with_s3_express(true),
        // A dot in the name would not match the wildcard certificate.
        None => builder.with_virtual_hosted_style_request(!bucket.contains('.')),
    };
    let name = format!("s3://{bucket}");
    let store = builder.build().map_err(|error| {
        Error::invalid(format!("cannot set up a client for {name}")).with_source(error)
    })?;
    let store = Arc::new(store);
    let mut backend = Backend::new(store.clone(), name);
    backend.pages = Some(Arc::new(S3Pages(store.clone())));
    backend.parts = Some(store);
    backend.ordered = !express;
    backend.prefix = prefix;
    Ok(backend)
}

async fn load_config(region: Option<&str>) -> SdkConfig {
    let loader = aws_config::defaults(BehaviorVersion::v2026_12_14());
    match region {
        Some(region) => loader.region(Region::new(region.to_owned())).load().await,
        None => loader.load().await,
    }
}

/// Loads the AWS settings anew for each renewal. One provider reads a credentials file only once,
/// and so would never see it rotated.
fn fresh_provider(region: &str) -> SharedCredentialsProvider {
    let region: Arc<str> = region.into();
    SharedCredentialsProvider::new(provide_credentials_fn(move || {
        let region = region.clone();
        async move {
            let provider = load_config(Some(&region)).await.credentials_provider();
            provider
                .ok_or_else(CredentialsError::not_loaded_no_source)?
                .provide_credentials()
                .await
        }
    }))
}

/// `SdkConfig::endpoint_url` alone omits `AWS_ENDPOINT_URL_S3` and a profile's `services` section.
fn configured_endpoint(config: &SdkConfig) -> Option<String> {
    let key = ServiceConfigKey::builder()
        .service_id("S3")
        .env("AWS_ENDPOINT_URL")
        .profile("endpoint_url")
        .build();
    let for_s3 = config.service_config().zip(key.ok());
    let for_s3 = for_s3.and_then(|(services, key)| services.load_config(key));
    let endpoint = for_s3.or_else(|| config.endpoint_url().map(str::to_owned));
    endpoint.filter(|url| !url.is_empty())
}

fn checked_endpoint(text: &str) -> Result<String> {
    let url = Url::parse(text).ok().filter(|url| {
        let bare = url.username().is_empty() && url.password().is_none() && url.query().is_none();
        matches!(url.scheme(), "http" | "https") && bare
    });
    let url = url.ok_or_else(|| {
        Error::invalid("the S3 endpoint must be an http:// or https:// URL, with no user or query")
    })?;
    Ok(url.as_str().trim_end_matches('/').to_owned())
}
