//! Requests, and which of their faults pass.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use elasticsearch::auth::Credentials;
use elasticsearch::cert::{Certificate, CertificateValidation};
use elasticsearch::http::Method;
use elasticsearch::http::headers::HeaderMap;
use elasticsearch::http::transport::{
    CloudId, SingleNodeConnectionPool, Transport, TransportBuilder,
};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;
use tracing::warn;
use url::Url;

use crate::config::Secret;
use crate::sink::Transient;

const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// Above the minute that the server itself waits for a shard.
const TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub struct Client {
    nodes: Vec<Node>,
    /// The one that is asked first.
    preferred: Cell<usize>,
    timeout: Duration,
}

#[derive(Clone)]
struct Node {
    transport: Transport,
    /// The URL with no credentials.
    address: String,
}

/// The keys that say where the cluster is, and who asks.
pub struct Login {
    pub urls: Vec<Secret>,
    pub cloud_id: Option<String>,
    pub user: Option<String>,
    pub password: Option<Secret>,
    pub api_key: Option<Secret>,
    pub authorities: Option<Vec<u8>>,
}

pub struct Answer {
    pub status: u16,
    body: Vec<u8>,
}

/// Whether a request's or an item's status says that the server is busy or away.
pub fn passes(status: u16) -> bool {
    matches!(status, 408 | 429 | 502 | 503 | 504)
}

impl Login {
    fn node(&self, mut url: Url) -> Result<Node> {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let user = self.user.clone().unwrap_or_else(|| decode(url.username()));
        let password = (self.password.as_ref())
            .map_or_else(|| decode(url.password().unwrap_or_default()), |own| own.reveal().into());
        url.set_password(None).and(url.set_username("")).ok().context("`url` has no host")?;
        url.set_query(None);
        ensure!(
            self.authorities.is_none() || url.scheme() == "https",
            "`ca_file` needs a URL with https://"
        );
        let address = url.to_string();
        let mut builder = TransportBuilder::new(SingleNodeConnectionPool::new(url));
        if let Some(key) = self.api_key.as_ref().map(|own| own.reveal().trim()) {
            ensure!(user.is_empty(), "give `api_key` or a user, and not both");
            ensure!(
                key.bytes().all(|own| own.is_ascii_graphic()),
                "`api_key` is the encoded key, or id:key"
            );
            builder = builder.auth(match key.split_once(':') {
                Some((id, key)) => Credentials::ApiKey(id.into(), key.into()),
                None => Credentials::EncodedApiKey(key.into()),
            });
        } else if !user.is_empty() {
            builder = builder.auth(Credentials::Basic(user, password));
        }
        if let Some(pem) = &self.authorities {
            let authorities = Certificate::from_pem(pem).context("`ca_file`")?;
            builder = builder.cert_validation(CertificateValidation::Full(authorities));
        }
        Ok(Node { transport: builder.build()?, address })
    }
}

impl Client {
    pub fn new(login: &Login, timeout: Option<Duration>) -> Result<Self> {
        ensure!(
            login.urls.is_empty() == login.cloud_id.is_some(),
            "give the sink one of `url` and `cloud_id`"
        );
        let urls = login.urls.iter().map(|url| url.url(&["http", "https"]));
        let cloud = login
            .cloud_id
            .iter()
            .map(|id| Ok(CloudId::parse(id.trim()).context("`cloud_id`")?.url));
        let nodes = urls.chain(cloud).map(|url| login.node(url?)).collect::<Result<_>>()?;
        Ok(Self { nodes, preferred: Cell::new(0), timeout: timeout.unwrap_or(TIMEOUT) })
    }

    /// That of the first node.
    pub fn address(&self) -> &str {
        &self.nodes[0].address
    }

    pub async fn greet(&self) -> Result<()> {
        let answer =
            self.send_within(GREETING_TIMEOUT.min(self.timeout), Method::Get, "/", None).await?;
        // A user who may only write indices is not allowed to ask.
        if answer.status != 403 && answer.read::<serde_json::Value>()?.get("version").is_none() {
            bail!("{} is not Elasticsearch or OpenSearch; check the sink's `url`", self.address());
        }
        Ok(())
    }

    pub async fn send(&self, method: Method, path: &str, body: Option<&str>) -> Result<Answer> {
        self.send_within(self.timeout, method, path, body).await
    }

    /// Tries each node once, for as long as the fault may be that node's.
    pub async fn send_within(
        &self,
        timeout: Duration,
        method: Method,
        path: &str,
        body: Option<&str>,
    ) -> Result<Answer> {
        // Other requests may move `preferred` meanwhile.
        let (mut others, mut node) = (self.nodes.len() - 1, self.preferred.get());
        loop {
            match self.nodes[node].send(timeout, method, path, body).await {
                Err(error) if error.is::<Transient>() && others > 0 => {
                    warn!("{error}; asking the next node")
                }
                outcome => return outcome,
            }
            (others, node) = (others - 1, (node + 1) % self.nodes.len());
            self.preferred.set(node);
        }
    }
}

impl Node {
    async fn send(
        &self,
        timeout: Duration,
        method: Method,
        path: &str,
        body: Option<&str>,
    ) -> Result<Answer> {
        let exchange = async {
            let response = self
                .transport
                .send(method, path, HeaderMap::new(), None::<&()>, body, Some(timeout))
                .await?;
            Ok::<_, elasticsearch::Error>(Answer {
                status: response.status_code().as_u16(),
                body: response.bytes().await?.into(),
            })
        };
        let address = &self.address;
        match exchange.await {
            Err(error) => {
                let cause = Error::from(error).root_cause().to_string();
                Err(Transient(format!(
                    "cannot reach {address} ({cause}); check that it runs, and the sink's `url`"
                ))
                .into())
            }
            Ok(answer) if passes(answer.status) => {
                Err(Transient(format!("{address} {}", answer.complaint())).into())
            }
            Ok(answer) if answer.status == 401 => {
                bail!(
                    "{address} refused the login; check the sink's `user` and `password`, or `api_key`"
                )
            }
            Ok(answer) => Ok(answer),
        }
    }
}

impl Answer {
    /// The body of a request that succeeded.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        if !(200..300).contains(&self.status) {
            bail!("the server {}", self.complaint());
        }
        serde_json::from_slice(&self.body)
            .context("the server's answer is not Elasticsearch's; check the sink's `url`")
    }

    fn complaint(&self) -> String {
        let body = String::from_utf8_lossy(&self.body);
        let error = serde_json::from_str::<serde_json::Value>(&body)
            .ok()
            .and_then(|json| Some(reason(json.get("error")?)));
        format!("answered {}: {:.500}", self.status, error.as_deref().unwrap_or(&body))
    }
}

/// The text of the server's `error` object, with its causes.
pub fn reason(error: &serde_json::Value) -> String {
    let Some((kind, text)) = error["type"].as_str().zip(error["reason"].as_str()) else {
        return error.to_string();
    };
    let cause =
        error.get("caused_by").map(|cause| format!(": {}", reason(cause))).unwrap_or_default();
    format!("{kind}: {text}{cause}")
}
