//! Prepares changed transforms beside the running ones, and offers them to the chain's thread.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use anyhow::{Context, Result};
use cdc_core::RunContext;
use cdc_core::config::{PipelineSections, WatchedFiles};
use cdc_core::event::TableShapes;
use cdc_source_kit::FullRowTables;
use cdc_store::{PluginArchive, Store, TransformRecord};
use cdc_wasm_host::{Chain, Compiler, KnownTables, TransformConfig, chain_spec};
use parking_lot::Mutex;
use plugin_sdk::Shape;
use tracing::{info, warn};

use crate::Definition;
use crate::transformer::{Input, PendingChain, SwapReply, SwapRequest};
use crate::watch::{Cause, Watch};

pub struct Reloader {
    /// Its text is the latest that changed only transforms.
    pub definition: Definition,
    /// The running ones.
    pub transforms: Vec<TransformConfig>,
    pub records: Vec<TransformRecord>,
    pub compiler: Compiler,
    /// The pipeline's.
    pub folder: PathBuf,
    pub store: Store,
    /// As the source gave them at start.
    pub tables: Vec<Shape>,
    /// The source's tables as they have come to the chain.
    pub shapes: Arc<Mutex<TableShapes>>,
    pub full_rows: FullRowTables,
    pub input: Sender<Input>,
    pub run: RunContext,
}

impl Reloader {
    pub fn run(mut self, mut watch: Watch) -> Result<()> {
        loop {
            let cause = watch.wait(&self.definition.files, &self.run.shutdown)?;
            let mut files = WatchedFiles::default();
            let transforms = self.read(&mut files);
            if files != files.now() && cause == Cause::Files {
                continue;
            }
            watch.follow(&files);
            self.definition.files = files;
            match transforms.and_then(|transforms| self.swap(transforms)) {
                Ok(false) if cause == Cause::Request => info!("the transforms are unchanged"),
                Ok(_) => {}
                Err(error) => {
                    self.run.shutdown.check()?;
                    self.run.observer.swap_refused();
                    warn!("the change is refused, and the old transforms run on: {error:#}")
                }
            }
            self.compiler.retain(&self.transforms);
        }
    }

    fn read(&mut self, files: &mut WatchedFiles) -> Result<Vec<TransformConfig>> {
        let Definition { text, registry, .. } = &mut self.definition;
        let path = text.path.clone();
        // A pipe can be read only once.
        if files.add(path.clone()).is_file() {
            let (new, _) = (registry.read_pipeline)(&path)?;
            PipelineSections::parse(&new)?;
            // Half of an edit could be wrong, and half of a file looks like this too.
            match text.same_but_for_transforms(&new)? {
                true => *text = new,
                false => warn!(
                    "{} has changed outside its [[transform]] entries, so none of its edits takes \
                     effect before a restart",
                    path.display()
                ),
            }
        }
        let file = PipelineSections::parse(text)?;
        TransformConfig::read_all(file.transforms, &file.folder, files, registry.stock_plugins)
    }

    /// Says whether anything has changed.
    fn swap(&mut self, transforms: Vec<TransformConfig>) -> Result<bool> {
        let spec = chain_spec::to_spec(&transforms)?;
        if spec == chain_spec::to_spec(&self.transforms)? {
            return Ok(false);
        }
        let archive = PluginArchive::new(self.store.folder());
        loop {
            let shapes = self.shapes.lock().clone();
            let (chain, outputs) = self.prepare(&transforms, &shapes)?;
            chain_spec::archive(&transforms, &archive)?;
            self.full_rows.extend(chain.selectors());
            let ((reply, answers), records) = (mpsc::channel(), chain.records());
            let (spec, request) = (spec.clone(), Some(SwapRequest { shapes, outputs, reply }));
            drop(self.input.send(Input::Swap(Box::new(PendingChain { chain, spec, request }))));
            info!("the changed transforms are ready, and are offered at the end of a transaction");
            match answers.recv().context("the run is ending")? {
                SwapReply::Outdated => {}
                SwapReply::Refused(error) => return Err(error),
                SwapReply::Taken(old) => {
                    drop(old);
                    (self.transforms, self.records) = (transforms, records);
                    // A file that stays only takes room.
                    drop(chain_spec::prune(&self.transforms, &archive));
                    return Ok(true);
                }
            }
        }
    }

    fn prepare(
        &mut self,
        transforms: &[TransformConfig],
        shapes: &TableShapes,
    ) -> Result<(Chain, KnownTables)> {
        let yet_to_come = self.tables.iter().filter(|shape| shapes.get(&shape.name).is_none());
        let initial_shapes: Vec<Shape> = shapes.iter().cloned().collect();
        let all = initial_shapes.iter().chain(yet_to_come).cloned().collect();
        // A slip in a name must be refused now, and not stop the run at the next row.
        let tables =
            KnownTables { shapes: all, initial_shapes: initial_shapes.clone(), complete: true };
        let (chain, outputs) = Chain::start(
            &mut self.compiler,
            transforms,
            tables,
            &self.records,
            &self.store,
            &self.folder,
        )?;
        chain.check_shapes(initial_shapes, &self.store)?;
        Ok((chain, outputs))
    }
}
