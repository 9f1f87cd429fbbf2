//! `cdc-run check`: all that a run tests at its start, with nothing written anywhere.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow};
use cdc_core::RunContext;
use cdc_core::activity::Activity;
use cdc_core::findings::Findings;
use cdc_core::spill::scratch_folder;
use cdc_sink_kit::SinkStartState;
use cdc_source_kit::BadInput;
use cdc_store::Store;
use cdc_wasm_host::{Chain, KnownTables};
use plugin_sdk::TableName;
use tracing::subscriber::{self, NoSubscriber};

use crate::assembler::Assembler;
use crate::assembly::{EditEffect, sink_start_state, sinks_on, start_chain};
use crate::definition::{Components, Start};
use crate::executor::Executor;
use crate::options::Role;
use crate::resume::StoredState;
use crate::router::Router;
use crate::worker_filter::WorkerFilter;
use crate::{Definition, Failure, Options};

pub fn check(definition: &Definition, options: &Options) -> Result<(), Failure> {
    let components = definition.configure(options, Start::AsConfigured, RunContext::default());
    let components = components.map_err(Failure::Config)?;
    let mut findings = Findings::default();
    findings.is_shown = true;
    findings.passed(format!("{} is well formed", definition.text.path.display()));
    let activity = Activity::start("checking");
    let outcome = examine(components, options, &mut findings);
    drop(activity);
    print!("{findings}");
    outcome?;
    match findings.faults().count() {
        0 => Ok(()),
        1 => Err(Failure::Run(anyhow!("the check found a fault"))),
        count => Err(Failure::Run(anyhow!("the check found {count} faults"))),
    }
}

fn examine(
    components: Components,
    options: &Options,
    findings: &mut Findings,
) -> Result<(), Failure> {
    let mode = options.mode();
    let Components { definition, source, transforms, sinks, run, .. } = components;
    let (folder, scratch) = (definition.state_folder(options), scratch_folder()?);
    let existing = Store::open_existing(&folder).transpose();
    let is_in_use = matches!(&existing, Some(Err(error)) if Store::is_in_use(error));
    if is_in_use {
        findings.warning("the pipeline is running, so its position was not checked", "");
    }
    let existing =
        existing.filter(|_| !is_in_use).and_then(|opened| findings.fault_if_error(opened));
    let store = existing.map_or_else(|| Store::open(scratch.path()), Ok)?;
    let mut stored = StoredState::read(&store)?;

    let mut opened = match source(StoredState::source_context(&store, &run)?, findings) {
        Err(error) if !error.is::<BadInput>() => return Err(Failure::Config(error)),
        opened => findings.fault_if_error(opened),
    };
    let mut tables =
        KnownTables { shapes: Vec::new(), initial_shapes: Vec::new(), complete: false };
    // With no tables to go by, every name in the file would be warned of.
    let _quiet = opened.is_none().then(|| subscriber::set_default(NoSubscriber::new()));
    let captured = opened.as_ref().map(|source| source.captured()).unwrap_or_default();
    let is_shared = opened.as_ref().is_some_and(|source| source.is_shared());
    if let Some(source) = &mut opened {
        (tables.shapes, tables.complete) = source.tables();
        if let Some(resumed) =
            findings.fault_if_error(stored.seek(&mut **source, options, Role::Deliver))
        {
            tables.initial_shapes = stored.initial_shapes(&resumed);
            let checked = if is_in_use { Ok(()) } else { source.check(findings) };
            findings.fault_if_error(checked);
        }
    }

    let checkpoint = &stored.checkpoint;
    let (chain, tables) = start_chain(opened.as_mut(), &mut tables, |tables| {
        let compiler = &mut definition.compiler.lock();
        Chain::start(compiler, &transforms, tables, &checkpoint.transforms, &store, &folder)
    })?;
    chain
        .records()
        .iter()
        .for_each(|record| findings.passed(format!("transform {} loads", record.name)));
    let (routes, mut sinks): (_, Vec<_>) = sinks.into_iter().unzip();
    let mut router = Router::new(routes, &tables, checkpoint).map_err(Failure::Config)?;
    if let Some(source) = &mut opened {
        WorkerFilter::plan(
            &mut **source,
            (&chain, &tables),
            &router,
            (options, Role::Deliver, definition.backfills),
            &store,
        )
        .map_err(Failure::Config)?;
    }
    let mut backfilled = checkpoint.backfill.unrepaired.clone();
    // An input that can be read only once is not opened again.
    let can_review =
        opened.is_some_and(|source| source.can_reopen()) && findings.faults().next().is_none();
    if can_review && checkpoint.batch_end.is_some() {
        let reviewed = review_edit(&definition, options, &store, findings);
        backfilled.extend(findings.fault_if_error(reviewed).into_iter().flatten());
    }
    let executor = Executor::new(run)?;
    // A sink that cannot be reached is a finding below.
    if !captured.is_empty()
        && let Ok(beside) =
            sinks_on(&captured, &router, &mut sinks, |_, sink| executor.block_on(sink.server()))
    {
        router.forbid(beside, &tables).map_err(Failure::Config)?;
    }
    for (route, sink) in router.routes().iter().zip(&mut sinks) {
        let is_taking_over = checkpoint.backfill.takes_over_position
            || checkpoint.unfinished_resync.is_some()
            || checkpoint.backfill.request.is_some();
        let start_state = (!is_in_use && !is_shared && !is_taking_over).then(|| SinkStartState {
            unrepaired: backfilled.clone(),
            ..sink_start_state(&definition.name, mode, route, checkpoint, &store)
        });
        let kept = tables.shapes.iter().filter(|shape| route.stores(&shape.name));
        let shapes: Result<Vec<_>> = kept.map(|shape| route.policy.target_shape(shape)).collect();
        let faults = findings.faults().count();
        findings.about(&format!("sink {}", route.name), |findings| {
            let check = |shapes| executor.block_on(sink.check_privileges(shapes, findings));
            let checked = shapes.as_deref().map_or(Ok(()), check);
            findings.fault_if_error(checked);
        });
        if findings.faults().count() > faults {
            continue;
        }
        let checked =
            shapes.and_then(|shapes| executor.block_on(sink.check(start_state.as_ref(), &shapes)));
        if findings
            .fault_if_error(checked.with_context(|| format!("sink {}", route.name)))
            .is_some()
        {
            findings.passed(format!("sink {} is ready", route.name));
        }
    }
    Ok(())
}

/// Refuses an edit as a run would. Returns the tables that a backfill is to redo.
fn review_edit(
    definition: &Definition,
    options: &Options,
    store: &Store,
    findings: &mut Findings,
) -> Result<BTreeSet<TableName>> {
    let options = Options { once: true, ..options.clone() };
    let assemble = || {
        let assembler = Assembler {
            has_reached_source: true,
            ..Assembler::new(definition, options, RunContext::default())?
        };
        assembler.assemble(store.clone(), Start::AsConfigured, Role::Deliver)
    };
    let assembly = assemble().map_err(Failure::into_error)?;
    let Some(work) = assembly.pending_work()? else {
        if let EditEffect::Applied(impact) = &assembly.edit {
            impact.log(definition.backfills);
        }
        return Ok(BTreeSet::new());
    };
    findings.passed("the next run begins a backfill, or goes on with one; `cdc-run plan` shows what an edit changes");
    Ok(work.tables)
}
