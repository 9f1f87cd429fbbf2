//! How a run reports what it does, for the status, the metrics and the progress bar.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use plugin_sdk::TableName;
use serde::{Deserialize, Serialize};

use crate::event::Position;

/// The source, as a peer that a run can wait for.
pub const SOURCE: &str = "the source";

/// Where an observer may keep a run's last figures in the state folder.
pub const STATUS_FILE: &str = "status.json";

/// A transform's name, and which plugin it runs.
pub struct TransformVersion {
    pub name: String,
    /// "stock" and a stock plugin's name, or else its file's SHA-256.
    pub version: String,
}

/// The oldest transaction that keeps the source's position from moving on.
#[derive(Clone)]
pub struct OpenTransaction {
    pub id: String,
    pub position: String,
    /// It was open then.
    pub seen_at: Timestamp,
}

/// How far a backfill has got.
#[derive(Clone)]
pub struct BackfillProgress {
    pub stage: BackfillStage,
    /// The source's tables while it reads, and then the tables that it repairs.
    pub tables: Vec<String>,
    /// The part of this stage that is done, from 0 to 1, if that is known.
    pub done: Option<f64>,
    /// The rows that this stage has read or written.
    pub rows: u64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BackfillStage {
    Reading,
    Repairing,
}

/// Any thread of the run may call it. It must return at once, and nothing that the run delivers
/// may depend on it. It is told of no row and no secret.
#[expect(unused_variables, reason = "the names document what the empty defaults ignore")]
pub trait Observer: Send + Sync {
    /// Whether anyone looks. If not, a source spares its server the queries for statistics.
    fn is_active(&self) -> bool {
        false
    }

    /// What the run answers when `cdc-run status` asks.
    fn status_json(&self) -> Option<String> {
        None
    }

    /// The run has its state folder, and begins to check its source and its sinks. It is called
    /// again when an edit may have changed the sinks.
    fn starting(&self, pipeline: &str, sinks: &[&str], state_folder: &Path) {}

    /// The run's threads start. Only a live source's changes have a lag.
    fn started(&self, is_live: bool) {}

    /// The source has sent a batch, with the time of its first change.
    fn batch_read(&self, sequence: u64, changes: u64, first_millis: Option<i64>) {}

    fn transforms_started(&self, transforms: &[TransformVersion]) {}

    /// Each transform's events and time since the last call.
    fn transformed(&self, usage: &[(u64, Duration)]) {}

    fn transforms_swapped(&self, transforms: &[TransformVersion]) {}

    /// An edit that needed a new run has been taken up.
    fn pipeline_edited(&self) {}

    /// The pipeline's files have changed, and what they now say is taken up or refused.
    fn edit_reviewed(&self, is_refused: bool) {}

    /// None once no backfill is under way.
    fn backfilling(&self, progress: Option<BackfillProgress>) {}

    /// The sink with this index has written a batch.
    fn batch_delivered(&self, sink: usize, sequence: u64, changes: u64) {}

    fn checkpointed(&self, position: Option<&Position>, stale_tables: &BTreeSet<TableName>) {}

    /// `peer` is [`SOURCE`] or "sink", and a name if it has one.
    fn waiting_for(&self, peer: &str, is_waiting: bool) {}

    /// How many dead letters earlier runs have left.
    fn dead_letters_found(&self, count: u64) {}

    fn dead_letters_added(&self, count: u64, rejected_by: &str) {}

    /// The source has read all that was committed before this time.
    fn read_until(&self, time: Timestamp) {}

    /// A worker's partitions, as `topic/number`.
    fn partitions_assigned(&self, partitions: Vec<String>) {}

    fn unread_messages(&self, count: u64) {}

    /// The tables that were dropped or renamed, and whose targets keep their last rows.
    fn frozen_tables(&self, tables: &[&TableName]) {}

    /// `tables` takes the table, and the source cannot capture it, as when its user may not read it.
    fn table_unreadable(&self, table: &TableName) {}

    /// How long the server keeps each log.
    fn log_retention(&self, seconds: Option<i64>) {}

    /// When the server may delete a log that the position needs.
    fn logs_expire_at(&self, time: Option<Timestamp>) {}

    /// How much of its log the server keeps for this pipeline alone.
    fn retained_log_bytes(&self, bytes: u64) {}

    fn oldest_transaction(&self, transaction: Option<OpenTransaction>) {}

    /// The tables that a snapshot has yet to finish.
    fn snapshot_pending(&self, tables: &[&TableName]) {}

    /// True once for each table of a snapshot. The source then gives `snapshot_estimate`.
    fn wants_snapshot_estimate(&self, table: &TableName) -> bool {
        false
    }

    fn snapshot_estimate(&self, table: &TableName, rows: Option<u64>) {}

    fn snapshot_rows_read(&self, table: &TableName, rows: usize) {}
}

pub struct NoObserver;

impl Observer for NoObserver {}
