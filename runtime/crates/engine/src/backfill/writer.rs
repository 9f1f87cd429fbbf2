//! Writes one table's differences through a running sink, in slices between its batches.
//!
//! A slice is written under the sink's lock, without the rows that the live run has written since
//! the expected rows were read. So it never overwrites a newer row. Where the sink has a second
//! connection, the slice's rows are only reserved under the lock, and other changes go on.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cdc_core::event::{Batch, BatchEnd, Permit, Spool};
use cdc_sink_kit::{ComparableRow, Delivery, RowUpserter, SinkContext};
use parking_lot::{Mutex, MutexGuard};
use plugin_sdk::{Op, Row};
use tracing::debug;

use super::compare::{Comparison, Difference};
use super::expected;
use super::touched::TouchedRows;
use crate::executor::Executor;
use crate::reservation::Reservation;
use crate::sink_writer::{SharedSink, SinkSlot};

/// How long a slice should take while changes come, and while none have for a while.
const BUSY_SLICE_TIME: Duration = Duration::from_millis(5);
const IDLE_SLICE_TIME: Duration = Duration::from_millis(100);
/// How long one should take on a second connection, where only changes of its own rows wait for it.
const RESERVED_SLICE_TIME: Duration = Duration::from_millis(60);
const IDLE_AFTER: Duration = Duration::from_secs(1);
/// Below this a slice costs little but its commit. Removing a keyless row costs a scan.
const MIN_SLICE_ROWS: usize = 256;
const MIN_KEYLESS_SLICE_ROWS: usize = 2;
const MAX_SLICE_BYTES: usize = 4 << 20;

pub struct RepairWriter<'w> {
    pub comparison: &'w Comparison<'w>,
    pub sink: &'w SharedSink,
    pub context: &'w SinkContext,
    pub executor: &'w Executor,
    pub touched: TouchedRows,
    /// The values of a keyless table whose number in the target is not known, as they have changed
    /// during the comparison.
    pub uncertain: BTreeSet<u128>,
    pub slice: Slice,
    pub upserter: Option<Box<dyn RowUpserter>>,
    pub counts: WriteCounts,
}

#[derive(Default)]
pub struct Slice {
    fixes: Vec<Fix>,
    bytes: usize,
    limit: usize,
    /// The second connection has failed, and is not tried again in this pass.
    has_failed: bool,
}

impl Slice {
    fn adapt_limit(&mut self, rows: usize, time: Duration, goal: Duration) {
        self.limit = (rows as f64 * goal.div_duration_f64(time).min(2.0)) as usize;
    }
}

#[derive(Default, Clone, Copy)]
pub struct WriteCounts {
    pub written: u64,
    pub removed: u64,
    pub set_aside: u64,
    /// Some row that differs has had a change of only some columns, which cannot have made it right.
    pub needs_another_pass: bool,
}

/// What makes one row right.
pub struct Fix {
    digest: u128,
    /// The row's name in the expected rows, and the event that writes it.
    write: Option<(String, String)>,
    /// The row to remove, as a `ComparableRow` in JSON.
    remove: Option<String>,
}

/// The events and the extra rows of one repair.
pub struct Writes {
    events: Spool,
    extra_rows: Spool,
}

impl<'w> RepairWriter<'w> {
    /// With `removes_first`, a row that differs is removed before it is written.
    pub fn fix(&self, digest: u128, difference: Difference, removes_first: bool) -> Result<Fix> {
        let (name, actual): (_, Option<ComparableRow>) = match difference {
            Difference::Missing(name) => (Some(name), None),
            Difference::Different(name, actual) => (Some(name), removes_first.then_some(actual)),
            Difference::Extra(actual) | Difference::Foreign(actual) => (None, Some(actual)),
        };
        let table = self.comparison.table;
        let row = name.as_ref().map(|name| table.row(name)).transpose()?;
        let write = name.zip(row.map(|row| expected::event(Op::Create, &table.shape.name, &row)));
        Ok(Fix { digest, write, remove: actual.as_ref().map(serde_json::to_string).transpose()? })
    }

    /// Adds fixes that belong in one slice, and writes the slice once it is full.
    pub fn push(&mut self, fixes: impl IntoIterator<Item = Fix>) -> Result<()> {
        for fix in fixes {
            let event = fix.write.iter().map(|(_, event)| event);
            self.slice.bytes += event.chain(&fix.remove).map(String::len).sum::<usize>();
            self.slice.fixes.push(fix);
        }
        let is_full = self.slice.fixes.len() >= self.slice.limit.max(self.min_rows());
        if is_full || self.slice.bytes >= MAX_SLICE_BYTES { self.flush() } else { Ok(()) }
    }

    pub fn flush(&mut self) -> Result<()> {
        let (fixes, executor) = (std::mem::take(&mut self.slice.fixes), self.executor);
        self.slice.bytes = 0;
        if fixes.is_empty() || self.upsert_beside_live_run(&fixes)? {
            return Ok(());
        }
        let (is_keyless, name) = (self.is_keyless(), &self.context.name);
        let mut attempt = || {
            let mut slot = self.lock()?;
            let (began, mut writes) = (Instant::now(), self.new_writes());
            let counts = self.counts;
            fixes.iter().try_for_each(|fix| self.add(fix, &mut writes))?;
            self.write(&mut slot, writes).inspect_err(|_| self.counts = counts)?;
            let is_idle = slot.written_at.is_none_or(|at| at.elapsed() > IDLE_AFTER);
            MutexGuard::unlock_fair(slot);
            let goal = if is_idle { IDLE_SLICE_TIME } else { BUSY_SLICE_TIME };
            self.slice.adapt_limit(fixes.len(), began.elapsed(), goal);
            Ok(())
        };
        // After a lost reply, only a new comparison can tell whether keyless rows were written.
        if is_keyless { attempt() } else { executor.retry(name, attempt) }
    }

    /// Returns false if the fixes must go through the sink itself, which then also finds the cause of
    /// any error.
    fn upsert_beside_live_run(&mut self, fixes: &[Fix]) -> Result<bool> {
        if self.slice.has_failed || fixes.iter().any(|fix| fix.remove.is_some()) {
            return Ok(false);
        }
        let shape = &self.comparison.table.shape;
        // The rows that change often have changed already, and their next changes need not wait.
        let mut keys = HashSet::with_capacity(fixes.len());
        for Fix { digest, write, .. } in fixes {
            if self.touched.get(*digest)?.is_none() {
                keys.extend(write.as_ref().map(|(name, _)| name.clone()));
            }
        }
        let reservation =
            Arc::new(Reservation { shape: shape.clone(), keys, writing: Mutex::new(()) });
        let _writing = reservation.writing.lock();
        // A busy run holds the sink most of the time, so it is taken only once.
        let mut slot = self.sink.lock();
        let (began, live_events) = (Instant::now(), slot.take_watched()?);
        let offered = slot.sink.upserter(&shape.name);
        slot.reservation = Arc::downgrade(&reservation);
        let batch_end = slot.batch_end.clone();
        MutexGuard::unlock_fair(slot);

        self.executor.run.shutdown.check()?;
        self.touched.add(&live_events, self.comparison, drop)?;
        let Some(mut upserter) = offered.map(|new| self.upserter.take().unwrap_or(new)) else {
            return Ok(false);
        };
        let (counts, mut writes) = (self.counts, self.new_writes());
        fixes.iter().try_for_each(|fix| self.add(fix, &mut writes))?;
        let batch = repair_batch(batch_end, writes.events)?;
        let delivery = Delivery::new(&batch, self.context, Some((&shape.name, &writes.extra_rows)));
        if let Err(error) = self.executor.block_on(upserter.upsert(&delivery)) {
            debug!(
                "sink {}: the repair goes on without a second connection: {error:#}",
                self.context.name
            );
            (self.counts, self.slice.has_failed, self.slice.limit) = (counts, true, 0);
            return Ok(false);
        }
        self.upserter = Some(upserter);
        self.executor.run.crash_points.reach("backfill-written");
        self.slice.adapt_limit(fixes.len(), began.elapsed(), RESERVED_SLICE_TIME);
        Ok(true)
    }

    /// Takes the sink from the live run, and notes all that this has written.
    pub fn lock(&mut self) -> Result<MutexGuard<'w, SinkSlot>> {
        // The greater part is done without the lock.
        let events = self.sink.lock().take_watched()?;
        self.touched.add(&events, self.comparison, drop)?;
        let mut slot = self.sink.lock();
        self.executor.run.shutdown.check()?;
        self.touched.add(&slot.take_watched()?, self.comparison, drop)?;
        Ok(slot)
    }

    pub fn new_writes(&self) -> Writes {
        let events = Spool::new(self.comparison.table.folder.as_path().into());
        Writes { extra_rows: events.another(), events }
    }

    /// Adds the fix, unless the live run has written its row. The sink must be locked, or the row
    /// reserved.
    pub fn add(&mut self, fix: &Fix, writes: &mut Writes) -> Result<()> {
        if let Some(mut touched) = self.touched.get(fix.digest)? {
            self.counts.needs_another_pass |= touched.is_partial;
            if self.is_keyless() {
                touched.extra += u64::from(fix.remove.is_some());
                self.uncertain.insert(fix.digest);
                self.touched.put(fix.digest, &touched)?;
            }
            return Ok(());
        }
        self.counts.written += u64::from(fix.write.is_some());
        self.counts.removed += u64::from(fix.write.is_none());
        fix.write.iter().try_for_each(|(_, event)| writes.events.push_line(event))?;
        fix.remove.iter().try_for_each(|row| writes.extra_rows.push_line(row))
    }

    /// Gives a keyless table the right number of each uncertain value: it removes as many as there
    /// can be, and adds as many as there should be.
    pub fn settle_uncertain(&mut self) -> Result<()> {
        let table = self.comparison.table;
        for digest in std::mem::take(&mut self.uncertain) {
            let (mut slot, mut writes) = (self.lock()?, self.new_writes());
            let row = self.touched.get(digest)?.context("a changed row is not known")?;
            let earlier = table.count_equal(&Row::parse(&row.json)?)?;
            let counts = [
                (Op::Delete, earlier + row.written + row.extra),
                (Op::Create, (earlier + row.written).saturating_sub(row.removed)),
            ];
            for (op, count) in counts {
                let event = expected::event(op, &table.shape.name, &row.json);
                (0..count).try_for_each(|_| writes.events.push_line(&event))?;
            }
            self.write(&mut slot, writes)?;
            MutexGuard::unlock_fair(slot);
        }
        Ok(())
    }

    /// Replaces all rows of a keyless table in one write, for which the live run waits.
    pub fn rewrite_all(&mut self, rows_in_target: u64) -> Result<()> {
        let (table, mut writes) = (self.comparison.table, self.new_writes());
        writes.events.push_line(&expected::truncate_event(&table.shape.name))?;
        table.each(|_, row| {
            writes.events.push_line(&expected::event(Op::Create, &table.shape.name, row))
        })?;
        let mut slot = self.lock()?;
        writes.events.append(&self.touched.changes)?;
        // A truncate refuses more rows than the sink has counted, and these are all the pipeline's.
        let most = rows_in_target + self.touched.changes.bytes() as u64;
        self.executor.block_on(slot.sink.set_owned_row_count(&table.shape.name, most))?;
        self.uncertain.clear();
        self.write(&mut slot, writes)
    }

    pub fn write(
        &mut self,
        slot: &mut SinkSlot,
        Writes { events, extra_rows }: Writes,
    ) -> Result<()> {
        let name = &self.comparison.table.shape.name;
        self.counts.set_aside +=
            write_repair(slot, (events, (name, &extra_rows)), self.context, self.executor)?;
        self.executor.run.crash_points.reach("backfill-written");
        Ok(())
    }

    pub fn is_keyless(&self) -> bool {
        self.comparison.table.shape.key.is_empty()
    }

    fn min_rows(&self) -> usize {
        if self.is_keyless() { MIN_KEYLESS_SLICE_ROWS } else { MIN_SLICE_ROWS }
    }
}

/// Returns the number of events that were set aside.
pub fn write_repair(
    slot: &mut SinkSlot,
    (events, extra_rows): (Spool, (&plugin_sdk::TableName, &Spool)),
    context: &SinkContext,
    executor: &Executor,
) -> Result<u64> {
    let batch = repair_batch(slot.batch_end.clone(), events)?;
    let delivery = Delivery::new(&batch, context, Some(extra_rows));
    executor.block_on(slot.sink.write(&delivery))?;
    Ok(delivery.dead_letter_count())
}

fn repair_batch(latest: Option<BatchEnd>, events: Spool) -> Result<Arc<Batch>> {
    Ok(Arc::new(Batch {
        batch_end: latest.context("the sink has had no batch")?,
        events,
        silent: false,
        split: false,
        is_loading: true,
        notes: Default::default(),
        cache_writes: None,
        outdated: Vec::new(),
        worker_scope: Default::default(),
        backlog_write: Default::default(),
        permit: Permit::default(),
    }))
}
