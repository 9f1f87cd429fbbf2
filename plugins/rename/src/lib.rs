//! Renames and drops columns, renames tables, and merges shards into one table.

mod merge;
mod union;

use std::collections::{BTreeMap, BTreeSet};

use plugin_sdk::{
    Context, Event, Op, Output, Result, Row, RowContext, RowTransform, Rows, Setup, Shape, State,
    TableMap, TableName, Traits, Transform, ensure,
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
type ColumnChanges = BTreeMap<String, Option<String>>;

struct Rename {
    rows: Rows<RowRenamer>,
    merges: bool,
    /// Consecutive shapes of shards. They are sent on together, so that each merged shape that goes
    /// out is already the final one.
    pending: Vec<Shape>,
    /// Each shard's latest shape.
    shards: BTreeMap<TableName, Shape>,
}

struct RowRenamer {
    config: Config,
    /// Each table's column changes, in the order of its columns.
    changes: TableMap<Vec<(String, Option<&'static str>)>>,
    /// The new names are never freed, so that rows can borrow them.
    names: BTreeSet<&'static str>,
    merger: Merger,
}

impl Transform for Rename {
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self> {
        let merges = config.origin.is_some() || config.keys_disjoint;
        Ok(Self {
            rows: Rows::new(config, setup)?,
            merges,
            pending: Vec::new(),
            shards: BTreeMap::new(),
        })
    }

    fn traits(&self) -> Traits {
        self.rows.traits()
    }

    fn event(&mut self, event: Event, out: &mut Output, state: &mut State) -> Result<()> {
        if event.op != Op::Shape || !self.merges {
            self.flush_shapes(out, state)?;
            return self.rows.event(event, out, state);
        }
        let shape = event.shape()?;
        if self.pending.iter().any(|pending| pending.name == shape.name) {
            self.flush_shapes(out, state)?;
        }
        self.pending.push(shape);
        Ok(())
    }

    fn end_of_call(&mut self, out: &mut Output, state: &mut State) -> Result<()> {
        self.flush_shapes(out, state)
    }
}

impl Rename {
    fn flush_shapes(&mut self, out: &mut Output, state: &mut State) -> Result<()> {
        if self.pending.is_empty() {
            return Ok(());
        }
        let mut pending = std::mem::take(&mut self.pending);
        pending
            .iter()
            .try_for_each(|shape| self.rows.get_mut().register_shape(before_renames(shape)))?;
        // Shapes that rename a column go first, because the others would still have the old name.
        pending
            .sort_by_key(|shape| shape.columns.iter().all(|column| column.renamed_from.is_none()));
        for mut shape in pending {
            self.rows.event(Event::of_shape(&shape)?, out, state)?;
            shape.clear_ddl_marks();
            self.shards.insert(shape.name.clone(), shape);
        }
        for name in self.rows.get_mut().merger.inputs_with_outdated_keys() {
            let shape = self.shards.get(&name).context("unknown table")?;
            self.rows.event(Event::of_shape(shape)?, out, state)?;
        }
        self.rows.get_mut().merger.save(out)
    }
}

/// The shape with the column names that it had before its latest DDL.
fn before_renames(shape: &Shape) -> Shape {
    let mut earlier = shape.clone();
    earlier.clear_ddl_marks();
    earlier.rename_columns(|name| {
        shape
            .exact(name)
            .and_then(|column| column.renamed_from.as_deref())
            .unwrap_or(name)
            .to_owned()
    });
    earlier
}

impl RowTransform for RowRenamer {
    type Config = Config;

    fn new(config: Config, setup: &Setup) -> Result<Self> {
        for name in config.columns.keys().chain(config.keep.iter().flatten()) {
            setup.require_column(name)?;
        }
        config.drop.iter().try_for_each(|name| setup.declare_dropped(name))?;
        if let Some(kept) = &config.keep {
            setup.declare_kept(kept.iter().chain(config.columns.keys()).cloned());
        }
        for template in config.table.iter().chain(&config.schema) {
            TableName::check_template(template)?;
        }
        let merger = Merger::new(&config, setup)?;
        let mut rename =
            Self { config, changes: TableMap::default(), names: BTreeSet::new(), merger };
        // Merge the shards' shapes now, so that the first one to go out is already complete.
        for shape in setup.tables() {
            rename.register_shape(shape.clone())?;
        }
        Ok(rename)
    }

    fn shape(&mut self, shape: &mut Shape) -> Result<()> {
        let input = shape.name.clone();
        self.rename(shape)?;
        self.merger.shape(&input, shape)
    }

    fn row<'a>(&mut self, mut row: Row<'a>, context: &RowContext) -> Result<Option<Row<'a>>> {
        let input = &context.table().name;
        let changes = self.changes.get(&input.schema, &input.table).context("unknown table")?;
        if !changes.is_empty() {
            row.rename_each(changes);
        }
        self.merger.row(input, &mut row)?;
        Ok(Some(row))
    }

    fn truncate(&mut self, event: &mut Event, input: &Shape) -> Result<()> {
        self.merger.truncate(&input.name, event)
    }
}

impl RowRenamer {
    /// Gives the merger a shape before its event is sent on.
    fn register_shape(&mut self, mut shape: Shape) -> Result<()> {
        let input = shape.name.clone();
        self.rename(&mut shape)?;
        self.merger.register(&input, &mut shape)
    }

    fn rename(&mut self, shape: &mut Shape) -> Result<()> {
        let input = shape.name.clone();
        let changes = self.config.changes(shape)?;
        self.config.follow_renames(shape, &changes)?;
        let in_order = shape.column_names().filter_map(|name| changes.get_key_value(name));
        let in_order =
            in_order.map(|(old, new)| (old.clone(), new.as_deref().map(|new| self.intern(new))));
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
        Ok(())
    }

    fn intern(&mut self, name: &str) -> &'static str {
        let kept = self.names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
        self.names.insert(kept);
        kept
    }
}

impl Config {
    fn changes(&self, shape: &Shape) -> Result<ColumnChanges> {
        let exact_name = |name: &str| Ok(shape.find(name)?.map(|column| column.name.clone()));
        let all = |names: &[String]| -> Result<Vec<String>> {
            names.iter().filter_map(|name| exact_name(name).transpose()).collect()
        };
        let (dropped, kept) = (all(&self.drop)?, self.keep.as_deref().map(all).transpose()?);
        let mut changes = ColumnChanges::new();
        for (name, new) in &self.columns {
            let Some(name) = exact_name(name)? else { continue };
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

    /// Refuses a column that the source has renamed, if the config treats its two names differently.
    fn follow_renames(&self, shape: &mut Shape, changes: &ColumnChanges) -> Result<()> {
        let earlier_changes = self.changes(&before_renames(shape))?;
        for column in &mut shape.columns {
            let Some(old) = &column.renamed_from else { continue };
            let chosen = |changes: &ColumnChanges, name: &str| {
                changes.get(name).filter(|new| **new != Some(self.recase(name))).cloned()
            };
            let earlier_choice = chosen(&earlier_changes, old);
            ensure!(
                earlier_choice == chosen(changes, &column.name),
                "the source renamed {old} of {} to {}, which the config treats differently. Give \
                 both names the same entries, and run again",
                shape.name,
                column.name
            );
            if earlier_choice.is_some() {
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

plugin_sdk::export!(Rename);
plugin_sdk::quick_allocator!();

#[cfg(test)]
mod tests;
