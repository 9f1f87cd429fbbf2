//! Decides how an existing table's columns and key must change to follow its source.
//!
//! A column that has values is never dropped. The dialect turns each change into DDL.

use anyhow::{Result, ensure};
use cdc_core::RESYNC;
use cdc_sink_kit::options::SinkOptions;
use cdc_sink_kit::policy::SchemaChanges;
use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Column, Shape};
use tracing::info;

use crate::catalog::{self, TargetColumn, TargetName, TargetSchema, has_row};
use crate::copied::{CopiedDefinition, CopiedType};
use crate::dialect::{AlterClause, Dialect, Redefinition, Retype, SchemaChange, Sql};
use crate::mapping::check_key;
use crate::sql;

/// Follows only what has changed since the `previous` shape, so a narrow type that the user has
/// chosen stays.
pub struct SchemaEvolution<'e> {
    pub schema: &'e TargetSchema,
    pub shape: &'e Shape,
    /// It includes the columns that the source dropped earlier.
    pub previous: Option<&'e Shape>,
    pub options: &'e SinkOptions,
    pub copied: &'e CopiedDefinition,
    /// Other pipelines may still write rows of the previous shape.
    pub has_other_writers: bool,
    /// Several workers of this pipeline write to the table.
    pub has_workers: bool,
}

#[derive(Default)]
pub struct AlterPlan {
    pub clauses: Vec<AlterClause>,
    /// The source has a new key, and the table is empty and so can take it.
    changes_key: bool,
    /// The quoted old and new name of each column whose values must be moved.
    pub moved_columns: Vec<(String, String)>,
    /// The columns that have a new type, and values of the old one.
    pub widened_columns: Vec<String>,
    /// The columns that get another type, or become nullable.
    pub redefined_columns: Vec<String>,
    /// Those of them that get another type.
    pub retyped_columns: Vec<String>,
}

impl AlterPlan {
    /// Returns whether there is anything to do, and fails if the policy forbids it.
    pub fn check<D: Dialect>(&self, name: &TargetName, options: &SinkOptions) -> Result<bool> {
        if self.clauses.is_empty() {
            return Ok(false);
        }
        let statement = |clause| format!("ALTER TABLE {} {clause}", name.quoted::<D>());
        options
            .policy
            .check_schema_change(&sql::join(&self.clauses, "; ", statement))
            .map(|()| true)
    }
}

/// Refuses a table whose rows have another column's values under one of the shape's names.
pub async fn check_not_stale(
    connection: &mut impl Dialect,
    schema: &TargetSchema,
    shape: &Shape,
) -> Result<()> {
    let name = &schema.name;
    for column in shape.columns.iter().filter(|column| column.stale) {
        ensure!(
            schema.column(&column.name).is_none() || !has_row(connection, name, "TRUE").await?,
            "after the source's DDL, {name} holds the wrong values in {}. Drop or rename that \
             column as the source did, and run again, or {RESYNC}",
            column.name
        );
    }
    Ok(())
}

/// The columns of `previous` that the source has dropped. The target keeps them, with their types.
pub fn dropped_columns<'e>(shape: &Shape, previous: Option<&'e Shape>) -> Vec<&'e Column> {
    let names =
        shape.columns.iter().flat_map(|column| column.renamed_from.iter().chain([&column.name]));
    let is_dropped = |old: &&Column| !names.clone().any(|name| same_but_for_case(name, &old.name));
    previous.iter().flat_map(|previous| &previous.columns).filter(is_dropped).collect()
}

pub async fn rename_table<D: Dialect>(
    connection: &mut D,
    old: &TargetName,
    new: &TargetName,
    options: &SinkOptions,
) -> Result<()> {
    let statement = D::sql(Sql::RenameTable { old, new });
    options.policy.check_schema_change(&statement)?;
    catalog::run_ddl(connection, &statement).await?;
    info!("renamed {old} to {new}");
    Ok(())
}

impl SchemaEvolution<'_> {
    pub async fn plan(&self, connection: &mut impl Dialect) -> Result<AlterPlan> {
        let Self { schema, shape, previous, options, .. } = *self;
        if self.has_other_writers {
            check_key(schema, shape, &options.policy, true)?;
        }
        let changes_key = self.can_change_key(connection).await?;
        let mut plan = AlterPlan { changes_key, ..AlterPlan::default() };
        for (column, definition) in catalog::column_definitions(connection, shape, options)? {
            self.follow_column(connection, column, &definition, &mut plan).await?;
        }
        for dropped in dropped_columns(shape, previous) {
            let change = match schema.column(&dropped.name) {
                Some(target) if changes_key && self.was_in_key(dropped) => {
                    SchemaChange::RemoveFromKey(target)
                }
                Some(target) if target.is_required => SchemaChange::DropNotNull(target),
                _ => continue,
            };
            plan.redefined_columns.push(dropped.name.clone());
            connection.plan_change(schema, change, &mut plan.clauses).await?;
        }
        if changes_key {
            let old_index = previous.and_then(|previous| schema.index_on(&previous.key));
            let new_key = schema.lacks_key_of(shape).then_some(&shape.key[..]);
            let change = SchemaChange::ChangeKey { old_index, new_key, options };
            connection.plan_change(schema, change, &mut plan.clauses).await?;
        }
        Ok(plan)
    }

    /// `definition` is the one that a new table would have for the column.
    async fn follow_column<D: Dialect>(
        &self,
        connection: &mut D,
        column: &Column,
        definition: &str,
        plan: &mut AlterPlan,
    ) -> Result<()> {
        let (schema, quoted) = (self.schema, D::quote(&self.options.apply_case(&column.name)));
        let old_name = column
            .renamed_from
            .as_deref()
            .filter(|old| !matches!(self.shape.find(old), Ok(Some(_))));
        let under_old_name = old_name.and_then(|old| schema.column(old));
        let target = match (schema.column(&column.name), under_old_name) {
            (None, None) => return self.add_column(connection, column, definition, plan).await,
            (Some(target), None) => target,
            (new, Some(old)) if self.has_other_writers => {
                if !old.nullable {
                    let change = SchemaChange::DropNotNull(old);
                    connection.plan_change(schema, change, &mut plan.clauses).await?;
                }
                let new_name = new.map_or_else(|| quoted.clone(), |new| D::quote(&new.name));
                plan.moved_columns.push((D::quote(&old.name), new_name));
                let Some(new) = new else {
                    return self.add_column(connection, column, definition, plan).await;
                };
                new
            }
            (None, Some(old)) => old,
            (Some(new), Some(old)) if !self.has_values(connection, old).await? => new,
            (Some(new), Some(old)) => {
                ensure!(
                    !self.has_values(connection, new).await?,
                    "the source renamed {} to {quoted}, and {} has both. Drop the one that does not \
                     hold the present values, and run again",
                    D::quote(&old.name),
                    schema.name
                );
                let change = SchemaChange::DropColumn(new);
                connection.plan_change(schema, change, &mut plan.clauses).await?;
                old
            }
        };
        let previous =
            self.previous.and_then(|shape| shape.find(old_name.unwrap_or(&column.name)).ok()?);
        let was_key = previous.is_some_and(|previous| self.was_in_key(previous));
        let joins_or_leaves_key =
            plan.changes_key && self.shape.key.contains(&column.name) != was_key;
        let redefinition = match previous.or(column.retyped.then_some(column)) {
            _ if joins_or_leaves_key => Some(Redefinition::Replace(definition)),
            Some(previous) if !target.generated => {
                self.redefinition(connection, column, previous, definition, target).await?
            }
            _ => None,
        };
        if let Some(Redefinition::Adapt { retype: Some(Retype { is_unused: false, .. }), .. }) =
            redefinition
        {
            plan.widened_columns.push(column.name.clone());
        }
        plan.redefined_columns.extend(redefinition.as_ref().map(|_| column.name.clone()));
        if !matches!(redefinition, None | Some(Redefinition::Adapt { retype: None, .. })) {
            plan.retyped_columns.push(column.name.clone());
        }
        let new_name = (!same_but_for_case(&target.name, &column.name)).then_some(&*quoted);
        if new_name.is_some() || redefinition.is_some() {
            let change = SchemaChange::AlterColumn { column: target, new_name, redefinition };
            connection.plan_change(schema, change, &mut plan.clauses).await?;
        }
        Ok(())
    }

    async fn add_column<D: Dialect>(
        &self,
        connection: &mut D,
        column: &Column,
        definition: &str,
        plan: &mut AlterPlan,
    ) -> Result<()> {
        let (table, shape) = (&self.schema.name, self.shape);
        let name = &D::quote(&self.options.apply_case(&column.name));
        ensure!(
            plan.changes_key || !shape.key.contains(&column.name),
            "{table} has no column {}, which is in the key of {}. Give it that key, or drop it; then {RESYNC}",
            column.name,
            shape.name
        );
        ensure!(
            !column.backfilled || !has_row(connection, table, "TRUE").await?,
            "{} has a new column {} with a default, which its rows got with no event. Add it with the \
             same default, and run again: ALTER TABLE {} ADD COLUMN {name} {definition} DEFAULT …. Or {RESYNC}",
            shape.name,
            column.name,
            table.quoted::<D>()
        );
        let change = SchemaChange::AddColumn { name, definition };
        connection.plan_change(self.schema, change, &mut plan.clauses).await
    }

    /// Returns None unless the source column has a new type, or has become nullable.
    async fn redefinition<'r>(
        &self,
        connection: &mut impl Dialect,
        source: &'r Column,
        previous: &Column,
        definition: &'r str,
        target: &TargetColumn,
    ) -> Result<Option<Redefinition<'r>>> {
        let type_of =
            |column: &Column| (column.kind, column.length, column.precision, column.scale);
        // Copied labels stay until a value is none of them, as most such changes only add one.
        let has_copied_labels = self.options.policy.schema_changes == SchemaChanges::Evolve
            && self.copied.type_of(&source.name, target).is_some_and(CopiedType::has_labels);
        let is_retyped = source.retyped && !has_copied_labels;
        let has_new_type = !previous.untyped
            && (is_retyped || type_of(previous) != type_of(source))
            && self.options.type_override(&self.shape.name, &source.name).is_none();
        let mut retype = None;
        if has_new_type {
            // Workers pass DDL at the same time only if it has emptied the table.
            let is_unused = !self.has_other_writers
                && match self.has_workers {
                    true => !has_row(connection, &self.schema.name, "TRUE").await?,
                    false => !self.has_values(connection, target).await?,
                };
            retype = Some(Retype { source, definition, is_unused });
        }
        let is_key = self.shape.key.contains(&source.name);
        let drop_not_null = source.nullable && !previous.nullable && !target.nullable && !is_key;
        let adapt = Redefinition::Adapt { retype, drop_not_null, is_key };
        Ok((has_new_type || drop_not_null).then_some(adapt))
    }

    /// Whether the source has a new key, and the table is empty and so can take it. A source empties
    /// a table before it sends such a shape.
    async fn can_change_key(&self, connection: &mut impl Dialect) -> Result<bool> {
        let (Self { shape, schema, .. }, Some(previous)) = (self, self.previous) else {
            return Ok(false);
        };
        let old_name = |name: &String| {
            shape
                .exact(name)
                .and_then(|column| column.renamed_from.clone())
                .unwrap_or_else(|| name.clone())
        };
        let key: Vec<String> = shape.key.iter().map(old_name).collect();
        let was_key = |name: &String| previous.key.iter().any(|old| same_but_for_case(old, name));
        let is_same = key.len() == previous.key.len() && key.iter().all(was_key);
        let is_done = schema.index_on(&previous.key).is_none()
            && (key.is_empty() || schema.index_on(&key).is_some());
        Ok(!is_same
            && !is_done
            && !self.has_other_writers
            && !has_row(connection, &schema.name, "TRUE").await?)
    }

    fn was_in_key(&self, column: &Column) -> bool {
        self.previous.is_some_and(|previous| previous.key.contains(&column.name))
    }

    async fn has_values<D: Dialect>(
        &self,
        connection: &mut D,
        column: &TargetColumn,
    ) -> Result<bool> {
        let condition = format!("{} IS NOT NULL", D::quote(&column.name));
        has_row(connection, &self.schema.name, &condition).await
    }
}
