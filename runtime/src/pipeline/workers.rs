//! The stages' threads. None is ever joined: a run that fails ends as a crash would, which every
//! stage must survive anyway.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use super::checkpointer::Report;
use super::transformer::{Input, Transformer};
use crate::config::Selector;
use crate::event::Batch;
use crate::plugin::THREAD_STACK_BYTES;
use crate::sink::{Delivery, Sink, Transient};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);

pub struct Workers {
    runtime: Handle,
    reporter: Sender<Report>,
    pub input: Sender<Input>,
}

impl Workers {
    /// Starts every stage after the source.
    pub fn start(
        runtime: Handle,
        reporter: Sender<Report>,
        transformer: Transformer,
        sinks: Vec<Box<dyn Sink>>,
    ) -> Result<Self> {
        let (input, inputs) = mpsc::channel();
        let workers = Self { runtime, reporter, input };
        workers.watch_signals()?;
        let mut queues = Vec::new();
        for (index, (route, sink)) in transformer.router.routes().iter().zip(sinks).enumerate() {
            let (queue, batches) = mpsc::channel();
            queues.push(queue);
            let (name, tables) = (format!("sink {}", route.name), route.tables.clone());
            let (runtime, reporter) = (workers.runtime.clone(), workers.reporter.clone());
            let worker = SinkWorker { index, name: name.clone(), tables, sink, runtime, reporter };
            workers.spawn(&name, move || worker.run(&batches))?;
        }
        let reporter = workers.reporter.clone();
        workers.spawn("chain", move || {
            let outcome = transformer.run(&inputs, &queues);
            report(&reporter, outcome.map_or_else(Report::ChainFailed, Report::Ended));
            Ok(())
        })?;
        Ok(workers)
    }

    /// Takes the source's batches.
    pub fn intake(&self) -> impl FnMut(Batch) -> Result<()> + Send + use<> {
        let input = self.input.clone();
        move |batch| input.send(Input::Batch(batch)).ok().context("the run has ended")
    }

    pub fn start_source(&self, run: impl FnOnce() -> Result<()> + Send + 'static) -> Result<()> {
        let input = self.input.clone();
        self.spawn("source", move || {
            // Where the chain has ended first, its outcome is the run's.
            drop(input.send(Input::End(run())));
            Ok(())
        })
    }

    fn watch_signals(&self) -> Result<()> {
        let _context = self.runtime.enter();
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let (input, reporter) = (self.input.clone(), self.reporter.clone());
        self.runtime.spawn(async move {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            info!("stopping once the sinks have what was read; signal again to stop at once");
            drop(input.send(Input::End(Ok(()))));
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            report(
                &reporter,
                Report::Interrupted(anyhow!(
                    "stopped at once; the next run resumes from the checkpoint"
                )),
            );
        });
        Ok(())
    }

    pub fn spawn(
        &self,
        name: &str,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (reporter, crashed) =
            (self.reporter.clone(), anyhow!("{name} crashed, which is a bug in cdc-run"));
        thread::Builder::new().stack_size(THREAD_STACK_BYTES).spawn(move || {
            if let Err(error) = catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(crashed)) {
                report(&reporter, Report::Failed(error));
            }
        })?;
        Ok(())
    }
}

/// Nobody listens only once the run is over.
fn report(reporter: &Sender<Report>, report: Report) {
    drop(reporter.send(report));
}

struct SinkWorker {
    index: usize,
    name: String,
    tables: Selector,
    sink: Box<dyn Sink>,
    runtime: Handle,
    reporter: Sender<Report>,
}

impl SinkWorker {
    fn run(mut self, batches: &Receiver<Arc<Batch>>) -> Result<()> {
        for batch in batches {
            let changes = self.write(&batch).with_context(|| self.name.clone())?;
            report(
                &self.reporter,
                Report::Acknowledged { sink: self.index, stored: self.sink.stored(), changes },
            );
        }
        Ok(())
    }

    fn write(&mut self, batch: &Batch) -> Result<u64> {
        let (delivery, mut pause) = (Delivery::new(batch, &self.tables), FIRST_PAUSE);
        loop {
            match self.runtime.block_on(self.sink.write(&delivery)) {
                Err(error) if error.is::<Transient>() => {
                    warn!("{}: {error:#}; trying again in {pause:?}", self.name)
                }
                outcome => return outcome,
            }
            thread::sleep(pause);
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }
}
