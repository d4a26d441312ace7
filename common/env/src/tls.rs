//! Reads a node's TLS certificate, and the certificate authority with which it verifies its peers.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use freshet_types::{Error, Result, bail, error};
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tonic::transport::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};

/// The certificate and key that a server presents on every port.
#[derive(Clone)]
pub struct ServerTls {
    pub config: Arc<ServerConfig>,
    /// The same identity, in the form that the gRPC server takes.
    pub rpc: ServerTlsConfig,
}

/// The root certificates to which a server's certificate must chain.
#[derive(Clone)]
pub struct CertificateAuthority {
    pub certificates: Vec<CertificateDer<'static>>,
    /// The same certificates, in the form that a gRPC client takes.
    pub rpc: ClientTlsConfig,
}

impl ServerTls {
    pub fn read(certificate: &Path, key: &Path) -> Result<Self> {
        let (certificate_pem, chain) = read_certificates(certificate)?;
        let key_pem = read(key)?;
        let key_der = PrivateKeyDer::from_pem_slice(&key_pem).map_err(|cause| {
            let key = key.display();
            error!(
                Invalid,
                "{key} holds no unencrypted private key in PEM: {cause}"
            )
        })?;
        let config = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect("the provider supports them")
            .with_no_client_auth();
        let config = config.with_single_cert(chain, key_der).map_err(|cause| {
            let (certificate, key) = (certificate.display(), key.display());
            error!(Invalid, "{certificate} cannot be used with {key}: {cause}")
        })?;
        Ok(Self {
            config: Arc::new(config),
            rpc: ServerTlsConfig::new().identity(Identity::from_pem(certificate_pem, key_pem)),
        })
    }
}

impl CertificateAuthority {
    pub fn read(path: &Path) -> Result<Self> {
        let (pem, certificates) = read_certificates(path)?;
        Ok(Self {
            certificates,
            rpc: ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
        })
    }
}

#[expect(deprecated, reason = "ring builds with no cmake")]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

fn read_certificates(path: &Path) -> Result<(Vec<u8>, Vec<CertificateDer<'static>>)> {
    let pem = read(path)?;
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&pem).collect();
    match certificates {
        Ok(certificates) if !certificates.is_empty() => Ok((pem, certificates)),
        _ => bail!(Invalid, "{} holds no certificate in PEM", path.display()),
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).map_err(|cause| Error::io(path.display(), cause))
}
