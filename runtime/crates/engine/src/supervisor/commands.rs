//! What other threads ask of the supervisor.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::anyhow;
use cdc_store::ResyncRequest;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::backfill::repair::TargetOutcome;
use crate::task::Waker;
use crate::{Definition, Failure};

pub enum Command {
    /// The running chain has taken this definition's transforms.
    Swapped(Definition),
    /// This definition has passed the checks of a start, and needs a new run.
    Edited(Definition),
    Resync(ResyncRequest, Reply),
    /// The checkpoint has more work for a backfill.
    BackfillDue,
    /// Another command needs the state folder.
    Pause,
}

/// Gets the outcome of a resync. If the pipeline ends first, it is dropped with no call.
pub type Reply = Box<dyn FnOnce(ResyncOutcome) + Send>;

/// It goes over the control socket as JSON.
#[derive(Default, Serialize, Deserialize)]
pub struct ResyncOutcome {
    /// A line for each target.
    pub summaries: Vec<String>,
    pub error: Option<String>,
    pub is_config_error: bool,
}

#[derive(Clone)]
pub struct Commands {
    queue: Arc<Mutex<VecDeque<Command>>>,
    /// The source can be opened again, so a run can end and another follow.
    can_relaunch: Arc<AtomicBool>,
    pub waker: Waker,
}

impl Commands {
    pub fn new(waker: Waker) -> Self {
        Self { queue: Arc::default(), can_relaunch: Arc::default(), waker }
    }

    pub fn send(&self, command: Command) {
        self.queue.lock().push_back(command);
        self.waker.wake();
    }

    pub fn next(&self) -> Option<Command> {
        self.queue.lock().pop_front()
    }

    pub fn forget_edits(&self) {
        self.queue
            .lock()
            .retain(|command| !matches!(command, Command::Swapped(_) | Command::Edited(_)));
    }

    pub fn set_can_relaunch(&self, can_relaunch: bool) {
        self.can_relaunch.store(can_relaunch, Ordering::SeqCst);
    }

    pub fn can_relaunch(&self) -> bool {
        self.can_relaunch.load(Ordering::SeqCst)
    }

    pub fn is_empty(&self) -> bool {
        self.queue.lock().is_empty()
    }
}

impl ResyncOutcome {
    pub fn of_repair(outcomes: &[TargetOutcome]) -> Self {
        let faults: Vec<&str> =
            outcomes.iter().flat_map(|outcome| &outcome.faults).map(String::as_str).collect();
        Self {
            summaries: outcomes.iter().map(|outcome| outcome.summary.clone()).collect(),
            error: (!faults.is_empty())
                .then(|| format!("the resync is done, but {}", faults.join(". Also, "))),
            is_config_error: false,
        }
    }

    pub fn of_failure(failure: &Failure) -> Self {
        let (Failure::Config(error) | Failure::Run(error)) = failure;
        let is_config_error = matches!(failure, Failure::Config(_));
        Self { summaries: Vec::new(), error: Some(format!("{error:#}")), is_config_error }
    }

    pub fn into_result(self) -> Result<(), Failure> {
        match self.error.map(|text| anyhow!(text)) {
            None => Ok(()),
            Some(error) if self.is_config_error => Err(Failure::Config(error)),
            Some(error) => Err(Failure::Run(error)),
        }
    }
}
