//! Keeps a worker in its consumer group, claims its partitions and commits their offsets. The
//! member has its own thread, so that a slow sink does not cost the worker its partitions.
//!
//! A claim commits the existing offsets with a new epoch. The broker accepts that only from a
//! member of the group's current generation, so each new owner of a partition has a higher epoch.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cdc_core::event::{Assignment, Lease, Partition};
use cdc_kafka_client::{
    Cluster, ErrorRecorder, POLL_INTERVAL, fetch_committed, partition_list, probe,
};
use jiff::Timestamp;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{
    BaseConsumer, CommitMode, Consumer, ConsumerContext, Rebalance, RebalanceProtocol,
};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use tracing::{debug, warn};

use crate::group::{Claim, CommitState, GroupState, ProgressMap};
use crate::progress::PartitionProgress;

/// Epochs are at least the seconds since this Unix time, so they increase even if the group is
/// deleted.
const EPOCH_BASE_SECONDS: i64 = 1_577_836_800;
const LEASE_RENEWAL_INTERVAL: Duration = Duration::from_secs(3);
const RETRY_DELAY: Duration = Duration::from_millis(300);
/// How long a rebalance waits for the sinks. Whatever they have not written by then is read again.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Subscription {
    pub group: String,
    pub topics: Vec<String>,
    /// The topics that every worker reads in full, with their partition counts. The owner of
    /// partition 0 writes all of such a topic's rows.
    pub whole: BTreeMap<String, i32>,
    /// By topic, the last barrier that this worker has passed.
    pub barriers: BTreeMap<String, i64>,
    /// By topic, the digest of the transforms that its rows go through.
    pub transforms: BTreeMap<String, String>,
    /// The claim marks each partition with `needs_resend`.
    pub resends_all: bool,
    pub checkpointed: Arc<AtomicU64>,
}

struct GroupMember {
    group: Arc<GroupState>,
    subscription: Subscription,
    errors: ErrorRecorder,
    timeout: Duration,
    /// The assignment may have changed since the last claim.
    assignment_changed: AtomicBool,
    /// librdkafka has reported an error since the brokers last answered a probe.
    may_be_disconnected: AtomicBool,
}

type Client = BaseConsumer<GroupMember>;

pub fn join(
    group: &Arc<GroupState>,
    cluster: &Cluster,
    subscription: Subscription,
) -> Result<Receiver<Result<Claim>>> {
    let (name, topics) = (subscription.group.clone(), subscription.topics.clone());
    let mut settings = vec![("group.id", &*name), ("enable.auto.commit", "false")];
    // Round robin spreads each topic evenly; the sticky strategy would balance only the total.
    if cluster.connection.property("group.protocol").is_none_or(|protocol| protocol == "classic") {
        settings.push(("partition.assignment.strategy", "roundrobin"));
    }
    let member = GroupMember {
        group: group.clone(),
        subscription,
        errors: ErrorRecorder::default(),
        timeout: cluster.connection.timeout,
        assignment_changed: false.into(),
        may_be_disconnected: false.into(),
    };
    let client: Client = cluster.create_client(&settings, member)?;
    client.subscribe(&topics.iter().map(String::as_str).collect::<Vec<_>>())?;
    let (claims, received) = mpsc::channel();
    let run = move || {
        drop(client.context().run(&client, &claims).map_err(|error| claims.send(Err(error))))
    };
    group.set_member_thread(thread::Builder::new().name("group".into()).spawn(run)?);
    Ok(received)
}

impl GroupMember {
    fn run(&self, client: &Client, claims: &Sender<Result<Claim>>) -> Result<()> {
        let (mut committed_at, mut tried_at) = (Instant::now(), None::<Instant>);
        while !self.group.is_leaving() {
            if let Some(Err(error)) = client.poll(POLL_INTERVAL) {
                self.check_error(error)?;
            }
            if self.group.is_rebalancing.load(SeqCst)
                || tried_at.is_some_and(|at| at.elapsed() < RETRY_DELAY)
            {
                continue;
            }
            let assignment = self.group.commit_state().assignment.clone();
            let is_lost = assignment.is_some_and(|assignment| assignment.lease.is_lost());
            let outcome = if is_lost || self.assignment_changed.load(SeqCst) {
                // Otherwise a claim that a target rejects would be repeated without a pause.
                tried_at = Some(Instant::now());
                self.claim_partitions(client)
                    .map(|claim| claim.into_iter().for_each(|claim| drop(claims.send(Ok(claim)))))
            } else if self.collect_checkpointed()
                || committed_at.elapsed() >= LEASE_RENEWAL_INTERVAL
            {
                committed_at = Instant::now();
                self.commit(client)
            } else {
                Ok(())
            };
            if let Err(error) = outcome {
                tried_at = Some(Instant::now());
                self.check_error(error.downcast()?)?;
            }
        }
        // Closing the client revokes the partitions, and so commits.
        Ok(())
    }

    /// Fails unless a rebalance or a retry can resolve the error.
    fn check_error(&self, error: KafkaError) -> Result<()> {
        use RDKafkaErrorCode::*;
        let last_error = self.errors.take_last_error();
        let is_permanent = matches!(error, KafkaError::MessageConsumptionFatal(_))
            || (error.rdkafka_error_code() == Some(Authentication)
                && last_error.as_ref().is_none_or(|last| last.is_auth_failure))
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
        let cause = last_error.map(|last| format!(" ({})", last.text)).unwrap_or_default();
        if is_permanent {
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

    /// Claims the assigned partitions. Returns None if the previous claim still holds unchanged.
    fn claim_partitions(&self, client: &Client) -> Result<Option<Claim>> {
        self.check_connected(client)?;
        let (partitions, began) = (self.owned_partitions(&client.assignment()?), Instant::now());
        let mut gained = self.committed(client, &partitions)?;
        let old = self.group.commit_state().assignment.clone();
        let latest = gained
            .values()
            .map(|progress| progress.epoch)
            .chain(old.as_ref().map(|old| old.epoch))
            .max();
        let is_still_held = |old: &&Arc<Assignment>| {
            let is_kept =
                |partition| gained.get(partition).is_some_and(|stored| stored.epoch == old.epoch);
            !old.lease.is_lost() && old.partitions.iter().all(is_kept)
        };
        let kept = old.as_ref().filter(is_still_held);
        if kept.is_some_and(|kept| kept.partitions == partitions) {
            self.assignment_changed.store(false, SeqCst);
            return Ok(None);
        }
        old.iter().filter(|_| kept.is_none()).for_each(|old| old.lease.lose());
        let now = u32::try_from(Timestamp::now().as_second() - EPOCH_BASE_SECONDS).unwrap_or(0);
        let epoch = now.max(latest.unwrap_or(0).saturating_add(1));
        commit_offsets(client, &gained, epoch)?;
        ensure!(
            old.is_some()
                || self.committed(client, &partitions)?.values().all(PartitionProgress::is_claimed),
            "the broker keeps no metadata with offsets, by which workers tell a partition's later \
             owner, a new sink and a dropped target. Use a broker that does, as Apache Kafka does"
        );

        let filled = gained
            .values()
            .filter(|progress| !progress.needs_resend)
            .flat_map(|progress| progress.targets.iter().flatten().cloned())
            .collect();
        let lease = kept.map_or_else(|| Arc::new(Lease::new(began)), |kept| kept.lease.clone());
        lease.renew(began);
        let assignment = Arc::new(Assignment {
            group: self.subscription.group.clone(),
            epoch,
            partitions,
            filled,
            lease,
        });
        let mut commit_state = self.group.commit_state();
        match kept {
            Some(kept) => gained.retain(|partition, _| !kept.partitions.contains(partition)),
            None => *commit_state = CommitState::default(),
        }
        commit_state.progress.extend(gained.clone());
        commit_state.assignment = Some(assignment.clone());
        self.assignment_changed.store(false, SeqCst);
        Ok(Some(Claim { assignment, gained }))
    }

    fn owned_partitions(&self, assigned: &TopicPartitionList) -> BTreeSet<Partition> {
        let expand = |(topic, number): Partition| {
            let numbers = match self.subscription.whole.get(&topic) {
                Some(count) if number == 0 => 0..*count,
                Some(_) => 0..0,
                None => number..number + 1,
            };
            numbers.map(move |number| (topic.clone(), number))
        };
        assigned.to_topic_map().into_keys().flat_map(expand).collect()
    }

    fn committed(&self, client: &Client, partitions: &BTreeSet<Partition>) -> Result<ProgressMap> {
        if partitions.is_empty() {
            return Ok(ProgressMap::new());
        }
        let requested = partition_list(
            partitions.iter().map(|partition| (partition.clone(), Offset::Invalid)),
        )?;
        let stored = fetch_committed(client, requested, self.timeout)?;
        let progress_of = |partition: &Partition| {
            let read = stored
                .get(partition)
                .map(|(offset, metadata)| PartitionProgress::parse(*offset, metadata));
            let mut progress = read.unwrap_or_else(|| Ok(PartitionProgress::new()))?;
            if !progress.is_claimed() {
                progress.barrier =
                    self.subscription.barriers.get(&partition.0).copied().unwrap_or(0);
            }
            progress.needs_resend |= self.subscription.resends_all;
            if let Some(transforms) = self.subscription.transforms.get(&partition.0) {
                progress.claim_for(transforms);
            }
            Ok((partition.clone(), progress))
        };
        partitions.iter().map(progress_of).collect()
    }

    /// Collects the progress of checkpointed batches. Returns whether there is anything new to
    /// commit.
    fn collect_checkpointed(&self) -> bool {
        // Read this before the lease: a sink gives up the lease before it skips a batch.
        let checkpointed = self.subscription.checkpointed.load(SeqCst);
        let mut commit_state = self.group.commit_state();
        if commit_state.assignment.as_ref().is_none_or(|assignment| assignment.lease.is_lost()) {
            commit_state.pending.clear();
        }
        while let Some((_, mut by_partition)) =
            commit_state.pending.pop_front_if(|(sequence, _)| *sequence <= checkpointed)
        {
            commit_state.progress.append(&mut by_partition);
            commit_state.has_uncommitted = true;
        }
        commit_state.has_uncommitted
    }

    fn commit(&self, client: &Client) -> Result<()> {
        let commit_state = self.group.commit_state();
        let Some(assignment) =
            commit_state.assignment.clone().filter(|assignment| !assignment.lease.is_lost())
        else {
            return Ok(());
        };
        let (by_partition, began) = (commit_state.progress.clone(), Instant::now());
        drop(commit_state);
        self.check_connected(client)?;
        commit_offsets(client, &by_partition, assignment.epoch)?;
        assignment.lease.renew(began);
        self.group.commit_state().has_uncommitted = false;
        Ok(())
    }

    /// Commits what the sinks have before the partitions are revoked.
    fn commit_before_revoke(&self, client: &Client) -> Result<()> {
        let began = Instant::now();
        while !self.group.is_leaving()
            && !self.group.commit_state().pending.is_empty()
            && began.elapsed() < DRAIN_TIMEOUT
        {
            thread::sleep(POLL_INTERVAL / 10);
            self.collect_checkpointed();
        }
        let mut outcome = if self.collect_checkpointed() { self.commit(client) } else { Ok(()) };
        // The client may be about to connect again. Each try waits a moment for that.
        while outcome.is_err()
            && self.may_be_disconnected.load(SeqCst)
            && began.elapsed() < self.timeout
            && !self.group.shutdown.is_requested()
        {
            outcome = self.commit(client);
        }
        outcome.context("the last offsets were not committed, so some messages will be read again")
    }
}

fn commit_offsets(client: &Client, by_partition: &ProgressMap, epoch: u32) -> Result<()> {
    let mut list = TopicPartitionList::new();
    for ((topic, number), progress) in by_partition {
        let mut entry = list.add_partition(topic, *number);
        entry.set_offset(Offset::Offset(progress.offset))?;
        entry.set_metadata(progress.metadata(epoch)?);
    }
    if by_partition.is_empty() { Ok(()) } else { Ok(client.commit(&list, CommitMode::Sync)?) }
}

impl ClientContext for GroupMember {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, text: &str) {
        self.errors.log(level, facility, text);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        self.may_be_disconnected.store(true, SeqCst);
        self.errors.error(error, reason);
    }
}

impl ConsumerContext for GroupMember {
    fn pre_rebalance(&self, client: &Client, rebalance: &Rebalance<'_>) {
        // Until the next claim, a commit could put an old epoch over another worker's.
        let was_rebalancing = self.group.is_rebalancing.swap(true, SeqCst);
        if !matches!(rebalance, Rebalance::Revoke(_))
            || was_rebalancing
            || self.assignment_changed.load(SeqCst)
        {
            return;
        }
        if client.assignment_lost() {
            warn!("this worker was silent for too long, and has lost its partitions");
            self.group
                .commit_state()
                .assignment
                .iter()
                .for_each(|assignment| assignment.lease.lose());
        } else if let Err(error) = self.commit_before_revoke(client) {
            debug!("{error:#}");
        }
    }

    fn post_rebalance(&self, client: &Client, rebalance: &Rebalance<'_>) {
        let is_over = match rebalance {
            Rebalance::Assign(partitions) => {
                // The fetcher reads these partitions; any message that this client gets is dropped.
                drop(client.pause(partitions));
                true
            }
            _ => {
                matches!(client.rebalance_protocol(), RebalanceProtocol::Cooperative)
                    && client.assignment().is_ok_and(|assigned| assigned.count() > 0)
            }
        };
        self.assignment_changed.store(true, SeqCst);
        self.group.is_rebalancing.store(!is_over, SeqCst);
    }
}
