//! Reads the Kafka sink's messages: Debezium's envelope, with headers that only workers use.

use std::borrow::Cow;
use std::ffi::CStr;
use std::{ptr, slice};

use anyhow::{Context, Result, ensure};
use cdc_core::event::check_size;
use plugin_sdk::{Op, Row, Shape, Value};
use rdkafka::bindings::{rd_kafka_header_get_last, rd_kafka_message_headers};
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR as NO_ERROR;

use crate::ShapeEntry;

/// The header with the [`ShapeEntry::version`] that the message was written under.
pub const VERSION_HEADER: &CStr = c"cdc-run.shape";
/// The header that lists, as a JSON array, the columns of `after` that hold Debezium's placeholder.
pub const ABSENT_HEADER: &CStr = c"cdc-run.absent";
/// The header with the name of the pipeline that wrote the message.
pub const PIPELINE_HEADER: &CStr = c"cdc-run.pipeline";
/// The header that marks a message whose `before` is not the key's previous value: a resync wrote
/// it, or it had no room for both images.
pub const REWRITTEN_HEADER: &CStr = c"cdc-run.rewritten";
/// The members of an event that a message omits, or writes separately.
const SEPARATE_MEMBERS: [&str; 6] = ["op", "schema", "table", "key", "before", "after"];

#[expect(unsafe_code, reason = "the crate's own way panics at any name that is not UTF-8")]
pub fn header<'m>(message: &'m BorrowedMessage, name: &CStr) -> Option<&'m [u8]> {
    let (mut all, mut value, mut size) = (ptr::null_mut(), ptr::null(), 0);
    // SAFETY: the message owns its headers, and a value that is not null has `size` bytes.
    unsafe {
        let is_there = rd_kafka_message_headers(message.ptr(), &mut all) == NO_ERROR
            && rd_kafka_header_get_last(all, name.as_ptr(), &mut value, &mut size) == NO_ERROR;
        is_there
            .then(|| if value.is_null() { &[] } else { slice::from_raw_parts(value.cast(), size) })
    }
}

/// None for a message that another program wrote.
pub fn version(message: &BorrowedMessage) -> Option<i64> {
    str::from_utf8(header(message, VERSION_HEADER)?).ok()?.parse().ok()
}

/// Returns a key or a value as one line of JSON.
pub fn text(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let text = str::from_utf8(bytes).ok().map(|text| text.trim_start_matches('\u{feff}').trim());
    let text = text.filter(|text| text.starts_with('{'));
    let text = text.context("it is no JSON object; Avro and Protobuf are not read, so use Kafka Connect's JsonConverter")?;
    // In valid JSON a line break can only be white space.
    let has_breaks = memchr::memchr2(b'\n', b'\r', text.as_bytes()).is_some();
    Ok(if has_breaks { text.replace(['\n', '\r'], " ").into() } else { text.into() })
}

/// Parses a key or an envelope, and removes Kafka Connect's schema wrapper if the topic uses it.
fn parse_payload<'t>(text: &'t str, entry: &ShapeEntry) -> Result<Row<'t>> {
    #[derive(serde::Deserialize)]
    struct Wrapper<'w> {
        #[serde(borrow)]
        payload: &'w serde_json::value::RawValue,
    }
    match entry.key_schema {
        Some(_) => Row::parse(serde_json::from_str::<Wrapper>(text)?.payload.get()),
        None => Row::parse(text),
    }
}

/// Parses a message's key, and gives its columns their current names.
pub fn decode_key(bytes: &[u8], entry: &ShapeEntry) -> Result<Row<'static>> {
    let text = text(bytes)?;
    let (members, mut key) = (parse_payload(&text, entry)?, Row::new());
    for (written, name) in entry.key_names().iter().zip(&entry.shape.key) {
        key.set_exact(name, members.require(written)?.clone().into_owned());
    }
    Ok(key)
}

/// Appends the members that are not written separately, each after a comma.
pub fn write_other_members(members: &Row, out: &mut String) {
    for (name, value) in members.iter().filter(|(name, _)| !SEPARATE_MEMBERS.contains(name)) {
        out.push(',');
        Value::write_text(name, out);
        out.extend([":", value.json()]);
    }
}

/// Returns the part of an event that names its table: `,"schema":…,"table":…,"key":[…]`
pub fn routing_json(Shape { name, key, .. }: &Shape) -> Result<String> {
    let [schema, table] = [&name.schema, &name.table].map(|part| Value::from(&**part));
    Ok(format!(
        r#","schema":{},"table":{},"key":{}"#,
        schema.json(),
        table.json(),
        serde_json::to_string(key)?
    ))
}

/// Decodes a message into `line`, as an event with the table's current columns.
pub fn decode_value(
    message: &BorrowedMessage,
    value: &[u8],
    (entry, routing): (&ShapeEntry, &str),
    line: &mut String,
) -> Result<Op> {
    let version = version(message)
        .context("another program has written it, in a topic that a pipeline of cdc-run has")?;
    let text = text(value)?;
    let members = parse_payload(&text, entry)?;
    let op = Op::of_letter(&members.require("op")?.text()).context("it has no such op")?;
    let image = |name| {
        members
            .exact(name)
            .filter(|value| !value.is_null())
            .map(|value| Row::parse(value.json()))
            .transpose()
    };
    let mut images = [image("before")?, image("after")?];
    ensure!(
        op != Op::Shape && op.fits(images[0].is_some(), images[1].is_some()),
        "its before and after do not fit its op"
    );
    if let (Some(absent), Some(after)) = (header(message, ABSENT_HEADER), &mut images[1]) {
        let absent: Vec<String> = serde_json::from_slice(absent)?;
        after.retain(|name| absent.iter().all(|column| column != name));
    }
    line.clear();
    line.push_str("{\"op\":\"");
    line.extend([op.letter(), '"']);
    line.push_str(routing);
    for (member, mut image) in [",\"before\":", ",\"after\":"].into_iter().zip(images) {
        line.push_str(member);
        image
            .iter_mut()
            .filter(|_| version < entry.version)
            .for_each(|row| upgrade(row, version, entry));
        match image {
            Some(row) => row.write(line),
            None => line.push_str("null"),
        }
    }
    write_other_members(&members, line);
    line.push('}');
    check_size(line)?;
    Ok(op)
}

/// Converts an older row to the current shape. A column that was added later is NULL; adding one
/// with a default sets the entry's `fault` instead.
fn upgrade(
    row: &mut Row,
    version: i64,
    entry @ ShapeEntry { shape, column_versions, .. }: &ShapeEntry,
) {
    entry.rename_since(version, row);
    row.retain(|name| shape.exact(name).is_some());
    for name in shape.column_names() {
        if column_versions.get(name).is_some_and(|added| *added > version)
            && row.exact(name).is_none()
        {
            row.set_exact(name, Value::NULL);
        }
    }
}
