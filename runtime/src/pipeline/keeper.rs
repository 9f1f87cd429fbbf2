//! The backlog's thread: it stores a live source's batches on their way to the chain, while the
//! source reads on.

use std::sync::mpsc::{Receiver, Sender};

use anyhow::{Context, Result};

use super::transformer::Input;
use crate::checkpoint::Backlog;
use crate::crash;
use crate::event::Batch;

pub struct Keeper {
    pub backlog: Backlog,
    /// The batches up to this one have come from the backlog.
    pub horizon: u64,
    pub chain: Sender<Input>,
}

impl Keeper {
    pub fn run(&self, inputs: &Receiver<Input>) {
        if let Err(error) = self.take_all(inputs) {
            drop(self.chain.send(Input::End(Err(error))));
        }
    }

    fn take_all(&self, inputs: &Receiver<Input>) -> Result<()> {
        while let Ok(first) = inputs.recv() {
            let mut batches = Vec::new();
            for input in [first].into_iter().chain(inputs.try_iter()) {
                match input {
                    Input::Batch(batch) if batch.mark.sequence > self.horizon => {
                        batches.push(batch)
                    }
                    other => self.keep(&mut batches).and_then(|()| self.pass(other))?,
                }
            }
            self.keep(&mut batches)?;
        }
        Ok(())
    }

    fn keep(&self, batches: &mut Vec<Batch>) -> Result<()> {
        if !batches.is_empty() {
            self.backlog.append(batches)?;
        }
        for batch in batches.drain(..) {
            crash::point("backlogged");
            self.pass(Input::Batch(batch))?;
        }
        Ok(())
    }

    fn pass(&self, input: Input) -> Result<()> {
        self.chain.send(input).ok().context("the run has ended")
    }
}
