//! Streams each message as a change, until a gap means that some changes may be missing.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use cdc_kafka_client::{Offsets, POLL_INTERVAL, ShapeCatalog, message};
use jiff::Timestamp;
use plugin_sdk::{Event, Op};
use rdkafka::Message;
use rdkafka::message::BorrowedMessage;

use crate::TRUNCATE_ERROR;
use crate::decoder::{MessageContent, message_location};
use crate::discovery::{DiscoveredTopics, SourceTopic};
use crate::emitter::Emitter;
use crate::group::Claim;
use crate::reader::{KafkaReader, StopReason};
use crate::topics::{TopicTracker, retry_unavailable};

/// The time between two checks of the partitions' end offsets.
pub const TICK: Duration = Duration::from_secs(1);
/// The ticks between two checks for new topics.
const TICKS_PER_DISCOVERY: u32 = 5;
/// The ticks between two batches that only record that an idle worker has caught up.
const TICKS_PER_HEARTBEAT: u32 = 60;
/// The longest that a backfill gives way to changes at a time, so that it ends under any load.
const STREAM_TURN: Duration = Duration::from_millis(200);

impl KafkaReader<'_> {
    /// Reads one topic at a time, because librdkafka does not say which topic a partition's end
    /// belongs to.
    pub fn stream_to_ends(
        &mut self,
        names: &[String],
        (ends, time): &(Offsets, (Timestamp, Instant)),
    ) -> Result<StopReason> {
        let Self { topics, fetcher, emitter, .. } = self;
        for name in names {
            let ends: BTreeMap<i32, i64> = ends
                .iter()
                .filter(|(partition, _)| partition.0 == *name)
                .map(|(partition, end)| (partition.1, *end))
                .collect();
            let is_before_end =
                |number: i32, offset: i64| ends.get(&number).is_some_and(|end| offset < *end);
            let starts = emitter.cursors[name]
                .iter()
                .map(|(number, cursor)| (*number, cursor.progress.offset));
            let (starts, mut stop) =
                (starts.filter(|(number, offset)| is_before_end(*number, *offset)).collect(), None);
            fetcher.read_to_end(&topics.cluster.clone(), name, starts, |message| {
                if stop.is_none() {
                    stop = process_message(topics, emitter, message, false)?;
                }
                Ok(stop.is_none() && is_before_end(message.partition(), message.offset() + 1))
            })?;
            if let Some(stop) = stop {
                return Ok(stop);
            }
            for cursor in emitter.cursors.get_mut(name).into_iter().flat_map(BTreeMap::values_mut) {
                cursor.mark_caught_up(*time);
                cursor.has_moved = true;
            }
        }
        Ok(StopReason::End)
    }

    /// Starts to fetch the partitions that can be streamed.
    pub fn assign_streamed(&mut self) -> Result<()> {
        let offsets = self.streamed_offsets();
        self.fetcher.assign(offsets)
    }

    /// Sends the changes that are waiting. A new assignment takes a while to fetch anything, which
    /// may be longer than a small partition's backfill.
    pub fn stream_waiting(&mut self) -> Result<()> {
        let (run, partitions) = (self.emitter.batcher.run().clone(), self.streamed_offsets());
        let ends = retry_unavailable(&run, self.waits_for_cluster, || {
            self.topics.cluster.end_offsets(partitions.keys().cloned())
        })?;
        let began = Instant::now();
        while began.elapsed() < TICK
            && self
                .streamed_offsets()
                .iter()
                .any(|(partition, offset)| ends.get(partition).is_some_and(|end| offset < end))
        {
            run.shutdown.sleep(Duration::from_millis(5))?;
            self.stream_fetched()?;
        }
        Ok(())
    }

    fn streamed_offsets(&mut self) -> Offsets {
        let (mut offsets, topics) = (self.emitter.offsets(), &self.topics.discovered.topics);
        offsets.retain(|(name, number), _| {
            topics.get(name).is_some_and(|topic| topic.table.barrier_ahead.is_none())
                && self.emitter.cursor(name, *number).is_ok_and(|cursor| !cursor.needs_snapshot)
        });
        offsets
    }

    /// Sends the changes that have been fetched, as a batch of their own. A partition that turns
    /// out to need a snapshot is passed over until it has had one.
    pub fn stream_fetched(&mut self) -> Result<()> {
        if self.ticked_at.elapsed() >= TICK {
            self.tick()?;
        }
        let Self { topics, fetcher, emitter, waits_for_cluster, .. } = self;
        let began = Instant::now();
        while began.elapsed() < STREAM_TURN
            && !emitter.is_lease_lost()
            && let Some(message) = fetcher.next(Duration::ZERO)?
        {
            if !emitter.cursor(message.topic(), message.partition())?.needs_snapshot {
                process_message(topics, emitter, &message, *waits_for_cluster)?;
            }
        }
        if emitter.has_unsent_progress() { emitter.end_batch(None) } else { Ok(()) }
    }

    pub fn stream(&mut self, claims: Option<&Receiver<Result<Claim>>>) -> Result<StopReason> {
        self.assign_streamed()?;
        self.ticked_at = Instant::now();
        let mut has_waited = false;
        loop {
            if let Some(claim) = claims.and_then(|claims| claims.try_recv().ok()) {
                return claim.map(StopReason::Claim);
            }
            if self.emitter.is_lease_lost() {
                return Ok(StopReason::LeaseLost);
            }
            if self.ticked_at.elapsed() >= TICK {
                self.tick()?;
            }
            let Self { topics, fetcher, emitter, waits_for_cluster, .. } = self;
            let has_unsent_progress = emitter.has_unsent_progress();
            let wait = if has_unsent_progress { Duration::ZERO } else { POLL_INTERVAL };
            // Pause during a rebalance, because the next owner would read the same messages again.
            let message = match emitter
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
                    if let Some(stop) =
                        process_message(topics, emitter, &message, *waits_for_cluster)?
                    {
                        return Ok(stop);
                    }
                }
                None if !has_unsent_progress => {}
                None if std::mem::take(&mut has_waited) => emitter.end_batch(None)?,
                None => {
                    emitter.batcher.wait_for_capacity();
                    has_waited = true;
                }
            }
        }
    }

    /// Checks the partitions' end offsets and the shapes topic, and periodically looks for new
    /// topics.
    pub fn tick(&mut self) -> Result<()> {
        let run = self.emitter.batcher.run().clone();
        run.shutdown.check()?;
        self.ticks = self.ticks.wrapping_add(1);
        let Self { topics, fetcher, emitter, ticks, .. } = self;
        let (offsets, shapes) = (emitter.offsets(), ShapeCatalog::partition(&topics.cluster));
        let is_due = self.ends.is_none()
            && (ticks.is_multiple_of(TICKS_PER_DISCOVERY) || topics.discovered.topics.is_empty());
        let (time, ends) = retry_unavailable(&run, self.waits_for_cluster, || {
            let time = (Timestamp::now(), Instant::now());
            let ends = topics.cluster.end_offsets(
                offsets
                    .keys()
                    .cloned()
                    .chain(topics.discovered.has_catalog.then(|| shapes.clone())),
            );
            // A topic that has been deleted has no end.
            if is_due || ends.is_err() {
                topics.refresh_with(DiscoveredTopics::refresh_topics)?;
            }
            let ends = ends?;
            if ends.get(&shapes).is_some_and(|end| *end > topics.discovered.catalog.next_offset)
                || topics.discovered.has_barrier_ahead()
            {
                topics.refresh_with(DiscoveredTopics::refresh_shapes)?;
            }
            Ok((time, ends))
        })?;
        let (positions, mut unread) = (fetcher.positions()?, 0);
        for (partition, offset) in offsets {
            let (end, position) =
                (ends[&partition], positions.get(&partition).copied().unwrap_or(0));
            let cursor = emitter.cursor(&partition.0, partition.1)?;
            // What has been fetched of it is dropped, so the position says nothing.
            if cursor.needs_snapshot {
                unread += u64::try_from(end - offset).unwrap_or(0);
                continue;
            }
            cursor.observe_end(end, time, position);
            cursor.has_moved |= ticks.is_multiple_of(TICKS_PER_HEARTBEAT);
            unread += u64::try_from(end - offset.max(position)).unwrap_or(0);
        }
        let caught_up_at = emitter
            .cursors
            .values()
            .flat_map(BTreeMap::values)
            .map(|cursor| cursor.progress.caught_up_at)
            .min();
        let caught_up_at =
            caught_up_at.flatten().and_then(|millis| Timestamp::from_millisecond(millis).ok());
        let observer = &emitter.batcher.run().observer;
        observer.unread_messages(unread);
        observer.read_until(caught_up_at.unwrap_or(time.0));
        for SourceTopic { table, .. } in topics.discovered.topics.values_mut() {
            if !emitter.cursors.is_empty() && std::mem::take(&mut table.is_altered) {
                emitter.send_altered_shape(&table.shape)?;
            }
        }
        self.ticked_at = Instant::now();
        Ok(())
    }
}

/// Whether the topic's latest change has only some columns of its row.
fn lacks_column(SourceTopic { table, .. }: &SourceTopic) -> Result<bool> {
    let event = Event::parse_checked(table.line())?;
    Ok(event.after.is_some_and(|row| table.shape.first_absent(&row).is_some()))
}

fn process_message(
    topics: &mut TopicTracker,
    emitter: &mut Emitter,
    message: &BorrowedMessage,
    waits_for_cluster: bool,
) -> Result<Option<StopReason>> {
    let (name, number, offset) = (message.topic(), message.partition(), message.offset());
    if topics.get(name)?.table.is_outdated(message) {
        retry_unavailable(emitter.batcher.run(), waits_for_cluster, || topics.catch_up(name))?;
    }
    let (ignores_truncates, topic) = (topics.ignores_truncates, topics.get(name)?);
    let cursor = emitter.cursor(name, number)?;
    let mut decode = || {
        if cursor.has_gap((cursor.progress.offset, offset), topic)?
            || message::header(message, message::REWRITTEN_HEADER).is_some()
        {
            return Ok(None);
        }
        Ok(match topic.table.decode(message)? {
            MessageContent::Tombstone(_) if !cursor.progress.is_after_delete => None,
            // Debezium copies a table again where it has missed changes, and gives no `before`.
            MessageContent::Change(Op::Read) if topic.table.entry().is_none() => None,
            // Before its backfill, a target may not have the row whose other columns are to stay.
            MessageContent::Change(Op::Update)
                if cursor.backfill.is_some() && lacks_column(topic)? =>
            {
                None
            }
            MessageContent::Truncate if !ignores_truncates => bail!(TRUNCATE_ERROR),
            content => Some(content),
        })
    };
    let Some(content) = decode().with_context(|| message_location(message))? else {
        cursor.needs_snapshot = true;
        return Ok(Some(StopReason::NeedsSnapshot));
    };
    if std::mem::take(&mut topic.table.is_altered) {
        emitter.send_altered_shape(&topic.table.shape)?;
    }
    if matches!(content, MessageContent::Change(_)) {
        emitter.batcher.push_change(topic.table.line())?;
    }
    let cursor = emitter.cursor(name, number)?;
    (cursor.progress.offset, cursor.has_moved, cursor.has_sent) = (offset + 1, true, true);
    cursor.progress.is_after_delete = matches!(content, MessageContent::Change(Op::Delete));
    if emitter.batcher.is_full(true) {
        emitter.end_batch(None)?;
    }
    Ok(emitter.is_lease_lost().then_some(StopReason::LeaseLost))
}
