//! Values as records: one line of JSON with its own checksum.
//!
//! ```text
//! {"crc32c":"<8 hex digits>","version":1,"key":"<its key>","write":"<random id>","value":...}
//! ```
//!
//! The checksum covers every byte after its own comma. It and `version` keep their form in all
//! versions, so damage is never taken for a newer format, nor the reverse. `key` exposes a record
//! that was copied or moved. `write` makes each record unlike any other: a store's version may be a
//! hash of the bytes and still never recur, and a writer can recognise its own write. A `value` of
//! `null` is what the removal of a cursor leaves; a policy's record is deleted.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::StateStore;
use crate::format::Uuid;
use crate::{Error, ErrorKind, Result, limits};

/// The format version of every record except a cursor in a group.
const VERSION: u32 = 1;

/// The format version of a cursor whose position is in a group. A release that knows no groups must
/// refuse it.
const IN_GROUP: u32 = 2;

/// The length of what [`checksum`] writes.
const CHECKSUM_BYTES: usize = r#"{"crc32c":"00000000","#.len();

/// Attempts at a compare-and-swap. Each failure means that another writer succeeded, so this many
/// writers can race.
pub(super) const ATTEMPTS: usize = 64;

/// What a record can hold.
pub(super) trait Value: DeserializeOwned {
    /// What to do about a damaged one.
    const REMEDY: &'static str;
}

/// What can be written to a record.
pub(super) trait Written: Serialize {
    fn is_in_group(&self) -> bool {
        false
    }
}

impl Written for () {}

#[derive(Deserialize)]
struct VersionOnly {
    version: u32,
}

#[derive(Serialize, Deserialize)]
struct StateRecord<T> {
    version: u32,
    key: String,
    write: Uuid,
    value: T,
}

/// A store, read and written as values.
#[derive(Clone)]
pub(super) struct Records {
    pub(super) store: Arc<dyn StateStore>,
}

impl fmt::Debug for Records {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Records").finish_non_exhaustive()
    }
}

impl Records {
    pub(super) fn new(store: Arc<dyn StateStore>) -> Self {
        Self { store }
    }

    pub(super) async fn read<T: Value>(&self, key: &str) -> Result<Option<T>> {
        match self.store.get(key).await? {
            Some(found) => decode(key, &found.bytes),
            None => Ok(None),
        }
    }

    /// Replaces the version `expected`. Returns the new one, or `None` if another was there.
    pub(super) async fn swap(
        &self,
        key: &str,
        value: &impl Written,
        expected: Option<&str>,
    ) -> Result<Option<String>> {
        let bytes = encode(key, value)?;
        match self.store.put(key, bytes, expected).await {
            Ok(version) => Ok(Some(version)),
            Err(error) if error.kind() == ErrorKind::Conflict => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Passes `decide` the value at `key`, or the error from decoding it, and atomically writes
    /// what it returns, if anything. Returns what was written, with its version.
    pub(super) async fn update<T: Value, U: Written>(
        &self,
        key: &str,
        decide: impl Fn(Result<Option<T>>) -> Result<Option<U>>,
    ) -> Result<Option<(U, String)>> {
        for _ in 0..ATTEMPTS {
            let found = self.store.get(key).await?;
            let old = found.as_ref();
            let Some(new) = decide(old.map_or(Ok(None), |old| decode(key, &old.bytes)))? else {
                return Ok(None);
            };
            let expected = old.map(|old| old.version.as_str());
            if let Some(version) = self.swap(key, &new, expected).await? {
                return Ok(Some((new, version)));
            }
        }
        Err(contended(key))
    }
}

pub(super) fn contended(key: &str) -> Error {
    let message = format!("{key}: others wrote first {ATTEMPTS} times in a row; try again");
    Error::new(ErrorKind::Unavailable, message)
}

/// Whether there is a value, for callers that are about to replace it. A damaged one counts. One of
/// a newer format stays an error, since a newer release relies on it.
pub(super) fn is_present<T>(found: Result<Option<T>>) -> Result<bool> {
    match found {
        Ok(value) => Ok(value.is_some()),
        Err(error) if error.kind() == ErrorKind::Corrupt => Ok(true),
        Err(error) => Err(error),
    }
}

fn encode(key: &str, value: &impl Written) -> Result<Bytes> {
    let record = StateRecord {
        version: if value.is_in_group() {
            IN_GROUP
        } else {
            VERSION
        },
        key: key.to_owned(),
        write: Uuid::random(),
        value,
    };
    let mut json = serde_json::to_vec(&record).map_err(|error| {
        Error::new(ErrorKind::Internal, format!("cannot encode {key}")).with_source(error)
    })?;
    json.push(b'\n');
    // The checksum prefix includes the opening brace.
    let bytes = seal(&json[1..]);
    limits::check(key, bytes.len() as u64, limits::STATE_RECORD_BYTES)?;
    Ok(bytes)
}

pub(super) fn decode<T: Value>(key: &str, bytes: &[u8]) -> Result<Option<T>> {
    limits::check(key, bytes.len() as u64, limits::STATE_RECORD_BYTES)?;
    let damaged = |why: &str| Error::corrupt(format!("{key} is damaged ({why}); {}", T::REMEDY));
    let malformed = |error: serde_json::Error| damaged(&error.to_string());

    let parts = bytes.split_at_checked(CHECKSUM_BYTES);
    if parts.is_none_or(|(stored, covered)| stored != checksum(covered).as_bytes()) {
        return Err(damaged("its checksum does not match"));
    }
    let VersionOnly { version } = serde_json::from_slice(bytes).map_err(malformed)?;
    if ![VERSION, IN_GROUP].contains(&version) {
        let message = format!(
            "{key} has format version {version}, and this release reads only up to {IN_GROUP}; \
             upgrade segue"
        );
        return Err(Error::new(ErrorKind::Unsupported, message));
    }
    let record: StateRecord<Option<T>> = serde_json::from_slice(bytes).map_err(malformed)?;
    if record.key != key {
        return Err(damaged(&format!("it was written as {:?}", record.key)));
    }
    Ok(record.value)
}

/// Puts its checksum before the rest of a record.
pub(super) fn seal(covered: &[u8]) -> Bytes {
    [checksum(covered).as_bytes(), covered].concat().into()
}

fn checksum(covered: &[u8]) -> String {
    format!(r#"{{"crc32c":"{:08x}","#, crc_fast::crc32_iscsi(covered))
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Written for &str {}
    impl Written for i32 {}
    impl Written for String {}

    impl Value for String {
        const REMEDY: &'static str = "write it again";
    }

    fn refusal(bytes: &[u8]) -> ErrorKind {
        decode::<String>("key", bytes).unwrap_err().kind()
    }

    #[test]
    fn a_value_and_a_removal_round_trip() {
        let value = decode::<String>("key", &encode("key", &"text").unwrap());
        assert_eq!(value.unwrap().as_deref(), Some("text"));
        let removed = decode::<String>("key", &encode("key", &()).unwrap());
        assert_eq!(removed.unwrap(), None);
    }

    #[test]
    fn equal_values_make_different_records() {
        assert_ne!(encode("key", &1).unwrap(), encode("key", &1).unwrap());
    }

    #[test]
    fn every_flipped_bit_and_every_cut_is_corrupt() {
        let record = encode("key", &"text").unwrap();
        for at in 0..record.len() {
            assert_eq!(refusal(&record[..at]), ErrorKind::Corrupt, "cut at {at}");
            for bit in 0..8 {
                let mut flipped = record.to_vec();
                flipped[at] ^= 1 << bit;
                assert_eq!(
                    refusal(&flipped),
                    ErrorKind::Corrupt,
                    "byte {at}, bit {bit}"
                );
            }
        }
    }

    #[test]
    fn a_value_of_the_wrong_shape_is_corrupt() {
        assert_eq!(refusal(&encode("key", &7).unwrap()), ErrorKind::Corrupt);
    }

    #[test]
    fn a_record_too_large_to_read_is_not_written() {
        let error = encode("key", &"x".repeat(limits::STATE_RECORD_BYTES as usize)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LimitExceeded);
    }
}
