//! Requests, and which of their faults pass.

use std::time::Duration;

use anyhow::{Context, Error, Result, bail};
use elasticsearch::auth::Credentials;
use elasticsearch::http::Method;
use elasticsearch::http::headers::HeaderMap;
use elasticsearch::http::transport::{SingleNodeConnectionPool, Transport, TransportBuilder};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;

use crate::config::Secret;
use crate::sink::Transient;

const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// Above the minute that the server itself waits for a shard.
const TIMEOUT: Duration = Duration::from_secs(120);

pub struct Client {
    transport: Transport,
    /// The URL with no credentials.
    pub address: String,
}

pub struct Answer {
    pub status: u16,
    body: Vec<u8>,
}

/// Whether a request's or an item's status says that the server is busy or away.
pub fn passes(status: u16) -> bool {
    matches!(status, 408 | 429 | 502 | 503 | 504)
}

impl Client {
    pub fn new(url: &Secret, user: Option<String>, password: Option<&Secret>) -> Result<Self> {
        let mut url = url.url(&["http", "https"])?;
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let user = user.unwrap_or_else(|| decode(url.username()));
        let password = password
            .map_or_else(|| decode(url.password().unwrap_or_default()), |own| own.reveal().into());
        url.set_password(None).and(url.set_username("")).ok().context("`url` has no host")?;
        url.set_query(None);
        let address = url.to_string();
        let mut builder = TransportBuilder::new(SingleNodeConnectionPool::new(url));
        if !user.is_empty() {
            builder = builder.auth(Credentials::Basic(user, password));
        }
        Ok(Self { transport: builder.build()?, address })
    }

    pub async fn greet(&self) -> Result<()> {
        let answer = self.send_within(GREETING_TIMEOUT, Method::Get, "/", None).await?;
        // A user who may only write indices is not allowed to ask.
        if answer.status != 403 && answer.read::<serde_json::Value>()?.get("version").is_none() {
            bail!("{} is not Elasticsearch or OpenSearch; check the sink's `url`", self.address);
        }
        Ok(())
    }

    pub async fn send(&self, method: Method, path: &str, body: Option<&str>) -> Result<Answer> {
        self.send_within(TIMEOUT, method, path, body).await
    }

    pub async fn send_within(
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
                bail!("{address} refused the login; check the sink's `user` and `password`")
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
