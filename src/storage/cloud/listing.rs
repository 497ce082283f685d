//! Reads listings: S3's, which are Google's too, and Azure's.
//!
//! object_store's parser fails a whole page if one key is not a valid path, such as `a//b`, and
//! treats a truncated page without a token as the last. So object_store only signs and sends the
//! request; the response is intercepted at the HTTP layer and parsed here.

use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use chrono::DateTime;
use object_store::list::PaginatedListStore;
use serde::Deserialize;

use crate::storage::client::list::{KeyPage, Listed, PagedStore, Query};
use crate::{Error, ErrorKind};

/// An empty listing that both of object_store's parsers accept.
const EMPTY: &[u8] = b"<ListBucketResult><Blobs/></ListBucketResult>";

/// On a request: asks for the raw response body, and holds the substitute to give object_store. On
/// the response: holds the raw body.
#[derive(Debug, Clone, Default)]
pub(super) struct RawBody(pub(super) Bytes);

/// The pages of a store on segue's [transport](super::transport).
#[derive(Debug)]
pub(super) struct RawPages<S>(pub(super) Arc<S>);

#[async_trait]
impl<S: PaginatedListStore + std::fmt::Debug> PagedStore for RawPages<S> {
    async fn page(&self, query: &Query) -> object_store::Result<KeyPage> {
        let mut options = query.options();
        options
            .extensions
            .insert(RawBody(Bytes::from_static(EMPTY)));
        let prefix = Some(query.prefix.as_str()).filter(|prefix| !prefix.is_empty());
        let mut answer = self.0.list_paginated(prefix, options).await?.result;
        let RawBody(body) = answer.extensions.remove().unwrap_or_default();
        parse(&body, query.folders).map_err(|error| object_store::Error::Generic {
            store: "segue",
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
    EnumerationResults(AzureAnswer),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Answer {
    #[serde(default)]
    is_truncated: bool,
    next_continuation_token: Option<String>,
    #[serde(default)]
    contents: Vec<ListedObject>,
    #[serde(default)]
    common_prefixes: Vec<CommonPrefix>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedObject {
    key: String,
    size: u64,
    #[serde(default)]
    last_modified: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct CommonPrefix {
    prefix: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct AzureAnswer {
    next_marker: Option<String>,
    blobs: Blobs,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Blobs {
    #[serde(default)]
    blob: Vec<Blob>,
    #[serde(default)]
    blob_prefix: Vec<Blob>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Blob {
    name: String,
    #[serde(default)]
    properties: Properties,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Properties {
    #[serde(rename = "Content-Length")]
    size: u64,
    #[serde(rename = "Last-Modified")]
    last_modified: String,
    /// An account with a hierarchical namespace lists its directories as blobs too.
    #[serde(rename = "ResourceType")]
    kind: String,
}

impl From<AzureAnswer> for Answer {
    fn from(AzureAnswer { next_marker, blobs }: AzureAnswer) -> Self {
        let object = |blob: Blob| ListedObject {
            key: blob.name,
            size: blob.properties.size,
            last_modified: blob.properties.last_modified,
        };
        let files = blobs
            .blob
            .into_iter()
            .filter(|blob| blob.properties.kind != "directory");
        let folders = blobs.blob_prefix.into_iter();
        Self {
            is_truncated: false,
            next_continuation_token: next_marker,
            contents: files.map(object).collect(),
            common_prefixes: folders
                .map(|folder| CommonPrefix {
                    prefix: folder.name,
                })
                .collect(),
        }
    }
}

fn parse(body: &[u8], folders: bool) -> Result<KeyPage, quick_xml::DeError> {
    let answer = match quick_xml::de::from_reader(body)? {
        Root::ListBucketResult(answer) => answer,
        Root::EnumerationResults(answer) => answer.into(),
    };
    let object = |object: ListedObject| Listed {
        // An object of unknown age is never old enough to delete.
        modified: DateTime::parse_from_rfc3339(&object.last_modified)
            .or_else(|_| DateTime::parse_from_rfc2822(&object.last_modified))
            .map_or_else(|_| SystemTime::now(), SystemTime::from),
        key: object.key,
        size: object.size,
    };
    let prefixes = answer.common_prefixes.iter();
    let token = answer.next_continuation_token.filter(|t| !t.is_empty());
    Ok(KeyPage {
        entries: if folders {
            prefixes.map(|f| Listed::folder(&f.prefix)).collect()
        } else {
            answer.contents.into_iter().map(object).collect()
        },
        truncated: answer.is_truncated || token.is_some(),
        token,
    })
}
