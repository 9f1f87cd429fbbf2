//! Checks that the existing targets can take the shapes which swapped transforms would give.

use anyhow::{Result, ensure};
use cdc_core::RESYNC;
use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Column, Shape};

pub fn check_compatible(old: &Shape, new: &Shape) -> Result<()> {
    let (name, old_key, new_key) = (&new.name, old.key.join(", "), new.key.join(", "));
    ensure!(
        same_but_for_case(&old_key, &new_key),
        "the key of {name} would change from ({old_key}) to ({new_key}), under which the rows so \
         far would not be found. To make that change, {RESYNC}"
    );
    let is_typed = |column: &&Column| !column.untyped && !column.inferred;
    for column in new.columns.iter().filter(is_typed) {
        let Some(earlier) = old.find(&column.name)?.filter(is_typed) else { continue };
        ensure!(
            earlier.made_by == column.made_by || !new.key.contains(&column.name),
            "the key column {} of {name} would have other values, under which the rows so far \
             would not be found. To make that change, {RESYNC}",
            column.name
        );
        let grows = |(old, new): (Option<u32>, Option<u32>)| old.is_some() && new > old;
        ensure!(
            earlier.kind == column.kind
                && !sizes(earlier).into_iter().zip(sizes(column)).any(grows),
            "{} of {name} would change from {} to {}. Stop the pipeline, make the targets fit \
             that, and start it again",
            column.name,
            type_of(earlier),
            type_of(column)
        );
    }
    Ok(())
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
