//! Runs the pipeline's chain of transforms, each a WebAssembly plugin in a sandbox of its own.
//! Only this crate depends on wasmtime.

pub mod chain_spec;
mod compiler;
mod config;
mod dependencies;
mod epoch;
mod explain;
mod former_columns;
mod instance;
mod json_file;
mod key_netting;
mod leaks;
mod limits;
mod log;
mod output;
mod parallel;
mod partitioning;
mod reload;
mod row_template;
mod runner;
mod sandbox;
mod shards;
mod spec;
mod stage;
mod state_overlay;
mod thread_pool;
mod wasi;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cdc_core::config::TableSelector;
use cdc_core::delta::StateDelta;
use cdc_core::event::Spool;
use cdc_store::{DeadLetters, PluginState, Store, TransformRecord};
use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Shape, TableName};

pub use self::compiler::Compiler;
pub use self::config::{
    PluginFile, StockPlugins, TransformConfig, is_module_path, transform_schema,
};
pub use self::dependencies::TableDependencies;
pub use self::explain::with_key;
use self::former_columns::FormerColumns;
use self::leaks::LeakGuard;
pub use self::leaks::PossibleLeak;
pub use self::limits::{Limits, THREAD_STACK_BYTES};
use self::parallel::StageThreads;
pub use self::partitioning::Partitioning;
pub use self::runner::StateOutdated;
use self::stage::{Stage, StoredTransforms};

/// For all transforms together.
const STATE_CACHE_BYTES: usize = 48 << 20;

/// The pipeline's transforms, in order.
pub struct Chain {
    stages: Vec<Stage>,
    threads: StageThreads,
    /// The source tables of which some transform must have seen every row.
    pub preloaded: BTreeSet<TableName>,
    /// The tables that come out, as far as is known at start.
    outputs: BTreeSet<TableName>,
    guard: Box<LeakGuard>,
    former_columns: FormerColumns,
}

/// The tables at some point of the chain, as far as they are known at start.
#[derive(Clone)]
pub struct KnownTables {
    pub shapes: Vec<Shape>,
    /// The tables that exist at the checkpoint, and so may have had rows.
    pub initial_shapes: Vec<Shape>,
    /// False after a custom plugin, which may yet produce others.
    pub complete: bool,
}

impl Chain {
    /// Compiles and configures each transform, and tries the source's shapes on it, so that a
    /// wrong name is found before any row moves. Returns the tables that come out.
    ///
    /// `earlier` has the checkpoint's records of the transforms, and `store` holds their state. That
    /// may be a scratch store, so `pipeline_folder` names the pipeline's real state folder.
    pub fn start(
        compiler: &mut Compiler,
        configs: &[TransformConfig],
        mut tables: KnownTables,
        earlier: &[TransformRecord],
        store: &Store,
        pipeline_folder: &Path,
    ) -> Result<(Self, KnownTables)> {
        compiler.prepare(configs);
        compiler.former_columns.load(pipeline_folder)?;
        let (mut stages, mut preloaded, mut established) =
            (Vec::<Stage>::new(), BTreeSet::new(), Vec::new());
        let sources = tables.names();
        // A backfill makes the store forget its tables' shapes, though they are not new.
        let checkpoint = store.checkpoint()?.unwrap_or_default();
        let had_rows = &checkpoint.source_tables | &checkpoint.output_tables;
        for (index, config) in configs.iter().enumerate() {
            let (location, inputs) = (&config.location, tables.names());
            let initial = tables.initial_shapes.iter().map(|shape| shape.name.clone());
            established.push(initial.chain(&inputs & &had_rows).collect());
            let mut start = |config: &TransformConfig| {
                let (stored, mut outputs) =
                    (StoredTransforms::new(&config.name, &stages, earlier), tables.clone());
                let stage = Stage::start(compiler, index, config, &mut outputs, stored, store)?;
                anyhow::Ok((stage, outputs))
            };
            let (mut stage, mut outputs) = start(config)?;
            if let Some(config) = config.with_declared(&stage.declarations)? {
                (stage, outputs) = start(&config)?;
            }
            let name = stage.name();
            tables = outputs;
            let has_same_name =
                |other: &Stage| other.fingerprint().is_some() && other.name() == name;
            ensure!(
                stage.fingerprint().is_none() || !stages.iter().any(has_same_name),
                "{location}: two transforms that keep state are both called {name}; give each a `name`"
            );
            preloaded.extend(
                stage.needs_full.iter().flat_map(|name| upstream_tables(name, &sources, &inputs)),
            );
            stages.push(stage);
        }
        let stage_inputs: Vec<_> = stages.iter().map(|stage| &stage.input).collect();
        let guard = Box::new(LeakGuard::start(
            pipeline_folder,
            store.folder(),
            &stage_inputs,
            &established,
        )?);
        let former_columns = compiler.former_columns.clone();
        let (threads, outputs) = (StageThreads::default(), tables.names());
        Ok((Self { stages, threads, preloaded, outputs, guard, former_columns }, tables))
    }

    /// Tries the source's shapes against the stored state, and changes nothing.
    pub fn check_shapes(&self, shapes: Vec<Shape>, store: &Store) -> Result<()> {
        self.stages
            .iter()
            .try_fold(shapes, |shapes, stage| stage.check_shapes(&shapes, store))
            .map(drop)
    }

    /// Like [`Self::check_shapes`], with empty state and no log.
    pub fn try_shapes(&self, shapes: Vec<Shape>, store: &Store) -> Result<()> {
        let through = |shapes: Vec<Shape>, stage: &Stage| {
            stage.try_shapes(&shapes, store).with_context(|| format!("transform {}", stage.name()))
        };
        self.stages.iter().try_fold(shapes, through).map(drop)
    }

    /// Whether some transform masks a column of this name.
    pub fn masks(&self, column: &str) -> bool {
        self.stages.iter().any(|stage| stage.input.hiding.masks(column))
    }

    /// Runs one batch through every transform. After an error, the chain may only be used to
    /// [`seal`](Self::seal) the earlier batches. A split batch ends within a transaction.
    pub fn process(
        &mut self,
        (sequence, is_split): (u64, bool),
        events: Spool,
        dead_letters: &mut DeadLetters,
    ) -> Result<Spool> {
        let output = if parallel::is_worthwhile(&self.stages, &events) {
            self.threads.run(&mut self.stages, events, is_split)
        } else {
            let mut stages = self.stages.iter_mut();
            stages.try_fold(events, |events, stage| {
                stage.process((sequence, is_split), &events, dead_letters)
            })
        };
        if self.stages.iter().any(|stage| !stage.input.unchecked.is_empty()) {
            let stage_inputs: Vec<_> = self.stages.iter().map(|stage| &stage.input).collect();
            self.guard.check_new_shapes(&stage_inputs)?;
            self.remember_columns()?;
        }
        output
    }

    /// Whether a replay must end a batch where the latest one ended, to give the same output.
    pub fn depends_on_batch_end(&self) -> bool {
        self.stages.iter().any(Stage::depends_on_batch_end)
    }

    pub fn uses_dead_letters(&self) -> bool {
        self.stages.iter().any(Stage::uses_dead_letters)
    }

    /// Takes the shapes that the leak guard has checked.
    fn remember_columns(&mut self) -> Result<()> {
        let mut must_save = false;
        for stage in &mut self.stages {
            let mut checked = std::mem::take(&mut stage.input.unchecked);
            checked.retain(|shape| self.guard.may_write && stage.input.takes(&shape.name));
            for shape in checked {
                let is_news = self.former_columns.remember(&stage.digest, shape);
                must_save |= is_news && stage.fingerprint().is_some();
            }
        }
        let stateful = self.stages.iter().filter(|stage| stage.fingerprint().is_some());
        let (folder, digests) = (&self.guard.pipeline_folder, stateful.map(|stage| &stage.digest));
        if must_save { self.former_columns.save(folder, digests) } else { Ok(()) }
    }

    /// Empties the plugins' state, as a part of the next batch.
    pub fn clear_state(&mut self) -> Result<()> {
        self.stages.iter_mut().try_for_each(Stage::clear_state)
    }

    /// Accepts the batch's state writes. Returns the dirty bytes of all that are not yet sealed.
    pub fn accept(&mut self) -> usize {
        let accept = |state: &mut PluginState| {
            state.accept();
            state.dirty_bytes()
        };
        self.stages.iter_mut().flat_map(Stage::states).map(accept).sum()
    }

    /// Returns the state writes accepted since the last call, which end with the batch `sequence`.
    pub fn seal(&mut self, sequence: u64) -> Result<Vec<Arc<StateDelta>>> {
        let mut states: Vec<_> = self.stages.iter_mut().flat_map(Stage::states).collect();
        let deltas = states.iter_mut().filter_map(|state| state.seal(sequence).transpose());
        let deltas = deltas.collect::<Result<_>>()?;
        // What a small state does not need goes to the larger ones.
        states.sort_by_key(|state| state.cached_bytes());
        let (mut room, count) = (STATE_CACHE_BYTES, states.len());
        for (index, state) in states.into_iter().enumerate() {
            state.trim_cache(room / (count - index));
            room = room.saturating_sub(state.cached_bytes());
        }
        Ok(deltas)
    }

    /// Each transform's event count and processing time since the last call.
    pub fn take_usage(&mut self) -> impl Iterator<Item = (u64, Duration)> {
        self.stages.iter_mut().map(Stage::take_usage)
    }

    /// Which tables each transform takes.
    pub fn selectors(&self) -> Vec<TableSelector> {
        self.stages.iter().map(|stage| stage.tables().clone()).collect()
    }

    pub fn records(&self) -> Vec<TransformRecord> {
        self.stages.iter().map(Stage::record).collect()
    }

    /// The transforms' names for the log, each with the start of its file's SHA-256.
    pub fn versions(&self) -> String {
        let version = |record: TransformRecord| match record.stock {
            Some(_) => record.name,
            None => format!("{} ({:.12})", record.name, record.module_sha256),
        };
        let versions: Vec<String> = self.records().into_iter().map(version).collect();
        if versions.is_empty() { "none".into() } else { versions.join(", ") }
    }
}

impl KnownTables {
    fn names(&self) -> BTreeSet<TableName> {
        self.shapes.iter().map(|shape| shape.name.clone()).collect()
    }
}

/// The source tables whose rows may reach a transform under `name`. `inputs` are the table names
/// that reach it: a source table that is not among them may have been renamed or merged into any.
fn upstream_tables(
    name: &TableName,
    sources: &BTreeSet<TableName>,
    inputs: &BTreeSet<TableName>,
) -> Vec<TableName> {
    let is_named = |source: &TableName| same_but_for_case(&source.to_string(), &name.to_string());
    let is_derived = !sources.iter().any(is_named);
    let feeds = |source: &&TableName| is_derived || is_named(source) || !inputs.contains(source);
    sources.iter().filter(feeds).cloned().collect()
}
