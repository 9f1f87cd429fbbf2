//! Lets people see a run: on the terminal, in the log, through `status` and over HTTP.
//!
//! The stages tell it what they do, as they tell the log, and nothing that they do depends on it.

mod http;
mod metrics;
mod progress;
mod status;
mod text;
mod tracker;

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use jiff::Timestamp;

pub use self::http::Http;
pub use self::progress::{LogWriter, start_reporting};
pub use self::status::{Phase, Status};
use self::tracker::Tracker;

/// As `Status::waits_for` names it.
pub const SOURCE: &str = "the source";

/// A process runs one pipeline. Other commands have none, and what their stages tell is dropped.
static TRACKER: Mutex<Option<Tracker>> = Mutex::new(None);

/// `folder` is the state folder, which the run has.
pub fn begin(pipeline: &str, sinks: Vec<String>, folder: &Path) {
    *TRACKER.lock().unwrap_or_else(PoisonError::into_inner) =
        Some(Tracker::new(pipeline, sinks, folder));
}

pub fn tell<T>(news: impl FnOnce(&mut Tracker) -> T) -> Option<T> {
    TRACKER.lock().unwrap_or_else(PoisonError::into_inner).as_mut().map(news)
}

pub fn status() -> Status {
    tell(|tracker| tracker.status(Timestamp::now()))
        .unwrap_or_else(|| Status { phase: Phase::Starting, ..Status::default() })
}

fn leave_status() {
    // Two threads would write one draft. The stages must not wait for the disk, so it is not theirs.
    static WRITING: Mutex<()> = Mutex::new(());
    let _turn = WRITING.lock();
    if let Some((status, folder)) = tell(|tracker| tracker.legacy()).flatten() {
        drop(status.leave_in(&folder));
    }
}

pub fn end() {
    leave_status();
    TRACKER.lock().unwrap_or_else(PoisonError::into_inner).take();
    progress::clear();
}
