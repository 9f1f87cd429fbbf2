//! Sends messages, and waits until the brokers have them all.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};
use cdc_core::RunContext;
use cdc_core::retry::{FIRST_DELAY, Retry};
use cdc_kafka_client::{Cluster, ErrorRecorder, POLL};
use parking_lot::{Condvar, Mutex};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{
    BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer,
};
use rdkafka::{ClientContext, Message};

pub type Record<'r> = BaseRecord<'r, str, str>;
/// By topic, the partitions in which a message has got the first offset.
type Begun = BTreeMap<String, BTreeSet<i32>>;

/// Dropping it purges the messages that the brokers have not acknowledged.
pub struct Producer {
    client: ThreadedProducer<Tally>,
    /// As the monitor names the sink.
    stage: String,
    patience: Duration,
    run: RunContext,
}

#[derive(Default)]
struct Tally {
    observer: ErrorRecorder,
    count: Mutex<Count>,
    settled: Condvar,
}

#[derive(Default)]
struct Count {
    unsettled: u64,
    fault: Option<Error>,
    begun: Begun,
}

impl Producer {
    pub fn new(cluster: &Cluster, sink: &str, run: &RunContext) -> Result<Self> {
        let settings = [
            ("enable.idempotence", "true"),
            // Only this producer can send a message again in its place, so it never gives one up.
            ("message.timeout.ms", "0"),
            // A deleted topic would come back uncompacted, and seem whole.
            ("allow.auto.create.topics", "false"),
            ("compression.type", "lz4"),
            ("batch.size", "262144"),
            // An event with its schemas. The topic has a limit of its own.
            ("message.max.bytes", "50000000"),
            ("queue.buffering.max.kbytes", "65536"),
            ("linger.ms", "2"),
        ];
        let client = cluster.create_client(&settings, Tally::default())?;
        Ok(Self {
            client,
            stage: format!("sink {sink}"),
            patience: cluster.access.timeout,
            run: run.clone(),
        })
    }

    pub fn send(&self, mut record: Record) -> Result<()> {
        loop {
            self.client.context().count.lock().unsettled += 1;
            let Err((error, unsent)) = self.client.send(record) else { return Ok(()) };
            self.client.context().count.lock().unsettled -= 1;
            if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                return Err(refusal(&error, unsent.topic, unsent.key.unwrap_or_default()));
            }
            self.flush()?;
            record = unsent;
        }
    }

    pub fn take_begun(&self) -> Begun {
        std::mem::take(&mut self.client.context().count.lock().begun)
    }

    /// Waits until the brokers have every message, or until a shutdown.
    pub fn flush(&self) -> Result<()> {
        let (tally, mut reported_at) = (self.client.context(), Instant::now());
        // librdkafka sends the messages again by itself, so this only reports the outage.
        let mut retry = Retry::new(&self.run, &self.stage).with_delays(FIRST_DELAY, FIRST_DELAY);
        loop {
            let mut count = tally.count.lock();
            let is_open = |count: &mut Count| count.unsettled > 0 && count.fault.is_none();
            tally.settled.wait_while_for(&mut count, is_open, POLL);
            count.fault.take().map_or(Ok(()), Err)?;
            if count.unsettled == 0 {
                break;
            }
            drop(count);
            self.run.shutdown.check()?;
            if reported_at.elapsed() >= self.patience {
                let cause = tally.observer.take_complaint().map(|error| error.text);
                retry.wait(cause.as_deref().unwrap_or("the brokers have not answered"))?;
                reported_at = Instant::now();
            }
        }
        retry.succeeded();
        Ok(())
    }
}

fn refusal(error: &KafkaError, topic: &str, key: &str) -> Error {
    let remedy = match error.rdkafka_error_code() {
        Some(RDKafkaErrorCode::MessageSizeTooLarge) => "Raise the topic's max.message.bytes",
        _ => "Mend that",
    };
    let key = key
        .rsplit_once(r#""payload":"#)
        .map_or(key, |(_, own)| &own[..own.len().saturating_sub(1)]);
    anyhow!(
        "the topic {topic} did not take the message with the key {key:.200}: {error}. {remedy}, and run again"
    )
}

impl ClientContext for Tally {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        self.observer.log(level, facility, text);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.observer.error(error, reason);
    }
}

impl ProducerContext for Tally {
    type DeliveryOpaque = ();

    fn delivery(&self, outcome: &DeliveryResult<'_>, (): ()) {
        let mut count = self.count.lock();
        count.unsettled -= 1;
        if let Some(first) = outcome.as_ref().ok().filter(|message| message.offset() == 0) {
            count.begun.entry(first.topic().into()).or_default().insert(first.partition());
        }
        if let (Err((error, message)), None) = (outcome, &count.fault) {
            let key = String::from_utf8_lossy(message.key().unwrap_or_default());
            count.fault = Some(refusal(error, message.topic(), &key));
        }
        if count.unsettled == 0 || count.fault.is_some() {
            self.settled.notify_all();
        }
    }
}
