//! Opens the source and the plugins, and checks every name in the pipeline against them.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use cdc_core::config::ConfigLocation;
use cdc_core::findings::Findings;
use cdc_sink_kit::{Route, Sink, SinkStartState};
use cdc_source_kit::{CapturedTables, Source};
use cdc_store::{Checkpoint, Store};
use cdc_wasm_host::{Chain, Compiler, KnownTables, TransformConfig};
use plugin_sdk::{Shape, TableName};

use crate::definition::Components;
use crate::executor::Executor;
use crate::options::Role;
use crate::resume::StoredState;
use crate::router::Router;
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
    pub transforms: Vec<TransformConfig>,
    pub compiler: Compiler,
    pub chain: Chain,
    /// The tables that come out of the chain.
    pub outputs: KnownTables,
    pub router: Router,
    pub sinks: Vec<Box<dyn Sink>>,
    /// Where workers share the source.
    pub worker_filter: Option<WorkerFilter>,
    /// For the batcher's field of that name.
    pub reset_tables: BTreeSet<TableName>,
    pub executor: Executor,
}

impl Assembly {
    /// It writes nothing.
    pub fn new(
        components: Components,
        store: Store,
        (options, role): (Options, Role),
        executor: &Executor,
    ) -> Result<Self, Failure> {
        let Components { definition, location, source, transforms, sinks, run } = components;
        let (mut stored, mut findings) = (StoredState::read(&store)?, Findings::default());
        let opened = source(StoredState::source_context(&store, &run)?, &mut findings);
        findings.enforce()?;
        let mut source = opened.map_err(Failure::of_opening)?;
        let initial_shapes = stored.seek(&mut *source, &options, role)?;
        source.check(&mut findings).and_then(|()| findings.enforce())?;

        let (shapes, complete) = source.tables();
        let (inputs, mut compiler) =
            (KnownTables { shapes, initial_shapes, complete }, Compiler::default());
        let (earlier, folder) = (&stored.checkpoint.transforms, definition.state_folder(&options));
        let (chain, outputs) =
            Chain::start(&mut compiler, &transforms, inputs.clone(), earlier, &store, &folder)
                .map_err(Failure::Config)?;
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
            transforms,
            compiler,
            chain,
            outputs,
            router,
            sinks,
            worker_filter: None,
            reset_tables: BTreeSet::new(),
            executor: executor.for_run(run),
        };
        assembly.forbid_captured_targets()?;
        assembly.plan_workers()?;
        Ok(assembly)
    }

    /// A service that has run before waits for a sink. In any other run, the URL may be wrong.
    pub fn waits_for_sinks(&self) -> bool {
        let Options { once, replay, .. } = &self.options;
        self.stored.checkpoint.batch_end.is_some() && !once && replay.is_none()
    }

    fn forbid_captured_targets(&mut self) -> Result<(), Failure> {
        let Some(CapturedTables { server, tables }) = self.source.captured() else { return Ok(()) };
        let (waits, executor) = (self.waits_for_sinks(), &self.executor);
        let ask = |name: &str, sink: &mut dyn Sink| {
            reach_sink(executor, name, waits, || executor.block_on(sink.server_id()))
        };
        let sinks = sinks_on(&server, &self.router, &mut self.sinks, ask)?;
        self.router.forbid(sinks, &tables, &self.outputs).map_err(Failure::Config)
    }

    fn plan_workers(&mut self) -> Result<(), Failure> {
        let Self { options, role, store, source, chain, outputs, router, .. } = self;
        let planned =
            WorkerFilter::plan(&mut **source, (chain, outputs), router, (options, *role), store);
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

/// The names of the sinks that write to `server`.
pub fn sinks_on(
    server: &str,
    router: &Router,
    sinks: &mut [Box<dyn Sink>],
    server_of: impl Fn(&str, &mut dyn Sink) -> Result<Option<String>>,
) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for (route, sink) in router.routes().iter().zip(sinks) {
        let is_on_server = server_of(&route.name, &mut **sink)?.as_deref() == Some(server);
        names.extend(is_on_server.then(|| route.name.clone()));
    }
    Ok(names)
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
        replaces: Vec::new(),
        has_other_workers: false,
    }
}
