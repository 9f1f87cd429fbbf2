//! The plugin host. Only this module knows wasmtime.

mod config;
mod engine;
mod feeds;
mod instance;
mod limits;
mod log;
mod mould;
mod output;
pub mod recipe;
mod relay;
mod runner;
mod sandbox;
mod settle;
mod spread;
mod stage;
mod succession;
mod wasi;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Shape, TableName};

pub use self::config::{Contents, OnError, TransformConfig, is_module_path, outline};
pub use self::engine::Compiler;
pub use self::feeds::Feeds;
pub use self::limits::{Limits, THREAD_STACK_BYTES};
pub use self::spread::{BEFORE_KAFKA, Spread};
use self::stage::Stage;
use crate::checkpoint::{DeadLetters, Layer, PluginState, Store, TransformRecord};
use crate::config::Selector;
use crate::event::Spool;

/// The pipeline's transforms, in order.
pub struct Chain {
    stages: Vec<Stage>,
    /// The source's tables that some transform must have seen in full.
    pub primed: BTreeSet<TableName>,
    /// The tables that come out, as far as is known at start.
    outputs: BTreeSet<TableName>,
}

/// The tables at some point of the chain, as far as they are known at start.
#[derive(Clone)]
pub struct Tables {
    pub shapes: Vec<Shape>,
    /// Those that exist at the checkpoint, and so may have had rows.
    pub opening: Vec<Shape>,
    /// False after a custom plugin, which may yet produce others.
    pub complete: bool,
}

impl Chain {
    /// Compiles and configures each transform, and tries the source's shapes on it, so that a
    /// wrong name is found before any row moves. Returns the tables that come out.
    ///
    /// `earlier` is what the checkpoint says of the transforms, and `store` takes their state.
    pub fn start(
        compiler: &mut Compiler,
        configs: &[TransformConfig],
        mut tables: Tables,
        earlier: &[TransformRecord],
        store: &Store,
    ) -> Result<(Self, Tables)> {
        compiler.prepare(configs);
        let (stages, primed, outputs) = Default::default();
        let (mut chain, sources) = (Self { stages, primed, outputs }, tables.names());
        for (index, config) in configs.iter().enumerate() {
            let (TransformConfig { place, name, .. }, inputs) = (config, tables.names());
            let stage = Stage::start(compiler, index, config, &mut tables, earlier, store)?;
            ensure!(
                stage.fingerprint().is_none() || chain.stateful().all(|other| other.name() != name),
                "{place}: two transforms that keep state are both called {name}; give each a `name`"
            );
            let needed = stage.needs_full.iter();
            chain.primed.extend(needed.flat_map(|name| feeders(name, &sources, &inputs)));
            chain.stages.push(stage);
        }
        chain.outputs = tables.names();
        Ok((chain, tables))
    }

    /// Tries the source's shapes against the stored state, and changes nothing.
    pub fn rehearse(&self, shapes: Vec<Shape>, store: &Store) -> Result<()> {
        self.stages
            .iter()
            .try_fold(shapes, |shapes, stage| stage.rehearse(&shapes, store))
            .map(drop)
    }

    /// Runs one batch through every transform. After an error, all that is left to do with the
    /// chain is to [`seal`](Self::seal) the earlier batches.
    pub fn process(
        &mut self,
        sequence: u64,
        events: Spool,
        letters: &mut DeadLetters,
    ) -> Result<Spool> {
        if relay::suits(&self.stages, &events) {
            return relay::run(&mut self.stages, events);
        }
        let mut stages = self.stages.iter_mut();
        stages.try_fold(events, |events, stage| stage.process(sequence, &events, letters))
    }

    /// Empties the plugins' state, as a part of the next batch.
    pub fn forget(&mut self) -> Result<()> {
        self.stages.iter_mut().try_for_each(Stage::forget)
    }

    /// Lets the state that the batch wrote count. Returns the burden of all that is not sealed.
    pub fn accept(&mut self) -> usize {
        let accept = |state: &mut PluginState| {
            state.accept();
            state.burden()
        };
        self.stages.iter_mut().flat_map(Stage::states).map(accept).sum()
    }

    /// The state that was accepted since the last time, up to the batch `sequence`.
    pub fn seal(&mut self, sequence: u64) -> Vec<Arc<Layer>> {
        self.stages
            .iter_mut()
            .flat_map(Stage::states)
            .filter_map(|own| own.seal(sequence))
            .collect()
    }

    /// Each transform's events, and the time that they took, since this was last called.
    pub fn take_usage(&mut self) -> impl Iterator<Item = (u64, Duration)> {
        self.stages.iter_mut().map(Stage::take_usage)
    }

    /// Which tables each transform takes.
    pub fn selectors(&self) -> Vec<Selector> {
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

impl Tables {
    fn names(&self) -> BTreeSet<TableName> {
        self.shapes.iter().map(|shape| shape.name.clone()).collect()
    }
}

/// The source's tables whose rows may come to a transform under `name`. `inputs` are the names
/// that come to it: a table that is not among them may have been renamed or merged into any.
fn feeders(
    name: &TableName,
    sources: &BTreeSet<TableName>,
    inputs: &BTreeSet<TableName>,
) -> Vec<TableName> {
    let is_named = |own: &TableName| same_but_for_case(&own.to_string(), &name.to_string());
    let is_made = !sources.iter().any(is_named);
    let feeds = |own: &&TableName| is_made || is_named(own) || !inputs.contains(own);
    sources.iter().filter(feeds).cloned().collect()
}
