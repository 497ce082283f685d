//! Named RSA keys, and the data keys that manifests hold under them.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use super::cipher::{Cipher, RsaKey};
use crate::{Error, Result};

/// An RSA key with a name. A private one encrypts and decrypts segments; a public one only encrypts.
///
/// It is cheap to clone, and `Debug` shows only its id.
#[derive(Clone)]
pub struct EncryptionKey {
    id: String,
    rsa: Arc<RsaKey>,
}

impl EncryptionKey {
    /// Reads a private or a public key in PEM form. Manifests name it by `id`, so that must stay the same.
    pub fn from_pem(id: &str, pem: impl AsRef<[u8]>) -> Result<Self> {
        if id.is_empty() || id.contains(':') {
            return Err(Error::invalid(format!(
                "{id:?} is not a valid key id: it must not be empty or have a colon"
            )));
        }
        let rsa = RsaKey::from_pem(pem.as_ref())
            .map_err(|error| error.context(format_args!("the key {id:?}")))?;
        Ok(Self {
            id: id.to_owned(),
            rsa: Arc::new(rsa),
        })
    }

    /// As [`from_pem`](Self::from_pem), from a file. It blocks.
    pub fn from_file(id: &str, path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        // An error would quote it.
        if path.to_string_lossy().contains("-----") {
            return Err(Error::invalid(
                "a key was given in place of its file's name",
            ));
        }
        let pem = std::fs::read(path).map_err(|error| Error::io("read the key", path, error))?;
        Self::from_pem(id, pem).map_err(|error| error.context(path.display()))
    }

    /// Its name.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// Whether it can decrypt too.
    pub fn is_private(&self) -> bool {
        self.rsa.is_private()
    }

    pub(super) fn new_data_key(&self) -> Result<(Cipher, Wrapped)> {
        let (cipher, wrapped) = self.rsa.new_cipher()?;
        let wrapped = Wrapped {
            data_key: format!("{}:{}", self.id, BASE64_STANDARD.encode(wrapped)),
            aad: BASE64_STANDARD.encode(cipher.aad()),
        };
        Ok((cipher, wrapped))
    }
}

impl fmt::Debug for EncryptionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "EncryptionKey({:?})", self.id)
    }
}

/// A manifest's `encryption`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(in crate::storage) struct Wrapped {
    data_key: String,
    aad: String,
}

/// By id.
#[derive(Debug, Clone)]
pub(in crate::storage) struct Keyring(Arc<BTreeMap<String, EncryptionKey>>);

impl Keyring {
    /// An id may be given twice, for the two halves of one pair.
    pub(super) fn new(keys: &[EncryptionKey]) -> Result<Self> {
        let mut by_id = BTreeMap::new();
        for key in keys {
            let held = by_id.entry(key.id.clone()).or_insert_with(|| key.clone());
            if !held.rsa.is_pair_of(&key.rsa) {
                return Err(Error::invalid(format!(
                    "two different keys have the id {:?}",
                    key.id
                )));
            }
            if key.is_private() {
                *held = key.clone();
            }
        }
        Ok(Self(Arc::new(by_id)))
    }

    pub(super) fn get(&self, id: &str) -> Option<&EncryptionKey> {
        self.0.get(id)
    }

    /// It takes a millisecond or more.
    pub(super) fn unwrap(&self, wrapped: &Wrapped) -> Result<Cipher> {
        let decode = |text| BASE64_STANDARD.decode(text).ok();
        let parts = wrapped.data_key.split_once(':');
        let parts = parts.and_then(|(id, key)| Some((id, decode(key)?, decode(&wrapped.aad)?)));
        let (id, data_key, aad) =
            parts.ok_or_else(|| Error::corrupt("its manifest's data key is malformed"))?;
        let problem = match self.get(id) {
            None => format!("the key {id:?} was not given"),
            Some(key) if !key.is_private() => {
                format!("only the public half of the key {id:?} was given")
            }
            Some(key) => match key.rsa.unwrap(&data_key, &aad) {
                Some(cipher) => return Ok(cipher),
                None => format!("the key that was given as {id:?} does not open it"),
            },
        };
        Err(Error::missing_key(problem))
    }
}
