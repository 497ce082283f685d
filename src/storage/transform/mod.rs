//! Compression and encryption, in the format of Aiven's Kafka plugin.
//!
//! A log is cut into chunks of one size. Each is compressed, then encrypted, and the results are joined.
//! Above this module a segment is its original bytes and positions.

#[cfg_attr(not(feature = "encryption"), path = "no_cipher.rs")]
mod cipher;
mod compress;
mod cores;
mod decode;
mod encode;
mod keys;
mod table;

use std::sync::Arc;

use self::cores::Cores;
pub(super) use self::decode::{Decoder, Stored};
pub(super) use self::encode::Encoder;
pub use self::keys::EncryptionKey;
pub(super) use self::keys::{Keyring, Wrapped};
pub(super) use self::table::{ChunkIndex, Table};
use crate::{Error, Result, limits};

/// Small enough for a seek to be quick, and large enough to compress well.
const DEFAULT_CHUNK: u64 = 1 << 20;

/// No larger chunk is written, whatever the setting. It would compress no better, and each upload and each read
/// holds several. Aiven recommends this size for its plugin.
const LARGEST_CHUNK: u64 = 4 << 20;

/// An encrypted chunk or index has a nonce and a tag beside its bytes.
const SEAL_BYTES: u64 = 12 + 16;

/// Which segments are compressed as they are uploaded.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// None.
    #[default]
    Off,
    /// All, with Zstandard.
    Zstd,
    /// Those whose first batch is not already compressed.
    Auto,
}

/// The transform settings of a [`StoreOptions`](super::StoreOptions).
#[derive(Debug, Clone, Default)]
pub(super) struct Options {
    pub(super) compression: Compression,
    pub(super) chunk_size: Option<u64>,
    pub(super) keys: Vec<EncryptionKey>,
    pub(super) encrypt_with: Option<String>,
    pub(super) clear_text: bool,
}

/// Those options, checked.
#[derive(Debug)]
pub(super) struct Transforms {
    compression: Compression,
    chunk_size: u64,
    keyring: Keyring,
    cores: Cores,
    encrypt_with: Option<EncryptionKey>,
    clear_text: bool,
}

impl Transforms {
    pub(super) fn new(options: &Options) -> Result<Self> {
        let chunk_size = options.chunk_size.unwrap_or(DEFAULT_CHUNK);
        let keyring = Keyring::new(&options.keys)?;
        let encrypt_with = options.encrypt_with.as_ref().map(|id| {
            let key = keyring.get(id).cloned();
            key.ok_or_else(|| {
                Error::invalid(format!(
                    "cannot encrypt with the key {id:?}, which was not given"
                ))
            })
        });
        let transforms = Self {
            compression: options.compression,
            chunk_size: chunk_size.min(LARGEST_CHUNK),
            encrypt_with: encrypt_with.transpose()?,
            clear_text: options.clear_text,
            keyring,
            cores: Cores::new(),
        };
        let least = (limits::SEGMENT_BYTES + 1) / limits::CHUNKS;
        let most = limits::CHUNK_BYTES;
        if transforms.changes_uploads() && !(least..=most).contains(&chunk_size) {
            return Err(Error::invalid(format!(
                "the chunk size must be from {least} to {most} bytes"
            )));
        }
        // Fails early on settings that would fail every upload.
        transforms.encoder(&[])?;
        if options.compression != Compression::Off {
            compress::compress(&[], false)?;
        }
        Ok(transforms)
    }

    pub(super) async fn decoder(&self, stored: &Arc<Stored>) -> Result<Decoder> {
        stored.decoder(&self.keyring, &self.cores).await
    }

    pub(super) fn encrypts(&self) -> bool {
        self.encrypt_with.is_some()
    }

    /// Whether it encrypts, if its settings say so either way.
    pub(super) fn encryption(&self) -> Option<bool> {
        (self.encrypts() || self.clear_text).then(|| self.encrypts())
    }

    pub(super) fn decrypts_its_own(&self) -> bool {
        self.encrypt_with.iter().all(EncryptionKey::is_private)
    }

    pub(super) fn changes_uploads(&self) -> bool {
        self.encrypts() || self.compression != Compression::Off
    }

    /// Whether [`encoder`](Self::encoder) depends on a segment's first bytes.
    pub(super) fn needs_head(&self) -> bool {
        self.compression == Compression::Auto
    }

    /// The encoder for a segment that begins with `head`, or `None` to store it unchanged. Each
    /// call makes a new data key.
    pub(super) fn encoder(&self, head: &[u8]) -> Result<Option<Encoder>> {
        let compresses = match self.compression {
            Compression::Off => false,
            Compression::Zstd => true,
            Compression::Auto => !has_codec(head),
        };
        let sealing = self
            .encrypt_with
            .as_ref()
            .map(EncryptionKey::new_data_key)
            .transpose()?;
        Ok((compresses || sealing.is_some())
            .then(|| Encoder::new(self.chunk_size, compresses, sealing)))
    }

    /// As [`encoder`](Self::encoder), with one that only cuts chunks in place of none.
    pub(super) fn chunker(&self, head: &[u8]) -> Result<Encoder> {
        let plain = || Encoder::new(DEFAULT_CHUNK, false, None);
        Ok(self.encoder(head)?.unwrap_or_else(plain))
    }
}

/// Bytes of a segment that show whether its first batch is compressed.
pub(super) const HEAD_BYTES: u64 = 23;

/// Every version of Kafka's format has its magic at byte 16, and the codec in its attributes' low
/// bits.
fn has_codec(head: &[u8]) -> bool {
    let attributes = match head.get(16) {
        Some(0 | 1) => head.get(17),
        Some(2) => head.get(22),
        _ => None,
    };
    attributes.is_some_and(|attributes| attributes & 0b111 != 0)
}

/// Feeds `data` to each parser of a transformed segment.
#[cfg(any(test, fuzzing))]
pub(super) fn fuzz(data: &[u8]) {
    let count = data
        .first_chunk()
        .map_or(0, |count| u32::from_be_bytes(*count));
    if let Some(sizes) = table::unpack(data, u64::from(count).min(limits::CHUNKS)) {
        assert_eq!(
            table::unpack(&table::pack(&sizes), count.into()),
            Some(sizes)
        );
    }
    let _ = compress::decompress(data, 0..=1 << 16, &mut Vec::new());
    let _ = EncryptionKey::from_pem("id", data);
    has_codec(data);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn no_change_to_a_table_or_a_frame_panics(
            sizes in prop::collection::vec(prop_oneof![0..300_u32, 0..1_u32 << 30], 0..9),
            changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
        ) {
            let packed = table::pack(&sizes);
            prop_assert_eq!(table::unpack(&packed, sizes.len() as u64), Some(sizes));
            for mut data in compress::compress(&packed, false).into_iter().chain([packed]) {
                changes.iter().for_each(|(at, byte)| *at.get_mut(&mut data) = *byte);
                fuzz(&data);
            }
        }
    }
}
