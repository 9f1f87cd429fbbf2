//! Compares the pipeline, at the start of a run, with what has filled its targets and its state.

use anyhow::{Error, Result, anyhow, bail};
use cdc_core::RESYNC;
use cdc_core::config::SourceName;
use cdc_store::{Backlog, Checkpoint};
use cdc_wasm_host::chain_spec;
use tracing::subscriber::{self, NoSubscriber};

use super::Impact;
use super::old_chain::Restored;
use crate::assembly::{Assembly, EditEffect};
use crate::backfill::pipeline_digest;
use crate::resume::check_has_state;

impl Assembly {
    /// Sets [`Self::edit`]. It changes the checkpoint only in memory.
    pub fn review_edit(&mut self) -> Result<()> {
        self.note_left_out_tables()?;
        let checkpoint = &self.stored.checkpoint;
        let has_run = self.stored.last_sequence() > 0 || checkpoint.pinned.is_some();
        let (applied, spec) = (
            checkpoint.applied.clone().or(checkpoint.pinned.clone()),
            chain_spec::to_spec(&self.transforms)?,
        );
        let (records, earlier) = (self.chain.records(), &checkpoint.transforms);
        let has_changed = has_run
            && applied.as_ref().map_or_else(
                || {
                    earlier.len() != records.len()
                        || !earlier.iter().zip(&records).all(|(old, new)| old.same_as(new))
                },
                |applied| *applied != spec,
            );
        let restore = |assembly: &Self| assembly.restore(applied.as_ref()?).ok();
        let mut old = has_changed.then(|| restore(self)).flatten();
        let mut impact =
            if has_changed { self.impact_since(old.as_ref()) } else { Impact::default() };
        if self.source.is_shared() {
            // The source sends the rows again by itself, unless backfills are off.
            self.edit = EditEffect::Applied(if self.definition.backfills {
                Impact::default()
            } else {
                impact
            });
            return Ok(());
        }
        let early_misfit = has_changed.then(|| self.check_fits_before_ddl().err()).flatten();
        if let Some(old) = old.as_ref().filter(|_| early_misfit.is_some()) {
            // Even where no sink stores them, the edited transforms must not get these tables' log.
            impact.stale.extend(self.chain.stale_after(&old.chain));
        }
        let unfilled = self.unfilled_tables()?;
        // The others get all their targets filled anyway.
        let newly_unfilled = &unfilled - &self.stored.checkpoint.backfill.unrepaired;
        impact.stale.extend(newly_unfilled.iter().cloned());
        impact.stale.extend(self.tables_that_lose_a_source()?);
        impact.stale.extend(self.tables_that_take_over_a_target()?);
        let rezoned = self.tables_with_another_timezone();
        impact.stale.extend(rezoned.iter().cloned());
        let is_old_known =
            if has_changed { old.is_some() } else { self.stored.checkpoint.applied.is_some() };
        self.compare_with_targets(is_old_known, &mut impact)?;
        let has_new_readers = match has_changed {
            true => !unfilled.is_empty() || self.has_new_sink(),
            false => !newly_unfilled.is_empty() || self.has_new_sink(),
        };
        // A join's stored rows may have in clear what an edit masks, which no new target must get.
        let has_old_state = self.chain.keeps_state() && (has_changed || self.awaits_backfill());
        let must_withhold =
            self.stored.checkpoint.batch_end.is_some() && has_new_readers && has_old_state;
        if (impact.misfit.is_some() || must_withhold) && !has_changed {
            old = restore(self);
        }
        let (checkpoint, has_backlog) = (&self.stored.checkpoint, self.stored.has_backlog());
        let (record, backfills) = (&checkpoint.backfill, self.definition.backfills);
        let can_read_again = self.source.can_reopen() && self.options.print.is_none();
        let will_backfill = (backfills && can_read_again) || record.request.is_some();
        if let Some(misfit) = early_misfit.as_ref().filter(|_| !will_backfill) {
            bail!(
                "{misfit:#}. The edit needs DDL that the pipeline has yet to read. Run it as it was \
                 until it has caught up, and then make the edit, or {RESYNC}"
            );
        }
        let state_misfit = self.check_state_fits(old.as_ref(), has_changed).err();
        if let Some(misfit) = state_misfit.as_ref().filter(|_| !will_backfill) {
            bail!("{misfit:#}. Change it back, or {RESYNC}");
        }
        if backfills && record.request.is_none() {
            impact
                .check_can_backfill(can_read_again, &record.left_out.clone().unwrap_or_default())?;
        }
        // What the old transforms must finish after a crash is not for a new target.
        let is_unfinished =
            has_changed && checkpoint.pinned.is_some() && (checkpoint.split || has_backlog);
        let must_wait = state_misfit.is_some()
            || early_misfit.is_some()
            || impact.misfit.is_some()
            || must_withhold
            || (is_unfinished && has_new_readers);
        let is_deferred = must_wait && will_backfill;
        let exposed = old.as_ref().filter(|_| is_deferred).and_then(|old| self.exposed_column(old));
        if let Some(column) = exposed.as_ref().filter(|_| record.request.is_none()) {
            self.check_may_skip_log(column)?;
        }
        if let Some(old) = old.as_ref().filter(|_| !is_deferred) {
            self.clear_columns_as_before_ddl(old, &mut impact);
        }
        let digest =
            record.repair.is_some().then(|| pipeline_digest(&self.definition)).transpose()?;
        let is_affected = is_deferred || !impact.stale.is_empty();
        // The sinks write with their new zones at once, even where the old transforms run on.
        Impact { stale: rezoned, ..Impact::default() }.record(&mut self.stored.checkpoint);
        let zones = self
            .router
            .routes()
            .iter()
            .map(|route| (route.name.clone(), route.policy.timezone.clone()));
        self.stored.checkpoint.sink_timezones = zones.collect();
        let record = &mut self.stored.checkpoint.backfill;
        record
            .repair
            .take_if(|repair| is_affected || Some(&repair.pipeline_digest) != digest.as_ref());
        let is_halted = (record.is_state_incomplete && record.repair.is_none())
            || (record.request.is_some() && self.stored.checkpoint.batch_end.is_none());
        self.edit = match old.filter(|_| is_deferred && !is_halted && exposed.is_none()) {
            Some(old) if check_has_state(&self.stored.checkpoint, &old.chain.records()).is_ok() => {
                self.run_old_chain(old)?;
                EditEffect::Deferred(impact)
            }
            _ if is_deferred || is_halted => EditEffect::Halted(impact),
            _ => {
                self.router.stale.extend(impact.stale.iter().cloned());
                EditEffect::Applied(impact)
            }
        };
        Ok(())
    }

    fn note_left_out_tables(&mut self) -> Result<()> {
        let mut removed =
            cdc_source_kit::stored_source_names(&Backlog(self.store.clone()).notes()?);
        self.definition.file()?.sources.iter().for_each(|source| _ = removed.remove(&source.name));
        let (has_run, checkpoint) = (self.stored.last_sequence() > 0, &mut self.stored.checkpoint);
        let mut tables = match checkpoint.batch_end {
            Some(_) => checkpoint.source_tables.clone(),
            None => self.inputs.shapes.iter().map(|shape| shape.name.clone()).collect(),
        };
        tables.retain(|table| self.source.skips_snapshot_of(table));
        // `start` counts until something has been read, and a source that comes back takes a snapshot.
        let left_out = &mut checkpoint.backfill.left_out;
        left_out.take_if(|_| !has_run);
        left_out
            .get_or_insert(tables)
            .retain(|table| SourceName::resolve(&removed, table).0.is_empty());
        Ok(())
    }

    fn has_new_sink(&self) -> bool {
        self.router
            .routes()
            .iter()
            .any(|route| !self.stored.checkpoint.sinks.contains_key(&route.name))
    }

    /// Whether an earlier edit's backfill has yet to take over.
    fn awaits_backfill(&self) -> bool {
        let Checkpoint { stale, backfill, .. } = &self.stored.checkpoint;
        backfill.repair.is_none() && !stale.is_subset(&backfill.given_up)
    }

    fn check_state_fits(&self, old: Option<&Restored>, has_changed: bool) -> Result<(), Error> {
        let checkpoint = &self.stored.checkpoint;
        check_has_state(checkpoint, &self.chain.records())?;
        if let Some(old) =
            old.filter(|_| checkpoint.batch_end.is_some() || checkpoint.pinned.is_some())
        {
            self.chain.check_state_fits(&old.chain)?;
        }
        if has_changed && self.chain.keeps_state() {
            let _quiet = subscriber::set_default(NoSubscriber::new());
            // The plugin's own remedy is a resync, which this may be about to do.
            let checked = self.chain.check_shapes(self.inputs.initial_shapes.clone(), &self.store);
            checked.map_err(|error| {
                anyhow!(
                    "{}",
                    format!("{error:#}").split("; run `cdc-run resync`").next().unwrap_or_default()
                )
            })?;
        }
        Ok(())
    }
}
