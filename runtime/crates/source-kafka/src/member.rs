//! A worker's place in its consumer group. It has a thread of its own, so that a slow sink costs
//! the worker no partition.
//!
//! A claim is a commit of the old offsets with a new epoch. The broker takes that only from a
//! member of the group's present generation, so a partition's epochs grow with its owners.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cdc_core::event::{Assignment, Lease, Partition};
use cdc_kafka_client::{Cluster, ErrorRecorder, POLL, committed_by, list_of, probe};
use jiff::Timestamp;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{
    BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance, RebalanceProtocol,
};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use tracing::{debug, warn};

use crate::group::{Group, Ledger, Standings, Term};
use crate::progress::Progress;

/// Epochs begin as the seconds since this, so that they grow also past a group that was deleted.
const FIRST_SECOND: i64 = 1_577_836_800;
const RENEWAL: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(300);
/// How long a rebalance waits for the sinks. What they then lack is read again.
const DRAINING: Duration = Duration::from_secs(2);

pub struct Subscription {
    pub group: String,
    pub topics: Vec<String>,
    /// With their numbers of partitions. Whoever has the first of one writes all of its rows.
    pub whole: BTreeMap<String, i32>,
    /// By topic, the last barrier that this worker has passed.
    pub barriers: BTreeMap<String, i64>,
    /// Its claim marks each partition as owed.
    pub resends_all: bool,
    pub checkpointed: Arc<AtomicU64>,
}

struct Member {
    group: Arc<Group>,
    subscription: Subscription,
    observer: ErrorRecorder,
    timeout: Duration,
    /// The partitions may have changed.
    has_news: AtomicBool,
    /// librdkafka has reported an error since the brokers last answered a probe.
    may_be_disconnected: AtomicBool,
}

type Client = BaseConsumer<Member>;

pub fn join(
    group: &Arc<Group>,
    cluster: &Cluster,
    subscription: Subscription,
) -> Result<Receiver<Result<Term>>> {
    let (name, topics) = (subscription.group.clone(), subscription.topics.clone());
    let mut settings = vec![("group.id", &*name), ("enable.auto.commit", "false")];
    // It shares out each topic evenly, where the sticky one would only their sum.
    if cluster.access.property("group.protocol").is_none_or(|own| own == "classic") {
        settings.push(("partition.assignment.strategy", "roundrobin"));
    }
    let member = Member {
        group: group.clone(),
        subscription,
        observer: ErrorRecorder::default(),
        timeout: cluster.access.timeout,
        has_news: false.into(),
        may_be_disconnected: false.into(),
    };
    let client: Client = cluster.create_client(&settings, member)?;
    client.subscribe(&topics.iter().map(String::as_str).collect::<Vec<_>>())?;
    let (terms, received) = mpsc::channel();
    let serve = move || {
        drop(client.context().serve(&client, &terms).map_err(|error| terms.send(Err(error))))
    };
    group.is_served_by(thread::Builder::new().name("group".into()).spawn(serve)?);
    Ok(received)
}

impl Member {
    fn serve(&self, client: &Client, terms: &Sender<Result<Term>>) -> Result<()> {
        let (mut committed_at, mut tried_at) = (Instant::now(), None::<Instant>);
        while !self.group.is_leaving() {
            if let Some(Err(error)) = client.poll(POLL) {
                self.judge(error)?;
            }
            if self.group.is_rebalancing.load(SeqCst)
                || tried_at.is_some_and(|own| own.elapsed() < RETRY)
            {
                continue;
            }
            let is_lost =
                self.group.ledger().assignment.as_ref().is_some_and(|own| own.lease.is_lost());
            let outcome = if is_lost || self.has_news.load(SeqCst) {
                // Else a claim that a target refuses would be made again with no pause.
                tried_at = Some(Instant::now());
                self.assignment(client)
                    .map(|term| term.into_iter().for_each(|own| drop(terms.send(Ok(own)))))
            } else if self.take_stock() || committed_at.elapsed() >= RENEWAL {
                committed_at = Instant::now();
                self.commit(client)
            } else {
                Ok(())
            };
            if let Err(error) = outcome {
                tried_at = Some(Instant::now());
                self.judge(error.downcast()?)?;
            }
        }
        // Closing the client revokes the partitions, and so commits.
        Ok(())
    }

    /// Lets through the faults that a rebalance or some waiting cures.
    fn judge(&self, error: KafkaError) -> Result<()> {
        use RDKafkaErrorCode::*;
        let complaint = self.observer.take_complaint();
        let is_lasting = matches!(error, KafkaError::MessageConsumptionFatal(_))
            || (error.rdkafka_error_code() == Some(Authentication)
                && complaint.as_ref().is_none_or(|own| own.is_refusal))
            || matches!(
                error.rdkafka_error_code(),
                Some(
                    GroupAuthorizationFailed
                        | TopicAuthorizationFailed
                        | InvalidGroupId
                        | InvalidSessionTimeout
                        | InconsistentGroupProtocol
                        | GroupMaxSizeReached
                        | FencedInstanceId
                        | OffsetMetadataTooLarge
                        | UnsupportedFeature
                        | Fatal
                )
            );
        let cause = complaint.map(|own| format!(" ({})", own.text)).unwrap_or_default();
        if is_lasting {
            bail!(
                "Kafka refuses this worker in the group {}: {error}{cause}",
                self.subscription.group
            );
        }
        debug!("the group: {error}{cause}");
        Ok(())
    }

    /// With no broker, librdkafka would hold a commit for the whole session timeout. The commit
    /// cannot be interrupted, and the client cannot be closed meanwhile.
    fn check_connected(&self, client: &Client) -> Result<()> {
        if self.may_be_disconnected.load(SeqCst) {
            probe(client)?;
            self.may_be_disconnected.store(false, SeqCst);
        }
        Ok(())
    }

    /// None where the worker has just what it had.
    fn assignment(&self, client: &Client) -> Result<Option<Term>> {
        self.check_connected(client)?;
        let (partitions, began) = (self.partitions(&client.assignment()?), Instant::now());
        let mut gained = self.committed(client, &partitions)?;
        let old = self.group.ledger().assignment.clone();
        let latest =
            gained.values().map(|own| own.epoch).chain(old.as_ref().map(|own| own.epoch)).max();
        let is_unbroken = |old: &&Arc<Assignment>| {
            let is_kept = |own| gained.get(own).is_some_and(|stored| stored.epoch == old.epoch);
            !old.lease.is_lost() && old.partitions.iter().all(is_kept)
        };
        let kept = old.as_ref().filter(is_unbroken);
        if kept.is_some_and(|own| own.partitions == partitions) {
            self.has_news.store(false, SeqCst);
            return Ok(None);
        }
        old.iter().filter(|_| kept.is_none()).for_each(|own| own.lease.lose());
        let now = u32::try_from(Timestamp::now().as_second() - FIRST_SECOND).unwrap_or(0);
        let epoch = now.max(latest.unwrap_or(0).saturating_add(1));
        send(client, &gained, epoch)?;
        ensure!(
            old.is_some()
                || self.committed(client, &partitions)?.values().all(Progress::is_claimed),
            "the broker keeps no metadata with offsets, by which workers tell a partition's later \
             owner, a new sink and a dropped target. Use a broker that does, as Apache Kafka does"
        );

        let filled = gained
            .values()
            .filter(|own| !own.is_owed)
            .flat_map(|own| own.targets.iter().flatten().cloned())
            .collect();
        let lease = kept.map_or_else(|| Arc::new(Lease::new(began)), |own| own.lease.clone());
        lease.renew(began);
        let assignment = Arc::new(Assignment {
            group: self.subscription.group.clone(),
            epoch,
            partitions,
            filled,
            lease,
        });
        let mut ledger = self.group.ledger();
        match kept {
            Some(kept) => gained.retain(|own, _| !kept.partitions.contains(own)),
            None => *ledger = Ledger::default(),
        }
        ledger.standings.extend(gained.clone());
        ledger.assignment = Some(assignment.clone());
        self.has_news.store(false, SeqCst);
        Ok(Some(Term { assignment, gained }))
    }

    fn partitions(&self, assigned: &TopicPartitionList) -> BTreeSet<Partition> {
        let stands_for = |(topic, number): Partition| {
            let numbers = match self.subscription.whole.get(&topic) {
                Some(count) if number == 0 => 0..*count,
                Some(_) => 0..0,
                None => number..number + 1,
            };
            numbers.map(move |own| (topic.clone(), own))
        };
        assigned.to_topic_map().into_keys().flat_map(stands_for).collect()
    }

    fn committed(&self, client: &Client, partitions: &BTreeSet<Partition>) -> Result<Standings> {
        if partitions.is_empty() {
            return Ok(Standings::new());
        }
        let asked = list_of(partitions.iter().map(|own| (own.clone(), Offset::Invalid)))?;
        let stored = committed_by(client, asked, self.timeout)?;
        let standing = |own: &Partition| {
            let read = stored.get(own).map(|(offset, metadata)| Progress::read(*offset, metadata));
            let mut progress = read.unwrap_or_else(|| Ok(Progress::new()))?;
            if !progress.is_claimed() {
                progress.barrier = self.subscription.barriers.get(&own.0).copied().unwrap_or(0);
            }
            progress.is_owed |= self.subscription.resends_all;
            Ok((own.clone(), progress))
        };
        partitions.iter().map(standing).collect()
    }

    /// Takes in the batches that are checkpointed. Says whether there is anything new to commit.
    fn take_stock(&self) -> bool {
        // First: a sink gives up the lease before it passes over a batch.
        let checkpointed = self.subscription.checkpointed.load(SeqCst);
        let mut ledger = self.group.ledger();
        if ledger.assignment.as_ref().is_none_or(|own| own.lease.is_lost()) {
            ledger.pending.clear();
        }
        while let Some((_, mut standings)) =
            ledger.pending.pop_front_if(|(own, _)| *own <= checkpointed)
        {
            ledger.standings.append(&mut standings);
            ledger.is_ahead = true;
        }
        ledger.is_ahead
    }

    fn commit(&self, client: &Client) -> Result<()> {
        let ledger = self.group.ledger();
        let Some(assignment) = ledger.assignment.clone().filter(|own| !own.lease.is_lost()) else {
            return Ok(());
        };
        let (standings, began) = (ledger.standings.clone(), Instant::now());
        drop(ledger);
        self.check_connected(client)?;
        send(client, &standings, assignment.epoch)?;
        assignment.lease.renew(began);
        self.group.ledger().is_ahead = false;
        Ok(())
    }

    fn hand_over(&self, client: &Client) -> Result<()> {
        let began = Instant::now();
        while !self.group.is_leaving()
            && !self.group.ledger().pending.is_empty()
            && began.elapsed() < DRAINING
        {
            thread::sleep(POLL / 10);
            self.take_stock();
        }
        let outcome = if self.take_stock() { self.commit(client) } else { Ok(()) };
        outcome.context("the last offsets were not committed, so some messages will be read again")
    }
}

fn send(client: &Client, standings: &Standings, epoch: u32) -> Result<()> {
    let mut list = TopicPartitionList::new();
    for ((topic, number), progress) in standings {
        let mut entry = list.add_partition(topic, *number);
        entry.set_offset(Offset::Offset(progress.offset))?;
        entry.set_metadata(progress.metadata(epoch)?);
    }
    if standings.is_empty() { Ok(()) } else { Ok(client.commit(&list, CommitMode::Sync)?) }
}

impl ClientContext for Member {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        self.observer.log(level, facility, text);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.may_be_disconnected.store(true, SeqCst);
        self.observer.error(error, reason);
    }
}

impl ConsumerContext for Member {
    fn pre_rebalance(&self, client: &Client, rebalance: &Rebalance<'_>) {
        // Until the next claim, a commit could put an old epoch over another worker's.
        let was_rebalancing = self.group.is_rebalancing.swap(true, SeqCst);
        if !matches!(rebalance, Rebalance::Revoke(_))
            || was_rebalancing
            || self.has_news.load(SeqCst)
        {
            return;
        }
        if client.assignment_lost() {
            warn!("this worker was silent for too long, and has lost its partitions");
            self.group.ledger().assignment.iter().for_each(|own| own.lease.lose());
        } else if let Err(error) = self.hand_over(client) {
            debug!("{error:#}");
        }
    }

    fn post_rebalance(&self, client: &Client, rebalance: &Rebalance<'_>) {
        let is_over = match rebalance {
            Rebalance::Assign(partitions) => {
                // Another client reads them, and any message that this one gets is dropped.
                drop(client.pause(partitions));
                true
            }
            _ => {
                matches!(client.rebalance_protocol(), RebalanceProtocol::Cooperative)
                    && client.assignment().is_ok_and(|own| own.count() > 0)
            }
        };
        self.has_news.store(true, SeqCst);
        self.group.is_rebalancing.store(!is_over, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use cdc_core::Shutdown;
    use cdc_core::config::Section;
    use cdc_kafka_client::Keys;
    use rdkafka::mocking::MockCluster;

    use super::*;

    #[test]
    fn a_member_whose_brokers_are_down_ends_soon_after_a_shutdown() {
        let (mock, shutdown) = (MockCluster::new(1).unwrap(), Shutdown::default());
        mock.create_topic("t", 1, 1).unwrap();
        let text = format!("brokers = '{}'", mock.bootstrap_servers());
        let keys = Keys::take_from(&mut Section::parse_arguments(&text).unwrap()).unwrap();
        let cluster = Cluster::new(&keys.resolve().unwrap(), &shutdown).unwrap();
        let subscription = Subscription {
            group: "g".into(),
            topics: vec!["t".into()],
            whole: BTreeMap::new(),
            barriers: BTreeMap::new(),
            resends_all: false,
            checkpointed: Arc::default(),
        };
        let group = Arc::new(Group::new(shutdown.clone()));
        let terms = join(&group, &cluster, subscription).unwrap();
        terms.recv().unwrap().unwrap();
        thread::sleep(RETRY * 3);
        mock.broker_down(1).unwrap();
        // A commit falls due meanwhile.
        thread::sleep(RENEWAL + RETRY);
        let began = Instant::now();
        shutdown.request();
        group.join_if_leaving();
        assert!(began.elapsed() < Duration::from_secs(15));
    }
}
