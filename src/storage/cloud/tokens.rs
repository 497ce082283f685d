//! Keeps Google's and Azure's tokens usable.
//!
//! object_store renews a token minutes before it expires, and fails every request while that fails. It never
//! replaces one that the store has refused, and reads a key file only once.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http::header::AUTHORIZATION;
use http::request::Parts;
use object_store::CredentialProvider;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use super::transport::Remedies;
use crate::storage::client::refusal::Refusal;

/// How often the provider is asked whether it has a newer token.
const ASK_EVERY: Duration = Duration::from_secs(10);

/// How long a request that has an old token waits for the answer. It is below a request's own time-out.
const PATIENCE: Duration = Duration::from_secs(1);

/// A store that refuses every token causes one renewal in this time.
const RENEW_EVERY: Duration = Duration::from_secs(60);

type Provider<C> = Arc<dyn CredentialProvider<Credential = C>>;
type Connect<C> = Box<dyn Fn() -> object_store::Result<Provider<C>> + Send + Sync>;

/// The last token, and when the provider was last asked.
type Held<C> = (Arc<C>, Instant);

pub(super) struct Tokens<C> {
    /// Makes a provider that has nothing cached.
    connect: Connect<C>,
    bearer: fn(&C) -> Option<&str>,
    provider: Mutex<Provider<C>>,
    held: Arc<Mutex<Option<Held<C>>>>,
    renewed: tokio::sync::Mutex<Option<Instant>>,
}

impl<C: Send + Sync + 'static> Tokens<C> {
    pub(super) fn new(
        connect: impl Fn() -> object_store::Result<Provider<C>> + Send + Sync + 'static,
        bearer: fn(&C) -> Option<&str>,
    ) -> object_store::Result<Arc<Self>> {
        Ok(Arc::new(Self {
            provider: Mutex::new(connect()?),
            connect: Box::new(connect),
            bearer,
            held: Arc::default(),
            renewed: tokio::sync::Mutex::default(),
        }))
    }

    fn load(&self) -> impl Future<Output = object_store::Result<Arc<C>>> + use<C> {
        let provider = self.provider.lock().clone();
        let held = self.held.clone();
        async move {
            let token = provider.get_credential().await?;
            *held.lock() = Some((token.clone(), Instant::now()));
            Ok(token)
        }
    }

    fn has_other_than(&self, refused: &str) -> bool {
        let held = self.held.lock();
        let token = held.as_ref().and_then(|(token, _)| (self.bearer)(token));
        token.is_some_and(|token| token != refused)
    }
}

#[async_trait]
impl<C: Send + Sync + 'static> CredentialProvider for Tokens<C> {
    type Credential = C;

    async fn get_credential(&self) -> object_store::Result<Arc<C>> {
        let held = self.held.lock().as_mut().map(|(token, asked)| {
            let is_due = asked.elapsed() >= ASK_EVERY;
            *asked = if is_due { Instant::now() } else { *asked };
            (token.clone(), is_due)
        });
        match held {
            None => self.load().await,
            Some((old, false)) => Ok(old),
            Some((old, true)) => match timeout(PATIENCE, tokio::spawn(self.load())).await {
                Ok(Ok(Ok(new))) => Ok(new),
                _ => {
                    tracing::warn!("no new token could be had; keeping the old one");
                    Ok(old)
                }
            },
        }
    }
}

#[async_trait]
impl<C: Send + Sync + 'static> Remedies for Tokens<C> {
    async fn remedy(&self, request: &Parts, refusal: &Refusal) -> bool {
        let sent = request.headers.get(AUTHORIZATION);
        let sent = sent.and_then(|header| header.to_str().ok()?.strip_prefix("Bearer "));
        let Some(refused) = sent.filter(|_| refusal.status == 401) else {
            return false;
        };
        let mut renewed = self.renewed.lock().await;
        if !self.has_other_than(refused)
            && renewed.is_none_or(|last| last.elapsed() >= RENEW_EVERY)
            && let Ok(provider) = (self.connect)()
        {
            *self.provider.lock() = provider;
            // A renewal that fails leaves the next request to try again, and to say why.
            *self.held.lock() = None;
            *renewed = Some(Instant::now());
            return self.load().await.is_err() || self.has_other_than(refused);
        }
        self.has_other_than(refused)
    }
}

impl<C> fmt::Debug for Tokens<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokens").finish_non_exhaustive()
    }
}
