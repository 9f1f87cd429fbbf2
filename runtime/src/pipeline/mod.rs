//! Puts a pipeline together and runs it. The source, the chain and each sink have a thread; the
//! first thread writes the checkpoints.

mod check;
mod checkpointer;
mod fit;
mod launch;
mod reload;
mod resume;
mod router;
mod transformer;
mod watch;
mod workers;

use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, ensure};
use tokio::runtime::{Builder, Runtime};

pub use self::check::check;
use self::launch::Pipeline;
use self::reload::Reading;
use self::resume::Standing;
use self::router::Router;
use self::watch::Watch;
use crate::checkpoint::{Checkpoint, DeadLetters, Store, scratch_folder};
use crate::config::{self, PipelineFile, Place, Reads};
use crate::findings::Findings;
use crate::plugin::{Chain, Compiler, Tables, TransformConfig};
use crate::sink::print::{self, Format, ReaderLeft};
use crate::sink::{self, History, Route, Sink};
use crate::source::{self, BadInput, Captured, Opener, Recording};

const LIVE: &str = "live";
const REPLAY: &str = "replay";

#[derive(Default)]
pub struct Options {
    pub replay: Option<PathBuf>,
    pub print: Option<Format>,
    pub once: bool,
}

impl Options {
    fn mode(&self) -> &'static str {
        if self.replay.is_some() { REPLAY } else { LIVE }
    }
}

pub enum Failure {
    Config(Error),
    Run(Error),
}

impl Failure {
    pub fn of_opening(error: Error) -> Self {
        if error.is::<BadInput>() { Self::Run(error) } else { Self::Config(error) }
    }
}

/// What the pipeline file asks for.
struct Parts {
    name: String,
    state_dir: PathBuf,
    source: Opener,
    reading: Reading,
    place: Place,
    sinks: Vec<(Route, Box<dyn Sink>)>,
}

pub fn run(path: &Path, options: &Options) -> Result<(), Failure> {
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
    let runtime = runtime.map_err(|error| Failure::Run(error.into()))?;
    let outcome = run_on(&runtime, path, options);
    runtime.shutdown_background();
    outcome
}

fn run_on(runtime: &Runtime, path: &Path, options: &Options) -> Result<(), Failure> {
    // First of all, as SIGHUP would end the process until then.
    let mut watch = Watch::start(runtime.handle()).map_err(Failure::Run)?;
    let Parts { name, state_dir, source, reading, place, sinks } =
        read(path, options).map_err(Failure::Config)?;
    watch.follow(&reading.reads);

    let scratch = options.print.map(|_| scratch_folder()).transpose().map_err(Failure::Run)?;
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
    let (inputs, mut compiler) = (Tables { shapes, opening, complete }, Compiler::default());
    let earlier = &checkpoint.transforms;
    let started = Chain::start(&mut compiler, &reading.transforms, inputs.clone(), earlier, &store);
    let (chain, outputs) = started.map_err(Failure::Config)?;
    let (routes, mut sinks): (_, Vec<_>) = sinks.into_iter().unzip();
    let mut router = Router::new(routes, &outputs, checkpoint).map_err(Failure::Config)?;
    if let Some(Captured { server, tables }) = source.captured() {
        let beside = runtime.block_on(sinks_on(&server, &router, &mut sinks));
        router.forbid(beside.map_err(Failure::Run)?, &tables, &outputs).map_err(Failure::Config)?;
    }

    let pipeline = Pipeline {
        name,
        options,
        reading,
        place,
        store,
        standing,
        source,
        inputs,
        compiler,
        router,
        sinks,
    };
    match pipeline.run(chain, &outputs, runtime, watch) {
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

/// Prints the events that were set aside, a replay's after a live run's.
pub fn list_dead_letters(path: &Path) -> Result<(), Failure> {
    let text = config::read_text(path).map_err(Failure::Config)?;
    let state_dir = PipelineFile::parse(path, &text).map_err(Failure::Config)?.state_dir;
    let list = |mode| DeadLetters::list(&state_dir.join(mode), print::write);
    match [LIVE, REPLAY].into_iter().try_for_each(list) {
        Err(error) if !error.is::<ReaderLeft>() => Err(Failure::Run(error)),
        _ => Ok(()),
    }
}

fn read(path: &Path, options: &Options) -> Result<Parts> {
    let mut reads = Reads::default();
    let text = config::read_text(reads.note(path.into()))?;
    let PipelineFile { name, folder, state_dir, source, transforms, sinks, place } =
        PipelineFile::parse(path, &text)?;
    let transforms = TransformConfig::read_all(transforms, &folder, &mut reads)?;
    let sinks = sink::read_all(sinks, options.print, &place)?;
    ensure!(!sinks.is_empty(), "{place}: there is no [[sink]]; add one, or run with --print");
    let source = source::read(source, &name, options.replay.as_deref())?;
    let reading = Reading { path: path.into(), text, reads, transforms };
    Ok(Parts { name, state_dir, source, reading, place, sinks })
}

/// The names of the sinks that write to `server`.
async fn sinks_on(
    server: &str,
    router: &Router,
    sinks: &mut [Box<dyn Sink>],
) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for (route, sink) in router.routes().iter().zip(sinks) {
        let own = sink.server().await.with_context(|| format!("sink {}", route.name))?;
        names.extend((own.as_deref() == Some(server)).then(|| route.name.clone()));
    }
    Ok(names)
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
