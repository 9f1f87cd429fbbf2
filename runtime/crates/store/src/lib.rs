//! Keeps the state folder: the pipeline's checkpoint, its plugins' state, the backlog, the
//! source's row cache and the dead letters.

mod archive;
mod backfill;
mod backlog;
mod checkpoint;
mod copy;
mod database;
mod dead_letters;
mod error;
mod integrity;
mod journal;
mod map;
mod migration;
mod row_cache;
mod state;
mod store;
mod targets;

pub use self::archive::PluginArchive;
pub use self::backfill::{BackfillRecord, ClearedColumn, RepairRecord, ResyncRequest};
pub use self::backlog::{Backlog, BacklogEntry, EncodedBatch};
pub use self::checkpoint::{ChainSpec, Checkpoint, SinkRecord, TransformRecord};
pub use self::copy::Reset;
pub use self::database::Transaction;
pub use self::dead_letters::{DeadLetter, DeadLetters, RejectedBy, SharedDeadLetters};
pub use self::integrity::INTEGRITY_THREAD;
pub use self::journal::SinkJournal;
pub use self::map::{MapView, MapWriter};
pub use self::row_cache::RowCache;
pub use self::state::PluginState;
pub use self::store::{Store, create_folder};
pub use self::targets::WRITTEN_PREFIX;
