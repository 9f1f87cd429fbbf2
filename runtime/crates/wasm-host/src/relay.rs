//! Runs a large batch through all transforms at once, each on a thread of its own, a piece at a time.

use std::panic::resume_unwind;
use std::sync::mpsc::sync_channel;
use std::thread;

use anyhow::Result;
use cdc_core::event::Spool;

use crate::THREAD_STACK_BYTES;
use crate::stage::Stage;

/// With fewer bytes, the threads would cost more than they gain.
const LEAST_BYTES: usize = 768 << 10;

pub fn suits(stages: &[Stage], events: &Spool) -> bool {
    // Dead letters are written in the order of the transforms.
    stages.len() > 1 && events.bytes() >= LEAST_BYTES && !stages.iter().any(Stage::sets_aside)
}

/// Gives the output, or the fault, that one transform after the other would.
pub fn run(stages: &mut [Stage], events: Spool) -> Result<Spool> {
    let (mut output, parts) = (events.another(), events.into_parts());
    thread::scope(|scope| {
        let (mut inputs, mut threads): (Box<dyn Iterator<Item = _> + Send>, _) =
            (Box::new(parts.into_iter()), Vec::new());
        for stage in stages {
            let (sender, outputs) = sync_channel(1);
            let own = std::mem::replace(&mut inputs, Box::new(outputs.into_iter()));
            // Where a later one has failed it goes on, as it may yet fail itself.
            let work = move || stage.process_parts(own, |part| drop(sender.send(part)));
            threads.push(
                thread::Builder::new().stack_size(THREAD_STACK_BYTES).spawn_scoped(scope, work)?,
            );
        }
        let gathered = inputs.into_iter().try_for_each(|part| output.absorb(part));
        let outcomes: Vec<_> = threads
            .into_iter()
            .map(|own| own.join().unwrap_or_else(|panic| resume_unwind(panic)))
            .collect();
        outcomes.into_iter().chain([gathered]).collect::<Result<()>>()
    })?;
    Ok(output)
}
