//! All of the cryptography: AES-256-GCM for a segment, and RSA-OAEP with SHA3-512 for its data key.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use rsa::pkcs1::{DecodeRsaPrivateKey, DecodeRsaPublicKey};
use rsa::pkcs8::{DecodePrivateKey, DecodePublicKey};
use rsa::traits::PublicKeyParts;
use rsa::{PrivateKey, PublicKey};
use sha3::Sha3_512;
use zeroize::Zeroizing;

use crate::{Error, ErrorKind, Result};

const KEY_BYTES: usize = 32;
const AAD_BYTES: usize = 32;

/// 2,048 bits.
const LEAST_MODULUS: usize = 256;

pub(super) struct RsaKey {
    public: PublicKey,
    private: Option<PrivateKey>,
}

impl RsaKey {
    /// The parsers' own messages are left out, since they can quote the key.
    pub(super) fn from_pem(text: &[u8]) -> Result<Self> {
        let mut blocks = pem::parse_many(text).unwrap_or_default();
        blocks.retain(|block| block.tag().ends_with(" KEY"));
        let block = blocks
            .into_iter()
            .max_by_key(|block| block.tag().ends_with("PRIVATE KEY"));
        let block = block.ok_or_else(|| Error::invalid("it has no key in PEM form"))?;
        if block.tag() == "ENCRYPTED PRIVATE KEY" || block.headers().get("Proc-Type").is_some() {
            return Err(Error::invalid(
                "it has a passphrase: remove that with `openssl pkey`",
            ));
        }
        let tag = block.tag().to_owned();
        let der = Zeroizing::new(block.into_contents());
        let private = |key: PrivateKey| Self {
            public: key.to_public_key(),
            private: Some(key),
        };
        let public = |public| Self {
            public,
            private: None,
        };
        let key = match tag.as_str() {
            "PRIVATE KEY" => PrivateKey::from_pkcs8_der(&der).ok().map(private),
            // Java programs put PKCS #8 under this label too.
            "RSA PRIVATE KEY" => (PrivateKey::from_pkcs1_der(&der).ok())
                .or_else(|| PrivateKey::from_pkcs8_der(&der).ok())
                .map(private),
            "PUBLIC KEY" => PublicKey::from_public_key_der(&der).ok().map(public),
            "RSA PUBLIC KEY" => PublicKey::from_pkcs1_der(&der).ok().map(public),
            _ => None,
        };
        key.ok_or_else(|| Error::invalid("it is no RSA key in PKCS #8, PKCS #1 or X.509 form"))
    }

    pub(super) fn is_private(&self) -> bool {
        self.private.is_some()
    }

    pub(super) fn is_pair_of(&self, other: &Self) -> bool {
        self.public == other.public
    }

    /// A new cipher, and its key wrapped under this one.
    pub(super) fn new_cipher(&self) -> Result<(Cipher, Vec<u8>)> {
        if self.public.size() < LEAST_MODULUS {
            return Err(Error::invalid(
                "a key must have at least 2,048 bits to encrypt with",
            ));
        }
        let key = Zeroizing::new(random::<KEY_BYTES>()?);
        let wrapped = self
            .public
            .oaep_encrypt::<Sha3_512>(&*key)
            .map_err(failed)?;
        let cipher = Cipher::new(&*key, &random::<AAD_BYTES>()?).ok_or_else(|| failed(()))?;
        Ok((cipher, wrapped))
    }

    /// `None` unless this is the private key that `wrapped` was wrapped for.
    pub(super) fn unwrap(&self, wrapped: &[u8], aad: &[u8]) -> Option<Cipher> {
        let key = self
            .private
            .as_ref()?
            .oaep_decrypt::<Sha3_512>(wrapped)
            .ok()?;
        Cipher::new(&Zeroizing::new(key), aad)
    }
}

/// One segment's cipher. Its output is a random nonce, the cipher text and a tag.
pub(super) struct Cipher {
    key: LessSafeKey,
    aad: Vec<u8>,
}

impl Cipher {
    fn new(key: &[u8], aad: &[u8]) -> Option<Self> {
        let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).ok()?);
        Some(Self {
            key,
            aad: aad.to_vec(),
        })
    }

    pub(super) fn aad(&self) -> &[u8] {
        &self.aad
    }

    /// Appends `bytes`, sealed, to `out`.
    pub(super) fn seal(&self, bytes: &[u8], out: &mut Vec<u8>) -> Result<()> {
        let nonce = random::<NONCE_LEN>()?;
        out.extend_from_slice(&nonce);
        let start = out.len();
        out.extend_from_slice(bytes);
        let nonce = Nonce::assume_unique_for_key(nonce);
        let aad = Aad::from(&self.aad);
        let tag = self
            .key
            .seal_in_place_separate_tag(nonce, aad, &mut out[start..]);
        out.extend_from_slice(tag.map_err(failed)?.as_ref());
        Ok(())
    }

    /// Decrypts in place. `None` if authentication fails.
    pub(super) fn open<'a>(&self, sealed: &'a mut [u8]) -> Option<&'a [u8]> {
        let (nonce, rest) = sealed.split_first_chunk_mut::<NONCE_LEN>()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        Some(
            self.key
                .open_in_place(nonce, Aad::from(&self.aad), rest)
                .ok()?,
        )
    }
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(failed)?;
    Ok(bytes)
}

fn failed<E>(_: E) -> Error {
    Error::new(
        ErrorKind::Internal,
        "the cryptographic library failed to encrypt",
    )
}
