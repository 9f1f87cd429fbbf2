//! The rows that the targets should have, on disk.
//!
//! A table that was read in full has all its rows. Any other has only the last change to each key,
//! with a delete as its old row behind a `-`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use plugin_sdk::{Event, Op, Row, Shape, TableName};
use redb::{ReadableTable, TableDefinition, WriteTransaction};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::checkpoint::Store;
use crate::event::Shapes;
use crate::sink::fold::{Action, Folder, Step, describe};

type Rows<'t> = redb::Table<'t, &'static str, &'static str>;

pub struct Mirror {
    store: Store,
    pub tables: BTreeMap<TableName, Table>,
    /// None where every table is read in full.
    scope: Option<Outputs>,
    folder: Folder,
    /// Tells equal rows of a keyless table apart.
    serial: u64,
}

#[derive(Clone)]
pub struct Outputs {
    pub whole: BTreeSet<TableName>,
    pub others: BTreeSet<TableName>,
}

/// Part of the stored form.
#[derive(Clone, Serialize, Deserialize)]
pub struct Table {
    pub shape: Shape,
    pub is_whole: bool,
    /// Names its rows in the store.
    rows: String,
}

/// A table has had a change that only reading it in full can follow.
#[derive(Debug)]
pub struct Needs(pub TableName);

impl fmt::Display for Needs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} has changed so that it must be read in full too", self.0)
    }
}

impl std::error::Error for Needs {}

impl Mirror {
    pub fn open(folder: &Path, scope: Option<Outputs>) -> Result<Self> {
        let store = Store::open(folder)?;
        let tables: Vec<Table> = store.get("tables")?.unwrap_or_default();
        let tables = tables.into_iter().map(|own| (own.shape.name.clone(), own)).collect();
        Ok(Self { store, tables, scope, folder: Folder::default(), serial: 0 })
    }

    /// Makes all so far durable.
    pub fn seal(&self) -> Result<()> {
        self.store.put("tables", &self.tables.values().collect::<Vec<_>>())
    }

    pub fn folder(&self) -> &Path {
        self.store.folder()
    }

    /// Gives each row with its name here, and whether it is deleted.
    pub fn each(
        &self,
        table: &Table,
        mut take: impl FnMut(&str, &str, bool) -> Result<()>,
    ) -> Result<()> {
        let Some(rows) = self.store.table(table.definition())? else { return Ok(()) };
        rows.iter()?.try_for_each(|entry| {
            let (name, row) = entry?;
            take(name.value(), row.value().trim_start_matches('-'), row.value().starts_with('-'))
        })
    }

    pub fn row(&self, table: &Table, name: &str) -> Result<String> {
        let rows = self.store.table(table.definition())?.context("the table is gone")?;
        Ok(rows.get(name)?.context("the row is gone")?.value().into())
    }

    /// Takes a batch's shapes, and then its changes.
    pub fn take(&mut self, shapes: &[Shape], lines: &[&str]) -> Result<()> {
        self.store.clone().write_lazily(|transaction| {
            shapes.iter().try_for_each(|shape| self.reshape(transaction, shape))?;
            let folded = self.folder.fold(lines.iter().map(|line| Event::parse(line)))?;
            for (name, steps) in folded.tables {
                let table = self.tables.get(&name).context("a row came before its shape")?;
                let mut writer = Writer {
                    table,
                    rows: transaction.open_table(table.definition())?,
                    serial: &mut self.serial,
                };
                steps.into_iter().try_for_each(|step| writer.take(step))?;
            }
            Ok(())
        })
    }

    fn reshape(&mut self, transaction: &WriteTransaction, new: &Shape) -> Result<()> {
        let name = &new.name;
        let is_whole = self.scope.as_ref().is_none_or(|scope| scope.whole.contains(name));
        let plain = Shapes::from_iter([new]).get(name).cloned().context("a shape is lost")?;
        let old_name = new.renamed_from.as_ref().map(|old| TableName::new(&name.schema, old));
        let old =
            old_name.and_then(|old| self.tables.remove(&old)).or_else(|| self.tables.remove(name));
        let is_unchanged = plain == *new && old.as_ref().is_none_or(|old| old.shape == plain);
        let is_known = self.scope.as_ref().is_some_and(|scope| scope.others.contains(name));
        ensure!(is_whole || (is_known && is_unchanged), Needs(name.clone()));

        self.folder.note(new);
        let mut table = Table { shape: plain, is_whole, rows: uuid::Uuid::new_v4().to_string() };
        match old {
            Some(old) if is_unchanged => table.rows = old.rows,
            Some(old) => {
                let rows = transaction.open_table(old.definition())?;
                let mut writer = Writer {
                    table: &table,
                    rows: transaction.open_table(table.definition())?,
                    serial: &mut self.serial,
                };
                for entry in rows.iter()? {
                    writer.put(&migrated(&Row::parse(entry?.1.value())?, new)?)?;
                }
                transaction.delete_table(rows)?;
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
            !column.backfilled && !column.stale,
            "DDL has changed {} of {} while it was being read; run again",
            column.name,
            shape.name
        );
        let value = column
            .renamed_from
            .as_ref()
            .and_then(|name| old.exact(name))
            .or(old.exact(&column.name));
        row.set_exact(&column.name, value.map(plugin_sdk::Value::borrowed));
    }
    Ok(row)
}

impl Table {
    fn definition(&self) -> TableDefinition<'_, &'static str, &'static str> {
        TableDefinition::new(&self.rows)
    }
}

struct Writer<'w> {
    table: &'w Table,
    rows: Rows<'w>,
    serial: &'w mut u64,
}

impl Writer<'_> {
    fn take(&mut self, step: Step) -> Result<()> {
        let Table { shape, is_whole, .. } = self.table;
        let is_plain = |action: &Action| !matches!(action, Action::Patch(_));
        let is_plain = matches!(&step, Step::Keyed(actions) if actions.values().all(is_plain));
        ensure!(*is_whole || is_plain, Needs(shape.name.clone()));
        match step {
            Step::Keyed(actions) => {
                actions.into_iter().try_for_each(|(key, action)| match action {
                    Action::Put(row) => self.put(&row),
                    Action::Patch(row) => self.change(&row, row.clone()),
                    Action::Delete(_) if *is_whole => Ok(self.rows.remove(&*key).map(drop)?),
                    Action::Delete(row) => {
                        Ok(self.rows.insert(&*key, &*format!("-{}", row.to_json())).map(drop)?)
                    }
                })
            }
            Step::Move { before, after } | Step::Replace { before, after: Some(after) } => {
                self.change(&before, after)
            }
            Step::Replace { before, after: None } => self.remove(&before).map(drop),
            Step::Append(rows) => rows.iter().try_for_each(|row| self.put(row)),
            Step::Truncate(scope) => Ok(self
                .rows
                .retain(|_, row| !Row::parse(row).is_ok_and(|row| has_all(&row, &scope, shape)))?),
        }
    }

    fn put(&mut self, row: &Row) -> Result<()> {
        let mut name = self.name_of(row)?;
        if self.table.shape.key.is_empty() {
            *self.serial += 1;
            write!(name, "{}", self.serial)?;
        }
        Ok(self.rows.insert(&*name, &*row.to_json()).map(drop)?)
    }

    /// A column that `after` does not carry keeps its value.
    fn change(&mut self, before: &Row, after: Row) -> Result<()> {
        let (shape, mut after) = (&self.table.shape, after.into_owned());
        let old = match self.remove(before)? {
            // The snapshot may have had it under its new key already.
            None if !shape.key.is_empty() => self.remove(&after)?,
            old => old,
        };
        if let Some(old) = old {
            let mut old = Row::parse(&old)?.into_owned();
            old.retain(|name| shape.exact(name).is_some_and(|column| !column.inferred));
            after.fill_from(&old);
        } else if let Some(absent) = shape.first_absent(&after) {
            anyhow::bail!(
                "the source has not given {} of {}",
                absent.name,
                describe(shape, &after)
            );
        }
        self.put(&after)
    }

    fn remove(&mut self, row: &Row) -> Result<Option<String>> {
        let (shape, mut name) = (&self.table.shape, self.name_of(row)?);
        if shape.key.is_empty() {
            // One that lacks a column has another name, and must be sought among all.
            let prefix = if shape.first_absent(row).is_some() { "" } else { &name };
            let is_it = |json: &str| Row::parse(json).is_ok_and(|own| has_all(&own, row, shape));
            let mut found = None;
            for entry in self.rows.range(prefix..)? {
                let (own, json) = entry?;
                if !own.value().starts_with(prefix) || is_it(json.value()) {
                    found = own.value().starts_with(prefix).then(|| own.value().to_owned());
                    break;
                }
            }
            let Some(found) = found else { return Ok(None) };
            name = found;
        }
        Ok(self.rows.remove(&*name)?.map(|json| json.value().into()))
    }

    /// For a keyless table, what the names of all equal rows begin with.
    fn name_of(&self, row: &Row) -> Result<String> {
        let shape = &self.table.shape;
        if !shape.key.is_empty() {
            return shape.key_of(row);
        }
        let telling = shape.columns.iter().filter(|column| !column.volatile);
        let values =
            telling.filter_map(|column| row.exact(&column.name)).filter(|own| !own.is_null());
        let text = values.map(|own| own.canonical()).collect::<Vec<_>>().join("\n");
        Ok(format!("{:032x}", xxh3_128(text.as_bytes())))
    }
}

fn has_all(row: &Row, values: &Row, shape: &Shape) -> bool {
    let mut telling =
        values.iter().filter(|(name, _)| shape.exact(name).is_some_and(|own| !own.volatile));
    telling.all(|(name, value)| {
        let own = row.exact(name).unwrap_or(&plugin_sdk::Value::NULL);
        own.is_null() == value.is_null() && own.canonical() == value.canonical()
    })
}

/// The event that makes a target have a row, or lack it.
pub fn event(op: Op, table: &TableName, row: &str) -> String {
    let (schema, table) =
        (plugin_sdk::Value::from(&*table.schema), plugin_sdk::Value::from(&*table.table));
    let image = if op == Op::Delete { "before" } else { "after" };
    format!(
        r#"{{"op":"{}","schema":{},"table":{},"{image}":{row}}}"#,
        op.letter(),
        schema.json(),
        table.json()
    )
}
