//! Gives object_store the credentials that aws-config finds.
//!
//! aws-config's provider does not cache: each call may be a request to STS. So credentials are
//! kept, and renewed in the background minutes before they expire, one renewal at a time. While the
//! old ones are valid, a slow or failing provider does not affect reads.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::flight::Flights;
use crate::{Error, ErrorKind, Result};

/// How long before expiry a renewal starts, or half the lifetime if that is shorter.
const RENEW_AHEAD: Duration = Duration::from_secs(5 * 60);

/// Credentials with no expiry are read again this often, since a file of them can be rotated.
const REREAD: Duration = Duration::from_secs(5 * 60);

/// The least time between renewals, so that a provider that is down is not asked on every request.
const MIN_INTERVAL: Duration = Duration::from_secs(1);

/// A provider can run a process or make a chain of requests, but not for longer than this.
const PROVIDER_TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Credentials {
    provider: SharedCredentialsProvider,
    held: Arc<Mutex<Option<Held>>>,
    renewal: Flights<(), Held>,
    /// Whether the profile is from `aws login`, which then explains any failure.
    pub(super) is_login: bool,
}

#[derive(Clone)]
struct Held {
    credential: Arc<AwsCredential>,
    renew_at: Instant,
    expires_at: Option<Instant>,
}

impl Credentials {
    pub(super) fn new(provider: SharedCredentialsProvider) -> Self {
        Self {
            provider,
            held: Arc::default(),
            renewal: Flights::default(),
            is_login: false,
        }
    }

    /// Handles the store's report that the credentials with `token` have expired. Returns whether
    /// different ones are now available.
    pub(super) async fn replace(&self, token: Option<&str>) -> bool {
        let is_other = |held: &Held| held.credential.token.as_deref() != token;
        if self.held.lock().as_ref().is_some_and(is_other) {
            return true;
        }
        let held = self.held.clone();
        let keep = move |new: &Held| *held.lock() = Some(new.clone());
        let renewal = self
            .renewal
            .start_or_join((), load(self.provider.clone()), keep);
        renewal.flight().await.is_ok_and(|held| is_other(&held))
    }

    async fn get(&self) -> Result<Arc<AwsCredential>> {
        let now = Instant::now();
        let mut valid = None;
        if let Some(held) = &mut *self.held.lock()
            && held.expires_at.is_none_or(|expiry| now < expiry)
        {
            if now < held.renew_at {
                return Ok(held.credential.clone());
            }
            held.renew_at = now + MIN_INTERVAL;
            valid = Some(held.credential.clone());
        }
        let provider = self.provider.clone();
        let held = self.held.clone();
        let in_background = valid.is_some();
        let load = async move {
            load(provider).await.inspect_err(|error| {
                if in_background {
                    tracing::warn!(%error, "keeping the old credentials, which are still valid");
                }
            })
        };
        let renewal = self
            .renewal
            .start_or_join((), load, move |new| *held.lock() = Some(new.clone()));
        match valid {
            Some(credential) => Ok(credential),
            None => Ok(renewal.flight().await?.credential),
        }
    }
}

async fn load(provider: SharedCredentialsProvider) -> Result<Held> {
    let found = timeout(PROVIDER_TIMEOUT, provider.provide_credentials()).await;
    let found = found.unwrap_or(Err(CredentialsError::provider_timed_out(PROVIDER_TIMEOUT)));
    let found = found.map_err(explain)?;
    // These go into headers, where a control character would panic the signer.
    let in_headers = [Some(found.access_key_id()), found.session_token()];
    if !in_headers
        .iter()
        .flatten()
        .all(|text| text.bytes().all(|b| b.is_ascii_graphic()))
    {
        let message = "the AWS access key or session token has a space or a control character";
        return Err(Error::new(ErrorKind::PermissionDenied, message));
    }
    let now = Instant::now();
    let lifetime = found
        .expiry()
        .map(|at| at.duration_since(SystemTime::now()).unwrap_or_default());
    let fresh_for = lifetime.map_or(REREAD, |life| life - RENEW_AHEAD.min(life / 2));
    Ok(Held {
        credential: Arc::new(AwsCredential {
            key_id: found.access_key_id().to_owned(),
            secret_key: found.secret_access_key().to_owned(),
            token: found.session_token().map(str::to_owned),
        }),
        renew_at: now
            .checked_add(fresh_for.max(MIN_INTERVAL))
            .unwrap_or(now + REREAD),
        expires_at: lifetime.and_then(|life| now.checked_add(life.max(MIN_INTERVAL))),
    })
}

/// Says why there are no credentials. The cause's own text is left out: that of a parser can quote
/// the file or the process output that holds the secret.
fn explain(error: CredentialsError) -> Error {
    let (kind, problem) = match error {
        CredentialsError::CredentialsNotLoaded(_) => (
            ErrorKind::PermissionDenied,
            "none were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile or a role",
        ),
        CredentialsError::InvalidConfiguration(_) => (
            ErrorKind::PermissionDenied,
            "the AWS profile or role is set up wrongly",
        ),
        CredentialsError::ProviderTimedOut(_) => {
            (ErrorKind::Unavailable, "their provider timed out")
        }
        _ => (
            ErrorKind::Unavailable,
            "their provider failed; `aws sts get-caller-identity` may say why",
        ),
    };
    Error::new(kind, format!("cannot get AWS credentials: {problem}"))
}

#[async_trait]
impl CredentialProvider for Credentials {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let unsupported = || {
            let message = "a profile from `aws login` is not supported; use another whose credential_process is \
                           `aws configure export-credentials --profile NAME`";
            Error::new(ErrorKind::PermissionDenied, message)
        };
        self.get()
            .await
            .map_err(|error| object_store::Error::Generic {
                store: "S3",
                source: if self.is_login { unsupported() } else { error }.into(),
            })
    }
}

impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

    use aws_credential_types::credential_fn::provide_credentials_fn;
    use tokio::time::sleep;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[derive(Default)]
    struct Provider {
        calls: AtomicU32,
        down: AtomicBool,
    }

    fn hourly(token: &'static str) -> (Arc<Provider>, Credentials) {
        let provider = Arc::new(Provider::default());
        let shared = provider.clone();
        let provide = provide_credentials_fn(move || {
            let provider = shared.clone();
            async move {
                let call = provider.calls.fetch_add(1, SeqCst);
                sleep(Duration::from_millis(100)).await;
                if provider.down.load(SeqCst) {
                    return Err(CredentialsError::provider_error("hunter2 was refused"));
                }
                let id = format!("key{call}");
                let expiry = Some(SystemTime::now() + HOUR);
                let token = Some(token.to_owned());
                Ok(aws_credential_types::Credentials::new(
                    id, "hunter2", token, expiry, "test",
                ))
            }
        });
        (
            provider,
            Credentials::new(SharedCredentialsProvider::new(provide)),
        )
    }

    #[tokio::test(start_paused = true)]
    async fn many_requests_share_one_call_to_the_provider() {
        let (provider, credentials) = hourly("token");
        futures::future::try_join_all((0..50).map(|_| credentials.get()))
            .await
            .unwrap();
        sleep(HOUR / 2).await;
        credentials.get().await.unwrap();
        assert_eq!(provider.calls.load(SeqCst), 1);
        assert!(!format!("{credentials:?}").contains("hunter2"));
    }

    #[tokio::test(start_paused = true)]
    async fn renewal_comes_before_expiry_and_holds_up_no_request() {
        let (_, credentials) = hourly("token");
        credentials.get().await.unwrap();
        sleep(HOUR - RENEW_AHEAD / 2).await;
        let asked = Instant::now();
        assert_eq!(credentials.get().await.unwrap().key_id, "key0");
        assert_eq!(asked.elapsed(), Duration::ZERO);
        sleep(MIN_INTERVAL).await;
        assert_eq!(credentials.get().await.unwrap().key_id, "key1");
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_of_the_provider_is_felt_only_once_the_old_ones_expire() {
        let (provider, credentials) = hourly("token");
        credentials.get().await.unwrap();
        provider.down.store(true, SeqCst);
        sleep(HOUR - RENEW_AHEAD / 2).await;
        for _ in 0..100 {
            assert_eq!(credentials.get().await.unwrap().key_id, "key0");
            sleep(MIN_INTERVAL / 10).await;
        }
        assert_eq!(provider.calls.load(SeqCst), 11);
        sleep(RENEW_AHEAD).await;
        let error = credentials.get().await.unwrap_err();
        assert!(
            error.is_retryable() && !format!("{error:?}").contains("hunter2"),
            "{error}"
        );
        provider.down.store(false, SeqCst);
        credentials.get().await.unwrap();
    }

    #[tokio::test(start_paused = true)]
    async fn a_token_with_a_newline_is_an_error_that_does_not_quote_it() {
        let error = hourly("hunter2\n").1.get().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied);
        assert!(!error.to_string().contains("hunter2"));
    }
}
