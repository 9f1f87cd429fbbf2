//! The thread that runs a backfill's generation until it has caught up with the source.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use anyhow::Result;
use cdc_core::Shutdown;
use cdc_store::Store;
use tracing::info;

use super::preflight::check_targets;
use super::progress::ReadProgress;
use super::{Generation, Scope, Work};
use crate::Failure;
use crate::assembler::Assembler;
use crate::task::{Task, Waker, with_low_priority};

/// A generation that catches up within this time is ready to take over.
const QUICK_ROUND: Duration = Duration::from_millis(400);
/// So is one that no longer gets quicker, unless it takes longer than this.
const LONGEST_ROUND: Duration = Duration::from_secs(60);
const FIRST_BATCH_TIME: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(2);

/// Dropping it stops the thread, and joins it.
pub struct Builder {
    shutdown: Shutdown,
    pub task: Task<Result<CaughtUp, Failure>>,
}

pub struct CaughtUp {
    pub generation: Generation,
    /// How long its last run took.
    pub round: Duration,
}

impl Builder {
    /// Makes the work's generation, or goes on with the one that an earlier run has left.
    /// `first_batch` is disconnected once the live run's transforms have had their tables' shapes.
    pub fn start(
        work: &Work,
        assembler: &Assembler,
        (live, first_batch): (&Store, Option<Receiver<()>>),
        waker: Waker,
    ) -> Result<Self> {
        let (work, live) = (work.clone(), live.clone());
        Self::spawn(assembler, waker, move |assembler| {
            // A config may name a column that only those shapes still have.
            let began = Instant::now();
            while first_batch
                .as_ref()
                .is_some_and(|channel| channel.try_recv() == Err(TryRecvError::Empty))
                && began.elapsed() < FIRST_BATCH_TIME
            {
                assembler.executor.run.shutdown.sleep(POLL).map_err(anyhow::Error::from)?;
            }
            let generation = with_low_priority(|| copy_tables(&work, assembler, &live))?;
            let mut previous = Duration::MAX;
            loop {
                let caught_up = run_round(generation.clone(), assembler)?;
                let has_stalled =
                    caught_up.round > previous / 10 * 8 && caught_up.round < LONGEST_ROUND;
                if caught_up.round < QUICK_ROUND || has_stalled {
                    return Ok(caught_up);
                }
                previous = caught_up.round;
            }
        })
    }

    /// Takes the generation on to all that is committed now.
    pub fn catch_up(generation: Generation, assembler: &Assembler, waker: Waker) -> Result<Self> {
        Self::spawn(assembler, waker, move |assembler| run_round(generation, assembler))
    }

    fn spawn(
        assembler: &Assembler,
        waker: Waker,
        work: impl FnOnce(&Assembler) -> Result<CaughtUp, Failure> + Send + 'static,
    ) -> Result<Self> {
        let assembler =
            assembler.child(Arc::new(ReadProgress::new(assembler.executor.run.observer.clone())));
        let shutdown = assembler.executor.run.shutdown.clone();
        Ok(Self { shutdown, task: Task::spawn("backfill", waker, move || work(&assembler))? })
    }
}

impl Drop for Builder {
    fn drop(&mut self) {
        self.shutdown.request();
    }
}

fn copy_tables(work: &Work, assembler: &Assembler, live: &Store) -> Result<Generation, Failure> {
    let folder = live.folder().join(&work.folder);
    Work::remove_folders(live.folder(), Some(&work.folder));
    // One that cannot go on, as when the log has been purged since, is made anew.
    let resumed = Generation::resume(&folder)
        .and_then(|generation| Some((generation.assemble(assembler).ok()?, generation)));
    assembler.executor.run.shutdown.check().map_err(anyhow::Error::from)?;
    let (assembly, generation) = match resumed {
        Some(resumed) => {
            info!("the backfill goes on reading {}", resumed.1.expected.scope.describe());
            resumed
        }
        None => {
            let generation = Generation::create(
                &folder,
                Scope::of(work, assembler, live)?,
                assembler,
                Some(live),
            )?;
            info!("the backfill is reading {}", generation.expected.scope.describe());
            (generation.assemble(assembler)?, generation)
        }
    };
    generation.catch_up(assembly)?;
    check_targets(work, &generation.expected, assembler, live)?;
    Ok(generation)
}

fn run_round(generation: Generation, assembler: &Assembler) -> Result<CaughtUp, Failure> {
    let (began, assembler) =
        (Instant::now(), Assembler { has_reached_source: true, ..assembler.clone() });
    generation.catch_up(generation.assemble(&assembler)?)?;
    Ok(CaughtUp { generation, round: began.elapsed() })
}
