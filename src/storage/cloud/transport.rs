//! Sends the requests that object_store has signed, and sees the answers before it does.
//!
//! This preserves an error's code and request id, and reports a body's progress.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::header::CONTENT_LENGTH;
use http::request::Parts;
use http_body_util::BodyExt;
use object_store::ClientOptions;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpRequestBody,
    HttpResponse, HttpResponseBody, HttpService,
};

use super::repair::{read_body, repair};
use crate::storage::client::progress::BodyProgress;
use crate::storage::client::refusal::Refusal;

/// A body is handed over in pieces of this size, each of which is progress.
const PIECE: usize = 64 << 10;

/// The most of an error's body that is read.
const ERROR_BYTES: u64 = 1 << 20;

const REQUEST_IDS: [&str; 3] = [
    "x-amz-request-id",
    "x-ms-request-id",
    "x-guploader-uploadid",
];

/// What one kind of store needs beyond what object_store does for it.
#[async_trait]
pub(super) trait Remedies: Send + Sync {
    /// Adds to a request that is about to be sent.
    async fn prepare(&self, request: Parts, _body: &[Bytes]) -> object_store::Result<Parts> {
        Ok(request)
    }

    /// Fixes the cause of `refusal`, if it can. Returns whether to send it again.
    async fn remedy(&self, request: &Parts, refusal: &Refusal) -> bool;
}

#[derive(Clone)]
pub(super) struct Transport {
    pub(super) client: reqwest::Client,
    pub(super) remedies: Option<Arc<dyn Remedies>>,
    /// If it is for token requests: the client for those to the machine's own endpoint. A proxy must not see
    /// their answers, and could not get them.
    pub(super) for_tokens: Option<reqwest::Client>,
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (mut request, body) = request.into_parts();
        let pieces = pieces_of(body).await?;
        if let Some(remedies) = &self.remedies {
            let prepared = remedies.prepare(request, &pieces).await;
            request = prepared.map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
        }
        let response = self.send(&request, pieces).await?;
        let headers = response.headers();
        let header = |name: &str| Some(headers.get(name)?.to_str().ok()?.to_owned());
        let request_id = REQUEST_IDS.into_iter().find_map(header);
        let region = header("x-amz-bucket-region");
        let code = header("x-ms-error-code");
        let status = response.status();
        let mut refusal = if status.is_success() {
            match repair(&request, response).await? {
                Ok(response) => return Ok(response),
                Err(refusal) => refusal,
            }
        } else {
            // The status decides, even if the body is cut.
            let body = read_body(response.into_body(), ERROR_BYTES)
                .await
                .unwrap_or_default();
            Refusal::of(status.as_u16(), &String::from_utf8_lossy(&body))
        };
        refusal.request_id = request_id.or(refusal.request_id);
        (refusal.region, refusal.code) = (region.or(refusal.region), refusal.code.or(code));
        refusal.of_credentials = self.for_tokens.is_some();
        if let Some(remedies) = &self.remedies {
            refusal.remedied = remedies.remedy(&request, &refusal).await;
        }
        Err(HttpError::new(HttpErrorKind::Unknown, refusal))
    }
}

impl Transport {
    /// One for token requests. It takes the settings that it uses out of `settings`.
    #[cfg(any(feature = "azure", feature = "gcs"))]
    pub(super) fn for_tokens(
        settings: &mut crate::storage::options::Settings,
    ) -> crate::Result<Self> {
        Ok(Self {
            for_tokens: Some(super::http_client::direct(settings.clone())?),
            client: super::http_client::build(settings, None)?,
            remedies: None,
        })
    }

    /// One for the store's own requests, on the same connections.
    #[cfg(any(feature = "azure", feature = "gcs"))]
    pub(super) fn for_store(&self, remedies: Arc<dyn Remedies>) -> Self {
        Self {
            client: self.client.clone(),
            remedies: Some(remedies),
            for_tokens: None,
        }
    }

    async fn send(&self, request: &Parts, pieces: Vec<Bytes>) -> Result<HttpResponse, HttpError> {
        let to_machine =
            ["metadata", "metadata-flavor"].map(|name| request.headers.contains_key(name));
        let direct = self
            .for_tokens
            .as_ref()
            .filter(|_| to_machine.contains(&true));
        let builder = direct
            .unwrap_or(&self.client)
            .request(request.method.clone(), request.uri.to_string());
        let mut headers = request.headers.clone();
        let builder = match pieces.iter().map(Bytes::len).sum::<usize>() {
            0 => builder.headers(headers),
            length => {
                headers.insert(CONTENT_LENGTH, length.into());
                let progress = BodyProgress::current();
                let body = stream::iter(pieces)
                    .inspect(move |_| progress.iter().for_each(BodyProgress::note));
                builder
                    .headers(headers)
                    .body(reqwest::Body::wrap_stream(body.map(Ok::<_, HttpError>)))
            }
        };
        let response = http::Response::from(builder.send().await.map_err(failure)?);
        Ok(response.map(|body| HttpResponseBody::new(body.map_err(failure))))
    }
}

async fn pieces_of(body: HttpRequestBody) -> Result<Vec<Bytes>, HttpError> {
    let mut frames = body.into_data_stream();
    let mut pieces = Vec::new();
    while let Some(mut frame) = frames.try_next().await? {
        while !frame.is_empty() {
            pieces.push(frame.split_to(PIECE.min(frame.len())));
        }
    }
    Ok(pieces)
}

fn failure(error: reqwest::Error) -> HttpError {
    let kind = if error.is_connect() {
        HttpErrorKind::Connect
    } else {
        HttpErrorKind::Interrupted
    };
    // A URL can hold a signature.
    HttpError::new(kind, error.without_url())
}

impl fmt::Debug for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transport").finish_non_exhaustive()
    }
}
