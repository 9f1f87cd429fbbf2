//! Defines what the checkpoint records of backfills. A later release may add fields that have a
//! default, and nothing else.

use std::collections::BTreeSet;

use plugin_sdk::{Column, TableName};
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct BackfillRecord {
    /// What a command has asked for. It stays until the targets are repaired.
    pub request: Option<ResyncRequest>,
    /// The tables that a backfill has taken over, and whose targets it has yet to repair.
    pub unrepaired: BTreeSet<TableName>,
    /// The source's tables whose rows have changed with no events, as when a partition is dropped.
    pub outdated: BTreeSet<TableName>,
    /// The stale tables for which the last backfill could do no more.
    pub given_up: BTreeSet<TableName>,
    pub cleared_columns: Vec<ClearedColumn>,
    /// The source's tables whose earlier rows `start` has left out. None until a run has looked.
    pub left_out: Option<BTreeSet<TableName>>,
    pub repair: Option<RepairRecord>,
    /// The plugins' state for `unrepaired` is still being built, so its output is not delivered.
    pub is_state_incomplete: bool,
    /// The sinks have yet to take the checkpoint's position, whatever they had before.
    pub takes_over_position: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ResyncRequest {
    /// Tells one command's request from the next one's.
    pub id: String,
    pub is_for_all_tables: bool,
    /// As the user typed them.
    pub patterns: Vec<String>,
    /// The tables that dead letters came from.
    pub letter_tables: BTreeSet<TableName>,
    /// With `--take-over`, the pipelines that are no longer used.
    pub take_over: Option<Vec<String>>,
}

/// A column that an edit has removed, and whose values a sink's target still has.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ClearedColumn {
    pub sink: String,
    pub table: TableName,
    pub column: Column,
}

/// The expected rows that the running pipeline keeps up to date, and repairs its targets from.
#[derive(Clone, Serialize, Deserialize)]
pub struct RepairRecord {
    /// In the state folder.
    pub folder: String,
    /// Identifies the transforms and the selection of tables that the rows are for.
    pub pipeline_digest: String,
}

impl BackfillRecord {
    pub fn add_cleared_columns(&mut self, columns: impl IntoIterator<Item = ClearedColumn>) {
        for column in columns {
            if !self.cleared_columns.contains(&column) {
                self.cleared_columns.push(column);
            }
        }
    }
}

impl ClearedColumn {
    /// Its table and column, if it is about this sink.
    pub fn for_sink(&self, sink: &str) -> Option<(TableName, Column)> {
        (self.sink == sink).then(|| (self.table.clone(), self.column.clone()))
    }
}

impl ResyncRequest {
    /// Adds what an earlier request, which was cut off, has asked for.
    pub fn include(&mut self, earlier: Self) {
        if self.id != earlier.id {
            self.is_for_all_tables |= earlier.is_for_all_tables;
            self.patterns.extend(earlier.patterns);
            self.letter_tables.extend(earlier.letter_tables);
            self.take_over = self.take_over.take().or(earlier.take_over);
        }
    }

    pub fn is_only_for_dead_letters(&self) -> bool {
        !self.is_for_all_tables && self.patterns.is_empty()
    }
}
