//! Reads partitions from given offsets, without joining a consumer group.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use cdc_core::Shutdown;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset};

use crate::{Cluster, ErrorRecorder, Offsets, partition_list};

/// The longest wait between two checks for other work, or for a shutdown.
pub const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// After this long without a message, a read checks that the cluster still answers.
const MAX_SILENCE: Duration = Duration::from_secs(3);
/// An older end offset is fetched again before a partition counts as read.
const MAX_END_OFFSET_AGE: Duration = Duration::from_secs(2);

pub struct Fetcher {
    consumer: BaseConsumer<ErrorRecorder>,
    shutdown: Shutdown,
}

enum Polled<'f> {
    Message(BorrowedMessage<'f>),
    /// The end of the partition with this number.
    End(i32),
    Nothing,
}

impl Fetcher {
    /// librdkafka requires a `group`, although this consumer neither joins it nor commits.
    pub fn new(cluster: &Cluster, group: &str) -> Result<Self> {
        let settings = [
            ("group.id", group),
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("auto.offset.reset", "error"),
            ("check.crcs", "true"),
            // A broker serves newly assigned partitions only after the previous fetch has returned.
            ("fetch.wait.max.ms", "100"),
            ("queued.max.messages.kbytes", "16384"),
            ("fetch.queue.backoff.ms", "10"),
        ];
        let consumer = cluster.create_client(&settings, ErrorRecorder::default())?;
        Ok(Self { consumer, shutdown: cluster.shutdown.clone() })
    }

    /// Replaces the previous assignment.
    pub fn assign(&self, starts: Offsets) -> Result<()> {
        // With no connection, librdkafka would look for the leaders only a second later.
        if let Some(((topic, _), _)) = starts.first_key_value() {
            drop(self.consumer.fetch_metadata(Some(topic), MAX_SILENCE));
        }
        Ok(self.consumer.assign(&partition_list(
            starts.into_iter().map(|(partition, start)| (partition, Offset::Offset(start))),
        )?)?)
    }

    pub fn next(&self, wait: Duration) -> Result<Option<BorrowedMessage<'_>>> {
        loop {
            match self.poll(wait)? {
                Polled::Message(message) => return Ok(Some(message)),
                Polled::End(_) => {}
                Polled::Nothing => return Ok(None),
            }
        }
    }

    /// The next offset of each partition. It also moves past transaction markers, which are not
    /// messages.
    pub fn positions(&self) -> Result<Offsets> {
        let all = self.consumer.position()?.to_topic_map().into_iter();
        Ok(all
            .filter_map(|(partition, offset)| {
                Some((partition, offset.to_raw().filter(|raw| *raw >= 0)?))
            })
            .collect())
    }

    /// Reads each partition of one topic to its end, or until `on_message` returns false for one of
    /// its messages. The end offset must be recent: before an older one, compaction could have
    /// removed a message in favour of one beyond it.
    pub fn read_to_end(
        &self,
        cluster: &Cluster,
        topic: &str,
        starts: BTreeMap<i32, i64>,
        mut on_message: impl FnMut(&BorrowedMessage) -> Result<bool>,
    ) -> Result<()> {
        // For a moment, a new leader serves fewer messages than the old one had, and reports no end
        // offset. So a partition that ends early counts as read only if it ends there a second
        // time.
        let mut ended_early = self.read_once(cluster, topic, starts, &mut on_message)?;
        while !ended_early.is_empty() {
            let mut again = self.read_once(cluster, topic, ended_early.clone(), &mut on_message)?;
            again.retain(|number, next| ended_early.get(number) != Some(next));
            ended_early = again;
        }
        self.assign(Offsets::new())
    }

    /// Returns the next offset of each partition that ended before its end offset.
    fn read_once(
        &self,
        cluster: &Cluster,
        topic: &str,
        mut starts: BTreeMap<i32, i64>,
        on_message: &mut impl FnMut(&BorrowedMessage) -> Result<bool>,
    ) -> Result<BTreeMap<i32, i64>> {
        let partitions = |starts: &BTreeMap<i32, i64>| -> Offsets {
            starts.iter().map(|(number, start)| ((topic.to_owned(), *number), *start)).collect()
        };
        let fetch_ends = |starts: &BTreeMap<i32, i64>| -> Result<(Instant, BTreeMap<i32, i64>)> {
            let (now, ends) =
                (Instant::now(), cluster.end_offsets(partitions(starts).into_keys())?);
            Ok((now, ends.into_iter().map(|((_, number), end)| (number, end)).collect()))
        };
        let ((mut ends_fetched_at, mut ends), mut silent_since) = (fetch_ends(&starts)?, None);
        let mut ended_early = BTreeMap::new();
        self.assign(partitions(&starts))?;
        while !starts.is_empty() {
            match self.poll(POLL_INTERVAL).with_context(|| format!("topic {topic}"))? {
                Polled::Message(message) => {
                    silent_since = None;
                    let (number, next) = (message.partition(), message.offset() + 1);
                    let Some(start) = starts.get_mut(&number) else { continue };
                    *start = next;
                    // A broker never says that a busy partition has ended.
                    let is_at_end = |ends: &BTreeMap<i32, i64>| {
                        ends.get(&number).is_some_and(|end| next >= *end)
                    };
                    if is_at_end(&ends) && ends_fetched_at.elapsed() > MAX_END_OFFSET_AGE {
                        (ends_fetched_at, ends) = fetch_ends(&starts)?;
                    }
                    if !on_message(&message)? || is_at_end(&ends) {
                        starts.remove(&number);
                    }
                }
                Polled::End(number) => ended_early.extend(
                    starts.remove_entry(&number).filter(|(_, next)| Some(next) < ends.get(&number)),
                ),
                Polled::Nothing
                    if silent_since.get_or_insert_with(Instant::now).elapsed() > MAX_SILENCE =>
                {
                    ((ends_fetched_at, ends), silent_since) = (fetch_ends(&starts)?, None);
                }
                Polled::Nothing => {}
            }
        }
        Ok(ended_early)
    }

    fn poll(&self, wait: Duration) -> Result<Polled<'_>> {
        use RDKafkaErrorCode::*;
        self.shutdown.check()?;
        match self.consumer.poll(wait) {
            Some(Ok(message)) => Ok(Polled::Message(message)),
            Some(Err(KafkaError::PartitionEOF(number))) => Ok(Polled::End(number)),
            None => Ok(Polled::Nothing),
            // librdkafka connects again by itself, and it needs no coordinator.
            Some(Err(KafkaError::MessageConsumption(
                BrokerTransportFailure
                | AllBrokersDown
                | Resolve
                | OperationTimedOut
                | SSL
                | GroupAuthorizationFailed,
            ))) => Ok(Polled::Nothing),
            // A deleted topic is reported by the next request for its end offsets.
            Some(Err(KafkaError::MessageConsumption(
                UnknownTopicOrPartition | UnknownTopic | UnknownPartition,
            ))) => Ok(Polled::Nothing),
            Some(Err(error)) => {
                let last_error = self.consumer.context().take_last_error();
                let is_auth_failure = last_error.as_ref().is_none_or(|last| last.is_auth_failure);
                let cause = last_error.map_or_else(|| error.to_string(), |last| last.text);
                match error.rdkafka_error_code() {
                    Some(Authentication) if !is_auth_failure => Ok(Polled::Nothing),
                    Some(AutoOffsetReset) => bail!(
                        "messages were deleted before they were read; run again to see what is to be done ({cause})"
                    ),
                    _ => bail!("cannot read from Kafka: {cause}"),
                }
            }
        }
    }
}
