//! The messages that the sink writes: Debezium's envelope, and headers that only workers read.

use std::borrow::Cow;
use std::ffi::CStr;
use std::{ptr, slice};

use anyhow::{Context, Result, ensure};
use cdc_core::event::check_size;
use plugin_sdk::{Op, Row, Shape, Value};
use rdkafka::bindings::{rd_kafka_header_get_last, rd_kafka_message_headers};
use rdkafka::message::BorrowedMessage;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR as FINE;

use crate::Entry;

/// The [`Entry::version`].
pub const VERSION: &CStr = c"cdc-run.shape";
/// The columns of `after` that hold Debezium's placeholder, as a JSON array.
pub const ABSENT: &CStr = c"cdc-run.absent";
/// The name of the pipeline that has written it.
pub const PIPELINE: &CStr = c"cdc-run.pipeline";
/// Its `before` is not the key's last message: a resync has written it, or both images did not fit.
pub const REWRITTEN: &CStr = c"cdc-run.rewritten";
/// The members of an event that a message has not, or has in a place of their own.
const PLACED: [&str; 6] = ["op", "schema", "table", "key", "before", "after"];

#[expect(unsafe_code, reason = "the crate's own way panics at any name that is not UTF-8")]
pub fn header<'m>(message: &'m BorrowedMessage, name: &CStr) -> Option<&'m [u8]> {
    let (mut all, mut value, mut size) = (ptr::null_mut(), ptr::null(), 0);
    // SAFETY: the message owns its headers, and a value that is not null has `size` bytes.
    unsafe {
        let is_there = rd_kafka_message_headers(message.ptr(), &mut all) == FINE
            && rd_kafka_header_get_last(all, name.as_ptr(), &mut value, &mut size) == FINE;
        is_there
            .then(|| if value.is_null() { &[] } else { slice::from_raw_parts(value.cast(), size) })
    }
}

/// None for another program's message.
pub fn version(message: &BorrowedMessage) -> Option<i64> {
    str::from_utf8(header(message, VERSION)?).ok()?.parse().ok()
}

/// A key or a value as one line.
pub fn text(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let text = str::from_utf8(bytes).ok().map(|own| own.trim_start_matches('\u{feff}').trim());
    let text = text.filter(|own| own.starts_with('{'));
    let text = text.context("it is no JSON object; Avro and Protobuf are not read, so use Kafka Connect's JsonConverter")?;
    // In valid JSON a line break can only be white space.
    let has_breaks = memchr::memchr2(b'\n', b'\r', text.as_bytes()).is_some();
    Ok(if has_breaks { text.replace(['\n', '\r'], " ").into() } else { text.into() })
}

/// The key's or the envelope's members, without any wrapper.
fn unwrap<'t>(text: &'t str, entry: &Entry) -> Result<Row<'t>> {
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

/// The key of a message in the entry's topic, with today's names.
pub fn key(bytes: &[u8], entry: &Entry) -> Result<Row<'static>> {
    let text = text(bytes)?;
    let (members, mut key) = (unwrap(&text, entry)?, Row::new());
    for (written, name) in entry.key_names().iter().zip(&entry.shape.key) {
        key.set_exact(name, members.require(written)?.clone().into_owned());
    }
    Ok(key)
}

/// Appends each after a comma.
pub fn write_other_members(members: &Row, out: &mut String) {
    for (name, value) in members.iter().filter(|(name, _)| !PLACED.contains(name)) {
        out.push(',');
        Value::write_text(name, out);
        out.extend([":", value.json()]);
    }
}

/// `,"schema":…,"table":…,"key":[…]`
pub fn routing(Shape { name, key, .. }: &Shape) -> Result<String> {
    let [schema, table] = [&name.schema, &name.table].map(|own| Value::from(&**own));
    Ok(format!(
        r#","schema":{},"table":{},"key":{}"#,
        schema.json(),
        table.json(),
        serde_json::to_string(key)?
    ))
}

/// Makes `line` the event that a message of the entry's topic stands for, with today's columns.
pub fn read(
    message: &BorrowedMessage,
    value: &[u8],
    (entry, routing): (&Entry, &str),
    line: &mut String,
) -> Result<Op> {
    let version = version(message)
        .context("another program has written it, in a topic that a pipeline of cdc-run has")?;
    let text = text(value)?;
    let members = unwrap(&text, entry)?;
    let op = Op::of_letter(&members.require("op")?.text()).context("it has no such op")?;
    let image = |name| {
        members
            .exact(name)
            .filter(|own| !own.is_null())
            .map(|own| Row::parse(own.json()))
            .transpose()
    };
    let mut images = [image("before")?, image("after")?];
    ensure!(
        op != Op::Shape && op.fits(images[0].is_some(), images[1].is_some()),
        "its before and after do not fit its op"
    );
    if let (Some(absent), Some(after)) = (header(message, ABSENT), &mut images[1]) {
        let absent: Vec<String> = serde_json::from_slice(absent)?;
        after.retain(|name| absent.iter().all(|own| own != name));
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

/// A column that was added later is NULL in older rows. One with a default is the entry's `fault`.
fn upgrade(row: &mut Row, version: i64, entry @ Entry { shape, since, .. }: &Entry) {
    entry.rename_since(version, row);
    row.retain(|name| shape.exact(name).is_some());
    for name in shape.column_names() {
        if since.get(name).is_some_and(|own| *own > version) && row.exact(name).is_none() {
            row.set_exact(name, Value::NULL);
        }
    }
}
