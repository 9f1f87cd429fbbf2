//! Makes certificates for servers on loopback.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

/// Returns as PEM an authority, and the certificate and key that it has issued for 127.0.0.1.
pub fn certificates() -> [String; 3] {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "test authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let issued =
        CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &authority).unwrap();
    [authority.pem(), issued.pem(), key.serialize_pem()]
}

/// Returns a server's TLS configuration, and its authority as PEM.
pub fn server() -> (Arc<ServerConfig>, String) {
    let [authority, certificate, key] = certificates();
    let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
    #[expect(deprecated, reason = "it is the provider that the binary has")]
    let tls = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let tls = Arc::new(
        tls.with_single_cert(chain, PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap())
            .unwrap(),
    );
    (tls, authority)
}
