//! Classifies a store's error response: whether to retry, and what to advise.
//!
//! It retries what the AWS SDKs retry in their standard mode, plus 408 and 429, which other stores
//! use. Only the code and message of a response body are kept, since the rest can echo the session
//! token.

use std::fmt;

use crate::Error;
use crate::ErrorKind::{self, *};

/// An error response.
#[derive(Debug, Clone, Default)]
pub(in crate::storage) struct Refusal {
    pub(in crate::storage) status: u16,
    pub(in crate::storage) code: Option<String>,
    pub(in crate::storage) message: Option<String>,
    pub(in crate::storage) request_id: Option<String>,
    /// Where the store says that the bucket is.
    pub(in crate::storage) region: Option<String>,
    /// Whether it came from a credentials endpoint, and so says nothing about an object.
    pub(in crate::storage) of_credentials: bool,
    /// Whether the cause has since been fixed, for example by new credentials.
    pub(in crate::storage) remedied: bool,
}

const THROTTLING: &str = "the store is throttling";
const FAILED: &str = "the store failed";
const REFUSED: &str = "access was refused: check the credentials and their permissions";
const ELSEWHERE: &str = "the store redirected the request: check the region";
const CHANGED: &str = "the object was changed by another writer";

/// Credentials that the store refuses with one of these are worth loading again.
const EXPIRED: &[&str] = &["ExpiredToken", "InvalidToken", "TokenRefreshRequired"];

/// Error codes that take precedence over the status. KMS's come with the prefix `KMS.`.
const BY_CODE: &[(&[&str], ErrorKind, &str)] = &[
    (
        &["NoSuchBucket", "ContainerNotFound"],
        StoreNotFound,
        "the bucket does not exist",
    ),
    (
        &["NoSuchUpload", "InvalidBlockList"],
        Conflict,
        "the store no longer has the upload",
    ),
    (
        &[
            "SlowDown",
            "ServerBusy",
            "Throttling",
            "ThrottlingException",
            "ThrottledException",
            "RequestThrottled",
            "RequestThrottledException",
            "TooManyRequestsException",
            "RequestLimitExceeded",
            "BandwidthLimitExceeded",
            "LimitExceededException",
            "PriorRequestNotComplete",
        ],
        Throttled,
        THROTTLING,
    ),
    (
        &[
            "InternalError",
            "KMSInternalException",
            "RequestTimeout",
            "RequestTimeoutException",
            "OperationAborted",
            "ConditionalRequestConflict",
            "IncompleteBody",
            "BadDigest",
        ],
        Unavailable,
        FAILED,
    ),
    (
        EXPIRED,
        PermissionDenied,
        "the credentials have expired or are invalid: renew them",
    ),
    (
        &["InvalidObjectState", "BlobArchived"],
        PermissionDenied,
        "the object is archived: restore it, and remove the lifecycle rule or storage class that archives",
    ),
    (
        &["RequestTimeTooSkewed"],
        PermissionDenied,
        "this machine's clock is too far from the store's: set it right",
    ),
    (
        &[
            "DisabledException",
            "NotFoundException",
            "KMSInvalidStateException",
        ],
        PermissionDenied,
        "the KMS key is disabled or gone",
    ),
    (
        &["AccessDenied", "AccessDeniedException"],
        PermissionDenied,
        REFUSED,
    ),
    (
        &[
            "PermanentRedirect",
            "AuthorizationHeaderMalformed",
            "IllegalLocationConstraintException",
        ],
        InvalidInput,
        ELSEWHERE,
    ),
];

impl Refusal {
    /// Reads an XML error, in the form that S3, Google Cloud Storage and Azure share.
    pub(in crate::storage) fn of(status: u16, body: &str) -> Self {
        let own = |name| element(body, name).map(str::to_owned);
        Self {
            status,
            code: own("Code"),
            message: own("Message"),
            request_id: own("RequestId"),
            region: own("Region"),
            ..Self::default()
        }
    }

    fn has_code(&self, codes: &[&str]) -> bool {
        let code = self.code.as_deref().unwrap_or_default();
        codes.contains(&code.strip_prefix("KMS.").unwrap_or(code))
    }

    #[cfg(feature = "s3")]
    pub(in crate::storage) fn is_expiry(&self) -> bool {
        self.has_code(EXPIRED)
    }

    fn meaning(&self) -> (ErrorKind, &'static str) {
        let by_code = BY_CODE.iter().find(|(codes, ..)| self.has_code(codes));
        match (self.status, by_code) {
            _ if self.remedied => (
                Unavailable,
                "the store refused the request, and the cause has since been fixed",
            ),
            // Azure's metadata service answers 404 and 410 while it is being updated.
            (404 | 408 | 410 | 429 | 500.., _) if self.of_credentials => {
                (Unavailable, "the credentials' provider failed")
            }
            _ if self.of_credentials => (PermissionDenied, "no credentials could be fetched"),
            (_, Some(&(_, kind, meaning))) => (kind, meaning),
            (300..=399, _) => (InvalidInput, ELSEWHERE),
            (401 | 403, _) => (PermissionDenied, REFUSED),
            (404, _) => (NotFound, "no such object"),
            (405 | 501, _) => (Unsupported, "the store cannot do this"),
            (409 | 412, _) => (Conflict, CHANGED),
            (416, _) => (
                Corrupt,
                "the object is shorter than its metadata says: the store refused the range",
            ),
            (429 | 503, _) => (Throttled, THROTTLING),
            (507, _) => (Io, "the store is full"),
            // S3 can report an error in the body of a 200.
            (200 | 408 | 500.., _) => (Unavailable, FAILED),
            _ => (InvalidInput, "the store refused the request"),
        }
    }

    pub(in crate::storage) fn to_error(&self) -> Error {
        match self.meaning().0 {
            ErrorKind::Io => Error::out_of_space(self.to_string()),
            // With no request id or time, so that callers can tell when the same object is absent again.
            ErrorKind::NotFound => Error::new(ErrorKind::NotFound, self.meaning().1),
            kind => Error::new(kind, self.to_string()),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = self.meaning().1;
        let region = self.region.as_ref().filter(|_| meaning == ELSEWHERE);
        let details = [
            Some(format!("HTTP {}", self.status)),
            self.code.clone(),
            self.message.clone(),
            region.map(|region| format!("the bucket is in {region}")),
            self.request_id
                .as_ref()
                .map(|id| format!("request id {id}")),
        ];
        let details = Vec::from_iter(details.into_iter().flatten()).join(", ");
        write!(f, "{meaning} ({})", details.replace(char::is_control, " "))
    }
}

impl std::error::Error for Refusal {}

fn element<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = xml.split_once(&format!("<{name}>"))?;
    Some(rest.split_once('<')?.0)
}
