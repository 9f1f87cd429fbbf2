//! Sends messages, and waits until the brokers have them all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use cdc_core::RunContext;
use cdc_kafka_client::{Access, Observer};
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{
    BaseRecord, DeliveryResult, Producer as _, ProducerContext, ThreadedProducer,
};
use rdkafka::{ClientContext, Message};
use tracing::{info, warn};

pub type Record<'r> = BaseRecord<'r, str, str>;
/// By topic, the partitions in which a message has got the first offset.
type Begun = BTreeMap<String, BTreeSet<i32>>;

pub struct Producer {
    client: ThreadedProducer<Tally>,
    /// As the monitor names the sink.
    stage: String,
    patience: Duration,
    run: RunContext,
}

#[derive(Default)]
struct Tally {
    observer: Observer,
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
    pub fn new(access: &Access, sink: &str, run: &RunContext) -> Result<Self> {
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
        let client = access.client(&settings, Tally::default())?;
        Ok(Self {
            client,
            stage: format!("sink {sink}"),
            patience: access.timeout,
            run: run.clone(),
        })
    }

    pub fn send(&self, mut record: Record) -> Result<()> {
        loop {
            self.client.context().lock().unsettled += 1;
            let Err((error, unsent)) = self.client.send(record) else { return Ok(()) };
            self.client.context().lock().unsettled -= 1;
            if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                return Err(refusal(&error, unsent.topic, unsent.key.unwrap_or_default()));
            }
            self.flush()?;
            record = unsent;
        }
    }

    pub fn take_begun(&self) -> Begun {
        std::mem::take(&mut self.client.context().lock().begun)
    }

    /// Waits for as long as it takes.
    pub fn flush(&self) -> Result<()> {
        let (Self { stage, patience, .. }, tally, mut has_waited) =
            (self, self.client.context(), false);
        loop {
            let is_open = |own: &mut Count| own.unsettled > 0 && own.fault.is_none();
            let waited = tally.settled.wait_timeout_while(tally.lock(), *patience, is_open);
            let (mut count, wait) = waited.unwrap_or_else(PoisonError::into_inner);
            count.fault.take().map_or(Ok(()), Err)?;
            drop(count);
            if !wait.timed_out() {
                break;
            }
            let cause = tally
                .observer
                .take_complaint()
                .map_or("the brokers have not answered".into(), |own| own.text);
            warn!("{stage}: {cause}; the pipeline waits for it");
            self.run.observer.waiting_for(stage, true);
            has_waited = true;
        }
        if has_waited {
            self.run.observer.waiting_for(stage, false);
            info!("{stage} is back");
        }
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

impl Tally {
    fn lock(&self) -> MutexGuard<'_, Count> {
        self.count.lock().unwrap_or_else(PoisonError::into_inner)
    }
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
        let mut count = self.lock();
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
