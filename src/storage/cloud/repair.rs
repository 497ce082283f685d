//! Normalises successful responses to the form that object_store requires, where stores differ and
//! the meaning is clear. Also detects errors that come with status 200.

use bytes::Bytes;
use futures::TryStreamExt;
use http::header::{CONTENT_LENGTH, CONTENT_RANGE, ETAG, LAST_MODIFIED, RANGE};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use object_store::client::{HttpError, HttpErrorKind, HttpResponse, HttpResponseBody};

use super::listing::RawBody;
use crate::storage::client::NO_ETAG;
use crate::storage::client::progress::BodyProgress;
use crate::storage::client::refusal::Refusal;
use crate::{Error, limits};

/// segue takes an object's age from listings alone.
const ANY_TIME: &str = "Thu, 01 Jan 1970 00:00:00 GMT";

/// object_store treats these responses as failures if a key in them contains `SlowDown` or
/// `InternalError`, and needs nothing from them. Each entry has the request's query parameter, the
/// response's root element, and a substitute body.
const SUMMARISED: [(&str, &str, &str); 2] = [
    (
        "delete",
        "<DeleteResult",
        "<DeleteResult><Deleted><Key>all</Key></Deleted></DeleteResult>",
    ),
    (
        "uploadId",
        "<CompleteMultipartUploadResult",
        "<CompleteMultipartUploadResult><ETag>none</ETag></CompleteMultipartUploadResult>",
    ),
];

pub(super) async fn repair(
    request: &Parts,
    response: HttpResponse,
) -> Result<Result<HttpResponse, Refusal>, HttpError> {
    let (mut head, mut body) = response.into_parts();
    if let Some(RawBody(empty)) = request.extensions.get::<RawBody>() {
        head.extensions
            .insert(RawBody(read_body(body, limits::INDEX_BYTES).await?));
        return Ok(Ok(HttpResponse::from_parts(head, empty.clone().into())));
    }
    let query = request.uri.query().unwrap_or_default();
    let asks = |name| {
        query
            .split('&')
            .any(|pair| pair.split('=').next() == Some(name))
    };
    let summarised = SUMMARISED
        .iter()
        .find(|(name, ..)| request.method == Method::POST && asks(*name));
    if let Some((_, root, summary)) = summarised {
        let text = read_body(body, limits::INDEX_BYTES).await?;
        let text = String::from_utf8_lossy(&text);
        let errors = text
            .split("<Error")
            .skip(1)
            .map(|error| Refusal::of(200, error));
        let mut errors = errors.filter(|error| error.code.as_deref() != Some("NoSuchKey"));
        if let Some(refusal) = errors
            .next()
            .or_else(|| (!text.contains(root)).then(|| Refusal::of(200, "")))
        {
            return Ok(Err(refusal));
        }
        body = (*summary).to_owned().into();
    }

    let headers = &mut head.headers;
    headers
        .entry(ETAG)
        .or_insert(HeaderValue::from_static(NO_ETAG));
    headers.insert(LAST_MODIFIED, HeaderValue::from_static(ANY_TIME));
    if request.method == Method::GET && !headers.contains_key(CONTENT_LENGTH) {
        let part =
            text(headers, &CONTENT_RANGE).and_then(|range| span(range.strip_prefix("bytes ")?));
        let length = match part {
            Some((first, last)) => last.saturating_sub(first).saturating_add(1),
            None => {
                let whole = read_body(body, limits::INDEX_BYTES).await?;
                let length = whole.len() as u64;
                body = whole.into();
                length
            }
        };
        headers.insert(CONTENT_LENGTH, length.into());
    }
    // A range that covers the whole object may be answered with the whole object.
    let asked =
        text(&request.headers, &RANGE).and_then(|range| span(range.strip_prefix("bytes=")?));
    let length = text(headers, &CONTENT_LENGTH).and_then(|length| length.parse::<u64>().ok());
    if let (StatusCode::OK, Some((0, last)), Some(length @ 1..)) = (head.status, asked, length)
        && length - 1 <= last
        && let Ok(range) = format!("bytes 0-{}/{length}", length - 1).try_into()
    {
        head.status = StatusCode::PARTIAL_CONTENT;
        headers.insert(CONTENT_RANGE, range);
    }
    Ok(Ok(HttpResponse::from_parts(head, body)))
}

fn text<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// The first and last position of `first-last` or `first-last/size`.
fn span(text: &str) -> Option<(u64, u64)> {
    let (first, last) = text.split('/').next()?.split_once('-')?;
    Some((first.parse().ok()?, last.parse().ok()?))
}

/// Each piece is progress: S3 sends spaces while it joins the parts of an upload.
pub(super) async fn read_body(body: HttpResponseBody, limit: u64) -> Result<Bytes, HttpError> {
    let mut pieces = body.bytes_stream();
    let mut bytes = Vec::new();
    let progress = BodyProgress::current();
    while let Some(piece) = pieces.try_next().await? {
        bytes.extend_from_slice(&piece);
        let checked = limits::check("the store's answer", bytes.len() as u64, limit);
        checked.map_err(|error: Error| HttpError::new(HttpErrorKind::Decode, error))?;
        progress.iter().for_each(BodyProgress::note);
    }
    Ok(bytes.into())
}
