//! Debezium's JSON messages as events. What `--print` writes is taken too.

mod encoding;
mod envelope;
mod history;
mod keys;
mod table;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use cdc_core::config::TableSelector;
use cdc_core::event::{TableShapes, check_size};
use plugin_sdk::{Event, Op, Row, Shape, TableMap, TableName, Value};

use self::encoding::Schema;
use self::envelope::{Envelope, object};
use self::history::ColumnHistory;
pub use self::keys::{Keys, WrongKeys};
use self::table::{Table, Typing, guess_column};

#[derive(Clone)]
pub struct Settings {
    pub tables: TableSelector,
    pub keys: Keys,
    /// The table of the events that name none.
    pub unnamed: Option<TableName>,
    /// Else PostgreSQL logs only an old row's key, and Debezium makes up the rest.
    pub postgres_logs_whole_rows: bool,
}

pub struct Decoder {
    settings: Settings,
    tables: TableMap<Table>,
    histories: BTreeMap<TableName, ColumnHistory>,
    /// What a look ahead has shown of the tables that have no schema.
    outlook: Outlook,
    transaction: String,
    line: String,
}

#[derive(Default)]
pub struct Outlook {
    /// As of each table's first whole row.
    pub first: BTreeMap<TableName, Shape>,
    /// With all the columns that it has had.
    pub united: BTreeMap<TableName, Shape>,
    /// As [`Decoded::is_key_unknown`].
    pub unknown_keys: Vec<TableName>,
}

/// What one message comes to.
#[derive(Default)]
pub struct Decoded<'d> {
    /// A shape that must go first, and whether its table is new.
    pub shape: Option<(Shape, bool)>,
    pub change: Option<&'d str>,
    /// It is of the same transaction as the change before.
    pub goes_on: bool,
    /// Also where there is no change, as its table has had no rows.
    pub is_truncate: bool,
    /// With a shape: neither the message nor the settings say whether its table has a key.
    pub is_key_unknown: bool,
}

impl Decoder {
    pub fn new(settings: Settings, outlook: Outlook) -> Self {
        let (tables, histories, transaction, line) = Default::default();
        Self { settings, tables, histories, outlook, transaction, line }
    }

    pub fn shapes(&self) -> Vec<Shape> {
        self.tables.values().map(|table| TableShapes::without_ddl_marks(&table.shape)).collect()
    }

    pub fn decode(&mut self, message: &[u8]) -> Result<Decoded<'_>> {
        let text = str::from_utf8(message)
            .context("the line is not UTF-8; the file must be uncompressed JSON Lines in UTF-8")?;
        // A tombstone.
        if text.eq_ignore_ascii_case("null") {
            return Ok(Decoded::default());
        }
        let outer = Row::parse(text)
            .context("each line must be one JSON object: a message's value, without its key")?;
        let is_wrapped = outer.exact("op").is_none() && outer.exact("payload").is_some();
        let payload = is_wrapped.then(|| object(&outer, "payload")).transpose();
        let payload = payload.context("each line must be a message's value, and nothing else")?;
        let schema = outer.exact("schema").filter(|own| is_wrapped && !own.is_null());
        let members = payload.as_ref().map_or(Some(&outer), Option::as_ref);
        let envelope = members.map(|own| Envelope::of(own, schema.map(|own| own.json())));
        match envelope.transpose()?.flatten() {
            Some(envelope) => Ok(Decoded {
                is_truncate: envelope.op == Op::Truncate,
                ..self.take(&envelope, text)?
            }),
            None => Ok(Decoded::default()),
        }
    }

    fn take(&mut self, envelope: &Envelope, text: &str) -> Result<Decoded<'_>> {
        let Self { settings, tables, histories, outlook, transaction, line } = self;
        let (schema, table) = envelope.name(settings.unnamed.as_ref())?;
        let name = || TableName::new(&schema, &table);
        let known = tables.get(&schema, &table);
        if known.is_none() && !settings.tables.takes(&schema, &table) {
            return Ok(Decoded::default());
        }
        let (mut images, is_new, mut is_altered) = (envelope.images()?, known.is_none(), false);
        let mut is_key_unknown = false;
        if let Some((mut shape, typing)) =
            redefine(known, name, (envelope, text, &images), outlook).with_context(name)?
        {
            let key = match envelope.key() {
                Some(key) => Some(key.to_serde().context("`key` is not a list of names")?),
                None => settings.keys.of(&shape)?,
            };
            (is_key_unknown, shape.key) = (key.is_none(), key.unwrap_or_default());
            if matches!(typing, Typing::Schema(..)) {
                histories.entry(name()).or_default().mark_reused(&mut shape, envelope.time());
            }
            is_altered = known.is_none_or(|known| known.shape != shape);
            tables.insert(&name(), Table::new(shape, typing).with_context(name)?);
        }
        // The truncate of a table that has had no rows.
        let Some(table) = tables.get_mut(&schema, &table) else {
            return Ok(Decoded::default());
        };
        ensure!(
            envelope.key().is_none_or(|key| key.json() == table.key_json
                || key.to_serde::<Vec<String>>().is_ok_and(|key| key == table.shape.key)),
            "the event has another `key` than the earlier ones of {}",
            table.shape.name
        );
        let checked = envelope.database().map_or(Ok(()), |own| table.check_database(own));
        let checked = checked.and_then(|()| match &mut images {
            [Some(before), _]
                if envelope.is_from_postgres() && !settings.postgres_logs_whole_rows =>
            {
                table.keep_key(before)
            }
            // With none, a transform that gives another key could not tell that it had changed.
            [before @ None, Some(after)] if envelope.op == Op::Update => {
                table.keep_key(before.insert(after.clone()))
            }
            _ => Ok(()),
        });
        checked.with_context(|| table.shape.name.clone())?;
        let later = outlook.united.get(&table.shape.name);
        for image in images.iter_mut().rev().flatten() {
            is_altered |= table.take(image, later).with_context(|| table.shape.name.clone())?;
        }
        let shape = is_altered.then(|| (table.shape.clone(), is_new));
        if is_altered {
            table.shape = TableShapes::without_ddl_marks(&table.shape);
        }
        if envelope.op == Op::Shape {
            return Ok(Decoded { shape, is_key_unknown, ..Decoded::default() });
        }
        let id = envelope.transaction();
        write_change((envelope, id.as_ref()), table, &images, line)?;
        let goes_on = id.as_ref().is_some_and(|id| id.json() == transaction);
        if !goes_on {
            id.as_ref().map_or("", Value::json).clone_into(transaction);
        }
        Ok(Decoded { shape, change: Some(line), goes_on, is_key_unknown, ..Decoded::default() })
    }
}

/// A message's key, with the values that events have.
pub fn decode_key(key: &str) -> Result<Row<'static>> {
    let outer = Row::parse(key)?;
    let schema = outer.exact("schema").filter(|own| own.is_null() || own.json().starts_with('{'));
    let Some((schema, mut row)) = schema.zip(object(&outer, "payload").ok().flatten()) else {
        return Ok(outer.into_owned());
    };
    let schema: Option<Schema> = serde_json::from_str(schema.json())?;
    for (column, encoding) in schema.map(|own| own.fields()).transpose()?.unwrap_or_default() {
        if let Some(value) = encoding.decode(row.require(&column.name)?)? {
            row.set_exact(&column.name, value);
        }
    }
    Ok(row.into_owned())
}

/// The table's columns, where this message is the first to say what they are, or says it anew.
fn redefine(
    known: Option<&Table>,
    name: impl Fn() -> TableName,
    (envelope, text, images): (&Envelope, &str, &[Option<Row>; 2]),
    outlook: &Outlook,
) -> Result<Option<(Shape, Typing)>> {
    let shape = |columns| Shape::new(name(), Vec::new(), columns);
    Ok(match (known.map(|table| &table.typing), envelope.schema) {
        _ if envelope.op == Op::Shape => Some((Event::parse(text)?.shape()?, Typing::ShapeEvent)),
        (Some(Typing::Schema(known, _)), Some(schema)) if known == schema => None,
        (Some(Typing::Schema(..)) | None, Some(schema)) => {
            let columns = serde_json::from_str(schema).map_err(Into::into);
            let columns = columns.and_then(|own: Schema| own.columns()).context("the schema")?;
            let (columns, encodings) = columns.into_iter().unzip();
            Some((shape(columns), Typing::Schema(schema.into(), encodings)))
        }
        (Some(Typing::Values | Typing::ShapeEvent), None) => None,
        (Some(_), _) => anyhow::bail!(
            "some of its events have a schema and others none, so their dates and decimals would \
             differ; dump them all in one way"
        ),
        (None, None) => {
            let (name, row) = (name(), images.iter().flatten().next_back());
            let later = outlook.united.get(&name);
            let guess = |(name, value)| guess_column(name, value, later);
            let columns = match outlook.first.get(&name) {
                Some(first) => {
                    Some(first.column_names().map(|name| guess((name, &Value::NULL))).collect())
                }
                None => row.map(|row| row.iter().map(guess).collect()),
            };
            columns.map(|columns| (shape(columns), Typing::Values))
        }
    })
}

fn write_change(
    (envelope, transaction): (&Envelope, Option<&Value>),
    table: &Table,
    images: &[Option<Row>; 2],
    line: &mut String,
) -> Result<()> {
    line.clear();
    line.push_str("{\"op\":\"");
    line.extend([envelope.op.letter(), '"']);
    line.push_str(&table.routing_json);
    for (member, image) in [",\"before\":", ",\"after\":"].into_iter().zip(images) {
        line.push_str(member);
        match image {
            Some(row) => row.write(line),
            None => line.push_str("null"),
        }
    }
    envelope.write_rest(transaction, line);
    line.push('}');
    check_size(line)?;
    Ok(())
}
