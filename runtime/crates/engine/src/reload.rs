//! Prepares an edited pipeline beside the running one. It swaps changed transforms into the running
//! chain where that is enough, and otherwise has the supervisor start a new run.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use anyhow::{Context, Result, anyhow, bail, ensure};
use cdc_core::RESYNC;
use cdc_core::config::{TableSelector, WatchedFiles};
use cdc_core::event::TableShapes;
use cdc_source_kit::FullRowTables;
use cdc_store::{PluginArchive, Store, TransformRecord};
use cdc_wasm_host::{Chain, KnownTables, TransformConfig, chain_spec};
use parking_lot::Mutex;
use plugin_sdk::Shape;
use tracing::subscriber::{self, NoSubscriber};
use tracing::{info, warn};

use crate::assembler::Assembler;
use crate::assembly::{EditEffect, sink_start_state};
use crate::definition::Start;
use crate::edit::{Impact, Version};
use crate::options::Role;
use crate::supervisor::{Command, Commands};
use crate::transformer::{Input, PendingChain, SwapReply, SwapRequest};
use crate::watch::{Cause, Watch};
use crate::{Definition, Failure};

/// They say which pipeline this is, and how the process serves it.
const RESTART_KEYS: [&str; 3] = ["name", "state_dir", "http"];

/// Outlives each run's reloader.
pub struct EditWatch {
    pub watch: Watch,
    /// As they were at the last edit that was taken or refused.
    pub files: WatchedFiles,
}

pub struct Reloader {
    /// It has the running definition, and this run's shutdown.
    pub assembler: Assembler,
    pub store: Store,
    /// Whether another run can follow this one in the same process.
    pub can_relaunch: bool,
    /// None where every edit needs a new run, as while a backfill repairs the targets.
    pub chain: Option<RunningChain>,
    pub commands: Commands,
}

pub struct RunningChain {
    pub records: Vec<TransformRecord>,
    /// As the source gave them at start.
    pub tables: Vec<Shape>,
    /// The source's tables as they have come to the chain.
    pub shapes: Arc<Mutex<TableShapes>>,
    pub storing_sinks: Vec<(String, TableSelector)>,
    pub full_rows: FullRowTables,
    pub input: Sender<Input>,
}

enum Swap {
    Done,
    /// With the reason.
    NeedsNewRun(anyhow::Error),
}

impl Reloader {
    pub fn run(mut self, edits: &Mutex<EditWatch>) -> Result<()> {
        let (EditWatch { watch, files: seen }, run) =
            (&mut *edits.lock(), self.assembler.executor.run.clone());
        loop {
            let cause = watch.wait(seen, &run.shutdown)?;
            let mut files = WatchedFiles::default();
            let edited = self.assembler.definition.read_again(&mut files);
            if files != files.now() && cause == Cause::Files {
                continue;
            }
            watch.follow(&files);
            let is_last = match edited.and_then(|edited| self.take_up(edited, &cause)) {
                Ok(is_last) => {
                    run.observer.edit_reviewed(false);
                    is_last
                }
                // The next run takes the edit up.
                Err(error) if error.is::<mpsc::RecvError>() => return Ok(()),
                Err(error) => {
                    run.shutdown.check()?;
                    run.observer.edit_reviewed(true);
                    warn!("the change is refused, and the pipeline runs on as it was: {error:#}");
                    false
                }
            };
            *seen = files;
            if is_last {
                return Ok(());
            }
            let definition = &self.assembler.definition;
            definition.compiler.lock().retain(&definition.transforms()?);
        }
    }

    /// Says whether a new run is to follow.
    fn take_up(&mut self, edited: Definition, cause: &Cause) -> Result<bool> {
        let running = &self.assembler.definition;
        let mut keys = running.text.differing_keys(&edited.text)?;
        keys.remove("transform");
        // Half of an edit could be wrong, and half of a file looks like this too.
        if let Some(key) =
            keys.iter().find(|key| !self.can_relaunch || RESTART_KEYS.contains(&key.as_str()))
        {
            bail!(
                "`{key}` has changed in {}, so none of its edits takes effect before a restart",
                edited.text.path.display()
            );
        }
        let spec = |definition: &Definition| chain_spec::to_spec(&definition.transforms()?);
        if keys.is_empty() && spec(running)? == spec(&edited)? {
            if *cause == Cause::Request {
                info!("the transforms are unchanged");
            }
            return Ok(false);
        }
        if let Some(mut chain) = self.chain.take_if(|_| keys.is_empty()) {
            let swap = self.swap(&mut chain, &edited);
            self.chain = Some(chain);
            match swap? {
                Swap::Done => {
                    self.assembler.definition = edited.clone();
                    self.commands.send(Command::Swapped(edited));
                    return Ok(false);
                }
                Swap::NeedsNewRun(cause) if !self.can_relaunch => {
                    bail!("{cause:#}. To make that change, {RESYNC}")
                }
                Swap::NeedsNewRun(_) => {}
            }
        }
        self.check_new_run(&edited).map_err(Failure::into_error)?;
        self.commands.send(Command::Edited(edited));
        Ok(true)
    }

    fn swap(&self, running: &mut RunningChain, edited: &Definition) -> Result<Swap> {
        let (transforms, archive) = (edited.transforms()?, PluginArchive::new(self.store.folder()));
        let spec = chain_spec::to_spec(&transforms)?;
        loop {
            let shapes = running.shapes.lock().clone();
            let (chain, outputs) = self.start_chain(running, &transforms, &shapes)?;
            let quiet = subscriber::set_default(NoSubscriber::new());
            let old = self.start_chain(running, &self.assembler.definition.transforms()?, &shapes);
            drop(quiet);
            // DDL may have made the running ones unable to start again.
            let old = old.as_ref().ok().map(|(chain, outputs)| Version { chain, outputs });
            let checkpoint = self.store.checkpoint()?.unwrap_or_default();
            let mut had_rows: BTreeSet<_> =
                outputs.initial_shapes.iter().map(|shape| shape.name.clone()).collect();
            had_rows.extend(checkpoint.output_tables.into_iter().filter(|name| {
                old.is_none_or(|old| old.outputs.shapes.iter().all(|shape| shape.name != *name))
            }));
            let impact = Impact::between(
                old,
                Version { chain: &chain, outputs: &outputs },
                &had_rows,
                &running.storing_sinks,
            );
            let fits = || {
                let records = chain.records();
                let lacking = records.iter().find(|record| !record.has_state_in(&running.records));
                old.iter().try_for_each(|old| chain.check_state_fits(old.chain))?;
                lacking.map_or(Ok(()), |record| {
                    Err(anyhow!("the transform {} has no stored state", record.name))
                })?;
                chain.check_shapes(shapes.iter().cloned().collect(), &self.store)?;
                impact.misfit.clone().map_or(Ok(()), |misfit| Err(anyhow!(misfit)))
            };
            // First, as it logs the plugins' warnings.
            let fit = fits();
            old.iter().try_for_each(|old| chain.check_loses_no_table(old.chain))?;
            if let Err(cause) = fit {
                return Ok(Swap::NeedsNewRun(cause));
            }
            if edited.backfills && self.assembler.options.print.is_none() {
                impact.check_can_backfill(
                    self.can_relaunch,
                    &checkpoint.backfill.left_out.unwrap_or_default(),
                )?;
            }
            chain_spec::archive(&transforms, &archive)?;
            running.full_rows.extend(chain.selectors());
            let ((reply, answers), records) = (mpsc::channel(), chain.records());
            let request = Some(SwapRequest { shapes, outputs, impact: impact.clone(), reply });
            drop(running.input.send(Input::Swap(Box::new(PendingChain {
                chain,
                spec: spec.clone(),
                request,
            }))));
            info!("the changed transforms are ready, and are offered at the end of a transaction");
            match answers.recv()? {
                SwapReply::Outdated => {}
                SwapReply::Refused(cause) => return Ok(Swap::NeedsNewRun(cause)),
                SwapReply::Taken(old) => {
                    drop(old);
                    running.records = records;
                    if self.assembler.options.print.is_none() {
                        impact.log(edited.backfills);
                    }
                    // A file that stays only takes room.
                    drop(chain_spec::prune(&[&spec], &archive));
                    return Ok(Swap::Done);
                }
            }
        }
    }

    fn start_chain(
        &self,
        running: &RunningChain,
        transforms: &[TransformConfig],
        shapes: &TableShapes,
    ) -> Result<(Chain, KnownTables)> {
        let yet_to_come = running.tables.iter().filter(|shape| shapes.get(&shape.name).is_none());
        let initial_shapes: Vec<Shape> = shapes.iter().cloned().collect();
        let shapes = initial_shapes.iter().chain(yet_to_come).cloned().collect();
        // A slip in a name must be refused now, and not stop the run at the next row.
        let tables = KnownTables { shapes, initial_shapes, complete: true };
        let Assembler { definition, options, .. } = &self.assembler;
        let (compiler, folder) =
            (&mut definition.compiler.lock(), definition.state_folder(options));
        Chain::start(compiler, transforms, tables, &running.records, &self.store, &folder)
    }

    /// Tests all that the new run would at its start, so that a slip does not stop the pipeline.
    fn check_new_run(&self, edited: &Definition) -> Result<(), Failure> {
        let mut assembler = Assembler {
            definition: edited.clone(),
            has_reached_source: true,
            ..self.assembler.unobserved()
        };
        // So that it waits for no sink.
        assembler.options.once = true;
        let assembly =
            assembler.assemble(self.store.clone(), Start::AsConfigured, Role::Deliver)?;
        let (EditEffect::Applied(impact)
        | EditEffect::Deferred(impact)
        | EditEffect::Halted(impact)) = &assembly.edit;
        let refuse = || {
            let is_rekeyed_at_once =
                matches!(assembly.edit, EditEffect::Applied(_)) && !impact.rekeyed.is_empty();
            let misfit = impact.misfit.as_ref().filter(|_| is_rekeyed_at_once);
            ensure!(
                misfit.is_none(),
                "{}, and backfills are off. To make that change, {RESYNC}",
                misfit.map_or("", |text| text)
            );
            Ok(())
        };
        refuse()?;
        let (checkpoint, stale) = (&assembly.stored.checkpoint, impact.stale.clone());
        let outputs = match assembly.edit {
            // Its chain is the one from before the edit.
            EditEffect::Deferred(_) => &assembler.reference(self.store.clone())?.outputs,
            _ => &assembly.outputs,
        };
        for (route, sink) in &mut assembler.sinks()? {
            let mut start_state = sink_start_state(
                &edited.name,
                assembler.options.mode(),
                route,
                checkpoint,
                &self.store,
            );
            start_state.unrepaired.extend(stale.iter().cloned());
            let changed = outputs
                .shapes
                .iter()
                .filter(|shape| route.stores(&shape.name) && stale.contains(&shape.name));
            let shapes = changed
                .map(|shape| route.policy.target_shape(shape))
                .collect::<Result<Vec<_>>>()?;
            let start_state = Some(&start_state).filter(|_| !assembly.source.is_shared());
            let checked = assembly.executor.block_on(sink.check(start_state, &shapes));
            checked.with_context(|| format!("sink {}", route.name))?;
        }
        Ok(())
    }
}
