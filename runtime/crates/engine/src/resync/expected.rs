//! Keeps on disk the rows that the targets should have, for a verify or a resync.
//!
//! Beside the rows of the tables that were read in full it has a tail: the latest changes as they
//! came, which is all that it has of any other table.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use cdc_core::event::TableShapes;
use cdc_sink_kit::compaction::{Action, Compactor, Step};
use cdc_store::Store;
use plugin_sdk::{Event, Head, Op, Row, Shape, TableName, Value};
use redb::{ReadableTable, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};

use super::TakeOver;
use super::rows::RowWriter;

/// Events, in order.
pub type Events = TableDefinition<'static, u64, &'static str>;
pub const TAIL: Events = TableDefinition::new("tail");
/// Their keys are those to repair, where a table's extent says so.
pub const ASKED: Events = TableDefinition::new("asked");

pub struct ExpectedRows {
    store: Store,
    pub tables: BTreeMap<TableName, ExpectedTable>,
    /// None where every table is read in full.
    scope: Option<Outputs>,
    /// The snapshot is over, so the tail takes every table's changes.
    pub is_complete: bool,
    compactor: Compactor,
    serial: u64,
}

#[derive(Clone)]
pub struct Outputs {
    pub whole: BTreeSet<TableName>,
    pub others: BTreeSet<TableName>,
    /// Those of the others that some sink lets no truncate reach.
    pub guarded: BTreeSet<TableName>,
}

/// Part of the stored form.
#[derive(Clone, Serialize, Deserialize)]
pub struct ExpectedTable {
    pub shape: Shape,
    pub extent: Extent,
    /// Its tail has only whole rows under this shape.
    pub has_plain_tail: bool,
    /// Names its rows in the store.
    rows: String,
}

/// What of a target is repaired.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Extent {
    Whole,
    /// The keys that were asked for, and those of the tail.
    Asked,
    /// It only gets the tail.
    Tail,
}

/// A table has had a change that only reading it in full can follow.
#[derive(Debug, thiserror::Error)]
#[error("{0} has changed so that it must be read in full too")]
pub struct NeedsFullRead(pub TableName);

impl ExpectedRows {
    pub fn open(folder: &Path, scope: Option<Outputs>) -> Result<Self> {
        let store = Store::open(folder)?;
        let tables: Vec<ExpectedTable> = store.get("tables")?.unwrap_or_default();
        let tables = tables.into_iter().map(|table| (table.shape.name.clone(), table)).collect();
        Ok(Self {
            store,
            tables,
            scope,
            is_complete: false,
            compactor: Compactor::default(),
            serial: 0,
        })
    }

    /// What the user allowed the resync that these rows are for.
    pub fn take_over(&self) -> Result<Option<TakeOver>> {
        Ok(self.store.get("take_over")?.flatten())
    }

    /// Makes all so far durable.
    pub fn seal(&self, take_over: Option<&TakeOver>) -> Result<()> {
        self.store.put("take_over", &take_over)?;
        self.store.put("tables", &self.tables.values().collect::<Vec<_>>())
    }

    pub fn folder(&self) -> &Path {
        self.store.folder()
    }

    /// Gives each row with its name in this store.
    pub fn each(
        &self,
        table: &ExpectedTable,
        mut visit: impl FnMut(&str, &str) -> Result<()>,
    ) -> Result<()> {
        let Some(rows) = self.store.table(table.definition())? else { return Ok(()) };
        rows.iter()?
            .try_for_each(|entry| entry.map(|(name, row)| visit(name.value(), row.value()))?)
    }

    pub fn row(&self, table: &ExpectedTable, name: &str) -> Result<String> {
        let rows = self.store.table(table.definition())?.context("the table is gone")?;
        Ok(rows.get(name)?.context("the row is gone")?.value().into())
    }

    /// Gives each event with its table.
    pub fn events(
        &self,
        list: Events,
        mut visit: impl FnMut(&ExpectedTable, &str) -> Result<()>,
    ) -> Result<()> {
        let Some(events) = self.store.table(list)? else { return Ok(()) };
        events.iter()?.try_for_each(|entry| {
            let (_, line) = entry?;
            let Head { schema, table, .. } = Head::parse(line.value())?;
            self.tables
                .get(&TableName::new(&schema, &table))
                .map_or(Ok(()), |table| visit(table, line.value()))
        })
    }

    pub fn request_key(&mut self, event: &str) -> Result<()> {
        self.serial += 1;
        self.store.write_unsynced(|transaction| {
            Ok(transaction.open_table(ASKED)?.insert(self.serial, event).map(drop)?)
        })
    }

    /// For changes that the targets are known to have.
    pub fn drop_tail(&mut self) -> Result<()> {
        self.tables.values_mut().for_each(|table| table.has_plain_tail = true);
        self.store.write_unsynced(|transaction| Ok(transaction.delete_table(TAIL).map(drop)?))
    }

    /// Takes a batch's shapes, and then its changes.
    pub fn apply_batch(&mut self, shapes: &[Shape], lines: &[&str]) -> Result<()> {
        self.store.clone().write_unsynced(|transaction| {
            shapes.iter().try_for_each(|shape| self.reshape(transaction, shape))?;
            for (name, steps) in
                self.compactor.compact(lines.iter().map(|line| Event::parse(line)))?.tables
            {
                self.apply(transaction, &name, steps)?;
            }
            let mut tail = transaction.open_table(TAIL)?;
            for line in lines.iter().filter(|_| self.is_complete || self.scope.is_some()) {
                let Head { schema, table, .. } = Head::parse(line)?;
                let table = self.tables.get(&TableName::new(&schema, &table));
                if self.is_complete || table.is_some_and(|table| table.extent == Extent::Tail) {
                    self.serial += 1;
                    tail.insert(self.serial, line)?;
                }
            }
            Ok(())
        })
    }

    fn apply(
        &mut self,
        transaction: &WriteTransaction,
        name: &TableName,
        steps: Vec<Step>,
    ) -> Result<()> {
        let table = self.tables.get_mut(name).context("a row came before its shape")?;
        let is_whole = |action: &Action| !matches!(action, Action::Patch(_));
        let is_plain = steps.iter().all(|step| match step {
            Step::Keyed(actions) => actions.values().all(is_whole),
            Step::Append(_) | Step::Replace { .. } => table.extent != Extent::Tail,
            Step::ChangeKey { .. } | Step::Truncate(_) => false,
        });
        if table.extent == Extent::Tail {
            let is_guarded = self.scope.as_ref().is_some_and(|scope| scope.guarded.contains(name));
            ensure!(
                !is_guarded || !steps.iter().any(|step| matches!(step, Step::Truncate(_))),
                "{name} was truncated, and on_truncate is \"stop\". To have its targets follow, name it too"
            );
            ensure!(is_plain, NeedsFullRead(name.clone()));
            return Ok(());
        }
        table.has_plain_tail &= is_plain || !self.is_complete;
        let rows = transaction.open_table(table.definition())?;
        let mut writer = RowWriter { shape: &table.shape, rows, serial: &mut self.serial };
        steps.into_iter().try_for_each(|step| writer.apply(step))
    }

    fn reshape(&mut self, transaction: &WriteTransaction, new: &Shape) -> Result<()> {
        let name = &new.name;
        let is_whole = self.scope.as_ref().is_none_or(|scope| scope.whole.contains(name));
        let shape = TableShapes::without_ddl_marks(new);
        let old_name = new.renamed_from.as_ref().map(|old| TableName::new(&name.schema, old));
        let old =
            old_name.and_then(|old| self.tables.remove(&old)).or_else(|| self.tables.remove(name));
        let is_unchanged = shape == *new && old.as_ref().is_none_or(|old| old.shape == shape);
        let is_known = self.scope.as_ref().is_some_and(|scope| scope.others.contains(name));
        ensure!(is_whole || (is_known && is_unchanged), NeedsFullRead(name.clone()));

        self.compactor.set_shape(new);
        let (extent, rows) =
            (if is_whole { Extent::Whole } else { Extent::Tail }, uuid::Uuid::new_v4().to_string());
        let mut table = ExpectedTable { shape, extent, has_plain_tail: !self.is_complete, rows };
        match old {
            Some(old) if is_unchanged => table = old,
            Some(old) => {
                let (old, rows) = (
                    transaction.open_table(old.definition())?,
                    transaction.open_table(table.definition())?,
                );
                let mut writer = RowWriter { shape: &table.shape, rows, serial: &mut self.serial };
                for entry in old.iter()? {
                    writer.put(&migrated(&Row::parse(entry?.1.value())?, new)?)?;
                }
                transaction.delete_table(old)?;
            }
            None => {}
        }
        self.tables.insert(name.clone(), table);
        Ok(())
    }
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

impl ExpectedTable {
    fn definition(&self) -> TableDefinition<'_, &'static str, &'static str> {
        TableDefinition::new(&self.rows)
    }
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
