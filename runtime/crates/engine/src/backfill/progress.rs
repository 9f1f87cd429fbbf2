//! Tells the pipeline's observer how far each stage of a backfill has got.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use cdc_core::observer::{BackfillProgress, BackfillStage, Observer};
use parking_lot::Mutex;
use plugin_sdk::TableName;

/// A repair reports once in so many steps.
const STEPS_PER_REPORT: u64 = 4096;

/// Observes a generation's run.
pub struct ReadProgress {
    observer: Arc<dyn Observer>,
    tables: Mutex<BTreeMap<TableName, TableProgress>>,
}

#[derive(Default)]
struct TableProgress {
    rows: u64,
    estimate: Option<u64>,
    was_estimated: bool,
    is_done: bool,
}

/// Adds up the repairs of all sinks. Each expected row takes three steps: one to list it, one to
/// compare it, and one that the rows which differ share as they are written.
pub struct RepairProgress {
    observer: Arc<dyn Observer>,
    tables: Vec<String>,
    all_steps: u64,
    steps: AtomicU64,
    written: AtomicU64,
}

impl ReadProgress {
    pub fn new(observer: Arc<dyn Observer>) -> Self {
        Self { observer, tables: Mutex::default() }
    }

    fn update(&self, change: impl FnOnce(&mut BTreeMap<TableName, TableProgress>)) {
        let mut tables = self.tables.lock();
        change(&mut tables);
        let rows: u64 = tables.values().map(|table| table.rows).sum();
        let open = tables.values().filter(|table| !table.is_done);
        let left: Option<u64> =
            open.map(|table| Some(table.estimate?.saturating_sub(table.rows))).sum();
        if !tables.is_empty() {
            self.observer.backfilling(Some(BackfillProgress {
                stage: BackfillStage::Reading,
                tables: tables.keys().map(ToString::to_string).collect(),
                done: left
                    .filter(|left| rows + left > 0)
                    .map(|left| rows as f64 / (rows + left) as f64),
                rows,
            }));
        }
    }
}

impl Observer for ReadProgress {
    fn snapshot_pending(&self, pending: &[&TableName]) {
        let pending: BTreeSet<&TableName> = pending.iter().copied().collect();
        self.update(|tables| {
            pending.iter().for_each(|name| _ = tables.entry((*name).clone()).or_default());
            tables.iter_mut().for_each(|(name, table)| table.is_done = !pending.contains(name));
        });
    }

    fn wants_snapshot_estimate(&self, table: &TableName) -> bool {
        let mut tables = self.tables.lock();
        !std::mem::replace(&mut tables.entry(table.clone()).or_default().was_estimated, true)
    }

    fn snapshot_estimate(&self, table: &TableName, rows: Option<u64>) {
        self.update(|tables| tables.entry(table.clone()).or_default().estimate = rows);
    }

    fn snapshot_rows_read(&self, table: &TableName, rows: usize) {
        self.update(|tables| tables.entry(table.clone()).or_default().rows += rows as u64);
    }
}

impl RepairProgress {
    pub const STEPS_PER_ROW: u64 = 3;

    /// `rows` is the sum over all targets.
    pub fn new(observer: Arc<dyn Observer>, tables: Vec<String>, rows: u64) -> Self {
        let (steps, written) = Default::default();
        let progress =
            Self { observer, tables, all_steps: rows * Self::STEPS_PER_ROW, steps, written };
        progress.report();
        progress
    }

    pub fn advance(&self, steps: u64, written: u64) {
        self.written.fetch_add(written, Relaxed);
        let earlier = self.steps.fetch_add(steps, Relaxed);
        if written > 0 || earlier / STEPS_PER_REPORT != (earlier + steps) / STEPS_PER_REPORT {
            self.report();
        }
    }

    fn report(&self) {
        self.observer.backfilling(Some(BackfillProgress {
            stage: BackfillStage::Repairing,
            tables: self.tables.clone(),
            done: Some((self.steps.load(Relaxed) as f64 / self.all_steps.max(1) as f64).min(1.0)),
            rows: self.written.load(Relaxed),
        }));
    }
}
