//! Reads partitions from given offsets. It is in no group.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use cdc_core::Shutdown;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset};

use crate::{Cluster, ErrorRecorder, Offsets, list_of};

/// How long to wait for a message before looking up.
pub const POLL: Duration = Duration::from_millis(100);
/// After so long with no message, it is tested that the cluster is there.
const SILENCE: Duration = Duration::from_secs(3);
const FRESH_END: Duration = Duration::from_secs(2);

pub struct Fetcher {
    consumer: BaseConsumer<ErrorRecorder>,
    shutdown: Shutdown,
}

enum Polled<'f> {
    Message(BorrowedMessage<'f>),
    /// Of the partition with this number.
    End(i32),
    Nothing,
}

impl Fetcher {
    /// librdkafka wants the name of a `group`, though it neither joins it nor commits.
    pub fn new(cluster: &Cluster, group: &str) -> Result<Self> {
        let settings = [
            ("group.id", group),
            ("enable.auto.commit", "false"),
            ("enable.partition.eof", "true"),
            ("auto.offset.reset", "error"),
            ("check.crcs", "true"),
            // A broker answers for newly assigned partitions only after the fetch before.
            ("fetch.wait.max.ms", "100"),
            ("queued.max.messages.kbytes", "16384"),
            ("fetch.queue.backoff.ms", "10"),
        ];
        let consumer = cluster.create_client(&settings, ErrorRecorder::default())?;
        Ok(Self { consumer, shutdown: cluster.shutdown.clone() })
    }

    /// In place of all that it has read so far.
    pub fn assign(&self, starts: Offsets) -> Result<()> {
        // With no connection, librdkafka would look for the leaders only a second later.
        if let Some(((topic, _), _)) = starts.first_key_value() {
            drop(self.consumer.fetch_metadata(Some(topic), SILENCE));
        }
        Ok(self.consumer.assign(&list_of(
            starts.into_iter().map(|(own, start)| (own, Offset::Offset(start))),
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

    /// They are also past transactions' markers, which are no messages.
    pub fn positions(&self) -> Result<Offsets> {
        let all = self.consumer.position()?.to_topic_map().into_iter();
        Ok(all
            .filter_map(|(own, offset)| Some((own, offset.to_raw().filter(|own| *own >= 0)?)))
            .collect())
    }

    /// Reads each partition of one topic to its end, or until `take` says false of one of its
    /// messages. That is an end of just now: before an older one, compaction could have removed a
    /// message in favour of one beyond it.
    pub fn read(
        &self,
        cluster: &Cluster,
        topic: &str,
        starts: BTreeMap<i32, i64>,
        mut take: impl FnMut(&BorrowedMessage) -> Result<bool>,
    ) -> Result<()> {
        // A new leader serves less than its forerunner had, for a moment, and names no end until that
        // is over. So a partition that ends short of its end is believed only at the second time.
        let mut short = self.pass(cluster, topic, starts, &mut take)?;
        while !short.is_empty() {
            let mut again = self.pass(cluster, topic, short.clone(), &mut take)?;
            again.retain(|number, next| short.get(number) != Some(next));
            short = again;
        }
        self.assign(Offsets::new())
    }

    /// Returns the next offset of each partition that has ended short of its end.
    fn pass(
        &self,
        cluster: &Cluster,
        topic: &str,
        mut starts: BTreeMap<i32, i64>,
        take: &mut impl FnMut(&BorrowedMessage) -> Result<bool>,
    ) -> Result<BTreeMap<i32, i64>> {
        let partitions = |starts: &BTreeMap<i32, i64>| -> Offsets {
            starts.iter().map(|(number, start)| ((topic.to_owned(), *number), *start)).collect()
        };
        let measure = |starts: &BTreeMap<i32, i64>| -> Result<(Instant, BTreeMap<i32, i64>)> {
            let (now, ends) = (Instant::now(), cluster.ends(partitions(starts).into_keys())?);
            Ok((now, ends.into_iter().map(|((_, number), end)| (number, end)).collect()))
        };
        let ((mut measured_at, mut ends), mut silent_since) = (measure(&starts)?, None);
        let mut short = BTreeMap::new();
        self.assign(partitions(&starts))?;
        while !starts.is_empty() {
            match self.poll(POLL).with_context(|| format!("topic {topic}"))? {
                Polled::Message(message) => {
                    silent_since = None;
                    let (number, next) = (message.partition(), message.offset() + 1);
                    let Some(start) = starts.get_mut(&number) else { continue };
                    *start = next;
                    // A broker never says that a busy partition has ended.
                    let is_at = |ends: &BTreeMap<i32, i64>| {
                        ends.get(&number).is_some_and(|end| next >= *end)
                    };
                    if is_at(&ends) && measured_at.elapsed() > FRESH_END {
                        (measured_at, ends) = measure(&starts)?;
                    }
                    if !take(&message)? || is_at(&ends) {
                        starts.remove(&number);
                    }
                }
                Polled::End(number) => short.extend(
                    starts.remove_entry(&number).filter(|(_, next)| Some(next) < ends.get(&number)),
                ),
                Polled::Nothing
                    if silent_since.get_or_insert_with(Instant::now).elapsed() > SILENCE =>
                {
                    ((measured_at, ends), silent_since) = (measure(&starts)?, None);
                }
                Polled::Nothing => {}
            }
        }
        Ok(short)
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
            // Whoever asks for the partition's end learns that.
            Some(Err(KafkaError::MessageConsumption(
                UnknownTopicOrPartition | UnknownTopic | UnknownPartition,
            ))) => Ok(Polled::Nothing),
            Some(Err(error)) => {
                let complaint = self.consumer.context().take_complaint();
                let is_refusal = complaint.as_ref().is_none_or(|own| own.is_refusal);
                let cause = complaint.map_or_else(|| error.to_string(), |own| own.text);
                match error.rdkafka_error_code() {
                    Some(Authentication) if !is_refusal => Ok(Polled::Nothing),
                    Some(AutoOffsetReset) => bail!(
                        "messages were deleted before they were read; run again to see what is to be done ({cause})"
                    ),
                    _ => bail!("cannot read from Kafka: {cause}"),
                }
            }
        }
    }
}
