//! Runs, checks, verifies and resyncs a pipeline. It knows sources, sinks and observers only by
//! their traits; the program hands it the connectors in a [`Registry`].
//!
//! ```text
//! source ─► backlog ─► chain of plugins ─► each sink      a thread each
//!    ▲                                        │ acknowledged
//!    └───────────── checkpointer ◄────────────┘           the pipeline's own thread
//! ```

mod assembly;
mod backlog_writer;
mod check;
mod checkpointer;
mod compatibility;
mod control;
mod dead_letters;
mod definition;
mod executor;
mod failure;
mod handle;
mod launch;
mod options;
mod pipeline;
mod registry;
mod reload;
mod resume;
mod resync;
mod router;
mod sink_writer;
mod threads;
mod transformer;
mod watch;
mod worker_filter;

pub use self::check::check;
pub use self::control::{FolderState, inspect};
pub use self::dead_letters::{drop_dead_letters, list_dead_letters};
pub use self::definition::Definition;
pub use self::failure::Failure;
pub use self::handle::Handle;
pub use self::options::{LIVE, Options, REPLAY};
pub use self::pipeline::{Ending, OpenPipeline, Pipeline};
pub use self::registry::Registry;
pub use self::resync::{TakeOver, resync, retry_dead_letters, verify};
