//! Hands a run's reports to its tracker, from any thread.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use cdc_core::event::Position;
use cdc_core::observer::{BackfillProgress, Observer, OpenTransaction, TransformVersion};
use jiff::Timestamp;
use parking_lot::Mutex;
use plugin_sdk::TableName;

use crate::tracker::Tracker;
use crate::{DescribePosition, Phase, Status};

pub struct StatusObserver {
    /// None until the run has its state folder.
    tracker: Mutex<Option<Tracker>>,
    describe_position: DescribePosition,
}

impl StatusObserver {
    pub fn new(describe_position: DescribePosition) -> Self {
        Self { tracker: Mutex::default(), describe_position }
    }

    pub fn with_tracker<T>(&self, work: impl FnOnce(&mut Tracker) -> T) -> Option<T> {
        self.tracker.lock().as_mut().map(work)
    }

    pub fn status(&self) -> Status {
        self.with_tracker(|tracker| tracker.status(Timestamp::now()))
            .unwrap_or_else(|| Status { phase: Phase::Starting, ..Status::default() })
    }

    /// Outside the lock, so that the run does not wait for the disk.
    pub fn save_status(&self) {
        if let Some((status, folder)) =
            self.with_tracker(|tracker| tracker.final_status()).flatten()
        {
            drop(status.save(&folder));
        }
    }
}

/// Implements each of these methods by the tracker's of the same name.
macro_rules! forward_to_tracker {
    ($(fn $name:ident($($argument:ident: $kind:ty),*);)*) => {
        $(fn $name(&self, $($argument: $kind),*) {
            self.with_tracker(|tracker| tracker.$name($($argument),*));
        })*
    };
}

impl Observer for StatusObserver {
    fn is_active(&self) -> bool {
        true
    }

    fn status_json(&self) -> Option<String> {
        serde_json::to_string(&self.status()).ok()
    }

    fn starting(&self, pipeline: &str, sinks: &[&str], state_folder: &Path) {
        let sinks = sinks.iter().map(|name| name.to_string()).collect();
        match &mut *self.tracker.lock() {
            Some(tracker) => tracker.set_sinks(sinks),
            none => *none = Some(Tracker::new(pipeline, sinks, state_folder)),
        }
    }

    fn checkpointed(&self, position: Option<&Position>, stale_tables: &BTreeSet<TableName>) {
        let position = position.map(self.describe_position);
        self.with_tracker(|tracker| tracker.checkpointed(position, stale_tables));
    }

    fn wants_snapshot_estimate(&self, table: &TableName) -> bool {
        self.with_tracker(|tracker| tracker.wants_snapshot_estimate(table)) == Some(true)
    }

    forward_to_tracker! {
        fn started(is_live: bool);
        fn batch_read(sequence: u64, changes: u64, first_millis: Option<i64>);
        fn transforms_started(transforms: &[TransformVersion]);
        fn transformed(usage: &[(u64, Duration)]);
        fn transforms_swapped(transforms: &[TransformVersion]);
        fn edit_reviewed(is_refused: bool);
        fn pipeline_edited();
        fn backfilling(progress: Option<BackfillProgress>);
        fn batch_delivered(sink: usize, sequence: u64, changes: u64);
        fn waiting_for(peer: &str, is_waiting: bool);
        fn dead_letters_found(count: u64);
        fn dead_letters_added(count: u64, rejected_by: &str);
        fn read_until(time: Timestamp);
        fn partitions_assigned(partitions: Vec<String>);
        fn unread_messages(count: u64);
        fn frozen_tables(tables: &[&TableName]);
        fn table_unreadable(table: &TableName);
        fn retained_log_bytes(bytes: u64);
        fn log_retention(seconds: Option<i64>);
        fn logs_expire_at(time: Option<Timestamp>);
        fn oldest_transaction(transaction: Option<OpenTransaction>);
        fn snapshot_pending(tables: &[&TableName]);
        fn snapshot_estimate(table: &TableName, rows: Option<u64>);
        fn snapshot_rows_read(table: &TableName, rows: usize);
    }
}
