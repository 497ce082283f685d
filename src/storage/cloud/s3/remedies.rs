//! Fixes two S3 errors before the retry: expired credentials and a missing `Content-MD5`.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method};
use md5::{Digest, Md5};
use object_store::CredentialProvider;
use object_store::aws::AwsAuthorizer;
use object_store::client::{HttpRequest, HttpRequestBody};

use super::credentials::Credentials;
use crate::storage::client::refusal::Refusal;
use crate::storage::cloud::transport::Remedies;

const CONTENT_MD5: &str = "content-md5";
const TOKEN: &str = "x-amz-security-token";

pub(super) struct S3Remedies {
    credentials: Arc<Credentials>,
    region: String,
    /// Whether the bucket refuses a PUT with no checksum, as it does under Object Lock.
    needs_checksums: AtomicBool,
}

impl S3Remedies {
    pub(super) fn new(credentials: Arc<Credentials>, region: &str) -> Self {
        Self {
            credentials,
            region: region.to_owned(),
            needs_checksums: AtomicBool::new(false),
        }
    }
}

#[async_trait]
impl Remedies for S3Remedies {
    async fn prepare(&self, request: Parts, body: &[Bytes]) -> object_store::Result<Parts> {
        if request.method != Method::PUT || !self.needs_checksums.load(Relaxed) {
            return Ok(request);
        }
        let digest = body.iter().fold(Md5::new(), Md5::chain_update).finalize();
        let mut request = HttpRequest::from_parts(request, HttpRequestBody::empty());
        let headers = request.headers_mut();
        headers.extend(
            HeaderValue::try_from(BASE64_STANDARD.encode(digest))
                .map(|digest| (HeaderName::from_static(CONTENT_MD5), digest)),
        );
        // S3 refuses the header unless it is signed. That then covers the body too.
        if headers.remove(AUTHORIZATION).is_some() {
            headers.remove(TOKEN);
            let credential = self.credentials.get_credential().await?;
            let authorizer = AwsAuthorizer::new(&credential, "s3", &self.region);
            authorizer
                .with_sign_payload(false)
                .try_authorize(&mut request, None)?;
        }
        Ok(request.into_parts().0)
    }

    async fn remedy(&self, request: &Parts, refusal: &Refusal) -> bool {
        let header = |name| {
            request
                .headers
                .get(name)
                .and_then(|value| value.to_str().ok())
        };
        if refusal.is_expiry() {
            return self.credentials.replace(header(TOKEN)).await;
        }
        let said = [&refusal.code, &refusal.message].map(|text| text.clone().unwrap_or_default());
        let lacked = (refusal.status, &request.method) == (400, &Method::PUT)
            && header(CONTENT_MD5).is_none()
            && said.concat().to_ascii_lowercase().contains("md5");
        self.needs_checksums.fetch_or(lacked, Relaxed);
        lacked
    }
}
