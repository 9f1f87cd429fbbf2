//! A target's rows, in a form that can be compared with the pipeline's.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use async_trait::async_trait;
use plugin_sdk::{Row, Value};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::ownership::TargetWriter;

/// No document that a target takes is nested deeper.
const DEPTH: usize = 100;

/// One table's target. It leaves out volatile columns, and the target's own.
#[async_trait(?Send)]
pub trait TargetReader {
    /// What the target would hold for this row. One that it would refuse matches nothing there.
    fn image(&self, row: &Row) -> ComparableRow;

    /// Whether rows may stand in each other's way in a unique index, and lose nothing if they are
    /// deleted and written again.
    fn needs_delete_before_write(&self) -> bool {
        false
    }

    /// The pipelines that are known to write to it.
    fn writers(&self) -> Vec<TargetWriter> {
        Vec::new()
    }

    /// For a keyless table: whether it has no more rows than this pipeline has written.
    fn has_only_rows_of(&self, _pipeline: &str) -> bool {
        false
    }

    /// Gives each row that it holds, in any order and in bounded memory. `scratch` takes any files.
    async fn scan(
        &mut self,
        scratch: &Path,
        take: &mut dyn FnMut(ComparableRow) -> Result<()>,
    ) -> Result<()>;
}

#[derive(Serialize, Deserialize)]
pub struct ComparableRow {
    /// The same for two rows only if they take one place in the target.
    pub key: String,
    /// A JSON object under the shape's names. Equal values are spelt alike.
    pub row: String,
}

/// One spelling for all JSON of the same value.
pub fn canonical_json(json: &str) -> String {
    canonical_within(json.trim(), DEPTH)
}

fn canonical_within(json: &str, depth: usize) -> String {
    let inner = |value: &RawValue| canonical_within(value.get(), depth - 1);
    let spelt = match json.bytes().next() {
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
        Some(b'"') => Value::parse(json).ok().map(|own| Value::from(&*own.text()).json().into()),
        _ => Value::parse(json).ok().map(|own| own.canonical().into()),
    };
    spelt.unwrap_or_else(|| json.into())
}
