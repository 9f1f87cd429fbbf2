//! Creates an index, or evolves it to match its table's shape.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::RESYNC;
use cdc_core::event::TableShapes;
use cdc_sink_kit::{SinkStartState, TransientError};
use jiff::SignedDuration;
use plugin_sdk::{Column, Shape, TableName};
use serde_json::json;
use tracing::info;

use crate::client::Client;
use crate::definition::{IndexDefinition, url_path};
use crate::encode::ValueMismatch;
use crate::index::TargetIndex;
use crate::plan::{MappingPlan, MappingPlanner};
use crate::rebuild::{Rebuild, RebuildMarker};
use crate::writer_meta::{REPLACED, WriterMeta};
use crate::{IndexOptions, index, mapping, plan, writer_meta};

const GC_DELETES: &str = "index.gc_deletes";
/// The minimum time for which the server must remember a delete, so that an earlier request that is
/// still in flight cannot undo it.
const MIN_GC_DELETES: Duration = Duration::from_secs(600);
/// The index is read again after each change. More changes than this mean that another writer is
/// undoing them.
const MAX_CHANGES: usize = 10;

pub struct IndexEvolver<'f> {
    pub client: &'f Client,
    pub index_options: &'f IndexOptions,
    pub start_state: &'f SinkStartState,
    /// The index as this run last saw it.
    pub known: Option<&'f IndexDefinition>,
}

/// Why an index is being checked and evolved.
#[derive(Clone, Copy)]
pub enum EvolveReason<'c> {
    /// The table's shape has arrived, with the marks of its latest DDL.
    Shape,
    /// The index has changed on the server.
    IndexChanged,
    /// A field must be widened for this value.
    Value(&'c ValueMismatch),
}

impl IndexEvolver<'_> {
    /// Returns the index once it matches the shape. An index that `was_written` must already exist.
    pub async fn prepare(
        &self,
        name: &str,
        shape: &Shape,
        was_written: bool,
        mut reason: EvolveReason<'_>,
    ) -> Result<TargetIndex> {
        let (client, writer_meta) = (self.client, WriterMeta::new(self.client, self.start_state));
        let (shape_without_ddl, options) =
            (TableShapes::without_ddl_marks(shape), &self.index_options.common);
        for _ in 0..MAX_CHANGES {
            let Some(definition) = IndexDefinition::read(client, name).await? else {
                ensure!(
                    !was_written,
                    "it is gone, and with it the documents written so far. Put it back, or {RESYNC}"
                );
                self.create(name, shape).await?;
                continue;
            };
            if let Some(marker) = RebuildMarker::of(&definition) {
                self.resolve_rebuild(&marker, &writer_meta, &definition).await?;
                continue;
            }
            let shape =
                if matches!(reason, EvolveReason::Shape) { shape } else { &shape_without_ddl };
            let index = TargetIndex::new(name, definition, shape, options)?;
            self.index_options.check_stores_documents_unchanged(&index)?;
            let shard_history = index.definition.shard_history(client).await?;
            let is_up_to_date = !self.start_state.is_unrepaired(&shape.name);
            match self.known.map(|known| known.is_same_index(&index.definition)) {
                // A concurrent update of `_meta` may have dropped this pipeline's entry. It is
                // written again below.
                Some(true) => {}
                // A bulk request may have created it. Mark it, so that the next run fails too.
                Some(false) if is_up_to_date && !index.definition.has_writers() => {
                    writer_meta.register(&index, REPLACED, true).await?;
                    continue;
                }
                _ if was_written => writer_meta.check_is_listed(&index).await?,
                _ => {}
            }
            writer_meta.check(&index, &shard_history, was_written).await?;
            // Declared first, so that of two shards that migrate at once, one sees both.
            if writer_meta.declare_columns(&index).await? {
                continue;
            }
            let has_changed = self.evolve_fields(&index, &writer_meta, reason).await?
                || writer_meta.register(&index, &shard_history, is_up_to_date).await?
                || self.raise_gc_deletes(&index.definition).await?;
            if !has_changed {
                return Ok(index);
            }
            reason = EvolveReason::IndexChanged;
        }
        bail!(TransientError("another writer keeps changing it".into()))
    }

    async fn create(&self, name: &str, shape: &Shape) -> Result<()> {
        let created = async {
            let Some(old) = previous_name(shape) else {
                // Create it with no fields, so that those of a user's index template are kept.
                self.client.put(&url_path(name), &json!({})).await?;
                info!("created the index {name}");
                return Ok(());
            };
            let old = index::name(&self.index_options.name_template, &old)?;
            let policy = &self.index_options.common.policy;
            policy.check_schema_change(&format!("give the index {old} the alias {name}"))?;
            let definition = IndexDefinition::read(self.client, &old).await?;
            let definition = definition.with_context(|| {
                format!(
                    "{old} is gone, and the source has renamed its table. Put it back, or {RESYNC}"
                )
            })?;
            self.client
                .put(&format!("{}/_alias{}", definition.path(), url_path(name)), &json!({}))
                .await?;
            info!("gave the index {old} the alias {name}");
            Ok(())
        };
        match created.await {
            // Another worker or pipeline created it first.
            Err(_) if IndexDefinition::read(self.client, name).await?.is_some() => Ok(()),
            outcome => outcome,
        }
    }

    /// Undoes an interrupted rebuild. A rebuild that is still running gives a transient error.
    async fn resolve_rebuild(
        &self,
        marker: &RebuildMarker,
        writer_meta: &WriterMeta<'_>,
        definition: &IndexDefinition,
    ) -> Result<()> {
        let is_this_writer =
            marker.writer == writer_meta.writer && !self.start_state.has_other_workers;
        ensure!(
            is_this_writer || marker.is_abandoned(),
            TransientError(format!("the pipeline {} is rebuilding it", marker.writer))
        );
        info!("undoing a rebuild of {} that was cut off", definition.name);
        marker.undo(self.client, definition).await
    }

    /// Adds the missing fields, or rebuilds the index if existing ones must change. Returns whether
    /// it changed the index.
    async fn evolve_fields(
        &self,
        index: &TargetIndex,
        writer_meta: &WriterMeta<'_>,
        reason: EvolveReason<'_>,
    ) -> Result<bool> {
        let (TargetIndex { shape, definition, options, .. }, journal) =
            (index, &self.start_state.journal);
        let previous = previous_shape(self.start_state, shape)?;
        let has_other_writers = writer_meta.has_other_writers(definition);
        let planner = MappingPlanner {
            index,
            previous: previous.as_ref(),
            has_written: writer_meta.has_written(definition),
            has_other_writers,
            other_columns: writer_meta.other_columns(definition),
            applies_types: matches!(reason, EvolveReason::Shape),
        };
        let plan = planner.plan();
        self.check_stored_values(index, plan.as_ref().map_or(&[], |plan| &plan.erased)).await?;
        let MappingPlan { fields, mut rebuild_reasons, mut renamed, erased, .. } = plan?;
        let mut mappings = definition.mappings.clone();
        fields.iter().for_each(|(path, field)| mapping::set(&mut mappings, path, field.clone()));
        if let EvolveReason::Value(mismatch @ ValueMismatch { path, wider: Some(wider), .. }) =
            reason
        {
            mapping::set(&mut mappings, path, wider.clone());
            rebuild_reasons.push(format!("map {path} as {wider}, since {mismatch}"));
        }
        let has_new_key =
            writer_meta.has_other_key(index) && !self.start_state.is_unrepaired(&shape.name);
        let is_empty = (has_new_key || !fields.is_empty() || !renamed.is_empty())
            && index.is_empty(self.client).await?;
        if is_empty {
            renamed.clear();
        }
        let changes_ids = has_new_key && !is_empty;
        if changes_ids {
            ensure!(
                !has_other_writers,
                "its ids were made from {}, and the key of {} is now ({}). Other pipelines or workers \
                 write to it too, so give all of them that key, and for each {RESYNC}",
                writer_meta::stored_key(definition.meta(), &writer_meta.writer),
                shape.name,
                shape.key.join(", ")
            );
            rebuild_reasons.push(format!("make its ids from ({})", shape.key.join(", ")));
        }

        let added = json!({ "properties": fields });
        if !rebuild_reasons.is_empty() {
            let purpose = rebuild_reasons.join(", and ");
            options.policy.check_schema_change(&format!("reindex {} to {purpose}", index.name))?;
        } else if !fields.is_empty() && (!is_empty || (previous.is_some() && planner.has_written)) {
            options.policy.check_schema_change(&format!("PUT {}/_mapping {added}", index.name))?;
        }
        rebuild_reasons.extend(renamed.iter().map(|(from, to)| format!("rename {from} to {to}")));
        if !rebuild_reasons.is_empty() {
            let purpose = rebuild_reasons.join(", and ");
            info!("rebuilding {} to {purpose}", index.name);
            let drops_mismatched_values = self.start_state.is_unrepaired(&shape.name)
                && !has_other_writers
                && !options.policy.keeps_deleted_rows();
            let (client, writer, renamed) = (self.client, writer_meta.writer.clone(), &renamed);
            let (name, requested_name) = (&index.name, definition.name.clone());
            let definition = IndexDefinition { requested_name, ..definition.clone() };
            let original = &TargetIndex::new(&definition.name.clone(), definition, shape, options)?;
            let rebuild = Rebuild {
                client,
                name,
                original,
                writer,
                mappings,
                renamed,
                erased,
                changes_ids,
                drops_mismatched_values,
            };
            rebuild.run().await.with_context(|| format!("to {purpose}"))?;
        } else if !fields.is_empty() {
            self.client.put(&format!("{}/_mapping", index.path), &added).await?;
        }
        if matches!(reason, EvolveReason::Shape) {
            let old_columns = previous.as_ref().map_or(&[][..], |previous| &previous.columns);
            let mut known = shape.clone();
            known.columns = plan::with_dropped(&shape.columns, old_columns);
            if previous.as_ref() != Some(&known) {
                journal.save_shape_unsynced(&known)?;
            }
        }
        Ok(!rebuild_reasons.is_empty() || !fields.is_empty())
    }

    /// Fails if DDL has changed the source's rows without any events. The `erased` fields are about
    /// to lose their stored values.
    async fn check_stored_values(&self, index: &TargetIndex, erased: &[String]) -> Result<()> {
        let TargetIndex { shape, fields, mappings, .. } = index;
        let columns = || shape.columns.iter().zip(fields).filter(|(column, _)| !column.untyped);
        // This is checked first, because the remedy for a missing field would not fix it.
        let is_wrong = |(column, field): &(&Column, &String)| {
            let starts_null = !column.backfilled && column.renamed_from.is_none();
            column.stale
                && mappings.contains_key(*field)
                && !(starts_null && erased.contains(field))
        };
        if let Some((_, field)) = columns().find(is_wrong) {
            ensure!(
                index.is_empty(self.client).await?,
                "after the source's DDL, the stored documents hold the wrong values in {field}; {RESYNC}"
            );
        }
        if let Some((column, _)) =
            columns().find(|(column, field)| column.backfilled && !mappings.contains_key(*field))
        {
            ensure!(
                index.is_empty(self.client).await?,
                "{} of {} was added with a default, which older rows got with no event, and the \
                 stored documents lack it. Give it to them with _update_by_query and run again, or {RESYNC}",
                column.name,
                shape.name
            );
        }
        Ok(())
    }

    /// By default the server forgets a delete's version after a minute, which is less than a
    /// request may take. Returns whether it changed the setting.
    async fn raise_gc_deletes(&self, definition: &IndexDefinition) -> Result<bool> {
        let minimum = MIN_GC_DELETES.max(self.client.timeout.saturating_mul(5));
        let current = definition.setting(GC_DELETES).and_then(parse_duration);
        if current.is_some_and(|current| current.as_secs() >= minimum.as_secs()) {
            return Ok(false);
        }
        let setting = json!({ GC_DELETES: format!("{}s", minimum.as_secs()) });
        definition.put_settings(self.client, setting).await.map(|()| true)
    }
}

/// The shape that the index was last evolved to, under the table's current or previous name.
pub fn previous_shape(start_state: &SinkStartState, shape: &Shape) -> Result<Option<Shape>> {
    match (start_state.journal.shape(&shape.name)?, previous_name(shape)) {
        (None, Some(old)) => start_state.journal.shape(&old),
        (previous, _) => Ok(previous),
    }
}

/// The table's name before its latest DDL, if that renamed it.
pub fn previous_name(shape: &Shape) -> Option<TableName> {
    shape.renamed_from.as_ref().map(|old| TableName::new(&shape.name.schema, old))
}

fn parse_duration(text: &str) -> Option<Duration> {
    match text.strip_suffix('d') {
        Some(days) => Some(Duration::from_secs(days.parse::<u64>().ok()?.saturating_mul(86_400))),
        None => text.parse::<SignedDuration>().ok()?.try_into().ok(),
    }
}
