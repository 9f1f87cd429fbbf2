//! A second run of the pipeline, with a state of its own and the expected rows in place of the sinks.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Result;
use async_trait::async_trait;
use cdc_core::config::TableSelector;
use cdc_sink_kit::{Delivery, Route, Sink};
use cdc_store::{Checkpoint, DeadLetter, Store, TransformRecord};
use cdc_wasm_host::TableDependencies;
use parking_lot::{Mutex, MutexGuard};
use plugin_sdk::{Head, TableName};
use tracing::info;

use super::Resync;
use super::expected::{ExpectedRows, NeedsFullRead, Outputs};
use crate::assembly::Assembly;
use crate::definition::Start;
use crate::router::Router;
use crate::{Failure, control};

pub struct ReferenceRun {
    pub store: Store,
    expected: Arc<Mutex<ExpectedRows>>,
    /// None where every table is read again.
    pub scope: Option<Scope>,
}

/// A part of the pipeline that shares no target and no state with the rest. The rest goes on from a
/// copy of the live state, so that all of it ends at one position.
pub struct Scope {
    pub sources: BTreeSet<TableName>,
    pub outputs: Outputs,
}

/// The tables that a resync is for, by their names in the source or after the transforms.
pub enum Selection {
    All,
    Matching(TableSelector),
    Exactly(BTreeSet<TableName>),
}

impl ReferenceRun {
    /// Runs until it has all that was committed when its tables were read.
    pub fn build(
        resync: &Resync,
        selection: &Selection,
        needed: &BTreeSet<TableName>,
    ) -> Result<Self, Failure> {
        let folder = resync.scratch.join(uuid::Uuid::new_v4().to_string());
        let store = Store::open(&folder)?;
        let (store, scope) = match narrow(resync, selection, needed)? {
            Some((copy, scope)) => (copy.move_to(&folder)?, Some(scope)),
            None => (store, None),
        };
        match &scope {
            None => info!("reading every table"),
            Some(Scope { sources, .. }) => {
                info!(
                    "reading {}",
                    sources.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
                );
            }
        }
        let expected = ExpectedRows::open(
            &folder.join("rows"),
            scope.as_ref().map(|scope| scope.outputs.clone()),
        )?;
        let reference = Self { store, expected: Arc::new(Mutex::new(expected)), scope };
        reference.run(
            resync,
            reference.scope.iter().flat_map(|scope| scope.sources.clone()).collect(),
        )?;
        reference.expected().is_complete = true;
        Ok(reference)
    }

    /// Goes on to all that is committed now.
    pub fn catch_up(&self, resync: &Resync) -> Result<(), Failure> {
        self.run(resync, BTreeSet::new())
    }

    /// Whether it has read again the table that the letter is about.
    pub fn redoes(&self, letter: &DeadLetter) -> bool {
        let has = |scope: &Scope| {
            letter.table().is_ok_and(|name| {
                scope.sources.contains(&name) || scope.outputs.whole.contains(&name)
            })
        };
        self.scope.as_ref().is_none_or(has)
    }

    pub fn expected(&self) -> MutexGuard<'_, ExpectedRows> {
        self.expected.lock()
    }

    fn run(&self, resync: &Resync, reset_tables: BTreeSet<TableName>) -> Result<(), Failure> {
        let mut assembly = resync.assemble(self.store.clone(), Start::WithSnapshot)?;
        let routes = assembly.router.routes().iter().filter(|route| route.has_targets());
        let kept: Vec<_> = routes.map(|route| route.tables.clone()).collect();
        assembly.reset_tables = reset_tables;
        Ok(run_into(assembly, ExpectedRowsSink { expected: self.expected.clone(), kept })?)
    }
}

/// Runs a pipeline with `sink` in place of its own.
pub fn run_into(mut assembly: Assembly, sink: impl Sink + 'static) -> Result<()> {
    let routes = vec![Route::for_all_tables("scratch", &assembly.location)];
    assembly.router = Router::new(routes, &assembly.outputs, &Checkpoint::default())?;
    assembly.sinks = vec![Box::new(sink)];
    assembly.run()
}

/// A copy of the live state that has forgotten the scope, unless that would be everything.
fn narrow(
    resync: &Resync,
    selection: &Selection,
    needed: &BTreeSet<TableName>,
) -> Result<Option<(Store, Scope)>, Failure> {
    if matches!(selection, Selection::All) || resync.options.replay.is_some() {
        return Ok(None);
    }
    let (store, _) = control::copy_store(&resync.folder)?;
    let mut checkpoint = store.checkpoint()?.unwrap_or_default();
    let Assembly { chain, inputs, outputs, router, mut sinks, .. } =
        resync.assemble(store.clone(), Start::WithSnapshot)?;
    let dependencies = chain.dependencies(inputs.shapes.clone(), &store)?;
    let Some(mut sources) =
        sources_of(&dependencies, selection, needed).map_err(Failure::Config)?
    else {
        return Ok(None);
    };
    dependencies.add_related(&mut sources);
    let is_all = inputs.shapes.iter().all(|shape| sources.contains(&shape.name));
    if is_all || checkpoint.batch_end.is_none() || checkpoint.pending_repair.is_some() {
        return Ok(None);
    }
    let (whole, others) = dependencies
        .outputs
        .keys()
        .cloned()
        .partition(|name| !dependencies.outputs[name].is_disjoint(&sources));
    let guards = || router.routes().iter().filter(|route| route.policy.stops_truncates());
    let guarded = dependencies
        .outputs
        .keys()
        .filter(|name| guards().any(|route| route.receives(name)))
        .cloned()
        .collect();
    let scope = Scope { outputs: Outputs { whole, others, guarded }, sources };

    let untouched =
        outputs.initial_shapes.iter().filter(|shape| scope.outputs.others.contains(&shape.name));
    router.check_targets_are_filled(untouched)?;
    resync.check_sinks(router.routes(), &mut sinks, &checkpoint, &store)?;
    let renewed =
        dependencies.states.iter().filter(|(_, inputs)| !inputs.is_disjoint(&scope.sources));
    let renewed: Vec<&str> = renewed.map(|(name, _)| name.as_str()).collect();
    store.reset_transforms(&renewed, &cdc_source_kit::notes_to_copy_again(&scope.sources)?)?;
    let is_renewed =
        |record: &TransformRecord| record.fingerprint.is_some() && renewed.contains(&&*record.name);
    for record in chain.records().into_iter().filter(is_renewed) {
        match checkpoint
            .transforms
            .iter_mut()
            .find(|old| old.name == record.name && is_renewed(old))
        {
            Some(old) => *old = record,
            None => checkpoint.transforms.push(record),
        }
    }
    checkpoint.pinned = None;
    store.save(&checkpoint, &[])?;
    Ok(Some((store, scope)))
}

/// None where a name is not known, and so may come from any table.
fn sources_of(
    dependencies: &TableDependencies,
    selection: &Selection,
    needed: &BTreeSet<TableName>,
) -> Result<Option<BTreeSet<TableName>>> {
    let inputs: BTreeSet<&TableName> =
        dependencies.outputs.values().chain(dependencies.states.values()).flatten().collect();
    let known: Vec<&TableName> = dependencies
        .outputs
        .keys()
        .chain(inputs.iter().copied())
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    let mut names: Vec<&TableName> = needed.iter().collect();
    match selection {
        Selection::All => return Ok(None),
        Selection::Exactly(tables) => names.extend(tables),
        Selection::Matching(selector) => {
            let mut selector = selector.clone();
            selector.bind(&known, true)?;
            names.extend(known.iter().filter(|name| selector.has(name)));
        }
    }
    let mut sources = BTreeSet::new();
    for name in names {
        if !known.contains(&name) {
            return Ok(None);
        }
        sources.extend(
            dependencies
                .outputs
                .get(name)
                .into_iter()
                .flatten()
                .chain(inputs.get(name).copied())
                .cloned(),
        );
    }
    Ok(Some(sources))
}

/// The table that a failed run must read in full too, if that is why it failed.
pub fn needed_by(failure: &Failure) -> Option<TableName> {
    let (Failure::Run(error) | Failure::Config(error)) = failure;
    error.downcast_ref().map(|NeedsFullRead(name)| name.clone())
}

/// Gives the expected rows the tables that some sink keeps.
struct ExpectedRowsSink {
    expected: Arc<Mutex<ExpectedRows>>,
    kept: Vec<TableSelector>,
}

#[async_trait(?Send)]
impl Sink for ExpectedRowsSink {
    async fn write(&mut self, delivery: &Delivery) -> Result<u64> {
        let is_kept = |schema: &str, table: &str| {
            self.kept.iter().any(|selector| selector.takes(schema, table))
        };
        let mut expected = self.expected.lock();
        let (mut shapes, mut changes) = (delivery.shapes()?, 0);
        shapes.retain(|shape| is_kept(&shape.name.schema, &shape.name.table));
        if !shapes.is_empty() {
            expected.apply_batch(&shapes, &[])?;
        }
        for chunk in delivery.chunks() {
            let chunk = chunk?;
            let mut lines = chunk.changes()?;
            lines.retain(|line| {
                Head::parse(line).is_ok_and(|head| is_kept(&head.schema, &head.table))
            });
            expected.apply_batch(&[], &lines)?;
            changes += lines.len() as u64;
        }
        Ok(changes)
    }
}
