//! Sends each message as the change that it is, for as long as none may be missing.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use cdc_kafka_client::{Catalog, Offsets, POLL, message};
use jiff::Timestamp;
use plugin_sdk::Op;
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;

use crate::TRUNCATED;
use crate::courier::Courier;
use crate::group::Term;
use crate::reader::{Halt, Reader};
use crate::survey::{Survey, Topic, place_of};
use crate::table::Content;
use crate::topics::{Topics, persist};

/// Between two looks at the partitions' ends.
pub const TICK: Duration = Duration::from_secs(1);
/// Between two looks for new topics.
const TICKS_PER_SURVEY: u32 = 5;
/// Between two batches that only say that an idle worker has caught up.
const TICKS_PER_NOTE: u32 = 60;

impl Reader<'_> {
    /// A topic at a time, as librdkafka does not say of which one a partition has ended.
    pub fn stream_to_ends(
        &mut self,
        names: &[String],
        (ends, time): &(Offsets, (Timestamp, Instant)),
    ) -> Result<Halt> {
        let Self { topics, fetcher, courier, .. } = self;
        for name in names {
            let ends: BTreeMap<i32, i64> = ends
                .iter()
                .filter(|(own, _)| own.0 == *name)
                .map(|(own, end)| (own.1, *end))
                .collect();
            let is_before_end =
                |number: i32, offset: i64| ends.get(&number).is_some_and(|end| offset < *end);
            let starts =
                courier.cursors[name].iter().map(|(number, own)| (*number, own.progress.offset));
            let (starts, mut halt) =
                (starts.filter(|(number, own)| is_before_end(*number, *own)).collect(), None);
            fetcher.read(&topics.cluster.clone(), name, starts, |message| {
                if halt.is_none() {
                    halt = take(topics, courier, message, false)?;
                }
                Ok(halt.is_none() && is_before_end(message.partition(), message.offset() + 1))
            })?;
            if let Some(halt) = halt {
                return Ok(halt);
            }
            for cursor in courier.cursors.get_mut(name).into_iter().flat_map(BTreeMap::values_mut) {
                cursor.reach_end_at(*time);
                cursor.has_moved = true;
            }
        }
        Ok(Halt::End)
    }

    pub fn stream(&mut self, terms: Option<&Receiver<Result<Term>>>) -> Result<Halt> {
        let (mut offsets, topics) = (self.courier.offsets(), &self.topics.survey.topics);
        offsets.retain(|(name, _), _| {
            topics.get(name).is_some_and(|topic| topic.table.ahead.is_none())
        });
        self.fetcher.assign(offsets)?;
        let (mut ticked_at, mut has_waited) = (Instant::now(), false);
        loop {
            if let Some(term) = terms.and_then(|own| own.try_recv().ok()) {
                return term.map(Halt::Term);
            }
            if self.courier.is_deposed() {
                return Ok(Halt::Deposed);
            }
            if ticked_at.elapsed() >= TICK {
                self.tick()?;
                ticked_at = Instant::now();
            }
            let Self { topics, fetcher, courier, is_patient, .. } = self;
            let has_news = courier.has_news();
            let wait = if has_news { Duration::ZERO } else { POLL };
            // What it read during a rebalance, the next owner would read again.
            let message = match courier
                .membership
                .as_ref()
                .is_some_and(|(group, _)| group.is_rebalancing.load(SeqCst))
            {
                true => {
                    topics.cluster.shutdown.sleep(wait)?;
                    None
                }
                false => fetcher.next(wait)?,
            };
            match message {
                Some(message) => {
                    if let Some(halt) = take(topics, courier, &message, *is_patient)? {
                        return Ok(halt);
                    }
                }
                None if !has_news => {}
                None if std::mem::take(&mut has_waited) => courier.end_batch(None)?,
                None => {
                    courier.batcher.wait_for_capacity();
                    has_waited = true;
                }
            }
        }
    }

    /// Looks at the partitions' ends, at the shapes, and now and then for new topics.
    pub fn tick(&mut self) -> Result<()> {
        let run = self.courier.batcher.run().clone();
        run.shutdown.check()?;
        self.ticks = self.ticks.wrapping_add(1);
        let Self { topics, fetcher, courier, ticks, .. } = self;
        let (offsets, shapes) = (courier.offsets(), Catalog::partition(&topics.cluster));
        let is_due = self.ends.is_none()
            && (ticks.is_multiple_of(TICKS_PER_SURVEY) || topics.survey.topics.is_empty());
        let (time, ends) = persist(&run, self.is_patient, || {
            let time = (Timestamp::now(), Instant::now());
            let ends = topics.cluster.ends(
                offsets.keys().cloned().chain(topics.survey.has_catalog.then(|| shapes.clone())),
            );
            // A topic that has been deleted has no end.
            if is_due || ends.is_err() {
                topics.follow(Survey::holds)?;
            }
            let ends = ends?;
            if ends.get(&shapes).is_some_and(|end| *end > topics.survey.catalog.next)
                || topics.survey.has_barrier_ahead()
            {
                topics.follow(Survey::update)?;
            }
            Ok((time, ends))
        })?;
        let (positions, mut unread) = (fetcher.positions()?, 0);
        for (partition, offset) in offsets {
            let (end, position) =
                (ends[&partition], positions.get(&partition).copied().unwrap_or(0));
            let cursor = courier.cursor(&partition.0, partition.1)?;
            cursor.aim_at(end, time, position);
            cursor.has_moved |= ticks.is_multiple_of(TICKS_PER_NOTE);
            unread += u64::try_from(end - offset.max(position)).unwrap_or(0);
        }
        let caught_up = courier
            .cursors
            .values()
            .flat_map(BTreeMap::values)
            .map(|own| own.progress.caught_up)
            .min();
        let caught_up = caught_up.flatten().and_then(|own| Timestamp::from_millisecond(own).ok());
        let observer = &courier.batcher.run().observer;
        observer.unread_messages(unread);
        observer.read_until(caught_up.unwrap_or(time.0));
        for Topic { table, .. } in topics.survey.topics.values_mut() {
            if !courier.cursors.is_empty() && std::mem::take(&mut table.is_altered) {
                courier.alter(&table.shape)?;
            }
        }
        Ok(())
    }
}

fn take(
    topics: &mut Topics,
    courier: &mut Courier,
    message: &BorrowedMessage,
    is_patient: bool,
) -> Result<Option<Halt>> {
    let (name, number, offset) = (message.topic(), message.partition(), message.offset());
    if topics.get(name)?.table.is_behind(message) {
        persist(courier.batcher.run(), is_patient, || topics.catch_up(name))?;
    }
    let (ignores_truncates, topic) = (topics.ignores_truncates, topics.get(name)?);
    let cursor = courier.cursor(name, number)?;
    let mut read = || {
        if cursor.has_missed((cursor.progress.offset, offset), topic)?
            || message::header(message, message::REWRITTEN).is_some()
        {
            return Ok(None);
        }
        Ok(match topic.table.read(message)? {
            Content::Tombstone(_) if !cursor.progress.is_after_delete => None,
            // Debezium copies a table again where it has missed changes, and gives no `before`.
            Content::Change(Op::Read) if topic.table.entry().is_none() => None,
            Content::Truncate if !ignores_truncates => bail!(TRUNCATED),
            content => Some(content),
        })
    };
    let Some(content) = read().with_context(|| place_of(message))? else {
        cursor.is_in_doubt = true;
        return Ok(Some(Halt::Doubt));
    };
    if std::mem::take(&mut topic.table.is_altered) {
        courier.alter(&topic.table.shape)?;
    }
    if matches!(content, Content::Change(_)) {
        courier.batcher.change(topic.table.line())?;
    }
    let cursor = courier.cursor(name, number)?;
    (cursor.progress.offset, cursor.has_moved, cursor.has_sent) = (offset + 1, true, true);
    cursor.progress.is_after_delete = matches!(content, Content::Change(Op::Delete));
    if courier.batcher.is_full(true) {
        courier.end_batch(None)?;
    }
    Ok(courier.is_deposed().then_some(Halt::Deposed))
}
