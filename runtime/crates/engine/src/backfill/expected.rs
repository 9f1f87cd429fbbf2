//! Keeps on disk the rows that the targets should have.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use cdc_core::config::TableSelector;
use cdc_core::event::{Batch, BatchEnd, TableShapes};
use cdc_sink_kit::compaction::Compactor;
use cdc_sink_kit::{Delivery, Route, Sink};
use cdc_store::{MapView, Store, Transaction};
use parking_lot::{Mutex, MutexGuard};
use plugin_sdk::{Event, Head, Op, Row, Shape, TableMap, TableName, Value, compact};
use serde::{Deserialize, Serialize};

use super::Scope;
use super::rows::{self, RowWriter};

/// In a backfill's folder.
const FOLDER: &str = "rows";
/// By serial number, events whose rows a target gets even where its table's extent leaves them out.
const ASKED: &str = "asked";

/// Each write adds a run to the map, which may be a file.
const PIECES_PER_WRITE: usize = 8;

/// Clones refer to the same rows.
#[derive(Clone)]
pub struct SharedRows {
    pub store: Store,
    pub scope: Arc<Scope>,
    rows: Arc<Mutex<ExpectedRows>>,
}

/// It applies each batch at one stroke, and passes over those that come again after a crash.
pub struct ExpectedRows {
    store: Store,
    pub tables: BTreeMap<TableName, ExpectedTable>,
    pub progress: Progress,
    /// The outputs that are not kept: those outside the scope, under all their names.
    others: BTreeSet<TableName>,
    compactor: Compactor,
}

/// Part of the stored form.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Progress {
    pub batch_end: Option<BatchEnd>,
    /// The outputs outside the scope that were copied or renamed meanwhile. The live run may be at
    /// another stage of that when its state is replaced, so they are stale then.
    pub disturbed: BTreeSet<TableName>,
    serial: u64,
}

/// Part of the stored form.
#[derive(Clone, Serialize, Deserialize)]
pub struct ExpectedTable {
    pub shape: Shape,
    pub extent: Extent,
    /// Names its rows in the store.
    rows: String,
}

/// What of a target is repaired.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Extent {
    Whole,
    /// The rows that it has, and those that have changed since the backfill began.
    Existing,
    /// The keys that were asked for.
    Asked,
}

/// One table's expected rows, as they were after one batch.
pub struct TableSnapshot {
    pub shape: Shape,
    pub extent: Extent,
    pub sequence: u64,
    /// Takes temporary files.
    pub folder: PathBuf,
    rows: MapView,
    asked: MapView,
}

impl SharedRows {
    /// None if `folder` has none.
    pub fn open(folder: &Path) -> Result<Option<Self>> {
        let Some(store) = Store::open_existing(&folder.join(FOLDER))? else { return Ok(None) };
        store.get("scope")?.map(|scope| Self::load(store, scope)).transpose()
    }

    pub fn create(folder: &Path, scope: Scope) -> Result<Self> {
        let store = Store::open(&folder.join(FOLDER))?;
        store.put("scope", &scope)?;
        Self::load(store, scope)
    }

    fn load(store: Store, scope: Scope) -> Result<Self> {
        let tables: Vec<ExpectedTable> = store.get("tables")?.unwrap_or_default();
        let (progress, mut compactor): (Progress, _) =
            (store.get("progress")?.unwrap_or_default(), Compactor::default());
        tables.iter().for_each(|table| compactor.set_shape(&table.shape));
        let rows = ExpectedRows {
            store: store.clone(),
            tables: tables.into_iter().map(|table| (table.shape.name.clone(), table)).collect(),
            others: &scope.others | &progress.disturbed,
            progress,
            compactor,
        };
        Ok(Self { store, scope: Arc::new(scope), rows: Arc::new(Mutex::new(rows)) })
    }

    pub fn lock(&self) -> MutexGuard<'_, ExpectedRows> {
        self.rows.lock()
    }

    /// Keeps the tables that one of these routes stores. Its writes become durable with the
    /// checkpoint, which must sync `store`.
    pub fn sink(&self, routes: &[Route]) -> Box<dyn Sink> {
        let storing = routes.iter().filter(|route| route.has_targets());
        let stored = storing.map(|route| route.tables.clone()).collect();
        Box::new(ExpectedRowsSink { expected: self.clone(), stored })
    }
}

struct ExpectedRowsSink {
    expected: SharedRows,
    stored: Vec<TableSelector>,
}

#[async_trait(?Send)]
impl Sink for ExpectedRowsSink {
    async fn write(&mut self, delivery: &Delivery) -> Result<u64> {
        let mut rows = self.expected.lock();
        if delivery.batch_end().sequence > rows.sequence() {
            let is_stored = |schema: &str, table: &str| {
                self.stored.iter().any(|selector| selector.takes(schema, table))
            };
            rows.apply(delivery.batch, &self.expected.scope, is_stored)?;
        }
        Ok(0)
    }
}

impl ExpectedRows {
    /// Of the latest batch.
    pub fn sequence(&self) -> u64 {
        self.progress.batch_end.as_ref().map_or(0, |batch_end| batch_end.sequence)
    }

    /// None if the table has been renamed.
    pub fn snapshot(&self, name: &TableName) -> Result<Option<TableSnapshot>> {
        let Some(table) = self.tables.get(name) else { return Ok(None) };
        Ok(Some(TableSnapshot {
            shape: table.shape.clone(),
            extent: table.extent,
            sequence: self.sequence(),
            folder: self.store.folder().into(),
            rows: self.store.map(&table.rows)?,
            asked: self.store.map(ASKED)?,
        }))
    }

    pub fn snapshots(&self) -> Result<Vec<TableSnapshot>> {
        self.tables.keys().filter_map(|name| self.snapshot(name).transpose()).collect()
    }

    pub fn request_key(&mut self, event: &str) -> Result<()> {
        self.progress.serial += 1;
        self.store.write_unsynced(|transaction| {
            transaction.update_map(ASKED, |asked| {
                asked.set(&self.progress.serial.to_be_bytes(), Some(event.as_bytes()))
            })
        })
    }

    /// Makes changes to `tables`, and all else so far, durable.
    pub fn save(&self) -> Result<()> {
        self.store.write_unsynced(|transaction| self.put_records(transaction, true))?;
        self.store.sync()
    }

    fn put_records(&self, transaction: &Transaction, with_tables: bool) -> Result<()> {
        if with_tables {
            Store::put_in(transaction, "tables", &self.tables.values().collect::<Vec<_>>())?;
        }
        Store::put_in(transaction, "progress", &self.progress)
    }

    fn apply(
        &mut self,
        batch: &Batch,
        scope: &Scope,
        is_stored: impl Fn(&str, &str) -> bool,
    ) -> Result<()> {
        self.store.clone().write_unsynced(|transaction| {
            let shapes = batch.events.shapes();
            for shape in
                shapes.iter().filter(|shape| is_stored(&shape.name.schema, &shape.name.table))
            {
                self.reshape(transaction, shape, scope)?;
            }
            let (mut is_kept, mut pieces) = (TableMap::default(), batch.events.pieces().peekable());
            while pieces.peek().is_some() {
                let chunk = pieces.by_ref().take(PIECES_PER_WRITE).collect::<Result<Vec<_>>>()?;
                let mut lines = Vec::new();
                for line in chunk.iter().flat_map(|piece| compact::lines(piece)) {
                    let Head { op, schema, table, .. } = Head::parse(line)?;
                    let name = || TableName::new(&schema, &table);
                    if op == Op::Shape {
                        continue;
                    } else if *is_kept
                        .get_or_insert(&schema, &table, || self.tables.contains_key(&name()))
                    {
                        lines.push(line);
                    } else if is_from_snapshot(line)? && self.others.contains(&name()) {
                        self.progress.disturbed.insert(name());
                    }
                }
                self.apply_changes(transaction, &lines, scope)?;
            }
            self.progress.batch_end = Some(batch.batch_end.clone());
            self.put_records(transaction, !shapes.is_empty())
        })
    }

    fn apply_changes(
        &mut self,
        transaction: &Transaction,
        lines: &[&str],
        scope: &Scope,
    ) -> Result<()> {
        let (events, serial) =
            (lines.iter().map(|line| Event::parse_checked(line)), &mut self.progress.serial);
        for (name, steps) in self.compactor.compact(events)?.tables {
            let table = self.tables.get(&name).context("a row came before its shape")?;
            transaction.update_map(&table.rows, |rows| {
                let mut writer = RowWriter { shape: &table.shape, rows, serial };
                steps.into_iter().try_for_each(|step| writer.apply(step))
            })?;
        }
        if scope.limited.is_empty() {
            return Ok(());
        }
        transaction.update_map(ASKED, |asked| {
            for line in lines {
                if !is_from_snapshot(line)? {
                    *serial += 1;
                    asked.set(&serial.to_be_bytes(), Some(line.as_bytes()))?;
                }
            }
            Ok(())
        })
    }

    fn reshape(&mut self, transaction: &Transaction, new: &Shape, scope: &Scope) -> Result<()> {
        let (name, shape) = (&new.name, TableShapes::without_ddl_marks(new));
        let old_name = new.renamed_from.as_ref().map(|old| TableName::new(&name.schema, old));
        if old_name.as_ref().is_some_and(|old| self.others.contains(old)) {
            self.others.insert(name.clone());
            self.progress.disturbed.insert(name.clone());
        }
        if self.others.contains(name) {
            return Ok(());
        }
        self.compactor.set_shape(new);
        let old =
            old_name.and_then(|old| self.tables.remove(&old)).or_else(|| self.tables.remove(name));
        let extent = if scope.limited.contains(name) { Extent::Existing } else { Extent::Whole };
        let mut table = ExpectedTable { shape, extent, rows: uuid::Uuid::new_v4().to_string() };
        match old {
            Some(old) if old.shape == *new => table = old,
            Some(old) => {
                table.extent = old.extent;
                let (old_rows, serial) = (transaction.map(&old.rows)?, &mut self.progress.serial);
                transaction.update_map(&table.rows, |rows| {
                    let mut writer = RowWriter { shape: &table.shape, rows, serial };
                    old_rows.for_each(|_, row| {
                        writer.put(&migrated(&Row::parse(str::from_utf8(row)?)?, new)?)
                    })
                })?;
                transaction.delete_map(&old.rows)?;
            }
            None => {}
        }
        self.tables.insert(name.clone(), table);
        Ok(())
    }
}

impl TableSnapshot {
    pub fn count(&self) -> Result<u64> {
        self.rows.count()
    }

    pub fn estimate_rows(&self) -> u64 {
        self.rows.estimate()
    }

    /// Gives each row with its name in the store.
    pub fn each(&self, mut visit: impl FnMut(&str, &str) -> Result<()>) -> Result<()> {
        self.rows.for_each(|name, row| visit(str::from_utf8(name)?, str::from_utf8(row)?))
    }

    pub fn row(&self, name: &str) -> Result<String> {
        Ok(str::from_utf8(&self.rows.get(name.as_bytes())?.context("the row is gone")?)?.into())
    }

    /// How many rows of a keyless table are equal to this one.
    pub fn count_equal(&self, row: &Row) -> Result<u64> {
        let (prefix, mut count) = (rows::name_of(&self.shape, row)?, 0);
        self.rows.scan(prefix.as_bytes(), |name, _| {
            let is_equal = name.starts_with(prefix.as_bytes());
            count += u64::from(is_equal);
            Ok(if is_equal { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
        })?;
        Ok(count)
    }

    /// Gives this table's events among those that were asked for.
    pub fn each_asked(&self, mut visit: impl FnMut(&Event) -> Result<()>) -> Result<()> {
        self.asked.for_each(|_, line| {
            let event = Event::parse(str::from_utf8(line)?)?;
            if event.table_name() == self.shape.name { visit(&event) } else { Ok(()) }
        })
    }
}

/// Whether a source's copy of a table has caused the event.
fn is_from_snapshot(line: &str) -> Result<bool> {
    let is_marked =
        |source: Row| source.exact("snapshot").is_some_and(|value| value.text() == "true");
    Ok(line.contains(r#""snapshot":"true""#) && is_marked(Event::parse(line)?.source()?))
}

fn migrated<'r>(old: &'r Row, shape: &Shape) -> Result<Row<'r>> {
    let mut row = Row::new();
    for column in &shape.columns {
        ensure!(
            !column.backfilled && (!column.stale || old.exact(&column.name).is_none()),
            "DDL has changed {} of {} while it was being read; run again",
            column.name,
            shape.name
        );
        let value = column
            .renamed_from
            .as_ref()
            .and_then(|name| old.exact(name))
            .or(old.exact(&column.name));
        row.set_exact(&column.name, value.map(Value::borrowed));
    }
    Ok(row)
}

/// The event that makes a target have a row, or lack it.
pub fn event(op: Op, table: &TableName, row: &str) -> String {
    let (schema, table) = (Value::from(&*table.schema), Value::from(&*table.table));
    let image = if op == Op::Delete { "before" } else { "after" };
    format!(
        r#"{{"op":"{}","schema":{},"table":{},"{image}":{row}}}"#,
        op.letter(),
        schema.json(),
        table.json()
    )
}

/// The event that empties a target before it gets all its rows again.
pub fn truncate_event(table: &TableName) -> String {
    let (schema, table) = (Value::from(&*table.schema), Value::from(&*table.table));
    let (schema, table) = (schema.json(), table.json());
    format!(r#"{{"op":"t","schema":{schema},"table":{table},"source":{{"snapshot":"true"}}}}"#)
}
