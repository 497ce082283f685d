//! Compare-and-swap on a small object.
//!
//! When a reply is lost, the write is sent again, and the store refuses it because of the first. So a
//! refusal is checked by reading: no two writes have the same bytes, and finding ours means success.

use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use object_store::path::Path;
use object_store::{PutMode, UpdateVersion};

use super::Client;
use crate::{Error, ErrorKind, Result};

/// A placeholder for an ETag that the store omitted, since object_store requires one.
pub(in crate::storage) const NO_ETAG: &str = "\"none\"";

/// An ETag and, on a line of its own, the generation by which Google Cloud Storage compares instead.
pub(super) fn version_of(e_tag: Option<String>, generation: Option<String>) -> Option<String> {
    let e_tag = e_tag.filter(|e_tag| e_tag != NO_ETAG)?;
    Some(generation.map_or(e_tag.clone(), |generation| format!("{e_tag}\n{generation}")))
}

/// An object of at most `limit` bytes that is only written if it has an expected version.
pub(crate) struct Guarded<'a> {
    pub(super) client: &'a Client,
    pub(super) path: Path,
    pub(super) limit: u64,
}

impl Guarded<'_> {
    /// Its bytes and its version, if it exists.
    pub(crate) async fn get(&self) -> Result<Option<(Bytes, String)>> {
        let object = match self.client.get(&self.path, self.limit).await {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            object => object?,
        };
        let version = object.version.ok_or_else(|| {
            let message = "the store gives no ETags, so it cannot keep cursors; use another";
            Error::new(ErrorKind::Unsupported, message).context(self.client.name())
        });
        Ok(Some((object.bytes, version?)))
    }

    /// Writes `bytes`, which must be unique to this write, if the object has the version
    /// `expected`. Returns the new version, or `None` if it had another.
    pub(crate) async fn swap(
        &self,
        bytes: Bytes,
        expected: Option<&str>,
    ) -> Result<Option<String>> {
        let client = self.client;
        let path = &self.path;
        let mut unquoted = client.0.unquotes.load(Relaxed);
        for _ in 0..2 {
            let mode = expected.map_or(PutMode::Create, |version| condition(version, unquoted));
            match client.send_put(path, bytes.clone(), mode.into()).await {
                Ok(written) => {
                    if expected.is_some() {
                        client.0.unquotes.store(unquoted, Relaxed);
                    }
                    if let Some(version) = version_of(written.e_tag, written.version) {
                        return Ok(Some(version));
                    }
                }
                // S3 answers 404 to a condition on a missing key.
                Err(error) if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::NotFound) => {
                }
                Err(error) => return Err(error),
            }
            match self.get().await? {
                Some((found, version)) if found == bytes => return Ok(Some(version)),
                // The condition held. Ceph compares it with the ETag without its quotes.
                Some((_, version)) if Some(version.as_str()) == expected => unquoted = !unquoted,
                _ => return Ok(None),
            }
        }
        let message = "the store refuses a conditional write whose condition holds";
        Err(client.add_context(path, Error::new(ErrorKind::Unsupported, message)))
    }
}

fn condition(version: &str, unquoted: bool) -> PutMode {
    let (e_tag, generation) = version
        .split_once('\n')
        .map_or((version, None), |(e, g)| (e, Some(g)));
    let e_tag = if unquoted {
        e_tag.trim_matches('"')
    } else {
        e_tag
    };
    PutMode::Update(UpdateVersion {
        e_tag: Some(e_tag.to_owned()),
        version: generation.map(str::to_owned),
    })
}
