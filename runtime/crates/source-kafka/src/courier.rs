//! Hands a worker's events to the outlet, and notes which offsets each batch stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use cdc_core::event::{Assignment, Position, ResentKeys, WorkerScope};
use cdc_kafka_client::Offsets;
use cdc_source_kit::Batcher;
use plugin_sdk::{Shape, TableName};
use serde::{Deserialize, Serialize};

use crate::cursor::Cursor;
use crate::group::{Group, Standings};

/// By topic and number.
pub type Cursors = BTreeMap<String, BTreeMap<i32, Cursor>>;

/// The stored form of a position.
#[derive(Serialize, Deserialize)]
pub struct Place {
    /// Only a run that is in no group goes on from these.
    pub offsets: BTreeMap<String, BTreeMap<i32, i64>>,
    pub past: Past,
}

/// What a worker's state folder knows of its group, which the broker may forget.
#[derive(Clone, Serialize, Deserialize)]
pub struct Past {
    pub group: String,
    /// The topics for which it has committed offsets.
    pub claimed: BTreeSet<String>,
}

pub struct Courier<'o> {
    pub batcher: &'o mut Batcher,
    pub cursors: Cursors,
    pub past: Past,
    pub membership: Option<(Arc<Group>, Arc<Assignment>)>,
    /// As a [`WorkerScope`] has them.
    pub foreign: BTreeSet<TableName>,
    pub resets_state: bool,
}

impl<'o> Courier<'o> {
    pub fn new(batcher: &'o mut Batcher, past: Past) -> Self {
        let (cursors, membership, foreign, resets_state) = Default::default();
        Self { batcher, cursors, past, membership, foreign, resets_state }
    }

    pub fn cursor(&mut self, topic: &str, number: i32) -> Result<&mut Cursor> {
        let cursor = self.cursors.get_mut(topic).and_then(|all| all.get_mut(&number));
        cursor.with_context(|| format!("{topic}/{number} is not being read"))
    }

    pub fn offsets(&self) -> Offsets {
        let all =
            self.cursors.iter().flat_map(|(name, all)| all.iter().map(move |own| (name, own)));
        all.map(|(name, (number, own))| ((name.clone(), *number), own.progress.offset)).collect()
    }

    pub fn is_deposed(&self) -> bool {
        self.membership.as_ref().is_some_and(|(_, assignment)| assignment.lease.is_lost())
    }

    pub fn has_news(&self) -> bool {
        self.batcher.has_events()
            || self
                .cursors
                .values()
                .flat_map(BTreeMap::values)
                .any(|own| own.has_moved && !own.is_in_doubt)
    }

    pub fn alter(&mut self, shape: &Shape) -> Result<()> {
        if self.batcher.has_events() {
            self.end_batch(None)?;
        }
        self.batcher.altered_table(shape, self.position()?)
    }

    pub fn end_batch(&mut self, resent_keys: Option<ResentKeys>) -> Result<()> {
        let assignment = self.membership.as_ref().map(|(_, assignment)| assignment.clone());
        let (resets_state, foreign) =
            (std::mem::take(&mut self.resets_state), self.foreign.clone());
        self.batcher.worker_scope = WorkerScope { assignment, resets_state, foreign, resent_keys };
        self.batcher.end_batch(self.position()?)?;
        let mut moved = Standings::new();
        for (topic, cursors) in &mut self.cursors {
            for (number, cursor) in cursors.iter_mut().filter(|(_, own)| !own.is_in_doubt) {
                if std::mem::take(&mut cursor.has_moved) {
                    moved.insert((topic.clone(), *number), cursor.progress.clone());
                }
            }
        }
        if let Some((group, assignment)) = &self.membership {
            moved.retain(|own, _| assignment.partitions.contains(own));
            group.note(assignment, self.batcher.sequence(), moved);
        }
        Ok(())
    }

    fn position(&self) -> Result<Position> {
        let offsets = |(topic, all): (&String, &BTreeMap<i32, Cursor>)| {
            (
                topic.clone(),
                all.iter().map(|(number, own)| (*number, own.progress.offset)).collect(),
            )
        };
        Ok(serde_json::to_value(Place {
            offsets: self.cursors.iter().map(offsets).collect(),
            past: self.past.clone(),
        })?)
    }
}
