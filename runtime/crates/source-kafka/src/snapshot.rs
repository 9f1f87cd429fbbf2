//! Sends a snapshot of some partitions: the last message of each key. This is needed when the
//! targets may have any version of a row, so that no message's `before` can be trusted.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cdc_core::event::ResentKeys;
use cdc_core::spill::SpillMap;
use cdc_kafka_client::{Fetcher, Unavailable};
use jiff::Timestamp;
use plugin_sdk::{Event, Op, Row, Shape, Value};
use rdkafka::Message;
use tracing::info;

use crate::decoder::{MessageContent, message_location};
use crate::discovery::DiscoveredTopics;
use crate::reader::KafkaReader;
use crate::topics::retry_unavailable;

/// The limit of keys in a batch, needed because a deleted row adds nothing to the batch's bytes.
const MAX_BATCH_KEYS: usize = 20_000;
/// How long a backfill reads its partition before the changes of the others get a turn.
const READ_TURN: Duration = Duration::from_millis(20);

/// By partition number, the next offset to read, and whether the message before it was a delete.
pub type NextOffsets = BTreeMap<i32, (i64, bool)>;

#[derive(Clone, Copy, PartialEq)]
pub enum SnapshotKind {
    /// The worker's other partitions wait for it.
    Blocking,
    /// The other partitions are streamed meanwhile, and the status shows its rows.
    Backfill,
}

struct LatestRows {
    /// Each key's latest event: an `r`, a `d`, or a `u` that lacks some columns.
    rows: SpillMap,
    next_offsets: NextOffsets,
    /// Compaction may have removed messages that no target has had.
    has_gaps: bool,
}

impl KafkaReader<'_> {
    /// Sends a snapshot of each of the topic's partitions that needs one, from its cursor on. One
    /// with a pending backfill waits for that instead.
    pub fn send_snapshot(&mut self, name: &str) -> Result<()> {
        let cursors = self.emitter.cursors.get(name).into_iter().flatten();
        let starts: NextOffsets = cursors
            .filter(|(_, cursor)| cursor.needs_snapshot && cursor.backfill.is_none())
            .map(|(number, cursor)| {
                (*number, (cursor.progress.offset, cursor.progress.is_after_delete))
            })
            .collect();
        if starts.is_empty() || self.emitter.is_lease_lost() {
            return Ok(());
        }
        self.send_latest_rows(&self.fetcher.clone(), name, &starts, SnapshotKind::Blocking)
    }

    /// Leaves the cursors as they are if the lease is lost, or if a streamed change alters the
    /// table's shape, which outdates the rows that were read.
    pub fn send_latest_rows(
        &mut self,
        fetcher: &Fetcher,
        name: &str,
        starts: &NextOffsets,
        kind: SnapshotKind,
    ) -> Result<()> {
        let run = self.emitter.batcher.run().clone();
        if self.emitter.has_unsent_progress() {
            self.emitter.end_batch(None)?;
        }
        let began = Timestamp::now();
        // Read again after a shape change: a row of an older shape looks like one that lacks a LOB.
        let LatestRows { rows, next_offsets, has_gaps } = loop {
            let shape = self.topics.get(name)?.table.shape.clone();
            let latest = retry_unavailable(&run, self.waits_for_cluster, || {
                match self.read_latest_rows(fetcher, name, starts, kind) {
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
                (false, Some(latest)) if table.shape == shape => break latest,
                (false, _) => {}
                (true, _) => self.emitter.send_altered_shape(&table.shape)?,
            }
        };
        let time = (began, Instant::now());
        let (shape, mut keys, mut count) =
            (self.topics.get(name)?.table.shape.clone(), Vec::new(), 0_usize);
        let is_at_end = self.topics.get(name)?.table.barrier_ahead.is_none();
        let mut cursors = self.emitter.cursors.get(name).into_iter().flat_map(BTreeMap::values);
        let lists_resent_keys = self.lists_resent_keys
            || cursors.any(|cursor| cursor.needs_snapshot && cursor.has_sent);
        let resent_keys = |keys: &mut Vec<_>| {
            lists_resent_keys
                .then_some(ResentKeys { table: shape.name.clone(), keys: std::mem::take(keys) })
        };
        let mut reported = 0;
        let mut report_rows = |count: usize| {
            if kind == SnapshotKind::Backfill {
                run.observer.snapshot_rows_read(&shape.name, count - reported);
                reported = count;
            }
        };
        let mut is_outdated = false;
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
                self.emitter.batcher.push_change(line)?;
                count += 1;
            }
            if self.emitter.batcher.is_full(true) || keys.len() >= MAX_BATCH_KEYS {
                report_rows(count);
                self.emitter.end_batch(resent_keys(&mut keys))?;
                if kind == SnapshotKind::Backfill {
                    // Keeps the queue short that a change has to wait in.
                    self.emitter.batcher.wait_for_capacity();
                    self.stream_fetched()?;
                    is_outdated = self.topics.get(name)?.table.shape != shape;
                }
            }
            let stops = is_outdated || self.emitter.is_lease_lost();
            Ok(if stops { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        })?;
        if is_outdated {
            return Ok(());
        }
        report_rows(count);
        let emitter = &mut self.emitter;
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
    fn read_latest_rows(
        &mut self,
        fetcher: &Fetcher,
        name: &str,
        starts: &NextOffsets,
        kind: SnapshotKind,
    ) -> Result<Option<LatestRows>> {
        let (cluster, ignores_truncates) =
            (self.topics.cluster.clone(), self.topics.ignores_truncates);
        let partitions = || starts.keys().map(|number| (name.to_owned(), *number));
        let (lows, ends) =
            (cluster.start_offsets(partitions())?, cluster.end_offsets(partitions())?);
        let (mut rows, mut next) = (SpillMap::new(&self.folder), starts.clone());
        let (mut is_outdated, mut has_gaps) = (false, false);
        let topic = self.topics.get(name)?;
        let is_stored = self.plan.stateful_tables.contains(&topic.table.shape.name);
        let from =
            lows.iter().map(|((_, number), low)| (*number, starts[number].0.max(*low))).collect();
        let barrier_ahead = topic.table.barrier_ahead.clone();
        let barrier = |number| barrier_ahead.as_ref().and_then(|barrier| barrier.offset(number));
        let mut streamed_at = Instant::now();
        fetcher.read_to_end(&cluster, name, from, |message| {
            if kind == SnapshotKind::Backfill && streamed_at.elapsed() >= READ_TURN {
                self.stream_fetched()?;
                streamed_at = Instant::now();
            }
            let (topic, emitter) = (self.topics.get(name)?, &mut self.emitter);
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
                    MessageContent::Truncate if !ignores_truncates => bail!(crate::TRUNCATE_ERROR),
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
