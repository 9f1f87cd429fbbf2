//! Builds an HTTP client for each node from the sink's URLs, credentials and TLS settings.

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use cdc_core::config::{Secret, check_cleartext_password};
use percent_encoding::percent_decode_str;
use reqwest::Certificate;
use reqwest::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use url::Url;

pub struct ConnectionSettings {
    pub urls: Vec<Secret>,
    pub cloud_id: Option<String>,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub api_key: Option<Secret>,
    /// The certificates of `ca_file`.
    pub ca_certificates: Option<Vec<u8>>,
    pub allows_cleartext: bool,
}

#[derive(Clone)]
pub struct Node {
    pub http: reqwest::Client,
    /// The URL with no credentials.
    pub address: String,
}

impl ConnectionSettings {
    /// Returns at least one node.
    pub fn nodes(&self) -> Result<Vec<Node>> {
        ensure!(
            self.urls.is_empty() == self.cloud_id.is_some(),
            "give the sink one of `url` and `cloud_id`"
        );
        let urls = self.urls.iter().map(|url| url.url(&["http", "https"]));
        let cloud = self
            .cloud_id
            .iter()
            .map(|id| cloud_url(id).context("`cloud_id` is not as the deployment's page shows it"));
        urls.chain(cloud).map(|url| self.node(url?)).collect()
    }

    fn node(&self, mut url: Url) -> Result<Node> {
        let (authorization, has_tls) = (self.authorization(&url)?, url.scheme() == "https");
        url.set_password(None).and(url.set_username("")).ok().context("`url` has no host")?;
        url.set_query(None);
        url.set_fragment(None);
        ensure!(self.ca_certificates.is_none() || has_tls, "`ca_file` needs a URL with https://");

        let json = HeaderValue::from_static("application/json");
        let mut headers = HeaderMap::from_iter([(ACCEPT, json.clone()), (CONTENT_TYPE, json)]);
        if let Some(authorization) = authorization {
            if !has_tls {
                let host = url.host_str().unwrap_or_default();
                check_cleartext_password(host, self.allows_cleartext, "Begin `url` with https://")?;
            }
            let mut value = HeaderValue::try_from(authorization)?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        let mut builder = reqwest::Client::builder()
            .default_headers(headers)
            .user_agent(concat!("cdc-run/", env!("CARGO_PKG_VERSION")))
            .https_only(has_tls)
            .tls_built_in_native_certs(has_tls);
        if let Some(pem) = &self.ca_certificates {
            builder = builder.tls_built_in_root_certs(false);
            for certificate in Certificate::from_pem_bundle(pem).context("`ca_file`")? {
                builder = builder.add_root_certificate(certificate);
            }
        }
        let http = builder.build().context("cannot load the authorities; check `ca_file`")?;
        Ok(Node { http, address: url.to_string() })
    }

    fn authorization(&self, url: &Url) -> Result<Option<String>> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let user = self.user.clone().unwrap_or_else(|| decode(url.username()));
        if let Some(key) = self.api_key.as_ref().map(|key| key.reveal().trim()) {
            ensure!(user.is_empty(), "give `api_key` or a user, and not both");
            ensure!(
                key.bytes().all(|byte| byte.is_ascii_graphic()),
                "`api_key` is the encoded key, or id:key"
            );
            let encoded = if key.contains(':') { BASE64_STANDARD.encode(key) } else { key.into() };
            return Ok(Some(format!("ApiKey {encoded}")));
        }
        let password = match &self.password {
            Some(password) => password.reveal().into(),
            None => decode(url.password().unwrap_or_default()),
        };
        let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")));
        Ok((!user.is_empty()).then_some(basic))
    }
}

/// The id is `name:` and the base64 of `domain$cluster$kibana`.
fn cloud_url(id: &str) -> Option<Url> {
    let decoded = BASE64_STANDARD.decode(id.trim().rsplit_once(':')?.1).ok()?;
    let mut parts = str::from_utf8(&decoded).ok()?.split('$').map(str::trim);
    let (domain, cluster) = (parts.next()?, parts.next()?);
    format!("https://{cluster}.{domain}").parse().ok()
}
