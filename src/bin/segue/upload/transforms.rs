//! The flags that compress and encrypt an upload.

use std::collections::BTreeSet;

use segue::storage::{Compression, EncryptionKey, StoreOptions};

use crate::failure::{Failure, Outcome};
use crate::values;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Compress {
    /// Store segments as they are
    Off,
    /// Compress every segment
    Zstd,
    /// Compress segments whose first batch is not already compressed
    Auto,
}

#[derive(clap::Args)]
pub struct TransformFlags {
    /// Which segments to compress
    #[arg(
        long,
        value_name = "WHICH",
        default_value = "off",
        ignore_case = true,
        help_heading = "Store"
    )]
    compression: Compress,

    /// The --key to encrypt with, if there are several; a single one is always used
    #[arg(long, value_name = "ID", help_heading = "Store")]
    encrypt_with: Option<String>,

    /// Add segments with no encryption, even to a topic that has been encrypted
    #[arg(long, conflicts_with = "encrypt_with", help_heading = "Store")]
    clear_text: bool,

    /// How much of a log is compressed or encrypted together [default: 1MiB]
    #[arg(long, value_name = "SIZE", value_parser = values::size, help_heading = "Store")]
    chunk_size: Option<u64>,
}

impl TransformFlags {
    /// Any key turns encryption on, so that a user who gives one gets clear text only by asking for it.
    pub fn apply(&self, options: StoreOptions, keys: &[EncryptionKey]) -> Outcome<StoreOptions> {
        let mut options = options.compression(match self.compression {
            Compress::Off => Compression::Off,
            Compress::Zstd => Compression::Zstd,
            Compress::Auto => Compression::Auto,
        });
        if let Some(bytes) = self.chunk_size {
            options = options.chunk_size(bytes);
        }
        let ids = BTreeSet::from_iter(keys.iter().map(EncryptionKey::id));
        match self.encrypt_with.as_deref() {
            _ if self.clear_text => Ok(options.clear_text(true)),
            None if ids.len() > 1 => Err(Failure::Usage(
                "there are several keys: choose one with --encrypt-with".to_owned(),
            )),
            id => Ok(id
                .or(ids.first().copied())
                .into_iter()
                .fold(options, StoreOptions::encrypt_with)),
        }
    }
}
