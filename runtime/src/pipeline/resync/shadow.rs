//! A second run of the pipeline, with a state of its own and the mirror in place of the sinks.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use async_trait::async_trait;
use plugin_sdk::{Head, TableName};
use tracing::info;

use super::Job;
use super::mirror::{Mirror, Needs, Outputs};
use crate::checkpoint::{Checkpoint, Letter, Store, TransformRecord};
use crate::config::Selector;
use crate::pipeline::router::Router;
use crate::pipeline::{Assembly, Failure, control};
use crate::plugin::Feeds;
use crate::sink::{Delivery, Route, Sink};
use crate::source;

pub struct Shadow {
    pub store: Store,
    mirror: Arc<Mutex<Mirror>>,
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
pub enum Wanted {
    All,
    Matching(Selector),
    Exactly(BTreeSet<TableName>),
}

impl Shadow {
    /// Runs until it has all that was committed when its tables were read.
    pub fn build(
        job: &Job,
        wanted: &Wanted,
        needed: &BTreeSet<TableName>,
    ) -> Result<Self, Failure> {
        let folder = job.scratch.join(uuid::Uuid::new_v4().to_string());
        let store = Store::open(&folder)?;
        let (store, scope) = match narrow(job, wanted, needed)? {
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
        let mirror =
            Mirror::open(&folder.join("rows"), scope.as_ref().map(|own| own.outputs.clone()))?;
        let shadow = Self { store, mirror: Arc::new(Mutex::new(mirror)), scope };
        shadow.run(job, shadow.scope.iter().flat_map(|own| own.sources.clone()).collect())?;
        shadow.mirror().is_complete = true;
        Ok(shadow)
    }

    /// Goes on to all that is committed now.
    pub fn catch_up(&self, job: &Job) -> Result<(), Failure> {
        self.run(job, BTreeSet::new())
    }

    /// Whether it has read again the table that the letter is about.
    pub fn redoes(&self, letter: &Letter) -> bool {
        let has = |own: &Scope| {
            letter
                .table()
                .is_ok_and(|name| own.sources.contains(&name) || own.outputs.whole.contains(&name))
        };
        self.scope.as_ref().is_none_or(has)
    }

    pub fn mirror(&self) -> MutexGuard<'_, Mirror> {
        self.mirror.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, job: &Job, forgotten: BTreeSet<TableName>) -> Result<(), Failure> {
        let mut assembly = job.assemble(self.store.clone(), true)?;
        let routes = assembly.pipeline.router.routes().iter().filter(|own| own.has_targets());
        let kept: Vec<_> = routes.map(|own| own.tables.clone()).collect();
        assembly.pipeline.forgotten = forgotten;
        Ok(run_into(assembly, job, Filler { mirror: self.mirror.clone(), kept })?)
    }
}

/// Runs a pipeline with `sink` in place of its own.
pub fn run_into(mut assembly: Assembly, job: &Job, sink: impl Sink + 'static) -> Result<()> {
    let Assembly { pipeline, outputs, .. } = &mut assembly;
    let routes = vec![Route::of_all("scratch", &pipeline.place)];
    pipeline.router = Router::new(routes, outputs, &Checkpoint::default())?;
    pipeline.sinks = vec![Box::new(sink)];
    assembly.run(job.runtime, None)
}

/// A copy of the live state that has forgotten the scope, unless that would be everything.
fn narrow(
    job: &Job,
    wanted: &Wanted,
    needed: &BTreeSet<TableName>,
) -> Result<Option<(Store, Scope)>, Failure> {
    if matches!(wanted, Wanted::All) || job.options.replay.is_some() {
        return Ok(None);
    }
    let (store, _) = control::fork(&job.folder)?;
    let mut checkpoint = store.checkpoint()?.unwrap_or_default();
    let Assembly { mut pipeline, chain, outputs } = job.assemble(store.clone(), true)?;
    let feeds = chain.feeds(pipeline.inputs.shapes.clone(), &store)?;
    let Some(mut sources) = sources_of(&feeds, wanted, needed).map_err(Failure::Config)? else {
        return Ok(None);
    };
    feeds.close(&mut sources);
    let is_all = pipeline.inputs.shapes.iter().all(|own| sources.contains(&own.name));
    if is_all || checkpoint.mark.is_none() || checkpoint.unmended.is_some() {
        return Ok(None);
    }
    let (whole, others) =
        feeds.outputs.keys().cloned().partition(|name| !feeds.outputs[name].is_disjoint(&sources));
    let guards = || pipeline.router.routes().iter().filter(|own| own.policy.stops_truncates());
    let guarded =
        feeds.outputs.keys().filter(|name| guards().any(|own| own.takes(name))).cloned().collect();
    let scope = Scope { outputs: Outputs { whole, others, guarded }, sources };

    let untouched = outputs.opening.iter().filter(|own| scope.outputs.others.contains(&own.name));
    pipeline.router.check_targets_are_filled(untouched)?;
    job.check_sinks(pipeline.router.routes(), &mut pipeline.sinks, &checkpoint, &store)?;
    let renewed = feeds.states.iter().filter(|(_, own)| !own.is_disjoint(&scope.sources));
    let renewed: Vec<&str> = renewed.map(|(name, _)| name.as_str()).collect();
    store.forget(&renewed, &source::notes_to_copy_again(&scope.sources)?)?;
    let is_renewed =
        |own: &TransformRecord| own.fingerprint.is_some() && renewed.contains(&&*own.name);
    for record in chain.records().into_iter().filter(is_renewed) {
        match checkpoint
            .transforms
            .iter_mut()
            .find(|own| own.name == record.name && is_renewed(own))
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
    feeds: &Feeds,
    wanted: &Wanted,
    needed: &BTreeSet<TableName>,
) -> Result<Option<BTreeSet<TableName>>> {
    let inputs: BTreeSet<&TableName> =
        feeds.outputs.values().chain(feeds.states.values()).flatten().collect();
    let known: Vec<&TableName> = feeds
        .outputs
        .keys()
        .chain(inputs.iter().copied())
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect();
    let mut names: Vec<&TableName> = needed.iter().collect();
    match wanted {
        Wanted::All => return Ok(None),
        Wanted::Exactly(tables) => names.extend(tables),
        Wanted::Matching(selector) => {
            let mut selector = selector.clone();
            selector.bind(&known, true)?;
            names.extend(known.iter().filter(|own| selector.has(own)));
        }
    }
    let mut sources = BTreeSet::new();
    for name in names {
        if !known.contains(&name) {
            return Ok(None);
        }
        sources.extend(
            feeds.outputs.get(name).into_iter().flatten().chain(inputs.get(name).copied()).cloned(),
        );
    }
    Ok(Some(sources))
}

/// The table that a failed run must read in full too, if that is why it failed.
pub fn needed_by(failure: &Failure) -> Option<TableName> {
    let (Failure::Run(error) | Failure::Config(error)) = failure;
    error.downcast_ref().map(|Needs(name)| name.clone())
}

/// Gives the mirror the tables that some sink keeps.
struct Filler {
    mirror: Arc<Mutex<Mirror>>,
    kept: Vec<Selector>,
}

#[async_trait(?Send)]
impl Sink for Filler {
    async fn write(&mut self, delivery: &Delivery) -> Result<u64> {
        let is_kept =
            |schema: &str, table: &str| self.kept.iter().any(|own| own.takes(schema, table));
        let mut mirror = self.mirror.lock().ok().context("the run has ended")?;
        let (mut shapes, mut changes) = (delivery.shapes()?, 0);
        shapes.retain(|own| is_kept(&own.name.schema, &own.name.table));
        if !shapes.is_empty() {
            mirror.take(&shapes, &[])?;
        }
        for portion in delivery.portions() {
            let portion = portion?;
            let mut lines = portion.changes()?;
            lines
                .retain(|line| Head::parse(line).is_ok_and(|own| is_kept(&own.schema, &own.table)));
            mirror.take(&[], &lines)?;
            changes += lines.len() as u64;
        }
        Ok(changes)
    }
}
