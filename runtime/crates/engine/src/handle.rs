//! Stops or reloads a pipeline from any thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;

use anyhow::anyhow;
use cdc_core::Shutdown;
use parking_lot::Mutex;

use crate::checkpointer::Report;
use crate::transformer::Input;
use crate::watch::ReloadTrigger;

#[derive(Clone)]
pub struct Handle {
    shutdown: Shutdown,
    reload: ReloadTrigger,
    phase: Arc<Mutex<Phase>>,
    is_stopping: Arc<AtomicBool>,
}

#[derive(Default)]
enum Phase {
    #[default]
    Starting,
    /// It was stopped while it was starting.
    Cancelled,
    Started(Queues),
}

/// The chain's queue and the checkpointer's.
pub(crate) type Queues = (Sender<Input>, Sender<Report>);

impl Handle {
    pub(crate) fn new(shutdown: Shutdown, reload: ReloadTrigger) -> Self {
        Self { shutdown, reload, phase: Arc::default(), is_stopping: Arc::default() }
    }

    /// False while it checks its source, plugins and sinks, and while only a backfill runs. Nothing
    /// is on its way to the sinks then.
    pub fn has_started(&self) -> bool {
        matches!(*self.phase.lock(), Phase::Started(_))
    }

    /// Ends the run once the sinks have what was read, and that is checkpointed.
    pub fn stop(&self) {
        self.send_or_cancel(|(chain, _)| drop(chain.send(Input::End(Ok(())))));
    }

    /// Ends the run without waiting for the sinks. The next one goes on as after a crash.
    pub fn abort(&self) {
        let cause = anyhow!("stopped at once; the next run resumes from the checkpoint");
        self.send_or_cancel(|(_, checkpointer)| drop(checkpointer.send(Report::Aborted(cause))));
    }

    /// Reads the pipeline file and the plugins again, even if they seem unchanged.
    pub fn reload(&self) {
        self.reload.request();
    }

    /// Fails if the run was stopped before this.
    pub(crate) fn connect(&self, queues: Queues) -> anyhow::Result<()> {
        let mut phase = self.phase.lock();
        self.shutdown.check()?;
        anyhow::ensure!(!self.is_stopping(), cdc_core::Stopped);
        *phase = Phase::Started(queues);
        Ok(())
    }

    /// For when the run that was connected has ended.
    pub(crate) fn disconnect(&self) {
        let mut phase = self.phase.lock();
        if matches!(*phase, Phase::Started(_)) {
            *phase = Phase::Starting;
        }
    }

    pub(crate) fn is_stopping(&self) -> bool {
        self.is_stopping.load(Ordering::SeqCst)
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        matches!(*self.phase.lock(), Phase::Cancelled)
    }

    fn send_or_cancel(&self, send: impl FnOnce(&Queues)) {
        self.is_stopping.store(true, Ordering::SeqCst);
        match &mut *self.phase.lock() {
            Phase::Started(queues) => send(queues),
            phase => {
                *phase = Phase::Cancelled;
                self.shutdown.request();
            }
        }
    }
}
