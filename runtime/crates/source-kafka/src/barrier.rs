//! Works out which version of a topic's shape the group is at. Its workers pass a barrier together,
//! so that a target is altered only once it has every change from before the DDL.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use cdc_kafka_client::{Barrier, Cluster, ShapeEntry};

use crate::progress::PartitionProgress;

/// The shape under which the group must read a topic now.
pub struct ShapeStage {
    pub entry: ShapeEntry,
    /// The barrier at which reading ends, until every partition has reached it.
    pub barrier_ahead: Option<Barrier>,
    /// Maps old column names to new ones, if no worker has sent these renames to the targets yet.
    pub renamed: BTreeMap<String, String>,
}

impl ShapeStage {
    /// For a reader that is in no group, or a topic with no barrier.
    pub fn latest(entry: &ShapeEntry) -> Self {
        Self { entry: entry.clone(), barrier_ahead: None, renamed: BTreeMap::new() }
    }

    pub fn for_group(
        cluster: &Cluster,
        group: &str,
        (topic, entry): (&str, &ShapeEntry),
    ) -> Result<Self> {
        if entry.barriers.is_empty() {
            return Ok(Self::latest(entry));
        }
        let mut by_partition = BTreeMap::new();
        let partitions = (0..entry.partitions).map(|number| (topic.to_owned(), number));
        for ((_, number), (offset, metadata)) in cluster.committed(group, partitions)? {
            let progress = PartitionProgress::parse(offset, &metadata)?;
            by_partition.extend(progress.is_claimed().then_some((number, progress)));
        }
        let is_ahead = |count: &usize| {
            let barriers = &entry.barriers[..=*count];
            let has_reached = |number| {
                by_partition
                    .get(&number)
                    .is_some_and(|progress| has_reached(progress, number, barriers))
            };
            by_partition.values().any(|progress| progress.barrier < barriers[*count].version)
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
                barrier_ahead: Some(entry.barriers[index].clone()),
                renamed: BTreeMap::new(),
            },
        };
        let furthest = by_partition.values().map(|progress| progress.barrier).max();
        let last = stage.entry.barriers.last();
        if let Some(last) = last.filter(|last| furthest.is_some_and(|passed| passed < last.version))
        {
            stage.renamed = last.renamed.clone();
        }
        Ok(stage)
    }
}

/// Whether the targets have all of a partition's messages from before the last of `barriers`.
pub fn has_reached(progress: &PartitionProgress, number: i32, barriers: &[Barrier]) -> bool {
    let Some((barrier, earlier)) = barriers.split_last() else { return true };
    let is_next = earlier.last().is_none_or(|earlier| progress.barrier >= earlier.version);
    let is_at = |offset| is_next && !progress.is_new && progress.offset >= offset;
    progress.barrier >= barrier.version || barrier.offset(number).is_none_or(is_at)
}
