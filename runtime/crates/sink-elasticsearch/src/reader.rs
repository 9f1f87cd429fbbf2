//! Reads an index for `verify` and `resync`: each document's `_source`, and the values that the
//! server has indexed.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use async_trait::async_trait;
use cdc_sink_kit::ownership::TargetWriter;
use cdc_sink_kit::reader::{ComparableRow, TargetReader, canonical_json};
use plugin_sdk::{Column, Kind, Moment, Row, Type, Value};
use serde_json::{Value as Json, json};

use crate::client::Client;
use crate::definition::strings;
use crate::encode::is_temporal;
use crate::index::TargetIndex;
use crate::scroll::{Hit, Scroll};
use crate::{id, mapping};

/// The default of `index.max_docvalue_fields_search`.
const MAX_DOC_VALUE_FIELDS: usize = 100;

/// In milliseconds since 1970. A zone offset can move a time past this, where it cannot be parsed
/// as a [`Moment`].
const YEAR_10000: i128 = 253_402_300_800_000;

pub struct IndexReader {
    client: Client,
    index: TargetIndex,
    /// The positions of the columns whose doc values are compared with the source's values. This
    /// shows where the server parsed a value differently than the sink intended.
    indexed: Vec<usize>,
}

impl IndexReader {
    pub fn new(client: Client, index: TargetIndex) -> Self {
        let TargetIndex { definition, shape, fields, mappings, .. } = &index;
        let copied_to: BTreeSet<&str> =
            mappings.values().flat_map(|field| strings(&field["copy_to"])).collect();
        let is_compared = |position: &usize| {
            let (column, name) = (&shape.columns[*position], &fields[*position]);
            let Some(field) = mappings.get(name) else { return false };
            let is_exact = match mapping::type_of(field) {
                "date" | "date_nanos" => is_temporal(column.kind),
                "long" | "integer" | "short" | "byte" => {
                    column.kind.is_numeric() && field["ignore_malformed"] != true
                }
                _ => false,
            };
            is_exact
                && !column.volatile
                && !mapping::is_false(&field["doc_values"])
                && field.get("null_value").is_none()
                && !copied_to.contains(name.as_str())
        };
        let limit = definition
            .setting("index.max_docvalue_fields_search")
            .and_then(|limit| limit.parse().ok());
        let indexed = (0..fields.len())
            .filter(is_compared)
            .take(limit.unwrap_or(MAX_DOC_VALUE_FIELDS))
            .collect();
        Self { client, index, indexed }
    }

    /// Builds a row from the values that `stored` and `indexed` return for each column position. An
    /// absent value counts as null.
    fn build_row(
        &self,
        key: String,
        stored: impl Fn(usize) -> Option<String>,
        indexed: impl Fn(usize) -> Option<String>,
    ) -> ComparableRow {
        let mut row = Row::new();
        for (position, column) in
            self.index.shape.columns.iter().enumerate().filter(|(_, column)| !column.volatile)
        {
            let json = stored(position).map_or_else(|| "null".into(), |json| canonical_json(&json));
            row.set_exact(
                &column.name,
                Value::parse(&json).map_or_else(|_| json.as_str().into(), Value::into_owned),
            );
        }
        for position in &self.indexed {
            let name = format!("{} as indexed", self.index.shape.columns[*position].name);
            row.set_exact(&name, indexed(*position));
        }
        ComparableRow { key, row: row.to_json() }
    }

    fn row_of_hit(&self, hit: &Hit) -> Result<ComparableRow> {
        let (source, TargetIndex { shape, fields, .. }) = (hit.source()?, &self.index);
        let document = Row::parse(&source)?;
        let stored =
            |position: usize| document.exact(&fields[position]).map(|value| value.json().into());
        let indexed = |position: usize| match &hit.fields[&fields[position]][0] {
            Json::Null => None,
            Json::String(time) if is_temporal(shape.columns[position].kind) => {
                Some(time.parse().map_or_else(|_| YEAR_10000.to_string(), millis))
            }
            number => Some(number.to_string()),
        };
        Ok(self.build_row(hit.id.clone(), stored, indexed))
    }

    /// The doc value that the server should have indexed for a value.
    fn expected_doc_value(&self, column: &Column, value: &Value) -> Option<String> {
        if !is_temporal(column.kind) {
            return (value.kind() == Kind::Number).then(|| value.canonical().into());
        }
        let moment = value.get::<Moment>().ok().filter(Moment::is_real_day)?;
        let is_zoneless = column.kind == Type::Datetime;
        Some(millis(if is_zoneless { self.index.options.to_utc(moment).ok()? } else { moment }))
    }
}

fn millis(moment: Moment) -> String {
    moment.unix_nanos().div_euclid(1_000_000).min(YEAR_10000).to_string()
}

#[async_trait(?Send)]
impl TargetReader for IndexReader {
    fn comparable_row(&self, row: &Row) -> ComparableRow {
        let TargetIndex { shape, encoders, options, .. } = &self.index;
        let value = |position: usize| row.exact(&shape.columns[position].name);
        let stored = |position: usize| {
            let value = value(position)?;
            Some(match encoders[position].encode(value, options) {
                Ok(encoded) => encoded.as_ref().unwrap_or(value).json().into(),
                Err(mismatch) => json!({ "refused": mismatch.to_string() }).to_string(),
            })
        };
        let indexed =
            |position: usize| self.expected_doc_value(&shape.columns[position], value(position)?);
        self.build_row(id::of(&shape.key, row).unwrap_or_default(), stored, indexed)
    }

    fn writers(&self) -> Vec<TargetWriter> {
        self.index.definition.pipelines()
    }

    async fn scan(
        &mut self,
        _scratch: &Path,
        on_row: &mut dyn FnMut(ComparableRow) -> Result<()>,
    ) -> Result<()> {
        let Self { client, index, indexed, .. } = &*self;
        let doc_value = |position: &usize| match (
            &index.fields[*position],
            index.shape.columns[*position].kind,
        ) {
            (field, kind) if is_temporal(kind) => {
                json!({ "field": field, "format": "strict_date_optional_time" })
            }
            (field, _) => json!({ "field": field }),
        };
        let mut scroll =
            Scroll::open(client, index, &Vec::from_iter(indexed.iter().map(doc_value))).await?;
        while let Some(hits) = scroll.next_page().await? {
            hits.iter().try_for_each(|hit| on_row(self.row_of_hit(hit)?))?;
        }
        Ok(())
    }
}
