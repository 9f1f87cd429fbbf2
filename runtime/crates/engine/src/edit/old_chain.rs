//! Starts the transforms from before an edit, and has them run on in the edited ones' place.

use anyhow::Result;
use cdc_store::{ChainSpec, PluginArchive};
use cdc_wasm_host::{Chain, KnownTables, TransformConfig, chain_spec};
use tracing::subscriber::{self, NoSubscriber};

use crate::assembly::Assembly;
use crate::router::Router;

/// Transforms that an earlier run has used, from the copies in the state folder.
pub struct Restored {
    pub transforms: Vec<TransformConfig>,
    pub chain: Chain,
    pub outputs: KnownTables,
}

impl Assembly {
    /// Starts the transforms of `spec` on the stored state.
    pub fn restore(&self, spec: &ChainSpec) -> Result<Restored> {
        // The source may have lost tables that they name.
        let _quiet = subscriber::set_default(NoSubscriber::new());
        let (checkpoint, folder) =
            (&self.stored.checkpoint, self.definition.state_folder(&self.options));
        let (archive, stock_plugins) =
            (PluginArchive::new(&folder), self.definition.registry.stock_plugins);
        let transforms = chain_spec::from_spec(spec, &archive, &self.location, stock_plugins)?;
        let start = |inputs: KnownTables| {
            let compiler = &mut self.definition.compiler.lock();
            Chain::start(
                compiler,
                &transforms,
                inputs,
                &checkpoint.transforms,
                &self.store,
                &folder,
            )
        };
        let (chain, outputs) = start(self.inputs.clone()).or_else(|_| {
            let mut inputs = KnownTables { complete: false, ..self.inputs.clone() };
            for shapes in [&mut inputs.shapes, &mut inputs.initial_shapes] {
                shapes.retain(|shape| checkpoint.source_tables.contains(&shape.name));
            }
            start(inputs)
        })?;
        Ok(Restored { transforms, chain, outputs })
    }

    /// The old transforms go on with the tables and the targets that they have had, and no others:
    /// the edit may have added a mask together with a sink.
    pub(super) fn run_old_chain(&mut self, old: Restored) -> Result<()> {
        let _quiet = subscriber::set_default(NoSubscriber::new());
        let (checkpoint, mut allowed) = (&self.stored.checkpoint, Vec::new());
        for route in self.router.routes() {
            let mut tables = checkpoint.output_tables.clone();
            let record = checkpoint.sinks.get(&route.name);
            tables.retain(|_| {
                record.is_some_and(|record| !route.has_targets() || !record.targets.is_empty())
            });
            for shape in &old.outputs.shapes {
                if !self.router.is_filled(route, shape).unwrap_or(false) {
                    tables.remove(&shape.name);
                }
            }
            allowed.push(tables);
        }
        let mut routes = self.router.take_routes();
        routes
            .iter_mut()
            .zip(&allowed)
            .for_each(|(route, tables)| route.tables.restrict_to(tables));
        let outputs = KnownTables { complete: false, ..old.outputs };
        self.router = Router::new(routes, &outputs, checkpoint)?;
        self.router.logs_unrouted = false;
        (self.transforms, self.chain, self.outputs) = (old.transforms, old.chain, outputs);
        Ok(())
    }
}
