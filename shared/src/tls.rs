//! TLS in which a peer is trusted for a digest, not for a chain of signatures.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use crate::digest::Digest;
use crate::identity::Fingerprint;

/// The only place that names the cryptography library.
#[allow(deprecated)] // ring has no post-quantum key exchange, but builds everywhere without cmake
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// reqwest needs a default provider before it builds a client.
pub fn install_provider() {
    let _ = provider().install_default();
}

/// What the peer must show. Whatever it shows, it must also prove that it holds the private key.
#[derive(Debug, Clone, Copy)]
pub enum Pin {
    /// A fleetd server.
    Key(Fingerprint),
    /// A whole certificate, which is what Proxmox displays.
    Certificate(Digest),
    /// An agent: its key is judged after the handshake.
    AnyKey,
}

/// Checks a TLS peer against a [`Pin`], in place of a CA.
#[derive(Debug)]
pub struct Verifier {
    pin: Pin,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub fn new(pin: Pin) -> Arc<Self> {
        Arc::new(Self { pin, algorithms: provider().signature_verification_algorithms })
    }

    fn check(&self, certificate: &CertificateDer<'_>) -> Result<(), Error> {
        match self.pin {
            Pin::AnyKey => Fingerprint::of_certificate(certificate).map(drop),
            Pin::Key(pinned) => match Fingerprint::of_certificate(certificate)? {
                shown if shown == pinned => Ok(()),
                shown => Err(Error::General(format!("the server's key is {shown}, not the pinned {pinned}"))),
            },
            Pin::Certificate(pinned) => match Digest::of(certificate) {
                shown if shown == pinned => Ok(()),
                shown => {
                    Err(Error::General(format!("the certificate's fingerprint is {shown}, not the pinned {pinned}")))
                }
            },
        }
    }
}

/// The proof of possession, which is the same in both directions.
macro_rules! verify_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls12_signature(message, certificate, signature, &self.algorithms)
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, certificate, signature, &self.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            match self.pin {
                Pin::Key(_) | Pin::Certificate(_) => self.algorithms.supported_schemes(),
                Pin::AnyKey => vec![SignatureScheme::ED25519],
            }
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(certificate).map(|()| ServerCertVerified::assertion())
    }

    verify_signatures!();
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(certificate).map(|()| ClientCertVerified::assertion())
    }

    verify_signatures!();
}
