//! One run that delivers to the sinks, with the threads that steer it and that repair its targets.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use cdc_sink_kit::RoutedSink;
use parking_lot::Mutex;

use super::{Command, Commands};
use crate::assembler::Assembler;
use crate::assembly::{Assembly, EditEffect};
use crate::backfill::SharedRows;
use crate::backfill::repair::{RepairProgress, SinkRepair, TargetOutcome};
use crate::checkpointer::{ChangeCounts, Report};
use crate::launch::Running;
use crate::reload::{EditWatch, Reloader, RunningChain};
use crate::task::Task;
use crate::transformer::Input;
use crate::{Failure, Handle};

/// How long a run that makes way for an edit waits for its sinks. The edit may be the cure for one.
const DRAIN_TIME: Duration = Duration::from_secs(10);

const BACKGROUND_POLL: Duration = Duration::from_millis(10);

/// Ends a run that another is to follow.
#[derive(Debug, thiserror::Error)]
#[error("the run has made way for the next")]
pub struct Relaunch;

/// What all of a pipeline's runs share.
#[derive(Clone)]
pub struct Controls {
    pub handle: Handle,
    pub commands: Commands,
    /// None where the pipeline runs for a command.
    pub edits: Option<Arc<Mutex<EditWatch>>>,
    pub changes: ChangeCounts,
}

/// Dropping it ends the run as a crash would, and joins its threads.
pub struct LiveRun {
    /// First, as its drop tells the tasks to stop.
    running: Running,
    checkpointer: Option<Task<Result<()>>>,
    repairs: Vec<Task<Result<Vec<TargetOutcome>>>>,
    /// Present while it repairs: what has become of the targets so far.
    repaired: Option<Vec<TargetOutcome>>,
    handle: Handle,
}

impl LiveRun {
    pub fn start(
        assembly: Assembly,
        assembler: &Assembler,
        controls: &Controls,
        on_ready: impl FnOnce() -> Result<()>,
    ) -> Result<Self, Failure> {
        let (store, record) = (assembly.store.clone(), assembly.stored.checkpoint.backfill.clone());
        let assembler = Assembler { executor: assembly.executor.clone(), ..assembler.clone() };
        let can_relaunch = assembly.source.can_reopen() && assembly.options.print.is_none();
        let needs_new_runs = assembly.expected.is_some()
            || assembly.until.is_some()
            || !matches!(assembly.edit, EditEffect::Applied(_))
            || (assembly.source.is_shared() && can_relaunch);
        let (records, tables, storing_sinks) =
            (assembly.chain.records(), assembly.inputs.shapes.clone(), assembly.storing_sinks());
        let expected = assembly.expected.clone().filter(|_| !record.is_state_incomplete);
        let mut running = assembly.launch(on_ready)?;
        let (mut checkpointer, reports) =
            running.checkpointer.take().context("the run has ended")?;
        checkpointer.changes = controls.changes.clone();
        let commands = controls.commands.clone();
        checkpointer.on_backfill_due = Box::new(move || commands.send(Command::BackfillDue));
        let waker = controls.commands.waker.clone();
        let checkpointer =
            Some(Task::spawn("checkpoints", waker.clone(), move || checkpointer.run(&reports))?);
        let mut live = Self {
            running,
            checkpointer,
            repairs: Vec::new(),
            repaired: None,
            handle: controls.handle.clone(),
        };
        live.handle.connect(live.running.threads.queues())?;
        if let Some(edits) = controls.edits.clone() {
            let Running { shapes, full_rows, threads, .. } = &mut live.running;
            let (shapes, full_rows, input) =
                (shapes.clone(), full_rows.clone(), threads.chain_input.clone());
            let chain = RunningChain { records, tables, shapes, storing_sinks, full_rows, input };
            let (chain, commands) = ((!needs_new_runs).then_some(chain), controls.commands.clone());
            let reloader = Reloader {
                assembler: assembler.clone(),
                store: store.clone(),
                can_relaunch,
                chain,
                commands,
            };
            threads.spawn("the file watch", move || reloader.run(&edits))?;
        }
        let Some(expected) = expected else { return Ok(live) };
        let mut readers = assembler.sinks()?;
        for ((route, _), (context, _)) in readers.iter_mut().zip(&live.running.sinks) {
            (route.tables, route.policy) = (context.tables.clone(), context.policy.clone());
        }
        let progress = Arc::new(repair_progress(&expected, &readers, &assembler)?);
        for ((route, reader), (context, sink)) in
            readers.into_iter().zip(live.running.sinks.clone())
        {
            let repair = SinkRepair {
                pipeline: assembler.definition.name.clone(),
                request: record.request.clone(),
                route,
                sink,
                reader,
                context,
                expected: expected.clone(),
                store: store.clone(),
                replay_until: live.running.replay_until,
                progress: progress.clone(),
                executor: assembler.executor.clone(),
            };
            live.repairs.push(Task::spawn("repair", waker.clone(), move || repair.run())?);
        }
        live.repaired = Some(Vec::new());
        Ok(live)
    }

    /// Once, when its last checkpoint is stored: how it has ended.
    pub fn outcome(&mut self) -> Option<Result<()>> {
        self.outcome_within(Duration::ZERO)
    }

    /// Once: a channel that is disconnected when the chain has had its first batch.
    pub fn first_batch(&mut self) -> Option<Receiver<()>> {
        self.running.first_batch.take()
    }

    /// Waits for the work that the sinks do beside their batches, unless the pipeline `is_ending`.
    pub fn finish_sinks(&self, is_ending: impl Fn() -> bool) -> Result<()> {
        for (_, slot) in &self.running.sinks {
            while !is_ending() && slot.lock().sink.poll_background_work()? {
                thread::sleep(BACKGROUND_POLL);
            }
        }
        Ok(())
    }

    pub fn is_repairing(&self) -> bool {
        self.repaired.is_some()
    }

    /// Once, when every target is repaired or one cannot be.
    pub fn repair_outcome(&mut self) -> Option<Result<Vec<TargetOutcome>>> {
        let (repaired, mut index) = (self.repaired.as_mut()?, 0);
        while let Some(task) = self.repairs.get(index) {
            match task.outcome() {
                Some(Ok(outcomes)) => {
                    repaired.extend(outcomes);
                    self.repairs.remove(index);
                }
                Some(Err(error)) => return Some(Err(error)),
                None => index += 1,
            }
        }
        self.repaired.take_if(|_| self.repairs.is_empty()).map(Ok)
    }

    /// Ends it once the sinks have what was read. Unless it `is_patient`, a sink that is away ends
    /// it as a crash would. It gives an error only if the run has failed by itself.
    pub fn drain(&mut self, is_patient: bool) -> Result<()> {
        if self.checkpointer.is_none() {
            return Ok(());
        }
        let (chain, checkpointer) = self.running.threads.queues();
        drop(chain.send(Input::End(Err(Relaunch.into()))));
        let outcome = self
            .outcome_within(if is_patient { Duration::MAX } else { DRAIN_TIME })
            .or_else(|| {
                drop(checkpointer.send(Report::Aborted(Relaunch.into())));
                self.outcome_within(Duration::MAX)
            });
        match outcome.unwrap_or_else(|| Err(anyhow!("the run has given no outcome"))) {
            Err(error) if error.is::<Relaunch>() => Ok(()),
            outcome => outcome,
        }
    }

    fn outcome_within(&mut self, time: Duration) -> Option<Result<()>> {
        let outcome = self.checkpointer.as_ref()?.outcome_within(time)?;
        self.checkpointer = None;
        (self.running.source_shutdown_hook)();
        self.handle.disconnect();
        Some(outcome)
    }
}

impl Drop for LiveRun {
    fn drop(&mut self) {
        self.handle.disconnect();
    }
}

fn repair_progress(
    expected: &SharedRows,
    sinks: &[RoutedSink],
    assembler: &Assembler,
) -> Result<RepairProgress> {
    let (expected, mut rows) = (expected.lock(), 0);
    for name in expected.tables.keys() {
        let targets = sinks.iter().filter(|(route, _)| route.stores(name)).count() as u64;
        rows += targets * expected.snapshot(name)?.map_or(0, |table| table.estimate_rows());
    }
    let tables = expected.tables.keys().map(ToString::to_string).collect();
    Ok(RepairProgress::new(assembler.executor.run.observer.clone(), tables, rows))
}
