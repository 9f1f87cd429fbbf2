//! Opens the sinks, settles which transforms go first, and starts the threads.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver};

use anyhow::{Context, Result};
use cdc_core::config::TableSelector;
use cdc_core::event::{BatchEnd, Spool};
use cdc_source_kit::{Batcher, Source, SourceOptions};
use cdc_store::{Backlog, BacklogEntry, ChainSpec, PluginArchive};
use cdc_wasm_host::{Chain, chain_spec};
use parking_lot::Mutex;
use plugin_sdk::TableMap;
use tracing::{info, warn};

use crate::assembly::{Assembly, reach_sink, sink_start_state};
use crate::checkpointer::{Checkpointer, Report};
use crate::options::Role;
use crate::reload::Reloader;
use crate::threads::Threads;
use crate::transformer::{PendingChain, StartState, Transformer, versions};
use crate::watch::Watch;
use crate::{Handle, control, resume};

/// How people steer a run. One that is a part of another command has none.
pub struct Controls {
    pub watch: Watch,
    pub handle: Handle,
}

/// A run whose threads have started. Dropping it ends and joins them.
pub struct Running {
    /// Before `threads`, as it holds queue room that they may wait for.
    checkpointer: Option<(Checkpointer, Receiver<Report>)>,
    _threads: Threads,
    /// After `threads`, as dropping it may join a thread that waits for the shutdown.
    source_shutdown_hook: Box<dyn FnMut()>,
}

impl Running {
    pub fn checkpoint_until_end(&mut self) -> Result<()> {
        let (checkpointer, reports) = self.checkpointer.take().context("the run has ended")?;
        let outcome = checkpointer.run(&reports);
        (self.source_shutdown_hook)();
        outcome
    }
}

impl Assembly {
    /// Runs it to its end, as a part of another command.
    pub fn run(self) -> Result<()> {
        self.launch(None)?.checkpoint_until_end()
    }

    pub fn launch(mut self, controls: Option<Controls>) -> Result<Running> {
        self.check_against_checkpoint()?;
        let (source_options, records) = (self.source_options(), self.chain.records());
        let mut boundaries = self.open_sinks()?;
        let sequences = boundaries.iter().map(|batch_end| batch_end.sequence);
        let replay_until = sequences.fold(self.stored.last_sequence(), u64::max);
        let has_backlog = !self.source.is_replayable() && self.options.print.is_none();
        if has_backlog {
            boundaries.drain(..).try_for_each(|end| self.stored.check_backlog_has(&end))?;
        }
        let pending = self.choose_first_chain(replay_until)?;
        self.report_start(controls.is_some());

        let Self { definition, options, store, stored, mut source, inputs, router, .. } = self;
        let (run, checkpoint) = (self.executor.run.clone(), &stored.checkpoint);
        let (sequence, split) = (checkpoint.sequence(), checkpoint.split);
        let start = StartState { chain: self.chain, pending, sequence, split, replay_until };
        let names = router.routes().iter().map(|route| route.name.clone()).collect();
        let shapes = Arc::new(Mutex::new(inputs.initial_shapes.iter().collect()));
        let (reporter, reports) = mpsc::channel();
        let mut transformer =
            Transformer::new(start, router, store.clone(), shapes.clone(), reporter.clone(), &run)?;
        transformer.worker_filter = self.worker_filter;
        let mut threads =
            Threads::start(self.executor, reporter, transformer, (self.sinks, &store))?;
        if has_backlog {
            threads.start_backlog_writer(Backlog(store.clone()), stored.last_sequence())?;
        }
        if let Some(Controls { watch, handle }) = controls {
            handle.connect(threads.queues())?;
            let reloader = Reloader {
                folder: definition.state_folder(&options),
                definition,
                transforms: self.transforms,
                records,
                compiler: self.compiler,
                store: store.clone(),
                tables: inputs.shapes,
                shapes,
                full_rows: source_options.full_rows.clone(),
                input: threads.chain_input.clone(),
                run: run.clone(),
            };
            threads.spawn("the file watch", move || reloader.run(watch))?;
            let input = options.replay.is_none().then(|| threads.chain_input.clone());
            let (store, run) = (store.clone(), run.clone());
            threads.spawn("the socket", move || control::serve(&store, input.as_ref(), &run))?;
        }

        let (spool, send) = (Spool::new(store.folder().into()), threads.batch_sender());
        let mut batcher =
            Batcher::new(run.clone(), spool, sequence, boundaries, inputs.initial_shapes, send);
        batcher.reset_tables = self.reset_tables;
        let (hook, checkpointed) = (source.shutdown_hook(), source_options.checkpointed.clone());
        checkpointed.store(sequence, Ordering::SeqCst);
        batcher.checkpointed = Some(checkpointed.clone());
        let backlog = has_backlog.then(|| Backlog(store.clone()));
        threads.start_source(move || {
            backlog.map(|backlog| replay_backlog(&backlog, &*source, &mut batcher)).transpose()?;
            source.run(&mut batcher, &source_options)
        })?;
        let checkpointer = Checkpointer::new(store, stored.checkpoint, names, checkpointed, run);
        Ok(Running {
            checkpointer: Some((checkpointer, reports)),
            source_shutdown_hook: hook,
            _threads: threads,
        })
    }

    /// Refuses what cannot go on from the checkpoint, and notes the tables that are now stale.
    fn check_against_checkpoint(&mut self) -> Result<()> {
        let (checkpoint, outputs) = (&mut self.stored.checkpoint, &self.outputs);
        let is_shared = self.worker_filter.is_some();
        let has_changed = resume::check_transforms(checkpoint, &self.chain.records(), is_shared)?;
        self.router.check_targets_are_filled(&outputs.initial_shapes)?;
        // No sink may hold a lineage that the state folder does not.
        self.store.save(checkpoint, &[])?;
        if has_changed && self.role != Role::Resend {
            let filled = if is_shared { &outputs.shapes } else { &outputs.initial_shapes };
            resume::warn_of_stale_rows(&filled.iter().collect::<Vec<_>>());
            checkpoint.stale.extend(filled.iter().map(|shape| shape.name.clone()));
        }
        Ok(())
    }

    fn source_options(&self) -> SourceOptions {
        let mut options = SourceOptions { once: self.options.once, ..SourceOptions::default() };
        // After the first run, a new stateful transform is refused.
        if self.stored.checkpoint.batch_end.is_none() {
            options.preloaded = self.chain.preloaded.clone();
        }
        options.full_rows.extend(self.chain.selectors());
        if self.role != Role::Deliver || self.router.routes().iter().any(|route| route.is_changelog)
        {
            options.full_rows.extend(vec![TableSelector::all(&self.location)]);
        }
        options
    }

    /// Returns where sinks stand beyond the checkpoint, in order.
    fn open_sinks(&mut self) -> Result<Vec<BatchEnd>> {
        let (waits, mut batch_ends) = (self.waits_for_sinks(), Vec::new());
        let (checkpoint, executor) = (&self.stored.checkpoint, &self.executor);
        for (route, sink) in self.router.routes().iter().zip(&mut self.sinks) {
            let (pipeline, mode) = (&self.definition.name, self.options.mode());
            let mut start_state = sink_start_state(pipeline, mode, route, checkpoint, &self.store);
            start_state.has_other_workers = self.worker_filter.is_some();
            let open = || executor.block_on(sink.open(start_state.clone()));
            let reached = reach_sink(executor, &route.name, waits, open)?;
            batch_ends.extend(reached.filter(|reached| reached.sequence > checkpoint.sequence()));
        }
        batch_ends.sort_by_key(|batch_end| batch_end.sequence);
        batch_ends.dedup();
        Ok(batch_ends)
    }

    /// What an earlier run began with other transforms is finished with those. They then take the
    /// place of the pipeline file's, which are returned.
    fn choose_first_chain(&mut self, replay_until: u64) -> Result<Option<PendingChain>> {
        let (archive, checkpoint) =
            (PluginArchive::new(self.store.folder()), &self.stored.checkpoint);
        let has_unfinished_work = checkpoint.split || replay_until > checkpoint.sequence();
        let spec = chain_spec::to_spec(&self.transforms)?;
        chain_spec::archive(&self.transforms, &archive)?;
        let previous = checkpoint.pinned.clone().filter(|old| *old != spec && has_unfinished_work);
        match previous.map(|previous| self.restore_chain(&previous, &archive)) {
            Some(Ok(previous)) => {
                info!(
                    "the last run's transforms finish what they began, before the changed ones take over"
                );
                let chain = mem::replace(&mut self.chain, previous);
                return Ok(Some(PendingChain { chain, spec, request: None }));
            }
            Some(Err(error)) => warn!(
                "the last run's transforms cannot finish what they began, so the changed ones do: {error:#}"
            ),
            None => {}
        }
        self.stored.checkpoint.pinned = Some(spec);
        self.store.save(&self.stored.checkpoint, &[])?;
        chain_spec::prune(&self.transforms, &archive)?;
        Ok(None)
    }

    fn restore_chain(&mut self, spec: &ChainSpec, archive: &PluginArchive) -> Result<Chain> {
        let stock_plugins = self.definition.registry.stock_plugins;
        let transforms = chain_spec::from_spec(spec, archive, &self.location, stock_plugins)?;
        let (inputs, earlier) = (self.inputs.clone(), &self.stored.checkpoint.transforms);
        let folder = self.definition.state_folder(&self.options);
        Ok(Chain::start(&mut self.compiler, &transforms, inputs, earlier, &self.store, &folder)?.0)
    }

    fn report_start(&self, logs: bool) {
        let (checkpoint, is_shared) = (&self.stored.checkpoint, self.worker_filter.is_some());
        let from = match checkpoint.batch_end {
            _ if is_shared && self.options.joins_group(self.role) => "its group's offsets",
            Some(_) => "its checkpoint",
            None => "the beginning",
        };
        if logs {
            info!("{} starts from {from}", self.definition.name);
        }
        let observer = &self.executor.run.observer;
        observer.checkpointed(checkpoint.position(), &checkpoint.stale);
        observer.transforms_started(&versions(&self.chain));
        observer.started(is_shared || !self.source.is_replayable());
    }
}

/// Sends the backlog's batches again, less the events of tables that the source no longer has.
fn replay_backlog(backlog: &Backlog, source: &dyn Source, batcher: &mut Batcher) -> Result<()> {
    let mut tables = TableMap::default();
    for shape in
        source.tables().0.iter().filter(|shape| !batcher.reset_tables.contains(&shape.name))
    {
        tables.insert(&shape.name, ());
    }
    for BacklogEntry { batch_end, silent, split, .. } in backlog.batches()? {
        let sequence = batch_end.sequence;
        batcher.resend((batch_end, silent, split), &tables, |send| backlog.read(sequence, send))?;
    }
    Ok(())
}
