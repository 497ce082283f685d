//! Sets up a client for Azure Blob Storage, from the settings that the Azure CLI and SDKs read.

use std::collections::HashMap;
use std::env;

use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};

use super::transport::Transport;
use super::{
    backend, cannot_build, checked_endpoint, http_client, no_retries, passed_on, without_slash,
};
use crate::storage::client::Backend;
use crate::storage::options::Settings;
use crate::{Error, Result};

pub(super) fn connect(container: &str, name: &str, mut settings: Settings) -> Result<Backend> {
    let transport = Transport {
        client: http_client::build(&mut settings, None)?,
        remedies: None,
        bucket: Some(container.to_owned()),
    };
    let (endpoint, connection) = (
        settings.take("endpoint"),
        settings.take("connection_string"),
    );
    let own: Vec<(AzureConfigKey, String)> = passed_on(settings, &["container"])?;
    // An account that is named here must not get the key of one that the environment names.
    let names_account = connection.is_some()
        || own
            .iter()
            .any(|(key, _)| *key == AzureConfigKey::AccountName);
    let variable = |name| env::var(name).ok().filter(|_| !names_account);
    let mut keys = Vec::new();
    keys.extend(
        variable("AZURE_STORAGE_ACCOUNT").map(|account| (AzureConfigKey::AccountName, account)),
    );
    keys.extend(variable("AZURE_STORAGE_KEY").map(|key| (AzureConfigKey::AccessKey, key)));
    if let Some(connection) = connection.or_else(|| variable("AZURE_STORAGE_CONNECTION_STRING")) {
        keys.extend(from_connection_string(&connection));
    }
    keys.extend(endpoint.map(|endpoint| (AzureConfigKey::Endpoint, endpoint)));

    // This comes after every other source but a managed identity.
    let logged_in =
        env::home_dir().is_some_and(|home| home.join(".azure/azureProfile.json").exists());
    let mut builder = MicrosoftAzureBuilder::from_env();
    if logged_in && env::var_os("AZURE_USE_AZURE_CLI").is_none() {
        builder = builder.with_use_azure_cli(true);
    }
    for (key, value) in keys.into_iter().chain(own) {
        builder = match key {
            AzureConfigKey::Endpoint => {
                builder.with_config(key, without_slash(&checked_endpoint(&value)?))
            }
            _ => builder.with_config(key, value),
        };
    }
    if builder
        .get_config_value(&AzureConfigKey::AccountName)
        .is_none()
    {
        return Err(Error::invalid(format!(
            "{name} needs a storage account: set AZURE_STORAGE_ACCOUNT, \
             AZURE_STORAGE_CONNECTION_STRING or the setting account_name"
        )));
    }
    let builder = builder
        .with_container_name(container)
        .with_http_connector(transport);
    let store = builder.with_retry(no_retries()).build();
    Ok(backend(
        store.map_err(|error| cannot_build(name, &error))?,
        name,
    ))
}

fn from_connection_string(text: &str) -> Vec<(AzureConfigKey, String)> {
    let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
    let mut fields: HashMap<_, _> = pairs
        .map(|(name, value)| (name.trim().to_ascii_lowercase(), value.trim().to_owned()))
        .collect();
    let mut take = |name: &str| fields.remove(name);
    let (account, protocol) = (take("accountname"), take("defaultendpointsprotocol"));
    let endpoint = take("blobendpoint").or_else(|| {
        let (protocol, suffix) = (
            protocol.as_deref().unwrap_or("https"),
            take("endpointsuffix")?,
        );
        Some(format!("{protocol}://{}.blob.{suffix}", account.as_ref()?))
    });
    // One with a shared access signature names its account only in its endpoint.
    let account = account.or_else(|| Some(endpoint.as_ref()?.split(['/', '.']).nth(2)?.to_owned()));
    let keys = [
        (AzureConfigKey::AccountName, account),
        (AzureConfigKey::Endpoint, endpoint),
        (AzureConfigKey::AccessKey, take("accountkey")),
        (AzureConfigKey::SasKey, take("sharedaccesssignature")),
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
