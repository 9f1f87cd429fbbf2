//! Questions about topics, and their creation.

use std::collections::BTreeMap;
use std::mem;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cdc_core::Shutdown;
use cdc_core::event::Partition;
use rdkafka::admin::{
    AdminClient, AdminOptions, ConfigResource, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::config::FromClientConfigAndContext;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode};
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use tracing::{info, warn};

use crate::access::Complaint;
use crate::security::PROTOCOL;
use crate::{Access, ErrorRecorder};

/// The limit of a blocking call that is repeated, so that a refused login or a shutdown shows soon.
pub const SHORT_WAIT: Duration = Duration::from_secs(1);
const PAUSE: Duration = Duration::from_millis(50);
const MOST_COMPLAINTS: usize = 20;
/// Kafka's own defaults.
const TOMBSTONES_KEPT: Duration = Duration::from_secs(86_400);
const MESSAGE_BYTES: usize = 1_048_588;
/// A week, for the topics that are created here.
const TOMBSTONE_MILLIS: &str = "604800000";

pub type Offsets = BTreeMap<Partition, i64>;

pub struct Cluster {
    pub access: Access,
    /// Ends every wait for the brokers.
    pub shutdown: Shutdown,
    client: OnceLock<BaseConsumer<ErrorRecorder>>,
}

/// A fault that waiting may cure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Away(pub String);

#[derive(Clone)]
pub struct Retention {
    /// `cleanup.policy`, if the cluster says it.
    pub policy: Option<String>,
    pub tombstones: Duration,
    /// How old a message is before compaction touches it.
    pub untouched: Duration,
    /// `max.message.bytes`
    pub message_bytes: usize,
}

impl Retention {
    /// Whether each key's last message stays for good.
    pub fn keeps_every_key(&self) -> bool {
        self.policy.as_deref() == Some("compact")
    }

    pub fn may_compact(&self) -> bool {
        self.policy.as_ref().is_none_or(|own| own.contains("compact"))
    }

    fn of(resource: Option<&ConfigResource>) -> Self {
        let value = |name| resource?.get(name)?.value.clone();
        let span = |name| value(name)?.parse().ok().map(Duration::from_millis);
        Self {
            policy: value("cleanup.policy"),
            tombstones: span("delete.retention.ms").unwrap_or(TOMBSTONES_KEPT),
            untouched: span("min.compaction.lag.ms").unwrap_or_default(),
            message_bytes: value("max.message.bytes")
                .and_then(|bytes| bytes.parse().ok())
                .unwrap_or(MESSAGE_BYTES),
        }
    }
}

impl Cluster {
    /// It connects at the first question.
    pub fn new(access: &Access, shutdown: &Shutdown) -> Result<Self> {
        let cluster =
            Self { client: OnceLock::new(), access: access.clone(), shutdown: shutdown.clone() };
        // So that a certificate or a key that cannot be read shows as a mistake in the pipeline.
        if access.property(PROTOCOL).is_some() {
            cluster.client()?;
        }
        Ok(cluster)
    }

    /// The user's properties win over `settings`.
    pub fn create_client<C: ClientContext, T: FromClientConfigAndContext<C>>(
        &self,
        settings: &[(&str, &str)],
        context: C,
    ) -> Result<T> {
        self.access.client(settings, context, &self.shutdown)
    }

    fn client(&self) -> Result<&BaseConsumer<ErrorRecorder>> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let client = self.create_client(&[], ErrorRecorder::default())?;
        Ok(self.client.get_or_init(|| client))
    }

    /// Each topic that the user may see, with its number of partitions.
    pub fn topics(&self) -> Result<BTreeMap<String, i32>> {
        let client = self.client()?;
        let metadata = self.ask("list the topics", |wait| client.fetch_metadata(None, wait))?;
        let topics = metadata.topics().iter().filter(|own| !own.partitions().is_empty());
        Ok(topics.map(|own| (own.name().into(), own.partitions().len() as i32)).collect())
    }

    /// The offset of each partition's oldest message.
    pub fn starts(&self, partitions: impl IntoIterator<Item = Partition>) -> Result<Offsets> {
        self.offsets(partitions, Offset::Beginning)
    }

    /// The offset that each partition's next message will have.
    pub fn ends(&self, partitions: impl IntoIterator<Item = Partition>) -> Result<Offsets> {
        self.offsets(partitions, Offset::End)
    }

    fn offsets(
        &self,
        partitions: impl IntoIterator<Item = Partition>,
        edge: Offset,
    ) -> Result<Offsets> {
        let asked = list_of(partitions.into_iter().map(|own| (own, edge)))?;
        if asked.count() == 0 {
            return Ok(Offsets::new());
        }
        let (client, mut has_failed) = (self.client()?, false);
        self.ask("read the topics' offsets", |wait| {
            // librdkafka would go on asking a dead leader, for as long as it has that cached.
            if mem::replace(&mut has_failed, true) {
                client.fetch_metadata(None, wait)?;
            }
            let answer = client.offsets_for_times(asked.clone(), wait)?;
            let offset = |own: &rdkafka::topic_partition_list::TopicPartitionListElem| {
                own.error()?;
                let Offset::Offset(offset) = own.offset() else {
                    return Err(KafkaError::OffsetFetch(RDKafkaErrorCode::LeaderNotAvailable));
                };
                Ok(((own.topic().to_owned(), own.partition()), offset))
            };
            answer.elements().iter().map(offset).collect()
        })
    }

    /// Each offset that the group has committed for one of these, with its metadata.
    pub fn committed(
        &self,
        group: &str,
        partitions: impl IntoIterator<Item = Partition>,
    ) -> Result<BTreeMap<Partition, (i64, String)>> {
        let asked = list_of(partitions.into_iter().map(|own| (own, Offset::Invalid)))?;
        if asked.count() == 0 {
            return Ok(BTreeMap::new());
        }
        let client: BaseConsumer<_> = self.create_client(
            &[("group.id", group), ("enable.auto.commit", "false")],
            ErrorRecorder::default(),
        )?;
        self.ask("read the group's offsets", |wait| committed_by(&client, asked.clone(), wait))
    }

    /// In the order of `topics`.
    pub fn retentions(&self, topics: &[&str]) -> Result<Vec<Retention>> {
        let began = Instant::now();
        loop {
            let described = if topics.is_empty() { None } else { self.describe(topics)? };
            let Some(described) = described else {
                return Ok(vec![Retention::of(None); topics.len()]);
            };
            // The crate drops each topic's error: a missing right, or a topic that is too new.
            let is_blank = |index| {
                described.get(index).is_none_or(|own: &ConfigResource| own.entries.is_empty())
            };
            let Some(blank) = (0..topics.len()).position(is_blank) else {
                return Ok(described.iter().map(Some).map(Retention::of).collect());
            };
            ensure!(
                began.elapsed() < self.access.timeout,
                "cannot read the settings of the topic {}; give the user the right DescribeConfigs on it",
                topics[blank]
            );
            self.shutdown.sleep(PAUSE * 5)?;
        }
    }

    /// None where the broker knows no such request.
    fn describe(&self, topics: &[&str]) -> Result<Option<Vec<ConfigResource>>> {
        let (admin, wanted): (_, Vec<_>) =
            (self.admin()?, topics.iter().map(|own| ResourceSpecifier::Topic(own)).collect());
        let client = self.client()?;
        self.ask("read the topics' settings", |wait| {
            let broker = client.fetch_metadata(topics.first().copied(), wait)?.orig_broker_id();
            let options = AdminOptions::new()
                .request_timeout(Some(wait))
                .broker_id((broker >= 0).then_some(broker));
            match self.block_on(admin.describe_configs(&wanted, &options)) {
                Err(KafkaError::AdminOp(RDKafkaErrorCode::UnsupportedFeature)) => Ok(None),
                answer => Ok(Some(answer?.into_iter().flatten().collect())),
            }
        })
    }

    /// Makes a compacted topic, unless there is one. Returns its number of partitions.
    pub fn create(&self, topic: &str, partitions: i32) -> Result<i32> {
        let (admin, doing) = (self.admin()?, format!("create the topic {topic}"));
        if self.describe(&[topic])?.is_some() {
            let wanted = NewTopic::new(topic, partitions, TopicReplication::Fixed(-1))
                .set("cleanup.policy", "compact")
                .set("delete.retention.ms", TOMBSTONE_MILLIS);
            let options = AdminOptions::new().request_timeout(Some(self.access.timeout));
            let answer =
                self.ask(&doing, |_| self.block_on(admin.create_topics([&wanted], &options)))?;
            match answer.into_iter().next() {
                Some(Err((_, RDKafkaErrorCode::TopicAlreadyExists))) => {}
                Some(Err((_, code))) => {
                    bail!("cannot {doing}: {code}. Create it yourself, with cleanup.policy=compact")
                }
                _ => info!("created the topic {topic}"),
            }
        } else {
            warn!(
                "the broker takes no request to {doing}, so it is left to make one with its own defaults"
            );
        }
        self.ask(&doing, |wait| {
            let metadata = admin.inner().fetch_metadata(Some(topic), wait)?;
            let count = metadata.topics().first().map_or(0, |own| own.partitions().len() as i32);
            let unknown = KafkaError::MetadataFetch(RDKafkaErrorCode::UnknownTopicOrPartition);
            if count > 0 { Ok(count) } else { Err(unknown) }
        })
    }

    /// Takes what librdkafka has to say, until it has been silent for so long.
    fn listen(&self, silence: Duration) -> Option<Complaint> {
        let client = self.client.get()?;
        std::iter::from_fn(|| client.poll(silence)).take(MOST_COMPLAINTS).for_each(drop);
        client.context().take_complaint()
    }

    fn admin(&self) -> Result<AdminClient<ErrorRecorder>> {
        self.create_client(&[], ErrorRecorder::default())
    }

    fn block_on<T>(&self, request: impl Future<Output = KafkaResult<T>>) -> KafkaResult<T> {
        let answer = futures_executor::block_on(self.shutdown.interruptible(request));
        answer.unwrap_or(Err(KafkaError::Canceled))
    }

    /// Tries until the timeout, and then says that the cluster is [`Away`].
    fn ask<T>(
        &self,
        doing: &str,
        mut attempt: impl FnMut(Duration) -> KafkaResult<T>,
    ) -> Result<T> {
        let (Access { brokers, timeout, .. }, began) = (&self.access, Instant::now());
        // Its errors say why another client's attempt fails.
        let client = self.client()?;
        self.shutdown.check()?;
        let (mut outcome, mut cause) = (attempt(SHORT_WAIT), None);
        loop {
            let error = match outcome {
                Ok(answer) => {
                    self.listen(Duration::ZERO);
                    return Ok(answer);
                }
                Err(error) => error,
            };
            self.shutdown.check()?;
            if let Some(complaint) = self.listen(PAUSE) {
                ensure!(
                    !complaint.is_refusal,
                    "cannot log in to Kafka at {brokers}: {}. Check `user`, `password`, `sasl` and `ca_file`",
                    complaint.text
                );
                cause = Some(complaint.text);
            }
            if let Some(
                RDKafkaErrorCode::TopicAuthorizationFailed
                | RDKafkaErrorCode::GroupAuthorizationFailed,
            ) = error.rdkafka_error_code()
            {
                return Err(error)
                    .with_context(|| format!("cannot {doing}; give the user the right to"));
            }
            if began.elapsed() >= *timeout {
                let cause = cause.unwrap_or_else(|| error.to_string());
                bail!(Away(format!(
                    "cannot {doing} at {brokers} ({cause}); check that Kafka runs, and `brokers` and `tls`"
                )));
            }
            // A long wait cannot be interrupted, so only a broker that is connected gets one.
            outcome = probe(client)
                .and_then(|()| attempt(timeout.saturating_sub(began.elapsed()).max(SHORT_WAIT)));
        }
    }
}

/// Fails if the client has no connection to any broker after a short wait. A slow broker passes.
pub fn probe<C: ConsumerContext>(client: &BaseConsumer<C>) -> KafkaResult<()> {
    match client.fetch_metadata(None, SHORT_WAIT) {
        Err(error @ KafkaError::MetadataFetch(RDKafkaErrorCode::BrokerTransportFailure)) => {
            Err(error)
        }
        _ => Ok(()),
    }
}

/// As [`Cluster::committed`], for the client's own group.
pub fn committed_by<C: ConsumerContext>(
    client: &BaseConsumer<C>,
    asked: TopicPartitionList,
    wait: Duration,
) -> KafkaResult<BTreeMap<Partition, (i64, String)>> {
    let (answer, mut all) = (client.committed_offsets(asked, wait)?, BTreeMap::new());
    for own in answer.elements() {
        own.error()?;
        if let Offset::Offset(offset) = own.offset() {
            all.insert((own.topic().into(), own.partition()), (offset, own.metadata().into()));
        }
    }
    Ok(all)
}

pub fn list_of(
    offsets: impl IntoIterator<Item = (Partition, Offset)>,
) -> KafkaResult<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    for ((topic, number), offset) in offsets {
        list.add_partition(&topic, number).set_offset(offset)?;
    }
    Ok(list)
}

#[cfg(test)]
mod tests {
    use cdc_core::config::Section;
    use rdkafka::mocking::MockCluster;

    use super::*;
    use crate::Keys;

    #[test]
    fn a_dead_leaders_successor_is_asked_for_the_offsets() {
        let (mock, partition) = (MockCluster::new(2).unwrap(), ("t".to_owned(), 0));
        mock.create_topic("t", 1, 2).and_then(|()| mock.partition_leader("t", 0, Some(1))).unwrap();
        let text = format!("brokers = '{}'", mock.bootstrap_servers());
        let keys = Keys::take_from(&mut Section::parse_arguments(&text).unwrap()).unwrap();
        let cluster = Cluster::new(&keys.resolve().unwrap(), &Shutdown::default()).unwrap();
        cluster.ends([partition.clone()]).unwrap();
        mock.broker_down(1).and_then(|()| mock.partition_leader("t", 0, Some(2))).unwrap();
        assert_eq!(cluster.ends([partition.clone()]).unwrap(), [(partition, 0)].into());
    }

    #[test]
    fn a_shutdown_ends_each_wait_for_brokers_that_are_down() {
        let mock = MockCluster::new(1).unwrap();
        mock.broker_down(1).unwrap();
        let requests: [(&str, fn(&Cluster) -> Result<()>); 4] = [
            ("", |cluster| cluster.topics().map(drop)),
            ("tls = false", |cluster| cluster.ends([("t".into(), 0)]).map(drop)),
            ("tls = false", |cluster| cluster.committed("g", [("t".into(), 0)]).map(drop)),
            ("tls = false", |cluster| cluster.create("t", 1).map(drop)),
        ];
        let (shutdown, began) = (Shutdown::default(), Instant::now());
        std::thread::scope(|scope| {
            for (tls, request) in requests {
                let text =
                    format!("brokers = '{}'\ntimeout = '2m'\n{tls}", mock.bootstrap_servers());
                let keys = Keys::take_from(&mut Section::parse_arguments(&text).unwrap()).unwrap();
                let cluster = Cluster::new(&keys.resolve().unwrap(), &shutdown).unwrap();
                scope.spawn(move || {
                    assert!(request(&cluster).unwrap_err().is::<cdc_core::Stopped>())
                });
            }
            std::thread::sleep(SHORT_WAIT * 3);
            shutdown.request();
        });
        assert!(began.elapsed() < Duration::from_secs(20));
    }
}
