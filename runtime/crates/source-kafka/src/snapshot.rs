//! Sends a snapshot of some partitions: the last message of each key. This is needed when the
//! targets may have any version of a row, so that no message's `before` can be trusted.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::event::ResentKeys;
use cdc_core::spill::SpillMap;
use cdc_kafka_client::Unavailable;
use jiff::Timestamp;
use plugin_sdk::{Event, Op, Row, Shape, Value};
use rdkafka::Message;
use tracing::info;

use crate::decoder::{MessageContent, message_location};
use crate::discovery::DiscoveredTopics;
use crate::reader::KafkaReader;
use crate::topics::{TopicTracker, retry_unavailable};

/// The limit of keys in a batch, needed because a deleted row adds nothing to the batch's bytes.
const MAX_BATCH_KEYS: usize = 20_000;

/// By partition number, the next offset to read, and whether the message before it was a delete.
type NextOffsets = BTreeMap<i32, (i64, bool)>;

struct LatestRows {
    /// Each key's latest event: an `r`, a `d`, or a `u` that lacks some columns.
    rows: SpillMap,
    next_offsets: NextOffsets,
    /// Compaction may have removed messages that no target has had.
    has_gaps: bool,
}

impl KafkaReader<'_> {
    /// Sends a snapshot of each of the topic's partitions that needs one, from its cursor on.
    pub fn send_snapshot(&mut self, name: &str) -> Result<()> {
        let run = self.emitter.batcher.run().clone();
        let cursors = self.emitter.cursors.get(name).into_iter().flatten();
        let starts: NextOffsets = cursors
            .filter(|(_, cursor)| cursor.needs_snapshot)
            .map(|(number, cursor)| {
                (*number, (cursor.progress.offset, cursor.progress.is_after_delete))
            })
            .collect();
        if starts.is_empty() || self.emitter.is_lease_lost() {
            return Ok(());
        }
        if self.emitter.has_unsent_progress() {
            self.emitter.end_batch(None)?;
        }
        let began = Timestamp::now();
        // Read again after a shape change: a row of an older shape looks like one that lacks a LOB.
        let LatestRows { rows, next_offsets, has_gaps } = loop {
            let latest = retry_unavailable(&run, self.waits_for_cluster, || {
                match self.read_latest_rows(name, &starts) {
                    // A deleted topic fails in the same way, so check the topics.
                    Err(error) if error.is::<Unavailable>() => {
                        self.topics.refresh_with(DiscoveredTopics::refresh_topics).and(Err(error))
                    }
                    latest => latest,
                }
            })?;
            let table = &mut self.topics.get(name)?.table;
            match (std::mem::take(&mut table.is_altered), latest) {
                _ if self.emitter.is_lease_lost() => return Ok(()),
                (false, Some(latest)) => break latest,
                (false, None) => {}
                (true, _) => self.emitter.send_altered_shape(&table.shape)?,
            }
        };
        let time = (began, Instant::now());
        let (shape, mut keys, mut count) =
            (self.topics.get(name)?.table.shape.clone(), Vec::new(), 0_u64);
        let is_at_end = self.topics.get(name)?.table.barrier_ahead.is_none();
        let emitter = &mut self.emitter;
        let mut cursors = emitter.cursors.get(name).into_iter().flat_map(BTreeMap::values);
        let lists_resent_keys = self.lists_resent_keys
            || cursors.any(|cursor| cursor.needs_snapshot && cursor.has_sent);
        let resent_keys = |keys: &mut Vec<_>| {
            lists_resent_keys
                .then_some(ResentKeys { table: shape.name.clone(), keys: std::mem::take(keys) })
        };
        rows.for_each(|_, line| {
            let line = str::from_utf8(line)?;
            let event = Event::parse_checked(line)?;
            ensure!(
                event.op != Op::Update || !has_gaps,
                "the last update of {} lacks a column, and compaction may have removed the one that \
                 changed it. Have Debezium copy the table again, and use its reselect post-processor",
                event.describe()
            );
            let Event { before, after, .. } = event;
            let row = after.as_ref().or(before.as_ref()).context("a row is missing")?;
            let key = shape.key.iter().map(|name| Ok(row.require(name)?.clone().into_owned()));
            keys.push(key.collect::<Result<Vec<Value>>>()?);
            if after.is_some() {
                emitter.batcher.push_change(line)?;
                count += 1;
            }
            if emitter.batcher.is_full(true) || keys.len() >= MAX_BATCH_KEYS {
                emitter.end_batch(resent_keys(&mut keys))?;
            }
            let is_lost = emitter.is_lease_lost();
            Ok(if is_lost { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        for (number, cursor) in emitter.cursors.get_mut(name).into_iter().flatten() {
            let Some(next) = next_offsets.get(number) else { continue };
            (cursor.progress.offset, cursor.progress.is_after_delete) = *next;
            (cursor.needs_snapshot, cursor.has_moved, cursor.has_sent) = (false, true, true);
            if is_at_end {
                cursor.mark_caught_up(time);
            }
        }
        info!("read {count} rows of {} from {} partitions", shape.name, starts.len());
        emitter.end_batch(resent_keys(&mut keys))
    }

    /// Reads the latest row of each key. Returns None if a newer shape was found, and the read must
    /// be repeated.
    fn read_latest_rows(&mut self, name: &str, starts: &NextOffsets) -> Result<Option<LatestRows>> {
        let Self {
            topics: TopicTracker { cluster, discovered, ignores_truncates, .. },
            fetcher,
            emitter,
            ..
        } = self;
        let partitions = || starts.keys().map(|number| (name.to_owned(), *number));
        let (lows, ends) =
            (cluster.start_offsets(partitions())?, cluster.end_offsets(partitions())?);
        let (mut rows, mut next) = (SpillMap::new(&self.folder), starts.clone());
        let (mut is_outdated, mut has_gaps) = (false, false);
        let topic = discovered.topics.get_mut(name).context("the topic is unknown")?;
        let is_stored = self.plan.stateful_tables.contains(&topic.table.shape.name);
        let from =
            lows.iter().map(|((_, number), low)| (*number, starts[number].0.max(*low))).collect();
        let barrier_ahead = topic.table.barrier_ahead.clone();
        let barrier = |number| barrier_ahead.as_ref().and_then(|barrier| barrier.offset(number));
        fetcher.read_to_end(cluster, name, from, |message| {
            let number = message.partition();
            if let Some(end) = barrier(number).filter(|end| message.offset() >= *end) {
                let expected = next.entry(number).or_default().0;
                has_gaps |= emitter.cursor(name, number)?.has_gap((expected, end), topic)?;
                return Ok(false);
            }
            is_outdated |= topic.table.is_outdated(message);
            let mut apply = || {
                let (number, offset) = (message.partition(), message.offset());
                let (expected, is_after_delete) = next.entry(number).or_default();
                let cursor = emitter.cursor(name, number)?;
                has_gaps |=
                    cursor.has_gap((*expected, offset), topic)? && cursor.is_undelivered(offset);
                let (content, table) = (topic.table.decode(message)?, &topic.table);
                (*expected, *is_after_delete) =
                    (offset + 1, matches!(content, MessageContent::Change(Op::Delete)));
                match content {
                    MessageContent::Change(_) => {
                        put_change(&mut rows, &table.shape, table.line(), is_stored)
                    }
                    MessageContent::Tombstone(key) => put_delete(&mut rows, &table.shape, key),
                    MessageContent::Truncate if !*ignores_truncates => bail!(crate::TRUNCATE_ERROR),
                    MessageContent::Truncate | MessageContent::Nothing => Ok(()),
                }
            };
            apply().with_context(|| message_location(message))?;
            Ok(!is_outdated && !emitter.is_lease_lost())
        })?;
        if is_outdated {
            return self.topics.catch_up(name).map(|()| None);
        }
        for ((_, number), end) in ends {
            let end = barrier(number).unwrap_or(end);
            next.entry(number).and_modify(|(offset, _)| *offset = end.max(*offset));
        }
        Ok(Some(LatestRows { rows, next_offsets: next, has_gaps }))
    }
}

fn put_change(rows: &mut SpillMap, shape: &Shape, line: &str, is_stored: bool) -> Result<()> {
    let mut event = Event::parse_checked(line)?;
    let Some(mut row) = event.after.take() else {
        return put_delete(rows, shape, event.before.context("a delete has no row")?);
    };
    let (key, is_update) = (shape.key_of(&row)?, event.op == Op::Update);
    (event.op, event.before) = (Op::Read, None);
    if is_update && shape.first_absent(&row).is_some() {
        let earlier = rows.get(&key)?;
        let earlier =
            earlier.as_deref().map(|line| Event::parse(str::from_utf8(line)?)).transpose()?;
        let is_whole = earlier.as_ref().is_some_and(|earlier| earlier.op == Op::Read);
        row.fill_from(&earlier.and_then(|earlier| earlier.after).unwrap_or_default().into_owned());
        // The targets keep the columns that the update lacks, and stop if they do not have the row.
        if !is_whole && shape.first_absent(&row).is_some() {
            let mut before = row.clone();
            // A join looks for the old row's partner.
            before.retain(|name| is_stored || shape.key.iter().any(|column| column == name));
            (event.op, event.before) = (Op::Update, Some(before));
        }
    }
    event.after = Some(row);
    put(rows, key, &event)
}

fn put_delete(rows: &mut SpillMap, shape: &Shape, mut row: Row) -> Result<()> {
    row.retain(|name| shape.key.iter().any(|column| column == name));
    let line = format!(
        r#"{{"op":"d","schema":"","table":"-","key":[],"before":{},"after":null}}"#,
        row.to_json()
    );
    rows.put(shape.key_of(&row)?, line)
}

fn put(rows: &mut SpillMap, key: String, event: &Event) -> Result<()> {
    let mut line = String::new();
    event.write_line(&mut line);
    line.pop();
    rows.put(key, line)
}
