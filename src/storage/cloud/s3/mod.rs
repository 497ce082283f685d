//! Sets up an S3 client as the AWS CLI would: profiles, environment, roles and all.

mod credentials;
mod profile;
mod remedies;
mod sdk_client;

use std::sync::Arc;

use aws_config::Region;
use aws_credential_types::credential_fn::provide_credentials_fn;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};

use self::credentials::Credentials;
use self::profile::{Profile, load_config};
use self::remedies::S3Remedies;
use super::transport::Transport;
use super::{
    backend, cannot_build, checked_endpoint, http_client, no_retries, passed_on, take_flag,
    without_slash,
};
use crate::storage::client::Backend;
use crate::storage::options::Settings;
use crate::{Error, Result};

/// What the AWS CLI signs for when no region is set, and what most other stores expect.
const DEFAULT_REGION: &str = "us-east-1";

/// Fragments of the names of the object_store settings that this module sets itself.
const NOT_PASSED_ON: &[&str] = &[
    "bucket_name",
    "endpoint",
    "region",
    "virtual_hosted",
    "conditional_put",
    "imds",
    "container_",
    "role_",
    "token",
];

pub(super) async fn connect(bucket: &str, name: &str, mut settings: Settings) -> Result<Backend> {
    let config = load_config(settings.take("region").as_deref()).await;
    let profile = Profile::load().await;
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
    check_encryption(settings.clone())?;
    let address = Address {
        endpoint: settings
            .take("endpoint")
            .or_else(|| profile::endpoint(&config)),
        style: settings
            .take("addressing_style")
            .or(profile.addressing_style),
        fips: take_flag(&mut settings, "use_fips_endpoint")?.or(config.use_fips()) == Some(true),
        dual_stack: take_flag(&mut settings, "use_dualstack_endpoint")?
            .or(config.use_dual_stack())
            .unwrap_or(profile.dual_stack),
    };
    let mut credentials = Credentials::new(provider(&mut settings, region)?);
    credentials.is_login = profile.is_login;
    let credentials = Arc::new(credentials);
    let transport = Transport {
        client: http_client::build(&mut settings, profile.ca_bundle)?,
        remedies: Some(Arc::new(S3Remedies::new(credentials.clone(), region))),
        for_tokens: None,
    };
    let mut builder = AmazonS3Builder::new();
    for (key, value) in passed_on::<S3Setting>(settings, NOT_PASSED_ON)? {
        builder = builder.with_config(key.0, value);
    }
    let builder = builder
        .with_bucket_name(bucket)
        .with_region(region)
        .with_http_connector(transport)
        .with_retry(no_retries())
        .with_credentials(credentials);
    let express = bucket.ends_with("--x-s3");
    let builder = if express && address.endpoint.is_none() {
        builder.with_s3_express(true)
    } else {
        // In this style, object_store takes the endpoint for the bucket's own URL.
        builder
            .with_virtual_hosted_style_request(true)
            .with_endpoint(address.of(bucket, region)?)
    };
    let build =
        |builder: AmazonS3Builder| builder.build().map_err(|error| cannot_build(name, &error));
    let singly = build(
        builder
            .clone()
            .with_config(AmazonS3ConfigKey::DisableBulkDelete, "true"),
    )?;
    let mut backend = backend(build(builder)?, name);
    backend.ordered = !express;
    backend.single_deletes = Some(Arc::new(singly));
    Ok(backend)
}

/// object_store ignores a key that is given without its kind of encryption.
fn check_encryption(mut settings: Settings) -> Result<()> {
    let kind = settings.take("server_side_encryption").unwrap_or_default();
    for (name, needed) in [
        ("sse_kms_key_id", "aws:kms"),
        ("sse_bucket_key_enabled", "aws:kms"),
        ("sse_customer_key_base64", "sse-c"),
    ] {
        if settings.take(name).is_some() && !kind.trim().starts_with(needed) {
            return Err(Error::invalid(format!(
                "{name} needs server_side_encryption={needed}"
            )));
        }
    }
    Ok(())
}

/// One of object_store's settings, by its name with or without `aws_`.
struct S3Setting(AmazonS3ConfigKey);

impl std::str::FromStr for S3Setting {
    type Err = object_store::Error;

    fn from_str(name: &str) -> object_store::Result<Self> {
        name.parse()
            .or_else(|_| format!("aws_{name}").parse())
            .map(Self)
    }
}

/// What decides a bucket's URL.
#[derive(Default)]
struct Address {
    endpoint: Option<String>,
    style: Option<String>,
    fips: bool,
    dual_stack: bool,
}

impl Address {
    fn of(&self, bucket: &str, region: &str) -> Result<String> {
        let in_host = match self
            .style
            .as_ref()
            .map(|style| style.trim().to_ascii_lowercase())
            .as_deref()
        {
            Some("virtual") => true,
            Some("path") => false,
            // A dot in the name would not match the wildcard certificate.
            Some("auto") | None => self.endpoint.is_none() && !bucket.contains('.'),
            Some(_) => {
                return Err(Error::invalid(
                    "addressing_style must be auto, virtual or path",
                ));
            }
        };
        let service = if self.fips { "s3-fips" } else { "s3" };
        let stack = if self.dual_stack { ".dualstack" } else { "" };
        let country = if region.starts_with("cn-") { ".cn" } else { "" };
        let amazon = format!("https://{service}{stack}.{region}.amazonaws.com{country}");
        let mut url = checked_endpoint(self.endpoint.as_ref().unwrap_or(&amazon))?;
        // An IP address has no room for a bucket.
        match url
            .domain()
            .filter(|_| in_host)
            .map(|host| format!("{bucket}.{host}"))
        {
            Some(host) if url.set_host(Some(&host)).is_ok() => Ok(without_slash(&url).to_owned()),
            _ => Ok(format!("{}/{bucket}", without_slash(&url))),
        }
    }
}

fn provider(settings: &mut Settings, region: &str) -> Result<SharedCredentialsProvider> {
    let token = settings.take("session_token");
    match (
        settings.take("access_key_id"),
        settings.take("secret_access_key"),
    ) {
        (Some(id), Some(secret)) => {
            let fixed = aws_credential_types::Credentials::new(id, secret, token, None, "segue");
            Ok(SharedCredentialsProvider::new(fixed))
        }
        (None, None) if token.is_none() => Ok(fresh_provider(region)),
        _ => Err(Error::invalid(
            "fixed credentials need both access_key_id and secret_access_key",
        )),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amazons_urls_follow_the_settings() {
        let address = |fips, dual_stack| Address {
            fips,
            dual_stack,
            ..Address::default()
        };
        for (address, bucket, region, url) in [
            (
                address(false, false),
                "b",
                "eu-west-1",
                "b.s3.eu-west-1.amazonaws.com",
            ),
            (
                address(false, false),
                "a.b",
                "eu-west-1",
                "s3.eu-west-1.amazonaws.com/a.b",
            ),
            (
                address(true, true),
                "b",
                "us-east-2",
                "b.s3-fips.dualstack.us-east-2.amazonaws.com",
            ),
            (
                address(false, true),
                "b",
                "cn-north-1",
                "b.s3.dualstack.cn-north-1.amazonaws.com.cn",
            ),
        ] {
            assert_eq!(
                address.of(bucket, region).unwrap(),
                format!("https://{url}")
            );
        }
    }
}
