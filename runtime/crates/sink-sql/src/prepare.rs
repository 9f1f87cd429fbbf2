//! Makes a table's target ready for its rows, or says why it cannot take them.

use anyhow::{Result, bail, ensure};
use cdc_core::RESYNC;
use cdc_mysql_client as mysql_client;
use cdc_sink_kit::ownership::{FoundTarget, TargetWriter};
use cdc_sink_kit::{Delivery, SinkHistory};
use plugin_sdk::{Shape, TableName};

use crate::evolve::Evolution;
use crate::layout::Layout;
use crate::link::{Link, Name};
use crate::registry::{Entry, Registered, Registry};
use crate::table::Table;
use crate::writer::Writer;
use crate::{Settings, create, evolve, layout, registry};

pub struct Preparer<'p> {
    pub settings: &'p Settings,
    pub history: &'p SinkHistory,
    pub position_table: &'p Name,
    pub registry: &'p Registry,
    pub delivery: &'p Delivery<'p>,
    /// An earlier run has written the batch.
    pub is_covered: bool,
    /// This run has prepared the table before.
    pub is_known: bool,
}

impl Preparer<'_> {
    pub async fn prepare(&self, link: &mut Link, shape: &Shape) -> Result<Table> {
        let Self { settings, history, delivery, .. } = *self;
        let old_table =
            shape.renamed_from.as_ref().map(|old| TableName::new(&shape.name.schema, old));
        let (wanted, old_name) =
            (settings.target(&shape.name), old_table.as_ref().map(|old| settings.target(old)));
        let (mut name, exists) = link.locate(&wanted).await?;
        let mut moved_from = None;
        if !exists {
            moved_from = self.create(link, (&wanted, &name), old_name.as_ref(), shape).await?;
            // The server may keep the name in lower case.
            (name, _) = link.locate(&wanted).await?;
        } else if let Some(old) = &old_name
            && let (old, false) = link.locate(old).await?
        {
            // An earlier run has renamed it, and may have got no further.
            moved_from = Some(old);
        }
        if let Some(old) = old_table.as_ref().filter(|_| moved_from.is_some()) {
            history.journal.note_renamed(old, Some(&shape.name))?;
        }
        if history.journal.renamed_to(&shape.name)?.is_some() {
            history.journal.note_renamed(&shape.name, None)?;
        }
        let is_new = !exists && old_name.is_none();
        let layout = Layout::read(link, &name).await?;
        if !settings.allow_triggers && !is_new {
            layout::check_no_triggers(link, &name).await?;
        }
        // Those that are listed for a missing table wrote to one that has been dropped.
        let others = if exists { other_writers(self.registry, &name, history) } else { Vec::new() };
        let writer = TargetWriter::new(&history.pipeline, &settings.options.policy);
        writer.check_beside(&others, &name.to_string())?;
        if exists && history.takes_over_at.is_none() {
            writer.check_same_shard(
                self.registry.of(&name).map(|found| &found.writer),
                &name.to_string(),
            )?;
        }
        if !self.is_covered {
            evolve::check_not_stale(link, &name, &layout, shape).await?;
        }

        let earlier = history.journal.shape(old_table.as_ref().unwrap_or(&shape.name))?;
        let evolution = Evolution {
            name: &name,
            layout: &layout,
            shape,
            earlier: earlier.as_ref().filter(|_| !is_new),
            options: &settings.options,
            has_other_writers: !others.is_empty(),
            is_workers: history.is_shared,
        };
        let plan = evolution.plan(link).await?;
        let is_altered = plan.apply(link, &name, &settings.options).await?;
        link.forget_statements();
        let layout = if is_altered { Layout::read(link, &name).await? } else { layout };
        let mut table = Table::new(name.clone(), shape, (&layout, link), settings)?;
        ensure!(table.lacking.is_empty(), "{name} has no column {}", table.lacking.join(", "));
        table.has_other_writers.set(!others.is_empty());
        table.awaits_read_back.set(!is_new && !settings.allow_triggers);

        if !history.is_shared {
            let (target, old_target) = (wanted.to_string(), old_name.as_ref().map(Name::to_string));
            let is_listed =
                self.registry.of(&name).any(|found| found.writer.pipeline == writer.pipeline);
            let found = FoundTarget {
                shape,
                name: &target,
                old_name: old_target.as_deref(),
                others: &others,
                is_listed,
            };
            delivery.ownership().track(found, async || link.has_row(&name, "TRUE").await).await?;
        }
        table.entry = Some(self.register(link, &writer, (&name, exists), moved_from).await?);
        for (old, new) in &plan.moved_columns {
            Writer::new(link, &table, delivery).move_values(old, new).await?;
        }

        // A dropped column's type matters if its name comes back.
        let mut remembered = shape.clone();
        remembered
            .columns
            .extend(evolve::dropped_columns(shape, earlier.as_ref()).into_iter().cloned());
        if is_altered {
            history.journal.save_shape(&remembered)?;
        } else if earlier.as_ref() != Some(&remembered) {
            history.journal.note_shape(&remembered)?;
        }
        Ok(table)
    }

    /// `wanted` is the name as the settings spell it. Returns the table that it renamed, if any.
    async fn create(
        &self,
        link: &mut Link,
        (wanted, name): (&Name, &Name),
        old_name: Option<&Name>,
        shape: &Shape,
    ) -> Result<Option<Name>> {
        let (target, options) = (wanted.to_string(), &self.settings.options);
        let was_filled = self.is_covered
            || self.is_known
            || self.history.record.targets.contains(&target)
            || self.delivery.group_has_filled(&target);
        ensure!(
            !was_filled || self.history.journal.renamed_to(&shape.name)?.is_some(),
            "{wanted} is gone, and with it the rows written so far. Put it back, or {RESYNC}"
        );
        let Some(old) = old_name else {
            link.create(name, &create::definition(shape, options, link.key_collation)?).await?;
            return Ok(None);
        };
        let (old, exists) = link.locate(old).await?;
        ensure!(
            exists,
            "{old} is gone, and the source has renamed its table. Put it back, or {RESYNC}"
        );
        if let Some(other) = other_writers(self.registry, &old, self.history).first() {
            bail!(
                "the source has renamed the table of {old}, to which the pipeline {} writes too. Give \
                 the table its old name with the rename plugin; then {RESYNC}",
                other.pipeline
            );
        }
        evolve::rename_table(link, &old, name, options).await.map(|()| Some(old))
    }

    /// Enters the pipeline as a writer of the table, and takes out the entries that no longer hold.
    async fn register(
        &self,
        link: &mut Link,
        writer: &TargetWriter,
        (name, existed): (&Name, bool),
        moved_from: Option<Name>,
    ) -> Result<Entry> {
        let entry = Entry::new(self.position_table, &writer.pipeline, name);
        let is_own = |found: &&Registered| found.writer.pipeline == writer.pipeline;
        let under_old_name = moved_from.iter().flat_map(|old| self.registry.of(old));
        let mut own = self.registry.of(name).filter(|_| existed).filter(is_own);
        if !own.clone().any(|found| found.entry == entry && found.writer == *writer) {
            let counted = own.next().or_else(|| under_old_name.clone().find(is_own));
            entry.write(link, &writer.scope, counted.map_or(0, |found| found.rows)).await?;
        }
        for found in self.registry.of(name).chain(under_old_name) {
            if !is_own(&found) && self.history.replaces.contains(&found.writer.pipeline) {
                found.entry.delete(link).await?;
            } else if found.entry != entry && (is_own(&found) || !existed) {
                match found.entry.delete(link).await {
                    Err(error) if registry::is_out_of_reach(&error) => {}
                    outcome => outcome?,
                }
            }
        }
        Ok(entry)
    }
}

/// Reports, for all tables at once, what `prepare` would refuse and could not mend.
pub async fn check(
    link: &mut Link,
    settings: &Settings,
    history: Option<&SinkHistory>,
    shapes: &[Shape],
) -> Result<()> {
    let (registry, mut faults) = (Registry::read(link).await?, Vec::new());
    for shape in shapes {
        let (name, true) = link.locate(&settings.target(&shape.name)).await? else { continue };
        let check = async {
            let layout = Layout::read(link, &name).await?;
            if !settings.allow_triggers {
                layout::check_no_triggers(link, &name).await?;
            }
            let Some(history) = history else { return Ok(()) };
            let writer = TargetWriter::new(&history.pipeline, &settings.options.policy);
            writer.check_beside(&other_writers(&registry, &name, history), &name.to_string())?;
            // A table that has had rows may be about to follow some DDL.
            if history.journal.shape(&shape.name)?.is_some() {
                return Ok(());
            }
            let table = Table::new(name.clone(), shape, (&layout, link), settings)?;
            let types = table.columns.iter().try_for_each(|column| column.check_type());
            types.map_err(|error| error.context(name.to_string()))
        };
        match check.await {
            Err(error) if mysql_client::passes(&error) => return Err(error),
            outcome => faults.extend(outcome.err().map(|error| format!("{error:#}"))),
        }
    }
    ensure!(faults.is_empty(), "{}", faults.join("\n"));
    Ok(())
}

pub fn other_writers(registry: &Registry, name: &Name, history: &SinkHistory) -> Vec<TargetWriter> {
    let is_other =
        |writer: &&TargetWriter| writer.is_other_than(&history.pipeline, &history.replaces);
    registry.of(name).map(|found| &found.writer).filter(is_other).cloned().collect()
}
