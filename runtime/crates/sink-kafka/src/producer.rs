//! Sends messages, and waits until the brokers have acknowledged them all.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow};
use cdc_core::RunContext;
use cdc_core::retry::{FIRST_DELAY, Retry};
use cdc_kafka_client::{Cluster, ErrorRecorder, POLL_INTERVAL};
use parking_lot::{Condvar, Mutex};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{
    BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer,
};
use rdkafka::{ClientContext, Message};

pub type Record<'r> = BaseRecord<'r, str, str>;
/// By topic, the partitions in which a message was written at offset 0.
type FirstWrites = BTreeMap<String, BTreeSet<i32>>;

/// Dropping it purges the messages that the brokers have not acknowledged.
pub struct Producer {
    client: ThreadedProducer<DeliveryTracker>,
    /// The sink's name as the observer knows it.
    peer: String,
    timeout: Duration,
    run: RunContext,
}

#[derive(Default)]
struct DeliveryTracker {
    errors: ErrorRecorder,
    state: Mutex<DeliveryState>,
    delivered: Condvar,
}

#[derive(Default)]
struct DeliveryState {
    in_flight: u64,
    error: Option<Error>,
    first_writes: FirstWrites,
}

impl Producer {
    pub fn new(cluster: &Cluster, sink: &str, run: &RunContext) -> Result<Self> {
        let settings = [
            ("enable.idempotence", "true"),
            // Only this producer can resend a message in order, so messages never time out.
            ("message.timeout.ms", "0"),
            // A deleted topic would be recreated uncompacted, and would look complete.
            ("allow.auto.create.topics", "false"),
            ("compression.type", "lz4"),
            ("batch.size", "262144"),
            // Room for the largest event with its schemas. The topic has its own limit.
            ("message.max.bytes", "50000000"),
            ("queue.buffering.max.kbytes", "65536"),
            ("linger.ms", "2"),
        ];
        let client = cluster.create_client(&settings, DeliveryTracker::default())?;
        Ok(Self {
            client,
            peer: format!("sink {sink}"),
            timeout: cluster.connection.timeout,
            run: run.clone(),
        })
    }

    pub fn send(&self, mut record: Record) -> Result<()> {
        loop {
            self.client.context().state.lock().in_flight += 1;
            let Err((error, unsent)) = self.client.send(record) else { return Ok(()) };
            self.client.context().state.lock().in_flight -= 1;
            if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                return Err(delivery_error(&error, unsent.topic, unsent.key.unwrap_or_default()));
            }
            self.flush()?;
            record = unsent;
        }
    }

    pub fn take_first_writes(&self) -> FirstWrites {
        std::mem::take(&mut self.client.context().state.lock().first_writes)
    }

    /// Waits until the brokers have every message, or until a shutdown.
    pub fn flush(&self) -> Result<()> {
        let (tracker, mut reported_at) = (self.client.context(), Instant::now());
        // librdkafka sends the messages again by itself, so this only reports the outage.
        let mut retry = Retry::new(&self.run, &self.peer).with_delays(FIRST_DELAY, FIRST_DELAY);
        loop {
            let mut state = tracker.state.lock();
            let is_pending =
                |state: &mut DeliveryState| state.in_flight > 0 && state.error.is_none();
            tracker.delivered.wait_while_for(&mut state, is_pending, POLL_INTERVAL);
            state.error.take().map_or(Ok(()), Err)?;
            if state.in_flight == 0 {
                break;
            }
            drop(state);
            self.run.shutdown.check()?;
            if reported_at.elapsed() >= self.timeout {
                let cause = tracker.errors.take_last_error().map(|error| error.text);
                retry.wait(cause.as_deref().unwrap_or("the brokers have not answered"))?;
                reported_at = Instant::now();
            }
        }
        retry.succeeded();
        Ok(())
    }
}

fn delivery_error(error: &KafkaError, topic: &str, key: &str) -> Error {
    let remedy = match error.rdkafka_error_code() {
        Some(RDKafkaErrorCode::MessageSizeTooLarge) => "Raise the topic's max.message.bytes",
        _ => "Fix that",
    };
    let key = key
        .rsplit_once(r#""payload":"#)
        .map_or(key, |(_, payload)| &payload[..payload.len().saturating_sub(1)]);
    anyhow!(
        "the topic {topic} did not take the message with the key {key:.200}: {error}. {remedy}, and run again"
    )
}

impl ClientContext for DeliveryTracker {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        self.errors.log(level, facility, text);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.errors.error(error, reason);
    }
}

impl ProducerContext for DeliveryTracker {
    type DeliveryOpaque = ();

    fn delivery(&self, outcome: &DeliveryResult<'_>, (): ()) {
        let mut state = self.state.lock();
        state.in_flight -= 1;
        if let Some(first) = outcome.as_ref().ok().filter(|message| message.offset() == 0) {
            state.first_writes.entry(first.topic().into()).or_default().insert(first.partition());
        }
        if let (Err((error, message)), None) = (outcome, &state.error) {
            let key = String::from_utf8_lossy(message.key().unwrap_or_default());
            state.error = Some(delivery_error(error, message.topic(), &key));
        }
        if state.in_flight == 0 || state.error.is_some() {
            self.delivered.notify_all();
        }
    }
}
