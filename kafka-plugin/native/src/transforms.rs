//! The settings for compression, encryption and custom metadata. They have the names of Aiven's plugin.

use segue::Result;
use segue::storage::{Compression, CustomField, EncryptionKey, StoreOptions};

use crate::values::{flag, full, invalid, size};

const KEY_FILES: [&str; 2] = [".public.key.file", ".private.key.file"];

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Transforms {
    compresses: bool,
    heuristic: bool,
    chunk_size: Option<u64>,
    /// `None` if it is not set, which an encrypted topic refuses.
    encrypts: Option<bool>,
    active_key: Option<String>,
    /// Each with its setting's name, its id and its file.
    key_files: Vec<(String, String, String)>,
    /// The ids that are said to have files.
    listed_keys: Vec<String>,
    custom_fields: Vec<CustomField>,
}

impl Transforms {
    /// Returns false if the name is none of these.
    pub(crate) fn set(&mut self, name: &str, value: &str) -> Result<bool> {
        let items = || {
            value
                .split(',')
                .map(str::trim)
                .filter(|item| !item.is_empty())
        };
        match name {
            "compression.enabled" => self.compresses = flag(value)?,
            "compression.heuristic.enabled" => self.heuristic = flag(value)?,
            "chunk.size" => self.chunk_size = Some(size(value)?),
            "encryption.enabled" => self.encrypts = Some(flag(value)?),
            "encryption.key.pair.id" => self.active_key = Some(value.to_owned()),
            "encryption.key.pairs" => self.listed_keys = items().map(str::to_owned).collect(),
            "custom.metadata.fields.include" => {
                self.custom_fields = items().map(field).collect::<Result<_>>()?
            }
            _ => {
                let rest = name
                    .strip_prefix("encryption.key.pairs.")
                    .unwrap_or_default();
                let Some(id) = KEY_FILES.iter().find_map(|end| rest.strip_suffix(end)) else {
                    return Ok(false);
                };
                self.key_files
                    .push((name.to_owned(), id.to_owned(), value.to_owned()));
            }
        }
        Ok(true)
    }

    /// Reads the keys. They are used to decrypt even if encryption has been turned off.
    pub(crate) fn apply(&self, mut options: StoreOptions) -> Result<StoreOptions> {
        options = options.compression(match (self.compresses, self.heuristic) {
            (true, true) => Compression::Auto,
            (true, false) => Compression::Zstd,
            (false, false) => Compression::Off,
            (false, true) => {
                return Err(refusal(
                    "compression.heuristic.enabled",
                    "it needs compression.enabled=true",
                ));
            }
        });
        if let Some(bytes) = self.chunk_size {
            options = options.chunk_size(bytes);
        }
        for field in &self.custom_fields {
            options = options.custom_field(*field);
        }
        for (name, id, file) in &self.key_files {
            let key =
                EncryptionKey::from_file(id, file).map_err(|error| error.context(full(name)))?;
            if name.ends_with(".private.key.file") && !key.is_private() {
                return Err(refusal(name, "the file has only a public key"));
            }
            options = options.key(key);
        }
        // A broker reads what it writes, so a public key alone would tier what no consumer can have.
        let active = self
            .active_key
            .as_ref()
            .filter(|_| self.encrypts == Some(true));
        for id in self.listed_keys.iter().chain(active) {
            let name = format!("encryption.key.pairs.{id}.private.key.file");
            if self.key_files.iter().all(|(given, ..)| *given != name) {
                return Err(refusal(&name, "it must be set"));
            }
        }
        match active {
            Some(id) => Ok(options.encrypt_with(id)),
            None if self.encrypts == Some(true) => Err(refusal(
                "encryption.key.pair.id",
                "it must name the key to encrypt with",
            )),
            None => Ok(options.clear_text(self.encrypts == Some(false))),
        }
    }

    /// For the log: what is done to uploads.
    pub(crate) fn summary(&self) -> String {
        let compressed = if self.compresses {
            "compressed"
        } else {
            "not compressed"
        };
        match self
            .active_key
            .as_ref()
            .filter(|_| self.encrypts == Some(true))
        {
            Some(id) => format!("{compressed}, and encrypted under the key {id:?}"),
            None => format!("{compressed}, and not encrypted"),
        }
    }

    pub(crate) fn changes_uploads(&self) -> bool {
        self.compresses || self.encrypts == Some(true)
    }
}

fn refusal(name: &str, problem: &str) -> segue::Error {
    invalid(problem).context(full(name))
}

fn field(name: &str) -> Result<CustomField> {
    match name.to_ascii_uppercase().as_str() {
        "REMOTE_SIZE" => Ok(CustomField::RemoteSize),
        "OBJECT_PREFIX" => Ok(CustomField::ObjectPrefix),
        "OBJECT_KEY" => Ok(CustomField::ObjectKey),
        _ => Err(invalid(format!(
            "{name:?} is not REMOTE_SIZE, OBJECT_PREFIX or OBJECT_KEY"
        ))),
    }
}
