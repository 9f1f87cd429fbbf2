//! The threads of one run, and the queues between them.

use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};
use cdc_core::Stopped;
use cdc_core::event::Batch;
use cdc_sink_kit::SinkContext;
use cdc_store::Backlog;
use cdc_wasm_host::THREAD_STACK_BYTES;

use crate::backlog_writer::BacklogWriter;
use crate::checkpointer::Report;
use crate::executor::Executor;
use crate::handle::Queues;
use crate::sink_writer::{SharedSink, SinkWriter};
use crate::transformer::{Input, Transformer};

/// Dropping it requests the run's shutdown, and joins every thread. Work that is under way is cut
/// off as by a crash, which every stage must survive anyway.
pub struct Threads {
    threads: Vec<JoinHandle<()>>,
    executor: Executor,
    reporter: Sender<Report>,
    pub chain_input: Sender<Input>,
    /// The backlog writer's queue, or else the chain's.
    source_output: Sender<Input>,
}

impl Threads {
    /// Starts the sinks and the chain.
    pub fn start(
        executor: Executor,
        reporter: Sender<Report>,
        transformer: Transformer,
        sinks: Vec<(SinkContext, SharedSink)>,
    ) -> Result<Self> {
        let (chain_input, inputs) = mpsc::channel();
        let source_output = chain_input.clone();
        let mut threads =
            Self { threads: Vec::new(), executor, reporter, chain_input, source_output };
        let mut sink_inputs = Vec::new();
        for (index, (context, sink)) in sinks.into_iter().enumerate() {
            let ((sink_input, batches), (reports, written)) = (mpsc::channel(), mpsc::channel());
            sink_inputs.push(sink_input);
            let name = context.name.clone();
            let (ownership, reporter) = (context.ownership.clone(), threads.reporter.clone());
            // A checkpoint must hold the keys of all the batches that it covers.
            threads.spawn(&format!("keys of {name}"), move || {
                written.into_iter().try_for_each(|report| {
                    ownership.store_written_keys().map(|()| drop(reporter.send(report)))
                })
            })?;
            let executor = threads.executor.clone();
            let writer = SinkWriter { sink_index: index, context, sink, executor, reports };
            threads.spawn(&format!("sink {name}"), move || writer.run(&batches))?;
        }
        let (reporter, executor) = (threads.reporter.clone(), threads.executor.clone());
        threads.spawn("chain", move || {
            let outcome = transformer.run(&inputs, &sink_inputs, &executor);
            drop(reporter.send(outcome.map_or_else(Report::ChainFailed, Report::Ended)));
            Ok(())
        })?;
        Ok(threads)
    }

    /// Has the source's batches stored as they go on. The backlog has those up to `stored_until`.
    pub fn start_backlog_writer(&mut self, backlog: Backlog, stored_until: u64) -> Result<()> {
        let (input, inputs) = mpsc::channel();
        let (chain, run) =
            (mem::replace(&mut self.source_output, input), self.executor.run.clone());
        let reporter = self.reporter.clone();
        let writer = BacklogWriter { backlog, stored_until, chain, reporter, run };
        self.spawn("backlog", move || writer.run(&inputs))
    }

    /// Takes the source's batches.
    pub fn batch_sender(&self) -> impl FnMut(Batch) -> Result<()> + Send + use<> {
        let output = self.source_output.clone();
        move |batch| output.send(Input::Batch(batch)).map_err(|_| Stopped.into())
    }

    pub fn start_source(
        &mut self,
        run: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let output = self.source_output.clone();
        self.spawn("source", move || {
            // Where the chain has ended first, its outcome is the run's.
            drop(output.send(Input::End(run())));
            Ok(())
        })
    }

    pub fn queues(&self) -> Queues {
        (self.chain_input.clone(), self.reporter.clone())
    }

    /// An error or a panic of `work` ends the run.
    pub fn spawn(
        &mut self,
        name: &str,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (reporter, crashed) =
            (self.reporter.clone(), anyhow!("{name} crashed, which is a bug in cdc-run"));
        let builder = thread::Builder::new().name(name.replace('\0', ""));
        self.threads.push(builder.stack_size(THREAD_STACK_BYTES).spawn(move || {
            if let Err(error) = catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(crashed)) {
                // Nobody listens once the run is over.
                drop(reporter.send(Report::Failed(error)));
            }
        })?);
        Ok(())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        // First, so that the checkpointer takes no stage's end for a fault.
        drop(self.reporter.send(Report::Aborted(Stopped.into())));
        self.executor.run.shutdown.request();
        // Each stage that returns drops its batches, which frees those that wait for queue room.
        for queue in [&self.source_output, &self.chain_input] {
            drop(queue.send(Input::End(Err(Stopped.into()))));
        }
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
    }
}
