//! Reads a worker's partitions, or with no group, all.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::event::Partition;
use cdc_kafka_client::{Fetcher, Offsets, POLL};
use cdc_source_kit::WorkerPlan;
use jiff::Timestamp;
use tracing::{info, warn};

use crate::courier::Courier;
use crate::cursor::{Cursor, Purpose};
use crate::group::{Group, Standings, Term};
use crate::progress::Progress;
use crate::stream::TICK;
use crate::survey::Topic;
use crate::topics::{Topics, persist};

pub struct Reader<'o> {
    pub topics: Topics,
    pub plan: WorkerPlan,
    pub fetcher: Fetcher,
    pub courier: Courier<'o>,
    /// Takes what does not fit in memory.
    pub folder: Arc<Path>,
    /// It waits for a cluster that is away.
    pub is_patient: bool,
    /// The targets may have rows from another run.
    pub retracts: bool,
    /// With `--once`, the partitions' ends at the start, and that time.
    pub ends: Option<(Offsets, (Timestamp, Instant))>,
    pub ticks: u32,
}

/// Why it has stopped streaming.
pub enum Halt {
    Deposed,
    Doubt,
    Term(Term),
    End,
}

impl Reader<'_> {
    /// Reads every partition; those that `resumed` lacks as on a first run.
    pub fn run_alone(&mut self, resumed: Option<Offsets>) -> Result<()> {
        let standing = |own: Partition| {
            let offset = resumed.as_ref().and_then(|all| all.get(&own));
            (own.clone(), offset.map_or_else(Progress::new, |offset| Progress::at(*offset)))
        };
        let standings = self.topics.partitions().map(standing).collect();
        self.adopt(standings, resumed.is_none())?;
        while !matches!(self.serve(None)?, Halt::End) {}
        Ok(())
    }

    pub fn run_in_group(
        &mut self,
        group: &Arc<Group>,
        terms: &Receiver<Result<Term>>,
    ) -> Result<()> {
        let mut next = None;
        loop {
            let Term { assignment, gained } =
                next.take().map_or_else(|| self.await_term(terms), Ok)?;
            let names: Vec<String> = assignment
                .partitions
                .iter()
                .map(|(topic, number)| format!("{topic}/{number}"))
                .collect();
            info!("this worker has {} partitions: {}", names.len(), names.join(", "));
            self.courier.batcher.run().observer.partitions_assigned(names);
            ensure!(
                !self.plan.resends_all
                    || assignment.partitions.iter().cloned().eq(self.topics.partitions()),
                "other workers of the group {} are running; stop them all first",
                assignment.group
            );
            let earlier = self.courier.membership.replace((group.clone(), assignment.clone()));
            self.courier
                .past
                .claimed
                .extend(assignment.partitions.iter().map(|(topic, _)| topic.clone()));
            let is_new = earlier.is_none_or(|(_, own)| !Arc::ptr_eq(&own.lease, &assignment.lease));
            if is_new {
                self.courier.cursors.clear();
            }
            self.adopt(gained, is_new)?;
            next = loop {
                match self.serve(Some(terms))? {
                    Halt::Doubt => {}
                    Halt::Deposed => break None,
                    Halt::Term(term) => break Some(term),
                    Halt::End => match self.await_commit(group, terms)? {
                        Halt::Term(term) => break Some(term),
                        Halt::Deposed => break None,
                        _ => return Ok(()),
                    },
                }
            };
        }
    }

    /// With no topic to read, it only looks for one.
    pub fn await_topics(&mut self) -> Result<()> {
        // So that the next run knows a topic for one that came later.
        self.courier.end_batch(None)?;
        while self.ends.is_none() {
            self.topics.cluster.shutdown.sleep(TICK)?;
            self.tick()?;
        }
        Ok(())
    }

    fn await_term(&mut self, terms: &Receiver<Result<Term>>) -> Result<Term> {
        self.courier.cursors.clear();
        loop {
            match terms.recv_timeout(TICK) {
                Err(RecvTimeoutError::Timeout) => self.tick()?,
                term => return term.context("the group's thread has ended")?,
            }
        }
    }

    fn await_commit(&mut self, group: &Group, terms: &Receiver<Result<Term>>) -> Result<Halt> {
        self.courier.batcher.drain()?;
        loop {
            // A sink gives up the lease before its batch is settled.
            let is_settled = group.is_settled();
            self.topics.cluster.shutdown.check()?;
            match terms.recv_timeout(POLL / 10) {
                Ok(term) => return term.map(Halt::Term),
                Err(RecvTimeoutError::Disconnected) => bail!("the group's thread has ended"),
                Err(_) if self.courier.is_deposed() => return Ok(Halt::Deposed),
                Err(_) if is_settled => return Ok(Halt::End),
                Err(_) => {}
            }
        }
    }

    /// Adds partitions. Where it `begins`, the plugins have no state that it could go on with.
    fn adopt(&mut self, mut gained: Standings, begins: bool) -> Result<()> {
        let run = self.courier.batcher.run().clone();
        let Self { topics, plan, courier, .. } = self;
        let assignment = courier.membership.as_ref().map(|(_, assignment)| assignment);
        let mut rebuilds = begins;
        courier.foreign.clear();
        for (name, topic) in topics
            .survey
            .topics
            .iter()
            .filter(|(_, own)| plan.whole.contains(&own.table.shape.name))
        {
            let first = (name.clone(), 0);
            // Its rows are in the state, and have not gone to the sinks.
            rebuilds |= assignment.is_some() && gained.contains_key(&first);
            if assignment.is_some_and(|own| !own.partitions.contains(&first)) {
                courier.foreign.insert(topic.table.shape.name.clone());
                gained.extend(
                    (0..topic.partitions)
                        .filter(|_| begins)
                        .map(|own| ((name.clone(), own), Progress::new())),
                );
            }
        }
        let edges = || {
            Ok((
                topics.cluster.starts(gained.keys().cloned())?,
                topics.cluster.ends(gained.keys().cloned())?,
            ))
        };
        let (lows, highs) = persist(&run, self.is_patient, edges)?;
        for (partition, stored) in gained {
            let topic = topics
                .survey
                .topics
                .get(&partition.0)
                .context("the group has given a topic that was not asked for")?;
            let (table, edges) = (&topic.table.shape.name, (lows[&partition], highs[&partition]));
            let (targets, is_stored) =
                (plan.targets.get(table).map_or(&[][..], |own| own), plan.stored.contains(table));
            let Topics { start, ignores_expired, ignores_new_partitions, .. } = *topics;
            let purpose = Purpose {
                topic,
                start,
                targets,
                is_stored,
                ignores_expired,
                ignores_new_partitions,
            };
            let mut cursor = Cursor::new(&partition, stored, edges, &purpose)?;
            if is_stored && assignment.is_some() {
                cursor.rewind();
            }
            courier.cursors.entry(partition.0).or_default().insert(partition.1, cursor);
        }
        if rebuilds {
            self.rewind_joins();
        }
        // The sinks may have passed over the earlier ones.
        self.topics.survey.topics.values_mut().try_for_each(|Topic { table, .. }| {
            table.is_altered = false;
            self.courier.batcher.new_table(&table.opening_shape())
        })?;
        self.courier.end_batch(None)
    }

    /// The state is not kept by partition, so it is rebuilt as a whole.
    fn rewind_joins(&mut self) {
        for (name, topic) in &self.topics.survey.topics {
            let cursors = self
                .courier
                .cursors
                .get_mut(name)
                .filter(|_| self.plan.stored.contains(&topic.table.shape.name));
            cursors.into_iter().flat_map(BTreeMap::values_mut).for_each(Cursor::rewind);
        }
        self.courier.resets_state = true;
    }

    fn serve(&mut self, terms: Option<&Receiver<Result<Term>>>) -> Result<Halt> {
        let mut names: Vec<String> = self.courier.cursors.keys().cloned().collect();
        let rank = |name: &String| {
            let table = self.topics.survey.topics.get(name).map(|own| &own.table.shape.name);
            self.plan.whole.iter().position(|own| Some(own) == table).unwrap_or(usize::MAX)
        };
        names.sort_by_key(rank);
        names.iter().try_for_each(|name| self.restate(name))?;
        if self.topics.survey.has_barrier_ahead() {
            info!("this worker has reached a schema change, which applies once all others have");
        }
        let halt = match self.ends.clone() {
            _ if self.courier.is_deposed() => Halt::Deposed,
            Some(ends) => self.stream_to_ends(&names, &ends)?,
            None => self.stream(terms)?,
        };
        if self.courier.has_news() {
            self.courier.end_batch(None)?;
        }
        let is_doubted = |(name, topic): (&String, &Topic)| {
            let mut cursors = self.courier.cursors.get(name).into_iter().flat_map(BTreeMap::values);
            self.plan.stored.contains(&topic.table.shape.name) && cursors.any(|own| own.is_in_doubt)
        };
        if matches!(halt, Halt::Doubt) && self.topics.survey.topics.iter().any(is_doubted) {
            warn!(
                "a joined topic has a gap, or rows that were copied anew, so the joins are rebuilt. If that \
                 recurs under a transactional producer, raise the topic's min.compaction.lag.ms"
            );
            self.rewind_joins();
        }
        Ok(halt)
    }
}
