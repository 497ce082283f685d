//! Sets up an S3 client as the AWS CLI would: profiles, environment, roles and all.

mod credentials;

use std::sync::Arc;
use std::time::Duration;

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_types::service_config::ServiceConfigKey;
use object_store::aws::AmazonS3Builder;
use object_store::{ClientOptions, RetryConfig};
use url::Url;

use self::credentials::Credentials;
use super::StoreOptions;
use super::client::Backend;
use crate::{Error, ErrorKind, Result};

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
    let mut loader = aws_config::defaults(BehaviorVersion::v2026_12_14());
    if let Some(region) = &options.region {
        loader = loader.region(Region::new(region.clone()));
    }
    let config = loader.load().await;
    let provider = config.credentials_provider().ok_or_else(|| {
        Error::new(
            ErrorKind::PermissionDenied,
            "no source of AWS credentials is configured",
        )
    })?;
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
    let builder = AmazonS3Builder::new()
        .with_bucket_name(bucket)
        .with_region(region)
        .with_client_options(client)
        .with_retry(no_retries)
        .with_credentials(Arc::new(Credentials::new(provider)));
    let builder = match endpoint {
        Some(url) => builder.with_endpoint(url),
        None if bucket.ends_with("--x-s3") => builder.with_s3_express(true),
        // A dot in the name would not match the wildcard certificate.
        None => builder.with_virtual_hosted_style_request(!bucket.contains('.')),
    };
    let name = format!("s3://{bucket}");
    let store = builder.build().map_err(|error| {
        Error::invalid(format!("cannot set up a client for {name}")).with_source(error)
    })?;
    let store = Arc::new(store);
    let mut backend = Backend::new(store.clone(), name);
    backend.parts = Some(store);
    backend.prefix = prefix;
    Ok(backend)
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
