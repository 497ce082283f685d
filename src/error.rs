//! The one error type.

use std::fmt;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, as far as a program can act on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The store says that a segment, index, partition or cursor does not exist.
    NotFound,
    /// The bucket or folder itself does not exist.
    StoreNotFound,
    /// The store refused the credentials or there are none, a key is missing or disabled, or the object is archived.
    PermissionDenied,
    /// No connection to the store could be made. Retryable.
    Unreachable,
    /// The store failed or stayed silent until the deadline. Retryable.
    Unavailable,
    /// The store kept asking for fewer requests until the deadline. Retryable.
    Throttled,
    /// A byte range starts beyond its segment, or ends before it starts.
    InvalidRange,
    /// An argument or a setting is wrong.
    InvalidInput,
    /// The data or the store needs something that segue does not do.
    Unsupported,
    /// Stored bytes are damaged, or contradict their metadata.
    Corrupt,
    /// One of the stated [limits](crate::limits) was passed.
    LimitExceeded,
    /// The answer is not known yet, as while a catalog loads. Retryable.
    NotReady,
    /// The offset is below the log start. [`Error::offsets`] is the range that is gone.
    BelowStart,
    /// The offset or epoch is beyond the end of the log, as this source knows it.
    BeyondEnd,
    /// The position is on a dead branch. [`Error::offsets`] is the range to discard.
    Diverged,
    /// The log should hold offsets that no segment has. [`Error::offsets`] is the range.
    Missing,
    /// Something has another owner, or changed since it was read. A plain object is known by its ETag, so on a store
    /// with none, a read can mix two versions.
    Conflict,
    /// A local file could not be read or written, or the store is full.
    Io,
    /// The host interrupted a blocking call, or a stop did not wait for a call to return.
    Interrupted,
    /// A background task panicked or its runtime shut down.
    Internal,
}

/// An error: its [kind](Error::kind), and a message that says what failed and on what.
///
/// It is cheap to clone, because one failed download can have many waiters. The message includes
/// that of the [source](std::error::Error::source), so printing it alone loses nothing.
#[derive(Clone)]
pub struct Error(Arc<ErrorDetails>);

#[derive(Clone)]
struct ErrorDetails {
    kind: ErrorKind,
    message: String,
    offsets: Option<Range<i64>>,
    is_out_of_space: bool,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

#[derive(Debug)]
struct MissingKey(String);

impl fmt::Display for MissingKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for MissingKey {}

impl Error {
    /// Makes an error, for implementations of this crate's traits.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(ErrorDetails {
            kind,
            message: message.into(),
            offsets: None,
            is_out_of_space: false,
            source: None,
        }))
    }

    /// Records the cause, and appends its text to the message.
    #[must_use]
    pub fn with_source(mut self, source: impl std::error::Error + Send + Sync + 'static) -> Self {
        let inner = Arc::make_mut(&mut self.0);
        inner.message = format!("{}: {source}", inner.message);
        inner.source = Some(Arc::new(source));
        self
    }

    /// Records the offsets that the error is about.
    #[must_use]
    pub fn with_offsets(mut self, offsets: Range<i64>) -> Self {
        Arc::make_mut(&mut self.0).offsets = Some(offsets);
        self
    }

    /// Puts `subject: ` before the message, unless it is there already.
    #[must_use]
    pub fn context(mut self, subject: impl fmt::Display) -> Self {
        let prefix = format!("{subject}: ");
        if !self.0.message.starts_with(&prefix) {
            Arc::make_mut(&mut self.0).message.insert_str(0, &prefix);
        }
        self
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the same call may succeed later with nothing else changed.
    pub fn is_retryable(&self) -> bool {
        use ErrorKind::{NotReady, Throttled, Unavailable, Unreachable};
        matches!(
            self.kind(),
            Unreachable | Unavailable | Throttled | NotReady
        )
    }

    /// The offsets that are gone, missing or to be discarded, for the kinds that have them.
    pub fn offsets(&self) -> Option<Range<i64>> {
        self.0.offsets.clone()
    }

    pub(crate) fn corrupt(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Corrupt, message)
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// A failure to `action` (such as "read") a local file.
    pub(crate) fn io(action: &str, path: &Path, source: io::Error) -> Self {
        Self::new(ErrorKind::Io, format!("cannot {action} {}", path.display())).with_source(source)
    }

    /// A disk or a store is full.
    pub(crate) fn out_of_space(message: impl Into<String>) -> Self {
        let mut error = Self::new(ErrorKind::Io, message);
        Arc::make_mut(&mut error.0).is_out_of_space = true;
        error
    }

    pub(crate) fn is_out_of_space(&self) -> bool {
        self.0.is_out_of_space
    }

    /// Whether stored bytes were read and cannot be used: they are damaged, unknown or over a limit.
    pub(crate) fn is_undecodable(&self) -> bool {
        use ErrorKind::{Corrupt, LimitExceeded, Unsupported};
        matches!(self.kind(), Corrupt | Unsupported | LimitExceeded)
    }

    /// Whether it is about stored data that is bad or gone, and not about the store.
    pub(crate) fn is_damage(&self) -> bool {
        self.is_undecodable() || matches!(self.kind(), ErrorKind::Missing | ErrorKind::NotFound)
    }

    /// Whether stored data is gone or wrong, so that it needs a repair. What this version only cannot decode may be sound.
    pub fn is_loss(&self) -> bool {
        matches!(
            self.kind(),
            ErrorKind::Corrupt | ErrorKind::Missing | ErrorKind::NotFound
        )
    }

    /// A segment cannot be decrypted, for this reason.
    pub(crate) fn missing_key(problem: String) -> Self {
        Self::new(ErrorKind::PermissionDenied, "it is encrypted").with_source(MissingKey(problem))
    }

    pub(crate) fn is_missing_key(&self) -> bool {
        self.0
            .source
            .as_deref()
            .is_some_and(|source| source.is::<MissingKey>())
    }

    /// Whether this is a failure on a local file that does not exist.
    pub(crate) fn is_missing_file(&self) -> bool {
        let source = self.0.source.as_deref();
        source
            .and_then(|source| source.downcast_ref::<io::Error>())
            .is_some_and(|source| source.kind() == io::ErrorKind::NotFound)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}

impl From<io::Error> for Error {
    /// An [`Io`](ErrorKind::Io), unless it wraps one of this crate's errors.
    fn from(error: io::Error) -> Self {
        let wrap = |error| Self::new(ErrorKind::Io, "I/O failed").with_source(error);
        error.downcast().unwrap_or_else(wrap)
    }
}

impl From<Error> for io::Error {
    /// The original is kept, and [`io::Error::downcast`] gives it back.
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::NotFound => io::ErrorKind::NotFound,
            ErrorKind::PermissionDenied => io::ErrorKind::PermissionDenied,
            ErrorKind::InvalidRange | ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::Corrupt => io::ErrorKind::InvalidData,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            // Also `Interrupted`, which `Read`'s callers would take as a reason to try again.
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
