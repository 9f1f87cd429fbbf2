//! Reads all documents of an index, a page at a time.

use anyhow::{Context, Result, ensure};
use reqwest::Method;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value as Json, json};

use crate::client::Client;
use crate::index::{TargetIndex, to_single_line};

const PAGE_DOCUMENTS: u32 = 500;
const SCROLL_PATH: &str = "/_search/scroll";

pub struct Scroll<'s> {
    client: &'s Client,
    index: &'s TargetIndex,
    /// The path and body of the next request.
    path: String,
    body: Json,
}

#[derive(Deserialize)]
pub struct Hit {
    #[serde(rename = "_id")]
    pub id: String,
    #[serde(rename = "_version")]
    pub version: u64,
    #[serde(rename = "_routing")]
    pub routing: Option<String>,
    #[serde(rename = "_source")]
    source: Option<Box<RawValue>>,
    /// The doc values that were asked for.
    #[serde(default)]
    pub fields: Json,
}

#[derive(Deserialize)]
struct Page {
    _scroll_id: String,
    timed_out: bool,
    _shards: Json,
    hits: Hits,
}

#[derive(Deserialize)]
struct Hits {
    hits: Vec<Hit>,
}

impl Hit {
    pub fn source(&self) -> Result<String> {
        self.source.as_deref().map(to_single_line).context("the index keeps no _source to read")
    }
}

impl<'s> Scroll<'s> {
    pub async fn open(
        client: &'s Client,
        index: &'s TargetIndex,
        doc_values: &[Json],
    ) -> Result<Self> {
        index.count(client).await?;
        let body = json!({
            "size": PAGE_DOCUMENTS, "sort": ["_doc"], "version": true, "docvalue_fields": doc_values
        });
        Ok(Self { client, index, path: format!("{}/_search?scroll=5m", index.path), body })
    }

    pub async fn next_page(&mut self) -> Result<Option<Vec<Hit>>> {
        let body = self.body.to_string();
        let page: Page = self.client.send(Method::POST, &self.path, Some(&body)).await?.read()?;
        ensure!(
            !page.timed_out && page._shards["successful"] == page._shards["total"],
            self.index.unavailable()
        );
        if page.hits.hits.is_empty() {
            let body = json!({ "scroll_id": page._scroll_id }).to_string();
            return self.client.send(Method::DELETE, SCROLL_PATH, Some(&body)).await.map(|_| None);
        }
        self.path = SCROLL_PATH.into();
        self.body = json!({ "scroll": "5m", "scroll_id": page._scroll_id });
        Ok(Some(page.hits.hits))
    }
}
