//! Sets up a client for Azure Blob Storage, from the settings that the Azure CLI and SDKs read.

use std::collections::HashMap;
use std::env;
use std::ffi::OsString;

use object_store::azure::AzureConfigKey::{
    AccessKey, AccountName, ClientSecret, Endpoint, FederatedTokenFile, SasKey, Token,
};
use object_store::azure::{AzureConfigKey, AzureCredential, MicrosoftAzureBuilder};

use super::tokens::Tokens;
use super::transport::Transport;
use super::{backend, cannot_build, checked_endpoint, no_retries, passed_on, without_slash};
use crate::storage::client::Backend;
use crate::storage::options::Settings;
use crate::{Error, Result};

type Pair = (AzureConfigKey, String);

pub(super) fn connect(container: &str, name: &str, mut settings: Settings) -> Result<Backend> {
    let transport = Transport::for_tokens(&mut settings)?;
    let endpoint = settings.take("endpoint");
    let connection = settings.take("connection_string");
    let mut own = connection
        .as_deref()
        .map(from_connection_string)
        .unwrap_or_default();
    own.extend(endpoint.map(|endpoint| (Endpoint, endpoint)));
    own.extend(passed_on(settings, &["container"])?);
    let mut keys = from_environment();
    // The environment's secrets must not go to another account, or overrule those that are given here.
    let account = |keys: &[Pair]| keys.iter().rfind(|(key, _)| *key == AccountName).cloned();
    let is_other = account(&own)
        .zip(account(&keys))
        .is_some_and(|(own, other)| own != other);
    let is_secret = |key: &AzureConfigKey| {
        matches!(
            key,
            AccessKey | SasKey | Token | ClientSecret | FederatedTokenFile
        )
    };
    if is_other {
        keys.retain(|(key, _)| !matches!(key, AccessKey | SasKey | Endpoint));
    }
    if own.iter().any(|(key, _)| is_secret(key)) {
        keys.retain(|(key, _)| !is_secret(key));
    }

    // The Azure CLI is tried after every other credential source except a managed identity.
    let mut builder = MicrosoftAzureBuilder::new().with_use_azure_cli(is_logged_in());
    for (key, value) in keys.into_iter().chain(own) {
        builder = match key {
            Endpoint => builder.with_config(key, without_slash(&checked_endpoint(&value)?)),
            _ => builder.with_config(key, value),
        };
    }
    // A shared access signature needs no account name, but object_store does.
    let given = |key| builder.get_config_value(&key);
    if let (None, Some(_), Some(endpoint)) = (given(AccountName), given(SasKey), given(Endpoint)) {
        builder = builder.with_account(account_in(&endpoint).unwrap_or_default());
    }
    if builder.get_config_value(&AccountName).is_none() {
        return Err(Error::invalid(format!(
            "{name} needs a storage account: set AZURE_STORAGE_ACCOUNT, \
             AZURE_STORAGE_CONNECTION_STRING or the setting account_name"
        )));
    }
    let builder = builder
        .with_container_name(container)
        .with_http_connector(transport.clone());
    let builder = builder.with_retry(no_retries());
    let own = builder.clone();
    let connect = move || Ok(own.clone().build()?.credentials().clone());
    let store = Tokens::new(connect, bearer).and_then(|tokens| {
        let builder = builder.with_http_connector(transport.for_store(tokens.clone()));
        builder.with_credentials(tokens).build()
    });
    Ok(backend(
        store.map_err(|error| cannot_build(name, &error))?,
        name,
    ))
}

fn bearer(credential: &AzureCredential) -> Option<&str> {
    match credential {
        AzureCredential::BearerToken(token) => Some(token),
        _ => None,
    }
}

/// The first label of the host, as in `https://account.blob.core.windows.net`.
fn account_in(endpoint: &str) -> Option<String> {
    endpoint.split(['/', '.']).nth(2).map(str::to_owned)
}

/// A later pair overrules an earlier one.
fn from_environment() -> Vec<Pair> {
    let named = |(name, value): (OsString, OsString)| {
        let name = name.into_string().ok()?;
        let key = match name.as_str() {
            "AZURE_STORAGE_ACCOUNT" => AccountName,
            "AZURE_STORAGE_KEY" => AccessKey,
            "IDENTITY_ENDPOINT" => AzureConfigKey::MsiEndpoint,
            _ => name
                .starts_with("AZURE_")
                .then(|| name.to_ascii_lowercase().parse().ok())??,
        };
        Some((key, value.into_string().ok()?.trim().to_owned()))
    };
    let connection = env::var("AZURE_STORAGE_CONNECTION_STRING").unwrap_or_default();
    let pairs = env::vars_os()
        .filter_map(named)
        .chain(from_connection_string(&connection));
    pairs.filter(|(_, value)| !value.is_empty()).collect()
}

/// `az logout` leaves the profile in place, with no subscription in it.
fn is_logged_in() -> bool {
    let profile =
        env::home_dir().map(|home| std::fs::read_to_string(home.join(".azure/azureProfile.json")));
    profile.is_some_and(|profile| profile.is_ok_and(|text| text.contains("\"tenantId\"")))
}

fn from_connection_string(text: &str) -> Vec<Pair> {
    let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
    let mut fields: HashMap<_, _> = pairs
        .map(|(name, value)| (name.trim().to_ascii_lowercase(), value.trim().to_owned()))
        .collect();
    let mut take = |name: &str| fields.remove(name);
    let account = take("accountname");
    let protocol = take("defaultendpointsprotocol");
    let endpoint = take("blobendpoint").or_else(|| {
        let protocol = protocol.as_deref().unwrap_or("https");
        let suffix = take("endpointsuffix")?;
        Some(format!("{protocol}://{}.blob.{suffix}", account.as_ref()?))
    });
    // A connection string with a shared access signature names its account only in its endpoint.
    let account = account.or_else(|| account_in(endpoint.as_ref()?));
    let keys = [
        (AccountName, account),
        (Endpoint, endpoint),
        (AccessKey, take("accountkey")),
        (SasKey, take("sharedaccesssignature")),
    ];
    keys.into_iter()
        .filter_map(|(key, value)| Some((key, value?)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_string_gives_its_account_endpoint_and_secret() {
        for (text, expected) in [
            (
                "DefaultEndpointsProtocol=https; accountname=a;AccountKey=k==;EndpointSuffix=example.invalid;\r\n",
                ["a", "https://a.blob.example.invalid", "k=="],
            ),
            (
                "BlobEndpoint=https://b.blob.example.invalid/;SharedAccessSignature=sv=1&sig=s",
                ["b", "https://b.blob.example.invalid/", "sv=1&sig=s"],
            ),
        ] {
            let values = from_connection_string(text)
                .into_iter()
                .map(|(_, value)| value);
            assert_eq!(Vec::from_iter(values), expected);
        }
    }
}
