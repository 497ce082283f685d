//! The AWS CLI's settings, including those that aws-config leaves out.

use std::env;

use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_types::os_shim_internal::{Env, Fs};
use aws_types::service_config::ServiceConfigKey;

use super::sdk_client::SdkClient;

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn profile_name() -> Option<String> {
    variable("AWS_PROFILE").or_else(|| variable("AWS_DEFAULT_PROFILE"))
}

pub(super) async fn load_config(region: Option<&str>) -> SdkConfig {
    let mut loader = aws_config::defaults(BehaviorVersion::v2026_12_14()).http_client(SdkClient);
    if let Some(profile) = profile_name() {
        loader = loader.profile_name(profile);
    }
    if let Some(region) = region {
        loader = loader.region(Region::new(region.to_owned()));
    }
    loader.load().await
}

/// The order of precedence is the environment, a profile's `services` section, then its
/// `endpoint_url`.
pub(super) fn endpoint(config: &SdkConfig) -> Option<String> {
    let key = ServiceConfigKey::builder()
        .service_id("S3")
        .env("AWS_ENDPOINT_URL")
        .profile("endpoint_url")
        .build();
    let for_s3 = config.service_config().zip(key.ok());
    let for_s3 = for_s3.and_then(|(services, key)| services.load_config(key));
    let endpoint = variable("AWS_ENDPOINT_URL_S3").or_else(|| variable("AWS_ENDPOINT_URL"));
    // aws-config finds none if it is told to ignore configured endpoints.
    let endpoint = endpoint.filter(|_| for_s3.is_some() || config.endpoint_url().is_some());
    let endpoint = endpoint
        .or(for_s3)
        .or_else(|| config.endpoint_url().map(str::to_owned));
    endpoint.filter(|url| !url.is_empty())
}

#[derive(Default)]
pub(super) struct Profile {
    pub(super) ca_bundle: Option<String>,
    pub(super) addressing_style: Option<String>,
    pub(super) dual_stack: bool,
    /// Whether `aws login` wrote it.
    pub(super) is_login: bool,
}

impl Profile {
    /// A file that cannot be read is reported when credentials are needed from it.
    pub(super) async fn load() -> Self {
        let files = Default::default();
        let name = profile_name().map(Into::into);
        let profiles = aws_config::profile::load(&Fs::real(), &Env::real(), &files, name)
            .await
            .ok();
        let get = |name| profiles.as_ref().and_then(|profiles| profiles.get(name));
        // The lines that are indented under `s3 =`.
        let nested = |name: &str| {
            let mut pairs = get("s3")?.lines().filter_map(|line| line.split_once('='));
            let (_, value) = pairs.find(|(key, _)| key.trim().eq_ignore_ascii_case(name))?;
            Some(value.trim().to_owned())
        };
        Self {
            ca_bundle: variable("AWS_CA_BUNDLE").or_else(|| get("ca_bundle").map(str::to_owned)),
            is_login: get("login_session").is_some(),
            addressing_style: nested("addressing_style"),
            dual_stack: nested("use_dualstack_endpoint")
                .is_some_and(|value| value.eq_ignore_ascii_case("true")),
        }
    }
}
