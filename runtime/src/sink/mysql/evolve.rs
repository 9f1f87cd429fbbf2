//! Adds and renames an existing table's columns to follow its shape. Nothing is ever dropped.

use anyhow::{Result, ensure};
use plugin_sdk::Shape;
use tracing::info;

use super::create;
use super::layout::Layout;
use super::link::{Link, Name};
use crate::START_OVER;
use crate::mysql_client::quote;
use crate::sink::options::Options;

/// Refuses a table whose rows have another column's values under one of the shape's names.
pub async fn check_not_stale(
    link: &mut Link,
    name: &Name,
    layout: &Layout,
    shape: &Shape,
) -> Result<()> {
    for column in shape.columns.iter().filter(|column| column.stale) {
        ensure!(
            layout.column(&column.name).is_none() || !link.has_row(name, "TRUE").await?,
            "after the source's DDL, {name} holds the wrong values in {}. Drop or rename that \
             column as the source did, and run again, or {START_OVER}",
            column.name
        );
    }
    Ok(())
}

/// Returns the layout that results.
pub async fn fit(
    link: &mut Link,
    name: &Name,
    layout: Layout,
    shape: &Shape,
    options: &Options,
) -> Result<Layout> {
    let table = name.quoted();
    let mut changes = Vec::new();
    for (column, definition) in create::columns(shape, options, link.key_collation)? {
        let left_behind =
            column.renamed_from.as_deref().filter(|old| !matches!(shape.find(old), Ok(Some(_))));
        let old = left_behind.and_then(|old| layout.column(old)).map(|old| quote(&old.name));
        match (layout.column(&column.name), old) {
            (Some(_), None) => {}
            (Some(new), Some(old)) => ensure!(
                !link.has_row(name, &format!("{old} IS NOT NULL")).await?,
                "the source renamed {old} to {}, and {name} has both. Drop the one that does not \
                 hold the present values, and run again",
                quote(&new.name)
            ),
            (None, Some(old)) => changes
                .push(format!("RENAME COLUMN {old} TO {}", quote(&options.spell(&column.name)))),
            (None, None) => {
                ensure!(
                    !shape.key.contains(&column.name),
                    "{name} has no column {}, which is in the key of {}. Give it that key, or {START_OVER}",
                    column.name,
                    shape.name
                );
                ensure!(
                    !column.backfilled || !link.has_row(name, "TRUE").await?,
                    "{} has a new column {} with a default, which its rows got with no event. Add it \
                     with the same default, and run again: ALTER TABLE {table} ADD COLUMN {definition} DEFAULT …",
                    shape.name,
                    column.name
                );
                changes.push(format!("ADD COLUMN {definition}"));
            }
        }
    }
    if changes.is_empty() {
        return Ok(layout);
    }
    // One at a time, as TiDB before 6.2 needs.
    for change in changes {
        link.define(&format!("ALTER TABLE {table} {change}")).await?;
        info!("altered {name}: {change}");
    }
    Layout::read(link, name).await
}
