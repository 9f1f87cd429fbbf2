//! A topic's rows: the last message of each key.

use std::ops::ControlFlow;
use std::path::Path;

use anyhow::{Context, Result};
use cdc_core::spill::SpillMap;
use cdc_kafka_client::{Cluster, Entry, Fetcher, message};
use plugin_sdk::{Event, Op, Row};
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;

use crate::READER;
use crate::topic::key_of;

/// Gives the JSON of each row that the entry's pipeline has written. `scratch` takes any files.
pub fn each(
    cluster: &Cluster,
    (topic, entry): (&str, &Entry),
    scratch: &Path,
    mut take: impl FnMut(&str) -> Result<()>,
) -> Result<()> {
    let starts = cluster.starts((0..entry.partitions).map(|number| (topic.to_owned(), number)))?;
    let starts = starts
        .into_iter()
        .map(|((_, number), start)| (number, start.max(entry.first_row_offset(number))));
    let (mut rows, routing, mut line) =
        (SpillMap::new(scratch), message::routing(&entry.shape)?, String::new());
    Fetcher::new(cluster, READER)?.read(cluster, topic, starts.collect(), |message| {
        let place = || format!("offset {} of {topic}/{}", message.offset(), message.partition());
        fold(&mut rows, message, (entry, &routing), &mut line).with_context(place)?;
        Ok(true)
    })?;
    rows.for_each(|_, row| {
        if !row.is_empty() {
            take(str::from_utf8(row)?)?;
        }
        Ok(ControlFlow::Continue(()))
    })
}

/// Keeps, by key, each row's JSON; nothing for one that is deleted, or is another pipeline's.
fn fold(
    rows: &mut SpillMap,
    message: &BorrowedMessage,
    (entry, routing): (&Entry, &str),
    line: &mut String,
) -> Result<()> {
    let writer = message::header(message, message::PIPELINE);
    let is_foreign = writer.is_some_and(|writer| writer != entry.pipeline.as_bytes());
    let Some(value) = message.payload().filter(|_| !is_foreign) else {
        let key = message::key(message.key().unwrap_or_default(), entry)?;
        return rows.put(key_of(entry, &key)?, String::new());
    };
    message::read(message, value, (entry, routing), line)?;
    let Event { op, before, after, .. } = Event::parse(line)?;
    let Some(mut row) = after.or(before) else { return Ok(()) };
    let key = key_of(entry, &row)?;
    let is_partial = op == Op::Update && entry.shape.first_absent(&row).is_some();
    if is_partial && let Some(earlier) = rows.get(&key)?.filter(|earlier| !earlier.is_empty()) {
        row.fill_from(&Row::parse(str::from_utf8(&earlier)?)?.into_owned());
    }
    rows.put(key, if op == Op::Delete { String::new() } else { row.to_json() })
}
