//! Two refusals of S3's that a second attempt can avoid.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::Method;
use http::request::Parts;
use md5::{Digest, Md5};

use super::credentials::Credentials;
use crate::storage::client::refusal::Refusal;
use crate::storage::cloud::transport::Remedies;

const CONTENT_MD5: &str = "content-md5";

pub(super) struct S3Remedies {
    credentials: Arc<Credentials>,
    /// Whether the bucket refuses a PUT with no checksum, as it does under Object Lock.
    needs_checksums: AtomicBool,
}

impl S3Remedies {
    pub(super) fn new(credentials: Arc<Credentials>) -> Self {
        Self {
            credentials,
            needs_checksums: AtomicBool::new(false),
        }
    }
}

#[async_trait]
impl Remedies for S3Remedies {
    fn prepare(&self, request: &mut Parts, body: &[Bytes]) {
        if request.method == Method::PUT && self.needs_checksums.load(Relaxed) {
            let digest = body.iter().fold(Md5::new(), Md5::chain_update).finalize();
            // The one checksum that may be added after the request was signed.
            if let Ok(digest) = BASE64_STANDARD.encode(digest).try_into() {
                request.headers.insert(CONTENT_MD5, digest);
            }
        }
    }

    async fn remedy(&self, request: &Parts, refusal: &Refusal) -> bool {
        let header = |name| {
            request
                .headers
                .get(name)
                .and_then(|value| value.to_str().ok())
        };
        if refusal.is_expiry() {
            return self
                .credentials
                .replace(header("x-amz-security-token"))
                .await;
        }
        let said = [&refusal.code, &refusal.message].map(|text| text.clone().unwrap_or_default());
        let lacked = (refusal.status, &request.method) == (400, &Method::PUT)
            && header(CONTENT_MD5).is_none()
            && said.concat().to_ascii_lowercase().contains("md5");
        self.needs_checksums.fetch_or(lacked, Relaxed);
        lacked
    }
}
