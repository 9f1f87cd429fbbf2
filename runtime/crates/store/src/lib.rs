//! Keeps the state folder: the pipeline's checkpoint, its plugins' state, the backlog and the dead
//! letters.

mod archive;
mod backlog;
mod checkpoint;
mod copy;
mod dead_letters;
mod delta;
mod integrity;
mod journal;
mod state;
mod store;

pub use self::archive::PluginArchive;
pub use self::backlog::{Backlog, BacklogEntry};
pub use self::checkpoint::{ChainSpec, Checkpoint, SinkRecord, TransformRecord};
pub use self::dead_letters::{DeadLetter, DeadLetters, RejectedBy, SharedDeadLetters};
pub use self::delta::StateDelta;
pub use self::integrity::INTEGRITY_THREAD;
pub use self::journal::SinkJournal;
pub use self::state::PluginState;
pub use self::store::{Store, WRITTEN_PREFIX, create_folder};
