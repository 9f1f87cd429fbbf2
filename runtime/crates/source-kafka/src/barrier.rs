//! Which of a topic's shapes the group is at. Its workers pass a barrier together, so that a target
//! is altered only once it has every change from before the DDL.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use cdc_kafka_client::{Barrier, Cluster, Entry};

use crate::progress::Progress;

/// A topic as the group must read it now.
pub struct Stage {
    pub entry: Entry,
    /// The barrier at which reading ends, until every partition has reached it.
    pub ahead: Option<Barrier>,
    /// New names by old ones, where no worker has told the targets of them yet.
    pub renamed: BTreeMap<String, String>,
}

impl Stage {
    /// For a reader that is in no group, or a topic with no barrier.
    pub fn latest(entry: &Entry) -> Self {
        Self { entry: entry.clone(), ahead: None, renamed: BTreeMap::new() }
    }

    pub fn of_group(
        cluster: &Cluster,
        group: &str,
        (topic, entry): (&str, &Entry),
    ) -> Result<Self> {
        if entry.barriers.is_empty() {
            return Ok(Self::latest(entry));
        }
        let mut standings = BTreeMap::new();
        let partitions = (0..entry.partitions).map(|number| (topic.to_owned(), number));
        for ((_, number), (offset, metadata)) in cluster.committed(group, partitions)? {
            let progress = Progress::read(offset, &metadata)?;
            standings.extend(progress.is_claimed().then_some((number, progress)));
        }
        let is_ahead = |count: &usize| {
            let barriers = &entry.barriers[..=*count];
            let has_reached = |number| {
                standings
                    .get(&number)
                    .is_some_and(|progress| has_reached(progress, number, barriers))
            };
            standings.values().any(|progress| progress.barrier < barriers[*count].version)
                && !(0..entry.partitions).all(has_reached)
        };
        let mut stage = match (0..entry.barriers.len()).find(is_ahead) {
            None => Self::latest(entry),
            Some(index) => Self {
                entry: entry.before_barrier(index).with_context(|| {
                    format!(
                        "the group is so many schema changes behind in {topic} that its shape is no \
                         longer kept. Empty the table's targets, set another `group`, and run \
                         `cdc-run resync`"
                    )
                })?,
                ahead: Some(entry.barriers[index].clone()),
                renamed: BTreeMap::new(),
            },
        };
        let furthest = standings.values().map(|progress| progress.barrier).max();
        let last = stage.entry.barriers.last();
        if let Some(last) = last.filter(|last| furthest.is_some_and(|passed| passed < last.version))
        {
            stage.renamed = last.renamed.clone();
        }
        Ok(stage)
    }
}

/// Whether the targets have all of a partition from before the last of `barriers`.
pub fn has_reached(progress: &Progress, number: i32, barriers: &[Barrier]) -> bool {
    let Some((barrier, earlier)) = barriers.split_last() else { return true };
    let is_next = earlier.last().is_none_or(|earlier| progress.barrier >= earlier.version);
    let is_at = |offset| is_next && !progress.is_new && progress.offset >= offset;
    progress.barrier >= barrier.version || barrier.offset(number).is_none_or(is_at)
}
