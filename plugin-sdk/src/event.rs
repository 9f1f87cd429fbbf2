//! The change event, read lazily from one JSON Line.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};

use crate::scan::{Scanner, write_string};
use crate::{Row, Shape, TableName, Value};

/// The members that only a truncate or a shape has.
const NOT_OF_ROWS: [&str; 4] = ["scope", "columns", "renamed_from", "rekeyed"];

/// What happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Op {
    /// `r`: a row of the snapshot.
    Read,
    /// `c`: an insert.
    Create,
    /// `u`: an update, perhaps of the key.
    Update,
    /// `d`: a delete.
    Delete,
    /// `t`: every row is gone, or every row within the event's [scope](Event::scope).
    Truncate,
    /// `s`: the table's [`Shape`], which comes before its rows.
    Shape,
}

impl Op {
    /// The letter that stands for it in JSON.
    pub fn letter(self) -> char {
        match self {
            Self::Read => 'r',
            Self::Create => 'c',
            Self::Update => 'u',
            Self::Delete => 'd',
            Self::Truncate => 't',
            Self::Shape => 's',
        }
    }

    fn scan(scanner: &mut Scanner) -> Result<Self> {
        Ok(match scanner.string()?.as_ref() {
            "r" => Self::Read,
            "c" => Self::Create,
            "u" => Self::Update,
            "d" => Self::Delete,
            "t" => Self::Truncate,
            "s" => Self::Shape,
            other => bail!("{other:?} is no op; use r, c, u, d, t or s"),
        })
    }
}

/// The part of an event that routing needs, read without scanning the rows.
#[derive(Debug)]
#[non_exhaustive]
pub struct Head<'a> {
    /// What happened.
    pub op: Op,
    /// The table's schema.
    pub schema: Cow<'a, str>,
    /// The table's name.
    pub table: Cow<'a, str>,
}

impl<'a> Head<'a> {
    /// Reads no more of `line` than it must.
    pub fn parse(line: &'a str) -> Result<Self> {
        let mut scanner = Scanner::new(line);
        let (mut op, mut schema, mut table) = (None, None, None);
        scanner.require(b'{')?;
        loop {
            match scanner.name()?.as_ref() {
                "op" => op = Some(Op::scan(&mut scanner)?),
                "schema" => schema = Some(scanner.string()?),
                "table" => table = Some(scanner.string()?),
                _ => drop(scanner.value()?),
            }
            if (op.is_some() && schema.is_some() && table.is_some()) || !scanner.take(b',') {
                return Self::of(op, schema, table);
            }
        }
    }

    fn of(
        op: Option<Op>,
        schema: Option<Cow<'a, str>>,
        table: Option<Cow<'a, str>>,
    ) -> Result<Self> {
        Ok(Self {
            op: op.context("the event has no op")?,
            schema: schema.unwrap_or_default(),
            table: table.filter(|table| !table.is_empty()).context("the event has no table")?,
        })
    }
}

/// One change. What a plugin does not touch is copied to the output as it came.
///
/// ```
/// # use plugin_sdk::{Event, Op};
/// let event = Event::parse(
///     r#"{"op":"d","schema":"S","table":"T","key":["ID"],"before":{"ID":7},"source":{"scn":"9"}}"#,
/// )?;
/// assert!(event.op == Op::Delete && event.after.is_none());
/// assert_eq!(event.source()?.get::<String>("scn")?, "9");
/// assert_eq!(event.describe(), "S.T (ID=7) at SCN 9");
/// # Ok::<(), plugin_sdk::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Event<'a> {
    /// What happened.
    pub op: Op,
    /// The table's schema.
    pub schema: Cow<'a, str>,
    /// The table's name.
    pub table: Cow<'a, str>,
    /// The row as it was, in an update or a delete.
    pub before: Option<Row<'a>>,
    /// The row as it is now, in a snapshot row, an insert or an update.
    pub after: Option<Row<'a>>,
    key: Value<'a>,
    /// `source`, `ts_ms`, `columns` and whatever else the envelope holds.
    rest: Row<'a>,
}

impl<'a> Event<'a> {
    /// Checks and indexes one line.
    pub fn parse(line: &'a str) -> Result<Self> {
        let mut scanner = Scanner::new(line);
        let (mut op, mut schema, mut table) = (None, None, None);
        let (mut before, mut after, mut key, mut rest) = (None, None, "[]", Row::new());
        scanner.object(|scanner, name| {
            match name.as_ref() {
                // `Head` would go by the first.
                "op" if op.is_some() => bail!("the event has two of op"),
                "schema" if schema.is_some() => bail!("the event has two of schema"),
                "table" if table.is_some() => bail!("the event has two of table"),
                "op" => op = Some(Op::scan(scanner)?),
                "schema" => schema = Some(scanner.string()?),
                "table" => table = Some(scanner.string()?),
                "before" => before = scan_image(scanner)?,
                "after" => after = scan_image(scanner)?,
                "key" => {
                    let start = scanner.position();
                    scanner.list(b'[', b']', |scanner| scanner.string().map(drop))?;
                    key = scanner.since(start);
                }
                _ => rest.push(name, Value::checked(scanner.value()?)),
            }
            Ok(())
        })?;
        scanner.end()?;
        let Head { op, schema, table } = Head::of(op, schema, table)?;
        let fits = match op {
            Op::Read | Op::Create => before.is_none() && after.is_some(),
            Op::Update => after.is_some(),
            Op::Delete => before.is_some() && after.is_none(),
            Op::Truncate | Op::Shape => before.is_none() && after.is_none(),
        };
        ensure!(fits, "the event's before and after do not fit its op {:?}", op.letter());
        Ok(Self { op, schema, table, before, after, key: Value::checked(key), rest })
    }

    /// The shape event for `shape`.
    pub fn of_shape(shape: &Shape) -> Result<Event<'static>> {
        let mut event = Event {
            op: Op::Shape,
            schema: Cow::default(),
            table: Cow::default(),
            before: None,
            after: None,
            key: Value::NULL,
            rest: Row::new(),
        };
        event.set_shape(shape)?;
        Ok(event)
    }

    /// The change from `before` to `after` in the table `shape`, with this event's `source`.
    ///
    /// It is an insert, an update or a delete as the images say, or `None` if there is neither.
    pub fn derive<'b>(
        &'b self,
        shape: &'b Shape,
        before: Option<Row<'b>>,
        after: Option<Row<'b>>,
    ) -> Option<Event<'b>> {
        let op = self.op_between(before.is_some(), after.is_some())?;
        let mut rest = Row::new();
        for (name, value) in self.rest.iter().filter(|(name, _)| !NOT_OF_ROWS.contains(name)) {
            rest.push(name.into(), value.borrowed());
        }
        let (schema, table) = (shape.name.schema.as_str().into(), shape.name.table.as_str().into());
        Some(Event { op, schema, table, before, after, key: key_json(&shape.key), rest })
    }

    pub(crate) fn op_between(&self, before: bool, after: bool) -> Option<Op> {
        match (before, after) {
            (true, true) => Some(Op::Update),
            (true, false) => Some(Op::Delete),
            (false, true) if self.op == Op::Read => Some(Op::Read),
            (false, true) => Some(Op::Create),
            (false, false) => None,
        }
    }

    /// The table's schema and name.
    pub fn table_name(&self) -> TableName {
        TableName::new(&self.schema, &self.table)
    }

    /// The names of the key's columns; none for a keyless table.
    pub fn key(&self) -> Vec<Cow<'_, str>> {
        let mut names = Vec::new();
        let scanned = Scanner::new(self.key.json()).list(b'[', b']', |scanner| {
            names.push(scanner.string()?);
            Ok(())
        });
        debug_assert!(scanned.is_ok(), "the key was checked when it was set");
        names
    }

    /// Gives the event the table name and key of `shape`.
    pub fn move_to(&mut self, shape: &Shape) {
        if self.schema != shape.name.schema {
            self.schema = shape.name.schema.clone().into();
        }
        if self.table != shape.name.table {
            self.table = shape.name.table.clone().into();
        }
        self.key = key_json(&shape.key);
    }

    /// Where the change came from: `connector`, `db`, `table`, `txId`, `ts_ms` and so on.
    pub fn source(&self) -> Result<Row<'_>> {
        Ok(self.object("source")?.unwrap_or_default())
    }

    /// The column values that a truncate is limited to, where one of several merged tables was
    /// truncated.
    pub fn scope(&self) -> Result<Option<Row<'_>>> {
        self.object("scope")
    }

    /// Limits a truncate to the rows with these values.
    pub fn set_scope(&mut self, scope: &Row) {
        self.rest.set_exact("scope", Value::checked(scope.to_json()));
    }

    /// Whether a plugin has [presumed](crate::RowContext::presume) that the targets hold `before`.
    pub fn is_presumed(&self) -> bool {
        self.rest.exact("presumed").is_some()
    }

    /// Says that the targets may or may not hold `before`; see [`is_presumed`](Self::is_presumed).
    pub fn set_presumed(&mut self) {
        self.rest.set_exact("presumed", true);
    }

    /// What a shape event says.
    pub fn shape(&self) -> Result<Shape> {
        let columns = self.rest.exact("columns").context("the shape event has no columns")?;
        let key = self.key().into_iter().map(Cow::into_owned).collect();
        let mut shape = Shape::new(self.table_name(), key, columns.to_serde()?);
        shape.renamed_from = self.rest.exact("renamed_from").map_or(Ok(None), Value::get)?;
        shape.rekeyed = self.rest.exact("rekeyed").is_some();
        shape.check()?;
        Ok(shape)
    }

    /// Makes this a shape event that says `shape`.
    pub fn set_shape(&mut self, shape: &Shape) -> Result<()> {
        shape.check()?;
        let is_blank = self.table.is_empty();
        let new_key = !is_blank && !shape.keeps_key(&self.key());
        match !shape.key.is_empty() && (shape.rekeyed || new_key) {
            true => self.rest.set_exact("rekeyed", true),
            false => drop(self.rest.remove("rekeyed")),
        }
        self.move_to(shape);
        (self.op, self.before, self.after) = (Op::Shape, None, None);
        self.rest.set_exact("columns", Value::from_serde(&shape.columns)?);
        match &shape.renamed_from {
            Some(name) => self.rest.set_exact("renamed_from", name.as_str()),
            None => drop(self.rest.remove("renamed_from")),
        }
        Ok(())
    }

    /// Names the row for a message, as in `SHOP.ORDERS (ORDER_ID=7) at scn 1234`.
    pub fn describe(&self) -> String {
        let mut text = self.table_name().to_string();
        if let Some(row) = self.after.as_ref().or(self.before.as_ref()) {
            let parts: Vec<String> = (self.key().iter())
                .filter_map(|name| Some(format!("{name}={}", row.exact(name)?)))
                .collect();
            if !parts.is_empty() {
                text += &format!(" ({})", parts.join(", "));
            }
        }
        let source = self.source().unwrap_or_default();
        if let Some(scn) = source.exact("scn") {
            text += &format!(" at SCN {}", scn.text());
        } else if let (Some(file), Some(offset)) = (source.exact("file"), source.exact("pos")) {
            text += &format!(" at {}:{offset}", file.text());
        }
        text
    }

    /// Appends the event to `out`, with its line feed.
    pub fn write_line(&self, out: &mut String) {
        out.push_str("{\"op\":\"");
        out.push(self.op.letter());
        out.push_str("\",\"schema\":");
        write_string(&self.schema, out);
        out.push_str(",\"table\":");
        write_string(&self.table, out);
        out.push_str(",\"key\":");
        out.push_str(self.key.json());
        for (member, image) in [(",\"before\":", &self.before), (",\"after\":", &self.after)] {
            out.push_str(member);
            match image {
                Some(row) => row.write(out),
                None => out.push_str("null"),
            }
        }
        if !self.rest.is_empty() {
            out.push(',');
            self.rest.write_members(out);
        }
        out.push_str("}\n");
    }

    fn object(&self, member: &str) -> Result<Option<Row<'_>>> {
        let value = self.rest.exact(member).filter(|value| !value.is_null());
        value.map(|value| Row::parse(value.json())).transpose()
    }
}

fn scan_image<'a>(scanner: &mut Scanner<'a>) -> Result<Option<Row<'a>>> {
    match scanner.peek() {
        Some(b'n') => scanner.word("null").map(|()| None),
        _ => Row::scan(scanner).map(Some),
    }
}

fn key_json(names: &[String]) -> Value<'static> {
    let mut json = String::with_capacity(32);
    json.push('[');
    for (index, name) in names.iter().enumerate() {
        if index > 0 {
            json.push(',');
        }
        write_string(name, &mut json);
    }
    json.push(']');
    Value::checked(json)
}

#[cfg(test)]
mod tests {
    use super::*;

    const UPDATE: &str = r#"{"op":"u","schema":"SHOP","table":"ORDERS","key":["ID"],"before":{"ID":4,"P":29.710},"after":{"ID":4,"P":30},"source":{"scn":"46"},"ts_ms":1,"later":[{}]}"#;

    #[test]
    fn an_untouched_event_comes_out_as_it_went_in() {
        let mut line = String::new();
        Event::parse(UPDATE).unwrap().write_line(&mut line);
        assert_eq!(line, format!("{UPDATE}\n"));
    }

    #[test]
    fn a_message_names_table_key_and_position() {
        assert_eq!(Event::parse(UPDATE).unwrap().describe(), "SHOP.ORDERS (ID=4) at SCN 46");
    }

    #[test]
    fn no_part_of_an_event_is_an_event() {
        for end in 0..UPDATE.len() {
            assert!(Event::parse(&UPDATE[..end]).is_err(), "{end}");
        }
    }

    #[test]
    fn images_must_fit_the_op() {
        for op in ["c", "d", "t"] {
            let line = UPDATE.replacen("\"u\"", &format!("\"{op}\""), 1);
            assert!(Event::parse(&line).unwrap_err().to_string().contains("do not fit"));
        }
    }
}
