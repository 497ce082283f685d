//! Requests and responses as they are on the wire.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, Read};

use percent_encoding::percent_decode_str;

use super::xml;

/// Twice what S3 allows, so that a client's long session token fits.
const MAX_HEAD: u64 = 16 * 1024;
/// A signed request has about a dozen.
const MAX_HEADERS: usize = 64;

/// The head of a path-style request.
pub(super) struct Request {
    pub method: String,
    pub bucket: String,
    /// Empty in a request to the bucket itself.
    pub key: String,
    pub body_len: u64,
    query: HashMap<String, String>,
    headers: HashMap<String, String>,
}

impl Request {
    /// Reads the next head. The end of the connection is an error like any other.
    pub(super) fn read(reader: &mut impl BufRead) -> io::Result<Self> {
        let mut head = Vec::new();
        let mut reader = Read::take(reader, MAX_HEAD);
        while !head.ends_with(b"\r\n\r\n") {
            if reader.read_until(b'\n', &mut head)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        let mut slots = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Request::new(&mut slots);
        parsed.parse(&head).map_err(io::Error::other)?;

        let headers: HashMap<String, String> = parsed
            .headers
            .iter()
            .map(|h| {
                (
                    h.name.to_ascii_lowercase(),
                    String::from_utf8_lossy(h.value).into_owned(),
                )
            })
            .collect();
        if headers.contains_key("transfer-encoding") {
            return Err(io::Error::other("a request body needs a Content-Length"));
        }
        let body_len = match headers.get("content-length") {
            Some(len) => len.parse::<u64>().map_err(io::Error::other)?,
            None => 0,
        };
        let target = parsed.path.unwrap_or_default();
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let path = percent_decode_str(path).decode_utf8_lossy();
        let path = path.trim_start_matches('/');
        let (bucket, key) = path.split_once('/').unwrap_or((path, ""));
        Ok(Self {
            method: parsed.method.unwrap_or_default().to_owned(),
            bucket: bucket.to_owned(),
            key: key.to_owned(),
            body_len,
            query: url::form_urlencoded::parse(query.as_bytes())
                .into_owned()
                .collect(),
            headers,
        })
    }

    pub(super) fn is_google(&self) -> bool {
        self.header("authorization")
            .is_some_and(|value| value.starts_with("Bearer "))
    }

    pub(super) fn query(&self, name: &str) -> Option<&str> {
        self.query.get(name).map(String::as_str)
    }

    /// The header whose name in lower case is `name`.
    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }
}

/// The body of a response.
pub(super) enum Body {
    Text(String),
    Object { file: File, start: u64, len: u64 },
}

impl Body {
    pub(super) fn len(&self) -> u64 {
        match self {
            Self::Text(text) => text.len() as u64,
            Self::Object { len, .. } => *len,
        }
    }
}

pub(super) struct Response {
    status: &'static str,
    /// Whole lines, each with its line end.
    headers: String,
    pub body: Body,
}

impl Response {
    pub(super) fn new(status: &'static str, body: Body) -> Self {
        Self {
            status,
            headers: String::new(),
            body,
        }
    }

    pub(super) fn no_content() -> Self {
        Self::new("204 No Content", Body::Text(String::new()))
    }

    /// The answer to a PUT.
    pub(super) fn stored(etag: &str) -> Self {
        Self::new("200 OK", Body::Text(String::new())).header("ETag", etag)
    }

    pub(super) fn xml(root: &str, children: &str) -> Self {
        let document = xml::element(root, children);
        let text = format!(r#"<?xml version="1.0" encoding="UTF-8"?>{document}"#);
        Self::new("200 OK", Body::Text(text)).header("Content-Type", "application/xml")
    }

    pub(super) fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.extend([name, ": ", value, "\r\n"]);
        self
    }

    pub(super) fn head(&self) -> String {
        let status = self.status;
        let headers = &self.headers;
        let len = self.body.len();
        format!("HTTP/1.1 {status}\r\n{headers}Content-Length: {len}\r\n\r\n")
    }
}

/// Why a request was not carried out. The names are S3's error codes.
pub(super) enum Refusal {
    InvalidArgument(&'static str),
    InvalidPart,
    MalformedXml,
    NoSuchBucket,
    NoSuchKey,
    NoSuchUpload,
    PreconditionFailed,
    InvalidRange,
    InternalError(io::Error),
    NotImplemented,
    SlowDown,
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        Self::InternalError(error)
    }
}

impl From<Refusal> for Response {
    fn from(refusal: Refusal) -> Self {
        const BAD: &str = "400 Bad Request";
        const MISSING: &str = "404 Not Found";
        let cause;
        let (status, code, message) = match refusal {
            Refusal::InvalidArgument(why) => (BAD, "InvalidArgument", why),
            Refusal::InvalidPart => (BAD, "InvalidPart", "A part is missing or out of order"),
            Refusal::MalformedXml => (BAD, "MalformedXML", "The document is invalid or too long"),
            Refusal::NoSuchBucket => (MISSING, "NoSuchBucket", "The bucket does not exist"),
            Refusal::NoSuchKey => (MISSING, "NoSuchKey", "The key does not exist"),
            Refusal::NoSuchUpload => (MISSING, "NoSuchUpload", "The upload does not exist"),
            Refusal::PreconditionFailed => (
                "412 Precondition Failed",
                "PreconditionFailed",
                "A condition does not hold",
            ),
            Refusal::InvalidRange => (
                "416 Range Not Satisfiable",
                "InvalidRange",
                "The range is outside the object",
            ),
            Refusal::InternalError(error) => {
                cause = error.to_string();
                ("500 Internal Server Error", "InternalError", cause.as_str())
            }
            Refusal::NotImplemented => (
                "501 Not Implemented",
                "NotImplemented",
                "This server lacks the operation",
            ),
            Refusal::SlowDown => ("503 Service Unavailable", "SlowDown", "Send fewer requests"),
        };
        let children = [xml::leaf("Code", code), xml::leaf("Message", message)].concat();
        Self {
            status,
            ..Self::xml("Error", &children)
        }
    }
}
