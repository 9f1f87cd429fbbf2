//! The backlog's thread: it stores a live source's batches, while the source reads on and the chain
//! begins with them.

use std::sync::mpsc::{Receiver, Sender};

use anyhow::Result;
use cdc_core::event::{BacklogWrite, Batch};
use cdc_core::{RunContext, Stopped};
use cdc_store::{Backlog, EncodedBatch};

use crate::checkpointer::Report;
use crate::transformer::Input;

pub struct BacklogWriter {
    pub backlog: Backlog,
    /// The batches up to this one have come from the backlog.
    pub stored_until: u64,
    pub chain: Sender<Input>,
    pub reporter: Sender<Report>,
    pub run: RunContext,
}

impl BacklogWriter {
    pub fn run(&self, inputs: &Receiver<Input>) -> Result<()> {
        // The error takes the same queue as the batches, so that those before it are delivered first.
        if let Err(error) = self.store_all(inputs) {
            drop(self.chain.send(Input::End(Err(error))));
        }
        Ok(())
    }

    fn store_all(&self, inputs: &Receiver<Input>) -> Result<()> {
        while let Ok(first) = inputs.recv() {
            let mut batches = Vec::new();
            for input in [first].into_iter().chain(inputs.try_iter()) {
                match input {
                    Input::Batch(batch) if batch.batch_end.sequence > self.stored_until => {
                        batches.push(batch)
                    }
                    other => self.store(&mut batches).and_then(|()| self.forward(other))?,
                }
            }
            self.store(&mut batches)?;
        }
        Ok(())
    }

    fn store(&self, batches: &mut Vec<Batch>) -> Result<()> {
        self.run.shutdown.check()?;
        if batches.is_empty() {
            return Ok(());
        }
        let encoded = batches.iter().map(EncodedBatch::new).collect::<Result<Vec<_>>>()?;
        let write = BacklogWrite::begin();
        // If the chain has ended at one of them, the sinks still wait for those before it.
        let forwarded = batches.drain(..).try_for_each(|batch| {
            self.forward(Input::Batch(Batch { backlog_write: write.clone(), ..batch }))
        });
        self.run.crash_points.reach("forwarded");
        if let Err(error) = self.backlog.append(&encoded) {
            drop(self.reporter.send(Report::Aborted(error)));
            return Err(Stopped.into());
        }
        encoded.iter().for_each(|_| self.run.crash_points.reach("backlogged"));
        write.mark_durable();
        forwarded
    }

    fn forward(&self, input: Input) -> Result<()> {
        self.chain.send(input).map_err(|_| Stopped.into())
    }
}
