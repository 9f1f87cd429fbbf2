//! One topic's messages as events, all under one shape, though its partitions are at other DDL.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use cdc_core::event::TableShapes;
use cdc_debezium as debezium;
use cdc_debezium::{Decoded, Decoder, Outlook, Settings};
use cdc_kafka_client::{Barrier, Entry, message};
use plugin_sdk::{Event, Op, Row, Shape, Value};
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;

use crate::barrier::Stage;

#[derive(Debug, thiserror::Error)]
#[error(
    "it has no key, so its row's changes may be in any partition, and one that comes twice would \
     count twice. Set Debezium's message.key.columns, or capture the table with a pipeline of its \
     own, before Kafka"
)]
pub struct Keyless;

pub struct Table {
    pub shape: Shape,
    /// The shape has changed since this was last cleared.
    pub is_altered: bool,
    /// As the [`Stage`] has them.
    pub ahead: Option<Barrier>,
    renamed: BTreeMap<String, String>,
    writer: Writer,
    line: String,
}

enum Writer {
    /// With the events' routing.
    Own(Box<Entry>, String),
    Debezium(Box<Debezium>),
}

struct Debezium {
    settings: Settings,
    /// By partition, each with its latest shape.
    decoders: BTreeMap<i32, (Decoder, Option<Shape>)>,
    /// The time of the newest message that has given the columns their types.
    typed_at: i64,
}

pub enum Content {
    /// The table's `line` has it.
    Change(Op),
    /// With the row's key.
    Tombstone(Row<'static>),
    Truncate,
    Nothing,
}

impl Table {
    pub fn of_stage(Stage { entry, ahead, renamed }: Stage) -> Result<Self> {
        let (shape, routing) = (entry.shape.clone(), message::routing(&entry.shape)?);
        Ok(Self {
            shape,
            is_altered: false,
            ahead,
            renamed,
            writer: Writer::Own(entry.into(), routing),
            line: String::new(),
        })
    }

    /// None unless the message is a change of Debezium's. `settings` makes them for a key's columns.
    pub fn of_message(
        message: &BorrowedMessage,
        settings: &dyn Fn(Vec<String>) -> Result<Settings>,
    ) -> Result<Option<Self>> {
        let Some(value) = message.payload() else { return Ok(None) };
        ensure!(
            message::version(message).is_none(),
            "cdc-run has written it, and the shapes topic says nothing of this topic; check `shapes_topic`"
        );
        let (text, key) = (message::text(value)?, message.key().map(key_of_debezium).transpose());
        let names = key
            .as_ref()
            .ok()
            .into_iter()
            .flatten()
            .flat_map(|row| row.iter().map(|(name, _)| name.into()));
        let settings = settings(names.collect())?;
        let mut decoder = Decoder::new(settings.clone(), Outlook::default());
        let Decoded { shape: Some((shape, _)), is_truncate: false, .. } =
            decoder.decode(text.as_bytes())?
        else {
            return Ok(None);
        };
        ensure!(key?.is_some() && !shape.key.is_empty(), Keyless);
        let writer = Writer::Debezium(Box::new(Debezium {
            settings,
            decoders: BTreeMap::new(),
            typed_at: i64::MIN,
        }));
        let (ahead, renamed) = Default::default();
        Ok(Some(Self { shape, is_altered: false, ahead, renamed, writer, line: String::new() }))
    }

    pub fn entry(&self) -> Option<&Entry> {
        match &self.writer {
            Writer::Own(entry, _) => Some(entry),
            Writer::Debezium(_) => None,
        }
    }

    /// Of the first message in the partition that can be of a present row.
    pub fn first_offset(&self, partition: i32) -> i64 {
        self.entry().map_or(0, |entry| entry.first_offset(partition))
    }

    /// With the renamings that the targets have yet to follow.
    pub fn opening_shape(&self) -> Shape {
        let mut shape = self.shape.clone();
        for column in &mut shape.columns {
            let renaming = self.renamed.iter().find(|(_, new)| **new == column.name);
            column.renamed_from = renaming.map(|(old, _)| old.clone());
        }
        shape
    }

    /// Takes a later entry of the same table.
    pub fn follow(&mut self, newer: &Entry) {
        if let Writer::Own(entry, _) = &mut self.writer {
            self.is_altered |= self.shape != newer.shape;
            (self.shape, **entry) = (newer.shape.clone(), newer.clone());
        }
    }

    /// Whether the message's entry in the shapes topic is yet to be read.
    pub fn is_behind(&self, message: &BorrowedMessage) -> bool {
        self.entry().is_some_and(|entry| message::version(message) > Some(entry.version))
    }

    /// The event of the latest change.
    pub fn line(&self) -> &str {
        self.line.trim_end()
    }

    pub fn read(&mut self, message: &BorrowedMessage) -> Result<Content> {
        let Self { shape, is_altered, writer, line, .. } = self;
        let key = || message.key().context(Keyless);
        match (writer, message.payload()) {
            (Writer::Own(entry, _), None) => Ok(Content::Tombstone(message::key(key()?, entry)?)),
            (Writer::Own(entry, routing), Some(value)) => {
                Ok(match message::read(message, value, (entry, routing), line)? {
                    // The first release wrote these, with a fault that a resync has cured since.
                    Op::Truncate => Content::Nothing,
                    op => Content::Change(op),
                })
            }
            (Writer::Debezium(_), None) => Ok(Content::Tombstone(key_of_debezium(key()?)?)),
            (Writer::Debezium(debezium), Some(value)) => {
                debezium.read(message, value, (shape, is_altered), line)
            }
        }
    }
}

impl Debezium {
    fn read(
        &mut self,
        message: &BorrowedMessage,
        value: &[u8],
        (united, is_altered): (&mut Shape, &mut bool),
        line: &mut String,
    ) -> Result<Content> {
        let (decoder, own) = (self.decoders.entry(message.partition()))
            .or_insert_with(|| (Decoder::new(self.settings.clone(), Outlook::default()), None));
        let text = message::text(value)?;
        let key = || key_of_debezium(message.key().context(Keyless)?);
        let Decoded { shape, change, is_truncate, .. } = decoder.decode(text.as_bytes())?;
        if let Some((shape, _)) = shape {
            ensure!(
                shape.name == united.name,
                "it is of {}, and others in its topic are of {}; each table needs a topic of its own",
                shape.name,
                united.name
            );
            let time = message.timestamp().to_millis().unwrap_or(0);
            // Each partition would bring its marks again, over values that the others have written.
            let shape = TableShapes::without_ddl_marks(&shape);
            *is_altered |= unite(united, &shape, time >= self.typed_at);
            (self.typed_at, *own) = (self.typed_at.max(time), Some(shape));
        }
        let Some((change, own)) = change.zip(own.as_ref()).filter(|_| !is_truncate) else {
            // A tombstone may have the wrapper too.
            let is_tombstone =
                !is_truncate && Row::parse(&text)?.exact("payload").is_some_and(Value::is_null);
            return Ok(match (is_truncate, is_tombstone) {
                (true, _) => Content::Truncate,
                (_, true) => Content::Tombstone(key()?),
                _ => Content::Nothing,
            });
        };
        let (mut event, key) = (Event::parse_checked(change)?, key()?);
        for row in [&event.before, &event.after].into_iter().flatten() {
            ensure!(
                key.len() == united.key.len()
                    && united.key_of(&key).ok() == Some(united.key_of(row)?),
                "its key is not its row's ({}), so that row's changes may be in any partition. Write \
                 keys and values with the same converter, and no transform of the key",
                united.key.join(", ")
            );
        }
        // DDL has added them since, or has dropped them.
        for name in united
            .column_names()
            .filter(|name| united.columns.len() > own.columns.len() && own.exact(name).is_none())
        {
            event.after.iter_mut().for_each(|row| row.set_exact(name, Value::NULL));
        }
        line.clear();
        event.write_line(line);
        Ok(Content::Change(event.op))
    }
}

fn key_of_debezium(key: &[u8]) -> Result<Row<'static>> {
    message::text(key).and_then(|own| debezium::decode_key(&own)).context("its key")
}

/// Says whether that has changed `united`. Only what `is_newer` changes a type.
fn unite(united: &mut Shape, shape: &Shape, is_newer: bool) -> bool {
    let earlier = united.columns.clone();
    for column in &shape.columns {
        match united.columns.iter_mut().find(|own| own.name == column.name) {
            Some(own) if !column.untyped && (is_newer || own.untyped) => own.clone_from(column),
            Some(_) => {}
            None => united.columns.push(column.clone()),
        }
    }
    united.columns.iter_mut().for_each(|own| own.nullable |= !united.key.contains(&own.name));
    united.columns != earlier
}
