//! Reads S3's listings.
//!
//! object_store's reader fails a whole page for one key that is no valid path, such as `a//b`, and
//! takes a page that is cut short but has no token for the last. So it signs and sends the request,
//! and the answer is taken from it at the HTTP layer and read here.

use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use chrono::DateTime;
use object_store::ClientOptions;
use object_store::aws::AmazonS3;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};
use object_store::list::PaginatedListStore;
use serde::Deserialize;

use crate::storage::client::list::{Listed, Page, Pages, Query};
use crate::{Error, ErrorKind};

/// On a request, asks for the body of its answer. On the answer, has it.
#[derive(Debug, Clone, Default)]
struct RawBody(Bytes);

/// Makes object_store's usual HTTP client, with [`KeepBody`] around it.
#[derive(Debug)]
pub(super) struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let inner = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(KeepBody(inner)))
    }
}

#[derive(Debug)]
struct KeepBody(HttpClient);

#[async_trait]
impl HttpService for KeepBody {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let wanted = request.extensions().get::<RawBody>().is_some();
        let response = self.0.execute(request).await?;
        if !wanted || !response.status().is_success() {
            return Ok(response);
        }
        let (mut parts, body) = response.into_parts();
        parts.extensions.insert(RawBody(body.bytes().await?));
        let empty = String::from("<ListBucketResult/>");
        Ok(HttpResponse::from_parts(parts, empty.into()))
    }
}

/// The pages of a store that was built with [`Connector`].
#[derive(Debug)]
pub(super) struct S3Pages(pub(super) Arc<AmazonS3>);

#[async_trait]
impl Pages for S3Pages {
    async fn page(&self, query: &Query) -> object_store::Result<Page> {
        let mut options = query.options();
        options.extensions.insert(RawBody::default());
        let prefix = Some(query.prefix.as_str()).filter(|prefix| !prefix.is_empty());
        let mut answer = self.0.list_paginated(prefix, options).await?.result;
        let RawBody(body) = answer.extensions.remove().unwrap_or_default();
        parse(&body, query.folders).map_err(|error| object_store::Error::Generic {
            store: "S3",
            source: Error::new(ErrorKind::Unavailable, "the store's answer is no listing")
                .with_source(error)
                .into(),
        })
    }
}

/// The root element, which tells a listing from an error or a proxy's page sent with status 200.
#[derive(Deserialize)]
enum Root {
    ListBucketResult(Answer),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    #[serde(default)]
    is_truncated: bool,
    next_continuation_token: Option<String>,
    #[serde(default)]
    contents: Vec<Object>,
    #[serde(default)]
    common_prefixes: Vec<Folder>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Object {
    key: String,
    size: u64,
    #[serde(default)]
    last_modified: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Folder {
    prefix: String,
}

fn parse(body: &[u8], folders: bool) -> Result<Page, quick_xml::DeError> {
    let Root::ListBucketResult(answer) = quick_xml::de::from_reader(body)?;
    let object = |object: Object| Listed {
        // An object of unknown age is never old enough to delete.
        modified: DateTime::parse_from_rfc3339(&object.last_modified)
            .map_or_else(|_| SystemTime::now(), SystemTime::from),
        key: object.key,
        size: object.size,
    };
    let prefixes = answer.common_prefixes.iter();
    let token = answer.next_continuation_token.filter(|t| !t.is_empty());
    Ok(Page {
        entries: match folders {
            true => prefixes.map(|f| Listed::folder(&f.prefix)).collect(),
            false => answer.contents.into_iter().map(object).collect(),
        },
        truncated: answer.is_truncated || token.is_some(),
        token,
    })
}
