//! Creates an index, or makes it fit its table's shape.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cdc_core::RESYNC;
use cdc_core::event::TableShapes;
use cdc_sink_kit::{SinkHistory, TransientError};
use jiff::SignedDuration;
use plugin_sdk::{Column, Shape, TableName};
use serde_json::json;
use tracing::info;

use crate::claim::{Claim, REPLACED};
use crate::client::Client;
use crate::definition::{Definition, path_of};
use crate::encode::Misfit;
use crate::index::Index;
use crate::plan::{Plan, Planner};
use crate::rebuild::{Marker, Rebuild};
use crate::{Settings, claim, index, mapping, plan};

const GC_DELETES: &str = "index.gc_deletes";
/// How long a delete must outweigh an earlier request that is still on its way, at least.
const LEAST_GC_DELETES: Duration = Duration::from_secs(600);
/// Each change to an index is followed by a new look at it. More mean that another writer undoes them.
const MOST_CHANGES: usize = 10;

pub struct Fitter<'f> {
    pub client: &'f Client,
    pub settings: &'f Settings,
    pub history: &'f SinkHistory,
    /// The index as this run last saw it.
    pub known: Option<&'f Definition>,
}

/// Why an index is fitted.
#[derive(Clone, Copy)]
pub enum Cause<'c> {
    /// The table's shape has come, with what it says of the latest DDL.
    Shape,
    /// The index has changed.
    Index,
    /// A field must be widened for this value.
    Value(&'c Misfit),
}

impl Fitter<'_> {
    /// An index that `was_filled` must exist.
    pub async fn prepare(
        &self,
        name: &str,
        shape: &Shape,
        was_filled: bool,
        mut cause: Cause<'_>,
    ) -> Result<Index> {
        let (client, claim) = (self.client, Claim::new(self.client, self.history));
        let (plain, options) = (TableShapes::without_ddl_marks(shape), &self.settings.options);
        for _ in 0..MOST_CHANGES {
            let Some(definition) = Definition::read(client, name).await? else {
                ensure!(
                    !was_filled,
                    "it is gone, and with it the documents written so far. Put it back, or {RESYNC}"
                );
                self.create(name, shape).await?;
                continue;
            };
            if let Some(marker) = Marker::of(&definition) {
                self.outlast(&marker, &claim, &definition).await?;
                continue;
            }
            let shape = if matches!(cause, Cause::Shape) { shape } else { &plain };
            let index = Index::new(name, definition, shape, options)?;
            self.settings.check_keeps_documents(&index)?;
            let shards = index.definition.history(client).await?;
            // In a resync it is in line only once it is mended.
            let is_in_line = self.history.takes_over_at.is_none();
            match self.known.map(|known| known.is_same_index(&index.definition)) {
                // Two claims at once may have lost this one, which is written again below.
                Some(true) => {}
                // A bulk request creates a missing index, which the next run must refuse too.
                Some(false) if is_in_line && !index.definition.has_writers() => {
                    claim.write(&index, REPLACED, true).await?;
                    continue;
                }
                _ if was_filled => claim.check_is_listed(&index).await?,
                _ => {}
            }
            claim.check(&index, &shards, was_filled).await?;
            // First, so that of two shards that migrate at once, one sees that both have.
            if claim.declare(&index).await? {
                continue;
            }
            let has_changed = self.fit_fields(&index, &claim, cause).await?
                || claim.write(&index, &shards, is_in_line).await?
                || self.raise_gc_deletes(&index.definition).await?;
            if !has_changed {
                return Ok(index);
            }
            cause = Cause::Index;
        }
        bail!(TransientError("another writer keeps changing it".into()))
    }

    async fn create(&self, name: &str, shape: &Shape) -> Result<()> {
        let created = async {
            let Some(old) = &shape.renamed_from else {
                // With no fields yet, so that those of a user's index template are kept.
                self.client.put(&path_of(name), &json!({})).await?;
                info!("created the index {name}");
                return Ok(());
            };
            let old =
                index::name(&self.settings.template, &TableName::new(&shape.name.schema, old))?;
            self.settings
                .options
                .policy
                .allow(&format!("give the index {old} the alias {name}"))?;
            let definition = Definition::read(self.client, &old).await?;
            let definition = definition.with_context(|| {
                format!(
                    "{old} is gone, and the source has renamed its table. Put it back, or {RESYNC}"
                )
            })?;
            self.client
                .put(&format!("{}/_alias{}", definition.path(), path_of(name)), &json!({}))
                .await?;
            info!("gave the index {old} the alias {name}");
            Ok(())
        };
        match created.await {
            // Another worker or pipeline was first.
            Err(_) if Definition::read(self.client, name).await?.is_some() => Ok(()),
            outcome => outcome,
        }
    }

    /// Undoes a rebuild that was cut off, and waits for one that is under way.
    async fn outlast(
        &self,
        marker: &Marker,
        claim: &Claim<'_>,
        definition: &Definition,
    ) -> Result<()> {
        let is_own = marker.writer == claim.writer && !self.history.is_shared;
        ensure!(
            is_own || marker.is_abandoned(),
            TransientError(format!("the pipeline {} is rebuilding it", marker.writer))
        );
        info!("undoing a rebuild of {} that was cut off", definition.name);
        marker.undo(self.client, definition).await
    }

    /// Returns whether it has changed the index.
    async fn fit_fields(&self, index: &Index, claim: &Claim<'_>, cause: Cause<'_>) -> Result<bool> {
        let (Index { shape, definition, options, .. }, journal) = (index, &self.history.journal);
        let earlier = earlier_shape(self.history, shape)?;
        let has_other_writers = claim.has_other_writers(definition);
        let planner = Planner {
            index,
            earlier: earlier.as_ref(),
            has_written: claim.has_written(definition),
            has_other_writers,
            other_columns: claim.other_columns(definition),
            applies_types: matches!(cause, Cause::Shape),
        };
        let plan = planner.plan();
        self.check_stored_values(index, plan.as_ref().map_or(&[], |plan| &plan.erased)).await?;
        let Plan { fields, mut retyped, mut renamed, erased, .. } = plan?;
        let mut mappings = definition.mappings.clone();
        fields.iter().for_each(|(path, field)| mapping::set(&mut mappings, path, field.clone()));
        if let Cause::Value(misfit @ Misfit { path, wider: Some(wider), .. }) = cause {
            mapping::set(&mut mappings, path, wider.clone());
            retyped.push(format!("map {path} as {wider}, since {misfit}"));
        }
        let has_new_key = claim.has_other_key(index) && self.history.takes_over_at.is_none();
        let is_empty = (has_new_key || !fields.is_empty() || !renamed.is_empty())
            && index.is_empty(self.client).await?;
        if is_empty {
            renamed.clear();
        }
        let rekeys = has_new_key && !is_empty;
        if rekeys {
            ensure!(
                !has_other_writers,
                "its ids were made from {}, and the key of {} is now ({}). Other pipelines or workers \
                 write to it too, so give all of them that key, and for each {RESYNC}",
                claim::stored_key(definition.meta(), &claim.writer),
                shape.name,
                shape.key.join(", ")
            );
            retyped.push(format!("make its ids from ({})", shape.key.join(", ")));
        }

        let added = json!({ "properties": fields });
        if !retyped.is_empty() {
            options.policy.allow(&format!(
                "reindex {} to {}",
                index.name,
                retyped.join(", and ")
            ))?;
        } else if !fields.is_empty() && (!is_empty || (earlier.is_some() && planner.has_written)) {
            options.policy.allow(&format!("PUT {}/_mapping {added}", index.name))?;
        }
        retyped.extend(renamed.iter().map(|(from, to)| format!("rename {from} to {to}")));
        if !retyped.is_empty() {
            let purpose = retyped.join(", and ");
            info!("rebuilding {} to {purpose}", index.name);
            let drops_misfits = self.history.takes_over_at.is_some()
                && !has_other_writers
                && !options.policy.keeps_rows();
            let (client, writer, renamed) = (self.client, claim.writer.clone(), &renamed);
            let (name, asked_name) = (&index.name, definition.name.clone());
            let definition = Definition { asked_name, ..definition.clone() };
            let original = &Index::new(&definition.name.clone(), definition, shape, options)?;
            let rebuild = Rebuild {
                client,
                name,
                original,
                writer,
                mappings,
                renamed,
                erased,
                rekeys,
                drops_misfits,
            };
            rebuild.run().await.with_context(|| format!("to {purpose}"))?;
        } else if !fields.is_empty() {
            self.client.put(&format!("{}/_mapping", index.path), &added).await?;
        }
        if matches!(cause, Cause::Shape) {
            let mut known = shape.clone();
            known.columns = plan::with_dropped(
                &shape.columns,
                earlier.as_ref().map_or(&[], |earlier| &earlier.columns),
            );
            if earlier.as_ref() != Some(&known) {
                journal.note_shape(&known)?;
            }
        }
        Ok(!retyped.is_empty() || !fields.is_empty())
    }

    /// Stops where DDL has given rows values that no event has brought.
    /// The `erased` fields are about to lose theirs.
    async fn check_stored_values(&self, index: &Index, erased: &[String]) -> Result<()> {
        let Index { shape, fields, mappings, .. } = index;
        let columns = || shape.columns.iter().zip(fields).filter(|(column, _)| !column.untyped);
        // First, because the remedy for a missing field would not cure this.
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

    /// The server forgets a delete's version after a minute, which is less than a request may take.
    async fn raise_gc_deletes(&self, definition: &Definition) -> Result<bool> {
        let least = LEAST_GC_DELETES.max(self.client.timeout.saturating_mul(5));
        if definition
            .setting(GC_DELETES)
            .and_then(parse_duration)
            .is_some_and(|set| set.as_secs() >= least.as_secs())
        {
            return Ok(false);
        }
        let setting = json!({ GC_DELETES: format!("{}s", least.as_secs()) });
        self.client.put(&format!("{}/_settings", definition.path()), &setting).await.map(|()| true)
    }
}

/// What the table's index was last made to fit, under its present name or the one before.
pub fn earlier_shape(history: &SinkHistory, shape: &Shape) -> Result<Option<Shape>> {
    match (history.journal.shape(&shape.name)?, &shape.renamed_from) {
        (None, Some(old)) => history.journal.shape(&TableName::new(&shape.name.schema, old)),
        (earlier, _) => Ok(earlier),
    }
}

fn parse_duration(text: &str) -> Option<Duration> {
    match text.strip_suffix('d') {
        Some(days) => Some(Duration::from_secs(days.parse::<u64>().ok()?.saturating_mul(86_400))),
        None => text.parse::<SignedDuration>().ok()?.try_into().ok(),
    }
}
