//! A connection's bytes, in the clear or under TLS. One port serves both.

use std::cell::RefCell;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::num::NonZeroUsize;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use socket2::SockRef;

/// The first byte of a TLS client, and of no HTTP request.
const HANDSHAKE: u8 = 0x16;

/// What rustls takes in one write.
const WRITE_BYTES: usize = 64 << 10;

/// A certificate for 127.0.0.1, from an authority whose key is gone once it is made.
pub(super) struct Identity {
    /// The authority's certificate, as PEM.
    pub authority: String,
    config: Arc<ServerConfig>,
}

impl Identity {
    pub(super) fn generate() -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        let mut authority = CertificateParams::default();
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority
            .distinguished_name
            .push(DnType::CommonName, "The S3 model");
        let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
        let key = KeyPair::generate()?;
        let own = CertificateParams::new(["127.0.0.1".to_owned()])?.signed_by(&key, &authority)?;
        let key = PrivatePkcs8KeyDer::from(key.serialize_der());
        let config = ServerConfig::builder_with_provider(Arc::new(default_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![own.der().clone()], key.into())?;
        Ok(Self {
            authority: authority.pem(),
            config: Arc::new(config),
        })
    }
}

pub(super) enum Wire<'a> {
    Clear(&'a TcpStream),
    Tls(Box<RefCell<StreamOwned<ServerConnection, &'a TcpStream>>>),
}

impl<'a> Wire<'a> {
    /// Waits for the client's first byte.
    pub(super) fn accept(socket: &'a TcpStream, identity: &Identity) -> io::Result<Self> {
        let mut first = [0];
        socket.peek(&mut first)?;
        if first != [HANDSHAKE] {
            return Ok(Self::Clear(socket));
        }
        let tls = ServerConnection::new(identity.config.clone()).map_err(io::Error::other)?;
        Ok(Self::Tls(Box::new(StreamOwned::new(tls, socket).into())))
    }

    /// Writes up to `most` bytes of `file`, from position `at`.
    pub(super) fn send_file(
        mut self: &Self,
        file: &File,
        at: u64,
        most: NonZeroUsize,
    ) -> io::Result<usize> {
        // `io::copy` would pass a file through a buffer on its way to a socket.
        if let Self::Clear(socket) = self {
            return SockRef::from(*socket).sendfile(file, at as usize, Some(most));
        }
        let mut buffer = [0; WRITE_BYTES];
        let length = file.read_at(&mut buffer[..most.get().min(WRITE_BYTES)], at)?;
        self.write(&buffer[..length])
    }
}

impl Read for &Wire<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Wire::Clear(socket) => { *socket }.read(buffer),
            Wire::Tls(tls) => tls.borrow_mut().read(buffer),
        }
    }
}

impl Write for &Wire<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Wire::Clear(socket) => { *socket }.write(bytes),
            Wire::Tls(tls) => {
                let mut tls = tls.borrow_mut();
                let written = tls.write(bytes)?;
                tls.flush().map(|()| written)
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
