//! What travels between the stages. Single events are read through `plugin_sdk`, as in plugins.

mod backlog_write;
mod budget;
mod shapes;
mod size;
mod spool;
mod workers;

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::backlog_write::BacklogWrite;
pub use self::budget::{MemoryBudget, Permit};
pub use self::shapes::{TableShapes, unite, widen};
pub use self::size::{MAX_EVENT_BYTES, MAX_ROW_BYTES, check_size};
pub use self::spool::Spool;
pub use self::workers::{
    Assignment, Fenced, Lease, Partition, ResentKeys, WorkerScope, target_digest,
};
use crate::delta::StateDelta;

/// A source's offset in its log, in a form that only that source reads.
pub type Position = serde_json::Value;

/// What a source must remember beside its position, such as its tables' layouts. A batch removes
/// a note by giving it an empty value.
pub type SourceNotes = BTreeMap<String, String>;

/// The end of a batch: all that the source had before this position is in it, or in earlier ones.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BatchEnd {
    /// Counts batches from 1 within a lineage, which orders batch ends where positions cannot be.
    pub sequence: u64,
    pub position: Position,
}

/// Events that the sinks acknowledge, and that are checkpointed, as one.
pub struct Batch {
    pub batch_end: BatchEnd,
    pub events: Spool,
    /// Its rows only fill the plugins' state, and reach no sink.
    pub silent: bool,
    /// It ends within a source transaction.
    pub split: bool,
    /// A snapshot may have more rows to come.
    pub is_loading: bool,
    /// The source's notes that have changed with this batch.
    pub notes: SourceNotes,
    /// Its writes to its row cache, which are stored together with the notes.
    pub cache_writes: Option<Arc<StateDelta>>,
    /// The tables whose rows have changed with no events, which a backfill is to read again.
    pub outdated: Vec<plugin_sdk::TableName>,
    pub worker_scope: WorkerScope,
    pub backlog_write: BacklogWrite,
    /// The batch's part of a queue's memory.
    pub permit: Permit,
}
