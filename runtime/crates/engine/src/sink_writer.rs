//! A sink's thread: it writes each batch, and acknowledges it.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender};

use anyhow::Result;
use cdc_core::event::{Batch, Fenced};
use cdc_sink_kit::{Delivery, Sink, SinkContext};
use tracing::warn;

use crate::checkpointer::Report;
use crate::executor::Executor;

pub struct SinkWriter {
    pub sink_index: usize,
    pub context: SinkContext,
    pub sink: Box<dyn Sink>,
    pub executor: Executor,
    /// Leads to a thread that stores the keys of the rows which the sink has written, and then
    /// forwards each report to the checkpointer.
    pub reports: Sender<Report>,
}

impl SinkWriter {
    pub fn run(mut self, batches: &Receiver<Arc<Batch>>) -> Result<()> {
        // The error takes the same queue as the acknowledgements, so that the batches before it
        // are checkpointed first.
        if let Err(error) = batches.iter().try_for_each(|batch| self.write(&batch)) {
            drop(self.reports.send(Report::Failed(error)));
        }
        Ok(())
    }

    fn write(&mut self, batch: &Arc<Batch>) -> Result<()> {
        let Self { sink_index, context, sink, executor, reports } = self;
        executor.run.shutdown.check()?;
        let (delivery, name) = (Delivery::new(batch, context, None), &context.name);
        let lease = delivery.assignment().map(|assignment| &assignment.lease);
        let changes = executor.retry(name, || {
            // This Kafka worker has lost its partitions, whose next owner sends the rows again.
            if lease.is_some_and(|lease| lease.is_lost()) {
                return Ok(0);
            }
            match (executor.block_on(sink.write(&delivery)), lease) {
                (Err(error), Some(lease)) if error.is::<Fenced>() => {
                    warn!("sink {name}: {Fenced}, so it drops what it has read");
                    lease.lose();
                    Ok(0)
                }
                (outcome, _) => outcome,
            }
        })?;
        executor.run.observer.batch_delivered(*sink_index, batch.batch_end.sequence, changes);
        delivery.finish();
        drop(reports.send(Report::Acknowledged {
            sink: *sink_index,
            stored: sink.stored_sequence(),
            changes,
        }));
        Ok(())
    }
}
