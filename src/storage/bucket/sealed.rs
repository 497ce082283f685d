//! The envelope of the objects that segue adds to the layout: a line with a CRC-32C, then the JSON that
//! it covers.

use bytes::Bytes;
use object_store::path::Path;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::storage::client::Client;
use crate::{Error, ErrorKind, Result};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

/// Eight hexadecimal digits.
pub(super) fn checksum(bytes: &[u8]) -> String {
    format!("{:08x}", crc_fast::crc32_iscsi(bytes))
}

pub(super) fn seal(content: &impl Serialize) -> Result<Bytes> {
    let version = VERSION;
    let json = serde_json::to_string(&Versioned { version, content });
    let json = json.map_err(|error| Error::invalid("cannot write JSON").with_source(error))?;
    Ok(format!("{}\n{json}", checksum(json.as_bytes())).into())
}

pub(super) async fn read<T: DeserializeOwned>(
    client: &Client,
    path: &Path,
    limit: u64,
) -> Result<T> {
    read_twice(|| async { open(&client.get(path, limit).await?.bytes) }).await
}

/// Reads again what is corrupt, since the damage may be that of one response.
pub(super) async fn read_twice<T, F: Future<Output = Result<T>>>(
    read: impl Fn() -> F,
) -> Result<T> {
    match read().await {
        Err(error) if error.kind() == ErrorKind::Corrupt => {}
        outcome => return outcome,
    }
    read().await
}

pub(super) fn open<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let mut lines = bytes.splitn(2, |byte| *byte == b'\n');
    let stored = lines.next();
    let json = lines.next().unwrap_or_default();
    if stored != Some(checksum(json).as_bytes()) {
        return Err(Error::corrupt("it fails its checksum"));
    }
    // Content that passes its checksum but does not parse was written by a later version.
    match serde_json::from_slice::<Versioned<T>>(json) {
        Ok(found) if found.version == VERSION => Ok(found.content),
        _ => {
            let message = format!("it is not of version {VERSION}; upgrade segue to read it");
            Err(Error::new(ErrorKind::Unsupported, message))
        }
    }
}
