//! Puts a pipeline together and runs it. The source, the chain and each sink have a thread; the
//! first thread writes the checkpoints.

mod checkpointer;
mod resume;
mod router;
mod workers;

use std::path::{Path, PathBuf};
use std::sync::mpsc;

use anyhow::{Context, Error, Result, ensure};
use plugin_sdk::Shape;
use tokio::runtime::{Builder, Runtime};
use tracing::info;

use self::checkpointer::Checkpointer;
use self::router::Router;
use self::workers::Workers;
use crate::checkpoint::{Checkpoint, Store};
use crate::config::{self, PipelineFile};
use crate::event::Spool;
use crate::plugin::{Chain, Tables, TransformConfig};
use crate::sink::print::{Format, ReaderLeft};
use crate::sink::{self, History, Route, Sink};
use crate::source::{self, BadInput, Outlet, Source};

pub struct Options {
    pub replay: Option<PathBuf>,
    pub print: Option<Format>,
}

pub enum Failure {
    Config(Error),
    Run(Error),
}

/// What the pipeline file asks for.
struct Parts {
    name: String,
    state_dir: PathBuf,
    source: Box<dyn Source>,
    transforms: Vec<TransformConfig>,
    sinks: Vec<(Route, Box<dyn Sink>)>,
}

/// A pipeline whose names have all been checked.
struct Pipeline {
    name: String,
    mode: &'static str,
    store: Store,
    checkpoint: Checkpoint,
    source: Box<dyn Source>,
    chain: Chain,
    router: Router,
    sinks: Vec<Box<dyn Sink>>,
}

pub fn run(path: &Path, options: &Options) -> Result<(), Failure> {
    let blame = |error: Error| {
        if error.is::<BadInput>() { Failure::Run(error) } else { Failure::Config(error) }
    };
    let Parts { name, state_dir, mut source, transforms, sinks } =
        read(path, options).map_err(blame)?;

    let mode = if options.replay.is_some() { "replay" } else { "live" };
    let scratch = options.print.map(|_| tempfile::tempdir()).transpose();
    let scratch = scratch.context("cannot create a temporary folder").map_err(Failure::Run)?;
    let folder =
        scratch.as_ref().map_or_else(|| state_dir.join(mode), |scratch| scratch.path().into());
    let store = Store::open(&folder).map_err(Failure::Run)?;
    let checkpoint = store.checkpoint().map_err(Failure::Run)?;
    let checkpoint = checkpoint.unwrap_or_else(|| Checkpoint::new(source.identity()));

    let opening = resume::seek(&checkpoint, &mut *source).map_err(Failure::Run)?;

    let (shapes, complete) = source.tables();
    let tables = Tables { shapes, opening: opening.clone(), complete };
    let started = Chain::start(transforms, tables, &checkpoint.transforms, &store);
    let (chain, tables) = started.map_err(Failure::Config)?;
    let (routes, sinks) = sinks.into_iter().unzip();
    let router = Router::new(routes, &tables, &checkpoint).map_err(Failure::Config)?;

    match (Pipeline { name, mode, store, checkpoint, source, chain, router, sinks })
        .run(opening, &tables)
    {
        Err(error) if options.print.is_some() && error.is::<ReaderLeft>() => Ok(()),
        outcome => outcome.map_err(Failure::Run),
    }
}

fn read(path: &Path, options: &Options) -> Result<Parts> {
    let text = config::read_text(path)?;
    let PipelineFile { name, folder, state_dir, source, transforms, sinks, place } =
        PipelineFile::parse(path, &text)?;
    let transforms = transforms.into_iter().map(|section| TransformConfig::read(section, &folder));
    let transforms = transforms.collect::<Result<_>>()?;
    let sinks = sink::read_all(sinks, options.print, &place)?;
    ensure!(!sinks.is_empty(), "{place}: there is no [[sink]]; add one, or run with --print");
    let source = source::open(source, &name, options.replay.as_deref())?;
    Ok(Parts { name, state_dir, source, transforms, sinks })
}

impl Pipeline {
    /// `opening` are the source's tables at the checkpoint.
    fn run(mut self, opening: Vec<Shape>, outputs: &Tables) -> Result<()> {
        resume::check_transforms(&self.checkpoint, &self.chain.records(), &outputs.opening)?;
        self.router.check_targets_are_filled(&outputs.opening)?;
        self.checkpoint.source = self.source.identity();
        // No sink may hold a lineage that the state folder does not.
        self.store.save(&self.checkpoint, &[])?;

        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let outcome = self.deliver(&runtime, opening);
        runtime.shutdown_background();
        outcome
    }

    fn deliver(self, runtime: &Runtime, opening: Vec<Shape>) -> Result<()> {
        let Self { name, mode, store, checkpoint, source, chain, router, mut sinks } = self;
        let mut landmarks = Vec::new();
        for (route, sink) in router.routes().iter().zip(&mut sinks) {
            let history = History {
                pipeline: name.clone(),
                mode,
                sink: route.name.clone(),
                lineage: checkpoint.lineage.clone(),
                record: checkpoint.sinks.get(&route.name).cloned().unwrap_or_default(),
                journal: store.journal(&route.name),
            };
            let reached = runtime
                .block_on(sink.open(history))
                .with_context(|| format!("sink {}", route.name))?;
            landmarks.extend(reached.filter(|mark| mark.sequence > checkpoint.sequence()));
        }
        landmarks.sort_by_key(|mark| mark.sequence);
        landmarks.dedup();
        let from = if checkpoint.mark.is_some() { "its checkpoint" } else { "the beginning" };
        info!("{name} starts from {from}");

        let (reporter, reports) = mpsc::channel();
        let names = router.routes().iter().map(|route| route.name.clone()).collect();
        let workers = Workers::start(runtime.handle().clone(), reporter, chain, router, sinks)?;
        let spool = Spool::new(store.folder().into());
        let outlet =
            Outlet::new(spool, checkpoint.sequence(), landmarks, opening, workers.intake());
        workers.start_source(source, outlet)?;
        Checkpointer::new(store, checkpoint, names).run(&reports)
    }
}
