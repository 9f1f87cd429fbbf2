//! Sends the last message of each key in some partitions, as a snapshot would. It is for where the
//! targets may have any version of a row, so that no message's `before` can be trusted.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::event::ResentKeys;
use cdc_core::spill::SpillMap;
use cdc_kafka_client::Away;
use jiff::Timestamp;
use plugin_sdk::{Event, Op, Row, Shape, Value};
use rdkafka::Message;
use tracing::info;

use crate::reader::Reader;
use crate::survey::{Survey, place_of};
use crate::table::Content;
use crate::topics::{Topics, persist};

/// A batch holds no more, as a deleted row adds nothing to its bytes.
const MOST_KEYS: usize = 20_000;

/// By number, the offset up to which a partition was read, and whether it ends on a delete.
type Reached = BTreeMap<i32, (i64, bool)>;

struct Folded {
    /// By key, an `r` or a `d`; or a `u` that lacks some columns.
    digest: SpillMap,
    reached: Reached,
    /// Messages may be gone that no target has had.
    has_gaps: bool,
}

impl Reader<'_> {
    /// Takes those of the topic's partitions that are in doubt, from their cursors on.
    pub fn restate(&mut self, name: &str) -> Result<()> {
        let run = self.courier.batcher.run().clone();
        let cursors = self.courier.cursors.get(name).into_iter().flatten();
        let starts: Reached = cursors
            .filter(|(_, own)| own.is_in_doubt)
            .map(|(number, own)| (*number, (own.progress.offset, own.progress.is_after_delete)))
            .collect();
        if starts.is_empty() || self.courier.is_deposed() {
            return Ok(());
        }
        if self.courier.has_news() {
            self.courier.end_batch(None)?;
        }
        let began = Timestamp::now();
        // A row that was read under an older shape could not be told from one that lacks a LOB.
        let Folded { digest, reached, has_gaps } = loop {
            let folded = persist(&run, self.is_patient, || match self.fold(name, &starts) {
                // So it looks where the topic has been deleted.
                Err(error) if error.is::<Away>() => {
                    self.topics.follow(Survey::holds).and(Err(error))
                }
                folded => folded,
            })?;
            let table = &mut self.topics.get(name)?.table;
            match (std::mem::take(&mut table.is_altered), folded) {
                _ if self.courier.is_deposed() => return Ok(()),
                (false, Some(folded)) => break folded,
                (false, None) => {}
                (true, _) => self.courier.alter(&table.shape)?,
            }
        };
        let time = (began, Instant::now());
        let (shape, mut keys, mut count) =
            (self.topics.get(name)?.table.shape.clone(), Vec::new(), 0_u64);
        let is_at_end = self.topics.get(name)?.table.ahead.is_none();
        let courier = &mut self.courier;
        let mut cursors = courier.cursors.get(name).into_iter().flat_map(BTreeMap::values);
        let retracts = self.retracts || cursors.any(|own| own.is_in_doubt && own.has_sent);
        let resent_keys = |keys: &mut Vec<_>| {
            retracts.then_some(ResentKeys { table: shape.name.clone(), keys: std::mem::take(keys) })
        };
        digest.for_each(|_, line| {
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
                courier.batcher.change(line)?;
                count += 1;
            }
            if courier.batcher.is_full(true) || keys.len() >= MOST_KEYS {
                courier.end_batch(resent_keys(&mut keys))?;
            }
            let goes_on: Result<bool> = Ok(!courier.is_deposed());
            Ok(if goes_on? { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        for (number, cursor) in courier.cursors.get_mut(name).into_iter().flatten() {
            let Some(next) = reached.get(number) else { continue };
            (cursor.progress.offset, cursor.progress.is_after_delete) = *next;
            (cursor.is_in_doubt, cursor.has_moved, cursor.has_sent) = (false, true, true);
            if is_at_end {
                cursor.reach_end_at(time);
            }
        }
        info!("read {count} rows of {} from {} partitions", shape.name, starts.len());
        courier.end_batch(resent_keys(&mut keys))
    }

    /// None if it must be done again.
    fn fold(&mut self, name: &str, starts: &Reached) -> Result<Option<Folded>> {
        let Self {
            topics: Topics { cluster, survey, ignores_truncates, .. },
            fetcher,
            courier,
            ..
        } = self;
        let partitions = || starts.keys().map(|number| (name.to_owned(), *number));
        let (lows, ends) = (cluster.starts(partitions())?, cluster.ends(partitions())?);
        let (mut digest, mut next) = (SpillMap::new(&self.folder), starts.clone());
        let (mut is_behind, mut has_gaps) = (false, false);
        let topic = survey.topics.get_mut(name).context("the topic is unknown")?;
        let is_stored = self.plan.stored.contains(&topic.table.shape.name);
        let from =
            lows.iter().map(|((_, number), low)| (*number, starts[number].0.max(*low))).collect();
        let ahead = topic.table.ahead.clone();
        let barrier = |number| ahead.as_ref().and_then(|barrier| barrier.offset(number));
        fetcher.read(cluster, name, from, |message| {
            let number = message.partition();
            if let Some(end) = barrier(number).filter(|end| message.offset() >= *end) {
                let expected = next.entry(number).or_default().0;
                has_gaps |= courier.cursor(name, number)?.has_missed((expected, end), topic)?;
                return Ok(false);
            }
            is_behind |= topic.table.is_behind(message);
            let mut take = || {
                let (number, offset) = (message.partition(), message.offset());
                let (expected, is_after_delete) = next.entry(number).or_default();
                let cursor = courier.cursor(name, number)?;
                has_gaps |=
                    cursor.has_missed((*expected, offset), topic)? && cursor.is_undelivered(offset);
                let (content, table) = (topic.table.read(message)?, &topic.table);
                (*expected, *is_after_delete) =
                    (offset + 1, matches!(content, Content::Change(Op::Delete)));
                match content {
                    Content::Change(_) => {
                        put_change(&mut digest, &table.shape, table.line(), is_stored)
                    }
                    Content::Tombstone(key) => put_delete(&mut digest, &table.shape, key),
                    Content::Truncate if !*ignores_truncates => bail!(super::TRUNCATED),
                    Content::Truncate | Content::Nothing => Ok(()),
                }
            };
            take().with_context(|| place_of(message))?;
            Ok(!is_behind && !courier.is_deposed())
        })?;
        if is_behind {
            return self.topics.catch_up(name).map(|()| None);
        }
        for ((_, number), end) in ends {
            let end = barrier(number).unwrap_or(end);
            next.entry(number).and_modify(|(own, _)| *own = end.max(*own));
        }
        Ok(Some(Folded { digest, reached: next, has_gaps }))
    }
}

fn put_change(digest: &mut SpillMap, shape: &Shape, line: &str, is_stored: bool) -> Result<()> {
    let mut event = Event::parse_checked(line)?;
    let Some(mut row) = event.after.take() else {
        return put_delete(digest, shape, event.before.context("a delete has no row")?);
    };
    let (key, is_update) = (shape.key_of(&row)?, event.op == Op::Update);
    (event.op, event.before) = (Op::Read, None);
    if is_update && shape.first_absent(&row).is_some() {
        let earlier = digest.get(&key)?;
        let earlier =
            earlier.as_deref().map(|line| Event::parse(str::from_utf8(line)?)).transpose()?;
        let is_whole = earlier.as_ref().is_some_and(|own| own.op == Op::Read);
        row.fill_from(&earlier.and_then(|own| own.after).unwrap_or_default().into_owned());
        // The targets keep what it lacks, and stop if they do not have the row.
        if !is_whole && shape.first_absent(&row).is_some() {
            let mut before = row.clone();
            // A join looks for the old row's partner.
            before.retain(|name| is_stored || shape.key.iter().any(|own| own == name));
            (event.op, event.before) = (Op::Update, Some(before));
        }
    }
    event.after = Some(row);
    put(digest, key, &event)
}

fn put_delete(digest: &mut SpillMap, shape: &Shape, mut row: Row) -> Result<()> {
    row.retain(|name| shape.key.iter().any(|own| own == name));
    let line = format!(
        r#"{{"op":"d","schema":"","table":"-","key":[],"before":{},"after":null}}"#,
        row.to_json()
    );
    digest.put(shape.key_of(&row)?, line)
}

fn put(digest: &mut SpillMap, key: String, event: &Event) -> Result<()> {
    let mut line = String::new();
    event.write_line(&mut line);
    line.pop();
    digest.put(key, line)
}
