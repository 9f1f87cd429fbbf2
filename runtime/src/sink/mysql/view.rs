//! Reads a table for comparing. A parameter and what the server gives back get the same spelling.

use std::path::Path;

use anyhow::Result;
use async_trait::async_trait;
use mysql_async::Value as Parameter;
use mysql_async::prelude::Queryable;
use plugin_sdk::{Bytes, Decimal, Row, Shape, Type, Value};

use super::Settings;
use super::bind::{Binding, Storage};
use super::layout::Layout;
use super::link::{self, Link, Name};
use super::table::Table;
use super::watchdog::SILENCE;
use crate::mysql_client::within;
use crate::sink::view::{Image, View, canonical_json};

pub struct TableView {
    link: Link,
    table: Table,
    /// The columns that the target does not have.
    lacking: Vec<String>,
    has_own_columns: bool,
}

impl TableView {
    pub async fn open(
        mut link: Link,
        name: Name,
        shape: &Shape,
        settings: &Settings,
    ) -> Result<Self> {
        let (layout, mut shape) = (Layout::read(&mut link, &name).await?, shape.clone());
        let has_own_columns = layout
            .columns
            .iter()
            .any(|own| !own.generated && !matches!(shape.find(&own.name), Ok(Some(_))));
        shape.columns.retain(|own| !own.volatile);
        let lacking = shape.columns.extract_if(.., |own| layout.column(&own.name).is_none());
        let lacking = lacking.map(|own| own.name).collect();
        Ok(Self {
            table: Table::new(name, &shape, &layout, settings)?,
            link,
            lacking,
            has_own_columns,
        })
    }
}

#[async_trait(?Send)]
impl View for TableView {
    fn image(&self, row: &Row) -> Image {
        let mut held = Row::new();
        for column in &self.table.columns {
            let value = row.exact(&column.source.name).unwrap_or(&Value::NULL);
            let spelt = column.bind(value).map(|own| spell(column, own.parameter));
            held.set_exact(&column.source.name, spelt.unwrap_or_else(|_| value.borrowed()));
        }
        for (name, value) in
            row.iter().filter(|(name, _)| self.lacking.iter().any(|own| own == name))
        {
            if !value.is_null() {
                held.set_exact(name, value.borrowed());
            }
        }
        image_of(&self.table, held)
    }

    fn must_clear_way(&self) -> bool {
        self.table.can_clash && !self.has_own_columns && !self.table.policy.keeps_rows()
    }

    async fn scan(
        &mut self,
        _scratch: &Path,
        take: &mut dyn FnMut(Image) -> Result<()>,
    ) -> Result<()> {
        let Self { link, table, .. } = self;
        let shown = table.columns.iter().map(|own| match own.storage {
            Storage::Integer => format!("{} + 0", own.quoted),
            Storage::Date
            | Storage::Datetime { .. }
            | Storage::Timestamp { .. }
            | Storage::Time { .. } => {
                format!("CAST({} AS CHAR)", own.quoted)
            }
            _ => own.quoted.clone(),
        });
        let query =
            format!("SELECT {} FROM {}", shown.collect::<Vec<_>>().join(", "), table.name.quoted());
        let read = async {
            let mut rows = within(SILENCE * 10, link.connection.exec_iter(query, ())).await?;
            while let Some(row) = within(SILENCE * 10, rows.next()).await? {
                let mut held = Row::new();
                for (column, value) in table.columns.iter().zip(row.unwrap()) {
                    held.set_exact(&column.source.name, spell(column, value));
                }
                take(image_of(table, held))?;
            }
            Ok(())
        };
        read.await.map_err(link::judge)
    }
}

fn image_of(table: &Table, held: Row) -> Image {
    let (row, key) = (held.to_json(), &table.shape.key);
    let parts = held.iter().filter(|(name, _)| key.is_empty() || key.iter().any(|own| own == name));
    let parts: Vec<String> =
        parts.map(|(name, value)| format!("{name}={}", value.json())).collect();
    Image { key: parts.join(", "), row }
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
    if matches!(column.storage, Storage::Binary { .. } | Storage::Blob)
        && column.source.kind == Type::Bytes
    {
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
        Storage::Datetime { .. } | Storage::Time { .. } => trimmed(&text).into(),
        Storage::Timestamp { .. } => format!("{}Z", trimmed(&text)).into(),
        Storage::Char => text.trim_end_matches(' ').into(),
        Storage::Json => canonical_json(&text).into(),
        _ => Value::from(&*text),
    }
}

fn trimmed(time: &str) -> &str {
    if time.contains('.') { time.trim_end_matches('0').trim_end_matches('.') } else { time }
}
