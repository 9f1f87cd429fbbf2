//! Holds passwords and URLs so that no message or log line can show them.

use std::net::IpAddr;

use anyhow::{Context, Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};
use url::Url;

/// A password, or a URL that may hold one. It has no `Debug` or `Display`.
#[derive(Clone, JsonSchema)]
pub struct Secret(String);

impl Secret {
    pub fn reveal(&self) -> &str {
        &self.0
    }

    /// Parses a URL, with messages that repeat no part of it.
    pub fn url(&self, schemes: &[&str]) -> Result<Url> {
        const ESCAPE: &str =
            "percent-encode a password in it, or give `password` as a key of its own";
        let url =
            Url::parse(self.0.trim()).with_context(|| format!("`url` is not a URL ({ESCAPE})"))?;
        let known = schemes.contains(&url.scheme()) && url.has_host();
        ensure!(known, "`url` must start with {}:// and a host", schemes.join(":// or "));
        // Part of the password would be taken for the host, and then be shown.
        let cut_short = url[url::Position::BeforePath..].contains('@');
        ensure!(!cut_short, "`url` has an @ after its host; {ESCAPE}");
        Ok(url)
    }
}

/// Refuses to send a password without TLS, unless `host` is this machine or the user has set
/// `allow_cleartext_password`. `remedy` says how to turn TLS on.
pub fn check_cleartext_password(host: &str, is_allowed: bool, remedy: &str) -> Result<()> {
    let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
    let is_local = host.eq_ignore_ascii_case("localhost")
        || address.is_ok_and(|address| address.to_canonical().is_loopback());
    ensure!(
        is_local || is_allowed,
        "the password would go to {host} unencrypted. {remedy}, or, if you trust that network, set \
         allow_cleartext_password = true"
    );
    Ok(())
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // serde's own message would quote the value.
        let text = String::deserialize(deserializer);
        text.map(Self).map_err(|_| de::Error::custom("this value must be text, in quotes"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_leaves_this_machine_unencrypted_only_where_that_is_allowed() {
        for host in ["localhost", "127.0.0.1", "[::1]"] {
            assert!(check_cleartext_password(host, false, "Use TLS").is_ok(), "{host}");
        }
        for host in ["db.example.com", "192.0.2.1", "localhost.example.com"] {
            assert!(check_cleartext_password(host, false, "Use TLS").is_err(), "{host}");
            assert!(check_cleartext_password(host, true, "Use TLS").is_ok(), "{host}");
        }
    }
}
