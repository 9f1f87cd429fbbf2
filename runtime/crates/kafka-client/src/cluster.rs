//! Queries a cluster for its topics, their settings and their offsets, and creates topics.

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

use crate::error_recorder::ClientError;
use crate::security::PROTOCOL;
use crate::{ConnectionConfig, ErrorRecorder};

/// The limit of a blocking call that is repeated, so that a refused login or a shutdown shows soon.
pub const SHORT_WAIT: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_ERRORS_PER_DRAIN: usize = 20;
/// Kafka's own defaults.
const DEFAULT_TOMBSTONE_RETENTION: Duration = Duration::from_secs(86_400);
const DEFAULT_MAX_MESSAGE_BYTES: usize = 1_048_588;
/// The `delete.retention.ms` of the topics that cdc-run creates: a week.
const CREATED_TOMBSTONE_RETENTION_MILLIS: &str = "604800000";

pub type Offsets = BTreeMap<Partition, i64>;

pub struct Cluster {
    pub connection: ConnectionConfig,
    /// Ends every wait for the brokers.
    pub shutdown: Shutdown,
    client: OnceLock<BaseConsumer<ErrorRecorder>>,
}

/// The cluster did not answer within the timeout. A retry may succeed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(pub String);

/// The settings of a topic that decide which messages it accepts and keeps.
#[derive(Clone)]
pub struct TopicConfig {
    /// None if the broker does not report it.
    pub cleanup_policy: Option<String>,
    /// `delete.retention.ms`
    pub tombstone_retention: Duration,
    /// How old a message is before compaction touches it.
    pub min_compaction_lag: Duration,
    pub max_message_bytes: usize,
}

impl TopicConfig {
    /// Whether each key's last message is kept for ever.
    pub fn keeps_every_key(&self) -> bool {
        self.cleanup_policy.as_deref() == Some("compact")
    }

    pub fn may_compact(&self) -> bool {
        self.cleanup_policy.as_ref().is_none_or(|cleanup_policy| cleanup_policy.contains("compact"))
    }

    fn from_resource(resource: Option<&ConfigResource>) -> Self {
        let value = |name| resource?.get(name)?.value.clone();
        let span = |name| value(name)?.parse().ok().map(Duration::from_millis);
        Self {
            cleanup_policy: value("cleanup.policy"),
            tombstone_retention: span("delete.retention.ms").unwrap_or(DEFAULT_TOMBSTONE_RETENTION),
            min_compaction_lag: span("min.compaction.lag.ms").unwrap_or_default(),
            max_message_bytes: value("max.message.bytes")
                .and_then(|bytes| bytes.parse().ok())
                .unwrap_or(DEFAULT_MAX_MESSAGE_BYTES),
        }
    }
}

impl Cluster {
    /// Connects at the first request.
    pub fn new(connection: &ConnectionConfig, shutdown: &Shutdown) -> Result<Self> {
        let cluster = Self {
            client: OnceLock::new(),
            connection: connection.clone(),
            shutdown: shutdown.clone(),
        };
        // An unreadable certificate or key must be reported as a mistake in the pipeline file.
        if connection.property(PROTOCOL).is_some() {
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
        self.connection.client(settings, context, &self.shutdown)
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
        let metadata = self.request("list the topics", |wait| client.fetch_metadata(None, wait))?;
        let topics = metadata.topics().iter().filter(|topic| !topic.partitions().is_empty());
        Ok(topics.map(|topic| (topic.name().into(), topic.partitions().len() as i32)).collect())
    }

    /// The offset of each partition's oldest message.
    pub fn start_offsets(
        &self,
        partitions: impl IntoIterator<Item = Partition>,
    ) -> Result<Offsets> {
        self.offsets(partitions, Offset::Beginning)
    }

    /// The offset that each partition's next message will have.
    pub fn end_offsets(&self, partitions: impl IntoIterator<Item = Partition>) -> Result<Offsets> {
        self.offsets(partitions, Offset::End)
    }

    fn offsets(
        &self,
        partitions: impl IntoIterator<Item = Partition>,
        which_end: Offset,
    ) -> Result<Offsets> {
        let requested =
            partition_list(partitions.into_iter().map(|partition| (partition, which_end)))?;
        if requested.count() == 0 {
            return Ok(Offsets::new());
        }
        let (client, mut has_failed) = (self.client()?, false);
        self.request("read the topics' offsets", |wait| {
            // librdkafka would go on asking a dead leader, for as long as it has that cached.
            if mem::replace(&mut has_failed, true) {
                client.fetch_metadata(None, wait)?;
            }
            let answer = client.offsets_for_times(requested.clone(), wait)?;
            let offset = |element: &rdkafka::topic_partition_list::TopicPartitionListElem| {
                element.error()?;
                let Offset::Offset(offset) = element.offset() else {
                    return Err(KafkaError::OffsetFetch(RDKafkaErrorCode::LeaderNotAvailable));
                };
                Ok(((element.topic().to_owned(), element.partition()), offset))
            };
            answer.elements().iter().map(offset).collect()
        })
    }

    /// The group's committed offsets for these partitions, each with its metadata.
    pub fn committed(
        &self,
        group: &str,
        partitions: impl IntoIterator<Item = Partition>,
    ) -> Result<BTreeMap<Partition, (i64, String)>> {
        let requested =
            partition_list(partitions.into_iter().map(|partition| (partition, Offset::Invalid)))?;
        if requested.count() == 0 {
            return Ok(BTreeMap::new());
        }
        let client: BaseConsumer<_> = self.create_client(
            &[("group.id", group), ("enable.auto.commit", "false")],
            ErrorRecorder::default(),
        )?;
        self.request("read the group's offsets", |wait| {
            fetch_committed(&client, requested.clone(), wait)
        })
    }

    /// Returns the topics' settings, in the order of `topics`.
    pub fn topic_configs(&self, topics: &[&str]) -> Result<Vec<TopicConfig>> {
        let began = Instant::now();
        loop {
            let described = if topics.is_empty() { None } else { self.describe_configs(topics)? };
            let Some(described) = described else {
                return Ok(vec![TopicConfig::from_resource(None); topics.len()]);
            };
            // rdkafka drops each topic's error, which means a missing right or a topic that is too
            // new.
            let is_missing = |index| {
                described
                    .get(index)
                    .is_none_or(|resource: &ConfigResource| resource.entries.is_empty())
            };
            let Some(missing) = (0..topics.len()).position(is_missing) else {
                return Ok(described.iter().map(Some).map(TopicConfig::from_resource).collect());
            };
            ensure!(
                began.elapsed() < self.connection.timeout,
                "cannot read the settings of the topic {}; give the user the right DescribeConfigs on it",
                topics[missing]
            );
            self.shutdown.sleep(RETRY_DELAY * 5)?;
        }
    }

    /// None if the broker does not support DescribeConfigs.
    fn describe_configs(&self, topics: &[&str]) -> Result<Option<Vec<ConfigResource>>> {
        let (admin, wanted): (_, Vec<_>) =
            (self.admin()?, topics.iter().map(|topic| ResourceSpecifier::Topic(topic)).collect());
        let client = self.client()?;
        self.request("read the topics' settings", |wait| {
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

    /// Creates a compacted topic, unless it exists. Returns its number of partitions.
    pub fn create_topic(&self, topic: &str, partitions: i32) -> Result<i32> {
        let (admin, action) = (self.admin()?, format!("create the topic {topic}"));
        if self.describe_configs(&[topic])?.is_some() {
            let wanted = NewTopic::new(topic, partitions, TopicReplication::Fixed(-1))
                .set("cleanup.policy", "compact")
                .set("delete.retention.ms", CREATED_TOMBSTONE_RETENTION_MILLIS);
            let options = AdminOptions::new().request_timeout(Some(self.connection.timeout));
            let answer =
                self.request(&action, |_| self.block_on(admin.create_topics([&wanted], &options)))?;
            match answer.into_iter().next() {
                Some(Err((_, RDKafkaErrorCode::TopicAlreadyExists))) => {}
                Some(Err((_, code))) => {
                    bail!(
                        "cannot {action}: {code}. Create it yourself, with cleanup.policy=compact"
                    )
                }
                _ => info!("created the topic {topic}"),
            }
        } else {
            warn!(
                "the broker does not support the request to {action}, so it is left to create it with its own defaults"
            );
        }
        self.request(&action, |wait| {
            let metadata = admin.inner().fetch_metadata(Some(topic), wait)?;
            let count =
                metadata.topics().first().map_or(0, |topic| topic.partitions().len() as i32);
            let unknown = KafkaError::MetadataFetch(RDKafkaErrorCode::UnknownTopicOrPartition);
            if count > 0 { Ok(count) } else { Err(unknown) }
        })
    }

    /// Polls the client until it has been quiet for `silence`, and returns its last error.
    fn drain_errors(&self, silence: Duration) -> Option<ClientError> {
        let client = self.client.get()?;
        std::iter::from_fn(|| client.poll(silence)).take(MAX_ERRORS_PER_DRAIN).for_each(drop);
        client.context().take_last_error()
    }

    fn admin(&self) -> Result<AdminClient<ErrorRecorder>> {
        self.create_client(&[], ErrorRecorder::default())
    }

    fn block_on<T>(&self, request: impl Future<Output = KafkaResult<T>>) -> KafkaResult<T> {
        let answer = futures_executor::block_on(self.shutdown.interruptible(request));
        answer.unwrap_or(Err(KafkaError::Canceled))
    }

    /// Retries until the timeout, and then fails with [`Unavailable`]. Callers decide whether to wait
    /// longer.
    fn request<T>(
        &self,
        action: &str,
        mut attempt: impl FnMut(Duration) -> KafkaResult<T>,
    ) -> Result<T> {
        let (ConnectionConfig { brokers, timeout, .. }, began) = (&self.connection, Instant::now());
        // This client's errors also explain why an attempt with another client fails.
        let client = self.client()?;
        self.shutdown.check()?;
        let (mut outcome, mut cause) = (attempt(SHORT_WAIT), None);
        loop {
            let error = match outcome {
                Ok(answer) => {
                    self.drain_errors(Duration::ZERO);
                    return Ok(answer);
                }
                Err(error) => error,
            };
            self.shutdown.check()?;
            if let Some(last_error) = self.drain_errors(RETRY_DELAY) {
                ensure!(
                    !last_error.is_auth_failure,
                    "cannot log in to Kafka at {brokers}: {}. Check `user`, `password`, `sasl` and `ca_file`",
                    last_error.text
                );
                cause = Some(last_error.text);
            }
            if let Some(
                RDKafkaErrorCode::TopicAuthorizationFailed
                | RDKafkaErrorCode::GroupAuthorizationFailed,
            ) = error.rdkafka_error_code()
            {
                return Err(error)
                    .with_context(|| format!("cannot {action}; give the user the right to"));
            }
            if began.elapsed() >= *timeout {
                let cause = cause.unwrap_or_else(|| error.to_string());
                bail!(Unavailable(format!(
                    "cannot {action} at {brokers} ({cause}); check that Kafka runs, and `brokers` and `tls`"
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
pub fn fetch_committed<C: ConsumerContext>(
    client: &BaseConsumer<C>,
    requested: TopicPartitionList,
    wait: Duration,
) -> KafkaResult<BTreeMap<Partition, (i64, String)>> {
    let (answer, mut all) = (client.committed_offsets(requested, wait)?, BTreeMap::new());
    for element in answer.elements() {
        element.error()?;
        if let Offset::Offset(offset) = element.offset() {
            let partition = (element.topic().into(), element.partition());
            all.insert(partition, (offset, element.metadata().into()));
        }
    }
    Ok(all)
}

pub fn partition_list(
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
    use crate::ConnectionSettings;

    #[test]
    fn a_dead_leaders_successor_is_asked_for_the_offsets() {
        let (mock, partition) = (MockCluster::new(2).unwrap(), ("t".to_owned(), 0));
        mock.create_topic("t", 1, 2).and_then(|()| mock.partition_leader("t", 0, Some(1))).unwrap();
        let text = format!("brokers = '{}'", mock.bootstrap_servers());
        let settings =
            ConnectionSettings::take_from(&mut Section::parse_arguments(&text).unwrap()).unwrap();
        let cluster = Cluster::new(&settings.resolve().unwrap(), &Shutdown::default()).unwrap();
        cluster.end_offsets([partition.clone()]).unwrap();
        mock.broker_down(1).and_then(|()| mock.partition_leader("t", 0, Some(2))).unwrap();
        assert_eq!(cluster.end_offsets([partition.clone()]).unwrap(), [(partition, 0)].into());
    }

    #[test]
    fn a_shutdown_ends_each_wait_for_brokers_that_are_down() {
        let mock = MockCluster::new(1).unwrap();
        mock.broker_down(1).unwrap();
        type Request = fn(&Cluster) -> Result<()>;
        let requests: [(&str, Request); 4] = [
            ("", |cluster| cluster.topics().map(drop)),
            ("tls = false", |cluster| cluster.end_offsets([("t".into(), 0)]).map(drop)),
            ("tls = false", |cluster| cluster.committed("g", [("t".into(), 0)]).map(drop)),
            ("tls = false", |cluster| cluster.create_topic("t", 1).map(drop)),
        ];
        let shutdown = Shutdown::default();
        std::thread::scope(|scope| {
            for (tls, request) in requests {
                let text =
                    format!("brokers = '{}'\ntimeout = '2m'\n{tls}", mock.bootstrap_servers());
                let settings =
                    ConnectionSettings::take_from(&mut Section::parse_arguments(&text).unwrap())
                        .unwrap();
                let cluster = Cluster::new(&settings.resolve().unwrap(), &shutdown).unwrap();
                scope.spawn(move || {
                    assert!(request(&cluster).unwrap_err().is::<cdc_core::Stopped>())
                });
            }
            std::thread::sleep(SHORT_WAIT * 3);
            shutdown.request();
        });
    }
}
