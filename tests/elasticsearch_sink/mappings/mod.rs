//! How the Elasticsearch sink treats mappings, its own and the user's, on a real OpenSearch.

mod existing;
mod guards;
mod numbers;
mod rebuilds;
mod shards;

use serde_json::{Value, json};

use crate::support::{Capture, Search, Table};

/// `S.T`, with the key `ID` and these columns.
fn table(columns: &str) -> Table {
    Table::new("S.T", "ID", &format!("ID NUMBER(9); {columns}"))
}

fn inserted(table: &Table, rows: &[&str]) -> Capture {
    Capture::of(&[table]).commit(rows.iter().map(|row| table.insert(row))).clone()
}

/// Has the index `t`, with these fields.
fn mapped(fields: Value) -> Search {
    let search = Search::new();
    search.call("PUT", "t", &json!({ "mappings": { "properties": fields } }).to_string());
    search
}

/// The ids of the documents in `t` that have this value.
fn term(search: &Search, field: &str, value: impl Into<Value>) -> String {
    search.find("t", json!({ "term": { field: value.into() } })).join(" ")
}

fn range(search: &Search, field: &str, bounds: Value) -> String {
    search.find("t", json!({ "range": { field: bounds } })).join(" ")
}
