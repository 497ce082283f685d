//! State in an object store: a put is a conditional write.

use async_trait::async_trait;
use bytes::Bytes;

use super::{StateStore, StateValue, changed};
use crate::Result;
use crate::limits::STATE_RECORD_BYTES;
use crate::storage::client::Client;

#[derive(Debug)]
pub(crate) struct ObjectsStore(Client);

impl ObjectsStore {
    pub(crate) fn new(client: Client) -> Self {
        Self(client)
    }
}

#[async_trait]
impl StateStore for ObjectsStore {
    async fn get(&self, key: &str) -> Result<Option<StateValue>> {
        let found = self.0.guarded(key, STATE_RECORD_BYTES)?.get().await?;
        Ok(found.map(|(bytes, version)| StateValue::new(bytes, version)))
    }

    async fn put(&self, key: &str, bytes: Bytes, expected: Option<&str>) -> Result<String> {
        let object = self.0.guarded(key, STATE_RECORD_BYTES)?;
        let version = object.swap(bytes, expected).await?;
        version.ok_or_else(|| changed(key))
    }

    async fn delete(&self, key: &str) -> Result<()> {
        let path = self.0.path(key)?;
        self.0.delete(&[path]).await
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let objects = self.0.list(folder, None).collect().await?;
        Ok(objects.into_iter().map(|object| object.key).collect())
    }
}
