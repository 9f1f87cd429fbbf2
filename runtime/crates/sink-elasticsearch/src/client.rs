//! Sends HTTP requests to the cluster, fails over between its nodes, and classifies errors.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail};
use cdc_core::RunContext;
use cdc_sink_kit::TransientError;
use reqwest::Method;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;
use tracing::warn;

use crate::connection::{ConnectionSettings, Node};

const PING_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the minute for which the server itself waits for a shard.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);

/// The remedy for a request that the user lacks the privileges for.
pub const GRANT_PRIVILEGES: &str = "Give the sink's user the privileges read, write and manage on \
    its indices and on cdc-run-*";

#[derive(Clone)]
pub struct Client {
    nodes: Vec<Node>,
    /// The index of the node that is tried first.
    preferred: Cell<usize>,
    pub timeout: Duration,
    pub run: RunContext,
}

pub struct Response {
    pub status: u16,
    body: Vec<u8>,
}

/// Whether the status or `reason` of a request or a bulk item says that the server is busy or
/// unavailable.
pub fn is_transient(status: u16, reason: &str) -> bool {
    // Before 7.7 a full disk gave 403.
    matches!(status, 408 | 429 | 502 | 503 | 504)
        || (status == 403 && reason.contains("read-only / allow delete"))
        || (status == 400 && reason.contains("being snapshotted"))
}

/// Whether an error's `reason` says that the user lacks a privilege.
pub fn is_access_denied(reason: &str) -> bool {
    reason.contains("security_exception")
}

impl Client {
    pub fn new(
        connection: &ConnectionSettings,
        timeout: Option<Duration>,
        run: &RunContext,
    ) -> Result<Self> {
        let (nodes, timeout) = (connection.nodes()?, timeout.unwrap_or(DEFAULT_TIMEOUT));
        Ok(Self { nodes, preferred: Cell::new(0), timeout, run: run.clone() })
    }

    /// The address of the first node.
    pub fn address(&self) -> &str {
        &self.nodes[0].address
    }

    /// Checks that the server is reachable, and is Elasticsearch or OpenSearch.
    pub async fn ping(&self) -> Result<()> {
        let response =
            self.send_with_timeout(PING_TIMEOUT.min(self.timeout), Method::GET, "/", None).await?;
        // A user who has privileges only on indices is not allowed to ask.
        let is_denied = response.status == 403 && is_access_denied(&response.error_summary());
        if !is_denied && response.read::<Json>()?.get("version").is_none() {
            bail!("{} is not Elasticsearch or OpenSearch; check the sink's `url`", self.address());
        }
        Ok(())
    }

    /// Sends a request that must succeed, and parses the response.
    pub async fn call(&self, method: Method, path: &str, body: Option<&Json>) -> Result<Json> {
        self.send(method, path, body.map(Json::to_string).as_deref()).await?.read()
    }

    pub async fn put(&self, path: &str, body: &Json) -> Result<()> {
        self.call(Method::PUT, path, Some(body)).await.map(drop)
    }

    pub async fn send(&self, method: Method, path: &str, body: Option<&str>) -> Result<Response> {
        self.send_with_timeout(self.timeout, method, path, body).await
    }

    /// Tries each node at most once, moving on after a transient error. The engine retries if all
    /// of them fail.
    pub async fn send_with_timeout(
        &self,
        timeout: Duration,
        method: Method,
        path: &str,
        body: Option<&str>,
    ) -> Result<Response> {
        // Concurrent requests may change `preferred`, so this one keeps its own position.
        let (mut untried, mut node) = (self.nodes.len() - 1, self.preferred.get());
        loop {
            match self.nodes[node].send(timeout, method.clone(), path, body).await {
                Err(error) if error.is::<TransientError>() && untried > 0 => {
                    warn!("{error}; asking the next node")
                }
                outcome => return outcome,
            }
            (untried, node) = (untried - 1, (node + 1) % self.nodes.len());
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
    ) -> Result<Response> {
        let address = &self.address;
        let exchange = async {
            let url = format!("{}{path}", address.trim_end_matches('/'));
            let mut request = self.http.request(method, url).timeout(timeout);
            if let Some(body) = body {
                request = request.body(body.to_owned());
            }
            let response = request.send().await?;
            let status = response.status().as_u16();
            reqwest::Result::Ok(Response { status, body: response.bytes().await?.into() })
        };
        match exchange.await {
            Err(error) => {
                let cause = Error::from(error).root_cause().to_string();
                let remedy = match cause.contains("UnknownIssuer") {
                    true => "set `ca_file` to the authority that signed its certificate",
                    false => "check that it runs, and the sink's `url`",
                };
                Err(TransientError(format!("cannot reach {address} ({cause}); {remedy}")).into())
            }
            Ok(response) if response.succeeded() => Ok(response),
            Ok(response) if is_transient(response.status, &response.error_summary()) => {
                Err(TransientError(format!("{address} {}", response.error_summary())).into())
            }
            Ok(response) if response.status == 401 => {
                bail!(
                    "{address} refused the login; check the sink's `user` and `password`, or `api_key`"
                )
            }
            Ok(response) => Ok(response),
        }
    }
}

impl Response {
    pub fn succeeded(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// Parses the body, or fails if the request did not succeed.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        if !self.succeeded() {
            match self.error_summary() {
                text if self.status == 403 && !text.contains("cluster_block_exception") => {
                    bail!("the server {text}. {GRANT_PRIVILEGES}")
                }
                text => bail!("the server {text}"),
            }
        }
        serde_json::from_slice(&self.body)
            .context("the server's answer is not Elasticsearch's; check the sink's `url`")
    }

    fn error_summary(&self) -> String {
        let body = String::from_utf8_lossy(&self.body);
        let error = serde_json::from_str::<Json>(&body)
            .ok()
            .and_then(|json| Some(reason(json.get("error")?)));
        format!("answered {}: {:.500}", self.status, error.as_deref().unwrap_or(&body))
    }
}

/// The text of the server's `error` object, with its causes.
pub fn reason(error: &Json) -> String {
    let Some((kind, text)) = error["type"].as_str().zip(error["reason"].as_str()) else {
        return error.to_string();
    };
    let cause =
        error.get("caused_by").map(|cause| format!(": {}", reason(cause))).unwrap_or_default();
    format!("{kind}: {text}{cause}")
}
