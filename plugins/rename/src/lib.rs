//! Renames and drops columns, renames tables, and merges shards into one table.

mod merge;

use std::collections::{BTreeMap, BTreeSet};

use plugin_sdk::{
    Context, Event, Result, Row, RowContext, RowTransform, Setup, Shape, TableMap, TableName,
    ensure,
};
use serde::Deserialize;

use crate::merge::Merger;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    #[serde(default)]
    columns: BTreeMap<String, String>,
    #[serde(default)]
    drop: Vec<String>,
    keep: Option<Vec<String>>,
    case: Option<Case>,
    table: Option<String>,
    schema: Option<String>,
    origin: Option<String>,
    #[serde(default)]
    keys_disjoint: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Case {
    Lower,
    Upper,
}

/// Each changed column's new name, or `None` where it is dropped.
type Changes = BTreeMap<String, Option<String>>;

struct Rename {
    config: Config,
    /// In the order of each table's columns.
    changes: TableMap<Vec<(String, Option<&'static str>)>>,
    /// The new names are never freed, so that rows can borrow them.
    names: BTreeSet<&'static str>,
    merger: Merger,
}

impl RowTransform for Rename {
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self> {
        for name in config.columns.keys().chain(&config.drop).chain(config.keep.iter().flatten()) {
            setup.require_column(name)?;
        }
        for template in config.table.iter().chain(&config.schema) {
            TableName::check_template(template)?;
        }
        let merger = Merger::new(&config, setup.tables())?;
        let mut rename =
            Self { config, changes: TableMap::default(), names: BTreeSet::new(), merger };
        // Unite the shards now, so that the first shape to go out is already whole.
        for shape in setup.tables() {
            rename.shape(&mut shape.clone())?;
        }
        Ok(rename)
    }

    fn shape(&mut self, shape: &mut Shape) -> Result<()> {
        let input = shape.name.clone();
        let changes = self.config.changes(shape)?;
        self.config.follow_renames(shape, &changes)?;
        let in_order = shape.column_names().filter_map(|name| changes.get_key_value(name));
        let in_order =
            in_order.map(|(old, new)| (old.clone(), new.as_deref().map(|new| self.keep(new))));
        let in_order = in_order.collect();
        for (name, _) in changes.iter().filter(|(_, new)| new.is_none()) {
            shape.drop_column(name)?;
        }
        shape.rename_columns(|name| match changes.get(name) {
            Some(Some(new)) => new.clone(),
            _ => self.config.recase(name),
        });
        if let Some(template) = &self.config.table {
            let old_name = |old: String| TableName::new(&input.schema, &old).fill(template);
            shape.name.table = input.fill(template);
            shape.renamed_from = shape.renamed_from.take().map(old_name);
        }
        if let Some(template) = &self.config.schema {
            shape.name.schema = input.fill(template);
        }
        self.changes.insert(&input, in_order);
        self.merger.shape(&input, shape)
    }

    fn row<'a>(&mut self, mut row: Row<'a>, context: &RowContext) -> Result<Option<Row<'a>>> {
        let input = &context.table().name;
        let changes = self.changes.get(&input.schema, &input.table).context("unknown table")?;
        if !changes.is_empty() {
            row.rename_each(changes);
        }
        self.merger.row(input, &mut row);
        Ok(Some(row))
    }

    fn truncate(&mut self, event: &mut Event, input: &Shape) -> Result<()> {
        self.merger.truncate(&input.name, event)
    }
}

impl Rename {
    fn keep(&mut self, name: &str) -> &'static str {
        let kept = self.names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
        self.names.insert(kept);
        kept
    }
}

impl Config {
    fn changes(&self, shape: &Shape) -> Result<Changes> {
        let spelt = |name: &str| Ok(shape.find(name)?.map(|column| column.name.clone()));
        let all = |names: &[String]| -> Result<Vec<String>> {
            names.iter().filter_map(|name| spelt(name).transpose()).collect()
        };
        let (dropped, kept) = (all(&self.drop)?, self.keep.as_deref().map(all).transpose()?);
        let mut changes = Changes::new();
        for (name, new) in &self.columns {
            let Some(name) = spelt(name)? else { continue };
            let once = !dropped.contains(&name) && !changes.contains_key(&name);
            ensure!(once, "column {name} is named twice in `columns` and `drop`");
            changes.insert(name, Some(new.clone()));
        }
        for name in shape.columns.iter().map(|column| &column.name) {
            let keep =
                !dropped.contains(name) && kept.as_ref().is_none_or(|kept| kept.contains(name));
            let new = keep.then(|| self.recase(name));
            if new.as_ref() != Some(name) {
                changes.entry(name.clone()).or_insert(new);
            }
        }
        Ok(changes)
    }

    /// Refuses a column that the source has renamed out of the config's reach.
    fn follow_renames(&self, shape: &mut Shape, changes: &Changes) -> Result<()> {
        let mut earlier = shape.clone();
        for column in &mut earlier.columns {
            column.name = column.renamed_from.take().unwrap_or_else(|| column.name.clone());
        }
        let earlier_changes = self.changes(&earlier)?;
        for column in &mut shape.columns {
            let Some(old) = &column.renamed_from else { continue };
            let chosen = |changes: &Changes, name: &str| {
                changes.get(name).filter(|new| **new != Some(self.recase(name))).cloned()
            };
            let fate = chosen(&earlier_changes, old);
            ensure!(
                fate == chosen(changes, &column.name),
                "the source renamed {old} of {} to {}, which the config treats differently. Give \
                 both names the same entries, and run again",
                shape.name,
                column.name
            );
            if fate.is_some() {
                column.renamed_from = None;
            }
        }
        Ok(())
    }

    fn recase(&self, name: &str) -> String {
        match self.case {
            Some(Case::Lower) => name.to_lowercase(),
            Some(Case::Upper) => name.to_uppercase(),
            None => name.to_owned(),
        }
    }
}

plugin_sdk::export_rows!(Rename);
plugin_sdk::quick_allocator!();

#[cfg(test)]
mod tests;
