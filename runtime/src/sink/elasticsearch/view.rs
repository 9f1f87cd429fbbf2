//! Reads an index for comparing.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use elasticsearch::http::Method;
use plugin_sdk::{Row, Value};
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::client::Client;
use super::id;
use super::index::Index;
use crate::sink::Transient;
use crate::sink::view::{Image, View, canonical_json};

const PAGE_DOCUMENTS: u32 = 500;
const SCROLL: &str = "/_search/scroll";

pub struct IndexView {
    pub client: Client,
    pub index: Index,
    pub writers: Vec<String>,
}

#[derive(Deserialize)]
struct Page {
    _scroll_id: String,
    timed_out: bool,
    _shards: Shards,
    hits: Hits,
}

#[derive(Deserialize)]
struct Shards {
    total: u64,
    successful: u64,
}

#[derive(Deserialize)]
struct Hits {
    hits: Vec<Hit>,
}

#[derive(Deserialize)]
struct Hit {
    _id: String,
    _source: Option<Box<RawValue>>,
}

impl IndexView {
    /// A field that is absent counts as null.
    fn image_of(&self, key: String, document: &str) -> Result<Image> {
        let (document, Index { shape, fields, .. }) = (Row::parse(document)?, &self.index);
        let mut row = Row::new();
        for (column, field) in shape.columns.iter().zip(fields).filter(|(own, _)| !own.volatile) {
            let json = canonical_json(document.exact(field).map_or("null", Value::json));
            row.set_exact(&column.name, Value::parse(&json)?.into_owned());
        }
        Ok(Image { key, row: row.to_json() })
    }
}

#[async_trait(?Send)]
impl View for IndexView {
    fn image(&self, row: &Row) -> Image {
        let key = id::of(&self.index.shape.key, row).unwrap_or_default();
        let image = self.index.document(row, None).and_then(|own| self.image_of(key.clone(), &own));
        image.unwrap_or_else(|_| Image { key, row: row.to_json() })
    }

    fn writers(&self) -> &[String] {
        &self.writers
    }

    async fn scan(
        &mut self,
        _scratch: &Path,
        take: &mut dyn FnMut(Image) -> Result<()>,
    ) -> Result<()> {
        let Self { client, index, .. } = &*self;
        index.refresh(client).await?;
        let mut path = format!("{}/_search?scroll=5m", index.path);
        let mut body = json!({ "size": PAGE_DOCUMENTS, "sort": ["_doc"] });
        loop {
            let page: Page =
                client.send(Method::Post, &path, Some(&body.to_string())).await?.read()?;
            ensure!(
                !page.timed_out && page._shards.successful == page._shards.total,
                Transient(format!("some shards of {} are away", index.name))
            );
            if page.hits.hits.is_empty() {
                let body = json!({ "scroll_id": page._scroll_id }).to_string();
                return client.send(Method::Delete, SCROLL, Some(&body)).await.map(drop);
            }
            for Hit { _id, _source } in page.hits.hits {
                let source = _source
                    .with_context(|| format!("{} keeps no _source to compare", index.name))?;
                take(self.image_of(_id, source.get())?)?;
            }
            (path, body) = (SCROLL.into(), json!({ "scroll": "5m", "scroll_id": page._scroll_id }));
        }
    }
}
