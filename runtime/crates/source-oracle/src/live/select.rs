//! Reads a table's rows as the JSON that the redo would give for them.

use anyhow::{Context, Result, bail, ensure};
use cdc_core::event::MAX_ROW_BYTES;
use cdc_source_kit::snapshot::after_key_condition;
use oracle::Row;
use plugin_sdk::{Bytes, Moment, Value, Zone};

use super::connection::{OracleConnection, bytes};
use super::sql::{Bind, Sql, quote, quote_table};
use crate::column::{ColumnDefinition, OracleType};
use crate::lob::check_size;
use crate::redo::Literal;
use crate::table::CapturedTable;
use crate::value;

/// The buffer of one round trip, LOBs aside.
const ARRAY_BYTES: usize = 4 << 20;
/// LOBs come whole, each of up to an event's size.
const LOB_ARRAY_ROWS: u32 = 8;

/// The columns of a table that a query selects.
pub struct ColumnSelection<'t> {
    table: &'t CapturedTable,
    /// Each column with its index among the table's fields.
    columns: Vec<(usize, &'t ColumnDefinition)>,
}

/// The JSON of each selected column, with its index among the table's fields.
pub type ColumnValues = Vec<(usize, String)>;

impl<'t> ColumnSelection<'t> {
    /// `wanted` is given each column's index among the table's fields.
    pub fn new(table: &'t CapturedTable, wanted: impl Fn(usize) -> bool) -> Self {
        let captured =
            table.definition.columns.iter().filter(|column| column.is_captured()).enumerate();
        Self { table, columns: captured.filter(|(index, _)| wanted(*index)).collect() }
    }

    /// Selects up to `rows` rows after the key `after`, in key order. Of a keyless table it selects
    /// all.
    pub fn chunk(&self, scn: u64, after: Option<&[String]>, rows: u32) -> Result<Sql> {
        let mut sql = Sql::default();
        let from = self.from(&mut sql, Some(scn));
        if self.table.key.is_empty() {
            sql.text = format!("SELECT {} FROM {from}", self.list());
            return Ok(sql);
        }
        let mut condition = String::new();
        if let Some(after) = after {
            condition =
                format!(" WHERE {}", after_key_condition(&self.key_pairs(&mut sql, after)?));
        }
        let order: Vec<String> =
            self.table.shape.key.iter().map(|name| format!("T.{}", quote(name))).collect();
        sql.text = format!(
            "SELECT /*+ FIRST_ROWS(1000) */ {} FROM {from}{condition} ORDER BY {}",
            self.list(),
            order.join(", ")
        );
        sql.max_rows = Some(rows as usize);
        // Release 11 has no FETCH FIRST, and a subquery may not select a LONG.
        if !self.columns.iter().any(|(_, column)| column.is_long()) {
            sql.text = format!("SELECT * FROM ({}) WHERE ROWNUM <= {rows}", sql.text);
        }
        Ok(sql)
    }

    /// A query that finds no row, and fails if the columns cannot be selected.
    pub fn probe(&self) -> Sql {
        Sql::build(|sql| {
            format!("SELECT {} FROM {} WHERE 1 = 0", self.list(), self.from(sql, None))
        })
    }

    /// With no SCN, the row as it is now. A keyless table's `key` is the ROWID.
    pub fn row(&self, scn: Option<u64>, key: &[impl AsRef<str>]) -> Result<Sql> {
        let mut sql = Sql::default();
        let from = self.from(&mut sql, scn);
        let pairs = match key {
            [row_id] if self.table.key.is_empty() => {
                let row_id = sql.bind(&*Value::parse(row_id.as_ref())?.text());
                vec![("T.ROWID".into(), format!("CHARTOROWID({row_id})"))]
            }
            key => self.key_pairs(&mut sql, key)?,
        };
        let equal: Vec<String> =
            pairs.iter().map(|(column, value)| format!("{column} = {value}")).collect();
        sql.text = format!("SELECT {} FROM {from} WHERE {}", self.list(), equal.join(" AND "));
        Ok(sql)
    }

    pub fn read(
        &self,
        connection: &OracleConnection,
        sql: &Sql,
        mut visit: impl FnMut(&ColumnValues) -> Result<()>,
    ) -> Result<()> {
        let rows = u32::try_from(ARRAY_BYTES / (2 * self.table.width))?.clamp(1, 2000);
        let has_lobs =
            self.columns.iter().any(|(_, column)| column.is_out_of_line() || column.is_object());
        let mut values: ColumnValues =
            self.columns.iter().map(|(index, _)| (*index, String::new())).collect();
        connection.each(sql, if has_lobs { LOB_ARRAY_ROWS } else { rows }, |row| {
            let mut expression = 0;
            for ((_, column), (_, json)) in self.columns.iter().zip(&mut values) {
                json.clear();
                write(column, row, &mut expression, json)
                    .with_context(|| format!("{}.{}", self.table.shape.name, column.column_name))?;
            }
            visit(&values)
        })
    }

    fn from(&self, sql: &mut Sql, scn: Option<u64>) -> String {
        let as_of = scn.map(|scn| format!(" AS OF SCN {}", sql.bind(scn))).unwrap_or_default();
        format!("{}{as_of} T", quote_table(&self.table.shape.name))
    }

    fn list(&self) -> String {
        let expressions = self.columns.iter().flat_map(|(_, column)| expressions(column));
        let named = expressions.enumerate().map(|(number, text)| format!("{text} C{number}"));
        named.collect::<Vec<_>>().join(", ")
    }

    /// Each key column, with its value in the column's own type.
    fn key_pairs(&self, sql: &mut Sql, key: &[impl AsRef<str>]) -> Result<Vec<(String, String)>> {
        ensure!(key.len() == self.table.key.len(), "a key does not fit its table");
        let pairs = self.table.shape.key.iter().zip(key).map(|(name, json)| {
            let column =
                self.table.definition.columns.iter().find(|column| column.column_name == *name);
            let value = bind(
                column.context("a key column is missing")?,
                &Value::parse(json.as_ref())?,
                sql,
            );
            Ok((format!("T.{}", quote(name)), value.with_context(|| format!("key column {name}"))?))
        });
        pairs.collect()
    }
}

/// Times and floats come as the text that the session's settings give them in the redo too.
fn expressions(column: &ColumnDefinition) -> Vec<String> {
    let name = format!("T.{}", quote(&column.column_name));
    let lob = match column.kind() {
        OracleType::Number | OracleType::Text | OracleType::NationalText | OracleType::Raw => {
            return vec![name];
        }
        OracleType::Other if column.is_object() => {
            format!("XMLSERIALIZE(CONTENT XMLFOREST({name} AS \"VALUE\") AS CLOB)")
        }
        OracleType::Other => return vec![format!("CAST({name} AS VARCHAR2(4000))")],
        OracleType::Clob | OracleType::Blob => name,
        OracleType::Xml => format!("XMLSERIALIZE(CONTENT {name} AS CLOB)"),
        _ => return vec![format!("TO_CHAR({name})")],
    };
    // The length tells an empty LOB from NULL, and keeps one that is too large on the server.
    let length = format!("DBMS_LOB.GETLENGTH({lob})");
    vec![length.clone(), format!("CASE WHEN {length} <= {MAX_ROW_BYTES} THEN {lob} END")]
}

/// `expression` is the index of the column's first expression, and moves past its last.
fn write(
    column: &ColumnDefinition,
    row: &Row,
    expression: &mut usize,
    out: &mut String,
) -> Result<()> {
    let mut next = || std::mem::replace(expression, *expression + 1);
    let (kind, mut is_null) = (column.kind(), None);
    if kind.is_lob() || column.is_object() {
        let length: Option<usize> = row.get(next())?;
        check_size(length.unwrap_or(0))?;
        is_null = Some(length.is_none());
    }
    let literal = if kind == OracleType::Number {
        row.get::<_, Option<String>>(next())?
            .map_or(Literal::Null, |text| Literal::Text(text.into()))
    } else {
        match bytes(row, next())? {
            [] if is_null == Some(false) => Literal::Empty,
            [] => Literal::Null,
            bytes if matches!(kind, OracleType::Raw | OracleType::Blob) => {
                Literal::Bytes(bytes.into())
            }
            bytes => Literal::Text(str::from_utf8(bytes).context("the text is not UTF-8")?.into()),
        }
    };
    value::write(kind, &literal, out)
}

fn bind(column: &ColumnDefinition, value: &Value, sql: &mut Sql) -> Result<String> {
    let (function, text) = match column.kind() {
        OracleType::NationalText => return Ok(sql.bind(Bind::NationalText(value.text().into()))),
        OracleType::Text | OracleType::Other => return Ok(sql.bind(&*value.text())),
        OracleType::Number => ("TO_NUMBER", value.json().into()),
        OracleType::BinaryFloat => ("TO_BINARY_FLOAT", value.text().replace("Infinity", "INF")),
        OracleType::BinaryDouble => ("TO_BINARY_DOUBLE", value.text().replace("Infinity", "INF")),
        OracleType::Raw => ("HEXTORAW", hex::encode(value.get::<Bytes>()?.0)),
        OracleType::YearToMonth => ("TO_YMINTERVAL", value.text().into()),
        OracleType::DayToSecond => ("TO_DSINTERVAL", value.text().into()),
        OracleType::Datetime | OracleType::LocalTimestamp => {
            let moment: Moment = value.get()?;
            let whole =
                Moment { nanosecond: 0, zone: Zone::None, ..moment }.to_string().replace('T', " ");
            match (column.data_type == "DATE", moment.zone) {
                (true, _) => ("TO_DATE", whole),
                (_, Zone::None) => ("TO_TIMESTAMP", format!("{whole}.{:09}", moment.nanosecond)),
                _ => ("TO_TIMESTAMP_TZ", format!("{whole}.{:09} +00:00", moment.nanosecond)),
            }
        }
        _ => bail!("its type cannot be searched for"),
    };
    Ok(format!("{function}({})", sql.bind(&*text)))
}

/// A JSON object, as events have their rows.
pub fn object(table: &CapturedTable, values: &ColumnValues) -> String {
    let members =
        values.iter().flat_map(|(index, json)| [",", &table.fields[*index].member_json, json]);
    ["{"].into_iter().chain(members.skip(1)).chain(["}"]).collect()
}
