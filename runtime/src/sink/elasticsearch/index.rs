//! A source table matched to its index.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use elasticsearch::http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use plugin_sdk::names;
use plugin_sdk::{Column, Kind, Row, Shape, TableName, Type, Value};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value as Json, json};

use super::client::{self, Client};
use super::mapping;
use crate::RESYNC;
use crate::sink::fold::describe;
use crate::sink::options::Options;
use crate::sink::{Refused, Transient};

const BY_QUERY_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct Index {
    pub name: String,
    /// The start of its requests' paths.
    pub path: String,
    pub shape: Shape,
    /// Each column's field, in the shape's order.
    pub fields: Vec<String>,
    pub mappings: Map<String, Json>,
    pub options: Options,
    /// Whether a row is its own document.
    verbatim: bool,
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

pub fn path_of(name: &str) -> String {
    format!("/{}", utf8_percent_encode(name, NON_ALPHANUMERIC))
}

impl Index {
    /// As the index is now, if there is one. Also gives its `_meta`.
    pub async fn find(
        client: &Client,
        name: String,
        shape: &Shape,
        options: &Options,
    ) -> Result<Option<(Self, Json)>> {
        let path = path_of(&name);
        let answer = client.send(Method::Get, &format!("{path}/_mapping"), None).await?;
        if answer.status == 404 {
            return Ok(None);
        }
        let indices: Map<String, Json> = answer.read()?;
        let [only] = &indices.values().collect::<Vec<_>>()[..] else {
            bail!(
                "it stands for {} indices, and a document must stay in one; name that one",
                indices.len()
            );
        };
        let mut mappings = Map::new();
        collect_fields("", &only["mappings"], &mut mappings);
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
        let is_converted = |column: &Column| {
            column.kind == Type::Json || (column.kind == Type::Datetime && options.has_timezone())
        };
        let verbatim = shape.column_names().eq(&fields) && !shape.columns.iter().any(is_converted);
        let (shape, options) = (shape.clone(), options.clone());
        let index = Self { name, path, shape, fields, mappings, options, verbatim };
        Ok(Some((index, only["mappings"]["_meta"].clone())))
    }

    /// Stops where the index has been deleted, since a write would quietly create a new one.
    pub async fn require(&self, client: &Client) -> Result<()> {
        let status = client.send(Method::Head, &self.path, None).await?.status;
        ensure!(
            status != 404,
            "the index {} is gone, and with it the documents written so far; {RESYNC}",
            self.name
        );
        Ok(())
    }

    /// The row as a document, on top of a `stored` one.
    pub fn document(&self, row: &Row, stored: Option<&str>) -> Result<String> {
        if self.verbatim && stored.is_none() {
            return Ok(row.to_json());
        }
        let mut document = stored.map(Row::parse).transpose()?.unwrap_or_default();
        for (column, field) in self.shape.columns.iter().zip(&self.fields) {
            match row.exact(&column.name) {
                Some(value) => {
                    let converted = self.convert(column, value);
                    document.set_exact(
                        field,
                        converted
                            .with_context(|| {
                                format!("{} of {}", column.name, describe(&self.shape, row))
                            })
                            .map_err(Refused::mark)?,
                    );
                }
                None if column.inferred && document.exact(field).is_some() => {
                    document.retain(|name| name != field)
                }
                None => {}
            }
        }
        Ok(document.to_json())
    }

    fn convert<'v>(&self, column: &Column, value: &'v Value) -> Result<Value<'v>> {
        Ok(match (column.kind, value.kind()) {
            (Type::Json, Kind::String) if !column.inferred => {
                let json: Box<RawValue> =
                    serde_json::from_str(&value.text()).context("it is not JSON")?;
                Value::parse(&one_line(&json))?.into_owned()
            }
            (Type::Datetime, Kind::String) if self.options.has_timezone() => {
                self.options.instant(value.get()?)?.into()
            }
            _ => value.borrowed(),
        })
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
            .send(Method::Post, &format!("{}/_mget", self.path), Some(&body))
            .await?
            .read()?;
        ensure!(
            docs.len() == ids.len(),
            "the server answered for {} of {} documents",
            docs.len(),
            ids.len()
        );
        let source = |document: Document| match (document.found, document.source) {
            (None, _) => Err(Transient(format!(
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

    /// Deletes the documents that have the values of `scope`.
    pub async fn clear(&self, client: &Client, scope: &Row<'_>) -> Result<()> {
        let mut terms = Vec::new();
        for (name, value) in scope.iter() {
            let field = self
                .shape
                .column_names()
                .position(|own| own == name)
                .map(|index| &self.fields[index]);
            let exact =
                field.and_then(|field| mapping::exact_name(field, self.mappings.get(field)?));
            let exact = exact.with_context(|| {
                format!("a truncate needs {name} to be a keyword in {}; map it so", self.name)
            })?;
            terms.push(json!({ "term": { exact: value.text() } }));
        }
        self.by_query(client, "delete", &json!({ "query": { "bool": { "filter": terms } } })).await
    }

    /// `action` is `delete` or `update`.
    pub async fn by_query(&self, client: &Client, action: &str, body: &Json) -> Result<()> {
        self.refresh(client).await?;
        let (path, body) =
            (format!("{}/_{action}_by_query?conflicts=proceed", self.path), body.to_string());
        let done: Json =
            client.send_within(BY_QUERY_TIMEOUT, Method::Post, &path, Some(&body)).await?.read()?;
        let whole = done["timed_out"] == false
            && done["version_conflicts"] == 0
            && done["failures"] == json!([]);
        ensure!(
            whole,
            Transient(format!(
                "the {action} of {} was done only in part: {:.500}",
                self.name,
                done.to_string()
            ))
        );
        Ok(())
    }

    /// Queries see only what has been refreshed.
    pub async fn refresh(&self, client: &Client) -> Result<()> {
        let done: Json =
            client.send(Method::Post, &format!("{}/_refresh", self.path), None).await?.read()?;
        ensure!(
            done["_shards"]["failed"] == 0,
            Transient(format!("some shards of {} are away", self.name))
        );
        Ok(())
    }
}

/// The server turns a name with dots into nested objects; this gives both forms.
fn collect_fields(prefix: &str, object: &Json, fields: &mut Map<String, Json>) {
    for (name, field) in object["properties"].as_object().into_iter().flatten() {
        collect_fields(&format!("{prefix}{name}."), field, fields);
        fields.insert(format!("{prefix}{name}"), field.clone());
    }
}

/// In valid JSON a line break can only be white space.
fn one_line(json: &RawValue) -> String {
    json.get().replace(['\n', '\r'], " ")
}
