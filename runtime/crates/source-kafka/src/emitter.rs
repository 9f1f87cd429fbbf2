//! Sends a worker's events to the batcher, and records the offsets that each batch covers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use cdc_core::event::{Assignment, Position, ResentKeys, WorkerScope};
use cdc_kafka_client::Offsets;
use cdc_source_kit::Batcher;
use plugin_sdk::{Shape, TableName};

use crate::cursor::PartitionCursor;
use crate::group::{GroupState, ProgressMap};
use crate::position::{GroupHistory, KafkaPosition};

/// By topic and partition number.
pub type Cursors = BTreeMap<String, BTreeMap<i32, PartitionCursor>>;

pub struct Emitter<'o> {
    pub batcher: &'o mut Batcher,
    pub cursors: Cursors,
    pub group_history: GroupHistory,
    pub membership: Option<(Arc<GroupState>, Arc<Assignment>)>,
    /// This and `resets_state` go into the next batch's [`WorkerScope`].
    pub foreign: BTreeSet<TableName>,
    pub resets_state: bool,
}

impl<'o> Emitter<'o> {
    pub fn new(batcher: &'o mut Batcher, group_history: GroupHistory) -> Self {
        let (cursors, membership, foreign, resets_state) = Default::default();
        Self { batcher, cursors, group_history, membership, foreign, resets_state }
    }

    pub fn cursor(&mut self, topic: &str, number: i32) -> Result<&mut PartitionCursor> {
        let cursor = self.cursors.get_mut(topic).and_then(|all| all.get_mut(&number));
        cursor.with_context(|| format!("{topic}/{number} is not being read"))
    }

    pub fn offsets(&self) -> Offsets {
        let all = self
            .cursors
            .iter()
            .flat_map(|(name, all)| all.iter().map(move |cursor| (name, cursor)));
        all.map(|(name, (number, cursor))| ((name.clone(), *number), cursor.progress.offset))
            .collect()
    }

    pub fn is_lease_lost(&self) -> bool {
        self.membership.as_ref().is_some_and(|(_, assignment)| assignment.lease.is_lost())
    }

    pub fn has_unsent_progress(&self) -> bool {
        self.batcher.has_events()
            || self
                .cursors
                .values()
                .flat_map(BTreeMap::values)
                .any(|cursor| cursor.has_moved && !cursor.needs_snapshot)
    }

    pub fn send_altered_shape(&mut self, shape: &Shape) -> Result<()> {
        if self.batcher.has_events() {
            self.end_batch(None)?;
        }
        self.batcher.push_altered_table(shape, self.position()?)
    }

    pub fn end_batch(&mut self, resent_keys: Option<ResentKeys>) -> Result<()> {
        let assignment = self.membership.as_ref().map(|(_, assignment)| assignment.clone());
        let (resets_state, foreign) =
            (std::mem::take(&mut self.resets_state), self.foreign.clone());
        self.batcher.worker_scope = WorkerScope { assignment, resets_state, foreign, resent_keys };
        self.batcher.end_batch(self.position()?)?;
        let mut moved = ProgressMap::new();
        for (topic, cursors) in &mut self.cursors {
            for (number, cursor) in cursors.iter_mut().filter(|(_, cursor)| !cursor.needs_snapshot)
            {
                if std::mem::take(&mut cursor.has_moved) {
                    moved.insert((topic.clone(), *number), cursor.progress.clone());
                }
            }
        }
        if let Some((group, assignment)) = &self.membership {
            moved.retain(|partition, _| assignment.partitions.contains(partition));
            group.add_pending(assignment, self.batcher.sequence(), moved);
        }
        Ok(())
    }

    fn position(&self) -> Result<Position> {
        let offsets = |(topic, all): (&String, &BTreeMap<i32, PartitionCursor>)| {
            (
                topic.clone(),
                all.iter().map(|(number, cursor)| (*number, cursor.progress.offset)).collect(),
            )
        };
        Ok(serde_json::to_value(KafkaPosition {
            offsets: self.cursors.iter().map(offsets).collect(),
            group_history: self.group_history.clone(),
        })?)
    }
}
