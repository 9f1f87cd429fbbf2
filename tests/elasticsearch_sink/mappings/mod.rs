//! Tests how the Elasticsearch sink treats the mappings that it creates and those that the user has
//! made.

mod existing;
mod guards;
mod numbers;
mod rebuilds;
mod shards;

use serde_json::{Value, json};

use crate::support::{Capture, OpenSearch, OracleTable};

/// `S.T`, with the key `ID` and these columns.
fn table(columns: &str) -> OracleTable {
    OracleTable::new("S.T", "ID", &format!("ID NUMBER(9); {columns}"))
}

fn inserted(table: &OracleTable, rows: &[&str]) -> Capture {
    Capture::of(&[table]).commit(rows.iter().map(|row| table.insert(row))).clone()
}

/// Creates the index `t` with these fields.
fn mapped(fields: Value) -> OpenSearch {
    let search = OpenSearch::new();
    search.call("PUT", "t", &json!({ "mappings": { "properties": fields } }).to_string());
    search
}

/// The ids of the documents in `t` that have this value.
fn term(search: &OpenSearch, field: &str, value: impl Into<Value>) -> String {
    search.find("t", json!({ "term": { field: value.into() } })).join(" ")
}

fn range(search: &OpenSearch, field: &str, bounds: Value) -> String {
    search.find("t", json!({ "range": { field: bounds } })).join(" ")
}
