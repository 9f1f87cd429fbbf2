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
    pub index: usize,
    pub context: SinkContext,
    pub sink: Box<dyn Sink>,
    pub executor: Executor,
    /// Passes its reports on in order, each once the written keys are stored.
    pub acknowledger: Sender<Report>,
}

impl SinkWriter {
    pub fn run(mut self, batches: &Receiver<Arc<Batch>>) -> Result<()> {
        // Behind the acknowledgements, so that the batches before a fault are checkpointed.
        if let Err(error) = batches.iter().try_for_each(|batch| self.write(&batch)) {
            drop(self.acknowledger.send(Report::Failed(error)));
        }
        Ok(())
    }

    fn write(&mut self, batch: &Arc<Batch>) -> Result<()> {
        let Self { index, context, sink, executor, acknowledger } = self;
        executor.run.shutdown.check()?;
        let (delivery, name) = (Delivery::new(batch, context, None), &context.name);
        let lease = delivery.assignment().map(|assignment| &assignment.lease);
        let changes = executor.retry(name, || {
            // The partitions' next owner sends these rows again.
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
        executor.run.observer.batch_delivered(*index, batch.watermark.sequence, changes);
        delivery.finish();
        drop(acknowledger.send(Report::Acknowledged {
            sink: *index,
            stored: sink.stored_sequence(),
            changes,
        }));
        Ok(())
    }
}
