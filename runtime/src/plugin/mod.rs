//! The plugin host. Only this module knows wasmtime.

mod config;
mod engine;
mod instance;
mod output;
mod settle;
mod stage;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use plugin_sdk::Shape;

pub use self::config::TransformConfig;
use self::engine::Engine;
use self::stage::Stage;
use crate::checkpoint::{Layer, Store, TransformRecord};
use crate::event::Spool;

/// The pipeline's transforms, in order.
pub struct Chain {
    stages: Vec<Stage>,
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
        let mut stages: Vec<Stage> = Vec::new();
        if configs.is_empty() {
            return Ok((Self { stages }, tables));
        }
        let (engine, folder) = (Engine::new()?, Arc::<Path>::from(store.folder()));
        for (index, config) in configs.into_iter().enumerate() {
            let place = config.place.clone();
            let stage = Stage::start(&engine, index, config, &mut tables, earlier, store, &folder)?;
            let record = stage.record();
            let twin = |other: &Stage| other.is_stateful() && other.record().name == record.name;
            ensure!(
                !(stage.is_stateful() && stages.iter().any(twin)),
                "{place}: two transforms that keep state are both called {}; give each a `name`",
                record.name
            );
            stages.push(stage);
        }
        Ok((Self { stages }, tables))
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

    pub fn records(&self) -> Vec<TransformRecord> {
        self.stages.iter().map(Stage::record).collect()
    }
}
