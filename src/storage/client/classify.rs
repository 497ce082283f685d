//! What a store's error means.
//!
//! object_store keeps the type that holds an HTTP status private, so the status is read from the
//! error's text; the wiremock tests fail if that text changes. Of an error's body only S3's code and
//! message are kept, since the rest can echo the session token.

use std::error::Error as StdError;
use std::io;

use crate::{Error, ErrorKind};

pub(super) fn classify(error: &object_store::Error) -> Error {
    if let Some(ours) = find::<Error>(error) {
        return ours.clone();
    }
    let text = error.to_string();
    if let Some(answer) = from_answer(&text) {
        return answer;
    }
    use object_store::Error as Theirs;
    // A failure during a resume arrives as `Generic`, with the typed error as its source.
    let typed = chain(error).filter_map(|cause| cause.downcast_ref::<Theirs>());
    let kind = match typed.last().unwrap_or(error) {
        Theirs::NotFound { .. } => return Error::new(ErrorKind::NotFound, "no such object"),
        Theirs::PermissionDenied { .. } | Theirs::Unauthenticated { .. } => {
            ErrorKind::PermissionDenied
        }
        Theirs::AlreadyExists { .. } | Theirs::Precondition { .. } => ErrorKind::Conflict,
        Theirs::NotSupported { .. } | Theirs::NotImplemented { .. } => ErrorKind::Unsupported,
        Theirs::InvalidPath { .. } | Theirs::UnknownConfigurationKey { .. } => {
            ErrorKind::InvalidInput
        }
        _ if text.contains("non-partial response") => {
            let message = "the store ignored a byte range and answered with the whole object";
            return Error::new(ErrorKind::Unsupported, message);
        }
        _ if text.contains("without LOCATION") => {
            let message = "the store redirected the request: check the region";
            return Error::new(ErrorKind::InvalidInput, message);
        }
        _ if chain(error).any(|cause| cause.to_string().contains("Wanted range starting at")) => {
            return shorter_than_expected();
        }
        _ if text.contains("(code: AccessDenied)") => ErrorKind::PermissionDenied,
        _ if find::<io::Error>(error).is_some_and(|io| {
            matches!(
                io.kind(),
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
            )
        }) =>
        {
            let message = "the disk is full (nothing is lost: free some space and run again)";
            return Error::new(ErrorKind::Io, message);
        }
        Theirs::Generic {
            store: "LocalFileSystem",
            ..
        } => ErrorKind::Io,
        _ if could_not_connect(error) => {
            let (url, cause) = (endpoint(&text), chain(error).last().unwrap_or(error));
            let message = format!("cannot connect to {url}: {cause}");
            return Error::new(ErrorKind::Unreachable, message);
        }
        _ => ErrorKind::Unavailable,
    };
    let root = find::<io::Error>(error).map(io::Error::to_string);
    match root.filter(|root| !text.contains(root)) {
        Some(root) => Error::new(kind, format!("{text}: {root}")),
        None => Error::new(kind, text),
    }
}

/// The meaning of an HTTP answer that is quoted in `text`.
fn from_answer(text: &str) -> Option<Error> {
    let status: u16 = match text.split_once("status code: ") {
        Some((_, rest)) => rest.get(..3)?.parse().ok()?,
        // S3 can report an error in the body of a 200.
        None if text.contains("Server returned error response") => 200,
        None => return None,
    };
    let code = element(text, "Code");
    let (kind, meaning) = match (status, code.unwrap_or_default()) {
        (_, "NoSuchBucket") => (ErrorKind::StoreNotFound, "the bucket does not exist"),
        (_, "NoSuchUpload") => (ErrorKind::Conflict, "the store no longer has the upload"),
        (404, _) => (ErrorKind::NotFound, "no such object"),
        (401 | 403, _) | (_, "ExpiredToken" | "InvalidToken") => (
            ErrorKind::PermissionDenied,
            "access was refused: check the credentials and their permissions",
        ),
        (416, _) => return Some(shorter_than_expected()),
        (429 | 503, _) | (_, "SlowDown") => (ErrorKind::Throttled, "the store is throttling"),
        (507, _) => (ErrorKind::Io, "the store is full"),
        (501, _) => (ErrorKind::Unsupported, "the store cannot do this"),
        (200 | 408 | 500.., _) | (_, "RequestTimeout" | "ConditionalRequestConflict") => {
            (ErrorKind::Unavailable, "the store failed")
        }
        (409 | 412, _) => (
            ErrorKind::Conflict,
            "the object was changed by another writer",
        ),
        _ => (ErrorKind::InvalidInput, "the store refused the request"),
    };
    let status = format!("HTTP {status}");
    let details = [Some(status.as_str()), code, element(text, "Message")];
    let details = details.into_iter().flatten().collect::<Vec<_>>().join(", ");
    let details = details.replace(char::is_control, " ");
    Some(Error::new(kind, format!("{meaning} ({details})")))
}

fn shorter_than_expected() -> Error {
    Error::corrupt("the object is shorter than its metadata says: the store refused the range")
}

fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = xml.split_once(&format!("<{name}>"))?;
    Some(rest.split_once('<')?.0)
}

/// The scheme and authority of the first URL in `text`.
fn endpoint(text: &str) -> String {
    let url = text.split(' ').find_map(|word| {
        let url = url::Url::parse(word).ok()?;
        url.has_host().then(|| url.origin().ascii_serialization())
    });
    url.unwrap_or_else(|| "the store".to_owned())
}

fn could_not_connect(error: &object_store::Error) -> bool {
    #[cfg(feature = "s3")]
    if let Some(http) = find::<object_store::client::HttpError>(error) {
        // A connection that timed out has the kind of a time-out, and says so only in its causes.
        return http.kind() == object_store::client::HttpErrorKind::Connect
            || chain(error).any(|cause| cause.to_string() == "client error (Connect)");
    }
    find::<io::Error>(error).is_some_and(|io| io.kind() == io::ErrorKind::ConnectionRefused)
}

fn chain(error: &object_store::Error) -> impl Iterator<Item = &(dyn StdError + 'static)> {
    std::iter::successors(Some(error as &(dyn StdError + 'static)), |&e| e.source())
}

fn find<T: StdError + 'static>(error: &object_store::Error) -> Option<&T> {
    chain(error).find_map(|cause| cause.downcast_ref())
}
