//! Compares two versions of the transforms by what they would have written.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use cdc_core::RESYNC;
use cdc_core::config::TableSelector;
use cdc_store::{Checkpoint, ClearedColumn};
use cdc_wasm_host::{Chain, KnownTables};
use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Column, Shape, TableName, Type};
use tracing::{info, warn};

#[derive(Clone, Copy)]
pub struct Version<'v> {
    pub chain: &'v Chain,
    pub outputs: &'v KnownTables,
}

#[derive(Clone, Default)]
pub struct Impact {
    /// The output tables whose rows so far, in a target or in a plugin's state, may be wrong now.
    pub stale: BTreeSet<TableName>,
    /// Those of them whose rows get other keys in some target.
    pub rekeyed: BTreeSet<TableName>,
    pub cleared_columns: Vec<ClearedColumn>,
    /// Why the targets cannot take the new version's rows beside the old one's, if they cannot.
    pub misfit: Option<String>,
}

impl Impact {
    /// `old` is None where it is not known. Only the outputs in `had_rows` count, and `sinks` has
    /// the name and the `tables` of each sink that stores rows.
    pub fn between(
        old: Option<Version>,
        new: Version,
        had_rows: &BTreeSet<TableName>,
        sinks: &[(String, TableSelector)],
    ) -> Self {
        let affected = old.map(|old| new.chain.stale_after(old.chain));
        let is_declared =
            |name: &TableName| new.outputs.shapes.iter().any(|shape| shape.name == *name);
        let is_affected = |name: &&TableName| match is_declared(name) {
            true => affected.as_ref().is_none_or(|tables| tables.contains(name)),
            false => {
                !new.outputs.complete && old.is_none_or(|old| !old.chain.is_same_as(new.chain))
            }
        };
        let sinks_of = |name| sinks.iter().filter(move |(_, tables)| tables.has(name));
        let mut impact = Self::default();
        for name in had_rows.iter().filter(is_affected) {
            let is_stored = sinks_of(name).next().is_some();
            if is_stored || new.chain.keeps_state() {
                impact.stale.insert(name.clone());
            }
            let Some(old) = old.filter(|_| is_stored) else { continue };
            let [Some(earlier), Some(shape)] = [old, new].map(|version| version.shape(name)) else {
                continue;
            };
            impact.compare_keys(earlier, shape);
            if new.chain.may_change_keys(old.chain) {
                impact.rekeyed.insert(name.clone());
            }
            let misfit = check_holds_old_values(earlier, shape).err();
            impact.misfit = impact.misfit.or(misfit.map(|error| error.to_string()));
            let is_removed =
                |column: &&Column| !column.untyped && matches!(shape.find(&column.name), Ok(None));
            for column in earlier.columns.iter().filter(is_removed) {
                impact.cleared_columns.extend(sinks_of(name).map(|(sink, _)| ClearedColumn {
                    sink: sink.clone(),
                    table: name.clone(),
                    column: column.clone(),
                }));
            }
        }
        impact
    }

    /// Notes it if a target with the rows of `old` cannot take those of `new` by their keys.
    pub fn compare_keys(&mut self, old: &Shape, new: &Shape) {
        if let Err(misfit) = check_same_key(old, new) {
            self.rekeyed.insert(new.name.clone());
            self.misfit.get_or_insert(misfit.to_string());
        }
    }

    /// For an edit that takes effect now.
    pub fn record(self, checkpoint: &mut Checkpoint) {
        let record = &mut checkpoint.backfill;
        record.given_up = &record.given_up - &self.stale;
        record.add_cleared_columns(self.cleared_columns);
        checkpoint.stale.extend(self.stale);
    }

    /// Refuses what no backfill can make right. `left_out` has the tables that `start` has left out.
    pub fn check_can_backfill(
        &self,
        can_read_again: bool,
        left_out: &BTreeSet<TableName>,
    ) -> Result<()> {
        ensure!(
            can_read_again || self.stale.is_empty(),
            "the source cannot be read again, so the rows already written for {} would stay wrong. To \
             apply the change to later rows only, set backfill = false",
            list(&self.stale)
        );
        ensure!(
            left_out.is_empty() || self.rekeyed.is_empty(),
            "the rows of {} would get other keys, and could then not be told from those that `start` \
             has left out. To make that change with all rows, {RESYNC}",
            list(&self.rekeyed)
        );
        Ok(())
    }

    pub fn log(&self, backfills: bool) {
        match list(&self.stale) {
            names if names.is_empty() => {}
            names if backfills => info!("a backfill will redo the earlier rows of {names}"),
            names => warn!(
                "the edit affects later changes only, as backfills are off. The rows already written for \
                 {names} may be stale; to redo them, {RESYNC}"
            ),
        }
    }
}

impl<'v> Version<'v> {
    fn shape(self, name: &TableName) -> Option<&'v Shape> {
        super::shape_named(&self.outputs.shapes, name)
    }
}

fn list(tables: &BTreeSet<TableName>) -> String {
    tables.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
}

/// Refuses a shape that the targets could take only after a restart, which alters them.
pub fn check_fits_without_ddl(old: &Shape, new: &Shape) -> Result<()> {
    check_same_key(old, new)?;
    for (earlier, column) in common_columns(old, new) {
        let grows = |(old, new): (Option<u32>, Option<u32>)| old.is_some() && new > old;
        ensure!(
            earlier.kind == column.kind
                && !sizes(earlier).into_iter().zip(sizes(column)).any(grows),
            describe_retype(new, earlier, column)
        );
    }
    Ok(())
}

fn check_same_key(old: &Shape, new: &Shape) -> Result<()> {
    let (name, old_key, new_key) = (&new.name, old.key.join(", "), new.key.join(", "));
    ensure!(
        same_but_for_case(&old_key, &new_key),
        "the key of {name} would change from ({old_key}) to ({new_key})"
    );
    for (earlier, column) in common_columns(old, new) {
        ensure!(
            earlier.made_by == column.made_by || !new.key.contains(&column.name),
            "the key column {} of {name} would have other values",
            column.name
        );
    }
    Ok(())
}

/// Any value can be kept as text, and any number as another.
fn check_holds_old_values(old: &Shape, new: &Shape) -> Result<()> {
    for (earlier, column) in common_columns(old, new) {
        let are_numbers = earlier.kind.is_numeric() && column.kind.is_numeric();
        ensure!(
            earlier.kind == column.kind || column.kind == Type::Text || are_numbers,
            describe_retype(new, earlier, column)
        );
    }
    Ok(())
}

/// The columns that both shapes declare, as each has them.
fn common_columns<'s>(
    old: &'s Shape,
    new: &'s Shape,
) -> impl Iterator<Item = (&'s Column, &'s Column)> {
    let is_typed = |column: &&Column| !column.untyped && !column.inferred;
    let pair =
        move |column: &'s Column| Some((old.find(&column.name).ok()?.filter(is_typed)?, column));
    new.columns.iter().filter(is_typed).filter_map(pair)
}

fn describe_retype(shape: &Shape, old: &Column, new: &Column) -> String {
    format!("{} of {} would change from {} to {}", new.name, shape.name, type_of(old), type_of(new))
}

fn sizes(column: &Column) -> [Option<u32>; 3] {
    let whole_digits = column.precision.map(|all| all.saturating_sub(column.scale.unwrap_or(0)));
    [column.length, whole_digits, column.scale]
}

fn type_of(column: &Column) -> String {
    let sizes = [column.length, column.precision, column.scale].into_iter().flatten();
    let sizes: Vec<String> = sizes.map(|size| size.to_string()).collect();
    format!("{:?}({})", column.kind, sizes.join(", ")).to_lowercase().replace("()", "")
}
