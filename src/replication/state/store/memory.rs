//! State that lasts as long as the process.

use std::collections::BTreeMap;

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use super::{StateStore, StateValue, require_version};
use crate::Result;

#[derive(Debug, Default)]
pub(crate) struct MemoryStore(Mutex<BTreeMap<String, StateValue>>);

#[async_trait]
impl StateStore for MemoryStore {
    async fn get(&self, key: &str) -> Result<Option<StateValue>> {
        Ok(self.0.lock().get(key).cloned())
    }

    async fn put(&self, key: &str, bytes: Bytes, expected: Option<&str>) -> Result<String> {
        let value = StateValue::hashed(bytes);
        let mut values = self.0.lock();
        require_version(key, values.get(key), expected)?;
        values.insert(key.to_owned(), value.clone());
        Ok(value.version)
    }

    async fn delete(&self, key: &str) -> Result<()> {
        self.0.lock().remove(key);
        Ok(())
    }

    async fn list(&self, folder: &str) -> Result<Vec<String>> {
        let start = format!("{folder}/");
        let values = self.0.lock();
        let keys = values.keys().filter(|key| key.starts_with(&start));
        Ok(keys.cloned().collect())
    }
}
