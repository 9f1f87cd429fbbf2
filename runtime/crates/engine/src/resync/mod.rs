//! `verify`, `resync` and the retry of dead letters, which are one mechanism.
//!
//! ```text
//! source ─► a reference run ─► expected rows ─► compare ─┬─► verify: report
//!           (fresh state, beside the live run)           └─► repair: switch the state, write
//! ```

mod compare;
mod expected;
mod owned;
mod reference;
mod repair;
mod retry;
mod rows;
mod verify;
mod workers;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use cdc_core::RunContext;
use cdc_core::config::{ConfigLocation, TableSelector};
use cdc_core::crash::CrashPoints;
use cdc_sink_kit::{Route, Sink, TargetReader};
use cdc_store::{ChainSpec, Checkpoint, DeadLetters, Store, create_folder};
use cdc_wasm_host::chain_spec;
use plugin_sdk::{Shape, TableName};
use tracing::subscriber::{self, NoSubscriber};
use tracing::{info, warn};

use self::expected::{Extent, NeedsFullRead};
use self::owned::Owner;
pub use self::owned::TakeOver;
use self::reference::{ReferenceRun, Selection};
pub use self::repair::finish;
use self::verify::Summary;
use crate::assembly::{Assembly, sink_start_state};
use crate::definition::{Components, Start};
use crate::executor::Executor;
use crate::options::Role;
use crate::{Definition, Failure, Options, control};

const LOCK: &str = "resync.lock";
const SCRATCH: &str = "scratch";

/// One verify or resync.
struct Resync {
    definition: Definition,
    /// The transforms as they were first read.
    spec: OnceLock<ChainSpec>,
    options: Options,
    take_over: Option<TakeOver>,
    /// Workers share the source.
    is_shared: bool,
    /// The live state's.
    folder: PathBuf,
    /// It is removed at the end.
    scratch: PathBuf,
    executor: Executor,
    _lock: File,
}

pub fn resync(
    definition: Definition,
    replay: Option<PathBuf>,
    tables: &[String],
    take_over: Option<TakeOver>,
) -> Result<(), Failure> {
    let patterns: Vec<&str> = tables.iter().map(String::as_str).collect();
    let selector =
        TableSelector::new(&patterns, &ConfigLocation::of_arguments()).map_err(Failure::Config)?;
    let selection = if tables.is_empty() { Selection::All } else { Selection::Matching(selector) };
    Resync::start(definition, replay, take_over)?.resync(&selection)
}

pub fn verify(
    definition: Definition,
    replay: Option<PathBuf>,
    repairs: bool,
    take_over: Option<TakeOver>,
) -> Result<(), Failure> {
    if take_over.is_some() && !repairs {
        return Err(Failure::Config(anyhow!("--take-over goes with --repair")));
    }
    let resync = Resync::start(definition, replay, take_over)?;
    let Components { sinks, .. } =
        resync.components(Start::WithSnapshot).map_err(Failure::Config)?;
    if !sinks.iter().any(|(route, _)| route.has_targets()) {
        return Err(Failure::Config(anyhow!("no sink of this pipeline keeps rows to verify")));
    }
    let reference = ReferenceRun::build(&resync, &Selection::All, &BTreeSet::new())?;
    let Summary { differing, foreign, is_partial } = verify::report(&resync, &reference)?;
    let fault = match differing {
        _ if resync.take_over.is_some() && !resync.is_shared => {
            return resync.repair(reference, false);
        }
        0 if !is_partial => return Ok(()),
        _ if repairs && resync.is_shared => return resync.repair_shared(),
        _ if repairs => return resync.repair(reference, false),
        0 => {
            return Err(anyhow!(
                "not every table was judged. Verify again once the pipeline has caught up"
            )
            .into());
        }
        1 => "1 row differs".into(),
        _ => format!("{differing} rows differ"),
    };
    let hint = match resync.tables_with_dead_letters()?.is_empty() {
        false => "; dead letters may be the cause",
        true if resync.is_shared => ", counting those that the workers are yet to write",
        true => "",
    };
    let flag = match foreign {
        0 => String::new(),
        _ => format!(
            ". This pipeline has no record of writing {foreign} of the extra rows; to remove those too, \
             add --take-over"
        ),
    };
    Err(anyhow!("{fault}{hint}. To repair that, run this with --repair{flag}").into())
}

/// Writes what the source has now, in place of each event that was set aside.
pub fn retry_dead_letters(definition: Definition, replay: Option<PathBuf>) -> Result<(), Failure> {
    let resync = Resync::start(definition, replay, None)?;
    let tables = resync.tables_with_dead_letters()?;
    if tables.is_empty() {
        info!("there are no dead letters");
        return Ok(());
    }
    resync.resync(&Selection::Exactly(tables))?;
    match resync.tables_with_dead_letters()?.len() {
        0 => Ok(()),
        _ => {
            Err(anyhow!("some rows are set aside again; `cdc-run dead-letters` lists them").into())
        }
    }
}

impl Resync {
    fn start(
        definition: Definition,
        replay: Option<PathBuf>,
        take_over: Option<TakeOver>,
    ) -> Result<Self, Failure> {
        let mut source = definition.file()?.source;
        let is_shared = definition.registry.source_of(&mut source).is_ok_and(|kind| kind.is_shared);
        drop(source);
        let options = Options { replay, once: true, print: None };
        let folder = definition.state_folder(&options);
        let (lock, scratch) = (control::lock_file(&folder, LOCK)?, folder.join(SCRATCH));
        if !control::try_lock(&lock)? {
            return Err(anyhow!("another verify or resync of this pipeline is under way").into());
        }
        // One that was killed has left its files.
        drop(fs::remove_dir_all(&scratch));
        create_folder(&scratch)?;
        let crash_points = CrashPoints::from_env();
        let executor = Executor::new(RunContext { crash_points, ..RunContext::default() })?;
        Ok(Self {
            definition,
            spec: OnceLock::new(),
            options,
            take_over,
            is_shared,
            folder,
            scratch,
            executor,
            _lock: lock,
        })
    }

    fn resync(&self, selection: &Selection) -> Result<(), Failure> {
        if self.is_shared {
            let fault = anyhow!("a resync of workers is of all their tables; name none");
            return if matches!(selection, Selection::Matching(_)) {
                Err(Failure::Config(fault))
            } else {
                self.resend_all()
            };
        }
        // Before the long part.
        let Components { sinks, .. } =
            self.components(Start::WithSnapshot).map_err(Failure::Config)?;
        for (route, mut sink) in sinks {
            self.executor
                .block_on(sink.check(None, &[]))
                .with_context(|| format!("sink {}", route.name))?;
        }
        let mut needed = BTreeSet::new();
        loop {
            let is_retry = matches!(selection, Selection::Exactly(_));
            match ReferenceRun::build(self, selection, &needed)
                .and_then(|reference| self.repair(reference, is_retry))
            {
                Err(failure)
                    if let Some(table) = reference::needed_by(&failure)
                        && needed.insert(table.clone()) =>
                {
                    info!("{table} has changed so that it must be read too; starting again");
                }
                outcome => return outcome,
            }
        }
    }

    fn repair(&self, reference: ReferenceRun, is_retry: bool) -> Result<(), Failure> {
        // So that the live run waits for little.
        reference.catch_up(self)?;
        let Assembly { router, mut sinks, .. } =
            self.assemble(reference.store.clone(), Start::WithSnapshot)?;
        let exclusive = control::take_from_run(&self.folder)?;
        // A comparison knows nothing of renamings, or of what became of the rows that a sink keeps.
        let (live, delivered) = exclusive.lend(&self.folder, |store| {
            // redb panics at some damage, and a resync is the remedy for that.
            let delivered = catch_unwind(AssertUnwindSafe(|| self.deliver_since_checkpoint(store)));
            delivered.unwrap_or_else(|_| Err(anyhow!("its state cannot be read")))
        });
        let routes = router.routes();
        match delivered {
            Ok(()) => reference.expected().drop_tail()?,
            Err(error) if is_retry => {
                return Err(error.context("the pipeline cannot catch up").into());
            }
            Err(error) if routes.iter().any(|route| route.policy.keeps_deleted_rows()) => {
                warn!(
                    "the pipeline cannot catch up, so rows that came and went since its checkpoint are not kept: {error:#}"
                );
            }
            Err(_) if !routes.iter().all(Route::has_targets) => warn!(
                "the pipeline cannot catch up, so a sink with no target misses the changes since its checkpoint"
            ),
            Err(_) => info!("the pipeline cannot catch up, so the targets are only compared"),
        }
        // No target may be ahead of the position that it is given.
        reference.catch_up(self)?;
        // After the switch, a refusal would hold up every run.
        let owner = self.owner(live.store.as_ref().ok());
        for (route, sink) in routes.iter().zip(&mut sinks) {
            let expected = reference.expected();
            let kept = expected.tables.values().filter(|table| route.stores(&table.shape.name));
            let shapes = kept
                .map(|table| route.policy.target_shape(&table.shape))
                .collect::<Result<Vec<_>>>()?;
            self.executor
                .retry(&route.name, || self.executor.block_on(sink.check(None, &shapes)))?;
        }
        for (route, sink) in routes.iter().zip(&sinks) {
            for table in
                reference.expected().tables.values().filter(|table| route.stores(&table.shape.name))
            {
                let reader = self
                    .executor
                    .retry(&route.name, || self.reader(route, &**sink, &table.shape))?;
                reader
                    .iter()
                    .try_for_each(|reader| owner.check_writers(route, &table.shape, &**reader))?;
                if reader.is_none() && table.extent == Extent::Tail {
                    return Err(Failure::Run(NeedsFullRead(table.shape.name.clone()).into()));
                }
            }
        }
        if is_retry {
            retry::narrow(&reference, &self.folder)?;
        }
        let store = repair::switch(
            reference,
            &live,
            &self.folder,
            self.take_over.as_ref(),
            &self.executor.run.crash_points,
        )?;
        finish(&store, &self.definition, &self.options, &self.executor)?.check()?;
        info!("the targets are in line with the source");
        Ok(())
    }

    /// Runs the pipeline itself, to all that is committed now.
    fn deliver_since_checkpoint(&self, store: Result<Store>) -> Result<()> {
        let has_run = |store: &Store| {
            store
                .checkpoint()
                .is_ok_and(|saved| saved.is_some_and(|saved| saved.batch_end.is_some()))
        };
        let store = store.ok().filter(has_run).context("it has no checkpoint")?;
        info!("delivering the changes since the checkpoint");
        // A start would warn of what this resync is about to repair.
        let _quiet = subscriber::set_default(NoSubscriber::new());
        let Self { definition, options, .. } = self;
        let executor = self.executor.for_run(RunContext::default());
        // What an earlier resync has left wrong, this one finds again.
        drop(finish(&store, definition, options, &executor)?);
        let components =
            definition.configure(options, Start::AsConfigured, executor.run.clone())?;
        let assembly =
            Assembly::new(components, store, (options.clone(), Role::Deliver), &executor);
        assembly.map_err(Failure::into_error)?.run()
    }

    /// For a run with a shutdown of its own.
    fn components(&self, start: Start) -> Result<Components> {
        let run = RunContext { shutdown: Default::default(), ..self.executor.run.clone() };
        let components = self.definition.configure(&self.options, start, run)?;
        let spec = chain_spec::to_spec(&components.transforms)?;
        anyhow::ensure!(
            *self.spec.get_or_init(|| spec.clone()) == spec,
            "a plugin has changed meanwhile; run again"
        );
        Ok(components)
    }

    fn assemble(&self, store: Store, start: Start) -> Result<Assembly, Failure> {
        let components = self.components(start).map_err(Failure::Config)?;
        Assembly::new(components, store, (self.options.clone(), Role::Reference), &self.executor)
    }

    fn reader(
        &self,
        route: &Route,
        sink: &dyn Sink,
        shape: &Shape,
    ) -> Result<Option<Box<dyn TargetReader>>> {
        self.executor.block_on(sink.reader(&route.policy.target_shape(shape)?))
    }

    /// `store` has the keys that the pipeline has written.
    fn owner<'o>(&'o self, store: Option<&'o Store>) -> Owner<'o> {
        let (pipeline, take_over) = (&self.definition.name, self.take_over.as_ref());
        Owner { pipeline, store, take_over, keeps_keys: !self.is_shared }
    }

    /// Refuses a target that does not fit the checkpoint.
    fn check_sinks(
        &self,
        routes: &[Route],
        sinks: &mut [Box<dyn Sink>],
        checkpoint: &Checkpoint,
        store: &Store,
    ) -> Result<()> {
        routes.iter().zip(sinks).try_for_each(|(route, sink)| {
            let start_state = sink_start_state(
                &self.definition.name,
                self.options.mode(),
                route,
                checkpoint,
                store,
            );
            self.executor
                .block_on(sink.check(Some(&start_state), &[]))
                .with_context(|| format!("sink {}", route.name))
        })
    }

    fn tables_with_dead_letters(&self) -> Result<BTreeSet<TableName>> {
        let mut tables = BTreeSet::new();
        DeadLetters::read(&self.folder, |_, letter| {
            letter.table().map(|table| _ = tables.insert(table))
        })?;
        Ok(tables)
    }
}

impl Drop for Resync {
    fn drop(&mut self) {
        for folder in [&self.scratch, &self.folder.join(control::COPY_FOLDER)] {
            drop(fs::remove_dir_all(folder));
        }
    }
}
