//! Takes the place of `cipher` without the `encryption` feature. No key can be read, so no cipher exists.

use crate::{Error, ErrorKind, Result};

pub(super) enum RsaKey {}

impl RsaKey {
    pub(super) fn from_pem(_: &[u8]) -> Result<Self> {
        Err(Error::new(
            ErrorKind::Unsupported,
            "keys need segue's `encryption` feature",
        ))
    }

    pub(super) fn is_private(&self) -> bool {
        match *self {}
    }

    pub(super) fn is_pair_of(&self, _: &Self) -> bool {
        match *self {}
    }

    pub(super) fn new_cipher(&self) -> Result<(Cipher, Vec<u8>)> {
        match *self {}
    }

    pub(super) fn unwrap(&self, _: &[u8], _: &[u8]) -> Option<Cipher> {
        match *self {}
    }
}

pub(super) enum Cipher {}

impl Cipher {
    pub(super) fn aad(&self) -> &[u8] {
        match *self {}
    }

    pub(super) fn seal(&self, _: &[u8], _: &mut Vec<u8>) -> Result<()> {
        match *self {}
    }

    pub(super) fn open<'a>(&self, _: &'a mut [u8]) -> Option<&'a [u8]> {
        match *self {}
    }
}
