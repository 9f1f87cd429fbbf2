//! A definition, made ready for writing rows.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use plugin_sdk::{TableName, Value};

use super::charset::{Charset, Charsets};
use super::value::Day;
use super::{Definition, Kind};

pub struct Table {
    pub name: TableName,
    pub definition: Definition,
    /// One for each column.
    pub fields: Vec<Field>,
    pub names: Names,
}

/// What an event says of its table.
pub struct Names {
    /// `,"schema":…,"table":…,"key":[…]`
    pub routing_json: String,
    /// `,"db":…,"schema":…,"table":…`
    pub source_json: String,
}

pub struct Field {
    pub kind: Kind,
    /// UTF-8 where the column holds no text.
    pub charset: Arc<Charset>,
    pub labels: Vec<String>,
    pub is_key: bool,
    /// `{"name":` or `,"name":`
    member_json: String,
    has_read_bad_date: AtomicBool,
}

impl Field {
    pub fn note_day(&self, day: Day) {
        if day.is_bad() {
            self.has_read_bad_date.store(true, Relaxed);
        }
    }
}

impl Names {
    pub fn new(name: &TableName, key: &[String]) -> Result<Self> {
        let (schema, table) = (Value::from(name.schema.as_str()), Value::from(name.table.as_str()));
        let names = format!(r#","schema":{},"table":{}"#, schema.json(), table.json());
        let routing_json = format!(r#"{names},"key":{}"#, serde_json::to_string(key)?);
        Ok(Self { routing_json, source_json: format!(r#","db":{}{names}"#, schema.json()) })
    }
}

impl Table {
    pub fn new(name: TableName, definition: Definition, charsets: &mut Charsets) -> Result<Self> {
        let mut fields = Vec::new();
        for column in &definition.columns {
            let charset = charsets.get(column.kind.charset().unwrap_or("utf8mb4"));
            let before = if fields.is_empty() { '{' } else { ',' };
            fields.push(Field {
                kind: column.kind.clone(),
                charset: charset.with_context(|| format!("{name}.{}", column.name))?,
                labels: column.labels.clone(),
                is_key: definition.key.contains(&column.name),
                member_json: format!("{before}{}:", Value::from(column.name.as_str()).json()),
                has_read_bad_date: AtomicBool::new(false),
            });
        }
        Ok(Self { names: Names::new(&name, &definition.key)?, name, definition, fields })
    }

    pub fn has_read_bad_date(&self) -> bool {
        self.fields.iter().any(|field| field.has_read_bad_date.load(Relaxed))
    }

    /// Appends a row as a JSON object, where `value` appends each column's JSON. `key` gets text
    /// that is the same for two rows only if their keys are.
    pub fn write_row(
        &self,
        out: &mut String,
        mut key: Option<&mut String>,
        mut value: impl FnMut(usize, &Field, &mut String) -> Result<()>,
    ) -> Result<()> {
        for (index, field) in self.fields.iter().enumerate() {
            out.push_str(&field.member_json);
            let start = out.len();
            value(index, field, out)
                .with_context(|| format!("column {}", self.definition.columns[index].name))?;
            if let Some(key) = key.as_mut().filter(|_| field.is_key) {
                key.extend([&out[start..], ","]);
            }
        }
        out.push('}');
        Ok(())
    }
}
