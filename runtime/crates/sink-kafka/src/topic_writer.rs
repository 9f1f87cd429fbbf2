//! Encodes one table's changes as messages, and sends each to its key's partition.

use anyhow::{Context, Result, bail, ensure};
use cdc_kafka_client::ShapeEntry;
use cdc_kafka_client::message::{
    ABSENT_HEADER, PIPELINE_HEADER, REWRITTEN_HEADER, VERSION_HEADER, write_other_members,
};
use cdc_sink_kit::compaction::describe_row;
use murmur2::{KAFKA_SEED, murmur2};
use plugin_sdk::{Event, Kind, Op, Row, Shape, Type, Value};
use rdkafka::message::{Header, OwnedHeaders};

use crate::connect_schema;
use crate::producer::{Producer, Record};

/// What Debezium writes for a value that the log lacks, and its base64.
const UNAVAILABLE: [&str; 2] =
    ["__debezium_unavailable_value", "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ=="];
/// An upper bound on the size of a message's headers and of its batch's header.
const OVERHEAD_BYTES: usize = 1024;

pub struct TopicWriter {
    pub name: String,
    pub entry: ShapeEntry,
    pub max_message_bytes: usize,
    /// A backfill is repairing the topic, so a message's `before` may not be the last `after`.
    is_unrepaired: bool,
    version: String,
    /// The members of `source` that the values' schema was made for, and that schema.
    schema: Option<(Vec<(String, Kind)>, String)>,
    value: String,
}

/// Encodes a row's key. Equal keys get the same bytes.
pub fn encode_key(entry: &ShapeEntry, row: &Row) -> Result<String> {
    let mut key = String::from("{");
    for (name, written) in entry.shape.key.iter().zip(entry.key_names()) {
        let value = row.require(name)?;
        ensure!(!value.is_null(), "the key column {name} is null");
        Value::write_text(written, &mut key);
        key.push(':');
        match value.kind() {
            Kind::String => Value::write_text(&value.text(), &mut key),
            _ => key.push_str(&value.canonical()),
        }
        key.push(',');
    }
    key.pop();
    Ok(key + "}")
}

/// Picks the same partition as the Java client does.
fn partition_of(key: &str, partitions: i32) -> i32 {
    (murmur2(key.as_bytes(), KAFKA_SEED) & 0x7fff_ffff).cast_signed() % partitions.max(1)
}

impl TopicWriter {
    pub fn new(
        name: String,
        entry: ShapeEntry,
        is_unrepaired: bool,
        max_message_bytes: usize,
    ) -> Self {
        let version = entry.version.to_string();
        Self {
            name,
            entry,
            max_message_bytes,
            is_unrepaired,
            version,
            schema: None,
            value: String::new(),
        }
    }

    pub fn send(&mut self, producer: &Producer, line: &str) -> Result<()> {
        let (members, event) = (Row::parse(line)?, Event::parse_checked(line)?);
        let key =
            |row: &Option<Row>| row.as_ref().map(|row| encode_key(&self.entry, row)).transpose();
        let keys = key(&event.before).and_then(|old| Ok((old, key(&event.after)?)));
        let (old, new) = keys.with_context(|| event.describe())?;
        let Event { op, before, after, .. } = event;
        match (old, new) {
            (Some(old), Some(new)) if old != new => {
                let shape = &self.entry.shape;
                if let Some((column, row)) =
                    after.as_ref().and_then(|row| Some((shape.first_absent(row)?, row)))
                {
                    bail!(
                        "{} has a new key, and its update does not carry {}. Drop that column with the rename plugin",
                        describe_row(shape, row),
                        column.name
                    );
                }
                self.send_change(producer, &old, (Op::Delete, before, None), &members)?;
                self.send_change(producer, &new, (Op::Create, None, after), &members)
            }
            (old, new) => {
                let key = new.or(old).context("a change has no row")?;
                self.send_change(producer, &key, (op, before, after), &members)
            }
        }
    }

    fn send_change(
        &mut self,
        producer: &Producer,
        key: &str,
        (op, mut before, mut after): (Op, Option<Row>, Option<Row>),
        members: &Row,
    ) -> Result<()> {
        let mut headers = OwnedHeaders::new()
            .insert(Header { key: VERSION_HEADER.to_str()?, value: Some(&self.version) })
            .insert(Header { key: PIPELINE_HEADER.to_str()?, value: Some(&self.entry.pipeline) });
        if let Some(row) = after
            .as_mut()
            .filter(|row| op == Op::Update && self.entry.shape.first_absent(row).is_some())
        {
            let absent = serde_json::to_string(&fill_absent(&self.entry.shape, row)?)?;
            headers = headers.insert(Header { key: ABSENT_HEADER.to_str()?, value: Some(&absent) });
        }
        let schema = self.entry.key_schema.as_ref();
        let wrapped = schema.map(|schema| format!(r#"{{"schema":{schema},"payload":{key}}}"#));
        let key = wrapped.as_deref().unwrap_or(key);
        self.write_value(op, [&before, &after], members)?;
        // If both images do not fit, `before` keeps only the key, so that any accepted row can be
        // updated.
        let is_too_large = key.len() + self.value.len() + OVERHEAD_BYTES > self.max_message_bytes;
        let cut = before.as_mut().filter(|_| is_too_large).map(|old| {
            old.retain(|name| self.entry.shape.key.iter().any(|key| key == name));
        });
        if cut.is_some() {
            self.write_value(op, [&before, &after], members)?;
        }
        if self.is_unrepaired || cut.is_some() {
            headers = headers.insert(Header { key: REWRITTEN_HEADER.to_str()?, value: Some("") });
        }
        let record =
            || Record::to(&self.name).key(key).partition(partition_of(key, self.entry.partitions));
        producer.send(record().payload(&self.value).headers(headers))?;
        if op == Op::Delete { producer.send(record()) } else { Ok(()) }
    }

    fn write_value(&mut self, op: Op, images: [&Option<Row>; 2], members: &Row) -> Result<()> {
        let Self { name, entry: ShapeEntry { shape, key_schema, .. }, schema, value, .. } = self;
        value.clear();
        if key_schema.is_some() {
            let source = members.exact("source").filter(|value| !value.is_null());
            let source =
                source.map(|value| Row::parse(value.json())).transpose()?.unwrap_or_default();
            let kinds = || source.iter().map(|(name, value)| (name, value.kind()));
            schema.take_if(|(known, _)| {
                known.len() != source.len()
                    || kinds()
                        .zip(known.iter())
                        .any(|(member, (name, kind))| member != (name, *kind))
            });
            let (_, schema) = schema.get_or_insert_with(|| {
                (
                    kinds().map(|(name, kind)| (name.into(), kind)).collect(),
                    connect_schema::for_envelope(name, shape, &source),
                )
            });
            value.extend([r#"{"schema":"#, schema, r#","payload":"#]);
        }
        for (member, image) in ["{\"before\":", ",\"after\":"].into_iter().zip(images) {
            value.push_str(member);
            match image {
                Some(row) => row.write(value),
                None => value.push_str("null"),
            }
        }
        value.push_str(",\"op\":\"");
        value.extend([op.letter(), '"']);
        write_other_members(members, value);
        value.push_str(if key_schema.is_some() { "}}" } else { "}" });
        Ok(())
    }
}

/// Puts Debezium's placeholder in the missing columns, which another program would read as NULL.
/// Returns their names.
fn fill_absent<'s>(shape: &'s Shape, row: &mut Row) -> Result<Vec<&'s str>> {
    let mut names = Vec::new();
    while let Some(column) = shape.first_absent(row) {
        let placeholder = match column.kind {
            Type::Text | Type::Json => UNAVAILABLE[0],
            Type::Bytes => UNAVAILABLE[1],
            _ => bail!(
                "the update of {} does not carry {}, and a topic needs whole rows. Have the source log all columns",
                describe_row(shape, row),
                column.name
            ),
        };
        row.set_exact(&column.name, placeholder);
        names.push(&*column.name);
    }
    Ok(names)
}
