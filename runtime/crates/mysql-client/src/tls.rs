//! Decides whether a connection to MySQL is encrypted, and which certificates it trusts.

use std::future::ready;
use std::io;
use std::sync::Once;

use mysql_async::{Conn, DriverError, Error, IoError, Opts, OptsBuilder, SslOpts};
use rustls::RootCertStore;
use tracing::{Instrument, warn, warn_span};
use url::Url;

use crate::address;

/// The driver accepts a certificate for another host only if the error's text has this word. rustls
/// no longer writes the word, but it quotes the host name that it was asked for, so this is that name.
const ANY_HOST: &str = "NotValidForName";

/// Adds the TLS settings to the options that the driver has parsed from `url`.
pub fn configure(url: &Url, parsed: &Opts, ca_pem: Option<Vec<u8>>) -> OptsBuilder {
    let tls = tls_options(url, parsed, ca_pem);
    let may_fall_back = tls == Some(opportunistic());
    // All copies of the options share this callback, so each source or sink warns only once.
    let warned = Once::new();
    OptsBuilder::from_opts(parsed.clone()).ssl_opts(tls).after_connect(move |connection| {
        if may_fall_back && connection.opts().ssl_opts().is_none() {
            warned.call_once(|| {
                warn!(
                    "the link to MySQL at {} is not encrypted, as its TLS is too old. It needs TLS 1.2 \
                     and an X.509 v3 certificate; to do without, end the URL in ?require_ssl=false",
                    address(connection.opts())
                )
            });
        }
        Box::pin(ready(Ok(())))
    })
}

/// Returns None for no TLS. With `ca_pem`, TLS is required and only those are trusted.
fn tls_options(url: &Url, parsed: &Opts, ca_pem: Option<Vec<u8>>) -> Option<SslOpts> {
    let is_off = |parameter: &str| {
        url.query_pairs().any(|(name, value)| name == parameter && value == "false")
    };
    let tls = match (ca_pem, parsed.ssl_opts().cloned()) {
        (Some(pem), tls) => tls
            .unwrap_or_default()
            .with_root_certs(vec![pem.into()])
            .with_disable_built_in_roots(true),
        (None, Some(tls)) if tls.accept_invalid_certs() => {
            return Some(tls.with_danger_skip_domain_validation(true));
        }
        (None, Some(tls)) => tls.with_root_certs(system_roots().map(Into::into).collect()),
        (None, None) if is_off("require_ssl") || parsed.socket().is_some() => return None,
        (None, None) => return Some(opportunistic()),
    };
    Some(match is_off("verify_identity") {
        true => tls
            .with_danger_skip_domain_validation(true)
            .with_danger_tls_hostname_override(Some(ANY_HOST)),
        false => tls,
    })
}

/// The options if the user has said nothing about TLS. Required TLS never has exactly these.
fn opportunistic() -> SslOpts {
    SslOpts::default().with_danger_accept_invalid_certs(true)
}

/// The system's root certificates as DER. Unreadable ones are left out, as the driver would refuse all.
fn system_roots() -> impl Iterator<Item = Vec<u8>> {
    let all = rustls_native_certs::load_native_certs().certs.into_iter();
    all.filter(|authority| RootCertStore::empty().add(authority.clone()).is_ok())
        .map(|authority| authority.to_vec())
}

/// Falls back to no TLS only if TLS is not required, and the server has none that works.
pub async fn connect(options: &Opts) -> mysql_async::Result<Conn> {
    let error = match Conn::new(options.clone()).await {
        Err(error) if options.ssl_opts() == Some(&opportunistic()) => error,
        result => return result,
    };
    let unencrypted = OptsBuilder::from_opts(options.clone()).ssl_opts(None);
    if matches!(error, Error::Driver(DriverError::NoClientSslFlagFromServer)) {
        // A server that offers no TLS at all gets no warning.
        Conn::new(unencrypted.after_connect(|_| Box::pin(ready(Ok(()))))).await
    } else if handshake_error(&error).is_some() {
        // The span puts the cause into the warning that `configure` has set up.
        Conn::new(unencrypted).instrument(warn_span!("tls", %error)).await
    } else {
        Err(error)
    }
}

/// Says what to do about an error, if TLS is its cause.
pub fn remedy(error: &Error) -> Option<&'static str> {
    if matches!(error, Error::Driver(DriverError::NoClientSslFlagFromServer)) {
        return Some(
            "it offers no TLS. Give it a certificate, or take out `ca_file` and require_ssl",
        );
    }
    Some(match handshake_error(error)?.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(rustls::Error::InvalidCertificate(_)) => {
            "its certificate is not trusted. Give its authority as `ca_file`, and if it does not \
             name this host, add verify_identity=false to the URL"
        }
        _ => "it must speak TLS 1.2 or later",
    })
}

/// Finds a failed handshake: the server sent an alert or other bytes, or closed the connection.
fn handshake_error(error: &Error) -> Option<&io::Error> {
    let Error::Io(IoError::Io(error)) = error else { return None };
    let cause = error.get_ref()?;
    (cause.is::<rustls::Error>() || cause.to_string() == "tls handshake eof").then_some(error)
}
