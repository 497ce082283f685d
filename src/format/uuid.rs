//! The ids of topics and segments, in Kafka's text form.

use std::cell::RefCell;
use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Error, Result};

/// Characters in an id: 128 bits at six a character.
const TEXT_LEN: usize = 22;

/// The namespace of ids derived from names. It is arbitrary, but such ids are part of stored keys,
/// so it can never change.
const NAMESPACE: ::uuid::Uuid = ::uuid::Uuid::from_u128(0x5e60_e0a1_7c3d_4b8e_9f52_d41b_6a07_c3e9);

/// A 128-bit id, written as Kafka writes it: 22 characters of URL-safe base64.
///
/// The default is the zero id, which Kafka uses for "none".
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uuid(u128);

/// The bits in which the ids of two copies of one segment may differ.
const SALT: u128 = u32::MAX as u128;

/// A copy's salt is up to this much above the last one's. Two writers at once then almost never
/// choose the same, and there is room for about 60 attempts.
const SALT_STEP: u32 = 1 << 27;

thread_local! {
    static SALTS: RefCell<SmallRng> = RefCell::new(rand::make_rng());
}

impl Uuid {
    /// An id for a new copy of the content whose digest this is. It sorts after the `earlier` ones.
    pub(crate) fn salted(self, earlier: impl Iterator<Item = Self>) -> Self {
        let copies = earlier.filter(|id| id.is_copy_of(self));
        let last = copies.map(|id| id.0 as u32).max().unwrap_or(0);
        let step = SALTS.with_borrow_mut(|salts| salts.random_range(1..=SALT_STEP));
        Self(self.0 & !SALT | u128::from(last.min(u32::MAX - SALT_STEP) + step))
    }

    /// Makes the ids of this thread's uploads repeatable, for a seeded simulation.
    #[doc(hidden)]
    pub fn seed_salts(seed: u64) {
        SALTS.set(SmallRng::seed_from_u64(seed));
    }

    /// Whether it was made [from a name](Self::from_name). Kafka's ids are random.
    pub(crate) fn is_digest(self) -> bool {
        ::uuid::Uuid::from_u128(self.0).get_version_num() == 5
    }

    /// Whether it is `digest`, [salted](Self::salted) or not.
    pub(crate) fn is_copy_of(self, digest: Self) -> bool {
        self.0 | SALT == digest.0 | SALT
    }

    /// A new random id. Its text never starts with `-`, which a command would take for an option.
    pub fn random() -> Self {
        loop {
            let id = Self(::uuid::Uuid::new_v4().as_u128());
            if !id.to_string().starts_with('-') {
                return id;
            }
        }
    }

    /// The id with these bits. Kafka's "most significant bits" are the upper 64.
    pub const fn from_u128(bits: u128) -> Self {
        Self(bits)
    }

    /// The bits of this id.
    pub const fn as_u128(&self) -> u128 {
        self.0
    }

    /// An id that depends on `name` alone (a version 5 UUID).
    pub fn from_name(name: &[u8]) -> Self {
        Self(::uuid::Uuid::new_v5(&NAMESPACE, name).as_u128())
    }
}

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&URL_SAFE_NO_PAD.encode(self.0.to_be_bytes()))
    }
}

impl fmt::Debug for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Uuid {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bytes = Some(text)
            .filter(|text| text.len() == TEXT_LEN)
            .and_then(|text| URL_SAFE_NO_PAD.decode(text).ok())
            .and_then(|bytes| <[u8; 16]>::try_from(bytes).ok());
        let bytes = bytes.ok_or_else(|| {
            let shown: String = text.chars().take(2 * TEXT_LEN).collect();
            Error::invalid(format!(
                "{shown:?} is not a Kafka id, which is {TEXT_LEN} characters of URL-safe base64"
            ))
        })?;
        Ok(Self(u128::from_be_bytes(bytes)))
    }
}

impl Serialize for Uuid {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Uuid {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ErrorKind;

    #[test]
    fn text_is_big_endian_url_safe_base64() {
        assert_eq!(Uuid::default().to_string(), "AAAAAAAAAAAAAAAAAAAAAA");
        assert_eq!(Uuid::from_u128(1).to_string(), "AAAAAAAAAAAAAAAAAAAAAQ");
        let text = "-QyJ_ZYaSA6dEv8UbXmzWA";
        assert_eq!(text.parse::<Uuid>().unwrap().to_string(), text);
    }

    #[test]
    fn other_spellings_are_refused() {
        for text in [
            "",
            "AAAAAAAAAAAAAAAAAAAAA",
            "AAAAAAAAAAAAAAAAAAAAAA==",
            "AAAAAAAAAAAAAAAAAAAAAB",
            "AAAAAAAAAA/AAAAAAAAAAA",
        ] {
            let error = text.parse::<Uuid>().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput, "{text}");
        }
    }

    #[test]
    fn random_ids_never_look_like_options() {
        assert!((0..1000).all(|_| !Uuid::random().to_string().starts_with('-')));
    }

    #[test]
    fn a_name_always_gives_the_same_id() {
        assert_eq!(
            Uuid::from_name(b"orders").to_string(),
            "nId0HnhRX-mwHYIzxwfmcQ"
        );
        assert_ne!(Uuid::from_name(b"orders"), Uuid::from_name(b"order"));
    }

    #[test]
    fn json_holds_the_text() {
        let id = Uuid::from_name(b"orders");
        let json = serde_json::to_string(&id).unwrap();
        assert_eq!(json, format!("\"{id}\""));
        assert_eq!(serde_json::from_str::<Uuid>(&json).unwrap(), id);
    }
}
