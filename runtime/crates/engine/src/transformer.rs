//! The chain's thread: it runs each batch through the transforms, and swaps them in between.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow};
use cdc_core::event::{Batch, MemoryBudget, Spool, TableShapes};
use cdc_core::observer::TransformVersion;
use cdc_core::{RunContext, Stopped};
use cdc_store::{ChainSpec, SharedDeadLetters, Store, TransformRecord};
use cdc_wasm_host::{Chain, KnownTables};
use parking_lot::{Mutex, MutexGuard};
use plugin_sdk::{Head, Op, Shape, TableMap, TableName};
use tracing::info;

use crate::backfill::ShapeGuard;
use crate::checkpointer::{PipelineLayout, Processed, Report, Seal, Swap};
use crate::edit::Impact;
use crate::executor::Executor;
use crate::router::{Router, rename_in};
use crate::worker_filter::WorkerFilter;

/// How far the chain may run ahead of the slowest sink.
const OUTPUT_BYTES: usize = 32 << 20;
/// Few large runs of state cost less to merge and to read than many small ones, so writes accumulate:
/// up to this size, for this long, or until the source has been idle for that long.
const MAX_DIRTY_BYTES: usize = 16 << 20;
const MAX_DIRTY_TIME: Duration = Duration::from_secs(2);
const IDLE_TIME: Duration = Duration::from_millis(20);

#[expect(clippy::large_enum_variant, reason = "nearly every input is a batch")]
pub enum Input {
    Batch(Batch),
    Swap(Box<PendingChain>),
    End(Result<()>),
}

/// A chain that is ready to take over.
pub struct PendingChain {
    pub chain: Chain,
    pub spec: ChainSpec,
    /// `None` for the pipeline file's chain at start, which has passed a start's checks.
    pub request: Option<SwapRequest>,
}

pub struct SwapRequest {
    /// The source's tables that it was configured for.
    pub shapes: TableShapes,
    pub outputs: KnownTables,
    pub impact: Impact,
    pub reply: Sender<SwapReply>,
}

pub enum SwapReply {
    /// With the old chain, which takes a while to free.
    Taken(Chain),
    Refused(Error),
    /// The source's tables have changed meanwhile.
    Outdated,
}

/// Marks a fault that the edited transforms may not have.
#[derive(Debug, thiserror::Error)]
#[error("the transforms from before the edit have failed")]
pub struct OldChainFailed;

/// Where a run begins, and with which transforms.
pub struct StartState {
    pub chain: Chain,
    pub pending: Option<PendingChain>,
    pub sequence: u64,
    pub split: bool,
    /// The last batch that an earlier run may have given to a sink.
    pub replay_until: u64,
}

pub struct Transformer {
    chain: Chain,
    pending: VecDeque<PendingChain>,
    /// Of the latest batch.
    sequence: u64,
    split: bool,
    replay_until: u64,
    /// The chain has had no batch yet.
    is_new: bool,
    router: Router,
    pub worker_filter: Option<WorkerFilter>,
    /// Present while the transforms from before an edit run: the source's tables that they know.
    pub old_chain_tables: Option<TableMap<()>>,
    pub shape_guard: ShapeGuard,
    /// The source would not end its batches at the same places again by itself.
    pub stores_batch_ends: bool,
    /// It is dropped once the chain has had its first batch.
    pub first_batch: Option<Sender<()>>,
    store: Store,
    letters: SharedDeadLetters,
    shapes: Arc<Mutex<TableShapes>>,
    source_tables: BTreeSet<TableName>,
    budget: MemoryBudget,
    /// For the state that is sealed, and not yet stored.
    state_budget: MemoryBudget,
    /// Since when there is state that is not sealed.
    dirty_since: Option<Instant>,
    dirty_bytes: usize,
    reporter: Sender<Report>,
    run: RunContext,
}

impl Transformer {
    /// It keeps `shapes`, the source's, up to date.
    pub fn new(
        start: StartState,
        router: Router,
        (store, letters): (Store, SharedDeadLetters),
        shapes: Arc<Mutex<TableShapes>>,
        reporter: Sender<Report>,
        run: &RunContext,
    ) -> Self {
        let StartState { chain, pending, sequence, split, replay_until } = start;
        Self {
            chain,
            pending: pending.into_iter().collect(),
            sequence,
            split,
            replay_until,
            is_new: true,
            router,
            worker_filter: None,
            old_chain_tables: None,
            shape_guard: ShapeGuard::default(),
            stores_batch_ends: false,
            first_batch: None,
            letters,
            store,
            shapes,
            source_tables: BTreeSet::new(),
            budget: MemoryBudget::new(OUTPUT_BYTES),
            state_budget: MemoryBudget::new(MAX_DIRTY_BYTES),
            dirty_since: None,
            dirty_bytes: 0,
            reporter,
            run: run.clone(),
        }
    }

    /// Unless it fails itself, returns how the source has ended.
    pub fn run(
        mut self,
        inputs: &Receiver<Input>,
        sinks: &[Sender<Arc<Batch>>],
        executor: &Executor,
    ) -> Result<Result<()>> {
        let outcome = self.process_all(inputs, sinks, executor);
        let sealed = self.seal();
        outcome.and_then(|outcome| sealed.map(|()| outcome))
    }

    fn process_all(
        &mut self,
        inputs: &Receiver<Input>,
        sinks: &[Sender<Arc<Batch>>],
        executor: &Executor,
    ) -> Result<Result<()>> {
        while let Some(input) = self.next(inputs)? {
            self.run.shutdown.check()?;
            match input {
                Input::Batch(batch) => {
                    // A dead letter is kept at once, so its event must come again unchanged.
                    if self.chain.uses_dead_letters() {
                        executor.block_on(async {
                            batch.backlog_write.durable().await;
                            Ok(())
                        })?;
                    }
                    let batch = Arc::new(self.process(batch).map_err(|error| self.explain(error))?);
                    // A sink that has failed says so itself.
                    sinks.iter().for_each(|sink| drop(sink.send(batch.clone())));
                }
                Input::Swap(pending) => self.pending.push_back(*pending),
                Input::End(outcome) => return Ok(outcome),
            }
            let may_swap = self.sequence >= self.replay_until && !self.split;
            while let Some(pending) = self.pending.pop_front_if(|_| may_swap) {
                self.try_swap(pending)?;
            }
        }
        Ok(Ok(()))
    }

    fn next(&mut self, inputs: &Receiver<Input>) -> Result<Option<Input>> {
        let may_stay_dirty = self.dirty_since.is_some_and(|since| since.elapsed() < MAX_DIRTY_TIME);
        if may_stay_dirty
            && self.dirty_bytes < MAX_DIRTY_BYTES
            && let Ok(input) = inputs.recv_timeout(IDLE_TIME)
        {
            return Ok(Some(input));
        }
        self.seal()?;
        Ok(inputs.recv().ok())
    }

    /// Lets a checkpoint be made at the latest batch.
    fn seal(&mut self) -> Result<()> {
        if self.dirty_since.take().is_some() {
            // The checkpointer would wait for this batch's seal.
            let layers = self.chain.seal(self.sequence).inspect_err(|error| {
                drop(self.reporter.send(Report::Failed(anyhow!("{error:#}"))));
            })?;
            let permit = self.state_budget.take(layers.iter().map(|layer| layer.run.len()).sum());
            drop(self.reporter.send(Report::Sealed(Seal { layers, _permit: permit })));
        }
        Ok(())
    }

    fn process(&mut self, batch: Batch) -> Result<Batch> {
        self.shape_guard.check_input(&batch, &self.shapes.lock())?;
        let Batch {
            batch_end,
            mut events,
            silent,
            split,
            is_loading,
            notes,
            cache_writes: _,
            outdated,
            mut worker_scope,
            backlog_write,
            permit,
        } = batch;
        let mut renames: Vec<_> = events.shapes().iter().filter_map(rename_in).collect();
        if let Some(known) = &mut self.old_chain_tables {
            for (old, new) in &renames {
                if known.get(&old.schema, &old.table).is_some() {
                    known.insert(new, ());
                }
            }
            events.retain_tables(|schema, table| known.get(schema, table).is_some())?;
        }
        let is_new = std::mem::take(&mut self.is_new);
        // A run's first batch has the shapes from the source.
        if is_new && !self.source_tables.is_empty() {
            events = self.with_leading_shapes(&events)?;
        }
        let has_source_shapes = !events.shapes().is_empty();
        for shape in events.shapes() {
            self.shapes().insert(shape);
            self.source_tables.insert(shape.name.clone());
        }
        if worker_scope.resets_state {
            self.chain.clear_state()?;
        }
        let shared = self.letters.clone();
        let mut letters = shared.lock();
        let reshaped: Vec<_> = events.shapes().iter().map(|shape| shape.name.clone()).collect();
        let processed = self.chain.process((batch_end.sequence, split), events, &mut letters);
        let mut events = processed.map_err(|error| self.shape_guard.explain(error, reshaped))?;
        if self.stores_batch_ends && self.chain.depends_on_batch_end() {
            self.store.add_batch_end(&batch_end)?;
        }
        self.first_batch = None;
        if silent {
            events.drop_changes()?;
        }
        if let Some(worker_filter) = &mut self.worker_filter {
            events = worker_filter.filter(events, &worker_scope)?;
            worker_scope.resent_keys = None;
        }
        self.shape_guard.check_output(events.shapes(), &self.router.shapes)?;
        self.router.admit(events.shapes())?;
        self.run.observer.transformed(&self.chain.take_usage().collect::<Vec<_>>());
        self.run.crash_points.reach("transformed");
        letters.commit()?;
        drop(letters);
        (self.sequence, self.split, self.dirty_bytes) =
            (batch_end.sequence, split, self.chain.accept());
        self.dirty_since = self.dirty_since.or((self.dirty_bytes > 0).then(Instant::now));

        let layout = (is_new || has_source_shapes || !events.shapes().is_empty()).then(|| {
            let (source_tables, outputs) =
                (self.source_tables.clone(), self.router.delivered.clone());
            Box::new(PipelineLayout { source_tables, transforms: self.chain.records(), outputs })
        });
        let seal = self.dirty_since.is_none().then(Seal::default);
        renames.extend(events.shapes().iter().filter_map(rename_in));
        let hold = permit.hold();
        let processed = Processed {
            batch_end: batch_end.clone(),
            split,
            seal,
            layout,
            renames,
            outdated,
            hold,
        };
        drop(self.reporter.send(Report::Processed(processed)));
        Ok(Batch {
            batch_end,
            permit: permit.and(self.budget.take(events.bytes())),
            events,
            silent,
            split,
            is_loading,
            notes,
            cache_writes: None,
            outdated: Vec::new(),
            worker_scope,
            backlog_write,
        })
    }

    fn explain(&mut self, error: Error) -> Error {
        self.letters.lock().abandon();
        if self.old_chain_tables.is_some() && !error.is::<Stopped>() {
            return error.context(OldChainFailed);
        }
        if self.pending.is_empty() {
            return error;
        }
        error.context("the next run takes the changed transforms, but the old ones failed first")
    }

    /// Puts before the events each table's shape, unless they begin with a newer one.
    fn with_leading_shapes(&self, events: &Spool) -> Result<Spool> {
        let mut leading = 0;
        'pieces: for piece in events.pieces() {
            for line in piece?.lines() {
                if Head::parse(line)?.op != Op::Shape {
                    break 'pieces;
                }
                leading += 1;
            }
        }
        let mut shapes = self.shapes().clone();
        let newer: Vec<&Shape> = events.shapes().iter().take(leading).collect();
        newer.iter().for_each(|shape| shapes.insert(shape));
        let others = shapes.iter().filter(|shape| newer.iter().all(|new| new.name != shape.name));
        let mut all = Spool::of_shapes(others, &self.store.folder().into())?;
        all.append(events)?;
        Ok(all)
    }

    fn try_swap(&mut self, PendingChain { chain, spec, request }: PendingChain) -> Result<()> {
        let Some(SwapRequest { shapes, outputs, impact, reply }) = request else {
            self.swap_in(chain, spec, Impact::default())?;
            return Ok(());
        };
        let answer = if shapes != *self.shapes() {
            SwapReply::Outdated
        } else if let Err(error) = self.check_swap(&chain, &outputs) {
            SwapReply::Refused(error)
        } else {
            SwapReply::Taken(self.swap_in(chain, spec, impact)?)
        };
        drop(reply.send(answer));
        Ok(())
    }

    fn check_swap(&mut self, chain: &Chain, outputs: &KnownTables) -> Result<()> {
        self.worker_filter
            .iter()
            .try_for_each(|worker_filter| worker_filter.check_swap(chain, &self.store))?;
        self.router.accept_swap(outputs)
    }

    /// Returns the old chain.
    fn swap_in(&mut self, mut chain: Chain, spec: ChainSpec, impact: Impact) -> Result<Chain> {
        let ((reply, stored), began) = (mpsc::channel(), Instant::now());
        self.seal()?;
        drop(self.reporter.send(Report::Swap(Swap { pinned: spec, impact, reply })));
        let drained = stored.recv().context("the run has ended")?;
        chain.inherit(&self.chain)?;
        let old = std::mem::replace(&mut self.chain, chain);
        self.is_new = true;
        self.run.observer.transforms_swapped(&versions(&self.chain));
        info!(
            "swapped the transforms, in {:.1} ms after {:.1} ms of draining the sinks; now running: {}",
            drained.elapsed().as_secs_f64() * 1e3,
            drained.duration_since(began).as_secs_f64() * 1e3,
            self.chain.versions()
        );
        Ok(old)
    }

    fn shapes(&self) -> MutexGuard<'_, TableShapes> {
        self.shapes.lock()
    }
}

pub fn versions(chain: &Chain) -> Vec<TransformVersion> {
    chain.records().iter().map(TransformRecord::version).collect()
}
