//! Adds, renames and widens an existing table's columns to follow its shape. Nothing is dropped.

use anyhow::{Context, Result, ensure};
use mysql_async::prelude::Queryable;
use plugin_sdk::Shape;
use tracing::info;

use super::layout::{Layout, TargetColumn};
use super::link::{Link, Name};
use super::{create, widen};
use crate::RESYNC;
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
             column as the source did, and run again, or {RESYNC}",
            column.name
        );
    }
    Ok(())
}

/// Gives the table that had the shape's old name the new one.
pub async fn rename(link: &mut Link, old: &Name, new: &Name, options: &Options) -> Result<()> {
    let (old, exists) = link.locate(old).await?;
    ensure!(
        exists,
        "{old} is gone, and the source has renamed its table. Put it back, or {RESYNC}"
    );
    let statement = format!("RENAME TABLE {} TO {}", old.quoted(), new.quoted());
    options.policy.allow(&statement)?;
    link.define(&statement).await?;
    info!("renamed {old} to {new}");
    Ok(())
}

/// Returns the layout that results. Only a column that has grown since the `earlier` shape is
/// widened, so a narrow one that the user has chosen stays.
pub async fn fit(
    link: &mut Link,
    (name, layout): (&Name, Layout),
    (shape, earlier): (&Shape, Option<&Shape>),
    options: &Options,
) -> Result<Layout> {
    let table = name.quoted();
    let mut changes = Vec::new();
    for (column, kind) in create::columns(shape, options, link.key_collation)? {
        let spelt = quote(&options.spell(&column.name));
        let left_behind =
            column.renamed_from.as_deref().filter(|old| !matches!(shape.find(old), Ok(Some(_))));
        let old = left_behind.and_then(|old| layout.column(old));
        let (held, quoted) = match (layout.column(&column.name), old) {
            (Some(new), None) => (new, quote(&new.name)),
            (Some(new), Some(old)) => {
                let (old, quoted) = (quote(&old.name), quote(&new.name));
                ensure!(
                    !link.has_row(name, &format!("{old} IS NOT NULL")).await?,
                    "the source renamed {old} to {quoted}, and {name} has both. Drop the one that \
                     does not hold the present values, and run again"
                );
                (new, quoted)
            }
            (None, Some(old)) => {
                changes.push(format!("RENAME COLUMN {} TO {spelt}", quote(&old.name)));
                (old, spelt)
            }
            (None, None) => {
                ensure!(
                    !shape.key.contains(&column.name),
                    "{name} has no column {}, which is in the key of {}. Give it that key, or drop \
                     it; then {RESYNC}",
                    column.name,
                    shape.name
                );
                ensure!(
                    !column.backfilled || !link.has_row(name, "TRUE").await?,
                    "{} has a new column {} with a default, which its rows got with no event. Add it \
                     with the same default, and run again: ALTER TABLE {table} ADD COLUMN {spelt} \
                     {kind} DEFAULT …. Or {RESYNC}",
                    shape.name,
                    column.name
                );
                changes.push(format!("ADD COLUMN {spelt} {kind}"));
                continue;
            }
        };
        let was = earlier.and_then(|own| own.exact(left_behind.unwrap_or(&column.name)));
        let has_changed = was.is_some_and(|was| {
            !was.untyped
                && (was.kind, was.length, was.precision, was.scale)
                    != (column.kind, column.length, column.precision, column.scale)
        });
        let needed = kind.split(' ').next().unwrap_or_default().to_lowercase();
        let is_free = !held.generated && options.type_of(&shape.name, &column.name).is_none();
        if let Some(mut wider) =
            widen::wider(&held.declared, &needed).filter(|_| has_changed && is_free)
        {
            let is_new_text = wider.starts_with("varchar") && held.collation.is_none();
            if let Some(collation) =
                link.key_collation.filter(|_| is_new_text && shape.key.contains(&column.name))
            {
                wider += &format!(" COLLATE {collation}");
            }
            changes.push(format!("MODIFY {quoted} {wider}{}", attributes(link, name, held).await?));
        }
    }
    if changes.is_empty() {
        return Ok(layout);
    }
    let statement = |change: &String| format!("ALTER TABLE {table} {change}");
    options.policy.allow(&changes.iter().map(statement).collect::<Vec<_>>().join("; "))?;
    // One at a time, as TiDB before 6.2 needs.
    for change in changes {
        link.define(&statement(&change)).await?;
        info!("altered {name}: {change}");
    }
    Layout::read(link, name).await
}

/// What follows a column's type in its definition, all of which MODIFY would forget.
async fn attributes(link: &mut Link, name: &Name, column: &TargetColumn) -> Result<String> {
    let query = format!("SHOW CREATE TABLE {}", name.quoted());
    let (_, text): (Vec<u8>, Vec<u8>) =
        link.connection.query_first(query).await?.unwrap_or_default();
    let (text, start) = (
        String::from_utf8_lossy(&text),
        format!("\n  {} {}", quote(&column.name), column.declared),
    );
    let line = text.split_once(&start).and_then(|(_, rest)| rest.lines().next());
    let line = line.with_context(|| {
        format!("cannot tell how {name} defines {}; widen it yourself", column.name)
    })?;
    Ok(line.trim_end_matches(',').into())
}
