//! How a pipeline is to run, beside what its file says.

use std::path::PathBuf;

use cdc_sink_kit::print::Format;

/// The two folders in `state_dir`, so that a replay never touches a live run's state.
pub const LIVE: &str = "live";
pub const REPLAY: &str = "replay";

#[derive(Clone, Default)]
pub struct Options {
    /// A capture to read in place of the server.
    pub replay: Option<PathBuf>,
    /// A dry run, which prints in place of the sinks and keeps no state.
    pub print: Option<Format>,
    /// It ends once all that was committed at its start is delivered.
    pub once: bool,
}

/// What a run is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Deliver,
    /// It runs beside the pipeline for a verify or a backfill, with a state of its own.
    Reference,
    /// It is a worker that sends every row again.
    Resend,
}

impl Options {
    pub(crate) fn mode(&self) -> &'static str {
        if self.replay.is_some() { REPLAY } else { LIVE }
    }

    /// Where workers share the source, whether this run is one of them.
    pub(crate) fn joins_group(&self, role: Role) -> bool {
        self.print.is_none() && role != Role::Reference
    }
}
