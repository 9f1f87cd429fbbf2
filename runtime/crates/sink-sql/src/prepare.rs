//! Creates, renames or alters a target table so that it can take its source's rows.

use anyhow::{Result, bail, ensure};
use cdc_core::RESYNC;
use cdc_sink_kit::ownership::{FoundTarget, TargetWriter};
use cdc_sink_kit::policy::SchemaChanges;
use cdc_sink_kit::{Delivery, SinkStartState};
use plugin_sdk::{Column, Shape, TableName};
use tracing::warn;

use crate::catalog::{self, TargetName, TargetSchema, locate};
use crate::copied::{CopiedDefinition, SourceDetails};
use crate::dialect::{Dialect, ErrorClass};
use crate::error::is_transient;
use crate::evolve::{self, SchemaEvolution};
use crate::loosen::clear_indexes_after;
use crate::mapping::TableMapping;
use crate::registry::{Registration, RegistryEntry, WriterRegistry, ignore_inaccessible};
use crate::settings::SinkSettings;
use crate::staging::KeyChange;
use crate::writer::TableWriter;

pub struct TablePreparer<'p> {
    pub settings: &'p SinkSettings,
    pub start_state: &'p SinkStartState,
    pub position_table: &'p TargetName,
    pub registry: &'p WriterRegistry,
    pub delivery: &'p Delivery<'p>,
    pub source: &'p SourceDetails,
    /// An earlier run has written the batch.
    pub is_batch_stored: bool,
    /// This run has prepared the table before.
    pub was_prepared: bool,
}

impl TablePreparer<'_> {
    /// `plain_table` describes the target, if that is known to exist and to have no triggers.
    pub async fn prepare<D: Dialect>(
        &self,
        connection: &mut D,
        shape: &Shape,
        plain_table: Option<TargetSchema>,
    ) -> Result<TableMapping<D>> {
        let Self { settings, start_state, delivery, registry, .. } = *self;
        let old_source =
            shape.renamed_from.as_ref().map(|old| TableName::new(&shape.name.schema, old));
        let wanted = settings.target_name(&shape.name);
        let old_name = old_source.as_ref().map(|old| settings.target_name(old));
        let is_plain = plain_table.is_some();
        let (mut name, exists) = match &plain_table {
            Some(table) => (table.name.clone(), true),
            None => locate(connection, &wanted).await?,
        };
        let mut renamed_from = None;
        if !exists {
            let has_written =
                self.is_batch_stored || delivery.group_has_written(&wanted.to_string());
            let had_rows =
                self.was_prepared || (has_written && !start_state.is_unrepaired(&shape.name));
            check_not_dropped(start_state, &wanted, shape, had_rows)?;
            renamed_from =
                self.create_or_rename(connection, &name, old_name.as_ref(), shape).await?;
            // The server may keep the name in lower case.
            (name, _) = locate(connection, &wanted).await?;
        } else if let Some(old) = &old_name
            && let (old, false) = locate(connection, old).await?
        {
            // An earlier run has renamed the table, and may have stopped right after that.
            renamed_from = Some(old);
        }
        if let Some(old) = old_source.as_ref().filter(|_| renamed_from.is_some()) {
            start_state.journal.save_renamed(old, Some(&shape.name))?;
            let copied = self.copied(old)?;
            if copied != CopiedDefinition::default() {
                self.save_copied(&shape.name, &copied)?;
                self.save_copied(old, &CopiedDefinition::default())?;
            }
        }
        if start_state.journal.renamed_to(&shape.name)?.is_some() {
            start_state.journal.save_renamed(&shape.name, None)?;
        }
        let is_new = !exists && old_name.is_none();
        let schema = match plain_table {
            Some(schema) => schema,
            None => connection.read_schema(&name).await?,
        };
        if !settings.allow_triggers && !is_new && !is_plain {
            catalog::check_no_triggers(connection, &name).await?;
        }
        // If the table was missing, its registered writers wrote to one that has been dropped.
        let others = if exists { registry.other_writers(&name, start_state) } else { Vec::new() };
        let writer = TargetWriter::new(&start_state.pipeline, &settings.options.policy);
        writer.check_no_overlap(&others, &name.to_string())?;
        if exists && !start_state.is_unrepaired(&shape.name) {
            let registered = registry.of(&name).map(|registration| &registration.writer);
            writer.check_same_shard(registered, &name.to_string())?;
        }
        let previous = start_state.journal.shape(old_source.as_ref().unwrap_or(&shape.name))?;
        let mut staging = None;
        if exists && others.is_empty() && start_state.is_unrepaired(&shape.name) {
            let (target, previous) = (&schema, previous.as_ref());
            staging = KeyChange { settings, start_state, target, shape, previous }
                .stage(connection)
                .await?;
        }
        let mut schema = match &staging {
            Some(staging) => connection.read_schema(staging).await?,
            None => schema,
        };
        if !self.is_batch_stored {
            evolve::check_not_stale(connection, &schema, shape).await?;
        }
        let (mut copied, mut is_altered) = (self.copied(&shape.name)?, false);
        copied.follow_renames(shape);
        let plan = loop {
            let evolution = SchemaEvolution {
                schema: &schema,
                shape,
                previous: previous.as_ref().filter(|_| !is_new),
                options: &settings.options,
                copied: &copied,
                has_other_writers: !others.is_empty(),
                has_workers: start_state.has_other_workers,
            };
            let plan = evolution.plan(connection).await?;
            self.record_widened_columns(shape, old_source.as_ref(), &plan.widened_columns)?;
            copied.types.retain(|name, _| !plan.retyped_columns.contains(name));
            self.save_copied(&shape.name, &copied)?;
            if !plan.check::<D>(&schema.name, &settings.options)? {
                break plan;
            }
            let mut is_done = true;
            if let Err(error) = connection.alter_table(&schema.name, &plan.clauses).await {
                clear_indexes_after(
                    error,
                    connection,
                    &schema,
                    &plan.redefined_columns,
                    &mut copied,
                )
                .await?;
                is_done = false;
            }
            (schema, is_altered) = (connection.read_schema(&schema.name).await?, true);
            if is_done {
                break plan;
            }
        };
        connection.invalidate_statements();
        let mut table =
            TableMapping::new(connection, shape, &schema, settings)?.with_copied(&schema, copied);
        let missing = &table.missing_columns;
        ensure!(missing.is_empty(), "{name} has no column {}", missing.join(", "));
        table.has_other_writers.set(!others.is_empty());
        table.replaces = staging.map(|_| name.clone());
        table.needs_read_back.set(!is_new && !settings.allow_triggers);

        if !start_state.has_other_workers {
            let old_target = old_name.as_ref().map(TargetName::to_string);
            let is_listed = (registry.of(&name))
                .any(|registration| registration.writer.pipeline == writer.pipeline);
            let found = FoundTarget {
                shape,
                name: &wanted.to_string(),
                old_name: old_target.as_deref(),
                others: &others,
                is_listed,
            };
            let has_rows = async || catalog::has_row(connection, &name, "TRUE").await;
            delivery.ownership().track(found, has_rows).await?;
        }
        table.registry_entry =
            Some(self.register(connection, &writer, &name, exists, renamed_from).await?);
        for (old, new) in &plan.moved_columns {
            TableWriter::new(connection, &table, delivery).move_values(old, new).await?;
        }

        // A dropped column's type matters if its name comes back.
        let mut remembered = shape.clone();
        remembered
            .columns
            .extend(evolve::dropped_columns(shape, previous.as_ref()).into_iter().cloned());
        if is_altered {
            start_state.journal.save_shape(&remembered)?;
        } else if previous.as_ref() != Some(&remembered) {
            start_state.journal.save_shape_unsynced(&remembered)?;
        }
        Ok(table)
    }

    /// Adds to the columns that a backfill is to narrow, and follows their renames.
    fn record_widened_columns(
        &self,
        shape: &Shape,
        old_source: Option<&TableName>,
        added: &[String],
    ) -> Result<()> {
        let journal = &self.start_state.journal;
        let earlier = journal.widened_columns(old_source.unwrap_or(&shape.name))?;
        let is_widened = |column: &&Column| {
            let mut names = column.renamed_from.iter().chain([&column.name]);
            added.contains(&column.name) || names.any(|name| earlier.contains(name))
        };
        let all = shape.columns.iter().filter(is_widened).map(|column| column.name.clone());
        let all: Vec<String> = all.collect();
        match all != earlier || old_source.is_some() {
            true => journal.save_widened_columns(&shape.name, &all),
            false => Ok(()),
        }
    }

    fn copied(&self, table: &TableName) -> Result<CopiedDefinition> {
        Ok(self.start_state.journal.copied_definition(table)?.unwrap_or_default())
    }

    fn save_copied(&self, table: &TableName, copied: &CopiedDefinition) -> Result<()> {
        match self.copied(table)? == *copied {
            true => Ok(()),
            false => self.start_state.journal.save_copied_definition(table, copied),
        }
    }

    async fn create<D: Dialect>(
        &self,
        connection: &mut D,
        name: &TargetName,
        shape: &Shape,
    ) -> Result<()> {
        let (options, mut copied) = (&self.settings.options, CopiedDefinition::default());
        let columns = catalog::column_definitions(connection, shape, options)?;
        // Only the pipeline that made a table can loosen it, and shards share theirs.
        let is_shard =
            options.policy.owned_scope.as_ref().is_some_and(|scope| scope.iter().next().is_some());
        if options.policy.schema_changes == SchemaChanges::Evolve
            && !is_shard
            && let Some(details) = self.source.of(&shape.name).await
        {
            copied = CopiedDefinition::new::<D>(details, (shape, &columns), name, self.settings);
        }
        // After a crash the table may get a later shape first, and must then follow from this one.
        let journal = &self.start_state.journal;
        journal.save_shape(shape)?;
        loop {
            self.save_copied(&shape.name, &copied)?;
            let definition = catalog::table_definition::<D>(shape, &columns, &copied, options);
            match catalog::create_table(connection, name, &definition).await {
                Err(error)
                    if !copied.types.is_empty()
                        && D::classify(&error) == Some(ErrorClass::Other) =>
                {
                    warn!(
                        "{name} gets general types, as the server refuses its source's: {}",
                        error.root_cause()
                    );
                    copied.types.clear();
                }
                // The user may now create it by hand.
                Err(error) if !is_transient::<D>(&error) => {
                    return journal.forget_shape(&shape.name).and(Err(error));
                }
                outcome => return outcome,
            }
        }
    }

    /// Returns the old name of the table that it renamed, if any.
    async fn create_or_rename(
        &self,
        connection: &mut impl Dialect,
        name: &TargetName,
        old_name: Option<&TargetName>,
        shape: &Shape,
    ) -> Result<Option<TargetName>> {
        let options = &self.settings.options;
        let Some(old) = old_name else {
            return self.create(connection, name, shape).await.map(|()| None);
        };
        let (old, exists) = locate(connection, old).await?;
        ensure!(
            exists,
            "{old} is gone, and the source has renamed its table. Put it back, or {RESYNC}"
        );
        if let Some(other) = self.registry.other_writers(&old, self.start_state).first() {
            bail!(
                "the source has renamed the table of {old}, to which the pipeline {} writes too. Give \
                 the table its old name with the rename plugin; then {RESYNC}",
                other.pipeline
            );
        }
        evolve::rename_table(connection, &old, name, options).await.map(|()| Some(old))
    }

    /// Registers the pipeline as a writer of the table, and deletes the entries that are obsolete.
    async fn register<D: Dialect>(
        &self,
        connection: &mut D,
        writer: &TargetWriter,
        name: &TargetName,
        existed: bool,
        renamed_from: Option<TargetName>,
    ) -> Result<RegistryEntry> {
        let entry = RegistryEntry::new(self.position_table, &writer.pipeline, name);
        let is_ours = |found: &&Registration| found.writer.pipeline == writer.pipeline;
        let under_old_name = renamed_from.iter().flat_map(|old| self.registry.of(old));
        let mut ours = self.registry.of(name).filter(|_| existed).filter(is_ours);
        if !ours.clone().any(|found| found.entry == entry && found.writer == *writer) {
            let previous = ours.next().or_else(|| under_old_name.clone().find(is_ours));
            let row_count = previous.map_or(0, |found| found.row_count);
            entry.write(connection, &writer.scope, row_count).await?;
        }
        for found in self.registry.of(name).chain(under_old_name) {
            if !is_ours(&found) && self.start_state.replaces().contains(&found.writer.pipeline) {
                found.entry.delete(connection).await?;
            } else if found.entry != entry && (is_ours(&found) || !existed) {
                ignore_inaccessible::<D>(found.entry.delete(connection).await)?;
            }
        }
        Ok(entry)
    }
}

/// Refuses to create a table again that has had rows, by the checkpoint or as `had_rows` says.
/// `wanted` is its name from the settings.
pub fn check_not_dropped(
    start_state: &SinkStartState,
    wanted: &TargetName,
    shape: &Shape,
    had_rows: bool,
) -> Result<()> {
    let is_recorded = start_state.record.targets.contains(&wanted.to_string());
    let had_rows = had_rows || (is_recorded && !start_state.is_unrepaired(&shape.name));
    ensure!(
        !had_rows || start_state.journal.renamed_to(&shape.name)?.is_some(),
        "{wanted} is gone, and with it the rows written so far. Put it back, or {RESYNC}"
    );
    Ok(())
}
