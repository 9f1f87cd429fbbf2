//! Opens the source and the plugins, and checks every name in the pipeline against them.

use anyhow::{Context, Result};
use cdc_core::config::{ConfigLocation, TableSelector};
use cdc_core::event::Position;
use cdc_core::findings::Findings;
use cdc_sink_kit::{Route, Sink, SinkServer, SinkStartState};
use cdc_source_kit::{Access, CapturedTables, Source, SourceContext};
use cdc_store::{Checkpoint, Store};
use cdc_wasm_host::{Chain, KnownTables, TransformConfig};
use plugin_sdk::Shape;

use crate::assembler::Assembler;
use crate::backfill::{SharedRows, Work};
use crate::definition::Components;
use crate::edit::{Impact, after_ddl};
use crate::executor::Executor;
use crate::options::Role;
use crate::resume::StoredState;
use crate::router::{CapturedTargets, Router};
use crate::worker_filter::WorkerFilter;
use crate::{Definition, Failure, Options};

/// A pipeline whose names have all been checked, ready to [launch](Self::launch).
pub struct Assembly {
    pub definition: Definition,
    pub options: Options,
    pub role: Role,
    pub location: ConfigLocation,
    /// The pipeline's own, or a scratch one.
    pub store: Store,
    pub stored: StoredState,
    pub source: Box<dyn Source>,
    /// The source's tables.
    pub inputs: KnownTables,
    /// Those tables as they are where the source goes on reading, which is after the backlog.
    pub resumed_shapes: Vec<Shape>,
    pub transforms: Vec<TransformConfig>,
    pub chain: Chain,
    /// The tables that come out of the chain.
    pub outputs: KnownTables,
    pub router: Router,
    pub sinks: Vec<Box<dyn Sink>>,
    /// Where workers share the source.
    pub worker_filter: Option<WorkerFilter>,
    pub edit: EditEffect,
    /// A backfill's rows, which the run keeps up to date.
    pub expected: Option<SharedRows>,
    /// For [`SourceOptions::until`](cdc_source_kit::SourceOptions::until).
    pub until: Option<Position>,
    /// The run ends as with `once`, though the pipeline goes on.
    pub ends_when_caught_up: bool,
    pub executor: Executor,
}

/// What becomes of the edits since the last run, if there are any.
pub enum EditEffect {
    /// The run has the edited transforms.
    Applied(Impact),
    /// It has the old ones, until a backfill is ready to take over.
    Deferred(Impact),
    /// It must not be launched, as only a backfill can go on.
    Halted(Impact),
}

impl Assembly {
    /// It writes nothing.
    pub fn new(
        components: Components,
        store: Store,
        role: Role,
        Assembler { options, executor, other_readers, .. }: &Assembler,
    ) -> Result<Self, Failure> {
        let Components { definition, location, source, transforms, sinks, run } = components;
        let (mut stored, mut findings) = (StoredState::read(&store)?, Findings::default());
        let (options, other_readers) = (options.clone(), other_readers.clone());
        let access = match role {
            _ if options.print.is_some() => Access::DryRun,
            Role::Deliver | Role::Resend => Access::Deliver,
            Role::Reference if other_readers.has_backfill() => Access::Backfill,
            Role::Reference => Access::Inspect,
        };
        let context = StoredState::source_context(&store, &run)?;
        let opened = source(SourceContext { access, other_readers, ..context }, &mut findings);
        findings.enforce()?;
        let mut source = opened.map_err(Failure::of_opening)?;
        let resumed_shapes = stored.seek(&mut *source, &options, role)?;
        let initial_shapes = stored.initial_shapes(&resumed_shapes);
        source.check(&mut findings).and_then(|()| findings.enforce())?;

        let (shapes, complete) = source.tables();
        let mut inputs = KnownTables { shapes, initial_shapes, complete };
        let (earlier, folder) = (&stored.checkpoint.transforms, definition.state_folder(&options));
        let (chain, outputs) = start_chain(Some(&mut source), &mut inputs, |inputs| {
            Chain::start(
                &mut definition.compiler.lock(),
                &transforms,
                inputs,
                earlier,
                &store,
                &folder,
            )
        })?;
        let (routes, sinks) = sinks.into_iter().unzip();
        let router = Router::new(routes, &outputs, &stored.checkpoint).map_err(Failure::Config)?;
        let mut assembly = Self {
            definition,
            options,
            role,
            location,
            store,
            stored,
            source,
            inputs,
            resumed_shapes,
            transforms,
            chain,
            outputs,
            router,
            sinks,
            worker_filter: None,
            edit: EditEffect::Applied(Impact::default()),
            expected: None,
            until: None,
            ends_when_caught_up: false,
            executor: executor.for_run(run),
        };
        // On the edited transforms' tables, which the old ones may be about to stand in for.
        let captured = assembly.forbid_captured_targets()?;
        if role == Role::Deliver {
            assembly.review_edit()?;
        }
        if !captured.is_empty() {
            assembly.router.forbid(captured, &assembly.outputs).map_err(Failure::Config)?;
        }
        assembly.plan_workers()?;
        Ok(assembly)
    }

    /// A service that has run before waits for a sink. In any other run, the URL may be wrong.
    pub fn waits_for_sinks(&self) -> bool {
        let Options { once, replay, .. } = &self.options;
        self.stored.checkpoint.batch_end.is_some() && !once && replay.is_none()
    }

    /// The backfill that this run is to have beside it, or in its place.
    pub fn pending_work(&self) -> Result<Option<Work>> {
        if self.source.is_shared() || !self.source.can_reopen() || self.options.print.is_some() {
            return Ok(None);
        }
        let mut checkpoint = self.stored.checkpoint.clone();
        match &self.edit {
            EditEffect::Applied(impact) => {
                impact.clone().record(&mut checkpoint);
                Work::pending(&checkpoint, &self.definition, None)
            }
            EditEffect::Deferred(impact) | EditEffect::Halted(impact) => {
                Work::pending(&checkpoint, &self.definition, Some(impact))
            }
        }
    }

    /// The name and the `tables` of each sink that stores rows.
    pub fn storing_sinks(&self) -> Vec<(String, TableSelector)> {
        let routes = self.router.routes().iter().filter(|route| route.has_targets());
        routes.map(|route| (route.name.clone(), route.tables.clone())).collect()
    }

    /// Returns the sinks on a source's server, each with the tables that it must not write to.
    fn forbid_captured_targets(&mut self) -> Result<Vec<CapturedTargets>, Failure> {
        let captured = self.source.captured();
        if captured.is_empty() || self.role == Role::Reference {
            return Ok(Vec::new());
        }
        let (waits, executor) = (self.waits_for_sinks(), &self.executor);
        let ask = |name: &str, sink: &mut dyn Sink| {
            reach_sink(executor, name, waits, || executor.block_on(sink.server()))
        };
        let sinks = sinks_on(&captured, &self.router, &mut self.sinks, ask)?;
        self.router.forbid(sinks.clone(), &self.outputs).map_err(Failure::Config)?;
        Ok(sinks)
    }

    fn plan_workers(&mut self) -> Result<(), Failure> {
        let Self { options, role, store, source, chain, outputs, router, .. } = self;
        let planned = WorkerFilter::plan(
            &mut **source,
            (chain, outputs),
            router,
            (options, *role, self.definition.backfills),
            store,
        );
        let Some(filter) = planned.map_err(Failure::Config)? else { return Ok(()) };
        if self.options.joins_group(self.role) && self.role != Role::Resend {
            let Self { definition, source, outputs, router, sinks, executor, .. } = &*self;
            let writers_of = |index: usize, shape: &Shape| {
                reach_sink(executor, &router.routes()[index].name, self.waits_for_sinks(), || {
                    let reader = executor.block_on(sinks[index].reader(shape))?;
                    let writers = reader.into_iter().flat_map(|reader| reader.writers());
                    Ok(writers.map(|writer| writer.pipeline).collect())
                })
            };
            filter.check_offsets_are_kept(
                (&definition.name, &**source),
                (router, outputs),
                writers_of,
            )?;
        }
        self.worker_filter = Some(filter);
        Ok(())
    }
}

/// Tries again for as long as the source finds more tables, of which a transform may need one.
/// Transforms that need DDL which is yet to be read are started too, and the edit's review defers them.
pub fn start_chain<T>(
    mut source: Option<&mut Box<dyn Source>>,
    inputs: &mut KnownTables,
    start: impl Fn(KnownTables) -> Result<T>,
) -> Result<T, Failure> {
    loop {
        let can_defer = source.as_ref().is_some_and(|source| !source.is_shared());
        let started = start(inputs.clone())
            .or_else(|error| after_ddl(inputs).filter(|_| can_defer).map_or(Err(error), &start));
        let error = match started {
            Ok(started) => return Ok(started),
            Err(error) => Failure::Config(error),
        };
        let Some(source) = &mut source else { return Err(error) };
        if !source.find_more_tables()? {
            return Err(error);
        }
        (inputs.shapes, inputs.complete) = source.tables();
    }
}

pub fn reach_sink<T>(
    executor: &Executor,
    sink: &str,
    waits: bool,
    mut attempt: impl FnMut() -> Result<T>,
) -> Result<T> {
    match waits {
        true => executor.retry(sink, attempt),
        false => attempt().with_context(|| format!("sink {sink}")),
    }
}

/// The names of the sinks that write to a captured server, each with the tables captured there.
pub fn sinks_on(
    captured: &[CapturedTables],
    router: &Router,
    sinks: &mut [Box<dyn Sink>],
    server_of: impl Fn(&str, &mut dyn Sink) -> Result<Option<SinkServer>>,
) -> Result<Vec<CapturedTargets>> {
    let mut found = Vec::new();
    for (route, sink) in router.routes().iter().zip(sinks) {
        let Some(server) = server_of(&route.name, &mut **sink)? else { continue };
        let there = captured.iter().filter(|captured| captured.server == server.id);
        found.extend(there.map(|captured| CapturedTargets {
            sink: route.name.clone(),
            default_schema: server.default_schema.clone(),
            tables: captured.tables.clone(),
        }));
    }
    Ok(found)
}

pub fn sink_start_state(
    pipeline: &str,
    mode: &'static str,
    route: &Route,
    checkpoint: &Checkpoint,
    store: &Store,
) -> SinkStartState {
    SinkStartState {
        pipeline: pipeline.into(),
        mode,
        sink: route.name.clone(),
        lineage: checkpoint.lineage.clone(),
        record: checkpoint.sinks.get(&route.name).cloned().unwrap_or_default(),
        journal: store.journal(&route.name),
        takes_over_at: None,
        unrepaired: checkpoint.backfill.unrepaired.clone(),
        take_over: checkpoint
            .backfill
            .request
            .as_ref()
            .and_then(|request| request.take_over.clone()),
        has_other_workers: false,
        source_catalog: None,
    }
}
