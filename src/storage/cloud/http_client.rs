//! The HTTP client under every cloud's store.
//!
//! object_store's own follows redirects, and would take a session token along to any host.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rand::seq::SliceRandom;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Certificate, Client, ClientBuilder, NoProxy, Proxy, redirect};

use super::take_flag;
use crate::storage::options::Settings;
use crate::{Error, Result};

/// It includes looking the name up and a proxy's CONNECT, which can each take seconds. A request gives up sooner at
/// first, and waits longer with each attempt.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(12);

/// That time is divided among a name's addresses of one family, and S3's names have up to eight. A
/// retry picks new ones at random.
const ADDRESSES: usize = 2;

/// S3 closes a connection after about 20 s idle, and each one that is kept holds its buffers.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);

/// Removes the settings that it uses from `settings`. Request time-outs are left to the client
/// module.
pub(super) fn build(settings: &mut Settings, default_bundle: Option<String>) -> Result<Client> {
    finish(builder(settings, default_bundle)?)
}

/// The same with no proxy, whatever the settings and the environment say.
#[cfg(any(feature = "azure", feature = "gcs"))]
pub(super) fn direct(mut settings: Settings) -> Result<Client> {
    finish(builder(&mut settings, None)?.no_proxy())
}

fn builder(settings: &mut Settings, default_bundle: Option<String>) -> Result<ClientBuilder> {
    let agent = settings.take("user_agent");
    let mut builder = Client::builder()
        .user_agent(
            agent
                .as_deref()
                .unwrap_or(concat!("segue/", env!("CARGO_PKG_VERSION"))),
        )
        .redirect(redirect::Policy::none())
        .http1_only()
        .no_gzip()
        .no_brotli()
        .no_zstd()
        .no_deflate()
        .connect_timeout(CONNECT_TIMEOUT)
        .pool_idle_timeout(IDLE_TIMEOUT)
        .dns_resolver(Arc::new(FewAddresses))
        .danger_accept_invalid_certs(
            take_flag(settings, "allow_invalid_certificates")?.unwrap_or(false),
        );
    match (settings.take("proxy_url"), settings.take("proxy_excludes")) {
        (Some(url), excludes) => {
            // It is not quoted, since it may hold a password.
            let proxy = Proxy::all(url)
                .map_err(|_| Error::invalid("the setting proxy_url is not a URL"))?;
            builder =
                builder.proxy(proxy.no_proxy(excludes.and_then(|e| NoProxy::from_string(&e))));
        }
        (None, Some(_)) => {
            return Err(Error::invalid("the setting proxy_excludes needs proxy_url"));
        }
        (None, None) => {}
    }
    let extra = settings.take("extra_certificates").unwrap_or_default();
    let extra = Certificate::from_pem_bundle(extra.as_bytes());
    let extra = extra.map_err(|_| Error::invalid("the setting extra_certificates is not PEM"))?;
    Ok(match settings.take("ca_bundle").or(default_bundle) {
        Some(path) => builder.tls_certs_only([read_bundle(path.as_ref())?, extra].concat()),
        None => builder.tls_certs_merge(extra),
    })
}

fn finish(builder: ClientBuilder) -> Result<Client> {
    let built = builder.build();
    built.map_err(|error| {
        Error::invalid("cannot set up an HTTP client").with_source(error.without_url())
    })
}

fn read_bundle(path: &std::path::Path) -> Result<Vec<Certificate>> {
    let pem = std::fs::read(path).map_err(|error| Error::io("read the CA bundle", path, error))?;
    let certificates = Certificate::from_pem_bundle(&pem)
        .ok()
        .filter(|all| !all.is_empty());
    certificates.ok_or_else(|| {
        Error::invalid(format!(
            "the CA bundle {} has no PEM certificate",
            path.display()
        ))
    })
}

/// Resolves a name to a few of its addresses at random, which also spreads connections over them all.
struct FewAddresses;

impl Resolve for FewAddresses {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            let all = tokio::net::lookup_host((name.as_str(), 0)).await?;
            Ok(Box::new(few(all.collect()).into_iter()) as Addrs)
        })
    }
}

/// The family that the system prefers stays first.
fn few(mut all: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let preferred = all.first().is_some_and(SocketAddr::is_ipv4);
    all.shuffle(&mut rand::rng());
    let family = |ipv4| {
        all.iter()
            .filter(move |address| address.is_ipv4() == ipv4)
            .take(ADDRESSES)
    };
    family(preferred)
        .chain(family(!preferred))
        .copied()
        .collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_of_eight_distant_addresses_gets_time_to_connect_and_all_are_used() {
        let all = Vec::from_iter((1..=8).map(|last| SocketAddr::from(([127, 0, 0, last], 0))));
        let mut used = BTreeSet::new();
        for _ in 0..200 {
            let tried = few(all.clone());
            assert!(CONNECT_TIMEOUT / tried.len() as u32 >= 3 * Duration::from_millis(210));
            used.extend(tried);
        }
        assert_eq!(used.len(), all.len());
    }
}
