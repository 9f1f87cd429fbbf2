//! A worker's partitions and fencing epoch, which a batch carries where workers share a source.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use plugin_sdk::{TableName, Value};
use xxhash_rust::xxh3::xxh3_64;

/// Well below the minute for which Elasticsearch remembers the version of a delete.
const FRESH_FOR: Duration = Duration::from_secs(15);

/// A topic and a number.
pub type Partition = (String, i32);

/// A worker's right to write the rows of some partitions.
pub struct Assignment {
    pub group: String,
    /// Greater than that of every earlier assignment to any of them.
    pub epoch: u32,
    pub partitions: BTreeSet<Partition>,
    /// The [`target_digest`]s of the targets that the group has written to.
    pub filled: BTreeSet<String>,
    /// An assignment that only adds partitions has the lease of the one before.
    pub lease: Arc<Lease>,
}

pub struct Lease {
    renewed_at: Mutex<Instant>,
    is_lost: AtomicBool,
}

/// Says that a target has met a later assignment.
#[derive(Debug, thiserror::Error)]
#[error("another worker has taken over some of this one's partitions")]
pub struct Fenced;

#[derive(Default)]
pub struct WorkerScope {
    /// None where the run reads every partition, and is in no group.
    pub assignment: Option<Arc<Assignment>>,
    /// The plugins lose their state before this batch.
    pub resets_state: bool,
    /// The source's tables that only fill that state, as another worker writes their rows.
    pub foreign: BTreeSet<TableName>,
    pub resent_keys: Option<ResentKeys>,
}

/// Rows whose past is unknown, so that a target may have any version of them. The batch has each
/// one's present value, if there is one, and no other rows; the plugins' state has none of them.
pub struct ResentKeys {
    pub table: TableName,
    pub keys: Vec<Vec<Value<'static>>>,
}

impl Lease {
    /// The group has confirmed it no earlier than `at`.
    pub fn new(at: Instant) -> Self {
        Self { renewed_at: Mutex::new(at), is_lost: AtomicBool::new(false) }
    }

    pub fn renew(&self, at: Instant) {
        *self.renewed_at.lock() = at;
    }

    pub fn is_fresh(&self) -> bool {
        self.renewed_at.lock().elapsed() < FRESH_FOR
    }

    /// From now on its batches are passed over, and none of its offsets is committed.
    pub fn lose(&self) {
        self.is_lost.store(true, Ordering::SeqCst);
    }

    pub fn is_lost(&self) -> bool {
        self.is_lost.load(Ordering::SeqCst)
    }
}

/// It is stored with a group's offsets, where there is little room.
pub fn target_digest(sink: &str, target: &str) -> String {
    format!("{:010x}", xxh3_64(format!("{sink}\n{target}").as_bytes()) >> 24)
}
