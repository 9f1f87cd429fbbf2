//! Whether a connection to MySQL is encrypted, and whose certificate it trusts.

use std::io;
use std::sync::Once;

use mysql_async::{Conn, DriverError, Error, IoError, Opts, OptsBuilder, SslOpts};
use rustls::RootCertStore;
use tracing::warn;
use url::Url;

use crate::address;

/// The driver forgives a certificate for another host only if the error's text has this word.
/// rustls no longer writes it, but it does quote the name that it was asked for.
const ANY_HOST: &str = "NotValidForName";

/// None for no TLS. With `authorities`, it is required and only those are trusted.
pub fn options(url: &Url, given: &Opts, authorities: Option<Vec<u8>>) -> Option<SslOpts> {
    let is_off = |parameter: &str| {
        url.query_pairs().any(|(name, value)| name == parameter && value == "false")
    };
    let tls = match (authorities, given.ssl_opts().cloned()) {
        (Some(pem), tls) => tls
            .unwrap_or_default()
            .with_root_certs(vec![pem.into()])
            .with_disable_built_in_roots(true),
        (None, Some(tls)) if tls.accept_invalid_certs() => {
            return Some(tls.with_danger_skip_domain_validation(true));
        }
        (None, Some(tls)) => tls.with_root_certs(system_authorities().map(Into::into).collect()),
        (None, None) if is_off("require_ssl") || given.socket().is_some() => return None,
        (None, None) => return Some(preferred()),
    };
    Some(match is_off("verify_identity") {
        true => tls
            .with_danger_skip_domain_validation(true)
            .with_danger_tls_hostname_override(Some(ANY_HOST)),
        false => tls,
    })
}

/// Where the user has asked for nothing. No required TLS has just these options.
fn preferred() -> SslOpts {
    SslOpts::default().with_danger_accept_invalid_certs(true)
}

/// As DER. The driver would refuse them all for one that it cannot read.
fn system_authorities() -> impl Iterator<Item = Vec<u8>> {
    let all = rustls_native_certs::load_native_certs().certs.into_iter();
    all.filter(|authority| RootCertStore::empty().add(authority.clone()).is_ok())
        .map(|authority| authority.to_vec())
}

/// Goes without TLS only where that was not required, and the server has none that fits.
pub async fn connect(options: &Opts) -> mysql_async::Result<Conn> {
    let error = match Conn::new(options.clone()).await {
        Err(error) if options.ssl_opts() == Some(&preferred()) => error,
        outcome => return outcome,
    };
    let has_no_tls = matches!(error, Error::Driver(DriverError::NoClientSslFlagFromServer));
    if !has_no_tls && handshake_fault(&error).is_none() {
        return Err(error);
    }
    let connection = Conn::new(OptsBuilder::from_opts(options.clone()).ssl_opts(None)).await?;
    if !has_no_tls {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| {
            warn!(
                "the link to MySQL at {} is not encrypted, as its TLS is too old: {error}. It needs \
                 TLS 1.2 and an X.509 v3 certificate; to do without, end the URL in ?require_ssl=false",
                address(options)
            )
        });
    }
    Ok(connection)
}

/// None unless TLS is the cause.
pub fn remedy(error: &Error) -> Option<&'static str> {
    if matches!(error, Error::Driver(DriverError::NoClientSslFlagFromServer)) {
        return Some(
            "it offers no TLS. Give it a certificate, or take out `ca_file` and require_ssl",
        );
    }
    Some(match handshake_fault(error)?.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => {
            "its certificate is not trusted. Give its authority as `ca_file`, and if it does not \
             name this host, add verify_identity=false to the URL"
        }
        _ => "it must speak TLS 1.2 or later",
    })
}

/// A server refuses the handshake with an alert or with other bytes, or it hangs up.
fn handshake_fault(error: &Error) -> Option<&io::Error> {
    let Error::Io(IoError::Io(error)) = error else { return None };
    let cause = error.get_ref()?;
    (cause.is::<rustls::Error>() || cause.to_string() == "tls handshake eof").then_some(error)
}
