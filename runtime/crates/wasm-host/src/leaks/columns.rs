//! Checks a table for hidden columns under other names.

use anyhow::{Result, bail, ensure};
use plugin_sdk::Shape;

use super::baseline::Baseline;
use super::input::{StageInput, has_column, is_named_after};

/// The config may have a column's new name while the log still has rows under the old one.
pub fn check_old_names(
    baseline: &Baseline,
    input: &StageInput,
    shape: &Shape,
    chain: &[&StageInput],
) -> Result<()> {
    let (StageInput { hiding, expected, .. }, table) = (input, &shape.name);
    let is_upcoming = |name: &&String| {
        !has_column(shape, name) && expected.get(table).is_some_and(|later| has_column(later, name))
    };
    let is_exposed = |name: &&String| {
        has_column(shape, name)
            && !hiding.hides(name)
            && !chain.iter().any(|other| other.hiding.names(name))
    };
    let hidden_before = baseline.layouts.get(&table.to_string());
    let old = hidden_before.and_then(|layouts| layouts.keys().find(is_exposed));
    match old.zip(hiding.named().find(is_upcoming)) {
        Some((old, new)) => bail!(
            "the log still has rows of {table} with `{old}` in place of `{new}`, which would go out \
             as they are. Name both in the config until the pipeline has caught up"
        ),
        None => Ok(()),
    }
}

/// A migration may fill a copy, such as `users_v2`, that has the new name from the start.
pub fn check_altered_copy(
    baseline: &Baseline,
    input: &StageInput,
    shape: &Shape,
    chain: &[&StageInput],
) -> Result<()> {
    if baseline.tables.contains(&shape.name) {
        return Ok(());
    }
    let is_hidden = |name: &&str| {
        chain.iter().any(|other| other.takes(&shape.name) && other.hiding.hides(name))
    };
    for original in input.taken().filter(|taken| is_named_after(shape, taken)) {
        let (shared, lost): (Vec<_>, Vec<_>) =
            original.column_names().partition(|name| has_column(shape, name));
        let new: Vec<&str> =
            shape.column_names().filter(|name| !has_column(original, name)).collect();
        let is_copy = shared.len() > 1
            && !lost.is_empty()
            && lost.iter().all(|name| input.hiding.masks(name));
        ensure!(
            !is_copy || new.is_empty() || new.iter().any(is_hidden),
            "{0} looks like a copy of {1} with {2} in place of `{3}`. If so, name that in the \
             config, and have the transform take the table. If not, add \"!{0}\" to its `tables`",
            shape.name,
            original.name,
            new.join(" or "),
            lost.join("` and `")
        );
    }
    Ok(())
}

pub fn check_renames(baseline: &mut Baseline, input: &StageInput, shape: &Shape) -> Result<()> {
    let (hiding, table) = (&input.hiding, shape.name.to_string());
    for column in &shape.columns {
        let old_name = column.renamed_from.as_ref().or(column.moved_from.as_ref());
        if let Some(old) = old_name.filter(|old| hiding.names(old)) {
            baseline
                .renamed
                .entry(table.clone())
                .or_default()
                .insert(column.name.clone(), old.clone());
        }
    }
    let Some(renamed) = baseline.renamed.get_mut(&table) else { return Ok(()) };
    renamed.retain(|new, old| has_column(shape, new) || !hiding.names(old));
    match renamed.iter().find(|(new, old)| hiding.names(old) && !hiding.hides(new)) {
        Some((new, old)) => bail!(
            "the source renamed {old} of {table} to {new}, which would go out as it is. Add the \
             new name to the config and run again; if no table has the old one then, take that out"
        ),
        None => Ok(()),
    }
}

/// Stops at a new column that may hold hidden values. A new snapshot or a replaced table does not
/// show what was renamed, and no log shows what a new column is filled from.
pub fn check_new_columns(baseline: &mut Baseline, input: &StageInput, shape: &Shape) -> Result<()> {
    let (hiding, table) = (&input.hiding, shape.name.to_string());
    for name in hiding.named() {
        let (layouts, key) =
            (baseline.layouts.entry(table.clone()).or_default(), name.to_lowercase());
        let is_new = |column: &&str| {
            layouts.get(&key).is_some_and(|earlier| !earlier.contains(&column.to_lowercase()))
        };
        let new: Vec<&str> = shape.column_names().filter(is_new).collect();
        if let Some(copy) =
            new.iter().find(|column| is_migration_copy(column, &key) && !hiding.hides(column))
        {
            bail!(
                "{table} has a new column {copy}, which a migration may fill from `{name}`. Name \
                 both in the config and run again; once no table has it, take it out"
            );
        }
        if has_column(shape, name) {
            layouts.insert(key, shape.column_names().map(str::to_lowercase).collect());
            continue;
        }
        ensure!(
            new.is_empty() || new.iter().any(|column| hiding.hides(column)),
            "{table} has lost `{name}`, whose values may now be in its new {}. If so, name that in \
             the config. If not, take `{name}` out of it, or give this table a transform of its own",
            new.join(" or ")
        );
        layouts.remove(&key);
    }
    Ok(())
}

/// Whether the name suggests a temporary copy of the hidden column: `email2`, `new_email`, `email_tmp`.
fn is_migration_copy(column: &str, hidden: &str) -> bool {
    const AFFIXES: [&str; 10] =
        ["", "v", "new", "old", "tmp", "temp", "copy", "bak", "backup", "orig"];
    let column = column.to_lowercase();
    let affix = column.strip_prefix(hidden).or_else(|| column.strip_suffix(hidden));
    affix.is_some_and(|affix| AFFIXES.contains(&affix.trim_matches(|c: char| !c.is_alphabetic())))
}
