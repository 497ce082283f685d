//! Maps a store's error to an [`ErrorKind`].
//!
//! A store that segue set up gives a [`Refusal`]. For one that the host set up, object_store keeps
//! the type that holds an HTTP status private, so the status is read from the error's text.

use std::error::Error as StdError;
use std::io;

use super::refusal::Refusal;
use crate::{Error, ErrorKind, disk};

pub(super) fn classify(error: &object_store::Error) -> Error {
    if let Some(ours) = find::<Error>(error) {
        return ours.clone();
    }
    let text = error.to_string();
    if let Some(refusal) = find::<Refusal>(error).cloned().or_else(|| quoted(&text)) {
        return refusal.to_error();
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
        _ if find::<io::Error>(error).is_some_and(disk::is_full) => {
            return Error::out_of_space(disk::FULL);
        }
        Theirs::Generic {
            store: "LocalFileSystem",
            ..
        } => ErrorKind::Io,
        _ if could_not_connect(error) => {
            let url = endpoint(&text);
            let cause = chain(error).last().unwrap_or(error);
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

/// The HTTP answer that is quoted in `text`.
fn quoted(text: &str) -> Option<Refusal> {
    // Azure's batch has a status for each delete.
    let status = match text
        .split_once("status code: ")
        .or_else(|| text.rsplit_once("(code: "))
    {
        Some((_, rest)) => rest.get(..3)?.parse().ok()?,
        None if text.contains("Server returned error response") => 200,
        None => return None,
    };
    Some(Refusal::of(status, text))
}

fn shorter_than_expected() -> Error {
    Error::corrupt("the object is shorter than its metadata says: the store refused the range")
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
    #[cfg(feature = "_cloud")]
    if let Some(http) = find::<object_store::client::HttpError>(error) {
        // A connect time-out has the generic time-out kind; only its causes identify it.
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
