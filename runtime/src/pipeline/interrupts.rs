//! SIGINT and SIGTERM, from a run's first moment: a container's first process ignores a signal that
//! it has no handler for.

use std::process;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, anyhow};
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use super::checkpointer::Report;
use super::transformer::Input;
use crate::monitor;

#[derive(Default)]
pub struct Interrupts {
    stages: Mutex<Option<Stages>>,
    has_come: AtomicBool,
}

/// The chain's queue and the checkpointer's.
pub type Stages = (Sender<Input>, Sender<Report>);

impl Interrupts {
    pub fn start(runtime: &Handle) -> Result<Arc<Self>> {
        let _context = runtime.enter();
        let mut signals = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let interrupts = Arc::new(Self::default());
        let own = interrupts.clone();
        runtime.spawn(async move {
            loop {
                tokio::select! { _ = signals.0.recv() => {}, _ = signals.1.recv() => {} }
                own.heed();
            }
        });
        Ok(interrupts)
    }

    /// Until then a signal ends the process, which has read nothing yet.
    pub fn pass_to(&self, stages: Stages) {
        *self.stages.lock().unwrap_or_else(PoisonError::into_inner) = Some(stages);
    }

    pub fn has_come(&self) -> bool {
        self.has_come.load(Ordering::SeqCst)
    }

    fn heed(&self) {
        let stages = self.stages.lock().unwrap_or_else(PoisonError::into_inner);
        let Some((chain, checkpointer)) = &*stages else {
            monitor::end();
            info!("stopped while starting");
            process::exit(0)
        };
        if self.has_come.swap(true, Ordering::SeqCst) {
            let cause = anyhow!("stopped at once; the next run resumes from the checkpoint");
            drop(checkpointer.send(Report::Interrupted(cause)));
        } else {
            info!("stopping once the sinks have what was read; signal again to stop at once");
            drop(chain.send(Input::End(Ok(()))));
        }
    }
}
