//! Detects whether the brokers use TLS, and checks that a password is not sent in the clear.

use std::collections::BTreeMap;
use std::env;
use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use cdc_core::Shutdown;
use cdc_core::config::check_cleartext_password;

use crate::Unavailable;
use crate::cluster::SHORT_WAIT;

pub const PROTOCOL: &str = "security.protocol";
/// An ApiVersions request, which every broker answers without a login. Its correlation id is
/// `cdc!`.
const API_VERSIONS: &[u8] = b"\0\0\0\x11\0\x12\0\0cdc!\0\x07cdc-run";
/// The first bytes of the alert with which a TLS listener rejects plain text.
const TLS_ALERT: [u8; 2] = [0x15, 0x03];
const DEFAULT_PORT: u16 = 9092;
const RETRY_DELAY: Duration = Duration::from_millis(200);

pub fn protocol(has_login: bool, has_tls: bool) -> &'static str {
    match (has_login, has_tls) {
        (false, false) => "plaintext",
        (false, true) => "ssl",
        (true, false) => "sasl_plaintext",
        (true, true) => "sasl_ssl",
    }
}

/// Refuses SASL PLAIN without TLS; SCRAM sends no password. A broker on this machine is no
/// exception, because the client logs in to whichever hosts that broker advertises.
pub fn check_password(
    (brokers, protocol): (&str, &str),
    properties: &BTreeMap<String, String>,
    is_allowed: bool,
) -> Result<()> {
    let is_plain =
        properties.get("sasl.mechanism").is_some_and(|name| name.eq_ignore_ascii_case("plain"));
    if !is_plain || !protocol.eq_ignore_ascii_case("sasl_plaintext") {
        return Ok(());
    }
    check_cleartext_password(
        &format!("{brokers} and the hosts that it advertises"),
        is_allowed,
        "Name a listener with TLS in `brokers`, or log in with SCRAM as `sasl`",
    )
}

/// The built-in OpenSSL looks for CA certificates in a folder that no system has, unless these
/// variables name another. `probe` makes librdkafka look in the usual system folders.
pub fn trust_system_authorities(properties: &mut BTreeMap<String, String>) {
    let is_named =
        ["ssl.ca.pem", "ssl.ca.location"].iter().any(|name| properties.contains_key(*name))
            || ["SSL_CERT_FILE", "SSL_CERT_DIR"].iter().any(|name| env::var_os(name).is_some());
    if !is_named {
        properties.insert("ssl.ca.location".into(), "probe".into());
    }
}

/// A listener speaks either TLS or plain text, and its first answer shows which.
pub fn detect_tls(brokers: &str, timeout: Duration, shutdown: &Shutdown) -> Result<bool> {
    let (began, count) = (Instant::now(), brokers.split(',').count() as u32);
    loop {
        let mut cause = String::new();
        for broker in brokers.split(',') {
            match answers_with_tls(broker, timeout / count, shutdown) {
                Ok(has_tls) => return Ok(has_tls),
                Err(error) => cause = format!("{broker}: {error}"),
            }
            shutdown.check()?;
        }
        if began.elapsed() >= timeout {
            bail!(Unavailable(format!(
                "cannot reach Kafka ({cause}); check that it runs, and `brokers`. If it is behind a \
                 proxy for TLS, set tls = true"
            )));
        }
        shutdown.sleep(RETRY_DELAY)?;
    }
}

fn answers_with_tls(broker: &str, timeout: Duration, shutdown: &Shutdown) -> io::Result<bool> {
    let has_port = broker.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
    let broker = if has_port { broker.into() } else { format!("{broker}:{DEFAULT_PORT}") };
    let mut stream = Err(io::ErrorKind::NotFound.into());
    for address in broker.to_socket_addrs()? {
        stream = stream.or_else(|_| TcpStream::connect_timeout(&address, timeout));
    }
    let (mut stream, mut length, mut id) = (stream?, [0; 4], [0; 4]);
    stream.write_all(API_VERSIONS)?;
    in_short_waits(timeout, shutdown, |wait| {
        stream.set_read_timeout(Some(wait)).and_then(|()| stream.peek(&mut length))
    })?;
    stream.set_read_timeout(Some(timeout))?;
    stream.read_exact(&mut length)?;
    if length.starts_with(&TLS_ALERT) {
        return Ok(true);
    }
    stream.read_exact(&mut id)?;
    match &id {
        b"cdc!" => Ok(false),
        _ => Err(io::Error::other("its answer is not a broker's")),
    }
}

/// Repeats a call that times out, until `timeout` has passed or a shutdown is requested.
fn in_short_waits<T>(
    timeout: Duration,
    shutdown: &Shutdown,
    mut call: impl FnMut(Duration) -> io::Result<T>,
) -> io::Result<T> {
    use io::ErrorKind::{Interrupted, TimedOut, WouldBlock};
    let began = Instant::now();
    loop {
        match call(timeout.min(SHORT_WAIT)) {
            Err(error)
                if matches!(error.kind(), Interrupted | TimedOut | WouldBlock)
                    && began.elapsed() < timeout
                    && !shutdown.is_requested() => {}
            outcome => return outcome,
        }
    }
}
