//! State in an object store: a version is an ETag, and a put is a conditional write.
//!
//! When a reply is lost, the client sends the write again, and the store refuses it because of the
//! first. So a refusal is checked by reading: no two writes have the same bytes, and finding ours
//! means that we succeeded.

use async_trait::async_trait;
use bytes::Bytes;
use object_store::{PutMode, UpdateVersion};

use super::{StateStore, StateValue, changed};
use crate::storage::client::Client;
use crate::{Error, ErrorKind, Result, limits};

#[derive(Debug)]
pub(crate) struct ObjectsStore(Client);

impl ObjectsStore {
    pub(crate) fn new(client: Client) -> Self {
        Self(client)
    }

    fn version(&self, e_tag: Option<String>) -> Result<String> {
        e_tag.ok_or_else(|| {
            let message = "the store gives no ETags, so it cannot keep cursors; use another";
            Error::new(ErrorKind::Unsupported, message).context(self.0.name())
        })
    }
}

#[async_trait]
impl StateStore for ObjectsStore {
    async fn get(&self, key: &str) -> Result<Option<StateValue>> {
        let path = self.0.path(key)?;
        let object = match self.0.get(&path, limits::STATE_RECORD_BYTES).await {
            Ok(object) => object,
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            Err(error) => return Err(error),
        };
        let version = self.version(object.e_tag)?;
        Ok(Some(StateValue::new(object.bytes, version)))
    }

    async fn put(&self, key: &str, bytes: Bytes, expected: Option<&str>) -> Result<String> {
        let path = self.0.path(key)?;
        let mode = expected.map_or(PutMode::Create, |e_tag| {
            PutMode::Update(UpdateVersion {
                e_tag: Some(e_tag.to_owned()),
                version: None,
            })
        });
        match self.0.put_if(&path, bytes.clone(), mode).await {
            Ok(written) => self.version(written.e_tag),
            // S3 answers 404 to a condition on a missing key.
            Err(error) if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::NotFound) => {
                let ours = self.get(key).await?.filter(|found| found.bytes == bytes);
                ours.map(|found| found.version).ok_or_else(|| changed(key))
            }
            Err(error) => Err(error),
        }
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
