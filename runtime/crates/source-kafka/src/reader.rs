//! Drives the reading of a worker's partitions, or of all partitions when the run is in no group.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::event::Partition;
use cdc_kafka_client::{Fetcher, Offsets, POLL_INTERVAL};
use cdc_source_kit::WorkerPlan;
use jiff::Timestamp;
use tracing::{info, warn};

use crate::cursor::{CursorContext, PartitionCursor};
use crate::discovery::SourceTopic;
use crate::emitter::Emitter;
use crate::group::{Claim, GroupState, ProgressMap};
use crate::progress::PartitionProgress;
use crate::stream::TICK;
use crate::topics::{TopicTracker, retry_unavailable};

pub struct KafkaReader<'o> {
    pub topics: TopicTracker,
    pub plan: WorkerPlan,
    pub fetcher: Rc<Fetcher>,
    /// Reads the partition that is being backfilled, while `fetcher` streams the others.
    pub backfill_fetcher: Option<Rc<Fetcher>>,
    pub emitter: Emitter<'o>,
    /// Where data that does not fit in memory is spilled.
    pub folder: Arc<Path>,
    /// Whether an unavailable cluster is waited for, rather than reported as an error.
    pub waits_for_cluster: bool,
    /// The targets may have rows from another run, so a snapshot must also list the keys that it
    /// resends.
    pub lists_resent_keys: bool,
    /// With `--once`, the partitions' end offsets at the start, and the time when they were
    /// fetched.
    pub ends: Option<(Offsets, (Timestamp, Instant))>,
    pub ticks: u32,
    pub ticked_at: Instant,
}

/// Why the reader has stopped streaming.
pub enum StopReason {
    LeaseLost,
    NeedsSnapshot,
    Claim(Claim),
    End,
}

impl KafkaReader<'_> {
    /// Reads every partition. One that `resumed` lacks is read as on a first run.
    pub fn run_alone(&mut self, resumed: Option<Offsets>) -> Result<()> {
        let progress_of = |partition: Partition| {
            let offset = resumed.as_ref().and_then(|all| all.get(&partition));
            (
                partition.clone(),
                offset.map_or_else(PartitionProgress::new, |offset| PartitionProgress::at(*offset)),
            )
        };
        let by_partition = self.topics.partitions().map(progress_of).collect();
        self.add_partitions(by_partition, resumed.is_none())?;
        while !matches!(self.read_partitions(None)?, StopReason::End) {}
        Ok(())
    }

    pub fn run_in_group(
        &mut self,
        group: &Arc<GroupState>,
        claims: &Receiver<Result<Claim>>,
    ) -> Result<()> {
        let mut next = None;
        loop {
            let Claim { assignment, gained } =
                next.take().map_or_else(|| self.await_claim(claims), Ok)?;
            let names: Vec<String> = assignment
                .partitions
                .iter()
                .map(|(topic, number)| format!("{topic}/{number}"))
                .collect();
            info!("this worker has {} partitions: {}", names.len(), names.join(", "));
            self.emitter.batcher.run().observer.partitions_assigned(names);
            ensure!(
                !self.plan.resends_all
                    || assignment.partitions.iter().cloned().eq(self.topics.partitions()),
                "other workers of the group {} are running; stop them all first",
                assignment.group
            );
            let earlier = self.emitter.membership.replace((group.clone(), assignment.clone()));
            self.emitter
                .group_history
                .claimed
                .extend(assignment.partitions.iter().map(|(topic, _)| topic.clone()));
            let is_new =
                earlier.is_none_or(|(_, earlier)| !Arc::ptr_eq(&earlier.lease, &assignment.lease));
            if is_new {
                self.emitter.cursors.clear();
            }
            self.add_partitions(gained, is_new)?;
            next = loop {
                match self.read_partitions(Some(claims))? {
                    StopReason::NeedsSnapshot => {}
                    StopReason::LeaseLost => break None,
                    StopReason::Claim(claim) => break Some(claim),
                    StopReason::End => match self.await_commit(group, claims)? {
                        StopReason::Claim(claim) => break Some(claim),
                        StopReason::LeaseLost => break None,
                        _ => return Ok(()),
                    },
                }
            };
        }
    }

    /// Waits for a first topic to appear.
    pub fn await_topics(&mut self) -> Result<()> {
        // The checkpoint lets the next run see that a topic appeared after the group started.
        self.emitter.end_batch(None)?;
        while self.ends.is_none() {
            self.topics.cluster.shutdown.sleep(TICK)?;
            self.tick()?;
        }
        Ok(())
    }

    fn await_claim(&mut self, claims: &Receiver<Result<Claim>>) -> Result<Claim> {
        self.emitter.cursors.clear();
        loop {
            match claims.recv_timeout(TICK) {
                Err(RecvTimeoutError::Timeout) => self.tick()?,
                claim => return claim.context("the group's thread has ended")?,
            }
        }
    }

    fn await_commit(
        &mut self,
        group: &GroupState,
        claims: &Receiver<Result<Claim>>,
    ) -> Result<StopReason> {
        self.emitter.batcher.drain()?;
        loop {
            // Read this before the lease: a sink gives up the lease before its batch is committed.
            let is_fully_committed = group.is_fully_committed();
            self.topics.cluster.shutdown.check()?;
            match claims.recv_timeout(POLL_INTERVAL / 10) {
                Ok(claim) => return claim.map(StopReason::Claim),
                Err(RecvTimeoutError::Disconnected) => bail!("the group's thread has ended"),
                Err(_) if self.emitter.is_lease_lost() => return Ok(StopReason::LeaseLost),
                Err(_) if is_fully_committed => return Ok(StopReason::End),
                Err(_) => {}
            }
        }
    }

    /// Creates cursors for new partitions. `is_fresh_start` means that the plugins have no state to
    /// continue from.
    fn add_partitions(&mut self, mut gained: ProgressMap, is_fresh_start: bool) -> Result<()> {
        let run = self.emitter.batcher.run().clone();
        let Self { topics, plan, emitter, .. } = self;
        let assignment = emitter.membership.as_ref().map(|(_, assignment)| assignment);
        let mut rebuilds = is_fresh_start;
        emitter.foreign.clear();
        for (name, topic) in topics
            .discovered
            .topics
            .iter()
            .filter(|(_, topic)| plan.broadcast_tables.contains(&topic.table.shape.name))
        {
            let first = (name.clone(), 0);
            // The table's rows are in the plugins' state, but this worker has not sent them to the
            // sinks.
            rebuilds |= assignment.is_some() && gained.contains_key(&first);
            if assignment.is_some_and(|assignment| !assignment.partitions.contains(&first)) {
                emitter.foreign.insert(topic.table.shape.name.clone());
                gained.extend(
                    (0..topic.partitions)
                        .filter(|_| is_fresh_start)
                        .map(|number| ((name.clone(), number), PartitionProgress::new())),
                );
            }
        }
        let fetch_offsets = || {
            Ok((
                topics.cluster.start_offsets(gained.keys().cloned())?,
                topics.cluster.end_offsets(gained.keys().cloned())?,
            ))
        };
        let (lows, highs) = retry_unavailable(&run, self.waits_for_cluster, fetch_offsets)?;
        for (partition, stored) in gained {
            let topic = topics
                .discovered
                .topics
                .get(&partition.0)
                .context("the group has given a topic that was not asked for")?;
            let offset_range = (lows[&partition], highs[&partition]);
            let context = CursorContext::new(topic, topics, plan);
            let mut cursor = PartitionCursor::new(&partition, stored, offset_range, &context)?;
            if context.is_stored && assignment.is_some() {
                cursor.rewind();
            }
            emitter.cursors.entry(partition.0).or_default().insert(partition.1, cursor);
        }
        if rebuilds {
            self.rewind_joins();
        }
        // Send the shapes again, because the sinks may have skipped the earlier batches.
        self.topics.discovered.topics.values_mut().try_for_each(
            |SourceTopic { table, .. }| {
                table.is_altered = false;
                self.emitter.batcher.push_new_table(&table.shape_with_renames())
            },
        )?;
        self.emitter.end_batch(None)
    }

    /// The plugins' state is not kept by partition, so it is rebuilt as a whole.
    fn rewind_joins(&mut self) {
        for (name, topic) in &self.topics.discovered.topics {
            let cursors = self
                .emitter
                .cursors
                .get_mut(name)
                .filter(|_| self.plan.stateful_tables.contains(&topic.table.shape.name));
            cursors.into_iter().flat_map(BTreeMap::values_mut).for_each(PartitionCursor::rewind);
        }
        self.emitter.resets_state = true;
    }

    /// Sends a snapshot of the partitions that need one. Then it backfills one partition, or else
    /// streams until it must stop.
    fn read_partitions(&mut self, claims: Option<&Receiver<Result<Claim>>>) -> Result<StopReason> {
        let mut names: Vec<String> = self.emitter.cursors.keys().cloned().collect();
        let rank = |name: &String| {
            let table =
                self.topics.discovered.topics.get(name).map(|topic| &topic.table.shape.name);
            self.plan
                .broadcast_tables
                .iter()
                .position(|whole| Some(whole) == table)
                .unwrap_or(usize::MAX)
        };
        names.sort_by_key(rank);
        names.iter().try_for_each(|name| self.send_snapshot(name))?;
        if self.topics.discovered.has_barrier_ahead() {
            info!("this worker has reached a schema change, which applies once all others have");
        }
        let stop = match (self.next_backfill(), self.ends.clone()) {
            _ if self.emitter.is_lease_lost() => StopReason::LeaseLost,
            (Some(partition), _) => self.backfill(&partition, claims)?,
            (None, Some(ends)) => self.stream_to_ends(&names, &ends)?,
            (None, None) => self.stream(claims)?,
        };
        if self.emitter.has_unsent_progress() {
            self.emitter.end_batch(None)?;
        }
        let join_needs_snapshot = |(name, topic): (&String, &SourceTopic)| {
            let mut cursors = self.emitter.cursors.get(name).into_iter().flat_map(BTreeMap::values);
            self.plan.stateful_tables.contains(&topic.table.shape.name)
                && cursors.any(|cursor| cursor.needs_snapshot)
        };
        if matches!(stop, StopReason::NeedsSnapshot)
            && self.topics.discovered.topics.iter().any(join_needs_snapshot)
        {
            warn!(
                "a joined topic has a gap, or rows that were copied again, so the joins are rebuilt. If that \
                 recurs under a transactional producer, raise the topic's min.compaction.lag.ms"
            );
            self.rewind_joins();
        }
        Ok(stop)
    }
}
