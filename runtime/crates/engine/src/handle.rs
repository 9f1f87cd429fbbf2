//! Stops or reloads a pipeline from any thread.

use std::sync::Arc;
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
        Self { shutdown, reload, phase: Arc::default() }
    }

    /// False while it checks its source, plugins and sinks. It has read nothing then.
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
        *phase = Phase::Started(queues);
        Ok(())
    }

    pub(crate) fn is_cancelled(&self) -> bool {
        matches!(*self.phase.lock(), Phase::Cancelled)
    }

    fn send_or_cancel(&self, send: impl FnOnce(&Queues)) {
        match &mut *self.phase.lock() {
            Phase::Started(queues) => send(queues),
            phase => {
                *phase = Phase::Cancelled;
                self.shutdown.request();
            }
        }
    }
}
