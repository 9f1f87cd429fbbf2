//! Decodes one topic's messages into events of a single shape, even while its partitions are at
//! different points in the table's DDL history.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use cdc_core::event::TableShapes;
use cdc_debezium as debezium;
use cdc_debezium::{Decoded, Decoder, DecoderSettings, TablePreview};
use cdc_kafka_client::{Barrier, ShapeEntry, message};
use plugin_sdk::{Event, Op, Row, Shape, Value};
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;

use crate::barrier::ShapeStage;

#[derive(Debug, thiserror::Error)]
#[error(
    "it has no key, so its row's changes may be in any partition, and one that comes twice would \
     count twice. Set Debezium's message.key.columns, or capture the table with a pipeline of its \
     own, before Kafka"
)]
pub struct MissingKey;

pub struct TableDecoder {
    pub shape: Shape,
    /// The shape has changed since this was last cleared.
    pub is_altered: bool,
    /// This and `renamed` are copied from the [`ShapeStage`].
    pub barrier_ahead: Option<Barrier>,
    renamed: BTreeMap<String, String>,
    format: MessageFormat,
    line: String,
}

enum MessageFormat {
    /// Written by the Kafka sink. The text is the events' `routing_json`.
    CdcRun(Box<ShapeEntry>, String),
    Debezium(Box<DebeziumDecoders>),
}

struct DebeziumDecoders {
    settings: DecoderSettings,
    /// Each partition's decoder, with its latest shape.
    decoders: BTreeMap<i32, (Decoder, Option<Shape>)>,
    /// The timestamp of the newest message that set the columns' types.
    typed_at: i64,
}

pub enum MessageContent {
    /// The event is in [`TableDecoder::line`].
    Change(Op),
    /// Holds the row's key.
    Tombstone(Row<'static>),
    Truncate,
    Nothing,
}

impl TableDecoder {
    pub fn from_stage(ShapeStage { entry, barrier_ahead, renamed }: ShapeStage) -> Result<Self> {
        let (shape, routing) = (entry.shape.clone(), message::routing_json(&entry.shape)?);
        Ok(Self {
            shape,
            is_altered: false,
            barrier_ahead,
            renamed,
            format: MessageFormat::CdcRun(entry.into(), routing),
            line: String::new(),
        })
    }

    /// None unless the message is a Debezium change. `settings` builds the decoder's settings from
    /// the key's column names.
    pub fn from_message(
        message: &BorrowedMessage,
        settings: &dyn Fn(Vec<String>) -> Result<DecoderSettings>,
    ) -> Result<Option<Self>> {
        let Some(value) = message.payload() else { return Ok(None) };
        ensure!(
            message::version(message).is_none(),
            "cdc-run has written it, and the shapes topic says nothing of this topic; check `shapes_topic`"
        );
        let (text, key) =
            (message::text(value)?, message.key().map(decode_debezium_key).transpose());
        let names = key
            .as_ref()
            .ok()
            .into_iter()
            .flatten()
            .flat_map(|row| row.iter().map(|(name, _)| name.into()));
        let settings = settings(names.collect())?;
        let mut decoder = Decoder::new(settings.clone(), TablePreview::default());
        let Decoded { shape: Some((shape, _)), is_truncate: false, .. } =
            decoder.decode(text.as_bytes())?
        else {
            return Ok(None);
        };
        ensure!(key?.is_some() && !shape.key.is_empty(), MissingKey);
        let format = MessageFormat::Debezium(Box::new(DebeziumDecoders {
            settings,
            decoders: BTreeMap::new(),
            typed_at: i64::MIN,
        }));
        let (barrier_ahead, renamed) = Default::default();
        Ok(Some(Self {
            shape,
            is_altered: false,
            barrier_ahead,
            renamed,
            format,
            line: String::new(),
        }))
    }

    pub fn entry(&self) -> Option<&ShapeEntry> {
        match &self.format {
            MessageFormat::CdcRun(entry, _) => Some(entry),
            MessageFormat::Debezium(_) => None,
        }
    }

    /// The offset of the partition's first message that can belong to a current row.
    pub fn first_offset(&self, partition: i32) -> i64 {
        self.entry().map_or(0, |entry| entry.first_offset(partition))
    }

    /// The shape, marked with the column renames that the targets have yet to apply.
    pub fn shape_with_renames(&self) -> Shape {
        let mut shape = self.shape.clone();
        for column in &mut shape.columns {
            let renaming = self.renamed.iter().find(|(_, new)| **new == column.name);
            column.renamed_from = renaming.map(|(old, _)| old.clone());
        }
        shape
    }

    /// Switches to a later entry of the same table.
    pub fn update_entry(&mut self, newer: &ShapeEntry) {
        if let MessageFormat::CdcRun(entry, _) = &mut self.format {
            self.is_altered |= self.shape != newer.shape;
            (self.shape, **entry) = (newer.shape.clone(), newer.clone());
        }
    }

    /// Whether the message's entry in the shapes topic is yet to be read.
    pub fn is_outdated(&self, message: &BorrowedMessage) -> bool {
        self.entry().is_some_and(|entry| message::version(message) > Some(entry.version))
    }

    /// The event of the latest change.
    pub fn line(&self) -> &str {
        self.line.trim_end()
    }

    pub fn decode(&mut self, message: &BorrowedMessage) -> Result<MessageContent> {
        let Self { shape, is_altered, format, line, .. } = self;
        let key = || message.key().context(MissingKey);
        match (format, message.payload()) {
            (MessageFormat::CdcRun(entry, _), None) => {
                Ok(MessageContent::Tombstone(message::decode_key(key()?, entry)?))
            }
            (MessageFormat::CdcRun(entry, routing), Some(value)) => {
                Ok(match message::decode_value(message, value, (entry, routing), line)? {
                    // The first release wrote these, together with a fault that a resync has since
                    // cleared.
                    Op::Truncate => MessageContent::Nothing,
                    op => MessageContent::Change(op),
                })
            }
            (MessageFormat::Debezium(_), None) => {
                Ok(MessageContent::Tombstone(decode_debezium_key(key()?)?))
            }
            (MessageFormat::Debezium(debezium), Some(value)) => {
                debezium.decode(message, value, (shape, is_altered), line)
            }
        }
    }
}

impl DebeziumDecoders {
    fn decode(
        &mut self,
        message: &BorrowedMessage,
        value: &[u8],
        (merged, is_altered): (&mut Shape, &mut bool),
        line: &mut String,
    ) -> Result<MessageContent> {
        let (decoder, partition_shape) =
            (self.decoders.entry(message.partition())).or_insert_with(|| {
                (Decoder::new(self.settings.clone(), TablePreview::default()), None)
            });
        let text = message::text(value)?;
        let key = || decode_debezium_key(message.key().context(MissingKey)?);
        let Decoded { shape, change, is_truncate, .. } = decoder.decode(text.as_bytes())?;
        if let Some((shape, _)) = shape {
            ensure!(
                shape.name == merged.name,
                "it is of {}, and others in its topic are of {}; each table needs a topic of its own",
                shape.name,
                merged.name
            );
            let time = message.timestamp().to_millis().unwrap_or(0);
            // Each partition would repeat the DDL marks, and overwrite values that the others have
            // written.
            let shape = TableShapes::without_ddl_marks(&shape);
            *is_altered |= merge_columns(merged, &shape, time >= self.typed_at);
            (self.typed_at, *partition_shape) = (self.typed_at.max(time), Some(shape));
        }
        let Some((change, partition_shape)) =
            change.zip(partition_shape.as_ref()).filter(|_| !is_truncate)
        else {
            // A tombstone may have the wrapper too.
            let is_tombstone =
                !is_truncate && Row::parse(&text)?.exact("payload").is_some_and(Value::is_null);
            return Ok(match (is_truncate, is_tombstone) {
                (true, _) => MessageContent::Truncate,
                (_, true) => MessageContent::Tombstone(key()?),
                _ => MessageContent::Nothing,
            });
        };
        let (mut event, key) = (Event::parse_checked(change)?, key()?);
        for row in [&event.before, &event.after].into_iter().flatten() {
            ensure!(
                key.len() == merged.key.len()
                    && merged.key_of(&key).ok() == Some(merged.key_of(row)?),
                "its key is not its row's ({}), so that row's changes may be in any partition. Write \
                 keys and values with the same converter, and no transform of the key",
                merged.key.join(", ")
            );
        }
        // Fill the columns that DDL has added or dropped, and that this partition's shape lacks.
        for name in merged.column_names().filter(|name| {
            merged.columns.len() > partition_shape.columns.len()
                && partition_shape.exact(name).is_none()
        }) {
            event.after.iter_mut().for_each(|row| row.set_exact(name, Value::NULL));
        }
        line.clear();
        event.write_line(line);
        Ok(MessageContent::Change(event.op))
    }
}

fn decode_debezium_key(key: &[u8]) -> Result<Row<'static>> {
    message::text(key).and_then(|text| debezium::decode_key(&text)).context("its key")
}

/// Adds the columns of `shape` to `merged`, and returns whether that changed it. A newer shape's
/// types replace the known ones: they come from DDL, so they are not widened.
fn merge_columns(merged: &mut Shape, shape: &Shape, is_newer: bool) -> bool {
    let earlier = merged.columns.clone();
    for column in &shape.columns {
        match merged.columns.iter_mut().find(|known| known.name == column.name) {
            Some(known) if !column.untyped && (is_newer || known.untyped) => {
                known.clone_from(column)
            }
            Some(_) => {}
            None => merged.columns.push(column.clone()),
        }
    }
    merged
        .columns
        .iter_mut()
        .for_each(|column| column.nullable |= !merged.key.contains(&column.name));
    merged.columns != earlier
}

pub fn message_location(message: &BorrowedMessage) -> String {
    format!(
        "the message at offset {} of {}/{}",
        message.offset(),
        message.topic(),
        message.partition()
    )
}
