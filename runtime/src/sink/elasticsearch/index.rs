//! A source table matched to its index.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use elasticsearch::http::Method;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use plugin_sdk::names::{self, same_but_for_case};
use plugin_sdk::{Column, Kind, Row, Shape, TableName, Type, Value};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Map, Value as Json, json};
use tracing::info;

use super::client::{self, Client};
use super::mapping;
use crate::START_OVER;
use crate::sink::fold::describe;
use crate::sink::options::Options;
use crate::sink::{History, Transient};

const CLEAR_TIMEOUT: Duration = Duration::from_secs(3600);

pub struct Index {
    pub name: String,
    /// The start of its requests' paths.
    pub path: String,
    pub shape: Shape,
    /// Each column's field, in the shape's order.
    fields: Vec<String>,
    mappings: Map<String, Json>,
    options: Options,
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

impl Index {
    /// Creates the index, or adds the fields that it lacks. One that `was_filled` must exist.
    pub async fn prepare(
        client: &Client,
        name: String,
        shape: &Shape,
        options: &Options,
        history: &History,
        was_filled: bool,
    ) -> Result<Self> {
        let path = format!("/{}", utf8_percent_encode(&name, NON_ALPHANUMERIC));
        let (shape, options) = (shape.clone(), options.clone());
        let mut index = Self {
            name,
            path,
            shape,
            fields: Vec::new(),
            mappings: Map::new(),
            options,
            verbatim: false,
        };
        index
            .fit(client, history, was_filled)
            .await
            .with_context(|| format!("index {}", index.name))?;
        let is_converted = |column: &Column| match column.kind {
            Type::Json => true,
            Type::Datetime => index.options.has_timezone(),
            _ => false,
        };
        index.verbatim = index.shape.column_names().eq(&index.fields)
            && !index.shape.columns.iter().any(is_converted);
        Ok(index)
    }

    async fn fit(&mut self, client: &Client, history: &History, was_filled: bool) -> Result<()> {
        let mut existing = self.read_mappings(client).await?;
        if existing.is_none() {
            ensure!(
                !was_filled,
                "it is gone, and with it the documents written so far. Put it back, or {START_OVER}"
            );
            ensure!(
                self.shape.renamed_from.is_none(),
                "the source renamed a table to {}. Give its index the alias {}, and run again",
                self.shape.name,
                self.name
            );
            // With no fields yet, so that those of a user's index template are kept.
            let body = json!({ "mappings": { "_meta": { "cdc_run": { "key": self.shape.key } } } });
            client
                .send(Method::Put, &self.path, Some(&body.to_string()))
                .await?
                .read::<IgnoredAny>()?;
            info!("created the index {}", self.name);
            existing = self.read_mappings(client).await?;
        }
        let existing = existing.unwrap_or_default();
        self.check_key(&existing["_meta"]["cdc_run"]["key"])?;
        self.claim(client, &existing["_meta"], history).await?;
        collect_fields("", &existing, &mut self.mappings);

        // First, because the remedy for a missing field would not cure this.
        for column in self.shape.columns.iter().filter(|column| column.stale) {
            let Some(field) = self.find_field(column)? else { continue };
            ensure!(
                self.is_empty(client).await?,
                "after the source's DDL, the stored documents hold the wrong values in {field}; \
                 {START_OVER}"
            );
        }

        let mut added = Map::new();
        for column in &self.shape.columns {
            let (spelt, found) = (self.options.spell(&column.name), self.find_field(column)?);
            if found.is_none() && !column.untyped {
                self.check_new_field(client, column).await?;
                let chosen = self.options.type_of(&self.shape.name, &column.name);
                added.insert(
                    spelt.clone(),
                    mapping::field(column, self.shape.key.contains(&column.name), chosen),
                );
            }
            let field = found.unwrap_or(spelt);
            ensure!(
                !self.fields.contains(&field),
                "two columns of {} would be the field {field}; rename one",
                self.shape.name
            );
            self.fields.push(field);
        }
        if !added.is_empty() {
            self.put_mappings(client, &json!({ "properties": added })).await?;
            self.mappings.append(&mut added);
        }
        Ok(())
    }

    fn find_field(&self, column: &Column) -> Result<Option<String>> {
        let spelt = self.options.spell(&column.name);
        let free = |field: &&str| {
            *field == spelt || *field == column.name || self.shape.exact(field).is_none()
        };
        let candidates: Vec<&str> = self.mappings.keys().map(String::as_str).filter(free).collect();
        let found = names::find(&spelt, candidates.iter().copied())?;
        Ok(found.map(|index| candidates[index].to_owned()))
    }

    async fn read_mappings(&self, client: &Client) -> Result<Option<Json>> {
        let answer = client.send(Method::Get, &format!("{}/_mapping", self.path), None).await?;
        if answer.status == 404 {
            return Ok(None);
        }
        let indices: Map<String, Json> = answer.read()?;
        ensure!(
            indices.len() == 1,
            "it stands for {} indices, and a document must stay in one; name that one",
            indices.len()
        );
        Ok(indices.into_values().next().map(|index| index["mappings"].clone()))
    }

    fn check_key(&self, earlier: &Json) -> Result<()> {
        let Some(earlier) = earlier.as_array() else { return Ok(()) };
        let same = |(old, new): (&Json, &String)| {
            old.as_str().is_some_and(|old| same_but_for_case(old, new))
        };
        ensure!(
            earlier.len() == self.shape.key.len() && earlier.iter().zip(&self.shape.key).all(same),
            "its ids were made from {}, and the key of {} is now ({}); {START_OVER}",
            json!(earlier),
            self.shape.name,
            self.shape.key.join(", ")
        );
        Ok(())
    }

    /// Refuses a field that the stored documents should already have.
    async fn check_new_field(&self, client: &Client, column: &Column) -> Result<()> {
        let cause = match &column.renamed_from {
            Some(old) => format!("is the new name of {old}"),
            None if column.backfilled => {
                "was added with a default, which older rows got with no event".into()
            }
            None => return Ok(()),
        };
        ensure!(
            self.is_empty(client).await?,
            "{} of {} {cause}, and the stored documents lack it. Give it to them with \
             _update_by_query and run again, or {START_OVER}",
            column.name,
            self.shape.name
        );
        Ok(())
    }

    async fn is_empty(&self, client: &Client) -> Result<bool> {
        self.refresh(client).await?;
        let counted: Json =
            client.send(Method::Get, &format!("{}/_count", self.path), None).await?.read()?;
        Ok(counted["count"] == 0)
    }

    /// Leaves the lineage in the index, so that a state folder which has been lost is noticed.
    async fn claim(&self, client: &Client, meta: &Json, history: &History) -> Result<()> {
        let writer = format!("{}/{}", history.mode, history.pipeline);
        let stored = &meta["cdc_run"]["lineages"][&writer];
        if *stored == history.lineage {
            return Ok(());
        }
        ensure!(
            stored.is_null() || self.is_empty(client).await?,
            "it was written with another state folder, and would keep rows that the source has \
             since deleted. Put that folder back, or {START_OVER}"
        );
        // The server replaces `_meta` whole, and the rest of it is the user's.
        let object = |json: &Json| Json::Object(json.as_object().cloned().unwrap_or_default());
        let (mut all, mut own) = (object(meta), object(&meta["cdc_run"]));
        own["lineages"] = object(&own["lineages"]);
        own["lineages"][writer] = history.lineage.as_str().into();
        all["cdc_run"] = own;
        self.put_mappings(client, &json!({ "_meta": all })).await
    }

    async fn put_mappings(&self, client: &Client, mappings: &Json) -> Result<()> {
        let (path, body) = (format!("{}/_mapping", self.path), mappings.to_string());
        client.send(Method::Put, &path, Some(&body)).await?.read::<IgnoredAny>().map(drop)
    }

    /// Stops where the index has been deleted, since a write would quietly create a new one.
    pub async fn require(&self, client: &Client) -> Result<()> {
        let status = client.send(Method::Head, &self.path, None).await?.status;
        ensure!(
            status != 404,
            "the index {} is gone, and with it the documents written so far; {START_OVER}",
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
                        converted.with_context(|| {
                            format!("{} of {}", column.name, describe(&self.shape, row))
                        })?,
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
        self.refresh(client).await?;
        let body = json!({ "query": { "bool": { "filter": terms } } }).to_string();
        let path = format!("{}/_delete_by_query?conflicts=proceed", self.path);
        let done: Json =
            client.send_within(CLEAR_TIMEOUT, Method::Post, &path, Some(&body)).await?.read()?;
        let whole = done["timed_out"] == false
            && done["version_conflicts"] == 0
            && done["failures"] == json!([]);
        ensure!(
            whole,
            Transient(format!("{} was emptied only in part: {:.500}", self.name, done.to_string()))
        );
        Ok(())
    }

    /// Queries see only what has been refreshed.
    async fn refresh(&self, client: &Client) -> Result<()> {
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
