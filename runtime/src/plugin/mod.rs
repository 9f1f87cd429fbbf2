//! The plugin host. Only this module knows wasmtime.

mod config;
mod engine;
mod instance;
mod output;
mod settle;
mod stage;

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use plugin_sdk::names::same_but_for_case;
use plugin_sdk::{Shape, TableName};

pub use self::config::TransformConfig;
use self::engine::Engine;
use self::stage::Stage;
use crate::checkpoint::{Layer, Store, TransformRecord};
use crate::config::Selector;
use crate::event::Spool;

/// The pipeline's transforms, in order.
pub struct Chain {
    stages: Vec<Stage>,
    /// The source's tables that some transform must have seen in full.
    pub primed: BTreeSet<TableName>,
}

/// The tables at some point of the chain, as far as they are known at start.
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
        configs: Vec<TransformConfig>,
        mut tables: Tables,
        earlier: &[TransformRecord],
        store: &Store,
    ) -> Result<(Self, Tables)> {
        let (mut stages, mut primed) = (Vec::<Stage>::new(), BTreeSet::new());
        let sources = tables.names();
        if configs.is_empty() {
            return Ok((Self { stages, primed }, tables));
        }
        let (engine, folder) = (Engine::new()?, Arc::<Path>::from(store.folder()));
        for (index, config) in configs.into_iter().enumerate() {
            let (place, inputs) = (config.place.clone(), tables.names());
            let stage = Stage::start(&engine, index, config, &mut tables, earlier, store, &folder)?;
            let record = stage.record();
            let twin = |other: &Stage| other.is_stateful() && other.record().name == record.name;
            ensure!(
                !(stage.is_stateful() && stages.iter().any(twin)),
                "{place}: two transforms that keep state are both called {}; give each a `name`",
                record.name
            );
            primed
                .extend(stage.needs_full.iter().flat_map(|name| feeders(name, &sources, &inputs)));
            stages.push(stage);
        }
        Ok((Self { stages, primed }, tables))
    }

    /// Runs one batch through every transform. Returns the output, and the state that it wrote.
    /// After an error the chain must not be used again.
    pub fn process(
        &mut self,
        sequence: u64,
        mut events: Spool,
    ) -> Result<(Spool, Vec<Arc<Layer>>)> {
        let mut layers = Vec::new();
        for stage in &mut self.stages {
            let written;
            (events, written) = stage.process(sequence, &events)?;
            layers.extend(written);
        }
        Ok((events, layers))
    }

    /// Which tables each transform takes.
    pub fn selectors(&self) -> Vec<Selector> {
        self.stages.iter().map(|stage| stage.tables.clone()).collect()
    }

    pub fn records(&self) -> Vec<TransformRecord> {
        self.stages.iter().map(Stage::record).collect()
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
