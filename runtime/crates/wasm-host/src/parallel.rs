//! Runs a large batch through all transforms at once: each has a thread, and passes its output on
//! piece by piece.

use std::sync::mpsc::sync_channel;

use anyhow::Result;
use cdc_core::event::Spool;
use parking_lot::Mutex;
use rayon_core::ThreadPool;

use crate::stage::Stage;
use crate::thread_pool::start_pool;

/// With fewer bytes, the threads would cost more than they gain.
const MIN_BYTES: usize = 768 << 10;
/// Enough that the slowest stage never waits for one that the system has yet to schedule.
const QUEUED_PARTS: usize = 4;

pub fn is_worthwhile(stages: &[Stage], events: &Spool) -> bool {
    // Dead letters are written in the order of the transforms.
    stages.len() > 1 && events.bytes() >= MIN_BYTES && !stages.iter().any(Stage::uses_dead_letters)
}

/// One for each stage of a chain. They start with its first large batch.
#[derive(Default)]
pub struct StageThreads(Option<ThreadPool>);

impl StageThreads {
    /// Returns the same output, or the same error, as running the transforms one after the other.
    pub fn run(&mut self, stages: &mut [Stage], events: Spool, is_split: bool) -> Result<Spool> {
        let pool = match &self.0 {
            Some(pool) => pool,
            None => self.0.insert(start_pool("transform", stages.len())?),
        };
        let (mut output, parts) = (events.another(), events.into_parts());
        let (mut inputs, mut jobs): (Box<dyn Iterator<Item = _> + Send>, _) =
            (Box::new(parts.into_iter()), Vec::new());
        for stage in stages {
            let (sender, outputs) = sync_channel(QUEUED_PARTS);
            let stage_inputs = std::mem::replace(&mut inputs, Box::new(outputs.into_iter()));
            jobs.push(Mutex::new((Some((stage, stage_inputs, sender)), Ok(()))));
        }
        let collected = pool.in_place_scope(|scope| {
            scope.spawn_broadcast(|_, thread| {
                let (job, outcome) = &mut *jobs[thread.index()].lock();
                let Some((stage, inputs, sender)) = job.take() else { return };
                // A stage continues after a later one fails, because its own error would come first.
                *outcome = stage.process_parts((inputs, is_split), |part| drop(sender.send(part)));
            });
            inputs.into_iter().try_for_each(|part| output.absorb(part))
        });
        jobs.into_iter()
            .map(|job| job.into_inner().1)
            .chain([collected])
            .collect::<Result<()>>()?;
        Ok(output)
    }
}
