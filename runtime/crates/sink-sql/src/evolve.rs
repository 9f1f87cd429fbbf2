//! Makes an existing table's columns and key follow its shape. No column with values is dropped.

use anyhow::{Context, Result, ensure};
use cdc_core::RESYNC;
use cdc_mysql_client::quote;
use cdc_sink_kit::options::Options;
use mysql_async::prelude::Queryable;
use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Column, Shape};
use tracing::info;

use crate::alter::Plan;
use crate::bind::Storage;
use crate::layout::{Layout, PRIMARY, TargetColumn};
use crate::link::{Link, Name};
use crate::{create, layout, retype};

/// Only what has changed since the `earlier` shape is followed, so a narrow type that the user has
/// chosen stays.
pub struct Evolution<'e> {
    pub name: &'e Name,
    pub layout: &'e Layout,
    pub shape: &'e Shape,
    /// With the columns that the source has dropped.
    pub earlier: Option<&'e Shape>,
    pub options: &'e Options,
    /// Other pipelines, or other workers, may still write rows of the earlier shape.
    pub has_other_writers: bool,
    pub is_workers: bool,
}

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

/// The columns of `earlier` that the source has dropped. The target keeps them, with their types.
pub fn dropped_columns<'e>(shape: &Shape, earlier: Option<&'e Shape>) -> Vec<&'e Column> {
    let names =
        shape.columns.iter().flat_map(|column| column.renamed_from.iter().chain([&column.name]));
    let is_gone = |old: &&Column| !names.clone().any(|name| same_but_for_case(name, &old.name));
    earlier.iter().flat_map(|earlier| &earlier.columns).filter(is_gone).collect()
}

pub async fn rename_table(
    link: &mut Link,
    old: &Name,
    new: &Name,
    options: &Options,
) -> Result<()> {
    let statement = format!("RENAME TABLE {} TO {}", old.quoted(), new.quoted());
    options.policy.allow(&statement)?;
    link.define(&statement).await?;
    info!("renamed {old} to {new}");
    Ok(())
}

impl Evolution<'_> {
    pub async fn plan(&self, link: &mut Link) -> Result<Plan> {
        let Self { name, shape, layout, .. } = self;
        ensure!(
            !self.has_other_writers
                || shape.key.is_empty()
                || layout.index_on(&shape.key).is_some(),
            "{name} has no key on exactly ({}), the key of {}, and other pipelines write to it too. \
             Once all their sources have that key, drop the table and resync each pipeline",
            shape.key.join(", "),
            shape.name
        );
        let (mut plan, rekeys) = (Plan::default(), self.can_rekey(link).await?);
        for (column, created) in create::columns(self.shape, self.options, link.key_collation)? {
            self.follow_column(link, (column, &created), rekeys, &mut plan).await?;
        }
        for dropped in dropped_columns(self.shape, self.earlier) {
            let Some(held) = self.layout.column(&dropped.name) else { continue };
            if rekeys && self.was_in_key(dropped) {
                plan.push(format!("MODIFY {} {} NULL", quote(&held.name), held.declared));
            } else if held.is_required {
                self.make_nullable(link, held, &mut plan).await?;
            }
        }
        if rekeys {
            self.change_key(&mut plan);
        }
        Ok(plan)
    }

    /// `created` is the definition that a new table would have for it.
    async fn follow_column(
        &self,
        link: &mut Link,
        (column, created): (&Column, &str),
        rekeys: bool,
        plan: &mut Plan,
    ) -> Result<()> {
        let (name, spelt) = (self.name, quote(&self.options.spell(&column.name)));
        let old_name = column
            .renamed_from
            .as_deref()
            .filter(|old| !matches!(self.shape.find(old), Ok(Some(_))));
        let old = old_name.and_then(|old| self.layout.column(old));
        let held = match (self.layout.column(&column.name), old) {
            (None, None) => return self.add_column(link, (column, created), rekeys, plan).await,
            (Some(held), None) => held,
            (new, Some(old)) if self.has_other_writers => {
                if !old.nullable {
                    self.make_nullable(link, old, plan).await?;
                }
                plan.moved_columns
                    .push((quote(&old.name), new.map_or(spelt, |new| quote(&new.name))));
                let Some(new) = new else {
                    return self.add_column(link, (column, created), rekeys, plan).await;
                };
                new
            }
            (None, Some(old)) => old,
            (Some(new), Some(old)) if !self.has_values(link, old).await? => new,
            (Some(new), Some(old)) => {
                ensure!(
                    !self.has_values(link, new).await?,
                    "the source renamed {} to {spelt}, and {name} has both. Drop the one that does not \
                     hold the present values, and run again",
                    quote(&old.name)
                );
                plan.push(format!("DROP COLUMN {}", quote(&new.name)));
                old
            }
        };
        let was =
            self.earlier.and_then(|earlier| earlier.find(old_name.unwrap_or(&column.name)).ok()?);
        let changes_role = rekeys
            && self.shape.key.contains(&column.name) != was.is_some_and(|was| self.was_in_key(was));
        let definition = match was.or(column.retyped.then_some(column)).filter(|_| !held.generated)
        {
            _ if changes_role => Some(self.with_charset(created)),
            Some(was) => self.redefine(link, (column, was, created), held).await?,
            None => None,
        };
        let (quoted, spelt) = (quote(&held.name), quote(&self.options.spell(&column.name)));
        match (same_but_for_case(&held.name, &column.name), definition) {
            (true, None) => {}
            (true, Some(definition)) => plan.define(format!("MODIFY {quoted}"), &definition),
            (false, Some(definition)) => {
                plan.define(format!("CHANGE {quoted} {spelt}"), &definition)
            }
            (false, None) if link.has_rename_column => {
                plan.push(format!("RENAME COLUMN {quoted} TO {spelt}"))
            }
            (false, None) => {
                plan.push(format!(
                    "CHANGE {quoted} {spelt} {}{}",
                    held.declared,
                    attributes(link, name, held).await?
                ));
            }
        }
        Ok(())
    }

    async fn add_column(
        &self,
        link: &mut Link,
        (column, created): (&Column, &str),
        rekeys: bool,
        plan: &mut Plan,
    ) -> Result<()> {
        let (Self { name, shape, .. }, spelt) = (self, quote(&self.options.spell(&column.name)));
        ensure!(
            rekeys || !shape.key.contains(&column.name),
            "{name} has no column {}, which is in the key of {}. Give it that key, or drop it; then {RESYNC}",
            column.name,
            shape.name
        );
        ensure!(
            !column.backfilled || !link.has_row(name, "TRUE").await?,
            "{} has a new column {} with a default, which its rows got with no event. Add it with the \
             same default, and run again: ALTER TABLE {} ADD COLUMN {spelt} {created} DEFAULT …. Or {RESYNC}",
            shape.name,
            column.name,
            name.quoted()
        );
        plan.define(format!("ADD COLUMN {spelt}"), &self.with_charset(created));
        Ok(())
    }

    /// The definition that the column needs after a change in the source, unless it has it.
    async fn redefine(
        &self,
        link: &mut Link,
        (column, was, created): (&Column, &Column, &str),
        held: &TargetColumn,
    ) -> Result<Option<String>> {
        let size = |column: &Column| (column.kind, column.length, column.precision, column.scale);
        let has_changed = !was.untyped
            && (column.retyped || size(was) != size(column))
            && self.options.type_of(&self.shape.name, &column.name).is_none();
        let mut new_type = None;
        if has_changed {
            let needed = created.split(' ').next().unwrap_or_default().to_lowercase();
            // Workers pass DDL together where it has emptied the table.
            let is_unused = !self.has_other_writers
                && match self.is_workers {
                    true => !link.has_row(self.name, "TRUE").await?,
                    false => !self.has_values(link, held).await?,
                };
            new_type = retype::new_type(&held.declared, (column, &needed), is_unused);
        }
        let declared = new_type.as_deref().unwrap_or(&held.declared);
        let (is_key, is_text) =
            (self.shape.key.contains(&column.name), Storage::parse(declared).is_text());
        let needs_unicode = has_changed
            && column.retyped
            && is_text
            && !layout::is_unicode(held.collation.as_deref());
        let needs_null = column.nullable && !was.nullable && !held.nullable && !is_key;
        if new_type.is_none() && !needs_unicode && !needs_null {
            return Ok(None);
        }
        // A default, AUTO_INCREMENT and the like make no sense for another kind of value.
        if !retype::is_same_kind(&held.declared, declared) {
            let collation = link.key_collation.unwrap_or("utf8mb4_bin");
            return Ok(Some(match (is_key, is_text) {
                (true, true) => format!("{declared} COLLATE {collation} NOT NULL"),
                (true, false) => format!("{declared} NOT NULL"),
                (false, _) => self.with_charset(declared),
            }));
        }
        let mut attributes = attributes(link, self.name, held).await?;
        if needs_null {
            attributes = attributes.replacen(" NOT NULL", " NULL", 1);
        }
        if needs_unicode {
            let collation = link.key_collation.unwrap_or("utf8mb4_bin");
            let charset = if is_key {
                format!(" COLLATE {collation}")
            } else {
                " CHARACTER SET utf8mb4".into()
            };
            attributes = charset + without_charset(&attributes);
        }
        Ok(Some(format!("{declared}{attributes}")))
    }

    async fn make_nullable(
        &self,
        link: &mut Link,
        held: &TargetColumn,
        plan: &mut Plan,
    ) -> Result<()> {
        let attributes = attributes(link, self.name, held).await?.replacen(" NOT NULL", " NULL", 1);
        plan.push(format!("MODIFY {} {}{attributes}", quote(&held.name), held.declared));
        Ok(())
    }

    /// Whether the source has another key, and the table is empty and so can take it. A source
    /// empties a table before it sends such a shape.
    async fn can_rekey(&self, link: &mut Link) -> Result<bool> {
        let (Self { shape, layout, .. }, Some(earlier)) = (self, self.earlier) else {
            return Ok(false);
        };
        let old_name = |name: &String| {
            shape
                .exact(name)
                .and_then(|column| column.renamed_from.clone())
                .unwrap_or_else(|| name.clone())
        };
        let key: Vec<String> = shape.key.iter().map(old_name).collect();
        let was_key = |name: &String| earlier.key.iter().any(|old| same_but_for_case(old, name));
        let is_same = key.len() == earlier.key.len() && key.iter().all(was_key);
        let is_done = layout.index_on(&earlier.key).is_none()
            && (key.is_empty() || layout.index_on(&key).is_some());
        Ok(!is_same
            && !is_done
            && !self.has_other_writers
            && !link.has_row(self.name, "TRUE").await?)
    }

    /// As one statement with all the rest, since a server may insist on a primary key.
    fn change_key(&self, plan: &mut Plan) {
        let Self { shape, layout, .. } = self;
        let old = self.earlier.and_then(|earlier| layout.index_on(&earlier.key));
        let mut clauses: Vec<String> =
            old.iter().map(|old| format!("DROP INDEX {}", quote(old))).collect();
        clauses.extend(plan.take_clauses());
        if !shape.key.is_empty() {
            let has_primary = layout.unique.contains_key(PRIMARY) && old != Some(PRIMARY);
            let key: Vec<String> = shape.key.iter().map(|name| quote(name)).collect();
            if layout.index_on(&shape.key).is_none() {
                clauses.push(format!(
                    "ADD {} KEY ({})",
                    if has_primary { "UNIQUE" } else { "PRIMARY" },
                    key.join(", ")
                ));
            }
        }
        plan.push(clauses.join(", "));
    }

    fn was_in_key(&self, column: &Column) -> bool {
        self.earlier.is_some_and(|earlier| earlier.key.contains(&column.name))
    }

    async fn has_values(&self, link: &mut Link, column: &TargetColumn) -> Result<bool> {
        link.has_row(self.name, &format!("{} IS NOT NULL", quote(&column.name))).await
    }

    /// A table that was made beforehand may give new text a character set that holds too little.
    fn with_charset(&self, definition: &str) -> String {
        let (kind, rest) = definition.split_at(definition.find(' ').unwrap_or(definition.len()));
        let lower = kind.to_lowercase();
        let is_text = lower.starts_with("varchar") || lower.ends_with("text");
        match is_text
            && !self.layout.is_unicode
            && !rest.contains("COLLATE")
            && !rest.contains("SET ")
        {
            true => format!("{kind} CHARACTER SET utf8mb4{rest}"),
            false => definition.into(),
        }
    }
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
        format!("cannot tell how {name} defines {}; alter it yourself", column.name)
    })?;
    Ok(line.trim_end_matches(',').into())
}

fn without_charset(mut attributes: &str) -> &str {
    for start in [" CHARACTER SET ", " COLLATE "] {
        if let Some(rest) = attributes.strip_prefix(start) {
            attributes = &rest[rest.find(' ').unwrap_or(rest.len())..];
        }
    }
    attributes
}
