//! Converts the pipeline's rows and the stored rows to one form, in which they can be compared.

use cdc_sink_kit::ComparableRow;
use cdc_sink_kit::reader::key_text;
use plugin_sdk::{Row, Value};

use crate::dialect::Dialect;
use crate::mapping::TableMapping;
use crate::sql;

/// What the table would hold for one of the pipeline's rows.
pub fn from_source<D: Dialect>(table: &TableMapping<D>, row: &Row) -> ComparableRow {
    let (mut stored, mut rejected) = (Row::with_capacity(table.columns.len()), Vec::new());
    for column in table.compared_columns() {
        let name = &column.source.name;
        let value = row.exact(name).unwrap_or(&Value::NULL);
        match D::encode(&column.codec, value) {
            Ok(encoded) => stored.set_borrowed(name, D::decode(&column.codec, encoded)),
            Err(_) => {
                stored.set_borrowed(name, value.borrowed());
                rejected.push(name);
            }
        }
    }
    for name in &table.missing_columns {
        if let Some(value) = row.exact(name).filter(|value| !value.is_null()) {
            stored.set_borrowed(name, value.borrowed());
        }
    }
    let key = key_text(&table.shape.key, &stored);
    // A rejected value is wrapped in an array, so that it equals no decoded value.
    for name in rejected {
        let value = Value::from_serde(&[row.exact(name).map(Value::json)]);
        stored.set_borrowed(name, value.unwrap_or(Value::NULL));
    }
    ComparableRow { key, row: stored.to_json() }
}

/// The query, without a `WHERE` clause, whose rows `from_stored` takes.
pub fn select<D: Dialect>(table: &TableMapping<D>) -> String {
    let columns = sql::join(table.compared_columns(), ", ", |column| column.sql.select.as_str());
    format!("SELECT {columns} FROM {}", table.quoted)
}

pub fn from_stored<D: Dialect>(table: &TableMapping<D>, row: D::Row) -> ComparableRow {
    let mut stored = Row::with_capacity(table.columns.len());
    for (column, value) in table.compared_columns().zip(row) {
        stored.set_borrowed(&column.source.name, D::decode(&column.codec, value));
    }
    ComparableRow { key: key_text(&table.shape.key, &stored), row: stored.to_json() }
}
