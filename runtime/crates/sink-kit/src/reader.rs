//! Defines how `verify` and `resync` read a target's rows to compare them with the pipeline's.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use async_trait::async_trait;
use plugin_sdk::{Row, Value};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::ownership::TargetWriter;

/// No target accepts a document that is nested deeper.
const MAX_DEPTH: usize = 100;

/// Reads one table's target. Rows leave out volatile columns and columns that only the target has.
#[async_trait(?Send)]
pub trait TargetReader: Send {
    /// The row as [`scan`](Self::scan) would return it after the sink had written it. If the target
    /// would reject the row, the result must equal no stored row.
    fn comparable_row(&self, row: &Row) -> ComparableRow;

    /// Whether a repair should delete differing rows before it writes them again. That is for
    /// targets where they could collide in a unique index, and lose nothing by being deleted.
    fn needs_delete_before_write(&self) -> bool {
        false
    }

    /// The pipelines that are known to write to the target.
    fn writers(&self) -> Vec<TargetWriter> {
        Vec::new()
    }

    /// Whether a keyless table's target has no more rows than this pipeline has written.
    fn has_only_rows_of(&self, _pipeline: &str) -> bool {
        false
    }

    /// Passes every stored row to `on_row`, in any order and in bounded memory. Temporary files go
    /// in the folder `scratch`.
    async fn scan(
        &mut self,
        scratch: &Path,
        on_row: &mut dyn FnMut(ComparableRow) -> Result<()>,
    ) -> Result<()>;
}

/// A row in a normal form, so that an expected row and a stored one can be compared as text.
#[derive(Serialize, Deserialize)]
pub struct ComparableRow {
    /// Identifies the row. Two rows share it only if the target treats them as the same row.
    pub key: String,
    /// A JSON object with the shape's column names, in which equal values have equal text.
    pub row: String,
}

impl ComparableRow {
    /// The names of the columns in which `other` has another value, as a list for a message.
    pub fn differing_columns(&self, other: &Self) -> Result<String> {
        let (ours, theirs) = (Row::parse(&self.row)?, Row::parse(&other.row)?);
        let differing = ours.iter().filter(|(name, value)| theirs.exact(name) != Some(value));
        Ok(differing.map(|(name, _)| name).collect::<Vec<_>>().join(", "))
    }
}

/// A row's key, as in `id=7`. In a keyless table, all columns make up the key.
pub fn key_text(key: &[String], row: &Row) -> String {
    let parts =
        row.iter().filter(|(name, _)| key.is_empty() || key.iter().any(|part| part == name));
    let mut text = String::with_capacity(32);
    for (name, value) in parts {
        text.extend([if text.is_empty() { "" } else { ", " }, name, "=", value.json()]);
    }
    text
}

/// Normalizes JSON so that equal values have equal text. Invalid JSON is returned as it is.
pub fn canonical_json(json: &str) -> String {
    canonical_to_depth(json.trim(), MAX_DEPTH)
}

fn canonical_to_depth(json: &str, depth: usize) -> String {
    let inner = |value: &RawValue| canonical_to_depth(value.get(), depth - 1);
    let canonical = match json.bytes().next() {
        _ if depth == 0 => None,
        Some(b'{') => {
            serde_json::from_str::<BTreeMap<String, &RawValue>>(json).ok().map(|members| {
                let member = |(name, value): (String, _)| {
                    format!("{}:{}", Value::from(name).json(), inner(value))
                };
                format!("{{{}}}", members.into_iter().map(member).collect::<Vec<_>>().join(","))
            })
        }
        Some(b'[') => (serde_json::from_str::<Vec<&RawValue>>(json).ok()).map(|items| {
            format!("[{}]", items.into_iter().map(inner).collect::<Vec<_>>().join(","))
        }),
        Some(b'"') => {
            Value::parse(json).ok().map(|string| Value::from(&*string.text()).json().into())
        }
        _ => Value::parse(json).ok().map(|scalar| scalar.canonical().into()),
    };
    canonical.unwrap_or_else(|| json.into())
}
