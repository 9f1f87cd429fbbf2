//! Holds the state that a worker's reader shares with its [group member](super::member) thread.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use cdc_core::Shutdown;
use cdc_core::event::{Assignment, Partition};
use cdc_kafka_client::POLL_INTERVAL;
use parking_lot::{Mutex, MutexGuard};

use crate::progress::PartitionProgress;

pub type ProgressMap = BTreeMap<Partition, PartitionProgress>;

/// The partitions that the member has claimed for this worker, under a new epoch.
pub struct Claim {
    pub assignment: Arc<Assignment>,
    /// The partitions that were not carried over from the previous claim.
    pub gained: ProgressMap,
}

pub struct GroupState {
    commit_state: Mutex<CommitState>,
    pub is_rebalancing: AtomicBool,
    is_leaving: AtomicBool,
    pub shutdown: Shutdown,
    thread: Mutex<Option<JoinHandle<()>>>,
}

#[derive(Default)]
pub struct CommitState {
    pub assignment: Option<Arc<Assignment>>,
    /// The progress that the sinks have checkpointed.
    pub progress: ProgressMap,
    /// Some of that progress is not yet committed to Kafka.
    pub has_uncommitted: bool,
    /// The sequence and progress of each batch that is not yet checkpointed.
    pub pending: VecDeque<(u64, ProgressMap)>,
}

impl GroupState {
    pub fn new(shutdown: Shutdown) -> Self {
        let (commit_state, is_rebalancing, is_leaving, thread) = Default::default();
        Self { commit_state, is_rebalancing, is_leaving, shutdown, thread }
    }

    /// A shutdown also counts, as a run can be dropped without a call of `leave`.
    pub fn is_leaving(&self) -> bool {
        self.is_leaving.load(SeqCst) || self.shutdown.is_requested()
    }

    pub fn commit_state(&self) -> MutexGuard<'_, CommitState> {
        self.commit_state.lock()
    }

    pub fn set_member_thread(&self, thread: JoinHandle<()>) {
        *self.thread.lock() = Some(thread);
    }

    /// Queues a batch's progress, to be committed once the batch is checkpointed.
    pub fn add_pending(&self, assignment: &Assignment, sequence: u64, progress: ProgressMap) {
        let mut commit_state = self.commit_state();
        if !assignment.lease.is_lost() {
            commit_state.pending.push_back((sequence, progress));
        }
    }

    /// Whether the progress of every batch has been committed.
    pub fn is_fully_committed(&self) -> bool {
        let commit_state = self.commit_state();
        commit_state.pending.is_empty() && !commit_state.has_uncommitted
    }
}

/// Ends the worker's membership of its group. Dropping it joins the member's thread.
pub struct Membership(pub Arc<GroupState>);

impl Membership {
    /// Commits what the sinks have, and lets the other workers take over at once. The process may
    /// exit next, so this waits for the member's thread, but no longer than `timeout`.
    pub fn leave(&self, timeout: Duration) {
        self.0.is_leaving.store(true, SeqCst);
        let began = Instant::now();
        let is_running =
            || self.0.thread.lock().as_ref().is_some_and(|member| !member.is_finished());
        while is_running() && began.elapsed() < timeout {
            thread::sleep(POLL_INTERVAL / 10);
        }
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.0.is_leaving.store(true, SeqCst);
        let member = self.0.thread.lock().take();
        drop(member.map(JoinHandle::join));
    }
}
