//! S3's operations: from a request to its response, with no thought of time or faults.

use std::fs::Metadata;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::connection::Incoming;
use super::http::{Body, Refusal, Request, Response};
use super::server::Shared;
use super::store::{self, Spool};
use super::{Stats, xml};

/// S3's limit on one bulk delete.
const MAX_DELETE: usize = 1000;
/// S3's highest part number.
const MAX_PART: u16 = 10_000;
/// Room for the longest list of parts or of keys that S3 accepts.
const MAX_DOCUMENT: u64 = 8 * 1024 * 1024;
/// The ETag of what has no version to name: a part, or a discarded upload.
const NO_VERSION: &str = "\"0\"";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Operation {
    GetData,
    GetMetadata,
    Head,
    List,
    Put,
    Delete,
    BulkDelete,
    BeginUpload,
    PutPart,
    CompleteUpload,
    AbortUpload,
    Unknown,
}

impl Operation {
    pub(super) fn of(request: &Request) -> Self {
        let has = |name: &str| request.query(name).is_some();
        let key = request.key.as_str();
        match request.method.as_str() {
            "GET" if key.is_empty() && has("list-type") => Self::List,
            "POST" if key.is_empty() && has("delete") && !request.is_google() => Self::BulkDelete,
            _ if key.is_empty() || request.header("x-amz-copy-source").is_some() => Self::Unknown,
            "GET"
                if key.ends_with(".indexes")
                    || key.ends_with(".rsm-manifest")
                    || key.contains("owners/") =>
            {
                Self::GetMetadata
            }
            "GET" => Self::GetData,
            "HEAD" => Self::Head,
            "POST" if has("uploads") => Self::BeginUpload,
            "PUT" if has("uploadId") => Self::PutPart,
            "POST" if has("uploadId") => Self::CompleteUpload,
            "DELETE" if has("uploadId") => Self::AbortUpload,
            "PUT" => Self::Put,
            "DELETE" => Self::Delete,
            _ => Self::Unknown,
        }
    }

    pub(super) fn count(self, stats: &mut Stats) {
        stats.requests += 1;
        match self {
            Self::GetData => stats.data_gets += 1,
            Self::GetMetadata => stats.metadata_gets += 1,
            Self::List => stats.lists += 1,
            Self::Put | Self::PutPart => stats.puts += 1,
            Self::Delete | Self::BulkDelete => stats.deletes += 1,
            _ => {}
        }
    }

    pub(super) fn can_lose_reply(self) -> bool {
        matches!(
            self,
            Self::Put
                | Self::Delete
                | Self::BulkDelete
                | Self::PutPart
                | Self::CompleteUpload
                | Self::AbortUpload
        )
    }
}

/// One request being carried out.
pub(super) struct Call<'a> {
    pub shared: &'a Shared,
    pub request: &'a Request,
    pub discard_uploads: bool,
}

impl Call<'_> {
    /// Carries out the request. What it leaves unread of `body` is the caller's to drain.
    pub(super) fn run(
        &self,
        operation: Operation,
        body: &mut Incoming<'_>,
    ) -> Result<Response, Refusal> {
        let Shared {
            store,
            uploads,
            listings,
            ..
        } = self.shared;
        let bucket = store.bucket(&self.request.bucket)?;
        let path = store::locate(&bucket, &self.request.key);
        match operation {
            Operation::GetData | Operation::GetMetadata | Operation::Head => self.get(&path?),
            Operation::List => listings.page(&bucket, self.request),
            Operation::Put => self.put(&path?, body),
            Operation::Delete => {
                let path = path?;
                if self.request.is_google() {
                    store::open(&path)?;
                }
                store.delete(&path)?;
                Ok(Response::no_content())
            }
            Operation::BulkDelete => self.bulk_delete(&bucket, body),
            Operation::BeginUpload => {
                path?;
                let id = uploads.lock().begin(store.spool()?);
                Ok(Response::xml(
                    "InitiateMultipartUploadResult",
                    &xml::leaf("UploadId", &id),
                ))
            }
            Operation::PutPart => self.put_part(body),
            Operation::CompleteUpload => self.complete_upload(&path?, body),
            Operation::AbortUpload => {
                uploads.lock().abort(self.upload_id())?;
                Ok(Response::no_content())
            }
            Operation::Unknown => Err(Refusal::NotImplemented),
        }
    }

    fn get(&self, path: &Path) -> Result<Response, Refusal> {
        let (file, object) = store::open(path)?;
        store::check_if_match(self.request, &object)?;
        let size = object.len();
        let response = match self.request.header("range") {
            None => Response::new(
                "200 OK",
                Body::Object {
                    file,
                    start: 0,
                    len: size,
                },
            ),
            Some(range) => {
                let (start, last) = resolve(range, size).ok_or(Refusal::InvalidRange)?;
                let len = last - start + 1;
                Response::new("206 Partial Content", Body::Object { file, start, len })
                    .header("Content-Range", &format!("bytes {start}-{last}/{size}"))
            }
        };
        let modified = store::modified(&object).format("%a, %d %b %Y %H:%M:%S GMT");
        let response = response
            .header("ETag", &store::etag(&object))
            .header("Last-Modified", &modified.to_string());
        Ok(self.with_generation(response, &object))
    }

    fn with_generation(&self, response: Response, object: &Metadata) -> Response {
        if self.request.is_google() {
            response.header("x-goog-generation", &store::generation(object))
        } else {
            response
        }
    }

    fn put(&self, path: &Path, body: &mut Incoming<'_>) -> Result<Response, Refusal> {
        if self.discard_uploads {
            return Ok(Response::stored(NO_VERSION));
        }
        let store = &self.shared.store;
        let spool = store.spool()?;
        save(body, &spool, 0)?;
        let object = store.commit(&spool, path, self.request)?;
        Ok(self.with_generation(Response::stored(&store::etag(&object)), &object))
    }

    fn bulk_delete(&self, bucket: &Path, body: &mut Incoming<'_>) -> Result<Response, Refusal> {
        let keys = xml::texts(&self.document(body)?, "Key");
        self.shared
            .count(|stats| stats.largest_delete = stats.largest_delete.max(keys.len() as u64));
        if keys.is_empty() || keys.len() > MAX_DELETE {
            return Err(Refusal::MalformedXml);
        }
        let mut deleted = String::new();
        for key in &keys {
            self.shared.store.delete(&store::locate(bucket, key)?)?;
            deleted.push_str(&xml::element("Deleted", &xml::leaf("Key", key)));
        }
        Ok(Response::xml("DeleteResult", &deleted))
    }

    fn put_part(&self, body: &mut Incoming<'_>) -> Result<Response, Refusal> {
        let Shared { store, uploads, .. } = self.shared;
        let id = self.upload_id();
        let number = part_number(self.request.query("partNumber").unwrap_or_default())?;
        let part = uploads
            .lock()
            .get(id)?
            .place(store, number, self.request.body_len)?;
        if self.discard_uploads {
            body.drain()?;
        } else {
            save(body, &part.spool, part.start)?;
        }
        uploads.lock().get(id)?.add(number, part);
        Ok(Response::stored(NO_VERSION))
    }

    fn complete_upload(&self, path: &Path, body: &mut Incoming<'_>) -> Result<Response, Refusal> {
        let Shared { store, uploads, .. } = self.shared;
        let numbers = xml::texts(&self.document(body)?, "PartNumber")
            .iter()
            .map(|text| part_number(text))
            .collect::<Result<Vec<u16>, Refusal>>()?;
        if numbers.is_empty() {
            return Err(Refusal::MalformedXml);
        }
        let etag = uploads.lock().complete(self.upload_id(), |upload| {
            if self.discard_uploads {
                return Ok(NO_VERSION.to_owned());
            }
            let joined = upload.join(store, &numbers)?;
            Ok(store::etag(&store.commit(&joined, path, self.request)?))
        })?;
        Ok(Response::xml(
            "CompleteMultipartUploadResult",
            &xml::leaf("ETag", &etag),
        ))
    }

    fn upload_id(&self) -> &str {
        self.request.query("uploadId").unwrap_or_default()
    }

    fn document(&self, body: &mut Incoming<'_>) -> Result<String, Refusal> {
        if self.request.body_len > MAX_DOCUMENT {
            return Err(Refusal::MalformedXml);
        }
        let mut bytes = Vec::new();
        body.for_each(|slice| {
            bytes.extend_from_slice(slice);
            Ok(())
        })?;
        String::from_utf8(bytes).map_err(|_| Refusal::MalformedXml)
    }
}

fn save(body: &mut Incoming<'_>, spool: &Spool, mut position: u64) -> io::Result<()> {
    body.for_each(|slice| {
        spool.file.write_all_at(slice, position)?;
        position += slice.len() as u64;
        Ok(())
    })
}

fn part_number(text: &str) -> Result<u16, Refusal> {
    text.parse::<u16>()
        .ok()
        .filter(|number| (1..=MAX_PART).contains(number))
        .ok_or(Refusal::InvalidArgument("A part number is from 1 to 10000"))
}

/// The first and last byte that a `Range` header selects of `size` bytes, if it selects any.
fn resolve(range: &str, size: u64) -> Option<(u64, u64)> {
    let end = size.checked_sub(1)?;
    let (first, last): (u64, u64) = match range.strip_prefix("bytes=")?.split_once('-')? {
        ("", suffix) => (size.saturating_sub(suffix.parse().ok()?), end),
        (first, "") => (first.parse().ok()?, end),
        (first, last) => (first.parse().ok()?, end.min(last.parse().ok()?)),
    };
    (first <= last).then_some((first, last))
}
