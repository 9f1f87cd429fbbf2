//! Settings that must never be shown.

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

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // serde's own message would quote the value.
        let text = String::deserialize(deserializer);
        text.map(Self).map_err(|_| de::Error::custom("this value must be text, in quotes"))
    }
}
