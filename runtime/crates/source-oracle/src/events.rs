//! Writes changes and snapshot rows as events.

use std::fmt::Write;

use anyhow::{Context, Result, ensure};
use cdc_core::event::check_size;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;
use plugin_sdk::compact::Part::{Fixed, Text};
use plugin_sdk::compact::{append, append_all};
use plugin_sdk::{Bytes, Kind, Moment, Row, Type, Value};

use crate::assembler::CommittedTransaction;
use crate::image::{RowChange, RowImage, ValueBuffer};
use crate::table::CapturedTable;

pub struct EventWriter {
    /// `,"source":{"connector":…,"name":…,"db":…`
    source_json: String,
    /// The zone of the server's clock.
    pub clock: TimeZone,
    /// What the present transaction's events hold before their SCN, and after it.
    around_scn: (String, String),
    line: String,
}

impl EventWriter {
    pub fn new(pipeline: &str, database: Option<&str>, clock: TimeZone) -> Self {
        let (name, database) = (Value::from(pipeline), Value::from(database));
        let source_json = format!(
            r#","source":{{"connector":"oracle","name":{},"db":{}"#,
            name.json(),
            database.json()
        );
        Self { source_json, clock, around_scn: Default::default(), line: String::new() }
    }

    pub fn begin_transaction(&mut self, commit: &CommittedTransaction) -> Result<()> {
        let (scn, time) = (commit.scn, self.millis(&commit.time)?);
        let (before, after) = &mut self.around_scn;
        before.clear();
        before.extend([r#","txId":""#, &commit.xid.to_hex(), r#"","scn":""#]);
        after.clear();
        after.extend([r#"","commit_scn":""#, itoa::Buffer::new().format(scn)]);
        after.extend([r#"","snapshot":"false","ts_ms":"#, &time, r#"},"ts_ms":"#, &time, "}"]);
        Ok(())
    }

    pub fn change(&mut self, change: &RowChange, values: &ValueBuffer) -> Result<&str> {
        let RowChange { table, before, after, scn, .. } = change;
        let op = match (before, after) {
            (None, Some(_)) => "c",
            (Some(_), Some(_)) => "u",
            (Some(_), None) => "d",
            (None, None) => "t",
        };
        self.begin(op, table);
        for (member, image) in [(",\"before\":", before), (",\"after\":", after)] {
            append(&mut self.line, member);
            match image {
                Some(image) => self.image(table, image, values),
                None => self.line.push_str("null"),
            }
        }
        let (before_scn, after_scn) = &self.around_scn;
        let mut digits = itoa::Buffer::new();
        let ending =
            [&self.source_json, &table.source_json, before_scn, digits.format(*scn), after_scn];
        append_all(&mut self.line, ending.map(Text));
        self.finish()
    }

    /// A truncate that comes from no transaction, and empties the targets for a snapshot.
    pub fn snapshot_truncate(&mut self, table: &CapturedTable) -> Result<&str> {
        self.begin("t", table);
        self.line.extend([r#","before":null,"after":null"#, &self.source_json, &table.source_json]);
        self.line.push_str(r#","txId":null,"scn":null,"commit_scn":null,"snapshot":"true","ts_ms":null},"ts_ms":null}"#);
        self.finish()
    }

    pub fn snapshot_row(
        &mut self,
        table: &CapturedTable,
        row: &Row,
        scn: u64,
        time: &str,
    ) -> Result<&str> {
        let (mut values, mut image) = (ValueBuffer::default(), vec![None; table.fields.len()]);
        for (guess, (name, value)) in row.iter().enumerate() {
            let named = table
                .find(name, guess)
                .ok()
                .with_context(|| format!("the table has no column {name}"))?;
            let Some(named) = named else { continue };
            let kind = table.shape.columns[named.index].kind;
            let json = values.add(|out| write_snapshot_value(kind, value, out));
            image[named.index] = Some(json.with_context(|| format!("column {name}"))?);
        }
        for index in &table.key {
            let given = values.get(&image, *index).is_some_and(|json| json != "null");
            ensure!(given, "the row has no value for the key column {}", table.column_name(*index));
        }
        self.line.clear();
        self.image(table, &image, &values);
        let row = std::mem::take(&mut self.line);
        self.copied_row(table, &row, scn, &self.millis(time)?)
    }

    /// `row` is a JSON object in the form that events have, and `time` comes from `millis`.
    pub fn copied_row(
        &mut self,
        table: &CapturedTable,
        row: &str,
        scn: u64,
        time: &str,
    ) -> Result<&str> {
        self.begin("r", table);
        self.line.extend([
            r#","before":null,"after":"#,
            row,
            &self.source_json,
            &table.source_json,
        ]);
        write!(
            self.line,
            r#","txId":null,"scn":"{scn}","commit_scn":null,"snapshot":"true","ts_ms":{time}}},"ts_ms":{time}}}"#
        )?;
        self.finish()
    }

    fn begin(&mut self, op: &str, table: &CapturedTable) {
        self.line.clear();
        let parts = [Fixed("{\"op\":\""), Text(op), Fixed("\""), Text(&table.routing_json)];
        append_all(&mut self.line, parts);
    }

    fn image(&mut self, table: &CapturedTable, image: &RowImage, values: &ValueBuffer) {
        let mut before = "{";
        for (index, field) in table.fields.iter().enumerate() {
            if let Some(json) = values.get(image, index) {
                let separator = std::mem::replace(&mut before, ",");
                append_all(
                    &mut self.line,
                    [Fixed(separator), Text(&field.member_json), Text(json)],
                );
            }
        }
        append(&mut self.line, if before == "{" { "{}" } else { "}" });
    }

    fn finish(&self) -> Result<&str> {
        check_size(&self.line)?;
        Ok(&self.line)
    }

    /// JSON for a time on the server's clock, which a capture may leave out.
    pub fn millis(&self, time: &str) -> Result<String> {
        if time.is_empty() {
            return Ok("null".into());
        }
        let civil: DateTime = time
            .trim()
            .parse()
            .ok()
            .context("TIMESTAMP is not a time such as 2020-07-30 15:22:00")?;
        Ok(self.clock.to_timestamp(civil)?.as_millisecond().to_string())
    }
}

/// Checks a value against its column, and spells it as the log would.
pub fn write_snapshot_value(kind: Type, value: &Value, out: &mut String) -> Result<()> {
    let canonical: Value = match kind {
        _ if value.is_null() => Value::NULL,
        Type::Integer | Type::Decimal => {
            ensure!(value.kind() == Kind::Number, "expected a number, found {value}");
            out.push_str(&value.canonical());
            return Ok(());
        }
        Type::Float => value.get::<f32>()?.into(),
        Type::Double => value.get::<f64>()?.into(),
        Type::Boolean => value.get::<bool>()?.into(),
        Type::Datetime | Type::Timestamp => value.get::<Moment>()?.into(),
        Type::Bytes => value.get::<Bytes>()?.into(),
        _ => value.get::<String>()?.into(),
    };
    out.push_str(canonical.json());
    Ok(())
}
