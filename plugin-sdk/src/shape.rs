//! Describes a table's name, columns and key, and lets a plugin edit them.

use std::borrow::Cow;
use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::{Column, Row, TableName, names};

/// Past any database's limit. Finding each column among the others takes the square of their number.
const MAX_COLUMNS: usize = 10_000;

/// The error of asking a [`Shape`] for a column that it does not have.
#[derive(Debug)]
pub struct NoSuchColumn(String);

impl std::fmt::Display for NoSuchColumn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for NoSuchColumn {}

/// A table's name, key and columns. Sinks create tables and mappings from it.
///
/// ```
/// # use plugin_sdk::{Column, Type, testing::table};
/// let mut shape = table("ORDERS", &["ID"], &[("ID", Type::Integer), ("CARD", Type::Text)]);
/// shape.drop_column("card")?;
/// shape.rename_column("id", "order_id")?;
/// let mut total = Column::new("total", Type::Decimal);
/// (total.precision, total.scale) = (Some(12), Some(2));
/// shape.set_column(total)?;
/// assert!(shape.column_names().eq(["order_id", "total"]) && shape.key == ["order_id"]);
/// # Ok::<(), plugin_sdk::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Shape {
    /// The table's schema and name.
    pub name: TableName,
    /// The names of the key's columns; none for a keyless table.
    pub key: Vec<String>,
    /// The columns, in order.
    pub columns: Vec<Column>,
    /// The name that the table had before the source's latest DDL.
    pub renamed_from: Option<String>,
    /// The table's earlier name, if the source copies it again and leaves the old name's targets as they are.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub moved_from: Option<TableName>,
    /// Rows that had different keys when they came into this plugin can now have the same, for a
    /// while within a transaction. The host then puts their changes in a safe order. It is set for
    /// you where the key's columns change; set it where you merge tables or rewrite key values.
    #[serde(skip)]
    pub rekeyed: bool,
    /// Set it where a new key differs between any two rows whose old keys did, and only there.
    #[serde(skip)]
    pub keys_stay_apart: bool,
}

impl Shape {
    /// A table with these columns.
    pub fn new(name: TableName, key: Vec<String>, columns: Vec<Column>) -> Self {
        Self {
            name,
            key,
            columns,
            renamed_from: None,
            moved_from: None,
            rekeyed: false,
            keys_stay_apart: false,
        }
    }

    /// The column that a user means by `name`, or an error that lists the near misses.
    pub fn column(&self, name: &str) -> Result<&Column> {
        self.find(name)?.ok_or_else(|| {
            let hint = names::suggest(name, self.column_names());
            NoSuchColumn(format!("{} has no column `{name}`{hint}", self.name)).into()
        })
    }

    /// As [`column`](Self::column), for a key or a condition, which needs the column's old value too.
    pub fn stable_column(&self, name: &str) -> Result<&Column> {
        let column = self.column(name)?;
        ensure!(
            !column.volatile,
            "{} of {} is made from event metadata, so its old value is never known; it cannot be \
             part of a key or a condition",
            column.name,
            self.name
        );
        Ok(column)
    }

    /// The column that a user means by `name`, if there is one.
    pub fn find(&self, name: &str) -> Result<Option<&Column>> {
        let index = names::find(name, self.column_names()).with_context(|| self.name.clone())?;
        Ok(index.map(|index| &self.columns[index]))
    }

    /// The column with exactly this name.
    pub fn exact(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    /// The columns' names, in order.
    pub fn column_names(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
        self.columns.iter().map(|column| column.name.as_str())
    }

    /// Adds a column. If there is one of that name, it takes the new type and keeps its spelling.
    pub fn set_column(&mut self, column: Column) -> Result<()> {
        match names::find(&column.name, self.column_names())? {
            Some(index) => {
                let old = &mut self.columns[index];
                let (name, input_name) = (old.name.clone(), old.input_name.take());
                *old = Column { name, input_name, ..column };
            }
            None => self.columns.push(column),
        }
        Ok(())
    }

    /// Drops a column that is not part of the key.
    pub fn drop_column(&mut self, name: &str) -> Result<()> {
        let name = self.column(name)?.name.clone();
        ensure!(
            !self.key.contains(&name),
            "{name} is part of the key of {} and cannot be dropped; give the table another key \
             first, with extract-id",
            self.name
        );
        self.columns.retain(|column| column.name != name);
        Ok(())
    }

    /// Renames a column, in the key too.
    pub fn rename_column(&mut self, name: &str, to: &str) -> Result<()> {
        let name = self.column(name)?.name.clone();
        self.rename_columns(|old| if old == name { to } else { old }.to_owned());
        Ok(())
    }

    /// Renames all columns at once, in the key too.
    pub fn rename_columns(&mut self, rename: impl Fn(&str) -> String) {
        for column in &mut self.columns {
            let new = rename(&column.name);
            let old = std::mem::replace(&mut column.name, new);
            column.input_name.get_or_insert(old);
            let earlier = column.renamed_from.as_deref().map(&rename);
            column.renamed_from = earlier.filter(|earlier| *earlier != column.name);
            column.moved_from = column.moved_from.as_deref().map(&rename);
        }
        for name in &mut self.key {
            *name = rename(name);
        }
    }

    /// Clears what the shape says about the latest DDL, which must be acted on only once.
    pub fn clear_ddl_marks(&mut self) {
        (self.renamed_from, self.moved_from) = (None, None);
        for column in &mut self.columns {
            (column.renamed_from, column.backfilled, column.stale) = (None, false, false);
            (column.moved_from, column.retyped) = (None, false);
        }
    }

    /// The first declared column that `row` does not carry.
    pub fn first_absent(&self, row: &Row) -> Option<&Column> {
        if row.has_names(self.column_names()) {
            return None;
        }
        self.columns.iter().find(|column| !column.inferred && row.exact(&column.name).is_none())
    }

    /// Text that is the same for two rows only if their keys are.
    pub fn key_of(&self, row: &Row) -> Result<String> {
        let mut key = String::new();
        for name in &self.key {
            let value = row.require(name)?;
            ensure!(!value.is_null(), "the key column {name} is null");
            let part = value.canonical();
            key.extend([itoa::Buffer::new().format(part.len()), ":", &part]);
        }
        Ok(key)
    }

    /// Whether the key includes all of the key that the table came into this plugin with.
    pub(crate) fn keeps_key(&self, input: &[Cow<str>]) -> bool {
        let key_columns = || self.key.iter().filter_map(|name| self.exact(name));
        !input.is_empty()
            && input.iter().all(|old| key_columns().any(|column| column.input_name() == old))
    }

    /// Refuses to give the table so many columns, if they are too many.
    #[doc(hidden)]
    pub fn check_width(&self, columns: usize) -> Result<()> {
        ensure!(
            columns <= MAX_COLUMNS,
            "{} would have {columns} columns, and a table can have {MAX_COLUMNS}; keep values that \
             vary in one JSON column",
            self.name
        );
        Ok(())
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.check_width(self.columns.len())?;
        let mut seen = BTreeSet::new();
        for name in self.column_names() {
            ensure!(!name.is_empty(), "{} would have a column with no name", self.name);
            ensure!(seen.insert(name), "{} would have two columns named {name}", self.name);
        }
        for name in &self.key {
            ensure!(
                seen.remove(&**name),
                "the key of {} must name each of its columns once, and {name} is none or is repeated",
                self.name
            );
            self.stable_column(name)?;
        }
        Ok(())
    }
}
