//! Compressed and encrypted segments. The plugin's tests hold the format to a writer and a reader in Java.

#[cfg(all(feature = "cli", unix))]
mod command;
mod damage;
mod keys;
mod reads;
mod sharing;
mod tiering;

use std::sync::LazyLock;

use rcgen::{KeyPair, PKCS_RSA_SHA256};
use segue::storage::{Compression, EncryptionKey, StoreOptions};

use crate::support::KIB;

pub const CHUNK: u64 = 16 * KIB;

/// Two pairs, each a private and a public key in PEM form.
pub static PAIRS: LazyLock<[(String, String); 2]> = LazyLock::new(|| {
    [(); 2].map(|()| {
        let pair = KeyPair::generate_for(&PKCS_RSA_SHA256).unwrap();
        (pair.serialize_pem(), pair.public_key_pem())
    })
});

fn private(id: &str, pair: usize) -> EncryptionKey {
    EncryptionKey::from_pem(id, &PAIRS[pair].0).unwrap()
}

/// Has the key `a`, and changes no upload.
pub fn reader() -> StoreOptions {
    StoreOptions::default().key(private("a", 0))
}

pub fn compressed() -> StoreOptions {
    reader().chunk_size(CHUNK).compression(Compression::Zstd)
}

pub fn encrypted() -> StoreOptions {
    reader().chunk_size(CHUNK).encrypt_with("a")
}

pub fn both() -> StoreOptions {
    compressed().encrypt_with("a")
}
