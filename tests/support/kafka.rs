//! Gives a test private Kafka topics, on the cluster that `CDC_TEST_KAFKA` names or else on a mock.

use std::ffi::CStr;
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::bindings::rd_kafka_header_add;
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::OwnedHeaders;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};
use rdkafka::{ClientConfig, Message as _, Offset, TopicPartitionList};

use super::{Job, MockKafka, unique_name};

pub const PARTITIONS: i32 = 4;
const HEARTBEAT: &str = r#"{"ts_ms":1}"#;
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Kafka {
    pub brokers: String,
    /// The address that pipelines connect to, which may be a gateway's.
    pub address: String,
    /// The consumer group's name, and the prefix of each topic's name.
    pub prefix: String,
    mock: Option<Arc<MockKafka>>,
    producer: BaseProducer,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Message {
    pub partition: i32,
    pub key: String,
    pub value: Option<String>,
}

impl Kafka {
    pub fn new() -> Self {
        std::env::var("CDC_TEST_KAFKA")
            .map_or_else(|_| Self::mocked(), |brokers| Self::at(brokers, None))
    }

    /// Always uses the mock, for a test that makes the broker misbehave.
    pub fn mocked() -> Self {
        let mock = MockKafka::start();
        let brokers = mock.cluster().bootstrap_servers();
        Self::at(brokers, Some(Arc::new(mock)))
    }

    fn at(brokers: String, mock: Option<Arc<MockKafka>>) -> Self {
        let producer = config(&brokers).set("partitioner", "murmur2").create().unwrap();
        Self { address: brokers.clone(), brokers, prefix: unique_name(), mock, producer }
    }

    pub fn mock(&self) -> &Arc<MockKafka> {
        self.mock.as_ref().unwrap()
    }

    pub fn topic(&self, table: &str) -> String {
        format!("{}.{table}", self.prefix)
    }

    pub fn sink(&self, keys: &str) -> String {
        let (access, topic) = (self.access(), self.topic("{table}"));
        format!(
            "[[sink]]\ntype = 'kafka'\n{access}topic = '{topic}'\npartitions = {PARTITIONS}\n{keys}\n"
        )
    }

    /// One more worker of the same group, for all the topics. `rest` may begin with keys of the source.
    pub fn worker(&self, rest: &str) -> Job {
        let (access, group, properties) = (self.access(), &self.prefix, self.properties());
        Job::from_file(format!(
            "[source]\ntype = 'kafka'\n{access}topics = ['{group}.*']\ngroup = '{group}'\n{properties}\n{rest}"
        ))
    }

    /// A rebalance on the mock takes nearly a session, and its transactions' markers have no checksum.
    pub fn properties(&self) -> String {
        let session = if self.mock.is_some() { "2000, check.crcs = false" } else { "6000" };
        format!("properties = {{ 'heartbeat.interval.ms' = 200, session.timeout.ms = {session} }}")
    }

    fn access(&self) -> String {
        format!("brokers = '{}'\nshapes_topic = '{}-shapes'\n", self.address, self.prefix)
    }

    pub fn create(&self, table: &str) {
        let topic = self.topic(table);
        if let Some(mock) = &self.mock {
            return mock.cluster().create_topic(&topic, PARTITIONS, 1).unwrap();
        }
        let admin: AdminClient<_> = config(&self.brokers).create().unwrap();
        let wanted = NewTopic::new(&topic, PARTITIONS, TopicReplication::Fixed(-1))
            .set("cleanup.policy", "compact");
        let created =
            futures_executor::block_on(admin.create_topics([&wanted], &AdminOptions::new()));
        created.unwrap().remove(0).unwrap();
    }

    /// Sends to the partition that librdkafka's copy of the Java client's partitioner picks.
    pub fn send(&self, table: &str, key: Option<&str>, value: Option<&str>) {
        let topic = self.topic(table);
        let mut record = BaseRecord::<str, str>::to(&topic);
        (record.key, record.payload) = (key, value);
        self.producer.send(record).unwrap();
        self.producer.flush(TIMEOUT).unwrap();
    }

    #[expect(unsafe_code, reason = "the crate takes only names in UTF-8")]
    pub fn send_with_header(&self, table: &str, (key, value): (&str, &str), name: &CStr) {
        let (topic, headers) = (self.topic(table), OwnedHeaders::new());
        let native = ptr::from_ref(headers.as_borrowed()).cast_mut().cast();
        // SAFETY: borrowed headers are librdkafka's own, which copies the name.
        unsafe { rd_kafka_header_add(native, name.as_ptr(), -1, ptr::null(), 0) };
        self.producer
            .send(BaseRecord::to(&topic).key(key).payload(value).headers(headers))
            .unwrap();
        self.producer.flush(TIMEOUT).unwrap();
    }

    /// Leaves an offset with no message in each partition, as compaction does: a transaction's marker.
    pub fn leave_gap(&self, table: &str) {
        let (topic, mut config) = (self.topic(table), config(&self.brokers));
        let producer: BaseProducer =
            config.set("transactional.id", unique_name()).create().unwrap();
        producer.init_transactions(TIMEOUT).and_then(|()| producer.begin_transaction()).unwrap();
        for partition in 0..PARTITIONS {
            producer
                .send(BaseRecord::to(&topic).partition(partition).key("{}").payload(HEARTBEAT))
                .unwrap();
        }
        producer.flush(TIMEOUT).and_then(|()| producer.commit_transaction(TIMEOUT)).unwrap();
    }

    /// Reads the whole topic, ordered by partition and then by offset.
    pub fn messages(&self, table: &str) -> Vec<Message> {
        let (consumer, mut open, mut all) = (self.consumer(), PARTITIONS, Vec::new());
        consumer.assign(&self.partitions(table)).unwrap();
        let text = |bytes: &[u8]| String::from_utf8(bytes.into()).unwrap();
        while open > 0 {
            match consumer.poll(TIMEOUT).unwrap() {
                Err(KafkaError::PartitionEOF(_)) => open -= 1,
                polled => {
                    let message = polled.unwrap();
                    all.push(Message {
                        partition: message.partition(),
                        key: text(message.key().unwrap()),
                        value: message.payload().map(text),
                    });
                }
            }
        }
        all.sort_by_key(|message| message.partition);
        all
    }

    /// How many of the topics' messages the group has yet to commit.
    pub fn lag(&self, tables: &[&str]) -> i64 {
        let (consumer, mut lag) = (self.consumer(), 0);
        for table in tables {
            for committed in
                consumer.committed_offsets(self.partitions(table), TIMEOUT).unwrap().elements()
            {
                let end = consumer
                    .fetch_watermarks(committed.topic(), committed.partition(), TIMEOUT)
                    .unwrap()
                    .1;
                lag += end - committed.offset().to_raw().unwrap().max(0);
            }
        }
        lag
    }

    /// Simulates a lost disk: the topic is empty again, but the group keeps its offsets.
    pub fn lose_messages(&self, table: &str) {
        let consumer = self.consumer();
        let offsets = consumer.committed_offsets(self.partitions(table), TIMEOUT).unwrap();
        self.mock().delete_topic(&self.topic(table));
        self.create(table);
        // The mock takes offsets only from a member.
        consumer.subscribe(&[&self.topic(table)]).unwrap();
        while consumer.assignment().unwrap().count() == 0 {
            consumer.poll(Duration::from_millis(50));
        }
        consumer.commit(&offsets, CommitMode::Sync).unwrap();
    }

    fn partitions(&self, table: &str) -> TopicPartitionList {
        let mut list = TopicPartitionList::new();
        list.add_partition_range(&self.topic(table), 0, PARTITIONS - 1);
        list.set_all_offsets(Offset::Beginning).unwrap();
        list
    }

    fn consumer(&self) -> BaseConsumer {
        let mut config = config(&self.brokers);
        config
            .set("group.id", &self.prefix)
            .set("enable.auto.commit", "false")
            .set("session.timeout.ms", "2000")
            .set("heartbeat.interval.ms", "200")
            .set("fetch.wait.max.ms", "10");
        config.set("enable.partition.eof", "true").create().unwrap()
    }
}

fn config(brokers: &str) -> ClientConfig {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", brokers);
    config
}
