//! Rows in a form to compare. A parameter and what the server gives back get the same spelling.

use cdc_sink_kit::view::{ComparableRow, canonical_json};
use mysql_async::Value as Parameter;
use plugin_sdk::{Bytes, Decimal, Row, Type, Value};

use crate::bind::{Binding, Storage, trim_fraction};
use crate::table::Table;

/// What the table would hold for this row.
pub fn of_row(table: &Table, row: &Row) -> ComparableRow {
    let (mut held, mut refused) = (Row::new(), Vec::new());
    for column in table.compared() {
        let (name, value) = (&column.source.name, row.exact(&column.source.name));
        let value = value.unwrap_or(&Value::NULL);
        match column.bind(value) {
            Ok(bound) => held.set_exact(name, spell(column, bound.parameter)),
            Err(_) => {
                held.set_exact(name, value.borrowed());
                refused.push(name);
            }
        }
    }
    for name in &table.lacking {
        if let Some(value) = row.exact(name).filter(|value| !value.is_null()) {
            held.set_exact(name, value.borrowed());
        }
    }
    let key = key_of(table, &held);
    // No column is read as an array, so a value that would be altered equals none that is stored.
    for name in refused {
        let value = Value::from_serde(&[row.exact(name).map(Value::json)]);
        held.set_exact(name, value.unwrap_or(Value::NULL));
    }
    ComparableRow { key, row: held.to_json() }
}

/// The start of a query whose rows `of_stored` takes.
pub fn select(table: &Table) -> String {
    let shown = table.compared().map(|column| match column.storage {
        Storage::Integer => format!("{} + 0", column.quoted),
        Storage::Date
        | Storage::Datetime { .. }
        | Storage::Timestamp { .. }
        | Storage::Time { .. } => {
            format!("CAST({} AS CHAR)", column.quoted)
        }
        _ => column.quoted.clone(),
    });
    format!("SELECT {} FROM {}", shown.collect::<Vec<_>>().join(", "), table.name.quoted())
}

pub fn of_stored(table: &Table, row: mysql_async::Row) -> ComparableRow {
    let mut held = Row::new();
    for (column, value) in table.compared().zip(row.unwrap()) {
        held.set_exact(&column.source.name, spell(column, value));
    }
    ComparableRow { key: key_of(table, &held), row: held.to_json() }
}

fn key_of(table: &Table, held: &Row) -> String {
    let key = &table.shape.key;
    let parts =
        held.iter().filter(|(name, _)| key.is_empty() || key.iter().any(|part| part == name));
    parts.map(|(name, value)| format!("{name}={}", value.json())).collect::<Vec<_>>().join(", ")
}

/// The value as it is stored, in a form that binds as the same again.
fn spell(column: &Binding, value: Parameter) -> Value<'static> {
    let rounded = |number: f64| match column.storage {
        Storage::Float { scale: Some(scale) } | Storage::Double { scale: Some(scale) } => {
            format!("{number:.scale$}").parse().unwrap_or(number)
        }
        _ => number,
    };
    let mut bytes = match value {
        Parameter::Int(number) => return number.into(),
        Parameter::UInt(number) => return number.into(),
        Parameter::Float(number) => return (rounded(number.into()) as f32 + 0.0).into(),
        Parameter::Double(number) => return (rounded(number) + 0.0).into(),
        Parameter::Bytes(bytes) => bytes,
        Parameter::NULL | Parameter::Date(..) | Parameter::Time(..) => return Value::NULL,
    };
    if let Storage::Binary { length } = column.storage {
        bytes.resize(length.max(bytes.len()), 0);
    }
    if column.storage.is_binary() && column.source.kind == Type::Bytes {
        return Bytes(bytes).into();
    }
    let text = String::from_utf8_lossy(&bytes);
    let number = |scale: usize| match text.parse::<Decimal>() {
        Ok(number) => number.round(scale as i16).into(),
        Err(_) => Value::from(&*text),
    };
    match column.storage {
        Storage::Integer => number(0),
        Storage::Decimal { scale, .. } => number(scale),
        Storage::Datetime { .. } | Storage::Time { .. } => trim_fraction(&text).into(),
        Storage::Timestamp { .. } => format!("{}Z", trim_fraction(&text)).into(),
        Storage::Char => text.trim_end_matches(' ').into(),
        Storage::Json => canonical_json(&text).into(),
        _ => Value::from(&*text),
    }
}
