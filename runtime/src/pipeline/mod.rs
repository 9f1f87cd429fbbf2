//! Puts a pipeline together and runs it. The source, the chain and each sink have a thread; the
//! first thread writes the checkpoints.

mod check;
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

pub use self::check::check;
use self::checkpointer::Checkpointer;
use self::resume::Standing;
use self::router::Router;
use self::workers::Workers;
use crate::checkpoint::{Backlog, Checkpoint, Store};
use crate::config::{self, PipelineFile};
use crate::event::Spool;
use crate::findings::Findings;
use crate::plugin::{Chain, Tables, TransformConfig};
use crate::sink::print::{Format, ReaderLeft};
use crate::sink::{self, History, Route, Sink};
use crate::source::{self, BadInput, Demands, Opener, Outlet, Recording, Source};

#[derive(Default)]
pub struct Options {
    pub replay: Option<PathBuf>,
    pub print: Option<Format>,
    pub once: bool,
}

impl Options {
    fn mode(&self) -> &'static str {
        if self.replay.is_some() { "replay" } else { "live" }
    }
}

pub enum Failure {
    Config(Error),
    Run(Error),
}

impl Failure {
    fn of_opening(error: Error) -> Self {
        if error.is::<BadInput>() { Self::Run(error) } else { Self::Config(error) }
    }
}

/// What the pipeline file asks for.
struct Parts {
    name: String,
    state_dir: PathBuf,
    source: Opener,
    transforms: Vec<TransformConfig>,
    sinks: Vec<(Route, Box<dyn Sink>)>,
}

/// A pipeline whose names have all been checked.
struct Pipeline<'o> {
    name: String,
    options: &'o Options,
    store: Store,
    standing: Standing,
    source: Box<dyn Source>,
    chain: Chain,
    router: Router,
    sinks: Vec<Box<dyn Sink>>,
}

pub fn run(path: &Path, options: &Options) -> Result<(), Failure> {
    let Parts { name, state_dir, source, transforms, sinks } =
        read(path, options).map_err(Failure::Config)?;

    let scratch = options.print.map(|_| tempfile::tempdir()).transpose();
    let scratch = scratch.context("cannot create a temporary folder").map_err(Failure::Run)?;
    let folder = scratch
        .as_ref()
        .map_or_else(|| state_dir.join(options.mode()), |scratch| scratch.path().into());
    let store = Store::open(&folder).map_err(Failure::Run)?;
    let mut standing = Standing::read(&store).map_err(Failure::Run)?;

    let mut findings = Findings::default();
    let opened = source(standing.memory(&store).map_err(Failure::Run)?, &mut findings);
    findings.enforce().map_err(Failure::Run)?;
    let mut source = opened.map_err(Failure::of_opening)?;
    let opening = standing.seek(&mut *source).map_err(Failure::Run)?;
    source.check(&mut findings).and_then(|()| findings.enforce()).map_err(Failure::Run)?;

    let checkpoint = &standing.checkpoint;
    let (shapes, complete) = source.tables();
    let tables = Tables { shapes, opening: opening.clone(), complete };
    let started = Chain::start(transforms, tables, &checkpoint.transforms, &store);
    let (chain, tables) = started.map_err(Failure::Config)?;
    let (routes, sinks) = sinks.into_iter().unzip();
    let router = Router::new(routes, &tables, checkpoint).map_err(Failure::Config)?;

    match (Pipeline { name, options, store, standing, source, chain, router, sinks })
        .run(opening, &tables)
    {
        Err(error) if options.print.is_some() && error.is::<ReaderLeft>() => Ok(()),
        outcome => outcome.map_err(Failure::Run),
    }
}

/// Writes a capture of the pipeline's source. The rest of the pipeline plays no part.
pub fn record(path: &Path, recording: &Recording) -> Result<(), Failure> {
    let text = config::read_text(path).map_err(Failure::Config)?;
    let file = PipelineFile::parse(path, &text).map_err(Failure::Config)?;
    source::record(file.source, &file.name, recording).map_err(Failure::of_opening)
}

fn read(path: &Path, options: &Options) -> Result<Parts> {
    let text = config::read_text(path)?;
    let PipelineFile { name, folder, state_dir, source, transforms, sinks, place } =
        PipelineFile::parse(path, &text)?;
    let transforms = transforms.into_iter().map(|section| TransformConfig::read(section, &folder));
    let transforms = transforms.collect::<Result<_>>()?;
    let sinks = sink::read_all(sinks, options.print, &place)?;
    ensure!(!sinks.is_empty(), "{place}: there is no [[sink]]; add one, or run with --print");
    let source = source::read(source, &name, options.replay.as_deref())?;
    Ok(Parts { name, state_dir, source, transforms, sinks })
}

fn history(
    pipeline: &str,
    mode: &'static str,
    route: &Route,
    checkpoint: &Checkpoint,
    store: &Store,
) -> History {
    History {
        pipeline: pipeline.into(),
        mode,
        sink: route.name.clone(),
        lineage: checkpoint.lineage.clone(),
        record: checkpoint.sinks.get(&route.name).cloned().unwrap_or_default(),
        journal: store.journal(&route.name),
    }
}

impl Pipeline<'_> {
    /// `opening` are the source's tables at the checkpoint.
    fn run(self, opening: Vec<Shape>, outputs: &Tables) -> Result<()> {
        let checkpoint = &self.standing.checkpoint;
        resume::check_transforms(checkpoint, &self.chain.records(), &outputs.opening)?;
        self.router.check_targets_are_filled(&outputs.opening)?;
        // No sink may hold a lineage that the state folder does not.
        self.store.save(checkpoint, &[])?;

        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let outcome = self.deliver(&runtime, opening);
        runtime.shutdown_background();
        outcome
    }

    fn deliver(self, runtime: &Runtime, opening: Vec<Shape>) -> Result<()> {
        let Self { name, options, store, standing, source, chain, router, mut sinks } = self;
        let (checkpoint, mut landmarks) = (&standing.checkpoint, Vec::new());
        for (route, sink) in router.routes().iter().zip(&mut sinks) {
            let reached = runtime
                .block_on(sink.open(history(&name, options.mode(), route, checkpoint, &store)))
                .with_context(|| format!("sink {}", route.name))?;
            landmarks.extend(reached.filter(|mark| mark.sequence > checkpoint.sequence()));
        }
        landmarks.sort_by_key(|mark| mark.sequence);
        landmarks.dedup();
        let backlog =
            (!source.repeats() && options.print.is_none()).then(|| Backlog(store.clone()));
        if backlog.is_some() {
            landmarks.drain(..).try_for_each(|mark| standing.check_backlog_has(&mark))?;
        }
        let from = if checkpoint.mark.is_some() { "its checkpoint" } else { "the beginning" };
        info!("{name} starts from {from}");

        // Later, a new stateful transform is refused.
        let primed =
            if checkpoint.mark.is_none() { chain.primed.clone() } else { Default::default() };
        let demands = Demands { once: options.once, whole: chain.selectors(), primed };
        let (reporter, reports) = mpsc::channel();
        let names = router.routes().iter().map(|route| route.name.clone()).collect();
        let workers = Workers::start(runtime.handle().clone(), reporter, chain, router, sinks)?;
        let spool = Spool::new(store.folder().into());
        let mut outlet =
            Outlet::new(spool, checkpoint.sequence(), landmarks, opening, workers.intake());
        workers.start_source(move || {
            backlog.map(|backlog| outlet.resume(backlog, &source.tables().0)).transpose()?;
            source.run(&mut outlet, &demands)
        })?;
        Checkpointer::new(store, standing.checkpoint, names).run(&reports)
    }
}
