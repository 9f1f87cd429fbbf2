//! Decodes Debezium's JSON messages into events. It also accepts the output of `--print`.

mod encoding;
mod envelope;
mod history;
mod keys;
mod table;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use cdc_core::config::TableSelector;
use cdc_core::event::{TableShapes, check_size};
use plugin_sdk::compact::append;
use plugin_sdk::{Event, Op, Row, Shape, TableMap, TableName, Value};
use schemars::JsonSchema;
use serde::Deserialize;

use self::encoding::ConnectSchema;
use self::envelope::{Envelope, NESTED_MEMBERS, object_member};
use self::history::ColumnHistory;
pub use self::keys::{ConfiguredKeys, InvalidKeys};
use self::table::{TableState, TypeSource, infer_column};

/// Whether PostgreSQL logs only a changed row's key, or all of its old values.
#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ReplicaIdentity {
    Default,
    Full,
}

#[derive(Clone)]
pub struct DecoderSettings {
    pub tables: TableSelector,
    pub keys: ConfiguredKeys,
    /// The table for events that name none.
    pub default_table: Option<TableName>,
    /// If false, PostgreSQL logs only an old row's key, and Debezium makes up the other values.
    pub postgres_logs_whole_rows: bool,
}

pub struct Decoder {
    settings: DecoderSettings,
    tables: TableMap<TableState>,
    histories: BTreeMap<TableName, ColumnHistory>,
    /// Gives the columns of tables whose messages have no schema.
    preview: TablePreview,
    transaction: String,
    line: String,
}

/// What reading ahead in the input has shown about its tables.
#[derive(Default)]
pub struct TablePreview {
    /// Each table's shape as of its first complete row.
    pub first_shapes: BTreeMap<TableName, Shape>,
    /// Each table with all the columns that it has had.
    pub merged: BTreeMap<TableName, Shape>,
    /// The tables for which [`Decoded::is_key_unknown`] was set.
    pub unknown_keys: Vec<TableName>,
}

/// The result of decoding one message.
#[derive(Default)]
pub struct Decoded<'d> {
    /// A shape to send before the change, and whether its table is new.
    pub shape: Option<(Shape, bool)>,
    pub change: Option<&'d str>,
    /// The change is in the same transaction as the previous one.
    pub continues_transaction: bool,
    /// Also set when there is no `change` because the table has had no rows.
    pub is_truncate: bool,
    /// Set with a shape if neither the message nor the settings say whether its table has a key.
    pub is_key_unknown: bool,
}

impl Decoder {
    pub fn new(settings: DecoderSettings, preview: TablePreview) -> Self {
        let (tables, histories, transaction, line) = Default::default();
        Self { settings, tables, histories, preview, transaction, line }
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
        let (outer, nested) = Row::parse_nested(text, NESTED_MEMBERS)
            .context("each line must be one JSON object: a message's value, without its key")?;
        let is_wrapped = outer.exact("op").is_none() && outer.exact("payload").is_some();
        let payload = outer.exact("payload").filter(|value| is_wrapped && !value.is_null());
        let payload =
            payload.map(|value| Row::parse_nested(value.json(), NESTED_MEMBERS)).transpose().ok();
        let payload = payload
            .context("`payload` is not a JSON object")
            .context("each line must be a message's value, and nothing else")?;
        let schema = outer.exact("schema").filter(|value| is_wrapped && !value.is_null());
        let (payload, nested_in_payload) = payload.unzip();
        let members = if is_wrapped {
            payload.as_ref().zip(nested_in_payload)
        } else {
            Some((&outer, nested))
        };
        let Some((members, [before, after, source])) = members else {
            return Ok(Decoded::default());
        };
        match Envelope::parse(members, source, schema.map(|schema| schema.json()))? {
            Some(envelope) => Ok(Decoded {
                is_truncate: envelope.op == Op::Truncate,
                ..self.decode_envelope(&envelope, [before, after], text)?
            }),
            None => Ok(Decoded::default()),
        }
    }

    fn decode_envelope(
        &mut self,
        envelope: &Envelope,
        images: [Option<Row>; 2],
        text: &str,
    ) -> Result<Decoded<'_>> {
        let Self { settings, tables, histories, preview, transaction, line } = self;
        let (schema, table) = envelope.name(settings.default_table.as_ref())?;
        let name = || TableName::new(&schema, &table);
        let known = tables.get(&schema, &table);
        if known.is_none() && !settings.tables.takes(&schema, &table) {
            return Ok(Decoded::default());
        }
        let (mut images, is_new, mut is_altered) =
            (envelope.images(images)?, known.is_none(), false);
        let mut is_key_unknown = false;
        if let Some((mut shape, type_source)) =
            new_definition(known, name, (envelope, text, &images), preview).with_context(name)?
        {
            let key = match envelope.key() {
                Some(key) => Some(key.to_serde().context("`key` is not a list of names")?),
                None => settings.keys.key_for(&shape)?,
            };
            (is_key_unknown, shape.key) = (key.is_none(), key.unwrap_or_default());
            if matches!(type_source, TypeSource::ConnectSchema(..)) {
                histories.entry(name()).or_default().mark_reused(&mut shape, envelope.time());
            }
            is_altered = known.is_none_or(|known| known.shape != shape);
            tables.insert(&name(), TableState::new(shape, type_source).with_context(name)?);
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
        let checked = envelope.database().map_or(Ok(()), |database| table.check_database(database));
        let checked = checked.and_then(|()| match &mut images {
            [Some(before), _]
                if envelope.is_from_postgres() && !settings.postgres_logs_whole_rows =>
            {
                table.keep_key(before)
            }
            // Without a `before`, a transform that rekeys the table could not tell that the key had
            // changed.
            [before @ None, Some(after)] if envelope.op == Op::Update => {
                table.keep_key(before.insert(after.clone()))
            }
            _ => Ok(()),
        });
        checked.with_context(|| table.shape.name.clone())?;
        let preview_shape = preview.merged.get(&table.shape.name);
        for image in images.iter_mut().rev().flatten() {
            is_altered |=
                table.decode_row(image, preview_shape).with_context(|| table.shape.name.clone())?;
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
        let continues_transaction = id.as_ref().is_some_and(|id| id.json() == transaction);
        if !continues_transaction {
            id.as_ref().map_or("", Value::json).clone_into(transaction);
        }
        Ok(Decoded {
            shape,
            change: Some(line),
            continues_transaction,
            is_key_unknown,
            ..Decoded::default()
        })
    }
}

/// Decodes a message's key, and converts its values to the form that events have.
pub fn decode_key(key: &str) -> Result<Row<'static>> {
    let outer = Row::parse(key)?;
    let schema =
        outer.exact("schema").filter(|value| value.is_null() || value.json().starts_with('{'));
    let Some((schema, mut row)) = schema.zip(object_member(&outer, "payload").ok().flatten())
    else {
        return Ok(outer.into_owned());
    };
    let schema: Option<ConnectSchema> = serde_json::from_str(schema.json())?;
    for (column, encoding) in schema.map(|schema| schema.fields()).transpose()?.unwrap_or_default()
    {
        if let Some(value) = encoding.decode(row.require(&column.name)?)? {
            row.set_exact(&column.name, value);
        }
    }
    Ok(row.into_owned())
}

/// Returns the table's columns if this message defines them, for the first time or with changes.
fn new_definition(
    known: Option<&TableState>,
    name: impl Fn() -> TableName,
    (envelope, text, images): (&Envelope, &str, &[Option<Row>; 2]),
    preview: &TablePreview,
) -> Result<Option<(Shape, TypeSource)>> {
    let shape = |columns| Shape::new(name(), Vec::new(), columns);
    Ok(match (known.map(|table| &table.type_source), envelope.schema) {
        _ if envelope.op == Op::Shape => {
            Some((Event::parse(text)?.shape()?, TypeSource::ShapeEvent))
        }
        (Some(TypeSource::ConnectSchema(known, _)), Some(schema)) if known == schema => None,
        (Some(TypeSource::ConnectSchema(..)) | None, Some(schema)) => {
            let columns = serde_json::from_str(schema).map_err(Into::into);
            let columns =
                columns.and_then(|schema: ConnectSchema| schema.columns()).context("the schema")?;
            let (columns, encodings) = columns.into_iter().unzip();
            Some((shape(columns), TypeSource::ConnectSchema(schema.into(), encodings)))
        }
        (Some(TypeSource::Values | TypeSource::ShapeEvent), None) => None,
        (Some(_), _) => anyhow::bail!(
            "some of its events have a schema and others none, so their dates and decimals would \
             differ; dump them all in one way"
        ),
        (None, None) => {
            let (name, row) = (name(), images.iter().flatten().next_back());
            let preview_shape = preview.merged.get(&name);
            let infer = |(name, value)| infer_column(name, value, preview_shape);
            let columns = match preview.first_shapes.get(&name) {
                Some(first) => {
                    Some(first.column_names().map(|name| infer((name, &Value::NULL))).collect())
                }
                None => row.map(|row| row.iter().map(infer).collect()),
            };
            columns.map(|columns| (shape(columns), TypeSource::Values))
        }
    })
}

fn write_change(
    (envelope, transaction): (&Envelope, Option<&Value>),
    table: &TableState,
    images: &[Option<Row>; 2],
    line: &mut String,
) -> Result<()> {
    line.clear();
    line.push_str("{\"op\":\"");
    line.extend([envelope.op.letter(), '"']);
    append(line, &table.routing_json);
    for (member, image) in [",\"before\":", ",\"after\":"].into_iter().zip(images) {
        line.push_str(member);
        match image {
            Some(row) => row.write(line),
            None => line.push_str("null"),
        }
    }
    envelope.write_other_members(transaction, line);
    line.push('}');
    check_size(line)?;
    Ok(())
}
