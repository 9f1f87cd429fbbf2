//! Puts a reference run's state in the live one's place, and then brings the targets to its expected rows.
//!
//! The new checkpoint names the expected rows until that is done, so after a crash the next run goes on.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cdc_core::RESYNC;
use cdc_core::crash::CrashPoints;
use cdc_core::event::{Batch, BatchEnd, Permit, Spool};
use cdc_core::observer::STATUS_FILE;
use cdc_sink_kit::{Delivery, Route, Sink, SinkContext, SinkStartState};
use cdc_store::{Checkpoint, DeadLetters, SharedDeadLetters, SinkRecord, Store};
use cdc_wasm_host::KnownTables;
use plugin_sdk::{Event, Op, Row, TableName};
use tracing::info;

use super::compare::{Difference, Differences};
use super::expected::{ASKED, ExpectedRows, ExpectedTable, Extent, TAIL};
use super::owned::Owner;
use super::reference::ReferenceRun;
use super::{TakeOver, expected};
use crate::assembly::sink_start_state;
use crate::control::ExclusiveFolder;
use crate::definition::{Components, Start};
use crate::executor::Executor;
use crate::resume::StoredState;
use crate::router::Router;
use crate::{Definition, Options};

/// Begins the name of expected rows's folder in the state folder.
const ROWS: &str = "rows-";
/// Of the rows in one transaction.
const BATCH_BYTES: usize = 16 << 20;

/// What a resync has left wrong, a sentence for each target.
#[derive(Default)]
#[must_use]
pub struct Unrepaired(Vec<String>);

impl Unrepaired {
    pub fn check(self) -> Result<()> {
        ensure!(self.0.is_empty(), "the resync is done, but {}", self.0.join(". Also, "));
        Ok(())
    }
}

/// Gives the store that is now the live one.
pub fn switch(
    reference: ReferenceRun,
    live: &ExclusiveFolder,
    folder: &Path,
    take_over: Option<&TakeOver>,
    crash_points: &CrashPoints,
) -> Result<Store> {
    let mut checkpoint = reference.store.checkpoint()?.unwrap_or_default();
    let batch_end = checkpoint.batch_end.as_mut().context("the source has given nothing")?;
    if let Ok(old) = &live.store
        && let Ok(stored) = StoredState::read(old)
    {
        // So that no copy of the old state can be taken for a later one.
        batch_end.sequence = batch_end.sequence.max(stored.last_sequence()) + 1;
        reference.store.inherit_targets(old)?;
        // The repair must know which targets may have the pipeline's rows.
        checkpoint.sinks = stored.checkpoint.sinks;
    }
    let rows = format!("{ROWS}{}", uuid::Uuid::new_v4());
    reference.expected().seal(take_over)?;
    fs::rename(reference.expected().folder(), folder.join(&rows))?;
    checkpoint.pending_repair = Some(rows);
    reference.store.save(&checkpoint, &[])?;

    // The old letters go only once what replaces them is sure to be written.
    let old_count = DeadLetters::rewrite(folder, Some(reference.store.folder()), |_, _| true)?;
    crash_points.reach("resync-ready");
    let store = reference.store.clone().move_to(folder)?;
    drop(fs::remove_file(folder.join(STATUS_FILE)));
    crash_points.reach("resync-switched");
    let mut seen = HashSet::new();
    DeadLetters::rewrite(folder, None, |index, letter| {
        (index >= old_count || !reference.redoes(letter)) && seen.insert(letter.digest())
    })?;
    Ok(store)
}

/// Does nothing unless the checkpoint names expected rows.
pub fn finish(
    store: &Store,
    definition: &Definition,
    options: &Options,
    executor: &Executor,
) -> Result<Unrepaired> {
    let mut unrepaired = Unrepaired::default();
    let Some(mut checkpoint) = store.checkpoint()? else { return Ok(unrepaired) };
    let Some((rows, batch_end)) =
        checkpoint.pending_repair.take().zip(checkpoint.batch_end.clone())
    else {
        return Ok(unrepaired);
    };
    let folder = store.folder().join(rows);
    ensure!(
        folder.exists(),
        "{} is gone, with the rows of an unfinished resync; {RESYNC}",
        folder.display()
    );
    info!("bringing the targets into line");
    let (expected, name) = (ExpectedRows::open(&folder, None)?, &definition.name);
    let Components { sinks, .. } =
        definition.configure(options, Start::AsConfigured, executor.run.clone())?;
    let shapes: Vec<_> = expected.tables.values().map(|table| table.shape.clone()).collect();
    let (routes, sinks): (_, Vec<_>) = sinks.into_iter().unzip();
    let tables = KnownTables { shapes, initial_shapes: Vec::new(), complete: false };
    let mut router = Router::new(routes, &tables, &Checkpoint::default())?;
    router.admit(&tables.shapes)?;

    let letters =
        SharedDeadLetters::open(store.folder(), batch_end.sequence, executor.run.observer.clone())?;
    let (mut batch_end, mut records, take_over) = (batch_end, Vec::new(), expected.take_over()?);
    let owner = Owner {
        pipeline: name,
        store: Some(store),
        take_over: take_over.as_ref(),
        keeps_keys: true,
    };
    for (route, mut sink) in
        router.routes().iter().zip(sinks).filter(|(route, _)| route.has_targets())
    {
        let start_state = SinkStartState {
            record: SinkRecord::default(),
            takes_over_at: Some(batch_end.clone()),
            replaces: take_over.iter().flat_map(|flag| flag.pipelines.clone()).collect(),
            ..sink_start_state(name, options.mode(), route, &checkpoint, store)
        };
        executor.retry(&route.name, || executor.block_on(sink.open(start_state.clone())))?;
        let (context, sink) = (SinkContext::new(route, letters.clone(), store), &mut *sink);
        let mut repairer = Repairer {
            expected: &expected,
            owner: &owner,
            route,
            sink,
            context,
            batch_end: &mut batch_end,
            executor,
        };
        let tables = || expected.tables.values().filter(|table| route.stores(&table.shape.name));
        repairer.send_tail(tables())?;
        for table in tables().filter(|table| table.extent != Extent::Tail) {
            repairer.repair(table, &mut unrepaired)?;
        }
        let targets = router.delivered.targets.get(&route.name).cloned().unwrap_or_default();
        records.push((route.name.clone(), SinkRecord { stored: sink.stored_sequence(), targets }));
    }
    checkpoint.stale.retain(|name| {
        expected.tables.get(name).is_some_and(|table| table.extent != Extent::Whole)
    });
    (checkpoint.batch_end, checkpoint.sinks) = (Some(batch_end), records.into_iter().collect());
    executor.run.crash_points.reach("resync-mended");
    store.save(&checkpoint, &[])?;
    for entry in fs::read_dir(store.folder())?.flatten() {
        if entry.file_name().to_string_lossy().starts_with(ROWS) {
            drop(fs::remove_dir_all(entry.path()));
        }
    }
    Ok(unrepaired)
}

struct Repairer<'m> {
    expected: &'m ExpectedRows,
    owner: &'m Owner<'m>,
    route: &'m Route,
    sink: &'m mut dyn Sink,
    context: SinkContext,
    /// Of the latest batch.
    batch_end: &'m mut BatchEnd,
    executor: &'m Executor,
}

impl Repairer<'_> {
    /// Behind the shapes. Of a table that is compared, only a sink that keeps rows needs more than
    /// what the source has now.
    fn send_tail<'t>(&mut self, tables: impl Iterator<Item = &'t ExpectedTable>) -> Result<()> {
        let mut events =
            Spool::of_shapes(tables.map(|table| &table.shape), &self.expected.folder().into())?;
        let keeps_deleted_rows = self.route.policy.keeps_deleted_rows();
        self.expected.events(TAIL, |table, line| {
            let is_needed =
                table.extent == Extent::Tail || (keeps_deleted_rows && table.has_plain_tail);
            if is_needed { events.push_line(line) } else { Ok(()) }
        })?;
        self.write(events, None).map(drop)
    }

    fn repair(&mut self, table: &ExpectedTable, unrepaired: &mut Unrepaired) -> Result<()> {
        let (sink, name) = (&self.route.name, &table.shape.name);
        let (mut differences, deletes_first) = self.compare(table)?;
        let found = Counts::of(&differences)?;
        let set_aside = self.write_differences(table, &differences, deletes_first)?;
        if table.extent == Extent::Whole {
            self.adopt(table, differences.rows)?;
        }
        info!(
            "sink {sink}: in {name}, rows written: {}; removed: {}",
            found.wrong - found.extra,
            found.extra
        );
        // A target can take a row and store another.
        if found.wrong > 0 {
            (differences, _) = self.compare(table)?;
        }
        let left = Counts::of(&differences)?;
        if left.wrong > set_aside {
            unrepaired.0.push(format!(
                "sink {sink} read {name} back, and {} of its rows still differ. The target alters what \
                 it is given, or something else writes to it; `cdc-run verify` lists the rows",
                left.wrong
            ));
        }
        if left.foreign > 0 {
            unrepaired.0.push(format!(
                "sink {sink} has left extra rows of {name} that this pipeline has no record of writing: \
                 {}. If nothing else needs them, run this again with --take-over",
                left.foreign
            ));
        }
        Ok(())
    }

    /// Also says whether rows that differ must be deleted before they are written.
    fn compare(&self, table: &ExpectedTable) -> Result<(Differences, bool)> {
        let Self { expected, route, executor, .. } = *self;
        executor.retry(&route.name, || {
            let mut comparison =
                self.owner.comparison((expected, table), (route, &*self.sink), executor)?;
            let mut differences = comparison.compare(expected.folder(), executor)?;
            if table.extent == Extent::Asked {
                differences.pick(true, |visit| {
                    [ASKED, TAIL].into_iter().try_for_each(|list| {
                        expected.events(list, |of, line| match of.shape.name == table.shape.name {
                            true => comparison.keys(&Event::parse(line)?, visit),
                            false => Ok(()),
                        })
                    })
                })?;
            }
            Ok((
                differences,
                comparison.reader.is_some_and(|reader| reader.needs_delete_before_write()),
            ))
        })
    }

    /// Returns the number of rows that were set aside.
    fn write_differences(
        &mut self,
        table: &ExpectedTable,
        differences: &Differences,
        deletes_first: bool,
    ) -> Result<u64> {
        let (expected, name) = (self.expected, &table.shape.name);
        let (mut extra_rows, mut has_deleted_first, mut set_aside) =
            (Spool::new(expected.folder().into()), false, 0);
        let mut rows = extra_rows.take();
        differences.each(|difference| {
            has_deleted_first |= deletes_first && matches!(difference, Difference::Different(..));
            match difference {
                Difference::Different(..) if !deletes_first => Ok(()),
                Difference::Extra(actual) | Difference::Different(_, actual) => {
                    extra_rows.push_line(&serde_json::to_string(&actual)?)
                }
                Difference::Missing(_) | Difference::Foreign(_) => Ok(()),
            }
        })?;
        // They go with the first rows that come, so the target is never empty in between.
        let mut extra_rows = Some((name, extra_rows));
        differences.each(|difference| {
            let (Difference::Missing(row) | Difference::Different(row, _)) = difference else {
                return Ok(());
            };
            rows.push_line(&expected::event(Op::Create, name, &expected.row(table, &row)?))?;
            if rows.bytes() >= BATCH_BYTES && !has_deleted_first {
                set_aside += self.write(rows.take(), extra_rows.take())?;
            }
            Ok(())
        })?;
        Ok(set_aside + self.write(rows, extra_rows)?)
    }

    /// Every row that the pipeline gives is its own from now on, whoever first wrote it.
    fn adopt(&mut self, table: &ExpectedTable, rows: u64) -> Result<()> {
        let (Self { expected, route, executor, .. }, name) = (&*self, &table.shape.name);
        let (sink, executor) = (route.name.clone(), *executor);
        self.context.ownership.adopt(&table.shape, |visit| {
            expected.each(table, |_, json| visit(&Row::parse(json)?))
        })?;
        if table.shape.key.is_empty() {
            executor
                .retry(&sink, || executor.block_on(self.sink.set_owned_row_count(name, rows)))?;
        }
        executor.retry(&sink, || executor.block_on(self.sink.mark_repaired(name)))
    }

    /// Returns the number of events that were set aside.
    fn write(&mut self, events: Spool, extra_rows: Option<(&TableName, Spool)>) -> Result<u64> {
        self.batch_end.sequence += 1;
        let batch = Arc::new(Batch {
            notes: Default::default(),
            batch_end: self.batch_end.clone(),
            events,
            silent: false,
            split: false,
            worker_scope: Default::default(),
            permit: Permit::default(),
        });
        let delivery = Delivery::new(
            &batch,
            &self.context,
            extra_rows.as_ref().map(|(name, rows)| (*name, rows)),
        );
        self.executor
            .retry(&self.route.name, || self.executor.block_on(self.sink.write(&delivery)))?;
        self.executor.run.crash_points.reach("resync-written");
        let set_aside = delivery.dead_letter_count();
        delivery.finish();
        self.context.ownership.store_written_keys().map(|()| set_aside)
    }
}

#[derive(Default)]
struct Counts {
    /// The differences that are the pipeline's to repair.
    wrong: u64,
    /// How many of those are rows to remove.
    extra: u64,
    foreign: u64,
}

impl Counts {
    fn of(differences: &Differences) -> Result<Self> {
        let mut counts = Self::default();
        differences.each(|difference| {
            counts.extra += u64::from(matches!(difference, Difference::Extra(_)));
            counts.foreign += u64::from(matches!(difference, Difference::Foreign(_)));
            Ok(())
        })?;
        Ok(Self { wrong: differences.count - counts.foreign, ..counts })
    }
}
