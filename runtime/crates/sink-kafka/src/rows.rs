//! Reads a topic's current rows, which are the last message of each key.

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Context, Result};
use cdc_core::spill::SpillMap;
use cdc_kafka_client::{Cluster, Fetcher, ShapeEntry, message};
use plugin_sdk::{Event, Op, Row};
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;

use crate::READER_GROUP;
use crate::topic_writer::encode_key;

/// Calls `on_row` with the JSON of each row that the entry's pipeline wrote. Rows that do not fit
/// in memory spill to `scratch`.
pub fn for_each(
    cluster: &Cluster,
    (topic, entry): (&str, &ShapeEntry),
    scratch: &Path,
    mut on_row: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    let starts =
        cluster.start_offsets((0..entry.partitions).map(|number| (topic.to_owned(), number)))?;
    let starts = starts
        .into_iter()
        .map(|((_, number), start)| (number, start.max(entry.first_row_offset(number))));
    let (mut rows, routing, mut line) =
        (SpillMap::new(scratch), message::routing_json(&entry.shape)?, String::new());
    Fetcher::new(cluster, READER_GROUP)?.read_to_end(
        cluster,
        topic,
        starts.collect(),
        |message| {
            let location =
                || format!("offset {} of {topic}/{}", message.offset(), message.partition());
            apply_message(&mut rows, message, (entry, &routing), &mut line)
                .with_context(location)?;
            Ok(true)
        },
    )?;
    rows.for_each(|_, row| {
        if !row.is_empty() {
            on_row(str::from_utf8(row)?)?;
        }
        Ok(ControlFlow::Continue(()))
    })
}

/// Stores the message's row under its key. A deleted row, or another pipeline's, is stored as
/// empty.
fn apply_message(
    rows: &mut SpillMap,
    message: &BorrowedMessage,
    (entry, routing): (&ShapeEntry, &str),
    line: &mut String,
) -> Result<()> {
    let writer = message::header(message, message::PIPELINE_HEADER);
    let is_foreign = writer.is_some_and(|writer| writer != entry.pipeline.as_bytes());
    let Some(value) = message.payload().filter(|_| !is_foreign) else {
        let key = message::decode_key(message.key().unwrap_or_default(), entry)?;
        return rows.put(encode_key(entry, &key)?, String::new());
    };
    message::decode_value(message, value, (entry, routing), line)?;
    let Event { op, before, after, .. } = Event::parse(line)?;
    let Some(mut row) = after.or(before) else { return Ok(()) };
    let key = encode_key(entry, &row)?;
    let is_partial = op == Op::Update && entry.shape.first_absent(&row).is_some();
    if is_partial && let Some(earlier) = rows.get(&key)?.filter(|earlier| !earlier.is_empty()) {
        row.fill_from(&Row::parse(str::from_utf8(&earlier)?)?.into_owned());
    }
    rows.put(key, if op == Op::Delete { String::new() } else { row.to_json() })
}
