//! Reads a table's rows in the order of its key, as JSON.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, bail};
use cdc_core::spill::SpillLog;
use cdc_mysql_client::quote_identifier;
use cdc_source_kit::snapshot::after_key_condition;
use mysql_async::Value as Sql;
use plugin_sdk::Value;

use super::Session;
use super::catalog::quote_table;
use crate::schema::value::{
    DateParts, TimeParts, write_bytes, write_decimal, write_float, write_integer, write_temporal,
    write_uuid_or_address,
};
use crate::schema::{ColumnEncoder, ColumnType, RowEncoder};

const BUFFER_BYTES: usize = 8 << 20;

pub struct TableQuery {
    pub table: RowEncoder,
    key_order: String,
    /// The key to go on from, as SQL.
    after: Option<Vec<String>>,
}

pub struct QueriedRow<'r> {
    pub json: &'r str,
    /// As [`split_values`](crate::schema::split_values) reads them. Empty unless they were asked for.
    pub values: &'r str,
    /// What a later query takes to go on after this row. Empty in a table with no key.
    pub last_key: &'r [String],
}

/// Rows that are read before they can be used.
pub struct BufferedRows {
    log: SpillLog,
    pub count: u64,
    pub last_key: Option<Vec<String>>,
}

impl TableQuery {
    /// A `last_key` from when the keys had another order is ignored.
    pub fn new(table: RowEncoder, key_order: String, last_key: Option<&Vec<String>>) -> Self {
        let mut query = Self { table, key_order, after: None };
        query.go_on_after(last_key);
        query
    }

    pub fn go_on_after(&mut self, last_key: Option<&Vec<String>>) {
        let parts = last_key.and_then(|key| key.split_first());
        self.after =
            parts.filter(|(order, _)| **order == self.key_order).map(|(_, key)| key.into());
    }

    /// It changes how the session gets text, until its transaction is ended.
    pub fn run(
        &self,
        session: &mut Session,
        (limit, wants_values): (Option<u32>, bool),
        mut take: impl FnMut(QueriedRow) -> Result<()>,
    ) -> Result<()> {
        let (RowEncoder { definition, fields, .. }, mut values) = (&self.table, String::new());
        let key: Vec<usize> =
            definition.key.iter().filter_map(|name| definition.position(name)).collect();
        let (mut json, mut last_key) =
            (String::new(), Vec::from_iter(key.first().map(|_| self.key_order.clone())));
        last_key.extend(key.iter().map(|_| String::new()));
        // Text then comes as it is stored, and is decoded as the binlog's is.
        session.run("SET character_set_results = NULL")?;
        session.each_row(&self.sql(&key, limit), |row| {
            let value = |index: usize| row.as_ref(index).context("a column is missing");
            json.clear();
            values.clear();
            self.table.write_row(
                &mut json,
                wants_values.then_some(&mut values),
                |index, field, out| write_value(field, value(index)?, out),
            )?;
            for ((index, extra), part) in
                key.iter().zip(fields.len()..).zip(last_key.iter_mut().skip(1))
            {
                part.clear();
                write_key_literal(&fields[*index], value(*index)?, value(extra)?, part)?;
            }
            take(QueriedRow { json: &json, values: &values, last_key: &last_key })
        })
    }

    /// After the columns, the query has one more for each key column: the number that labels sort
    /// by.
    fn sql(&self, key: &[usize], limit: Option<u32>) -> String {
        let columns = &self.table.definition.columns;
        let name = |index: &usize| quote_identifier(&columns[*index].name);
        let shown = columns.iter().map(|column| match column.kind {
            ColumnType::Uuid | ColumnType::Inet6 => {
                format!("CAST({} AS BINARY(16))", quote_identifier(&column.name))
            }
            ColumnType::Inet4 => format!("CAST({} AS BINARY(4))", quote_identifier(&column.name)),
            _ => quote_identifier(&column.name),
        });
        let number = |index: &usize| format!("CAST({} AS UNSIGNED)", name(index));
        let numbers = key.iter().map(|index| match columns[*index].kind {
            ColumnType::Enum { .. } | ColumnType::Set { .. } => number(index),
            _ => "NULL".into(),
        });
        let list = shown.chain(numbers).collect::<Vec<_>>().join(", ");
        let mut query = format!("SELECT {list} FROM {}", quote_table(&self.table.name));
        if let Some(last_key) = &self.after {
            // Without a cast, a SET is compared as a signed number, and sorted as an unsigned one.
            let compared = |index: &usize| match columns[*index].kind {
                ColumnType::Set { .. } => number(index),
                _ => name(index),
            };
            let pairs: Vec<_> = key.iter().map(compared).zip(last_key.iter().cloned()).collect();
            query.extend([" WHERE ", &after_key_condition(&pairs)]);
        }
        if !key.is_empty() {
            let order = key.iter().map(name).collect::<Vec<_>>().join(", ");
            query.extend([" ORDER BY ", &order]);
        }
        query.extend(limit.map(|limit| format!(" LIMIT {limit}")));
        query
    }
}

impl BufferedRows {
    pub fn new(folder: &Path) -> Self {
        Self { log: SpillLog::new(folder, BUFFER_BYTES), count: 0, last_key: None }
    }

    pub fn push(&mut self, QueriedRow { values, last_key, .. }: QueriedRow) -> Result<()> {
        self.log.push(&[last_key.join("\n").as_bytes(), b"\0", values.as_bytes()])?;
        last_key.clone_into(self.last_key.get_or_insert_default());
        self.count += 1;
        Ok(())
    }

    /// `take` gets each row's values, and the parts of its key with line feeds between them.
    pub fn for_each(&self, mut take: impl FnMut(&str, &str) -> Result<()>) -> Result<()> {
        self.log.for_each(|record| {
            let (last_key, values) =
                str::from_utf8(record)?.split_once('\0').context("a buffered row is damaged")?;
            take(values, last_key)
        })
    }
}

fn write_value(field: &ColumnEncoder, value: &Sql, out: &mut String) -> Result<()> {
    let kind = &field.kind;
    match (kind, value) {
        (_, Sql::NULL) => out.push_str("null"),
        (_, Sql::Int(number)) => write_integer(*number, out),
        (_, Sql::UInt(number)) => write_integer(*number, out),
        (_, Sql::Float(number)) => write_float(*number, out),
        (_, Sql::Double(number)) => write_float(*number, out),
        (_, &Sql::Date(year, month, day, hours, minutes, seconds, micros)) => {
            let [month, day, hours, minutes, seconds] =
                [month, day, hours, minutes, seconds].map(u32::from);
            let clock = TimeParts { is_negative: false, hours, minutes, seconds, micros };
            let day = DateParts { year: year.into(), month, day };
            field.track_bad_date(day);
            write_temporal(kind, day, clock, out);
        }
        (_, &Sql::Time(is_negative, days, hours, minutes, seconds, micros)) => {
            let hours = days.saturating_mul(24).saturating_add(hours.into());
            let (minutes, seconds) = (minutes.into(), seconds.into());
            write_temporal(
                kind,
                DateParts::default(),
                TimeParts { is_negative, hours, minutes, seconds, micros },
                out,
            );
        }
        (ColumnType::Decimal { .. }, Sql::Bytes(text)) => {
            let text = str::from_utf8(text)?;
            write_decimal(text.starts_with('-'), text.trim_start_matches('-'), out);
        }
        (ColumnType::Bit { .. }, Sql::Bytes(bytes)) => {
            write_integer(bytes.iter().fold(0_u64, |all, byte| all << 8 | u64::from(*byte)), out);
        }
        (ColumnType::Bytes { .. }, Sql::Bytes(bytes)) => write_bytes(bytes, out),
        (ColumnType::Uuid | ColumnType::Inet4 | ColumnType::Inet6, Sql::Bytes(bytes)) => {
            write_uuid_or_address(kind, bytes, out)?
        }
        // MySQL 5.7 leaves these two unescaped, which is not JSON.
        (ColumnType::Json, Sql::Bytes(bytes))
            if bytes.contains(&b'\n') || bytes.contains(&0x1f) =>
        {
            let text = field.charset.decode(bytes)?;
            Value::write_text(&text.replace('\n', r"\n").replace('\x1f', r"\u001f"), out);
        }
        (
            ColumnType::Text { .. }
            | ColumnType::Enum { .. }
            | ColumnType::Set { .. }
            | ColumnType::Json,
            Sql::Bytes(bytes),
        ) => {
            Value::write_text(&field.charset.decode(bytes)?, out);
        }
        (_, Sql::Bytes(_)) => bail!("the server gives text for {kind:?}"),
    }
    Ok(())
}

/// SQL for a key's value. Text goes as hexadecimal, so that it needs no quoting.
fn write_key_literal(
    field: &ColumnEncoder,
    value: &Sql,
    number: &Sql,
    out: &mut String,
) -> Result<()> {
    match (&field.kind, value) {
        (ColumnType::Text { charset, .. }, Sql::Bytes(bytes)) => {
            write!(out, "_{charset} x'{}'", hex::encode(bytes))?
        }
        (ColumnType::Bytes { .. }, Sql::Bytes(bytes)) => write!(out, "x'{}'", hex::encode(bytes))?,
        // A comparison widens the column, so the shortest digits would not equal it.
        (_, Sql::Float(number)) => write!(out, "{:e}", f64::from(*number))?,
        (_, Sql::Double(number)) => write!(out, "{number:e}")?,
        (ColumnType::Enum { .. } | ColumnType::Set { .. }, _) => write_value(field, number, out)?,
        _ => write_value(field, value, out)?,
    }
    if out.starts_with('"') {
        *out = out.replace('"', "'").replace('T', " ").replace('Z', "");
    }
    Ok(())
}
