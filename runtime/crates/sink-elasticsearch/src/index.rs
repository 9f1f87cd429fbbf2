//! A source table matched to its index.

use std::borrow::Cow;

use anyhow::{Error, Result, bail, ensure};
use cdc_sink_kit::fold::describe;
use cdc_sink_kit::options::Options;
use cdc_sink_kit::{RowRejected, TransientError};
use plugin_sdk::{Row, Shape, TableName, names};
use reqwest::Method;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value as Json, json};

use crate::client::Client;
use crate::definition::{Definition, path_of};
use crate::encode::{Encoder, Misfit};
use crate::{client, definition, mapping};

pub struct Index {
    /// As the pipeline calls it, which may be an alias.
    pub name: String,
    /// The start of its requests' paths.
    pub path: String,
    pub definition: Definition,
    pub shape: Shape,
    /// Each column's field, in the shape's order.
    pub fields: Vec<String>,
    pub encoders: Vec<Encoder>,
    /// Every field's mapping, by its path.
    pub mappings: Map<String, Json>,
    pub options: Options,
    /// Where the fields have the columns' names: the positions of those whose values need a look.
    checked: Option<Vec<usize>>,
}

pub fn name(template: &str, table: &TableName) -> Result<String> {
    let name = table.fill(template).to_lowercase();
    let valid = !name.contains(['\\', '/', '*', '?', '"', '<', '>', '|', ' ', ',', '#', ':'])
        && !name.starts_with(['-', '_', '+', '.'])
        && (1..=255).contains(&name.len());
    ensure!(
        valid,
        "{table} would land in {name:?}, which no index can be called; set `index`, or rename the table"
    );
    Ok(name)
}

impl Index {
    pub fn new(
        name: &str,
        definition: Definition,
        shape: &Shape,
        options: &Options,
    ) -> Result<Self> {
        let mappings = mapping::flatten(&definition.mappings);
        let mut fields = Vec::new();
        for column in &shape.columns {
            let spelt = options.spell(&column.name);
            let free = |field: &&str| {
                *field == spelt || *field == column.name || shape.exact(field).is_none()
            };
            let candidates: Vec<&str> = mappings.keys().map(String::as_str).filter(free).collect();
            let field = names::find(&spelt, candidates.iter().copied())?
                .map_or(spelt, |index| candidates[index].into());
            ensure!(
                !fields.contains(&field),
                "two columns of {} would be the field {field}; rename one",
                shape.name
            );
            fields.push(field);
        }
        let mut encoders = Vec::new();
        for (column, field) in shape.columns.iter().zip(&fields) {
            let mapping = mappings.get(field).unwrap_or(&Json::Null);
            let is_chosen =
                options.type_of(&shape.name, &column.name) == Some(mapping::type_of(mapping));
            encoders.push(Encoder::new(field, mapping, column, is_chosen));
        }
        let checked =
            (0..encoders.len()).filter(|position| !encoders[*position].takes_all(options));
        let checked = shape.column_names().eq(&fields).then(|| checked.collect());
        let (path, name, shape, options) =
            (path_of(name), name.into(), shape.clone(), options.clone());
        Ok(Self { name, path, definition, shape, fields, encoders, mappings, options, checked })
    }

    /// The row as a document, on top of a `stored` one. It fails with a [`Misfit`] where a field
    /// must be widened first.
    pub fn document(&self, row: &Row, stored: Option<&str>) -> Result<String> {
        let encode = |position: usize, value| {
            let encoded = self.encoders[position].encode(value, &self.options);
            encoded.map_err(|misfit| self.refusal(*misfit, row))
        };
        if let (Some(checked), None) = (&self.checked, stored) {
            let mut document = Cow::Borrowed(row);
            for position in checked {
                let name = &self.fields[*position];
                let Some(value) = row.exact(name) else { continue };
                if let Some(encoded) = encode(*position, value)? {
                    document.to_mut().set_exact(name, encoded);
                }
            }
            return Ok(document.to_json());
        }
        let mut document = stored.map(Row::parse).transpose()?.unwrap_or_default();
        for (position, (column, field)) in self.shape.columns.iter().zip(&self.fields).enumerate() {
            match row.exact(&column.name) {
                Some(value) => document
                    .set_exact(field, encode(position, value)?.unwrap_or_else(|| value.borrowed())),
                None if column.inferred && document.exact(field).is_some() => {
                    document.retain(|name| name != field)
                }
                None => {}
            }
        }
        Ok(document.to_json())
    }

    fn refusal(&self, misfit: Misfit, row: &Row) -> Error {
        if misfit.wider.is_some() {
            return misfit.into();
        }
        Error::new(RowRejected(format!(
            "{} cannot take {}: {misfit}. Give the field another mapping with the sink's `types`, \
             or mend the value in a plugin, and run again",
            self.name,
            describe(&self.shape, row)
        )))
    }

    /// The stored documents, in the order of `ids`.
    pub async fn read(&self, client: &Client, ids: Vec<&str>) -> Result<Vec<Option<String>>> {
        #[derive(Deserialize)]
        struct Documents {
            docs: Vec<Document>,
        }
        #[derive(Deserialize)]
        struct Document {
            found: Option<bool>,
            #[serde(rename = "_source")]
            source: Option<Box<RawValue>>,
            #[serde(default)]
            error: Json,
        }
        let body = json!({ "ids": ids }).to_string();
        let Documents { docs } = client
            .send(Method::POST, &format!("{}/_mget", self.path), Some(&body))
            .await?
            .read()?;
        ensure!(
            docs.len() == ids.len(),
            "the server answered for {} of {} documents",
            docs.len(),
            ids.len()
        );
        let source = |document: Document| match (document.found, document.source) {
            (None, _) => Err(TransientError(format!(
                "cannot read {}: {}",
                self.name,
                client::reason(&document.error)
            ))
            .into()),
            (Some(true), None) => {
                bail!("{} keeps no _source, which an update of part of a row needs", self.name)
            }
            (_, source) => Ok(source.as_deref().map(one_line)),
        };
        docs.into_iter().map(source).collect()
    }

    /// Lets queries see all that is written, and counts it. It fails unless every shard answers.
    pub async fn count(&self, client: &Client) -> Result<u64> {
        // Its total has the replicas too, which need not be there.
        let refreshed = client.call(Method::POST, &format!("{}/_refresh", self.path), None).await?;
        let counted = client.call(Method::GET, &format!("{}/_count", self.path), None).await?;
        let shards = &counted["_shards"];
        let is_whole =
            refreshed["_shards"]["failed"] == 0 && shards["successful"] == shards["total"];
        Ok(counted["count"].as_u64().filter(|_| is_whole).ok_or_else(|| self.unavailable())?)
    }

    pub async fn is_empty(&self, client: &Client) -> Result<bool> {
        Ok(self.count(client).await? == 0)
    }

    pub fn unavailable(&self) -> TransientError {
        definition::unavailable(&self.name)
    }
}

/// In valid JSON a line break can only be white space.
pub fn one_line(json: &RawValue) -> String {
    json.get().replace(['\n', '\r'], " ")
}
